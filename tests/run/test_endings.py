"""However a run ends, its last sound state is saved, and it can go on from there."""

import errno
import gc
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from ledger import Ledger, assert_exact
from making import experiment, newest, on_ray, plan_for, results, saved_rows

import headrace
from headrace.checkpoint.store import checkpoints_in
from headrace.learner.learner import Learner
from headrace.run.driver import Driver
from headrace.run.interrupts import Interrupts
from headrace.run.stepwise import Algorithm

STEPS = "num_env_steps_sampled_lifetime"


def failing(kind, at, **fault):
    return {"fault": {"kind": kind, "at": at, **fault}}


def signalling(kind, at, number=signal.SIGTERM):
    return failing(kind, at, signal=int(number), pid=os.getpid())


def saved_counts(run="run"):
    manifest = newest(run).manifest
    return manifest.env_steps, manifest.updates


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "at", "message"), [("raise", 331, "does not balance"), ("sys.exit", 131, r"sys\.exit\(0\)")]
)
def test_an_env_that_fails_leaves_every_step_before_it_and_the_run_goes_on_from_there(kind, at, message):
    with pytest.raises(headrace.RunError, match=rf"(?s){message}.*--resume continues from \S+checkpoint_\d+\.$"):
        headrace.train(experiment(env_config=failing(kind, at)), output="run")
    assert saved_counts() == (at - 1, (at - 1 - 50) // 4)
    assert results("run")[-1][STEPS] == len(saved_rows("run").reward) == at - 1
    metrics = headrace.train(experiment(), output="run", resume=True).metrics
    assert (metrics["replay"]["size"], metrics["learners"]["num_updates_lifetime"]) == (400, 350 // 4)
    assert_exact(saved_rows("run"))


def test_an_evaluation_env_that_fails_costs_the_training_nothing():
    keys = {"evaluation_interval": 1, "evaluation_config": {"env_config": failing("raise", 2)}}
    with pytest.raises(headrace.RunError, match="the evaluation env"):
        headrace.train(experiment(**keys), output="run")
    assert saved_counts() == (200, 150 // 4)


@pytest.mark.parametrize("error", [OSError(errno.EMFILE, "Too many open files"), ZeroDivisionError("a bug")])
def test_an_error_in_the_driver_is_named_for_what_it_is_and_loses_nothing(error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr("headrace.run.driver.RunNotices.at_result", fail)
    with pytest.raises((headrace.RunError, ZeroDivisionError), match=error.args[-1]) as raised:
        headrace.train(experiment(), output="run")
    assert "could not be written" not in str(raised.value)
    assert saved_counts() == (200, 150 // 4)


@pytest.mark.slow
def test_a_run_keeps_one_rolling_checkpoint_by_the_clock(monkeypatch):
    save_rolling, saves = Driver._save_rolling, []

    def save_and_copy(driver, stats):
        """A copy of the directory is what a SIGKILL at this moment would leave."""
        save_rolling(driver, stats)
        assert driver.saver.is_free(60, must_have_worked=True)
        saves.append(checkpoints_in(Path("run")))
        if stats.env_steps > 200 and not Path("killed").exists():
            shutil.copytree("run", "killed")

    headrace.train(experiment() | {"checkpoint_config": {"rolling_interval_s": None}}, output="plain")
    monkeypatch.setattr(Driver, "_save_rolling", save_and_copy)
    monkeypatch.setattr("headrace.run.saving.saver.MAX_ROLLING_FRACTION", 1e9)
    headrace.train(experiment() | {"checkpoint_config": {"rolling_interval_s": 1e-9}}, output="run")
    monkeypatch.setattr(Driver, "_save_rolling", save_rolling)
    assert len(saves) > 3
    assert all(len(found) == 1 for found in saves)
    assert [path.name for path in checkpoints_in(Path("run"))] == ["checkpoint_000002"]
    assert newest("run").files.listing == newest("plain").files.listing  # it changes nothing that is learned

    steps, _ = saved_counts("killed")
    shutil.copytree("killed", "unfinished")
    result = headrace.train(experiment() | {"stop": {"training_iteration": 2}}, output="unfinished", resume=True)
    assert result.metrics[STEPS] >= 400  # the part of an iteration that a rolling checkpoint holds ends no run
    assert newest("killed").path.name == f"checkpoint_000001_step_{steps}"
    shutil.copy("run/result.json", "killed")  # with results that came after the checkpoint
    headrace.train(experiment(steps=500), output="killed", resume=True)
    assert [each[STEPS] for each in results("killed")] == [200, steps, steps + 200, 500]
    assert [path.name for path in checkpoints_in(Path("killed"))] == ["checkpoint_000004"]
    assert len(saved_rows("killed").reward) == 500


def test_a_signal_ends_an_evaluation_at_its_next_step(capfd):
    endless = {"lengths": [10**9], "log": "."} | signalling("signal", 30)
    config = experiment(evaluation_interval=1, evaluation_config={"env_config": endless | {"id": 7}})
    with pytest.raises(SystemExit, match="143"):
        headrace.train(config, output="run")
    assert saved_counts()[0] == 200
    assert [path.read_text() for path in Path().glob("7-*.steps")] == ["30"]
    assert "evaluation_sample_timeout_s" not in capfd.readouterr().err


def test_a_signal_that_breaks_the_evaluation_env_still_ends_the_run_as_a_signal():
    config = experiment(evaluation_interval=1, evaluation_config={"env_config": signalling("raise", 2)})
    with pytest.raises(SystemExit, match="143"):
        headrace.train(config, output="run")
    assert saved_counts()[0] == 200


@pytest.mark.slow
def test_a_signal_leaves_owed_updates_to_the_resumed_run(monkeypatch):
    monkeypatch.setattr("headrace.run.pipeline.in_process.OWED_UPDATES_S", 0)
    keys = {"training_intensity": 8 * 500, "num_steps_sampled_before_learning_starts": 10}
    with pytest.raises(SystemExit, match="143"):
        headrace.train(experiment(steps=13, env_config=signalling("signal", 12), **keys), output="run")
    assert saved_counts() == (12, 500)
    headrace.train(experiment(steps=13, **keys), output="run", resume=True)
    assert saved_counts() == (13, 1500)


def test_a_cpu_learner_with_slow_updates_asks_for_short_blocks(monkeypatch):
    monkeypatch.setattr("headrace.learner.learner.MAX_CPU_BLOCK_FLOPS", 1e3)
    plan = plan_for()
    assert plan.make_learner().initial_result().max_block_updates == 1 < plan.replay.limiter_config.max_block_updates


def test_a_signal_breaks_into_an_env_that_hangs(monkeypatch):
    monkeypatch.setattr("headrace.run.pipeline.env_watch.HURRY_S", 0.3)
    with pytest.raises(KeyboardInterrupt):
        headrace.train(experiment(env_config=signalling("hang", 301, signal.SIGINT)), output="run")
    assert saved_counts()[0] == 300


def test_an_env_that_hangs_in_process_is_warned_of_and_then_shown(monkeypatch, capfd):
    monkeypatch.setattr("headrace.run.pipeline.env_watch.STALL_NOTICE_S", 0.3)
    with pytest.raises(headrace.RunError, match=r"(?s)in _misbehave.*stall_timeout_s"):
        headrace.train(experiment(env_config=failing("hang", 301), stall_timeout_s=2), output="run")
    assert "the learner waits for the env" in capfd.readouterr().err
    assert saved_counts()[0] == 300


def test_a_signal_waits_for_the_learner_to_start_and_then_leaves_nothing(monkeypatch):
    initial_result, finished = Learner.initial_result, []

    def interrupted(learner):
        signal.raise_signal(signal.SIGTERM)
        finished.append(initial_result(learner))
        return finished[-1]

    monkeypatch.setattr(Learner, "initial_result", interrupted)
    with pytest.raises(SystemExit, match="143"):
        headrace.train(experiment(), output="run")
    assert finished
    assert not Path("run").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_ctrl_c_that_python_drops_at_start_up_still_ends_the_run():
    class Finalised:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def build(config):
        Finalised()
        return Ledger(config)

    with pytest.raises(KeyboardInterrupt):
        headrace.train(experiment(env=build), output="run")
    assert not Path("run").exists()


def test_a_signal_at_start_up_lets_an_import_finish(monkeypatch):
    Path("slow_to_import.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nopen('done', 'w').close()")
    monkeypatch.syspath_prepend(".")

    def start_up():
        with Interrupts():
            import slow_to_import  # noqa: F401

            time.sleep(100)

    with pytest.raises(KeyboardInterrupt):
        start_up()
    assert Path("done").exists()


def test_a_signal_in_a_scripts_own_loop_is_saved_and_then_reaches_the_scripts_handler():
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(saved_counts()[0]))
    try:
        algorithm = Algorithm(experiment(steps=1000, env_config=signalling("signal", 260)), "run")
        assert [algorithm.train()[STEPS] for _ in range(3)] == [200, 260, 460]
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [260]
    del algorithm  # as when the script ends without `stop`
    assert saved_counts()[0] == 460


@pytest.mark.parametrize("moment", ["callback", "evaluation"])
def test_a_signal_outside_the_steps_of_a_scripts_run_is_saved_before_its_handler(moment):
    class Signalling:
        def on_train_result(self, result):
            signal.raise_signal(signal.SIGTERM)

    in_evaluation = {"evaluation_config": {"env_config": signalling("signal", 2)}}
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(saved_counts()[0]))
    try:
        algorithm = Algorithm(experiment(**{"callbacks": Signalling} if moment == "callback" else in_evaluation), "run")
        algorithm.train()
        algorithm.evaluate()
    finally:
        signal.signal(signal.SIGTERM, before)
    algorithm.stop()
    assert seen == [200]


@pytest.mark.slow
def test_a_script_that_goes_on_after_an_error_is_saved_at_its_end():
    algorithm = Algorithm(experiment(steps=1000, env_config=failing("raise", 100)), "run")
    with pytest.raises(headrace.RunError):
        algorithm.train()
    steps = algorithm.train()[STEPS]
    del algorithm
    gc.collect()
    assert saved_counts()[0] == steps > 200


@pytest.mark.slow
def test_stopping_after_a_nan_in_the_learner_leaves_the_sound_checkpoint():
    config = experiment(steps=1000, env="faulty:Overflowing", td_error_loss_fn="mse")
    algorithm = Algorithm(config | {"checkpoint_config": {"num_to_keep": 1}}, "run")
    algorithm.train()
    sound = Path(algorithm.save())
    algorithm.train()
    with pytest.raises(headrace.RunError, match="loss"):
        algorithm.train()
    algorithm.stop()
    assert checkpoints_in(Path("run").absolute()) == [sound]


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize(("kind", "message"), [("infinity", "inf"), ("hang", "waits for steps from runner 1")])
def test_through_ray_an_env_that_hangs_or_gives_no_number_leaves_a_checkpoint(kind, message):
    config = on_ray(steps=5000, runners=1, envs=1, env_config=failing(kind, 730), stall_timeout_s=4)
    with pytest.raises(headrace.RunError, match=rf"(?s){message}.*--resume continues from"):
        headrace.train(config, output="run")
    assert 600 <= saved_counts()[0] == results("run")[-1][STEPS] < 730
    assert_exact(saved_rows("run"))


@pytest.mark.usefixtures("shared_ray")
def test_through_ray_an_env_that_is_not_restarted_leaves_a_checkpoint():
    keys = {"runners": 1, "envs": 1, "restart_failed_env_runners": False}
    with pytest.raises(headrace.RunError, match=r"(?s)does not balance.*--resume continues from"):
        headrace.train(on_ray(steps=5000, env_config=failing("raise", 731), **keys), output="run")
    assert saved_counts()[0] == results("run")[-1][STEPS] == 730
    assert_exact(saved_rows("run"))


@pytest.mark.usefixtures("shared_ray")
def test_an_exception_in_the_learner_is_not_retried_as_a_lost_actor(capfd):
    config = on_ray(runners=1, augmentation="faulty:fails_on_the_learner") | {"max_failures": -1}
    with pytest.raises(headrace.RunError, match=r"(?s)the learner failed.*this update does not compile"):
        headrace.train(config, output="run")
    assert "Restoring" not in capfd.readouterr().err
