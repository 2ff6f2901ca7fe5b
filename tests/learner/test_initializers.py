"""RLlib's initialiser keys reach the layers that they name, and draw what PyTorch's formulas say."""

import math

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from gymnasium import spaces
from making import SOFT, experiment, plan_for, prepared

import headrace
from headrace.configs.schema.initializers import checked_initializer
from headrace.configs.schema.sections import NetworkSettings
from headrace.learner.algorithms.base import build_algorithm
from headrace.learner.networks.initializers import LayerInit

IMAGE = {"env": "ledger:AnySpaces", "env_config": {"obs": spaces.Box(0, 255, (12, 12, 1), np.uint8)}}
# This is the shape of a convolution's kernel, whose fans are 3 x 3 x 20 and 3 x 3 x 60.
SHAPE, FAN_IN, FAN_OUT = (3, 3, 20, 60), 180, 540


def constants(**values):
    """Returns RLlib's keys that fill each of these arrays with its number."""
    names = {f"{array}_initializer": "constant_" for array in values}
    return names | {f"{array}_initializer_kwargs": {"val": value} for array, value in values.items()}


def first_arrays(plan):
    """Returns the kernels and biases of the online networks, each under its path of layer names."""
    state = jax.jit(build_algorithm(plan.settings, plan.specs).init)(jax.random.PRNGKey(0))
    networks = {name: getattr(state, name)["params"] for name in ("online", "actor", "critics") if hasattr(state, name)}
    arrays = flatten_dict(networks, sep="/")
    return {path: np.asarray(array) for path, array in arrays.items() if "Renorm" not in path and "sigma" not in path}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "config"),
    [("SimpleQ", {}), ("DQN", {"hiddens": [4], "noisy": True}), ("TD3", {}), ("TQC", {}), ("CrossQ", {})],
)
def test_each_layer_of_each_network_takes_its_own_stacks_initialisers(run, config):
    model = constants(fcnet_kernel=1, fcnet_bias=2, head_fcnet_kernel=3, head_fcnet_bias=4)
    if run in SOFT:  # A network's own section wins over `model`.
        config = {"q_model_config": {"fcnet_hiddens": [8], **constants(fcnet_bias=5)}}
    arrays = first_arrays(plan_for(run, model=model, **config))
    assert len(arrays) >= 6
    for path, array in arrays.items():
        is_bias = path.endswith("bias")
        expected = (1 if "/body" in path else 3) + is_bias
        if run in SOFT and path.startswith("critics/body") and is_bias:
            expected = 5
        assert np.unique(array).tolist() == [expected], path


@pytest.mark.slow
def test_convolutions_and_a_fusion_network_take_theirs_and_other_layers_keep_their_weights():
    env = IMAGE | {"env_config": IMAGE["env_config"] | {"action": spaces.Box(-1, 1, (1,))}}
    config = env | {"q_model_config": {"fcnet_hiddens": [8], "fusionnet_hiddens": [4]}}
    model = constants(conv_kernel=1, conv_bias=2, fusionnet_kernel=3, fusionnet_bias=4)
    default, chosen = (first_arrays(prepared("SAC", model=keys, **config).plan) for keys in ({}, model))
    assert {"critics/encoder/image0/Dense_0/kernel", "critics/body1/fusionnet/Dense_0/bias"} <= chosen.keys()
    for path, array in chosen.items():
        number = 1 if "image" in path else 3 if "fusionnet" in path else None
        np.testing.assert_array_equal(array, number + path.endswith("bias") if number else default[path], path)


def draw(**initializer):
    return LayerInit.of(NetworkSettings(initializers={"conv_kernel": initializer}), "conv")


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "widest"),
    [
        ({"name": "xavier_uniform_", "gain": 2}, 0, 2 * math.sqrt(2 / (FAN_IN + FAN_OUT)), math.sqrt(3)),
        ({"name": "xavier_normal_"}, 0, math.sqrt(2 / (FAN_IN + FAN_OUT)), None),
        ({"name": "kaiming_uniform_", "a": math.sqrt(5)}, 0, math.sqrt(1 / 3 / FAN_IN), math.sqrt(3)),
        ({"name": "kaiming_normal_", "mode": "fan_out", "nonlinearity": "tanh"}, 0, 5 / 3 / math.sqrt(FAN_OUT), None),
        ({"name": "HeUniform"}, 0, math.sqrt(2 / FAN_IN), math.sqrt(3)),
        ({"name": "uniform_", "a": 1, "b": 3}, 2, 2 / math.sqrt(12), math.sqrt(3)),
        ({"name": "normal_", "mean": 1, "std": 0.5}, 1, 0.5, None),
        # The bounds are absolute, and here one standard deviation from the mean. That leaves 0.5396 of it.
        ({"name": "trunc_normal_", "mean": 1, "std": 2, "a": -1, "b": 3}, 1, 2 * 0.5396, 1 / 0.5396),
    ],
)
def test_a_distribution_has_pytorchs_mean_spread_and_bounds(initializer, mean, std, widest):
    # A dense layer that stands in for a convolution has the convolution's fans.
    kernel = draw(**initializer).as_for_convolution(SHAPE[:2]).kernel(jax.random.PRNGKey(0), (FAN_IN, SHAPE[-1]))
    deviations = (np.asarray(kernel) - mean) / std
    assert (deviations.mean(), deviations.std()) == pytest.approx((0, 1), abs=0.03)
    assert abs(deviations).max() == pytest.approx(widest, rel=0.01) if widest else abs(deviations).max() > 3


@pytest.mark.slow
def test_a_run_starts_from_orthogonal_weights_and_its_policy_loads():
    model = {"fcnet_hiddens": [8], "fcnet_weights_initializer": "orthogonal_"}
    model["fcnet_weights_initializer_config"] = {"gain": 3}
    run = headrace.train(experiment(steps=100, lr=0, model=model)).path
    (kernel,) = [array for array in headrace.load_policy(run).get_weights().values() if array.shape == (4, 8)]
    np.testing.assert_allclose(kernel @ kernel.T, 9 * np.eye(4), atol=1e-4)


def test_a_function_of_pytorch_is_read_by_its_name_and_any_other_is_refused():
    def xavier_uniform_(tensor):
        raise AssertionError("it is never called")

    with pytest.raises(ValueError, match="must be one of zeros"):
        checked_initializer("fcnet_kernel", {"name": xavier_uniform_})
    xavier_uniform_.__module__ = "torch.nn.init"
    for name in (xavier_uniform_, "<function xavier_uniform_ at 0x7f00>"):
        assert checked_initializer("fcnet_kernel", {"name": name}) == {"name": "xavier_uniform", "gain": 1}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"fcnet_kernel_initializer": "ortogonal_"}, r"model.fcnet_kernel_initializer: .*Did you mean orthogonal\?"),
        ({"fcnet_bias_initializer": "xavier_normal_"}, "fcnet_bias_initializer: must be one of .*trunc_normal, not"),
        ({"fcnet_bias_initializer": "constant_"}, "is constant, whose argument val must be a valid number"),
        ({"conv_bias_initializer_config": {"val": 1}}, "model.conv_bias_initializer_config.val: has arguments, but no"),
        ({"conv_bias_initializer": "ones_", "conv_bias_initializer_kwargs": {"gain": 1}}, "no argument, and not gain"),
        ({"conv_bias_initializer": "ones_", "conv_bias_initializer_kwargs": 1}, "_kwargs: must be a mapping"),
        ({"fcnet_kernel_initializer": "ones_", "fcnet_weights_initializer": "zeros_"}, "disagrees with"),
        ({"initializers": {"head_kernel": {"name": "ones"}}}, "head_kernel.name: is not one of conv_kernel"),
    ],
)  # fmt: skip
def test_what_cannot_be_drawn_is_refused_under_the_key_as_it_was_written(model, message):
    with pytest.raises(headrace.InputError, match=message):
        plan_for(model=model)


def test_an_initialiser_of_layers_that_are_not_built_gets_a_notice():
    model = {f"{stack}_kernel_initializer": "ones_" for stack in ("conv", "fcnet", "fusionnet", "head_fcnet")}
    for env, unbuilt in (({}, "conv"), (IMAGE, "fcnet")):
        notices = prepared(model=model, **env).experiment.notices
        assert [notice for notice in notices if "initializer" in notice] == [
            f"config: model.{stack}_kernel_initializer: has no effect since there are no {stack} layers."
            for stack in (unbuilt, "fusionnet")
        ]
