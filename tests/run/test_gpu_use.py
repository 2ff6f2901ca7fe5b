"""Tests which processes would start CUDA, and how, with a Ray that counts GPUs which are not there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from fake_gpus import clear_gpu_variables, install_nvidia_smi, install_plugin
from making import cli, experiment, write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("ray"),
    pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux"),
]

PRELUDE = """
import headrace
from headrace.cluster import gpu_probe
from headrace.run.stepwise import Algorithm
from making import experiment

gpu_probe.usable_gpus = lambda: 2
"""


@pytest.fixture
def cuda_starts(monkeypatch):
    """Gives child processes two GPUs, of which the second has more room. It lists the starts of CUDA by process."""
    clear_gpu_variables(monkeypatch)
    install_nvidia_smi(monkeypatch, free_mib=[15000, 16000])
    starts = install_plugin(monkeypatch)

    def by_process(text):
        found = [start for start in starts() if text in start["process"]]
        return [(start["visible"], start["preallocate"], start["fraction"]) for start in found]

    return by_process


def run_script(text, **variables):
    Path("script.py").write_text(PRELUDE + text)
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def test_two_runs_of_one_program_learn_on_different_gpus_and_a_third_finds_the_object_store_taken(cuda_starts):
    script = """
from headrace.run.preparation import prepared

prepared.STORE_MARGIN_BYTES = 0  # the store then has Ray's smallest size, 80 MB
first, second = (Algorithm(experiment(num_env_runners=1, steps=10**6), name) for name in ("first", "second"))
first.train()
second.train()
first.compute_single_action([0.0] * 4)
try:
    Algorithm(experiment(num_env_runners=1, replay_buffer_config={"capacity": 3_000_000})).train()
except headrace.InputError as error:
    print(error)

import os, ray
assert ray.get(ray.remote(num_cpus=0)(lambda: os.environ.get("CUDA_VISIBLE_DEVICES")).remote()) is None
"""
    # The variable makes every release of Ray behave as the older ones do.
    done = run_script(script, RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="1")
    assert "This program's other runs need" in done.stdout
    learners = [("GPU-1-uuid", False, None), ("GPU-0-uuid", False, None)]
    assert cuda_starts("ray::LearnerActor") == cuda_starts("ray::") == learners
    assert cuda_starts("script.py") == [(None, False, None)]


@pytest.mark.long
def test_trials_take_the_part_of_a_gpu_that_they_reserve_and_go_on_where_jax_lacks_it(cuda_starts):
    pytest.importorskip("ray.tune")
    script = """
from headrace.cluster.local import local_ray

with local_ray(cpus=2, store_bytes=0, gpus=1):
    import os
    from ray import tune
    from headrace.tune import Trainable

    sweep = headrace.train(experiment(steps=60) | {"num_samples": 2}, output="sweep")
    assert len(sweep.trials) == 2
    space = {"env": "ledger:Ledger", "run": "DQN", **experiment()["config"]}
    options = tune.RunConfig(storage_path=os.getcwd(), stop={"training_iteration": 1}, verbose=0)
    assert not tune.Tuner(Trainable, param_space=space, run_config=options).fit().errors
"""
    run_script("import headrace.cluster.machine\nheadrace.cluster.machine.cores = lambda: 2\n" + script)
    assert cuda_starts("ray::") == [("0", False, 0.4)] * 2  # the `Trainable` reserves no GPU, and starts none


def test_the_command_line_sees_only_its_learners_gpu_even_if_the_users_code_starts_jax_first(cuda_starts):
    Path("eager.py").write_text(
        "import jax, ledger\ndef make(config):\n    jax.devices()\n    return ledger.Ledger(config)\n"
    )
    config = write_config(experiment(env="eager:make", steps=10))
    for command in (["check", config], ["train", config]):
        done = cli(*command)
        assert done.returncode == 0, done.stderr
    assert cuda_starts("-m headrace") == [("GPU-1-uuid", False, None)]
