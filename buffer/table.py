"""The replay table, which stores transitions and samples them uniformly or by priority.

Its terms are these:

- A **record** is one observation, with the action and reward that led to it. Records are appended to a log of chunks
  (`chunks.py`), in which a record's number is its **slot**.
- A **stream** is the episodes of one env, or of one of its agents. Records of different streams may arrive
  interleaved in any way, since each record points back to the previous one of its episode.
- A **row** is a stored n-step transition. It is a single int64 that names a **window** of up to n successive steps,
  by the slot of its last record and its length. The observations, action, n-step reward and discount are read from the
  records when the row is sampled (`kernels.py`), so each observation is stored once. For a recurrent agent a row is
  a **sequence** instead: its windows do not overlap, and it may have a stored recurrent state (`items.py`).
- A row's **mass** is `(|priority| + eps) ** alpha`. Prioritized replay samples a row in proportion to it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.buffer import kernels
from headrace.buffer.chunks import ChunkLog, Seal, seal_in_heap
from headrace.buffer.contents import Contents, Index
from headrace.buffer.episodes import Episodes
from headrace.buffer.items import gather_sequences, gather_transitions
from headrace.buffer.layout import Layout
from headrace.buffer.reshard import reshard
from headrace.buffer.sum_tree import SumTree
from headrace.core.messages import Block
from headrace.core.specs import START_AFTER_LOST_STEP, StepType

Seed = int | Sequence[int] | None


class Table:
    """Stores the newest `layout.max_rows` rows.

    Each row gets an id, and ids count up for ever. The rows lie in a ring, at the position `id % max_rows`.
    """

    def __init__(self, layout: Layout, streams: int, seed: Seed = None, seal: Seal = seal_in_heap) -> None:
        """Makes an empty table for `streams` envs. `seal` decides where full chunks are kept."""
        self.layout = layout
        self.log = ChunkLog(layout.chunk_records, layout.specs.record.itemsize, seal)
        self.next_id = 0
        self.size = 0
        self.incomplete_rows_dropped = 0
        self.late_priorities_dropped = 0
        self._rows = np.zeros(layout.max_rows, np.int64)
        self._states = np.zeros((layout.max_rows, layout.state_size), np.float32)
        self._tree = SumTree(layout.max_rows) if layout.alpha else None  # It holds the masses, by position.
        self._max_mass = 1.0
        # For each stream, the slots of the records that its future rows will read, newest first.
        self._recent_slots = np.full((streams, layout.item.length + layout.item.lookback - 1), kernels.NO_EPISODE)
        # For each stream, the number of steps that have no row yet, because their windows are not complete.
        self._pending_steps = np.zeros(streams, np.int64)
        # The steps that env runners hold back for hindsight, each runner's under its first stream.
        self.steps_held = np.zeros(streams, np.int64)
        self._rng = np.random.default_rng(seed)

    @property
    def oldest_id(self) -> int:
        return self.next_id - self.size

    @property
    def nbytes(self) -> int:
        return self.log.nbytes + self._rows.nbytes + self._states.nbytes + (self._tree.nbytes if self._tree else 0)

    # Inserting

    def insert(
        self,
        records: np.ndarray,
        streams: np.ndarray,
        priorities: np.ndarray | None = None,
        kept_rows: np.ndarray | slice = slice(None),
        states: np.ndarray | None = None,
    ) -> int:
        """Appends records, stores the rows that they complete, and returns the number of those rows.

        `streams` gives each record's stream. `kept_rows` selects which of the completed rows to store. `priorities`
        has one value for each of those, and without it they get the highest priority so far. `states` has a recurrent
        state for each, if the layout stores any.
        """
        if records.dtype != self.layout.specs.record:
            raise ValueError(f"records of {records.dtype} do not fit a table of {self.layout.specs.record}")
        # The kernel works on copies, so that an insert that raises changes nothing.
        recent_slots = self._recent_slots.copy()
        pending_steps = self._pending_steps.copy()
        step_types = records["kind"].copy()
        length, stride, _ = self.layout.item
        back, rows, dropped = kernels.link(
            step_types, streams.astype(np.int64), self.log.next_slot, length, stride, recent_slots, pending_steps
        )
        rows = rows[kept_rows]
        if self.layout.state_size and (states is None or states.shape != (len(rows), self.layout.state_size)):
            raise ValueError(f"expected a recurrent state for each of {len(rows)} sequences")
        masses = np.full(len(rows), self._max_mass) if priorities is None else self._to_masses(priorities, len(rows))
        self._recent_slots = recent_slots
        self._pending_steps = pending_steps
        self.incomplete_rows_dropped += dropped

        # Arrays from Ray's object store are read-only, and a fragment that marks a lost step may go to another table.
        if dropped or not records.flags.writeable:
            records = records.view(np.uint8).copy().view(records.dtype)
        if dropped:
            records["kind"][step_types == START_AFTER_LOST_STEP] = StepType.START
        records["back"] = back
        self.log.append(records.view(np.uint8).reshape(len(records), self.log.record_bytes))
        self._add_rows(rows, masses, states)
        self.log.release(self.oldest_id, slots_in_use=recent_slots[recent_slots != kernels.NO_EPISODE])
        return len(rows)

    def add_episodes(self, episodes: Episodes) -> None:
        """Inserts whole episodes through the first stream, which must not be in the middle of an episode."""
        streams = np.zeros(len(episodes.records), np.int64)
        self.insert(episodes.records, streams, kept_rows=episodes.sampled)

    def abandon(self, streams: slice) -> None:
        """Ends the episodes of streams whose runner is gone, and counts their incomplete rows as dropped."""
        self.incomplete_rows_dropped += int(self._pending_steps[streams].sum() + self.steps_held[streams].sum())
        self.steps_held[streams] = 0
        self._pending_steps[streams] = 0
        self._recent_slots[streams] = kernels.NO_EPISODE

    # Sampling

    def sample(self, count: int, beta: float) -> Block:
        """Returns `count` transitions, sampled with replacement.

        Under prioritized replay, a transition's importance weight is `(mass / smallest mass) ** -beta`, so that the
        largest weight that any stored transition could get is 1.
        """
        if not self.size:
            raise ValueError("cannot sample from an empty replay")
        layout = self.layout
        if self._tree is None:
            ids = self._rng.integers(self.oldest_id, self.next_id, count)
            positions = self._positions_of(ids)
            weights = np.ones(count, np.float32)
        else:
            positions = self._tree.find(self._rng.random(count) * self._tree.total)
            ids = self.oldest_id + (positions - self.oldest_id) % layout.max_rows
            weights = ((self._tree.leaves[positions] / self._tree.smallest) ** -beta).astype(np.float32)
        n_steps = None
        if layout.shortest_n_step:
            n_steps = self._rng.integers(layout.shortest_n_step, layout.n_step + 1, count)
        return self._gather(ids, positions, weights, n_steps, self._rng if layout.specs.relabelled_shape else None)

    def sample_part(self, count: int, beta: float) -> tuple[Block, float]:
        """Returns one shard's part of a sample, and the probability of the shard's least likely transition.

        The caller needs that to put the importance weights of several shards on one scale. It is 0 if the table is
        empty or samples uniformly.
        """
        if not self.size:
            return self.read(np.zeros(0, np.int64)), 0.0
        min_prob = self._tree.smallest / self._tree.total if self._tree else 0.0
        return self.sample(count, beta), min_prob

    def total_mass(self) -> float:
        """Returns the sum of all masses. Under uniform sampling each row counts as 1."""
        return self._tree.total if self._tree else float(self.size)

    def read(self, ids: np.ndarray) -> Block:
        """Returns the transitions with these ids, each with a weight of 1. They must still be stored."""
        if len(ids) and (ids.min() < self.oldest_id or ids.max() >= self.next_id):
            raise IndexError(f"the stored transitions have ids {self.oldest_id} to {self.next_id - 1}")
        return self._gather(ids, self._positions_of(ids), np.ones(len(ids), np.float32))

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray, highest_elsewhere: float = 0.0) -> None:
        """Sets the priorities of these transitions. Those that have been evicted meanwhile are skipped and counted.

        `highest_elsewhere` is the highest priority that went to any shard, so that new transitions start equally high
        in all of them.
        """
        if self._tree is None:
            return
        masses = self._to_masses(priorities, len(ids))
        is_stored = (ids >= self.oldest_id) & (ids < self.next_id)
        if not is_stored.all():
            self.late_priorities_dropped += len(ids) - int(is_stored.sum())
            ids = ids[is_stored]
            masses = masses[is_stored]
        self._set_masses(self._positions_of(ids), masses)
        self._max_mass = max(self._max_mass, (highest_elsewhere + self.layout.eps) ** self.layout.alpha)

    # Saving and restoring

    def contents(self) -> Contents:
        """Returns a snapshot that later inserts do not change. In it, incomplete rows count as dropped."""
        log = self.log
        sealed, records_in_last = divmod(log.next_slot, log.chunk_records)
        chunks = {number: chunk if number < sealed else chunk[:records_in_last] for number, chunk in log.chunks.items()}

        def oldest_first(ring: np.ndarray) -> np.ndarray:
            return np.roll(ring, -(self.oldest_id % len(ring)), axis=0)[: self.size]

        index = Index(
            first_id=self.oldest_id,
            rows=oldest_first(self._rows),
            masses=oldest_first(self._tree.leaves) if self._tree else np.zeros(0),
            max_mass=self._max_mass,
            incomplete_rows_dropped=self.incomplete_rows_dropped + int((self._pending_steps + self.steps_held).sum()),
            late_priorities_dropped=self.late_priorities_dropped,
            random_state=dict(self._rng.bit_generator.state),
            states=oldest_first(self._states) if self.layout.state_size else None,
        )
        return Contents(self.layout, log.chunk_records, chunks, sealed, index)

    def restore(self, saved: Sequence[Contents]) -> None:
        """Fills this empty table with the transitions of all the saved shards, or the newest that fit."""
        if not saved:
            return
        for chunks, index in reshard(saved, [self.layout]):
            for number, chunk in chunks:
                self.restore_chunk(number, chunk)
            self.restore_index(index)

    def restore_chunk(self, number: int, chunk: np.ndarray) -> None:
        """Takes back one saved chunk. An empty table takes all its chunks in order, and then `restore_index`."""
        self.log.restore(number, chunk)

    def restore_index(self, index: Index) -> None:
        """Takes back the saved rows, masses and counters, once the chunks that the rows read are restored."""
        self.next_id = index.first_id
        self._max_mass = index.max_mass
        self.incomplete_rows_dropped = index.incomplete_rows_dropped
        self.late_priorities_dropped = index.late_priorities_dropped
        if index.random_state:
            self._rng.bit_generator.state = index.random_state
        self._add_rows(np.array(index.rows), np.array(index.masses), index.states)

    def reseed(self, seed: Seed) -> None:
        self._rng = np.random.default_rng(seed)

    # Helpers

    def _add_rows(self, rows: np.ndarray, masses: np.ndarray, states: np.ndarray | None) -> None:
        """Gives the rows the next ids and writes them into the ring, over the oldest ones if it is full."""
        capacity = self.layout.max_rows
        kernels.mark_readers(rows, self.next_id, self.layout.item.lookback, self.log.view(), self.log.last_reader)
        self.next_id += len(rows)
        self.size = min(capacity, self.size + len(rows))
        # If there are more new rows than the ring holds, only the last ones stay.
        rows = rows[-capacity:]
        positions = self._positions_of(np.arange(self.next_id - len(rows), self.next_id))
        self._rows[positions] = rows
        if states is not None:
            self._states[positions] = states[-capacity:]
        self._set_masses(positions, masses[-capacity:])

    def _positions_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns where stored rows lie in the ring. NumPy divides by a constant much faster than it takes `%`."""
        return ids - ids // self.layout.max_rows * self.layout.max_rows

    def _to_masses(self, priorities: np.ndarray, expected_count: int) -> np.ndarray:
        if priorities.shape != (expected_count,):
            raise ValueError(f"expected {expected_count} priorities, got an array of shape {priorities.shape}")
        masses = (np.abs(priorities, dtype=np.float64) + self.layout.eps) ** self.layout.alpha
        if not np.isfinite(masses).all():
            raise ValueError("priorities must be finite")
        return masses

    def _set_masses(self, positions: np.ndarray, masses: np.ndarray) -> None:
        if self._tree and len(positions):
            self._tree.set(positions, masses)
            self._max_mass = max(self._max_mass, float(masses.max()))

    def _gather(
        self,
        ids: np.ndarray,
        positions: np.ndarray,
        weights: np.ndarray,
        n_steps: np.ndarray | None = None,
        goal_rng: np.random.Generator | None = None,
    ) -> Block:
        """Builds a block from the rows at these positions. `n_steps` gives each an n in place of the layout's."""
        layout = self.layout
        rows = self._rows.take(positions)
        if layout.specs.memory:
            n_column = layout.n_step if n_steps is None else n_steps[:, None]
            return gather_sequences(layout, self.log.view(), rows, ids, weights, self._states[positions], n_column)
        if n_steps is not None:
            kernels.shorten(rows, n_steps, self.log.view())
        return gather_transitions(layout, self.log.view(), rows, ids, weights, goal_rng)


def load_kernels(layout: Layout) -> None:
    """Compiles the kernels that this layout needs, or loads them from Numba's cache, so that no run stalls for it."""
    table = Table(replace(layout, capacity=1), streams=1)
    episode = np.zeros(2, layout.specs.record)
    episode["kind"] = (StepType.START, StepType.TERMINATED)
    table.insert(episode, streams=np.zeros(2, np.int64), states=np.zeros((1, layout.state_size), np.float32))
    table.sample(1, beta=0.0)
