"""The recorder of a runner whose user has callbacks for episodes. Other runners pay nothing for them."""

from collections.abc import Sequence

import numpy as np

from headrace.actors.envs.infos import ListedInfos, StepInfos
from headrace.actors.episode import VectorStep
from headrace.actors.episode_metrics import EpisodeMetrics
from headrace.actors.policy.frames import EnvSelection
from headrace.actors.recorder import NO_ENVS, Recorder
from headrace.core.specs import Specs


class CallingRecorder(Recorder):
    """A `Recorder` that also shows each reset and step of the reported envs to the callbacks of its `metrics`."""

    def __init__(
        self, specs: Specs, num_envs: int, frame_stack: int, reporting_envs: int, metrics: EpisodeMetrics
    ) -> None:
        super().__init__(specs, num_envs, frame_stack, reporting_envs, metrics)
        assert metrics.callbacks
        self._callbacks = metrics.callbacks
        self._reported = list(range(reporting_envs))

    def start(self, envs: EnvSelection, leaves: Sequence[np.ndarray], info: object = None) -> None:
        super().start(envs, leaves)
        indices = self._all_indices[envs].tolist()
        self._show_resets(indices, self._copied(leaves), ListedInfos([info] * len(indices)).copy())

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
        """Calls `on_episode_step`, records the step, which calls `on_episode_end`, and then starts new episodes."""
        copies = self._copied(leaves)
        if len(left_out):  # Their episodes' last observations are lost, so the ones before are repeated.
            for values, frames in zip(copies, self.frames.arrays, strict=True):
                values[left_out] = frames[left_out, -1]
        all_types = np.full(len(rewards), step_types, np.uint8)
        step = VectorStep(infos.copy(), copies, actions.copy(), rewards.copy(), all_types)
        stepped = np.setdiff1d(self._reported, resets).tolist() if len(resets) else self._reported
        self._callbacks.step(stepped, step, [env for env in finished.tolist() if env < len(self._reported)])

        super().step(leaves, actions, rewards, step_types, infos, finished, resets, left_out)
        if len(resets) or len(left_out):
            started = np.union1d(resets, left_out).tolist()
            empty = ListedInfos({} for _ in started)
            self._show_resets(started, self._copied([values[started] for values in leaves]), empty)

    def _show_resets(self, envs: list[int], leaves: list[np.ndarray], infos: ListedInfos) -> None:
        reset = VectorStep(infos, leaves)
        for row, env in enumerate(envs):
            if env < len(self._reported):
                self._callbacks.start(env, reset, row)

    def _copied(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.array(values, leaf.dtype) for leaf, values in zip(self.specs.leaves, leaves, strict=True)]
