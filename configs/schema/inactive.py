"""Finds the keys that have no effect, given the other keys or the env, so that each one that was set gets a notice.

The rules here hold for every algorithm. An algorithm's own rules are methods of its settings class.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from headrace.configs.diagnostics import Origins
from headrace.configs.loading.entries import path_of
from headrace.configs.loading.files import KeyPath
from headrace.configs.networks.images import misfits
from headrace.configs.networks.shapes import dense_stacks, layers_before_lstm, with_model
from headrace.configs.recipes.summary import ORIGIN as RECIPE
from headrace.configs.rllib.legacy import KEYS_OF_OUR_DUMP
from headrace.configs.schema import memory
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.common import Settings
from headrace.configs.schema.data import ReadingSettings
from headrace.configs.schema.initializers import TARGETS
from headrace.configs.schema.rules import Inactive, under
from headrace.configs.schema.sections import (
    CONV_KEYS,
    CriticSettings,
    EncoderSettings,
    NetworkSettings,
    NoiseExploration,
)

if TYPE_CHECKING:
    from headrace.core.specs import Specs

_REMOTE_RUNNER_KEYS = """
    num_cpus_per_env_runner custom_resources_per_env_runner restart_failed_env_runners ignore_env_runner_failures
    max_num_env_runner_restarts delay_between_env_runner_restarts_s num_consecutive_env_runner_failures_tolerance
    env_runner_health_probe_timeout_s env_runner_restore_timeout_s num_gpus_per_env_runner"""
_EVALUATION_KEYS = "evaluation_duration evaluation_duration_unit evaluation_sample_timeout_s evaluation_config"
_IMPALA_OPTIONS = ("impala_spectral_norm", "impala_pool_size")
_FCNET_KEYS = "fcnet_hiddens fcnet_activation"
_WITH_CUSTOM_MODEL = "with custom_model. post_fcnet_hiddens adds layers after it"


def notices(rules: Iterable[Inactive], values: BaseModel, origins: Origins) -> list[str]:
    """Returns a notice for each of the rules' keys that the user set, with the first reason that applies to it."""
    # A run's own params.json has every key, so there only those that differ from their defaults were chosen.
    is_dump = all((key,) in origins for key in KEYS_OF_OUR_DUMP)
    defaults = type(values).model_construct() if is_dump else None
    notice_by_path: dict[KeyPath, str] = {}
    for keys, reason in rules:
        for path in map(path_of, keys.split()):
            if path not in origins or origins[path].where == RECIPE:
                continue
            value = _value_at(values, path)
            if _is_off(value):
                continue
            if defaults is None or _as_plain_data(value) != _as_plain_data(_value_at(defaults, path)):
                notice_by_path.setdefault(path, origins[path].says(f"has no effect {reason}."))
    return list(notice_by_path.values())


def for_settings(settings: Settings) -> Iterator[Inactive]:
    """Yields the keys that other keys switch off."""
    yield from _shared_keys(settings)
    yield from memory.inactive_keys(settings)
    yield from _exploration_keys(settings)
    yield from settings.inactive_keys()
    if settings.run in ALGORITHMS:  # A user's algorithm may build its networks from any key.
        yield from settings.inactive_network_keys()
        yield from _encoder_keys(settings)
        yield from _dense_layer_keys(settings)


def for_env(settings: Settings, specs: "Specs", is_atari: bool) -> Iterator[Inactive]:
    """Yields the keys that have nothing to act on in this env. `is_atari` says that our preprocessing applies."""
    if not is_atari:
        yield Inactive("model.dim", "without the Atari preprocessing")
        yield Inactive("model.framestack", "without the Atari preprocessing. frame_stack stacks any observation")
        if settings.preprocessor_pref == "deepmind":
            yield Inactive("preprocessor_pref", "since the env does not show the raw screen of an Atari game")
    elif "frame_stack" in settings.model_fields_set:
        yield Inactive("model.framestack", "beside frame_stack")
    if not specs.agents:
        yield Inactive("observe_agent_id", "since the env is not a multi-agent env")
        if settings.count_steps_by == "agent_steps":
            yield Inactive("count_steps_by", "since the env is not a multi-agent env")
    if specs.action.discrete:
        yield Inactive("action_bound", "with discrete actions")
    elif max(map(abs, specs.action.low + specs.action.high), default=0) < (settings.action_bound or 0):
        yield Inactive("action_bound", "since the env's own bounds are within it")
    if not specs.action.discrete:
        yield Inactive("action_mask_key", "with continuous actions")
    elif specs.mask is None:
        names = ", ".join(leaf.name for leaf in specs.leaves)
        yield Inactive("action_mask_key", f"since obs[{settings.action_mask_key!r}] is not among {names}")
    if settings.observation_filter != "NoFilter" and not specs.filtered:
        yield Inactive(
            "observation_filter",
            "since the observation holds only what is never normalised: categories, the action mask and, "
            "without filter_pixels, pixels",
        )
    if not any(leaf.holds_pixels for leaf in specs.leaves):
        yield Inactive("filter_pixels", "since the observation has no image of uint8 or bool")
    if not any(leaf.image_axes and len(leaf.shape) > 2 for leaf in specs.leaves):
        yield Inactive("image_channels", "since the observation has no image with an axis of channels")
    if settings.run in ALGORITHMS:
        yield from _network_keys_for(settings, specs)
        yield from settings.inactive_network_keys_for(specs)
        yield from _initializer_keys_for(settings, specs)


def _shared_keys(settings: Settings) -> Iterator[Inactive]:
    """Yields the shared keys that belong to a feature which is off."""
    if not settings.replay_buffer_config.prioritized:
        priority_keys = under("replay_buffer_config", "alpha beta prioritized_replay_eps")
        yield Inactive(f"{priority_keys} final_prioritized_replay_beta", "with uniform replay")
        yield Inactive("prioritized_replay_beta_annealing_timesteps", "with uniform replay")
    if settings.final_prioritized_replay_beta is None:
        yield Inactive("prioritized_replay_beta_annealing_timesteps", "without final_prioritized_replay_beta")
    if not settings.evaluation_interval:
        yield Inactive(_EVALUATION_KEYS, "without evaluation_interval, except on a call of evaluate()")
        yield Inactive("evaluation_num_env_runners evaluation_passes_to_stop", "without evaluation_interval")
    if settings.observation_filter == "NoFilter":
        yield Inactive("filter_pixels", "without observation_filter: MeanStdFilter")
    if not settings.scale_rewards:
        yield Inactive("max_scaled_return", "without scale_rewards")
    if not settings.grad_clip:
        yield Inactive("grad_clip_by", "without grad_clip")
    if not settings.demonstrations.source:
        yield Inactive(under("demonstrations", " ".join(ReadingSettings.model_fields)), "without demonstrations.source")
    if not settings.augmentation:
        yield Inactive("augmentation_config", "without augmentation")
    if settings.ape_x or settings.training_intensity:
        yield Inactive("rollout_fragment_length", "where training_intensity is set")
    if not settings.num_env_runners:
        in_process = "with num_env_runners: 0, where everything runs in this process"
        yield Inactive(_REMOTE_RUNNER_KEYS, in_process)
        yield Inactive("num_cpus_for_main_process resource_timeout_s", "with num_env_runners: 0, except in a sweep")
        if settings.evaluation_num_env_runners:
            yield Inactive("evaluation_num_env_runners", in_process)
    if settings.num_gpus == 0 or (settings.num_gpus is None and not settings.num_env_runners):
        yield Inactive("_fake_gpus", "unless num_gpus is above 0")


def _exploration_keys(settings: Settings) -> Iterator[Inactive]:
    """Yields the unused keys of `exploration_config`, whichever section class the algorithm has there."""
    exploration = getattr(settings, "exploration_config", None)
    if exploration is None:
        return
    if not settings.explore:
        every_key = under("exploration_config", " ".join(type(exploration).model_fields))
        yield Inactive(every_key, "on training with explore: false")
    if exploration.type.startswith("PerWorker") and not settings.num_env_runners:
        plain_type = exploration.type.removeprefix("PerWorker")
        yield Inactive("exploration_config.type", f"beyond that of {plain_type} with num_env_runners: 0")
    if isinstance(exploration, NoiseExploration):
        yield from exploration.inactive_keys(has_remote_runners=settings.num_env_runners > 0)


def _encoder_keys(settings: Settings) -> Iterator[Inactive]:
    """Yields the encoder keys that no encoder reads."""
    for key, encoders in settings.encoders_by_key().items():
        is_custom = [bool(encoder.custom_model) for encoder in encoders]
        if not encoders:
            yield Inactive(key, "since each network that has an encoder sets this key itself")
        elif key.endswith(tuple(CONV_KEYS.split())) and all(is_custom):
            yield Inactive(key, "with custom_model, which takes the place of the convolutions")
        elif key.endswith("conv_filters") and all(each.impala_channels or each.custom_model for each in encoders):
            yield Inactive(key, "with impala_channels, whose encoder takes the place of these convolutions")
        elif key.endswith(_IMPALA_OPTIONS) and not any(encoder.impala_channels for encoder in encoders):
            yield Inactive(key, "without impala_channels")
        elif key.endswith("custom_model_config") and not any(is_custom):
            yield Inactive(key, "without custom_model")


def _dense_layer_keys(settings: Settings) -> Iterator[Inactive]:
    """Yields the keys of dense layers that are not built, whatever the env."""
    for name, section in _network_sections(settings).items():
        # A critic keeps these layers if it takes the action as an input, which only the env tells.
        if not isinstance(section, CriticSettings) and _has_custom_model(settings, section):
            yield Inactive(under(name, _FCNET_KEYS), _WITH_CUSTOM_MODEL)
        for stack in ("fcnet", "fusionnet", "post_fcnet"):
            if getattr(section, f"{stack}_hiddens", None) == []:
                yield Inactive(f"{name}.{stack}_activation", f"without {stack}_hiddens")


def _network_keys_for(settings: Settings, specs: "Specs") -> Iterator[Inactive]:
    """Yields the keys of layers that are not built for these spaces."""
    sections = _network_sections(settings)
    images = [leaf for leaf in specs.leaves if leaf.image_axes]
    if not images:
        for leaf in specs.leaves:
            if axes := leaf.grid_axes(settings.image_channels):
                for key, reason in misfits(leaf, axes, settings).items():
                    yield Inactive(key, f"since {reason}, so that small grid is flattened")
        for name in ("model", *sections):
            yield Inactive(under(name, CONV_KEYS), "since no part of the observation is an image")
    for name, section in sections.items():
        takes_action = isinstance(section, CriticSettings) and not specs.action.discrete
        if takes_action:
            continue
        if _has_custom_model(settings, section):
            yield Inactive(under(name, _FCNET_KEYS), _WITH_CUSTOM_MODEL)
        elif len(images) == len(specs.leaves):
            yield Inactive(under(name, _FCNET_KEYS), "on images. post_fcnet_hiddens adds layers after the convolutions")


def _initializer_keys_for(settings: Settings, specs: "Specs") -> Iterator[Inactive]:
    """Yields the initialisers of layers that no network has."""
    networks = _network_sections(settings)
    has_images = any(leaf.image_axes for leaf in specs.leaves)
    for name, section in settings:
        if not (isinstance(section, EncoderSettings) and section.initializers):
            continue
        built = {"post_fcnet"} if networks else {"post_fcnet", "fcnet"}  # DDPG's layers are not in a section.
        readers: list[EncoderSettings] = [section] if name in networks or not networks else [*networks.values()]
        for network in readers:
            network = with_model(network, settings)  # type: ignore[arg-type]
            if has_images and not network.custom_model:
                built.add("conv")
            if isinstance(network, NetworkSettings):
                takes_action = isinstance(network, CriticSettings) and not specs.action.discrete
                stacks = layers_before_lstm(network, specs) + dense_stacks(network, specs, takes_action)
                built |= {stack.name for stack in stacks if stack.widths}
        for target in TARGETS:
            stack = target.rpartition("_")[0]
            if stack not in built:
                yield Inactive(f"{name}.initializers.{target}.name", f"since there are no {stack} layers")


def _network_sections(settings: Settings) -> dict[str, NetworkSettings]:
    return {name: section for name, section in settings if isinstance(section, NetworkSettings)}


def _has_custom_model(settings: Settings, section: NetworkSettings) -> bool:
    """Returns whether the section sets `custom_model` or inherits it from `model`."""
    return bool(section.custom_model or "model.custom_model" in settings.custom_models)


def _value_at(values: Any, path: KeyPath) -> Any:
    """Returns the value of a nested key, or None if there is no such key."""
    for key in path:
        # The key `_fake_gpus` is the field `fake_gpus`.
        values = values.get(key) if isinstance(values, dict) else getattr(values, key.removeprefix("_"), None)
    return values


def _as_plain_data(value: object) -> object:
    return value.model_dump() if isinstance(value, BaseModel) else value


def _is_off(value: object) -> bool:
    """Returns whether a value switches its feature off or leaves it to us, in which case it needs no notice."""
    return value is None or value is False or value in ([], {}, "auto")
