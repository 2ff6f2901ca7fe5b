"""Tests finding a source's files, and reading the sources that hold whole episodes."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from logged import COLUMNS, expected, in_order, opened, plant, transitions, write_csv, write_parquet
from making import all_rows, newest, saved_rows

from headrace import InputError
from headrace.buffer.table import Table
from headrace.configs.schema.data import InputSettings
from headrace.core.paths import copy_file, to_path
from headrace.core.specs import ActionSpec
from headrace.data import Spaces, limits, open_dataset

EPISODES = plant([3, 1, 6, 4, 2, 9, 5])
SAVED_RUN = Path(__file__).parents[1] / "fixtures/format_3/sac"


def arrays_of(episodes):
    rows = in_order(episodes)
    return {
        "observations": np.array(
            [[episode[0]["temperature"], step * 1.25] for episode in episodes for step in range(len(episode) + 1)]
        ),
        "actions": np.array([row["valve"] for row in rows]),
        "rewards": np.array([row["profit"] for row in rows]),
        "episode_lengths": [len(episode) for episode in episodes],
        "terminated": [episode[-1]["terminated"] for episode in episodes],
    }


def test_a_folder_a_glob_a_list_and_a_uri_give_the_same_episodes(tmp_path):
    rows = in_order(EPISODES)
    Path("logs [1]/later").mkdir(parents=True)
    first = write_parquet("logs [1]/a.parquet", rows[:5])
    second = Path("logs [1]/later/b.csv.gz")
    second.write_bytes(gzip.compress(Path(write_csv("logs [1]/.draft.csv", rows[5:])).read_bytes()))
    Path("logs [1]/README.md").write_text("not data")
    uri = f"memory://{tmp_path.name}"
    for file in (Path(first), second):
        copy_file(file, to_path(uri) / file.name)
    for sources in (["logs [1]"], ["logs*/**/*.*[tz]"], [first, second], [uri]):
        assert transitions(opened(*sources, columns=COLUMNS)) == expected(EPISODES)


@pytest.mark.parametrize("source", ["log.csv", "*.csv"])
def test_a_relative_path_is_also_looked_up_beside_the_config(source):
    Path("project").mkdir()
    write_csv("project/log.csv", in_order(EPISODES))
    dataset = open_dataset([source], InputSettings(columns=COLUMNS), directory=Path("project"))
    assert transitions(dataset) == expected(EPISODES)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("log.xlsx", "Save its sheet as CSV"),
        ("log.parquet", "cannot be read as parquet"),
        ("log.json", "line 1: is not valid JSON"),
        ("log.csv.gz", "cannot be read as csv"),
        ("log.zip", "cannot be read as a zip archive"),
        ("log.npz", "cannot be read as plain arrays"),
        ("log.dat", "If it is not an .npz file, set input_config.format"),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_named(name, message):
    Path(name).write_text("something else")
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        opened(name)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_an_npz_file_is_read_in_pieces_and_can_be_held_out(save, order, monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 300)
    arrays = arrays_of(EPISODES)
    save("log.npz", **arrays | {"observations": np.array(arrays["observations"], order=order)})
    dataset = opened("log.npz")
    assert transitions(dataset) == expected(EPISODES, True)
    assert (len(list(dataset.pieces())) > 1) == (order == "C")
    assert dataset.specs.action == ActionSpec((1,), "float32", low=(-0.25,), high=(0.5,))
    assert dataset.summary.returns.tolist() == [sum(row["profit"] for row in episode) for episode in EPISODES]
    training, held_out = dataset.hold_out(0.4, seed=0)
    assert sorted(transitions(training) + transitions(held_out)) == expected(EPISODES, True)
    assert (held_out.summary.episodes, held_out.load().rows) == (3, held_out.rows)


@pytest.mark.parametrize(("name", "value"), [("observations", np.nan), ("rewards", np.inf), ("actions", 7)])
def test_a_row_of_an_npz_file_is_counted_from_the_files_start(name, value, monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 100)
    arrays = arrays_of(EPISODES)
    arrays[name][27] = value
    np.savez("log.npz", **arrays)
    with pytest.raises(InputError, match=f"log.npz: {name} holds .* in row 27,"):
        opened("log.npz", spaces=Spaces(action=ActionSpec((1,), "float32", low=(-1,), high=(1,))))


def test_the_keys_for_actions_and_time_limits_apply_to_whole_episodes_too():
    np.savez("log.npz", **arrays_of(EPISODES))
    spaces = Spaces(action=ActionSpec((1,), "float32", low=(0,), high=(8,)))
    dataset = opened("log.npz", spaces=spaces, actions_normalized=True, time_limit=5, columns=COLUMNS)
    assert [step[1] for step in transitions(dataset)] == [[4 + 4 * step[1][0]] for step in expected(EPISODES, True)]
    assert dataset.summary.terminated == 2
    assert dataset.summary.notes == ("input_config.columns has no effect, since no source is a table.",)


def test_sources_of_different_kinds_make_one_dataset():
    np.savez("log.npz", **arrays_of(EPISODES[:2]))
    dataset = opened(write_csv("log.csv", in_order(EPISODES[2:])), "log.npz", columns=COLUMNS)
    assert transitions(dataset) == sorted(expected(EPISODES[:2], True) + expected(EPISODES[2:]))


def test_a_runs_replay_brings_its_spaces_and_fills_a_table_with_the_same_transitions(monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 500)
    dataset = opened(SAVED_RUN)
    checkpoint = newest(SAVED_RUN)
    assert dataset.specs == checkpoint.specs
    table = Table(checkpoint.replay()[0].layout, streams=1)
    for piece in dataset.pieces():
        table.add_episodes(piece)

    def listed(rows):
        return sorted(map(str, zip(*(each.tolist() for each in rows[:5]), strict=True)))

    assert listed(all_rows(table)) == listed(saved_rows(SAVED_RUN))
    assert table.size == dataset.rows


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_brings_its_spaces(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(limits, "PIECE_BYTES", 300)
    buffers = [
        EpisodeBuffer(
            observations=arrays_of([episode])["observations"],
            actions=np.array([[row["valve"]] for row in episode], np.float32),
            rewards=[row["profit"] for row in episode],
            terminations=[row["terminated"] for row in episode],
            truncations=[row["truncated"] for row in episode],
        )
        for episode in EPISODES
    ]
    minari.create_dataset_from_buffers("a-v0", buffers, observation_space=Box(0, 99, (2,)), action_space=Box(-3, 3))
    dataset = opened("minari:a-v0")
    assert (transitions(dataset), dataset.specs.action.high) == (expected(EPISODES, True), (3,))


@pytest.mark.slow
def test_only_tables_need_the_offline_extra():
    np.savez("log.npz", **arrays_of(EPISODES))
    write_csv("log.csv", in_order(EPISODES))
    code = (
        "import sys; sys.modules['pyarrow'] = None; from logged import opened\n"
        "print(opened('log.npz').rows, 'jax' in sys.modules); opened('log.csv')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert done.stdout == "30 False\n"
    assert "log.csv needs the offline extra" in done.stderr
