"""Tests loading demonstrations from each kind of source, and training with them."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from ledger import Ledger, assert_exact
from making import experiment, on_ray, prepared, results, saved_rows

import headrace
from headrace.configs.loading.trials import load_experiments
from headrace.run.preparation.check import as_text, describe
from headrace.run.preparation.demonstrations import load_demonstrations
from headrace.run.preparation.preflight import prepare
from headrace.tools.export import export

DEMO_ENV_ID = 77  # the id of the env that made them


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A run whose replay has wrapped, and ends in mid-episode."""
    keys = {"n_step": 3, "frame_stack": 2, "replay_buffer_config": {"capacity": 150}}
    config = experiment(env="own:Costly", env_config={"id": DEMO_ENV_ID}, **keys) | {"run": "own:Noting"}
    return headrace.train(config, output=tmp_path_factory.mktemp("shown") / "run").path


def rows_of(run, env_id):
    rows = saved_rows(run)
    return sorted(
        str(row) for row in zip(*(each.tolist() for each in rows[:5]), strict=True) if row[0][-1][0] == env_id
    )


@pytest.mark.slow
def test_a_replay_written_out_prefills_another_run_exactly_and_only_once(recorded):
    assert "150 transitions" in export(recorded, "shown.npz")
    keys = {
        "n_step": 3,
        "frame_stack": 2,
        "demonstrations": {"source": "shown.npz"},
        "observation_filter": "MeanStdFilter",
    }
    headrace.train(experiment(steps=100, **keys | {"demonstrations": {}}), output="run")
    for steps in (200, 400):
        headrace.train(experiment(steps=steps, **keys), output="run", resume=True)
        Path("shown.npz").unlink(missing_ok=True)
        assert rows_of("run", DEMO_ENV_ID) == rows_of(recorded, DEMO_ENV_ID)
    assert_exact(saved_rows("run"), n_step=3)


@pytest.mark.slow
@pytest.mark.parametrize("through_ray", [False, True])
def test_a_share_is_in_every_batch_with_its_fields_and_is_never_evicted(recorded, through_ray, request):
    keys = {
        "demonstrations": {"source": recorded, "share": 0.25},
        "replay_buffer_config": {"capacity": 64},
        "callbacks": "own:Callbacks",
        "profile": True,
    }
    if through_ray:
        request.getfixturevalue("shared_ray")
        config = on_ray(env="own:Costly", steps=1200, optimizer={"num_replay_buffer_shards": 2}, **keys)
    else:
        config = experiment(env="own:Costly", steps=1200, **keys)
    result = headrace.train(config | {"run": "own:Noting"}, output="run")
    learners = [row["learners"] for row in results("run") if row["learners"]["num_updates_lifetime"]]
    assert {(each["shown"], each["misflagged"], each["wrong"]) for each in learners} == {(0.25, 0, 0)}
    assert DEMO_ENV_ID not in saved_rows("run").obs[:, 0]
    assert result.metrics["replay"]["ratio"] == pytest.approx(2, rel=0.05)
    assert result.metrics["env_runners"]["custom_metrics"]["twice_max"] == 24


@pytest.mark.usefixtures("shared_ray")
def test_a_prefill_is_divided_among_shards(recorded):
    keys = {"n_step": 3, "frame_stack": 2, "optimizer": {"num_replay_buffer_shards": 2}}
    headrace.train(on_ray(steps=200, demonstrations={"source": recorded}, **keys), output="run")
    assert rows_of("run", DEMO_ENV_ID) == rows_of(recorded, DEMO_ENV_ID)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_minari_dataset_loads_by_id_and_by_folder(data_format, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env, buffers = Ledger({"id": DEMO_ENV_ID}), []
    for _ in range(6):
        steps, observations = [], [env.reset()[0].copy()]
        while not steps or not any(steps[-1][2:]):
            obs, *rest, _ = env.step(action := len(steps) % 4)
            steps.append((action, *rest))
            observations.append(obs.copy())
        columns = dict(
            zip(
                ("actions", "rewards", "terminations", "truncations"),
                map(np.array, zip(*steps, strict=True)),
                strict=True,
            )
        )
        buffers.append(EpisodeBuffer(observations=np.array(observations), **columns))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("ledger/shown-v0", buffers, **spaces, data_format=data_format)

    sources = ["minari:ledger/shown-v0", "minari/ledger/shown-v0"]
    headrace.train(experiment(steps=10, n_step=2, demonstrations={"source": sources}), output="run")
    rows = saved_rows("run")
    assert_exact(rows, n_step=2)
    assert (rows.obs[:, 0] == DEMO_ENV_ID).sum() == 2 * sum(map(len, buffers))
    with pytest.raises(headrace.InputError, match="minari download absent-v0"):
        headrace.train(experiment(demonstrations={"source": "minari:absent-v0"}))


def write(**changes):
    arrays = {
        "observations": np.zeros((3, 4)),
        "actions": [0, 3],
        "rewards": [-4, 5],
        "episode_lengths": [2],
        "terminated": [1],
    }
    np.savez("shown.npz", **arrays | changes)
    return {"source": "shown.npz"}


def test_rewards_are_clipped_as_the_runners_are():
    ready = prepared(demonstrations=write(), clip_rewards=True)
    assert load_demonstrations(ready.experiment, ready.plan, ["shown.npz"]).records["reward"].tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"actions": [0, 4]}, {}, "shown.npz: actions holds 4 in row 1, which is outside"),
        ({}, {"run": "SAC", "env_config": {"continuous": True}}, r"actions holds \[0.0\] in row 0"),
        ({"observations": np.zeros((3, 5))}, {}, r"observations has rows of shape \(5,\), where \(4,\) is needed"),
        ({}, {"replay_buffer_config": {"capacity": 1}}, "2 transitions do not fit a replay of 1"),
        ({}, {"demonstrations": {"source": "absent.npz"}}, "absent.npz: No such file"),
        ({}, {"demonstrations": {"source": ".", "format": "csv"}}, "holds no checkpoint, and no csv file"),
        ({}, {"demonstrations": {"source": "shown.npz", "share": 0.01}}, "gives 0 of the 8 rows"),
    ],
)
def test_demonstrations_that_do_not_fit_are_bad_input(changes, config, message):
    with pytest.raises(headrace.InputError, match=f"demonstrations.s.*{message}"):
        headrace.train(experiment(**{"demonstrations": write(**changes)} | config), output="run")
    assert not Path("run").exists()


def test_a_table_is_read_as_its_keys_say_and_check_prints_what_it_holds():
    header = "batch;n;a;b;c;d;a2;b2;c2;d2;valve;profit;broke;stopped\n"
    rows = [
        "x;0;1;0;0;0;2;0;0;0;-1;1.000;0;0",
        "x;1;2;0;0;0;3;0;0;0;7;0,5;1;0",  # terminated at the time limit
        "y;0;1;0;0;0;2;0;0;0;0;2;0;0",
        "y;5;2;0;0;0;3;0;0;0;0;2;0;1",  # after a gap
        "z;0;4;0;0;0;5;0;0;0;0;3;0;0",
    ]
    Path("one.log").write_text(header + "\n".join(rows))
    Path("two.log").write_text(header + "z;1;5;0;0;0;6;0;0;0;0;4;1;0")
    config = experiment(
        "SAC",
        "ledger:AnySpaces",
        env_config={"obs": spaces.Box(-9, 9, (4,)), "action": spaces.Box(10, 20, (1,))},
        demonstrations={
            "source": "*.log",
            "columns": {
                "obs": ["a", "b", "c", "d"],
                "next_obs": ["a2", "b2", "c2", "d2"],
                "action": "valve",
                "reward": "profit",
                "episode": "batch",
                "step": "n",
                "time": "n",
                "terminated": "broke",
                "truncated": "stopped",
            },
            "format": "csv",
            "decimal": ",",
            "separate_files": True,
            "time_limit": 2,
            "actions_normalized": True,
            "clip_actions": True,
        },
    )
    trial = describe(load_experiments(config)[0], with_env=True)
    assert "6 transitions in 4 episodes of length 1 to 2, from 2 files" in as_text(trial)
    assert "returns        252.875 on average, from 3 to 1000.5" in as_text(trial)
    assert "episode ends   1 terminated, 2 truncated, 1 unfinished" in as_text(trial)
    assert "actions        Box(10, 20, shape=(1,))" in as_text(trial)
    assert sum("The data has 1 gap" in notice for notice in trial["notices"]) == 1

    ready = prepare(load_experiments(config)[0])
    records = load_demonstrations(ready.experiment, ready.plan, ["*.log"]).records
    assert records["action"][records["kind"] > 0, 0].tolist() == [10, 20, 15, 15, 15, 15]


def test_the_columns_of_a_dict_observation_are_mapped_in_the_config():
    Path("shown.csv").write_text("episode,x,y,gear,action,reward\n0,1,2,0,1,5\n0,3,4,2,,\n")
    space = spaces.Dict(place=spaces.Box(-9, 9, (2,)), gear=spaces.Discrete(3))
    demonstrations = {"source": "shown.csv", "columns": {"obs": {"place": ["x", "y"], "gear": "gear"}}}
    ready = prepared(env="ledger:AnySpaces", env_config={"obs": space}, demonstrations=demonstrations)
    records = load_demonstrations(ready.experiment, ready.plan, ["shown.csv"]).records
    assert (records["obs0"].tolist(), records["obs1"].tolist()) == ([0, 2], [[1, 2], [3, 4]])


def test_a_key_for_reading_gets_a_notice_without_a_source():
    (loaded,) = load_experiments(experiment(demonstrations={"time_limit": 5}))
    assert ["time_limit: has no effect without demonstrations.source" in each for each in loaded.notices] == [True]
