"""Runs the `headrace` command as a user would, for the benchmarks beside this file."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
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
