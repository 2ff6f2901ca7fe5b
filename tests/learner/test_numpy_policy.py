"""Tests that a policy stays with XLA if its NumPy form would act differently."""

import jax
import numpy as np
import pytest
from making import plan_for

from headrace.actors.policy import translation
from headrace.actors.policy.inference import Inference
from headrace.actors.policy.translation import UnsupportedInNumpy, translate


@pytest.mark.parametrize("make_key", [jax.random.PRNGKey, jax.random.key])
def test_a_sample_from_a_fixed_key_is_not_replaced_by_fresh_noise(make_key):
    fixed_key = make_key(3)

    def act(_, changing, _key):
        return changing[0] + jax.random.normal(fixed_key, (2,))

    with pytest.raises(UnsupportedInNumpy, match="key of the function's own"):
        translate(act, [], [np.zeros(2, np.float32)], samples=True)


@pytest.mark.parametrize(("run", "samples"), [("DQN", False), ("SAC", True), ("XQC", False), ("FlashSAC", True)])
def test_a_numpy_policy_that_acts_differently_is_dropped_at_the_start(run, samples, monkeypatch):
    plan = plan_for(run)
    assert Inference(plan.settings, plan.specs, samples=samples).numpy_policy
    monkeypatch.setitem(translation._ELEMENTWISE, "add", lambda left, right: left + 2 * right)
    inference = Inference(plan.settings, plan.specs, samples=samples)
    assert inference.numpy_policy is None
    assert len(inference.act([np.ones((1, 1, 3), np.float32)])) == 1
