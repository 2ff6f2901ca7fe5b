"""Tells the user what only training shows: warm-up, a stop key that never comes, diverging values, or no update."""

import logging
import math

from headrace.configs.loading.experiment import Experiment
from headrace.core.messages import RunStats
from headrace.core.specs import Specs
from headrace.errors import suggestion
from headrace.run.reporting.q_values import QValueWatch
from headrace.run.reporting.results import FlatResult

_WARM_UP_KEY = "num_steps_sampled_before_learning_starts"

log = logging.getLogger("headrace")


class RunNotices:
    """Logs each of a run's notices at most once, as the driver shows it the totals."""

    def __init__(self, experiment: Experiment, specs: Specs) -> None:
        self._settings = experiment.settings
        self._unchecked_stop_keys = set(experiment.stop)
        self._q_values = QValueWatch(experiment.settings, specs)

    def at_start(self, stats: RunStats) -> None:
        """Explains the warm-up, if the run begins with one."""
        if stats.env_steps < stats.warm_up_end:
            again = " again, since the checkpoint has no transitions" if stats.updates else ""
            log.info(
                f"Warm-up{again}: until env step {stats.warm_up_end:,}, the run only fills the replay and makes no "
                f"update ({_WARM_UP_KEY})."
            )

    def at_result(self, result: FlatResult, stats: RunStats) -> None:
        """Checks a result that has just been logged."""
        self._q_values.note(stats)
        # A stop condition on one of the user's own keys cannot be checked before the run.
        if result["env_runners/num_episodes_lifetime"] >= self._settings.metrics_num_episodes_for_smoothing:
            for key in self._unchecked_stop_keys - result.keys():
                log.warning(f"Notice: the stop condition {key} has had no value so far.{suggestion(key, result)}")
            self._unchecked_stop_keys.clear()

    def at_end(self, stats: RunStats) -> None:
        """Warns if the run has ended before the first update that follows its warm-up."""
        first_update_at = stats.warm_up_end + math.ceil(1 / self._settings.updates_per_env_step)
        if stats.updates_since_warm_up or stats.env_steps >= first_update_at:
            return
        outcome = "no update since it resumed" if stats.updates else "no update, so it has learned nothing"
        remedy = f"lower {_WARM_UP_KEY}" if stats.env_steps <= stats.warm_up_end else "raise training_intensity"
        log.warning(
            f"Notice: the run ended with {outcome}. It stopped at env step {stats.env_steps:,}, and the first update "
            f"was due at {first_update_at:,}. Train for longer, or {remedy}."
        )
