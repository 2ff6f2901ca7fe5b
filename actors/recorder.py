"""The runner's notebook: it turns what envs return into records, policy inputs and episode totals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.actors.frames import FrameStack
from headrace.specs import Kind, Specs

Envs = slice | np.ndarray  # which of a runner's envs
ALL = slice(None)
_STEP = int(Kind.STEP)


class Recorder:
    """Env groups call `start` and `step` with one value for each of `envs`. All values are copied at once."""

    def __init__(self, specs: Specs, count: int, frame_stack: int, reporting: int) -> None:
        """Only the episodes of the first `reporting` envs are handed over."""
        self._reporting = reporting
        self.specs = specs
        self.frames = FrameStack(specs.leaves, count, frame_stack)
        self.steps = 0
        self._indices = np.arange(count, dtype=np.int32)
        self._returns = np.zeros(count)
        self._lengths = np.zeros(count, np.int64)
        self._episodes: list[tuple[float, int]] = []
        self._used = 0
        self._hold(np.zeros(4 * count, specs.record), np.zeros(4 * count, np.int32))

    def start(self, envs: Envs, leaves: Sequence[Any]) -> None:
        at = self._write_next(envs, leaves)
        self._kind[at] = Kind.START
        self._action[at] = self._reward[at] = 0
        self._used = at.stop
        self.frames.start(envs, [column[at] for column in self._obs])

    def step(
        self, envs: Envs, leaves: Sequence[Any], actions: Any, rewards: Any, kinds: Any, goes_on: Sequence[int] = ()
    ) -> None:
        """The envs in `goes_on` have lost a life, which ends an episode for learning but not its return."""
        at = self._write_next(envs, leaves)
        self._action[at], self._reward[at], self._kind[at] = actions, rewards, kinds
        self._used = at.stop
        self.frames.push(envs, [column[at] for column in self._obs])
        self.steps += at.stop - at.start
        self._returns[envs] += rewards
        self._lengths[envs] += 1
        if max(kinds) > _STEP:
            ended = self._envs[at][self._kind[at] > _STEP]
            for env in ended.tolist():
                if env not in goes_on:
                    if env < self._reporting:
                        self._episodes.append((float(self._returns[env]), int(self._lengths[env])))
                    self._returns[env] = self._lengths[env] = 0

    def forget_episodes(self) -> None:
        self._returns[:] = self._lengths[:] = 0

    def take(self) -> tuple[np.ndarray, np.ndarray, int, list[tuple[float, int]]]:
        """The records, their envs, the steps among them and the episodes that ended, since the last call."""
        records = self._records[: self._used].view(np.uint8).copy().view(self.specs.record)
        taken = records, self._envs[: self._used].copy(), self.steps, self._episodes
        self._used, self.steps, self._episodes = 0, 0, []
        return taken

    def _write_next(self, envs: Envs, leaves: Sequence[Any]) -> slice:
        indices = self._indices[envs]
        at = slice(self._used, self._used + len(indices))
        if at.stop > len(self._records):
            records = np.zeros(2 * len(self._records), self.specs.record)
            records[: self._used] = self._records[: self._used]
            self._hold(records, np.resize(self._envs, len(records)))
        self._envs[at] = indices
        for column, values in zip(self._obs, leaves, strict=True):
            column[at] = values
        return at

    def _hold(self, records: np.ndarray, envs: np.ndarray) -> None:
        self._records, self._envs = records, envs
        self._obs = [records[field] for field in self.specs.obs_fields]
        self._action, self._reward, self._kind = records["action"], records["reward"], records["kind"]
