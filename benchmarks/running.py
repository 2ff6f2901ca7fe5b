"""Runs the `headrace` command as a user would, for the benchmarks beside this file."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

import psutil
from peers.cpu import CoreMeter

STEPS = "num_env_steps_sampled_lifetime"
TIMEOUT_S = 3600

Result = dict[str, Any]  # one line of result.json
T = TypeVar("T")


class Installation(NamedTuple):
    """A Python that has Headrace, and the folder in which its commands run.

    `python -m` and Ray's workers import from the current folder first. So installations that are compared run in an
    empty folder, where neither can pick up the other's checkout.
    """

    python: str = sys.executable
    folder: str | None = None

    def location(self) -> Path:
        """Returns the folder from which this installation imports Headrace."""
        find = [self.python, "-c", "import headrace; print(headrace.__file__)"]
        done = subprocess.run(find, cwd=self.folder, capture_output=True, text=True, timeout=TIMEOUT_S)
        if done.returncode:
            raise SystemExit(f"{self.python} cannot import Headrace:\n{done.stderr}")
        return Path(done.stdout.strip()).parent


THIS_PYTHON = Installation()


def python_path(text: str) -> str:
    """Parses an option that names a Python. Links are not followed, since a venv's Python is a link out of the venv."""
    found = shutil.which(text)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return os.path.abspath(found)


def add_baseline_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline-python", type=python_path, help="a Python with another version of Headrace, to take turns with"
    )


@contextmanager
def installations(baseline_python: str | None) -> Iterator[dict[str, Installation]]:
    """Yields this Python's Headrace and the baseline, if there is one, by name. Prints where each comes from."""
    with tempfile.TemporaryDirectory() as empty:
        by_name = {"Headrace": Installation(sys.executable, empty)}
        if baseline_python:
            by_name["baseline"] = Installation(baseline_python, empty)
        for name, installation in by_name.items():
            print(f"{name} is {installation.location()}", flush=True)
        yield by_name


def in_turn(contenders: Iterable[T], turn: int) -> list[T]:
    """Returns the order of a turn. Each turn starts one contender later, so that none always follows the same one."""
    order = deque(contenders)
    order.rotate(-turn)
    return list(order)


def command(*arguments: object, using: Installation = THIS_PYTHON) -> list[str]:
    return [using.python, "-m", "headrace", *map(str, arguments)]


def headrace(*arguments: object, using: Installation = THIS_PYTHON) -> str:
    done = subprocess.run(
        command(*arguments, using=using), cwd=using.folder, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(done.args)} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def children_cpu_s() -> float:
    """Returns the CPU seconds of the programs that this process has run to their end."""
    times = os.times()
    return times.children_user + times.children_system


def results(run: Path) -> list[Result]:
    """Returns the results that a run has logged so far, less a last line that is still being written."""
    file = run / "result.json"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def train(
    config: str | Path, output: Path, *options: str, using: Installation = THIS_PYTHON
) -> tuple[list[Result], float]:
    """Trains to the end, and returns the results and the seconds that the command took."""
    began = time.perf_counter()
    headrace("train", config, "--output", output, *options, using=using)
    return results(output), time.perf_counter() - began


def train_for(
    config: Path, output: Path, skip_steps: int, seconds: float, *options: str, using: Installation
) -> tuple[list[Result], float]:
    """Trains for `seconds` after the first result with `skip_steps`.

    Returns the results from that one on, and the cores that the run's processes used in that time.
    """
    deadline = time.monotonic() + TIMEOUT_S
    meter = None
    with (output.parent / "stderr").open("w+") as stderr:
        arguments = command("train", config, "--output", output, *options, using=using)
        process = subprocess.Popen(arguments, cwd=using.folder, stdout=subprocess.DEVNULL, stderr=stderr)
        try:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.25)
                timed = [result for result in results(output) if result[STEPS] >= skip_steps]
                if not timed:
                    continue
                if meter is None:
                    meter = CoreMeter(process.pid)
                elif timed[-1]["time_total_s"] - timed[0]["time_total_s"] >= seconds:
                    return timed, meter.cores()
        finally:
            process.terminate()
            process.wait(TIMEOUT_S)
    raise SystemExit(f"{' '.join(arguments)} ended early:\n{(output.parent / 'stderr').read_text()}")


def peer_output(*arguments: object) -> Any:
    """Runs a program, and returns the JSON on its last line of output.

    The program gets a home folder whose bootstrap file keeps Ray from probing the cloud metadata addresses.
    """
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
    """Formats the median and the range of these values."""
    middle = median(values)
    if digits is None:
        digits = 1 if middle < 100 else 0
    return f"{middle:,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def memory_of(process: psutil.Process) -> int:
    """Returns the bytes that a process and its descendants use, with shared pages counted once (PSS).

    Pages of files are left out, since a library's part of them changes whenever another program loads it.
    """
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(OSError):
            rollup = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
    return total


def sample_memory(config: str | Path, output: Path, *options: str) -> list[tuple[Result | None, int]]:
    """Trains, and returns the run's newest result (None before the first) and its memory, sampled twice a second."""
    samples = []
    with (output.parent / "stderr").open("w+") as stderr:
        process = psutil.Popen(command("train", config, "--output", output, *options), stderr=stderr)
        while process.poll() is None:
            with suppress(psutil.Error):
                so_far = results(output)
                newest = so_far[-1] if so_far else None
                samples.append((newest, memory_of(process)))
            time.sleep(0.5)
        if process.returncode:
            raise SystemExit((output.parent / "stderr").read_text())
    return samples
