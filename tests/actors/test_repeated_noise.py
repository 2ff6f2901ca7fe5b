"""With `max_noise_repeat`, every kind of env runner holds its noise for runs of the published lengths."""

import numpy as np
import pytest
from making import collect, prepared

from headrace.actors.repeated_noise import NoiseRepeater
from headrace.core.specs import StepType


def test_runs_have_the_lengths_of_a_truncated_zeta_distribution_however_the_steps_are_divided():
    repeater = NoiseRepeater(16, np.random.default_rng(0))
    held = np.concatenate([repeater.repeated(part) for part in np.array_split(np.arange(100_000), 14_000)])
    firsts, lengths = np.unique(held, return_counts=True)
    np.testing.assert_array_equal(held[firsts], firsts)
    weights = np.array([1 / k**2 for k in range(1, 17)])
    np.testing.assert_allclose(np.bincount(lengths)[1:] / len(lengths), weights / weights.sum(), rtol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "env", "env_config", "layers"),
    [
        ("SAC", "ledger:Ledger", {"continuous": True}, {}),
        ("SAC", "ledger:Ledger", {"continuous": True}, {"policy_model_config": {"fcnet_hiddens": [600, 600]}}),
        ("TD3", "ledger:Ledger", {"continuous": True}, {}),
        ("SAC", "jax_ledger:BraxLedger", {}, {}),
    ],
    ids=["in NumPy", "in XLA", "added to the action", "in a scan"],
)
def test_envs_change_their_own_noise_at_the_same_steps(run, env, env_config, layers):
    exploration = {"max_noise_repeat": 4, "random_timesteps": 0}
    ready = prepared(
        run, env, env_config=env_config, num_envs_per_env_runner=3, exploration_config=exploration, **layers
    )
    fragments, _ = collect(ready, [3] * 200)  # The weights are 0, so an action shows only the noise.
    records = np.concatenate([fragment.records for fragment in fragments])
    envs = np.concatenate([fragment.envs for fragment in fragments])
    actions = np.array([records["action"][(envs == env) & (records["kind"] != StepType.START), 0] for env in range(3)])
    changes = np.diff(actions) != 0
    assert (changes == changes[0]).all()
    assert (actions[0] != actions[1]).all()
    lengths = np.diff(np.flatnonzero(changes[0]))
    assert lengths.max() == 4
    assert lengths.mean() == pytest.approx((1 + 1 / 2 + 1 / 3 + 1 / 4) / (1 + 1 / 4 + 1 / 9 + 1 / 16), rel=0.1)
