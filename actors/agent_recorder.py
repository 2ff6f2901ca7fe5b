"""The recorder of a multi-agent env, which writes a stream of records for each agent and reports whole episodes."""

from collections.abc import Sequence

import numpy as np

from headrace.actors.envs.infos import copied
from headrace.actors.envs.multi_agent.steps import AgentSteps, ClosingInfos, EnvInfos, EnvStep
from headrace.actors.episode import VectorStep
from headrace.actors.episode_log import EpisodeLog
from headrace.actors.episode_metrics import EpisodeMetrics
from headrace.actors.recorder import NO_ENVS, Recorder, Recording
from headrace.core.specs import START_AFTER_LOST_STEP, Specs, StepType


class AgentRecorder(Recorder):
    """Records the agents of `num_envs` envs. What `Recorder` keeps for each env, this keeps for each stream.

    An absent agent gets no record, and its row of `frames` keeps its last value. `steps`, returns, lengths, metrics
    and callbacks are those of whole envs. The argument `leaves` has each leaf's array for all streams.
    """

    def __init__(self, specs: Specs, num_envs: int, frame_stack: int, metrics: EpisodeMetrics | None = None) -> None:
        num_streams = num_envs * specs.streams_per_env
        super().__init__(specs, num_streams, frame_stack, reporting_envs=0)
        self._episodes = EpisodeLog(num_envs, num_envs, metrics)
        self._callbacks = metrics.callbacks if metrics else None
        self._has_lost_step = np.zeros(num_streams, bool)  # The stream's next start tells the replay.
        self._agent_steps = 0

    def start_env(self, env: int, streams: list[int], leaves: Sequence[np.ndarray], reset: EnvStep) -> None:
        """Records the first observations of the agents with which an env begins an episode."""
        self._start_agents(streams, leaves)
        if self._callbacks:
            self._callbacks.start(env, _for_callbacks([reset]), row=0)

    def step_agents(self, leaves: Sequence[np.ndarray], actions: np.ndarray, steps: AgentSteps) -> None:
        """Writes a record for each agent that has made a step, and a first one for each that has joined."""
        env_rewards = np.array(steps.env_rewards, float)
        env_step_types = np.array(steps.env_step_types, np.uint8)
        finished = np.flatnonzero(env_step_types != StepType.STEP)
        if self._callbacks:
            shown = _for_callbacks(steps.envs)._replace(rewards=env_rewards, step_types=env_step_types)
            self._callbacks.step(list(range(len(steps.envs))), shown, finished.tolist())

        streams = np.array(steps.streams, np.intp)
        observed = [values[streams] for values in leaves]
        new = self._write_observations(streams, observed)
        self._actions[new] = actions[streams]
        self._rewards[new] = steps.rewards
        self._step_types[new] = steps.step_types
        for name, shape in self.specs.extras:
            if name in self.annotations:
                values = self.annotations[name][streams]
            else:
                values = steps.infos.extra_field(name, shape, np.arange(len(streams)))
            self._records[self.specs.extra_fields[name]][new] = values
        self.frames.push(streams, observed)
        self._num_records = new.stop  # Only now do the records count, so an error above leaves none half written.
        self._has_lost_step[steps.lost] = True
        if steps.joined:
            self._start_agents(steps.joined, leaves)
        self.steps += len(steps.envs)
        self._agent_steps += len(steps.streams) + len(steps.lost)
        self._episodes.add_step(env_rewards, ClosingInfos(steps), finished, NO_ENVS)

    def take(self) -> Recording:
        recording = super().take()._replace(agent_steps=self._agent_steps)
        self._agent_steps = 0
        return recording

    def _start_agents(self, started: list[int], leaves: Sequence[np.ndarray]) -> None:
        streams = np.array(started, np.intp)
        self.start(streams, [values[streams] for values in leaves])
        new_step_types = self._step_types[self._num_records - len(streams) : self._num_records]
        new_step_types[self._has_lost_step[streams]] = START_AFTER_LOST_STEP
        self._has_lost_step[streams] = False


def _for_callbacks(steps: list[EnvStep]) -> VectorStep:
    """Returns a copy of the envs' steps, which later steps do not change."""
    copies = [EnvStep(**copied(step._asdict())) for step in steps]
    return VectorStep(EnvInfos(step.infos for step in copies), by_agent=copies)
