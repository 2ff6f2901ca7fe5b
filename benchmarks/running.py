"""Runs the `headrace` command as a user would, for the benchmarks beside this file."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

STEPS = "num_env_steps_sampled_lifetime"


def train(config: str | Path, output: Path, *options: str, timeout_s: float = 3600) -> tuple[list[Any], float]:
    """The rows of result.json, and the seconds from the command's start to its end."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "headrace", "train", str(config), "--output", str(output), *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout_s)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")
    seconds = time.perf_counter() - began
    return [json.loads(line) for line in (output / "result.json").read_text().splitlines()], seconds
