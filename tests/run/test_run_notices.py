"""Tests the warnings of a run that makes no update, and of Q-values that outgrow every possible return."""

import math

import numpy as np
import pytest
from making import experiment, plan_for

import headrace
from headrace.core.messages import RunStats
from headrace.core.return_bounds import bounds_of
from headrace.run.reporting.q_values import QValueWatch

WARM_UP = "num_steps_sampled_before_learning_starts"
DIVERGING = "the rewards so far allow only returns"


@pytest.mark.slow
def test_a_run_that_ends_in_warm_up_says_so_whatever_stops_it(capsys):
    def told_by_iteration(iterations):
        config = experiment(**{WARM_UP: 300}, store_buffer_in_checkpoints=False)
        headrace.train(config | {"stop": {"training_iteration": iterations}}, output="run", resume=True)
        return capsys.readouterr().err

    told = told_by_iteration(1)
    assert (
        "no update, so it has learned nothing. It stopped at env step 200, and the first update was due at 304" in told
    )
    assert "run ended with" not in told_by_iteration(3)
    told = told_by_iteration(4)
    assert "Warm-up again, since the checkpoint has no transitions: until env step 900," in told
    assert "no update since it resumed" in told


@pytest.mark.parametrize("seed", range(5))
def test_value_iteration_stays_within_the_bounds_and_a_self_loop_reaches_them(seed):
    rng = np.random.default_rng(seed)
    reward = rng.normal(size=(6, 2)).astype(np.float32)
    discount = rng.choice([0, 0.9, 0.81], size=(6, 2)).astype(np.float32)
    lowest, highest = bounds_of(reward.ravel(), discount.ravel(), gamma=0.9)
    next_state = rng.integers(6, size=(6, 2))
    q = np.zeros((6, 2))
    looping = np.zeros((6, 2))
    for _ in range(300):
        q = reward + discount * q.max(axis=1)[next_state]
        looping = reward + discount * looping
    assert lowest - 1e-4 <= q.min() <= q.max() <= highest + 1e-4
    assert (looping.min(), looping.max()) == pytest.approx((lowest, highest), rel=1e-5)


BONUS = 2 * math.log(2) * 99  # of a uniform policy over two dimensions, with an alpha of 1 and a gamma of 0.99


@pytest.mark.parametrize(
    ("run", "keys", "totals", "allowed", "too_far"),
    [
        ("DQN", {}, {}, 199, 201),
        ("DQN", {}, {}, -99, -101),
        ("DQN", {}, {"return_bounds": (0, 0)}, 0.9, 1.1),
        ("DQN", {}, {"first_q_mean": 5000}, 9000, 11_000),
        ("DQN", {"gamma": 1}, {"return_bounds": (1, 1), "recent_episodes": [(9, 9), (30, 30)]}, 59, 61),
        ("DQN", {"munchausen": True}, {}, -193, -194),  # a bonus of -0.9 a step, and an entropy of up to log(4)
        ("SAC", {}, {"highest_alpha": 10}, 2 * (100 + 10 * BONUS) - 1, 2 * (100 + 10 * BONUS) + 1),
        ("SAC", {}, {"highest_alpha": 1, "lowest_entropy_bonus": -10}, -1970, -1990),
    ],
)
def test_the_warning_comes_once_and_only_far_beyond_the_possible(run, keys, totals, allowed, too_far, caplog):
    plan = plan_for(run, **keys)
    watch = QValueWatch(plan.settings, plan.specs)
    totals = {"first_q_mean": 0, "return_bounds": (1, 100)} | totals
    warnings = []
    for q_mean in (allowed, too_far, too_far):
        watch.note(RunStats(metrics={"q_mean": q_mean}, **totals))
        warnings.append(caplog.text.count(DIVERGING))
    assert warnings == [0, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("gamma", "diverges"), [(0.9, False), (1, True)])
def test_a_run_warns_if_its_values_bootstrap_without_end(gamma, diverges, capsys):
    keys = {"lr": 0.01, "training_intensity": 32, "target_network_update_freq": 4}
    q_mean = headrace.train(experiment("SimpleQ", "ledger:Constant", gamma=gamma, **keys)).metrics["learners"]["q_mean"]
    assert (q_mean > 11) == diverges
    assert (f"{DIVERGING} from 1 to 5. With gamma: 1" in capsys.readouterr().err) == diverges


@pytest.mark.slow
def test_sacs_entropy_bonus_is_no_divergence(capsys):
    env = {"continuous": True, "reward": 0.0}
    keys = {"gamma": 0.9, "initial_alpha": 2, "alpha_lr": 0, "critic_lr": 0.01, "tau": 0.1, "training_intensity": 32}
    run = headrace.train(experiment("SAC", "ledger:Constant", 1200, env_config=env, **keys)).path
    q_means = headrace.load_results(run)["learners/q_mean"]
    # The rewards are 0. The entropy is far below 0 at first, and later near its highest.
    assert q_means.min() < -5 < 5 < q_means.max()
    assert DIVERGING not in capsys.readouterr().err
