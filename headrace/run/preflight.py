"""What can be found wrong before anything starts: the env, its spaces, and what the machine lacks."""

import math
import traceback
from dataclasses import dataclass

import gymnasium as gym

from headrace.actors.envs import EnvLookupError, EnvMaker
from headrace.actors.groups import open_group
from headrace.actors.spaces import SpaceError
from headrace.cluster import machine
from headrace.configs.experiment import Experiment
from headrace.configs.schema import ALGORITHMS
from headrace.errors import EnvError, InputError
from headrace.run.plan import Plan, make_plan
from headrace.specs import Specs

PROCESS_BYTES = 300 << 20  # a role with JAX loaded, before its env or network


@dataclass(frozen=True)
class Prepared:
    experiment: Experiment
    maker: EnvMaker
    plan: Plan

    @property
    def store_bytes_needed(self) -> int:
        return self.plan.replay.layout.expected_chunks_bytes + self.plan.bytes_in_flight

    @property
    def store_bytes(self) -> int:
        """Room for the worst case where there is some. Only the part that is written takes memory."""
        wanted = self.plan.replay.layout.worst_chunks_bytes + self.plan.bytes_in_flight + (1 << 30)
        room = min(machine.available_memory(), machine.available_shared_memory() or math.inf)
        return int(max(self.store_bytes_needed, min(wanted, 0.95 * room)))


def prepare(experiment: Experiment) -> Prepared:
    """Builds one env to read its spaces, and closes it without a reset or a step."""
    settings = experiment.settings
    try:
        maker = EnvMaker(experiment.env, settings.env_config, experiment.directory)
        probe = open_group(maker, settings, worker_index=0, probe=True)
        probe.close()
        _check_actions(experiment, probe.specs)
    except EnvLookupError as error:
        raise InputError(experiment.about(error.key, str(error))) from None
    except SpaceError as error:
        raise InputError(experiment.about("env", f"{experiment.env_name} cannot be used: {error}")) from None
    except EnvError:
        raise
    except Exception as error:
        raise _blame(experiment, error) from error
    return Prepared(experiment, maker, make_plan(settings, probe.specs, experiment.stop))


def memory_shortages(prepared: Prepared) -> list[str]:
    settings, layout = prepared.plan.settings, prepared.plan.replay.layout
    remote = settings.num_env_runners

    def shortage(key: str, what: str, needed: int, available: int, remedy: str) -> list[str]:
        return [
            prepared.experiment.about(key, f"{what} {_size(needed)}, and {_size(available)} are available. {remedy}")
        ]

    capacity, transitions = "replay_buffer_config.capacity", f"{layout.capacity:,} transitions need"
    memory, shared = machine.available_memory(), machine.available_shared_memory()
    if layout.expected_bytes > memory:
        return shortage(capacity, f"{transitions} memory of", layout.expected_bytes, memory, "Lower the capacity.")
    if remote and shared is not None and prepared.store_bytes_needed > shared:
        remedy = "Lower the capacity, enlarge /dev/shm (--shm-size in Docker), or set num_env_runners: 0."
        return shortage(capacity, f"{transitions} /dev/shm of", prepared.store_bytes_needed, shared, remedy)
    if remote and (total := layout.expected_bytes + (remote + 2) * PROCESS_BYTES) > memory:
        what = f"{remote} runners, the learner and the replay need memory of about"
        return shortage(
            "num_env_runners", what, total, memory, "Use fewer runners with more envs each, or a lower capacity."
        )
    return []


def _size(count: int) -> str:
    return f"{count:,} bytes ({count / 1e9:,.2f} GB)"


def _check_actions(experiment: Experiment, specs: Specs) -> None:
    discrete = specs.action.discrete
    if discrete != experiment.settings.discrete_actions:
        able = " or ".join(name for name, kind in ALGORITHMS.items() if kind.discrete_actions == discrete)
        has, needs = ("Discrete", "a continuous Box") if discrete else ("a continuous Box", "Discrete")
        raise SpaceError(f"its action space is {has}, and {experiment.settings.run} needs {needs}. Set run to {able}.")


def _blame(experiment: Experiment, error: Exception) -> Exception:
    """The config, if Gymnasium could not even call the env; otherwise the env."""
    innermost = traceback.extract_tb(error.__traceback__)[-1].filename
    by_gymnasium = innermost == gym.envs.registration.__file__
    if by_gymnasium and isinstance(error, TypeError) and "keyword argument" in str(error):
        return InputError(
            experiment.about("env_config", f"does not suit the env: {str(error).split(' was raised')[0]}.")
        )
    if isinstance(error, gym.error.DependencyNotInstalled) or (by_gymnasium and isinstance(error, ImportError)):
        return InputError(experiment.about("env", f"{experiment.env_name} cannot be built: {error}"))
    return EnvError.of(error, "building the env")
