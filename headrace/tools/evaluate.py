"""Implements `headrace evaluate`: plays a checkpoint's policy in its env, and can record a video of it."""

import logging
import math
import reprlib
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from headrace.actors.envs.factory import EnvFactory
from headrace.actors.envs.failures import blaming_env
from headrace.actors.envs.inspection import statistics_notices
from headrace.actors.envs.lookup import EnvLookupError, names_code
from headrace.actors.envs.simulators import keeping_simulators
from headrace.actors.envs.spaces import SpaceError
from headrace.actors.envs.unwrapping import time_limits_of
from headrace.actors.envs.vector import open_group
from headrace.actors.evaluator import Evaluator
from headrace.checkpoint import exact_values, supplied
from headrace.checkpoint.store import Checkpoint, read_from
from headrace.configs.loading.evaluation import evaluation_settings
from headrace.configs.schema.common import Settings
from headrace.configs.schema.values import Count, PositiveCount, Wrapper
from headrace.core import imports
from headrace.core.messages import Evaluation, PolicySnapshot
from headrace.core.naming import Named, is_env_instance
from headrace.core.paths import Location, output_file
from headrace.core.specs import ActionSpec, LeafSpec, Specs
from headrace.errors import EnvError, HeadraceError, InputError
from headrace.policy import inference_of, settings_of, untrusted_code
from headrace.run.reporting.results import evaluation_result, nested
from headrace.tools.video import CODECS, RecordingEnvFactory, VideoWriter

DEFAULT_MAX_STEPS = 100_000  # the limit on an episode in an env that has no time limit
PROGRESS_EVERY_S = 5.0
_IN_A_SCRIPT = "use headrace.load_policy in a script that builds the env"
_GIVE_ENV = "Name it with --env module:Name, or pass it as env=... to headrace.evaluate."
_GIVE_WRAPPERS = (
    "Name them all with --set 'env_wrappers=[module:Name]', or pass env_wrappers=[...] to headrace.evaluate."
)
_REPLACE_ENV_CONFIG = "Replace the run's with --env-config '{KEY: VALUE}', or clear it with --env-config '{}'."

log = logging.getLogger("headrace")


def evaluate(
    run: Location,
    episodes: int = 10,
    seed: int = 0,
    env: Any = None,
    video: Location | None = None,
    max_steps: int | None = None,
    trust_code: bool = True,
    progress: Callable[[str], None] = log.info,
    env_config: dict[Any, Any] | None = None,
    env_wrappers: list[Any] | None = None,
    **code: Any,
) -> dict[str, Any]:
    """Plays greedy episodes, and returns their returns, lengths and metrics. The first reset gets the seed.

    An episode is cut after `max_steps`, and `cut_episodes` then lists its index. `progress` gets a line every few
    seconds. Without `trust_code`, nothing that the checkpoint names is imported. `env_config` replaces the run's,
    and what its `evaluation_config` adds to that. `env` and `env_wrappers` replace the run's too, and take all that
    they do in a config. `code` is as for `load_policy`.
    """
    episodes = supplied.validated("episodes", PositiveCount, episodes)
    seed = supplied.validated("seed", Count, seed)
    max_steps = supplied.validated("max_steps", PositiveCount | None, max_steps)
    if is_env_instance(env) and env_config is None:
        env_config = {}  # It has been built with a config of its own.
    if callable(env) or is_env_instance(env):
        env = imports.named(env)
    elif not isinstance(env, str | None):
        raise InputError(f"env: cannot be {env!r}. Give a Gymnasium id, module:Name, a class, a function or an env.")

    def load(checkpoint: Checkpoint) -> tuple[Checkpoint, Settings, PolicySnapshot]:
        settings = settings_of(checkpoint, trust_code, code)
        return checkpoint, settings, inference_of(checkpoint, settings).policy_snapshot()

    checkpoint, settings, policy = read_from(run, load)
    with ExitStack() as stack:
        writer = None
        if video:
            video_draft = stack.enter_context(output_file(video, "--video", [*CODECS]))
            writer = stack.enter_context(VideoWriter(video_draft))
        if env_config is None:
            _give_notices_of_saved_env_config(checkpoint, settings)
        else:
            settings = _with_env_config(settings, env_config)
        if env_wrappers is None:
            _check_saved_wrappers(checkpoint, settings, trust_code)
        else:
            wrappers = supplied.validated("env_wrappers", list[Wrapper], env_wrappers)
            settings = settings.model_copy(update={"env_wrappers": wrappers})
        settings = _without_unstored_arguments(checkpoint, settings, env)
        env_factory = _env_factory(checkpoint, settings, env, trust_code)
        try:
            played_factory = RecordingEnvFactory(env_factory, writer) if writer else env_factory
            evaluator = _make_evaluator(checkpoint, played_factory, seed, env)
            stack.callback(evaluator.close)
            built_env = evaluator.runner.envs.first
            for key, notice in statistics_notices(env_factory, built_env):
                log.warning(f"Notice: {key}: {notice}")
            default_limit = math.inf if time_limits_of(built_env) else DEFAULT_MAX_STEPS
            return _play(evaluator, policy, episodes, max_steps or default_limit, progress)
        except EnvError as error:
            is_inherited = bool(env) and env_config is None
            raise _explained(error, checkpoint, settings, is_inherited) from None


@keeping_simulators()
def _make_evaluator(checkpoint: Checkpoint, env_factory: EnvFactory, seed: int, env: str | None) -> Evaluator:
    """Builds the env and its evaluator, or raises `InputError` if the policy does not fit the env's spaces."""
    try:
        return Evaluator(env_factory, checkpoint.specs, seed, explore=False)
    except EnvError as error:
        if isinstance(error.__cause__, SpaceError):
            problem = f"cannot be used: {error.__cause__}"
        elif error.__cause__:  # The env itself has raised.
            raise
        else:
            specs = _specs_of(env_factory)
            if specs == replace(checkpoint.specs, extras=()):
                raise
            problem = f"has {_spaces_in_words(specs)}."
    name = env or checkpoint.manifest.config["env"]
    trained_on = f"The policy needs {_spaces_in_words(checkpoint.specs)}, as in its training."
    raise InputError(f"{checkpoint.path}: env: {name} {problem}\n{trained_on}")


def _specs_of(env_factory: EnvFactory) -> Specs:
    """Builds the env as an evaluator does, only to read its spaces."""
    settings = evaluation_settings(env_factory.settings, explore=False)
    with blaming_env("building the env"):
        group = open_group(env_factory.with_settings(settings), worker_index=0, just_one=True)
        group.close()
    return group.specs


def _spaces_in_words(specs: Specs) -> str:
    """Returns, for example, `observations float32[4] and actions Discrete(2)`."""
    leaves = [f"{leaf.name}: {_space_in_words(leaf)}" if leaf.path else _space_in_words(leaf) for leaf in specs.leaves]
    return f"observations {', '.join(leaves)} and actions {_space_in_words(specs.action)}"


def _space_in_words(spec: LeafSpec | ActionSpec) -> str:
    """Describes one array of an observation, or an action, by what a policy depends on."""
    if spec.classes:
        kind = "MultiDiscrete" if spec.shape else "Discrete"
        start = f", start={_numbers_in_words(spec.starts)}" if any(spec.starts) else ""
        dtype = "" if spec.dtype == "int64" else f", dtype={spec.dtype}"
        return f"{kind}({_numbers_in_words(spec.classes)}{start}{dtype})"
    array = f"{spec.dtype}{list(spec.shape)}"
    if isinstance(spec, ActionSpec):
        return f"{array} from {_numbers_in_words(spec.low)} to {_numbers_in_words(spec.high)}"
    return array if spec.scale == 1 else f"{array} up to {round(1 / spec.scale)}"


def _numbers_in_words(numbers: tuple[float, ...]) -> str:
    return str(numbers[0]) if len(numbers) == 1 else str(list(numbers))


def _explained(error: EnvError, checkpoint: Checkpoint, settings: Settings, is_inherited: bool) -> HeadraceError:
    """Returns an `InputError` if the config is to blame for an env's failure, and otherwise an `EnvError`.

    `is_inherited` says that the caller has named the env, and that it got the run's `env_config`.
    """
    cause = error.__cause__
    env_config = evaluation_settings(settings, explore=False).env_config
    if isinstance(cause, InputError):
        return cause
    if isinstance(cause, EnvLookupError):
        remedy = f" {_REPLACE_ENV_CONFIG}" if cause.key == "env_config" else ""
        return InputError(f"{checkpoint.path}: {cause.key}: {cause}{remedy}")
    for key in env_config:
        if isinstance(cause, TypeError) and f"unexpected keyword argument {key!r}" in str(cause):
            return InputError(f"{checkpoint.path}: env_config: the env does not take {key}. {_REPLACE_ENV_CONFIG}")
    if is_inherited and env_config:
        return EnvError(f"{error}\nThe env got the run's env_config, which may not suit it. {_REPLACE_ENV_CONFIG}")
    return error


def _play(
    evaluator: Evaluator, policy: PolicySnapshot, episodes: int, max_steps: float, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Plays the episodes one by one, and returns what `evaluate` returns."""
    played: list[tuple[float, int]] = []  # the return and the length of each episode
    metrics: list[dict[str, float]] = []
    cut_episodes = []
    shown_at = time.monotonic()

    def is_at_limit() -> bool:
        """Tells the evaluator after each step whether to cut the episode, and reports progress when that is due."""
        nonlocal shown_at
        episode_return, steps = evaluator.runner.episode_so_far()
        if steps and time.monotonic() - shown_at >= PROGRESS_EVERY_S:
            shown_at = time.monotonic()
            limit = "" if math.isinf(max_steps) else f" of at most {max_steps:,}"
            progress(f"Episode {len(played) + 1} of {episodes}: step {steps:,}{limit}, return {episode_return:g}")
        return steps >= max_steps

    for index in range(episodes):
        evaluation = evaluator.play(policy, 0, 1, stop=is_at_limit)
        if evaluation.cut_short:
            cut_episodes.append(index)
            log.warning(f"Notice: episode {index + 1} was cut after {max_steps:,} steps. --max-steps sets that limit.")
        played += evaluation.episodes or [evaluator.runner.episode_so_far()]
        metrics += evaluation.metrics
    returns = [episode_return for episode_return, _ in played]
    result: dict[str, Any] = {
        "episode_return_mean": sum(returns) / len(returns),
        "episode_returns": returns,
        "episode_lengths": [length for _, length in played],
        "custom_metrics": _summary_of(metrics),
    }
    if cut_episodes:
        result["cut_episodes"] = cut_episodes
    return result


def _summary_of(metrics: list[dict[str, float]]) -> dict[str, float]:
    """Returns the episodes' metrics as a result has them under `custom_metrics`, such as `is_success_mean`."""
    result = evaluation_result(Evaluation(episodes=[], updates=0, metrics=metrics))
    return nested(result)["evaluation"]["env_runners"].get("custom_metrics", {})


def _give_notices_of_saved_env_config(checkpoint: Checkpoint, settings: Settings) -> None:
    """Logs the ways in which the env's config differs from that of training."""
    if checkpoint.manifest.env_config_is_text:
        log.warning(
            f"Notice: env_config held objects, which this checkpoint has only as text. To pass them, {_IN_A_SCRIPT}."
        )
    changes = settings.evaluation_config.env_config
    if changes:
        values = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in changes.items())
        log.warning(f"Notice: the run's evaluation_config.env_config applies: {values}. --env-config overrides it.")


def _with_env_config(settings: Settings, env_config: dict[Any, Any]) -> Settings:
    """Returns settings with which the evaluated env gets exactly this config."""
    evaluation_config = settings.evaluation_config.model_copy(update={"env_config": {}})
    return settings.model_copy(update={"env_config": env_config, "evaluation_config": evaluation_config})


def _check_saved_wrappers(checkpoint: Checkpoint, settings: Settings, trust_code: bool) -> None:
    """Raises `InputError` unless the run's wrappers may be used, and the checkpoint has their names and arguments."""
    if not trust_code and settings.env_wrappers:
        raise untrusted_code(checkpoint, "env_wrappers", str(settings.env_wrappers[0]))
    lost = exact_values.lost_in("env_wrappers", settings.env_wrappers)
    if lost:
        problem = f"the checkpoint could not keep {', '.join(lost)}."
        raise InputError(f"{checkpoint.path}: env_wrappers: {problem} {_GIVE_WRAPPERS}")


def _without_unstored_arguments(checkpoint: Checkpoint, settings: Settings, env: str | None) -> Settings:
    """Returns the settings without the keys of `env_config` whose values the checkpoint could not keep.

    Only an `env` that the caller names may do without them. Otherwise this raises `InputError`.
    """
    env_config = evaluation_settings(settings, explore=False).env_config
    unstored = exact_values.unstored_in(env_config)
    if not unstored:
        return settings
    problem = f"env_config: the checkpoint could not keep {', '.join(unstored)}."
    if not env:
        remedy = "Name a factory that makes what is missing with --env module:name"
        raise InputError(f"{checkpoint.path}: {problem} {remedy}, or pass env_config=... to headrace.evaluate.")
    log.warning(f"Notice: {problem} {env} gets the other keys.")
    kept = {key: value for key, value in env_config.items() if not exact_values.unstored_in({key: value})}
    return _with_env_config(settings, kept)


def _env_factory(checkpoint: Checkpoint, settings: Settings, env: str | None, trust_code: bool) -> EnvFactory:
    """Returns the factory of the env that the caller names, or else of the one that the checkpoint names."""
    name = env or checkpoint.manifest.config["env"]
    if name is None:
        raise InputError(f"{checkpoint.path}: was trained on logged data, without an env. Name one with --env.")
    if not trust_code and not env and names_code(name):
        raise untrusted_code(checkpoint, "env", name, " If you trust that env, name it yourself with --env.")
    action = checkpoint.specs.action
    if checkpoint.manifest.config["env"] is None and not action.discrete:  # Its bounds may be those of its data.
        narrowed = {"headrace.actors.envs.narrowed:NarrowedActions": {"low": action.low, "high": action.high}}
        settings = settings.model_copy(update={"env_wrappers": [*settings.env_wrappers, narrowed]})
    if (names_code(name) and not isinstance(name, Named)) or settings.env_wrappers:
        imports.look_in(checkpoint.manifest.source_directory if trust_code else None)
    try:
        return EnvFactory(name, settings)
    except EnvLookupError as error:
        remedy = "" if env else f" {_GIVE_ENV}"
        raise InputError(f"{checkpoint.path}: {error.key}: {error}{remedy}") from None
