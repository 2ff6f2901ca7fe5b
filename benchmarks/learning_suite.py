"""Trains each task's shipped config and its peer with the same settings, and keeps the curves.

Stop it at any time and start it again: finished runs are skipped, a Headrace run resumes from its checkpoint, and a
peer's run starts over. Several copies, each under `taskset` on a core of its own, share the runs between them.
"""

import argparse
import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from learning_tasks import CURVES, HEADRACE, TASKS, Curve, Task, curve_path, load_curves
from running import STEPS, children_cpu_s, command, results

RUN_TIMEOUT_S = 12 * 3600
EVALUATION_SEED = 1000  # plus the run's seed, so that the greedy episodes are not those of training
PEER_PACKAGES = {"SBX": "sbx-rl", "SB3": "stable-baselines3"}


def output_of(*arguments: object) -> str:
    """Runs a program to its end. If the suite is interrupted, the program gets time to write its checkpoint."""
    with subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=RUN_TIMEOUT_S)
        except KeyboardInterrupt:
            process.wait(timeout=120)
            raise
        finally:
            process.terminate()
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, arguments))} exited with {process.returncode}.")
    return output


@contextmanager
def adding_cpu_time(path: Path) -> Iterator[Path]:
    """Adds the CPU seconds of the programs that end in this context to the number in a file, which outlasts a stop."""
    earlier_s = float(path.read_text()) if path.exists() else 0.0
    before_s = children_cpu_s()
    try:
        yield path
    finally:
        path.write_text(str(earlier_s + children_cpu_s() - before_s))


def train_headrace(task: Task, seed: int, folder: Path) -> dict[str, Any]:
    run = folder / "run"
    target_return = json.dumps(task.target_return)  # null removes the config's own
    stops = ["--stop", f"{STEPS}={task.steps}", "--stop", f"env_runners/episode_return_mean={target_return}"]
    in_process = ["--set", "num_env_runners=0"] if task.timed else []
    with adding_cpu_time(folder / "cpu_s") as cpu_file:
        output_of(
            *command("train", task.config, "--output", run, "--resume", "--set", f"seed={seed}", *stops, *in_process)
        )
    episodes = ["--episodes", task.greedy_episodes, "--seed", EVALUATION_SEED + seed]
    played = json.loads(output_of(*command("evaluate", run, "--json", *episodes)))
    points = [(row[STEPS], row["time_total_s"], row["env_runners"]["episode_return_mean"]) for row in results(run)]
    if task.timed:  # The clock also ran while other work had the core.
        busy_fraction = float(cpu_file.read_text()) / points[-1][1]
        points = [(steps, busy_fraction * seconds, value) for steps, seconds, value in points]
    return {
        "version": version("headrace"),
        "points": [point for point in points if point[2] is not None],
        "greedy_returns": played["episode_returns"],
    }


def train_peer(task: Task, seed: int, folder: Path, python: Path) -> dict[str, Any]:
    assert task.peer
    (trial,) = json.loads(output_of(*command("check", task.config, "--json", "--no-env", "--set", f"seed={seed}")))
    trial_file = folder / "trial.json"
    trial_file.write_text(json.dumps(trial))
    options = ["--steps", task.steps, "--episodes", task.greedy_episodes, "--evaluation-seed", EVALUATION_SEED + seed]
    output = output_of(python, Path(__file__).with_name("peers") / "learn.py", trial_file, *options)
    ask_version = f"from importlib.metadata import version; print(version({PEER_PACKAGES[task.peer]!r}))"
    return json.loads(output.splitlines()[-1]) | {"version": output_of(python, "-c", ask_version).strip()}


def run_if_missing(task: Task, library: str, seed: int, given: argparse.Namespace) -> None:
    """Makes one curve, unless it exists or another copy of the suite is making it."""
    folder = given.work / f"{task.name}-{task.fingerprint}-{library.lower()}-{seed}"
    given.work.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        if any(curve.seed == seed for curve in load_curves(given.curves, task, library)):
            return
        print(f"{task.name}: {library}, seed {seed}", file=sys.stderr, flush=True)
        folder.mkdir(exist_ok=True)
        if library == HEADRACE:
            measured = train_headrace(task, seed, folder)
        else:
            measured = train_peer(task, seed, folder, given.peer_python)
        cores = len(os.sched_getaffinity(0))
        curve = Curve(library=library, seed=seed, fingerprint=task.fingerprint, cores=cores, **measured)
        curve.save(curve_path(given.curves, task, library, seed))
        shutil.rmtree(folder)
        print(f"{task.name}: {library}, seed {seed}: a greedy return of {curve.score:,.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}; else all")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of each task's own")
    parser.add_argument("--only", choices=["headrace", "peer"], help="leave the other side out")
    parser.add_argument("--peer-python", type=Path, default=Path(".venv-learning-peers/bin/python"))
    parser.add_argument("--curves", type=Path, default=CURVES, help="where finished runs' curves go")
    parser.add_argument("--work", type=Path, default=Path("runs/learning"), help="where unfinished runs are kept")
    given = parser.parse_args()
    if unknown := set(given.tasks) - TASKS.keys():
        parser.error(f"there is no task {', '.join(sorted(unknown))}")
    tasks = [TASKS[name] for name in given.tasks or TASKS]
    if given.only != "headrace" and any(task.peer for task in tasks) and not given.peer_python.exists():
        parser.error(f"{given.peer_python} does not exist. `make evidence` installs the peers there.")
    for task in tasks:
        for seed in given.seeds or task.seeds:
            for library in task.libraries:
                if given.only in (None, "headrace" if library == HEADRACE else "peer"):
                    run_if_missing(task, library, seed, given)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("Stopped. The same command goes on.") from None
