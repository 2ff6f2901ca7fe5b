"""Adapts a recipe to a recurrent policy, whose updates are dearer, and whose batches are sequences."""

from dataclasses import replace
from typing import Any

from headrace.configs.recipes.catalog import Recipe, is_screen
from headrace.configs.recipes.facts import EnvFacts
from headrace.configs.schema.algorithms import ActorCriticSettings, QSettings, SACSettings
from headrace.configs.schema.algorithms.r2d2 import R2D2Settings
from headrace.configs.schema.common import Settings

_LONGEST_WHOLE_EPISODE = 64  # A sequence covers an episode of up to this many steps, and needs no burn-in.
_SHORTEST_SEQUENCE = 8
_SEQUENCE_LENGTH = 32
_BURN_IN = 8
_FEWEST_SEQUENCES = 8
_LSTM_SIZE = 64
_LSTM_SIZE_FOR_SCREENS = 256


def for_memory(recipe: Recipe, facts: EnvFacts) -> Recipe:
    """Returns the recipe with the pace and the sizes that suit sequences. Its `batch_size` counts their steps."""
    recipe = replace(recipe, name=f"recurrent {recipe.name}")
    if any(map(is_screen, facts.specs.leaves)):
        return replace(recipe, steps_per_update=32, update_s=0.1, batch_size=256)
    recipe = replace(recipe, lr=2e-3, n_step=3, gamma=min(recipe.gamma, 0.97))
    if facts.specs.action.discrete:
        steps = min(recipe.steps, 150_000)
        return replace(recipe, steps=steps, steps_per_update=16, update_s=6e-3, batch_size=512, widths=(64,))
    widths = tuple(width // 2 for width in recipe.widths)
    return replace(recipe, steps_per_update=4, update_s=1e-2, batch_size=256, widths=widths)


def memory_keys(recipe: Recipe, facts: EnvFacts, own: Settings) -> dict[str, Any]:
    """Returns the keys of the LSTM and of its sequences, and the `train_batch_size` that follows from them."""
    episode_steps = own.horizon or facts.measured.time_limit or facts.measured.longest_episode
    length, burn_in = _SEQUENCE_LENGTH, _BURN_IN
    if 0 < episode_steps <= _LONGEST_WHOLE_EPISODE:
        length, burn_in = max(episode_steps, _SHORTEST_SEQUENCE), 0
    if "burn_in_len" in own.model_fields_set or "replay_burn_in" in own.replay_buffer_config.model_fields_set:
        burn_in = own.burn_in

    keys: dict[str, Any] = {"model.max_seq_len": length + own.burn_in_len, "model.lstm_use_prev_action": True}
    if "max_seq_len" in own.model.model_fields_set:
        length = max(1, own.sequence_length)
    if not own.burn_in_len:
        keys["replay_buffer_config.replay_burn_in"] = burn_in
    sequences = max(_FEWEST_SEQUENCES, recipe.batch_size // length)
    keys["train_batch_size"] = sequences * (burn_in + length) if isinstance(own, R2D2Settings) else sequences

    if own.custom_models:  # The user's own cell may take no further input, and has a size of its own.
        del keys["model.lstm_use_prev_action"]
    else:
        has_screen = any(map(is_screen, facts.specs.leaves))
        keys["model.lstm_cell_size"] = _LSTM_SIZE_FOR_SCREENS if has_screen else _LSTM_SIZE
    if isinstance(own, QSettings):
        # What is remembered often changes a return by little, which small rewards would leave below Adam's noise.
        keys |= {"zero_init_states": False, "scale_rewards": True}
    if isinstance(own, ActorCriticSettings):
        keys["tau"] = 0.02  # There are fewer updates for the targets to follow in.
    if isinstance(own, SACSettings):
        keys["initial_alpha"] = 0.2
    return keys
