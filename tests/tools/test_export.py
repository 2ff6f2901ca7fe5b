import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from ledger import AnySpaces
from making import cli, experiment, newest

import headrace
from headrace.tools.export import export

pytestmark = pytest.mark.slow

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("jax2onnx")

FAR = spaces.Box(990, 1010, (3,), np.float64)
EVERYTHING = spaces.Dict(
    far=FAR,
    eye=spaces.Box(0, 255, (12, 12, 3), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(2)]),
    count=spaces.Box(-5, 5, (), np.int64),
    action_mask=spaces.MultiBinary(6),
)
WIDE = spaces.Box(np.float32([300, -1]), np.float32([500, 1]))
FILTER = {"observation_filter": "MeanStdFilter"}
CASES = [
    (
        "DQN",
        EVERYTHING,
        spaces.MultiDiscrete([2, 3], start=[5, -1]),
        {"frame_stack": 2, "num_atoms": 5, "noisy": True, **FILTER},
    ),
    ("SimpleQ", spaces.Discrete(9, start=3), spaces.Discrete(5, start=-7), {}),
    ("SAC", spaces.Dict(far=FAR, action_mask=spaces.MultiBinary(4)), spaces.MultiBinary(2), FILTER),
    ("SAC", spaces.Tuple([FAR]), WIDE, {"model": {"custom_model": "networks:Small"}, **FILTER}),
    (
        "TD3",
        spaces.Box(0, 255, (2, 9, 9), np.uint8),
        spaces.Box(-300, 300, (2, 2), np.int32),
        {"model": {"share_encoder": True}, "filter_pixels": True, **FILTER},
    ),
    ("TQC", spaces.Box(-1, 1, (2, 2)), spaces.Box(2, 3, (), np.float64), {"frame_stack": 3}),
    ("CrossQ", FAR, WIDE, FILTER),
    ("FlashSAC", FAR, WIDE, FILTER),
]
IMPALA = {"impala_channels": [2], "impala_spectral_norm": True, "impala_pool_size": 4, "fcnet_hiddens": [8]}
BTR = {"num_quantiles": 3, "implicit_quantiles": True, "munchausen": True, "noisy": True, "model": IMPALA}
LONG_CASES = [
    pytest.param("APEX", EVERYTHING, spaces.Discrete(6), BTR, marks=pytest.mark.long, id="BTR"),
    pytest.param("DQN", FAR, spaces.Discrete(6), {"num_quantiles": 5, **FILTER}, marks=pytest.mark.long, id="QR-DQN"),
]


@pytest.mark.parametrize(
    ("run", "obs", "action", "config"), [*(pytest.param(*case, id=case[0]) for case in CASES), *LONG_CASES]
)
def test_the_export_of_a_moved_checkpoint_gives_the_policys_own_actions(run, obs, action, config):
    config = experiment(run, "ledger:AnySpaces", 80, env_config={"obs": obs, "action": action}, **config)
    shutil.move(headrace.train(config, output="run").checkpoint, "moved")
    export("moved", "policy.onnx")
    policy, stack = headrace.load_policy("moved"), config["config"].get("frame_stack", 1)
    obs.seed(0)
    episodes, expected = [[obs.sample() for _ in range(stack)] for _ in range(100)], []
    for episode in episodes:
        policy.reset()
        expected.append([policy.act(each) for each in episode][-1])

    session, feed = onnxruntime.InferenceSession("policy.onnx", providers=["CPUExecutionProvider"]), {}
    for leaf in newest("moved").specs.leaves:
        values = np.array([[leaf.pick(each) for each in episode] for episode in episodes])
        feed[".".join(["obs", *map(str, leaf.path)])] = values if stack > 1 else values[:, 0]
    (actions,) = session.run(["action"], feed)
    assert (actions.dtype, actions.shape) == (action.dtype, (100, *action.shape))
    np.testing.assert_allclose(actions, expected, rtol=1e-5, atol=1e-4)
    assert len(np.unique(actions, axis=0)) > 1
    assert session.run(None, {name: values[:1] for name, values in feed.items()})[0].shape == (1, *action.shape)


def test_the_command_writes_a_file_that_needs_only_onnxruntime_and_a_failure_keeps_the_old_one(monkeypatch):
    headrace.train(experiment(env="CartPole-v1", steps=60), output="run")
    assert "obs[FLOAT, batchx4] -> action[INT64, batch]" in cli("export", "run", "--output", "out/p.onnx").stdout
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['jax', 'headrace', 'onnx'])); import onnxruntime;"
        "print(onnxruntime.InferenceSession('out/p.onnx').run(['action'], {'obs': [[0, 0, 0.1, 1]]})[0][0])"
    )
    acted = subprocess.check_output([sys.executable, "-c", code], timeout=100)
    assert int(acted) == headrace.load_policy("run").act([0, 0, 0.1, 1])

    written = Path("out/p.onnx").read_bytes()
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(headrace.InputError, match=r"needs the onnx extra.*pip install .*\[onnx\]"):
        export("run", "out/p.onnx")
    with pytest.raises(headrace.InputError, match=r"must be a file whose name ends in \.onnx"):
        export("run", "out/p.txt")
    assert [path.read_bytes() for path in Path("out").iterdir()] == [written]


@pytest.mark.parametrize(
    ("run", "action"),
    [
        ("DQN", spaces.Discrete(5, start=-2)),
        ("TD3", spaces.Box(np.array([-0.1, 1e9]), np.array([0.1, 1e9 + 1]), dtype=np.float64)),
        ("SAC", spaces.Box(5_000_000, 5_000_040, (2,), np.int32)),
    ],
)
def test_the_export_gives_the_actions_that_the_trainer_took_and_never_leaves_the_space(run, action):
    steps = []

    class Noting(AnySpaces):
        def reset(self, **seed):
            obs, info = super().reset(**seed)
            self.stack = [obs, obs]
            return obs, info

        def step(self, action):
            steps.append((self.stack, action))
            outcome = super().step(action)
            self.stack = [self.stack[1], outcome[0]]
            return outcome

    evaluation = {"evaluation_interval": 1, "evaluation_duration": 10, "evaluation_config": {"explore": False}}
    config = experiment(
        run, Noting, 80, env_config={"obs": FAR, "action": action}, frame_stack=2, **FILTER, **evaluation
    )
    export(headrace.train(config, output="run").path, "policy.onnx")
    obs, taken = map(np.array, zip(*steps[-70:], strict=True))  # the ten episodes on the final weights
    session = onnxruntime.InferenceSession("policy.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(["action"], {"obs": obs})[0], taken, rtol=0, atol=1e-5)
    assert len(np.unique(taken, axis=0)) > 1
    (saturated,) = session.run(["action"], {"obs": 1000 + (obs - 1000) * 1e4})
    assert all(map(action.contains, saturated))
