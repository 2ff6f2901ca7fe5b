"""Explains which devices JAX uses on this machine and, if that leaves out a GPU, why and what to do."""

import os
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from headrace.cluster.gpu_probe import Probe, requested_platforms
from headrace.errors import install_command

NVIDIA_SMI_TIMEOUT_S = 30
# The driver makes one of these files, also in a container that has no nvidia-smi.
DRIVER_FILES = (Path("/dev/nvidia0"), Path("/dev/nvidiactl"))


class CudaBuild(NamedTuple):
    """A build of JAX's CUDA plugin, and the oldest driver and GPU that it supports."""

    plugin: str
    extra: str
    min_driver: int
    min_compute_capability: float


CUDA_BUILDS = (CudaBuild("jax-cuda13-plugin", "cuda", 580, 7.5), CudaBuild("jax-cuda12-plugin", "cuda12", 525, 5.2))


class NvidiaGpu(NamedTuple):
    """A GPU as the driver reports it."""

    name: str
    driver: int
    compute_capability: float

    def supports(self, build: CudaBuild) -> bool:
        return self.driver >= build.min_driver and self.compute_capability >= build.min_compute_capability

    def __str__(self) -> str:
        return f"{self.name} (driver {self.driver}, compute capability {self.compute_capability})"


class Diagnosis(NamedTuple):
    """A fact about the devices, as part of a sentence. It is a fault if it has a remedy."""

    fact: str
    remedy: str = ""


def diagnose(probe: Probe) -> Diagnosis:
    """Compares what JAX found with what NVIDIA's driver reports."""
    if any(device.platform != "cpu" for device in probe.devices):
        return Diagnosis(", ".join(device.kind for device in probe.devices))
    try:
        gpu = _first_nvidia_gpu()
    except subprocess.TimeoutExpired:
        return Diagnosis(f"nvidia-smi does not answer within {NVIDIA_SMI_TIMEOUT_S} s", "Reboot: the driver hangs.")
    except subprocess.CalledProcessError as error:
        said = str(error.output or error).strip().partition("\n")[0]
        if "not a valid field" in said:  # an old nvidia-smi does not know compute_cap
            return _too_old("the NVIDIA driver")
        if _has_driver_files() or "mismatch" in said:
            return Diagnosis(f"nvidia-smi fails: {said}", "Reboot if the driver has been updated, or reinstall it.")
        gpu = None  # The login nodes of a cluster often have nvidia-smi and no GPU.
    if gpu or _has_driver_files():
        return _unused_gpu(gpu, probe)
    if not probe.devices and {"cuda", "gpu"} & set(requested_platforms()):
        return Diagnosis("no GPU was found", "Unset JAX_PLATFORMS.")
    if not probe.devices:
        first_try = "Unset JAX_PLATFORMS" if requested_platforms() else "Set JAX_PLATFORMS=cpu"
        return Diagnosis(f"JAX does not start: {probe.error}", f"{first_try}, or reinstall jax and jaxlib.")
    return Diagnosis("no GPU was found")


def _unused_gpu(gpu: NvidiaGpu | None, probe: Probe) -> Diagnosis:
    """Returns the first cause that keeps JAX from a GPU which is there. `gpu` is None without nvidia-smi."""
    name = str(gpu or "an NVIDIA GPU")
    platforms = requested_platforms()
    if platforms and not {"cuda", "gpu"} & set(platforms):
        return Diagnosis(f"JAX_PLATFORMS hides {name}", "Unset JAX_PLATFORMS to use it.")
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return Diagnosis(f"CUDA_VISIBLE_DEVICES hides {name}", "Unset it, or ask the scheduler for a GPU.")

    suitable = [build for build in CUDA_BUILDS if not gpu or gpu.supports(build)]
    if not suitable:
        return _too_old(name)
    install = install_command(suitable[0].extra)
    installed = [build for build in CUDA_BUILDS if installed_version(build.plugin)]
    if not installed:
        return Diagnosis(f"JAX has no CUDA plugin for {name}", f"Run: {install}")
    for build in installed:
        if build not in suitable or (len(installed) > 1 and build != suitable[0]):
            fault = "is installed beside the other build, for" if build in suitable else "does not support"
            packages = f"{build.plugin} {build.plugin.replace('plugin', 'pjrt')}"
            return Diagnosis(f"{build.plugin} {fault} {name}", f"Run: pip uninstall {packages} && {install}")

    (build,) = installed
    install = install_command(build.extra)
    plugin_version = installed_version(build.plugin)
    jaxlib_version = installed_version("jaxlib")
    if plugin_version != jaxlib_version:
        return Diagnosis(f"{build.plugin} is {plugin_version}, and jaxlib is {jaxlib_version}", f"Run: {install}")
    return Diagnosis(
        f"JAX cannot use {name}: {probe.error or 'it gives no reason'}",
        "Check that the GPU has free memory, and that LD_LIBRARY_PATH has the driver's libcuda and no other CUDA "
        f"libraries. To install those that are missing, run: {install}",
    )


def _too_old(name: str) -> Diagnosis:
    oldest = CUDA_BUILDS[-1]
    needs = f"JAX needs driver {oldest.min_driver} and compute capability {oldest.min_compute_capability}."
    return Diagnosis(f"{name} is too old for JAX", f"{needs} Update the driver, or set num_gpus: 0.")


def _first_nvidia_gpu() -> NvidiaGpu | None:
    """Returns the first GPU that nvidia-smi lists, or None without that program. Raises if the program fails."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=NVIDIA_SMI_TIMEOUT_S)
        name, driver, compute_capability = listed.partition("\n")[0].rsplit(", ", 2)
        return NvidiaGpu(name, int(driver.partition(".")[0]), float(compute_capability))
    except (OSError, ValueError):
        return None


def _has_driver_files() -> bool:
    return any(file.exists() for file in DRIVER_FILES)


def installed_version(distribution: str) -> str | None:
    """Returns the installed version of a distribution, or None if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
