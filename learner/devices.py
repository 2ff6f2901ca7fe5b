"""The learner's devices: one, or several that each take a part of every batch."""

from contextlib import suppress
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from headrace.configs.schema import Settings
from headrace.errors import RunError


class Placement(NamedTuple):
    state: Any  # a whole copy on each device
    blocks: Any  # [updates, batch, ...], split along the batch
    name: str


def place_learner(settings: Settings) -> Placement:
    devices = _devices(settings)
    name = devices[0].device_kind
    if len(devices) == 1:
        return Placement(devices[0], devices[0], name)
    mesh = Mesh(devices, ("batch",))
    split = NamedSharding(mesh, PartitionSpec(None, "batch"))
    return Placement(NamedSharding(mesh, PartitionSpec()), split, f"{len(devices)} x {name}")


def _devices(settings: Settings) -> list[Any]:
    wanted = settings.num_gpus
    if wanted is None:
        return jax.local_devices()[:1]
    count = max(1, int(wanted))
    if settings.fake_gpus and count > 1:
        with suppress(RuntimeError):  # JAX has started already, perhaps with enough of them
            jax.config.update("jax_num_cpu_devices", count)
    try:
        devices = jax.local_devices(backend="gpu" if wanted and not settings.fake_gpus else "cpu")
    except RuntimeError as error:
        raise RunError(f"num_gpus is {wanted}, but JAX cannot use a GPU: {error}") from error
    if len(devices) < count:
        remedy = " Set JAX_NUM_CPU_DEVICES before JAX starts." if settings.fake_gpus else ""
        raise RunError(f"num_gpus is {wanted}, but JAX has {len(devices)} devices in this process.{remedy}")
    return devices[:count]
