# DroQ on HalfCheetah: SAC with regularised critics and 20 updates per env step, which want a GPU. Needs the mujoco extra.
halfcheetah-droq:
  env: HalfCheetah-v5
  run: SAC
  stop:
    num_env_steps_sampled_lifetime: 300_000
  checkpoint_config: {checkpoint_frequency: 25, num_to_keep: 2}
  config:
    num_env_runners: 1
    critic_layer_norm: true
    critic_dropout: 0.01
    actor_q: mean
    train_batch_size: 256
    training_intensity: 5120  # 20 updates per env step
    policy_delay: 20
    num_steps_sampled_before_learning_starts: 5000
    exploration_config: {random_timesteps: 5000}
    replay_buffer_config: {type: EpisodeReplayBuffer, capacity: 1_000_000}
    metrics_num_episodes_for_smoothing: 4
    min_sample_timesteps_per_iteration: 4000
