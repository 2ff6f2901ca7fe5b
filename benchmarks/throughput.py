"""Steady env steps/s of Headrace, through Ray, in turns with RLlib, Stable-Baselines3 and SBX."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import median

from peers.turn import WORKLOADS
from running import STEPS, TIMEOUT_S, peer_output, spread, train_for

HERE = Path(__file__).parent
# Env steps that are not timed: warm-up, and the short rounds with which a run begins.
SKIP_STEPS = {"light": 80_000, "heavy": 4500, "pixels": 8000}
ONE, TWO = ("--threads", "1"), ("--threads", "2")
# Each of a peer's settings runs in the first turn, and the fastest of them in the others.
SETTINGS = {
    "light": {"SBX": [()], "SB3": [ONE, TWO], "RLlib": [ONE, (*ONE, "--processes", "1")]},
    "heavy": {"SBX": [()], "SB3": [ONE, TWO], "RLlib": [ONE, (*TWO, "--processes", "1")]},
    "pixels": {
        "SBX": [(), ("--processes", "8")],
        "SB3": [TWO, (*TWO, "--processes", "8")],
        "RLlib": [TWO, (*TWO, "--processes", "1")],
    },
}


def headrace_turn(workload: str, seed: int, seconds: float, skip: int, *options: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        config, run = HERE / f"workloads/{workload}.yaml", Path(folder, "run")
        rows = train_for(config, run, skip, seconds, "--set", f"seed={seed}", *options)
    steps = rows[-1][STEPS] - rows[0][STEPS]
    lag = sum((row[STEPS] - last[STEPS]) * (row["env_runners"]["policy_lag_mean"] or 0) for last, row in pairwise(rows))
    # Only steps that have been trained on count.
    updates = rows[-1]["learners"]["num_updates_lifetime"] - rows[0]["learners"]["num_updates_lifetime"]
    trained = updates * WORKLOADS[workload].steps_per_update
    return {"Headrace": trained / (rows[-1]["time_total_s"] - rows[0]["time_total_s"]), "policy lag": lag / steps}


def peer_turn(python: str, peer: str, workload: str, seed: int, seconds: float, settings: tuple[str, ...]) -> float:
    script = HERE / "peers" / ("rllib.py" if peer == "RLlib" else "baselines.py")
    return peer_output(python, script, peer, workload, f"--seed={seed}", f"--seconds={seconds}", *settings)[
        "steps_per_s"
    ]


def bare_turn(workload: str, seconds: float) -> float:
    command = [sys.executable, str(HERE / "learner.py"), workload, "--bare-only", f"--seconds={seconds}"]
    return float(subprocess.check_output(command, text=True, timeout=TIMEOUT_S))


def compare(workload: str, given: argparse.Namespace) -> dict[str, list[float]]:
    turns, settings = defaultdict(list), {peer: SETTINGS[workload][peer] for peer in given.peers}
    for seed in range(given.turns):
        for name, value in headrace_turn(workload, seed, given.seconds, SKIP_STEPS[workload]).items():
            turns[name].append(value)
        if workload == "heavy":  # where an update is a step
            turns["bare update"].append(bare_turn(workload, given.seconds))
        for peer, choices in settings.items():
            rates = [peer_turn(given.peer_python, peer, workload, seed, given.seconds, each) for each in choices]
            turns[peer].append(max(rates))
            settings[peer] = [choices[rates.index(max(rates))]]
    print(f"{workload}: env steps/s, and Headrace's median over each")
    for name, values in turns.items():
        ratio = "" if name in ("Headrace", "policy lag") else f"{median(turns['Headrace']) / median(values):.2f}"
        print(f"  {name:<13}{spread(values):<28}{ratio:<8}{' '.join(settings.get(name, [()])[0])}", flush=True)
    return turns


def slow_env(given: argparse.Namespace) -> dict[str, list[float]]:
    turns = defaultdict(list)
    for seed in range(given.turns):
        for runners, name in ((1, "1 runner"), (8, "8 runners")):
            options = "--set", f"num_env_runners={runners}", "--set", "env_wrappers=[slow_env:Sleeping]"
            turns[name].append(headrace_turn("light", seed, given.seconds, 1200 * runners, *options)["Headrace"])
    print("slow: env steps/s")
    for name, values in turns.items():
        print(f"  {name:<13}{spread(values):<28}{median(values) / median(turns['1 runner']):.2f}", flush=True)
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*SETTINGS, "slow"])
    parser.add_argument("--peer-python", required=True, help="a Python with peers/requirements.txt installed")
    parser.add_argument("--peers", nargs="*", default=["SBX", "SB3", "RLlib"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="measured time in each turn")
    parser.add_argument("--json", type=Path, help="also write every turn here, for chart.py")
    given = parser.parse_args()
    turns = {name: slow_env(given) if name == "slow" else compare(name, given) for name in given.workloads}
    if given.json:
        given.json.parent.mkdir(parents=True, exist_ok=True)
        given.json.write_text(json.dumps(turns))


if __name__ == "__main__":
    main()
