from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import DISCRETE, all_rows
from naive_replay import NaiveReplay

from headrace.buffer.layout import Layout
from headrace.buffer.storage import load_table, save_table
from headrace.buffer.table import Table
from headrace.checked_files import CheckedFiles
from headrace.specs import Kind

GAMMA = 0.9


class Feeder:
    """Sends the same interleaved episodes to a table and to the reference."""

    def __init__(self, capacity, n_step=1, frame_stack=1, alpha=0.0, streams=4, end_chance=0.15, seed=0):
        self.table = Table(Layout(DISCRETE, capacity, n_step, GAMMA, frame_stack, alpha), streams, seed)
        self.naive = NaiveReplay(capacity, n_step, GAMMA, frame_stack)
        self.rng, self.end_chance, self.open = np.random.default_rng(seed), end_chance, [False] * streams
        # Very uneven speeds, so that a slow stream's windows reach far back.
        self.speeds = 8.0 ** -np.arange(streams) / sum(8.0 ** -np.arange(streams))

    def feed(self, count, crash_chance=0.0):
        rng = self.rng
        records, streams = np.zeros(count, DISCRETE.record), rng.choice(len(self.open), count, p=self.speeds)
        for record, stream in zip(records, streams, strict=True):
            kind = rng.choice([Kind.TRUNCATED, Kind.TERMINATED]) if rng.random() < self.end_chance else Kind.STEP
            kind = kind if self.open[stream] and rng.random() >= crash_chance else Kind.START
            self.open[stream] = kind <= Kind.STEP
            record["kind"], record["obs0"] = kind, rng.normal(size=3)
            record["action"], record["reward"] = rng.integers(4), rng.normal()
            self.naive.add(stream, kind, record["obs0"].tolist(), int(record["action"]), float(record["reward"]))
        self.table.insert(records, streams)

    def assert_same(self, table=None):
        table, rows = table or self.table, self.naive.rows
        assert (table.size, table.next_id) == (len(rows), len(self.naive.every_row))
        batch = all_rows(table)
        assert batch.obs.tolist() == [row[0] for row in rows]
        assert batch.action.tolist() == [row[1] for row in rows]
        assert batch.next_obs.tolist() == [row[4] for row in rows]
        np.testing.assert_allclose(batch.reward, [row[2] for row in rows], atol=1e-5)
        np.testing.assert_allclose(batch.discount, [row[3] for row in rows], rtol=1e-6)


@given(
    capacity=st.sampled_from([1, 2, 37, 64, 200]),
    n_step=st.integers(1, 6),
    frame_stack=st.integers(1, 5),
    end_chance=st.sampled_from([0.0, 0.05, 0.5, 1.0]),
    fragments=st.lists(st.integers(0, 150), min_size=1, max_size=8),
    seed=st.integers(0, 1000),
)
def test_rows_equal_a_naive_buffers_across_chunk_edges_crashes_and_eviction(
    capacity, n_step, frame_stack, end_chance, fragments, seed
):
    feeder = Feeder(capacity, n_step, frame_stack, end_chance=end_chance, seed=seed)
    for count in fragments:
        feeder.feed(count, crash_chance=0.02)
        feeder.assert_same()
    assert feeder.table.incomplete_rows_dropped == feeder.naive.lost


@pytest.mark.parametrize("fragment", [1, 4, 7])
def test_short_windows_get_their_own_discount_whatever_the_fragment_length(fragment):
    feeder = Feeder(1000, n_step=5)
    for _ in range(400 // fragment):
        feeder.feed(fragment)
    feeder.assert_same()
    expected = {0.0, *(round(GAMMA**k, 5) for k in range(1, 6))}
    assert {round(float(discount), 5) for discount in all_rows(feeder.table).discount} == expected


def test_a_hundred_wraps_keep_samples_exact_and_memory_bounded():
    feeder = Feeder(37, n_step=3)
    while feeder.table.next_id < 3700:
        feeder.feed(23)
        block = feeder.table.sample(16, beta=0.4)
        assert block.frames[0].tolist() == [[(row := feeder.naive.every_row[i])[0], row[4]] for i in block.id]
        assert block.id.min() >= feeder.table.next_id - 37
        assert len(feeder.table.log.chunks) <= 2 * 37 + 4 * 4


@pytest.mark.parametrize("capacity", [1, 4095, 4096, 4097])
@pytest.mark.parametrize("end_chance", [0.0, 0.1])
def test_prioritized_replay_keeps_working_when_full(capacity, end_chance):
    feeder = Feeder(capacity, n_step=2, alpha=0.6, end_chance=end_chance)
    for count in (3000, 50, 5000, 1):
        feeder.feed(count)
        block = feeder.table.sample(64, beta=0.4)
        assert block.frames[0][:, 0].tolist() == [feeder.naive.every_row[i][0] for i in block.id]
        assert ((block.weight > 0) & (block.weight <= 1)).all()
        feeder.table.update_priorities(block.id, feeder.rng.exponential(size=64))
    feeder.assert_same()


def test_late_priorities_are_dropped_and_counted_also_after_a_reload():
    feeder = Feeder(50, alpha=1.0)
    feeder.feed(80)
    old = feeder.table.sample(20, beta=1.0).id
    feeder.feed(200)
    entry, listing = save_table(feeder.table, Path("saved"))
    for table in (feeder.table, load_table(entry, CheckedFiles(Path("saved"), listing), DISCRETE)):
        table.update_priorities(old, np.full(20, 1e6))
        assert table.late_priorities_dropped == 20
        assert table.contents().masses.tolist() == [1.0] * 50


def test_a_saved_table_comes_back_with_the_same_rows_and_priorities():
    feeder = Feeder(300, n_step=3, frame_stack=4, alpha=0.5)
    feeder.feed(1003)
    feeder.table.update_priorities(np.arange(feeder.table.oldest_id, feeder.table.next_id), np.arange(300.0))
    entry, listing = save_table(feeder.table, Path("saved"))
    loaded = load_table(entry, CheckedFiles(Path("saved"), listing), DISCRETE)
    feeder.assert_same(loaded)
    np.testing.assert_allclose(loaded.contents().masses, (np.arange(300) + 1e-6) ** 0.5)


def test_a_refused_insert_changes_nothing():
    feeder = Feeder(100, n_step=2, alpha=0.5, streams=1, end_chance=0)
    feeder.feed(10)
    step = np.zeros(1, DISCRETE.record)
    step["kind"] = Kind.TERMINATED
    with pytest.raises(ValueError, match="finite"):
        feeder.table.insert(step, np.zeros(1, int), np.array([1.0, np.nan]))
    feeder.feed(10)
    feeder.assert_same()


def test_sealed_chunks_are_read_only_and_never_copied():
    feeder = Feeder(3200)
    feeder.feed(150)
    first = feeder.table.contents().chunks[0]
    feeder.feed(1000)
    feeder.table.sample(32, beta=0.4)
    assert not first.flags.writeable
    assert np.shares_memory(first, feeder.table.contents().chunks[0])
