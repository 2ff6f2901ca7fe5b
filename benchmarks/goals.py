"""Trains with hindsight on bit flipping and on FetchReach, beside Stable-Baselines3's HER with the same settings.

Both read `workloads/goals.yml`. Seconds are the CPU seconds of a whole process, so pin the command to one core, as with
`taskset -c 0`. FetchReach needs gymnasium-robotics in both Pythons.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import gymnasium as gym
from running import STEPS, children_cpu_s, peer_output, python_path, train

import headrace

HERE = Path(__file__).absolute().parent
SETTINGS = HERE / "workloads/goals.yml"
TASKS = {"bits": ("DQN", "bit_flipping:BitFlipping-v0"), "fetch": ("SAC", "gymnasium_robotics:FetchReach-v4")}
EPISODE_SEEDS = range(1000, 1100)  # as in peers/her.py
COLUMNS = ("steps_to_success", "cpu_s_to_success", "steps", "cpu_s", "greedy_success", "greedy_return")


def greedy_scores(run: Path, env_id: str) -> dict[str, float]:
    policy = headrace.load_policy(run)
    env = gym.make(env_id)
    returns, successes = [], []
    for seed in EPISODE_SEEDS:
        obs, info = env.reset(seed=seed)
        total, over = 0.0, False
        while not over:
            obs, reward, terminated, truncated, info = env.step(policy.act(obs))
            total += float(reward)
            over = terminated or truncated
        returns.append(total)
        successes.append(float(info["is_success"]))
    return {"greedy_return": fmean(returns), "greedy_success": fmean(successes)}


def headrace_turn(algorithm: str, env_id: str, seed: int, *sets: str) -> dict[str, float]:
    """Trains for the whole budget, and notes when 90% of the last 100 training episodes have first succeeded."""
    sets += (f"seed={seed}", "evaluation_interval=null", "callbacks=cpu_clock:CpuClock")
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        began = children_cpu_s()
        results, _ = train(SETTINGS, run, f"--run={algorithm}", f"--env={env_id}", *(f"--set={each}" for each in sets))
        turn = {"steps": results[-1][STEPS], "cpu_s": children_cpu_s() - began}
        solved = [result for result in results if result["env_runners"]["custom_metrics"]["is_success_mean"] >= 0.9]
        if solved:
            turn |= {"steps_to_success": solved[0][STEPS], "cpu_s_to_success": solved[0]["cpu_s"]}
        return turn | greedy_scores(run, env_id)


def show(task: str, contender: str, seed: int, turn: dict[str, float]) -> None:
    cells = [f"{turn[name]:.6g}" if name in turn else "never" for name in COLUMNS]
    print(f"{task:<7}{contender:<24}{seed:>5}", *(f"{cell:>18}" for cell in cells), sep="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--peer-python", type=python_path, help="a Python with stable-baselines3; without it, no peer")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    sys.path.append(str(SETTINGS.parent))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SETTINGS.parent), os.environ.get("PYTHONPATH")]))
    print(f"{'task':<7}{'library':<24}{'seed':>5}", *(f"{name:>18}" for name in COLUMNS), sep="")
    for task in arguments.tasks:
        run, env_id = TASKS[task]
        for seed in arguments.seeds:
            show(task, "Headrace", seed, headrace_turn(run, env_id, seed))
            if task == "bits":
                show(task, "Headrace, no hindsight", seed, headrace_turn(run, env_id, seed, "hindsight=false"))
            if arguments.peer_python:
                options = f"--run={run}", f"--env={env_id}", f"--seed={seed}"
                show(task, "SB3", seed, peer_output(arguments.peer_python, HERE / "peers/her.py", SETTINGS, *options))


if __name__ == "__main__":
    main()
