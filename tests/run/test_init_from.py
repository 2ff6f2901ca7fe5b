"""Tests starting a new run from the networks of another."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from making import experiment, newest, results

import headrace
from headrace.checkpoint.store import LEARNER
from headrace.configs import SACConfig
from headrace.configs.loading.trials import load_experiments
from headrace.errors import InputError
from headrace.learner.fine_tuning import state_with_networks
from headrace.run.preparation.check import describe

FIXTURES = Path(__file__).parent.parent / "fixtures"
SOURCE = FIXTURES / "format_3/sac"


def like_the_source(steps, **changes):
    config = json.loads((SOURCE / "expected.json").read_text())["experiment"]
    return config | {"stop": {"timesteps_total": steps}, "config": config["config"] | changes}


@pytest.mark.slow
@pytest.mark.parametrize("through_ray", [False, True])
def test_a_new_run_has_the_networks_and_the_filter_and_nothing_else(through_ray, request):
    if through_ray:
        request.getfixturevalue("shared_ray")
    source = newest(shutil.copytree(SOURCE, Path("source")))
    config = like_the_source(20, n_step=2, num_env_runners=int(through_ray), seed=7)
    headrace.train(config | {"init_from": "source"}, output="run")

    tuned = newest("run")
    old, new = (each.files.read_arrays(LEARNER) for each in (source, tuned))
    fresh = {name for name in new if "_moments/" in name or name == "updates"}
    assert all(not new[name].any() for name in fresh)
    assert all(old[name].any() for name in fresh if name.endswith("count"))
    assert (new["key"] != old["key"]).any()
    networks = new.keys() - fresh - {"key"}
    assert {name.split("/")[1] for name in networks} == {"actor", "critics", "target_critics", "log_alpha"}
    np.testing.assert_equal({name: new[name] for name in networks}, {name: old[name] for name in networks})
    steps = tuned.manifest.env_steps
    assert 20 <= steps < 50
    assert steps <= tuned.obs_stats().observations - source.obs_stats().observations < 2 * steps
    assert len(headrace.load_replay("run")) <= steps
    assert [result["training_iteration"] for result in results("run")] == [1]
    if through_ray:
        return

    shutil.rmtree("source")  # a resume needs only the run's own checkpoint
    resumed = headrace.train(config | {"init_from": "source", "stop": {"timesteps_total": 90}}, "run", resume=True)
    assert resumed.metrics["learners"]["num_updates_lifetime"] == (90 - 50) * 2 // 8


def policy_arrays(run):
    return headrace.load_policy(run).get_weights()


def test_a_builder_takes_the_key():
    config = like_the_source(20)
    builder = SACConfig().environment(config["env"]).training(**config["config"])
    assert builder.init_from is None
    algo = builder.training(init_from=SOURCE).build()
    np.testing.assert_equal(algo.get_policy().get_weights(), policy_arrays(SOURCE))
    algo.stop()
    assert load_experiments(builder.to_dict())[0].options.init_from == str(SOURCE)


@pytest.mark.long
@pytest.mark.usefixtures("shared_ray")
def test_each_trial_of_a_sweep_starts_from_the_source_which_is_checked_first():
    shutil.copytree(SOURCE, "source")
    with pytest.raises(InputError, match="twin_q: is False, but"):
        headrace.train(like_the_source(20, twin_q={"grid_search": [True, False]}) | {"init_from": "source"}, "sweep")
    assert not Path("sweep").exists()
    config = like_the_source(20, actor_lr={"grid_search": [0.1, 0.2]}) | {"init_from": "source"}
    first, second = headrace.train(config, "sweep").trials
    for trial in (first, second):  # They end before their first update.
        np.testing.assert_equal(policy_arrays(trial.path), policy_arrays(SOURCE))


def test_a_field_can_stay_new_and_an_array_that_does_not_fit_is_named():
    source = newest(SOURCE)
    saved = source.files.read_arrays(LEARNER)
    settings = source.settings.model_copy(update={"initial_alpha": 0.5})
    state = state_with_networks(saved, settings, source.specs, seed=0, fresh_fields=["log_alpha"])
    assert state["algorithm/log_alpha/params"] == pytest.approx(np.log(0.5))
    del saved["algorithm/log_alpha/params"]
    with pytest.raises(InputError, match="have no algorithm/log_alpha/params"):
        state_with_networks(saved, settings, source.specs, seed=0)


def test_a_source_that_does_not_fit_is_refused_before_anything_is_written():
    for config, source, problem in [
        (like_the_source(20, twin_q=False), SOURCE, "twin_q: is False, but .* or remove init_from"),
        (experiment("DQN"), SOURCE, "is of SAC"),
        (experiment("DQN"), FIXTURES / "best_2", "init_from: .* is only a policy"),
        (experiment("DQN"), "nowhere", "init_from: nowhere: does not exist"),
    ]:
        with pytest.raises(InputError, match=problem):
            headrace.train(config | {"init_from": str(source)}, output="run")
        with pytest.raises(InputError, match=problem):
            describe(load_experiments(config | {"init_from": str(source)})[0], with_env=True)
        assert not Path("run").exists()
    with pytest.raises(InputError, match="init_from: nowhere: does not exist"):
        describe(load_experiments(experiment() | {"init_from": "nowhere"})[0], with_env=False)
    with pytest.raises(InputError, match="init_from: starts a new run, and restore continues"):
        load_experiments(experiment() | {"init_from": "a", "restore": "b"})
