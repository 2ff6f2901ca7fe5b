# SAC with hindsight on highway-env's parking task, until 90% of the episodes succeed. Needs highway-env.
parking-sac:
  env: parking-v0
  run: SAC
  stop:
    env_runners/custom_metrics/is_success_mean: 0.9
    num_env_steps_sampled_lifetime: 100_000
  config:
    num_env_runners: 0
    num_envs_per_env_runner: 4
    horizon: 60  # the env's own limit is 500 steps, and parking takes about 20
    hindsight: true
    observation_filter: MeanStdFilter
    q_model_config: {fcnet_hiddens: [128, 128]}
    policy_model_config: {fcnet_hiddens: [128, 128]}
    gamma: 0.95
    tau: 0.02
    initial_alpha: 0.05
    actor_lr: 0.0015
    critic_lr: 0.0015
    alpha_lr: 0.0015
    train_batch_size: 128
    training_intensity: 64  # one update for every two env steps
    num_steps_sampled_before_learning_starts: 1000
    exploration_config: {random_timesteps: 1000}
    replay_buffer_config: {type: EpisodeReplayBuffer, capacity: 100_000}
    min_sample_timesteps_per_iteration: 1000
