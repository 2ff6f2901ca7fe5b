"""What an experiment will do, and what this machine makes of it."""

from typing import Any

from headrace.cluster import machine
from headrace.configs.experiment import Experiment


def gpu_shortages(experiment: Experiment) -> list[str]:
    wanted = experiment.settings.num_gpus
    if not wanted or machine.usable_gpus():
        return []
    remedy = 'Remove the key to use the CPU, or, with an NVIDIA GPU, install the extra: pip install ".[cuda]".'
    return [experiment.about("num_gpus", f"is {wanted:g}, and JAX finds 0 GPUs on this machine. {remedy}")]


def notices_of(experiment: Experiment) -> list[str]:
    runners, cores = experiment.settings.num_env_runners, machine.cores()
    if runners <= cores:
        return experiment.notices
    return [*experiment.notices, experiment.about("num_env_runners", f"{runners} runners will share {cores} cores.")]


def describe(experiment: Experiment, with_env: bool) -> dict[str, Any]:
    settings = experiment.settings
    notices, replay_bytes = notices_of(experiment) + gpu_shortages(experiment), None
    if with_env:
        from headrace.run.preflight import memory_shortages, prepare

        prepared = prepare(experiment)
        notices, replay_bytes = (notices + memory_shortages(prepared), prepared.plan.replay.layout.expected_bytes)
    return {
        "name": experiment.name,
        "run": settings.run,
        "env": experiment.env_name,
        "stop": experiment.stop,
        "config": experiment.config_json(),
        "derived": {
            "updates_per_env_step": float(settings.updates_per_env_step),
            "updates_per_target_sync": settings.updates_per_target_sync,
            "replay_ratio": float(settings.updates_per_env_step * settings.train_batch_size),
            "replay_bytes": replay_bytes,
        },
        "notices": notices,
    }
