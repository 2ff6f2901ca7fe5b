"""Trains Stable-Baselines3 with HER on an entry of an RL Zoo file. Runs in the peers' environment.

The last line of output has the env steps, the CPU seconds up to the end of training, and the greedy policy's scores.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import stable_baselines3
import yaml
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

EPISODE_SEEDS = range(1000, 1100)
STEPS_BETWEEN_CHECKS = 1000


class SuccessWatch(BaseCallback):
    """Notes the env steps and CPU seconds at which 90% of the last 100 training episodes have first succeeded."""

    def __init__(self) -> None:
        super().__init__()
        self.solved: dict[str, float] = {}

    def _on_step(self) -> bool:
        successes = self.model.ep_success_buffer
        is_due = self.num_timesteps % STEPS_BETWEEN_CHECKS == 0 and not self.solved
        if is_due and successes and fmean(successes) >= 0.9:
            self.solved = {"steps_to_success": self.num_timesteps, "cpu_s_to_success": time.process_time()}
        return True


def greedy_scores(model: BaseAlgorithm, env_id: str) -> dict[str, float]:
    env = gym.make(env_id)
    normaliser = model.get_vec_normalize_env()
    returns, successes = [], []
    for seed in EPISODE_SEEDS:
        obs, info = env.reset(seed=seed)
        total, over = 0.0, False
        while not over:
            seen = normaliser.normalize_obs(obs) if normaliser else obs
            obs, reward, terminated, truncated, info = env.step(model.predict(seen, deterministic=True)[0])
            total += float(reward)
            over = terminated or truncated
        returns.append(total)
        successes.append(float(info["is_success"]))
    return {"greedy_return": fmean(returns), "greedy_success": fmean(successes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--run", required=True)
    parser.add_argument("--env", required=True)
    parser.add_argument("--seed", type=int, required=True)
    given = parser.parse_args()
    entry = yaml.safe_load(given.file.read_text())[given.env]
    steps = entry.pop("n_timesteps")
    envs = make_vec_env(lambda: gym.make(given.env), entry.pop("n_envs", 1), seed=given.seed)
    if "normalize" in entry:
        envs = VecNormalize(envs, **entry.pop("normalize"))
    entry["replay_buffer_class"] = getattr(stable_baselines3, entry["replay_buffer_class"])
    model = getattr(stable_baselines3, given.run)(env=envs, seed=given.seed, **entry)
    watch = SuccessWatch()
    model.learn(steps, callback=watch, log_interval=None)
    totals = watch.solved | {"steps": model.num_timesteps, "cpu_s": time.process_time()}
    print(json.dumps(totals | greedy_scores(model, given.env)))


if __name__ == "__main__":
    main()
