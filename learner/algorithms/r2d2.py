"""R2D2: recurrent DQN that learns rescaled values, so that rewards of any size need no clipping.

Kapturowski et al., 2019, "Recurrent Experience Replay in Distributed Reinforcement Learning".

    h(x) = sign(x) (sqrt(|x| + 1) - 1) + e x
    y    = h(r + d h^-1(Q_target(s', a')))

The network's outputs stand for h(Q). Stored states, the burn-in and the sequences' priorities are those of every
recurrent agent: see `networks/recurrent.py` and `sequences.py`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.r2d2 import R2D2Settings
from headrace.core.messages import TrainBatch
from headrace.learner.algorithms import losses
from headrace.learner.algorithms.dqn import DQN
from headrace.learner.types import PRNGKey, Variables


class R2D2(DQN):
    """DQN with value rescaling, which `use_h_function: false` turns off."""

    Settings: Any = R2D2Settings
    settings: R2D2Settings

    def q_values(self, outputs: jax.Array) -> jax.Array:
        q = super().q_values(outputs)
        return unrescaled(q, self.settings.h_function_epsilon) if self.settings.use_h_function else q

    def target(self, online: Variables, target: Variables, batch: TrainBatch, key: PRNGKey | None) -> jax.Array:
        if not self.settings.use_h_function:
            return super().target(online, target, batch, key)
        epsilon = self.settings.h_function_epsilon
        # Without a reward or a discount, DQN's target is the target network's output for the next action.
        bare = batch._replace(reward=jnp.zeros_like(batch.reward), discount=jnp.ones_like(batch.discount))
        value_tp1 = unrescaled(super().target(online, target, bare, key), epsilon)
        return rescaled(losses.td_target(batch.reward, batch.discount, value_tp1), epsilon)


def rescaled(x: jax.Array, epsilon: float) -> jax.Array:
    """Returns h(x)."""
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + epsilon * x


def unrescaled(y: jax.Array, epsilon: float) -> jax.Array:
    """Returns the x for which h(x) = y.

    With u = sqrt(|x| + 1) - 1, it solves e u^2 + (1 + 2 e) u = |y| in a form that subtracts nothing, and so loses no
    digits in float32.
    """
    linear = 1 + 2 * epsilon
    signed_u = 2 * y / (linear + jnp.sqrt(linear**2 + 4 * epsilon * jnp.abs(y)))
    return signed_u * (jnp.abs(signed_u) + 2)
