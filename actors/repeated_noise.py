"""Holds each draw of exploration noise for several steps, so that an agent keeps pushing in one direction.

As in FlashSAC, a draw lasts k steps with a probability proportional to 1 / k^2. All of a runner's envs share k and
have their own draws, and the end of an episode does not renew them.
"""

import numpy as np

ZETA_EXPONENT = 2.0


class NoiseRepeater:
    """Turns independent draws into runs of equal ones. A run goes on from one call to the next."""

    def __init__(self, max_repeat: int, rng: np.random.Generator) -> None:
        cumulative = np.cumsum(np.arange(1, max_repeat + 1) ** -ZETA_EXPONENT)
        self._cumulative_probs = cumulative / cumulative[-1]
        self._rng = rng
        self._held = np.zeros(0)
        self._steps_left = 0

    def repeated(self, draws: np.ndarray) -> np.ndarray:
        """Returns `draws`, which has a row for each step, with the first row of each run in place of its others."""
        lengths = 1 + np.searchsorted(self._cumulative_probs, self._rng.random(len(draws)))
        result = np.empty_like(draws)
        for t, draw in enumerate(draws):
            if not self._steps_left:
                self._held = draw
                self._steps_left = lengths[t]
            result[t] = self._held
            self._steps_left -= 1
        return result
