"""TD3+BC: TD3 whose actor also imitates the logged actions, with a switch for each change that makes it ReBRAC.

TD3+BC: Fujimoto and Gu, 2021, "A Minimalist Approach to Offline Reinforcement Learning".
ReBRAC: Tarasov et al., 2023, "Revisiting the Minimalist Approach to Offline Reinforcement Learning".

    actor loss = mean(|mu(s) - a|^2) / D - alpha mean(Q_1(s, mu(s))) / mean|Q_1|       D is the action's dimensions

With `actor_bc_coef` b1 and `critic_bc_coef` b2, where Q is the lower critic's value and b the logged next action:

    actor loss = b1 mean(|mu(s) - a|^2) - mean(Q(s, mu(s))) / mean|Q|
    y          = r + d (Q_target(s', a') - b2 |a' - b|^2)

The divisors get no gradient. The rest is as in `ddpg.py`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.offline import TD3BCSettings
from headrace.core.messages import TrainBatch
from headrace.core.next_action import HAS_NEXT_ACTION, NEXT_ACTION, next_action_fields
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses, offline_losses
from headrace.learner.algorithms.ddpg import DDPG
from headrace.learner.algorithms.optimizer import OptimizerFactory
from headrace.learner.networks.encoders import Body
from headrace.learner.networks.initializers import LayerInit
from headrace.learner.networks.layers import MLP
from headrace.learner.types import PRNGKey, Variables


class NormalisedCriticBody(Body):
    """A torso with layer normalisation after each activation if it is a critic's. The actor's has none."""

    @nn.compact
    def __call__(self, features: jax.Array, action: jax.Array | None = None, training: bool = False) -> jax.Array:
        if action is None:
            return super().__call__(features, action, training)
        features = jnp.concatenate([features, action], axis=-1)
        for stack in self.stacks(action):
            layer_init = LayerInit.of(self.settings, stack.name)
            for index, width in enumerate(stack.widths):
                features = MLP([width], stack.activation, layer_init=layer_init, name=f"{stack.name}{index}")(features)
                features = nn.LayerNorm(name=f"{stack.name}{index}_norm")(features)
        return features


class TD3BC(DDPG):
    """TD3 with its own loss for the actor, and with ReBRAC's penalty in the target."""

    Settings = TD3BCSettings
    settings: TD3BCSettings

    def __init__(
        self, settings: TD3BCSettings, specs: Specs, *, make_optimizer: OptimizerFactory | None = None
    ) -> None:
        make_body = NormalisedCriticBody if settings.critic_layer_norm else Body
        super().__init__(settings, specs, make_body, make_optimizer=make_optimizer)
        if settings.needs_next_action:
            self.extra_fields = getattr(self, "extra_fields", {}) | next_action_fields(specs)

    def policy_loss(self, actor: Variables, critics: Variables, batch: TrainBatch, action_t: jax.Array) -> jax.Array:
        settings = self.settings
        q_t = self.critics(critics, batch.obs, action_t)[..., 0]
        distance = offline_losses.squared_distance(action_t, batch.action).mean()
        if settings.actor_bc_coef is None:
            loss = distance / self.specs.action.size - settings.alpha * offline_losses.normalised_q(q_t[0])
        else:
            loss = settings.actor_bc_coef * distance - offline_losses.normalised_q(q_t.min(axis=0))
        return loss + self.decay(actor)

    def target(self, actor: Variables, critics: Variables, batch: TrainBatch, key: PRNGKey | None) -> jax.Array:
        """Returns TD3's target, less the penalty. An episode's last step has no next action, and so no penalty."""
        if not self.settings.needs_next_action:
            return super().target(actor, critics, batch, key)
        action_tp1 = self.target_action(actor, batch, key)
        distance = offline_losses.squared_distance(action_tp1, batch.extras[NEXT_ACTION])
        penalty = self.settings.critic_bc_coef * batch.extras[HAS_NEXT_ACTION] * distance
        q_tp1 = self.critics(critics, batch.next_obs, action_tp1)[..., 0]
        return losses.clipped_double_q_target(batch.reward, batch.discount, q_tp1 - penalty)
