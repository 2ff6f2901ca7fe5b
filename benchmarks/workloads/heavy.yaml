# Large networks and an update for every step: what the learner costs.
heavy:
  env: Pendulum-v1
  run: SAC
  checkpoint_config: {checkpoint_frequency: 10, num_to_keep: 1}
  config:
    num_env_runners: 1
    train_batch_size: 256
    training_intensity: 256
    num_steps_sampled_before_learning_starts: 1000
    replay_buffer_config: {type: EpisodeReplayBuffer, capacity: 100_000}
