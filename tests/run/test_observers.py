"""Tests what a run keeps beside its logs: the best policy, the trace, and Weights & Biases."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from making import cli, experiment, newest, results, write_config

import headrace
from headrace.actors.evaluator import Evaluator
from headrace.core.outages import StorageError

pytestmark = pytest.mark.slow


def test_the_best_policy_is_the_very_one_that_scored_best_also_across_a_resume(monkeypatch):
    scores, play = iter([1.0, 5.0, 2.0, 4.0]), Evaluator.play_as_configured
    monkeypatch.setattr(
        Evaluator,
        "play_as_configured",
        lambda *args, **keys: play(*args, **keys)._replace(episodes=[(next(scores), 1)]),
    )
    keys = {"evaluation_interval": 1, "observation_filter": "MeanStdFilter"}
    Path("run/best").mkdir(parents=True)
    Path("run/best/mine.txt").touch()
    for steps in (600, 800):
        config = experiment(steps=steps, **keys) | {"checkpoint_config": {"checkpoint_frequency": 1}}
        headrace.train(config, output="run", resume=True)
    best, second = newest("run/best"), newest("run/checkpoint_000002")
    assert (sorted(os.listdir("run/best")), best.manifest.score) == (["checkpoint_000002", "mine.txt"], 5)
    np.testing.assert_equal(*(each.files.read_arrays("policy.safetensors") for each in (best, second)))
    np.testing.assert_equal(best.normaliser(), second.normaliser())
    assert headrace.load_policy("run/best").act(np.zeros(4)) == headrace.load_policy(second.path).act(np.zeros(4))
    with pytest.raises(headrace.InputError, match="is only a policy"):
        headrace.train(config | {"restore": "run/best"}, output="other")


def test_a_trace_accounts_for_every_step_and_update_and_the_run_names_its_bottleneck():
    done = cli("train", write_config(experiment(env_config={"sleep": 0.01}, steps=200)), "--output", "run", "--profile")
    assert "The bottleneck is env: raise num_env_runners" in done.stderr
    spans = [each for each in json.loads(Path("run/trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert {span["name"] for span in spans} == {"collect", "insert", "sample", "transfer", "update", "priorities"}
    totals = [sum(span["args"].get(name, 0) for span in spans) for name in ("steps", "updates")]
    assert totals == [200, results("run")[-1]["learners"]["num_updates_lifetime"]]
    assert sum(span["dur"] for span in spans if span["name"] == "collect") >= 200 * 10_000


def test_a_trace_that_remote_storage_does_not_take_is_a_warning(monkeypatch, capsys):
    def unreachable(path, data):
        raise StorageError("the bucket is gone")

    monkeypatch.setattr("headrace.run.reporting.trace.replace_contents", unreachable)
    result = headrace.train(experiment(steps=100, profile=True), output="run")
    assert result.metrics["num_env_steps_sampled_lifetime"] == 100
    assert "trace.json could not be written: the bucket is gone" in capsys.readouterr().err


def logged_results(file):
    """W&B's log is in LevelDB's format: blocks of 32 KB, and in them records with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            record, pending = Record.FromString(pending), b""
            if record.HasField("history"):
                yield {
                    item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }


def test_weights_and_biases_gets_every_result_offline_and_a_resumed_run_keeps_its_id(monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    options = {"wandb": {"project": "tests", "entity": "nobody", "group": "ledgers", "mode": "offline"}}
    try:
        for steps in (400, 600):
            headrace.train(experiment(steps=steps) | options, output="run", resume=True)
    finally:
        wandb.teardown()
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{Path('run/wandb_id').read_text()}.wandb"}
    assert all(text in files[0].read_bytes() for text in (b"tests", b"nobody", b"ledgers"))
    logged = [row["env_runners/episode_return_mean"] for file in files for row in logged_results(file)]
    assert logged == [row["env_runners"]["episode_return_mean"] for row in results("run")]
