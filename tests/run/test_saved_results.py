"""Tests `load_results`, and the metrics that `evaluate` reports for a saved run."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from ledger import length_of
from making import experiment

import headrace
from headrace.errors import InputError
from headrace.tools.evaluate import evaluate

STEPS = "num_env_steps_sampled_lifetime"
FIXTURES = Path(__file__).parent.parent / "fixtures"


def line(iteration, **values):
    required = {"training_iteration": iteration, "time_total_s": 0.5, "timestamp": 1.0, STEPS: 100 * iteration}
    return json.dumps(required | values) + "\n"


@pytest.fixture
def started():
    Path("run").mkdir()
    Path("run/params.json").write_text('{"max_policy_lag": 100}')
    return Path("run")


def test_a_run_that_is_being_written_gives_its_whole_lines_with_nan_for_what_they_lack(started):
    assert headrace.load_results(started) == {}
    lines = [line(1, learners={"loss": None}), line(2, learners={"loss": 0.25}, late=7), line(3)[:-9]]
    (started / "result.json").write_text("".join(lines))
    results = headrace.load_results(started)
    expected = {"training_iteration": [1, 2], "time_total_s": [0.5, 0.5], "timestamp": [1, 1], STEPS: [100, 200]}
    np.testing.assert_equal(results, expected | {"learners/loss": [np.nan, 0.25], "late": [np.nan, 7]})
    assert (results[STEPS].dtype, results["late"].dtype) == (np.int64, np.float64)


def test_what_is_not_one_of_our_run_directories_is_named(started):
    shutil.copytree(FIXTURES / "best_2", started / "best/checkpoint_000001")
    Path("empty").mkdir()
    Path("rllib").mkdir()
    Path("rllib/params.json").write_text('{"lr": 0.1}')
    Path("summary.json").write_text("{}")
    for path, problem in {
        "missing": "does not exist",
        "run/params.json": "is not a directory",
        "run/best": "holds weights, and not the logs",
        "run/best/checkpoint_000001": "holds weights, and not the logs",
        "empty": "holds no result.json",
        "rllib": "a run of another tool",
        ".": "is a sweep. Give one of its run directories",
    }.items():
        with pytest.raises(InputError, match=problem):
            headrace.load_results(path)


@pytest.mark.slow
def test_a_resumed_run_has_one_history_which_is_that_of_its_csv():
    every_iteration = {"checkpoint_config": {"checkpoint_frequency": 1}}
    first = headrace.train(experiment(steps=400) | every_iteration, output="run")
    shutil.rmtree(first.checkpoint)
    headrace.train(experiment(steps=600), output="run", resume=True)
    results = headrace.load_results("run")
    assert results[STEPS].tolist() == [200, 400, 600]
    rows = list(csv.DictReader(Path("run/progress.csv").read_text().splitlines()))
    np.testing.assert_equal(results, {key: [float(row[key] or "nan") for row in rows] for key in rows[0]})


def test_evaluate_summarises_the_metrics_in_the_envs_info():
    played = evaluate(FIXTURES / "best_2", episodes=3, seed=0, env_config={"id": 0})
    costs = [length_of(0, episode) - 0.5 for episode in range(3)]  # the last step's, which is the step's number + 0.5
    assert played["episode_lengths"] == [cost + 0.5 for cost in costs]
    metrics = played["custom_metrics"]
    assert [metrics[f"cost_{name}"] for name in ("mean", "min", "max")] == [np.mean(costs), min(costs), max(costs)]
    assert evaluate(FIXTURES / "format_3/dqn", episodes=1, seed=0)["custom_metrics"] == {}
