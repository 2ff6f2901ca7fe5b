"""Trains recurrent agents on tasks that need memory, and scores each run's last policy. It needs popgym."""

import argparse
import json
import runpy
import sys
import tempfile
from pathlib import Path

from running import STEPS, Installation, children_cpu_s, headrace, train

EPISODES = 100
EVALUATION_SEED = 10_000
EXAMPLES = Path(__file__).parent.parent / "examples"
IN_EXAMPLES = Installation(sys.executable, str(EXAMPLES))  # From there, `recurrent` is the example's module.
EXAMPLE = "the example's config"
LSTM = "--set=model.use_lstm=true"
# These runs go on to a fixed step, so that neither stops at a lucky moment.
R2D2 = ("--set=num_env_runners=0", f"--stop={STEPS}=60000", "--stop=env_runners/episode_return_mean=2")
TASKS = {
    "r2d2": ("repeat-first-r2d2", *R2D2),
    "stack": ("repeat-first-r2d2", *R2D2, "--set=model.use_lstm=false", "--set=frame_stack=4"),
    "sac": (EXAMPLE,),
    "recipe-dqn": ("--env=popgym-RepeatFirstEasy-v0", LSTM),
    "recipe-sac": ("--env=recurrent:blind_pendulum", LSTM),
    "recipe-td3": ("--env=recurrent:blind_pendulum", LSTM, "--run=TD3"),
    "recipe-discrete-sac": ("--env=popgym-RepeatPreviousEasy-v0", LSTM, "--run=SAC"),
}


def run_task(task: str, seed: int, folder: Path) -> tuple[float, int, float]:
    """Returns a run's CPU seconds, its env steps, and the mean greedy return of its last policy."""
    config, *options = TASKS[task]
    if config == EXAMPLE:
        config = str(folder / "example.json")
        Path(config).write_text(json.dumps({"example": runpy.run_path(str(EXAMPLES / "recurrent.py"))["CONFIG"]}))
    run = folder / "run"
    began = children_cpu_s()
    results, _ = train(config, run, f"--set=seed={seed}", *options, using=IN_EXAMPLES)
    seconds = children_cpu_s() - began
    played = headrace(
        "evaluate", run, f"--episodes={EPISODES}", f"--seed={EVALUATION_SEED}", "--json", using=IN_EXAMPLES
    )
    return seconds, results[-1][STEPS], json.loads(played)["episode_return_mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"of {', '.join(TASKS)}; else all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - TASKS.keys():
        parser.error(f"there is no task {', '.join(sorted(unknown))}")
    print(f"{'task':<22}{'seed':>6}{'CPU s':>8}{'env steps':>11}{'return':>9}")
    for task in arguments.tasks:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                seconds, steps, score = run_task(task, seed, Path(folder))
            print(f"{task:<22}{seed:>6}{seconds:>8.0f}{steps:>11,}{score:>9.3g}", flush=True)


if __name__ == "__main__":
    main()
