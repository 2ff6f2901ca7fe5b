"""The replay buffer alone, feeding a JAX loop of your own: tabular Q-learning from random walks along a chain."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from headrace import Prefetcher
from headrace.buffer import ReplayBuffer

STATES, GAMMA, RATE = 6, 0.9, 0.5  # a step right from the last state but one earns 1, and ends the episode


def fill(replay: ReplayBuffer, episodes: int) -> None:
    rng = np.random.default_rng(0)
    for _ in range(episodes):
        states, actions = [0], []
        while states[-1] < STATES - 1:
            actions.append(rng.integers(2))
            states.append(max(0, states[-1] + 2 * actions[-1] - 1))
        replay.add_episode(states, actions, np.arange(len(actions)) == len(actions) - 1, terminated=True)


@jax.jit
def update(q: jax.Array, batch: Any) -> tuple[jax.Array, jax.Array]:
    obs, action = batch.obs, batch.action
    errors = batch.reward + batch.discount * q[batch.next_obs].max(axis=-1) - q[obs, action]
    visits = jnp.zeros_like(q).at[obs, action].add(1)
    return q.at[obs, action].add(RATE * errors / visits[obs, action]), jnp.abs(errors)


if __name__ == "__main__":
    replay, q = ReplayBuffer(10_000, gamma=GAMMA, alpha=0.6, seed=0), jnp.zeros((STATES, 2))
    fill(replay, episodes=50)
    with Prefetcher(replay.sample(128) for _ in range(200)) as batches:
        for batch in batches:
            q, errors = update(q, batch._replace(id=None))
            replay.update_priorities(batch.id, errors)
    print(f"value of the first state, which is {GAMMA ** (STATES - 2):.4f} exactly: {q[0].max():.4f}")
