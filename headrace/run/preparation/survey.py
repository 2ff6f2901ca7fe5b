"""Builds an env and plays it briefly, to find the facts that a recipe is chosen by."""

from typing import Any

from headrace.actors.envs.atari import is_wrapped_atari
from headrace.actors.envs.factory import EnvFactory
from headrace.actors.envs.libraries import LibrarySource
from headrace.actors.envs.random_play import play_randomly
from headrace.actors.envs.simulators import find_simulator, keep_for_training, keeping_simulators
from headrace.actors.envs.unwrapping import layers_of, time_limits_of
from headrace.actors.envs.vector import probe_group
from headrace.cluster import machine
from headrace.configs.loading.experiment import Experiment
from headrace.configs.networks.images import with_image_axes
from headrace.configs.recipes.facts import EnvFacts, Measurements
from headrace.core import imports
from headrace.run.preparation.preflight import explaining_env_errors

_STEPS_TO_TIME = 500
_STEPS_TO_FIND_A_LIMIT = 12_000


@keeping_simulators()
def survey_env(experiment: Experiment, measured: Measurements | None) -> EnvFacts:
    """Returns the facts about an experiment's env. Unless `measured` is given, that takes a second of random play."""
    settings = experiment.settings
    imports.look_in(experiment.directory)
    with explaining_env_errors(experiment):
        env_factory = EnvFactory(experiment.env, settings)
        probe = probe_group(env_factory)
        simulator = find_simulator(env_factory)
        is_atari = is_wrapped_atari(probe.first)
        is_vectorized = (
            env_factory.gives_jax_env
            or env_factory.uses_vector_entry_point
            or isinstance(env_factory.source, LibrarySource)
        )
        time_limit = _declared_time_limit(probe.first, env_factory)
        if measured is None and (is_vectorized or simulator):
            # One of these alone says nothing about the cost of a step in a batch, and each ends its own episodes.
            measured = Measurements(cores=machine.cores(), time_limit=time_limit)
        elif measured is None:
            measured = _measure(env_factory, experiment.env_name, time_limit, has_limit=bool(time_limit or is_atari))
    is_exclusive = bool(simulator and simulator.is_exclusive)
    if is_exclusive and "num_env_runners" in settings.model_fields_set and not settings.num_env_runners:
        keep_for_training(env_factory)
    return EnvFacts(
        specs=with_image_axes(probe.specs, settings),
        measured=measured,
        reward_threshold=_reward_threshold(probe.first, env_factory),
        is_atari=is_atari,
        is_vectorized=is_vectorized,
        batch_size=probe.count if simulator else None,
        is_exclusive=is_exclusive,
    )


def _measure(env_factory: EnvFactory, env_name: str, time_limit: int | None, has_limit: bool) -> Measurements:
    """Times random play, and looks in it for a time limit that the env keeps by itself."""
    play = play_randomly(env_factory, env_name, _STEPS_TO_TIME if has_limit else _STEPS_TO_FIND_A_LIMIT)
    lengths = play.episode_lengths
    have_one_length = len(lengths) > 1 and len(set(lengths)) == 1
    if not has_limit and lengths and (play.has_truncated or have_one_length):
        time_limit = max(lengths)
    return Measurements(
        cores=machine.cores(),
        step_s=play.step_s,
        cpu_share=play.cpu_share,
        time_limit=time_limit,
        may_never_end=not (has_limit or time_limit),
        longest_episode=max(*lengths, play.steps - sum(lengths), 0),
        episodes=len(lengths),
    )


def _declared_time_limit(env: Any, env_factory: EnvFactory) -> int | None:
    limits = [env_factory.settings.horizon, *time_limits_of(env)]
    return min(filter(None, limits), default=None)


def _reward_threshold(env: Any, env_factory: EnvFactory) -> float | None:
    """Returns the return at which the env's registration calls it solved, if it has one."""
    for spec in (env_factory.source, *(getattr(layer, "spec", None) for layer in layers_of(env))):
        threshold = getattr(spec, "reward_threshold", None)
        if threshold is not None:
            return float(threshold)
    return None
