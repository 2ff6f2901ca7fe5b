"""A runner's records of a multi-agent env are each agent's own steps, and nothing else."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from making import all_rows, prepared, reloaded
from naive_replay import NaiveReplay
from teams import AGENTS, TeamLedger, agent_steps, assert_exact, length_of, lives_of, mask_of, return_of, reward_of

from headrace.actors.agent_recorder import AgentRecorder
from headrace.actors.envs.vector import open_group
from headrace.buffer.shard import Shard
from headrace.core.messages import RolloutRequest
from headrace.core.specs import StepType
from headrace.errors import EnvError, InputError, RunError

LEDGER = "teams:TeamLedger"


class Logged(TeamLedger):
    """Tells a naive replay of each agent's steps, straight from the env."""

    replay = None

    def reset(self, seed=None, options=None):
        observations, infos = super().reset(seed, options)
        for name, obs in observations.items():
            self.replay.add((self.id, name), StepType.START, obs.copy(), None, None)
        return observations, infos

    def step(self, actions):
        result = observations, rewards, terminations, truncations, _ = super().step(actions)
        for name, obs in observations.items():
            step_type = StepType.STEP if name in actions else StepType.START
            if terminations.get(name) or truncations.get(name):
                step_type = StepType.TERMINATED if terminations[name] else StepType.TRUNCATED
            self.replay.add((self.id, name), step_type, obs.copy(), actions.get(name), rewards.get(name))
        return result


def collect(ready, lengths, env_steps=0):
    """Returns fragments of these lengths from one runner, and the table of the shard that has stored them."""
    runner = ready.plan.make_runner(ready.env_factory, 0)
    shard = Shard(ready.plan.replay, 0)
    fragments = [runner.collect(RolloutRequest(length, env_steps, None)) for length in lengths]
    runner.close()
    for fragment in fragments:
        shard.store(fragment)
    return fragments, shard.table


def steps_of_three_envs(env_steps):
    return agent_steps(0, env_steps) + agent_steps(1, env_steps, 0) + agent_steps(2, env_steps, 0)


@pytest.mark.parametrize(("n_step", "frame_stack", "capacity"), [(1, 1, 5000), (3, 4, 5000), (4, 2, 100)])
def test_rows_are_those_of_a_naive_replay_across_chunks_eviction_and_a_reload(n_step, frame_stack, capacity):
    Logged.replay = naive = NaiveReplay(capacity, n_step, 0.9, frame_stack)
    config = {"n_step": n_step, "frame_stack": frame_stack, "replay_buffer_config": {"capacity": capacity}}
    _, table = collect(prepared("DQN", Logged, num_envs_per_env_runner=3, gamma=0.9, **config), [1, 7, 2, 50, 13])
    assert table.next_id == len(naive.every_row) > 400
    assert table.incomplete_rows_dropped == 0
    for stored in (table, *reloaded([table])):
        rows = all_rows(stored)
        assert_exact(*rows[:5], n_step, 0.9)
        for values, expected in zip(rows[:5], zip(*naive.rows, strict=True), strict=True):
            np.testing.assert_allclose(values, expected, rtol=1e-6)


def test_each_living_agents_step_is_one_transition_and_an_episode_is_the_whole_envs():
    fragments, table = collect(prepared("DQN", LEDGER, num_envs_per_env_runner=3), [20, 38])
    assert sorted(assert_exact(*all_rows(table)[:5])) == sorted(steps_of_three_envs(58))
    assert [fragment.steps for fragment in fragments] == [60, 114]
    played = [(env, episode + (env == 0)) for env in range(3) for episode in range(8)]  # 58 steps are two rounds.
    episodes = [episode for fragment in fragments for episode in fragment.episodes]
    assert sorted(episodes) == sorted((return_of(*each), length_of(*each)) for each in played)
    for fragment in fragments:
        env, agent = fragment.records["obs0"][:, 0], fragment.records["obs0"][:, 2]
        assert (fragment.envs == env * len(AGENTS) + agent).all()


def test_the_policy_sees_each_agents_own_stack_and_its_action_goes_to_that_agent():
    ready = prepared("DQN", LEDGER, num_envs_per_env_runner=2, frame_stack=3, explore=False)
    runner = ready.plan.make_runner(ready.env_factory, 0)
    runner._inference.act = lambda obs: (obs[0][:, :, :4].sum(axis=(1, 2)) % 4).astype(np.int32)
    shard = Shard(ready.plan.replay, 0)
    shard.store(runner.collect(RolloutRequest(40, 0, None)))
    rows = all_rows(shard.table)
    assert_exact(*rows[:5])
    assert (rows.action == rows.obs[:, :, :4].sum(axis=(1, 2)) % 4).all()


class ShowsNone(TeamLedger):
    def step(self, actions):
        observations, *others = super().step(actions)
        return dict.fromkeys(actions) | observations, *others


@pytest.mark.parametrize("env", [LEDGER, ShowsNone])
def test_an_agent_without_a_last_observation_keeps_a_terminated_step_and_loses_a_truncated_one(env):
    ready = prepared("DQN", env, env_config={"silent_ends": True}, n_step=2, gamma=0.5)
    _, table = collect(ready, [58])
    expected = {}
    for episode in range(1, 9):
        for agent in range(len(AGENTS)):
            for first, last, terminates in lives_of(0, episode, agent):
                end = last if terminates else last - 1
                for t in range(first, end):
                    k = min(2, end - t)
                    reward = sum(0.5**i * reward_of(0, episode, agent, t + i) for i in range(k))
                    expected[episode, agent, t] = reward, 0 if terminates and t + k == last else 0.5**k
    rows = all_rows(table)
    found = {tuple(obs[1:4]): pair for obs, *pair in zip(rows.obs, rows.reward, rows.discount, strict=True)}
    # The last window of the agent that joins late waits for that agent's next start.
    assert {key: tuple(pair) for key, pair in found.items() if key[0] < 7} == {
        key: pair for key, pair in expected.items() if key[0] < 7
    }
    assert table.incomplete_rows_dropped > 5


@pytest.mark.parametrize(("mask", "epsilon"), [("obs", 1), ("info", 0.5)])
def test_a_mask_is_obeyed_and_stored_and_the_agents_id_is_its_place(mask, epsilon):
    ready = prepared("DQN", LEDGER, env_config={"mask": mask}, observe_agent_id=True, epsilon=epsilon)
    _, table = collect(ready, [40])  # The env itself refuses an action that is masked.
    rows = all_rows(table)
    assert_exact(rows.obs["observation"], rows.action, rows.reward, rows.discount, rows.next_obs["observation"])
    for obs in (rows.obs, rows.next_obs):
        assert (obs["agent_id"] == obs["observation"][:, 2]).all()
        assert obs["action_mask"].tolist() == [mask_of(*each[1:4]).tolist() for each in obs["observation"]]


def test_the_horizon_truncates_every_living_agent_and_admits_no_new_one():
    (fragment,), table = collect(prepared("DQN", LEDGER, horizon=3), [11])
    assert [length for _, length in fragment.episodes] == [3, 3, 3, 2]
    rows = all_rows(table)
    at_horizon = (rows.next_obs[:, 3] == 3) & (rows.obs[:, 2] != AGENTS.index("leaves"))
    assert rows.discount[at_horizon].tolist() == [np.float32(0.99)] * 6
    assert not (fragment.records["obs0"][fragment.records["kind"] == StepType.START, 3] == 3).any()


def test_initial_priorities_and_the_filter_count_agents_records_and_schedules_count_env_steps():
    replay = {"worker_side_prioritization": True, "type": "PrioritizedEpisodeReplayBuffer"}
    config = {"replay_buffer_config": replay, "n_step": 3, "observation_filter": "MeanStdFilter"}
    ready = prepared("DQN", LEDGER, num_envs_per_env_runner=3, epsilon=[[29, 1.0], [30, 0.0]], **config)
    runner = ready.plan.make_runner(ready.env_factory, 0)
    shard = Shard(ready.plan.replay, 0)
    fragment = runner.collect(RolloutRequest(25, 0, None))
    assert shard.store(fragment) == len(fragment.priorities)
    expected = runner._inference.priorities(shard.table.read(np.arange(shard.table.next_id)))
    np.testing.assert_allclose(fragment.priorities, expected, rtol=1e-5)
    assert fragment.obs_stats.observations == len(fragment.records)
    assert [runner._exploration.needs_policy(t) for t in range(25)] == [False] * 10 + [True] * 15


def test_an_algorithms_extra_fields_come_from_each_agents_own_info_and_annotation():
    group = open_group(prepared("DQN", LEDGER, num_envs_per_env_runner=2).env_factory, worker_index=0)
    specs = replace(group.specs, extras=(("place", ()), ("stream", ())))
    recorder = AgentRecorder(specs, num_envs=2, frame_stack=1)
    recorder.annotations = {"stream": np.arange(group.count)}
    group.reset(recorder, seed=0)
    for _ in range(12):
        group.step(recorder, np.zeros(group.count, np.int64))
    records = recorder.take().records
    steps = records[records["kind"] != StepType.START]
    env, agent = steps["obs0"][:, 0], steps["obs0"][:, 2]
    assert len(steps) == len(agent_steps(0, 12) + agent_steps(1, 12, 0))
    assert (steps["extra0"] == agent).all()
    assert (steps["extra1"] == env * len(AGENTS) + agent).all()


def test_metrics_are_means_over_agents_and_callbacks_see_each_agent():
    seen = []

    def on_episode_end(episode, env, **_):
        assert isinstance(env.envs[0], TeamLedger)
        seen.append(episode)

    ready = prepared("DQN", LEDGER, callbacks={"on_episode_end": on_episode_end}, info_metrics={"t": "sum"})
    (fragment,), _ = collect(ready, [9])
    assert fragment.episode_metrics == [{"t": 45.0}]
    (episode,) = seen
    assert (episode.get_return(), len(episode), episode.agent_steps()) == (return_of(0, 1), 9, len(agent_steps(0, 9)))
    assert episode.agent_ids == set(AGENTS) - {"never"}
    assert episode.get_rewards()["leaves"] == [reward_of(0, 1, 1, t) for t in range(2)]
    assert episode.agent_returns["late"] == sum(reward_of(0, 1, 2, t) for t in range(2, 9))
    assert [obs[3] for obs in episode.get_observations(agent_ids="returns")["returns"]] == [0, 1, 3, 4, 5, 6, 7, 8, 9]
    assert episode.get_infos(0) == {
        name: {"place": AGENTS.index(name), "t": 0} for name in ("stays", "leaves", "returns")
    }
    assert episode.last_observation_for("leaves")[4] == episode.last_action_for("leaves")
    assert episode.prev_reward_for("leaves") == reward_of(0, 1, 1, 0)
    assert episode.info == {"place": pytest.approx((0 + 2 + 3) / 3), "t": 9}
    assert episode.last_done_for("stays")


@pytest.mark.parametrize("info_metrics", [None, {"t": "last"}])
def test_an_episodes_last_info_counts_the_agents_that_left_early(info_metrics):
    (fragment,), _ = collect(prepared("DQN", LEDGER, info_metrics=info_metrics), [29])
    lives = [[lives_of(0, episode, agent) for agent in range(len(AGENTS))] for episode in range(1, 5)]
    expected = [np.mean([own[-1][1] for own in team if own]) for team in lives]
    assert [metrics["t"] for metrics in fragment.episode_metrics] == pytest.approx(expected)


class Unequal(TeamLedger):
    def action_space(self, agent):
        return spaces.Discrete(5 if agent == "late" else 4)


class OfRLlib(TeamLedger):
    def get_agent_ids(self):
        return set(AGENTS)


class ParallelPettingZooEnv(OfRLlib):
    """Stands for RLlib's wrapper, which cannot be imported without RLlib's own dependencies."""

    def __init__(self, config):
        self.par_env = TeamLedger(config)


class WithOwnStep(ParallelPettingZooEnv):
    def step(self, actions):
        return self.par_env.step(dict.fromkeys(actions, 0))


def without_turns(config):
    import pettingzoo

    return pettingzoo.utils.turn_based_aec_to_parallel(pettingzoo.make("aec", "classic/tictactoe-v3"))


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        (Unequal, {}, r"unequal action spaces: Discrete\(4\) for 'stays', and Discrete\(5\) for 'late'"),
        ("mpe2.simple_adversary_v3", {}, "unequal observation spaces"),
        ("mpe2.simple_spread_v4:env", {}, r"turn-based \(AEC\)"),
        (without_turns, {}, r"turn-based \(AEC\)"),
        ("pettingzoo/classic/tictactoe-v3", {}, r"turn-based \(AEC\)"),
        ("pettingzoo.classic.tictactoe_v3", {}, r"turn-based \(AEC\)"),
        ("pettingzoo/mpe/simple_spread-v1", {}, "Did you mean pettingzoo/mpe/simple_spread-v4"),
        (OfRLlib, {}, "MultiAgentEnv of RLlib"),
        (WithOwnStep, {}, r"ParallelPettingZooEnv with a step\(\) of its own"),
        (LEDGER, {"env_config": {"agents": 0}}, "without possible_agents"),
        (LEDGER, {"gym_env_vectorize_mode": "ASYNC"}, "gym_env_vectorize_mode: is ASYNC, which cannot step a multi"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(env, config, message):
    with pytest.raises(InputError, match=message):
        prepared("DQN", env, **config)


class Faulty(TeamLedger):
    def step(self, actions):
        observations, rewards, terminations, truncations, infos = super().step(actions)
        fault = self.config["fault"]
        if fault == "nan" and self.id == 1:
            rewards["leaves"] = np.nan
        elif fault == "stranger":
            self.agents.append("stranger")
        elif fault == "blind":
            del observations["stays"]
        elif fault == "unseen":
            observations.pop("late", None)
        elif fault == "mask":
            infos["stays"] = {} if self.config.get("mask") else {"action_mask": np.ones(4)}
        return observations, 0.0 if fault == "sum" else rewards, terminations, truncations, infos


@pytest.mark.parametrize(
    ("env_config", "message"),
    [
        ({"fault": "nan"}, r"\(vector_index 1, agent leaves\) gave a NaN"),
        ({"fault": "stranger"}, "'stranger' is in env.agents, but was not in possible_agents"),
        ({"fault": "blind"}, "'stays' is in env.agents, and has no observation"),
        ({"fault": "unseen"}, "'late' is in env.agents, and has no observation"),
        ({"fault": "sum"}, "its rewards as a dict by agent"),
        ({"fault": "mask"}, "the infos of the first reset had none"),
        ({"fault": "mask", "mask": "info"}, "the info of 'stays' has no 'action_mask'"),
    ],
)
def test_an_env_that_breaks_the_interface_gets_an_error_that_says_how(env_config, message):
    with pytest.raises((EnvError, RunError), match=message):
        collect(prepared("DQN", Faulty, env_config=env_config, num_envs_per_env_runner=2, epsilon=1), [3])


def test_an_env_is_named_by_its_id_its_module_its_function_or_an_instance_and_may_be_wrapped():
    from mpe2 import simple_spread_v4

    pair = ("agent_0", "agent_1")
    names = ("pettingzoo/mpe/simple_spread-v4", "mpe2.simple_spread_v4", "mpe2.simple_spread_v4:parallel_env")
    for env in (*names, simple_spread_v4.parallel_env):
        ready = prepared("DQN", env, env_config={"N": 2}, env_wrappers=["pettingzoo.utils:BaseParallelWrapper"])
        assert ready.plan.specs.agents == pair
    assert ready.experiment.env_name == "mpe2.simple_spread_v4:parallel_env"
    assert prepared("DQN", simple_spread_v4.parallel_env(N=2)).plan.specs.agents == pair
    converted = prepared("DQN", "mpe2.simple_spread_v4:env", env_wrappers=["pettingzoo.utils:aec_to_parallel"])
    assert len(converted.plan.specs.agents) == 3
    assert prepared("DQN", ParallelPettingZooEnv).plan.specs.agents == AGENTS


def test_a_module_is_found_although_its_package_does_not_import_it(tmp_path, monkeypatch):
    (tmp_path / "own_teams").mkdir()
    (tmp_path / "own_teams" / "ledger_v0.py").write_text("from teams import TeamLedger as parallel_env")
    monkeypatch.syspath_prepend(tmp_path)
    assert prepared("DQN", "own_teams.ledger_v0").plan.specs.agents == AGENTS


def test_messages_are_sized_by_transitions_and_not_by_env_steps():
    plans = [prepared("DQN", LEDGER, env_config={"agents": agents}).plan for agents in (1, 4)]
    alone, team = (plan.replay.limiter_config for plan in plans)
    assert alone.max_fragment_steps == 4 * team.max_fragment_steps
    assert plans[0].bytes_in_flight == plans[1].bytes_in_flight
    assert alone.updates_per_step == team.updates_per_step


@pytest.mark.slow
def test_headrace_does_not_import_pettingzoo():
    code = "import sys, headrace.actors.runner, headrace.tools.video; sys.exit('pettingzoo' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
