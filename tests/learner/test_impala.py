"""Checks the IMPALA encoder against NumPy and PyTorch's values, and Beyond the Rainbow at its published size."""

import math

import by_hand
import jax
import numpy as np
import pytest
from gymnasium import spaces
from making import DISCRETE, experiment, plan_for
from numpy.lib.stride_tricks import sliding_window_view
from tank import offline

import headrace
from headrace.checkpoint.store import LEARNER, read_from
from headrace.configs.loading.trials import Overrides
from headrace.configs.schema.sections import EncoderSettings
from headrace.core.messages import Batch
from headrace.core.specs import LeafSpec, Specs
from headrace.learner.algorithms.base import Clock, build_algorithm
from headrace.learner.networks.encoders import Encoder
from headrace.learner.networks.impala import adaptive_max_pool
from headrace.learner.networks.layers import Network
from headrace.run.launch import launch

IMAGE = Specs((LeafSpec((), (9, 12, 2), "uint8", scale=1 / 255),), DISCRETE.action)
FRAMES = np.random.default_rng(0).integers(256, size=(2, 1, 9, 12, 2), dtype=np.uint8)
KEY = np.zeros(2, np.uint32)


def windows(x, padding):
    """Returns the 3x3 window around each pixel, as [batch, height, width, channels, 3, 3]."""
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=padding)
    return sliding_window_view(padded, (3, 3), axis=(1, 2))


def largest_singular_value(kernel):
    return np.linalg.norm(np.reshape(kernel, (-1, kernel.shape[-1])), ord=2)


def impala_by_hand(layers, x, stages, spectral_norm):
    def convolve(x, name, normalised=False):
        kernel = np.asarray(layers[name]["kernel"], float)
        if normalised:
            kernel = kernel / largest_singular_value(kernel)
        return np.einsum("bhwcij,ijco->bhwo", windows(x, 0), kernel) + layers[name]["bias"]

    for stage in range(stages):
        x = windows(convolve(x, f"stage{stage}"), -np.inf)[:, ::2, ::2].max(axis=(-2, -1))
        for block in range(2):
            inner = convolve(np.maximum(x, 0), f"stage{stage}_block{block}_conv0", spectral_norm)
            x = x + convolve(np.maximum(inner, 0), f"stage{stage}_block{block}_conv1", spectral_norm)
    return np.maximum(x, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "spectral_norm", "pool_size"), [([3, 2], False, None), ([3], True, 1)])
def test_the_features_match_a_hand_computation(channels, spectral_norm, pool_size):
    settings = EncoderSettings(impala_channels=channels, impala_spectral_norm=spectral_norm, impala_pool_size=pool_size)
    network = Network(Encoder(IMAGE, settings))
    shapes = jax.eval_shape(network.init, KEY, (FRAMES,))
    variables = by_hand.shaken(jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes), seed=1)
    if spectral_norm:  # The power iteration converges over the calls in training.
        train = jax.jit(network.train)
        for _ in range(200):
            variables |= train(variables, (FRAMES,), key=KEY)[1]
    expected = impala_by_hand(variables["params"]["image0"]["impala"], FRAMES[:, 0] / 255, len(channels), spectral_norm)
    if pool_size:
        expected = expected.max(axis=(1, 2))
    assert np.count_nonzero(expected) > expected.size / 4
    np.testing.assert_allclose(jax.jit(network)(variables, (FRAMES,)), expected.reshape(2, -1), atol=1e-3)


def test_the_adaptive_max_pool_is_pytorchs_for_larger_and_smaller_images():
    image = (np.arange(35.0) * 11 % 35).reshape(1, 5, 7, 1)
    pool = jax.jit(adaptive_max_pool, static_argnums=1)
    # These are from `torch.nn.AdaptiveMaxPool2d(3)`.
    assert pool(image, 3)[0, ..., 0].tolist() == [[29, 33, 31], [32, 30, 34], [32, 30, 30]]
    assert pool(image[:, :2, :2], 3)[0, ..., 0].tolist() == [[0, 11, 11], [7, 18, 18], [7, 18, 18]]


@pytest.mark.slow
def test_updates_keep_the_power_iteration_and_hand_it_to_the_target_network():
    model = {"impala_channels": [3], "impala_spectral_norm": True}
    plan = plan_for(specs=IMAGE, model=model, lr=0, target_network_update_freq=0)
    algorithm = build_algorithm(plan.settings, IMAGE)
    state = by_hand.zeros(algorithm)
    state = state._replace(online=by_hand.shaken(state.online, 1))
    batch = Batch((FRAMES,), np.zeros(2, int), np.ones(2), np.ones(2), (FRAMES,), np.ones(2))
    update = jax.jit(algorithm.update)
    for _ in range(200):
        state, _, _ = update(state, batch, KEY, Clock(1, 0))
    layers, norms = (state.target[name]["encoder"]["image0"]["impala"] for name in ("params", "batch_stats"))
    estimate = norms["stage0_block1_norm0"]["stage0_block1_conv0/kernel/sigma"]
    assert estimate == pytest.approx(largest_singular_value(layers["stage0_block1_conv0"]["kernel"]), rel=1e-4)


@pytest.mark.slow
@pytest.mark.long
def test_the_published_size_takes_updates_with_the_published_number_of_parameters(tmp_path):
    pytest.importorskip("ale_py")
    sets = ["num_env_runners=0", "num_envs_per_env_runner=2", "learning_starts=40", "buffer_size=500"]
    sets += ["train_batch_size=4", "training_intensity=1"]
    result = launch("battlezone-btr", tmp_path / "run", False, None, Overrides(sets, ["timesteps_total=52"]))
    assert result.metrics["learners"]["num_updates_lifetime"] == 3
    assert math.isfinite(result.metrics["learners"]["loss"])
    assert headrace.load_policy(result.checkpoint).q_values(np.zeros((84, 84), np.uint8)).shape == (18,)

    arrays = read_from(result.checkpoint, lambda checkpoint: checkpoint.files.read_arrays(LEARNER))
    sizes = {name: array.size for name, array in arrays.items() if "online/params" in name}
    noise_scales = sum(size for name, size in sizes.items() if name.endswith("_sigma"))
    # The layers of the authors' network, for four frames and 18 actions. Each has 1 more input for its bias.
    convolutions = sum((9 * a + 1) * b + 4 * (9 * b + 1) * b for a, b in [(4, 32), (32, 64), (64, 64)])
    heads = 2 * (2304 + 1) * 512 + (512 + 1) * (1 + 18)
    assert sum(sizes.values()) - noise_scales == convolutions + (64 + 1) * 2304 + heads == 2_908_851
    assert noise_scales == heads
    assert all(np.any(array) for name, array in arrays.items() if "/mu/" in name)  # the gradient reaches every array


SPECTRAL = {"impala_channels": [2], "impala_spectral_norm": True}
MEMORY = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3}
MUNCHAUSEN_IQN = {"num_quantiles": 4, "implicit_quantiles": True, "munchausen": True}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("run", "action", "keys"),
    [
        ("CQL", spaces.Discrete(3), {"model": SPECTRAL}),
        ("TD3", spaces.Box(-1, 1, (1,)), {"model": SPECTRAL | {"share_encoder": True}}),
        ("DQN", spaces.Discrete(3), {"model": SPECTRAL, "compute_dtype": "bfloat16", "num_quantiles": 4}),
        ("DQN", spaces.Discrete(3), {"model": SPECTRAL | MEMORY, "burn_in_len": 1, **MUNCHAUSEN_IQN}),
    ],
)
def test_a_run_with_the_encoder_resumes_and_its_policy_acts(run, action, keys):
    obs = spaces.Box(0, 255, (5, 5, 2), np.uint8)  # This grid would be flattened without impala_channels.
    for steps in (70, 90):
        config = experiment(run, "ledger:AnySpaces", steps, env_config={"obs": obs, "action": action}, **keys)
        result = headrace.train(config, output="run", resume=True)
    assert result.metrics["learners"]["num_updates_lifetime"] == 10
    arrays = read_from(result.checkpoint, lambda checkpoint: checkpoint.files.read_arrays(LEARNER))
    assert any("impala/stage0_block0_norm0" in name for name in arrays)
    assert all(np.isfinite(array).all() for array in arrays.values())
    assert headrace.load_policy(result.checkpoint).act(obs.sample()) in action


@pytest.mark.slow
@pytest.mark.long
def test_fitted_q_evaluation_estimates_the_return_of_a_policy_with_the_encoder():
    # Each episode is one step with a reward of 1, so every policy's return is 1.
    rng = np.random.default_rng(0)
    np.savez(
        "images.npz",
        observations=rng.integers(256, size=(80, 8, 8, 1), dtype=np.uint8),
        actions=rng.integers(3, size=40),
        rewards=np.ones(40, np.float32),
        episode_lengths=np.ones(40, int),
        terminated=np.ones(40, bool),
    )
    config = offline("CQL", updates=2, input="images.npz", model=SPECTRAL, data_evaluation={"fqe_updates": 100})
    assert headrace.train(config).metrics["offline"]["fqe_discounted_return"] == pytest.approx(1, abs=0.1)
