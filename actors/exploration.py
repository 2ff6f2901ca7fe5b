"""When a runner takes a uniformly random action in place of the policy's."""

import numpy as np

from headrace.configs.schema import DQNSettings, SACSettings, Schedule, Settings
from headrace.specs import ActionSpec

LADDER_BASE, LADDER_SPREAD = 0.4, 7.0


def random_action_schedule(settings: Settings, runner: int) -> Schedule:
    """The chance of a random action against the run's env steps."""
    if settings.explore and isinstance(settings, DQNSettings):
        if settings.epsilon_ladder:
            return [(0, LADDER_BASE ** (1 + LADDER_SPREAD * runner / max(settings.runners - 1, 1)))]
        return settings.epsilon if isinstance(settings.epsilon, list) else [(0, settings.epsilon)]
    if settings.explore and isinstance(settings, SACSettings):
        steps = settings.exploration_config.random_timesteps
        return [(steps - 1, 1.0), (steps, 0.0)]
    return [(0, 0.0)]


class Exploration:
    def __init__(self, settings: Settings, action: ActionSpec, runner: int, rng: np.random.Generator) -> None:
        self.samples_policy = settings.explore and isinstance(settings, SACSettings)
        self._steps, self._chances = np.array(random_action_schedule(settings, runner), float).T
        self._envs, self._runners = settings.num_envs_per_env_runner, settings.runners
        self._action = action
        self._rng = rng

    def draw(self, env_steps: int, vector_steps: int) -> tuple[np.ndarray, np.ndarray]:
        """For a whole fragment, per step and env: whether to act at random, and the action if so."""
        # The other runners move the run's clock on too, at about this one's speed.
        clock = env_steps + np.arange(vector_steps) * self._envs * self._runners
        shape = (vector_steps, self._envs)
        at_random = self._rng.random(shape) < np.interp(clock, self._steps, self._chances)[:, None]
        if self._action.discrete:
            return at_random, self._rng.integers(self._action.size, size=shape)
        return at_random[..., None], self._rng.uniform(-1, 1, (*shape, self._action.size))
