# XQC on HalfCheetah for a million steps, with its published settings, which want a GPU. Needs the mujoco extra.
halfcheetah-xqc-gpu:
  env: HalfCheetah-v5
  run: XQC
  stop:
    num_env_steps_sampled_lifetime: 1_000_000
  checkpoint_config: {checkpoint_frequency: 25, num_to_keep: 2}
  config:
    num_env_runners: 1
    metrics_num_episodes_for_smoothing: 4
    min_sample_timesteps_per_iteration: 4000
