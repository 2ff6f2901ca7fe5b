"""Soft actor-critic for continuous actions, with twin critics and a learned temperature."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from headrace.configs.algorithms import SACSettings
from headrace.learner.actor_critic import ADAM_EPS, Actor, Critics, borrow_encoder, published, with_model
from headrace.learner.algorithm import Clock, Metrics
from headrace.learner.encoders import Observation, blank_observation
from headrace.learner.networks import Network
from headrace.learner.optimizer import Adam, sync_target
from headrace.messages import Batch
from headrace.specs import Specs

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0
SMALLEST_ALPHA = 1e-30  # stands in for 0, which has no logarithm


class State(NamedTuple):
    actor: Any
    critics: Any
    target_critics: Any
    log_alpha: Any
    actor_moments: Any
    critic_moments: Any
    alpha_moments: Any


class SAC:
    def __init__(self, settings: SACSettings, specs: Specs) -> None:
        self.settings = settings
        self.specs = specs
        policy, q = with_model(settings.policy_model_config, settings), with_model(settings.q_model_config, settings)
        actor_outputs, critic_outputs = self.output_sizes()
        self.actor = Network(Actor(specs, policy, actor_outputs, q if settings.model.share_encoder else None))
        self.critics = Network(Critics(specs, q, 2 if settings.twin_q else 1, critic_outputs))
        self.actor_optimizer, self.critic_optimizer, self.alpha_optimizer = (
            Adam(rate, ADAM_EPS, settings) for rate in (settings.actor_lr, settings.critic_lr, settings.alpha_lr)
        )

    def init(self, key: jax.Array) -> State:
        actor_key, critic_key = jax.random.split(key)
        obs, action = blank_observation(self.specs, self.settings.frame_stack), self.specs.action
        critics = self.critics.init(critic_key, obs, None if action.discrete else jnp.zeros((1, action.size)))
        actor = borrow_encoder(self.actor.init(actor_key, obs), critics, self.settings)
        log_alpha = {"params": jnp.float32(math.log(max(self.settings.initial_alpha, SMALLEST_ALPHA)))}
        moments = self.actor_optimizer.init(actor), self.critic_optimizer.init(critics)
        return State(actor, critics, critics, log_alpha, *moments, self.alpha_optimizer.init(log_alpha))

    def weights(self, state: State) -> Any:
        return published(state.actor, state.critics, self.settings)

    def priorities(self, weights: Any, batch: Batch) -> jax.Array:
        # Runners hold neither targets nor temperature, so this is the greedy policy's plain TD error.
        q_tp1, _ = self.q_values(weights["critics"], batch.next_obs, self.act(weights, batch.next_obs, None))
        q_t, _ = self.q_values(weights["critics"], batch.obs, batch.action)
        return jnp.abs(q_t - batch.reward - batch.discount * q_tp1.min(axis=0)).mean(axis=0)

    def update(self, state: State, batch: Batch, key: jax.Array, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        key_t, key_tp1, critic_key, actor_key = jax.random.split(key, 4)
        alpha = jnp.exp(state.log_alpha["params"])
        policy_tp1 = self.actor(state.actor, batch.next_obs)
        value_tp1, entropy_tp1 = self.value_and_entropy(policy_tp1, state.target_critics, batch.next_obs, key_tp1)
        target_t = batch.reward + batch.discount * (value_tp1 + alpha * entropy_tp1)

        def critic_loss_of(critics: Any) -> tuple[jax.Array, Any]:
            q_t, network_state = self.q_values(critics, batch.obs, batch.action, critic_key)
            assert q_t.shape[1:] == target_t.shape, (q_t.shape, target_t.shape)
            return (batch.weight * optax.huber_loss(q_t - target_t)).mean(axis=1).sum(), (network_state, q_t)

        critics, critic_moments, critic_loss, q_t = self.critic_optimizer.minimise(
            critic_loss_of, state.critics, state.critic_moments, clock
        )

        def actor_loss_of(actor: Any) -> tuple[jax.Array, Any]:
            policy_t, network_state = self.actor.train(actor, batch.obs, key=actor_key)
            value_t, entropy_t = self.value_and_entropy(policy_t, critics, batch.obs, key_t)
            return -jnp.mean(value_t + alpha * entropy_t), (network_state, entropy_t.mean())

        actor, actor_moments, actor_loss, entropy = self.actor_optimizer.minimise(
            actor_loss_of, borrow_encoder(state.actor, critics, self.settings), state.actor_moments, clock
        )
        excess = entropy - self.target_entropy(batch.obs)
        log_alpha, alpha_moments, _, _ = self.alpha_optimizer.minimise(
            lambda log_alpha: (log_alpha["params"] * excess, ({}, None)), state.log_alpha, state.alpha_moments, clock
        )

        targets = sync_target(state.target_critics, critics, clock, self.settings)
        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss, "alpha": alpha, "entropy": entropy}
        new_state = State(actor, critics, targets, log_alpha, actor_moments, critic_moments, alpha_moments)
        return new_state, jnp.abs(q_t - target_t).mean(axis=0), metrics | {"q_mean": q_t.mean()}

    # Discrete SAC replaces what follows.

    def output_sizes(self) -> tuple[int, int]:
        """Of the actor and of a critic."""
        return 2 * self.specs.action.size, 1

    def act(self, weights: Any, obs: Observation, key: jax.Array | None) -> jax.Array:
        policy = self.actor(weights["actor"], obs)
        return jnp.tanh(policy[:, : self.specs.action.size]) if key is None else squashed_sample(policy, key)[0]

    def q_values(self, critics: Any, obs: Observation, action: jax.Array, key: jax.Array | None = None) -> Any:
        """[critics, batch], and the critics' new state if there is a key to train them with."""
        q, state = (
            (self.critics(critics, obs, action), {})
            if key is None
            else self.critics.train(critics, obs, action, key=key)
        )
        return q[..., 0], state

    def value_and_entropy(self, policy: jax.Array, critics: Any, obs: Observation, key: jax.Array) -> Any:
        """Per row, estimates of the policy's Q-value and of its entropy."""
        action, log_prob = squashed_sample(policy, key)
        return self.q_values(critics, obs, action)[0].min(axis=0), -log_prob

    def target_entropy(self, obs: Observation) -> Any:
        chosen = self.settings.target_entropy
        return chosen if isinstance(chosen, float) else -self.specs.action.size


def squashed_sample(policy: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An action from a Gaussian behind tanh, and its log-density."""
    mean, log_std = jnp.split(policy, 2, axis=-1)
    log_std = jnp.clip(log_std, LOG_STD_MIN, LOG_STD_MAX)
    noise = jax.random.normal(key, mean.shape)
    unsquashed = mean + jnp.exp(log_std) * noise
    gaussian = -0.5 * jnp.square(noise) - log_std - 0.5 * math.log(2 * math.pi)
    # log(1 - tanh(x)^2), in a form that stays finite where tanh saturates.
    squashing = 2 * (math.log(2) - unsquashed - nn.softplus(-2 * unsquashed))
    return jnp.tanh(unsquashed), (gaussian - squashing).sum(axis=-1)
