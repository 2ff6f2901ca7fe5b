"""Lists the recipes, and picks one by an env's spaces. `docs/recipes.md` has the scores that they reach."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.core.specs import LeafSpec, Specs

_SMALLEST_SCREEN = 32  # An array of pixels with a shorter side is a board, whose cells hold codes and not colours.
_STEPS_PER_ACTION_DIMENSION = 60_000
_MAX_STEPS = 1_000_000
_LARGEST_SMALL_OBSERVATION = 32  # values


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters for one kind of env, in terms that hold for every algorithm and any number of envs."""

    name: str
    steps: int  # The budget of env steps.
    steps_per_update: int
    update_s: float  # Roughly what an update takes on one CPU core. It tells whether the env or the learner is slower.
    batch_size: int
    lr: float
    n_step: int
    widths: tuple[int, ...]  # Of the dense layers, in a Q-network or a critic.
    warm_up_steps: int
    num_envs: int
    capacity: int = _MAX_STEPS
    gamma: float = 0.99
    updates_per_target_sync: int = 100  # For Q-learning. Actor-critics average their targets after every update.
    final_epsilon: float = 0.02
    adam_epsilon: float = 1e-8
    prioritized: bool = True


DISCRETE = Recipe(
    name="discrete",
    steps=500_000,
    steps_per_update=4,
    update_s=4e-4,
    batch_size=64,
    lr=1e-3,
    n_step=10,
    widths=(128, 128),
    warm_up_steps=1000,
    num_envs=8,
    capacity=100_000,
)
# The states of one Discrete space have nothing in common to generalise from. Without hidden layers, the network is a
# table of Q-values, in which a state that has not been tried keeps a value near 0.
TABLE = replace(
    DISCRETE,
    name="table",
    steps=200_000,
    batch_size=128,
    lr=0.03,
    n_step=1,
    widths=(),
    gamma=0.98,
    updates_per_target_sync=25,
)
CONTINUOUS = Recipe(
    name="continuous",
    steps=_STEPS_PER_ACTION_DIMENSION,
    steps_per_update=2,
    update_s=1.5e-3,
    batch_size=128,
    lr=1e-3,
    n_step=3,
    widths=(128, 128),
    warm_up_steps=2000,
    num_envs=4,
    prioritized=False,
)
GRIDS = Recipe(
    name="grids",
    steps=500_000,
    steps_per_update=8,
    update_s=1.5e-3,
    batch_size=64,
    lr=1e-3,
    n_step=3,
    widths=(128, 128),
    warm_up_steps=5000,
    num_envs=8,
    capacity=100_000,
)
# Grids of whole-number codes are mostly mazes and puzzles, where a useless action costs only a step's discount. A
# shorter horizon makes that cost large enough to learn, and so keeps the greedy policy from standing still.
CODED_GRIDS = replace(
    GRIDS, steps=100_000, steps_per_update=4, update_s=8e-4, warm_up_steps=2000, gamma=0.9, final_epsilon=0.1
)
PIXELS = Recipe(
    name="pixels",
    steps=_MAX_STEPS,
    steps_per_update=4,
    update_s=1e-2,
    batch_size=32,
    lr=3e-4,
    n_step=5,
    widths=(256,),
    warm_up_steps=10_000,
    num_envs=8,
    capacity=100_000,
    updates_per_target_sync=500,
    final_epsilon=0.01,
    adam_epsilon=1.5e-4,
)
# Hindsight finds a reward in every episode, so targets need not look far ahead. They should not: the later actions of a
# window were chosen for another goal. A row's priority would be that of only one of its goals.
FOR_GOALS: dict[str, Any] = {"n_step": 1, "gamma": 0.95, "prioritized": False}
DISCRETE_GOALS = replace(DISCRETE, name="discrete goals", steps=200_000, batch_size=128, widths=(256,), **FOR_GOALS)
CONTINUOUS_GOALS = replace(
    CONTINUOUS, name="continuous goals", steps=100_000, batch_size=256, update_s=3e-3, **FOR_GOALS
)


def recipe_for(specs: "Specs", may_be_table: bool, has_hindsight: bool = False) -> Recipe:
    """Returns the recipe for an env's spaces. `may_be_table` says that the algorithm and its network allow one."""
    leaves = [leaf for index, leaf in enumerate(specs.leaves) if index != specs.mask]
    if has_hindsight and any(leaf.grid_axes() for leaf in leaves):
        return replace(recipe_for(specs, may_be_table), **FOR_GOALS)
    if has_hindsight:
        return DISCRETE_GOALS if specs.action.discrete else CONTINUOUS_GOALS
    if any(is_screen(leaf) for leaf in leaves):
        return PIXELS if specs.action.discrete else replace(PIXELS, n_step=3, prioritized=False)
    if not specs.action.discrete:
        steps = min(_STEPS_PER_ACTION_DIMENSION * specs.action.size, _MAX_STEPS)
        if sum(math.prod(leaf.shape) for leaf in leaves) <= _LARGEST_SMALL_OBSERVATION:
            return replace(CONTINUOUS, steps=steps)
        return replace(CONTINUOUS, steps=steps, widths=(256, 256), update_s=4e-3)
    if grids := [leaf for leaf in leaves if leaf.grid_axes()]:
        return CODED_GRIDS if any(_holds_codes(leaf) for leaf in grids) else GRIDS
    is_one_state = len(leaves) == 1 and len(leaves[0].classes) == 1
    return TABLE if is_one_state and may_be_table else DISCRETE


def _holds_codes(leaf: "LeafSpec") -> bool:
    """Returns whether a grid's cells are whole numbers that may be other than 0 and 1."""
    return leaf.scale < 1 if leaf.dtype == "uint8" else leaf.dtype.startswith(("int", "uint"))


def is_screen(leaf: "LeafSpec") -> bool:
    """Returns whether a part of an observation is a picture, such as a game's screen or a camera's view."""
    return leaf.image_axes is not None and min(leaf.shape[axis] for axis in leaf.image_axes) >= _SMALLEST_SCREEN
