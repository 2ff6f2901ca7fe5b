"""What the continuous and the discrete form of CQL share: the weight of the penalty, fixed or learned.

    penalty         = sum_i lambda gap_i                                    lambda = min_q_weight
    with lagrangian:  lambda = min_q_weight exp(m), and m ascends m (min_q_weight mean_i gap_i - lagrangian_thresh)

The paper's TD loss is the squared error, and ours is half of it. So the penalty is halved too, which keeps the
meaning of the published weights.
"""

import math

import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.offline import CQLSettings
from headrace.core.specs import Specs
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.optimizer import LossOutput, OptimizerFactory
from headrace.learner.types import Metrics, OptState, Variables

# The multiplier stays within this factor of 1, so that it can neither overflow nor take for ever to come back.
MULTIPLIER_RANGE = 1e6


class PenaltyWeight:
    """Weighs the conservative gap. Without `lagrangian` it has no state, and `None` stands for that."""

    def __init__(self, settings: CQLSettings, specs: Specs, make_optimizer: OptimizerFactory) -> None:
        self._settings = settings
        self._weight = settings.penalty_weight(specs)
        self._optimizer = make_optimizer(settings.critic_lr)

    def init(self) -> tuple[Variables | None, OptState | None]:
        """Returns the logarithm of the multiplier, as {"params": scalar}, and its optimiser's state."""
        if not self._settings.lagrangian:
            return None, None
        log_multiplier = {"params": jnp.float32(0)}
        return log_multiplier, self._optimizer.init(log_multiplier)

    def penalty(self, gaps: jax.Array, log_multiplier: Variables | None) -> jax.Array:
        """Returns what is added to the critics' loss, from each critic's gap."""
        multiplier = 1.0 if log_multiplier is None else jnp.exp(log_multiplier["params"])
        return self._weight * multiplier * gaps.sum() / 2

    def update(
        self, gaps: jax.Array, log_multiplier: Variables | None, moments: OptState | None, clock: Clock
    ) -> tuple[Variables | None, OptState | None, Metrics]:
        """Takes a gradient step on the multiplier, if any, and returns it, its optimiser's state and metrics."""
        metrics = {"conservative_gap": gaps.mean()}
        if log_multiplier is None or moments is None:
            return None, None, metrics
        excess = self._weight * gaps.mean() - self._settings.lagrangian_thresh

        def loss_of(variables: Variables) -> LossOutput[None]:
            return -variables["params"] * excess, ({}, None)

        stepped, opt_state, _, _ = self._optimizer.minimise(loss_of, log_multiplier, moments, clock)
        limit = math.log(MULTIPLIER_RANGE)
        metrics["multiplier"] = jnp.exp(log_multiplier["params"])
        return {"params": jnp.clip(stepped["params"], -limit, limit)}, opt_state, metrics
