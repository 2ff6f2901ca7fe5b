guess:
  env: guess:Guess
  run: DQN
  stop: {env_runners/episode_return_mean: 9}
  checkpoint_config: {checkpoint_frequency: 4, num_to_keep: 2}
  config:
    num_env_runners: 5
    num_envs_per_env_runner: 2
    model: {fcnet_hiddens: [16]}
    hiddens: []
    gamma: 0.5
    training_intensity: 4
    epsilon: [[0, 1.0], [50_000, 0.0]]  # slowly, so that the run outlasts the faults
    replay_buffer_config: {capacity: 200_000}
    min_sample_timesteps_per_iteration: 500
    resource_timeout_s: 180
    delay_between_env_runner_restarts_s: 1
