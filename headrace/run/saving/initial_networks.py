"""Implements `init_from`, with which a new run takes the networks and the observation statistics of an earlier one.

The pipeline gets them as a temporary checkpoint in which no step has been made, and restores that like any other.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.checkpoint.store import FILTER, LEARNER, Checkpoint, read_from
from headrace.configs.loading.experiment import Experiment
from headrace.core.checked_files import CheckedFiles
from headrace.core.paths import Location
from headrace.errors import InputError
from headrace.run.pipeline.coordinator import RETURN_STATS, Coordinator
from headrace.run.preparation.prepared import Prepared
from headrace.run.saving import resume
from headrace.run.saving.offline_source import with_specs_of_new_run

_REMEDY = "Set it back, as in that run's params.json, or remove init_from."
# A resumed run may not change these, but they shape only the replay, which starts afresh here.
_KEYS_OF_REPLAY = (
    "n_step",
    "model.max_seq_len",
    "burn_in_len",
    "replay_buffer_config.replay_burn_in",
    "zero_init_states",
)


def check_init_from(experiment: Experiment, prepared: Prepared | None) -> None:
    """Raises `InputError` unless a run could start from its `init_from`. Without `prepared`, that is only opened."""
    source = experiment.options.init_from
    if source and prepared:
        InitialNetworks(prepared, source)
    elif source:
        _read_source(experiment, source, lambda _: None)


def _read_source(experiment: Experiment, source: Location, read: Callable[[Checkpoint], None]) -> None:
    """Calls `read` on the full checkpoint that `init_from` names, or raises an `InputError` about that key."""
    try:
        newest = read_from(source, lambda checkpoint: checkpoint)
    except InputError as error:
        raise InputError(experiment.about("init_from", str(error))) from None
    if not newest.resumable:
        problem = f"{newest.path} is only a policy. Name its run directory, or a full checkpoint."
        raise InputError(experiment.about("init_from", problem))
    read_from(source, read)


class InitialNetworks:
    """Holds what a run takes from the checkpoint that `init_from` names, which may be deleted once this is built."""

    def __init__(self, prepared: Prepared, source: Location) -> None:
        """Reads the checkpoint, or raises `InputError` if its networks are not those of the config."""
        self._prepared = prepared
        _read_source(prepared.experiment, source, self._read)

    @contextmanager
    def as_checkpoint(self) -> Iterator[Checkpoint]:
        """Yields a checkpoint with these networks, and with the counters and the optimisers of a new run."""
        from headrace.learner.fine_tuning import state_with_networks  # loads JAX

        plan = self._prepared.plan
        state = state_with_networks(self._learner, plan.settings, plan.specs, plan.seed, self._fresh_fields)
        counts = Coordinator(plan.replay).state().counts
        saved_counts = dict(self._manifest.coordinator_counts or {})
        if RETURN_STATS in saved_counts:  # The critics' values are in the units that these statistics give.
            counts[RETURN_STATS] = saved_counts[RETURN_STATS]
        manifest = self._manifest.model_copy(update={"coordinator_counts": counts, "replay": []})
        with tempfile.TemporaryDirectory(prefix="headrace-init-") as folder:
            files = CheckedFiles(Path(folder))
            files.write_arrays(LEARNER, state)
            if self._filter:
                files.write(FILTER, self._filter)
            yield Checkpoint(manifest, files)

    def _read(self, checkpoint: Checkpoint) -> None:
        prepared = self._prepared
        checkpoint = with_specs_of_new_run(checkpoint, prepared.plan.specs)
        resume.check_suits(prepared, checkpoint, _REMEDY, may_differ=_KEYS_OF_REPLAY)
        if any(resume.notices_of_kept_networks(prepared, checkpoint)):
            problem = f"{checkpoint.path} has networks that this config no longer builds. Only restore can continue it."
            raise InputError(prepared.experiment.about("init_from", problem))
        changed_keys = {change.key for change in resume.changed_keys(prepared, checkpoint)}
        self.path = checkpoint.path
        self._manifest = checkpoint.manifest
        self._learner = checkpoint.files.read_arrays(LEARNER)
        self._filter = checkpoint.files.read(FILTER) if FILTER in checkpoint.files.listing else None
        self._fresh_fields = ["log_alpha"] if "initial_alpha" in changed_keys else []
