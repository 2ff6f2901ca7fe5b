"""Writes a recipe as the config keys of an algorithm, around the keys that the user has set."""

from typing import Any

from headrace.configs.networks.shapes import ENCODER_KEYS
from headrace.configs.recipes import sizing
from headrace.configs.recipes.catalog import Recipe, is_screen
from headrace.configs.recipes.facts import EnvFacts
from headrace.configs.recipes.memory import memory_keys
from headrace.configs.schema.algorithms import DDPGSettings, DQNSettings, QSettings, SACSettings
from headrace.configs.schema.common import Settings

_EXPLORING_SHARE = 0.1  # Epsilon, or the noise of DDPG, falls over this part of the budget.
_FINAL_LR_SHARE = 0.1  # The learning rate falls to this part of itself, which steadies the last policy.
_MAX_REPLAY_BYTES = 2 * 10**9
_SCREEN_STACK = 4
_PACE_KEYS = ("training_intensity", "train_batch_size", "n_step", "num_env_runners", "num_envs_per_env_runner")

Keys = dict[str, Any]  # Values by dotted key.


def config_keys(recipe: Recipe, facts: EnvFacts, own: Settings, steps: int) -> Keys:
    """Returns the recipe's keys for a run of `steps` env steps. `own` holds the user's keys, which will win.

    Keys that depend on others follow the user's values: the replay ratio the batch size, and the target period both.
    """
    given = own.model_fields_set
    for_memory = memory_keys(recipe, facts, own) if own.is_recurrent else {}
    batch_size = for_memory.pop("train_batch_size", recipe.batch_size)
    if "train_batch_size" in given:
        batch_size = own.train_batch_size
    warm_up = min(recipe.warm_up_steps, steps // 10)
    if "num_steps_sampled_before_learning_starts" in given:
        warm_up = own.num_steps_sampled_before_learning_starts

    keys = sizing.sampling_keys(recipe, facts, needs_ray=own.ape_x)
    keys |= _observation_keys(facts) | for_memory
    keys |= {"gamma": recipe.gamma, "n_step": recipe.n_step, "train_batch_size": batch_size}
    if "rollout_fragment_length" not in given:  # That is RLlib's other way to set the replay ratio.
        keys["training_intensity"] = batch_size / recipe.steps_per_update
    paced = own.model_copy(update={key: keys[key] for key in _PACE_KEYS if key in keys and key not in given})
    keys["num_steps_sampled_before_learning_starts"] = warm_up
    keys |= _replay_keys(recipe, facts, own, max(steps * facts.specs.streams_per_env, batch_size))

    lr = [[0, recipe.lr], [steps, round(_FINAL_LR_SHARE * recipe.lr, 12)]]
    exploring_steps = max(1, round(_EXPLORING_SHARE * steps))
    if isinstance(own, QSettings):
        per_update = batch_size if own.ape_x else 1 / paced.updates_per_env_step  # Ape-X counts transitions.
        keys["target_network_update_freq"] = max(1, round(recipe.updates_per_target_sync * per_update))
        keys |= _q_learning_keys(recipe, facts, own, lr, warm_up + exploring_steps)
    elif isinstance(own, SACSettings | DDPGSettings):
        keys |= _actor_critic_keys(recipe, facts, own, lr, warm_up)
    if isinstance(own, DDPGSettings):
        keys["exploration_config.scale_timesteps"] = exploring_steps
    return keys | sizing.evaluation_keys(steps, facts, counts_steps=own.evaluation_duration_unit == "timesteps")


def _observation_keys(facts: EnvFacts) -> Keys:
    """Returns the keys that shape what the policy sees. Observations are normalised, since their units are unknown."""
    leaves = [leaf for index, leaf in enumerate(facts.specs.leaves) if index != facts.specs.mask]
    keys: Keys = {}
    if horizon := sizing.horizon_for(facts):
        keys["horizon"] = horizon
    if any(not leaf.classes and leaf.dtype != "bool" for leaf in leaves):
        keys["observation_filter"] = "MeanStdFilter"
    if any(leaf.holds_pixels and leaf.dtype != "bool" for leaf in leaves):
        keys["filter_pixels"] = True
    if any(map(is_screen, leaves)) and not facts.is_atari and not _has_own_stack(facts):
        keys["frame_stack"] = _SCREEN_STACK  # One picture does not show how things move.
    return keys


def _has_own_stack(facts: EnvFacts) -> bool:
    """Returns whether a screen has more planes than one colour picture, as it does under a wrapper that stacks."""
    for leaf in filter(is_screen, facts.specs.leaves):
        planes = [size for axis, size in enumerate(leaf.shape) if axis not in (leaf.image_axes or ())]
        if planes not in ([], [1], [3]):
            return True
    return False


def _replay_keys(recipe: Recipe, facts: EnvFacts, own: Settings, steps: int) -> Keys:
    step_bytes = facts.specs.record.itemsize
    if own.hindsight:  # A goal is at most half of an observation, which holds two.
        step_bytes += own.hindsight.n_sampled_goal * step_bytes // 2
    fitting = _MAX_REPLAY_BYTES // step_bytes
    keys: Keys = {"replay_buffer_config.capacity": min(recipe.capacity, steps, fitting)}
    if not own.ape_x:
        prioritized = recipe.prioritized and own.run != "SimpleQ"
        keys["replay_buffer_config.type"] = "PrioritizedEpisodeReplayBuffer" if prioritized else "EpisodeReplayBuffer"
    return keys


def _q_learning_keys(recipe: Recipe, facts: EnvFacts, own: QSettings, lr: Any, exploring_steps: int) -> Keys:
    keys: Keys = {"lr": lr, "adam_epsilon": recipe.adam_epsilon}
    keys["epsilon"] = [[0, 1.0], [exploring_steps, recipe.final_epsilon]]
    keys["td_error_loss_fn"] = "mse"  # The Huber loss would undervalue a rare, large reward, such as a goal's.
    if not _has_only_images(facts):
        keys |= {"model.fcnet_hiddens": list(recipe.widths), "model.fcnet_activation": "relu"}
    if isinstance(own, DQNSettings):
        keys["hiddens"] = []
        if not recipe.widths:
            keys |= {"dueling": False, "double_q": False}
    return keys


def _actor_critic_keys(recipe: Recipe, facts: EnvFacts, own: SACSettings | DDPGSettings, lr: Any, warm_up: int) -> Keys:
    widths = list(recipe.widths)
    keys: Keys = {"actor_lr": lr, "critic_lr": lr, "exploration_config.random_timesteps": warm_up}
    if isinstance(own, DDPGSettings):
        keys |= {"actor_hiddens": widths, "critic_hiddens": widths}
    else:
        keys |= {"alpha_lr": recipe.lr, "q_model_config.fcnet_hiddens": widths}
        if not _has_only_images(facts):
            keys["policy_model_config.fcnet_hiddens"] = widths
    if any(map(is_screen, facts.specs.leaves)):
        if not own.is_recurrent:
            keys["augmentation"] = "random_shift"
        actor_keys = own.policy_model_config.model_fields_set if isinstance(own, SACSettings) else set()
        if own.actor_obs_keys == own.critic_obs_keys and actor_keys.isdisjoint(ENCODER_KEYS):
            keys["model.share_encoder"] = True
    return keys


def _has_only_images(facts: EnvFacts) -> bool:
    return all(leaf.image_axes for leaf in facts.specs.leaves)
