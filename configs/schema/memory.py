"""States the rules for the keys of a recurrent policy, and turns those keys into a `MemorySpec`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from headrace.configs.schema.rules import Conflict, Inactive, under

if TYPE_CHECKING:
    from headrace.configs.schema.common import Settings
    from headrace.core.specs import Specs

MAX_SEQUENCE_LENGTH = 255  # A row of the replay keeps its number of steps in one byte.
_USE_LSTM = "model.use_lstm"
_REPLAY_BURN_IN = "replay_buffer_config.replay_burn_in"


def conflicts(settings: "Settings") -> Iterator[Conflict]:
    """Yields the keys that contradict `model.use_lstm`."""
    if not settings.is_recurrent:
        return
    if settings.why_no_memory:
        yield Conflict(_USE_LSTM, f"does not work with {settings.run}, {settings.why_no_memory}.")
        return
    max_seq_len = settings.model.max_seq_len
    if settings.burn_in_len and settings.replay_buffer_config.replay_burn_in:
        yield Conflict(f"burn_in_len {_REPLAY_BURN_IN}", f"burn_in_len and {_REPLAY_BURN_IN} are both set. Keep one.")
    elif settings.burn_in_len >= max_seq_len:
        yield Conflict(
            "burn_in_len",
            f"is a part of model.max_seq_len ({max_seq_len}), so it must be below that. {_REPLAY_BURN_IN} is added "
            "to it instead.",
        )
    if settings.sequence_length > MAX_SEQUENCE_LENGTH:
        yield Conflict(
            "model.max_seq_len",
            f"gives {settings.sequence_length} steps to learn from in a sequence, and the most is "
            f"{MAX_SEQUENCE_LENGTH}. Lower it.",
        )
    if settings.demonstrations.source:
        yield Conflict("demonstrations.source", f"does not work with {_USE_LSTM}. frame_stack gives memory too.")
    if settings.hindsight:
        yield Conflict("hindsight", f"relabels single transitions, and so does not work with {_USE_LSTM}.")
    if settings.augmentation:
        yield Conflict("augmentation", f"changes single transitions, and so does not work with {_USE_LSTM}.")
    if settings.replay_buffer_config.worker_side_prioritization:
        yield Conflict(
            f"replay_buffer_config.worker_side_prioritization {_USE_LSTM}",
            f"replay_buffer_config.worker_side_prioritization does not work with {_USE_LSTM}. Set it to false.",
        )


def inactive_keys(settings: "Settings") -> Iterator[Inactive]:
    """Yields the keys of a recurrent policy that have no effect."""
    if not settings.is_recurrent:
        in_model = under("model", "lstm_cell_size max_seq_len lstm_use_prev_action lstm_use_prev_reward")
        yield Inactive(f"{in_model} burn_in_len zero_init_states {_REPLAY_BURN_IN}", f"without {_USE_LSTM}")


def with_memory(specs: "Specs", settings: "Settings") -> "Specs":
    """Returns the specs with the memory that the settings ask for. They keep a state's size that they know already."""
    from headrace.core.memory import MemorySpec  # It imports NumPy, which loading a config does without.

    if not settings.is_recurrent:
        return specs
    model = settings.model
    state_size = 2 * model.lstm_cell_size  # An LSTM carries its cell and its output.
    if settings.own_code:
        state_size = specs.memory.state_size if specs.memory else 0
    memory = MemorySpec(
        lstm_size=model.lstm_cell_size,
        state_size=state_size,
        takes_action=model.lstm_use_prev_action,
        takes_reward=model.lstm_use_prev_reward,
        length=settings.sequence_length,
        burn_in=settings.burn_in,
        stores_state=not settings.zero_init_states,
    )
    return replace(specs, memory=memory)
