"""SimpleQ: Q-learning with a target network, and none of the later additions that `dqn.py` makes.

Mnih et al., 2015, "Human-level control through deep reinforcement learning".

    y    = r + d max_a Q_target(s', a)
    loss = mean(w huber(Q(s, a) - y))

`td_error_loss_fn: mse` squares the error instead. A transition's priority is |Q(s, a) - y|. `losses.py` defines the
symbols.
"""

from typing import NamedTuple

import flax.linen as nn
import jax

from headrace.configs.schema.algorithms.q_learning import QSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.discrete_actions import legal_only, select_by_action
from headrace.learner.algorithms.optimizer import Adam, LossOutput, sync_target
from headrace.learner.networks.encoders import Body, Encoder, blank_observation
from headrace.learner.networks.layers import ModuleFactory, Network, output_layer
from headrace.learner.types import Metrics, Observation, OptState, PRNGKey, Variables


class SimpleQNetwork(nn.Module):
    """Maps observations to Q-values, [batch, actions], through an encoder, a body and a linear head."""

    specs: Specs
    settings: QSettings

    @nn.compact
    def __call__(self, obs: Observation, training: bool) -> jax.Array:
        features = Encoder(self.specs, self.settings.model, name="encoder")(obs, training)
        features = Body(self.specs, self.settings.model, name="body")(features)
        return output_layer(self.settings.model, self.specs.action.size, name="head")(features)


class State(NamedTuple):
    """What learning changes. `moments` holds the optimiser's state. The field names are keys in checkpoints."""

    online: Variables
    target: Variables
    moments: OptState


class SimpleQ:
    """Q-learning with a target network. A subclass can replace `module`, `q_values`, `target` and `losses`."""

    module: ModuleFactory = SimpleQNetwork

    def __init__(self, settings: QSettings, specs: Specs) -> None:
        self.settings = settings
        self.specs = specs
        self.network = Network(self.module(specs, settings))
        self.optimizer = Adam(settings.lr, settings.adam_epsilon, settings)

    def init(self, key: PRNGKey) -> State:
        online = self.network.init(key, blank_observation(self.specs, self.settings.frame_stack))
        return State(online=online, target=online, moments=self.optimizer.init(online))

    def weights(self, state: State) -> Variables:
        return state.online

    def act(self, weights: Variables, obs: Observation, key: PRNGKey | None) -> jax.Array:
        """Returns the best legal actions, or with SoftQ exploration samples them. The env runner applies epsilon."""
        q = self.q_values(self.network(weights, obs, noise=key))
        exploration = self.settings.exploration_config
        if key is not None and exploration.type == "SoftQ":
            return jax.random.categorical(key, legal_only(q / exploration.temperature, obs, self.specs))
        return legal_only(q, obs, self.specs).argmax(axis=-1)

    def update(self, state: State, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        """Takes a gradient step on the online network, and updates the target network if that is due."""
        key_t, key_tp1 = jax.random.split(key)
        target_t = self.target(state.online, state.target, batch, key_tp1)

        def loss_of(online: Variables) -> LossOutput[tuple[jax.Array, jax.Array]]:
            outputs, network_state = self.network.train(online, batch.obs, key=key_t)
            output_t = select_by_action(outputs, batch.action)
            transition_losses, priorities = self.losses(output_t, target_t)
            loss = losses.weighted_mean(transition_losses, batch.weight)
            return loss, (network_state, (priorities, self.q_values(output_t).mean()))

        online, opt_state, loss, (priorities, q_mean) = self.optimizer.minimise(
            loss_of, state.online, state.moments, clock
        )
        target = sync_target(state.target, online, clock, self.settings)
        return State(online, target, opt_state), priorities, {"loss": loss, "q_mean": q_mean}

    def priorities(self, weights: Variables, batch: TrainBatch) -> jax.Array:
        """Returns priorities with the online network in both roles, since env runners hold no target network."""
        output_t = select_by_action(self.network(weights, batch.obs), batch.action)
        _, priorities = self.losses(output_t, self.target(weights, weights, batch, None))
        return priorities

    def action_values(self, weights: Variables, obs: Observation, action: None) -> jax.Array:
        """Returns the Q-value of every action, [batch, actions], without the noise of noisy layers."""
        return self.q_values(self.network(weights, obs))

    def q_values(self, outputs: jax.Array) -> jax.Array:
        """Returns the Q-values that the network's outputs stand for. Here the outputs are the Q-values."""
        return outputs

    def target(self, online: Variables, target: Variables, batch: TrainBatch, key: PRNGKey | None) -> jax.Array:
        """Returns each transition's target, which bootstraps from the best legal next action."""
        q_tp1 = legal_only(self.network(target, batch.next_obs), batch.next_obs, self.specs)
        return losses.q_learning_target(batch.reward, batch.discount, q_tp1)

    def losses(self, output_t: jax.Array, target_t: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each transition's loss and its priority, from the network's output for the action taken."""
        return losses.q_learning_loss(output_t, target_t, huber=self.settings.td_error_loss_fn == "huber")
