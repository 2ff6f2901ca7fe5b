"""Stored checkpoints of each kind of agent open whole, act as they did, and resume.

Each sample's `expected.json` has its experiment, and what the version that wrote it did with its observations, which
follow one another as in an episode.
"""

import json
from pathlib import Path

import goal_ledger
import ledger
import numpy as np
import pytest
import teams
from making import newest, saved_rows
from tank import write_log

import headrace

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parent.parent / "fixtures/format_3/agents"
NAMES = sorted(folder.name for folder in SAMPLES.iterdir())


def expected_of(name):
    return json.loads((SAMPLES / name / "expected.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_it_acts_as_it_did(name):
    expected = expected_of(name)
    policy = headrace.load_policy(SAMPLES / name)
    actions = [policy.act(obs, **expected["act_keys"]) for obs in expected["observations"]]
    np.testing.assert_allclose(actions, expected["actions"], rtol=1e-4, atol=1e-5)
    if "q_values" in expected:  # Few discrete actions would not show a changed network.
        policy.reset()
        np.testing.assert_allclose(policy.q_values(expected["observations"][0]), expected["q_values"], atol=1e-4)


def test_its_replay_holds_true_transitions():
    for name in ("r2d2", "recurrent_sac"):
        ledger.assert_exact(saved_rows(SAMPLES / name))
    assert newest(SAMPLES / "r2d2").shards()[0].row_index.states.any()
    goal_steps = goal_ledger.check_batch(headrace.load_replay(SAMPLES / "hindsight", seed=0).sample(200))[1]
    assert 0 < (goal_steps > 0).mean() < 1
    assert sorted(teams.assert_exact(*saved_rows(SAMPLES / "team")[:5])) == sorted(teams.agent_steps(0, 58))


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_it_resumes(name):
    expected = expected_of(name)
    write_log(episodes=4)
    metrics = headrace.train(expected["experiment"] | {"restore": str(SAMPLES / name)}, output="run").metrics
    assert metrics["learners"]["num_updates_lifetime"] > expected["updates"]
