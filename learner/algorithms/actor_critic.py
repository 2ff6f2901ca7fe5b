"""What the SAC and DDPG families share: their default parts, the shared encoder, and the published weights."""

from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.actor_critic import ActorCriticSettings
from headrace.learner.algorithms.optimizer import Adam, OptimizerFactory
from headrace.learner.networks.encoders import Body
from headrace.learner.networks.layers import ModuleFactory
from headrace.learner.networks.torsos import RegularisedBody
from headrace.learner.types import PRNGKey, PyTree, Variables

ADAM_EPS = 1e-7
# These are folded into the key of the next actions, to make keys for other uses.
_DROPOUT_KEY_INDEX = 1
_SUBSET_KEY_INDEX = 2

# What env runners get: the variables of the "actor", and of the "critics" too if the runners compute priorities.
PolicyWeights: TypeAlias = dict[str, Variables]


def adam_factory(settings: ActorCriticSettings, beta1: float = 0.9) -> OptimizerFactory:
    """Returns the factory of the optimisers that an actor-critic uses unless it is given another."""
    return partial(Adam, eps=ADAM_EPS, settings=settings, beta1=beta1)


def critic_body(settings: ActorCriticSettings, make_body: ModuleFactory = Body) -> ModuleFactory:
    """Returns the critics' torso. The plain one gains the config's layer normalisation and dropout."""
    if make_body is Body and (settings.critic_layer_norm or settings.critic_dropout):
        return partial(RegularisedBody, layer_norm=settings.critic_layer_norm, dropout=settings.critic_dropout)
    return make_body


def dropout_key(settings: ActorCriticSettings, key: PRNGKey | None) -> PRNGKey | None:
    """Returns a key with which critics run in training mode outside their own loss, if they have dropout."""
    return jax.random.fold_in(key, _DROPOUT_KEY_INDEX) if settings.critic_dropout and key is not None else None


def target_subset(q: jax.Array, settings: ActorCriticSettings, key: PRNGKey | None) -> jax.Array:
    """Returns the rows of `q`, [critics, ...], of `num_target_critics` different critics, or else all of them."""
    if settings.num_target_critics is None or key is None:
        return q
    subset_key = jax.random.fold_in(key, _SUBSET_KEY_INDEX)
    return jax.random.choice(subset_key, q, (settings.num_target_critics,), replace=False)


def joined_batches(first: PyTree, second: PyTree) -> PyTree:
    """Returns one batch of twice the size, so that batch normalisation treats both halves alike."""
    return jax.tree.map(lambda *halves: jnp.concatenate(halves), first, second)


def huber_threshold(settings: ActorCriticSettings) -> float | None:
    """Returns the threshold of the critics' Huber loss, or None if they minimise the squared error."""
    return settings.huber_threshold if settings.use_huber else None


def with_shared_encoder(actor: Variables, critics: Variables, settings: ActorCriticSettings) -> Variables:
    """Returns the actor's variables, with the critics' encoder in place of its own if `share_encoder` is set."""
    if not settings.model.share_encoder:
        return actor
    shared = dict(actor)
    for collection, modules in actor.items():
        if "encoder" in modules:
            shared[collection] = modules | {"encoder": critics[collection]["encoder"]}
    return shared


def policy_weights(actor: Variables, critics: Variables, settings: ActorCriticSettings) -> PolicyWeights:
    """Returns the weights to send to the env runners, which need the critics only to compute priorities."""
    if settings.replay_buffer_config.worker_side_prioritization:
        return {"actor": actor, "critics": critics}
    return {"actor": actor}
