"""Tests evaluations and checkpoints whose intervals are given in env steps or in seconds."""

import json
import time
from itertools import pairwise
from pathlib import Path

import pytest
from making import experiment, newest, on_ray

import headrace
from headrace.configs.loading.trials import load_experiments
from headrace.configs.schema.intervals import parse_interval
from headrace.run.pipeline.in_process import FinishedEvaluation, InProcessPipeline
from headrace.run.timers import Position, Timer

STEPS = "num_env_steps_sampled_lifetime"
EVALUATED_AT = "evaluation/num_updates_lifetime"
LONG_ITERATIONS = {"min_sample_timesteps_per_iteration": 100_000, "min_time_s_per_iteration": 1000}


def checkpoint_steps(run):
    return [newest(path).manifest.result[STEPS] for path in sorted(Path(run).glob("checkpoint_*"))]


@pytest.fixture
def evaluated_steps(monkeypatch):
    """Gets the env step at which each evaluation starts."""
    steps = []
    evaluate = InProcessPipeline.evaluate

    def noting(pipeline, env_steps, policy):
        steps.append(env_steps)
        return evaluate(pipeline, env_steps, policy)

    monkeypatch.setattr(InProcessPipeline, "evaluate", noting)
    return steps


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (5, (5, "iterations")),
        ("5", (5, "iterations")),
        ("5000 steps", (5000, "env_steps")),
        ("25_000steps", (25_000, "env_steps")),
        ("1e5 steps", (100_000, "env_steps")),
        ("0.5 s", (0.5, "seconds")),
        ("10 min", (600, "seconds")),
        ("2h", (7200, "seconds")),
    ],
)
def test_both_keys_read_an_amount_and_its_unit(value, expected):
    config = experiment(evaluation_interval=value) | {"checkpoint_config": {"checkpoint_frequency": value}}
    (loaded,) = load_experiments(config)
    assert parse_interval(loaded.settings.evaluation_interval) == expected
    assert parse_interval(loaded.options.checkpoint_config.checkpoint_frequency) == expected


@pytest.mark.parametrize("value", ["0 steps", "2.5 steps", "-3 s", "5 days", "1.2.3 s", "1e999 s", "s", 1.5, -1, True])
def test_a_value_that_names_no_interval_is_refused_with_examples(value):
    with pytest.raises(headrace.InputError, match=r"evaluation_interval: must be a number of .* 5000 steps, 30 s"):
        load_experiments(experiment(evaluation_interval=value))


def test_a_sweep_can_vary_the_interval():
    trials = load_experiments(experiment(evaluation_interval={"grid_search": ["100 steps", "2 s", 3]}))
    assert [trial.settings.evaluation_interval for trial in trials] == ["100 steps", "2 s", 3]


def test_seconds_count_from_the_last_restart_and_after_a_resume_from_the_next_multiple():
    timer = Timer("30 s", Position(7, 900, seconds=70))
    assert [timer.is_due(Position(8, 10**9, seconds)) for seconds in (89, 90, 500)] == [False, True, True]
    timer.restart(Position(8, 1000, seconds=119))
    assert [timer.is_due(Position(9, 10**9, seconds)) for seconds in (120, 148, 149)] == [False, False, True]


@pytest.mark.slow
def test_steps_hold_within_long_iterations_and_across_a_resume(evaluated_steps):
    for steps in (330, 700):
        config = experiment(steps=steps, evaluation_interval="150 steps", num_envs_per_env_runner=2, **LONG_ITERATIONS)
        config["checkpoint_config"] = {"checkpoint_frequency": "250 steps"}
        headrace.train(config, output="run", resume=True)
    assert evaluated_steps == [150, 300, 330, 450, 600, 700]
    assert checkpoint_steps("run") == [250, 330, 500, 700]
    results = headrace.load_results("run")
    assert results[STEPS].tolist() == [150, 250, 300, 330, 450, 500, 600, 700]
    assert results[EVALUATED_AT].tolist() == [(steps - 50) // 4 for steps in (150, 150, 300, 330, 450, 450, 600, 700)]
    assert json.loads(Path("run/params.json").read_text())["evaluation_interval"] == "150 steps"


@pytest.mark.slow
def test_seconds_end_long_iterations_and_leave_out_the_time_of_an_evaluation(monkeypatch):
    clock = [time.monotonic()]
    advance = InProcessPipeline.advance
    evaluate = InProcessPipeline.evaluate
    evaluated_at = []

    def in_one_second(*arguments):
        clock[0] += 1
        return advance(*arguments)

    def in_twenty_seconds(*arguments):
        evaluated_at.append(clock[0])
        clock[0] += 20
        return evaluate(*arguments)

    monkeypatch.setattr("headrace.run.driver.time", type("Clock", (), {"monotonic": lambda: clock[0], "time": float}))
    monkeypatch.setattr(InProcessPipeline, "advance", in_one_second)
    monkeypatch.setattr(InProcessPipeline, "evaluate", in_twenty_seconds)
    config = experiment(steps=200, evaluation_interval="9.5 s", evaluation_duration=1, **LONG_ITERATIONS)
    headrace.train(config | {"checkpoint_config": {"checkpoint_frequency": "1.25 min"}}, output="run")
    assert len(evaluated_at) > 6
    assert {round(later - earlier) for earlier, later in pairwise(evaluated_at[:-1])} == {30}
    saved_at = [newest(path).manifest.result["time_total_s"] for path in sorted(Path("run").glob("checkpoint_*"))]
    assert saved_at[:2] == pytest.approx([90, 180])  # The 75 s end in the middle of an evaluation.


@pytest.mark.slow
def test_an_evaluation_that_is_due_during_another_starts_as_soon_as_that_has_finished(evaluated_steps, monkeypatch):
    advance = InProcessPipeline.advance
    now = [0]

    def noting(*arguments):
        stats = advance(*arguments)
        now[0] = stats.env_steps
        return stats

    monkeypatch.setattr(InProcessPipeline, "advance", noting)
    monkeypatch.setattr(FinishedEvaluation, "done", lambda *_: now[0] >= 230)
    headrace.train(experiment(evaluation_interval="100 steps", **LONG_ITERATIONS), output="run")
    first, postponed, *others = evaluated_steps
    assert (first, others) == (100, [300, 400])
    assert 230 <= postponed < 240


@pytest.mark.usefixtures("shared_ray")
def test_through_ray_steps_hold_within_long_iterations():
    config = on_ray(steps=3000, runners=1, env_config={"sleep": 0.0005}, evaluation_interval="1000 steps")
    config["config"] |= LONG_ITERATIONS
    headrace.train(config | {"checkpoint_config": {"checkpoint_frequency": "1000 steps"}}, output="run")
    assert [steps // 1000 for steps in checkpoint_steps("run")] == [1, 2, 3]
    first, *_, last = sorted({updates for updates in headrace.load_results("run")[EVALUATED_AT] if updates > 0})
    assert 0 < first < last == 2950 // 4
