"""Rewrites those of RLlib's older keys whose values change too, and not only their names.

Plain renames are in `known_keys.py`, and the keys for exploration are in `legacy_exploration.py`.
"""

from typing import Any, Literal

from headrace.configs.diagnostics import Diagnostics, Origin
from headrace.configs.loading.entries import DEFAULT_RANK, Entries, Entry, Layer
from headrace.configs.rllib import callbacks, legacy_exploration, legacy_memory
from headrace.configs.rllib.initializers import check_initializers
from headrace.configs.schema.algorithms import DDPGSettings, DQNSettings, QSettings, SACSettings
from headrace.configs.schema.common import Settings
from headrace.configs.schema.values import PRIORITIZED_BUFFERS, UNIFORM_BUFFERS, Count, NonNegative, PositiveCount

# A dump is a params.json, in which a run has written every key. A config with this many keys is taken for RLlib's.
MIN_KEYS_OF_RLLIB_DUMP = 70
# Headrace's own dumps are as long, and are told apart by these keys.
KEYS_OF_OUR_DUMP = {"action_mask_key", "max_policy_lag", "resource_timeout_s", "stall_timeout_s"}
MIN_KEYS_OF_OUR_EARLY_DUMPS = 50

_SAC_NETWORKS = ("q_model_config", "policy_model_config")
_KEYS_OF_EVERY_NETWORK = {"conv_activation", "fcnet_hiddens", "post_fcnet_hiddens", "custom_model_config"}

# `rewrite` reads these keys, which are not in the schema.
KEYS = [
    "batch_mode",
    "beta_annealing_fraction",
    "exploration_fraction",
    "exploration_noise_type",
    "exploration_should_anneal",
    "gpu",
    "lr_schedule",
    "model_config",
    "normalize_actions",
    "num_gpus_per_learner",
    "num_learners",
    "per_worker_exploration",
    "prioritized_replay",
    "schedule_max_timesteps",
    "soft_q",
    "train_batch_size_per_learner",
    *callbacks.FUNCTION_KEYS,
    *legacy_memory.KEYS,
    *(f"exploration_config.{part}" for part in legacy_exploration.EPSILON_PARTS),
]


def rewrite(entries: Entries, kind: type[Settings]) -> None:
    """Replaces the older keys among the entries with keys of the settings class `kind`."""
    _rewrite_model_config(entries, kind)
    legacy_memory.rewrite(entries, kind)
    check_initializers(entries)
    callbacks.rewrite_functions(entries)
    _rewrite_superseded_keys(entries)
    _rewrite_per_learner_keys(entries)
    _rewrite_prioritized_replay(entries, kind)
    legacy_exploration.rewrite_exploration_type(entries, kind)
    legacy_exploration.rewrite_schedule_fractions(entries, kind)
    if issubclass(kind, DDPGSettings):
        legacy_exploration.rewrite_noise_annealing(entries)
    _check_batch_mode(entries, kind)
    _check_normalize_actions(entries, kind)
    legacy_exploration.rewrite_greedy_evaluation(entries)
    if issubclass(kind, QSettings):
        legacy_exploration.rewrite_epsilon(entries, kind)
        _rewrite_lr_schedule(entries)


def without_leftovers(layer: Layer, diagnostics: Diagnostics) -> Layer:
    """Returns the layer without the keys that RLlib wrote into a params.json but did not read.

    Such a dump has every key. Beside one that was set it has the default of its older or newer twin, and the two would
    conflict. A dump of Headrace's own is only brought up to date, and any other layer is returned as it is.
    """
    values = dict(layer.values)
    if values.keys() >= KEYS_OF_OUR_DUMP:
        is_early_dump = len(values) >= MIN_KEYS_OF_OUR_EARLY_DUMPS and "image_channels" not in values
        return layer._replace(values=with_unset_conv_activations(values)) if is_early_dump else layer
    if len(values) < MIN_KEYS_OF_RLLIB_DUMP:
        return layer

    def drop(*path: str) -> None:
        section = values
        if len(path) > 1:
            section = dict(values.get(path[0]) or {})  # The caller's own dict must not change.
            values[path[0]] = section
        if section.pop(path[-1], None) is not None:
            origin = Origin(layer.where(path), ".".join(path))
            diagnostics.notice(origin, "has no effect beside the key that RLlib read.")

    if values.get("_train_batch_size_per_learner"):
        drop("train_batch_size")
    for key in values.get("_model_config") or ():
        older_key = key.replace("head_", "post_")
        drop("model", older_key)
        for network in _SAC_NETWORKS:
            if network in values:
                drop(network, older_key)
    if "alpha_lr" in values:
        if values.get("enable_rl_module_and_learner"):
            drop("optimization")
        else:
            for key in ("actor_lr", "critic_lr", "alpha_lr"):
                drop(key)
    if values.get("_model_config") and "hiddens" in values:
        drop("hiddens")
    if isinstance(values.get("prioritized_replay"), bool) and "replay_buffer_config" in values:
        drop("replay_buffer_config", "type")
    smoothing = values.get("smooth_target_policy")
    if isinstance(smoothing, list) and len(smoothing) == 1:  # A stray comma in RLlib's TD3 makes it a tuple.
        values["smooth_target_policy"] = smoothing[0]
    return layer._replace(values=values)


def with_unset_conv_activations(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a resolved config from the time of checkpoint format 2, with `auto` for each network's `relu`.

    Back then, `conv_activation: relu` in a network's section meant that the one in `model` applied.
    """
    updated = dict(config)
    for name, section in config.items():
        is_network = isinstance(section, dict) and section.keys() >= _KEYS_OF_EVERY_NETWORK
        if is_network and name != "model" and section["conv_activation"] == "relu":
            updated[name] = section | {"conv_activation": "auto"}
    return updated


def _rewrite_model_config(entries: Entries, settings_type: type[Settings]) -> None:
    """Moves the keys of `model_config`, from RLlib's new API stack, into the sections of the networks.

    That stack has a single model config. SAC uses it for all its networks, and DQN's heads are in it too.
    """
    for path in [path for path in entries.by_path if path[0] == "model_config"]:
        entry = entries.by_path.pop(path)
        keys = path[1:]
        if not keys and not entry.value:
            continue
        if issubclass(settings_type, DQNSettings):
            entries.put("hiddens", Entry([], entry.origin, DEFAULT_RANK))
            if keys == ("head_fcnet_hiddens",):
                entries.rename(entry, "hiddens", entry.value)
                continue
            if keys == ("head_fcnet_activation",):
                if entry.value != "relu":
                    entries.diagnostics.problem(entry.origin, "must be relu, as DQN's heads are.")
                continue
        if keys:
            keys = (str(keys[0]).replace("head_fcnet", "post_fcnet"), *keys[1:])
        is_for_each_network = issubclass(settings_type, SACSettings) and bool(keys) and "fcnet" in keys[0]
        sections = _SAC_NETWORKS if is_for_each_network else ("model",)
        for section in sections:
            entries.put((section, *keys), entry)


def _rewrite_superseded_keys(entries: Entries) -> None:
    """Renames the older keys that, unlike other aliases, give way to the current key if a layer has both."""

    def rename(old: Entry, new_key: str, value: Any) -> None:
        current = entries.get(new_key)
        if current and current.rank == old.rank:
            entries.diagnostics.notice(old.origin, f"has no effect beside {new_key}.")
        else:
            entries.rename(old, new_key, value)

    if gpu := entries.take("gpu", bool):
        rename(gpu, "num_gpus", int(gpu.value))
    for network in _SAC_NETWORKS:
        if sizes := entries.take(f"{network}.hidden_layer_sizes"):
            rename(sizes, f"{network}.fcnet_hiddens", sizes.value)
        if activation := entries.take(f"{network}.hidden_activation"):
            rename(activation, f"{network}.fcnet_activation", activation.value)


def _rewrite_per_learner_keys(entries: Entries) -> None:
    """Multiplies the keys that end in `_per_learner` by `num_learners`, for Headrace's single learner."""
    learners = 1
    if count := entries.take("num_learners", Count):
        learners = max(1, count.value)
        entries.diagnostics.notice(
            count.origin, "only multiplies the keys that end in _per_learner: there is one learner."
        )
    if batch_size := entries.take("train_batch_size_per_learner", PositiveCount):
        entries.rename(batch_size, "train_batch_size", batch_size.value * learners)
    if gpus := entries.take("num_gpus_per_learner", NonNegative):
        if gpus.value or "num_gpus" not in entries:
            entries.rename(gpus, "num_gpus", gpus.value * learners)
        else:
            entries.diagnostics.notice(gpus.origin, "has no effect beside num_gpus.")


def _rewrite_prioritized_replay(entries: Entries, settings_type: type[Settings]) -> None:
    """Turns the switch `prioritized_replay` into `replay_buffer_config.type`."""
    prioritized = entries.take("prioritized_replay", bool)
    if not prioritized:
        return
    buffer_type = entries.get("replay_buffer_config.type")
    if settings_type.ape_x and not prioritized.value:
        entries.diagnostics.notice(prioritized.origin, "has no effect: as in RLlib, Ape-X does not consult it.")
    elif not buffer_type or buffer_type.rank != prioritized.rank:
        buffers = PRIORITIZED_BUFFERS if prioritized.value else UNIFORM_BUFFERS
        entries.rename(prioritized, "replay_buffer_config.type", buffers[0])
    elif ("Prioritized" in str(buffer_type.value)) != prioritized.value:
        entries.report_conflict(prioritized, buffer_type)


def _rewrite_lr_schedule(entries: Entries) -> None:
    """Stores `lr_schedule` as `lr`, which takes a schedule too."""
    if schedule := entries.take("lr_schedule"):
        entries.discard_from_layer("lr", schedule.rank)
        entries.diagnostics.renamed(schedule.origin, "is read as lr, and overrides it.")
        entries.put("lr", schedule)


def _check_batch_mode(entries: Entries, settings_type: type[Settings]) -> None:
    """Removes `batch_mode`, and refuses `complete_episodes` where it would decide the replay ratio."""
    mode = entries.take("batch_mode", Literal["truncate_episodes", "complete_episodes"])
    if not mode or mode.value != "complete_episodes":
        return
    intensity = entries.get("training_intensity")
    default = settings_type.model_fields["training_intensity"].default
    if settings_type.ape_x or (intensity.value if intensity else default) is not None:
        entries.diagnostics.notice(mode.origin, "has no effect: training_intensity sets the replay ratio.")
    else:
        entries.diagnostics.problem(
            mode.origin,
            "complete_episodes is not supported, since the replay ratio would follow the episodes' length. "
            "Set training_intensity.",
        )


def _check_normalize_actions(entries: Entries, settings_type: type[Settings]) -> None:
    """Removes `normalize_actions`, and refuses `false` for SAC, whose policy it would change."""
    normalize = entries.take("normalize_actions", bool)
    if not normalize or normalize.value:
        return
    if issubclass(settings_type, SACSettings):
        entries.diagnostics.problem(
            normalize.origin, "false, an unsquashed Gaussian, is not supported. Remove the key."
        )
    else:
        entries.diagnostics.notice(normalize.origin, "has no effect: actions are always scaled to their bounds.")
