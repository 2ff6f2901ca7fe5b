"""The replay in a checkpoint, as a buffer of its own."""

import os
from dataclasses import replace

from headrace.buffer.refit import refit
from headrace.buffer.replay_buffer import ReplayBuffer
from headrace.buffer.table import Table
from headrace.checkpoint import Checkpoint, read_from
from headrace.errors import InputError


def load_replay(run: str | os.PathLike[str], seed: int | None = None) -> ReplayBuffer:
    """The replay, all shards together, in a checkpoint directory or in a run directory's newest checkpoint."""

    def load(checkpoint: Checkpoint) -> ReplayBuffer:
        if not (saved := checkpoint.shards()):
            raise InputError(f"{checkpoint.path}: holds no replay, since store_buffer_in_checkpoints was false.")
        layout = replace(saved[0].layout, capacity=sum(contents.layout.capacity for contents in saved))
        table = Table(layout, streams=1, seed=seed)
        for chunks, index in refit(saved, [layout]):
            for number, chunk in chunks:
                table.restore_chunk(number, chunk)
            table.restore_index(index._replace(random_state=None))
        return ReplayBuffer._around(table, checkpoint.settings.replay_buffer_config.beta)

    return read_from(run, load)
