"""The replay in a checkpoint, as a buffer of its own."""

import os

from headrace.buffer.replay_buffer import ReplayBuffer
from headrace.buffer.storage import load_table
from headrace.checkpoint import open_checkpoint
from headrace.errors import InputError


def load_replay(run: str | os.PathLike[str], seed: int | None = None) -> ReplayBuffer:
    """The replay in a checkpoint directory, or in a run directory's newest checkpoint."""
    checkpoint = open_checkpoint(run)
    if not checkpoint.manifest["replay"]:
        raise InputError(f"{checkpoint.files.directory}: holds no replay, since store_buffer_in_checkpoints was false.")
    (entry,) = checkpoint.manifest["replay"]
    table = load_table(entry, checkpoint.files, checkpoint.specs, seed)
    return ReplayBuffer._around(table, checkpoint.settings.replay_buffer_config.beta)
