"""Tests how the rows of tables become episodes, and what is inferred from them."""

import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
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
from headrace.core.specs import ActionSpec, LeafSpec
from headrace.data import Spaces, limits

WRITERS = {"csv": write_csv, "parquet": write_parquet}
VALVE = Spaces(action=ActionSpec((1,), "float32", low=(-1.0,), high=(1.0,)))


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("with_next", [False, True])
@pytest.mark.parametrize("piece_bytes", [300, 1 << 20])
def test_episodes_that_are_interleaved_and_split_over_files_give_their_own_transitions(
    suffix, with_next, piece_bytes, monkeypatch
):
    monkeypatch.setattr(limits, "PIECE_BYTES", piece_bytes)
    episodes = plant([3, 1, 6, 1, 2, 30, 9, 4, 1, 12, 5])
    rows = interleaved(episodes)
    Path("logs").mkdir()
    for number, first in enumerate(range(0, len(rows), 7)):  # part-10 has to come after part-9
        WRITERS[suffix](f"logs/part-{number}.{suffix}", rows[first : first + 7])
    dataset = opened("logs", columns=WITH_NEXT) if with_next else opened("logs", columns=COLUMNS, separate_files=False)
    wanted = expected(episodes, with_next)
    assert transitions(dataset) == wanted
    assert (len(list(dataset.pieces())) > 1) == (piece_bytes == 300)
    assert (dataset.rows, dataset.records) == (len(wanted), len(dataset.load().records))

    summary = dataset.summary
    returns = [sum(step[2] for step in expected([episode], with_next)) for episode in episodes]
    assert sorted(summary.returns) == sorted(filter(None, returns))
    assert (summary.terminated, summary.truncated, summary.unfinished) == ((4, 4, 3) if with_next else (4, 3, 2))


def test_an_id_that_comes_again_after_an_end_is_a_new_episode():
    episodes = plant([3, 4])
    write_csv("log.csv", [row | {"batch": "same"} for row in in_order(episodes)])
    assert transitions(opened("log.csv", columns=COLUMNS)) == expected(episodes)


def test_a_column_is_found_under_its_name_in_words():
    episodes = plant([3, 4, 5, 2])
    write_csv("log.csv", [row | {"Episode Id": row["batch"]} for row in in_order(episodes)])
    assert transitions(opened("log.csv", columns=COLUMNS | {"episode": None})) == expected(episodes)


def test_several_columns_identify_an_episode_together():
    episodes = plant([3, 4, 5, 2])
    rows = [row | {"line": int(row["batch"][1]) % 2, "day": int(row["batch"][1]) // 2} for row in interleaved(episodes)]
    write_parquet("log.parquet", rows)
    assert transitions(opened("log.parquet", columns=COLUMNS | {"episode": ["line", "day"]})) == expected(episodes)


@pytest.mark.parametrize("with_next", [False, True])
def test_without_ids_an_episode_ends_at_a_flag_and_where_nothing_shows_that_it_goes_on(with_next):
    episodes = plant([3, 4, 5, 2])
    rows = [{name: value for name, value in row.items() if name != "batch"} for row in in_order(episodes)]
    write_csv("a.csv", rows[:12])
    write_csv("b.csv", rows[12:])
    dataset = opened("a.csv", "b.csv", columns=(WITH_NEXT if with_next else COLUMNS) | {"episode": None})
    assert (transitions(dataset), dataset.summary.episodes) == (expected(episodes, with_next), 4)


def test_no_transition_spans_a_missing_row():
    (episode,) = plant([7])
    write_csv("log.csv", [row | {"n": step} for step, row in enumerate(episode) if step != 3])
    by_next = opened("log.csv", columns=WITH_NEXT)
    assert transitions(by_next) == [step for step in expected([episode], True) if step[2] != 3.5]
    by_number = opened("log.csv", columns=COLUMNS | {"step": "n"})
    assert transitions(by_number) == [step for step in expected([episode]) if step[2] not in (2.5, 3.5)]
    for dataset in (by_next, by_number):
        assert dataset.begins_episode.tolist() == [True, False]
        assert "1 gap within episodes" in dataset.summary.notes[0]


def test_rows_in_any_order_keep_their_transitions_if_they_have_next_observations():
    episodes = plant()
    write_csv("log.csv", in_order(episodes)[::-1])
    assert transitions(opened("log.csv", columns=WITH_NEXT)) == expected(episodes, True)


def test_the_last_row_of_an_episode_needs_only_its_observation():
    episodes = plant()
    blank = dict.fromkeys(["valve", "profit", "terminated", "truncated"])
    rows = [row | blank if row is episodes[2][-1] else row for row in interleaved(episodes)]
    for suffix, write in WRITERS.items():
        assert transitions(opened(write(f"log.{suffix}", rows), columns=COLUMNS)) == expected(episodes)


def test_a_time_limit_that_was_logged_as_done_gets_a_note_and_can_be_stated():
    episodes = plant([4, 4, 4, 2])
    rows = [
        {name: row[name] for name in row if name not in ("terminated", "truncated")} | {"done": row is episode[-1]}
        for episode in episodes
        for row in episode
    ]
    write_csv("log.csv", rows)
    assert "set input_config.time_limit to 4" in opened("log.csv", columns=WITH_NEXT).summary.notes[0]
    dataset = opened("log.csv", columns=WITH_NEXT, time_limit=4)
    assert [step[2] for step in transitions(dataset) if step[4]] == [3001.5]
    assert (dataset.summary.terminated, dataset.summary.truncated, dataset.summary.notes) == (1, 3, ())


@pytest.mark.parametrize(
    ("actions", "wanted"),
    [
        ([[0], [2], [1], [9]], ActionSpec((), "int64", (3,), (0,))),
        ([[-1], [1], [1], [0]], ActionSpec((), "int64", (3,), (-1,))),
        ([[True], [False], [True], [True]], ActionSpec((), "int64", (2,), (0,))),
        ([[0, 5], [1, 7], [0, 5], [0, 0]], ActionSpec((2,), "int64", (2, 3), (0, 5))),
        ([[0.0], [2.0], [1.0], [9.0]], ActionSpec((1,), "float32", low=(0,), high=(2,))),
        ([[0, 0.5], [3, -2.0], [1, 0.0], [9, 9.0]], ActionSpec((2,), "float32", low=(0, -2), high=(3, 0.5))),
    ],
)
@pytest.mark.parametrize("suffix", WRITERS)
def test_the_action_space_is_that_of_the_actions_that_were_taken(actions, wanted, suffix):
    names = ["a", "b"][: len(actions[0])]
    rows = [{"obs": 1, "reward": 0, "episode": 0, **dict(zip(names, action, strict=True))} for action in actions]
    dataset = opened(WRITERS[suffix](f"log.{suffix}", rows), columns={"action": names})
    assert (dataset.specs.leaves, dataset.specs.action) == ((LeafSpec((), (1,), "float32"),), wanted)
    assert dataset.load().records["action"][1:].reshape(3, -1).tolist() == actions[:3]


def test_images_stay_bytes_and_a_struct_is_a_dict_observation():
    frames = np.arange(3 * 8 * 8, dtype=np.uint8).reshape(3, 8, 8)
    camera = pa.FixedShapeTensorArray.from_numpy_ndarray(frames)
    obs = pa.StructArray.from_arrays([pa.array([[1, 2], [3, 4], [5, 6]]), camera], ["speed", "camera"])
    pq.write_table(pa.table({"obs": obs, "actions": [0, 1, 0], "rewards": [1, 2, 3], "eps_id": [7] * 3}), "log.parquet")
    dataset = opened("log.parquet")
    camera_leaf = LeafSpec(("camera",), (8, 8), "uint8", scale=1 / 255)
    assert dataset.specs.leaves == (camera_leaf, LeafSpec(("speed",), (2,), "float32"))
    records = dataset.load().records
    assert (records["obs0"].tolist(), records["obs1"].tolist()) == (frames.tolist(), [[1, 2], [3, 4], [5, 6]])


def test_an_algorithms_extra_fields_come_from_columns_of_their_names():
    write_csv("log.csv", [row | {"cost": row["profit"] * 2} for row in in_order(plant())])
    records = opened("log.csv", columns=COLUMNS, spaces=Spaces(extras=(("cost", ()),))).load().records
    assert records["extra0"].tolist() == (records["reward"] * 2).tolist()


def test_held_out_episodes_are_whole_and_the_rest_are_all_the_others(monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 300)
    episodes = plant([5] * 10)
    dataset = opened(write_csv("log.csv", interleaved(episodes)), columns=WITH_NEXT)
    training, held_out = dataset.hold_out(0.3, seed=1)
    numbers = {int(step[0][0]) for step in transitions(held_out)}
    assert len(numbers) == held_out.summary.episodes == 3
    assert transitions(held_out) == expected([episodes[number] for number in numbers], True)
    assert sorted(transitions(training) + transitions(held_out)) == expected(episodes, True)
    assert transitions(dataset.hold_out(0.3, seed=1)[1]) == transitions(held_out)
    assert [part.summary.episodes for part in dataset.hold_out(0.001, seed=0)] == [9, 1]
    assert dataset.hold_out(0, seed=0)[1] is None


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"flow": None}, "flow: the value is missing"),
        ({"flow": float("nan")}, "flow: the value is missing"),
        ({"flow": 1e39}, r"flow: 1e\+39 is not a finite float32"),
        ({"valve": None}, "valve: the value is missing"),
        ({"valve": 1.5}, r"valve: 1.5 is outside the action's bounds, \[-1, 1\]. .* input_config.clip_actions"),
        ({"profit": None}, "profit: the value is missing"),
        ({"profit": float("inf")}, "profit: inf is not a finite"),
        ({"batch": None}, "batch: the value is missing"),
        ({"terminated": None}, "terminated: the value is missing"),
    ],
)
def test_a_bad_value_is_reported_with_its_file_row_and_column(suffix, change, problem):
    rows = in_order(plant())
    # The bad row is the last of its file, so it is known to be a step only once the next file is read.
    WRITERS[suffix](f"a.{suffix}", [*rows[:6], rows[6] | change])
    WRITERS[suffix](f"b.{suffix}", rows[7:])
    row = 8 if suffix == "csv" else 7
    with pytest.raises(InputError, match=f"^a.{suffix}, row {row}, column {problem}"):
        opened(f"*.{suffix}", columns=COLUMNS, spaces=VALVE)


@pytest.mark.parametrize(
    ("columns", "spaces", "message"),
    [
        ({}, None, "has no column obs. Name the right one in input_config.columns.obs. Its columns are batch, temp"),
        (COLUMNS | {"reward": "profits"}, None, "no column profits, which input_config.columns.reward .* mean profit"),
        (COLUMNS | {"reward": "batch"}, None, "row 2, column batch: 'b0' is not a number"),
        (COLUMNS | {"terminated": "flow"}, None, "row 3, column flow: 1.25 is not true or false"),
        (COLUMNS | {"step": "flow"}, None, "row 3, column flow: 1.25 is not a whole number"),
        (COLUMNS | {"episode": "profit", "terminated": "never"}, None, "holds no transition"),
        (COLUMNS | {"action": "wide"}, None, "span 15,001 choices. Give an action_space"),
        (COLUMNS | {"next_obs": "flow"}, None, r"column flow: has the shape \(1,\), and obs needs \(2,\)"),
        (COLUMNS, Spaces(action=ActionSpec((), "int64", (2,), (0,))), "row 2, column valve: -0.25 is outside"),
        (COLUMNS, Spaces((LeafSpec(("a",), (2,), "float32"),)), "has the parts a. Map each of them"),
        (COLUMNS | {"obs": "wide"}, Spaces((LeafSpec((), (), "int64", (3,), (0,)),)), "row 3, column wide: 1000 is"),
    ],
)
def test_columns_that_do_not_fit_are_named(columns, spaces, message):
    write_csv("log.csv", [row | {"wide": 1000 * index, "never": 0} for index, row in enumerate(in_order(plant([16])))])
    with pytest.raises(InputError, match=message):
        opened("log.csv", columns=columns, spaces=spaces)


def test_a_table_in_which_nothing_tells_episodes_apart_is_refused():
    write_csv("log.csv", [{"obs": step, "action": 0.5 * step, "reward": 1} for step in range(3)])
    with pytest.raises(InputError, match="has no column that tells its episodes apart"):
        opened("log.csv")
    assert opened("log.csv", separate_files=True).rows == 2


@pytest.mark.parametrize("lengths", [(3, 4), (3, 6), (3, 5, 2)])
def test_a_file_that_changes_between_the_passes_is_refused(lengths):
    dataset = opened(write_csv("log.csv", in_order(plant([3, 5]))), columns=COLUMNS)
    write_csv("log.csv", in_order(plant(lengths)))
    with pytest.raises(InputError, match=r"log\.csv: has changed while it was being read"):
        dataset.load()


@pytest.mark.slow
def test_a_log_is_never_in_memory_as_a_whole(monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 1 << 16)
    steps = np.arange(100_000)
    obs = pa.FixedSizeListArray.from_arrays(np.zeros(len(steps) * 16, np.float32), 16)
    pq.write_table(pa.table({"obs": obs, "actions": steps % 2, "rewards": steps, "eps_id": steps // 500}), "log.pq")
    opened(write_parquet("first.pq", in_order(plant())), columns=COLUMNS).load()  # so that no import is counted
    tracemalloc.start()
    try:
        total = sum(piece.records.nbytes for piece in opened("log.pq").pieces())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < total / 4
