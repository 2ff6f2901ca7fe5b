"""Runs the `headrace` command as a user would, for the benchmarks beside this file."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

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


def train_for(config: str | Path, output: Path, skip_steps: int, seconds: float, *options: str) -> list[Any]:
    """The rows of so many seconds, from the first that has made `skip_steps`."""
    deadline = time.monotonic() + TIMEOUT_S
    with (output.parent / "stderr").open("w+") as stderr:
        process = subprocess.Popen(command("train", config, "--output", output, *options), stderr=stderr)
        try:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(1)
                rows = [row for row in results(output) if row[STEPS] >= skip_steps]
                if rows and rows[-1]["time_total_s"] - rows[0]["time_total_s"] >= seconds:
                    return rows
        finally:
            process.terminate()
            process.wait(TIMEOUT_S)
    raise SystemExit((output.parent / "stderr").read_text())


def peer_output(*arguments: object) -> Any:
    """The JSON that a program prints last. Under its home, Ray does not ask the cloud metadata addresses anything."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        done = subprocess.run(
            list(map(str, arguments)), env=environment, capture_output=True, text=True, timeout=TIMEOUT_S
        )
    if done.returncode:
        raise SystemExit(f"{' '.join(done.args)} exited with {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def spread(values: Sequence[float], digits: int | None = None) -> str:
    """The median and the range."""
    digits = int(median(values) < 100) if digits is None else digits
    return "{:,.{d}f} ({:,.{d}f} to {:,.{d}f})".format(median(values), min(values), max(values), d=digits)


def memory_of(process: psutil.Process) -> int:
    """The operating system's count for a process and all under it. Shared pages count once (PSS).

    Pages of files are left out: a library's share changes whenever another program loads it.
    """
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(OSError):
            rollup = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
    return total


def memory_by_row(config: str | Path, output: Path, *options: str) -> list[tuple[Any, int]]:
    """Trains, and gives the run's memory twice a second with its newest row of results, or None before the first."""
    samples = []
    with (output.parent / "stderr").open("w+") as stderr:
        process = psutil.Popen(command("train", config, "--output", output, *options), stderr=stderr)
        while process.poll() is None:
            with suppress(psutil.Error):
                samples.append(([None, *results(output)][-1], memory_of(process)))
            time.sleep(0.5)
        if process.returncode:
            raise SystemExit((output.parent / "stderr").read_text())
    return samples
