"""Checks all that can be checked before a run starts: the user's code, the env, and its fit with the algorithm."""

import secrets
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from pydantic import TypeAdapter

from headrace.actors.callbacks import check_callbacks
from headrace.actors.envs.atari import is_wrapped_atari
from headrace.actors.envs.factory import EnvFactory, EnvLookupError
from headrace.actors.envs.inspection import inspect_env
from headrace.actors.envs.obstacles import wrapper_option
from headrace.actors.envs.seeding import seed_global_generators
from headrace.actors.envs.simulators import REMEDY, find_simulator, keep_for_training, keeping_simulators
from headrace.actors.envs.spaces import SpaceError
from headrace.actors.envs.vector import EnvGroup, check_batch_size, probe_group
from headrace.actors.hindsight.requirements import check_goal_env
from headrace.checkpoint import exact_values
from headrace.configs.loading.evaluation import evaluation_settings
from headrace.configs.loading.experiment import Experiment
from headrace.configs.networks.images import misfits, with_image_axes
from headrace.configs.schema import inactive
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.core import imports
from headrace.core.naming import Named
from headrace.core.specs import Specs
from headrace.errors import EnvError, HeadraceError, InputError, UserCodeError, needs_extra
from headrace.run.pipeline.plan import make_plan
from headrace.run.preparation import offline_data
from headrace.run.preparation.agent_steps import in_env_steps
from headrace.run.preparation.prepared import Prepared
from headrace.run.preparation.shortages import learner_shortages
from headrace.run.reporting import tracking

ATARI_FRAME_STACK = 4
EVALUATION_ENV_CONFIG = "evaluation_config.env_config"


@imports.sparing_the_gpu()
@keeping_simulators()
def prepare(experiment: Experiment) -> Prepared:
    """Checks an experiment against its env, and returns it ready to run.

    It builds one env to read its spaces, and closes it without a step. Only a multi-agent env may be reset, to look for
    action masks. It does the same with the evaluation env, if that has a config of its own. A batched env of the
    user's stays open if this process is to train on it.
    """
    settings = experiment.settings
    if not isinstance(experiment.env, Named) or settings.env_wrappers or settings.own_code or settings.callbacks:
        imports.look_in(experiment.directory)
    _check_imports(experiment)
    _check_own_keys_can_be_saved(experiment)
    seed = secrets.randbits(31) if settings.seed is None else settings.seed

    env_factory = None
    probe = None
    env_notices = []
    if experiment.env is not None:
        with explaining_env_errors(experiment):
            env_factory = EnvFactory(experiment.env, settings)
            probe = _probe_env(env_factory, seed)
            _check_evaluation_env(experiment, env_factory, probe.specs)
            env_notices = list(inspect_env(env_factory, probe.first))
            _check_action_space(experiment, probe.specs)
            if settings.hindsight:
                check_goal_env(probe.first, probe.specs)
        if env_factory.gives_jax_env:
            _check_callbacks_of_jax_env(experiment)
    dataset = None
    if probe and not settings.is_offline:
        specs = probe.specs
    else:
        dataset = offline_data.open_input(experiment, probe.specs if probe else None)
        specs = probe.specs if probe else offline_data.specs_without_env(experiment, dataset)
    for key, problem in settings.conflicting_keys_for(specs):
        raise InputError(experiment.about(key, problem))
    specs = with_image_axes(specs, settings)
    is_atari = probe is not None and is_wrapped_atari(probe.first)
    if settings.run in ALGORITHMS:  # a user's algorithm may not use the conv filters, and is traced instead
        _check_conv_filters(experiment, specs)

    notices = experiment.notices + _inactive_key_notices(experiment, specs, is_atari)
    keys_and_texts = chain(env_notices, exact_values.notices(settings), settings.out_of_reach_for(specs))
    notices += [experiment.about(key, text) for key, text in keys_and_texts]
    experiment = replace(experiment, notices=list(dict.fromkeys(notices)))

    prepared = Prepared(experiment, env_factory, make_plan(settings, specs, experiment.stop, seed))
    prepared = in_env_steps(prepared)
    if is_atari:
        prepared = _with_atari_defaults(prepared)
    prepared = _trace_algorithm(prepared)
    if dataset:
        prepared = offline_data.with_data(prepared, dataset)
    if experiment.options.wandb.project:
        tracking.check_installed(experiment)
    if env_factory and not settings.num_env_runners and not settings.is_offline:
        keep_for_training(env_factory)
    return prepared


@contextmanager
def explaining_env_errors(experiment: Experiment, in_evaluation: bool = False) -> Iterator[None]:
    """Turns an exception from building the env into an error that names its cause: a config key, or the env itself.

    With `in_evaluation`, the training env is known to work, so the key to blame is the one in which the two differ.
    """

    def bad_input(key: str, problem: str) -> InputError:
        is_about_env = key in ("env", "env_config")
        return InputError(experiment.about(EVALUATION_ENV_CONFIG if in_evaluation and is_about_env else key, problem))

    try:
        yield
    except EnvLookupError as error:
        raise bad_input(error.key, str(error)) from None
    except SpaceError as error:
        problem = f"{experiment.env_name} cannot be used: {error}"
        if error.wrapper:
            problem += f" For that, add: {wrapper_option([*experiment.settings.env_wrappers, error.wrapper])}"
        raise bad_input("env", problem) from None
    except HeadraceError:
        raise
    except Exception as error:
        key_and_problem = _gymnasiums_complaint(experiment, error)
        if key_and_problem:
            raise bad_input(*key_and_problem) from error
        raise EnvError.of(error, "building the evaluation env" if in_evaluation else "building the env") from error


def evaluation_env_factory(env_factory: EnvFactory) -> EnvFactory | None:
    """Returns the factory of the evaluation env, or None unless it has an `env_config` of its own to check here.

    A user's batched env is left to the evaluator's own process, since it may allow only one instance in this one.
    """
    settings = env_factory.settings
    if not (settings.evaluators and settings.evaluation_config.env_config):
        return None
    if settings.num_env_runners and find_simulator(env_factory):
        return None
    return env_factory.with_settings(evaluation_settings(settings, explore=False))


def _check_imports(experiment: Experiment) -> None:
    """Raises `InputError` unless the user's code that the config names can be imported."""
    settings = experiment.settings
    checks = {key: partial(imports.find, path) for key, path in settings.own_code.items()}
    for key, check in (checks | {"callbacks": partial(check_callbacks, settings)}).items():
        try:
            check()
        except imports.NotFound as error:
            raise InputError(experiment.about(key, str(error))) from None


def _check_callbacks_of_jax_env(experiment: Experiment) -> None:
    """Refuses the hooks that would have to run inside the compiled loop."""
    if hooks := check_callbacks(experiment.settings) & {"on_episode_start", "on_episode_step"}:
        problem = f"{' and '.join(sorted(hooks))} cannot be called for a JAX env, which steps inside a compiled loop."
        raise InputError(experiment.about("callbacks", f"{problem} Use info_metrics and on_episode_end."))


def _check_own_keys_can_be_saved(experiment: Experiment) -> None:
    """Refuses a value of a user's own config key that JSON cannot hold, since policies load their config from JSON."""
    settings = experiment.settings
    saved = experiment.config_json()
    built_in_keys = {name for settings_class in ALGORITHMS.values() for name in settings_class.model_fields}
    for name, value in settings:
        if name in built_in_keys or saved.get(name, value) == value:
            continue
        # The field's type may convert the JSON back, as it does from a list to a tuple.
        annotation: Any = type(settings).model_fields[name].annotation
        with suppress(Exception):
            if TypeAdapter(annotation).validate_python(saved.get(name)) == value:
                continue
        problem = f"{value!r} cannot be saved in a checkpoint. Use numbers, text, lists and mappings."
        raise InputError(experiment.about(name, problem))


def _probe_env(env_factory: EnvFactory, seed: int) -> EnvGroup:
    """Builds the env for its spaces. If it is a user's batched env, this checks that the run can use it."""
    settings = env_factory.settings
    if settings.num_env_runners:
        probe = probe_group(env_factory)
    else:  # The env runner may take this very env over, so its constructor is seeded.
        env_seed = int(np.random.default_rng(seed).integers(2**31))
        if settings.seed is not None:
            seed_global_generators(env_seed)
        probe = probe_group(env_factory, env_seed)
    if simulator := find_simulator(env_factory):
        check_batch_size(probe, settings)
        trains_here = not settings.num_env_runners and not settings.is_offline
        if simulator.is_exclusive and settings.evaluators and trains_here:
            problem = "needs a second env beside the one that trains, and this env allows one instance in a process."
            raise EnvLookupError(f"{problem} {REMEDY}", "evaluation_interval")
    return probe


def _check_evaluation_env(experiment: Experiment, env_factory: EnvFactory, specs: Specs) -> None:
    """Raises an error if the evaluation env cannot be built, or if its spaces are not the training env's `specs`."""
    evaluation_factory = evaluation_env_factory(env_factory)
    if evaluation_factory is None:
        return
    with explaining_env_errors(experiment, in_evaluation=True):
        probe = probe_group(evaluation_factory)
    if probe.specs != specs:
        space = "observation" if probe.specs.action == specs.action else "action"
        problem = f"gives the env another {space} space than it has in training. The policy needs the same in both."
        raise InputError(experiment.about(EVALUATION_ENV_CONFIG, problem))


def _check_action_space(experiment: Experiment, specs: Specs) -> None:
    """Raises `SpaceError` if the algorithm cannot act in the env's action space."""
    kind = "discrete" if specs.action.discrete else "continuous"
    if kind in experiment.settings.action_kinds:
        return
    suitable = ", ".join(name for name, settings_class in ALGORITHMS.items() if kind in settings_class.action_kinds)
    given = "Discrete" if specs.action.discrete else "a continuous Box"
    needed = "a continuous Box" if specs.action.discrete else "Discrete"
    raise SpaceError(
        f"its action space is {given}, and {experiment.settings.run} needs {needed}. Set run to one of {suitable}."
    )


def _check_conv_filters(experiment: Experiment, specs: Specs) -> None:
    """Raises `InputError` if an image in the observation is too small for the convolutions."""
    for leaf in specs.leaves:
        guessed_axes = leaf.grid_axes()
        if guessed_axes and leaf.is_large(guessed_axes) and not leaf.image_axes:
            problem = f"leaves {leaf.name}, of shape {leaf.shape}, with sides too short to convolve."
            raise InputError(experiment.about("image_channels", f"{problem} Its channels are at the other end."))
        if leaf.image_axes:
            for key, reason in misfits(leaf, leaf.image_axes, experiment.settings).items():
                raise InputError(experiment.about(key, f"{reason}."))


def _inactive_key_notices(experiment: Experiment, specs: Specs, is_atari: bool) -> list[str]:
    """Returns a notice for each key that has no effect. Those that were found without the env are repeated."""
    settings = experiment.settings
    rules = chain(inactive.for_settings(settings), inactive.for_env(settings, specs, is_atari))
    return inactive.notices(rules, settings, experiment.origins)


def _with_atari_defaults(prepared: Prepared) -> Prepared:
    """Stacks frames and clips rewards, as is usual for Atari, unless the config says otherwise."""
    settings = prepared.experiment.settings
    if "frame_stack" in settings.model_fields_set:
        frame_stack = settings.frame_stack
    else:
        frame_stack = ATARI_FRAME_STACK if settings.model.framestack else 1
    clip_rewards = True if settings.clip_rewards is None else settings.clip_rewards
    return prepared.with_settings(frame_stack=frame_stack, clip_rewards=clip_rewards)


def _trace_algorithm(prepared: Prepared) -> Prepared:
    """Traces one update, to find errors in the user's code and to add the algorithm's extra fields to the specs.

    Tracing imports JAX, so it is done only for a run with the user's own code or with an augmentation.
    """
    experiment = prepared.experiment
    plan = prepared.plan
    settings = plan.settings
    if not (settings.own_code or settings.augmentation):
        return prepared
    # Even a trace builds some tables, such as C51's support, which may not fit beside a learner that is too large.
    if settings.run in ALGORITHMS and learner_shortages(prepared):
        return prepared
    from headrace.learner.dry_run import UnsupportedAlgorithm, check_algorithm
    from headrace.learner.networks.recurrent import UnsupportedMemory

    try:
        specs, size = check_algorithm(settings, plan.specs, plan.replay.layout.frames_per_row)
    except Exception as error:
        key = next(iter(settings.own_code), "augmentation")
        if settings.own_code and not isinstance(error, UnsupportedAlgorithm | UnsupportedMemory):
            doing = "building the network" if key.endswith("custom_model") else "a trial update"
            problem = str(UserCodeError.of(error, doing))
        else:
            problem = f"{error}."
        raise InputError(experiment.about(key, problem)) from None
    plan = make_plan(settings, specs, experiment.stop, plan.seed)
    return replace(prepared, plan=plan, traced_size=size if settings.own_code else None)


def _gymnasiums_complaint(experiment: Experiment, error: Exception) -> tuple[str, str] | None:
    """Returns a config key and its problem if Gymnasium could not even call the env, and otherwise None."""
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    in_gym_make = raised_in == Path(gym.envs.registration.__file__)
    in_gymnasium = raised_in.is_relative_to(Path(gym.__file__).parent)
    if in_gym_make and isinstance(error, TypeError) and "keyword argument" in str(error):
        problem = str(error).split(" was raised")[0]  # Gymnasium appends the env's id and all its arguments
        return "env_config", f"does not suit the env: {problem}."
    if isinstance(error, gym.error.DependencyNotInstalled) or (in_gymnasium and isinstance(error, ImportError)):
        extra = next((extra for extra in ("mujoco", "box2d") if extra in raised_in.parts), None)
        cause = needs_extra("it", extra) if extra else error
        return "env", f"{experiment.env_name} cannot be built: {cause}"
    return None
