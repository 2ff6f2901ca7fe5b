"""Trains envs with no config, as `headrace train --env ID`, and scores each run's last and best policy."""

import argparse
import json
import tempfile
from pathlib import Path

from running import STEPS, headrace, train

EPISODES = 100
EVALUATION_SEED = 10_000
# Each env has the options that it needs, which are none but for MiniGrid's text field.
TASKS = {
    "LunarLander-v3": (),
    "Pendulum-v1": (),
    "Taxi-v4": (),
    "MiniGrid-DoorKey-5x5-v0": ("--set=env_wrappers=[minigrid.wrappers:ImgObsWrapper]",),
    "Hopper-v5": (),
}


def greedy_return(policy: Path) -> float:
    printed = headrace("evaluate", policy, f"--episodes={EPISODES}", f"--seed={EVALUATION_SEED}", "--json")
    return json.loads(printed)["episode_return_mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(TASKS), help="any env ids")
    parser.add_argument("--seeds", type=int, nargs="+", default=[311, 312, 313])
    arguments = parser.parse_args()
    print(f"{'env':<26}{'seed':>6}{'seconds':>9}{'env steps':>11}{'last policy':>13}{'best policy':>13}")
    for env in arguments.envs:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                run = Path(folder, "run")
                results, seconds = train(f"--env={env}", run, f"--set=seed={seed}", *TASKS.get(env, ()))
                last, best = greedy_return(run), greedy_return(run / "best")
            print(f"{env:<26}{seed:>6}{seconds:>9.0f}{results[-1][STEPS]:>11,}{last:>13.4g}{best:>13.4g}", flush=True)


if __name__ == "__main__":
    main()
