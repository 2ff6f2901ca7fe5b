# Beyond the Rainbow at its published size, on Battle Zone for 200 million frames. Needs a GPU and the atari extra.
battlezone-btr:
  env: ALE/BattleZone-v5
  run: DQN
  stop:
    num_env_steps_sampled_lifetime: 50_000_000
  checkpoint_config: {checkpoint_frequency: 20, num_to_keep: 2}
  config:
    env_config: {frameskip: 1, repeat_action_probability: 0.25}
    env_wrappers: [gymnasium.wrappers:AtariPreprocessing]  # unlike Headrace's own, it ends no episode at a lost life
    frame_stack: 4
    clip_rewards: true
    num_env_runners: 8
    num_envs_per_env_runner: 8
    model: {impala_channels: [32, 64, 64], impala_spectral_norm: true, impala_pool_size: 6}
    hiddens: [512]
    noisy: true
    num_quantiles: 8
    implicit_quantiles: true
    munchausen: true
    munchausen_network: online
    double_q: false
    n_step: 3
    gamma: 0.997
    lr: 0.0001
    adam_epsilon: 0.00001953125  # 0.005 / 256
    grad_clip: 10
    train_batch_size: 256
    training_intensity: 4  # one update for every 64 env steps
    num_steps_sampled_before_learning_starts: 200_000
    target_network_update_freq: 32_000  # 500 updates
    # These points follow a decay to 0.01 with a time constant of 2 million steps. Then the noisy layers explore alone.
    epsilon: [[0, 1.0], [1_000_000, 0.61], [2_000_000, 0.374], [4_000_000, 0.144], [6_000_000, 0.059],
              [10_000_000, 0.017], [15_000_000, 0.01], [25_000_000, 0.01], [25_000_001, 0.0]]
    replay_buffer_config: {capacity: 1_048_576, alpha: 0.2}
    min_sample_timesteps_per_iteration: 50_000
