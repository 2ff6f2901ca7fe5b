"""Defines algorithms, callbacks and augmentations as a user would write them, and envs for them."""

from typing import Any, ClassVar

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from ledger import Ledger

from headrace.algorithms import DQN, TD3, Settings


class Noting(DQN):
    """Reports in its metrics what its batches held."""

    class Settings(DQN.Settings):
        marker: float = 1.0

    extra_fields: ClassVar = {"cost": (), "seen": (2,)}

    def annotate(self, weights, obs, action, key):
        return {"seen": jnp.stack([obs[0][:, -1, 2], action], axis=-1)}

    def update(self, state, batch, key, clock):
        state, priorities, metrics = super().update(state, batch, key, clock)
        env_id, t = batch.obs[0][:, -1, 0], batch.obs[0][:, -1, 2]
        expected = jnp.stack([t + 0.5, t, batch.action], axis=-1)
        errors = jnp.abs(jnp.column_stack([batch.extras["cost"], batch.extras["seen"]]) - expected)
        demos = {"shown": (env_id == 77).mean(), "misflagged": ((env_id == 77) != batch.is_demonstration).mean()}
        return state, priorities, metrics | demos | {"wrong": errors.sum(), "marker": self.settings.marker}


class Bandit:
    """Moves each action's value towards its rewards. It has only the settings that all algorithms share."""

    Settings = Settings

    def __init__(self, settings, specs):
        self.actions = specs.action.size

    def init(self, key):
        return jnp.zeros(self.actions)

    def weights(self, state):
        return state

    def act(self, weights, obs, key):
        scores = jnp.tile(weights, (len(obs[0]), 1))
        return scores.argmax(axis=-1) if key is None else jax.random.categorical(key, scores)

    def update(self, state, batch, key, clock):
        errors = batch.reward - state[batch.action]
        return state.at[batch.action].add(0.05 * errors), jnp.abs(errors), {}


class PayingTwo(Ledger):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action == 2), *rest


class WithoutSettings:
    pass


class ShortOfPriorities(DQN):
    def update(self, state, batch, key, clock):
        state, priorities, metrics = super().update(state, batch, key, clock)
        return state, priorities.mean(), metrics


class Unsavable(DQN):
    class Settings(DQN.Settings):
        activation: Any = None

    def init(self, key):
        return super().init(key), jnp.bfloat16(0)


class Raising(DQN):
    def update(self, state, batch, key, clock):
        raise ZeroDivisionError("my loss")


class Costly(Ledger):
    def step(self, action):
        cost = self.obs[2] + 0.5
        return *super().step(action)[:4], {"cost": cost, "a/b": True, "text": "x", "nan": float("nan")}


class Callbacks:
    def on_episode_end(self, episode):
        episode.custom_metrics["twice"] = 2 * episode.length + episode.in_evaluation
        episode.custom_metrics["last_cost"] = episode.info["cost"]

    def on_train_result(self, result):
        result["custom_metrics"]["hundreds"] = result["num_env_steps_sampled_lifetime"] / 100
        result["training_iteration"] = -1


def count(episode):
    episode.custom_metrics["counted"] = episode.custom_metrics.get("counted", 0) + 1


class PerSample:
    def on_sample_end(self, **_):
        pass


def without_rewards(batch, key, value=0.0):
    return batch._replace(reward=jnp.full_like(batch.reward, value), discount=0 * batch.discount)


class WholeNumbered(Ledger):
    def __init__(self, config):
        super().__init__(config | {"continuous": True})
        self.action_space = gym.spaces.Box(300, 303, (1,), np.int64)


class TwoPasses(TD3):
    """Runs its critics twice for one Q-value."""

    def action_values(self, critics, obs, action):
        return super().action_values(critics, obs, action) + super().action_values(critics, obs, -action)
