"""Tests when an episode goes on in another file, and what a column of times shows."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from logged import (
    COLUMNS,
    WITH_NEXT,
    expected,
    in_order,
    interleaved,
    opened,
    plant,
    transitions,
    write_csv,
    write_parquet,
)

from headrace import InputError
from headrace.data import limits

MORNING = datetime(2025, 1, 31, 8)


def unfinished(lengths):
    return [[row | {"terminated": False, "truncated": False} for row in episode] for episode in plant(lengths)]


def write_files(*files):
    for number, rows in enumerate(files):
        write_csv(f"{number}.csv", rows)


@pytest.mark.parametrize("piece_bytes", [100, 1 << 20])
@pytest.mark.parametrize(
    "ids_by_file",
    [
        [[0], [0], [0]],
        [[0, 1, 2], [0, 1, 2]],
        [[0], [0, 1]],
        [[0, 1, 2], [1, 2, 3]],  # Episodes have been filtered out.
        [[2, 0, 1], [1, 2, 0]],  # Episodes are written as they end.
        [[0, 1], [1, 2], [0, 1]],
    ],
)
def test_files_that_number_their_episodes_afresh_are_never_joined(ids_by_file, piece_bytes, monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", piece_bytes)
    episodes = unfinished([3] * sum(map(len, ids_by_file)))
    remaining = iter(episodes)
    write_files(*([row | {"batch": id_} for id_ in ids for row in next(remaining)] for ids in ids_by_file))
    dataset = opened("*.csv", columns=COLUMNS)
    assert (transitions(dataset), dataset.summary.episodes) == (expected(episodes), len(episodes))
    (note,) = dataset.summary.notes
    assert "read as a new episode" in note
    assert "input_config.separate_files" in note

    stated = opened("*.csv", columns=COLUMNS, separate_files=True)
    assert (transitions(stated), stated.summary.notes) == (expected(episodes), ())


def test_ids_that_come_again_after_an_end_need_no_note():
    episodes = plant([3, 4])
    write_files(*([row | {"batch": 0} for row in episode] for episode in episodes))
    dataset = opened("*.csv", columns=COLUMNS)
    assert (transitions(dataset), dataset.summary.notes) == (expected(episodes), ())


@pytest.mark.parametrize("rows_in_file", [2, 4, 5, 11])
def test_the_ids_alone_join_one_log_that_was_cut_into_files(rows_in_file):
    episodes = unfinished([3, 9, 2, 6])
    rows = in_order(episodes)
    write_files(*(rows[first : first + rows_in_file] for first in range(0, len(rows), rows_in_file)))
    dataset = opened("*.csv", columns=COLUMNS)
    assert (transitions(dataset), dataset.summary.episodes, dataset.summary.notes) == (expected(episodes), 4, ())


def test_interleaved_episodes_with_only_their_ids_end_with_each_file_unless_they_are_said_to_go_on():
    episodes = unfinished([8, 8, 8])
    rows = interleaved(episodes)
    write_files(rows[:12], rows[12:])
    parts = [[row for row in half if row in episode] for half in (rows[:12], rows[12:]) for episode in episodes]
    dataset = opened("*.csv", columns=COLUMNS)
    assert transitions(dataset) == expected(parts)
    assert "in a later file 3 times" in dataset.summary.notes[0]
    assert transitions(opened("*.csv", columns=COLUMNS, separate_files=False)) == expected(episodes)


@pytest.mark.parametrize("columns", [WITH_NEXT, COLUMNS | {"step": "n"}, COLUMNS | {"time": "at"}])
def test_a_column_that_shows_what_follows_tells_a_split_episode_from_a_reused_id(columns):
    episodes = unfinished([4, 5, 6])
    split, old, new = (
        [row | {"batch": id_, "n": step, "at": MORNING + timedelta(day, minutes=step)} for step, row in enumerate(rows)]
        for id_, day, rows in zip((0, 1, 1), (0, 0, 1), episodes, strict=True)
    )
    write_files(split[:2] + old, split[2:] + new)
    dataset = opened("*.csv", columns=columns)
    assert transitions(dataset) == expected(episodes, with_next=columns is WITH_NEXT)
    assert (dataset.summary.episodes, dataset.summary.notes) == (3, ())


def write_json(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("suffix", "time_at"),
    [
        ("csv", lambda minutes: 60 * minutes),
        ("csv", lambda minutes: MORNING + timedelta(minutes=minutes)),
        ("json", lambda minutes: f"{(MORNING + timedelta(minutes=minutes)).isoformat()}Z"),
        ("parquet", lambda minutes: MORNING + timedelta(minutes=minutes)),
        (
            "parquet",
            lambda minutes: (MORNING + timedelta(minutes=minutes)).replace(tzinfo=UTC),
        ),
        ("parquet", lambda minutes: timedelta(minutes=minutes)),
    ],
)
def test_no_transition_spans_a_long_pause_or_a_time_that_goes_back(suffix, time_at):
    parts = unfinished([4, 3, 3])
    minutes = [0, 1, 2.3, 3, 5, 6, 7, 0, 1, 2]
    rows = [row | {"batch": 0, "at": time_at(minute)} for row, minute in zip(in_order(parts), minutes, strict=True)]
    path = {"csv": write_csv, "json": write_json, "parquet": write_parquet}[suffix](f"log.{suffix}", rows)
    dataset = opened(path, columns=COLUMNS | {"time": "at"})
    assert transitions(dataset) == expected(parts)
    assert dataset.begins_episode.tolist() == [True, False, True]
    assert opened(path, columns=COLUMNS | {"time": "at", "episode": None}).summary.episodes == 3


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2025 08:00"] * 3, "row 2, column at: '01/02/2025 08:00' is not a time in ISO 8601"),
        (["2025-01-31 08:00", "noon", ""], "row 3, column at: 'noon' is not a time in ISO 8601"),
        (["2025-01-31 08:00", "2025-01-31 08:01", ""], "row 4, column at: the value is missing"),
    ],
)
def test_a_time_that_cannot_be_read_is_named(times, message):
    write_csv("log.csv", [row | {"at": time} for row, time in zip(plant([3])[0], times, strict=True)])
    with pytest.raises(InputError, match=message):
        opened("log.csv", columns=COLUMNS | {"time": "at"})
