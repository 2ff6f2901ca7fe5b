"""Soft actor-critic (SAC) for continuous actions, with twin critics and a learned temperature alpha.

Haarnoja et al., 2018, "Soft Actor-Critic Algorithms and Applications".

    y                = r + d (min_i Q_target_i(s', a') - alpha log pi(a'|s'))       a' ~ pi(s')
    critic loss      = sum_i mean(w (Q_i(s, a) - y)^2 / 2)
    actor loss       = mean(alpha log pi(b|s) - min_i Q_i(s, b))                    b ~ pi(s)
    temperature loss = log(alpha) (mean(-log pi(b|s)) - target entropy)

With `num_target_critics` the target's minimum is over a random subset, and with `actor_q: mean` the actor takes the
critics' mean (Chen et al., 2021, REDQ). DroQ and RLPD add dropout or layer normalisation to the critics.

A transition's priority is the mean over the critics of |Q_i(s, a) - y|. `losses.py` defines the symbols.
"""

import math
from collections.abc import Callable
from functools import partial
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
    critic_body,
    dropout_key,
    huber_threshold,
    policy_weights,
    target_subset,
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
# Makes one value of all the critics', by reducing the first axis.
CombineCritics: TypeAlias = Callable[[jax.Array], jax.Array]


class State(NamedTuple):
    """What learning changes. `*_moments` hold the optimisers' states. The field names are keys in checkpoints.

    A subclass can use a NamedTuple of its own that has these fields and more, as `DelayedState` does.
    """

    actor: Variables
    critics: Variables
    target_critics: Variables
    log_alpha: Variables  # {"params": scalar}, so that an optimiser can treat it as a network
    actor_moments: OptState
    critic_moments: OptState
    alpha_moments: OptState


class DelayedState(NamedTuple):
    """The state with a `policy_delay` above 1. The field names are keys in checkpoints."""

    actor: Variables
    critics: Variables
    target_critics: Variables
    log_alpha: Variables
    actor_moments: OptState
    critic_moments: OptState
    alpha_moments: OptState
    policy_metrics: Metrics  # from the actor's latest step, to report in the updates that skip the actor


class SAC:
    """Soft actor-critic. It takes two parts, and `DistributionalSAC` also takes a critic head:

    - `make_body` builds the torso of the actor and of each critic, as `Body` does.
    - `make_optimizer` builds each optimiser from its learning rate. The default is Adam with `beta1`.
    """

    Settings: Any = ContinuousSACSettings  # Any, so that type checkers accept `class Settings(SAC.Settings)`
    discrete_implementation = "headrace.learner.algorithms.discrete_sac:DiscreteSAC"
    critics_field = "critics"
    log_std_min = LOG_STD_MIN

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
        make_critic_body = critic_body(settings, make_body)
        self.critics = Network(
            Critics(specs, critic_model, num_critics, critic_outputs, make_critic_body, settings.critic_obs_keys)
        )
        make_optimizer = make_optimizer or adam_factory(settings, beta1)
        self.actor_optimizer = make_optimizer(settings.actor_lr)
        self.critic_optimizer = make_optimizer(settings.critic_lr)
        self.alpha_optimizer = make_optimizer(settings.alpha_lr)

    def sizes(self) -> tuple[int, int, int]:
        """Returns the number of the actor's outputs, the number of critics, and the number of each critic's outputs."""
        actor_outputs = 2 * self.specs.action.size  # a mean and a log standard deviation for each dimension
        return actor_outputs, self.settings.critic_count, 1

    def init(self, key: PRNGKey) -> Any:
        actor_key, critic_key = jax.random.split(key)
        obs = blank_observation(self.specs, self.settings.frame_stack)
        action = None if self.specs.action.discrete else jnp.zeros((1, self.specs.action.size))
        critics = self.critic_optimizer.projected(self.critics.init(critic_key, obs, action))
        actor = self.actor_optimizer.projected(self.actor.init(actor_key, obs))
        actor = with_shared_encoder(actor, critics, self.settings)
        initial_alpha = max(self.settings.initial_alpha, SMALLEST_ALPHA)
        log_alpha = {"params": jnp.float32(math.log(initial_alpha))}
        state = State(
            actor=actor,
            critics=critics,
            target_critics=critics,
            log_alpha=log_alpha,
            actor_moments=self.actor_optimizer.init(actor),
            critic_moments=self.critic_optimizer.init(critics),
            alpha_moments=self.alpha_optimizer.init(log_alpha),
        )
        return state if self.settings.policy_delay == 1 else DelayedState(*state, first_policy_metrics(state))

    def weights(self, state: State) -> PolicyWeights:
        return policy_weights(state.actor, state.critics, self.settings)

    def act(self, weights: PolicyWeights, obs: Observation, key: PRNGKey | None) -> jax.Array:
        """Returns actions sampled from the policy, or without a key the tanh of the Gaussian's mean."""
        policy = self.actor(weights["actor"], obs)
        if key is None:
            return jnp.tanh(policy[:, : self.specs.action.size])
        action, _ = self.sample(policy, key)
        return action

    def sample(self, policy: jax.Array, key: PRNGKey) -> tuple[jax.Array, jax.Array]:
        """Returns actions sampled from the policy, and their log-probabilities. `policy` is the actor's output."""
        return squashed_sample(policy, key, self.log_std_min)

    def update(self, state: State, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        """Takes a gradient step on the critics, updates their targets, and then improves the policy against them."""
        key_t, key_tp1, critic_key, actor_key = jax.random.split(key, 4)
        state, priorities, metrics = self.improve_critics(state, batch, key_tp1, critic_key, clock)
        state, policy_metrics = self.improve_policy(state, batch.obs, key_t, actor_key, clock)
        return state, priorities, policy_metrics | metrics

    def improve_critics(
        self, state: State, batch: TrainBatch, key_tp1: PRNGKey, key: PRNGKey, clock: Clock
    ) -> tuple[State, jax.Array, Metrics]:
        """Takes a gradient step on `critic_loss`, and updates the target critics."""

        def loss_of(critics: Variables) -> CriticLossOutput:
            return self.critic_loss(critics, state, batch, key_tp1, key)

        critics, opt_state, loss, (priorities, q_mean) = self.critic_optimizer.minimise(
            loss_of, state.critics, state.critic_moments, clock
        )
        actor = with_shared_encoder(state.actor, critics, self.settings)
        target_critics = state.target_critics
        if target_critics:  # CrossQ has none
            target_critics = sync_target(target_critics, critics, clock, self.settings)
        state = state._replace(actor=actor, critics=critics, target_critics=target_critics, critic_moments=opt_state)
        return state, priorities, {"critic_loss": loss, "q_mean": q_mean}

    def critic_loss(
        self, critics: Variables, state: State, batch: TrainBatch, key_tp1: PRNGKey, key: PRNGKey
    ) -> CriticLossOutput:
        """Returns `loss, (the critics' new state, (priorities, mean Q-value))`, to be differentiated by `critics`.

        `key_tp1` samples the next actions, and `key` is for the critics' own noise, such as dropout.
        """
        policy_tp1 = self.actor(state.actor, batch.next_obs)
        value_tp1, entropy_tp1 = self.next_value_and_entropy(policy_tp1, state.target_critics, batch.next_obs, key_tp1)
        target_t = losses.soft_td_target(batch.reward, batch.discount, value_tp1, entropy_tp1, self.backup_alpha(state))
        q_t, network_state = self.q_values(critics, batch.obs, batch.action, key)
        assert q_t.shape[1:] == target_t.shape, (q_t.shape, target_t.shape)
        loss = losses.critic_loss(q_t - target_t, batch.weight, huber_threshold(self.settings))
        priorities = jnp.abs(q_t - target_t).mean(axis=0)
        return loss, (network_state, (priorities, q_t.mean()))

    def improve_policy(
        self, state: State, obs: Observation, key_t: PRNGKey, key: PRNGKey, clock: Clock
    ) -> tuple[State, Metrics]:
        """Takes a gradient step on the actor, and then one on the temperature, if they are due.

        `key_t` samples the actions, and `key` is for the actor's own noise, such as dropout.
        """

        def run_actor(actor: Variables) -> tuple[jax.Array, NetworkState]:
            return self.actor.train(actor, obs, key=key)

        return self.if_policy_is_due(
            lambda: self.step_policy(run_actor, state, obs, key_t, clock),
            lambda: self.skip_policy(state, obs, key),
            clock,
        )

    def if_policy_is_due(
        self, step: Callable[[], tuple[Any, Metrics]], skip: Callable[[], Any], clock: Clock
    ) -> tuple[Any, Metrics]:
        """Returns the state and metrics of `step` once in `policy_delay` updates, and else the state of `skip`."""
        if self.settings.policy_delay == 1:
            return step()

        def step_and_keep_metrics() -> DelayedState:
            state, metrics = step()
            return state._replace(policy_metrics=metrics)

        state = jax.lax.cond(clock.updates % self.settings.policy_delay == 0, step_and_keep_metrics, skip)
        return state, state.policy_metrics

    def step_policy(
        self,
        run_actor: Callable[[Variables], tuple[jax.Array, NetworkState]],
        state: State,
        obs: Observation,
        key_t: PRNGKey,
        clock: Clock,
    ) -> tuple[State, Metrics]:
        """Takes SAC's two gradient steps. `run_actor` returns the actor's output for `obs`, and its new state."""
        alpha = alpha_of(state)

        def actor_loss_of(actor: Variables) -> LossOutput[jax.Array]:
            policy_t, network_state = run_actor(actor)
            value_t, entropy_t = self.value_and_entropy(policy_t, state.critics, obs, key_t)
            return losses.soft_actor_loss(value_t, entropy_t, alpha), (network_state, entropy_t.mean())

        return self.step_actor_and_temperature(actor_loss_of, state, obs, clock)

    def skip_policy(self, state: State, obs: Observation, key: PRNGKey) -> State:
        """Returns the state after an update in which the actor is not due."""
        return state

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
            return self.temperature_loss(log_alpha["params"], excess_entropy), ({}, None)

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
        """Returns the lowest of the critics' Q-values, [batch]."""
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
        """Returns the policy's Q-value, as the actor maximises it, and its entropy. `policy` is the actor's output."""
        combine = jnp.mean if self.settings.actor_q == "mean" else jnp.min
        return self.combined_value_and_entropy(policy, critics, obs, key, partial(combine, axis=0))

    def next_value_and_entropy(
        self, policy: jax.Array, critics: Variables, obs: Observation, key: PRNGKey
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the same for the critics' target, where the value is the lowest of all critics or of a subset."""
        if self.settings.actor_q == "min" and self.settings.num_target_critics is None:
            return self.value_and_entropy(policy, critics, obs, key)
        return self.combined_value_and_entropy(
            policy, critics, obs, key, lambda q: target_subset(q, self.settings, key).min(axis=0)
        )

    def combined_value_and_entropy(
        self, policy: jax.Array, critics: Variables, obs: Observation, key: PRNGKey, combine: CombineCritics
    ) -> tuple[jax.Array, jax.Array]:
        """Returns one-sample estimates of the policy's Q-value and of its entropy."""
        action, log_prob = self.sample(policy, key)
        q, _ = self.q_values(critics, obs, action, dropout_key(self.settings, key))
        return combine(q), -log_prob

    def backup_alpha(self, state: State) -> jax.Array:
        """Returns the weight of the entropy in the critics' target."""
        return jnp.float32(0) if self.settings.deterministic_backup else alpha_of(state)

    def temperature_loss(self, log_alpha: jax.Array, excess_entropy: jax.Array) -> jax.Array:
        return losses.temperature_loss(log_alpha, excess_entropy)

    def target_entropy(self, obs: Observation) -> jax.Array | float:
        """Returns the entropy that the temperature steers towards: by default, minus the action's dimensions."""
        if isinstance(self.settings.target_entropy, float):
            return self.settings.target_entropy
        return self.settings.target_entropy_per_dimension * self.specs.action.size


def alpha_of(state: State) -> jax.Array:
    """Returns the temperature."""
    return jnp.exp(state.log_alpha["params"])


def first_policy_metrics(state: State) -> Metrics:
    """Returns what a delayed actor reports until its first step."""
    return {"actor_loss": jnp.float32(0), "alpha": alpha_of(state), "entropy": jnp.float32(0)}


def squashed_sample(policy: jax.Array, key: PRNGKey, log_std_min: float = LOG_STD_MIN) -> tuple[jax.Array, jax.Array]:
    """Samples a = tanh(u) with u ~ Normal(mean, std), and returns a and log pi(a|s).

        log pi(a|s) = sum(log Normal(u; mean, std) - log(1 - tanh(u)^2))

    `policy` is the actor's output: the means, followed by the log standard deviations.
    """
    mean, log_std = jnp.split(policy, 2, axis=-1)
    log_std = jnp.clip(log_std, log_std_min, LOG_STD_MAX)
    noise = jax.random.normal(key, mean.shape)
    unsquashed = mean + jnp.exp(log_std) * noise
    gaussian_log_prob = -0.5 * jnp.square(noise) - log_std - 0.5 * math.log(2 * math.pi)
    # This is log(1 - tanh(u)^2), in a form that stays finite where tanh saturates.
    log_jacobian = 2 * (math.log(2) - unsquashed - nn.softplus(-2 * unsquashed))
    return jnp.tanh(unsquashed), (gaussian_log_prob - log_jacobian).sum(axis=-1)
