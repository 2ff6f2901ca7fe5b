"""Behaviour cloning (BC): supervised learning of the logged actions. It never reads a reward.

Pomerleau, 1988, "ALVINN: An Autonomous Land Vehicle in a Neural Network".

    continuous actions:  loss = mean(w |tanh(f(s)) - a|^2) / D,  for actions of D dimensions
    discrete actions:    loss = -mean(w log softmax(f(s))_a)

A transition's priority is its own loss. `losses.py` defines the symbols.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.offline import BCSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses, offline_losses
from headrace.learner.algorithms.actor_critic import ADAM_EPS
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.discrete_actions import legal_only, select_by_action
from headrace.learner.algorithms.optimizer import Adam, LossOutput
from headrace.learner.networks.actor_critic import Actor
from headrace.learner.networks.encoders import blank_observation
from headrace.learner.networks.layers import Network
from headrace.learner.types import Metrics, Observation, OptState, PRNGKey, Variables


class State(NamedTuple):
    """What learning changes. `moments` holds the optimiser's state. The field names are keys in checkpoints."""

    actor: Variables
    moments: OptState


class BC:
    """Regresses on continuous actions, and classifies discrete ones."""

    Settings: Any = BCSettings  # Any, so that type checkers accept `class Settings(BC.Settings)`

    def __init__(self, settings: BCSettings, specs: Specs) -> None:
        self.settings = settings
        self.specs = specs
        self.actor = Network(Actor(specs, settings.model, specs.action.size))
        self.optimizer = Adam(settings.lr, ADAM_EPS, settings)

    def init(self, key: PRNGKey) -> State:
        actor = self.actor.init(key, blank_observation(self.specs, self.settings.frame_stack))
        return State(actor=actor, moments=self.optimizer.init(actor))

    def weights(self, state: State) -> Variables:
        return state.actor

    def act(self, weights: Variables, obs: Observation, key: PRNGKey | None) -> jax.Array:
        """Returns the predicted actions. With a key, discrete ones are sampled from the predicted distribution."""
        outputs = self.actor(weights, obs)
        if not self.specs.action.discrete:
            return jnp.tanh(outputs)
        logits = legal_only(outputs, obs, self.specs)
        return logits.argmax(axis=-1) if key is None else jax.random.categorical(key, logits)

    def update(self, state: State, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        """Takes a gradient step towards the logged actions."""

        def loss_of(actor: Variables) -> LossOutput[jax.Array]:
            outputs, network_state = self.actor.train(actor, batch.obs, key=key)
            transition_losses = self._losses(outputs, batch)
            return losses.weighted_mean(transition_losses, batch.weight), (network_state, transition_losses)

        actor, opt_state, loss, priorities = self.optimizer.minimise(loss_of, state.actor, state.moments, clock)
        return State(actor, opt_state), priorities, {"loss": loss}

    def priorities(self, weights: Variables, batch: TrainBatch) -> jax.Array:
        return self._losses(self.actor(weights, batch.obs), batch)

    def _losses(self, outputs: jax.Array, batch: TrainBatch) -> jax.Array:
        if self.specs.action.discrete:
            return -select_by_action(nn.log_softmax(legal_only(outputs, batch.obs, self.specs)), batch.action)
        return offline_losses.squared_distance(jnp.tanh(outputs), batch.action) / self.specs.action.size
