"""Runs the `headrace` command as a user would, for the benchmarks beside this file."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

STEPS = "num_env_steps_sampled_lifetime"
TIMEOUT_S = 3600


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "headrace", *map(str, arguments)]


def headrace(*arguments: object) -> str:
    done = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=TIMEOUT_S)
    if done.returncode:
        raise SystemExit(f"{' '.join(done.args)} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def results(run: Path) -> list[Any]:
    """The complete rows so far."""
    file = run / "result.json"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def train(config: str | Path, output: Path, *options: str) -> tuple[list[Any], float]:
    """The rows of result.json, and the seconds from the command's start to its end."""
    began = time.perf_counter()
    headrace("train", config, "--output", output, *options)
    return results(output), time.perf_counter() - began
