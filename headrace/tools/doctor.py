"""Checks this machine and this installation, and gives a remedy for each fault. It does not start Ray."""

import importlib.metadata as metadata
import platform
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

from headrace.cluster import gpu_probe
from headrace.cluster.gpu_diagnosis import diagnose, installed_version
from headrace.core.folders import write_problem
from headrace.errors import install_command
from headrace.run.saving.output_check import output_problem
from headrace.tools.checks import Check, format_line
from headrace.tools.machine_checks import machine_checks

SHOWN_VERSIONS = ("headrace", "ray", "jax", "jaxlib", "flax", "optax", "gymnasium", "numpy", "numba")
# An extra counts as installed if all of its distributions here are. A "|" separates alternatives.
EXTRAS = {
    "atari": "ale-py opencv-python-headless|opencv-python",
    "box2d": "box2d|box2d-py",
    "cluster": "aiohttp aiohttp_cors opencensus",
    "cuda": "jax-cuda13-plugin",
    "cuda12": "jax-cuda12-plugin",
    "envpool": "envpool",
    "gcs": "gcsfs",
    "gymnax": "gymnax",
    "minari": "minari h5py pyarrow pillow",
    "minatar": "minatar",
    "mujoco": "mujoco",
    "offline": "lz4 msgpack pyarrow",
    "onnx": "jax2onnx onnxruntime",
    "pettingzoo": "pettingzoo mpe2",
    "playground": "playground",
    "plot": "matplotlib",
    "s3": "s3fs",
    "tune": "pandas pyarrow",
    "video": "av pygame-ce|pygame",
    "wandb": "wandb",
}


def diagnostics(output: str | None = None) -> Iterator[Check]:
    """Runs every check of the machine and of the required packages, and of `output` if there is one."""
    yield Check("system", f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    yield from _check_versions()
    yield _check_devices()
    yield from machine_checks()
    yield from _check_output(output)


def extras() -> Iterator[str]:
    """Yields a line for each extra, which says that it is installed or how to install it."""
    for extra, distributions in EXTRAS.items():
        needed = [alternatives.split("|") for alternatives in distributions.split()]
        if all(any(map(installed_version, alternatives)) for alternatives in needed):
            yield format_line("ok", f"extra {extra}", "installed")
        else:
            yield format_line("-", f"extra {extra}", install_command(extra))


def _check_versions() -> Iterator[Check]:
    """Lists the main packages' versions, then a fault for each of Headrace's requirements that is not met."""
    yield Check("versions", ", ".join(f"{name} {installed_version(name) or 'missing'}" for name in SHOWN_VERSIONS))
    if not installed_version("headrace"):
        return
    for requirement in map(Requirement, metadata.requires("headrace") or ()):
        if requirement.marker:  # It belongs to an extra.
            continue
        version = installed_version(requirement.name)
        if not version or not requirement.specifier.contains(version, prereleases=True):
            fact = f"{version or 'missing'}, and Headrace needs {requirement}"
            yield Check(requirement.name, fact, f'pip install "{requirement}"')


def _check_devices() -> Check:
    """Checks that JAX starts and computes, and that it uses the GPU if there is one."""
    diagnosis = diagnose(gpu_probe.probe(compute=True))
    return Check("devices", diagnosis.fact, diagnosis.remedy)


def _check_output(output: str | None) -> Iterator[Check]:
    """Tries the given directory or URI. Without one, it warns if the default directory cannot be written."""
    if output is None:
        if problem := write_problem(Path("runs")):
            yield Check("output", f"./runs {problem}", "Give each run an --output elsewhere.", is_warning=True)
    elif problem := output_problem(output):
        yield Check("output", "cannot be used", problem)
    else:
        yield Check("output", f"{output} can be written, listed and read")
