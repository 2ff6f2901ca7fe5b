"""The actor's and the critics' networks. Each is an encoder, a torso (`Body`) and a linear last layer."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.configs.networks.obs_keys import ObsKeys, seen_leaves, seen_specs
from headrace.configs.schema.sections import EncoderSettings, NetworkSettings
from headrace.core.specs import Specs
from headrace.learner.networks.encoders import Body, Encoder
from headrace.learner.networks.initializers import LayerInit
from headrace.learner.networks.layers import MLP, ModuleFactory, output_layer
from headrace.learner.networks.recurrent import with_leaves
from headrace.learner.types import Observation


class Actor(nn.Module):
    """Maps observations to [batch, outputs], which the algorithm reads as actions, logits or a Gaussian."""

    specs: Specs
    settings: NetworkSettings
    outputs: int
    shared_encoder: EncoderSettings | None = None  # the settings of the critics' encoder, if the actor uses that one
    make_body: ModuleFactory = Body
    obs_keys: ObsKeys = None  # the parts of a Dict observation that it sees; it is called with all of them
    head_init: LayerInit | None = None  # for the last layer, in place of the initialisers of `post_fcnet`

    @nn.compact
    def __call__(self, obs: Observation, training: bool) -> jax.Array:
        specs, obs = _seen_parts(self.specs, obs, self.obs_keys)
        if self.shared_encoder:
            # Only the critics' loss trains a shared encoder.
            features = Encoder(specs, self.shared_encoder, name="encoder")(obs, False)
            features = jax.lax.stop_gradient(features)
        else:
            features = Encoder(specs, self.settings, name="encoder")(obs, training)
        features = self.make_body(specs, self.settings, name="body")(features, None, training)
        head_init = self.head_init or LayerInit.of(self.settings, "post_fcnet")
        return MLP((), "linear", self.outputs, layer_init=head_init, name="head")(features)


class Critics(nn.Module):
    """Maps observations, and actions if they are continuous, to [count, batch, outputs]. They share one encoder."""

    specs: Specs
    settings: NetworkSettings
    count: int
    outputs: int = 1
    make_body: ModuleFactory = Body
    obs_keys: ObsKeys = None  # as in `Actor`
    half: int | None = None  # with 0 or 1, only that half of the batch goes on from the torsos to the heads

    @nn.compact
    def __call__(self, obs: Observation, action: jax.Array | None, training: bool) -> jax.Array:
        specs, obs = _seen_parts(self.specs, obs, self.obs_keys)
        features = Encoder(specs, self.settings, name="encoder")(obs, training)
        # This is a loop and not a vmap, because batched matrix products are slower on a CPU.
        outputs = []
        for index in range(self.count):
            body = self.make_body(specs, self.settings, name=f"body{index}")
            head = output_layer(self.settings, self.outputs, name=f"head{index}")
            hidden = body(features, action, training)
            outputs.append(head(hidden if self.half is None else jnp.split(hidden, 2)[self.half]))
        return jnp.stack(outputs)


def _seen_parts(specs: Specs, obs: Observation, keys: ObsKeys) -> tuple[Specs, Observation]:
    """Returns the specs and the observation without the leaves that the keys leave out."""
    return seen_specs(specs, keys), with_leaves(obs, seen_leaves(specs, keys))
