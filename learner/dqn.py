"""DQN, with double Q-learning and dueling heads. Ape-X learns in the same way."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from headrace.configs.schema import DQNSettings
from headrace.learner.algorithm import Adam, Clock, Metrics, Observation, sync_target
from headrace.learner.networks import MLP, Trunk, blank_observation
from headrace.messages import Batch
from headrace.specs import Specs


class QNetwork(nn.Module):
    specs: Specs
    settings: DQNSettings

    @nn.compact
    def __call__(self, obs: Observation) -> jax.Array:
        features = Trunk(self.specs.leaves, self.settings.model, name="trunk")(obs)
        advantage = MLP(self.settings.hiddens, "relu", self.specs.action.size, name="advantage")(features)
        if not self.settings.dueling:
            return advantage
        value = MLP(self.settings.hiddens, "relu", 1, name="value")(features)
        return value + advantage - advantage.mean(axis=-1, keepdims=True)


class State(NamedTuple):
    online: Any
    target: Any
    moments: Any


class DQN:
    def __init__(self, settings: DQNSettings, specs: Specs) -> None:
        self.settings = settings
        self.specs = specs
        self.network = QNetwork(specs, settings)
        self.optimizer = Adam(settings.lr, settings.adam_epsilon, settings.grad_clip)

    def init(self, key: jax.Array) -> State:
        online = self.network.init(key, blank_observation(self.specs.leaves, self.settings.frame_stack))
        return State(online, online, self.optimizer.init(online))

    def weights(self, state: State) -> Any:
        return state.online

    def q_values(self, params: Any, obs: Observation) -> Any:
        return self.network.apply(params, obs)

    def act(self, weights: Any, obs: Observation, key: jax.Array | None) -> jax.Array:
        return self.q_values(weights, obs).argmax(axis=-1)

    def priorities(self, weights: Any, batch: Batch) -> jax.Array:
        # Runners hold no target network, so the online one stands in for it.
        return jnp.abs(_pick(self.q_values(weights, batch.obs), batch.action) - self._target(weights, weights, batch))

    def update(self, state: State, batch: Batch, key: jax.Array, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        settings = self.settings
        target_t = self._target(state.online, state.target, batch)

        def loss_of(online: Any) -> tuple[jax.Array, jax.Array]:
            q_t = _pick(self.q_values(online, batch.obs), batch.action)
            error = q_t - target_t
            losses = optax.huber_loss(error) if settings.td_error_loss_fn == "huber" else jnp.square(error)
            return jnp.mean(batch.weight * losses), q_t

        (loss, q_t), grads = jax.value_and_grad(loss_of, has_aux=True)(state.online)
        online, moments = self.optimizer.step(state.online, grads, state.moments, clock)
        target = sync_target(state.target, online, clock, settings.updates_per_target_sync, settings.tau)
        return State(online, target, moments), jnp.abs(q_t - target_t), {"loss": loss, "q_mean": q_t.mean()}

    def _target(self, online: Any, target: Any, batch: Batch) -> jax.Array:
        q_tp1 = self.q_values(target, batch.next_obs)
        if self.settings.double_q:
            value_tp1 = _pick(q_tp1, self.q_values(online, batch.next_obs).argmax(axis=-1))
        else:
            value_tp1 = q_tp1.max(axis=-1)
        return batch.reward + batch.discount * value_tp1


def _pick(q: jax.Array, actions: jax.Array) -> jax.Array:
    assert actions.shape == q.shape[:1], (actions.shape, q.shape)
    # A masked sum fuses with its neighbours, where a gather would need a scatter for its gradient.
    return jnp.where(actions[:, None] == jnp.arange(q.shape[-1]), q, 0.0).sum(axis=-1)
