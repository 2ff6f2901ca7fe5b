"""One turn of SBX on a workload. Runs in the peers' environment and prints its steady env steps/s."""

import argparse
import json
import time

import gymnasium as gym
import sbx
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv


class Stopwatch(BaseCallback):
    """Times whole rounds of collecting and training, from the first that starts after `skip` steps."""

    def __init__(self, skip: int, seconds: float) -> None:
        super().__init__()
        self.skip, self.seconds = skip, seconds
        self.marks: list[tuple[int, float]] = []

    def _on_rollout_start(self) -> None:
        if self.num_timesteps >= self.skip:
            self.marks.append((self.num_timesteps, time.perf_counter()))

    def _on_step(self) -> bool:
        return not self.marks or self.marks[-1][1] - self.marks[0][1] < self.seconds

    @property
    def rate(self) -> float:
        (first_steps, first_time), (steps, now) = self.marks[0], self.marks[-1]
        return (steps - first_steps) / (now - first_time)


def light(seed: int) -> sbx.DQN:
    return sbx.DQN(
        "MlpPolicy",
        DummyVecEnv([lambda: gym.make("CartPole-v1", disable_env_checker=True)] * 8),
        policy_kwargs={"net_arch": [64, 64]},
        learning_rate=1e-3,
        buffer_size=100_000,
        learning_starts=1000,
        batch_size=32,
        train_freq=32,
        gradient_steps=64,
        target_update_interval=1000,
        exploration_fraction=10_000 / 10**9,
        exploration_final_eps=0.05,
        seed=seed,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--skip", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    arguments = parser.parse_args()
    stopwatch = Stopwatch(arguments.skip, arguments.seconds)
    light(arguments.seed).learn(10**9, callback=stopwatch, log_interval=None)
    print(json.dumps({"steps_per_s": stopwatch.rate}))
