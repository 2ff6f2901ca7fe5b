"""Estimates whether a run fits in this machine's memory and temporary folder, and says what to change if not."""

import sys

from headrace.cluster import gpu_probe, machine, ray_files
from headrace.errors import InputError
from headrace.run.preparation import learner_memory
from headrace.run.preparation.prepared import Prepared

PROCESS_BYTES = 300 << 20  # a role's process with JAX loaded, before its env or network
ENV_BYTES = 64  # the least that an env runner keeps for an env, apart from its frames
LARGEST_GPU_BYTES = 288 << 30  # an upper bound, since a GPU's memory is not known until JAX has started on it
_CAPACITY = "replay_buffer_config.capacity"


def memory_shortages(prepared: Prepared) -> list[str]:
    """Returns a message about the first part of the run that does not fit, or an empty list if all of it does."""
    learner_messages = learner_shortages(prepared)
    if learner_messages:
        return learner_messages

    plan = prepared.plan
    settings = plan.settings
    layout = plan.replay.layout
    runners = settings.num_env_runners
    memory = machine.available_memory()
    shared_memory = machine.available_shared_memory()
    transitions_need = f"{layout.capacity:,} transitions need"

    def shortage(key: str, what: str, needed: int, remedy: str, available: int = memory) -> list[str]:
        return [_message(prepared, key, what, needed=needed, available=available, remedy=remedy)]

    replay_bytes = layout.total_bytes()
    if prepared.data:
        needed = replay_bytes + learner_memory.host_bytes(plan, prepared.traced_size)
        what = f"{transitions_need}, with the learner, memory of about"
        return shortage("input", what, needed, "Give fewer episodes.") if needed > memory else []
    if replay_bytes > memory:
        return shortage(_CAPACITY, f"{transitions_need} memory of", replay_bytes, "Lower the capacity.")

    envs = settings.runners * settings.num_envs_per_env_runner
    envs_bytes = envs * (ENV_BYTES + layout.specs.streams_per_env * layout.sampled_row_bytes // layout.item.stride)
    if envs_bytes > memory:
        return shortage("num_envs_per_env_runner", f"{envs:,} envs need at least", envs_bytes, "Use fewer.")

    # Ray puts a store that /dev/shm cannot hold into its temporary folder. That is fast enough only for a small one.
    is_store_large = plan.store_bytes_needed > ray_files.SMALLEST_STORE_BYTES
    if runners and is_store_large and shared_memory is not None and plan.store_bytes_needed > shared_memory:
        if settings.train_batch_size > layout.capacity:
            key = "train_batch_size"
            what = "the batches need /dev/shm of"
            remedy = "Lower train_batch_size, or set num_env_runners: 0."
        else:
            key = _CAPACITY
            what = f"{transitions_need} /dev/shm of"
            remedy = "Lower the capacity, enlarge /dev/shm (--shm-size in Docker), or set num_env_runners: 0."
        return shortage(key, what, plan.store_bytes_needed, remedy, available=shared_memory)

    with_learner = replay_bytes + learner_memory.host_bytes(plan, prepared.traced_size)
    if with_learner > memory:
        remedy = "Lower the capacity, or make the networks smaller."
        return shortage(_CAPACITY, f"{transitions_need}, with the learner, memory of about", with_learner, remedy)

    processes = runners + 2  # the learner and the replay have one each
    with_processes = with_learner + processes * PROCESS_BYTES
    if runners and with_processes > memory:
        what = f"{runners} runners, the learner and the replay need memory of about"
        remedy = "Use fewer runners with more envs each, or a lower capacity."
        return shortage("num_env_runners", what, with_processes, remedy)
    return _ray_file_shortages(prepared) if runners else []


def store_notices(prepared: Prepared) -> list[str]:
    """Returns a notice if the run's object store is of a size that Ray calls slow on this system."""
    plan = prepared.plan
    is_too_large = sys.platform == "darwin" and plan.store_bytes_needed > ray_files.MACOS_STORE_BYTES
    if not (plan.settings.num_env_runners and is_too_large):
        return []
    message = (
        f"needs an object store of {_format_bytes(plan.store_bytes_needed)}. On macOS, Ray keeps it on disk and may "
        "be slow above 2 GiB. If the run is, lower the capacity or set num_env_runners: 0."
    )
    return [prepared.experiment.about(_CAPACITY, message)]


def learner_shortages(prepared: Prepared) -> list[str]:
    """Returns a message with the keys to lower if the learner alone cannot fit, or an empty list if it may."""
    plan = prepared.plan
    traced_size = prepared.traced_size
    needed = learner_memory.learner_bytes(plan, traced_size)
    memory = machine.available_memory()
    if needed <= memory:
        return []

    is_cpu_only = plan.settings.fake_gpus or plan.settings.num_gpus == 0
    gpus = 0 if is_cpu_only else gpu_probe.usable_gpus()
    may_fit_on_gpus = gpus and needed <= memory + gpus * LARGEST_GPU_BYTES
    if may_fit_on_gpus and learner_memory.host_bytes(plan, traced_size) <= memory:
        return []

    keys = learner_memory.keys_to_lower(plan, traced_size)
    if keys:
        remedy = f"Choose a smaller {' or '.join(keys)}."
    else:
        remedy = "Make its observations or its set of actions smaller."
    key = next(iter(keys), "env")
    what = "the learner needs memory of about"
    return [_message(prepared, key, what, needed=needed, available=memory, remedy=remedy)]


def _ray_file_shortages(prepared: Prepared) -> list[str]:
    """Returns a message if Ray would have nowhere to put its files, or else an empty list."""
    try:
        ray_files.check_shared_memory()
        ray_files.choose_temporary_folder(prepared.store_bytes)
    except InputError as error:
        return [str(error)]
    return []


def _message(prepared: Prepared, key: str, what: str, *, needed: int, available: int, remedy: str) -> str:
    sizes = f"{_format_bytes(needed)}, and {_format_bytes(available)} are available"
    return prepared.experiment.about(key, f"{what} {sizes}. {remedy}")


def _format_bytes(count: int) -> str:
    return f"{count:,} bytes ({count / 1e9:,.2f} GB)"
