"""Hindsight experience replay: a sparse reward for reaching any cell of a large grid, learned from near misses."""

from typing import Any

import gymnasium as gym
import numpy as np

import headrace

SIZE = 12
MOVES = np.concatenate([np.eye(3), -np.eye(3)])


class Crane(gym.Env):
    """Move a hook to one of 1,728 cells. Each step costs 1, and nothing tells the agent that it is getting closer."""

    cell = gym.spaces.Box(0, SIZE - 1, (3,))
    observation_space = gym.spaces.Dict(achieved_goal=cell, desired_goal=cell)
    action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hook, self.goal = self.np_random.integers(SIZE, size=(2, 3))
        return self.observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.hook = np.clip(self.hook + MOVES[action], 0, SIZE - 1)
        arrived = bool(self.compute_terminated(self.hook, self.goal, {}))
        reward = float(self.compute_reward(self.hook, self.goal, {}))
        return self.observe(), reward, arrived, False, {"is_success": arrived}

    def observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": np.float32(self.hook), "desired_goal": np.float32(self.goal)}

    # Hindsight calls these two with batches of goals that the episode was not aiming for.

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return (achieved_goal == desired_goal).all(axis=-1)


CONFIG = {
    "env": Crane,
    "recipe": "auto",
    "stop": {"env_runners/custom_metrics/is_success_mean": 0.95, "num_env_steps_sampled_lifetime": 100_000},
    "config": {"seed": 0, "hindsight": True, "horizon": 40, "evaluation_interval": None},
}

if __name__ == "__main__":
    result = headrace.train(CONFIG)
    print(f"success rate: {result.metrics['env_runners']['custom_metrics']['is_success_mean']:.2f}")
