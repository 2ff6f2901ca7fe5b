"""No value of a JAX env is changed on its way: not its state, its params or the numbers in its `info`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from jax_ledger import GymnaxLedger
from making import collect, prepared

from headrace.actors.envs.jax_envs.params import replaced
from headrace.core.specs import StepType


class Falling(GymnaxLedger):
    """Starts with ints for a height and a speed, which become floats in turn, and with a float that becomes an int."""

    def reset_env(self, key, params):
        return jnp.zeros(3), (0, 0, 0.5)

    def step_env(self, key, state, action, params):
        height, speed, mark = state
        return jnp.array([height + speed, speed + 0.25, mark]), (height + speed, speed + 0.25, 2), 0.0, False, {}

    def is_truncated(self, state, params):
        return False


class Growing(Falling):
    def step_env(self, key, state, action, params):
        return jnp.zeros(3), (jnp.append(state[0], 0), *state[1:]), 0.0, False, {}


def test_a_state_whose_dtypes_change_over_its_first_steps_is_not_rounded():
    env = prepared(env=Falling).env_factory.make(0, 0)
    env.reset(seed=0)
    assert [env.step(0)[0].tolist() for _ in range(3)] == [[0, 0.25, 0.5], [0.25, 0.5, 2], [0.75, 0.75, 2]]


def test_a_state_that_never_settles_is_refused():
    env = prepared(env=Growing).env_factory.make(0, 0)
    with pytest.raises(ValueError, match="each step changes the shapes or dtypes"):
        env.reset(seed=0)


class Params(NamedTuple):
    goal: object = jnp.array([1, 2])
    size: int = 5


def test_params_are_not_rounded_and_a_whole_number_stays_an_int():
    params = replaced(Params(), {"goal": [0.5, 2], "size": 1e3})
    assert params.goal.tolist() == [0.5, 2]
    assert repr(params.size) == "1000"
    assert replaced(Params(), {"goal": [3.0, 4]}).goal.dtype == np.int32


@pytest.mark.slow
def test_info_metrics_are_reduced_for_more_episodes_than_there_are_envs():
    keys = {"info_metrics": {"t": "mean", "odd_t": "sum"}, "num_envs_per_env_runner": 7}
    fragments, _ = collect(prepared(env="jax_ledger:GymnaxLedger", **keys), [1, 40, 3])
    for fragment in fragments:
        lengths = fragment.records["obs0"][fragment.records["kind"] > StepType.STEP, 1].astype(int).tolist()
        assert fragment.episode_metrics == [{"t": (t + 1) / 2, "odd_t": sum(range(1, t + 1, 2))} for t in lengths]
    assert len(fragments[1].episodes) > 5 * 7
