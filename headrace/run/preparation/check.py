"""Implements `headrace check`: describes what an experiment will do, and whether this machine can run it."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from headrace.cluster import gpu_probe, machine, runner_gpus
from headrace.cluster.gpu_diagnosis import diagnose
from headrace.configs.diagnostics import origin_of
from headrace.configs.loading.experiment import Experiment
from headrace.configs.networks.images import image_layout, words_for
from headrace.configs.recipes.summary import ORIGIN as RECIPE
from headrace.configs.schema import out_of_reach
from headrace.errors import InputError, RunError

if TYPE_CHECKING:
    from headrace.run.preparation.prepared import Prepared

NO_STOP = "is not set, so the run goes on until it is interrupted."
_NOTICE_PREFIX = "Notice: "

log = logging.getLogger("headrace")


def gpu_shortages(experiment: Experiment) -> list[str]:
    """Returns a message if this machine lacks the GPUs for the learner or the env runners, or else an empty list."""
    if shortages := _learner_gpu_shortages(experiment):
        return shortages
    shortage = runner_gpus.local_shortage(experiment.settings, experiment.settings.real_gpus)
    return [experiment.about("num_gpus_per_env_runner", shortage)] if shortage else []


def _learner_gpu_shortages(experiment: Experiment) -> list[str]:
    """Returns a message if the config or JAX_PLATFORMS asks for GPUs that JAX lacks here, or else an empty list."""
    wanted = experiment.settings.num_gpus
    if experiment.settings.fake_gpus or wanted == 0:
        return []
    if wanted is None:
        if gpu_probe.requested_platforms() and not gpu_probe.probe_if_needed().devices:
            return [f"JAX cannot use what JAX_PLATFORMS asks for: {_why_no_gpu()}"]
        return []
    found = gpu_probe.usable_gpus()
    if found >= wanted:
        return []
    shortage = f"is {wanted:g}, and JAX finds {found} GPUs on this machine"
    if found:
        return [experiment.about("num_gpus", f"{shortage}. Lower it.")]
    return [experiment.about("num_gpus", f"{shortage}: {_why_no_gpu()}")]


def _why_no_gpu() -> str:
    diagnosis = diagnose(gpu_probe.probe_if_needed())
    return f"{diagnosis.fact.rstrip('.?')}. {diagnosis.remedy or 'Remove the key to use the CPU.'}"


def notices_of(experiment: Experiment, on_this_machine: bool = True) -> list[str]:
    """Returns the experiment's notices, with those about values that the run or this machine is too small for."""
    runners = experiment.settings.num_env_runners
    cores = machine.cores()
    notices = list(experiment.notices)
    for key, message in out_of_reach.for_run(experiment.settings, experiment.stop):
        notices.append(experiment.about(key, message))
    is_own_choice = origin_of(("num_env_runners",), experiment.origins).where != RECIPE
    if on_this_machine and runners > cores and is_own_choice:  # A recipe does that only for an env that mostly waits.
        notices.append(experiment.about("num_env_runners", f"{runners} runners will share {cores} cores."))
    return notices


def describe_all(experiments: Sequence[Experiment], with_env: bool) -> list[dict[str, Any]]:
    """Describes every trial, or raises one error that lists what is wrong with each, and says each thing once.

    The error is an `InputError` if any trial has bad input, and otherwise a `RunError`.
    """
    if len(experiments) == 1:
        return [describe(experiments[0], with_env)]
    trials = []
    messages: dict[str, str] = {}  # by the error's own text
    has_bad_input = False
    with keeping_simulators_if(with_env):
        for experiment in experiments:
            try:
                trials.append(describe(experiment, with_env))
            except InputError as error:
                has_bad_input = True
                messages.setdefault(str(error), str(error))
            except RunError as error:  # an env's own exception has no file and line to tell whose it is
                messages.setdefault(str(error), f"{experiment.name}: {error}")
    if messages:
        error_type = InputError if has_bad_input else RunError
        raise error_type("\n".join(messages.values()))
    return trials


def describe(experiment: Experiment, with_env: bool) -> dict[str, Any]:
    """Returns what `headrace check --json` prints for one trial. The env is built only if `with_env`."""
    shortages = gpu_shortages(experiment)
    env_facts: dict[str, Any] = dict.fromkeys(["replay_bytes", "learner_bytes", "object_store_bytes", "images"])
    logged_notices: list[str] = []
    prepared = None
    if with_env:
        from headrace.run.preparation.preflight import prepare
        from headrace.run.preparation.shortages import memory_shortages

        with _collecting_notices(logged_notices), keeping_simulators_if(with_env):
            prepared = prepare(experiment)
            env_facts = _env_facts(prepared)
        experiment = prepared.experiment
        shortages += memory_shortages(prepared)
    if experiment.options.init_from:
        from headrace.run.saving.initial_networks import check_init_from

        check_init_from(experiment, prepared)
    notices = experiment.renamings + notices_of(experiment) + logged_notices + shortages
    if not experiment.stop:
        notices.append(experiment.about("stop", NO_STOP))
    settings = experiment.settings
    return {
        "name": experiment.name,
        "run": settings.run,
        "env": experiment.env and experiment.env_name,
        "stop": experiment.stop,
        "config": experiment.config_json(),
        "derived": {
            "updates_per_env_step": None if settings.is_offline else float(settings.updates_per_env_step),
            "updates_per_target_sync": settings.updates_per_target_sync,
            "replay_ratio": None if settings.is_offline else settings.replay_ratio,
            "batch_unit": settings.batch_unit,
            **env_facts,
            "recipe": experiment.recipe_summary(),
        },
        "notices": notices,
    }


def keeping_simulators_if(with_env: bool) -> AbstractContextManager[None]:
    """Returns a context in which a user's batched env is built once. Without `with_env`, Gymnasium is not imported."""
    if not with_env:
        return nullcontext()
    from headrace.actors.envs.simulators import keeping_simulators

    return keeping_simulators()


@contextmanager
def _collecting_notices(notices: list[str]) -> Iterator[None]:
    """Adds to `notices`, in place of logging them, the notices that come up only while an env runs."""

    def is_logged(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if not message.startswith(_NOTICE_PREFIX):
            return True
        notice = message.removeprefix(_NOTICE_PREFIX)
        if notice not in notices:
            notices.append(notice)
        return False

    log.addFilter(is_logged)
    try:
        yield
    finally:
        log.removeFilter(is_logged)


def _env_facts(prepared: "Prepared") -> dict[str, Any]:
    """Returns the figures that depend on the env: the memory of the replay and the learner, and the image layouts."""
    from headrace.actors.envs.random_play import episode_starts_per_step
    from headrace.buffer.layout import EXPECTED_STARTS_PER_ROW
    from headrace.run.preparation.demonstrations import open_demonstrations
    from headrace.run.preparation.learner_memory import learner_bytes
    from headrace.run.preparation.preflight import evaluation_env_factory, explaining_env_errors
    from headrace.run.preparation.shortages import learner_shortages

    plan = prepared.plan
    starts_per_transition = EXPECTED_STARTS_PER_ROW
    data_facts = {}
    if prepared.env_factory and not learner_shortages(
        prepared
    ):  # spaces that are too large for the learner may be so for random play too
        if demos := open_demonstrations(prepared.experiment, plan, plan.settings.demonstrations.source):
            data_facts["demonstrations"] = demos.summary.to_json()
        with explaining_env_errors(prepared.experiment):
            starts_per_transition = episode_starts_per_step(prepared.env_factory)
        evaluation_factory = evaluation_env_factory(prepared.env_factory)
        if evaluation_factory:
            with explaining_env_errors(prepared.experiment, in_evaluation=True):
                episode_starts_per_step(evaluation_factory, "the evaluation env")  # only to check that it steps
    if prepared.data:
        data_facts["data"] = prepared.data.summary.to_json()
        starts_per_transition = prepared.data.training.records / prepared.data.training.rows - 1
    chunks_bytes = sum(layout.chunks_bytes(starts_per_transition) for layout in plan.replay.layouts)
    store_bytes = max(chunks_bytes + plan.bytes_in_flight, plan.store_bytes_needed)
    return {
        "replay_bytes": sum(layout.total_bytes(starts_per_transition) for layout in plan.replay.layouts),
        "learner_bytes": learner_bytes(plan, prepared.traced_size),
        "object_store_bytes": store_bytes if plan.settings.num_env_runners else 0,
        "images": {leaf.name: image_layout(leaf) for leaf in plan.specs.leaves if leaf.image_axes},
        **data_facts,
    }


def as_text(trial: dict[str, Any]) -> str:
    """Returns the output of `describe` as text for a person to read."""
    derived = trial["derived"]
    facts = {
        "stops at": ", or ".join(f"{key} >= {value}" for key, value in trial["stop"].items()) or "an interrupt",
    }
    if derived["replay_ratio"] is not None:
        facts["replay ratio"] = f"{derived['replay_ratio']:.4g} {derived['batch_unit']} trained per env step"
        facts["updates"] = f"{derived['updates_per_env_step']:.4g} per env step"
    if trial["run"] != "BC":  # which has no target network
        facts["target sync"] = f"every {derived['updates_per_target_sync']} updates"
    facts |= {
        "replay memory": _megabytes(derived["replay_bytes"]),
        "learner memory": _megabytes(derived["learner_bytes"]),
    }
    if derived["object_store_bytes"]:
        facts["/dev/shm"] = f"{_megabytes(derived['object_store_bytes'])}, for the replay's rows and Ray's messages"
    if derived["images"]:
        facts["images"] = "; ".join(f"{name} is {words_for(layout)}" for name, layout in derived["images"].items())
    if summary := derived.get("data") or derived.get("demonstrations"):
        from headrace.data import summary_facts

        facts |= summary_facts(summary)
    lines = [
        f"{trial['name']}: {trial['run']} on {trial['env'] or 'logged data'}",
        *(f"  {key:<15}{fact}" for key, fact in facts.items()),
    ]
    lines.append("  config")
    lines += [f"    {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in trial["config"].items()]
    return "\n".join([*lines, *derived["recipe"]])


def _megabytes(count: int | None) -> str:
    return "unknown without the env" if count is None else f"{count / 1e6:,.1f} MB"
