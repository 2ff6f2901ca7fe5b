# FlashSAC on HalfCheetah for a million steps, at a size for two cores. Needs the mujoco extra.
halfcheetah-flashsac:
  env: HalfCheetah-v5
  run: FlashSAC
  stop:
    num_env_steps_sampled_lifetime: 1_000_000
  checkpoint_config: {checkpoint_frequency: 25, num_to_keep: 2}
  config:
    num_env_runners: 1
    num_envs_per_env_runner: 4
    q_model_config: {fcnet_hiddens: [64, 64]}
    policy_model_config: {fcnet_hiddens: [64]}
    block_expansion: 2
    train_batch_size: 128
    training_intensity: 384  # three updates per env step
    num_steps_sampled_before_learning_starts: 5000
    exploration_config: {random_timesteps: 5000}
    # Narrower layers of unit length turn more slowly at one learning rate, so the rates are above the published ones.
    critic_lr: [[0, 0.001], [50_000, 0.0004], [1_000_000, 0.0001]]
    actor_lr: [[0, 0.001], [50_000, 0.0004], [1_000_000, 0.0001]]
    alpha_lr: [[0, 0.001], [1_000_000, 0.0001]]
    metrics_num_episodes_for_smoothing: 4
    min_sample_timesteps_per_iteration: 4000
