"""Tests reading the files that RLlib writes."""

import base64
import json
import os
import pickle
import zipfile
from pathlib import Path

import lz4.frame
import msgpack
import numpy as np
import pytest
from logged import expected, opened, plant, transitions, write_parquet

from headrace import InputError
from headrace.data import limits
from headrace.data.packed import Unreadable, unpack_array

EPISODES = plant()
WANTED = expected(EPISODES, with_next=True)


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


def sample_batch(rows):
    return {
        "type": "SampleBatch",
        "eps_id": [int(row["batch"][1:]) for row in rows],
        "obs": [[row["temperature"], row["flow"]] for row in rows],
        "new_obs": [[row["next temperature"], row["next flow"]] for row in rows],
        "actions": [[row["valve"]] for row in rows],
        "rewards": [row["profit"] for row in rows],
        "dones": [row["terminated"] or row["truncated"] for row in rows],
        "truncateds": [row["truncated"] for row in rows],
        "infos": [{} for _ in rows],
    }


def fragments(length):
    rows = [row for episode in EPISODES for row in episode]
    return [sample_batch(rows[first : first + length]) for first in range(0, len(rows), length)]


def steps():
    return [{name: values[0] for name, values in line.items() if name != "infos"} for line in fragments(1)]


def compressed(line):
    return line | {name: packed(np.array(line[name], np.float32)) for name in ("obs", "new_obs")}


def write_json(lines):
    Path("log.json").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return "log.json"


LINES = {
    "fragments": fragments(5),
    "compressed": [compressed(line) for line in fragments(5)],
    "compressed steps": [compressed(line) for line in fragments(1)],
    "plain steps": steps(),
    "one policy": [{"type": "MultiAgentBatch", "policy_batches": {"default_policy": line}} for line in fragments(5)],
}


@pytest.mark.parametrize("form", LINES)
def test_json_lines_give_their_transitions_also_when_zipped(form, monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 1000)
    assert transitions(opened(write_json(LINES[form]))) == WANTED
    with zipfile.ZipFile("log.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("log.json")
        archive.writestr("__MACOSX/._log.json", "not data")
    assert transitions(opened("log.zip")) == WANTED


def test_integers_that_are_written_as_text_are_a_discrete_action():
    dataset = opened(write_json([fragments(3)[0] | {"actions": ["-1", "0", "1"]}]))
    assert (dataset.specs.action.classes, dataset.specs.action.starts) == ((3,), (-1,))


@pytest.mark.parametrize("prepare", [dict, compressed])
def test_parquet_with_a_step_in_each_row_gives_its_transitions(prepare):
    assert transitions(opened(write_parquet("log.parquet", [prepare(step) for step in steps()]))) == WANTED


def encode_numpy(value):
    """Encodes as msgpack-numpy does, which pickles an array of objects."""
    if not isinstance(value, np.ndarray):
        return {b"nd": False, b"type": value.dtype.str, b"data": value.tobytes()}
    if value.dtype == object:
        return {b"nd": True, b"type": value.dtype.descr, b"kind": b"O", b"shape": value.shape, b"data": value.dumps()}
    return {b"nd": True, b"type": value.dtype.str, b"kind": b"", b"shape": value.shape, b"data": value.tobytes()}


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def episode_row(rows, lookback, as_dict=False):
    batch = sample_batch(rows)
    observations = [np.array(obs, np.float32) for obs in [*batch["obs"], batch["new_obs"][-1]]]
    data = {
        "observations": [{"plant": obs} for obs in observations] if as_dict else observations,
        "actions": [np.array(action, np.float32) for action in batch["actions"]],
        "rewards": [np.float32(reward) for reward in batch["rewards"]],
        "infos": np.array([MakesAFolder()]),
    }
    state = {name: {"data": values, "lookback": lookback, "finalized": False} for name, values in data.items()}
    state |= {"id_": rows[0]["batch"], "is_terminated": rows[-1]["terminated"], "is_truncated": rows[-1]["truncated"]}
    return {"item": msgpack.packb(state, default=encode_numpy)}


@pytest.mark.parametrize("as_dict", [False, True])
def test_parquet_with_a_part_of_an_episode_in_each_row_gives_its_transitions(as_dict):
    firsts = [episode_row(episode[:2], 0, as_dict) for episode in EPISODES]
    rests = [episode_row(episode[1:], 1, as_dict) for episode in EPISODES if len(episode) > 2]
    dataset = opened(write_parquet("log.parquet", firsts + rests))
    assert (transitions(dataset), dataset.summary.episodes) == (WANTED, len(EPISODES))
    assert dataset.specs.leaves[0].path == (("plant",) if as_dict else ())
    assert not Path("ran").exists()


def test_episodes_that_rllib_has_serialised_give_their_transitions():
    """RLlib 2.61's `SingleAgentEpisode` held `plant()`, with the step's parity as the second part of a Tuple.

    Each episode was cut after two steps, with a lookback of one, and every other part was turned into arrays.
    """
    dataset = opened(Path(__file__).parent.parent / "fixtures" / "rllib_episodes.parquet")
    assert (transitions(dataset), dataset.summary.episodes) == (expected(plant(), with_next=True), 5)
    assert [leaf.path for leaf in dataset.specs.leaves] == [(0,), (1,)]
    records = dataset.load().records
    assert records["obs1"][:, 0].tolist() == (records["obs0"][:, 1] / 1.25 % 2).tolist()


CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("array", [CUBE, CUBE.T, CUBE.transpose(1, 0, 2), CUBE[:, ::2], CUBE.astype(">i2"), CUBE.sum()])
def test_a_pickled_array_is_read_in_any_layout(array, protocol):
    assert np.array_equal(unpack_array(packed(array, protocol)), array)


@pytest.mark.parametrize("value", [MakesAFolder(), np.array([MakesAFolder()]), np.array(["text"])])
def test_a_pickle_of_anything_but_numbers_is_refused_and_not_run(value):
    with pytest.raises(Unreadable, match="only"):
        unpack_array(packed(value))
    with pytest.raises(InputError, match=r"log.json, line 1, column obs: holds a pickle"):
        opened(write_json([fragments(5)[0] | {"obs": packed(value)}]))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [1, 2, None, 4, 5]}, "line 2, step 3, column rewards: the value is missing"),
        ({"obs": [[1, 2], [1, None], [1, 2], [1, 2], [1, 2]]}, "line 2, step 2, column obs: the value is missing"),
        ({"obs": [[1, 2], [1, 2], [1, 2], [1], [1, 2]]}, r"line 2, step 4, column obs: has the shape \(1,\)"),
        ({"actions": [[0.0]]}, "line 2, column actions: must have 5 values, as rewards has"),
        ({"obs": packed(CUBE)[:40]}, "line 2, column obs: cannot be read as one of RLlib's compressed arrays"),
        ({"policy_batches": {"a": {}, "b": {}}}, "line 2: holds the steps of 2 policies"),
    ],
)
def test_a_bad_line_is_reported_with_its_step_and_column(change, message):
    first, second, *_ = fragments(5)
    with pytest.raises(InputError, match=f"log.json, {message}"):
        opened(write_json([first, second | change]))


# These are from Ray's rllib/tests/data: cartpole/small.json, cartpole/large.json, cartpole/cartpole-v1_large/ and
# pendulum/enormous.zip.
@pytest.mark.slow
@pytest.mark.skipif("HEADRACE_OFFLINE_FILES" not in os.environ, reason="needs RLlib's sample data")
@pytest.mark.parametrize(
    ("name", "transitions", "episodes", "mean_return"),
    [
        ("cartpole-small.json", 102, 3, 34),
        ("cartpole-large.json", 4137, 21, 197),
        ("cartpole-parquet", 4137, 21, 197),
        ("pendulum-enormous.zip", 16_231, 82, -143),
    ],
)
def test_rllibs_own_files_have_their_known_episodes(name, transitions, episodes, mean_return):
    dataset = opened(Path(os.environ["HEADRACE_OFFLINE_FILES"], name))
    summary = dataset.summary
    assert (dataset.load().rows, summary.episodes, round(summary.mean_return)) == (transitions, episodes, mean_return)
