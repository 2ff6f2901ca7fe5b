"""Relabelled transitions, from an env runner to a table's samples, against a ledger env's own arithmetic."""

import gymnasium as gym
import numpy as np
import pytest
from goal_ledger import GoalLedger, Walk, check_batch
from gymnasium import spaces
from making import all_rows, collect, prepared, reloaded

from headrace.actors.hindsight import relabeller
from headrace.buffer.replay_buffer import stack_on_host
from headrace.buffer.shard import Shard
from headrace.configs.loading.short_form import as_yaml
from headrace.core.messages import RolloutRequest
from headrace.errors import EnvError, InputError

UNEVEN = [1, 2, 7, 1, 30, 3, 1, 1, 54]
BITS = spaces.Discrete(2)
IN_SUBPROCESSES = {"gym_env_vectorize_mode": "ASYNC", "num_envs_per_env_runner": 2}
LEDGER = "goal_ledger:GoalLedger"


def filled(env=LEDGER, lengths=UNEVEN, **config):
    return collect(prepared(env=env, **{"hindsight": True, "num_envs_per_env_runner": 3} | config), lengths)


def sampled(table, count=600):
    return stack_on_host(table.sample(count, beta=0.5), table.layout)


@pytest.mark.parametrize(("n_step", "frame_stack"), [(1, 1), (3, 1), (2, 3), (4, 2)])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_sampled_rows_are_exact_across_fragments_chunks_and_eviction(strategy, n_step, frame_stack):
    keys = {"n_step": n_step, "frame_stack": frame_stack, "gamma": 0.5, "replay_buffer_config": {"capacity": 130}}
    _, table = filled(hindsight={"strategy": strategy}, **keys)
    assert table.oldest_id > 100
    steps, goals, lengths = check_batch(sampled(table), n_step, gamma=0.5)
    is_new = goals > 0
    assert is_new.mean() == pytest.approx(0.8, abs=0.06)
    assert (goals >= steps)[is_new].all() == (strategy != "episode")
    assert (goals == lengths)[is_new].all() == (strategy == "final")
    assert (check_batch(all_rows(table), n_step, gamma=0.5)[1] == -1).all()


@pytest.mark.parametrize(("strategy", "lowest"), [("future", 6), ("episode", 1)])
def test_goals_are_uniform_over_the_steps_that_the_strategy_allows(strategy, lowest):
    _, table = filled(lengths=[300], hindsight={"strategy": strategy, "n_sampled_goal": 50})
    batch = sampled(table, 60_000)
    episodes, times = batch.obs["observation"].T
    is_whole = np.isin(episodes, episodes[times == 8])
    goals = batch.obs["desired_goal"][is_whole & (times == 5), 1].astype(int)
    assert (goals == -1).mean() == pytest.approx(1 / 51, abs=0.01)
    shares = np.bincount(goals[goals >= 0]) / (goals >= 0).sum()
    assert shares == pytest.approx([0] * lowest + [1 / (10 - lowest)] * (10 - lowest), abs=0.04)


@pytest.mark.parametrize(
    ("env", "keys", "expected"),
    [
        ("WithoutTerminated", {}, {"computes_terminated": False}),
        ("Abstract", {}, {"computes_terminated": False}),
        ("OneAtATime", {}, {}),
        ("GoalLedger", {"hindsight": {"strategy": "episode", "n_sampled_goal": 1}, "num_envs_per_env_runner": 1}, {}),
        ("GoalLedger", {"clip_rewards": 0.5}, {"clip": 0.5}),
        ("GoalLedger", {"horizon": 4}, {"limit": 4}),
        *(("vector", {"env_config": {"mode": mode}}, {}) for mode in ("NEXT_STEP", "SAME_STEP", "DISABLED")),
        pytest.param("GoalLedger", IN_SUBPROCESSES, {}, marks=pytest.mark.slow),
        pytest.param("JaxGoalLedger", {}, {}, marks=pytest.mark.slow),
    ],
)  # fmt: skip
def test_rows_are_exact_for_each_kind_of_env(env, keys, expected, caplog):
    fragments, table = filled(f"goal_ledger:{env}", n_step=3, **keys)
    assert (check_batch(sampled(table), n_step=3, **expected)[1] > 0).any()
    assert table.size == sum(fragment.steps for fragment in fragments) - fragments[-1].steps_held
    assert table.size == sum(length for fragment in fragments for _, length in fragment.episodes)
    assert "Notice" not in caplog.text


def test_a_long_episode_is_released_in_pieces_whose_windows_are_whole(monkeypatch, caplog):
    monkeypatch.setattr(relabeller, "MAX_HELD_STEPS", 10)
    fragments, table = filled(lengths=[1, 4, 9, 2, 25] * 6, n_step=4, env_config={"limit": 60})
    assert max(fragment.steps_held for fragment in fragments) <= 3 * 10
    steps, goals, lengths = check_batch(sampled(table), n_step=4, limit=60)
    assert (goals >= steps)[goals > 0].all()
    assert (goals - steps)[lengths == 60].max() > 5
    assert caplog.text.count("an episode is longer than 10 steps") == 1


def test_a_saved_table_keeps_its_goals_and_follows_a_new_gamma_and_capacity():
    _, table = filled(n_step=3, frame_stack=2)
    other = prepared(
        env=LEDGER, hindsight=True, n_step=3, frame_stack=2, gamma=0.5, replay_buffer_config={"capacity": 70}
    )
    for loaded in reloaded([table], [other.plan.replay.layout] * 2):
        assert (check_batch(sampled(loaded), n_step=3, gamma=0.5)[1] > 0).any()


def test_the_estimate_of_a_sampled_row_leaves_out_the_goals_that_stay_in_the_replay():
    _, table = filled(hindsight={"n_sampled_goal": 50})
    block = table.sample(1, beta=0.5)
    assert table.layout.sampled_row_bytes == pytest.approx(sum(frames.nbytes for frames in block.frames), rel=0.5)


def test_initial_priorities_are_one_for_each_released_row():
    fragments, table = filled(n_step=3, replay_buffer_config={"worker_side_prioritization": True})
    assert sum(len(fragment.priorities) for fragment in fragments) == table.size > 0


def test_the_steps_that_a_runner_holds_count_as_dropped_in_a_snapshot_and_when_it_dies():
    ready = prepared(env=LEDGER, hindsight=True, num_envs_per_env_runner=3, n_step=2)
    shard = Shard(ready.plan.replay, 0)
    for fragment in collect(ready, [20, 3])[0]:
        shard.store(fragment)
    held = 3 * 23 - shard.table.size
    assert shard.table.contents().row_index.incomplete_rows_dropped == held > 0
    shard.abandon(0)
    assert shard.table.incomplete_rows_dropped == shard.table.contents().row_index.incomplete_rows_dropped == held


@pytest.mark.parametrize(
    "space",
    [
        BITS,
        spaces.MultiBinary(3),
        spaces.MultiDiscrete([2, 3]),
        spaces.Box(0, 1, (2, 2), np.float64),
        spaces.Box(0, 255, (8, 8, 1), np.uint8),
    ],
)
def test_goals_may_be_of_any_space_and_reach_the_env_in_its_dtype(space):
    _, table = filled("goal_ledger:Walk", [12], env_config={"achieved": space})
    batch = sampled(table)
    achieved, desired = (batch.next_obs[key].reshape(600, -1) for key in ("achieved_goal", "desired_goal"))
    assert set(desired.ravel()) == {0, 1}
    assert (batch.reward == (achieved == desired).all(axis=1)).all()


def test_the_filter_does_not_erase_relabelled_goals_where_the_real_one_is_constant():
    keys = {"env_config": {"achieved": spaces.Box(0, 1, (1,))}, "observation_filter": "MeanStdFilter"}
    (fragment,), _ = filled("goal_ledger:Walk", [5], **keys)
    stats = fragment.obs_stats
    achieved = [0, 1] * 9
    assert stats.observations == len(achieved)
    assert stats.mean == pytest.approx([0.5, 0.25])
    assert stats.squares / stats.observations == pytest.approx([np.var(achieved), np.var(achieved + [0] * 18)])


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class DoubledForAnyGoal(Doubled):
    def compute_reward(self, *arguments):
        return 2 * self.env.get_wrapper_attr("compute_reward")(*arguments)


def test_a_wrapper_that_changes_rewards_gets_a_notice_unless_it_computes_them_too(caplog):
    _, table = filled(env_wrappers=[DoubledForAnyGoal])
    batch = sampled(table)
    check_batch(batch._replace(reward=batch.reward / 2))
    assert "Notice" not in caplog.text
    filled(env_wrappers=[Doubled])
    assert caplog.text.count("Relabelled steps get only what compute_reward gives") == 1


@pytest.mark.parametrize(
    ("compute_reward", "message"),
    [
        (lambda *_: np.nan, "compute_reward gave a NaN"),
        (lambda *_: np.zeros((7, 11)), "compute_reward must give one number for each goal"),
        (lambda *_: {}["distance"], "KeyError: 'distance'"),
        (lambda env, goals, *_: goals.sum(axis=1) - env.cost, "With a batch, compute_reward had raised .*'cost'"),
    ],
)
def test_a_fault_in_compute_reward_is_an_error_of_the_env(compute_reward, message, monkeypatch):
    monkeypatch.setattr(GoalLedger, "compute_reward", compute_reward)
    with pytest.raises(EnvError, match=f"(?s)relabelling goals with the env.*{message}"):
        filled()


def test_a_compute_terminated_that_returns_nothing_is_an_error_and_not_a_termination(monkeypatch):
    monkeypatch.setattr(GoalLedger, "compute_terminated", lambda *_: None)
    with pytest.raises(EnvError, match="compute_terminated gave a NaN, an infinity or None"):
        filled()


def test_after_a_failed_step_the_last_fragment_does_not_hide_that_error(monkeypatch):
    ready = prepared(env=LEDGER, hindsight=True, env_config={"fails_after": 30})
    runner = ready.plan.make_runner(ready.env_factory, 0)
    monkeypatch.setattr(GoalLedger, "compute_reward", lambda *_: 1 / 0)
    with pytest.raises(EnvError, match="the simulator broke"):
        runner.collect(RolloutRequest(40, 0, None))
    fragment = runner.fragment()
    assert (fragment.steps, fragment.steps_held, len(fragment.records)) == (30, 30, 0)


def test_a_written_config_says_true_for_the_defaults():
    assert "  hindsight: true\n" in as_yaml([prepared(env=LEDGER, hindsight=True).experiment])


class WithoutReward(Walk):
    compute_reward = None


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (
            "CartPole-v1",
            {},
            "hindsight: needs a Dict observation with one array each under achieved_goal.*a single array",
        ),
        (WithoutReward, {}, r"hindsight: needs a method compute_reward\(achieved_goal, desired_goal, info\)"),
        (lambda _: Walk(BITS, spaces.Discrete(3)), {}, r"hindsight: .*with \[3\] categories.*the same space"),
        ("teams:TeamLedger", {}, "hindsight: is for a single agent"),
        (LEDGER, {"n_step": [1, 3]}, "n_step: cannot be a range with hindsight"),
        (LEDGER, {"run": "CQL", "input": "logged.npz"}, "hindsight: .*an offline run has none"),
        (LEDGER, {"hindsight": "future"}, "hindsight: must be true, false, or a mapping"),
        (LEDGER, {"hindsight": {"strategy": "random"}}, "hindsight.strategy: must be 'future', 'final' or 'episode'"),
        (LEDGER, {"hindsight": {"n_sampled_goals": 2}}, "hindsight.n_sampled_goals: .*Did you mean n_sampled_goal"),
        (LEDGER, {"hindsight": {"goal_selection_strategy": "final"}}, "Use hindsight.strategy"),
    ],
)
def test_what_hindsight_cannot_do_is_refused_by_name(env, keys, message):
    with pytest.raises(InputError, match=message):
        prepared(env=env, **{"hindsight": True} | keys)
