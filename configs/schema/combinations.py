"""Reports keys that are each valid, but that contradict another key or are switched off by one."""

from collections.abc import Iterator
from itertools import chain

from headrace.configs.diagnostics import Diagnostics, Origins, origin_of
from headrace.configs.loading.entries import path_of
from headrace.configs.schema import inactive, memory
from headrace.configs.schema.common import Settings
from headrace.configs.schema.hindsight import hindsight_conflicts
from headrace.configs.schema.rules import Conflict


def check_combinations(settings: Settings, origins: Origins, diagnostics: Diagnostics) -> None:
    """Adds a problem to `diagnostics` for each conflict, and a notice for each key that was set to no effect."""
    of_features = chain(hindsight_conflicts(settings), memory.conflicts(settings))
    for conflict in chain(_shared_conflicts(settings), of_features, settings.conflicting_keys()):
        paths = [path_of(key) for key in conflict.keys.split()]
        blamed = next((path for path in paths if path in origins), paths[-1])
        diagnostics.problem(origin_of(blamed, origins), conflict.message)

    shards_path = path_of("optimizer.num_replay_buffer_shards")
    if shards_path in origins and settings.shards < settings.optimizer.num_replay_buffer_shards:
        message = f"is cut to {settings.shards}, since each runner writes to one shard."
        diagnostics.notice(origins[shards_path], message)
    diagnostics.notices += inactive.notices(inactive.for_settings(settings), settings, origins)


def _shared_conflicts(settings: Settings) -> Iterator[Conflict]:
    """Yields the contradictions among the keys that all algorithms share."""
    replay = settings.replay_buffer_config
    if replay.worker_side_prioritization and not replay.prioritized:
        yield Conflict(
            "replay_buffer_config.worker_side_prioritization",
            "worker_side_prioritization needs a prioritized buffer type and alpha above 0. Set it to false.",
        )
    if settings.scale_rewards and settings.is_offline:
        yield Conflict("scale_rewards", "needs env runners, and an offline run has none. Set it to false.")
    if settings.scale_rewards and replay.worker_side_prioritization:
        yield Conflict(
            "scale_rewards replay_buffer_config.worker_side_prioritization",
            "scale_rewards cannot be used with worker_side_prioritization, since env runners do not know the "
            "scale. Set one of them to false.",
        )

    gpus = settings.num_gpus or 0
    batch_size = settings.rows_per_batch
    if gpus > 1 and batch_size % gpus:
        batch = f"{batch_size} sequences" if settings.is_recurrent else batch_size
        yield Conflict(
            "num_gpus",
            f"{gpus} GPUs cannot share a train_batch_size of {batch} evenly. Make it a multiple of {gpus}.",
        )

    demonstrations = settings.demonstrations
    per_batch = settings.demonstrations_per_batch
    if demonstrations.share and not demonstrations.source:
        yield Conflict("demonstrations.share", "needs demonstrations.source.")
    elif demonstrations.share and not 0 < per_batch < batch_size:
        yield Conflict(
            "demonstrations.share",
            f"gives {per_batch} of the {batch_size} rows in a batch. Choose a value that leaves at least one "
            "for the demonstrations and one for the replay.",
        )
