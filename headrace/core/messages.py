"""The messages that travel between the roles. They hold NumPy arrays and plain values only.

    coordinator --RolloutRequest--> env runner --Fragment--> replay shard, coordinator
    coordinator --TrainRequest (with a Block from the replay)--> learner --LearnerResult--> replay shard, coordinator
    coordinator --RunStats--> driver

Fields named `*_s` are durations in seconds, and fields named `*_at` are times by the wall clock.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace.core.return_bounds import ReturnBounds
from headrace.core.return_stats import ReturnStats
from headrace.core.running_stats import RunningMeanStd

# Weights above this size leave the learner only when an env runner is due, and on Ray go through the object store.
LARGE_WEIGHTS_BYTES = 512 << 10


def joined(parts: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Concatenates flat arrays of this dtype, of which there may be none. A single one is not copied.

    They are joined as bytes, since NumPy would copy records field by field.
    """
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([np.zeros(0, np.uint8), *(part.view(np.uint8) for part in parts)]).view(dtype)


class Fragment(NamedTuple):
    """The experience that one env runner collected for one rollout request, in the order in which it happened."""

    runner: int
    records: np.ndarray  # of dtype `Specs.record`
    envs: np.ndarray  # for each record, which of the runner's envs it is from
    steps: int
    weights_version: int
    episodes: list[tuple[float, int]]  # the return and the length of each episode that ended
    priorities: np.ndarray | None = None  # Ape-X's initial priority for each transition that the records complete
    obs_stats: RunningMeanStd | None = None  # of these records, for the observation filter
    stored_transitions: int | None = None  # set only in a `summary`
    env_s: float = 0.0
    inference_s: float = 0.0
    ended_at: float = 0.0
    episode_metrics: Sequence[dict[str, float]] = ()  # of the episodes that have any
    steps_ahead: int = 0  # how many of the steps were made before the request came
    version_ahead: int = 0  # of the weights that those were made with
    steps_held: int = 0  # that the runner has made so far, and holds back for hindsight until their episodes end
    agent_steps: int = 0  # of a multi-agent env
    return_stats: ReturnStats | None = None  # of these steps, with `scale_rewards`
    states: np.ndarray | None = None  # the recurrent state to store with each sequence that the records complete

    def after(self, ahead: "Fragment") -> "Fragment":
        """Returns this fragment with the steps that the runner made ahead of its request in front."""
        priorities = None
        if ahead.priorities is not None and self.priorities is not None:
            priorities = np.concatenate([ahead.priorities, self.priorities])
        states = None
        if ahead.states is not None and self.states is not None:
            states = np.concatenate([ahead.states, self.states])
        return self._replace(
            records=joined([ahead.records, self.records], self.records.dtype),
            envs=np.concatenate([ahead.envs, self.envs]),
            steps=ahead.steps + self.steps,
            agent_steps=ahead.agent_steps + self.agent_steps,
            episodes=ahead.episodes + self.episodes,
            priorities=priorities,
            states=states,
            obs_stats=ahead.obs_stats.merged(self.obs_stats) if ahead.obs_stats and self.obs_stats else None,
            return_stats=ahead.return_stats.merged(self.return_stats) if ahead.return_stats else None,
            env_s=ahead.env_s + self.env_s,
            inference_s=ahead.inference_s + self.inference_s,
            episode_metrics=[*ahead.episode_metrics, *self.episode_metrics],
            steps_ahead=ahead.steps,
            version_ahead=ahead.weights_version,
        )

    def summary(self, stored_transitions: int) -> "Fragment":
        """Returns the counts without the records, which is all that the coordinator needs once a shard has them."""
        return self._replace(
            records=self.records[:0],
            envs=self.envs[:0],
            priorities=None,
            states=None,
            stored_transitions=stored_transitions,
        )


class RunnerCall(NamedTuple):
    """What an env runner's actor sends: its last fragment, and what the coordinator must know to answer."""

    runner: int
    incarnation: int  # how often the runner has been replaced
    fragment: Fragment | None
    weights_version: int | None  # None if the runner wants no further request


class Sequences(NamedTuple):
    """What a block of sequences has beyond a block of transitions. Time counts observations, from the burn-in on.

    A burn-in that would start before its episode is filled up with the episode's first observation.
    """

    length: np.ndarray  # the number of steps that are learned from
    is_first: np.ndarray  # [sequences, time]: whether the observation begins an episode
    prev_action: np.ndarray  # [sequences, time, ...]: the action that led to the observation
    prev_reward: np.ndarray
    state: np.ndarray  # [sequences, values]: the stored recurrent state, which has no values if none is stored


class Block(NamedTuple):
    """The transitions of several batches, sampled at once. Frames are sent once each, and stacked on the device.

    With a frame stack of s, `obs` is `frames[:, :s]` and `next_obs` is the s frames from `shift` on.

    For a recurrent agent, each entry is a sequence with one weight and one id. Its frames cover all of it, and the
    other arrays have a second axis, over the steps that are learned from.
    """

    frames: tuple[np.ndarray, ...]  # for each leaf of the observation: [transitions, frames, ...]
    shift: np.ndarray
    action: np.ndarray
    reward: np.ndarray  # the discounted sum over the n steps
    discount: np.ndarray  # gamma ** n, or 0 if the episode terminated
    weight: np.ndarray  # the importance weight
    id: np.ndarray  # by which the transition's priority is updated
    extras: tuple[np.ndarray, ...] = ()  # as in `Specs.extras`, of the step that has the action
    sequences: tuple[np.ndarray, ...] = ()  # the fields of `Sequences`, for a recurrent agent

    @classmethod
    def combined(cls, blocks: Sequence["Block"], combine: Callable[..., np.ndarray]) -> "Block":
        """Returns a block in which each array is `combine` applied to that array of all the blocks."""
        fields: list[Any] = []
        for parts in zip(*blocks, strict=True):
            has_several_arrays = isinstance(parts[0], tuple)
            fields.append(tuple(map(combine, *parts)) if has_several_arrays else combine(*parts))
        return cls(*fields)


class Batch(NamedTuple):
    """n-step transitions, as `ReplayBuffer.sample` returns them.

    The TD target of transition i is `reward[i] + discount[i] * value(next_obs[i])`.
    """

    obs: Any
    action: Any
    reward: Any
    discount: Any
    next_obs: Any
    weight: Any
    id: Any = None


class TrainBatch(NamedTuple):
    """A batch as an algorithm gets it. Observations are tuples of leaves, each [batch, frame stack, ...]."""

    obs: Any
    action: Any
    reward: Any
    discount: Any
    next_obs: Any
    weight: Any
    extras: Mapping[str, Any] = {}
    is_demonstration: Any = None  # for each transition, whether it is from the demonstrations' table


class Span(NamedTuple):
    """An interval of one role's work, for the trace that `profile` writes."""

    role: str
    name: str
    ended_at: float
    seconds: float
    details: dict[str, float]


# The name, shape and dtype of each array in a flat vector of weights.
WeightLayout = list[tuple[str, tuple[int, ...], str]]


class Weights(NamedTuple):
    """The policy's parameters."""

    version: int  # the number of updates that produced them
    vector: Any  # flat float32; between Ray actors, a large one travels as an object reference


class PolicySnapshot(NamedTuple):
    """All that is needed to act: the weights, and the observation filter's shift and scale if there is a filter."""

    weights: Weights
    normaliser: np.ndarray | None


class RolloutRequest(NamedTuple):
    """Tells an env runner to step each of its envs `vector_steps` times, and brings it the newest weights."""

    vector_steps: int  # 0 asks only for the steps that the runner has made ahead
    env_steps: int  # the run's count so far, for exploration schedules
    weights: Weights | None  # None when the runner has the newest already
    normaliser: np.ndarray | None = None
    vector_steps_ahead: int = 0  # how far the runner may step on, while it waits for its next request


class TrainRequest(NamedTuple):
    """Tells the learner to make `updates` gradient updates, one for each batch of the block."""

    block: Block | None  # None until a batch source has sampled it
    updates: int
    env_steps: int  # the run's count so far, for the learner's schedules
    normaliser: np.ndarray | None = None
    beta: float = 0.0  # the exponent of the importance weights
    wants_weights: bool = True  # false while no env runner is due for large weights
    return_stats: ReturnStats | None = None  # of the run's steps so far, with `scale_rewards`


class LearnerResult(NamedTuple):
    """The new weights, priorities and metrics that a train request led to."""

    weights: Weights  # only the version, with None for the vector, if the request did not want them
    ids: np.ndarray | None  # None, like `priorities`, if replay is uniform or the replay has them already
    priorities: np.ndarray | None
    metrics: dict[str, float | None]  # means over the block; None for a block of no updates
    busy_s: float
    waited_s: float  # for data, before this block
    compilations: int
    transfer_s: float = 0.0  # from the block's arrival until it was on the device
    transferred_at: float = 0.0
    ended_at: float = 0.0
    max_block_updates: int | None = None  # the most updates that the learner wants in one request
    has_large_weights: bool = False
    return_bounds: ReturnBounds | None = None  # of the block's transitions


class Closed:
    """The coordinator's reply, instead of a request, once the run is over."""


class Evaluation(NamedTuple):
    """The episodes of one evaluation."""

    episodes: list[tuple[float, int]]  # the unclipped return and the length of each
    updates: int  # the version of the weights
    cut_short: bool = False
    metrics: Sequence[dict[str, float]] = ()  # of the episodes that have any


class CoordinatorState(NamedTuple):
    """The coordinator's part of a checkpoint."""

    counts: dict[str, Any]  # plain JSON
    obs_stats: RunningMeanStd | None


@dataclass
class RunStats:
    """The run's totals at one moment. The driver computes an iteration's result from two of them."""

    env_steps: int = 0
    episodes: int = 0
    recent_episodes: list[tuple[float, int]] = field(default_factory=list)
    recent_metrics: list[dict[str, float]] = field(default_factory=list)
    lag_sum: int = 0  # the policy lag in updates, summed over env steps
    lag_max: int = 0
    updates: int = 0
    warm_up_end: int = 0  # the env step up to which no updates are due
    steps_since_warm_up: int = 0
    updates_since_warm_up: int = 0
    metrics: dict[str, float | None] = field(default_factory=dict)  # of the learner's last block
    first_q_mean: float | None = None  # of its first block since the run started or resumed
    return_bounds: ReturnBounds | None = None  # of all its blocks since then
    highest_alpha: float = 0.0  # of SAC in those blocks
    lowest_entropy_bonus: float = 0.0  # alpha x entropy, which for continuous actions has no floor
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # busy time, by activity
    waited_s: float = 0.0  # by the learner, for data
    compilations: int = 0
    replay: dict[str, int] = field(default_factory=dict)
    collecting_for_s: dict[int, float] = field(default_factory=dict)  # for each runner that has a rollout request
    runners_ahead: int = 0  # that may have made steps which no request covers yet
    updates_owed: int = 0  # due at the replay ratio, and not finished
    updates_in_flight: int = 0  # sent to the learner, and not in the published weights yet
    agent_steps: int = 0  # of a multi-agent env

    @property
    def steps(self) -> int:
        """What the run's intervals and schedules count: its env steps, or its updates if it is offline."""
        return self.env_steps or self.updates

    @property
    def is_warming_up(self) -> bool:
        """Whether the env steps so far only fill the replay."""
        return 0 < self.env_steps <= self.warm_up_end and not self.updates_since_warm_up

    @property
    def has_all_steps(self) -> bool:
        """Whether every env step has been stored."""
        return not self.collecting_for_s and not self.runners_ahead

    @property
    def idle(self) -> bool:
        """Whether every env step has been stored and trained on."""
        return self.has_all_steps and not self.updates_owed
