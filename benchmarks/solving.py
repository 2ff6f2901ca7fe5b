"""Measures the seconds from the command's start, and the env steps, until a greedy policy solves CartPole or Pendulum.

Every library's policy is evaluated equally often, on the same episodes, and evaluation does not count as its time.
"""

import argparse
import json
import math
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import gymnasium as gym
from running import peer_output, train

import headrace

EPISODE_SEEDS = range(1000, 1020)
NEVER = math.inf, math.inf


class Task(NamedTuple):
    env: str
    config: str
    threshold: int
    every: int  # env steps between two evaluations
    budget: int


TASKS = {
    "cartpole": Task("CartPole-v1", "cartpole-dqn", 475, 4000, 120_000),
    "pendulum": Task("Pendulum-v1", "pendulum-sac", -200, 400, 10_000),
}


def mean_return(checkpoint: Path, task: Task) -> float:
    policy = headrace.load_policy(checkpoint)
    env = gym.make(task.env)
    total = 0.0
    for seed in EPISODE_SEEDS:
        obs = env.reset(seed=seed)[0]
        over = False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
            total += float(reward)
            over = terminated or truncated
    return total / len(EPISODE_SEEDS)


def headrace_turn(task: Task, seed: int, *sets: str) -> tuple[float, float]:
    """Returns the seconds and env steps to the first checkpoint that solves the task.

    The run goes on to the end of its budget, and its checkpoints are evaluated afterwards.
    """
    sets += (f"seed={seed}", f"min_sample_timesteps_per_iteration={task.every}", "store_buffer_in_checkpoints=false")
    options = [f"--set={each}" for each in (*sets, "checkpoint_config.checkpoint_frequency=1")]
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        run = Path(folder, "run")
        train(task.config, run, *options, f"--stop=timesteps_total={task.budget}", "--stop=episode_return_mean=null")
        for checkpoint in sorted(run.glob("checkpoint_*")):
            if mean_return(checkpoint, task) >= task.threshold:
                manifest = checkpoint / "manifest.json"  # written last
                steps = json.loads(manifest.read_text())["tally"]["limiter"]["steps"]
                return manifest.stat().st_mtime - began, steps
    return NEVER


def peer_turn(python: str, peer: str, task: Task, seed: int) -> tuple[float, float]:
    options = [f"--{name}={getattr(task, name)}" for name in ("threshold", "every", "budget")]
    began = time.time()
    script = Path(__file__).parent / "peers/solve.py"
    solved = peer_output(python, script, peer, task.env, f"--seed={seed}", *options, "--episode-seeds", *EPISODE_SEEDS)
    return (solved["clock"] - began, solved["steps"]) if solved else NEVER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--peer-python", help="a Python with peers/requirements.txt installed; without it, no peers")
    parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202, 203, 204, 205])
    arguments = parser.parse_args()
    for name in arguments.tasks:
        task = TASKS[name]
        turns = defaultdict(list)
        for seed in arguments.seeds:
            turns["Headrace, Ray"].append(headrace_turn(task, seed))
            turns["Headrace, in process"].append(headrace_turn(task, seed, "num_env_runners=0"))
            for peer in ("SBX", "SB3") if arguments.peer_python else ():
                turns[peer].append(peer_turn(arguments.peer_python, peer, task, seed))
        print(f"{task.env}: the median, and each seed")
        for contender, results in turns.items():
            seconds, steps = ([median(values), *values] for values in zip(*results, strict=True))
            print(f"  {contender:<22}seconds {' '.join(f'{each:.1f}' for each in seconds)}", end="")
            print(f"   steps {' '.join(f'{each:,.0f}' for each in steps)}", flush=True)


if __name__ == "__main__":
    main()
