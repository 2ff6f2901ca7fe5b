"""What can be found wrong before anything starts: the env, its spaces, and what the machine lacks."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from pydantic import TypeAdapter

from headrace import imports
from headrace.actors.atari import is_wrapped_atari
from headrace.actors.envs import EnvLookupError, EnvMaker
from headrace.actors.groups import open_group
from headrace.actors.spaces import SpaceError
from headrace.callbacks import check_callbacks
from headrace.checkpoint import Checkpoint
from headrace.cluster import machine
from headrace.configs import metrics
from headrace.configs.algorithms import ALGORITHMS
from headrace.configs.experiment import Experiment
from headrace.errors import EnvError, HeadraceError, InputError, UserCodeError, needs_extra
from headrace.run import tracking
from headrace.run.plan import Plan, make_plan
from headrace.specs import Specs

PROCESS_BYTES = 300 << 20  # a role with JAX loaded, before its env or network
STORE_MARGIN_BYTES = 1 << 30  # for weights, and for chunks that a checkpoint still holds
ATARI_FRAME_STACK = 4


@dataclass(frozen=True)
class Prepared:
    experiment: Experiment
    maker: EnvMaker
    plan: Plan

    @property
    def store_bytes(self) -> int:
        """Room for the worst case where there is some. Only the part that is written takes memory."""
        worst = sum(layout.chunks_bytes(starts_per_row=1) for layout in self.plan.replay.layouts)
        room = min(machine.available_memory(), machine.available_shared_memory() or math.inf)
        wanted = worst + self.plan.bytes_in_flight + STORE_MARGIN_BYTES
        return int(max(self.plan.store_bytes_needed, min(wanted, 0.95 * room)))

    def with_settings(self, **changes: Any) -> "Prepared":
        experiment = replace(self.experiment, settings=self.experiment.settings.model_copy(update=changes))
        plan = make_plan(experiment.settings, self.plan.specs, experiment.stop, self.plan.seed)
        return Prepared(experiment, self.maker.with_settings(experiment.settings), plan)

    def continuing(self, start: Checkpoint | None) -> "Prepared":
        if not start:
            return self
        plan = make_plan(self.plan.settings, self.plan.specs, self.experiment.stop, start.manifest["seed"])
        return replace(self, plan=replace(plan, first_step=start.manifest["result"][metrics.STEPS]))


@imports.sparing_the_gpu()
def prepare(experiment: Experiment) -> Prepared:
    """Builds one env to read its spaces, and closes it without a reset or a step."""
    settings = experiment.settings
    if isinstance(experiment.env, str) or settings.env_wrappers or settings.own_code or settings.callbacks:
        imports.look_in(experiment.directory)
    check_imports(experiment, in_workers=settings.num_env_runners > 0)
    _check_own_keys(experiment)
    with blaming(experiment):
        maker = EnvMaker(experiment.env, settings)
        probe = open_group(maker, worker_index=0, just_one=True)
        probe.close()
        _check_actions(experiment, probe.specs)
    prepared = Prepared(experiment, maker, make_plan(settings, probe.specs, experiment.stop))
    if is_wrapped_atari(probe.first):
        stack = ATARI_FRAME_STACK if settings.model.framestack else 1
        prepared = prepared.with_settings(
            frame_stack=settings.frame_stack if "frame_stack" in settings.model_fields_set else stack,
            clip_rewards=True if settings.clip_rewards is None else settings.clip_rewards,
        )
    prepared = _rehearsed(prepared)
    if experiment.options.wandb.project:
        tracking.check_installed(experiment)
    return prepared


@contextmanager
def blaming(experiment: Experiment) -> Iterator[None]:
    """What goes wrong in building the env becomes an error of the config or of the env."""
    try:
        yield
    except EnvLookupError as error:
        raise InputError(experiment.about(error.key, str(error))) from None
    except SpaceError as error:
        raise InputError(experiment.about("env", f"{experiment.env_name} cannot be used: {error}")) from None
    except HeadraceError:
        raise
    except Exception as error:
        raise _blame(experiment, error) from error


def memory_shortages(prepared: Prepared) -> list[str]:
    settings, layout = prepared.plan.settings, prepared.plan.replay.layout
    remote = settings.num_env_runners

    def shortage(key: str, what: str, needed: int, available: int, remedy: str) -> list[str]:
        return [
            prepared.experiment.about(key, f"{what} {_size(needed)}, and {_size(available)} are available. {remedy}")
        ]

    capacity, transitions = "replay_buffer_config.capacity", f"{layout.capacity:,} transitions need"
    memory, shared = machine.available_memory(), machine.available_shared_memory()
    if layout.total_bytes() > memory:
        return shortage(capacity, f"{transitions} memory of", layout.total_bytes(), memory, "Lower the capacity.")
    if remote and shared is not None and prepared.plan.store_bytes_needed > shared:
        remedy = "Lower the capacity, enlarge /dev/shm (--shm-size in Docker), or set num_env_runners: 0."
        return shortage(capacity, f"{transitions} /dev/shm of", prepared.plan.store_bytes_needed, shared, remedy)
    if remote and (total := layout.total_bytes() + (remote + 2) * PROCESS_BYTES) > memory:
        what = f"{remote} runners, the learner and the replay need memory of about"
        return shortage(
            "num_env_runners", what, total, memory, "Use fewer runners with more envs each, or a lower capacity."
        )
    return []


def _size(count: int) -> str:
    return f"{count:,} bytes ({count / 1e9:,.2f} GB)"


def _check_actions(experiment: Experiment, specs: Specs) -> None:
    kind = "discrete" if specs.action.discrete else "continuous"
    if kind not in experiment.settings.action_kinds:
        able = ", ".join(name for name, each in ALGORITHMS.items() if kind in each.action_kinds)
        has, needs = ("Discrete", "a continuous Box") if specs.action.discrete else ("a continuous Box", "Discrete")
        raise SpaceError(
            f"its action space is {has}, and {experiment.settings.run} needs {needs}. Set run to one of {able}."
        )


def check_imports(experiment: Experiment, in_workers: bool) -> None:
    settings = experiment.settings
    for key, path in (settings.own_code | {"callbacks": settings.callbacks}).items():
        try:
            if isinstance(path, str) and imports.split(path)[0] == "__main__" and in_workers:
                raise imports.NotFound("Ray's workers cannot import __main__. Use the script's own name as the module.")
            check_callbacks(settings) if key == "callbacks" else imports.find(str(path))
        except imports.NotFound as error:
            raise InputError(experiment.about(key, str(error))) from None


def _check_own_keys(experiment: Experiment) -> None:
    """A checkpoint holds the config as JSON, and a policy is loaded from that."""
    settings, saved = experiment.settings, experiment.config_json()
    ours = {name for kind in ALGORITHMS.values() for name in kind.model_fields}
    for name, value in settings:
        if name not in ours and saved.get(name, value) != value:
            kind: Any = type(settings).model_fields[name].annotation
            with suppress(Exception):
                if TypeAdapter(kind).validate_python(saved.get(name)) == value:
                    continue
            problem = f"{value!r} cannot be saved in a checkpoint. Use numbers, text, lists and mappings."
            raise InputError(experiment.about(name, problem))


def _rehearsed(prepared: Prepared) -> Prepared:
    """With the algorithm's own fields. The user's filters and code are traced, which costs an import of JAX."""
    experiment, plan, settings = prepared.experiment, prepared.plan, prepared.plan.settings
    filters = [f"{name}.conv_filters" for name, section in settings if getattr(section, "conv_filters", None)]
    keys = list(dict.fromkeys([*settings.own_code, *["augmentation"] * bool(settings.augmentation), *filters]))
    if not keys:
        return prepared
    from headrace.learner.rehearsal import Unfit, rehearse

    try:
        specs = rehearse(settings, plan.specs, plan.replay.layout.frames_per_row)
    except Exception as error:
        doing = "building the network" if keys[0].endswith("custom_model") else "a trial update"
        problem = UserCodeError.of(error, doing) if settings.own_code and not isinstance(error, Unfit) else f"{error}."
        raise InputError(experiment.about(keys[0], str(problem))) from None
    return replace(prepared, plan=make_plan(settings, specs, experiment.stop, plan.seed))


def _blame(experiment: Experiment, error: Exception) -> Exception:
    """The config, if Gymnasium could not even call the env; otherwise the env."""
    innermost = traceback.extract_tb(error.__traceback__)[-1].filename
    by_gymnasium = innermost == gym.envs.registration.__file__
    in_gymnasium = Path(innermost).is_relative_to(Path(gym.__file__).parent)
    if by_gymnasium and isinstance(error, TypeError) and "keyword argument" in str(error):
        return InputError(
            experiment.about("env_config", f"does not suit the env: {str(error).split(' was raised')[0]}.")
        )
    if isinstance(error, gym.error.DependencyNotInstalled) or (in_gymnasium and isinstance(error, ImportError)):
        cause = needs_extra("it", "mujoco") if "mujoco" in Path(innermost).parts else error
        return InputError(experiment.about("env", f"{experiment.env_name} cannot be built: {cause}"))
    return EnvError.of(error, "building the env")
