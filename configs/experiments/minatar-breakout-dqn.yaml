# DQN from pixels on MinAtar Breakout, until the mean return is 8. Needs the minatar extra.
minatar-breakout-dqn:
  env: MinAtar/Breakout-v1
  run: DQN
  stop:
    env_runners/episode_return_mean: 8
    num_env_steps_sampled_lifetime: 3_000_000
  config:
    num_env_runners: 1
    num_envs_per_env_runner: 16
    hiddens: []
    n_step: 3
    lr: 0.0005
    train_batch_size: 64
    training_intensity: 8
    num_steps_sampled_before_learning_starts: 5000
    target_network_update_freq: 2000
    epsilon: [[0, 1.0], [50_000, 0.01]]
    replay_buffer_config: {capacity: 100_000, alpha: 0.5}
    min_sample_timesteps_per_iteration: 5000
