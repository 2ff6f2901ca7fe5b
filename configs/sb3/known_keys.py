"""Lists SB3's keys that an RL Zoo entry may not use, and what stands for each of SB3's keys in Headrace's configs."""

from collections.abc import Collection
from typing import NamedTuple

# RL Zoo evaluates these keys' text as Python.
EXPRESSIONS = ("policy_kwargs", "replay_buffer_kwargs", "normalize", "env_kwargs", "monitor_kwargs")
# These are the names of a run's length, in RL Zoo and in `learn`.
BUDGET_KEYS = ("n_timesteps", "total_timesteps")

_NO_SDE = "Headrace has no generalised state-dependent exploration (gSDE)."
_OWN_NETWORK = "Give a Flax module as model.custom_model."

# Each key is refused with its remedy, unless it has one of the values that ask for nothing. Null always is one.
UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "use_sde": (f"{_NO_SDE} --set use_sde=false trains without it, which is another experiment.", (False,)),
    "action_noise": ("Give noise_type and noise_std.", ()),
    "callback": ("SB3's callbacks need SB3's model. Headrace's go under callbacks.", ([],)),
    "vec_env_wrapper": ("Headrace has no VecEnv. Wrap each env with env_wrapper.", ([],)),
    "policy_kwargs.features_extractor_class": (_OWN_NETWORK, ()),
    "policy_kwargs.features_extractor_kwargs": (_OWN_NETWORK, ({},)),
}

_ONLY_FOR_SDE = "SB3 reads it only with use_sde"
WITHOUT_EFFECT = {
    "sde_sample_freq": _ONLY_FOR_SDE,
    "use_sde_at_warmup": _ONLY_FOR_SDE,
    "policy_kwargs.log_std_init": _ONLY_FOR_SDE,
    "policy_kwargs.use_expln": _ONLY_FOR_SDE,
    "policy_kwargs.clip_mean": _ONLY_FOR_SDE,
    "optimize_memory_usage": "the replay always stores each observation once",
    "replay_buffer_kwargs.copy_info_dict": "compute_reward always gets the steps' infos",
    "replay_buffer_kwargs.online_sampling": "a step's goals are always drawn when its episode ends",
    "replay_buffer_kwargs.max_episode_length": "the replay takes episodes of any length",
    "monitor_kwargs": "every number in an episode's last info is reported",
    "tensorboard_log": "the logs are written to the run directory",
    "verbose": "a run always shows its progress",
}


class Counterpart(NamedTuple):
    """What takes the place of one of SB3's keys."""

    keys: str = ""  # Headrace's keys, separated by spaces. An answer names those that the algorithm has.
    note: str = ""


_WIDTHS = (
    "model.fcnet_hiddens policy_model_config.fcnet_hiddens q_model_config.fcnet_hiddens actor_hiddens critic_hiddens"
)
_ACTIVATIONS = """model.fcnet_activation policy_model_config.fcnet_activation q_model_config.fcnet_activation
    actor_hidden_activation critic_hidden_activation"""
_BUDGET = Counterpart(note="Write stop: {num_env_steps_sampled_lifetime: N}, beside config.")
_RATIO = Counterpart("training_intensity", "That is batch_size x gradient_steps / (train_freq x n_envs).")
_NOISE = Counterpart("exploration_config.type exploration_config.stddev noise_units")

COUNTERPARTS = {
    **dict.fromkeys(BUDGET_KEYS, _BUDGET),
    "n_envs": Counterpart("num_envs_per_env_runner"),
    "env_kwargs": Counterpart("env_config"),
    "env_wrapper": Counterpart("env_wrappers"),
    "vec_env_wrapper": Counterpart("env_wrappers", "They wrap each env."),
    "normalize": Counterpart("observation_filter scale_rewards", "MeanStdFilter normalises observations only."),
    "policy": Counterpart(note="Remove it: the network follows from the observation space."),
    "policy_kwargs": Counterpart(f"{_WIDTHS} {_ACTIVATIONS}"),
    "net_arch": Counterpart(_WIDTHS),
    "activation_fn": Counterpart(_ACTIVATIONS),
    "features_extractor_class": Counterpart("model.custom_model"),
    "features_extractor_kwargs": Counterpart("model.custom_model_config"),
    "share_features_extractor": Counterpart("model.share_encoder"),
    "n_critics": Counterpart("twin_q num_critics"),
    "n_quantiles": Counterpart("num_quantiles"),
    "top_quantiles_to_drop_per_net": Counterpart("top_quantiles_to_drop_per_critic"),
    "learning_rate": Counterpart("lr actor_lr critic_lr alpha_lr"),
    "batch_size": Counterpart("train_batch_size"),
    "train_freq": _RATIO,
    "gradient_steps": _RATIO,
    "n_steps": Counterpart("n_step"),
    "target_update_interval": Counterpart("target_network_update_freq", "It counts env steps."),
    "max_grad_norm": Counterpart("grad_clip"),
    "ent_coef": Counterpart("initial_alpha", "With alpha_lr: 0 the temperature stays fixed."),
    "action_noise": _NOISE,
    "noise_type": _NOISE,
    "noise_std": _NOISE,
    "target_policy_noise": Counterpart("target_noise noise_units"),
    "replay_buffer_class": Counterpart("replay_buffer_config.type hindsight"),
    "replay_buffer_kwargs": Counterpart("replay_buffer_config hindsight"),
    "goal_selection_strategy": Counterpart("hindsight.strategy"),
    "copy_info_dict": Counterpart(note=f"Remove it: {WITHOUT_EFFECT['replay_buffer_kwargs.copy_info_dict']}."),
    "stats_window_size": Counterpart("metrics_num_episodes_for_smoothing"),
    "monitor_kwargs": Counterpart("info_metrics"),
    "callback": Counterpart("callbacks"),
    "device": Counterpart("num_gpus"),
    "eval_freq": Counterpart("evaluation_interval", "Give it a unit, as in 10000 steps."),
    "n_eval_episodes": Counterpart("evaluation_duration"),
    **dict.fromkeys(("use_sde", "use_sde_at_warmup", "sde_sample_freq", "log_std_init"), Counterpart(note=_NO_SDE)),
    **{
        key: Counterpart(note=f"Remove it: {WITHOUT_EFFECT[key]}.")
        for key in ("optimize_memory_usage", "tensorboard_log", "verbose")
    },
}


def answer_to(key: object, our_keys: Collection[str]) -> str | None:
    """Returns the error for one of SB3's keys in a config whose algorithm has `our_keys`, or None for any other key."""
    counterpart = COUNTERPARTS.get(str(key))
    if counterpart is None:
        return None
    available = [name for name in counterpart.keys.split() if name in our_keys]
    if counterpart.keys and not available:
        remedy = "This algorithm has no such setting. Remove it."
    elif available:
        remedy = f"Use {', '.join(available)}. {counterpart.note}".strip()
    else:
        remedy = counterpart.note
    return f"is a key of Stable-Baselines3. {remedy}"
