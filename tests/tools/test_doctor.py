import os
import tomllib
from pathlib import Path

import jax
from making import cli

from headrace.cluster import gpu_diagnosis, machine
from headrace.tools import doctor


def test_it_knows_every_extra_and_gives_the_command_for_one_that_is_missing(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(doctor.EXTRAS) == set(project["optional-dependencies"]) - {"dev", "bench"}
    monkeypatch.setattr(doctor, "installed_version", lambda name: name != "matplotlib")
    (missing,) = [line for line in doctor.extras() if not line.startswith("ok")]
    assert "pip install" in missing
    assert "[plot]" in missing


def test_the_longest_name_of_an_extra_stands_apart_from_its_command(monkeypatch):
    monkeypatch.setattr(doctor, "installed_version", lambda name: None)
    assert [line.split()[2] for line in doctor.extras()] == list(doctor.EXTRAS)


def test_each_fault_comes_with_its_remedy(monkeypatch):
    real = doctor.installed_version
    monkeypatch.setattr(doctor, "installed_version", lambda name: "2.9" if name == "ray" else real(name))
    monkeypatch.setattr(gpu_diagnosis, "_has_driver_files", lambda: True)
    monkeypatch.setattr(machine, "available_shared_memory", lambda: 64 << 20)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    remedies = {check.topic: check.remedy for check in doctor.diagnostics()}
    assert "--shm-size" in remedies["shared memory"]
    assert "ray<2.62" in remedies["ray"]
    assert "Unset JAX_PLATFORMS" in remedies["devices"]


def test_the_command_reports_a_jax_that_does_not_start_and_exits_1():
    done = cli("doctor", env=os.environ | {"JAX_PLATFORMS": "nonsense"})
    assert (done.returncode, done.stderr) == (1, "")
    assert all(text in done.stdout for text in ("JAX does not start", f"jax {jax.__version__}", "cores"))
