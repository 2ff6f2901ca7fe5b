"""Finding the user's env, and building it in any process."""

import importlib
import importlib.util
import inspect
import os
import sys
from copy import deepcopy
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from headrace.configs.findings import suggestion
from headrace.errors import EnvError


class EnvLookupError(ValueError):
    """The config names an env that cannot be had. `key` is the config key to blame."""

    def __init__(self, message: str, key: str = "env") -> None:
        super().__init__(message)
        self.key = key


class EnvContext(dict[Any, Any]):
    """`env_config`, with RLlib's attributes. Remote runners count from 1; 0 is the driver's process."""

    def __init__(self, config: dict[Any, Any], worker_index: int, vector_index: int, num_workers: int) -> None:
        super().__init__(config)
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.num_workers = num_workers


class EnvMaker:
    """Builds the env. It can be sent to another process, with the import path and directory it needs there."""

    def __init__(self, env: Any, env_config: dict[Any, Any], config_directory: Path | None) -> None:
        self._config = env_config
        self._source = _find(env, config_directory) if isinstance(env, str) else env

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled apart, since unpickling imports the user's modules and so must follow the change of path.
        paths = [os.path.abspath(entry) for entry in sys.path]
        return _receive, (paths, os.getcwd(), cloudpickle.dumps((self._source, self._config)))

    def make(self, worker_index: int, vector_index: int, num_workers: int) -> Any:
        if isinstance(self._source, EnvSpec):
            return gym.make(self._source, **{"disable_env_checker": True, **self._own_config()})
        if not _takes_an_argument(self._source):
            if self._config:
                raise EnvLookupError("is set, but the env takes no argument to receive it.", "env_config")
            return self._source()
        return self._source(EnvContext(self._own_config(), worker_index, vector_index, num_workers))

    def make_native_vector(self, count: int) -> gym.vector.VectorEnv:
        if not isinstance(self._source, EnvSpec) or self._source.vector_entry_point is None:
            raise EnvLookupError(
                "the env is not registered with a vector_entry_point. Use SYNC.", "gym_env_vectorize_mode"
            )
        return gym.make_vec(self._source, count, "vector_entry_point", **self._own_config())

    def _own_config(self) -> dict[Any, Any]:
        """Envs may change their config, so each gets a copy if one can be made."""
        try:
            return deepcopy(self._config)
        except Exception:
            return dict(self._config)


def _receive(paths: list[str], directory: str, pickled: bytes) -> EnvMaker:
    sys.path[:] = dict.fromkeys([*paths, *sys.path])
    if os.path.isdir(directory):
        os.chdir(directory)
    source, config = cloudpickle.loads(pickled)
    return EnvMaker(source, config, None)


def _takes_an_argument(factory: Any) -> bool:
    if inspect.isclass(factory) and factory.__init__ is object.__init__:
        return False
    try:
        inspect.signature(factory).bind({})
    except TypeError:
        return False
    except ValueError:
        pass  # compiled, with no signature to inspect
    return True


def _find(name: str, config_directory: Path | None) -> Any:
    """A registered spec, or the class or factory at an import path."""
    module_name, _, attribute = name.partition(":") if ":" in name else name.rpartition(".")
    if name in gym.registry or not module_name:
        return _registered(name)
    for directory in (Path.cwd(), config_directory):
        if directory and str(directory) not in sys.path:
            sys.path.insert(0, str(directory))
    importlib.invalidate_caches()
    if not all(part.isidentifier() for part in module_name.replace("-", "_").split(".")) or module_name.endswith(".py"):
        raise EnvLookupError(f"{module_name} is not a module name. Write module:Name, without a folder or .py.")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise EnvLookupError(
                f"there is no module {error.name} for {name}. Install it, or put it beside the config file or in "
                "the working directory."
            ) from None
        raise EnvError.of(error, f"importing {module_name}") from error
    if attribute in gym.registry and not hasattr(module, attribute):
        return gym.spec(attribute)
    found: Any = module
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise EnvLookupError(f"{module_name} has no {attribute}.{suggestion(part, [*dir(found), *gym.registry])}")
        found = getattr(found, part)
    if not callable(found):
        raise EnvLookupError(f"{name} is a {type(found).__name__}. Name an env class, or a function that makes an env.")
    return found


def _registered(name: str) -> EnvSpec:
    if name in gym.registry:
        return gym.spec(name)
    versions = [spec.id for spec in gym.registry.values() if spec.name.lower() == name.split("-v")[0].lower()]
    hint = f" Did you mean {versions[-1]}?" if versions else suggestion(name, gym.registry)
    raise EnvLookupError(
        f"{name} is not a registered Gymnasium env.{hint} Your own env is named as module:Name, and an id that "
        "a module registers as module:Id-v0."
    )
