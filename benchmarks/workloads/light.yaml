# A small network on a cheap env: what the system itself costs.
light:
  env: CartPole-v1
  run: DQN
  checkpoint_config: {checkpoint_frequency: 10, num_to_keep: 1}
  config:
    num_env_runners: 1
    num_envs_per_env_runner: 8
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    hiddens: []
    dueling: false
    double_q: false
    lr: 0.001
    train_batch_size: 32
    training_intensity: 8  # one update for every 4 env steps
    num_steps_sampled_before_learning_starts: 1000
    target_network_update_freq: 1000
    epsilon: [[0, 1.0], [1000, 0.05]]
    replay_buffer_config: {type: EpisodeReplayBuffer, capacity: 100_000}
    min_sample_timesteps_per_iteration: 100
    min_time_s_per_iteration: 1
