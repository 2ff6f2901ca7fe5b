"""Tests sweeps, and Headrace as a Ray Tune trainable."""

import json
from pathlib import Path
from statistics import fmean, stdev

import pytest
from making import experiment, results

import headrace
from headrace.configs.loading.trials import load_experiments
from headrace.run.reporting.sweep_summary import format_table, summarise

tune = pytest.importorskip("ray.tune")
on_shared_ray = pytest.mark.usefixtures("shared_ray")


@on_shared_ray
def test_a_failed_trial_does_not_stop_the_others_and_the_table_has_each_settings_spread(capfd):
    faults = [None, {"kind": "raise", "at": 20}]
    config = experiment(
        seed=None, env="CartPole-v1", env_wrappers=[{"ledger:Failing": {"fault": {"grid_search": faults}}}]
    )
    with pytest.raises(headrace.RunError, match="2 of 4 trials failed"):
        headrace.train({"sweep": config | {"num_samples": 2}}, output="out")
    told = capfd.readouterr().err
    saved = sorted(path.parent for path in Path("out").glob("*/checkpoint_*"))
    finished = [path for path in saved if results(path)[-1]["num_env_steps_sampled_lifetime"] == 400]
    assert len(saved) == 4  # a failed trial keeps its steps too
    assert len({json.loads((path / "params.json").read_text())["seed"] for path in finished}) == 2
    returns = [results(path)[-1]["env_runners"]["episode_return_mean"] for path in finished]
    good, bad = json.loads(Path("out/summary.json").read_text())
    assert (good["return_mean"], good["return_std"], bad["finished"]) == (fmean(returns), stdev(returns), 0)
    assert all(text in told for text in ("the ledger does not balance", "2 of 2", "0 of 2", f"{fmean(returns):.2f}"))
    with pytest.raises(headrace.InputError, match="already holds a run"):
        headrace.train({"sweep": config | {"num_samples": 2}}, output="out")


@on_shared_ray
def test_trials_that_each_need_most_of_ray_take_turns(monkeypatch):
    monkeypatch.setattr("headrace.cluster.machine.cores", lambda: 64)
    config = experiment(num_env_runners=1, num_cpus_per_env_runner=2, num_cpus_for_main_process=2) | {"num_samples": 2}
    result = headrace.train(config, output="out")
    assert [trial.metrics["num_env_steps_sampled_lifetime"] for trial in result.trials] == [400, 400]
    earlier, later = sorted([row["timestamp"] for row in results(trial.path)] for trial in result.trials)
    assert earlier[-1] < later[0]


@on_shared_ray
def test_a_trial_larger_than_ray_is_refused():
    config = experiment(num_env_runners=1, num_cpus_per_env_runner=9, resource_timeout_s=0) | {"num_samples": 2}
    with pytest.raises(headrace.InputError, match=r"10 CPUs \(9 for runners \+ 1 for the learner\)"):
        headrace.train(config, output="out")


@on_shared_ray
def test_a_users_scheduler_can_pause_a_trial_and_it_goes_on_from_its_checkpoint(tmp_path):
    from headrace.tune import Trainable

    class PauseOnce(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.PAUSE if result["training_iteration"] == 2 else self.CONTINUE

    space = experiment(env="CartPole-v1")
    (result,) = tune.Tuner(
        Trainable,
        param_space={"env": space["env"], "run": "DQN", **space["config"], "lr": tune.loguniform(1e-4, 1e-2)},
        tune_config=tune.TuneConfig(scheduler=PauseOnce(), metric="env_runners/episode_return_mean", mode="max"),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path / "tune"),
            stop={"training_iteration": 4},
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
            verbose=0,
        ),
    ).fit()
    assert (result.error, result.metrics["iterations_since_restore"]) == (None, 2)
    assert result.metrics["num_env_steps_sampled_lifetime"] == len(headrace.load_replay(result.checkpoint.path)) == 800


def test_the_table_is_aligned_and_shows_a_setting_as_it_is_written():
    numbers = {"trials": 2, "finished": 1, "return_mean": 1234.5, "return_std": None, "env_steps_mean": 400}
    assert format_table([{"setting": "keys=[bold]", **numbers}]).splitlines() == [
        "setting      finished  mean return  std  mean steps",
        "keys=[bold]    1 of 2     1,234.50    -         400",
    ]


def test_a_trial_that_was_interrupted_is_left_out_of_the_summary():
    trials = load_experiments(experiment(steps=400) | {"num_samples": 2})
    metrics = [
        {"num_env_steps_sampled_lifetime": steps, "env_runners": {"episode_return_mean": score}}
        for steps, score in ((400, 7.0), (250, 1.0))
    ]
    (summary,) = summarise(trials, [headrace.Result(Path(), Path(), each) for each in metrics])
    assert (summary["finished"], summary["trials"], summary["return_mean"]) == (1, 2, 7.0)
