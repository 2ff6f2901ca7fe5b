"""Defines the settings of R2D2. Their names, meanings and defaults are those that RLlib's R2D2 had."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from headrace.configs.schema.algorithms.q_learning import DQNSettings
from headrace.configs.schema.rules import Conflict, Inactive, OutOfReach
from headrace.configs.schema.sections import QModelSettings, UniformReplay
from headrace.configs.schema.values import Count, NonNegative, Positive, PositiveCount, Rate, Share

if TYPE_CHECKING:
    from headrace.core.specs import Specs

_FEWEST_SEQUENCES = 4


class RecurrentModel(QModelSettings):
    use_lstm: bool = True


class SequenceReplay(UniformReplay):
    capacity: PositiveCount = 100_000


class R2D2Settings(DQNSettings):
    """Recurrent DQN with value rescaling. Its `train_batch_size` counts steps, burn-in included, and not sequences."""

    run = "R2D2"
    implementation = "headrace.learner.algorithms.r2d2:R2D2"
    shape_keys = "use_h_function h_function_epsilon"

    model: RecurrentModel = RecurrentModel()
    num_env_runners: Count = 2
    train_batch_size: PositiveCount = 1000
    training_intensity: Positive | None = 150.0
    gamma: Share = 0.997
    target_network_update_freq: Count = 1000
    replay_buffer_config: SequenceReplay = SequenceReplay()
    zero_init_states: bool = True
    lr: Rate = 1e-4
    adam_epsilon: Positive = 1e-3

    use_h_function: bool = True
    """Whether the network learns rescaled values, h(Q) = sign(Q) (sqrt(abs(Q) + 1) - 1) + epsilon x Q."""
    h_function_epsilon: NonNegative = 1e-3
    """The epsilon in that formula."""

    @property
    def rows_per_batch(self) -> int:
        if not self.is_recurrent:
            return self.train_batch_size
        return math.ceil(self.train_batch_size / (self.burn_in + self.sequence_length))

    @property
    def batch_unit(self) -> str:
        return "steps of sequences" if self.is_recurrent else "transitions"

    def conflicting_keys(self) -> Iterator[Conflict]:
        yield from super().conflicting_keys()
        is_on = {
            "num_atoms": self.num_atoms > 1,
            "num_quantiles": self.num_quantiles > 1,
            "munchausen": self.munchausen,
        }
        for key in is_on:
            if is_on[key] and self.use_h_function:
                yield Conflict(key, "does not work with rescaled values. Set use_h_function to false.")

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        if not self.use_h_function:
            yield Inactive("h_function_epsilon", "without use_h_function")

    def out_of_reach_for(self, specs: "Specs") -> Iterator[OutOfReach]:
        yield from super().out_of_reach_for(specs)
        if self.is_recurrent and self.rows_per_batch < _FEWEST_SEQUENCES:
            steps = self.burn_in + self.sequence_length
            yield OutOfReach(
                "train_batch_size",
                f"counts steps in R2D2, as in RLlib, so a batch has only {self.rows_per_batch} of its sequences of "
                f"{steps} steps. For {self.train_batch_size} sequences, set it to {self.train_batch_size * steps}.",
            )
