import numpy as np
import pytest
from making import CONTINUOUS, DISCRETE, plan_for

from headrace.actors.exploration import Exploration, legal_choice
from headrace.actors.policy.inference import Inference


def noises(run, env_steps=10**6, runner=0, steps=4000, **config):
    """What is added to a greedy action of 0, in the env's units: [steps, envs, dimensions]."""
    settings = plan_for(run, **config).settings
    exploration = Exploration(settings, CONTINUOUS, runner, 8, np.random.default_rng(0))
    exploration.plan(env_steps, steps)
    return np.array([exploration.actions(t, np.zeros((8, 2)), None) for t in range(steps)]) * [1, 100]


def test_gaussian_noise_is_in_the_envs_units():
    np.testing.assert_allclose(noises("TD3").std(axis=(0, 1)), [0.1, 0.1], rtol=0.03)


def test_normalized_gaussian_noise_is_a_share_of_each_dimensions_range():
    np.testing.assert_allclose(noises("TD3", noise_units="normalized").std(axis=(0, 1)), [0.1, 10], rtol=0.03)


def test_ornstein_uhlenbeck_noise_has_its_spread_and_its_memory():
    noise = noises("DDPG", exploration_config={"final_scale": 0.5})
    stationary = 0.2 / np.sqrt(1 - 0.85**2)
    np.testing.assert_allclose(noise.std(axis=(0, 1)), 0.5 * 0.1 * stationary * np.array([2, 200]), rtol=0.05)
    assert np.corrcoef(noise[1:, :, 0].ravel(), noise[:-1, :, 0].ravel())[0, 1] == pytest.approx(0.85, abs=0.02)
    assert abs(np.corrcoef(noise[:, 0, 0], noise[:, 1, 0])[0, 1]) < 0.15  # each env has its own


@pytest.mark.parametrize(("env_steps", "spread"), [(0, 3**-0.5), (10**9, 0.1), (15 * 10**8, 0.06), (10**10, 0.02)])
def test_the_scale_falls_once_the_random_steps_are_over(env_steps, spread):
    config = {"type": "GaussianNoise", "random_timesteps": 10**9, "scale_timesteps": 10**9, "final_scale": 0.2}
    assert noises("DDPG", env_steps, exploration_config=config)[..., 0].std() == pytest.approx(spread, rel=0.03)


@pytest.mark.parametrize(("runner", "scale"), [(0, 0.4**4.5), (2, 0.4**11.5)])
def test_per_worker_noise_has_a_fixed_scale_for_each_runner(runner, scale):
    noise = noises("APEX_DDPG", runner=runner, num_env_runners=3, exploration_config={"type": "PerWorkerGaussianNoise"})
    assert noise[..., 0].std() == pytest.approx(0.1 * scale, rel=0.03)


def test_without_explore_there_is_no_noise():
    assert not noises("TD3", env_steps=0, steps=5, explore=False).any()


def test_soft_q_draws_from_the_softmax_at_its_temperature():
    settings = plan_for(dueling=False, exploration_config={"type": "SoftQ", "temperature": 0.5}).settings
    assert Exploration(settings, DISCRETE, 0, 1, np.random.default_rng(0)).samples_policy
    inference = Inference(settings, DISCRETE, envs=20_000, samples=True)
    vector = inference.policy_snapshot().weights.vector
    vector[:4] = q = [0, 0.5, 1, -1]  # the head's bias
    inference.load_vector(vector)
    shares = np.bincount(inference.act([np.zeros((20_000, 1, 3), np.float32)])) / 20_000
    np.testing.assert_allclose(shares, np.exp(2 * np.array(q)) / np.exp(2 * np.array(q)).sum(), atol=0.012)


def test_a_random_action_is_uniform_over_the_legal_ones():
    uniform = np.linspace(0, 1, 6000, endpoint=False)
    assert np.bincount(legal_choice(np.tile([0, 1, 1, 0, 1], (6000, 1)), uniform)).tolist() == [0, 2000, 2000, 0, 2000]
