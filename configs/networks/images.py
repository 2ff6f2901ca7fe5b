"""Chooses which parts of an observation are convolved, and along which axes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from headrace.configs.networks.shapes import ConvFilter, FiltersDoNotFit, convolutions
from headrace.configs.schema.common import Settings

if TYPE_CHECKING:
    from headrace.core.specs import LeafSpec, Specs


def with_image_axes(specs: "Specs", settings: Settings) -> "Specs":
    """Returns the specs with each leaf's axes and the filtering of pixels chosen, so that a checkpoint stores both.

    Small grids are flattened, unless there is no larger image, and there are `impala_channels` or `conv_filters` that
    fit them.
    """
    grids: dict[int, tuple[int, int]] = {}  # The axes of height and width, by the leaf's index.
    for index, leaf in enumerate(specs.leaves):
        if axes := _grid_axes(leaf, settings):
            grids[index] = axes
    images = {index: axes for index, axes in grids.items() if specs.leaves[index].is_large(axes)}
    if not images:
        images = {
            index: axes
            for index, axes in grids.items()
            if index != specs.mask
            and (_configured_filters(settings, specs.leaves[index]) or _has_impala(settings, specs.leaves[index]))
            and not misfits(specs.leaves[index], axes, settings)
        }
    leaves = (replace(leaf, chosen_axes=images.get(index, ())) for index, leaf in enumerate(specs.leaves))
    filter_pixels = settings.filter_pixels and settings.observation_filter != "NoFilter"
    return replace(specs, leaves=tuple(leaves), filter_pixels=filter_pixels)


def misfits(leaf: "LeafSpec", axes: tuple[int, int], settings: Settings) -> dict[str, str]:
    """Returns the keys of the `conv_filters` that do not fit the leaf along these axes, each with the reason."""
    reasons = {}
    for key, filters in _configured_filters(settings, leaf).items():
        try:
            convolutions(filters, replace(leaf, chosen_axes=axes))
        except FiltersDoNotFit as error:
            reasons[key] = str(error)
    return reasons


def image_layout(leaf: "LeafSpec") -> dict[str, Any]:
    """Returns an image's height, width and number of channels, and the end at which its channels lie."""
    assert leaf.image_axes
    height, width = (leaf.shape[axis] for axis in leaf.image_axes)
    channels = math.prod(leaf.shape) // (height * width)
    position = "first" if leaf.image_axes[1] == len(leaf.shape) - 1 else "last"
    return {"height": height, "width": width, "channels": channels, "image_channels": position}


def layout_in_words(leaf: "LeafSpec") -> str:
    """Describes how the networks read a leaf: as an image of some layout, or as a flat vector."""
    return words_for(image_layout(leaf)) if leaf.image_axes else "a flat vector"


def words_for(layout: dict[str, Any]) -> str:
    """Describes what `image_layout` returned, such as "84x84 with 3 channels, last"."""
    channels = "1 channel" if layout["channels"] == 1 else "{channels} channels, {image_channels}".format(**layout)
    return f"{layout['height']}x{layout['width']} with {channels}"


def _configured_filters(settings: Settings, leaf: "LeafSpec") -> dict[str, Sequence[ConvFilter]]:
    """Returns, by config key, each `conv_filters` from which some network would build the leaf's convolutions."""
    return {
        key: encoder.conv_filters
        for key, encoders in settings.encoders_by_key(leaf).items()
        for encoder in encoders
        if key.endswith("conv_filters")
        and encoder.conv_filters
        and not (encoder.custom_model or encoder.impala_channels)
    }


def _has_impala(settings: Settings, leaf: "LeafSpec") -> bool:
    """Returns whether some network that sees the leaf has an IMPALA encoder, which fits a grid of any size."""
    encoders = chain.from_iterable(settings.encoders_by_key(leaf).values())
    return any(encoder.impala_channels and not encoder.custom_model for encoder in encoders)


def _grid_axes(leaf: "LeafSpec", settings: Settings) -> tuple[int, int] | None:
    """Returns the leaf's axes of height and width according to `image_channels`, or None if it is no grid.

    With `auto`, the channels are taken from the other end if `conv_filters` fit only that way.
    """
    axes = leaf.grid_axes(settings.image_channels)
    if axes and settings.image_channels == "auto" and misfits(leaf, axes, settings):
        for other in (leaf.grid_axes("first"), leaf.grid_axes("last")):
            if other and leaf.is_large(other) and not misfits(leaf, other, settings):
                return other
    return axes
