# One DQN policy for the three agents of MPE's simple_spread, who cover three landmarks. Needs the pettingzoo extra.
simple-spread-dqn:
  env: pettingzoo/mpe/simple_spread-v4
  run: DQN
  stop:
    num_env_steps_sampled_lifetime: 500_000
  config:
    num_env_runners: 0
    num_envs_per_env_runner: 32
    observation_filter: MeanStdFilter
    model: {fcnet_hiddens: [128, 128], fcnet_activation: relu}
    hiddens: []
    observe_agent_id: true
    munchausen: true
    double_q: false
    gamma: 0.9
    n_step: 3
    td_error_loss_fn: mse
    lr: [[0, 0.002], [500_000, 0.0001]]
    train_batch_size: 256
    training_intensity: 32  # one update per 8 env steps, which give 24 transitions
    target_network_update_freq: 800
    epsilon: [[0, 1.0], [80_000, 0.05]]
    replay_buffer_config: {type: EpisodeReplayBuffer, capacity: 300_000}
    min_sample_timesteps_per_iteration: 10_000
