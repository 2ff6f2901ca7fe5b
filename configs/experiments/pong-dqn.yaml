# DQN on Pong with the Nature network, until the mean return is 18. Needs the atari extra, and wants a GPU.
pong-dqn:
  env: ALE/Pong-v5
  run: DQN
  stop:
    env_runners/episode_return_mean: 18
    num_env_steps_sampled_lifetime: 5_000_000
  checkpoint_config: {checkpoint_frequency: 10, num_to_keep: 2}
  config:
    env_config: {frameskip: 1, repeat_action_probability: 0.0}
    num_env_runners: 2
    num_envs_per_env_runner: 4
    model: {conv_filters: [[32, 8, 4, valid], [64, 4, 2, valid], [64, 3, 1, valid]]}
    hiddens: [512]
    n_step: 3
    lr: 0.0001
    adam_epsilon: 0.00015
    train_batch_size: 32
    training_intensity: 8
    num_steps_sampled_before_learning_starts: 10_000
    target_network_update_freq: 4000
    epsilon: [[0, 1.0], [200_000, 0.01]]
    replay_buffer_config: {capacity: 100_000, alpha: 0.5}
    metrics_num_episodes_for_smoothing: 20
    min_sample_timesteps_per_iteration: 10_000
