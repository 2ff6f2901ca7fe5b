"""Prioritized sample + priority update: Headrace's ReplayBuffer in turns with cpprb and Flashbax, and as it grows."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import cpprb
import flashbax
import jax
import numpy as np

from headrace.buffer import ReplayBuffer

ROWS, BATCH, OBS, ACTION, EPISODE = 2**20, 512, 17, 6, 1024
ALPHA, BETA = 0.6, 0.4
TURNS, CALLS = 9, 200

rng = np.random.default_rng(0)
OBSERVATIONS = rng.normal(size=(EPISODE + 1, OBS)).astype(np.float32)
ACTIONS = rng.normal(size=(EPISODE, ACTION)).astype(np.float32)
REWARDS = rng.normal(size=EPISODE).astype(np.float32)
PRIORITIES = rng.exponential(size=BATCH).astype(np.float32)
DONES = np.zeros(EPISODE, np.float32)


def headrace_call(rows: int, wraps: int = 0) -> Callable[[], object]:
    replay = ReplayBuffer(rows, alpha=ALPHA, beta=BETA, seed=0)
    for _ in range(-(-rows * (1 + wraps) // EPISODE)):
        replay.add_episode(OBSERVATIONS, ACTIONS, REWARDS, terminated=False)
    return lambda: replay.update_priorities(replay.sample(BATCH).id, PRIORITIES)


def cpprb_call() -> Callable[[], object]:
    # With next_obs stored in full, which is its faster layout.
    fields = {"obs": {"shape": OBS}, "act": {"shape": ACTION}, "rew": {}, "next_obs": {"shape": OBS}, "done": {}}
    replay = cpprb.PrioritizedReplayBuffer(ROWS, fields, alpha=ALPHA)
    for _ in range(ROWS // EPISODE):
        replay.add(obs=OBSERVATIONS[:-1], act=ACTIONS, rew=REWARDS, next_obs=OBSERVATIONS[1:], done=DONES)
    return lambda: replay.update_priorities(replay.sample(BATCH, beta=BETA)["indexes"], PRIORITIES)


def flashbax_call() -> Callable[[], object]:
    replay = flashbax.make_prioritised_flat_buffer(ROWS, BATCH, BATCH, add_sequences=True, priority_exponent=ALPHA)
    episode = {"obs": OBSERVATIONS[:-1], "act": ACTIONS, "rew": REWARDS, "done": DONES}
    state, add = replay.init(jax.tree.map(lambda array: array[0], episode)), jax.jit(replay.add, donate_argnums=0)
    for _ in range(ROWS // EPISODE):
        state = add(state, episode)
    # Two calls, as an update comes between them. The state is donated, so nothing is copied.
    sample, update = jax.jit(replay.sample), jax.jit(replay.set_priorities, donate_argnums=0)
    keys, priorities = iter(np.asarray(jax.random.split(jax.random.PRNGKey(0), 10**5))), jax.device_put(PRIORITIES)

    def call() -> None:
        nonlocal state
        batch = jax.block_until_ready(sample(state, next(keys)))
        state = jax.block_until_ready(update(state, batch.indices, priorities))

    return call


def microseconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS * 1e6


def main() -> None:
    makers = {
        "Headrace, 2**20 rows": partial(headrace_call, ROWS),
        "cpprb": cpprb_call,
        "Flashbax": flashbax_call,
        "Headrace, 100,000 rows": partial(headrace_call, 100_000),
        "Headrace, 2**20 rows after ten wraps": partial(headrace_call, ROWS, wraps=10),
    }
    calls = {name: make() for name, make in makers.items()}
    turns = [{name: microseconds(call) for name, call in calls.items()} for _ in range(1 + TURNS)][1:]
    for name in calls:
        times, ratios = [turn[name] for turn in turns], [turn[name] / turn["Headrace, 2**20 rows"] for turn in turns]
        spread = f"{median(times):6.0f} us ({min(times):.0f} to {max(times):.0f})"
        print(f"{name:38}{spread}  {median(ratios):5.2f} x the first")


if __name__ == "__main__":
    main()
