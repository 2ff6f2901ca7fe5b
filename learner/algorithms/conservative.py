"""What the continuous and the discrete form of CQL share: the critics' step, with a penalty of fixed or learned weight.

    penalty         = sum_i lambda gap_i                                    lambda = min_q_weight
    with lagrangian:  lambda = min_q_weight exp(m), and m ascends m (min_q_weight mean_i gap_i - lagrangian_thresh)

The paper's TD loss is the squared error, and ours is half of it. So the penalty is halved too, which keeps the
meaning of the published weights.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.offline import CQLSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses, offline_losses
from headrace.learner.algorithms.actor_critic import huber_threshold
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.optimizer import LossOutput, Optimizer, OptimizerFactory, sync_target
from headrace.learner.types import Metrics, NetworkState, OptState, Variables

# The multiplier stays within this factor of 1, so that it can neither overflow nor take for ever to come back.
MULTIPLIER_RANGE = 1e6

# Runs critics with these variables on a batch. It returns the Q-values of the logged actions, [critics, batch], the
# scores over which the penalty takes its soft maximum, [critics, batch, actions], and the critics' new state.
ValueActions: TypeAlias = Callable[[Variables], tuple[jax.Array, jax.Array, NetworkState]]


class ConservativeStep:
    """Trains the critics and the multiplier. Without `lagrangian` there is no multiplier, and `None` stands for it."""

    def __init__(
        self, settings: CQLSettings, specs: Specs, critic_optimizer: Optimizer, make_optimizer: OptimizerFactory
    ) -> None:
        self._settings = settings
        self._weight = settings.penalty_weight(specs)
        self._critic_optimizer = critic_optimizer
        self._multiplier_optimizer = make_optimizer(settings.critic_lr)

    def init(self) -> tuple[Variables | None, OptState | None]:
        """Returns the logarithm of the multiplier, as {"params": scalar}, and its optimiser's state."""
        if not self._settings.lagrangian:
            return None, None
        log_multiplier = {"params": jnp.float32(0)}
        return log_multiplier, self._multiplier_optimizer.init(log_multiplier)

    def take(
        self, value_actions: ValueActions, target_t: jax.Array, state: Any, batch: TrainBatch, clock: Clock
    ) -> tuple[Any, jax.Array, Metrics]:
        """Steps the critics and the multiplier, updates the target critics, and returns what `update` does."""
        settings = self._settings
        multiplier = jnp.exp(state.log_multiplier["params"]) if settings.lagrangian else 1.0

        def loss_of(critics: Variables) -> LossOutput[tuple[jax.Array, jax.Array]]:
            q_t, scores, network_state = value_actions(critics)
            gaps = offline_losses.conservative_gap(scores, q_t, settings.temperature, batch.weight)
            td_loss = losses.critic_loss(q_t - target_t, batch.weight, huber_threshold(settings))
            return td_loss + self._weight * multiplier * gaps.sum() / 2, (network_state, (q_t, gaps))

        critics, opt_state, loss, (q_t, gaps) = self._critic_optimizer.minimise(
            loss_of, state.critics, state.critic_moments, clock
        )
        target_critics = sync_target(state.target_critics, critics, clock, settings)
        state = state._replace(critics=critics, target_critics=target_critics, critic_moments=opt_state)
        metrics: Metrics = {"critic_loss": loss, "q_mean": q_t.mean(), "conservative_gap": gaps.mean()}
        if settings.lagrangian:
            metrics["multiplier"] = jnp.asarray(multiplier)
            state = self._step_multiplier(state, gaps.mean(), clock)
        return state, jnp.abs(q_t - target_t).mean(axis=0), metrics

    def _step_multiplier(self, state: Any, gap: jax.Array, clock: Clock) -> Any:
        excess = self._weight * gap - self._settings.lagrangian_thresh

        def loss_of(variables: Variables) -> LossOutput[None]:
            return -variables["params"] * excess, ({}, None)

        stepped, opt_state, _, _ = self._multiplier_optimizer.minimise(
            loss_of, state.log_multiplier, state.multiplier_moments, clock
        )
        limit = math.log(MULTIPLIER_RANGE)
        log_multiplier = {"params": jnp.clip(stepped["params"], -limit, limit)}
        return state._replace(log_multiplier=log_multiplier, multiplier_moments=opt_state)
