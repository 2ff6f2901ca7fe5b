"""Turns what envs return into records, inputs for the policy, and episode returns.

A record is one observation, together with the action and reward that led to it and its `StepType`. Its dtype is
`Specs.record`. An episode of T steps is T + 1 records, of which the first, from `reset`, has no action or reward.
Each observation is thus written once, although it belongs to two transitions. The replay table forms those later.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace.actors.envs.infos import StepInfos
from headrace.actors.episode_log import EpisodeLog
from headrace.actors.episode_metrics import EpisodeMetrics
from headrace.actors.policy.frames import EnvSelection, FrameStack
from headrace.core.specs import START_AFTER_LOST_STEP, Specs, StepType

ALL_ENVS = slice(None)
NO_ENVS = np.zeros(0, np.intp)
_START = int(StepType.START)  # NumPy takes a plain int faster than an enum member.


class Recording(NamedTuple):
    """Holds what a recorder has gathered for one fragment."""

    records: np.ndarray
    env_indices: np.ndarray  # For each record, the env that it came from.
    steps: int  # The number of env steps.
    episodes: list[tuple[float, int]]  # The return and length of each episode that ended.
    infos: Sequence[tuple[int, StepInfos]] = ()  # If they are kept: each step's first record, and its envs' infos.
    agent_steps: int = 0  # Of a multi-agent env.


class Recorder:
    """Gathers the records of one runner's envs, in the order in which they happen.

    An env group calls `start` after a reset and `step` after a step. Their argument `leaves` has the arrays of the
    observation, each with one entry for each env. All values are copied during the call, so an env may reuse its
    arrays. Neither loops over the envs.
    """

    def __init__(
        self,
        specs: Specs,
        num_envs: int,
        frame_stack: int,
        reporting_envs: int,
        metrics: EpisodeMetrics | None = None,
    ) -> None:
        """Records `num_envs` envs, and reports the episodes of the first `reporting_envs` of them."""
        self.specs = specs
        self.frames = FrameStack(specs.leaves, num_envs, frame_stack)  # The input of the policy.
        self.annotations: dict[str, np.ndarray] = {}  # The algorithm's extra fields of the next step, for every env.
        self.steps = 0
        self.keeps_infos = False  # Hindsight needs them to recompute rewards.
        self._infos: list[tuple[int, StepInfos]] = []
        self._all_indices = np.arange(num_envs, dtype=np.int32)
        self._has_stacks = frame_stack > 1
        self._episodes = EpisodeLog(num_envs, reporting_envs, metrics)
        self._num_records = 0
        self._num_seen = 0
        self._use_storage(np.zeros(4 * num_envs, specs.record), np.zeros(4 * num_envs, np.int32))

    def start(self, envs: EnvSelection, leaves: Sequence[np.ndarray], info: object = None) -> None:
        """Records the first observation of a new episode in each of `envs`. Only callbacks read the reset's `info`."""
        new = self._write_observations(envs, leaves)
        self._step_types[new] = _START
        self._actions[new] = 0
        self._rewards[new] = 0
        self._num_records = new.stop
        self.frames.start(envs, leaves)

    def step(
        self,
        leaves: Sequence[np.ndarray],
        actions: np.ndarray,
        rewards: np.ndarray,
        step_types: np.ndarray | int,
        infos: StepInfos,
        finished: np.ndarray,
        resets: np.ndarray = NO_ENVS,
        left_out: np.ndarray = NO_ENVS,
    ) -> None:
        """Writes one record for every env: its action, its reward and the observation that they led to.

        The last three arguments are indices of envs. `finished` has those whose return is complete, which an Atari
        game's is not when it only loses a life. For the other two, the observation is the first of a new episode:
        `resets` have made no step, and the step of those that are `left_out` counts only for their return. This
        method may change `rewards`.
        """
        new = self._write_observations(ALL_ENVS, leaves)
        self._actions[new] = actions
        self._rewards[new] = rewards
        self._step_types[new] = step_types
        if self.specs.extras:
            self._write_extras(new, infos, np.setdiff1d(self._all_indices, resets, assume_unique=True))
        self.frames.push(ALL_ENVS, leaves)
        if len(resets):
            rewards[resets] = 0
            self._turn_into_starts(new, resets, leaves, _START)
        if len(left_out):
            self._turn_into_starts(new, left_out, leaves, START_AFTER_LOST_STEP)
        if self.keeps_infos:
            self._infos.append((new.start, infos.copy()))
        self._num_records = new.stop  # Only now do the records count, so an error above leaves none half written.
        self.steps += len(rewards) - len(resets)
        self._episodes.add_step(rewards, infos, finished, resets)

    def take(self) -> Recording:
        """Returns what has been recorded since the last call, and starts afresh."""
        used = slice(self._num_records)
        # Copying bytes is faster than copying a structured array, which NumPy does field by field.
        records = self._records[used].view(np.uint8).copy().view(self.specs.record)
        recording = Recording(records, self._env_indices[used].copy(), self.steps, self._episodes.ended, self._infos)
        self._infos = []
        self._num_records = 0
        self._num_seen = 0
        self.steps = 0
        self._episodes.ended = []
        return recording

    def unseen(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns views of the records that are new since the last call or `take`, and of their envs' indices."""
        new = slice(self._num_seen, self._num_records)
        self._num_seen = self._num_records
        return self._records[new], self._env_indices[new]

    def take_metrics(self) -> list[dict[str, float]]:
        """Returns the metrics of the episodes that have ended since the last call, for those that have any."""
        metrics = self._episodes.ended_metrics
        self._episodes.ended_metrics = []
        return metrics

    @property
    def has_episodes(self) -> bool:
        """Whether an episode has ended since the last `take`."""
        return bool(self._episodes.ended)

    def episode_so_far(self, env: int) -> tuple[float, int]:
        """Returns the return and the length of an env's current episode."""
        return self._episodes.so_far(env)

    def discard_open_episodes(self) -> None:
        """Drops the returns and metrics of the episodes that are under way. Their records stay."""
        self._episodes.discard_open_episodes()

    def _turn_into_starts(self, new: slice, envs: np.ndarray, leaves: Sequence[np.ndarray], step_type: int) -> None:
        """Makes some of the records of a step the first ones of new episodes."""
        slots = envs + new.start
        self._step_types[slots] = step_type
        self._actions[slots] = 0
        self._rewards[slots] = 0
        if self._has_stacks:
            self.frames.start(envs, [values[envs] for values in leaves])

    def _write_observations(self, envs: EnvSelection, leaves: Sequence[np.ndarray]) -> slice:
        """Writes the observations into the next free records, and returns the slice of those records."""
        indices = self._all_indices[envs]
        new = slice(self._num_records, self._num_records + len(indices))
        if new.stop > len(self._records):
            self._double_storage()
        self._env_indices[new] = indices
        for column, values in zip(self._obs_columns, leaves, strict=True):
            column[new] = values
        return new

    def _write_extras(self, new: slice, infos: StepInfos, stepped: np.ndarray) -> None:
        """Fills in the algorithm's extra fields for the envs that `stepped`, from its annotations or their `info`."""
        for name, shape in self.specs.extras:
            column = self._records[self.specs.extra_fields[name]][new]
            annotation = self.annotations.get(name)
            column[stepped] = infos.extra_field(name, shape, stepped) if annotation is None else annotation[stepped]

    def _double_storage(self) -> None:
        records = np.zeros(2 * len(self._records), self.specs.record)
        records[: self._num_records] = self._records[: self._num_records]
        self._use_storage(records, np.resize(self._env_indices, len(records)))

    def _use_storage(self, records: np.ndarray, env_indices: np.ndarray) -> None:
        """Writes to these arrays from now on. It keeps a view of each field, which saves a look-up at every step."""
        self._records = records
        self._env_indices = env_indices
        self._obs_columns = [records[field] for field in self.specs.obs_fields]
        self._actions = records["action"]
        self._rewards = records["reward"]
        self._step_types = records["kind"]
