"""A table of sequences holds what plain lists of whole episodes say that it should."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from making import DISCRETE, reloaded

from headrace.actors.memory import StoredStates
from headrace.buffer.episodes import episodes_in
from headrace.buffer.layout import Layout
from headrace.buffer.sampler import ShardedSampler, sample_part
from headrace.buffer.table import Table
from headrace.core.memory import MemorySpec
from headrace.core.messages import Sequences
from headrace.core.specs import START_AFTER_LOST_STEP, StepType

GAMMA = 0.9
STARTS = (StepType.START, START_AFTER_LOST_STEP)
ENDS = (StepType.TRUNCATED, StepType.TERMINATED)


class Feeder:
    """Sends interleaved episodes to a table, and lists their sequences. A state is minus its observation."""

    def __init__(self, capacity, length, burn_in, n_step=1, stack=1, alpha=0.0, seed=0, **layout):
        self.memory = MemorySpec(0, 3, True, True, length=length, burn_in=burn_in, stores_state=True)
        self.specs = replace(DISCRETE, memory=self.memory)
        self.table = Table(Layout(self.specs, capacity, n_step, GAMMA, stack, alpha, **layout), 4, seed)
        self.states = StoredStates(self.memory, 4)
        self.rng = np.random.default_rng(seed)
        self.episodes = defaultdict(list)
        self.expected = []

    def feed(self, count):
        rng = self.rng
        records = np.zeros(count, self.specs.record)
        streams = rng.choice(4, count, p=[0.7, 0.2, 0.08, 0.02])  # A slow stream's sequences reach far back.
        for record, stream in zip(records, streams, strict=True):
            episode = self.episodes[stream]
            kind = rng.choice([StepType.STEP, *ENDS, *STARTS], p=[0.88, 0.04, 0.04, 0.02, 0.02])
            if not episode or episode[-1]["kind"] in ENDS:
                kind = StepType.START
            record["kind"], record["obs0"] = kind, rng.normal(size=3)
            if kind not in STARTS:
                record["action"], record["reward"] = rng.integers(4), rng.normal()
            self._note(stream, record.copy())
        self.states.add(records["kind"], streams, -records["obs0"])
        self.table.insert(records, streams, states=self.states.take())

    def _note(self, stream, record):
        episode = self.episodes[stream]
        if record["kind"] in STARTS:
            if record["kind"] == START_AFTER_LOST_STEP and (len(episode) - 1) % self.memory.length:
                self.expected.append(self._last_sequence_of(episode))
            self.episodes[stream] = [record]
            return
        episode.append(record)
        if (len(episode) - 1) % self.memory.length == 0 or record["kind"] in ENDS:
            self.expected.append(self._last_sequence_of(episode))

    def _last_sequence_of(self, episode):
        length, burn_in, layout = self.memory.length, self.memory.burn_in, self.table.layout
        end = len(episode) - 1
        start = (end - 1) // length * length
        times = [min(max(t, 0), end) for t in range(start - burn_in - layout.frame_stack + 1, start + length + 1)]
        unrolled = times[layout.frame_stack - 1 :]
        steps = [start + index % (end - start) for index in range(length)]
        ns = [min(layout.n_step, end - t) for t in steps]
        is_terminal = episode[end]["kind"] == StepType.TERMINATED
        pairs = list(zip(steps, ns, strict=True))
        return {
            "frames": [episode[t]["obs0"] for t in times],
            "shift": ns,
            "action": [episode[t + 1]["action"] for t in steps],
            "reward": [sum(GAMMA**i * episode[t + 1 + i]["reward"] for i in range(n)) for t, n in pairs],
            "discount": [0 if is_terminal and t + n == end else GAMMA**n for t, n in pairs],
            "length": end - start,
            "is_first": [t == 0 for t in unrolled],
            "prev_action": [episode[t]["action"] for t in unrolled],
            "prev_reward": [episode[t]["reward"] for t in unrolled],
            "state": -episode[start - burn_in]["obs0"] if start > burn_in else np.zeros(3),
        }


def sequences_in(block):
    fields = block._asdict() | Sequences(*block.sequences)._asdict() | {"frames": block.frames[0]}
    names = set(fields) - {"weight", "id", "extras", "sequences"}
    return [{name: fields[name][row] for name in names} for row in range(len(block.id))]


def stored(table):
    return sequences_in(table.read(np.arange(table.oldest_id, table.next_id)))


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for name in expected[0]:
        values = [np.array([each[name] for each in side], float) for side in (actual, expected)]
        np.testing.assert_allclose(*values, atol=1e-5, err_msg=name)


def in_order(sequences):
    return sorted(sequences, key=lambda sequence: float(sequence["frames"][-1][0]))


@pytest.mark.parametrize(
    ("length", "burn_in", "n_step", "stack"), [(1, 0, 1, 1), (4, 0, 3, 1), (5, 2, 1, 3), (3, 3, 5, 1), (3, 8, 2, 2)]
)
def test_sequences_are_exact_across_chunks_eviction_and_a_checkpoint(length, burn_in, n_step, stack):
    feeder = Feeder(120, length, burn_in, n_step, stack)
    kept = -(-120 // length)
    for count in (60, 1, 7, 300, 2, 900):
        feeder.feed(count)
        assert_same(stored(feeder.table), feeder.expected[-kept:])
    assert feeder.table.log.first > 0
    (loaded,) = reloaded([feeder.table])
    assert_same(stored(loaded), feeder.expected[-kept:])


def test_sequences_keep_their_states_and_priorities_in_other_shards():
    feeders = [Feeder(200, 4, 6, 2, 2, alpha=1.0, seed=seed) for seed in (1, 2)]
    for feeder in feeders:
        feeder.feed(900)
        ids = np.arange(feeder.table.oldest_id, feeder.table.next_id)
        feeder.table.update_priorities(ids, np.abs(feeder.table.read(ids).frames[0][:, -1, 0]))
    expected = in_order([sequence for feeder in feeders for sequence in feeder.expected[-50:]])
    tables = reloaded([feeder.table for feeder in feeders], [replace(feeders[0].table.layout, capacity=160)] * 3)
    assert_same(in_order([sequence for table in tables for sequence in stored(table)]), expected)

    def call_shards(requests):
        return [sample_part(table, request) for table, request in zip(tables, requests, strict=True)]

    block = ShardedSampler(call_shards, 3, batch_size=1, seed=0).sample(300, beta=1.0)
    by_last_frame = {float(sequence["frames"][-1][0]): sequence for sequence in expected}
    sampled = sequences_in(block)
    assert_same(sampled, [by_last_frame[float(sequence["frames"][-1][0])] for sequence in sampled])
    priorities = np.abs(block.frames[0][:, -1, 0]) + 1e-6
    np.testing.assert_allclose(block.weight, (min(map(abs, by_last_frame)) + 1e-6) / priorities, rtol=1e-4)


def test_a_state_is_stored_for_each_sequence_and_an_observation_once():
    feeder = Feeder(4000, length=20, burn_in=40)
    feeder.feed(500)
    contents = feeder.table.contents()
    assert sum(map(len, contents.chunks.values())) == 500
    assert contents.row_index.states.shape == (len(feeder.expected), 3)
    assert episodes_in(contents).rows == sum(sequence["length"] for sequence in feeder.expected)


def test_each_sampled_sequence_gets_an_n_of_its_own_from_a_range():
    feeder = Feeder(400, length=6, burn_in=0, n_step=4, shortest_n_step=2)
    feeder.feed(300)
    whole = [each for each in sequences_in(feeder.table.sample(200, 0.0)) if each["length"] == 6]
    assert {sequence["shift"][0] for sequence in whole} == {2, 3, 4}
    for sequence in whole:
        n = sequence["shift"][0]
        assert sequence["reward"][0] == pytest.approx(sequence["prev_reward"][1 : n + 1] @ GAMMA ** np.arange(n), 1e-4)


def test_sequences_without_their_states_are_refused_and_change_nothing():
    feeder = Feeder(100, length=2, burn_in=0)
    records = np.zeros(3, feeder.specs.record)
    records["kind"] = StepType.START, StepType.STEP, StepType.STEP
    with pytest.raises(ValueError, match="a recurrent state for each of 1 sequences"):
        feeder.table.insert(records, np.zeros(3, int))
    assert feeder.table.log.next_slot == 0
