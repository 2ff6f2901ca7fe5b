"""A traced dry run of the user's networks, algorithm and augmentation. It computes nothing and takes no device."""

import re
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from headrace.configs.schema import Settings
from headrace.learner.algorithm import build_algorithm
from headrace.learner.batches import blank_block, blank_normaliser, for_device, padded, to_batch
from headrace.learner.fused import FusedUpdate, Inputs
from headrace.specs import Specs

_KEY = np.zeros(2, np.uint32)
_OUR_METRICS = ("num_updates_lifetime", "num_updates_per_s", "num_env_steps_trained_lifetime", "num_compilations")


class Unfit(ValueError):
    """The code ran, and gave something that Headrace cannot use."""


def rehearse(settings: Settings, specs: Specs, frames_per_row: int) -> Specs:
    """Returns the specs with the algorithm's own fields."""
    specs = replace(specs, extras=_extras(build_algorithm(settings, specs)))
    algorithm: Any = build_algorithm(settings, specs)
    rows, fused = settings.train_batch_size, FusedUpdate(algorithm, settings, specs)
    block = padded(for_device(blank_block(specs, frames_per_row), specs), rows)
    state = jax.eval_shape(fused.init, _KEY)
    for path, leaf in jax.tree.leaves_with_path(state.algorithm):
        if getattr(leaf.dtype, "kind", "") not in ("b", "i", "u", "f"):
            raise Unfit(f"the state has {leaf.dtype} at {jax.tree_util.keystr(path)}, which a checkpoint cannot hold")
    inputs = Inputs(jax.tree.map(lambda array: array[None], block), np.float32(0), blank_normaliser(settings, specs))
    after, priorities, metrics = jax.eval_shape(fused.update, state, inputs, np.uint32(0))
    _same("the state that update returns", after.algorithm, state.algorithm)
    _same("the priorities that update returns", priorities, block.reward)
    _check_metrics(metrics)

    weights = jax.eval_shape(algorithm.weights, state.algorithm)
    batch = jax.eval_shape(lambda block: to_batch(block, specs, settings.frame_stack), block)
    for key in (None, _KEY):
        _same("the actions that act returns", jax.eval_shape(algorithm.act, weights, batch.obs, key), batch.action)
    if settings.replay_buffer_config.worker_side_prioritization:
        if not hasattr(algorithm, "priorities"):
            raise Unfit("worker_side_prioritization needs a method priorities(weights, batch)")
        _same("what priorities returns", jax.eval_shape(algorithm.priorities, weights, batch), block.reward)
    if hasattr(algorithm, "annotate"):
        for name, values in jax.eval_shape(algorithm.annotate, weights, batch.obs, batch.action, _KEY).items():
            if name not in batch.extras or values.shape != batch.extras[name].shape:
                raise Unfit(f"annotate gives {name} with rows of shape {values.shape[1:]}, and extra_fields does not")
    return specs


def _extras(algorithm: Any) -> tuple[tuple[str, tuple[int, ...]], ...]:
    fields = getattr(algorithm, "extra_fields", {})
    if not isinstance(fields, dict) or not all(
        isinstance(name, str)
        and isinstance(shape, tuple | list)
        and all(isinstance(length, int) and length > 0 for length in shape)
        for name, shape in fields.items()
    ):
        raise Unfit(f'extra_fields must give a shape for each name, as {{"cost": ()}} does, not {fields!r}')
    return tuple((name, tuple(fields[name])) for name in sorted(fields))


def _same(what: str, given: Any, expected: Any) -> None:
    has, needs = (str(jax.tree.structure(tree)) for tree in (given, expected))
    if has != needs:
        raise Unfit(f"{what} must be {needs}, not {has}")
    for (path, leaf), like in zip(jax.tree.leaves_with_path(given), jax.tree.leaves(expected), strict=True):
        if (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
            where = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise Unfit(f"{what} must be {like.dtype}{list(like.shape)}{where}, not {leaf.dtype}{list(leaf.shape)}")


def _check_metrics(metrics: Any) -> None:
    if not isinstance(metrics, dict):
        raise Unfit("update must return a dict of metrics last")
    for name, value in metrics.items():
        if not re.fullmatch(r"\w+", str(name)) or name in _OUR_METRICS or getattr(value, "shape", None) != ():
            raise Unfit(f"the metric {name!r} must be one number, under a plain name of its own")
