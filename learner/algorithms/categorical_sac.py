"""What XQC and FlashSAC share: SAC with categorical critics, batch normalisation and projected weights.

    logits_i(s, a)        = the first half of one pass of each critic over (s, a) and (s', a'), in training mode
    target logits(s', a') = the second half of the same pass of each target critic                   a' ~ pi(s')
    atoms of the target   = r + d (z - alpha log pi(a'|s'))
    temperature loss      = alpha (mean(-log pi(b|s)) - target entropy)

`categorical_head.py` has the critics' loss. The learner has divided r by the reward scale (`scale_rewards`).
"""

from functools import partial

import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.categorical_sac import CategoricalSACSettings
from headrace.configs.schema.initializers import STACKS
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms.actor_critic import joined_batches
from headrace.learner.algorithms.categorical_head import CategoricalHead
from headrace.learner.algorithms.distributional_sac import DistributionalSAC
from headrace.learner.algorithms.optimizer import OptimizerFactory
from headrace.learner.algorithms.projection import ProjectedAdam
from headrace.learner.algorithms.sac import CriticLossOutput, State
from headrace.learner.networks.layers import ModuleFactory, Network
from headrace.learner.types import PRNGKey, Variables

ADAM_EPS = 1e-8
LOG_STD_MIN = -10.0
_ORTHOGONAL_KERNELS = {f"{stack}_kernel": {"name": "orthogonal", "gain": 1.0} for stack in STACKS if stack != "conv"}


class CategoricalSAC(DistributionalSAC):
    """The base of XQC and FlashSAC, each of which brings its torso and its way to train the actor."""

    settings: CategoricalSACSettings
    log_std_min = LOG_STD_MIN
    projects_norm_layers = False

    def __init__(
        self,
        settings: CategoricalSACSettings,
        specs: Specs,
        make_body: ModuleFactory,
        *,
        make_optimizer: OptimizerFactory | None = None,
    ) -> None:
        model = settings.model.model_copy(update={"initializers": _ORTHOGONAL_KERNELS | settings.model.initializers})
        settings = settings.model_copy(update={"model": model})
        projected_adam = partial(ProjectedAdam, eps=ADAM_EPS, settings=settings, norm_layers=self.projects_norm_layers)
        super().__init__(settings, specs, make_body, make_optimizer=make_optimizer or projected_adam)
        # These take (s, a) and (s', a') as one batch, and compute the logits of only one of the two.
        self._critics_t = Network(self.critics.module.clone(half=0))
        self._critics_tp1 = Network(self.critics.module.clone(half=1))

    @property
    def critic_head(self) -> CategoricalHead:
        return CategoricalHead(self.settings.num_atoms, self.settings.v_min, self.settings.v_max)

    def critic_loss(
        self, critics: Variables, state: State, batch: TrainBatch, key_tp1: PRNGKey, key: PRNGKey
    ) -> CriticLossOutput:
        action_tp1, log_prob_tp1 = self.sample(self.actor(state.actor, batch.next_obs), key_tp1)
        joint = joined_batches((batch.obs, batch.action), (batch.next_obs, action_tp1))
        outputs_tp1, _ = self._critics_tp1.train(state.target_critics, *joint, key=key)
        target = self.critic_head.target(outputs_tp1, self.backup(state, batch, log_prob_tp1))
        outputs_t, network_state = self._critics_t.train(critics, *joint, key=key)
        loss, priorities, q_mean = self.critic_head.loss(outputs_t, target, batch.weight)
        return loss, (network_state, (priorities, q_mean))

    def temperature_loss(self, log_alpha: jax.Array, excess_entropy: jax.Array) -> jax.Array:
        return jnp.exp(log_alpha) * excess_entropy
