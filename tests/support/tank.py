"""A tank whose level is to be brought to 0, with logs of it and configs that learn from them in moments."""

import gymnasium as gym
import numpy as np
from making import tiny_networks

UPDATES = "learners/num_updates_lifetime"
LENGTH = 10


class Tank(gym.Env):
    """An action moves the level by up to 0.5. With `discrete`, the actions 0, 1 and 2 stand for -0.5, 0 and 0.5."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, config=None):
        self.discrete = (config or {}).get("discrete", False)
        self.action_space = gym.spaces.Discrete(3) if self.discrete else gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.t = self.np_random.uniform(-2, 2), 0
        return np.float32([self.level]), {}

    def step(self, action):
        self.level += (action - 1) / 2 if self.discrete else float(action[0]) / 4
        self.t += 1
        return np.float32([self.level]), -abs(self.level), False, self.t == LENGTH, {}


def write_log(path="tank.npz", episodes=20, discrete=False, seed=0, limit=2.0):
    """Writes episodes of uniformly random actions, and returns their arrays."""
    env, rng = Tank({"discrete": discrete}), np.random.default_rng(seed)
    observations, actions, rewards = [], [], []
    for episode in range(episodes):
        observations.append(env.reset(seed=1000 * seed + episode)[0])
        for _ in range(LENGTH):
            actions.append(rng.integers(3) if discrete else rng.uniform(-limit, limit, 1).astype(np.float32))
            obs, reward, *_ = env.step(actions[-1])
            observations.append(obs)
            rewards.append(reward)
    arrays = {
        "observations": np.array(observations),
        "actions": np.array(actions),
        "rewards": np.float32(rewards),
        "episode_lengths": np.full(episodes, LENGTH),
        "terminated": np.zeros(episodes, bool),
    }
    np.savez(path, **arrays)
    return arrays


def offline(run="BC", updates=20, env=None, **config):
    """Returns a config that learns from `tank.npz`, without fitted Q evaluation unless it is asked for."""
    defaults = {
        "input": "tank.npz",
        "seed": 0,
        "train_batch_size": 16,
        "data_evaluation": {"fqe_updates": 0},
        **tiny_networks(run),
    }
    return {"env": env, "run": run, "stop": {UPDATES: updates}, "config": defaults | config}
