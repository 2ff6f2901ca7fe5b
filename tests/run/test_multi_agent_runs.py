"""Whole runs in a multi-agent env: their replay, results, resume, policy and tools, and RLlib's keys for them."""

from types import SimpleNamespace

import numpy as np
import pytest
from making import experiment, on_ray, prepared, results, saved_rows
from teams import AGENTS, TeamLedger, agent_steps, assert_exact, length_of, mask_of, return_of

import headrace
from headrace.configs import DQNConfig
from headrace.configs.loading.short_form import as_yaml
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.errors import InputError
from headrace.run.preparation.check import describe
from headrace.run.preparation.loading import load_trials
from headrace.run.preparation.preflight import prepare

LEDGER = "teams:TeamLedger"
STEPS = "num_env_steps_sampled_lifetime"
AGENT_STEPS = "num_agent_steps_sampled_lifetime"


@pytest.mark.slow
def test_a_run_counts_env_steps_stores_agents_steps_and_resumes_with_a_larger_team():
    config = {"env_config": {"agents": 2}, "evaluation_interval": 1, "evaluation_duration": 4}
    first = headrace.train(experiment("DQN", LEDGER, steps=290, **config), output="run")
    steps = [step for step in agent_steps(0, 290) if step[2] < 2]
    assert sorted(assert_exact(*saved_rows("run")[:5])) == sorted(steps)
    assert (first.metrics[STEPS], first.metrics[AGENT_STEPS]) == (290, len(steps))
    assert first.metrics["learners"]["num_updates_lifetime"] == (290 - 50) // 4
    assert first.metrics["evaluation"]["env_runners"]["episode_len_mean"] == (2 + 9 + 6 + 12) / 4

    headrace.train(experiment("DQN", LEDGER, steps=580, **config | {"env_config": {}}), output="run", resume=True)
    steps += agent_steps(0, 290)
    assert sorted(assert_exact(*saved_rows("run")[:5])) == sorted(steps)
    assert results("run")[-1][AGENT_STEPS] == len(steps)

    with pytest.raises(InputError, match="observe_agent_id: gives the policy other spaces"):
        headrace.train(experiment("DQN", LEDGER, observe_agent_id=True) | {"init_from": "run"})

    # Its replay is an episode for each life of an agent, which another run can start from.
    headrace.train(experiment("DQN", LEDGER, steps=29, demonstrations={"source": "run"}), output="other")
    assert sorted(assert_exact(*saved_rows("other")[:5])) == sorted(steps + agent_steps(0, 29))


@pytest.mark.usefixtures("shared_ray")
def test_shards_hold_each_agents_step_once_with_apex_and_resume_in_one_process():
    config = {"n_step": 3, "frame_stack": 2, "gamma": 0.9}
    shards = {"optimizer": {"num_replay_buffer_shards": 2}}
    metrics = headrace.train(on_ray("APEX", LEDGER, steps=600, envs=2, **shards, **config), output="run").metrics
    names = assert_exact(*saved_rows("run")[:5], 3, 0.9)
    assert len(set(names)) == len(names)
    assert {name[0] for name in names} == {100, 101, 200, 201}
    # At the end, each of the 4 envs has up to 4 agents with 2 steps whose windows are not complete.
    assert 0 <= metrics[AGENT_STEPS] - len(names) <= 4 * 4 * 2

    headrace.train(experiment("APEX", LEDGER, steps=700, **config), output="run", resume=True)
    assert set(names) < set(assert_exact(*saved_rows("run")[:5], 3, 0.9))


@pytest.mark.slow
def test_a_policy_and_its_export_take_one_agents_observation_and_evaluate_plays_the_team():
    av, onnxruntime = pytest.importorskip("av"), pytest.importorskip("onnxruntime")
    headrace.train(
        experiment("DQN", LEDGER, steps=100, env_config={"mask": "info"}, observe_agent_id=True), output="run"
    )
    policy = headrace.load_policy("run")
    batch = {
        "observation": np.random.default_rng(0).normal(size=(5, 5)),
        "agent_id": np.arange(5),
        "action_mask": np.array([mask_of(0, agent, 0) for agent in range(5)]),
    }
    actions = [policy.act({key: values[agent] for key, values in batch.items()}) for agent in range(5)]
    assert batch["action_mask"][np.arange(5), actions].all()
    with pytest.raises(ValueError, match="one agent, with the entries 'action_mask', 'agent_id', 'observation'"):
        policy.act(batch["observation"][0])
    values = [policy.q_values({key: each[0] for key, each in batch.items()} | {"agent_id": i}) for i in (0, 1)]
    assert not np.array_equal(*values)
    headrace.export("run", "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    inputs = {each.name: batch[key] for each in session.get_inputs() for key in batch if each.name.endswith(key)}
    assert session.run(None, inputs)[0].tolist() == actions

    played = headrace.evaluate("run", episodes=2, video="team.mp4")
    assert played["episode_returns"] == [return_of(0, 1), return_of(0, 2)]
    with av.open("team.mp4") as video:
        assert sum(1 for _ in video.decode(video=0)) == length_of(0, 1) + length_of(0, 2) + 2


@pytest.mark.slow
def test_continuous_actions_reach_the_env_in_its_own_units():
    headrace.train(experiment("TD3", TeamLedger, steps=116, env_config={"continuous": True}), output="run")
    assert sorted(assert_exact(*saved_rows("run")[:5])) == sorted(agent_steps(0, 116, first_episode=0))


def test_check_allows_memory_for_the_start_of_each_agents_episode():
    (trial,) = load_experiments(experiment("DQN", LEDGER))
    layout = prepare(trial).plan.replay.layout
    steps = agent_steps(0, 290)
    starts = sum((env, episode, agent, t - 1) not in set(steps) for env, episode, agent, t in steps)
    expected = layout.total_bytes(starts / len(steps))
    assert describe(trial, with_env=True)["derived"]["replay_bytes"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "policies",
    [
        {"shared"},
        ["shared"],
        {"shared": None},
        {"shared": (None, None, None, {})},
        {"shared": SimpleNamespace(policy_class=None, config=None)},
    ],
)
def test_rllibs_keys_for_one_shared_policy_are_read(policies):
    keys = {"policies": policies, "policy_mapping_fn": lambda *_, **__: "shared", "policies_to_train": ["shared"]}
    builder = DQNConfig().environment(LEDGER).multi_agent(**keys, count_steps_by="env_steps")
    in_file = experiment("DQN", LEDGER, multiagent=keys)
    for config in (builder, in_file, experiment("DQN", LEDGER, **keys)):
        ready = prepare(load_experiments(config)[0])
        assert ready.plan.specs.agents == AGENTS
        assert ["all agents share one policy" in notice for notice in ready.experiment.notices] == [True, True]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"policies": {"a": None, "b": None}}, "has a, b, but separate policies are not supported"),
        ({"policies": {"a": (None, None, None, {"gamma": 0.5})}}, "a config of its own"),
        ({"policies": {"a": SimpleNamespace(config={"gamma": 0.5})}}, "a config of its own"),
        ({"policies": ["a"], "policies_to_train": []}, "always trains its one policy"),
        ({"count_steps_by": "turns"}, "count_steps_by: must be"),
    ],
)
def test_rllibs_keys_for_anything_else_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_experiments(DQNConfig().environment(LEDGER).multi_agent(**keys).multi_agent(policy_map_capacity=1))


def test_counts_of_agent_steps_are_converted_once_and_a_stop_on_them_is_refused():
    keys = {"multiagent": {"count_steps_by": "agent_steps"}, "target_network_update_freq": 500}
    ready = prepared("DQN", LEDGER, **keys)
    saved = prepare(load_experiments({"run": "DQN", **ready.experiment.config_json()})[0])
    for plan in (ready.plan, saved.plan):
        assert (plan.settings.replay_ratio, plan.replay.limiter_config.learning_starts) == (5 * 2, 50 / 5)
        assert plan.settings.updates_per_target_sync == 500 * 2 / 8
    assert "training_intensity: 10" in ready.experiment.notices[-1]
    assert prepared("DQN", **keys).plan.settings.replay_ratio == 2

    config = experiment("DQN", LEDGER) | {"stop": {"agent_timesteps_total": 100}}
    with pytest.raises(InputError, match="agent_timesteps_total: counts agent steps, and this env has 5 agents"):
        prepare(load_experiments(config)[0])
    assert prepare(load_experiments(config, Overrides(stops=["timesteps_total=7"]))[0]).experiment.stop == {STEPS: 7}


def test_a_recipe_is_not_written_into_a_file_that_would_read_its_values_as_agent_steps():
    trials = load_trials({"env": LEDGER, "recipe": "auto", "config": {"count_steps_by": "agent_steps"}})
    with pytest.raises(InputError, match="count_steps_by: would apply to the recipe's values too"):
        as_yaml(trials)
