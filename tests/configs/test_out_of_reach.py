"""A valid value that a run cannot live up to gets a notice, and one that it just reaches does not."""

import pytest
from gymnasium import spaces
from making import experiment, prepared

import headrace
from headrace.configs.loading.files import shipped_configs
from headrace.configs.loading.trials import load_experiments
from headrace.run.preparation.check import notices_of

WARM_UP = "num_steps_sampled_before_learning_starts"
TARGET_PERIOD = "target_network_update_freq"
SPARSE_UPDATES = {"train_batch_size": 64, "training_intensity": 1}  # one for every 64 env steps
SEQUENCES = {"model": {"use_lstm": True, "max_seq_len": 5}, "burn_in_len": 1}  # of 4 steps to learn from


def notices(config):
    return notices_of(load_experiments(config)[0], on_this_machine=False)


# These runs have 400 env steps, a warm-up of 50, and one update of 8 transitions for every 4 steps: 87 in all.
@pytest.mark.parametrize(
    ("run", "keys", "expected"),
    [
        ("DQN", {WARM_UP: 400}, f"{WARM_UP}: is 400, and the run stops at 400 env steps, so it makes no update."),
        ("DQN", {WARM_UP: 397}, f"{WARM_UP}: is 397"),
        ("DQN", {WARM_UP: 900, TARGET_PERIOD: 900}, f"{WARM_UP}: is 900"),
        ("DQN", {TARGET_PERIOD: 349}, f"{TARGET_PERIOD}: comes to 88 updates, and the run makes 87"),
        ("APEX", {}, f"{TARGET_PERIOD}: comes to 62,500 updates"),
        ("DQN", SPARSE_UPDATES, f"{TARGET_PERIOD}: is 500 env steps, which come to only 8 of this run's updates."),
        ("CrossQ", {TARGET_PERIOD: 900}, f"{TARGET_PERIOD}: has no effect"),
        ("DQN", {"replay_buffer_config": {"capacity": 7}}, "train_batch_size: takes 8 transitions from a replay"),
        ("DQN", SEQUENCES | {"replay_buffer_config": {"capacity": 28}}, "train_batch_size: takes 8 sequences from"),
        ("DQN", SEQUENCES | {"n_step": 5}, "n_step: reaches 5 steps ahead, but a window ends with its sequence"),
    ],
)
def test_a_value_out_of_reach_gets_one_notice(run, keys, expected):
    (notice,) = notices(experiment(run, **keys))
    assert notice.startswith(f"config: {expected}")


@pytest.mark.parametrize(
    "keys",
    [
        {WARM_UP: 396},
        {WARM_UP: 400, "num_envs_per_env_runner": 7},
        {TARGET_PERIOD: 348},
        {TARGET_PERIOD: 4},
        SPARSE_UPDATES | {"tau": 0.1},
        SPARSE_UPDATES | {"train_batch_size": 55},
        {"replay_buffer_config": {"capacity": 8}},
        SEQUENCES | {"n_step": 4, "replay_buffer_config": {"capacity": 32}},
        {"replay_buffer_config": {"capacity": 4}, "demonstrations": {"source": "a.npz", "share": 0.5}},
    ],
)
def test_a_value_within_reach_gets_none(keys):
    assert notices(experiment(**keys)) == []


def test_a_run_without_a_step_limit_outlasts_any_period():
    assert notices(experiment(**{WARM_UP: 10**9, TARGET_PERIOD: 10**9}) | {"stop": {"time_total_s": 1}}) == []


@pytest.mark.slow
def test_a_run_that_is_all_warm_up_says_so_and_makes_no_update(capsys):
    result = headrace.train(experiment(steps=50))
    assert "so it makes no update" in capsys.readouterr().err
    assert result.metrics["learners"]["num_updates_lifetime"] == 0


def test_a_target_entropy_above_that_of_the_uniform_policy_gets_a_notice():
    def entropy_notices(action, target):
        ready = prepared("SAC", "ledger:AnySpaces", env_config={"action": action}, target_entropy=target)
        return [notice for notice in ready.experiment.notices if "target_entropy" in notice]

    (notice,) = entropy_notices(spaces.Discrete(3), 2)
    assert notice.startswith("config: target_entropy: is 2, and a policy over 3 actions")
    assert "log(3) = 1.099" in notice
    assert entropy_notices(spaces.Discrete(3), 1.09) == []
    assert entropy_notices(spaces.Box(-1, 1, (3,)), 2) == []


@pytest.mark.parametrize("name", shipped_configs())
def test_no_shipped_config_has_a_value_out_of_reach(name):
    assert notices(name) == []
