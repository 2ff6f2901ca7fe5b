"""The learning suite makes only the curves that it lacks, and the evidence page shows the curves that are kept."""

import argparse
import importlib
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    names = ("tasks", "suite", "report", "efficiency")
    return SimpleNamespace(**{name: importlib.import_module(f"learning_{name}") for name in names})


@pytest.mark.slow
def test_a_stopped_suite_goes_on_and_makes_a_curve_again_only_for_other_settings(benchmarks, monkeypatch):
    suite, tasks = benchmarks.suite, benchmarks.tasks
    task = tasks.Task("cartpole-dqn", 1000, peer=None, greedy_episodes=2, timed=True)
    given = argparse.Namespace(work=Path("work"), curves=Path("curves"))
    real, commands = suite.output_of, []

    def stopped_in_its_first_evaluation(*arguments):
        commands.append(arguments[3])
        if commands == ["train", "evaluate"]:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(suite, "output_of", stopped_in_its_first_evaluation)
    with pytest.raises(KeyboardInterrupt):
        suite.run_if_missing(task, tasks.HEADRACE, 7, given)
    (log,) = Path("work").glob("*/run/result.json")
    last_row = json.loads(log.read_text().splitlines()[-1])
    first_cpu_s = float(log.parents[1].joinpath("cpu_s").read_text())

    for _ in range(2):
        suite.run_if_missing(task, tasks.HEADRACE, 7, given)
    assert commands == ["train", "evaluate"] * 2
    (curve,) = tasks.load_curves(given.curves, task, tasks.HEADRACE)
    steps, cpu_s, episode_return = curve.points[-1]
    assert (steps, episode_return) == (1000, round(last_row["env_runners"]["episode_return_mean"], 1))
    assert cpu_s > first_cpu_s > 0  # of both commands that trained
    assert (curve.seed, len(curve.greedy_returns)) == (7, 2)
    assert tasks.load_curves(given.curves, replace(task, steps=2000), tasks.HEADRACE) == []


def test_the_report_divides_medians_of_mean_greedy_returns(benchmarks):
    def curves(*scores):
        return [benchmarks.tasks.Curve("", "", 0, "", 1, [(50, 1, 0)], [score - 1, score + 1]) for score in scores]

    task = benchmarks.tasks.Task("cartpole-dqn", 50, peer="SB3", published=7)
    table = benchmarks.report.table({task: {"Headrace": curves(900, 30, 10), "SB3": curves(20, 60)}})
    assert "| `cartpole-dqn` | 50 | **30** (900, 30, 10) | SB3: **40** (20, 60) | 0.75 | 7 |" in table


@pytest.mark.slow
def test_timed_tasks_are_compared_with_their_baseline_by_steps_and_by_time(benchmarks):
    def curves(*scores):
        return [benchmarks.tasks.Curve("", "", 0, "", 1, [(20, 5, 0), (50, 3 * each, 0)], [each]) for each in scores]

    sac = benchmarks.tasks.Task("sac", 50, peer=None, timed=True)
    xqc = replace(sac, config="xqc", baseline="sac", published=7)
    group = {sac: curves(20, 60), xqc: curves(900, 70, 10), replace(xqc, config="later"): []}
    table = benchmarks.efficiency.table([group])
    assert "| `sac` | 50 | **40** (20, 60) |  | 2.0 |  |" in table
    assert "| `xqc` | 50 | **70** (900, 70, 10) | 1.75 | 3.5 | 7 |" in table
    assert "| `later` | 50 | not measured |  |  | 7 |" in table
    benchmarks.efficiency.draw(group, Path("plot.png"))
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_evidence_page_is_that_of_the_kept_curves_and_of_todays_configs(benchmarks, monkeypatch):
    page = ROOT / "docs/evidence.md"
    shutil.copy(page, ".")
    monkeypatch.setattr("sys.argv", ["learning_report.py", "--docs", "."])
    benchmarks.report.main()
    assert Path("evidence.md").read_text() == page.read_text()
    assert {plot.name for plot in Path("evidence").iterdir()} == {
        plot.name for plot in (ROOT / "docs/evidence").iterdir()
    }
