"""Gives each step its relabelled goals, with the rewards and the termination that its n-step window has under each.

They go into the field `relabelled` of the step's own record. So a row of the replay is still one env step, and each
observation is stored once. `buffer/goals.py` picks among a row's goals when it is sampled.
"""

import logging
from collections.abc import Sequence

import numpy as np

from headrace.actors.envs.infos import StepInfos
from headrace.actors.hindsight.goal_functions import REWARD, TERMINATED, GoalFunctions
from headrace.actors.hindsight.held_episodes import DueEpisodes, HeldEpisodes, is_start
from headrace.actors.record_checks import clip_rewards
from headrace.configs.schema.common import Settings
from headrace.core.running_stats import RunningMeanStd
from headrace.core.specs import RELABELLED, Specs, StepType

# A runner holds at most this many steps of an episode, and fewer if all its envs' steps would exceed these bytes.
MAX_HELD_STEPS = 1000
MAX_HELD_BYTES = 512 << 20
# The rewards of a runner's first steps are compared with what `compute_reward` gives for their real goals.
STEPS_TO_COMPARE = 2000
REWARD_TOLERANCE = 1e-3

log = logging.getLogger("headrace")


class Relabeller:
    """Turns what one env runner records into records with relabelled goals, an episode at a time."""

    def __init__(
        self,
        settings: Settings,
        specs: Specs,
        num_envs: int,
        functions: GoalFunctions,
        rng: np.random.Generator,
        warns: bool,
    ) -> None:
        """`specs` are the replay's. With `warns`, it gives a notice of what makes the relabelled steps less exact."""
        assert settings.hindsight
        self.steps_held = 0
        self._strategy = settings.hindsight.strategy
        self._reward_limit = settings.clip_rewards
        self._specs = specs
        self._num_goals, self._n_step = specs.relabelled_shape
        self._achieved_field, self._desired_field = (specs.obs_fields[index] for index in specs.goal_leaves)
        self._num_envs = num_envs
        self._functions = functions
        self._rng = rng
        self._steps_to_compare = STEPS_TO_COMPARE if warns else 0
        self._warns_of_cuts = warns
        affordable_steps = MAX_HELD_BYTES // (num_envs * specs.record.itemsize)
        # Half of these steps stay held when an episode is cut, and they must complete the windows of the others.
        max_steps = max(min(MAX_HELD_STEPS, affordable_steps), 2 * self._n_step)
        self._held = HeldEpisodes(num_envs, max_steps)

    def release(
        self, records: np.ndarray, envs: np.ndarray, step_infos: Sequence[tuple[int, StepInfos]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Takes new records, and returns those whose goals can be relabelled now, with the env of each.

        `step_infos` has, for each step of all envs, the index of its first record and the envs' infos.
        """
        infos = np.full(len(records), {}, object)
        for first, step in step_infos:
            infos[first : first + self._num_envs] = [step.of(env) for env in range(self._num_envs)]
        self.steps_held += int(np.count_nonzero(~is_start(records)))
        due = self._held.add(records, envs, infos)
        if due is None:
            return self.no_records()

        steps = np.flatnonzero(due.is_released & ~is_start(due.records))
        wider = self._specs.with_blank_goals(due.records)
        if len(steps):
            self._compare_rewards(due, steps)
            wider[RELABELLED][steps] = self._relabel(due, steps)
        self.steps_held -= len(steps)
        if due.is_released.all():
            return wider, due.envs
        self._warn_of_cut()
        return wider.compress(due.is_released), due.envs[due.is_released]

    def no_records(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns what `release` does while no episode has ended."""
        return np.zeros(0, self._specs.record), np.zeros(0, np.int32)

    def observation_statistics(self, records: np.ndarray) -> RunningMeanStd:
        """Returns the records' statistics for the observation filter, with achieved goals as half of the desired ones.

        The filter turns a constant into 0. It would erase the relabelled goals wherever the real ones never vary.
        """
        as_relabelled = records.copy()
        as_relabelled[self._desired_field] = records[self._achieved_field]
        both = RunningMeanStd.of(records, self._specs).merged(RunningMeanStd.of(as_relabelled, self._specs))
        return RunningMeanStd(both.observations // 2, both.mean, both.squares / 2)

    def _relabel(self, due: DueEpisodes, steps: np.ndarray) -> np.ndarray:
        """Returns the field `relabelled` of these steps, which are indices of the records, as [steps, goals]."""
        first_steps, last_steps = _episode_bounds(due, steps)
        earliest = {"future": steps, "final": last_steps, "episode": first_steps}[self._strategy]
        shape = (len(steps), self._num_goals)
        chosen = self._rng.integers(earliest[:, None], last_steps[:, None], shape, endpoint=True)
        relabelled = np.zeros(shape, self._specs.record[RELABELLED].base)
        relabelled["goal"] = due.records[self._achieved_field][chosen]

        ends_for_any_goal = self._ends_for_any_goal(due)
        for offset in range(self._n_step):
            is_in_episode = steps + offset <= last_steps
            rows, columns = np.nonzero(is_in_episode[:, None] & ~relabelled["terminated"])
            if not len(rows):
                break
            window_steps = steps[rows] + offset
            goals = relabelled["goal"][rows, columns]
            is_terminated = ends_for_any_goal[window_steps]
            relabelled["reward"][rows, columns, offset] = self._rewards(due, window_steps, goals)
            is_reached = self._call(TERMINATED, due, window_steps, goals)
            if is_reached is not None:
                is_terminated |= is_reached != 0
            relabelled["terminated"][rows, columns] = is_terminated
            relabelled["steps"][rows, columns] = offset + 1
        clip_rewards(relabelled, self._reward_limit)
        return relabelled

    def _ends_for_any_goal(self, due: DueEpisodes) -> np.ndarray:
        """Returns which records are terminal whatever the goal, as a crash is.

        Those are the terminated steps that `compute_terminated` does not explain by the real goal. Without that method
        they are all the terminated steps, as in SB3.
        """
        is_terminal = np.asarray(due.records["kind"] == StepType.TERMINATED)
        ends = np.flatnonzero(is_terminal)
        if len(ends):
            is_reached = self._call(TERMINATED, due, ends, due.records[self._desired_field][ends])
            if is_reached is not None:
                is_terminal[ends] = is_reached == 0
        return is_terminal

    def _rewards(self, due: DueEpisodes, steps: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """Returns the reward that each of these steps would have had with its entry of `goals` as the desired goal."""
        rewards = self._call(REWARD, due, steps, goals)
        if rewards is None:
            raise NotImplementedError(f"hindsight needs the env's {REWARD}, which is not implemented.")
        return rewards

    def _call(self, name: str, due: DueEpisodes, steps: np.ndarray, goals: np.ndarray) -> np.ndarray | None:
        """Calls one of the env's methods with these steps' achieved goals and infos, in the dtypes of its spaces."""
        leaves = [self._specs.leaves[index] for index in self._specs.goal_leaves]
        both_goals = zip(leaves, (due.records[self._achieved_field][steps], goals), strict=True)
        achieved, desired = (values.astype(np.float64 if leaf.narrowed else leaf.dtype) for leaf, values in both_goals)
        values = self._functions(name, achieved, desired, due.infos[steps])
        if values is not None and not (np.abs(values) <= np.finfo(np.float32).max).all():
            raise ValueError(f"{name} gave a NaN, an infinity or None.")
        return values

    def _compare_rewards(self, due: DueEpisodes, steps: np.ndarray) -> None:
        """Gives one notice if a step's reward is not what `compute_reward` gives for its real goal."""
        steps = steps[: self._steps_to_compare]
        if not len(steps):
            return
        self._steps_to_compare -= len(steps)
        real = due.records["reward"][steps]
        computed = self._rewards(due, steps, due.records[self._desired_field][steps])
        differing = np.flatnonzero(~np.isclose(real, computed, rtol=REWARD_TOLERANCE, atol=REWARD_TOLERANCE))
        if len(differing):
            self._steps_to_compare = 0
            log.warning(
                f"Notice: hindsight: a step's reward was {real[differing[0]]:.4g}, and {REWARD} gives "
                f"{computed[differing[0]]:.4g} for its goal. Relabelled steps get only what {REWARD} gives. If a "
                f"wrapper changes the rewards or the goals, give it a {REWARD} of its own."
            )

    def _warn_of_cut(self) -> None:
        if self._warns_of_cuts:
            self._warns_of_cuts = False
            log.warning(
                f"Notice: hindsight: an episode is longer than {self._held.max_steps:,} steps. Its older steps are "
                "relabelled before it ends, with the goals that it has achieved so far."
            )


def _episode_bounds(due: DueEpisodes, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each of these steps, the indices of the first and the last step that are known of its episode."""
    starts = is_start(due.records)
    begins_episode = starts | (np.diff(due.envs, prepend=-1) != 0)  # An episode that was cut has no start any more.
    first_records = np.flatnonzero(begins_episode)
    last_records = np.append(first_records[1:], len(starts)) - 1
    episodes = np.cumsum(begins_episode)[steps] - 1
    return (first_records + starts[first_records])[episodes], last_records[episodes]
