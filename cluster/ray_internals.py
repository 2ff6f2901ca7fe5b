"""Holds every use of Ray's private or undocumented parts, so that a new release of Ray has one file to check.

Each use says what it does, and why no public switch does the same. Importing this module does not import Ray, which
reads some of its switches from the environment at import.
"""

import json
import logging
import os
import random
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from packaging.version import Version

from headrace.cluster import machine
from headrace.errors import RunError

if TYPE_CHECKING:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# The releases whose source has been compared with this file. pyproject.toml declares the same.
SUPPORTED_RAY = ">=2.52,<2.62"
VERSION_TIMEOUT_S = 10.0
# The oldest release on which `_without_waiting_for_agents` has been tried.
_RAYLET_WAITS_FOR_AGENTS_FROM = Version("2.61")
# These lie above the ports of Ray's workers, and below those that Linux assigns by itself.
_UNASSIGNED_PORTS = range(20_000, 32_000)

JOINING_ENVIRONMENT = {
    # Under `uv run`, Ray would upload the working directory and run uv again for every worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Before 2.56, Ray hides the GPUs from actors that reserve none, and warns at each start that this will change.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": os.environ.get("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0"),
}
LOCAL_ENVIRONMENT = {
    **JOINING_ENVIRONMENT,
    # A local run's learner reserves no GPU, and must see them all to choose one.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}

# This script runs each of Ray's processes, and takes over what Ray does between fork and exec: the process leaves the
# signals that end a run to the driver, and dies with the driver (1 is PR_SET_PDEATHSIG). The raylet also gets a
# watcher, which then kills its process group, because Ray's agents there would try for minutes to report the loss.
_LAUNCHER = """
import ctypes, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
prctl, leader = ctypes.CDLL(None).prctl, os.getpid()
prctl(1, signal.SIGKILL, 0, 0, 0)
if sys.argv[1].endswith("raylet") and os.fork() == 0:
    os.closerange(0, 1024)
    prctl(1, signal.SIGTERM, 0, 0, 0)
    while os.getppid() == leader:
        signal.sigwait({signal.SIGTERM})
    os.killpg(leader, signal.SIGKILL)
os.execvp(sys.argv[1], sys.argv[1:])
"""


class Patch(NamedTuple):
    """A replacement for one attribute of a module or a class."""

    owner: object
    name: str
    value: object


@contextmanager
def overridden(environment: Mapping[str, str], patches: Sequence[Patch] = ()) -> Iterator[None]:
    """Sets environment variables and replaces attributes until the block ends.

    The whole environment is put back, so variables that Ray sets in the block do not outlast it. A patch of an
    attribute that does not exist raises before the block runs: a Ray that has renamed it must not start unguarded.
    """
    saved = dict(os.environ)

    def restore_environment() -> None:
        for name in os.environ.keys() - saved.keys():
            del os.environ[name]
        os.environ.update(saved)

    with ExitStack() as stack:
        stack.callback(restore_environment)
        os.environ.update(environment)
        for owner, name, value in patches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def import_ray(environment: Mapping[str, str]) -> ModuleType:
    """Imports Ray with these variables set. It reads them once, at import, and `ray.init` has no arguments for them."""
    with overridden(environment):
        import ray
    return ray


def init_local(cpus: int, gpus: int, store_bytes: int, on_spawn: Callable[[int], None]) -> None:
    """Starts a Ray instance that stays on loopback, asks no cloud metadata address anything, and never forks.

    `on_spawn` is called with the id of each process that Ray starts.
    """
    ray = import_ray(LOCAL_ENVIRONMENT)
    with overridden(LOCAL_ENVIRONMENT, _local_patches(on_spawn)):
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            # Left to count TPUs, Ray takes other devices for them too, and asks Google's metadata address their type.
            resources={"TPU": 0},
            object_store_memory=store_bytes,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _system_config=_system_config(cpus),
        )


def init_joined(address: str, check_version: Callable[[str], None]) -> None:
    """Connects to a cluster, after calling `check_version` with the version of Ray that the cluster runs.

    Ray compares the versions too, but only after steps that can fail with another error if they differ. Before 2.61 it
    also offers a refused token again for minutes, whereas the question here is asked once. It is asked from inside
    `ray.init`, which by then has resolved `auto` and decided whether to send a token.
    """
    ray = import_ray(JOINING_ENVIRONMENT)
    from ray._private.node import Node
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    connect = Node._init_gcs_client

    def check_and_connect(node: Node) -> None:
        gcs = GcsClient(address=node.gcs_address)
        cluster = gcs.internal_kv_get(b"CLUSTER_METADATA", namespace=b"cluster", timeout=VERSION_TIMEOUT_S)
        if cluster:  # A head that is still starting has none yet.
            check_version(json.loads(cluster)["ray_version"])
        connect(node)

    with overridden(JOINING_ENVIRONMENT, [Patch(Node, "_init_gcs_client", check_and_connect)]):
        ray.init(address=address, logging_level=logging.ERROR)


def forbid_auto_init() -> None:
    """Makes Headrace's calls to Ray raise once Ray has shut down.

    Ray would answer such a call by starting a new instance, without the guards of `init_local`. Its own switch,
    RAY_ENABLE_AUTO_CONNECT, is read at import and holds for the whole process. With this hook the program's own calls
    still start Ray, as they would without Headrace.
    """
    import ray
    from ray._private import auto_init_hook

    def init_unless_headrace_called() -> None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        packages = (module.partition(".")[0] for module in modules)
        caller = next((package for package in packages if package != "ray"), None)
        if caller == "headrace":
            raise RunError("Ray has been shut down while the run was using it.")
        ray.init()

    hook: Any = auto_init_hook
    hook.ray = SimpleNamespace(is_initialized=ray.is_initialized, init=init_unless_headrace_called)


def soft_node_affinity(node_id: str) -> "NodeAffinitySchedulingStrategy":
    """Returns a strategy that puts an actor on this node if its resources are free there, and else on another.

    With the public `soft=True` alone, the actor would wait for a node that is large enough but busy.
    """
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=True)


def claim_in_tune(trainables: Mapping[str, type], aliases: Mapping[type, str], config_class: type) -> None:
    """Makes Tune in this process run these trainables under their names, also when given a class in `aliases`.

    The public `register_trainable` does not last. `ray.shutdown` forgets it, and looking up any unknown name registers
    all of RLlib's algorithms over it, after which Tune would train RLlib's in silence. So each name is registered anew
    whenever it is looked up. Tune also calls `to_dict` only on instances of a private base class.
    """
    from ray.tune import registry
    from ray.tune.experiment import Experiment
    from ray.tune.tune import _Config

    has_trainable = registry._has_trainable
    register_if_needed = Experiment.register_if_needed

    def register_and_look_up(name: str) -> bool:
        if name in trainables:
            registry.register_trainable(name, trainables[name])
        return has_trainable(name)

    def register_unless_alias(trainable: Any) -> Any:
        return register_if_needed(aliases.get(trainable, trainable) if isinstance(trainable, type) else trainable)

    registry._has_trainable = register_and_look_up
    Experiment.register_if_needed = staticmethod(register_unless_alias)  # type: ignore[method-assign,assignment]
    _Config.register(config_class)


def _system_config(cpus: int) -> dict[str, int | bool]:
    """Returns settings of Ray's C++ core, for which `ray.init` has no public arguments."""
    return {
        # Up to about this size, a message is cheaper inside the call than as an object of its own.
        "max_direct_call_object_size": 1 << 20,
        # Ray would let a hundred dead objects, or a second's worth, pile up before freeing them.
        "free_objects_batch_size": 1,
        # No dashboard reads the history of calls, which would grow by tens of megabytes.
        "task_events_report_interval_ms": 0,
        "automatic_object_spilling_enabled": False,
        # Ray may be told of many more CPUs than the machine has cores.
        "worker_maximum_startup_concurrency": min(cpus, 4 * machine.cores()),
    }


def _local_patches(on_spawn: Callable[[int], None]) -> list[Patch]:
    """Returns the parts of Ray that are replaced while a local instance starts."""
    from ray._private import node, ray_constants, services

    return [
        # Even with `include_dashboard=False`, Ray starts the dashboard's process, which asks the cloud metadata
        # addresses where it is running.
        Patch(node.Node, "start_api_server", _do_nothing),
        # The autoscaler's monitor takes a second of CPU time to start, and has no cluster to scale.
        Patch(node.Node, "start_monitor", _do_nothing),
        Patch(services, "ConsolePopen", _spawn_without_fork(on_spawn)),
        # Ray reads these two from the environment at import, and the program may have imported it before Headrace.
        Patch(ray_constants, "ENABLE_RAY_CLUSTER", False),
        Patch(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ]


def _without_waiting_for_agents(raylet_command: list[str]) -> list[str]:
    """Returns a command with which the raylet starts its workers at once, and not after its two Python agents.

    It waits only to learn the ports that the agents have chosen. The dashboard's agent serves metrics that nothing here
    reads, so an idle process takes its place, and its ports are given as -1, which is how it reports having none.
    The agent for runtime environments stays, since the user's code may need it, and gets a port that is free.
    """
    port = _free_port()
    idle = subprocess.list2cmdline([sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"])
    flags = {
        "--dashboard_agent_command": idle,
        "--dashboard_agent_listen_port": -1,
        "--metrics-agent-port": -1,
        "--metrics_export_port": -1,
        "--runtime_env_agent_port": port,
    }
    command = [
        argument.replace("--runtime-env-agent-port=0", f"--runtime-env-agent-port={port}")
        for argument in raylet_command
        if argument.partition("=")[0] not in flags
    ]
    return command + [f"{name}={value}" for name, value in flags.items()]


def _free_port() -> int:
    """Returns a port that is free now, and that Linux will not give to a process which asks for any port."""
    for port in random.SystemRandom().sample(_UNASSIGNED_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RunError(f"Ray needs a free port from {_UNASSIGNED_PORTS[0]} to {_UNASSIGNED_PORTS[-1]}.")


def _do_nothing(*_arguments: object, **_keywords: object) -> None:
    pass


class _RayProcess(subprocess.Popen[bytes]):
    """One of Ray's processes. `terminate` kills it, since it blocks SIGTERM and Ray's shutdown would wait in vain."""

    def terminate(self) -> None:
        self.kill()


def _spawn_without_fork(on_spawn: Callable[[int], None]) -> Callable[..., _RayProcess]:
    """Returns a replacement for the `Popen` through which Ray starts its processes.

    Ray always passes a `preexec_fn`. That forces a fork, which is unsafe once the user's code has started JAX, so
    `_LAUNCHER` does that work instead. Each process also gets a process group of its own, so that it outlives a signal
    to the driver's group and the last checkpoint can be written.
    """

    def spawn(command: list[str], **options: Any) -> _RayProcess:
        if sys.platform == "linux":
            options |= {"preexec_fn": None, "process_group": 0}
            if command[0].endswith("raylet") and Version(metadata.version("ray")) >= _RAYLET_WAITS_FOR_AGENTS_FROM:
                command = _without_waiting_for_agents(command)
            command = [sys.executable, "-I", "-S", "-c", _LAUNCHER, *command]
        process = _RayProcess(command, **options)
        on_spawn(process.pid)
        return process

    return spawn
