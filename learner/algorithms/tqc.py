"""Truncated quantile critics (TQC): SAC on quantiles of the return, with the highest left out of the target.

Kuznetsov et al., 2020, "Controlling Overestimation Bias with Truncated Mixture of Continuous Distributional Quantile
Critics".

    z_j         = the quantiles of all target critics at (s', a'), pooled, without the highest      a' ~ pi(s')
    y_j         = r + d (z_j - alpha log pi(a'|s'))
    critic loss = the quantile Huber loss of each critic's quantiles at (s, a) against the y_j
    actor loss  = mean(alpha log pi(b|s) - the mean of all quantiles at (s, b))                     b ~ pi(s)

The temperature learns as in SAC. A transition's priority is the mean over the critics of |Q_i(s, a) - mean_j y_j|.
`losses.py` defines the symbols.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.sac import TQCSettings
from headrace.learner.algorithms import losses
from headrace.learner.algorithms.distributional_sac import DistributionalSAC


class TargetDistribution(NamedTuple):
    """The targets y_j and their probabilities, which are 0 for those that are dropped. Both are [batch, atoms]."""

    atoms: jax.Array
    probs: jax.Array


@dataclass(frozen=True)
class TruncatedQuantileHead:
    """A `CriticHead` whose outputs are quantiles of the return."""

    num_outputs: int
    dropped_per_critic: int

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs.mean(axis=-1)

    def policy_value(self, outputs: jax.Array) -> jax.Array:
        """Returns the mean of all quantiles of all critics. Only the target is truncated."""
        return outputs.mean(axis=(0, 2))

    def target(self, outputs_tp1: jax.Array, backup: Callable[[jax.Array], jax.Array]) -> TargetDistribution:
        num_critics, batch_size, num_quantiles = outputs_tp1.shape
        kept = num_critics * (num_quantiles - self.dropped_per_critic)
        pooled_tp1 = outputs_tp1.swapaxes(0, 1).reshape(batch_size, -1)
        return TargetDistribution(backup(pooled_tp1), losses.truncation_probs(pooled_tp1, kept))

    def loss(
        self, outputs_t: jax.Array, target: TargetDistribution, weight: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        loss = losses.quantile_huber_loss(outputs_t, target.atoms, target.probs, weight)
        q_t = self.q_values(outputs_t)
        target_mean = (target.atoms * target.probs).sum(axis=-1)
        priorities = jnp.abs(q_t - target_mean).mean(axis=0)
        return loss, priorities, q_t.mean()


class TQC(DistributionalSAC):
    """SAC with `num_critics` critics under a truncated quantile head."""

    Settings = TQCSettings
    settings: TQCSettings

    @property
    def critic_head(self) -> TruncatedQuantileHead:
        return TruncatedQuantileHead(self.settings.num_quantiles, self.settings.top_quantiles_to_drop_per_critic)
