"""Trains the shipped config for MPE's simple_spread, and compares its last policy with random play."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
from mpe2 import simple_spread_v4
from running import STEPS, children_cpu_s, headrace, train

CONFIG = "simple-spread-dqn"
EPISODES = 300
EVALUATION_SEED = 10_000


def random_return() -> float:
    """Returns the team's mean return under random actions, from the same starts as the policy gets."""
    env = simple_spread_v4.parallel_env()
    rng = np.random.default_rng(0)
    returns = []
    for episode in range(EPISODES):
        env.reset(seed=None if episode else EVALUATION_SEED)
        total = 0.0
        while env.agents:
            rewards = env.step({agent: int(rng.integers(env.action_space(agent).n)) for agent in env.agents})[1]
            total += sum(rewards.values())
        returns.append(total)
    return fmean(returns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    baseline = random_return()
    print(f"Random play returns {baseline:.1f}.")
    print(f"{'seed':>6}{'env steps':>11}{'CPU seconds':>13}{'return':>9}{'share of random cost':>22}", flush=True)
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            began = children_cpu_s()
            results, _ = train(CONFIG, run, f"--set=seed={seed}")
            seconds = children_cpu_s() - began
            printed = headrace("evaluate", run, f"--episodes={EPISODES}", f"--seed={EVALUATION_SEED}", "--json")
        score = json.loads(printed)["episode_return_mean"]
        print(f"{seed:>6}{results[-1][STEPS]:>11,}{seconds:>13.0f}{score:>9.1f}{score / baseline:>22.2f}", flush=True)


if __name__ == "__main__":
    main()
