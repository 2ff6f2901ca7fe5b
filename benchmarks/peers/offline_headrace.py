"""Trains one of Headrace's offline algorithms on a file of episodes."""

import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
from offline_turn import STRETCHES, parse_turn, take_turn


def layer_keys(run: str, width: int) -> dict[str, Any]:
    layers = [width, width]
    if run == "TD3BC":
        return {"actor_hiddens": layers, "critic_hiddens": layers}
    sections = ["model"] if run == "BC" else ["policy_model_config", "q_model_config"]
    return {section: {"fcnet_hiddens": layers} for section in sections}


def main() -> None:
    turn = parse_turn(__doc__)
    from headrace.run.stepwise import Algorithm

    config = {
        "run": turn.run,
        "input": turn.log,
        "action_space": gym.make(turn.env).action_space,
        "seed": turn.seed,
        "updates_per_iteration": turn.updates // STRETCHES,
        "data_evaluation": {"held_out": 0, "fqe_updates": 0},
    }
    with tempfile.TemporaryDirectory() as folder:
        algorithm = Algorithm(config | layer_keys(turn.run, turn.width) | turn.keys, Path(folder, "run"))
        take_turn(turn, algorithm.train, algorithm.compute_single_action)
        algorithm.stop(save=False)


if __name__ == "__main__":
    main()
