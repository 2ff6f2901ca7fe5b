"""Defines the types of config values, each with one plain message for a value that does not fit."""

from itertools import pairwise
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from headrace.core.imports import is_import_path, named
from headrace.core.naming import Named, is_env_instance


def _not_bool(value: object) -> object:
    """Refuses true and false, which pydantic would read as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _ascending(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    if any(later[0] <= earlier[0] for earlier, later in pairwise(points)):
        raise ValueError("must have steps that increase")
    return points


def _ordered(pair: tuple[int, int]) -> tuple[int, int]:
    if pair[0] > pair[1]:
        raise ValueError("must have its lower end first")
    return pair


def _import_path(code: Any, handler: ValidatorFunctionWrapHandler) -> str:
    """Takes an import path, or a class or a function in place of one."""
    if not (callable(code) or (isinstance(code, str) and is_import_path(code))):
        raise ValueError("must be an import path, such as my_module:MyClass")
    return named(code if callable(code) or isinstance(code, Named) else handler(code))


def _not_around_an_env(wrapper: object) -> object:
    if is_env_instance(wrapper):
        raise ValueError("must be a wrapper's class, or a function of the env. An env that is wrapped goes in env")
    return wrapper


def _algorithm_class(code: object) -> object:
    if not isinstance(code, str | type):
        raise ValueError("must be the algorithm's class, which each process builds for itself")
    return code


def _named_if_it_has_hooks(value: object) -> object:
    """Names an instance of a callbacks class, which unlike other code cannot be called."""
    return named(value) if any(name.startswith("on_") for name in dir(value)) else value


def _activation_name(name: object) -> object:
    """Returns an activation's name in lower case. As in RLlib, null means no activation."""
    if name is None:
        return "linear"
    return name.lower() if isinstance(name, str) else name


def _names_as_last_values(names: object) -> object:
    """Reads a list of `info` keys as asking for the last value of each."""
    return dict.fromkeys(map(str, names), "last") if isinstance(names, list) else names


def _path_as_text(path: object) -> object:
    return str(path) if isinstance(path, PurePath) else path


def _as_list(value: object) -> object:
    """Reads null as an empty list, and a single value as a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _without_module(name: object) -> object:
    """Returns `Name` for `module.Name` and for `<class 'module.Name'>`, as RLlib writes a class in params.json."""
    return name.rpartition(".")[2].removesuffix("'>") if isinstance(name, str) else name


def described(expected: str) -> WrapValidator:
    """Returns a validator that gives a union of types one error, "must be {expected}", instead of one for each type."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"must be {expected}") from None

    return WrapValidator(validate)


_Number = BeforeValidator(_not_bool)
Count = Annotated[int, Field(ge=0), _Number]
PositiveCount = Annotated[int, Field(ge=1), _Number]
Real = Annotated[float, Field(allow_inf_nan=False), _Number]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Number]
Share = Annotated[float, Field(ge=0, le=1), _Number]  # A fraction from 0 to 1.
Tau = Annotated[float, Field(gt=0, le=1), _Number]
NStep = Annotated[int, Field(ge=1, le=255), _Number]
NoiseRepeat = Annotated[int, Field(ge=1, le=10_000), _Number]
_SCHEDULE = "a list of [env step, value] pairs whose steps increase"
Rate = Annotated[
    NonNegative | Annotated[list[tuple[Count, NonNegative]], Field(min_length=1), AfterValidator(_ascending)],
    described(f"a number of at least 0, or {_SCHEDULE}"),
]
Epsilon = Annotated[
    Share | Annotated[list[tuple[Count, Share]], Field(min_length=1), AfterValidator(_ascending)],
    described(f"a number from 0 to 1, or {_SCHEDULE}"),
]
FragmentLength = Annotated[PositiveCount | Literal["auto"], described("a whole number of at least 1, or auto")]
Activation = Annotated[Literal["relu", "tanh", "elu", "swish", "silu", "linear"], BeforeValidator(_activation_name)]
InheritedActivation = Annotated[
    Literal["auto", "relu", "tanh", "elu", "swish", "silu", "linear"], BeforeValidator(_activation_name)
]
NStepOrRange = Annotated[
    NStep | Annotated[tuple[NStep, NStep], AfterValidator(_ordered)],
    described("a whole number from 1 to 255, or a pair [lowest, highest] of them"),
]
Gpus = Annotated[Share | PositiveCount, described("a whole number, or a fraction below 1")]
RewardClip = Annotated[StrictBool | Positive | None, described("true (the sign), false, or a limit above 0")]
_Pair = PositiveCount | tuple[PositiveCount, PositiveCount]
ConvFilters = Annotated[
    list[tuple[PositiveCount, _Pair, _Pair] | tuple[PositiveCount, _Pair, _Pair, Literal["same", "valid"]]],
    Field(min_length=1),
    described("a list of [channels, kernel, stride], each with an optional padding of same or valid"),
]
ImportPath = Annotated[str, WrapValidator(_import_path)]
AlgorithmPath = Annotated[ImportPath, BeforeValidator(_algorithm_class)]
Wrapper = Annotated[
    ImportPath | Annotated[dict[ImportPath, dict[str, Any] | None], Field(min_length=1, max_length=1)],
    described("a list of module:Name or classes, or of {module:Name: {argument: value}}"),
    BeforeValidator(_not_around_an_env),
]
Augmentation = Annotated[
    Literal["random_shift"] | ImportPath | None, described("random_shift, or a function as my_module:my_function")
]
_Code = Annotated[ImportPath, BeforeValidator(_named_if_it_has_hooks)]
_CallbackSource = _Code | dict[str, _Code | list[_Code] | None]
Callbacks = Annotated[
    _CallbackSource | list[_CallbackSource] | None,
    described("a class or its my_module:Name, a mapping from hooks to functions, or a list of these"),
]
InfoMetrics = Annotated[
    dict[str, Literal["last", "sum", "mean", "min", "max"]] | None,
    BeforeValidator(_names_as_last_values),
    described("a list of keys of info, or a mapping from each to last, sum, mean, min or max"),
]
Location = Annotated[str, BeforeValidator(_path_as_text)]
Sources = Annotated[
    list[Annotated[Location, Field(min_length=1)]],
    BeforeValidator(_as_list),
    described("a path or minari:ID, or a list of them"),
]
# They are sorted, since a network takes the parts in the observation's own order.
DictKeys = Annotated[
    Annotated[list[str], Field(min_length=1), AfterValidator(lambda keys: sorted(set(keys)))] | None,
    described("a list of one or more keys of the Dict observation"),
]
THRESHOLD: TypeAdapter[float] = TypeAdapter(Real)  # Validates the value of a stop condition.

WITHOUT_MODULE = BeforeValidator(_without_module)

UNIFORM_BUFFERS = ("EpisodeReplayBuffer", "ReplayBuffer", "MultiAgentReplayBuffer", "MultiAgentEpisodeReplayBuffer")
PRIORITIZED_BUFFERS = (
    "PrioritizedEpisodeReplayBuffer",
    "PrioritizedReplayBuffer",
    "MultiAgentPrioritizedReplayBuffer",
    "MultiAgentPrioritizedEpisodeReplayBuffer",
)
BufferType = Annotated[
    Literal[(*UNIFORM_BUFFERS, *PRIORITIZED_BUFFERS)],  # type: ignore[valid-type]
    WITHOUT_MODULE,
]
