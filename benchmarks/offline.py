"""Trains the offline algorithms on RLlib's logs, and prints each evaluation in the env.

    python benchmarks/offline.py FOLDER TASK [--seed N] [--set KEY=VALUE]

FOLDER holds three things from `rllib/tests/data` in Ray's repository: `pendulum/enormous.zip` as
`pendulum-enormous.zip`, `cartpole/large.json` as `cartpole-large.json`, and `cartpole/cartpole-v1_large` as
`cartpole-parquet`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import headrace
from headrace.configs import result_keys
from headrace.configs.loading.trials import Overrides
from headrace.run.launch import launch

PENDULUM = ("Pendulum-v1", "pendulum-enormous.zip", {"actions_normalized": True})
CARTPOLE_JSON = ("CartPole-v0", "cartpole-large.json", {"time_limit": 200})
CARTPOLE_PARQUET = ("CartPole-v0", "cartpole-parquet", {"time_limit": 200})
# Each task is an algorithm, its number of updates, an env, the data, and the keys for reading that.
TASKS: dict[str, tuple[str, int, str, str, dict[str, Any]]] = {
    "pendulum-bc": ("BC", 4000, *PENDULUM),
    "pendulum-td3bc": ("TD3BC", 10_000, *PENDULUM),
    "pendulum-iql": ("IQL", 5000, *PENDULUM),
    "pendulum-cql": ("CQL", 400, *PENDULUM),
    "cartpole-json-cql": ("CQL", 2000, *CARTPOLE_JSON),
    "cartpole-parquet-cql": ("CQL", 1000, *CARTPOLE_PARQUET),
}


def train_and_report(config: dict[str, Any], output: Path, sets: list[str]) -> None:
    """Trains, and prints the evaluation return of each iteration."""
    launch(config, output, resume=False, address=None, overrides=Overrides(sets))
    results = headrace.load_results(output)
    print(f"updates: {results[result_keys.UPDATES].tolist()}")
    print(f"returns: {np.round(results[result_keys.EVALUATION_RETURN]).tolist()}")
    print(f"seconds: {results[result_keys.TIME][-1]:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], dest="sets", metavar="KEY=VALUE")
    arguments = parser.parse_args()

    run, updates, env, data, reading = TASKS[arguments.task]
    common = {"env": env, "run": run, "seed": arguments.seed, "evaluation_duration": 30}
    with tempfile.TemporaryDirectory() as folder:
        offline = {"input": arguments.folder / data, "input_config": reading, "stop": {result_keys.UPDATES: updates}}
        train_and_report(common | offline, Path(folder, "run"), arguments.sets)


if __name__ == "__main__":
    main()
