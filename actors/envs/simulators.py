"""Builds a user's batched env as seldom as possible, since some simulators allow one instance in a process.

A run needs its env for the spaces, `headrace check` for random play, and an env runner for training. In one process
they all get the same object, one after another. A simulator is **exclusive** if it is known to allow one instance.
That one is never built again, and a request that it cannot serve is refused.
"""

import atexit
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

from headrace.actors.envs.factory import EnvFactory
from headrace.actors.envs.failures import blaming_env
from headrace.actors.envs.lookup import EnvLookupError
from headrace.actors.envs.unwrapping import layers_of

EXCLUSIVE_KEY = "one_per_process"  # in an env's metadata
REMEDY = (
    "With num_env_runners of 1 or more, each env runner and each evaluator has a process of its own. Play a policy "
    "with `headrace evaluate`, and start a run with another env_config in a new process."
)
_EXCLUSIVE_PACKAGES = ("isaaclab", "omni.isaac")


class Simulator:
    """A batched env that a user's factory has built in this process."""

    def __init__(self, env: Any, env_factory: EnvFactory) -> None:
        self.env = env
        self.source = env_factory.source
        self.is_exclusive = is_exclusive(env)
        self.state: Literal["idle", "busy", "closed"] = "busy"
        self.stays_open = False  # Until the process ends, so that later runs in it can have it too.
        self._arguments = _arguments_of(env_factory)

    def is_made_by(self, env_factory: EnvFactory) -> bool:
        """Returns whether the factory would build an env like this one."""
        with suppress(Exception):  # Arrays in an `env_config` compare only if they are the same objects.
            return self.source == env_factory.source and self._arguments == _arguments_of(env_factory)
        return False

    def release(self) -> None:
        """Ends a use of the env. It is closed, unless something else may still need it."""
        if self.state == "busy":
            self.state = "idle"
        if not (_process.keeping or self.stays_open):
            self.close()

    def close(self) -> None:
        """Closes the env, unless it is in use."""
        if self.state == "idle":
            self.state = "closed"
            self.env.close()


class _Process:
    """What this process remembers of the simulators that it has built."""

    def __init__(self) -> None:
        self.simulators: list[Simulator] = []  # The exclusive ones, and those built within `keeping_simulators`.
        self.sources: deque[Any] = deque(maxlen=64)  # Of the latest ones of any kind.
        self.keeping = 0  # The number of `keeping_simulators` blocks that are open.


_process = _Process()


def is_exclusive(env: Any) -> bool:
    """Returns whether the env says that a process can hold only one of it, or is one of Isaac Lab's."""
    for layer in layers_of(env):
        metadata = getattr(layer, "metadata", None)
        if isinstance(metadata, dict) and metadata.get(EXCLUSIVE_KEY):
            return True
        if any(kind.__module__.startswith(_EXCLUSIVE_PACKAGES) for kind in type(layer).__mro__):
            return True
    return False


@contextmanager
def keeping_simulators() -> Iterator[None]:
    """Keeps each simulator open for its next use until the block ends. Blocks may be nested."""
    _process.keeping += 1
    try:
        yield
    finally:
        _process.keeping -= 1
        if not _process.keeping:
            kept = _process.simulators
            _process.simulators = [simulator for simulator in kept if simulator.is_exclusive]
            with blaming_env("closing the env"), ExitStack() as closes:
                for simulator in kept:
                    if not simulator.stays_open:
                        closes.callback(simulator.close)


def keep_for_training(env_factory: EnvFactory) -> None:
    """Leaves the factory's idle simulator open for the env runner that this process is about to start.

    Call it within `keeping_simulators`. Within a second such block, as in a sweep, the runner starts elsewhere.
    """
    simulator = find_simulator(env_factory)
    if simulator is None or simulator.state != "idle" or simulator.stays_open or _process.keeping > 1:
        return
    if simulator.is_exclusive:
        simulator.stays_open = True
        atexit.register(simulator.close)
    else:
        _process.simulators.remove(simulator)
        env_factory.in_use.spare = simulator
        weakref.finalize(env_factory.in_use, simulator.close)  # in case the run never starts


def find_simulator(env_factory: EnvFactory) -> Simulator | None:
    """Returns a simulator like those that the factory builds, if there is one. It may be busy or closed."""
    candidates = [*_process.simulators, env_factory.in_use.spare]
    alike = [simulator for simulator in candidates if simulator and simulator.is_made_by(env_factory)]
    return min(alike, key=lambda simulator: simulator.state != "idle", default=None)


def take_idle_simulator(env_factory: EnvFactory) -> Simulator | None:
    """Returns an open simulator that nothing is using, if the factory has one. The caller must `release` it."""
    simulator = find_simulator(env_factory)
    if simulator is None or simulator.state != "idle":
        return None
    simulator.state = "busy"
    return simulator


def register_simulator(env: Any, env_factory: EnvFactory) -> Simulator:
    """Notes a batched env that the factory has just built. The caller must `release` the result."""
    simulator = Simulator(env, env_factory)
    _process.sources.append(simulator.source)
    if simulator.is_exclusive or _process.keeping:
        _process.simulators.append(simulator)
    return simulator


@contextmanager
def building_another(env_factory: EnvFactory) -> Iterator[None]:
    """Refuses to build an exclusive simulator again. If the block fails to build any other again, it says so."""
    for simulator in _process.simulators:
        if simulator.is_exclusive and simulator.source == env_factory.source:
            reasons = {"busy": "it is in use", "closed": "it has been closed", "idle": "it has another env_config"}
            problem = f"allows one instance in a process. This process has built it, and {reasons[simulator.state]}."
            raise EnvLookupError(f"{problem} {REMEDY}")
    try:
        yield
    except Exception as error:
        if env_factory.source in _process.sources:
            error.add_note(f"This process has built the env before, and some simulators allow only one. {REMEDY}")
        raise


def _arguments_of(env_factory: EnvFactory) -> tuple[Any, ...]:
    """Returns the settings that the env is built from. Only a vector entry point is told a size and a time limit."""
    settings = env_factory.settings
    size_and_limit = (settings.num_envs_per_env_runner, settings.horizon) if env_factory.uses_vector_entry_point else ()
    return settings.env_config, settings.env_wrappers, *size_and_limit
