"""Makes a run's envs from an instance that the config gives. The instance itself is never reset, stepped or closed."""

import io
import pickle
import random
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle, seeding

from headrace.actors.envs.lookup import EnvLookupError
from headrace.actors.envs.unwrapping import layers_of
from headrace.configs.schema.common import Settings

_REMEDY = "Give its class, or a function that builds it."
# For each type of random generator, the function that makes one from a seed.
_GENERATORS: dict[type, Callable[[int], Any]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}


class EnvCopies:
    """A factory of independent copies of an env, as it was when the factory was made.

    `copy.deepcopy` would not do: a wrapper's lambda that refers to the env would go on referring to the original.
    """

    def __init__(self, env: Any, settings: Settings) -> None:
        for key, env_config in [
            ("env_config", settings.env_config),
            ("evaluation_config.env_config", settings.evaluation_config.env_config),
        ]:
            if env_config:
                raise EnvLookupError(f"cannot apply to an env that is already built. {_REMEDY}", key)
        file = io.BytesIO()
        pickler = _Pickler(file)
        try:
            pickler.dump(env)
        except Exception as error:
            problem = f"is an instance, of which each env must be a copy, and it cannot be pickled: {error}."
            raise EnvLookupError(f"{problem} {_REMEDY}") from None
        self._pickled = file.getvalue()
        self._left_out = pickler.left_out
        self._rebuilt = [type(layer).__name__ for layer in layers_of(env) if isinstance(layer, EzPickle)]

    def __call__(self, config: dict[Any, Any]) -> Any:
        """Returns a new copy. Its random generators are new too, or all copies would play the same episodes."""
        seeds, _ = seeding.np_random()  # A run seeds this, as it does whatever an env's constructor draws.
        objects = [
            each if isinstance(each, type) else _GENERATORS[type(each)](int(seeds.integers(2**32)))
            for each in self._left_out
        ]
        return _Unpickler(self._pickled, objects).load()

    def notices(self) -> list[tuple[str, str]]:
        """Returns a config key and a message for each part of the env whose copies may differ from it."""
        problem = "is copied by calling its constructor again, so the copies lack any change that was made to it later."
        return [("env", f"{name} {problem} To keep one, give a function that builds it.") for name in self._rebuilt]


class _Pickler(cloudpickle.Pickler):
    """Leaves out classes and random generators, and refers to them by their index in `left_out`.

    Loading a notebook's class in the process that defines it would replace that class's methods.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.left_out: list[Any] = []
        self._index_by_id: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not (isinstance(value, type) or type(value) in _GENERATORS):
            return None
        if id(value) not in self._index_by_id:
            self._index_by_id[id(value)] = len(self.left_out)
            self.left_out.append(value)
        return self._index_by_id[id(value)]


class _Unpickler(pickle.Unpickler):
    """Reads what `_Pickler` has written, with `objects` in place of those that it left out."""

    def __init__(self, pickled: bytes, objects: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._objects = objects

    def persistent_load(self, index: int) -> Any:
        return self._objects[index]
