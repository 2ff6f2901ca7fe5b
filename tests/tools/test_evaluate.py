"""Tests evaluating a checkpoint: its step limit, its seed, the arguments that it kept and the code that it names."""

import json
import sys
import threading
import zlib
from collections import OrderedDict
from datetime import date
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from making import cli, experiment, plan_for

import headrace
from headrace.checkpoint import exact_values
from headrace.checkpoint.store import open_checkpoint
from headrace.policy import settings_of
from headrace.run.stepwise import Algorithm
from headrace.tools import evaluate as tool
from headrace.tools.evaluate import evaluate
from headrace.tools.export import export


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The checkpoint of an env whose every step pays an array's first entry, which evaluation has its own of."""
    config = experiment(
        env="ledger:Constant",
        steps=10,
        env_config={"reward": np.array([1.5]), "length": np.int64(3)},
        evaluation_interval=1,
        evaluation_config={"env_config": {"reward": np.array([2.5])}},
    )
    return headrace.train(config, output=tmp_path_factory.mktemp("trained") / "run").checkpoint


@pytest.fixture
def edited(trained):
    """Makes a copy of the checkpoint with other entries in its manifest, and a checksum that fits."""

    def edit(config=None, **entries):
        copy = Path("edited")
        copy.mkdir(exist_ok=True)
        for path in trained.glob("*.safetensors"):
            (copy / path.name).write_bytes(path.read_bytes())
        manifest = json.loads((trained / "manifest.json").read_text()) | entries
        manifest["config"] |= config or {}
        del manifest["crc32"]
        manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
        (copy / "manifest.json").write_text(json.dumps(manifest))
        return copy

    return edit


def stored(**config):
    return exact_values.encode_arguments(plan_for(**config).settings)


def test_arrays_reach_the_evaluated_env_as_arrays(trained):
    assert evaluate(trained, 2, 0)["episode_returns"] == [7.5, 7.5]


def test_the_env_config_of_evaluation_is_announced_unless_the_caller_replaces_it(trained, caplog):
    assert evaluate(trained, 1, 0, env_config={"length": 2})["episode_returns"] == [2]
    assert "evaluation_config" not in caplog.text
    evaluate(trained, 1, 0)
    assert "evaluation_config.env_config applies: reward=array([2.5])" in caplog.text


@pytest.mark.parametrize(
    ("env", "env_config", "spaces"),
    [
        ("CartPole-v1", {}, r"has observations float32\[4\] and actions Discrete\(2\)"),
        (None, {"continuous": True}, r"actions float32\[1\] from -1.0 to 1.0"),
        ("ledger:AnySpaces", {"obs": gym.spaces.Dict(arm=gym.spaces.Discrete(3))}, r"obs\['arm'\]: Discrete\(3\)"),
        ("ledger:AnySpaces", {"obs": gym.spaces.Text(3)}, "is a Text space"),
    ],
)
def test_an_env_with_other_spaces_is_an_input_error_that_names_both(trained, env, env_config, spaces):
    needed = r"needs observations float32\[1\] and actions Discrete\(2\)"
    with pytest.raises(headrace.InputError, match=f"(?s){spaces}.*{needed}"):
        evaluate(trained, 1, 0, env=env, env_config=env_config)


@pytest.mark.parametrize(
    ("env", "error"),
    [
        ("CartPole-v1", headrace.InputError),
        ("picky:by_keywords", headrace.InputError),
        ("picky:by_config", headrace.RunError),
    ],
)
def test_an_env_that_does_not_take_the_runs_config_is_told_how_to_clear_it(trained, env, error):
    Path("picky.py").write_text("def by_keywords(size=1): ...\ndef by_config(config): raise ValueError(config)\n")
    with pytest.raises(error, match=r"--env-config '\{\}'"):
        evaluate(trained, 1, 0, env=env)
    sys.modules.pop("picky", None)


@pytest.mark.slow
def test_the_command_clears_the_env_config_and_takes_only_a_mapping(trained):
    done = cli("evaluate", trained, "--episodes", 1, "--json", "--env-config", "{}")
    assert json.loads(done.stdout)["episode_returns"] == [5]
    done = cli("evaluate", trained, "--env-config", "length=2")
    assert (done.returncode, "must be a mapping" in done.stderr) == (2, True)


def test_values_come_back_with_their_types():
    values = {
        (1, "a"): [float("inf"), -0.0, 2**70, 1j, b"\0", None, True, range(1, 9, 2), {3}, frozenset("a")],
        7: OrderedDict(path=Path("a/b"), day=date(2020, 1, 2)),
        "numpy": (
            np.arange(6, dtype=">i2").reshape(2, 3),
            np.float32(0.1),
            np.float16,
            np.dtype("u1"),
            np.array(["x"]),
        ),
    }
    model = {"custom_model": "networks:Small", "custom_model_config": {"width": (np.int8(3),)}}
    text = json.dumps(stored(env_config=values, model=model), allow_nan=False)
    settings = exact_values.restore_arguments(plan_for().settings, json.loads(text))
    assert repr(settings.env_config) == repr(values)
    assert repr(settings.model.custom_model_config) == repr(model["custom_model_config"])


def test_an_object_that_cannot_be_kept_is_told_of_and_then_refused_with_a_way_that_works(edited):
    env_config = {"length": 2, "locks": [threading.Lock()]}
    ((key, notice),) = exact_values.notices(plan_for(env_config=env_config).settings)
    assert (key, "['locks'][0] (of type lock)" in notice) == ("env_config", True)
    run = edited({"evaluation_config": {}}, exact_values=stored(env_config=env_config))
    with pytest.raises(headrace.InputError, match=r"env_config: .*\['locks'\].*--env.*env_config="):
        evaluate(run, 1, 0)
    assert evaluate(run, 1, 0, env="ledger:Constant")["episode_returns"] == [2]
    assert headrace.load_policy(run).act([1]) in (0, 1)

    model = {"custom_model": "networks:Small", "custom_model_config": {"width": len}}
    with pytest.raises(headrace.InputError, match=r"model.custom_model_config: .*\['width'\].*Pass it as model="):
        headrace.load_policy(edited({"model": model | {"custom_model_config": {}}}, exact_values=stored(model=model)))


def test_an_endless_episode_shows_its_progress_and_is_cut_and_marked(edited, monkeypatch, caplog):
    monkeypatch.setattr(tool, "DEFAULT_MAX_STEPS", 70)
    monkeypatch.setattr(tool, "PROGRESS_EVERY_S", 0)
    lines = []
    run = edited({"evaluation_config": {}}, exact_values=stored(env_config={"length": -1}))
    played = evaluate(run, 2, 0, progress=lines.append)
    assert (played["episode_returns"], played["episode_lengths"], played["cut_episodes"]) == (
        [70] * 2,
        [70] * 2,
        [0, 1],
    )
    assert lines[72] == "Episode 2 of 2: step 3 of at most 70, return 3"
    assert "episode 2 was cut after 70 steps" in caplog.text


def test_an_episode_that_ends_at_the_limit_is_not_cut(trained):
    assert "cut_episodes" not in evaluate(trained, 2, 0, max_steps=3)
    assert evaluate(trained, 2, 0, max_steps=2)["episode_lengths"] == [2, 2]


def test_a_wrapper_with_running_statistics_is_named(edited, caplog):
    evaluate(edited({"env_wrappers": ["gymnasium.wrappers:NormalizeObservation"]}), 1, 0)
    assert "NormalizeObservation keeps running statistics" in caplog.text


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("os:makedirs", "standard library"),
        ("this:Id-v0", "standard library"),
        ("ledger:os.makedirs", "standard library"),
        ("ledger:np.savetxt", "a function of numpy"),
        ("headrace.core.paths:remove_tree", "a function of headrace"),
        ("numpy:memmap", "is a class, but not"),
    ],
)
@pytest.mark.parametrize("key", ["env", "env_wrappers", "custom_model", "run"])
def test_what_a_manifest_names_is_checked_before_it_is_called(edited, key, name, problem):
    if "-" in name and key != "env":
        name = "this:d"
    config = {
        "env": {"env": name},
        "env_wrappers": {"env_wrappers": [name]},
        "custom_model": {"model": {"custom_model": name}},
    }
    run = edited(run=name) if key == "run" else edited(config[key])
    with pytest.raises(headrace.InputError, match=f"{key}: .*({problem}|needs a class Settings)"):
        evaluate(run, 1, 0)
    assert "this" not in sys.modules


def test_the_users_own_module_may_have_a_standard_name(edited):
    Path("turtle.py").write_text("from ledger import Constant\n")
    assert evaluate(edited({"env": "turtle:Constant"}), 1, 0)["episode_lengths"] == [3]
    del sys.modules["turtle"]


@pytest.mark.parametrize(
    ("key", "config", "entries"),
    [
        ("env", {"env": "foreign:Env"}, {}),
        ("env", {"env": "foreign:Env-v0"}, {}),
        ("env_wrappers", {"env": "CartPole-v1", "env_wrappers": ["foreign:Wrapper"]}, {}),
        ("custom_model", {"model": {"custom_model": "foreign:Network"}}, {}),
        ("run", {}, {"run": "foreign:Algorithm"}),
    ],
)
def test_without_trust_nothing_that_a_checkpoint_names_is_imported(edited, key, config, entries):
    Path("theirs").mkdir()
    Path("theirs/foreign.py").write_text("raise AssertionError('imported')\n")
    run = edited(config, source_directory="theirs", **entries)
    refusal = f"{key}: foreign.*--no-code"
    with pytest.raises(headrace.InputError, match=refusal):
        evaluate(run, 1, 0, trust_code=False)
    if key in ("custom_model", "run"):
        with pytest.raises(headrace.InputError, match=refusal):
            headrace.load_policy(run, trust_code=False)
        with pytest.raises(headrace.InputError, match=refusal):
            export(run, "policy.onnx", trust_code=False)
    assert "theirs" not in sys.path


def test_without_trust_a_policy_that_needs_no_code_still_plays(edited):
    run = edited({"env": "foreign:Env", "callbacks": "foreign:Callbacks", "augmentation": "foreign:change"})
    assert headrace.load_policy(run, trust_code=False).act([1]) in (0, 1)
    assert evaluate(run, 1, 0, env="ledger:Constant", trust_code=False)["episode_returns"] == [7.5]


@pytest.mark.parametrize("key", ["implementation", "callbacks", "model.custom_model"])
def test_the_exact_values_of_a_manifest_cannot_name_code(edited, key):
    with pytest.raises(headrace.InputError, match=f"exact_values cannot hold {key}"):
        evaluate(edited(exact_values={key: "foreign:Code"}), 1, 0, env="ledger:Constant", trust_code=False)


def test_a_run_that_is_resumed_from_its_params_json_keeps_its_arrays():
    env_config = {"lengths": (2, 3), "table": np.arange(3.0), "by_number": {1: 2}}
    headrace.train(experiment(steps=10, env_config=env_config), output="run")
    config = json.loads(Path("run/params.json").read_text())
    resumed = {"run": "DQN", "stop": {"timesteps_total": 20}, "config": config}
    checkpoint = open_checkpoint(headrace.train(resumed, output="run", resume=True).checkpoint)
    assert checkpoint.manifest.iteration == 2
    assert repr(settings_of(checkpoint, trust_code=True).env_config) == repr(env_config)


@pytest.mark.slow
def test_only_a_seed_makes_evaluations_repeat_whatever_the_env_draws_from():
    algo = Algorithm(experiment(env="dice:Dice", seed=None, min_sample_timesteps_per_iteration=10), "run")
    algo.train()
    first, second = (algo.evaluate()["env_runners"]["episode_return_mean"] for _ in range(2))
    algo.stop()
    assert first != second
    assert evaluate("run", 2, seed=3) == evaluate("run", 2, seed=3) != evaluate("run", 2, seed=4)
