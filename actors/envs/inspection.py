"""Finds in a built env what would make a run wrong without making it fail."""

from typing import Any

from gymnasium.envs.registration import EnvSpec

from headrace.actors.envs.batched import is_batched
from headrace.actors.envs.copies import EnvCopies
from headrace.actors.envs.factory import EnvFactory
from headrace.actors.envs.failures import exits_as_errors
from headrace.actors.envs.libraries import LibrarySource
from headrace.actors.envs.sharing import EnvsInUse
from headrace.actors.envs.simulators import building_another
from headrace.actors.envs.unwrapping import attributes_of, inner_env, layers_of, time_limits_of
from headrace.configs.loading.evaluation import evaluation_settings

_SIGNS_OF_LEARNING = {"count", "steps", "samples", "running", "moving", "ema", "momentum"}


def inspect_env(env_factory: EnvFactory, env: Any) -> list[tuple[str, str]]:
    """Returns a config key and a message for each notice about the run's first env, which may have been closed.

    Raises `EnvLookupError` if the run's other envs would be the same object.
    """
    _check_is_not_shared(env_factory, env)
    settings, notices = env_factory.settings, statistics_notices(env_factory, env)
    if isinstance(env_factory.source, EnvCopies):
        notices += env_factory.source.notices()
    shortest = min(time_limits_of(env), default=None)
    if settings.horizon and shortest is not None and shortest < settings.horizon:
        problem = f"is {settings.horizon}, but a TimeLimit of {shortest} steps ends episodes first."
        notices.append(("horizon", f"{problem} Remove that from env_config, env_wrappers or the env's own code."))
    is_from_library = isinstance(env_factory.source, LibrarySource)
    if settings.horizon and (is_from_library or env_factory.uses_vector_entry_point):
        limits = [key for key in ("max_episode_steps", "max_num_frames_per_episode") if key in settings.env_config]
        notices += [("horizon", f"takes the place of env_config's {key}.") for key in limits]
    if settings.preprocessor_pref == "deepmind" and env_factory.has_own_atari_preprocessing:
        message = "AtariPreprocessing takes the place of Headrace's own, so set frame_stack and clip_rewards yourself."
        notices.append(("env_wrappers", message))
    return notices


def statistics_notices(env_factory: EnvFactory, env: Any) -> list[tuple[str, str]]:
    """Returns a config key and a message for each wrapper that learns statistics, which no checkpoint holds."""
    notices = []
    for name in dict.fromkeys(type(layer).__name__ for layer in layers_of(env) if _keeps_statistics(layer)):
        key = "env_wrappers" if any(path.endswith(name) for path, _ in env_factory.wrappers) else "env"
        if "reward" in name.lower():
            effect = "reports returns on another scale. Scale rewards by a constant, or use clip_rewards."
        else:
            effect = "gives the policy other inputs than it learned on. Use observation_filter: MeanStdFilter instead."
        problem = f"{name} keeps running statistics inside each env, and no checkpoint holds them."
        notices.append((key, f"{problem} After a resume, in evaluation or under a loaded policy, a new env {effect}"))
    return notices


def _keeps_statistics(layer: Any) -> bool:
    """Whether a wrapper, or an object that it holds, has a mean and a count or a decay. Fixed statistics do not."""
    if inner_env(layer) is None or attributes_of(layer).get("_update_running_mean") is False:
        return False
    held = [value for value in attributes_of(layer).values() if value is not inner_env(layer)]
    for holder in (layer, *held):
        names = {str(name).lower().strip("_") for name in attributes_of(holder)}
        words = {word for name in names for word in name.split("_")}
        learns = words & _SIGNS_OF_LEARNING or names & {"n", "num", "n_obs", "num_obs"}
        if "mean" in words and learns and not callable(attributes_of(holder).get("mean")):
            return True
    return False


@exits_as_errors()
def _check_is_not_shared(env_factory: EnvFactory, first: Any) -> None:
    """Builds the envs that will share a process with the first, one at a time, unless they are bound to be new."""
    settings, in_use, layers = env_factory.settings, EnvsInUse(), list(layers_of(first))
    in_use.add([first])
    is_new = isinstance(env_factory.source, EnvSpec | LibrarySource | EnvCopies)
    is_new = is_new or type(layers[-1]) is env_factory.source
    if is_new or env_factory.gives_jax_env or settings.gym_env_vectorize_mode != "SYNC":
        return
    others = []
    if settings.num_envs_per_env_runner > 1 and not is_batched(first):
        others.append((env_factory, 1))
    if settings.evaluators and not settings.num_env_runners:
        others.append((env_factory.with_settings(evaluation_settings(settings, explore=False)), 0))
    for other, vector_index in others:
        with building_another(other):
            env = other.make(0, vector_index)
        env.close()
        in_use.add([env])
