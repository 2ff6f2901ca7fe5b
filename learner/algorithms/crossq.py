"""CrossQ: SAC without target networks, which batch renormalisation makes unnecessary.

Bhatt et al., 2024, "CrossQ: Batch Normalization in Deep Reinforcement Learning for Greater Sample Efficiency and
Simplicity".

    Q_i(s, a), Q_i(s', a') = one pass of each critic over both pairs, in training mode       a' ~ pi(s')
    y                      = stop_gradient(r + d (min_i Q_i(s', a') - alpha log pi(a'|s')))
    critic loss            = sum_i mean(w (Q_i(s, a) - y)^2 / 2)

The actor and the temperature learn as in SAC, but once in `policy_delay` updates. `losses.py` defines the symbols.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.sac import CrossQSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses, sac
from headrace.learner.algorithms.actor_critic import huber_threshold, joined_batches
from headrace.learner.algorithms.optimizer import OptimizerFactory
from headrace.learner.algorithms.sac import SAC, CriticLossOutput, first_policy_metrics
from headrace.learner.networks.batch_renorm import RenormalisedBody
from headrace.learner.types import Metrics, OptState, PRNGKey, Variables


class State(NamedTuple):
    """SAC's state without target critics. `*_moments` hold the optimisers' states. The names are checkpoint keys."""

    actor: Variables
    critics: Variables
    target_critics: None
    log_alpha: Variables
    actor_moments: OptState
    critic_moments: OptState
    alpha_moments: OptState
    policy_metrics: Metrics  # from the actor's latest step, to report in the updates that skip the actor


class CrossQ(SAC):
    """SAC with renormalised torsos, no target critics and a delayed actor."""

    Settings = CrossQSettings
    settings: CrossQSettings

    def __init__(
        self, settings: CrossQSettings, specs: Specs, *, make_optimizer: OptimizerFactory | None = None
    ) -> None:
        make_body = partial(
            RenormalisedBody, momentum=settings.batch_norm_momentum, warmup=settings.batch_norm_warmup_updates
        )
        super().__init__(settings, specs, make_body, settings.adam_beta1, make_optimizer=make_optimizer)

    def init(self, key: PRNGKey) -> State:
        sac_state = super().init(key)
        changes = {"target_critics": None, "policy_metrics": first_policy_metrics(sac_state)}
        return State(**sac_state._asdict() | changes)

    def critic_loss(
        self, critics: Variables, state: sac.State, batch: TrainBatch, key_tp1: PRNGKey, key: PRNGKey
    ) -> CriticLossOutput:
        action_tp1, log_prob_tp1 = self.sample(self.actor(state.actor, batch.next_obs), key_tp1)
        # Both halves go through one pass, so that the policy's actions are normalised as the stored ones are.
        joint_obs, joint_action = joined_batches((batch.obs, batch.action), (batch.next_obs, action_tp1))
        joint_q, network_state = self.q_values(critics, joint_obs, joint_action, key)
        q_t, q_tp1 = jnp.split(joint_q, 2, axis=1)
        soft_q_tp1 = losses.soft_q(q_tp1.min(axis=0), self.backup_alpha(state), log_prob_tp1)
        target_t = jax.lax.stop_gradient(losses.td_target(batch.reward, batch.discount, soft_q_tp1))
        td_errors = q_t - target_t
        loss = losses.critic_loss(td_errors, batch.weight, huber_threshold(self.settings))
        priorities = jnp.abs(td_errors).mean(axis=0)
        return loss, (network_state, (priorities, q_t.mean()))
