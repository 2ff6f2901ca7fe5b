"""Compares Headrace's offline algorithms with d3rlpy's, on logs that SAC runs have recorded.

    python benchmarks/offline_comparison.py FOLDER --peer-python PYTHON [--parts pendulum hopper-mixed hopper speed]

It records the logs in FOLDER and keeps each run's figures there, so it can be stopped and started again.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from running import STEPS, headrace, in_turn, peer_output, python_path, spread

PEERS = Path(__file__).parent / "peers"
SEEDS = (1, 2, 3)
EPISODES = 10  # in each of a run's three evaluations


class Task(NamedTuple):
    env: str
    logged_steps: int
    updates: int
    random_steps: int = 0  # of more episodes, which are played at random
    seeds: tuple[int, ...] = SEEDS


TASKS = {
    "pendulum": Task("Pendulum-v1", 16_000, 5000),
    "hopper-mixed": Task("Hopper-v5", 120_000, 12_000, random_steps=60_000, seeds=tuple(range(1, 10))),
    "hopper": Task("Hopper-v5", 120_000, 12_000),
}

# Small layers and high rates let both sides learn in minutes on a CPU. All else is as in the papers.
WIDTH = 64
RATE = 1e-3
TAU = 0.02
OUR_RATES = {"actor_lr": RATE, "critic_lr": RATE, "tau": TAU}
PEER_RATES = {"actor_learning_rate": RATE, "critic_learning_rate": RATE, "tau": TAU}
# Each contender is a library, an algorithm and its settings. d3rlpy moves TD3+BC's targets only when the actor learns.
CONTENDERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "BC": ("headrace", "BC", {}),
    "IQL": ("headrace", "IQL", OUR_RATES | {"value_lr": RATE, "beta": 3}),
    "IQL, beta auto": ("headrace", "IQL", OUR_RATES | {"value_lr": RATE}),
    "TD3BC": ("headrace", "TD3BC", OUR_RATES | {"target_network_update_freq": 2}),
    "d3rlpy's IQL": ("d3rlpy", "IQL", PEER_RATES | {"weight_temp": 3}),
    "d3rlpy's TD3BC": ("d3rlpy", "TD3BC", PEER_RATES),
}

DEFAULT_WIDTH = 256
# The updates of one turn at the default size, which Headrace and d3rlpy each finish in some seconds.
SPEED_UPDATES = {"BC": (2000, 500), "IQL": (500, 200), "TD3BC": (500, 200), "CQL": (50, 20)}


def replay_of_run(env: str, steps: int, *keys: str) -> dict[str, np.ndarray]:
    """Trains with the env's recipe, and returns the arrays of the exported replay buffer."""
    sets = [f"--set={key}" for key in ("num_env_runners=0", "store_buffer_in_checkpoints=true", *keys)]
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        headrace("train", "--env", env, "--output", run, "--stop", f"{STEPS}={steps}", *sets)
        headrace("export", run, "--output", run / "replay.npz")
        # Without `sampled`, Headrace trains on every step, as d3rlpy does.
        return {key: array for key, array in np.load(run / "replay.npz").items() if key != "sampled"}


def recorded(name: str, folder: Path) -> Path:
    """Returns a task's log: every step of a SAC run, from its first random ones on, and then any random episodes."""
    task = TASKS[name]
    log = folder / f"{name}.npz"
    if log.exists():
        return log
    if steps := task.random_steps:
        arrays = dict(np.load(recorded(name.removesuffix("-mixed"), folder)))
        no_learning = (
            f"num_steps_sampled_before_learning_starts={steps}",
            f"exploration_config.random_timesteps={steps}",
        )
        for key, array in replay_of_run(task.env, steps, "seed=1", *no_learning).items():
            if array.ndim:
                arrays[key] = np.concatenate([arrays[key], array])
    else:
        arrays = replay_of_run(task.env, task.logged_steps, "seed=0")
    np.savez(log, **arrays)
    return log


def mean_return(log: Path) -> float:
    arrays = np.load(log)
    return float(arrays["rewards"].sum(dtype=np.float64) / len(arrays["episode_lengths"]))


class Turns:
    """Runs the contenders, each in a process of its own, unless the folder has their figures already."""

    def __init__(self, folder: Path, peer_python: str) -> None:
        self.folder = folder
        self._pythons = {"headrace": sys.executable, "d3rlpy": peer_python}

    def take(self, library: str, run: str, task: str, keys: dict[str, Any], **numbers: int) -> dict[str, float]:
        name = "-".join([library, run, task, *(f"{key}={value}" for key, value in (keys | numbers).items())])
        file = self.folder / f"{name}.json"
        if not file.exists():
            program = [self._pythons[library], PEERS / f"offline_{library}.py"]
            options = [f"--{key}={value}" for key, value in numbers.items()] + [f"--keys={json.dumps(keys)}"]
            figures = peer_output(*program, run, TASKS[task].env, recorded(task, self.folder), *options)
            file.write_text(json.dumps(figures))
        return json.loads(file.read_text())


def compare_returns(turns: Turns, task: str) -> None:
    figures: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    for seed in TASKS[task].seeds:
        for name in in_turn(CONTENDERS, seed):
            library, run, keys = CONTENDERS[name]
            numbers = {"updates": TASKS[task].updates, "width": WIDTH, "seed": seed, "episodes": EPISODES}
            figures[name].append(turns.take(library, run, task, keys, **numbers))

    logged = mean_return(recorded(task, turns.folder))
    returns = {name: [each["return"] for each in runs] for name, runs in figures.items()}
    print(f"{task}: the data's mean return is {logged:,.0f}")
    for name, (library, run, _) in CONTENDERS.items():
        mean = fmean(returns[name])
        line = f"  {name}: {mean:,.0f} ({', '.join(f'{each:,.0f}' for each in returns[name])})"
        peer_returns = returns.get(f"d3rlpy's {run}")
        if library == "headrace" and peer_returns and fmean(peer_returns) > logged:
            line += f", {(mean - logged) / (fmean(peer_returns) - logged):.0%} of d3rlpy's gain"
        print(f"{line}, {spread([each['updates_per_s'] for each in figures[name]])} updates per CPU second")


def compare_speeds(turns: Turns) -> None:
    print("Updates per CPU second with each side's default settings, on the Pendulum log")
    for run, (our_updates, peer_updates) in SPEED_UPDATES.items():
        rates: dict[str, list[float]] = {"headrace": [], "d3rlpy": []}
        for seed in SEEDS:
            for library, updates in in_turn([("headrace", our_updates), ("d3rlpy", peer_updates)], seed):
                numbers = {"updates": updates, "width": DEFAULT_WIDTH, "seed": seed, "episodes": 0}
                keys = {"fit": True} if library == "d3rlpy" else {}
                rates[library].append(turns.take(library, run, "pendulum", keys, **numbers)["updates_per_s"])
        ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
        print(f"  {run}: {spread(rates['headrace'])}, d3rlpy {spread(rates['d3rlpy'])}, ratio {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer-python", type=python_path, required=True, help="a Python that has d3rlpy")
    parser.add_argument("--parts", nargs="+", choices=[*TASKS, "speed"], default=[*TASKS, "speed"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    turns = Turns(arguments.folder, arguments.peer_python)
    for part in arguments.parts:
        if part == "speed":
            compare_speeds(turns)
        else:
            compare_returns(turns, part)


if __name__ == "__main__":
    main()
