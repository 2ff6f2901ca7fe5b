"""Estimates the learner's memory from the config and the spaces, without JAX and without allocating anything."""

from typing import TYPE_CHECKING, NamedTuple

from headrace.configs.networks.counting import SizeCounter
from headrace.configs.schema.common import Settings

if TYPE_CHECKING:
    from headrace.core.specs import Specs

FLOAT_BYTES = 4
STATE_COPIES = 4  # Each weight is in the online network, in the target network and in Adam's two moments.


class LearnerSize(NamedTuple):
    """The memory that an algorithm needs on the learner's device."""

    state_bytes: int  # The weights, their targets and the optimisers' state.
    update_bytes: int  # The values that one update computes for its batch.


def learner_size(settings: Settings, specs: "Specs") -> LearnerSize:
    """Returns the memory for the networks that the settings declare, and for one update of them."""
    counter = count_networks(settings, specs)
    # The forward pass keeps every layer's output for the backward pass, which needs room for a gradient too.
    values_per_transition = counter.values + counter.widest + counter.loss_values + _padded_pixels(settings, specs)
    return LearnerSize(
        state_bytes=FLOAT_BYTES * STATE_COPIES * counter.weights,
        update_bytes=FLOAT_BYTES * settings.steps_per_batch * values_per_transition,
    )


def count_networks(settings: Settings, specs: "Specs") -> SizeCounter:
    """Returns the sizes of the networks that the settings declare. They are 0 if the settings declare none."""
    counter = SizeCounter(specs, settings.frame_stack)
    settings.declare_networks(counter)
    return counter


def _padded_pixels(settings: Settings, specs: "Specs") -> int:
    """Returns the size, in floats, of a transition's images as `random_shift` pads them."""
    pad = settings.augmentation_config.get("pad")
    if settings.augmentation != "random_shift" or not isinstance(pad, int):
        return 0
    images = sum(1 for leaf in specs.leaves if leaf.image_axes)
    return images * settings.frame_stack * (2 * pad) ** 2 // FLOAT_BYTES
