"""Fitted Q evaluation (FQE), which estimates a fixed policy's return from logged transitions alone.

Le, Voloshin and Yue, 2019, "Batch Policy Learning under Constraints".

A new critic learns the policy's discounted return over the next k steps, for every k up to a horizon H:

    y        = r + d Q_target(s', pi(s'), k - 1),      Q(s, a, 0) = 0
    loss     = mean((Q(s, a, k) - y)^2 / G(k))
    estimate = mean(Q(s_0, pi(s_0), k_0))              over the episodes' first observations s_0

With k_0 as long as the logged episode, the estimate can be compared with the data's own discounted return. Without k,
it would also count the steps beyond a time limit.

The network gives the mean reward of those steps, which G(k) = 1 + gamma + ... + gamma^(k - 1) turns into Q. So its
outputs have the rewards' scale, and limiting the targets to the rewards' range keeps them from diverging.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from headrace.configs.schema.sections import CriticSettings
from headrace.core.messages import Block
from headrace.core.specs import Specs
from headrace.learner.algorithms.discrete_actions import select_by_action
from headrace.learner.batches import for_device, to_batch
from headrace.learner.networks.actor_critic import Critics
from headrace.learner.networks.layers import Network
from headrace.learner.types import Observation, OptState, PRNGKey, Variables

HIDDEN_LAYERS = [128, 128]
BATCH_SIZE = 256
LEARNING_RATE = 2e-3  # at the first update; it falls to 0 along a cosine
# A reward moves one step back with each turnover of the target network. There are this many for each step of G(H).
TURNOVERS_PER_STEP = 8
SMALLEST_DISCOUNT = 1e-4  # The horizon ends where rewards count for less than this.
UPDATES_PER_CALL = 100  # Between two calls, a signal can end the evaluation.


class _State(NamedTuple):
    online: Variables
    target: Variables
    opt_state: OptState


class FittedQEvaluation:
    """Evaluates policies on one set of one-step transitions. It is compiled once, and each estimate starts afresh."""

    def __init__(
        self,
        transitions: Block,
        first_steps: Block,
        horizons: np.ndarray,
        specs: Specs,
        normaliser: np.ndarray,
        *,
        gamma: float,
        updates: int,
    ) -> None:
        """`first_steps` and `horizons` give each episode's s_0 and k_0. `normaliser` is for this critic's inputs."""
        self._specs = specs
        self._normaliser = normaliser
        self._frame_stack = transitions.frames[0].shape[1] - 1
        self._transitions = jax.device_put(for_device(transitions, specs))
        self._first_steps = for_device(first_steps, specs)
        self._updates = updates
        discounts = gamma ** np.arange(horizons.max(), dtype=np.float64)
        discounts = discounts[discounts >= SMALLEST_DISCOUNT]
        self._horizon = len(discounts)
        self._first_horizons = np.minimum(horizons, self._horizon).astype(np.int32)
        self._discount_sums = np.cumsum(np.append(0, discounts)).astype(np.float32)  # G(0) to G(H)
        self._tau = min(1.0, TURNOVERS_PER_STEP * float(discounts.sum()) / updates)

        # After a terminal state the rewards count as 0, so 0 is among the possible ones.
        rewards = transitions.reward
        if gamma and (transitions.discount == 0).any():
            rewards = np.append(rewards, 0)
        self._reward_range = (float(rewards.min()), float(rewards.max()))
        self._reward_mean = float(rewards.mean())
        self._reward_scale = max(float(rewards.std()), float(np.ptp(rewards)) / 4) or 1.0

        outputs = specs.action.size if specs.action.discrete else 1
        settings = CriticSettings(fcnet_hiddens=HIDDEN_LAYERS, conv_activation="relu")
        self._critic = Network(Critics(specs, settings, count=1, outputs=outputs))
        self._optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, updates))
        self._jitted_init = jax.jit(self._init)
        self._jitted_train = jax.jit(self._train, donate_argnums=0)
        self._jitted_value = jax.jit(self._initial_value)

    def estimate(
        self, next_actions: np.ndarray, first_actions: np.ndarray, seed: int, should_stop: Callable[[], bool]
    ) -> float | None:
        """Returns a policy's estimated discounted return, or None if `should_stop` has cut the evaluation short.

        The policy is given by its actions: for the transitions' next observations, and for the episodes' first ones.
        """
        init_key, key = jax.random.split(jax.random.PRNGKey(seed))
        state = self._jitted_init(init_key, self._first_steps, first_actions)
        on_device = jax.device_put(next_actions)
        for first in range(0, self._updates, UPDATES_PER_CALL):
            if should_stop():
                return None
            end = min(first + UPDATES_PER_CALL, self._updates)
            state = jax.block_until_ready(self._jitted_train(state, self._transitions, on_device, key, first, end))
        return float(self._jitted_value(state.online, self._first_steps, first_actions))

    def _init(self, key: PRNGKey, block: Block, actions: jax.Array) -> _State:
        obs = to_batch(block, self._specs, self._frame_stack).obs
        online = self._critic.init(key, obs, self._inputs(actions, jnp.zeros(len(actions), jnp.int32)))
        return _State(online, online, self._optimizer.init(online))

    def _train(
        self, state: _State, transitions: Block, next_actions: jax.Array, key: PRNGKey, first: int, end: int
    ) -> _State:
        """Makes the updates from number `first` up to `end`."""

        def update(number: jax.Array, state: _State) -> _State:
            row_key, steps_key = jax.random.split(jax.random.fold_in(key, number))
            rows = jax.random.randint(row_key, (BATCH_SIZE,), 0, len(next_actions))
            block = jax.tree.map(lambda array: array[rows], transitions)
            return self._update(state, block, next_actions[rows], self._sample_steps_left(steps_key))

        return jax.lax.fori_loop(first, end, update, state)

    def _sample_steps_left(self, key: PRNGKey) -> jax.Array:
        """Returns values of k from 1 to H, spread evenly over G(k), which is what the critic sees of them."""
        sums = jnp.asarray(self._discount_sums)
        drawn = jax.random.uniform(key, (BATCH_SIZE,), maxval=sums[-1])
        return jnp.clip(jnp.searchsorted(sums, drawn, method="scan_unrolled"), 1, self._horizon)

    def _update(self, state: _State, block: Block, action_tp1: jax.Array, steps_left: jax.Array) -> _State:
        batch = to_batch(block, self._specs, self._frame_stack, self._normaliser)
        sums = jnp.asarray(self._discount_sums)
        mean_reward_tp1 = self._mean_reward(state.target, batch.next_obs, action_tp1, steps_left - 1)
        q_tp1 = sums[steps_left - 1] * jnp.clip(mean_reward_tp1, *self._reward_range)
        target_t = (batch.reward + batch.discount * q_tp1) / sums[steps_left]

        def loss_of(online: Variables) -> jax.Array:
            errors = (self._mean_reward(online, batch.obs, batch.action, steps_left) - target_t) / self._reward_scale
            return (sums[steps_left] * jnp.square(errors)).mean()

        changes, opt_state = self._optimizer.update(jax.grad(loss_of)(state.online), state.opt_state)
        online = jax.tree.map(jnp.add, state.online, changes)
        target = jax.tree.map(lambda new, old: old + self._tau * (new - old), online, state.target)
        return _State(online, target, opt_state)

    def _initial_value(self, critic: Variables, block: Block, actions: jax.Array) -> jax.Array:
        obs = to_batch(block, self._specs, self._frame_stack, self._normaliser).obs
        mean_reward = self._mean_reward(critic, obs, actions, jnp.asarray(self._first_horizons))
        return (self._discount_sums[self._first_horizons] * jnp.clip(mean_reward, *self._reward_range)).mean()

    def _mean_reward(self, critic: Variables, obs: Observation, action: jax.Array, steps_left: jax.Array) -> jax.Array:
        """Returns Q(s, a, k) / G(k)."""
        outputs = self._critic(critic, obs, self._inputs(action, steps_left))[0]
        output = select_by_action(outputs, action) if self._specs.action.discrete else outputs[:, 0]
        return self._reward_mean + self._reward_scale * output

    def _inputs(self, action: jax.Array, steps_left: jax.Array) -> jax.Array:
        """Returns what the critic takes beside the observation: G(k) and 1 / G(k), and any continuous action."""
        sums = jnp.asarray(self._discount_sums)[steps_left]
        horizon_features = jnp.stack([2 * sums / self._discount_sums[-1] - 1, 1 / jnp.maximum(sums, 1)], axis=-1)
        return horizon_features if self._specs.action.discrete else jnp.concatenate([action, horizon_features], axis=-1)
