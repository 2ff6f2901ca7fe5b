"""DQN, with a switch for each of the additions that make it Rainbow. Ape-X learns in the same way.

    a'   = argmax_a Q_online(s', a)             with `double_q`, and otherwise by Q_target
    y    = r + d Q_target(s', a')
    loss = mean(w huber(Q(s, a) - y))

With `num_atoms` above 1 the network predicts a distribution Z of the return over a fixed support, and Q is its mean:

    loss = mean(w cross_entropy(project(r + d Z_target(s', a')), Z(s, a)))

The priority is then the cross-entropy, and otherwise |Q(s, a) - y|. `losses.py` defines the symbols.

- `double_q`: van Hasselt, Guez and Silver, 2016, "Deep Reinforcement Learning with Double Q-learning".
- `dueling`: Wang et al., 2016, "Dueling Network Architectures for Deep Reinforcement Learning".
- `num_atoms` (C51): Bellemare, Dabney and Munos, 2017, "A Distributional Perspective on Reinforcement Learning".
- `noisy`: Fortunato et al., 2018, "Noisy Networks for Exploration".
- Rainbow: Hessel et al., 2018, "Rainbow: Combining Improvements in Deep Reinforcement Learning".
- Ape-X: Horgan et al., 2018, "Distributed Prioritized Experience Replay".
"""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

from headrace.configs.schema.algorithms.q_learning import DQNSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses
from headrace.learner.algorithms.discrete_actions import legal_only, select_by_action
from headrace.learner.algorithms.simple_q import SimpleQ
from headrace.learner.networks.encoders import Body, Encoder
from headrace.learner.networks.initializers import LayerInit
from headrace.learner.networks.layers import MLP
from headrace.learner.types import Observation, PRNGKey, Variables


class QNetwork(nn.Module):
    """Maps observations to Q-values, [batch, actions], or with several atoms to logits, [batch, actions, atoms].

    With `dueling`, Q(s, a) = V(s) + A(s, a) - mean_a A(s, a).
    """

    specs: Specs
    settings: DQNSettings

    @nn.compact
    def __call__(self, obs: Observation, training: bool) -> jax.Array:
        settings = self.settings
        features = Encoder(self.specs, settings.model, name="encoder")(obs, training)
        features = Body(self.specs, settings.model, name="body")(features)

        def head(name: str, size: int) -> jax.Array:
            sigma0 = settings.sigma0 if settings.noisy else None
            layer_init = LayerInit.of(settings.model, "post_fcnet")
            outputs = MLP(settings.hiddens, "relu", size * settings.num_atoms, sigma0, layer_init, name=name)(features)
            return outputs.reshape(-1, size, settings.num_atoms) if settings.num_atoms > 1 else outputs

        advantage = head("advantage", self.specs.action.size)
        if not settings.dueling:
            return advantage
        return head("value", 1) + advantage - advantage.mean(axis=1, keepdims=True)


class DQN(SimpleQ):
    """SimpleQ's update with DQN's network, target and loss."""

    Settings: Any = DQNSettings  # Any, so that type checkers accept `class Settings(DQN.Settings)`
    module = QNetwork
    settings: DQNSettings

    @property
    def support(self) -> np.ndarray:
        """The returns that the atoms stand for, evenly spaced from `v_min` to `v_max`."""
        return np.linspace(self.settings.v_min, self.settings.v_max, self.settings.num_atoms, dtype=np.float32)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        """Returns the outputs as they are, or with several atoms the mean of each return distribution."""
        if self.settings.num_atoms == 1:
            return outputs
        return nn.softmax(outputs) @ self.support

    def target(self, online: Variables, target: Variables, batch: TrainBatch, key: PRNGKey | None) -> jax.Array:
        """Returns each transition's target value, or with several atoms its target distribution."""
        online_key, target_key = (None, None) if key is None else jax.random.split(key)
        outputs_tp1 = self.network(target, batch.next_obs, noise=target_key)
        selector_tp1 = outputs_tp1
        if self.settings.double_q:  # the online network selects the action, and the target network values it
            selector_tp1 = self.network(online, batch.next_obs, noise=online_key)
        action_tp1 = legal_only(self.q_values(selector_tp1), batch.next_obs, self.specs).argmax(axis=-1)
        output_tp1 = select_by_action(outputs_tp1, action_tp1)
        if self.settings.num_atoms == 1:
            return losses.td_target(batch.reward, batch.discount, output_tp1)
        return losses.categorical_td_target(batch.reward, batch.discount, output_tp1, self.support)

    def losses(self, output_t: jax.Array, target_t: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each transition's loss and its priority. With several atoms, both are the cross-entropy."""
        assert output_t.shape == target_t.shape, (output_t.shape, target_t.shape)
        if self.settings.num_atoms == 1:
            return super().losses(output_t, target_t)
        cross_entropy = losses.categorical_loss(output_t, target_t)
        return cross_entropy, cross_entropy
