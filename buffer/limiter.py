"""The rate limiter, which enforces the replay ratio and bounds the policy lag.

After warm-up, each env step allows `updates_per_step` more gradient updates. Two rules hold the roles together:

- The learner gets only updates that are allowed (`request_updates`).
- An env runner gets more steps only while the allowed but unfinished updates fit the error buffer (`request_steps`).

An update counts as finished here once the published weights hold it. Small weights are published after every block,
and large ones only when a runner is due (`_runner_is_due`).

While the learner keeps up, a runner may also make the first steps of its next fragment before it is asked, with the
weights that it has (`request_steps_ahead`). It then does not idle while its last fragment travels.

The two sides cannot both be waiting. If the runners wait for weights that no block has been asked for, the learner is
sent every update that is allowed, and the last block of those publishes its weights.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

# A round is one fragment from every runner. The error buffer holds the updates of this many rounds.
ERROR_BUFFER_ROUNDS = 2
# At most three rounds are unfinished at a time, so rounds of this fraction keep the replay ratio within 4.5%.
ROUND_FRACTION_OF_RUN = 0.015
# Updates come in bursts, so a slow runner's fragments are sized for this fraction of the largest policy lag allowed.
LAG_TARGET = 0.6
# The factor by which a runner's worst recent lag fades with each of its fragments.
LAG_DECAY = 0.9
# A runner may make one in so many of a fragment's steps ahead of its request.
STEPS_PER_STEP_AHEAD = 4
# The weight of the newest block in the moving average of an update's duration.
UPDATE_TIME_SMOOTHING = 0.2


@dataclass(frozen=True)
class RateLimiterConfig:
    """The replay ratio, and the limits on fragments, blocks and the policy lag."""

    updates_per_step: Fraction
    learning_starts: int
    runners: int
    envs_per_runner: int
    max_policy_lag: int
    max_fragment_steps: int
    max_block_updates: int
    max_round_s: float | None  # None makes the limiter independent of the clock, for runs that must repeat exactly
    step_limit: int | None = None
    starts_short: bool = False  # begin with one-step fragments, since the observation filter has no statistics yet
    steps_ahead: bool = False  # whether runners step on while they wait for a request


class RateLimiter:
    """Decides how many env steps a runner, and how many updates the learner, may make next.

    Large rounds cost fewer messages, and small ones keep the policy lag and the ratio's error small. So a round is the
    largest that those two limits allow.
    """

    def __init__(self, config: RateLimiterConfig) -> None:
        self.config = config
        self.max_block_updates = config.max_block_updates  # the learner lowers it if its updates are slow
        self.steps = 0
        self.updates_dispatched = 0
        self.updates_done = 0
        self.has_large_weights = False  # the learner says so with its results
        self.weights_requested = 0  # the version of the newest weights that a block has been asked for
        self.weights_published = 0  # the version of the newest weights that runners can get
        self.steps_requested: dict[int, int] = {}  # for each runner that is collecting
        self.steps_ahead: dict[int, int] = {}  # that a runner may make before its next request, which includes them
        self._recalled: set[int] = set()  # the runners whose request is only for their steps ahead
        self._warm_up_end = config.learning_starts
        self._warm_up_updates = 0  # the updates before warm-up ended; above 0 only after a resume
        self._seconds_per_update = 0.0
        self._last_fragment_steps = 0
        self._lag_per_step = [0.0] * config.runners
        first_cap = config.envs_per_runner if config.starts_short else math.inf
        self._fragment_caps = [first_cap] * config.runners

    @property
    def warm_up_end(self) -> int:
        return self._warm_up_end

    @property
    def steps_since_warm_up(self) -> int:
        return max(0, self.steps - self._warm_up_end)

    @property
    def updates_since_warm_up(self) -> int:
        return self.updates_done - self._warm_up_updates

    @property
    def updates_allowed(self) -> int:
        """The number of updates that the replay ratio allows for the env steps so far."""
        ratio = self.config.updates_per_step
        return self._warm_up_updates + self.steps_since_warm_up * ratio.numerator // ratio.denominator

    @property
    def at_step_limit(self) -> bool:
        return self.config.step_limit is not None and self.steps >= self.config.step_limit

    @property
    def runners_must_wait(self) -> bool:
        """Whether the learner is too far behind for any runner to get more steps."""
        return self._is_too_old(self.weights_published)

    def request_steps(self, runner: int, until_steps: int | None = None) -> int:
        """Returns how many times this runner may step its envs now, or 0 if it must wait.

        `until_steps` is a total of env steps to stop at, instead of the run's own limit.
        """
        config = self.config
        committed = self._steps_committed()
        steps_left = self.steps_left(until_steps)
        if steps_left <= 0 or self.runners_must_wait:
            return 0

        steps_ahead = self.steps_ahead.pop(runner, 0)
        round_steps = max(self._round_updates() / config.updates_per_step, self._warm_up_end - committed)
        steps = min(round_steps / config.runners, config.max_fragment_steps, self._fragment_caps[runner])
        whole_vector_steps = max(1, (steps - steps_ahead) // config.envs_per_runner)
        vector_steps = math.ceil(min(whole_vector_steps, steps_left / config.envs_per_runner))
        self.steps_requested[runner] = steps_ahead + vector_steps * config.envs_per_runner
        return vector_steps

    def request_steps_ahead(self, runner: int) -> int:
        """Returns how many more times a runner that has just got a request may step its envs before the next one.

        Those steps arrive a round later than the others with the same weights. So that they too stay within the
        policy lag's bound, there are none unless the learner is a whole round short of the error buffer.
        """
        config = self.config
        round_updates = self._round_updates()
        most_behind = min(math.ceil(round_updates), config.max_policy_lag - math.ceil(round_updates))
        if not config.steps_ahead or self.updates_allowed - self.weights_published > most_behind:
            return 0
        steps = self.steps_requested[runner]
        # A runner whose lag is high already would exceed the bound by keeping its weights for two fragments.
        if 2 * steps * self._lag_per_step[runner] > config.max_policy_lag:
            return 0
        # A fragment in warm-up may be much longer than the round that follows it.
        steps_in_round = min(steps, round_updates / config.updates_per_step / config.runners)
        vector_steps = int(min(steps_in_round / STEPS_PER_STEP_AHEAD, self.steps_left()) // config.envs_per_runner)
        if vector_steps <= 0:
            return 0
        self.steps_ahead[runner] = vector_steps * config.envs_per_runner
        return vector_steps

    def recall_steps_ahead(self, runner: int) -> bool:
        """Turns a runner's steps ahead into a request of their own, and returns whether it may have made any."""
        if runner not in self.steps_ahead:
            return False
        self.steps_requested[runner] = self.steps_ahead.pop(runner)
        self._recalled.add(runner)
        return True

    def steps_left(self, until_steps: int | None = None) -> float:
        """Returns how many more env steps can be requested before `until_steps`, or else the run's own limit."""
        limit = self.config.step_limit if until_steps is None else until_steps
        return math.inf if limit is None else limit - self._steps_committed()

    def record_steps(self, runner: int, steps: int, lag: int, can_sample: bool) -> None:
        """Counts a fragment whose policy was `lag` updates old, and sizes the runner's next one."""
        self.steps_requested.pop(runner, None)
        self.steps += steps
        if not can_sample:
            # No n-step transition is complete yet, so warm-up goes on.
            self._warm_up_end = max(self._warm_up_end, self.steps)

        if runner in self._recalled:  # such a fragment is short whatever the runner's speed
            self._recalled.remove(runner)
            return

        self._last_fragment_steps = steps
        steps = max(steps, self.config.envs_per_runner)
        cap: float = 2 * steps
        if self.config.runners > 1:
            # No one waits for a runner that is slower than the others. It gets shorter fragments instead.
            lag_per_step = max(lag / steps, LAG_DECAY * self._lag_per_step[runner])
            self._lag_per_step[runner] = lag_per_step
            if lag_per_step:
                cap = min(cap, LAG_TARGET * self.config.max_policy_lag / lag_per_step)
        self._fragment_caps[runner] = cap

    def cancel_steps(self, runner: int) -> None:
        """Takes back the steps that this runner was asked for."""
        self.steps_requested.pop(runner, None)
        self.steps_ahead.pop(runner, None)
        self._recalled.discard(runner)

    def request_updates(self, flush: bool) -> int:
        """Returns how many updates the learner may start now. Unless flushing, it waits for a worthwhile block."""
        is_urgent = flush or self.at_step_limit or self._is_too_old(self.weights_requested)
        if not is_urgent and not self._has_worthwhile_block():
            return 0
        updates = min(self.updates_allowed - self.updates_dispatched, self.max_block_updates)
        self.updates_dispatched += updates
        if updates and (not self.has_large_weights or self._runner_is_due()):
            self.weights_requested = self.updates_dispatched
        return updates

    def request_final_update(self) -> int:
        """Returns 1 if the learner must make one more update before it pauses, to publish its weights, and else 0.

        That update is allowed, since a block that leaves none over always publishes.
        """
        if self.weights_requested == self.updates_dispatched:
            return 0
        self.updates_dispatched += 1
        self.weights_requested = self.updates_dispatched
        return 1

    def record_updates(self, updates_done: int, seconds: float, with_weights: bool = True) -> None:
        """Notes the learner's new total of updates, how long the new ones took, and whether their weights came too.

        Two results that were sent close together may arrive in either order.
        """
        if with_weights:
            self.weights_published = max(self.weights_published, updates_done)
        if updates_done > self.updates_done and seconds:
            latest = seconds / (updates_done - self.updates_done)
            self._seconds_per_update += UPDATE_TIME_SMOOTHING * (latest - self._seconds_per_update)
        self.updates_done = max(self.updates_done, updates_done)

    def state(self) -> dict[str, Any]:
        """Returns the counts for a checkpoint, as plain JSON."""
        return {
            "steps": self.steps,
            "updates": self.updates_done,
            "warm_up_end": self._warm_up_end,
            "warm_up_updates": self._warm_up_updates,
            "updates_per_step": str(self.config.updates_per_step),
        }

    def restore(self, state: dict[str, Any], can_sample: bool) -> None:
        """Continues from a checkpoint's counts.

        If the replay is empty, warm-up starts again. Then, and if the ratio has changed, the replay ratio counts new
        env steps only, so that the resumed run does not begin with a burst of updates.
        """
        self.steps = state["steps"]
        self.updates_done = state["updates"]
        self.updates_dispatched = self.updates_done
        self.weights_requested = self.updates_done
        self.weights_published = self.updates_done
        ratio_changed = Fraction(state["updates_per_step"]) != self.config.updates_per_step
        if not can_sample:
            self._warm_up_end = self.steps + self.config.learning_starts
            self._warm_up_updates = self.updates_done
        elif ratio_changed or not self.updates_done:
            self._warm_up_end = max(self.steps, self.config.learning_starts)
            self._warm_up_updates = self.updates_done
        else:
            self._warm_up_end = state["warm_up_end"]
            self._warm_up_updates = state["warm_up_updates"]

    def _steps_committed(self) -> int:
        """Returns the env steps that have been made, or that runners may be making."""
        return self.steps + sum(self.steps_requested.values()) + sum(self.steps_ahead.values())

    def _has_worthwhile_block(self) -> bool:
        """Returns whether enough updates are allowed, and not yet dispatched, to be worth a request."""
        available = self.updates_allowed - self.updates_dispatched
        worthwhile = min(self.max_block_updates, self._round_updates() / 2, self._error_buffer())
        return available > 0 and available >= worthwhile

    def _runner_is_due(self) -> bool:
        """Returns whether a runner will want the weights of the block that has just been dispatched.

        That is so if runners wait for them, if the learner has no further block to train on, or if it has made a
        fragment's worth of updates since the last weights: runners come back once for each fragment.
        """
        ends_a_wait = self._is_too_old(self.weights_requested) and not self._is_too_old(self.updates_dispatched)
        fragment_updates = self._last_fragment_steps * self.config.updates_per_step
        has_made_a_fragments_worth = self.updates_dispatched - self.weights_requested >= fragment_updates
        return ends_a_wait or has_made_a_fragments_worth or not self._has_worthwhile_block()

    def _is_too_old(self, weights_version: int) -> bool:
        """Returns whether a runner would have to wait for newer weights than these."""
        return self.updates_allowed - weights_version > self._error_buffer()

    def _round_updates(self) -> float:
        """Returns the size of a round, in updates."""
        config = self.config
        # While a runner collects, the learner can finish the error buffer and the other runners' part of a round.
        updates = config.max_policy_lag / (ERROR_BUFFER_ROUNDS + 1 - 1 / config.runners)
        updates = min(updates, ROUND_FRACTION_OF_RUN * (self.updates_allowed - self._warm_up_updates))
        if config.max_round_s and self._seconds_per_update:
            updates = min(updates, config.max_round_s / self._seconds_per_update)
        return updates

    def _error_buffer(self) -> int:
        """Returns how many updates the learner may be behind the replay ratio before the runners must wait."""
        return max(1, int(ERROR_BUFFER_ROUNDS * self._round_updates()))
