"""Writes a run's policy as an ONNX file, or its replay as an `.npz` file."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.buffer.episodes import write_npz
from headrace.checkpoint.store import Checkpoint, read_from
from headrace.configs.schema.common import Settings
from headrace.core import imports
from headrace.core.paths import Location, output_file
from headrace.core.specs import Specs
from headrace.data.recordings import replay_arrays
from headrace.errors import InputError

if TYPE_CHECKING:
    from headrace.actors.policy.inference import Inference


def export(run: Location, output: Location, trust_code: bool = True, **code: Any) -> str:
    """Writes the policy as `.onnx` or the replay as `.npz`, and returns a line about the file.

    `trust_code` and `code` are as for `load_policy`. The replay needs no code.
    """
    with output_file(output, "--output", (".onnx", ".npz")) as draft:
        if draft.suffix.lower() == ".npz":
            if code:
                raise InputError(f"{', '.join(code)}: has no effect on the replay. Leave it out, or export to .onnx.")
            return _export_replay(run, draft)
        return _export_policy(run, draft, trust_code, code)


def _export_replay(run: Location, path: Path) -> str:
    """Writes the replay's episodes, and returns a line that counts them."""
    arrays = read_from(run, replay_arrays)
    write_npz(path, arrays)
    return f"{np.count_nonzero(arrays['sampled']):,} transitions in {len(arrays['episode_lengths']):,} episodes"


def _export_policy(run: Location, path: Path, trust_code: bool, code: dict[str, Any]) -> str:
    """Writes the ONNX model, and returns a line that lists its inputs and its output."""
    from headrace.policy import inference_of, settings_of

    def load(checkpoint: Checkpoint) -> tuple["Inference", Specs, Settings]:
        settings = settings_of(checkpoint, trust_code, code)
        return inference_of(checkpoint, settings), checkpoint.specs, settings

    inference, specs, settings = read_from(run, load)
    onnx: Any = imports.import_extra("onnx", "headrace export", "onnx")
    for module in ("jax2onnx", "onnxruntime"):
        imports.import_extra(module, "headrace export", "onnx")
    from headrace.tools.onnx_policy import checked_model

    model = checked_model(inference, specs, settings)
    path.write_bytes(model.SerializeToString())
    inputs = ", ".join(map(onnx.helper.printable_value_info, model.graph.input))
    outputs = ", ".join(map(onnx.helper.printable_value_info, model.graph.output))
    return f"{inputs} -> {outputs}".replace("%", "")  # ONNX prints a % before each name.
