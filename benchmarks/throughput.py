"""Steady env steps/s of Headrace, through Ray, in turns with SBX on the light workload."""

import argparse
import json
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from running import STEPS, train

HERE = Path(__file__).parent
SKIP_STEPS = 20_000  # warm-up, compilation and the fall of epsilon


def headrace_turn(seed: int, seconds: float) -> tuple[float, float]:
    """Env steps/s and the mean policy lag."""
    with tempfile.TemporaryDirectory() as folder:
        options = "--set", f"seed={seed}", "--stop", f"time_total_s={seconds + 3}"
        rows, _ = train(HERE / "workloads/light.yaml", Path(folder, "run"), *options)
    rows = [row for row in rows if row[STEPS] >= SKIP_STEPS]
    steps = rows[-1][STEPS] - rows[0][STEPS]
    lag = sum((row[STEPS] - last[STEPS]) * (row["env_runners"]["policy_lag_mean"] or 0) for last, row in pairwise(rows))
    return steps / (rows[-1]["time_total_s"] - rows[0]["time_total_s"]), lag / steps


def peer_turn(python: str, seed: int, seconds: float) -> float:
    options = f"--seed={seed}", f"--skip={SKIP_STEPS}", f"--seconds={seconds}"
    printed = subprocess.check_output([python, HERE / "peers/baselines.py", *options], text=True, timeout=3600)
    return json.loads(printed.splitlines()[-1])["steps_per_s"]


def spread(values: list[float]) -> str:
    return f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with peers/requirements.txt installed")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=15, help="measured time in each turn")
    arguments = parser.parse_args()
    ours, lags, theirs = [], [], []
    for seed in range(arguments.turns):
        rate, lag = headrace_turn(seed, arguments.seconds)
        ours.append(rate)
        lags.append(lag)
        theirs.append(peer_turn(arguments.peer_python, seed, arguments.seconds))
    print(f"Headrace  {spread(ours)} env steps/s, mean policy lag {spread(lags)} updates")
    print(f"SBX       {spread(theirs)} env steps/s")
    print(f"Ratio     {median(ours) / median(theirs):.2f}")


if __name__ == "__main__":
    main()
