"""Checks fitted Q evaluation against returns that are known exactly, or that the env gives."""

import gymnasium as gym
import numpy as np
import pytest

from headrace.core.messages import Block
from headrace.core.specs import ActionSpec, LeafSpec, Specs
from headrace.learner.fqe import FittedQEvaluation

pytestmark = pytest.mark.slow


def block_of(obs, actions, rewards, next_obs, discounts):
    size = len(obs)
    frames = np.stack([obs, next_obs], axis=1).astype(np.float32)
    rewards, discounts = (np.broadcast_to(each, size).astype(np.float32) for each in (rewards, discounts))
    return Block((frames,), np.ones(size, np.uint8), actions, rewards, discounts, np.ones(size), np.arange(size))


def normaliser_of(obs):
    return np.float32([obs.mean(axis=0), 1 / obs.std(axis=0)])


def test_it_finds_each_policys_return_up_to_the_horizon_and_stops_when_told():
    """On a line of four places, action 1 goes right for a reward of 1, off the end at last. Action 0 stays for 0.3."""
    places, actions = (np.int32(each.ravel()) for each in np.meshgrid(range(4), range(2)))
    discounts = np.where(places + actions == 4, 0, 0.9)
    obs = np.eye(5)[places]
    transitions = block_of(obs, actions, np.where(actions, 1, 0.3), np.eye(5)[places + actions], discounts)
    first_steps = block_of(obs[:1], actions[:1], 0, obs[:1], 0)
    specs = Specs((LeafSpec((), (5,), "float32"),), ActionSpec((), "int64", (2,), (0,)))
    normaliser = np.float32([np.zeros(5), np.ones(5)])
    fqe = FittedQEvaluation(transitions, first_steps, np.array([6]), specs, normaliser, gamma=0.9, updates=1000)

    def estimate(action, should_stop=lambda: False):
        return fqe.estimate(np.full(8, action, np.int32), np.int32([action]), 0, should_stop)

    assert estimate(1) == pytest.approx(sum(0.9**step for step in range(4)), rel=0.05)
    assert estimate(0) == pytest.approx(0.3 * sum(0.9**step for step in range(6)), rel=0.05)
    assert estimate(0, should_stop=lambda: True) is None


def swing_up(obs, strength):
    """Pumps energy into the pendulum, and balances it near the top, with a torque of at most `strength`."""
    cos, sin, speed = obs.T
    pumping = np.sign(speed) * np.where(speed**2 / 30 + cos < 1, 2, -2)
    torque = np.where(cos > 0.85, -10 * sin - 2 * speed, pumping)
    return np.clip(torque, -strength, strength)[:, None].astype(np.float32)


def play(policy, episodes, seed):
    envs = gym.make_vec("Pendulum-v1", episodes, "sync")
    obs, steps = envs.reset(seed=seed)[0], []
    for _ in range(200):
        actions = policy(obs)
        next_obs, rewards, *_ = envs.step(actions)
        steps.append((obs, actions, rewards, next_obs))
        obs = next_obs
    return [np.array(each) for each in zip(*steps, strict=True)]


@pytest.mark.long
def test_it_ranks_a_good_a_middling_and_a_poor_pendulum_policy_as_the_env_does():
    rng = np.random.default_rng(0)
    strengths = rng.uniform(0, 2, 100)

    def operators(obs):
        return np.float32(np.clip(swing_up(obs, strengths) + rng.normal(0, 0.7, (100, 1)), -2, 2))

    obs, actions, rewards, next_obs = (each.reshape(-1, *each.shape[2:]) for each in play(operators, 100, seed=0))
    transitions = block_of(obs, actions, rewards, next_obs, 0.99)
    first_steps = block_of(obs[:100], actions[:100], 0, obs[:100], 0)
    specs = Specs((LeafSpec((), (3,), "float32"),), ActionSpec((1,), "float32", low=(-2,), high=(2,)))
    horizons = np.full(100, 200)
    fqe = FittedQEvaluation(transitions, first_steps, horizons, specs, normaliser_of(obs), gamma=0.99, updates=4000)

    measured, estimated = [], []
    for strength in (2, 0.7, 0.2):
        measured.append(0.99 ** np.arange(200) @ play(lambda obs, s=strength: swing_up(obs, s), 100, 0)[2].mean(axis=1))
        chosen = [swing_up(each, strength) / 2 for each in (next_obs, obs[:100])]
        estimated.append(fqe.estimate(*chosen, seed=0, should_stop=lambda: False))
    print(f"measured {np.round(measured)}, estimated {np.round(estimated)}")
    assert measured[0] > measured[1] + 50 > measured[2] + 100
    assert estimated == sorted(estimated, reverse=True)
    np.testing.assert_allclose(estimated, measured, rtol=0.25)
