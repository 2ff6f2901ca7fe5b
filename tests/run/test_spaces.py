"""Every kind of observation and action trains, saves and acts."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from making import experiment, newest, prepared, saved_rows

import headrace
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.run.preparation.check import describe

pytestmark = pytest.mark.slow

PARTS = {
    "camera": spaces.Dict(front=spaces.Box(0, 255, (12, 14, 3), np.uint8), depth=spaces.Box(0, 9, (1, 9, 9))),
    "card": spaces.Tuple((spaces.Discrete(32, start=-4), spaces.Discrete(2))),
    "dials": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 7]], dtype=np.int8),
    "switches": spaces.MultiBinary((2, 3)),
    "scalar": spaces.Box(-np.inf, np.inf, (), np.float64),
    "table": spaces.Box(-5, 5, (2, 3), np.int64),
    "flags": spaces.Box(0, 1, (2,), bool),
    "half": spaces.Box(0, 1, (2,), np.float16),
    "nothing": spaces.Box(0, 1, (0,)),
}


@pytest.mark.parametrize(
    ("run", "obs", "action", "config"),
    [
        ("DQN", spaces.Dict(PARTS), spaces.MultiDiscrete([2, 3], start=[5, -1]), {"frame_stack": 2, "n_step": 3}),
        (
            "SAC",
            spaces.Dict(PARTS),
            spaces.Box(np.float32([0, 300]), np.float32([1, 500])),
            {"observation_filter": "MeanStdFilter"},
        ),
        ("SAC", PARTS["card"], spaces.MultiBinary(3), {}),
        ("TD3", PARTS["camera"]["front"], spaces.Box(-3, 3, (2, 2), np.int32), {"model": {"share_encoder": True}}),
        ("DDPG", PARTS["scalar"], spaces.Box(2, 3, (), np.float64), {}),
        ("SimpleQ", spaces.Discrete(5, start=3), spaces.Discrete(3, start=-7), {}),
    ],
)
def test_it_trains_stores_what_the_env_gave_and_acts_within_the_space(run, obs, action, config):
    config = experiment(run, "ledger:AnySpaces", 120, env_config={"obs": obs, "action": action}, **config)
    result = headrace.train(config, output="run")
    assert result.metrics["learners"]["num_updates_lifetime"] > 0
    rows, policy, specs = saved_rows("run"), headrace.load_policy("run"), newest("run").specs
    assert all(action.contains(np.asarray(each, action.dtype)[()]) for each in rows.action)
    for leaf in specs.leaves:
        space, stored = leaf.pick(obs), leaf.pick(rows.next_obs)
        assert stored.dtype == (np.float32 if space.dtype == np.float64 else space.dtype)
        assert space.contains(stored.reshape(-1, *leaf.shape)[-1].astype(space.dtype)[()])
    assert all(action.contains(policy.act(obs.sample())) for _ in range(10))


def test_the_order_of_a_dicts_keys_changes_nothing():
    orders = list(PARTS.items()), list(PARTS.items())[::-1]
    first, second = (
        prepared(env="ledger:AnySpaces", env_config={"obs": spaces.Dict(each)}).plan.specs for each in orders
    )
    assert first == second


class Masked(gym.Env):
    """The highest action pays most but is seldom legal. An illegal one raises, and the last state allows none."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(4), observations=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._show(), {}

    def step(self, action):
        assert self.mask[action], f"{action} is illegal under {self.mask}"
        self.t += 1
        return self._show(), action / 3, self.t == 4, False, {}

    def _show(self):
        self.mask = (self.np_random.random(4) < [0.6, 0.6, 0.5, 0.2]).astype(np.int8)
        self.mask[self.np_random.integers(2)] = 1
        self.mask *= self.t < 4
        return {"action_mask": self.mask, "observations": np.zeros(1, np.float32)}


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("DQN", {"num_atoms": 11, "v_min": 0, "v_max": 4, "lr": 0.01, "epsilon": [[0, 1], [800, 0.2]]}),
        ("DQN", {"exploration_config": {"type": "SoftQ"}, "lr": 0.01, "frame_stack": 2}),
        ("SAC", {"actor_lr": 0.01, "critic_lr": 0.01, "initial_alpha": 0.1}),
    ],
)
def test_no_illegal_action_is_taken_and_the_best_legal_one_is_learned(run, config):
    settings = {
        "num_envs_per_env_runner": 3,
        "train_batch_size": 32,
        "training_intensity": 16,
        "gamma": 0.5,
        "evaluation_interval": 5,
    }
    headrace.train(experiment(run, Masked, 1500, **settings, **config), output="run")
    policy = headrace.load_policy("run")
    masks = [[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0]]
    chosen = [policy.reset() or policy.act({"action_mask": mask, "observations": [0]}) for mask in masks]
    assert chosen == [3, 2, 1, 0]


class Far(gym.Env):
    """Pays for the sign of an observation that lies within 0.01 of 1,000."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.high = self.np_random.integers(2)
        return np.array([999.99 + 0.02 * self.high]), {}

    def step(self, action):
        return np.array([1000.0]), float(action == self.high), True, False, {}


def test_the_filter_travels_with_the_policy():
    result = headrace.train(
        experiment(env=Far, steps=1000, observation_filter="MeanStdFilter", lr=0.01, epsilon=0.2), output="run"
    )
    assert result.metrics["env_runners"]["episode_return_mean"] > 0.8
    policy = headrace.load_policy("run")
    assert [policy.act([value]) for value in (999.99, 1000.01)] == [0, 1]


@pytest.mark.parametrize(
    ("env", "config"),
    [
        ("Blackjack-v1", {}),
        ("ledger:AnySpaces", {"env_config": {"obs": spaces.Box(0, 255, (6, 60), np.uint8)}, "frame_stack": 4}),
    ],
)
def test_check_predicts_the_replays_bytes(env, config):
    config = experiment(env=env, steps=9000, num_steps_sampled_before_learning_starts=10**6, **config)
    config["config"] |= {"replay_buffer_config": {"capacity": 3000}, "min_sample_timesteps_per_iteration": 3000}
    predicted = describe(load_experiments(config)[0], with_env=True)["derived"]["replay_bytes"]
    assert headrace.train(config, output="run").metrics["replay"]["bytes"] == pytest.approx(predicted, rel=0.15)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("pong-dqn", "ale_py"),
        ("halfcheetah-sac", "mujoco"),
        ("lunarlander-dqn", "Box2D"),
        ("minatar-breakout-dqn", "minatar"),
        pytest.param("minatar-breakout-btr", "minatar", marks=pytest.mark.long),
    ],
)
def test_the_configs_of_the_extras_take_real_updates(name, module):
    pytest.importorskip(module)
    from headrace.run.launch import launch

    sets = [
        "num_env_runners=0",
        "num_envs_per_env_runner=2",
        "learning_starts=40",
        "train_batch_size=4",
        "training_intensity=1",
        "buffer_size=500",
    ]
    result = launch(name, Path("run"), False, None, Overrides(sets, ["timesteps_total=60"]))
    assert result.metrics["learners"]["num_updates_lifetime"] == 5


def test_conv_filters_that_do_not_fit_the_image_are_bad_input():
    config = experiment(
        env="ledger:AnySpaces",
        env_config={"obs": PARTS["camera"]["front"]},
        model={"conv_filters": [[4, 3, 2], [8, 9, 1]]},
    )
    with pytest.raises(headrace.InputError, match=r"conv_filters: layer 2 .* only \(6, 7\) pixels"):
        headrace.train(config, output="run")
