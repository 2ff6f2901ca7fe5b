"""Implicit Q-learning (IQL), which never asks its critics about an action that is not in the data.

Kostrikov, Nair and Levine, 2022, "Offline Reinforcement Learning with Implicit Q-Learning".

    u           = min_i Q_target_i(s, a) - V(s)
    value loss  = mean(w |expectile - 1[u < 0]| u^2)
    critic loss = sum_i mean(w (Q_i(s, a) - r - d V(s'))^2 / 2)
    actor loss  = -mean(w min(exp(beta u), max_weight) log pi(a|s))          with `beta: auto`, beta = 3 / max|u|

All three use the networks as they were before the update. For continuous actions, pi is a Gaussian around
tanh(f(s)), whose log standard deviation is a free parameter. For discrete ones it is softmax(f(s)). A transition's
priority is the mean over the critics of the absolute TD error. `losses.py` defines the symbols.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.configs.networks.shapes import with_model
from headrace.configs.schema.algorithms.offline import IQLSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses, offline_losses
from headrace.learner.algorithms.actor_critic import (
    PolicyWeights,
    adam_factory,
    critic_body,
    huber_threshold,
    policy_weights,
    with_shared_encoder,
)
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.discrete_actions import legal_only, select_by_action
from headrace.learner.algorithms.optimizer import LossOutput, OptimizerFactory, sync_target
from headrace.learner.algorithms.sac import LOG_STD_MAX, LOG_STD_MIN
from headrace.learner.networks.actor_critic import Actor, Critics
from headrace.learner.networks.encoders import blank_observation
from headrace.learner.networks.layers import Network, apply_network
from headrace.learner.types import Metrics, NetworkState, Observation, OptState, PRNGKey, Variables


class State(NamedTuple):
    """What learning changes. `*_moments` hold the optimisers' states. The field names are keys in checkpoints."""

    actor: Variables  # with continuous actions, its "params" also hold "log_std"
    critics: Variables
    target_critics: Variables
    value: Variables
    actor_moments: OptState
    critic_moments: OptState
    value_moments: OptState


class IQL:
    """Implicit Q-learning, for continuous or discrete actions."""

    Settings: Any = IQLSettings  # Any, so that type checkers accept `class Settings(IQL.Settings)`
    critics_field = "critics"

    def __init__(self, settings: IQLSettings, specs: Specs, *, make_optimizer: OptimizerFactory | None = None) -> None:
        self.settings = settings
        self.specs = specs
        self._is_discrete = specs.action.discrete
        actor_model = with_model(settings.policy_model_config, settings)
        critic_model = with_model(settings.q_model_config, settings)
        shared_encoder = critic_model if settings.model.share_encoder else None
        make_body = critic_body(settings)
        critic_outputs = specs.action.size if self._is_discrete else 1
        self.actor = Network(
            Actor(specs, actor_model, specs.action.size, shared_encoder, obs_keys=settings.actor_obs_keys)
        )
        self.critics = Network(
            Critics(specs, critic_model, settings.critic_count, critic_outputs, make_body, settings.critic_obs_keys)
        )
        self.value = Network(Critics(specs, critic_model, count=1, obs_keys=settings.critic_obs_keys))
        make_optimizer = make_optimizer or adam_factory(settings)
        self.actor_optimizer = make_optimizer(settings.actor_lr)
        self.critic_optimizer = make_optimizer(settings.critic_lr)
        self.value_optimizer = make_optimizer(settings.value_lr)

    def init(self, key: PRNGKey) -> State:
        actor_key, critic_key, value_key = jax.random.split(key, 3)
        obs = blank_observation(self.specs, self.settings.frame_stack)
        action = None if self._is_discrete else jnp.zeros((1, self.specs.action.size))
        critics = self.critics.init(critic_key, obs, action)
        value = self.value.init(value_key, obs, None)
        actor = with_shared_encoder(self.actor.init(actor_key, obs), critics, self.settings)
        if not self._is_discrete:
            actor = actor | {"params": actor["params"] | {"log_std": jnp.zeros(self.specs.action.size)}}
        return State(
            actor=actor,
            critics=critics,
            target_critics=critics,
            value=value,
            actor_moments=self.actor_optimizer.init(actor),
            critic_moments=self.critic_optimizer.init(critics),
            value_moments=self.value_optimizer.init(value),
        )

    def weights(self, state: State) -> PolicyWeights:
        return policy_weights(state.actor, state.critics, self.settings)

    def act(self, weights: PolicyWeights, obs: Observation, key: PRNGKey | None) -> jax.Array:
        """Returns actions sampled from the policy, or without a key its most probable ones."""
        outputs = self.actor(weights["actor"], obs)
        if self._is_discrete:
            logits = legal_only(outputs, obs, self.specs)
            return logits.argmax(axis=-1) if key is None else jax.random.categorical(key, logits)
        mean = jnp.tanh(outputs)
        if key is None:
            return mean
        return jnp.clip(mean + jnp.exp(_log_std(weights["actor"])) * jax.random.normal(key, mean.shape), -1, 1)

    def update(self, state: State, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        """Takes a gradient step on the value network, the critics and the actor, and updates the target critics."""
        settings = self.settings
        value_key, critic_key, actor_key = jax.random.split(key, 3)
        target_q_t, _ = self.q_values(state.target_critics, batch.obs, batch.action)
        value_tp1 = self.value(state.value, batch.next_obs, None)[0, :, 0]
        target_t = losses.td_target(batch.reward, batch.discount, value_tp1)

        def value_loss_of(value: Variables) -> LossOutput[jax.Array]:
            outputs, network_state = self.value.train(value, batch.obs, None, key=value_key)
            advantage = target_q_t.min(axis=0) - outputs[0, :, 0]
            loss = losses.weighted_mean(offline_losses.expectile_loss(advantage, settings.expectile), batch.weight)
            return loss, (network_state, advantage)

        value, value_opt_state, value_loss, advantage = self.value_optimizer.minimise(
            value_loss_of, state.value, state.value_moments, clock
        )

        def critic_loss_of(critics: Variables) -> LossOutput[jax.Array]:
            q_t, network_state = self.q_values(critics, batch.obs, batch.action, critic_key)
            return losses.critic_loss(q_t - target_t, batch.weight, huber_threshold(settings)), (network_state, q_t)

        critics, critic_opt_state, critic_loss, q_t = self.critic_optimizer.minimise(
            critic_loss_of, state.critics, state.critic_moments, clock
        )
        beta = offline_losses.scale_free_beta(advantage) if settings.beta == "auto" else settings.beta
        imitation_weights = offline_losses.advantage_weights(advantage, beta, settings.max_weight)

        def actor_loss_of(actor: Variables) -> LossOutput[None]:
            outputs, network_state = self.actor.train(actor, batch.obs, key=actor_key)
            log_prob = self._log_prob(actor, outputs, batch)
            return -losses.weighted_mean(imitation_weights * log_prob, batch.weight), (network_state, None)

        actor, actor_opt_state, actor_loss, _ = self.actor_optimizer.minimise(
            actor_loss_of, state.actor, state.actor_moments, clock
        )
        new_state = State(
            actor=with_shared_encoder(actor, critics, settings),
            critics=critics,
            target_critics=sync_target(state.target_critics, critics, clock, settings),
            value=value,
            actor_moments=actor_opt_state,
            critic_moments=critic_opt_state,
            value_moments=value_opt_state,
        )
        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss, "value_loss": value_loss, "q_mean": q_t.mean()}
        return new_state, jnp.abs(q_t - target_t).mean(axis=0), metrics

    def priorities(self, weights: PolicyWeights, batch: TrainBatch) -> jax.Array:
        """Returns the greedy policy's plain TD errors, since env runners hold no value network."""
        q_tp1, _ = self.q_values(weights["critics"], batch.next_obs, self.act(weights, batch.next_obs, None))
        q_t, _ = self.q_values(weights["critics"], batch.obs, batch.action)
        return jnp.abs(q_t - losses.clipped_double_q_target(batch.reward, batch.discount, q_tp1)).mean(axis=0)

    def action_values(self, critics: Variables, obs: Observation, action: jax.Array | None) -> jax.Array:
        """Returns the lowest of the critics' Q-values: [batch], or for discrete actions [batch, actions]."""
        lowest = self.critics(critics, obs, action).min(axis=0)
        return lowest if self._is_discrete else lowest[:, 0]

    def q_values(
        self, critics: Variables, obs: Observation, action: jax.Array, key: PRNGKey | None = None
    ) -> tuple[jax.Array, NetworkState]:
        """Returns Q-values, [critics, batch], and the critics' new state. With a key they run in training mode."""
        if not self._is_discrete:
            outputs, network_state = apply_network(self.critics, critics, obs, action, training_key=key)
            return outputs[..., 0], network_state
        outputs, network_state = apply_network(self.critics, critics, obs, None, training_key=key)
        return jnp.stack([select_by_action(q, action) for q in outputs]), network_state

    def _log_prob(self, actor: Variables, outputs: jax.Array, batch: TrainBatch) -> jax.Array:
        """Returns log pi(a|s) of the logged actions, from the actor's outputs."""
        if self._is_discrete:
            return select_by_action(nn.log_softmax(legal_only(outputs, batch.obs, self.specs)), batch.action)
        return offline_losses.gaussian_log_prob(batch.action, jnp.tanh(outputs), _log_std(actor))


def _log_std(actor: Variables) -> jax.Array:
    return jnp.clip(actor["params"]["log_std"], LOG_STD_MIN, LOG_STD_MAX)
