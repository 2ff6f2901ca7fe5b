"""Conservative Q-learning (CQL) for continuous actions: SAC whose critics undervalue the actions that the data lacks.

Kumar et al., 2020, "Conservative Q-Learning for Offline Reinforcement Learning".

    y           = r + d min_i Q_target_i(s', a')            a' ~ pi(s'); SAC's target without `deterministic_backup`
    gap_i       = mean(w (T logsumexp_j((Q_i(s, b_j) - log p(b_j)) / T) - Q_i(s, a)))
    critic loss = sum_i mean(w (Q_i(s, a) - y)^2 / 2) + penalty

The b_j are `num_actions` samples from each of three distributions p: the uniform one, pi(s) and pi(s'). All are valued
at s. `conservative.py` turns the gaps into the penalty. The actor and the temperature learn as in `sac.py`, except
that for the first `bc_iters` updates log pi(a|s) of the logged action takes the place of the Q-value.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.offline import CQLSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses, offline_losses, sac
from headrace.learner.algorithms.actor_critic import adam_factory, with_shared_encoder
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.conservative import ConservativeStep
from headrace.learner.algorithms.optimizer import LossOutput, OptimizerFactory
from headrace.learner.algorithms.sac import LOG_STD_MAX, LOG_STD_MIN, SAC, alpha_of, squashed_sample
from headrace.learner.types import Metrics, NetworkState, OptState, PRNGKey, Variables

# A logged action is moved this far inside its bounds before it is unsquashed, since atanh(1) is infinite.
BOUND_MARGIN = 1e-3


class State(NamedTuple):
    """SAC's state, and the multiplier of the Lagrange form. The field names are keys in checkpoints."""

    actor: Variables
    critics: Variables
    target_critics: Variables
    log_alpha: Variables
    actor_moments: OptState
    critic_moments: OptState
    alpha_moments: OptState
    log_multiplier: Variables | None
    multiplier_moments: OptState | None


class CQL(SAC):
    """SAC with the conservative penalty, and with an actor that can begin by cloning."""

    Settings = CQLSettings
    settings: CQLSettings
    discrete_implementation = "headrace.learner.algorithms.discrete_cql:DiscreteCQL"

    def __init__(self, settings: CQLSettings, specs: Specs, *, make_optimizer: OptimizerFactory | None = None) -> None:
        super().__init__(settings, specs, make_optimizer=make_optimizer)
        make_optimizer = make_optimizer or adam_factory(settings)
        self.conservative_step = ConservativeStep(settings, specs, self.critic_optimizer, make_optimizer)

    def init(self, key: PRNGKey) -> Any:
        sac_state: sac.State = super().init(key)
        return State(*sac_state, *self.conservative_step.init())

    def update(self, state: Any, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[Any, jax.Array, Metrics]:
        """Takes a gradient step on the critics and the multiplier, and then improves the policy against them."""
        settings = self.settings
        key_t, key_tp1, sample_key, critic_key, actor_key = jax.random.split(key, 5)
        policy_t = self.actor(state.actor, batch.obs)
        policy_tp1 = self.actor(state.actor, batch.next_obs)
        value_tp1, entropy_tp1 = self.value_and_entropy(policy_tp1, state.target_critics, batch.next_obs, key_tp1)
        if settings.deterministic_backup:
            target_t = losses.td_target(batch.reward, batch.discount, value_tp1)
        else:
            target_t = losses.soft_td_target(batch.reward, batch.discount, value_tp1, entropy_tp1, alpha_of(state))

        sampled_actions, log_densities = self.proposals(policy_t, policy_tp1, sample_key)
        # One pass of the critics values all the actions. Of each transition's, the logged one comes first.
        actions = jnp.concatenate([batch.action[:, None], sampled_actions], axis=1)
        batch_size, actions_each, _ = actions.shape
        repeated_obs = tuple(_repeated(frames, actions_each) for frames in batch.obs)

        def value_actions(critics: Variables) -> tuple[jax.Array, jax.Array, NetworkState]:
            flat_q, network_state = self.q_values(
                critics, repeated_obs, actions.reshape(batch_size * actions_each, -1), critic_key
            )
            q = flat_q.reshape(-1, batch_size, actions_each)
            return q[..., 0], q[..., 1:] - log_densities, network_state

        state, priorities, metrics = self.conservative_step.take(value_actions, target_t, state, batch, clock)
        state = state._replace(actor=with_shared_encoder(state.actor, state.critics, settings))
        state, policy_metrics = self._step_policy(state, batch, key_t, actor_key, clock)
        return state, priorities, metrics | policy_metrics

    def proposals(self, policy_t: jax.Array, policy_tp1: jax.Array, key: PRNGKey) -> tuple[jax.Array, jax.Array]:
        """Returns the penalty's actions, [batch, 3 x num_actions, dimensions], and their log densities."""
        uniform_key, key_t, key_tp1 = jax.random.split(key, 3)
        shape = (len(policy_t), self.settings.num_actions)
        size = self.specs.action.size
        uniform = jax.random.uniform(uniform_key, (*shape, size), minval=-1, maxval=1)
        samples = [(uniform, jnp.full(shape, size * math.log(0.5)))]
        for policy, policy_key in ((policy_t, key_t), (policy_tp1, key_tp1)):
            samples.append(squashed_sample(jnp.broadcast_to(policy[:, None], (*shape, 2 * size)), policy_key))
        actions, log_densities = zip(*samples, strict=True)
        return jnp.concatenate(actions, axis=1), jnp.concatenate(log_densities, axis=1)

    def _step_policy(
        self, state: Any, batch: TrainBatch, key_t: PRNGKey, key: PRNGKey, clock: Clock
    ) -> tuple[Any, Metrics]:
        """Takes SAC's steps on the actor and the temperature, with the actor cloning while `bc_iters` lasts."""
        if not self.settings.bc_iters:
            return self.improve_policy(state, batch.obs, key_t, key, clock)
        alpha = alpha_of(state)

        def cloning_loss_of(actor: Variables) -> LossOutput[jax.Array]:
            policy_t, network_state = self.actor.train(actor, batch.obs, key=key)
            _, log_prob = squashed_sample(policy_t, key_t)
            loss = losses.soft_actor_loss(_squashed_log_prob(policy_t, batch.action), -log_prob, alpha)
            return loss, (network_state, -log_prob.mean())

        return jax.lax.cond(
            clock.updates <= self.settings.bc_iters,
            lambda: self.step_actor_and_temperature(cloning_loss_of, state, batch.obs, clock),
            lambda: self.improve_policy(state, batch.obs, key_t, key, clock),
        )


def _repeated(frames: jax.Array, times: int) -> jax.Array:
    """Returns a batch in which each entry stands so many times in a row."""
    return jnp.broadcast_to(frames[:, None], (len(frames), times, *frames.shape[1:])).reshape(-1, *frames.shape[1:])


def _squashed_log_prob(policy: jax.Array, action: jax.Array) -> jax.Array:
    """Returns log pi(a|s) of given actions, for the policy from which `squashed_sample` samples."""
    mean, log_std = jnp.split(policy, 2, axis=-1)
    action = jnp.clip(action, BOUND_MARGIN - 1, 1 - BOUND_MARGIN)
    unsquashed = (jnp.log1p(action) - jnp.log1p(-action)) / 2
    log_prob = offline_losses.gaussian_log_prob(unsquashed, mean, jnp.clip(log_std, LOG_STD_MIN, LOG_STD_MAX))
    return log_prob - jnp.log1p(-jnp.square(action)).sum(axis=-1)
