"""Finds the values that are valid, but that do not suit the run's length, replay or pace. Each gets a notice."""

import math
from collections.abc import Iterator, Mapping

from headrace.configs import result_keys
from headrace.configs.schema.common import Settings
from headrace.configs.schema.rules import OutOfReach

_WARM_UP = "num_steps_sampled_before_learning_starts"
_TARGET_PERIOD = "target_network_update_freq"
_FEWEST_UPDATES_PER_TARGET_SYNC = 10
# A target period below this is short even if it is read as a number of updates, and so is meant to be.
_DELIBERATELY_SHORT_PERIOD = 100


def for_run(settings: Settings, stop: Mapping[str, float]) -> Iterator[OutOfReach]:
    """Yields the values that are out of reach, whatever the env."""
    if not settings.imported:  # The defaults of a user's algorithm are unknown.
        return
    yield from _batch_size(settings)
    yield from _n_step(settings)
    yield from _short_target_period(settings)
    if result_keys.STEPS in stop:
        yield from _periods(settings, step_limit=max(0, math.ceil(stop[result_keys.STEPS])))


def _batch_size(settings: Settings) -> Iterator[OutOfReach]:
    """Yields the batch size if a batch takes more transitions, or sequences, from the replay than it can hold."""
    from_replay = settings.rows_per_batch - settings.demonstrations_per_batch
    capacity = math.ceil(settings.replay_buffer_config.capacity / settings.sequence_length)
    rows = "sequences" if settings.is_recurrent else "transitions"
    if from_replay > capacity:
        yield OutOfReach(
            "train_batch_size",
            f"takes {from_replay:,} {rows} from a replay that holds {capacity:,}, so every batch repeats some. "
            "Lower it, or raise replay_buffer_config.capacity.",
        )


def _n_step(settings: Settings) -> Iterator[OutOfReach]:
    """Yields `n_step` if no sequence is long enough for it."""
    longest = settings.n_steps[1]
    if settings.is_recurrent and longest > settings.sequence_length:
        yield OutOfReach(
            "n_step",
            f"reaches {longest} steps ahead, but a window ends with its sequence, which has {settings.sequence_length} "
            "to learn from. Lower it, or raise model.max_seq_len.",
        )


def _short_target_period(settings: Settings) -> Iterator[OutOfReach]:
    """Yields the target period if it looks long, but the targets are replaced after every few updates."""
    period = settings.target_network_update_freq
    updates = settings.updates_per_target_sync
    is_copied_whole = settings.has_target_networks and settings.tau == 1
    if is_copied_whole and period >= _DELIBERATELY_SHORT_PERIOD and updates < _FEWEST_UPDATES_PER_TARGET_SYNC:
        unit = "trained transitions" if settings.ape_x else "env steps"
        per_update = settings.train_batch_size if settings.ape_x else 1 / settings.updates_per_env_step
        yield OutOfReach(
            _TARGET_PERIOD,
            f"is {period:,} {unit}, which come to only {updates} of this run's updates. Such a target hardly lags, "
            f"and Q-learning often fails with it. For 100 updates, set it to {math.floor(100 * per_update):,}.",
        )


def _periods(settings: Settings, step_limit: int) -> Iterator[OutOfReach]:
    """Yields the warm-up if it leaves no update, or else the target period if it is longer than the run."""
    envs = settings.num_envs_per_env_runner
    steps = math.ceil(step_limit / envs) * envs  # An env runner steps all its envs together.
    warm_up = settings.num_steps_sampled_before_learning_starts
    updates = math.floor((steps - warm_up) * settings.updates_per_env_step)
    remedy = "Lower it, or raise the step limit."
    if updates <= 0:
        problem = f"is {warm_up:,}, and the run stops at {step_limit:,} env steps, so it makes no update."
        yield OutOfReach(_WARM_UP, f"{problem} {remedy}")
    elif updates < settings.updates_per_target_sync and _target_period_matters(settings):
        problem = (
            f"comes to {settings.updates_per_target_sync:,} updates, and the run makes {updates:,} in its "
            f"{step_limit:,} env steps, so the target networks are never updated."
        )
        yield OutOfReach(_TARGET_PERIOD, f"{problem} {remedy}")


def _target_period_matters(settings: Settings) -> bool:
    """Returns whether the algorithm has a target period, and the user chose it or it is Ape-X's long default.

    Other defaults outlast only a brief trial run, which is not meant to learn.
    """
    return settings.has_target_networks and (settings.ape_x or _TARGET_PERIOD in settings.model_fields_set)
