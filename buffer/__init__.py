"""Replay: storage, sampling and the rate limiter. `ReplayBuffer` is usable alone, without Ray."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.buffer.replay_buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `layout` and `limiter` import without Numba.
    if name == "ReplayBuffer":
        from headrace.buffer.replay_buffer import ReplayBuffer

        return ReplayBuffer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
