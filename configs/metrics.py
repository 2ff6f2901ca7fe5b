"""The result keys that a run can stop on, and RLlib's older names for them."""

STEPS = "num_env_steps_sampled_lifetime"
RETURN = "env_runners/episode_return_mean"
TIME = "time_total_s"
ITERATION = "training_iteration"

METRICS = (
    ITERATION,
    TIME,
    STEPS,
    "num_env_steps_per_s",
    RETURN,
    "env_runners/episode_return_min",
    "env_runners/episode_return_max",
    "env_runners/episode_len_mean",
    "env_runners/num_episodes_lifetime",
    "env_runners/policy_lag_mean",
    "env_runners/policy_lag_max",
    "learners/num_updates_lifetime",
    "learners/num_updates_per_s",
    "learners/num_env_steps_trained_lifetime",
    "learners/num_compilations",
    "learners/compile_time_s",
    "learners/wait_fraction",
    "replay/size",
    "replay/bytes",
    "replay/ratio",
    "replay/num_incomplete_rows_dropped",
    "replay/num_late_priorities_dropped",
    "fault_tolerance/num_remote_worker_restarts",
)

OLDER_NAMES = {
    "episode_reward_mean": RETURN,
    "episode_return_mean": RETURN,
    "sampler_results/episode_reward_mean": RETURN,
    "env_runners/episode_reward_mean": RETURN,
    "episode_len_mean": "env_runners/episode_len_mean",
    "sampler_results/episode_len_mean": "env_runners/episode_len_mean",
    "timesteps_total": STEPS,
    "agent_timesteps_total": STEPS,
    "num_env_steps_sampled": STEPS,
    "info/num_steps_sampled": STEPS,
    "env_runners/num_env_steps_sampled_lifetime": STEPS,
    "info/num_steps_trained": "learners/num_env_steps_trained_lifetime",
    "num_env_steps_trained": "learners/num_env_steps_trained_lifetime",
    "num_env_steps_trained_lifetime": "learners/num_env_steps_trained_lifetime",
    "episodes_total": "env_runners/num_episodes_lifetime",
    "num_remote_worker_restarts": "fault_tolerance/num_remote_worker_restarts",
}
