"""An env of your own, with Dict observations, an action mask and a number from `info` as a metric."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

import headrace

MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])


class Courier(gym.Env):
    """Walk to a parcel on a grid. Moves that would leave the grid are masked."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, config: dict[str, Any]) -> None:
        self.size = config.get("size", 5)
        place = gym.spaces.Box(0, 1, (2,))
        self.observation_space = gym.spaces.Dict(courier=place, parcel=place, action_mask=gym.spaces.MultiBinary(4))
        self.action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        cells = self.np_random.choice(self.size**2, 2, replace=False)
        self.courier, self.parcel = np.transpose(np.divmod(cells, self.size))
        return self.observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.courier = self.courier + MOVES[action]
        arrived = bool((self.courier == self.parcel).all())
        return self.observe(), 1.0 if arrived else -0.05, arrived, False, {"is_success": arrived}

    def observe(self) -> dict[str, np.ndarray]:
        reached = self.courier + MOVES
        legal = ((reached >= 0) & (reached < self.size)).all(axis=1)
        courier, parcel = np.float32([self.courier, self.parcel]) / self.size
        return {"courier": courier, "parcel": parcel, "action_mask": legal.astype(np.int8)}

    def render(self) -> np.ndarray:
        picture = np.full((self.size, self.size, 3), 240, np.uint8)
        picture[*self.parcel], picture[*self.courier] = (230, 140, 30), (30, 110, 200)
        return picture


CONFIG = {
    "env": "custom_env:Courier",
    "run": "DQN",
    "stop": {"env_runners/custom_metrics/is_success_mean": 0.95, "num_env_steps_sampled_lifetime": 60_000},
    "config": {
        "seed": 0,
        "env_config": {"size": 5},
        "horizon": 12,
        "num_envs_per_env_runner": 8,
        "training_intensity": 8,
        "gamma": 0.9,
        "lr": 0.002,
        "model": {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"},
        "hiddens": [],
    },
}

if __name__ == "__main__":
    result = headrace.train(CONFIG)
    print(f"success rate: {result.metrics['env_runners']['custom_metrics']['is_success_mean']:.2f}")
