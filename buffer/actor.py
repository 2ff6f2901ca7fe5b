"""A replay shard as a threaded Ray actor, whose full chunks lie in the plasma object store."""

import threading

import numpy as np
import ray

from headrace.buffer.contents import Contents, Index
from headrace.buffer.episodes import Episodes
from headrace.buffer.packing import Packed, pack, unpack
from headrace.buffer.plan import ReplayPlan
from headrace.buffer.sampler import Part, PartRequest, sample_part
from headrace.core.garbage import building_for_good
from headrace.core.messages import Fragment, RunnerCall

# No call to a shard waits for anything but its lock, so a few threads serve any number of runners.
SHARD_THREADS = 4


class PlasmaChunk(np.ndarray):
    """A read-only view of a chunk in plasma."""

    ref: "ray.ObjectRef[np.ndarray]"  # by which a checkpoint fetches it


def seal_in_plasma(chunk: np.ndarray) -> np.ndarray:
    """Copies a full chunk into plasma, and returns a view of it.

    The view pins the object, so the chunk outlives every env runner and is freed when the table drops the view.
    """
    ref = ray.put(chunk)
    sealed = ray.get(ref).view(PlasmaChunk)
    sealed.ref = ref
    return sealed


class ShardActor:
    """Serves one `Shard` to many callers, one at a time.

    A runner's incarnation counts its restarts. Calls that a dead incarnation still has under way are ignored.
    """

    def __init__(self, plan: ReplayPlan, index: int) -> None:
        with building_for_good():
            # Imported here because the driver imports this class too, and needs no Numba.
            from headrace.buffer.shard import Shard

            self._shard = Shard(plan, index, seal_in_plasma)
        self._shard_lock = threading.RLock()
        self._incarnations = [0] * plan.limiter_config.runners

    def store(self, incarnation: int, fragment: Fragment) -> int:
        """Inserts a fragment's records, and returns how many transitions they completed."""
        with self._shard_lock:
            if incarnation != self._incarnations[fragment.runner]:
                return 0
            return self._shard.store(fragment)

    def store_and_summarise(self, packed_call: Packed[RunnerCall]) -> Packed[RunnerCall]:
        """Stores a call's fragment, and returns the call as the coordinator should get it."""
        call = unpack(packed_call)
        assert call.fragment is not None
        transitions = self.store(call.incarnation, call.fragment)
        return pack(call._replace(fragment=call.fragment.summary(transitions)))

    def abandon(self, runner: int) -> None:
        """Drops a dead runner's incomplete transitions, and waits for its next incarnation."""
        with self._shard_lock:
            self._incarnations[runner] += 1
            self._shard.abandon(runner)

    def sample_part(self, request: Packed[PartRequest]) -> Packed[Part]:
        """Takes the learner's new priorities, and samples this shard's part of a block."""
        with self._shard_lock:
            part = sample_part(self._shard.table, unpack(request))
        return pack(part)

    def counts(self) -> dict[str, int]:
        with self._shard_lock:
            return self._shard.counts()

    def contents(self) -> tuple[Contents, int]:
        """Returns the table's contents, and the env steps stored so far. It is quick: full chunks go by reference."""
        with self._shard_lock:
            contents = self._shard.table.contents()
            steps = self._shard.steps_stored
        chunks = {number: getattr(chunk, "ref", chunk) for number, chunk in contents.chunks.items()}
        return contents._replace(chunks=chunks), steps

    def add_episodes(self, episodes: Episodes) -> None:
        with self._shard_lock:
            self._shard.table.add_episodes(episodes)

    def restore_chunk(self, number: int, chunk: np.ndarray) -> None:
        with self._shard_lock:
            self._shard.table.restore_chunk(number, chunk)

    def restore_index(self, index: Index) -> None:
        with self._shard_lock:
            self._shard.table.restore_index(index)
