"""Values that would spoil the replay, found before they leave the runner."""

import numpy as np

from headrace.errors import RunError
from headrace.specs import Specs


def check_records(records: np.ndarray, envs: np.ndarray, specs: Specs, env_name: str) -> None:
    def refuse(good: np.ndarray, what: str) -> None:
        if not good.all():
            raise RunError(f"{env_name} (vector_index {envs[np.argwhere(~good)[0, 0]]}) gave {what}.")

    refuse(np.isfinite(records["reward"]), "a NaN or an infinity in a reward")
    for field, leaf in zip(specs.obs_fields, specs.leaves, strict=True):
        values = records[field]
        if values.dtype.kind == "f":
            refuse(np.isfinite(values), f"a NaN or an infinity in {leaf.name}")
        elif leaf.classes:
            category = values.reshape(-1, len(leaf.classes)).astype(np.int64) - leaf.starts
            refuse((category >= 0) & (category < leaf.classes), f"a value outside its space in {leaf.name}")
