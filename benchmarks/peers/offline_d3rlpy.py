"""Trains one of d3rlpy's algorithms on a file of episodes. Runs in d3rlpy's environment.

d3rlpy's `fit` spends most of a small update on building its batch in Python. So its `update` gets batches that NumPy
gathers, which is faster. With `--keys '{"fit": true}'`, `fit` runs as a user would call it.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from offline_turn import STRETCHES, parse_turn, take_turn

BATCH_SIZE = 256


def dataset_of(log: Path) -> Any:
    """Returns a dataset with exactly the file's transitions."""
    from d3rlpy.dataset import Episode, create_infinite_replay_buffer

    arrays = np.load(log)
    lengths = arrays["episode_lengths"]
    observations = np.split(arrays["observations"].astype(np.float32), np.cumsum(lengths + 1)[:-1])
    actions = np.split(arrays["actions"].astype(np.float32), np.cumsum(lengths)[:-1])
    rewards = np.split(arrays["rewards"].astype(np.float32)[:, None], np.cumsum(lengths)[:-1])
    episodes = []
    for obs, action, reward, terminated in zip(observations, actions, rewards, arrays["terminated"], strict=True):
        if terminated:
            episodes.append(Episode(obs[:-1], action, reward, terminated=True))
        else:  # d3rlpy takes only the observation from the last row of such an episode.
            last_row = ((0, 1), (0, 0))
            episodes.append(Episode(obs, np.pad(action, last_row), np.pad(reward, last_row), terminated=False))
    dataset = create_infinite_replay_buffer(episodes)
    assert dataset.transition_count == lengths.sum()
    return dataset


def transitions_of(log: Path) -> dict[str, np.ndarray]:
    """Returns the file's transitions as the fields of d3rlpy's batches. No algorithm here reads a next action."""
    arrays = np.load(log)
    lengths = arrays["episode_lengths"]
    steps = lengths.sum()
    obs_indices = np.arange(steps) + np.repeat(np.arange(len(lengths)), lengths)
    terminals = np.zeros((steps, 1))
    terminals[np.cumsum(lengths) - 1, 0] = arrays["terminated"]
    fields = {
        "observations": arrays["observations"][obs_indices],
        "actions": arrays["actions"],
        "rewards": arrays["rewards"][:, None],
        "next_observations": arrays["observations"][obs_indices + 1],
        "next_actions": np.zeros_like(arrays["actions"]),
        "terminals": terminals,
        "intervals": np.ones((steps, 1)),
    }
    return {name: array.astype(np.float32) for name, array in fields.items()}


def gathered_stretches(algorithm: Any, transitions: dict[str, np.ndarray], turn: argparse.Namespace) -> Iterator[None]:
    """Trains on uniformly sampled batches, and yields after each stretch."""
    from d3rlpy.dataset import TransitionMiniBatch

    algorithm.create_impl(transitions["observations"].shape[1:], transitions["actions"].shape[1])
    rng = np.random.default_rng(turn.seed)
    while True:
        for rows in rng.integers(len(transitions["rewards"]), size=(turn.updates // STRETCHES, BATCH_SIZE)):
            batch = {name: array[rows] for name, array in transitions.items()}
            algorithm.update(TransitionMiniBatch(**batch, transitions=[]))
        yield


def config_of(turn: argparse.Namespace, observations: np.ndarray) -> Any:
    """Returns d3rlpy's defaults, with the layers, the batch size and the scaling that Headrace has."""
    from d3rlpy import algos, models, preprocessing

    actions = gym.make(turn.env).action_space
    layers = models.VectorEncoderFactory([turn.width, turn.width])
    shared = turn.keys | {
        "batch_size": BATCH_SIZE,
        "observation_scaler": preprocessing.StandardObservationScaler(observations.mean(0), observations.std(0)),
        "action_scaler": preprocessing.MinMaxActionScaler(actions.low, actions.high),
    }
    if turn.run == "BC":
        return algos.BCConfig(encoder_factory=layers, **shared)
    shared |= {"actor_encoder_factory": layers, "critic_encoder_factory": layers}
    if turn.run == "IQL":
        return algos.IQLConfig(value_encoder_factory=layers, **shared)
    return algos.TD3PlusBCConfig(**shared) if turn.run == "TD3BC" else algos.CQLConfig(**shared)


def main() -> None:
    turn = parse_turn(__doc__)
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    # Adam's moments decay to numbers so small that a CPU is slow at them. XLA flushes those to zero too.
    torch.set_flush_denormal(True)
    d3rlpy.seed(turn.seed)
    uses_fit = turn.keys.pop("fit", False)
    transitions = transitions_of(turn.log)
    algorithm = config_of(turn, transitions["observations"]).create()
    if uses_fit:
        stretches = algorithm.fitter(
            dataset_of(turn.log),
            n_steps=turn.updates,
            n_steps_per_epoch=turn.updates // STRETCHES,
            logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
            show_progress=False,
        )
    else:
        stretches = gathered_stretches(algorithm, transitions, turn)
    take_turn(turn, lambda: next(stretches), lambda obs: algorithm.predict(obs[None].astype(np.float32))[0])


if __name__ == "__main__":
    main()
