"""Names the result keys that a run can stop on, and RLlib's older names for them."""

import re
from collections.abc import Mapping
from typing import Any

STEPS = "num_env_steps_sampled_lifetime"
AGENT_STEPS = "num_agent_steps_sampled_lifetime"  # Only a run in a multi-agent env has it.
RETURN = "env_runners/episode_return_mean"
UPDATES = "learners/num_updates_lifetime"
TRAINED = "learners/num_env_steps_trained_lifetime"
EVALUATION_RETURN = f"evaluation/{RETURN}"
TIME = "time_total_s"
ITERATION = "training_iteration"
CLOCK = "timestamp"
EPSILON = "env_runners/epsilon"
# The result key of each learning rate, by its config key. They end as RLlib's do.
LEARNING_RATES = {
    "lr": "learners/default_optimizer_learning_rate",
    "actor_lr": "learners/policy_learning_rate",
    "critic_lr": "learners/qf_learning_rate",
    "alpha_lr": "learners/alpha_learning_rate",
    "value_lr": "learners/vf_learning_rate",
}
# The evaluations that must still meet a stop condition. Only a run with `evaluation_passes_to_stop` above 1 has it.
PASSES_LEFT = "evaluation/num_passes_left"

# Every run has these keys.
METRICS = (
    ITERATION,
    TIME,
    CLOCK,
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
    "fault_tolerance/num_healthy_workers",
    "fault_tolerance/num_restores",
)
# A run with `evaluation_interval` has these too.
EVALUATION_METRICS = (
    "evaluation/env_runners/episode_return_mean",
    "evaluation/env_runners/episode_return_min",
    "evaluation/env_runners/episode_return_max",
    "evaluation/env_runners/episode_len_mean",
    "evaluation/env_runners/num_episodes",
    "evaluation/num_updates_lifetime",
)
# An offline run has these too.
DATA_RETURN = "offline/data_return_mean"
DATA_DISCOUNTED_RETURN = "offline/data_discounted_return_mean"
HELD_OUT_TD_ERROR = "offline/held_out_td_error"
HELD_OUT_DISTANCE = "offline/held_out_action_distance"
FQE_RETURN = "offline/fqe_discounted_return"
OFFLINE_METRICS = (DATA_RETURN, DATA_DISCOUNTED_RETURN, HELD_OUT_TD_ERROR, HELD_OUT_DISTANCE, FQE_RETURN)
# The user's own keys start with these prefixes: metrics of episodes, and those that `on_train_result` adds.
EPISODE_METRICS = "env_runners/custom_metrics/"
EPISODE_GROUPS = (EPISODE_METRICS, f"evaluation/{EPISODE_METRICS}")
CALLBACK_METRICS = "custom_metrics/"
CUSTOM_GROUPS = (*EPISODE_GROUPS, CALLBACK_METRICS)

# Each of RLlib's older names maps to the current key.
OLDER_NAMES = {
    "episode_reward_mean": RETURN,
    "episode_reward_min": "env_runners/episode_return_min",
    "episode_reward_max": "env_runners/episode_return_max",
    "episode_return_mean": RETURN,
    "episode_len_mean": "env_runners/episode_len_mean",
    "timesteps_total": STEPS,
    "agent_timesteps_total": STEPS,
    "num_env_steps_sampled": STEPS,
    "env_runners/num_env_steps_sampled_lifetime": STEPS,
    "info/num_steps_sampled": STEPS,
    "info/num_env_steps_sampled": STEPS,
    "num_agent_steps_sampled": STEPS,
    "num_agent_steps_sampled_lifetime": STEPS,
    "info/num_env_steps_trained": "learners/num_env_steps_trained_lifetime",
    "learners/__all_modules__/num_env_steps_trained_lifetime": "learners/num_env_steps_trained_lifetime",
    "num_episodes_lifetime": "env_runners/num_episodes_lifetime",
    "num_healthy_workers": "fault_tolerance/num_healthy_workers",
    "info/num_steps_trained": "learners/num_env_steps_trained_lifetime",
    "num_env_steps_trained": "learners/num_env_steps_trained_lifetime",
    "num_env_steps_trained_lifetime": "learners/num_env_steps_trained_lifetime",
    "episodes_total": "env_runners/num_episodes_lifetime",
    "num_remote_worker_restarts": "fault_tolerance/num_remote_worker_restarts",
}


def is_built_in(key: str) -> bool:
    """Returns whether a key, or a group of keys, is Headrace's own in a result or in an evaluation's part of one."""
    own = METRICS + EVALUATION_METRICS
    return key in own or f"evaluation/{key}" in own or f"{key}/" in CUSTOM_GROUPS


def steps_of(result: Mapping[str, Any]) -> int:
    """Returns how far a run had come at this result: its env steps, or its updates if it is offline and makes none."""
    return result.get(STEPS) or result.get(UPDATES, 0)


def newest_name(written: str) -> str:
    """Returns the current name of a result key in any of RLlib's spellings. An unknown one only gets slashes."""
    name = written.replace(".", "/")
    if name in METRICS + EVALUATION_METRICS:
        return name
    if name.startswith("evaluation/"):
        return "evaluation/" + newest_name(name.removeprefix("evaluation/"))
    short = re.sub("^(sampler_results|env_runner_results|env_runners)/", "", name)
    for candidate in (OLDER_NAMES.get(short, short), short, f"env_runners/{short}"):
        if candidate in METRICS:
            return candidate
    return name
