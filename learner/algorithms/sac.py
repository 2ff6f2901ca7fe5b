"""Soft actor-critic (SAC) for continuous actions, with twin critics and a learned temperature alpha.

Haarnoja et al., 2018, "Soft Actor-Critic Algorithms and Applications".

    y                = r + d (min_i Q_target_i(s', a') - alpha log pi(a'|s'))       a' ~ pi(s')
    critic loss      = sum_i mean(w (Q_i(s, a) - y)^2 / 2)
    actor loss       = mean(alpha log pi(b|s) - min_i Q_i(s, b))                    b ~ pi(s)
    temperature loss = log(alpha) (mean(-log pi(b|s)) - target entropy)

A transition's priority is the mean over the critics of |Q_i(s, a) - y|. `losses.py` defines the symbols.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.configs.networks.shapes import with_model
from headrace.configs.schema.algorithms.sac import ContinuousSACSettings, SACSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses
from headrace.learner.algorithms.actor_critic import (
    PolicyWeights,
    adam_factory,
    huber_threshold,
    policy_weights,
    with_shared_encoder,
)
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.optimizer import LossOutput, OptimizerFactory, sync_target
from headrace.learner.networks.actor_critic import Actor, Critics
from headrace.learner.networks.encoders import Body, blank_observation
from headrace.learner.networks.layers import ModuleFactory, Network, apply_network
from headrace.learner.types import Metrics, NetworkState, Observation, OptState, PRNGKey, Variables

LOG_STD_MIN = -5.0
LOG_STD_MAX = 2.0
SMALLEST_ALPHA = 1e-30  # stands in for an `initial_alpha` of 0, which has no logarithm

# The loss, (the critics' new state, (each transition's priority, the mean Q-value)).
CriticLossOutput: TypeAlias = LossOutput[tuple[jax.Array, jax.Array]]


class State(NamedTuple):
    """What learning changes. `*_moments` hold the optimisers' states. The field names are keys in checkpoints.

    A subclass can use a NamedTuple of its own that has these fields and more, as CrossQ does.
    """

    actor: Variables
    critics: Variables
    target_critics: Variables
    log_alpha: Variables  # {"params": scalar}, so that an optimiser can treat it as a network
    actor_moments: OptState
    critic_moments: OptState
    alpha_moments: OptState


class SAC:
    """Soft actor-critic. It takes two parts, and `DistributionalSAC` also takes a critic head:

    - `make_body` builds the torso of the actor and of each critic, as `Body` does.
    - `make_optimizer` builds each optimiser from its learning rate. The default is Adam with `beta1`.
    """

    Settings: Any = ContinuousSACSettings  # Any, so that type checkers accept `class Settings(SAC.Settings)`
    discrete_implementation = "headrace.learner.algorithms.discrete_sac:DiscreteSAC"
    critics_field = "critics"

    def __init__(
        self,
        settings: SACSettings,
        specs: Specs,
        make_body: ModuleFactory = Body,
        beta1: float = 0.9,
        *,
        make_optimizer: OptimizerFactory | None = None,
    ) -> None:
        self.settings = settings
        self.specs = specs
        actor_model = with_model(settings.policy_model_config, settings)
        critic_model = with_model(settings.q_model_config, settings)
        shared_encoder = critic_model if settings.model.share_encoder else None
        actor_outputs, num_critics, critic_outputs = self.sizes()
        self.actor = Network(
            Actor(specs, actor_model, actor_outputs, shared_encoder, make_body, settings.actor_obs_keys)
        )
        self.critics = Network(
            Critics(specs, critic_model, num_critics, critic_outputs, make_body, settings.critic_obs_keys)
        )
        make_optimizer = make_optimizer or adam_factory(settings, beta1)
        self.actor_optimizer = make_optimizer(settings.actor_lr)
        self.critic_optimizer = make_optimizer(settings.critic_lr)
        self.alpha_optimizer = make_optimizer(settings.alpha_lr)

    def sizes(self) -> tuple[int, int, int]:
        """Returns the number of the actor's outputs, the number of critics, and the number of each critic's outputs."""
        actor_outputs = 2 * self.specs.action.size  # a mean and a log standard deviation for each dimension
        num_critics = 2 if self.settings.twin_q else 1
        return actor_outputs, num_critics, 1

    def init(self, key: PRNGKey) -> State:
        actor_key, critic_key = jax.random.split(key)
        obs = blank_observation(self.specs, self.settings.frame_stack)
        action = None if self.specs.action.discrete else jnp.zeros((1, self.specs.action.size))
        critics = self.critics.init(critic_key, obs, action)
        actor = with_shared_encoder(self.actor.init(actor_key, obs), critics, self.settings)
        initial_alpha = max(self.settings.initial_alpha, SMALLEST_ALPHA)
        log_alpha = {"params": jnp.float32(math.log(initial_alpha))}
        return State(
            actor=actor,
            critics=critics,
            target_critics=critics,
            log_alpha=log_alpha,
            actor_moments=self.actor_optimizer.init(actor),
            critic_moments=self.critic_optimizer.init(critics),
            alpha_moments=self.alpha_optimizer.init(log_alpha),
        )

    def weights(self, state: State) -> PolicyWeights:
        return policy_weights(state.actor, state.critics, self.settings)

    def act(self, weights: PolicyWeights, obs: Observation, key: PRNGKey | None) -> jax.Array:
        """Returns actions sampled from the policy, or without a key the tanh of the Gaussian's mean."""
        policy = self.actor(weights["actor"], obs)
        if key is None:
            return jnp.tanh(policy[:, : self.specs.action.size])
        action, _ = squashed_sample(policy, key)
        return action

    def update(self, state: State, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        """Takes a gradient step on the critics, updates their targets, and then improves the policy against them."""
        key_t, key_tp1, critic_key, actor_key = jax.random.split(key, 4)

        def loss_of(critics: Variables) -> CriticLossOutput:
            return self.critic_loss(critics, state, batch, key_tp1, critic_key)

        critics, opt_state, loss, (priorities, q_mean) = self.critic_optimizer.minimise(
            loss_of, state.critics, state.critic_moments, clock
        )
        actor = with_shared_encoder(state.actor, critics, self.settings)
        target_critics = state.target_critics
        if target_critics:  # CrossQ has none
            target_critics = sync_target(target_critics, critics, clock, self.settings)
        state = state._replace(actor=actor, critics=critics, target_critics=target_critics, critic_moments=opt_state)
        state, metrics = self.improve_policy(state, batch.obs, key_t, actor_key, clock)
        return state, priorities, metrics | {"critic_loss": loss, "q_mean": q_mean}

    def critic_loss(
        self, critics: Variables, state: State, batch: TrainBatch, key_tp1: PRNGKey, key: PRNGKey
    ) -> CriticLossOutput:
        """Returns `loss, (the critics' new state, (priorities, mean Q-value))`, to be differentiated by `critics`.

        `key_tp1` samples the next actions, and `key` is for the critics' own noise, such as dropout.
        """
        policy_tp1 = self.actor(state.actor, batch.next_obs)
        value_tp1, entropy_tp1 = self.value_and_entropy(policy_tp1, state.target_critics, batch.next_obs, key_tp1)
        target_t = losses.soft_td_target(batch.reward, batch.discount, value_tp1, entropy_tp1, alpha_of(state))
        q_t, network_state = self.q_values(critics, batch.obs, batch.action, key)
        assert q_t.shape[1:] == target_t.shape, (q_t.shape, target_t.shape)
        loss = losses.critic_loss(q_t - target_t, batch.weight, huber_threshold(self.settings))
        priorities = jnp.abs(q_t - target_t).mean(axis=0)
        return loss, (network_state, (priorities, q_t.mean()))

    def improve_policy(
        self, state: State, obs: Observation, key_t: PRNGKey, key: PRNGKey, clock: Clock
    ) -> tuple[State, Metrics]:
        """Takes a gradient step on the actor, and then one on the temperature.

        `key_t` samples the actions, and `key` is for the actor's own noise, such as dropout.
        """
        alpha = alpha_of(state)

        def actor_loss_of(actor: Variables) -> LossOutput[jax.Array]:
            policy_t, network_state = self.actor.train(actor, obs, key=key)
            value_t, entropy_t = self.value_and_entropy(policy_t, state.critics, obs, key_t)
            return losses.soft_actor_loss(value_t, entropy_t, alpha), (network_state, entropy_t.mean())

        return self.step_actor_and_temperature(actor_loss_of, state, obs, clock)

    def step_actor_and_temperature(
        self, actor_loss_of: Callable[[Variables], LossOutput[jax.Array]], state: State, obs: Observation, clock: Clock
    ) -> tuple[State, Metrics]:
        """Takes both gradient steps. Beside its loss, `actor_loss_of` returns the policy's mean entropy."""
        alpha = alpha_of(state)
        actor, actor_opt_state, actor_loss, entropy = self.actor_optimizer.minimise(
            actor_loss_of, state.actor, state.actor_moments, clock
        )
        excess_entropy = entropy - self.target_entropy(obs)

        def alpha_loss_of(log_alpha: Variables) -> LossOutput[None]:
            return losses.temperature_loss(log_alpha["params"], excess_entropy), ({}, None)

        log_alpha, alpha_opt_state, _, _ = self.alpha_optimizer.minimise(
            alpha_loss_of, state.log_alpha, state.alpha_moments, clock
        )
        state = state._replace(
            actor=actor, actor_moments=actor_opt_state, log_alpha=log_alpha, alpha_moments=alpha_opt_state
        )
        return state, {"actor_loss": actor_loss, "alpha": alpha, "entropy": entropy}

    def priorities(self, weights: PolicyWeights, batch: TrainBatch) -> jax.Array:
        """Returns the greedy policy's plain TD errors, since env runners hold neither targets nor the temperature."""
        action_tp1 = self.act(weights, batch.next_obs, None)
        q_tp1, _ = self.q_values(weights["critics"], batch.next_obs, action_tp1)
        q_t, _ = self.q_values(weights["critics"], batch.obs, batch.action)
        td_errors = q_t - batch.reward - batch.discount * q_tp1.min(axis=0)
        return jnp.abs(td_errors).mean(axis=0)

    def action_values(self, critics: Variables, obs: Observation, action: jax.Array) -> jax.Array:
        """Returns the lowest of the critics' Q-values, [batch], which is what the actor maximises."""
        q, _ = self.q_values(critics, obs, action)
        return q.min(axis=0)

    def q_values(
        self, critics: Variables, obs: Observation, action: jax.Array, key: PRNGKey | None = None
    ) -> tuple[jax.Array, NetworkState]:
        """Returns Q-values, [critics, batch], and the critics' new state. With a key they run in training mode."""
        outputs, network_state = apply_network(self.critics, critics, obs, action, training_key=key)
        return outputs.mean(axis=-1), network_state

    def value_and_entropy(
        self, policy: jax.Array, critics: Variables, obs: Observation, key: PRNGKey
    ) -> tuple[jax.Array, jax.Array]:
        """Returns one-sample estimates of the policy's Q-value and of its entropy. `policy` is the actor's output."""
        action, log_prob = squashed_sample(policy, key)
        q, _ = self.q_values(critics, obs, action)
        return q.min(axis=0), -log_prob

    def target_entropy(self, obs: Observation) -> jax.Array | float:
        """Returns the entropy that the temperature steers towards: by default, minus the action's dimensions."""
        if isinstance(self.settings.target_entropy, float):
            return self.settings.target_entropy
        return -self.specs.action.size


def alpha_of(state: State) -> jax.Array:
    """Returns the temperature."""
    return jnp.exp(state.log_alpha["params"])


def squashed_sample(policy: jax.Array, key: PRNGKey) -> tuple[jax.Array, jax.Array]:
    """Samples a = tanh(u) with u ~ Normal(mean, std), and returns a and log pi(a|s).

        log pi(a|s) = sum(log Normal(u; mean, std) - log(1 - tanh(u)^2))

    `policy` is the actor's output: the means, followed by the log standard deviations.
    """
    mean, log_std = jnp.split(policy, 2, axis=-1)
    log_std = jnp.clip(log_std, LOG_STD_MIN, LOG_STD_MAX)
    noise = jax.random.normal(key, mean.shape)
    unsquashed = mean + jnp.exp(log_std) * noise
    gaussian_log_prob = -0.5 * jnp.square(noise) - log_std - 0.5 * math.log(2 * math.pi)
    # This is log(1 - tanh(u)^2), in a form that stays finite where tanh saturates.
    log_jacobian = 2 * (math.log(2) - unsquashed - nn.softplus(-2 * unsquashed))
    return jnp.tanh(unsquashed), (gaussian_log_prob - log_jacobian).sum(axis=-1)
