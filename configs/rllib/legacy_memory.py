"""Reads RLlib's keys for recurrent policies that the schema lacks, because their values follow from other keys."""

from headrace.configs.loading.entries import Entries
from headrace.configs.rllib.known_keys import UNSET
from headrace.configs.schema.common import Settings

_USE_LSTM = "model.use_lstm"
_BOTH_INPUTS = "model.lstm_use_prev_action_reward"
_STORAGE_UNIT = "replay_buffer_config.storage_unit"
_SEQUENCE_LENGTHS = ("replay_sequence_length", "replay_buffer_config.replay_sequence_length")
# `rewrite` reads these keys, which are not in the schema.
KEYS = (_BOTH_INPUTS, _STORAGE_UNIT, *_SEQUENCE_LENGTHS)
# A null means the default. Without an LSTM, so does -1, with which RLlib marks a key as unset.
_MAY_BE_UNSET = """
    model.max_seq_len model.lstm_cell_size model.lstm_use_prev_action model.lstm_use_prev_reward
    burn_in_len zero_init_states replay_buffer_config.replay_burn_in"""


def rewrite(entries: Entries, kind: type[Settings]) -> None:
    """Removes those keys, and reports one whose value is not the one that follows."""
    is_recurrent = kind.model_fields["model"].default.use_lstm
    if use_lstm := entries.take(_USE_LSTM, bool):
        entries.put(_USE_LSTM, use_lstm)
        is_recurrent = use_lstm.value
    for key in _MAY_BE_UNSET.split():
        entry = entries.get(key)
        if entry and (entry.value is None or (entry.value == UNSET and not is_recurrent)):
            entries.take(key)
    if (both := entries.take(_BOTH_INPUTS, bool)) and both.value:
        entries.rename(both, "model.lstm_use_prev_action", True)
        entries.rename(both, "model.lstm_use_prev_reward", True)

    if unit := entries.take(_STORAGE_UNIT):
        if unit.value not in ("timesteps", "sequences") or (unit.value == "sequences" and not is_recurrent):
            remedy = "Replay holds single transitions, or sequences with model.use_lstm."
            entries.diagnostics.problem(unit.origin, f"{unit.value!r} is not supported. {remedy}")
        elif is_recurrent and unit.value == "timesteps":
            entries.diagnostics.notice(unit.origin, "has no effect: with model.use_lstm, replay holds sequences.")
    for key in _SEQUENCE_LENGTHS:
        length = entries.take(key)
        if not length or length.value in (UNSET, 0, 1):
            continue
        if is_recurrent:
            entries.diagnostics.notice(length.origin, "has no effect: model.max_seq_len and the burn-in decide it.")
        else:
            remedy = "Replay holds single transitions, unless model.use_lstm is set."
            entries.diagnostics.problem(length.origin, f"{length.value!r} is not supported. {remedy}")
