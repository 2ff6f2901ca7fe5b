"""Summarises a dataset: its episodes, their returns and endings, and its spaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.core.specs import ActionSpec, LeafSpec, Specs
from headrace.data.reading import Census, Ending

_MAX_LISTED_BOUNDS = 8


@dataclass(frozen=True)
class Summary:
    """Says what was found in the data. `terminated`, `truncated` and `unfinished` count episodes."""

    files: int
    lengths: np.ndarray  # the transitions of each episode
    returns: np.ndarray  # the undiscounted sum of the rewards of each episode's transitions
    terminated: int
    truncated: int
    unfinished: int
    specs: Specs
    notes: tuple[str, ...]  # whole sentences about what the user may not expect

    @classmethod
    def of(cls, census: Census, files: int, specs: Specs, notes: tuple[str, ...]) -> "Summary":
        counts = np.bincount(census.endings, minlength=len(Ending)).tolist()
        return cls(
            files=files,
            lengths=census.lengths,
            returns=census.returns,
            terminated=counts[Ending.TERMINATED],
            truncated=counts[Ending.TRUNCATED],
            unfinished=counts[Ending.UNFINISHED],
            specs=specs,
            notes=notes,
        )

    @property
    def episodes(self) -> int:
        return len(self.lengths)

    @property
    def transitions(self) -> int:
        return int(self.lengths.sum())

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    def to_json(self) -> dict[str, Any]:
        """Returns the summary as plain values, which `headrace check --json` prints."""
        return {
            "files": self.files,
            "episodes": self.episodes,
            "transitions": self.transitions,
            "episode_len_min": int(self.lengths.min()),
            "episode_len_max": int(self.lengths.max()),
            "episode_return_mean": self.mean_return,
            "episode_return_min": float(self.returns.min()),
            "episode_return_max": float(self.returns.max()),
            "terminated": self.terminated,
            "truncated": self.truncated,
            "unfinished": self.unfinished,
            "observation_space": "; ".join(map(_leaf_in_words, self.specs.leaves)),
            "action_space": _action_in_words(self.specs.action),
        }


def summary_facts(summary: dict[str, Any]) -> dict[str, str]:
    """Returns the lines that `headrace check` prints for the output of `Summary.to_json`, by their labels."""
    lengths = sorted({summary["episode_len_min"], summary["episode_len_max"]})
    returns = [f"{summary[f'episode_return_{figure}']:.6g}" for figure in ("mean", "min", "max")]
    return {
        "data": (
            f"{counted(summary['transitions'], 'transition')} in {counted(summary['episodes'], 'episode')} of length "
            f"{' to '.join(f'{length:,}' for length in lengths)}, from {counted(summary['files'], 'file')}"
        ),
        "returns": "{} on average, from {} to {}".format(*returns),
        "episode ends": ", ".join(f"{summary[end]:,} {end}" for end in ("terminated", "truncated", "unfinished")),
        "observations": summary["observation_space"],
        "actions": summary["action_space"],
    }


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 file" or "1,200 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _leaf_in_words(leaf: LeafSpec) -> str:
    space = _discrete_in_words(leaf) if leaf.classes else f"Box(shape={leaf.shape}, {leaf.dtype})"
    return f"{leaf.name} is {space}" if leaf.path else space


def _action_in_words(action: ActionSpec) -> str:
    if action.discrete:
        return _discrete_in_words(action)
    return f"Box({_bounds_in_words(action.low)}, {_bounds_in_words(action.high)}, shape={action.shape})"


def _discrete_in_words(spec: LeafSpec | ActionSpec) -> str:
    if spec.shape:
        start = f", start={list(spec.starts)}" if any(spec.starts) else ""
        return f"MultiDiscrete({list(spec.classes)}{start})"
    start = f", start={spec.starts[0]}" if spec.starts[0] else ""
    return f"Discrete({spec.classes[0]}{start})"


def _bounds_in_words(bounds: tuple[float, ...]) -> str:
    if len(set(bounds)) == 1:
        return f"{bounds[0]:.6g}"
    more = ", ..." if len(bounds) > _MAX_LISTED_BOUNDS else ""
    return f"[{', '.join(f'{bound:.6g}' for bound in bounds[:_MAX_LISTED_BOUNDS])}{more}]"
