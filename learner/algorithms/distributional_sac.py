"""SAC whose critics predict a distribution of the return. A critic head, given as a part, says in what form."""

from collections.abc import Callable
from typing import Protocol

import jax

from headrace.core.messages import TrainBatch
from headrace.learner.algorithms import losses
from headrace.learner.algorithms.actor_critic import dropout_key
from headrace.learner.algorithms.sac import SAC, CriticLossOutput, State
from headrace.learner.networks.layers import apply_network
from headrace.learner.types import NetworkState, Observation, PRNGKey, PyTree, Variables


class CriticHead(Protocol):
    """Says what the critics' outputs mean, and how they learn. `outputs` is always [critics, batch, num_outputs].

    A head has no weights, and knows nothing of the actor or the temperature.
    """

    @property
    def num_outputs(self) -> int:
        """The width of each critic's last layer."""

    def q_values(self, outputs: jax.Array) -> jax.Array:
        """Returns the mean of each distribution, [critics, batch]."""

    def policy_value(self, outputs: jax.Array) -> jax.Array:
        """Returns the value that the actor maximises, [batch], from all the critics together."""

    def target(self, outputs_tp1: jax.Array, backup: Callable[[jax.Array], jax.Array]) -> PyTree:
        """Returns the target distribution. `backup` applies the Bellman equation to atoms of shape [batch, n]."""

    def loss(self, outputs_t: jax.Array, target: PyTree, weight: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the batch's loss, each transition's priority and the mean Q-value."""


class DistributionalSAC(SAC):
    """Runs SAC's networks, and leaves the critics' target and loss to the `critic_head` that a subclass provides."""

    @property
    def critic_head(self) -> CriticHead:
        raise NotImplementedError(f"{type(self).__name__} must define critic_head.")

    def sizes(self) -> tuple[int, int, int]:
        actor_outputs, num_critics, _ = super().sizes()
        return actor_outputs, num_critics, self.critic_head.num_outputs

    def critic_loss(
        self, critics: Variables, state: State, batch: TrainBatch, key_tp1: PRNGKey, key: PRNGKey
    ) -> CriticLossOutput:
        action_tp1, log_prob_tp1 = self.sample(self.actor(state.actor, batch.next_obs), key_tp1)
        outputs_tp1 = self._outputs(state.target_critics, batch.next_obs, action_tp1, key_tp1)
        target = self.critic_head.target(outputs_tp1, self.backup(state, batch, log_prob_tp1))
        outputs_t, network_state = self.critics.train(critics, batch.obs, batch.action, key=key)
        loss, priorities, q_mean = self.critic_head.loss(outputs_t, target, batch.weight)
        return loss, (network_state, (priorities, q_mean))

    def backup(self, state: State, batch: TrainBatch, log_prob_tp1: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """Returns the function that applies the soft Bellman equation to atoms of the next return, [batch, n]."""

        def backed_up(atoms_tp1: jax.Array) -> jax.Array:
            soft_atoms_tp1 = losses.soft_q(atoms_tp1, self.backup_alpha(state), log_prob_tp1[:, None])
            return losses.distributional_td_target(batch.reward, batch.discount, soft_atoms_tp1)

        return backed_up

    def action_values(self, critics: Variables, obs: Observation, action: jax.Array) -> jax.Array:
        """Returns the value that the actor maximises, [batch]."""
        return self.critic_head.policy_value(self.critics(critics, obs, action))

    def q_values(
        self, critics: Variables, obs: Observation, action: jax.Array, key: PRNGKey | None = None
    ) -> tuple[jax.Array, NetworkState]:
        outputs, network_state = apply_network(self.critics, critics, obs, action, training_key=key)
        return self.critic_head.q_values(outputs), network_state

    def value_and_entropy(
        self, policy: jax.Array, critics: Variables, obs: Observation, key: PRNGKey
    ) -> tuple[jax.Array, jax.Array]:
        action, log_prob = self.sample(policy, key)
        return self.critic_head.policy_value(self._outputs(critics, obs, action, key)), -log_prob

    def _outputs(self, critics: Variables, obs: Observation, action: jax.Array, key: PRNGKey) -> jax.Array:
        """Returns the critics' outputs outside their own loss, with dropout if they have any."""
        outputs, _ = apply_network(self.critics, critics, obs, action, training_key=dropout_key(self.settings, key))
        return outputs
