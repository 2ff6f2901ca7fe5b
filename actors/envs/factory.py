"""Builds the user's env, with its wrappers, in any process."""

import inspect
from copy import copy, deepcopy
from typing import Any, Self, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

from headrace.actors.envs import envpool_env, obstacles
from headrace.actors.envs.ale_vector import AleVectorSource
from headrace.actors.envs.atari import WRAPPER_ADVICE, Atari, is_raw_atari, is_wrapped_atari
from headrace.actors.envs.batched import is_batched
from headrace.actors.envs.copies import EnvCopies
from headrace.actors.envs.failures import exits_as_errors
from headrace.actors.envs.horizon import Horizon, without_time_limits
from headrace.actors.envs.jax_envs import kinds as jax_kinds
from headrace.actors.envs.jax_envs.sources import JaxSource, functional_params, is_functional_spec, jax_source
from headrace.actors.envs.libraries import LibrarySource
from headrace.actors.envs.lookup import EnvLookupError, find_env, find_wrapper
from headrace.actors.envs.multi_agent.kinds import check_is_parallel, is_multi_agent, without_rllib_wrapper
from headrace.actors.envs.seeding import SeenSpaces
from headrace.actors.envs.sharing import EnvsInUse
from headrace.configs.schema.common import Settings
from headrace.core import imports
from headrace.core.naming import Named, is_env_instance
from headrace.errors import suggestion


class EnvContext(dict[Any, Any]):
    """Holds `env_config` with RLlib's attributes. Remote runners count from 1, and 0 is the driver's process."""

    def __init__(self, config: dict[Any, Any], worker_index: int, vector_index: int, num_workers: int) -> None:
        super().__init__(config)
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.num_workers = num_workers


class EnvFactory:
    """Builds the env. It can be sent to another process."""

    def __init__(self, env: Any, settings: Settings) -> None:
        self.settings = settings
        # The copies that `with_settings` makes share these two.
        self.in_use = EnvsInUse()
        self.seen_spaces = SeenSpaces()
        self._num_workers: int | None = None
        if isinstance(env, Named):
            env = env.target
        if is_env_instance(env):
            env = EnvCopies(env, settings)
        if isinstance(env, str) and env.startswith(envpool_env.PREFIX):
            env = envpool_env.EnvPoolSource.named(env)
        try:
            found = (jax_source(env) or find_env(env)) if isinstance(env, str) else env
        except imports.NotFound as error:
            raise EnvLookupError(str(error)) from None
        self.source = cast(Any, jax_source(found) or found)
        # Whether the env is a JAX env, for a `ScanRunner`. Of a user's factory, that is known once `make` has run.
        self.gives_jax_env = isinstance(self.source, JaxSource) or self._scans_functional_spec
        if self._is_atari and settings.gym_env_vectorize_mode == "VECTOR_ENTRY_POINT":
            self.source = AleVectorSource(self.source)

    def with_settings(self, settings: Settings, num_workers: int | None = None) -> Self:
        """Returns a copy with other settings. Its envs are told `num_workers` in place of `num_env_runners`."""
        factory = copy(self)
        factory.settings = settings
        factory._num_workers = num_workers
        return factory

    @property
    def parts(self) -> dict[str, Any]:
        """All that the factory holds of the config, by key."""
        return {"env": self.source, "run": self.settings.run, **dict(self.settings)}

    @property
    def wrappers(self) -> list[tuple[str, dict[str, Any]]]:
        """The import path and the arguments of each of `env_wrappers`."""
        entries = [{each: None} if isinstance(each, str) else each for each in self.settings.env_wrappers]
        return [(path, arguments or {}) for entry in entries for path, arguments in entry.items()]

    @property
    def has_own_atari_preprocessing(self) -> bool:
        """Whether `env_wrappers` has Gymnasium's, which needs the raw screens."""
        kinds = [_wrapper(path) for path, _ in self.wrappers]
        return any(inspect.isclass(kind) and issubclass(kind, gym.wrappers.AtariPreprocessing) for kind in kinds)

    @property
    def uses_vector_entry_point(self) -> bool:
        """Whether the envs come from `make_native_vector`. An id with no other entry point does in evaluation too."""
        has_no_other = isinstance(self.source, EnvSpec) and self.source.entry_point is None
        return has_no_other or self.settings.gym_env_vectorize_mode == "VECTOR_ENTRY_POINT"

    @exits_as_errors()
    def make(self, worker_index: int, vector_index: int) -> Any:
        """Builds one env, and adds the Atari preprocessing, the `horizon` and the user's wrappers, in that order."""
        settings = self.settings
        env = self._bare(worker_index, vector_index)
        if jax_kinds.is_jax_env(env, settings):
            self.gives_jax_env = True
            return jax_kinds.adapted(env, settings, self._functional_params)
        if is_batched(env):
            return self._wrapped_vector(env)
        if is_multi_agent(env):  # Its group applies the horizon.
            env = self._wrapped(without_rllib_wrapper(env))
            check_is_parallel(env)
            return env
        env, wrappers = self._converted(env)
        limit_is_chosen = isinstance(self.source, EnvSpec) and "max_episode_steps" in settings.env_config
        if settings.horizon and not limit_is_chosen:
            env = without_time_limits(env)
        env = _with_gymnasium_api(env)
        if is_raw_atari(env) and self._preprocesses_atari:
            env = Atari(env, settings.model.dim)
        if settings.horizon:
            env = Horizon(env, settings.horizon, warns=worker_index <= 1 and vector_index == 0)
        return self._wrapped(env, wrappers)

    @exits_as_errors()
    def make_native_vector(self, count: int) -> VectorEnv:
        """Builds `count` envs through the `vector_entry_point` that the env is registered with, or its library."""
        if isinstance(self.source, LibrarySource):
            return self._wrapped(self.source.make(self.settings, count))
        if self.gives_jax_env or not isinstance(self.source, EnvSpec):
            env = self.make(worker_index=0, vector_index=0)
            if self.gives_jax_env:
                return SyncVectorEnv([lambda: env])  # A `ScanRunner` batches it. This vector of one is for checks.
            env.close()
        if not isinstance(self.source, EnvSpec) or self.source.vector_entry_point is None:
            raise EnvLookupError(
                "the env is not registered with a vector_entry_point that Headrace can use. Use SYNC.",
                "gym_env_vectorize_mode",
            )
        limit: dict[str, Any] = {"max_episode_steps": self.settings.horizon} if self.settings.horizon else {}
        return self._wrapped(gym.make_vec(self.source, count, "vector_entry_point", **self._own_config() | limit))

    @property
    def _is_atari(self) -> bool:
        return isinstance(self.source, EnvSpec) and str(self.source.entry_point).startswith("ale_py")

    @property
    def _preprocesses_atari(self) -> bool:
        return self.settings.preprocessor_pref == "deepmind" and not self.has_own_atari_preprocessing

    @property
    def _scans_functional_spec(self) -> bool:
        return is_functional_spec(self.source) and jax_kinds.may_scan_functional(self.settings)

    @property
    def _functional_params(self) -> dict[Any, Any]:
        """The part of `env_config` that is for the params of one of Gymnasium's functional envs."""
        return functional_params(self.settings.env_config) if self._scans_functional_spec else {}

    def _bare(self, worker_index: int, vector_index: int) -> Any:
        settings = self.settings
        if isinstance(self.source, JaxSource):
            return self.source(self._own_config())
        if isinstance(self.source, EnvSpec):
            defaults: dict[str, Any] = {"disable_env_checker": True}
            if settings.horizon:
                defaults["max_episode_steps"] = -1  # no limit but ours
            if self._is_atari and self._preprocesses_atari and self.source.kwargs.get("obs_type") != "ram":
                defaults["obs_type"] = "grayscale"  # cheaper than colour, which would be thrown away
            arguments = {key: value for key, value in self._own_config().items() if key not in self._functional_params}
            return gym.make(self.source, **defaults | arguments)
        if not takes_keywords(self.source, settings.env_config):
            num_workers = settings.num_env_runners if self._num_workers is None else self._num_workers
            return self.source(EnvContext(self._own_config(), worker_index, vector_index, num_workers))
        if not all(isinstance(key, str) for key in settings.env_config) or not _takes(
            self.source, **settings.env_config
        ):
            raise EnvLookupError(_argument_mismatch(self.source, settings.env_config), "env_config")
        return self.source(**self._own_config())

    def _converted(self, env: Any) -> tuple[Any, list[tuple[str, dict[str, Any]]]]:
        """Applies a first wrapper that converts another library's env, and returns the env and the other wrappers."""
        wrappers = self.wrappers
        if isinstance(env, gym.Env) or not hasattr(env, "reset"):
            return env, wrappers
        if wrappers and imports.split(wrappers[0][0])[0].partition(".")[0] == obstacles.CONVERTERS:
            converter, arguments = wrappers.pop(0)
            return _wrapper(converter)(env=env, **deepcopy(arguments)), wrappers
        advice = obstacles.converter_advice(env, takes_seed=_takes(env.reset, seed=0))
        if advice and not wrappers:
            raise EnvLookupError(advice)
        return env, wrappers

    def _wrapped_vector(self, env: VectorEnv) -> VectorEnv:
        if self.settings.horizon:
            raise EnvLookupError("cannot limit a vector env that a factory made. Give it its own limit.", "horizon")
        return self._wrapped(env)

    def _wrapped(self, env: Any, wrappers: list[tuple[str, dict[str, Any]]] | None = None) -> Any:
        """Returns the env inside `wrappers`, or by default inside all of `env_wrappers`."""
        jax_kinds.refuse_functional_vector(env)
        for name, arguments in self.wrappers if wrappers is None else wrappers:
            wrap = _wrapper(name)
            if not _takes(wrap, env, **arguments):
                signature = inspect.signature(wrap)
                raise EnvLookupError(
                    f"{name} takes ({', '.join(signature.parameters)}), not {arguments}.", "env_wrappers"
                )
            try:
                env = wrap(env, **deepcopy(arguments))
            except Exception as error:
                if is_wrapped_atari(env):
                    error.add_note(WRAPPER_ADVICE)
                raise
        return env

    def _own_config(self) -> dict[Any, Any]:
        """Returns a copy of `env_config`, deep if that is possible, since an env may change its config."""
        try:
            return deepcopy(self.settings.env_config)
        except Exception:
            return dict(self.settings.env_config)


class _GymnasiumAdapter(gym.Env[Any, Any]):
    """Adapts an env that is no subclass of `gymnasium.Env`, or whose `reset` takes no seed or no options."""

    def __init__(self, env: Any) -> None:
        missing = [name for name in ("observation_space", "action_space", "reset", "step") if not hasattr(env, name)]
        if missing:
            raise EnvLookupError(
                f"gave a {type(env).__name__} without {' or '.join(missing)}. It must be a Gymnasium env."
            )
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.step = env.step  # type: ignore[method-assign]
        self._reset = env.reset
        self._takes_seed = _takes(env.reset, seed=0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and self._takes_seed:
            return self._reset(seed=seed)
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        return self._reset()

    def render(self) -> Any:
        return self.env.render() if hasattr(self.env, "render") else None

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


def _with_gymnasium_api(env: Any) -> gym.Env[Any, Any]:
    """Returns the env as a `gymnasium.Env` whose `reset` takes a seed and options."""
    if isinstance(env, gym.Wrapper):
        inner = cast(Any, env.unwrapped)
        if not _takes(inner.reset, seed=0, options=None):
            inner.reset = _GymnasiumAdapter(inner).reset  # The wrappers around it pass both arguments on.
    if isinstance(env, gym.Env) and _takes(env.reset, seed=0, options=None):
        return env
    return _GymnasiumAdapter(env)


def _wrapper(path: str) -> Any:
    try:
        return find_wrapper(path)
    except imports.NotFound as error:
        raise EnvLookupError(str(error), "env_wrappers") from None


def takes_keywords(factory: Any, config: dict[Any, Any]) -> bool:
    """Returns whether a factory takes keyword arguments, such as `(size=5, render_mode=None)`, and not one dict."""
    if not _takes(factory, {}):
        return True
    try:
        first = next(iter(inspect.signature(factory).parameters.values()))
    except (ValueError, StopIteration):
        return False
    if "conf" in first.name:
        return False
    plain_default = first.default is not first.empty and not isinstance(first.default, dict | None)
    return plain_default or first.name == "render_mode" or first.name in config


def _argument_mismatch(factory: Any, config: dict[Any, Any]) -> str:
    """Returns a message that names each key of `config` that the factory lacks, and each argument that is not given."""
    parameters = inspect.signature(factory).parameters
    takes_any_name = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    variadic_kinds = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    named = {name: each for name, each in parameters.items() if each.kind not in variadic_kinds}
    keywords = [name for name, each in named.items() if each.kind is not each.POSITIONAL_ONLY]
    sentences = [f"does not suit the env, which takes ({', '.join(parameters)})."]
    for key in config:
        if key not in keywords and not (takes_any_name and isinstance(key, str)):
            sentences.append(f"It has no keyword argument {key!r}.{suggestion(key, keywords)}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in config:
            sentences.append(f"It needs a value for {name!r}.")
    return " ".join(sentences)


def _takes(function: Any, /, *arguments: Any, **keywords: Any) -> bool:
    """Returns whether the function's signature accepts these arguments."""
    if inspect.isclass(function) and function.__init__ is object.__init__:
        return not (arguments or keywords)
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:
        pass  # compiled, with no signature to inspect
    return True
