"""Trains on a Pendulum log, goes on in the env with the log as half of each batch, and prints the returns on the way.

    python benchmarks/going_online.py LOG [--runs IQL TD3BC CQL] [--runners N]

`offline_comparison.py` records such a log, as `pendulum.npz`.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import headrace
from headrace.configs import result_keys

UPDATES = 3000  # offline
ONLINE_UPDATES = 1500
WARM_UP_STEPS = 250
EVALUATION_STEPS = 250
LAYERS = [64, 64]
SOFT_LAYERS = {section: {"fcnet_hiddens": LAYERS} for section in ("policy_model_config", "q_model_config")}
KEYS: dict[str, dict[str, Any]] = {
    "IQL": SOFT_LAYERS | {"value_lr": 1e-3},
    "TD3BC": {"actor_hiddens": LAYERS, "critic_hiddens": LAYERS},
    "CQL": SOFT_LAYERS | {"num_actions": 2},
}
SHARED = {"env": "Pendulum-v1", "actor_lr": 1e-3, "critic_lr": 1e-3, "tau": 0.02, "evaluation_duration": 20}


def print_returns(label: str, run: Path) -> None:
    results = headrace.load_results(run)
    pairs = zip(results["evaluation/num_updates_lifetime"], results[result_keys.EVALUATION_RETURN], strict=True)
    by_updates = {updates: value for updates, value in pairs if not math.isnan(updates)}
    listed = ", ".join(f"{value:.0f} after {updates:.0f}" for updates, value in by_updates.items())
    print(f"{label}: {listed} updates", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--runs", nargs="+", choices=KEYS, default=["IQL", "TD3BC"])
    parser.add_argument("--runners", type=int, default=0, help="the number of env runners on Ray")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for run in arguments.runs:
        config = SHARED | KEYS[run] | {"run": run, "seed": arguments.seed}
        with tempfile.TemporaryDirectory() as folder:
            offline, online = Path(folder, "offline"), Path(folder, "online")
            from_log = {"input": arguments.log, "updates_per_iteration": UPDATES}
            headrace.train(config | from_log | {"stop": {result_keys.UPDATES: UPDATES}}, output=offline)
            print_returns(f"{run} offline", offline)
            in_env = {
                "input": "sampler",
                "init_from": offline,
                "demonstrations": {"source": offline, "share": 0.5},
                "num_env_runners": arguments.runners,
                "num_steps_sampled_before_learning_starts": WARM_UP_STEPS,
                "evaluation_interval": f"{EVALUATION_STEPS} steps",
                "stop": {result_keys.UPDATES: ONLINE_UPDATES},
            }
            headrace.train(config | in_env, output=online)
            print_returns(f"{run} online", online)


if __name__ == "__main__":
    main()
