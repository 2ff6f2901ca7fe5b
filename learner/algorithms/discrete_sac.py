"""Soft actor-critic for discrete actions, where expectations over the policy are exact sums and not samples.

Christodoulou, 2019, "Soft Actor-Critic for Discrete Action Settings".

    V(s) = sum_a pi(a|s) min_i Q_i(s, a)
    H(s) = -sum_a pi(a|s) log pi(a|s)

With these in place of the sampled estimates, the target and the three losses are those of `sac.py`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.learner.algorithms.actor_critic import PolicyWeights, dropout_key
from headrace.learner.algorithms.discrete_actions import legal_actions, legal_only, select_by_action
from headrace.learner.algorithms.sac import SAC, CombineCritics
from headrace.learner.networks.layers import apply_network
from headrace.learner.types import NetworkState, Observation, PRNGKey, Variables

# The default target entropy, as a fraction of the entropy of a uniform policy.
TARGET_ENTROPY_FRACTION = 0.98


class DiscreteSAC(SAC):
    """SAC whose actor outputs a logit for each action, and whose critics output a Q-value for each."""

    def sizes(self) -> tuple[int, int, int]:
        _, num_critics, _ = super().sizes()
        num_actions = self.specs.action.size
        return num_actions, num_critics, num_actions

    def act(self, weights: PolicyWeights, obs: Observation, key: PRNGKey | None) -> jax.Array:
        """Returns legal actions sampled from the policy, or without a key the most probable ones."""
        logits = legal_only(self.actor(weights["actor"], obs), obs, self.specs)
        return logits.argmax(axis=-1) if key is None else jax.random.categorical(key, logits)

    def action_values(self, critics: Variables, obs: Observation, action: jax.Array | None) -> jax.Array:
        """Returns the lowest of the critics' Q-values for every action, [batch, actions]."""
        return self.critics(critics, obs, None).min(axis=0)

    def q_values(
        self, critics: Variables, obs: Observation, action: jax.Array, key: PRNGKey | None = None
    ) -> tuple[jax.Array, NetworkState]:
        outputs, network_state = apply_network(self.critics, critics, obs, None, training_key=key)
        return jnp.stack([select_by_action(q, action) for q in outputs]), network_state

    def combined_value_and_entropy(
        self, policy: jax.Array, critics: Variables, obs: Observation, key: PRNGKey, combine: CombineCritics
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the policy's expected Q-value and its entropy, both exact."""
        log_probs = nn.log_softmax(legal_only(policy, obs, self.specs))
        probs = jnp.exp(log_probs)
        q, _ = apply_network(self.critics, critics, obs, None, training_key=dropout_key(self.settings, key))
        value = (probs * combine(q)).sum(axis=-1)
        entropy = -(probs * jnp.where(probs > 0, log_probs, 0)).sum(axis=-1)
        return value, entropy

    def target_entropy(self, obs: Observation) -> jax.Array | float:
        """Returns the entropy to steer towards: by default, nearly that of a uniform choice among the legal actions."""
        if isinstance(self.settings.target_entropy, float):
            return self.settings.target_entropy
        num_legal = legal_actions(obs, self.specs).sum(axis=-1)
        return TARGET_ENTROPY_FRACTION * jnp.log(num_legal).mean()
