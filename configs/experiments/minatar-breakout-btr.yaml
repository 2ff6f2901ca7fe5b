# Beyond the Rainbow at a size for two cores, on MinAtar Breakout. Needs the minatar extra.
minatar-breakout-btr:
  env: MinAtar/Breakout-v1
  run: DQN
  stop:
    num_env_steps_sampled_lifetime: 300_000
  config:
    num_env_runners: 1
    num_envs_per_env_runner: 16
    model: {impala_channels: [16], impala_spectral_norm: true, post_fcnet_hiddens: [128]}
    hiddens: []
    num_quantiles: 8
    implicit_quantiles: true
    munchausen: true
    munchausen_network: online
    double_q: false
    n_step: 3
    lr: [[0, 0.001], [100_000, 0.001], [300_000, 0.00005]]
    adam_epsilon: 0.0001
    grad_clip: 10
    train_batch_size: 64
    training_intensity: 8
    num_steps_sampled_before_learning_starts: 5000
    target_network_update_freq: 400
    epsilon: [[0, 1.0], [20_000, 0.01]]
    replay_buffer_config: {capacity: 300_000, alpha: 0.5}
    min_sample_timesteps_per_iteration: 5000
