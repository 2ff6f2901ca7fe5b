"""Hindsight's half in the replay: it swaps the real goals of sampled transitions for relabelled ones.

The env runner has stored those in each step's record (`actors/hindsight/relabeller.py`).
"""

import numpy as np

from headrace.buffer import kernels
from headrace.buffer.layout import Layout
from headrace.core.messages import Block
from headrace.core.specs import RELABELLED


def relabel(block: Block, record_addresses: np.ndarray, layout: Layout, rng: np.random.Generator) -> None:
    """Gives each transition one of its k stored goals or else leaves its real one, each with probability 1 / (k + 1).

    It changes the block in place: the desired goal in every frame, the n-step reward and the discount.
    `record_addresses` has the address of each transition's first step. A step with no stored goals, such as a
    demonstration's, always keeps its real one.
    """
    specs = layout.specs
    num_goals, n_step = specs.relabelled_shape
    choices = rng.integers(num_goals + 1, size=len(record_addresses))
    rows = np.flatnonzero(choices < num_goals)

    field_dtype, offset = specs.record.fields[RELABELLED][:2]  # type: ignore[index]
    chosen = np.empty(len(rows), field_dtype.base)
    addresses = record_addresses[rows] + choices[rows] * chosen.itemsize
    kernels.copy_field(addresses, offset, chosen.itemsize, chosen.ctypes.data)
    has_goal = chosen["steps"] > 0
    rows = rows[has_goal]
    chosen = chosen.compress(has_goal)

    powers = float(layout.gamma) ** np.arange(n_step + 1)
    _, desired_leaf = specs.goal_leaves
    block.frames[desired_leaf][rows] = chosen["goal"][:, None]
    block.reward[rows] = (chosen["reward"] * powers[:-1]).sum(axis=1)
    block.discount[rows] = np.where(chosen["terminated"], 0, powers[chosen["steps"]])
