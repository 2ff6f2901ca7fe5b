"""Conservative Q-learning (CQL) for discrete actions, where the soft maximum over actions is exact.

Kumar et al., 2020, "Conservative Q-Learning for Offline Reinforcement Learning".

    a'    = argmax_a min_i Q_i(s', a)
    y     = r + d min_i Q_target_i(s', a')
    gap_i = mean(w (T logsumexp_b(Q_i(s, b) / T) - Q_i(s, a)))          over the legal actions b
    loss  = sum_i mean(w (Q_i(s, a) - y)^2 / 2) + penalty

`conservative.py` turns the gaps into the penalty. There is no actor: the policy takes the action with the highest
min_i Q_i, and explores by sampling from softmax(Q / T). `losses.py` defines the symbols.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from headrace.configs.networks.shapes import with_model
from headrace.configs.schema.algorithms.offline import CQLSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses
from headrace.learner.algorithms.actor_critic import PolicyWeights, adam_factory, critic_body
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.conservative import ConservativeStep
from headrace.learner.algorithms.discrete_actions import legal_only, select_by_action
from headrace.learner.networks.actor_critic import Critics
from headrace.learner.networks.encoders import blank_observation
from headrace.learner.networks.layers import Network
from headrace.learner.types import Metrics, NetworkState, Observation, OptState, PRNGKey, Variables


class State(NamedTuple):
    """What learning changes. `*_moments` hold the optimisers' states. The field names are keys in checkpoints."""

    critics: Variables
    target_critics: Variables
    critic_moments: OptState
    log_multiplier: Variables | None
    multiplier_moments: OptState | None


class DiscreteCQL:
    """Double Q-learning with the conservative penalty."""

    critics_field = "critics"

    def __init__(self, settings: CQLSettings, specs: Specs) -> None:
        self.settings = settings
        self.specs = specs
        model = with_model(settings.q_model_config, settings)
        make_body = critic_body(settings)
        self.critics = Network(
            Critics(specs, model, settings.critic_count, specs.action.size, make_body, settings.critic_obs_keys)
        )
        make_optimizer = adam_factory(settings)
        self.critic_optimizer = make_optimizer(settings.critic_lr)
        self.conservative_step = ConservativeStep(settings, specs, self.critic_optimizer, make_optimizer)

    def init(self, key: PRNGKey) -> State:
        critics = self.critics.init(key, blank_observation(self.specs, self.settings.frame_stack), None)
        return State(critics, critics, self.critic_optimizer.init(critics), *self.conservative_step.init())

    def weights(self, state: State) -> PolicyWeights:
        return {"critics": state.critics}

    def act(self, weights: PolicyWeights, obs: Observation, key: PRNGKey | None) -> jax.Array:
        """Returns the best legal actions, or with a key samples them from the softmax of the Q-values."""
        q = self.action_values(weights["critics"], obs, None)
        if key is None:
            return legal_only(q, obs, self.specs).argmax(axis=-1)
        return jax.random.categorical(key, legal_only(q / self.settings.temperature, obs, self.specs))

    def update(self, state: State, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        """Takes a gradient step on the critics and the multiplier, and updates the target critics."""
        target_t = self.target(state.critics, state.target_critics, batch)

        def value_actions(critics: Variables) -> tuple[jax.Array, jax.Array, NetworkState]:
            outputs, network_state = self.critics.train(critics, batch.obs, None, key=key)
            q_t = jnp.stack([select_by_action(q, batch.action) for q in outputs])
            return q_t, legal_only(outputs, batch.obs, self.specs), network_state

        return self.conservative_step.take(value_actions, target_t, state, batch, clock)

    def priorities(self, weights: PolicyWeights, batch: TrainBatch) -> jax.Array:
        """Returns priorities with the online critics in both roles, since env runners hold no target networks."""
        critics = weights["critics"]
        q_t = select_by_action(self.action_values(critics, batch.obs, None), batch.action)
        return jnp.abs(q_t - self.target(critics, critics, batch))

    def action_values(self, critics: Variables, obs: Observation, action: None) -> jax.Array:
        """Returns the lowest of the critics' Q-values for every action, [batch, actions]."""
        return self.critics(critics, obs, None).min(axis=0)

    def target(self, critics: Variables, target_critics: Variables, batch: TrainBatch) -> jax.Array:
        """Returns each transition's target. The online critics choose the next action, and their targets value it."""
        action_tp1 = self.act({"critics": critics}, batch.next_obs, None)
        q_tp1 = select_by_action(self.action_values(target_critics, batch.next_obs, None), action_tp1)
        return losses.td_target(batch.reward, batch.discount, q_tp1)
