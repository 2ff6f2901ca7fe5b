"""Loads a trained policy from a checkpoint. Acting with it needs neither Ray nor the env."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, overload

import flax.linen as nn
import numpy as np

from headrace.actors.memory import split_output
from headrace.actors.policy.arguments import Episode, read_action, read_batch
from headrace.actors.policy.episode_memory import EpisodeMemory
from headrace.actors.policy.inference import Inference
from headrace.actors.policy.queries import Arrays, PolicyQueries
from headrace.checkpoint import exact_values, supplied
from headrace.checkpoint.store import LEARNER, POLICY, Checkpoint, read_from
from headrace.configs.networks.obs_keys import seen_leaves
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.common import Settings
from headrace.core import imports
from headrace.core.checked_files import Damaged
from headrace.core.naming import Named, is_lost
from headrace.core.paths import Location
from headrace.errors import InputError

log = logging.getLogger("headrace")


class Policy:
    """Gives actions and Q-values, with the frame stack, the memory and the filter that it was trained with.

    Observations and actions have the form that the env uses. Get a policy from `load_policy`.
    """

    def __init__(self, queries: PolicyQueries) -> None:
        settings, specs = queries.settings, queries.specs
        self._queries = queries
        self._specs = specs
        self._frame_stack = settings.frame_stack
        self._actor_leaves = settings.policy_leaves(specs)
        critic_leaves = set(seen_leaves(specs, getattr(settings, "critic_obs_keys", None)))
        if specs.mask is not None:
            critic_leaves.add(specs.mask)
        self._episode = Episode(specs, settings.frame_stack, self._actor_leaves, critic_leaves)
        self._memory = EpisodeMemory(queries) if specs.memory else None
        self._rng = np.random.default_rng()
        self._has_noted_first_steps = False

    def reset(self, seed: int | None = None) -> None:
        """Clears the frame stack and the memory. Call it before each episode. A seed makes later samples repeat."""
        self._episode.reset()
        if self._memory:
            self._memory.reset()
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(self, obs: Any, explore: bool = False, *, prev_action: Any = None, prev_reward: float | None = None) -> Any:
        """Returns the greedy action for one observation, or with `explore` a sample, if the policy is stochastic.

        The observation may lack the parts that `actor_obs_keys` leaves out. The last two arguments are what led to it,
        for a recurrent policy that takes them. `prev_action` is needed only if it is not the one that `act` returned.
        """
        spec = self._specs.action
        if self._memory:
            previous = self._memory.previous_inputs(prev_action, prev_reward)
            actions = self._memory.act(self._episode.add(obs), previous, self._next_key() if explore else None)
        else:
            stack = self._episode.add(obs)
            actions = self._queries.actions(stack, self._next_key()) if explore else self._queries.inference.act(stack)
        return spec.one_by_one(spec.to_env(actions))[0]

    def act_batch(self, observations: Any, explore: bool = False) -> np.ndarray:
        """Returns an action for each of the observations, which have a leading batch axis or are a list.

        It neither reads nor changes the frame stack and the memory of `act`. With `frame_stack`, give [batch, stack,
        ...], oldest frame first. An observation without that axis is taken for the first of an episode.
        """
        batch = read_batch(self._specs, self._frame_stack, self._actor_leaves, observations)
        key = self._next_key() if explore else None
        if self._memory:
            self._note_first_steps("memory", "call act, with one policy for each episode")
            output = self._queries.actions([*batch.stacks, self._memory.first_carries(len(batch.stacks[0]))], key)
            actions, _ = split_output(output, self._specs.action)
            return self._specs.action.to_env(actions)
        if batch.repeats_frames:
            remedy = f"give it stacks of shape [batch, {self._frame_stack}, ...], oldest frame first"
            self._note_first_steps("frame stack", remedy)
        return self._specs.action.to_env(self._queries.actions(batch.stacks, key))

    @overload
    def q_values(
        self, obs: Any, action: None = None, *, prev_action: Any = None, prev_reward: float | None = None
    ) -> np.ndarray: ...

    @overload
    def q_values(
        self,
        obs: Any,
        action: np.ndarray | float | Sequence[Any],
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
    ) -> float: ...

    def q_values(
        self, obs: Any, action: Any = None, *, prev_action: Any = None, prev_reward: float | None = None
    ) -> np.ndarray | float:
        """Returns the Q-value of an action, or without one an array with the Q-value of each discrete action.

        An action that the observation's mask forbids has the value -inf. The frame stack and the memory do not change,
        so this can be called before or after `act(obs)`. The last two arguments are as for that.
        """
        self._queries.check_has_values()
        spec = self._specs.action
        if action is None and not spec.discrete:
            raise InputError("continuous actions have no list of Q-values. Name one, as in q_values(obs, action).")
        actions = None if action is None else read_action(spec, action)
        stack = self._episode.for_critics(obs)
        if self._memory:
            is_last = self._episode.was_added(obs)
            previous = None if is_last else self._memory.previous_inputs(prev_action, prev_reward)
            stack = [*stack, self._memory.value_carry(previous)]
        if not spec.discrete:
            return float(self._queries.values(stack, actions)[0])
        values = self._queries.values(stack, None)[0]
        return values if actions is None else float(values[actions[0]])

    def get_weights(self) -> dict[str, np.ndarray]:
        """Returns a copy of each of the policy's arrays, under the name that it has in `policy.safetensors`."""
        return {name: array.copy() for name, array in sorted(self._queries.arrays.items())}

    def _note_first_steps(self, what: str, remedy: str) -> None:
        """Says, once, that `act_batch` takes each observation for the start of an episode."""
        if not self._has_noted_first_steps:
            self._has_noted_first_steps = True
            log.warning(
                f"Notice: act_batch keeps no {what}, so it takes each observation for the first of an episode. "
                f"For later steps, {remedy}."
            )

    def _next_key(self) -> np.ndarray:
        return self._rng.integers(1 << 32, size=2, dtype=np.uint32)


def load_policy(run: Location, trust_code: bool = True, **code: Any) -> Policy:
    """Loads the policy in a checkpoint directory, or in a run directory's newest checkpoint.

    A checkpoint of the user's own algorithm or network imports and runs that code. With `trust_code=False` such a
    checkpoint is refused, and nothing that it names is imported.

    `code` supplies what the checkpoint cannot name or keep, as in `algorithm=MyAlgorithm` or
    `model={"custom_model": MyNetwork}`.
    """

    def load(checkpoint: Checkpoint) -> Policy:
        settings = settings_of(checkpoint, trust_code, code)
        _check_custom_models(checkpoint, settings)
        queries = PolicyQueries(settings, checkpoint.specs)
        # The critics are read now, since a run that is still going may soon remove this checkpoint.
        queries.load(checkpoint.files.read_arrays(POLICY), checkpoint.normaliser(), partial(_read_learner, checkpoint))
        return Policy(queries)

    return read_from(run, load)


def _read_learner(checkpoint: Checkpoint) -> Arrays:
    """Returns the learner's state, or raises an `InputError` that says where else to find the critics."""
    remedy = "For Q-values, load the run directory or one of its full checkpoints."
    if not checkpoint.resumable:
        raise InputError(f"{checkpoint.path}: is only a policy, without the critics or a reward scale. {remedy}")
    try:
        return checkpoint.files.read_arrays(LEARNER)
    except Damaged as error:
        raise InputError(f"{error} That file holds the critics. {remedy}") from None


def settings_of(checkpoint: Checkpoint, trust_code: bool, code: Mapping[str, Any] | None = None) -> Settings:
    """Returns a checkpoint's settings, with the arguments for the user's code as they were in training.

    `code` is as for `load_policy`. It comes from the caller, and so is always trusted.
    """
    given = supplied.supplied_values(checkpoint, code or {})
    checkpoint = supplied.with_values(checkpoint, given)
    manifest = checkpoint.manifest
    if not trust_code and manifest.run not in ALGORITHMS and "run" not in given:
        raise untrusted_code(checkpoint, "run", manifest.run)
    if is_lost(manifest.run):
        raise InputError(f"{checkpoint.path}: run: {imports.lost(manifest.run)} {supplied.how_to_supply('run')}")
    settings = exact_values.restore_arguments(checkpoint.settings, manifest.exact_values)
    for key, import_path in settings.custom_models.items():
        if not trust_code and key not in given:
            raise untrusted_code(checkpoint, key, import_path)
    return settings


def untrusted_code(checkpoint: Checkpoint, key: str, name: str, remedy: str = "") -> InputError:
    """Returns the error for a checkpoint that cannot be used without importing what it names."""
    problem = f"{name} is code that the checkpoint names, which trust_code=False and --no-code do not import."
    return InputError(f"{checkpoint.path}: {key}: {problem}{remedy}")


def inference_of(checkpoint: Checkpoint, settings: Settings) -> Inference:
    """Builds a checkpoint's network from the settings that `settings_of` returned, and loads its weights."""
    _check_custom_models(checkpoint, settings)
    inference = Inference(settings, checkpoint.specs)
    inference.load_arrays(checkpoint.files.read_arrays(POLICY))
    inference.load_normaliser(checkpoint.normaliser())
    return inference


def _check_custom_models(checkpoint: Checkpoint, settings: Settings) -> None:
    for key, path in settings.custom_models.items():
        _check_custom_model(checkpoint, settings, key, path)


def _check_custom_model(checkpoint: Checkpoint, settings: Settings, key: str, path: str) -> None:
    """Raises `InputError` unless the user's network can be imported, and the checkpoint has all its arguments."""
    if not isinstance(path, Named):
        imports.look_in(checkpoint.manifest.source_directory)
    try:
        imports.find_constructor(path, lambda kind: issubclass(kind, nn.Module), "a Flax module")
    except imports.NotFound as error:
        raise InputError(f"{checkpoint.path}: {key}: {error} {supplied.how_to_supply(key)}") from None
    section = getattr(settings, key.partition(".")[0])
    unstored = ", ".join(exact_values.unstored_in(section.custom_model_config))
    if unstored:
        problem = f"the checkpoint could not keep {unstored}."
        raise InputError(f"{checkpoint.path}: {key}_config: {problem} {supplied.how_to_supply(f'{key}_config')}")
