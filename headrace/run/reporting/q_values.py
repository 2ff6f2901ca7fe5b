"""Warns when the learner's Q-values have outgrown every return that its rewards could add up to.

It also warns when they press against an end of a categorical critic's support, which they cannot outgrow.
"""

import logging
import math

from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.algorithms.categorical_sac import CategoricalSACSettings
from headrace.configs.schema.algorithms.q_learning import DQNSettings
from headrace.configs.schema.common import Settings
from headrace.core.messages import RunStats
from headrace.core.return_bounds import is_undiscounted
from headrace.core.specs import Specs

# A healthy network overshoots too. So Q-values may leave the range by the size of its larger end, and by at least this.
MIN_MARGIN = 1.0
# A mean Q-value within this fraction of a support's width from its end shows that many values are cut off there.
SUPPORT_MARGIN = 0.05

log = logging.getLogger("headrace")


class QValueWatch:
    """Compares the mean Q-value with the range of possible returns, and warns once if it is far outside."""

    def __init__(self, settings: Settings, specs: Specs) -> None:
        self._settings = settings
        # The user's own algorithm or augmentation may change the rewards, or mean something else by `q_mean`.
        self._is_watching = settings.run in ALGORITHMS and "augmentation" not in settings.own_code
        self._longest_episode = 0
        # A uniform policy has the highest entropy. Continuous actions lie in [-1, 1].
        self._max_entropy = math.log(specs.action.size) if specs.action.discrete else specs.action.size * math.log(2)

    def note(self, stats: RunStats) -> None:
        """Checks the learner's latest block."""
        q_mean = stats.metrics.get("q_mean")
        if not self._is_watching or q_mean is None or stats.first_q_mean is None:
            return
        possible = self._possible_returns(stats)
        if possible is None:
            return
        if isinstance(self._settings, CategoricalSACSettings):
            self._note_support(self._settings, stats, q_mean, possible)
        # Q-values may start outside the range: by chance, or as networks that were trained on other rewards.
        lowest = min(possible[0], stats.first_q_mean)
        highest = max(possible[1], stats.first_q_mean)
        margin = max(abs(lowest), abs(highest), MIN_MARGIN)
        if not lowest - margin <= q_mean <= highest + margin:
            self._is_watching = False
            unit = "update" if self._settings.is_offline else "env step"
            log.warning(
                f"Notice: the mean Q-value is {q_mean:.4g} at {unit} {stats.steps:,}, but the rewards so far "
                f"allow only returns from {possible[0]:.4g} to {possible[1]:.4g}. {self._advice()}"
            )

    def _note_support(
        self, settings: CategoricalSACSettings, stats: RunStats, q_mean: float, possible: tuple[float, float]
    ) -> None:
        """Warns if the mean Q-value is at an end of the support, and the rewards allow returns beyond that end."""
        scale = stats.metrics.get("reward_scale") or 1.0
        lowest = settings.v_min * scale
        highest = settings.v_max * scale
        margin = SUPPORT_MARGIN * (highest - lowest)
        if q_mean > highest - margin and possible[1] > highest:
            remedy = "higher v_max"
        elif q_mean < lowest + margin and possible[0] < lowest:
            remedy = "lower v_min"
        else:
            return
        self._is_watching = False
        log.warning(
            f"Notice: the mean Q-value is {q_mean:.4g} at env step {stats.steps:,}, and the critics can only predict "
            f"returns from {lowest:.4g} to {highest:.4g}. If it stays there, they cannot tell actions apart: start "
            f"again with a {remedy} or a lower gamma."
        )

    def _possible_returns(self, stats: RunStats) -> tuple[float, float] | None:
        """Returns the lowest and the highest return, with the entropy bonus, or None if nothing bounds them yet."""
        if stats.return_bounds is None:
            return None
        lowest, highest = stats.return_bounds
        gamma = self._settings.gamma
        if is_undiscounted(gamma):
            self._longest_episode = max([self._longest_episode, *(length for _, length in stats.recent_episodes)])
            if not self._longest_episode:
                return None
            horizon: float = self._longest_episode
            lowest = min(lowest, lowest * horizon)
            highest = max(highest, highest * horizon)
        else:
            horizon = gamma / (1 - gamma)
        # SAC's target adds alpha x entropy to the reward of each later step.
        highest_bonus = stats.highest_alpha * self._max_entropy
        settings = self._settings
        if isinstance(settings, DQNSettings) and settings.munchausen:
            # This target adds an entropy bonus too, and a clipped log-probability to every reward.
            highest_bonus = settings.munchausen_temperature * self._max_entropy
            lowest += settings.munchausen_alpha * settings.munchausen_clip * (1 + horizon)
        return lowest + stats.lowest_entropy_bonus * horizon, highest + highest_bonus * horizon

    def _advice(self) -> str:
        settings = self._settings
        if is_undiscounted(settings.gamma):
            return "With gamma: 1, values can grow for ever, since a time limit does not end the return. Lower gamma."
        remedies = ["lower the learning rate"]
        if settings.has_target_networks:
            remedies.append("raise target_network_update_freq" if settings.tau == 1 else "lower tau")
        remedies += [f"set {key}: true" for key in ("double_q", "twin_q") if getattr(settings, key, None) is False]
        if settings.observation_filter == "NoFilter":
            remedies.append("set observation_filter: MeanStdFilter if observations are large")
        return f"The Q-values are diverging: {', or '.join(remedies)}."
