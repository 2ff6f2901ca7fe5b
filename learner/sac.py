"""Soft actor-critic for continuous actions, with twin critics and a learned temperature."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from headrace.configs.schema import SACSettings
from headrace.learner.algorithm import Adam, Clock, Metrics, Observation, sync_target
from headrace.learner.networks import MLP, Trunk, blank_observation
from headrace.messages import Batch
from headrace.specs import Specs

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0
ADAM_EPS = 1e-7
SMALLEST_ALPHA = 1e-30  # stands in for 0, which has no logarithm


class Actor(nn.Module):
    specs: Specs
    settings: SACSettings

    @nn.compact
    def __call__(self, obs: Observation) -> tuple[jax.Array, jax.Array]:
        features = Trunk(self.specs.leaves, self.settings.policy_model_config, name="trunk")(obs)
        mean, log_std = jnp.split(MLP((), "linear", 2 * self.specs.action.size, name="head")(features), 2, axis=-1)
        return mean, jnp.clip(log_std, LOG_STD_MIN, LOG_STD_MAX)


class Critics(nn.Module):
    specs: Specs
    settings: SACSettings

    @nn.compact
    def __call__(self, obs: Observation, action: jax.Array) -> jax.Array:
        """[critics, batch]. A loop, because on a CPU batched matrix products are slower."""
        values = []
        for index in range(2 if self.settings.twin_q else 1):
            features = Trunk(self.specs.leaves, self.settings.q_model_config, name=f"trunk{index}")(obs, action)
            values.append(MLP((), "linear", 1, name=f"head{index}")(features)[:, 0])
        return jnp.stack(values)


class State(NamedTuple):
    actor: Any
    critics: Any
    target_critics: Any
    log_alpha: jax.Array
    actor_moments: Any
    critic_moments: Any
    alpha_moments: Any


class SAC:
    def __init__(self, settings: SACSettings, specs: Specs) -> None:
        self.settings = settings
        self.specs = specs
        self.actor = Actor(specs, settings)
        self.critics = Critics(specs, settings)
        self.actor_optimizer, self.critic_optimizer, self.alpha_optimizer = (
            Adam(rate, ADAM_EPS, settings.grad_clip)
            for rate in (settings.actor_lr, settings.critic_lr, settings.alpha_lr)
        )
        self.target_entropy = -specs.action.size if settings.target_entropy == "auto" else settings.target_entropy

    def init(self, key: jax.Array) -> State:
        actor_key, critic_key = jax.random.split(key)
        obs = blank_observation(self.specs.leaves, self.settings.frame_stack)
        actor = self.actor.init(actor_key, obs)
        critics = self.critics.init(critic_key, obs, jnp.zeros((1, self.specs.action.size)))
        log_alpha = jnp.float32(math.log(max(self.settings.initial_alpha, SMALLEST_ALPHA)))
        moments = self.actor_optimizer.init(actor), self.critic_optimizer.init(critics)
        return State(actor, critics, critics, log_alpha, *moments, self.alpha_optimizer.init(log_alpha))

    def weights(self, state: State) -> Any:
        if self.settings.replay_buffer_config.worker_side_prioritization:
            return {"actor": state.actor, "critics": state.critics}
        return {"actor": state.actor}

    def q_values(self, critics: Any, obs: Observation, action: jax.Array) -> Any:
        return self.critics.apply(critics, obs, action)

    def act(self, weights: Any, obs: Observation, key: jax.Array | None) -> jax.Array:
        if key is None:
            return jnp.tanh(self.actor.apply(weights["actor"], obs)[0])
        noise = jax.random.normal(key, (len(obs[0]), self.specs.action.size))
        return self._sample(weights["actor"], obs, noise)[0]

    def priorities(self, weights: Any, batch: Batch) -> jax.Array:
        # Runners hold neither targets nor temperature, so this is the greedy policy's plain TD error.
        q_tp1 = self.q_values(weights["critics"], batch.next_obs, self.act(weights, batch.next_obs, None))
        q_t = self.q_values(weights["critics"], batch.obs, batch.action)
        return jnp.abs(q_t - batch.reward - batch.discount * q_tp1.min(axis=0)).mean(axis=0)

    def update(self, state: State, batch: Batch, key: jax.Array, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        noise_t, noise_tp1 = jax.random.normal(key, (2, *batch.action.shape))
        alpha = jnp.exp(state.log_alpha)

        action_tp1, log_prob_tp1 = self._sample(state.actor, batch.next_obs, noise_tp1)
        q_tp1 = self.q_values(state.target_critics, batch.next_obs, action_tp1).min(axis=0)
        target_t = batch.reward + batch.discount * (q_tp1 - alpha * log_prob_tp1)

        def critic_loss_of(critics: Any) -> tuple[jax.Array, jax.Array]:
            q_t = self.q_values(critics, batch.obs, batch.action)
            assert q_t.shape[1:] == target_t.shape, (q_t.shape, target_t.shape)
            return (batch.weight * optax.huber_loss(q_t - target_t)).mean(axis=1).sum(), q_t

        (critic_loss, q_t), grads = jax.value_and_grad(critic_loss_of, has_aux=True)(state.critics)
        critics, critic_moments = self.critic_optimizer.step(state.critics, grads, state.critic_moments, clock)

        def actor_loss_of(actor: Any) -> tuple[jax.Array, jax.Array]:
            action_t, log_prob_t = self._sample(actor, batch.obs, noise_t)
            value_t = self.q_values(critics, batch.obs, action_t).min(axis=0)
            return jnp.mean(alpha * log_prob_t - value_t), -log_prob_t.mean()

        (actor_loss, entropy), grads = jax.value_and_grad(actor_loss_of, has_aux=True)(state.actor)
        actor, actor_moments = self.actor_optimizer.step(state.actor, grads, state.actor_moments, clock)

        # The gradient of log_alpha * (entropy - target_entropy).
        excess = entropy - self.target_entropy
        log_alpha, alpha_moments = self.alpha_optimizer.step(state.log_alpha, excess, state.alpha_moments, clock)

        period, tau = self.settings.updates_per_target_sync, self.settings.tau
        targets = sync_target(state.target_critics, critics, clock, period, tau)
        metrics = {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "alpha": alpha,
            "entropy": entropy,
            "q_mean": q_t.mean(),
        }
        new_state = State(actor, critics, targets, log_alpha, actor_moments, critic_moments, alpha_moments)
        return new_state, jnp.abs(q_t - target_t).mean(axis=0), metrics

    def _sample(self, actor: Any, obs: Observation, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs: Any = self.actor.apply(actor, obs)
        mean, log_std = outputs
        unsquashed = mean + jnp.exp(log_std) * noise
        gaussian = -0.5 * jnp.square(noise) - log_std - 0.5 * math.log(2 * math.pi)
        # log(1 - tanh(x)^2), in a form that stays finite where tanh saturates.
        squashing = 2 * (math.log(2) - unsquashed - nn.softplus(-2 * unsquashed))
        return jnp.tanh(unsquashed), (gaussian - squashing).sum(axis=-1)
