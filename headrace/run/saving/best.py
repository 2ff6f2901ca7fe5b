"""Keeps the policy with the best evaluation return in `best/`, as a checkpoint of exactly the evaluated weights."""

import logging
import math
from pathlib import Path

import numpy as np

from headrace.checkpoint.manifest import Manifest
from headrace.checkpoint.store import (
    BEST,
    NORMALISER,
    POLICY,
    checkpoint_name,
    move_checkpoint,
    next_checkpoint_path,
    open_checkpoint,
    remove_checkpoint,
    writing_checkpoint,
)
from headrace.configs import result_keys
from headrace.core.messages import PolicySnapshot, WeightLayout
from headrace.core.outages import StorageError
from headrace.core.vectors import split_vector
from headrace.errors import InputError, RunError
from headrace.run.saving.directory import RunDirectory, best_policies_in, new_set_aside_folder
from headrace.run.saving.scores import env_differences

log = logging.getLogger("headrace")


class BestPolicy:
    """Tracks a run's best evaluation return, also across a resume, and saves the policy that achieved it."""

    def __init__(self, directory: RunDirectory, layout: WeightLayout) -> None:
        self._directory = directory
        self._run = directory.path
        self._layout = layout
        saved = best_policies_in(self._run)
        self._best = _readable_manifest(saved[-1]) if saved else None

    def offer(self, policy: PolicySnapshot, manifest: Manifest) -> None:
        """Saves the policy if the evaluation return in the manifest's result is the best so far.

        On a tie the later policy wins, since it has trained for longer. A policy that was evaluated in another env is
        no rival, and is set aside. If remote storage fails for good, the policy is kept locally and the run ends.
        """
        score = manifest.result[result_keys.EVALUATION_RETURN]
        if score is None or score < self._score_to_beat(manifest):
            return
        try:
            superseded = best_policies_in(self._run)
            self._write(self._run, policy, manifest, score)
        except StorageError:
            self._write(self._directory.unsent_folder(), policy, manifest, score)
            raise
        except (RunError, OSError) as error:
            log.warning(f"The best policy so far was not kept: {error}")
            return
        try:
            for path in superseded:
                self._retire(path, manifest)
        except (StorageError, OSError) as error:
            log.warning(f"An earlier best policy stays beside the new one: {error}")

    def _write(self, run: Path, policy: PolicySnapshot, manifest: Manifest, score: float) -> None:
        # Readers take the last in `best/`. The iteration alone would not do, as a run can go back to a checkpoint.
        path = next_checkpoint_path(run / BEST, checkpoint_name(manifest.iteration))
        with writing_checkpoint(path, manifest) as draft:
            draft.manifest.score = score
            draft.files.write_arrays(POLICY, self._unflatten(policy.weights.vector))
            if policy.normaliser is not None:
                draft.files.write_arrays(NORMALISER, {"normaliser": policy.normaliser})
        self._best = draft.manifest

    def _score_to_beat(self, manifest: Manifest) -> float:
        """Returns the best evaluation return so far in the manifest's env."""
        best = self._best
        if best is None or best.score is None or env_differences(best, manifest):
            return -math.inf
        return best.score

    def _retire(self, path: Path, successor: Manifest) -> None:
        """Deletes a policy that was beaten, or moves it to `set_aside/` if its score is from another env."""
        manifest = _readable_manifest(path)
        changed_keys = env_differences(manifest, successor) if manifest else []
        if not changed_keys:
            remove_checkpoint(path)
            return
        folder = new_set_aside_folder(self._run) / BEST
        move_checkpoint(path, folder / path.name)
        log.warning(
            f"Notice: the best policy so far was scored with another {' and '.join(changed_keys)}. "
            f"It has moved to {folder}, and {BEST}/ starts afresh."
        )

    def _unflatten(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Splits a flat vector of weights into the network's named arrays."""
        parts = split_vector(vector, [shape for _, shape, _ in self._layout])
        return {name: part.astype(dtype) for (name, _, dtype), part in zip(self._layout, parts, strict=True)}


def _readable_manifest(path: Path) -> Manifest | None:
    """Returns a saved policy's manifest, or None if it is damaged."""
    try:
        return open_checkpoint(path).manifest
    except InputError:
        return None
