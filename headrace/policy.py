"""A trained policy, loaded from a checkpoint. It needs neither Ray nor the env."""

from typing import Any

from headrace import imports
from headrace.actors.frames import FrameStack, read_leaf
from headrace.checkpoint import POLICY, Checkpoint, read_from
from headrace.configs.schema import Settings
from headrace.errors import InputError
from headrace.learner.inference import Inference
from headrace.places import Location
from headrace.specs import Specs


class Policy:
    """Made by `load_policy`."""

    def __init__(self, inference: Inference, settings: Settings, specs: Specs) -> None:
        self._inference, self._specs = inference, specs
        self._frames = FrameStack(specs.leaves, 1, settings.frame_stack)
        self._in_episode = False

    def reset(self) -> None:
        """Call at each episode's start: it clears the frame stack."""
        self._in_episode = False

    def act(self, obs: Any) -> Any:
        """The greedy action for one observation, both as the env has them."""
        leaves = [read_leaf(leaf, obs)[None] for leaf in self._specs.leaves]
        (self._frames.push if self._in_episode else self._frames.start)(slice(None), leaves)
        self._in_episode = True
        spec = self._specs.action
        actions = spec.to_env(self._inference.act(self._frames.arrays))
        return spec.one_by_one(actions)[0]


def load_policy(run: Location) -> Policy:
    """The policy in a checkpoint directory, or in a run directory's newest checkpoint."""
    return read_from(run, lambda saved: Policy(inference_of(saved), saved.settings, saved.specs))


def inference_of(checkpoint: Checkpoint) -> Inference:
    settings = checkpoint.settings
    if settings.custom_models:
        imports.look_in(checkpoint.manifest["source_directory"])
    try:
        inference = Inference(settings, checkpoint.specs)
    except imports.NotFound as error:
        raise InputError(f"{checkpoint.path}: custom_model: {error}") from None
    inference.load_arrays(checkpoint.files.read_arrays(POLICY))
    inference.load_normaliser(checkpoint.normaliser())
    return inference
