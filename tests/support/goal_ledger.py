"""Defines goal envs whose every transition, with its real goal or any other, can be checked from its contents alone.

An episode draws its `id` when it starts. At step t it observes [id, t] and has achieved [id, t, cell]. It terminates
when its cell is the desired one, or by a crash that no goal explains, and is truncated after `limit` steps.
"""

from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LIMIT = 9
GOAL_SPACE = spaces.Box(-1, 2**20, (3,))
SPACE = spaces.Dict(observation=spaces.Box(0, 2**20, (2,)), achieved_goal=GOAL_SPACE, desired_goal=GOAL_SPACE)


def achieved_at(episode, t):
    return [episode, t, (episode + t * t + t // 2) % 5]


def real_goal(episode):
    return [-1, -1, episode % 11]  # Cells above 4 are never reached.


def crashes_at(episode, t):
    return (episode % 3 == 0) & (t == episode % 7 + 1)


def cost_at(episode, t):
    return (episode + t) % 4 / 4


def reward_for(achieved, desired, cost):
    return (3 * achieved[..., 1] - 5 * desired[..., 1] + desired[..., 2]) / 8 - cost


class WithoutTerminated(gym.Env):
    """Its `compute_reward` takes batches only."""

    observation_space = SPACE
    action_space = spaces.Discrete(3)

    def __init__(self, limit=LIMIT, fails_after=None):
        self.limit = limit
        self.steps_left = fails_after or np.inf
        self.info = {}  # It is reused, as many envs reuse theirs.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(2**20)), 0
        return self.observe(), {}

    def step(self, action):
        self.steps_left -= 1
        if self.steps_left < 0:
            raise RuntimeError("the simulator broke")
        self.t += 1
        obs = self.observe()
        is_reached = bool(obs["achieved_goal"][2] == obs["desired_goal"][2])
        self.info.update(cost=cost_at(self.episode, self.t), is_success=is_reached)
        reward = float(reward_for(obs["achieved_goal"], obs["desired_goal"], self.info["cost"]))
        return obs, reward, is_reached or crashes_at(self.episode, self.t), self.t == self.limit, self.info

    def observe(self):
        parts = {"observation": [self.episode, self.t], "achieved_goal": achieved_at(self.episode, self.t)}
        return {key: np.float32(part) for key, part in (parts | {"desired_goal": real_goal(self.episode)}).items()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        assert achieved_goal.ndim == 2
        return reward_for(achieved_goal, desired_goal, np.array([each["cost"] for each in info]))


class GoalLedger(WithoutTerminated):
    """Its `compute_terminated` takes one goal, and gives a wrong answer for a batch without raising."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal[2] == desired_goal[2]


class OneAtATime(GoalLedger):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(reward_for(achieved_goal, desired_goal, info["cost"]))


class Abstract(WithoutTerminated):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


def vector(config):
    mode = gym.vector.AutoresetMode[config["mode"]]
    return gym.vector.SyncVectorEnv([GoalLedger] * 3, autoreset_mode=mode)


class JaxGoalLedger:
    """Has the interface of gymnax. Its methods get no `info`, so they work the cost out."""

    default_params: ClassVar = SimpleNamespace()

    def reset_env(self, key, params):
        import jax

        state = jax.random.randint(key, (), 0, 2**20), jax.numpy.int32(0)
        return self.observe(*state), state

    def step_env(self, key, state, action, params):
        episode, t = state[0], state[1] + 1
        obs = self.observe(episode, t)
        goals = obs["achieved_goal"], obs["desired_goal"], {}
        is_over = self.compute_terminated(*goals) | crashes_at(episode, t)
        return obs, (episode, t), self.compute_reward(*goals), is_over, {}

    def step(self, key, state, action, params):
        raise AssertionError("this step would reset the env")

    def observe(self, episode, t):
        import jax.numpy as jnp

        parts = {
            "observation": [episode, t],
            "achieved_goal": achieved_at(episode, t),
            "desired_goal": real_goal(episode),
        }
        return {key: jnp.array(part, jnp.float32) for key, part in parts.items()}

    def is_truncated(self, state, params):
        return state[1] >= LIMIT

    def compute_reward(self, achieved_goal, desired_goal, info):
        return reward_for(achieved_goal, desired_goal, cost_at(achieved_goal[0], achieved_goal[1]))

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal[2] == desired_goal[2]

    def observation_space(self, params):
        def box(shape):
            return SimpleNamespace(low=-np.inf, high=np.inf, shape=shape, dtype=np.float32)

        return SimpleNamespace(spaces={key: box(space.shape) for key, space in SPACE.items()})

    def action_space(self, params):
        return SimpleNamespace(n=3)


class Walk(gym.Env):
    """Achieves 0 and 1 by turns, as goals of any space. The real goal is always 0."""

    action_space = spaces.Discrete(2)

    def __init__(self, achieved=None, desired=None):
        self.goal_space = achieved or spaces.Discrete(2)
        self.observation_space = spaces.Dict(achieved_goal=self.goal_space, desired_goal=desired or self.goal_space)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        obs = self.observe()
        return obs, self.compute_reward(*obs.values(), {}), False, self.t == 6, {}

    def observe(self):
        shape, dtype = self.goal_space.shape, self.goal_space.dtype
        return {"achieved_goal": np.full(shape, self.t % 2, dtype), "desired_goal": np.zeros(shape, dtype)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        assert achieved_goal.dtype == desired_goal.dtype == self.goal_space.dtype
        return float(np.array_equal(achieved_goal, desired_goal))


class SteeredWalk(Walk):
    action_space = spaces.Box(-1, 1, (1,))


def length_of(episode, limit):
    """Returns the number of steps in an episode, and whether the last is terminal."""
    for t in range(1, limit + 1):
        if achieved_at(episode, t)[2] == real_goal(episode)[2] or crashes_at(episode, t):
            return t, True
    return limit, False


def expected_transition(episode, t, goal, n_step, gamma, limit, computes_terminated, clip):
    """Plays the n steps from the observation at t with this goal, and returns the reward and the discount."""
    length, _ = length_of(episode, limit)
    reward, discount = 0.0, 1.0
    for step in range(t + 1, min(t + n_step, length) + 1):
        achieved = achieved_at(episode, step)
        reward += discount * np.clip(
            reward_for(np.array(achieved), np.array(goal), cost_at(episode, step)), -clip, clip
        )
        discount *= gamma
        has_reached_real_goal = achieved[2] == real_goal(episode)[2]
        if goal == real_goal(episode) or not computes_terminated:
            is_terminal = has_reached_real_goal or crashes_at(episode, step)
        else:  # A crash at the real goal cannot be told from arriving there.
            is_terminal = achieved[2] == goal[2] or (crashes_at(episode, step) and not has_reached_real_goal)
        if is_terminal:
            return reward, 0.0
    return reward, discount


def check_batch(batch, n_step=1, gamma=0.99, limit=LIMIT, computes_terminated=True, clip=np.inf):
    """Checks each transition, and returns arrays of its step, its goal's step (-1 if real) and its episode's length."""
    obs, next_obs = (
        {key: values.reshape(len(values), -1, values.shape[-1]).astype(int) for key, values in each.items()}
        for each in (batch.obs, batch.next_obs)
    )
    found = []
    for row in range(len(batch.reward)):
        episode, t = obs["observation"][row, -1].tolist()
        goal = obs["desired_goal"][row, -1].tolist()
        length, _ = length_of(episode, limit)
        assert goal == real_goal(episode) or (goal == achieved_at(episode, goal[1]) and 1 <= goal[1] <= length)
        for frames, newest in ((obs, t), (next_obs, min(t + n_step, length))):
            times = [max(0, newest - age) for age in reversed(range(frames["observation"].shape[1]))]
            assert frames["observation"][row].tolist() == [[episode, time] for time in times]
            assert frames["achieved_goal"][row].tolist() == [achieved_at(episode, time) for time in times]
            assert frames["desired_goal"][row].tolist() == [goal] * len(times)
        reward, discount = expected_transition(episode, t, goal, n_step, gamma, limit, computes_terminated, clip)
        assert abs(batch.reward[row] - reward) < 1e-4
        assert abs(batch.discount[row] - discount) < 1e-6
        found.append((t + 1, goal[1], length))
    return np.transpose(found)
