"""Each example runs as it stands, and learns."""

import math
import runpy
from pathlib import Path

import pytest

import headrace
from headrace.configs.loading.trials import load_experiments

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"
LAST_NUMBER = {
    "custom_algorithm": (-300, 0),
    "custom_env": (0.95, 1),
    "custom_network": (200, 500),
    "multi_agent": (3, 3),
    "hindsight": (0.95, 1),
    "offline": (4, 10),
    "recurrent": (-300, 0),
    "replay_alone": (0.9**4 - 1e-3, 0.9**4 + 1e-3),
}
MARKS = dict.fromkeys(
    ["custom_algorithm", "hindsight", "offline", "recurrent"], (pytest.mark.long, pytest.mark.timeout(600))
)


def config_of(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["CONFIG"]


@pytest.fixture
def printed_by(monkeypatch, capsys):
    def run(name):
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return [line.rpartition(" ")[2] for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in LAST_NUMBER])
def test_it_reaches_its_goal(name, printed_by):
    lowest, highest = LAST_NUMBER[name]
    assert lowest <= float(printed_by(name)[-1]) <= highest


def test_the_custom_algorithm_makes_its_first_updates(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    config = config_of("custom_algorithm") | {"stop": {"num_env_steps_sampled_lifetime": 1100}}
    learners = headrace.train(config).metrics["learners"]
    assert learners["num_updates_lifetime"] > 0
    assert 0 < learners["critic_loss"] < math.inf


def test_the_lock_opens_with_demonstrations_and_not_without(printed_by):
    assert printed_by("demonstrations") == ["0.0", "1.0"]


def test_the_sweep_has_two_trials_for_each_rate():
    assert sorted(trial.settings.lr for trial in load_experiments(config_of("sweep"))) == [1e-6, 1e-6, 1e-3, 1e-3]


@pytest.mark.long
@pytest.mark.usefixtures("shared_ray")
def test_the_sweep_finds_the_rate_that_learns(printed_by):
    assert printed_by("sweep")[-1].endswith("lr=0.001")


def test_no_example_is_left_out():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*LAST_NUMBER, "demonstrations", "sweep"}
