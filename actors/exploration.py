"""Changes the policy's actions in order to explore: it makes some uniformly random, and adds noise to continuous ones.

Actions here are in the agent's units: an index if they are discrete, and otherwise a vector in [-1, 1].
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.repeated_noise import NoiseRepeater
from headrace.configs.schema.algorithms import DDPGSettings, QSettings
from headrace.configs.schema.common import Settings
from headrace.configs.schema.sections import NoiseExploration, QExploration, SamplingExploration
from headrace.core.schedules import Schedule, value_at
from headrace.core.specs import Specs

ExplorationConfig = QExploration | SamplingExploration | NoiseExploration

# In Ape-X, runner i of N explores with the constant APEX_EPSILON ** (1 + APEX_ALPHA * i / (N - 1)).
APEX_EPSILON = 0.4
APEX_ALPHA = 7.0
ALWAYS_ZERO: Schedule = [(0, 0.0)]


class Draws(NamedTuple):
    """The random numbers of a fragment. Each array has a row for each step, or is None if it is not needed."""

    acts_randomly: Any  # For each env, whether it takes a random action in place of the policy's.
    random_actions: Any  # With an action mask these are numbers in [0, 1), since the legal actions are not known yet.
    normal: Any  # Standard normal numbers, from which the noise is made.
    noise_scale: Any
    policy_seed: Any  # With repeated noise, the policy samples from this seed, which stays the same for some steps.


class Exploration:
    """Explores for one runner's envs.

    `plan` draws all the random numbers of a fragment at once, which is much cheaper than drawing them step by step.
    `needs_policy` and `actions` then take the number `t` of a step within that fragment. A compiled loop calls
    `explored` in their place.
    """

    def __init__(self, settings: Settings, specs: Specs, runner: int, envs: int, rng: np.random.Generator) -> None:
        """Explores for the `envs` envs of the runner whose index is `runner`. Each agent of an env counts as one."""
        config: ExplorationConfig | None = getattr(settings, "exploration_config", None) if settings.explore else None
        # Whether the policy is to sample its actions, instead of acting greedily.
        self.samples_policy = config is not None and _samples_policy(settings, config)
        self._noise_config = config if isinstance(config, NoiseExploration) else None
        self._noise_half_range = (
            settings.noise_half_range(specs) if isinstance(settings, DDPGSettings) else specs.action.half_range
        )
        self._epsilon_schedule, self._noise_scale_schedule = _schedules(settings, config, runner)
        self._num_envs = envs
        # The other runners add to the run's env steps too, at about this one's speed.
        self._run_steps_per_step = max(1, envs // specs.streams_per_env) * settings.runners
        self._action_spec = specs.action
        self._has_action_mask = specs.mask is not None
        self._rng = rng
        max_repeat = getattr(config, "max_noise_repeat", 1)
        self._repeater = NoiseRepeater(max_repeat, rng) if max_repeat > 1 else None
        # The state of each env's Ornstein-Uhlenbeck process.
        self.ou_state = np.zeros((envs, specs.action.size)) if self._noise_config else np.zeros(0)

    def plan(self, env_steps: int, vector_steps: int) -> Draws:
        """Draws the random numbers for `vector_steps` steps, which begin when the run has made `env_steps`."""
        run_steps = env_steps + np.arange(vector_steps) * self._run_steps_per_step
        shape = (vector_steps, self._num_envs)
        action_size = self._action_spec.size

        epsilons = value_at(run_steps, self._epsilon_schedule)
        acts_randomly = self._rng.random(shape) < epsilons[:, None]
        self._num_random_envs = np.count_nonzero(acts_randomly, axis=1).tolist()
        random_actions: np.ndarray
        if not self._action_spec.discrete:
            acts_randomly = acts_randomly[..., None]
            random_actions = self._rng.uniform(-1, 1, (*shape, action_size))
        elif self._has_action_mask:
            random_actions = self._rng.random(shape)
        else:
            random_actions = self._rng.integers(action_size, size=shape)
        normal = None
        noise_scale = None
        if self._noise_config:
            normal = self._rng.normal(size=(*shape, action_size))
            noise_scale = value_at(run_steps, self._noise_scale_schedule)
        policy_seed = None
        if self._repeater and normal is not None:
            normal = self._repeater.repeated(normal)
        elif self._repeater:
            policy_seed = self._repeater.repeated(self._rng.integers(2**32, size=vector_steps, dtype=np.uint32))
        self._draws = Draws(acts_randomly, random_actions, normal, noise_scale, policy_seed)
        return self._draws

    def needs_policy(self, t: int) -> bool:
        """Returns whether any env follows the policy at step `t`. If none does, inference can be skipped."""
        return self._num_random_envs[t] < self._num_envs

    def actions(self, t: int, policy_actions: np.ndarray | None, mask: np.ndarray | None) -> np.ndarray:
        """Returns the actions to take at step `t`.

        `policy_actions` may be None unless `needs_policy(t)`. `mask` has the envs' action masks, if they have any.
        """
        if policy_actions is None:
            return _random_actions(self._draws, t, mask, np)
        if self._num_random_envs[t]:
            actions, self.ou_state = self.explored(self._draws, t, policy_actions, mask, self.ou_state, np)
        else:
            actions, self.ou_state = self._with_noise(self._draws, t, policy_actions, self.ou_state, np)
        return actions

    def explored(
        self, draws: Draws, t: Any, policy_actions: Any, mask: Any, ou_state: Any, xp: ModuleType
    ) -> tuple[Any, Any]:
        """Returns the actions to take at step `t`, and the next `ou_state`. `xp` is `numpy` or `jax.numpy`."""
        policy_actions, ou_state = self._with_noise(draws, t, policy_actions, ou_state, xp)
        return xp.where(draws.acts_randomly[t], _random_actions(draws, t, mask, xp), policy_actions), ou_state

    def _with_noise(self, draws: Draws, t: Any, actions: Any, ou_state: Any, xp: ModuleType) -> tuple[Any, Any]:
        """Returns the actions with Gaussian or Ornstein-Uhlenbeck noise, if there is any, and the next `ou_state`."""
        config = self._noise_config
        if config is None:
            return actions, ou_state
        if "Gaussian" in config.type:
            noise = config.stddev * draws.normal[t] / self._noise_half_range
        else:
            ou_state = ou_state + (config.ou_sigma * draws.normal[t] - config.ou_theta * ou_state)
            noise = config.ou_base_scale * ou_state * 2  # The agent's actions span a range of 2.
        return xp.clip(actions + draws.noise_scale[t] * noise, -1, 1), ou_state


def legal_choice(mask: Any, uniform: Any, xp: ModuleType = np) -> Any:
    """Returns a uniformly random legal action for each env, from its mask and a number in [0, 1).

    If a mask allows no action, all of them count as legal.
    """
    legal = mask.reshape(len(mask), -1) != 0
    legal |= ~legal.any(axis=1, keepdims=True)
    legal_so_far = xp.cumsum(legal, axis=1)
    num_legal = legal_so_far[:, -1]
    # Which of the legal actions to take, counted from 0. In float32, a number just below 1 is rounded up to it.
    rank = xp.minimum(xp.floor(uniform * num_legal), num_legal - 1)
    return (legal_so_far > rank[:, None]).argmax(axis=1)


def epsilon_schedule(settings: QSettings, runner: int) -> Schedule:
    """Returns one runner's probability of a random action, as a schedule over the run's env steps."""
    epsilon, _ = _schedules(settings, settings.exploration_config if settings.explore else None, runner)
    return epsilon


def _random_actions(draws: Draws, t: Any, mask: Any, xp: ModuleType) -> Any:
    return draws.random_actions[t] if mask is None else legal_choice(mask, draws.random_actions[t], xp)


def _samples_policy(settings: Settings, config: ExplorationConfig) -> bool:
    has_noisy_layers = bool(getattr(settings, "noisy", False))
    return isinstance(config, SamplingExploration) or config.type == "SoftQ" or has_noisy_layers


def _schedules(settings: Settings, config: ExplorationConfig | None, runner: int) -> tuple[Schedule, Schedule]:
    """Returns two schedules over the run's env steps: the probability of a random action, and the noise's scale."""
    if config is None or config.type == "SoftQ":
        return ALWAYS_ZERO, ALWAYS_ZERO
    # As in RLlib, a run without remote runners follows the plain schedule whatever the type.
    per_worker = config.type.startswith("PerWorker") and settings.num_env_runners > 0
    if isinstance(settings, QSettings):
        if per_worker:
            return _apex_schedule(runner, settings.runners), ALWAYS_ZERO
        epsilon = settings.epsilon if isinstance(settings.epsilon, list) else [(0, settings.epsilon)]
        return epsilon, ALWAYS_ZERO

    assert isinstance(config, SamplingExploration | NoiseExploration)
    random_until = config.random_timesteps
    random_at_first: Schedule = [(random_until - 1, 1.0), (random_until, 0.0)]
    if not isinstance(config, NoiseExploration):
        return random_at_first, ALWAYS_ZERO
    if per_worker:
        return random_at_first, _apex_schedule(runner + 1, settings.runners)
    annealed_at = random_until + max(1, config.scale_timesteps)
    return random_at_first, [(random_until, config.initial_scale), (annealed_at, config.final_scale)]


def _apex_schedule(index: int, num_runners: int) -> Schedule:
    """Returns Ape-X's constant for one runner, which is the smaller the higher its index."""
    return [(0, APEX_EPSILON ** (1 + APEX_ALPHA * index / max(num_runners - 1, 1)))]
