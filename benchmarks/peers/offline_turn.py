"""Defines how an offline learner is trained, timed and evaluated, so that Headrace and its peer are treated alike."""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np

STRETCHES = 10  # A run is made of so many equal parts.
EVALUATED_STRETCHES = 3  # The policy is evaluated after each of the last few, since its return swings.
FIRST_EVALUATION_SEED = 1000

Act = Callable[[np.ndarray], Any]


def parse_turn(description: str | None) -> argparse.Namespace:
    """Parses a contender's arguments, and pins its process to one core. Call it before JAX or PyTorch is imported."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("run", choices=["BC", "IQL", "TD3BC", "CQL"])
    parser.add_argument("env")
    parser.add_argument("log", type=Path, help="an .npz file of episodes")
    for name in ("updates", "width", "seed", "episodes"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--keys", type=json.loads, default={}, help="more of the contender's own settings, as JSON")
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    return parser.parse_args()


def greedy_return(act: Act, env: gym.Env, seed: int) -> float:
    obs, _ = env.reset(seed=seed)
    total = 0.0
    while True:
        obs, reward, terminated, truncated, _ = env.step(act(obs))
        total += float(reward)
        if terminated or truncated:
            return total


def take_turn(turn: argparse.Namespace, train_stretch: Callable[[], object], act: Act) -> None:
    """Trains, and prints the mean return and the updates per CPU second as a line of JSON.

    The rate leaves out the evaluations, and the first stretch, in which the data is loaded and the code is compiled.
    """
    env = gym.make(turn.env)
    seconds = []
    returns = []
    for stretch in range(STRETCHES):
        began = time.process_time()
        train_stretch()
        seconds.append(time.process_time() - began)
        if stretch >= STRETCHES - EVALUATED_STRETCHES:
            first_seed = FIRST_EVALUATION_SEED + len(returns)
            returns += [greedy_return(act, env, first_seed + episode) for episode in range(turn.episodes)]
    rate = turn.updates / STRETCHES / fmean(seconds[1:])
    print(json.dumps({"return": fmean(returns) if returns else None, "updates_per_s": rate}))
