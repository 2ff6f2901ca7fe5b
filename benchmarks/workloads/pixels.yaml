# The Nature network on Pong.
pixels:
  env: PongNoFrameskip-v4
  run: DQN
  checkpoint_config: {checkpoint_frequency: 10, num_to_keep: 1}
  config:
    num_env_runners: 1
    num_envs_per_env_runner: 8
    model: {conv_filters: [[32, 8, 4, valid], [64, 4, 2, valid], [64, 3, 1, valid]]}
    frame_stack: 4
    hiddens: [512]
    dueling: false
    double_q: false
    lr: 0.0001
    train_batch_size: 32
    training_intensity: 2  # one update for every 16 env steps
    num_steps_sampled_before_learning_starts: 1000
    target_network_update_freq: 1000
    epsilon: [[0, 1.0], [1000, 0.05]]
    replay_buffer_config: {type: EpisodeReplayBuffer, capacity: 20_000}
    min_sample_timesteps_per_iteration: 100
    min_time_s_per_iteration: 1
