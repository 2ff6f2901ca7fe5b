"""What this machine has to offer, found without starting Ray or JAX in this process."""

import ctypes
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

import psutil

SHARED_MEMORY = Path("/dev/shm")
CGROUP = Path("/sys/fs/cgroup")
GPU_PROBE_TIMEOUT_S = 120

# Per cgroup version: the folder, its limit, its usage, and the part of that which the kernel can reclaim.
_CGROUP_FILES = (
    (".", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    """Bytes that a run can still take, within the container's limit if there is one."""
    available = psutil.virtual_memory().available
    for folder, limit, usage, reclaimable in _CGROUP_FILES:
        try:
            room = int((CGROUP / folder / limit).read_text()) - int((CGROUP / folder / usage).read_text())
            stats = dict(line.split() for line in (CGROUP / folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # no such cgroup, or its limit is "max"
            continue
        available = min(available, room + int(stats.get(reclaimable, 0)))
    return available


def available_shared_memory() -> int | None:
    """None where the object store does not live in /dev/shm."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else None


def return_free_memory() -> None:
    """glibc keeps what a thread has freed, so a process that handles large arrays now and then would only grow."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_to_cpus(threads: int) -> None:
    """Before a process starts JAX: no GPU, and thread pools no larger than its share."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    for pool in ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[pool] = str(threads)


def limit_gpu_memory(gpus: float) -> None:
    """Before JAX starts: a learner with a part of a GPU takes only that part of its memory."""
    if 0 < gpus < 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{0.8 * gpus:.3f}")


@cache
def usable_gpus() -> int:
    """GPUs that JAX can use. Asked in a process of its own, so that this one takes no GPU memory."""
    if not entry_points(group="jax_plugins"):
        return 0
    probe = [sys.executable, "-c", "import jax; print(len(jax.devices('gpu')))"]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        answer = subprocess.run(probe, env=environment, capture_output=True, timeout=GPU_PROBE_TIMEOUT_S, check=True)
    except subprocess.SubprocessError:
        return 0
    return int(answer.stdout.split()[-1])
