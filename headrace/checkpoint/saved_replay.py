"""Loads the replay in a checkpoint as a stand-alone `ReplayBuffer`."""

import os
from dataclasses import replace

from headrace.buffer.episodes import episodes_in
from headrace.buffer.replay_buffer import ReplayBuffer
from headrace.buffer.table import Table
from headrace.checkpoint.store import Checkpoint, read_from


def load_replay(run: str | os.PathLike[str], seed: int | None = None) -> ReplayBuffer:
    """Loads the replay of a checkpoint, or of a run directory's newest checkpoint, with all shards in one buffer."""

    def load(checkpoint: Checkpoint) -> ReplayBuffer:
        shards = checkpoint.replay()
        capacity = sum(shard.layout.capacity for shard in shards)
        layout = shards[0].layout
        table = Table(replace(layout, specs=replace(layout.specs, memory=None), capacity=capacity), streams=1)
        if layout.specs.memory:
            for shard in shards:  # The buffer holds the sequences' steps as transitions, all with one priority.
                table.add_episodes(episodes_in(shard))
        else:
            table.restore(shards)
        table.reseed(seed)
        beta = checkpoint.manifest.config["replay_buffer_config"]["beta"]
        return ReplayBuffer._around(table, beta)

    return read_from(run, load)
