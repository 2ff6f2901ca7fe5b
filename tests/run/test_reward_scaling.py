"""`scale_rewards` divides by the statistics of every runner's steps, and keeps them with the networks."""

import numpy as np
import pytest
from gymnasium import spaces
from making import collect, experiment, newest, plan_for, prepared, random_request, results

import headrace
from headrace.core.messages import RunStats
from headrace.core.return_stats import ReturnStats
from headrace.core.specs import StepType
from headrace.run.reporting.q_values import QValueWatch

pytestmark = pytest.mark.slow

# With a gamma of 0.5, `ledger:Constant` has these running returns in its first episode, and in each later one.
FIRST, LATER = [1, 1.5, 1.75, 1], [1.5, 1.75, 1.875, 1]
PRIORITIZED = {"type": "PrioritizedEpisodeReplayBuffer", "capacity": 1000}
PIXELS = {"obs": spaces.Box(0, 255, (12, 12, 1), np.uint8), "action": spaces.Box(-1, 1, (1,))}


def constant(steps, **config):
    env_config = {"continuous": True, "length": 4}
    return experiment("SAC", "ledger:Constant", steps, env_config=env_config, gamma=0.5, **config)


def saved_stats(run):
    return ReturnStats(**newest(run).manifest.coordinator_counts["return_stats"])


@pytest.mark.parametrize("env", ["ledger:Ledger", "jax_ledger:BraxLedger"])
def test_fragments_report_the_running_return_of_each_env(env):
    keys = {"scale_rewards": True, "gamma": 0.9, "num_envs_per_env_runner": 3, "clip_rewards": 30.0}
    env_config = {"continuous": True} if env == "ledger:Ledger" else {}
    fragments, _ = collect(prepared("SAC", env, env_config=env_config, **keys), [1, 0, 17, 22])
    whole = fragments[3].after(fragments[2].after(fragments[1].after(fragments[0])))
    returns = []
    for index in range(3):
        running = 0.0
        for record in whole.records[(whole.envs == index) & (whole.records["kind"] != StepType.START)]:
            done = record["kind"] != StepType.STEP
            running = 0.9 * (1 - done) * running + float(record["reward"])
            returns.append(running)
    expected = (120, np.mean(returns), 120 * np.var(returns), np.abs(returns).max())
    assert whole.return_stats == pytest.approx(expected)


@pytest.mark.parametrize(
    ("returns", "limit", "scale"),
    [([1, 5], None, 2), ([1, 5], 5, 2), ([-30, -32], 5, 6.4), ([-3, -3], None, 3), ([0, 0], 5, 1), ([], None, 1)],
)
def test_the_scale_is_the_spread_within_its_limit_and_never_zero(returns, limit, scale):
    assert ReturnStats.of(np.array(returns, float)).reward_scale(limit) == pytest.approx(scale)


def test_the_learner_trains_on_divided_rewards_and_reports_q_in_the_envs_units():
    request = random_request(plan_for("TD3"), 3)
    scaled = plan_for("TD3", scale_rewards=True).make_learner()
    result = scaled.train(request._replace(return_stats=ReturnStats.of(np.array([1.0, 9.0]))))
    divided = request.block._replace(reward=request.block.reward / 4)
    expected = plan_for("TD3").make_learner().train(request._replace(block=divided))
    np.testing.assert_allclose(result.weights.vector, expected.weights.vector, atol=1e-6)
    assert result.metrics == pytest.approx(
        expected.metrics | {"q_mean": 4 * expected.metrics["q_mean"], "reward_scale": 4}, rel=1e-4
    )


def test_the_scale_is_that_of_every_stored_step_across_a_resume():
    keys = {"initial_alpha": 0, "alpha_lr": 0, "critic_lr": 0.01, "tau": 0.1, "training_intensity": 16}
    headrace.train(constant(200, scale_rewards=True, **keys), output="run")
    assert results("run")[-1]["learners"]["reward_scale"] == pytest.approx(np.std(FIRST + 49 * LATER), rel=1e-5)

    headrace.train(constant(400, scale_rewards=True, max_scaled_return=3, **keys), output="run", resume=True)
    returns = 2 * (FIRST + 49 * LATER)
    assert saved_stats("run") == pytest.approx((400, np.mean(returns), 400 * np.var(returns), 1.875))
    assert results("run")[-1]["learners"]["reward_scale"] == pytest.approx(1.875 / 3)
    assert headrace.load_policy("run").q_values([1.0], [0.0]) == pytest.approx(1 / (1 - 0.5), rel=0.05)

    headrace.train(constant(40, scale_rewards=True, **keys) | {"init_from": "run"}, output="next")
    assert saved_stats("next").steps == 440
    assert headrace.load_policy("next").q_values([1.0], [0.0]) == pytest.approx(1 / (1 - 0.5), rel=0.05)


def test_every_runner_of_every_shard_counts(shared_ray):
    config = constant(600, scale_rewards=True, num_env_runners=2, optimizer={"num_replay_buffer_shards": 2})
    headrace.train(config, output="run")
    stats = saved_stats("run")
    assert stats.steps == newest("run").manifest.env_steps >= 600
    assert results("run")[-1]["learners"]["reward_scale"] == pytest.approx(np.std(LATER), rel=0.03)


@pytest.mark.parametrize(
    ("q_mean", "bounds", "remedy"),
    [(9.5, (0, 30), "higher v_max"), (-9.5, (-30, 0), "lower v_min"), (8, (0, 30), None), (9.5, (0, 9.8), None)],
)
def test_values_that_are_cut_off_by_the_support_get_one_notice(caplog, q_mean, bounds, remedy):
    plan = plan_for("XQC")
    watch = QValueWatch(plan.settings, plan.specs)
    for _ in range(2):
        watch.note(RunStats(metrics={"q_mean": q_mean, "reward_scale": 2.0}, first_q_mean=0.0, return_bounds=bounds))
    assert [remedy in message and "from -10 to 10" in message for message in caplog.messages] == [True] * bool(remedy)


@pytest.mark.long
@pytest.mark.parametrize(
    ("run", "env", "keys"),
    [
        ("XQC", "goal_ledger:SteeredWalk", {"hindsight": True, "n_step": 2, "frame_stack": 2}),
        ("FlashSAC", "teams:TeamLedger", {"env_config": {"continuous": True}, "compute_dtype": "bfloat16"}),
        ("FlashSAC", "jax_ledger:BraxLedger", {"num_envs_per_env_runner": 4, "replay_buffer_config": PRIORITIZED}),
        ("XQC", "ledger:AnySpaces", {"env_config": PIXELS, "model": {"share_encoder": True}}),
    ],
    ids=["hindsight", "several agents", "a JAX env", "pixels"],
)
def test_the_methods_that_scale_rewards_train_and_resume_beside_other_features(run, env, keys):
    keys |= {"exploration_config": {"random_timesteps": 20}}
    headrace.train(experiment(run, env, 100, **keys), output="run")
    first = saved_stats("run")
    learned = headrace.train(experiment(run, env, 200, **keys), output="run", resume=True).metrics["learners"]
    assert saved_stats("run").steps > 1.5 * first.steps > 100
    scale = saved_stats("run").reward_scale(5 if run == "FlashSAC" else None)
    assert learned["reward_scale"] == pytest.approx(scale, rel=0.02)  # A few steps may follow the last update.
    assert learned["entropy"] != 0
