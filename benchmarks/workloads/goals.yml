# Entries in RL Zoo's format. Headrace and Stable-Baselines3 both read this file, so their settings are the same.
bit_flipping:BitFlipping-v0:  # DQN
  n_timesteps: 50000
  n_envs: 8
  policy: MultiInputPolicy
  buffer_size: 50000
  batch_size: 128
  gamma: 0.9
  learning_rate: 0.001
  learning_starts: 1000
  train_freq: 1
  gradient_steps: 1
  target_update_interval: 1000
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}
  policy_kwargs: {net_arch: [256]}

gymnasium_robotics:FetchReach-v4:  # SAC, with the values of RL Zoo's entry for FetchReach
  n_timesteps: 20000
  policy: MultiInputPolicy
  buffer_size: 1000000
  batch_size: 256
  gamma: 0.95
  learning_rate: 0.001
  learning_starts: 1000
  normalize: {norm_reward: false}  # RL Zoo normalises rewards too, which the libraries do not do quite alike
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}
  policy_kwargs: {net_arch: [64, 64]}
