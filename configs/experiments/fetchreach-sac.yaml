# SAC with hindsight on FetchReach, with RL Zoo's hyperparameters. Needs gymnasium-robotics.
fetchreach-sac:
  env: FetchReach-v4
  run: SAC
  stop:
    num_env_steps_sampled_lifetime: 20_000
  config:
    num_env_runners: 0
    hindsight: {strategy: future, n_sampled_goal: 4}
    observation_filter: MeanStdFilter
    q_model_config: {fcnet_hiddens: [64, 64]}
    policy_model_config: {fcnet_hiddens: [64, 64]}
    gamma: 0.95
    actor_lr: 0.001
    critic_lr: 0.001
    alpha_lr: 0.001
    train_batch_size: 256
    training_intensity: 256  # one update per env step
    num_steps_sampled_before_learning_starts: 1000
    exploration_config: {random_timesteps: 1000}
    replay_buffer_config: {type: EpisodeReplayBuffer, capacity: 20_000}
    min_sample_timesteps_per_iteration: 1000
