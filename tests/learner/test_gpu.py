"""Tests the learner on a GPU, and is skipped without one. Like its other tests, it needs neither Ray nor Gymnasium."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from making import plan_for, random_request

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("run", ["DQN", "SAC", "TD3", "TQC", "CrossQ", "XQC", "FlashSAC"])
def test_the_gpu_learns_what_the_cpu_does(run):
    plans = plan_for(run, num_gpus=1), plan_for(run, num_gpus=0)
    on_gpu, on_cpu = (plan.make_learner().train(random_request(plan, 4)) for plan in plans)
    np.testing.assert_allclose(on_gpu.priorities, on_cpu.priorities, rtol=1e-2, atol=1e-2)


def test_blocks_come_through_pinned_memory_and_the_state_stays_on_the_gpu():
    plan = plan_for()
    learner, results = plan.make_learner(), []
    assert learner.placement.pinned.memory_kind == "pinned_host"
    assert learner.stage(random_request(plan, 2)).block.reward.sharding.memory_kind == "device"
    with jax.transfer_guard_device_to_host("disallow"):  # all but the explicit fetch of a block's results
        learner.train(random_request(plan, 2))
    learner.serve([random_request(plan, 2, seed) for seed in range(3)], results.append)
    assert results[-1].weights.version == 8
    assert {device.platform for leaf in jax.tree.leaves(learner.state) for device in leaf.devices()} == {"gpu"}


def test_a_learner_with_a_tenth_of_a_gpu_takes_no_more_of_its_memory():
    code = (
        "from headrace.cluster import gpu_sharing; from making import plan_for; import jax;"
        "plan = plan_for(num_gpus=0.1);"
        "gpu_sharing.limit_gpu_memory(0.1); plan.make_learner();"
        "print(jax.devices()[0].memory_stats()['bytes_limit'])"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON_CLIENT")}
    limit = int(subprocess.check_output([sys.executable, "-c", code], env=environment, timeout=200))
    assert limit < 0.15 * jax.devices()[0].memory_stats()["bytes_limit"]
