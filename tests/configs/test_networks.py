"""The networks that a config builds for an env, and the estimate of their size."""

import math

import jax
import numpy as np
import pytest
from gymnasium import spaces
from making import experiment, prepared

from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.configs.networks.shapes import with_model
from headrace.configs.networks.sizes import count_networks
from headrace.errors import InputError
from headrace.learner.algorithms.base import build_algorithm
from headrace.run.preparation.check import as_text, describe

CONTINUOUS = spaces.Box(-1, 1, (2,))


def on(obs, action=None, **keys):
    env_config = {"obs": spaces.Box(0, 255, obs, np.uint8) if isinstance(obs, tuple) else obs}
    return {"env": "ledger:AnySpaces", "env_config": env_config | ({"action": action} if action else {}), **keys}


def state_of(plan):
    return jax.eval_shape(build_algorithm(plan.settings, plan.specs).init, np.zeros(2, np.uint32))


def kernels(variables):
    return [leaf.shape for leaf in jax.tree.leaves(variables) if leaf.ndim > 1]


@pytest.mark.parametrize(
    ("shape", "channels", "first_kernel"),
    [
        ((8, 8, 12), "auto", (3, 3, 12, 2)),
        ((12, 8, 8), "auto", (3, 3, 12, 2)),
        ((8, 8, 12), "first", (3, 3, 8, 2)),
        ((8, 9, 12), "auto", (3, 3, 8, 2)),
        ((8, 9, 12), "last", (3, 3, 12, 2)),
        ((7, 7, 5), "auto", (3, 3, 5, 2)),
        ((20, 6, 6), "auto", (3, 3, 20, 2)),
    ],
)
def test_the_first_convolution_runs_over_the_channels(shape, channels, first_kernel):
    plan = prepared(**on(shape, image_channels=channels, model={"conv_filters": [[2, 3, 1]]})).plan
    assert [kernel for kernel in kernels(state_of(plan).online) if len(kernel) == 4] == [first_kernel]


def test_a_small_grid_beside_an_image_stays_flat():
    obs = spaces.Dict(camera=spaces.Box(0, 1, (12, 12, 1)), grid=spaces.Box(0, 1, (4, 4, 2)))
    specs = prepared(**on(obs, model={"conv_filters": [[2, 3, 1]]})).plan.specs
    assert [leaf.image_axes for leaf in specs.leaves] == [(0, 1), None]


def test_the_guess_yields_to_filters_that_fit_only_the_other_reading():
    specs = prepared(**on((8, 8, 12), model={"conv_filters": [[2, [8, 12], 1]]})).plan.specs
    assert specs.leaves[0].image_axes == (1, 2)


def test_check_prints_the_choice():
    (trial,) = load_experiments(experiment(**on((8, 8, 12))))
    assert "obs is 8x8 with 12 channels, last" in as_text(describe(trial, with_env=True))


def test_fusionnet_layers_follow_fcnet_in_the_critics_alone():
    state = state_of(prepared("SAC", **on((3,), CONTINUOUS, twin_q=False, model={"fusionnet_hiddens": [5, 6]})).plan)
    assert kernels(state.critics) == [(5, 8), (8, 5), (5, 6), (6, 1)]
    assert kernels(state.actor) == [(3, 8), (8, 4)]


def test_a_networks_own_activation_beats_models_and_unset_survives_the_resolved_config():
    def activations(config, *sets):
        settings = load_experiments(config, Overrides(sets, run="SAC"))[0].settings
        networks = settings.q_model_config, settings.policy_model_config
        return [with_model(network, settings).conv_activation for network in networks]

    config = {"env": "A", "run": "SAC", "model": {"conv_activation": "tanh"}, "Q_model": {"conv_activation": "relu"}}
    resolved = load_experiments(config)[0].config_json()
    assert activations(config) == activations(resolved) == ["relu", "tanh"]
    assert activations(resolved, "model.conv_activation=elu") == ["relu", "elu"]


@pytest.mark.parametrize(
    ("run", "keys"),
    [
        ("SimpleQ", on(spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 1, (3,))]), frame_stack=2)),
        ("DQN", on((3, 40, 50), hiddens=[7], num_atoms=5, noisy=True, frame_stack=3)),
        ("DQN", on((5, 7, 2), num_quantiles=5, model={"impala_channels": [3, 2]})),
        (
            "DQN",
            on(
                (21, 9, 1),
                num_quantiles=5,
                implicit_quantiles=True,
                model={"impala_channels": [3], "impala_pool_size": 2},
            ),
        ),
        ("SAC", on((12, 12, 1), spaces.Discrete(5))),
        ("TQC", on((4,), CONTINUOUS, num_critics=3, model={"fusionnet_hiddens": [5]})),
        ("TD3", on((9, 9, 2), CONTINUOUS, model={"conv_filters": [[4, 3, 2], [3, 2, 1, "same"]]})),
    ],
)
def test_the_estimate_counts_the_weights_that_the_learner_builds(run, keys):
    plan = prepared(run, **keys).plan
    state = state_of(plan)
    trained = state.online if hasattr(state, "online") else (state.actor, state.critics)
    assert count_networks(plan.settings, plan.specs).weights == sum(
        math.prod(leaf.shape) for leaf in jax.tree.leaves(trained)
    )


def test_null_leaves_the_fusion_layers_unset():
    (loaded,) = load_experiments({"env": "A", "run": "SAC", "model_config": {"fusionnet_hiddens": None}})
    assert loaded.settings.q_model_config.fusionnet_hiddens == []


def test_an_end_for_the_channels_that_leaves_no_image_is_refused():
    with pytest.raises(InputError, match=r"image_channels: leaves obs, of shape .* too short to convolve"):
        prepared("SAC", env="boards:Boards", env_config={"shape": [12, 12, 3]}, image_channels="first")
