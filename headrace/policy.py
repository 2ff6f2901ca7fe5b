"""A trained policy, loaded from a checkpoint. It needs neither Ray nor the env."""

import os
from typing import Any

from headrace.actors.frames import FrameStack, read_leaf
from headrace.checkpoint import Checkpoint, open_checkpoint
from headrace.learner.inference import Inference


class Policy:
    def __init__(self, checkpoint: Checkpoint) -> None:
        settings, self._specs = checkpoint.settings, checkpoint.specs
        self._inference = Inference(settings, self._specs)
        self._inference.load_arrays(checkpoint.files.read_arrays("policy.safetensors"))
        self._frames = FrameStack(self._specs.leaves, 1, settings.frame_stack)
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
        actions = spec.to_env(self._inference.act(self._frames.arrays, sample=False))
        return spec.one_by_one(actions)[0]


def load_policy(run: str | os.PathLike[str]) -> Policy:
    """The policy in a checkpoint directory, or in a run directory's newest checkpoint."""
    return Policy(open_checkpoint(run))
