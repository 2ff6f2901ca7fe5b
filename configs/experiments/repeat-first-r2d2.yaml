# R2D2 on POPGym's RepeatFirstEasy, where the first card must be remembered for 51 steps. Needs popgym.
repeat-first-r2d2:
  env: popgym-RepeatFirstEasy-v0
  run: R2D2
  stop:
    env_runners/episode_return_mean: 0.95
    num_env_steps_sampled_lifetime: 300_000
  config:
    num_env_runners: 1
    num_envs_per_env_runner: 8
    model: {fcnet_hiddens: [32], fcnet_activation: relu, lstm_cell_size: 32, max_seq_len: 20}
    hiddens: [32]
    zero_init_states: false
    replay_buffer_config: {type: PrioritizedEpisodeReplayBuffer, alpha: 0.9, beta: 0.6, replay_burn_in: 4}
    scale_rewards: true  # a step's reward is only 1/51
    gamma: 0.9
    lr: 0.003
    adam_epsilon: 1.0e-8
    train_batch_size: 768  # 32 sequences of 24 steps
    training_intensity: 48  # an update every 16 env steps
    epsilon: [[0, 1.0], [20_000, 0.005]]
    min_sample_timesteps_per_iteration: 5000
