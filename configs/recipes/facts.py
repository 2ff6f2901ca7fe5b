"""Describes all that a recipe knows about an env and a machine. The env's name is no part of it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import BaseModel

if TYPE_CHECKING:
    from headrace.core.specs import Specs


class Measurements(BaseModel, frozen=True):
    """What may differ from one survey of an env to the next. A run keeps these, so that its resume chooses alike."""

    cores: int
    step_s: float = 0  # The mean wall time of a step under random actions, or 0 if it was not timed.
    cpu_share: float = 1  # The part of that time in which the env's process computed, and did not wait.
    time_limit: int | None = None  # The steps after which every episode ends, if that is known.
    may_never_end: bool = False  # Whether there is no sign of any limit on an episode's length.
    longest_episode: int = 0  # Under random actions, counting the one that was still going when they ended.
    episodes: int = 0  # The number of episodes that ended under random actions.


@dataclass(frozen=True)
class EnvFacts:
    """The result of surveying an env."""

    specs: "Specs"
    measured: Measurements
    reward_threshold: float | None = None  # The return at which the env's registration calls it solved.
    is_atari: bool = False  # Whether the Atari preprocessing applies.
    is_vectorized: bool = False  # Whether JAX or a library steps any number of envs in one call.
    batch_size: int | None = None  # The number of envs in a batched simulator of the user's, which is not ours to set.
    is_exclusive: bool = False  # Whether a process can hold only one instance of that simulator.
