"""Measures the steady env steps/s of Headrace through Ray, taking turns with its peers and with another version."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from peers.lineup import PEER_SCRIPTS, SETTINGS, WORKLOADS
from running import (
    STEPS,
    TIMEOUT_S,
    Installation,
    add_baseline_option,
    in_turn,
    installations,
    peer_output,
    python_path,
    spread,
    train_for,
)

HERE = Path(__file__).absolute().parent
# Env steps that are not timed: warm-up, and the short rounds with which a run begins.
SKIP_STEPS = {"light": 80_000, "batched": 1_000_000, "small": 10_000, "heavy": 2500, "pixels": 7000}
# A turn of pixels is this many times as long as the others, since it makes only two or three blocks in a second.
PIXELS_TIME_FACTOR = 3
# In these rows Headrace steps gymnax's CartPole. They share the baseline's and the peers' turns with their workload.
GYMNAX_ROWS = {"light-gymnax": "light", "batched-gymnax": "batched"}
GYMNAX = ("--env", "gymnax/CartPole-v1")
ROWS = ("light", "light-gymnax", "batched", "batched-gymnax", "small", "heavy", "pixels", "slow")
# A peer that is this many times slower than the fastest peer in the first turn makes no more turns.
FAR_BEHIND = 3

Turn = dict[str, Any]  # has steps_per_s, and may have cores, policy_lag and settings
Contender = Callable[[int], Turn]  # makes one turn with a seed
Row = dict[str, list[Turn]]  # each contender's turns


def headrace_turn(
    using: Installation, workload: str, seconds: float, skip: int, options: tuple[str, ...], seed: int
) -> Turn:
    with tempfile.TemporaryDirectory() as folder:
        config = HERE / f"workloads/{workload}.yaml"
        run = Path(folder, "run")
        results, cores = train_for(config, run, skip, seconds, f"--set=seed={seed}", *options, using=using)
    first = results[0]
    last = results[-1]
    steps = last[STEPS] - first[STEPS]
    total_lag = sum(
        (later[STEPS] - earlier[STEPS]) * (later["env_runners"]["policy_lag_mean"] or 0)
        for earlier, later in pairwise(results)
    )
    # Only steps that have been trained on count.
    updates = last["learners"]["num_updates_lifetime"] - first["learners"]["num_updates_lifetime"]
    trained_steps = updates * WORKLOADS[workload].steps_per_update
    elapsed_s = last["time_total_s"] - first["time_total_s"]
    return {"steps_per_s": trained_steps / elapsed_s, "cores": cores, "policy_lag": total_lag / steps}


def bare_turn(workload: str, seconds: float, seed: int) -> Turn:
    """Times the learner's update loop alone, which takes no seed. This is a limit, not a contender."""
    command = [sys.executable, str(HERE / "learner.py"), workload, "--bare-only", f"--seconds={seconds}"]
    updates_per_s = float(subprocess.check_output(command, text=True, timeout=TIMEOUT_S))
    return {"steps_per_s": updates_per_s * WORKLOADS[workload].steps_per_update}


class Peer:
    """A peer on one workload. Its first turn tries each of its settings, and later turns use the fastest."""

    def __init__(self, python: str, name: str, workload: str, seconds: float) -> None:
        self._command = python, HERE / "peers" / PEER_SCRIPTS[name], name, workload, f"--seconds={seconds}"
        self._choices = SETTINGS[workload][name]

    def __call__(self, seed: int) -> Turn:
        turns = [
            peer_output(*self._command, f"--seed={seed}", *settings.split()) | {"settings": settings}
            for settings in self._choices
        ]
        fastest = max(turns, key=lambda turn: turn["steps_per_s"])
        self._choices = [fastest["settings"]]
        return fastest


def take_turns(contenders: dict[str, Contender], turns: int) -> Row:
    """Returns each contender's turns, and notes each on stderr as it ends."""
    row: Row = {name: [] for name in contenders}
    for turn in range(turns):
        for name in in_turn(contenders, turn):
            row[name].append(contenders[name](turn))
            print(f"  turn {turn + 1}, {name}: {row[name][-1]['steps_per_s']:,.0f}", file=sys.stderr, flush=True)
        if turn == 0:
            contenders = {name: each for name, each in contenders.items() if not is_far_behind(name, row)}
    return row


def fastest_peer(row: Row) -> str | None:
    return max(row.keys() & PEER_SCRIPTS.keys(), key=lambda peer: median_of(row[peer]), default=None)


def is_far_behind(name: str, row: Row) -> bool:
    return name in PEER_SCRIPTS and FAR_BEHIND * median_of(row[name]) < median_of(row[fastest_peer(row)])


def compare(workload: str, rows: list[str], ours: dict[str, Installation], given: argparse.Namespace) -> dict[str, Row]:
    """Returns these rows of one workload. The baseline always steps the Gymnasium env."""
    seconds = given.seconds * (PIXELS_TIME_FACTOR if workload == "pixels" else 1)
    shared = workload, seconds, SKIP_STEPS[workload]
    contenders: dict[str, Contender] = {
        row: partial(headrace_turn, ours["Headrace"], *shared, GYMNAX if row in GYMNAX_ROWS else ()) for row in rows
    }
    if "baseline" in ours:
        contenders["baseline"] = partial(headrace_turn, ours["baseline"], *shared, ())
    if workload == "heavy":
        contenders["bare update"] = partial(bare_turn, workload, seconds)
    for peer in SETTINGS[workload]:
        if given.peer_python and peer in given.peers:
            contenders[peer] = Peer(given.peer_python, peer, workload, seconds)
    turns = take_turns(contenders, given.turns)
    others = {name: each for name, each in turns.items() if name not in rows}
    return {row: {"Headrace": turns[row], **others} for row in rows}


def slow_env(using: Installation, given: argparse.Namespace) -> Row:
    """Returns the turns of eight runners and of one, on an env that sleeps in each step."""
    contenders: dict[str, Contender] = {}
    for runners, name in ((8, "8 runners"), (1, "1 runner")):
        options = f"--set=num_env_runners={runners}", "--set=env_wrappers=[slow_env:Sleeping]"
        contenders[name] = partial(headrace_turn, using, "light", given.seconds, 1200 * runners, options)
    return take_turns(contenders, given.turns)


def median_of(turns: list[Turn], key: str = "steps_per_s") -> float:
    return median(turn[key] for turn in turns)


def print_row(title: str, row: Row) -> None:
    """Prints a line for each contender, with the first contender's median over its own."""
    first = next(iter(row))
    print(f"{title:<16}{'env steps/s':<38}{'cores':<7}{first} / this")
    for name, turns in row.items():
        rates = spread([turn["steps_per_s"] for turn in turns])
        cores = f"{median_of(turns, 'cores'):.2f}" if "cores" in turns[0] else ""
        ratio = "" if name == first else f"{median_of(row[first]) / median_of(turns):.2f}"
        notes = ["the fastest peer"] if name == fastest_peer(row) else []
        if "policy_lag" in turns[0]:
            notes.append(f"policy lag {median_of(turns, 'policy_lag'):,.0f}")
        if "settings" in turns[0]:
            notes.append(turns[0]["settings"])
        if len(turns) < len(row[first]):
            notes.append("one turn")
        print(f"  {name:<14}{rates:<38}{cores:<7}{ratio:<9}{'; '.join(notes)}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--peer-python", type=python_path, help="a Python with peers/requirements.txt installed")
    parser.add_argument("--peers", nargs="*", choices=PEER_SCRIPTS, default=list(PEER_SCRIPTS))
    add_baseline_option(parser)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="measured time in each turn")
    parser.add_argument("--json", type=Path, help="also write every turn here, for chart.py")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}. Choose from {', '.join(ROWS)}")
    if GYMNAX_ROWS.keys() & given.rows and find_spec("gymnax") is None:
        parser.error(f"the rows {' and '.join(GYMNAX_ROWS)} need the gymnax extra. Install it, or name other rows")
    if given.turns < 1 or given.seconds <= 0:
        parser.error("--turns and --seconds must be positive")
    return given


def main() -> None:
    given = parse_arguments()
    rows_of = defaultdict(list)
    for row in given.rows:
        rows_of[GYMNAX_ROWS.get(row, row)].append(row)
    table: dict[str, Row] = {}
    with installations(given.baseline_python) as ours:
        for workload, rows in rows_of.items():
            if workload == "slow":
                table["slow"] = slow_env(ours["Headrace"], given)
            else:
                table |= compare(workload, rows, ours, given)
            for row in rows:
                print_row(row, table[row])
            if given.json:  # written after each workload, so that a failure loses little
                given.json.parent.mkdir(parents=True, exist_ok=True)
                given.json.write_text(json.dumps(table))


if __name__ == "__main__":
    main()
