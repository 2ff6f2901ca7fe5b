"""Reads an offline run's data in one pass: into the replay, and into the samples by which its policy is judged."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from headrace.actors.record_checks import clip_rewards
from headrace.buffer.episodes import Episodes
from headrace.buffer.layout import Layout
from headrace.buffer.table import Table
from headrace.core.messages import Block
from headrace.core.next_action import with_next_actions
from headrace.core.running_stats import RunningMeanStd
from headrace.core.specs import StepType
from headrace.data import Dataset
from headrace.run.pipeline.plan import Plan
from headrace.run.preparation.prepared import OfflineData

# Of larger data, each sample is a random part with at most so many transitions, and so many bytes.
MAX_HELD_OUT_TRANSITIONS = 10_000
MAX_FQE_TRANSITIONS = 200_000
MAX_FIRST_STEPS = 2000
MAX_SAMPLE_BYTES = 64 << 20
SAMPLE_SEED = 0


@dataclass(frozen=True)
class LoadedData:
    """What a run keeps of its data beside the replay. The samples hold one-step transitions, whatever `n_step` is."""

    checksum: int  # of the training episodes, as the replay holds them
    obs_stats: RunningMeanStd  # of the training episodes
    discounted_return_mean: float
    held_out: Block | None
    transitions: Block | None  # of all episodes, for fitted Q evaluation
    first_steps: Block | None  # with which some of the episodes begin
    horizons: np.ndarray  # for each of `first_steps`, the number of steps over which its return counts


def load(data: OfflineData, plan: Plan, table: Table | None, for_fqe: bool) -> LoadedData:
    """Adds the training episodes to the table, if there is one, and returns the rest of what the run needs."""
    layout = replace(plan.replay.layout, n_step=1, shortest_n_step=None, alpha=0.0)
    summary = data.summary
    held_out = _Sample(data.held_out.rows if data.held_out else 0, MAX_HELD_OUT_TRANSITIONS, layout)
    transitions = _Sample(summary.transitions if for_fqe else 0, MAX_FQE_TRANSITIONS, layout)
    first_steps = _Sample(summary.episodes if for_fqe else 0, MAX_FIRST_STEPS, layout)
    checksum = 0
    obs_stats = RunningMeanStd.none(plan.specs)
    discounted_sum = 0.0
    horizons = []

    for dataset in filter(None, (data.training, data.held_out)):
        is_held_out = dataset is data.held_out
        for piece, begins_episode in _pieces(dataset, plan):
            if not is_held_out:
                checksum = _checksum(piece, checksum)
                obs_stats = obs_stats.merged(RunningMeanStd.of(piece.records, plan.specs))
                if table:
                    table.add_episodes(piece)
            steps = _Steps.of(piece, begins_episode)
            discounted_sum += steps.discounted_sum(layout.gamma)
            if not (is_held_out or for_fqe):
                continue
            one_step = Table(replace(layout, capacity=piece.rows), streams=1)
            one_step.add_episodes(piece)
            if is_held_out:
                held_out.offer(one_step, np.arange(piece.rows))
            transitions.offer(one_step, np.arange(piece.rows))
            taken = first_steps.offer(one_step, steps.first_rows)
            # An episode that was cut off counts up to its own length. One that ended by itself could have gone on.
            horizons.append(np.where(steps.is_terminated, summary.lengths.max(), steps.lengths)[taken])

    return LoadedData(
        checksum=checksum,
        obs_stats=obs_stats,
        discounted_return_mean=discounted_sum / summary.episodes,
        held_out=held_out.block(),
        transitions=transitions.block(),
        first_steps=first_steps.block(),
        horizons=np.concatenate([np.zeros(0, np.int64), *horizons]),
    )


def _pieces(dataset: Dataset, plan: Plan) -> Iterator[tuple[Episodes, np.ndarray]]:
    """Yields each piece in the replay's form, and whether each of its START records begins an episode."""
    begins_episode = dataset.begins_episode
    for piece in dataset.pieces():
        if plan.specs.extras != dataset.specs.extras:
            piece = piece._replace(records=with_next_actions(piece.records, dataset.specs, plan.specs))
        clip_rewards(piece.records, plan.settings.clip_rewards)
        starts = np.count_nonzero(piece.records["kind"] == StepType.START)
        yield piece, begins_episode[:starts]
        begins_episode = begins_episode[starts:]


def _checksum(piece: Episodes, so_far: int) -> int:
    """Continues a CRC-32 over a piece, without its padding and its links, and whatever the size of the pieces."""
    records = piece.records
    fields = [name for name in records.dtype.names or () if name != "back"]
    packed = np.empty(len(records), [(name, records.dtype[name]) for name in fields])
    for name in fields:
        packed[name] = records[name]
    return zlib.crc32(packed.view(np.uint8).data, so_far)


@dataclass(frozen=True)
class _Steps:
    """Says how the transitions of a piece, which are numbered as a one-step table's rows, fall into episodes."""

    rewards: np.ndarray  # of each transition
    first_rows: np.ndarray  # of each episode, as are the next two
    lengths: np.ndarray
    is_terminated: np.ndarray

    @classmethod
    def of(cls, piece: Episodes, begins_episode: np.ndarray) -> "_Steps":
        step_types = piece.records["kind"]
        is_start = step_types == StepType.START
        episode_of_record = np.cumsum(begins_episode)[np.cumsum(is_start) - 1]
        # A transition starts at each sampled step, and that step's record holds its reward.
        records = np.flatnonzero(~is_start)[piece.sampled]
        _, first_rows, lengths = np.unique(episode_of_record[records], return_index=True, return_counts=True)
        last_records = records[first_rows + lengths - 1]
        return cls(
            piece.records["reward"][records], first_rows, lengths, step_types[last_records] == StepType.TERMINATED
        )

    def discounted_sum(self, gamma: float) -> float:
        """Returns the sum of the episodes' discounted returns."""
        step_in_episode = np.arange(len(self.rewards)) - np.repeat(self.first_rows, self.lengths)
        return float(self.rewards @ gamma**step_in_episode)


class _Sample:
    """Keeps a random choice among a known number of transitions, which are offered to it a piece at a time."""

    def __init__(self, total: int, limit: int, layout: Layout) -> None:
        size = min(total, limit, math.ceil(MAX_SAMPLE_BYTES / layout.sampled_row_bytes))
        self._chosen = np.sort(np.random.default_rng(SAMPLE_SEED).choice(total, size, replace=False))
        self._offered = 0
        self._parts: list[Block] = []

    def offer(self, table: Table, ids: np.ndarray) -> np.ndarray:
        """Reads the chosen ones among these rows of the table, and returns their places among the ids."""
        start, end = np.searchsorted(self._chosen, [self._offered, self._offered + len(ids)])
        taken = self._chosen[start:end] - self._offered
        self._offered += len(ids)
        if len(taken):
            self._parts.append(table.read(ids[taken]))
        return taken

    def block(self) -> Block | None:
        """Returns the transitions that have been read, or None if there are none."""
        return Block.combined(self._parts, lambda *arrays: np.concatenate(arrays)) if self._parts else None
