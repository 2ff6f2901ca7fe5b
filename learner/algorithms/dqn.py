"""DQN, with a switch for each of the additions that make it Rainbow, and Beyond the Rainbow. Ape-X learns alike.

    a'   = argmax_a Q_online(s', a)             with `double_q`, and otherwise by Q_target
    y    = r + d Q_target(s', a')
    loss = mean(w huber(Q(s, a) - y))

With `num_atoms` above 1 the network predicts a distribution Z of the return over a fixed support, and Q is its mean:

    loss = mean(w cross_entropy(project(r + d Z_target(s', a')), Z(s, a)))

With `num_quantiles` above 1 it predicts quantiles Z_k of the return, at fractions tau_k that are evenly spaced, or with
`implicit_quantiles` drawn at random. Q is their mean:

    e_jk = r + d Z_target_j(s', a') - Z_k(s, a)
    loss = mean(w sum_k mean_j |tau_k - 1[e_jk < 0]| huber(e_jk))

With `munchausen`, the policy pi = softmax(Q / T) takes the place of a', and its log-probability joins the reward:

    y    = r + alpha clip(T log pi(a|s), l, 0) + d sum_b pi(b|s') (Q_target(s', b) - T log pi(b|s'))

Quantiles are averaged over pi as Q is, and C51's distributions are mixed. With `double_q`, pi(.|s') is the online
network's.

The priority is |Q(s, a) - y|, or the cross-entropy, or sum_k mean_j |e_jk|. `losses.py` defines the symbols.

- `double_q`: van Hasselt, Guez and Silver, 2016, "Deep Reinforcement Learning with Double Q-learning".
- `dueling`: Wang et al., 2016, "Dueling Network Architectures for Deep Reinforcement Learning".
- `num_atoms` (C51): Bellemare, Dabney and Munos, 2017, "A Distributional Perspective on Reinforcement Learning".
- `noisy`: Fortunato et al., 2018, "Noisy Networks for Exploration".
- Rainbow: Hessel et al., 2018, "Rainbow: Combining Improvements in Deep Reinforcement Learning".
- `num_quantiles` (QR-DQN): Dabney et al., 2018, "Distributional Reinforcement Learning with Quantile Regression".
- `implicit_quantiles`: Dabney et al., 2018, "Implicit Quantile Networks for Distributional Reinforcement Learning".
- `munchausen`: Vieillard, Pietquin and Geist, 2020, "Munchausen Reinforcement Learning".
- Clark et al., 2025, "Beyond The Rainbow: High Performance Deep Reinforcement Learning on a Desktop PC".
- Ape-X: Horgan et al., 2018, "Distributed Prioritized Experience Replay".
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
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
from headrace.learner.networks.quantiles import (
    FractionEmbedding,
    even_fractions,
    quantiles_and_fractions,
    with_fractions,
)
from headrace.learner.types import Observation, PRNGKey, Variables


class QNetwork(nn.Module):
    """Maps observations to Q-values, [batch, actions], or with several atoms to logits, [batch, actions, atoms].

    With several quantiles the output is [batch, actions, 2, quantiles], as `networks/quantiles.py` describes.
    With `dueling`, Q(s, a) = V(s) + A(s, a) - mean_a A(s, a).
    """

    specs: Specs
    settings: DQNSettings

    @nn.compact
    def __call__(self, obs: Observation, training: bool) -> jax.Array:
        settings = self.settings
        features = Encoder(self.specs, settings.model, name="encoder")(obs, training)
        features = Body(self.specs, settings.model, name="body")(features)
        if settings.implicit_quantiles:
            layer_init = LayerInit.of(settings.model, "post_fcnet")
            features, fractions = FractionEmbedding(settings.num_quantiles, layer_init, name="fractions")(features)
            quantiles = self._heads(features).reshape(-1, settings.num_quantiles, self.specs.action.size)
            return with_fractions(quantiles.swapaxes(1, 2), fractions)
        if settings.num_quantiles > 1:
            return with_fractions(self._heads(features), even_fractions(settings.num_quantiles))
        return self._heads(features)

    @nn.nowrap
    def _heads(self, features: jax.Array) -> jax.Array:
        """Returns [rows, actions], or with several outputs for each action [rows, actions, outputs]."""
        settings = self.settings
        per_action = settings.outputs_per_action

        def head(name: str, size: int) -> jax.Array:
            sigma0 = settings.sigma0 if settings.noisy else None
            layer_init = LayerInit.of(settings.model, "post_fcnet")
            outputs = MLP(settings.hiddens, "relu", size * per_action, sigma0, layer_init, name=name)(features)
            return outputs.reshape(-1, size, per_action) if per_action > 1 else outputs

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
        """Returns the outputs as they are, or with several atoms or quantiles the mean of each return distribution."""
        if self.settings.num_quantiles > 1:
            quantiles, _ = quantiles_and_fractions(outputs)
            return quantiles.mean(axis=-1)
        if self.settings.num_atoms > 1:
            return nn.softmax(outputs) @ self.support
        return outputs

    def target(self, online: Variables, target: Variables, batch: TrainBatch, key: PRNGKey | None) -> jax.Array:
        """Returns each transition's target: a value, or the probabilities of the atoms, or quantiles."""
        settings = self.settings
        online_key, target_key = (None, None) if key is None else jax.random.split(key)
        outputs_tp1 = self.network(target, batch.next_obs, noise=target_key)
        selector_tp1 = outputs_tp1
        if settings.double_q:  # the online network selects the action, and the target network values it
            selector_tp1 = self.network(online, batch.next_obs, noise=online_key)
        q_tp1 = self.q_values(selector_tp1)

        if settings.munchausen:
            outputs_t = self.network(online if settings.munchausen_network == "online" else target, batch.obs)
            reward, output_tp1 = self._munchausen_backup(batch, self.q_values(outputs_t), q_tp1, outputs_tp1)
        else:
            action_tp1 = legal_only(q_tp1, batch.next_obs, self.specs).argmax(axis=-1)
            reward = batch.reward
            output_tp1 = select_by_action(outputs_tp1, action_tp1)

        if settings.num_quantiles > 1:
            quantiles_tp1, _ = quantiles_and_fractions(output_tp1)
            return losses.distributional_td_target(reward, batch.discount, quantiles_tp1)
        if settings.num_atoms > 1:
            return losses.categorical_td_target(reward, batch.discount, output_tp1, self.support)
        return losses.td_target(reward, batch.discount, output_tp1)

    def losses(self, output_t: jax.Array, target_t: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each transition's loss and its priority. With several atoms, both are the cross-entropy."""
        if self.settings.num_quantiles > 1:
            return losses.quantile_regression_loss(*quantiles_and_fractions(output_t), target_t)
        assert output_t.shape == target_t.shape, (output_t.shape, target_t.shape)
        if self.settings.num_atoms == 1:
            return super().losses(output_t, target_t)
        cross_entropy = losses.categorical_loss(output_t, target_t)
        return cross_entropy, cross_entropy

    def _munchausen_backup(
        self, batch: TrainBatch, q_t: jax.Array, q_tp1: jax.Array, outputs_tp1: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the reward with Munchausen's two bonuses, and the next outputs averaged over the policy.

        The policy is the softmax of `q_t` at s and of `q_tp1` at s', over the legal actions.
        """
        settings = self.settings
        temperature = settings.munchausen_temperature
        log_probs_t = nn.log_softmax(legal_only(q_t / temperature, batch.obs, self.specs))
        log_probs_tp1 = nn.log_softmax(legal_only(q_tp1 / temperature, batch.next_obs, self.specs))
        reward = losses.munchausen_reward(
            batch.reward,
            batch.discount,
            select_by_action(log_probs_t, batch.action),
            log_probs_tp1,
            alpha=settings.munchausen_alpha,
            temperature=temperature,
            floor=settings.munchausen_clip,
        )
        log_probs_tp1 = jnp.expand_dims(log_probs_tp1, range(2, outputs_tp1.ndim))
        if settings.num_atoms > 1:  # these are the logits of the mixture of the actions' distributions
            return reward, nn.logsumexp(log_probs_tp1 + nn.log_softmax(outputs_tp1), axis=1)
        return reward, (jnp.exp(log_probs_tp1) * outputs_tp1).sum(axis=1)
