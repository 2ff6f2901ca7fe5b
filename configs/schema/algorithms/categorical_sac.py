"""Defines the settings of XQC and FlashSAC, whose defaults are the published ones for Gymnasium's MuJoCo tasks."""

import math
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from headrace.configs.networks.counting import SizeCounter
from headrace.configs.networks.obs_keys import seen_specs
from headrace.configs.networks.shapes import dense_stacks
from headrace.configs.schema.algorithms.sac import ContinuousSACSettings
from headrace.configs.schema.rules import Conflict, Inactive, under
from headrace.configs.schema.sections import (
    CriticSettings,
    EvaluationSettings,
    LargeUniformReplay,
    NetworkSettings,
    SamplingExploration,
)
from headrace.configs.schema.values import (
    Count,
    NoiseRepeat,
    NonNegative,
    Positive,
    PositiveCount,
    Rate,
    Real,
    Share,
    Tau,
)

# The published learning rates decay over this many env steps.
_DECAY_STEPS = 1_000_000
# FlashSAC steers each dimension towards the entropy of a Gaussian with this standard deviation.
_FLASH_TARGET_STD = 0.15


class CategoricalSACSettings(ContinuousSACSettings):
    """The keys that XQC and FlashSAC share."""

    shape_keys = "num_atoms v_min v_max"
    size_keys = "num_atoms"
    unsupported_keys = "critic_layer_norm critic_dropout num_target_critics actor_q"
    why_no_memory = "whose batch normalisation needs independent transitions"

    replay_buffer_config: LargeUniformReplay = LargeUniformReplay()  # type: ignore[assignment]
    evaluation_config: EvaluationSettings = EvaluationSettings()  # type: ignore[assignment]
    initial_alpha: NonNegative = 0.01
    scale_rewards: bool = True

    num_atoms: Annotated[PositiveCount, Field(ge=2)] = 101
    """The number of evenly spaced returns over which each critic predicts a distribution."""
    v_min: Real = -5.0
    """The lowest of those returns, after `scale_rewards`."""
    v_max: Real = 5.0
    """The highest of those returns, after `scale_rewards`."""
    batch_norm_momentum: Annotated[NonNegative, Field(lt=1)] = 0.99
    """The decay rate of the running statistics in the batch normalisation layers."""

    def conflicting_keys(self) -> Iterator[Conflict]:
        yield from super().conflicting_keys()
        if self.v_min >= self.v_max:
            yield Conflict("v_min v_max", f"v_min ({self.v_min:g}) must be below v_max ({self.v_max:g}).")
        if self.train_batch_size < 2:
            yield Conflict("train_batch_size", f"must be at least 2, since {self.run} normalises over the batch.")

    def inactive_keys(self) -> Iterator[Inactive]:
        yield Inactive("use_huber huber_threshold", f"in {self.run}, whose critics have a cross-entropy loss")
        yield from super().inactive_keys()

    def inactive_network_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_network_keys()
        for section in ("model", "q_model_config", "policy_model_config"):
            keys = under(f"{section}.initializers", "fcnet_bias.name fusionnet_bias.name")
            yield Inactive(keys, f"in {self.run}, whose hidden layers have no bias")

    def _declare_critics(self, counter: SizeCounter, critic: CriticSettings) -> None:
        inputs = counter.add_encoder(critic, self.critic_obs_keys) + counter.specs.action.size
        widths = self._layer_widths(critic, counter, takes_action=True)
        counter.add_dense(inputs, [*widths, self.num_atoms], self.critic_count)
        counter.values *= 2  # The critics take both observations of a transition in one pass.

    def _declare_actor(self, counter: SizeCounter, actor: NetworkSettings, features: int) -> None:
        widths = self._layer_widths(actor, counter, takes_action=False)
        counter.add_dense(features, [*widths, 2 * counter.specs.action.size])

    def _layer_widths(self, network: NetworkSettings, counter: SizeCounter, takes_action: bool) -> list[int]:
        """Returns the width of each dense layer in a network's torso."""
        specs = counter.specs if takes_action else seen_specs(counter.specs, self.actor_obs_keys)
        return [width for stack in dense_stacks(network, specs, takes_action) for width in stack.widths]


class XQCCritic(CriticSettings):
    fcnet_hiddens: list[PositiveCount] = [512, 512, 512, 512]


class XQCActor(NetworkSettings):
    fcnet_hiddens: list[PositiveCount] = [256, 256, 256, 256]


class XQCExploration(SamplingExploration):
    random_timesteps: Count = 5000


class XQCSettings(CategoricalSACSettings):
    """XQC: SAC with batch normalisation, projected weights, categorical critics and scaled rewards."""

    run = "XQC"
    implementation = "headrace.learner.algorithms.xqc:XQC"

    gamma: Share = 0.995
    training_intensity: Positive | None = 512
    num_steps_sampled_before_learning_starts: Count = 5000
    exploration_config: XQCExploration = XQCExploration()
    q_model_config: XQCCritic = XQCCritic()
    policy_model_config: XQCActor = XQCActor()
    policy_delay: PositiveCount = 3
    target_entropy_per_dimension: Real = -0.5
    critic_lr: Rate = [(0, 3e-4), (_DECAY_STEPS, 3e-5)]
    # The authors' schedule counts an optimiser's own steps, so these two cover a third of the critics' decay.
    actor_lr: Rate = [(0, 3e-4), (_DECAY_STEPS, 2.1e-4)]
    alpha_lr: Rate = [(0, 3e-4), (_DECAY_STEPS, 2.1e-4)]


def _cosine_decay(covered: float) -> list[tuple[int, float]]:
    """Returns five points of FlashSAC's decay from 3e-4 to 1.5e-4, of which a run covers this fraction."""
    points = []
    for fraction in (0, 0.25, 0.5, 0.75, 1):
        rate = 2.25e-4 + 0.75e-4 * math.cos(math.pi * covered * fraction)
        points.append((int(fraction * _DECAY_STEPS), round(rate, 6)))
    return points


class FlashSACActor(NetworkSettings):
    fcnet_hiddens: list[PositiveCount] = [128, 128]


class FlashSACExploration(SamplingExploration):
    random_timesteps: Count = 10_000
    max_noise_repeat: NoiseRepeat = 16


class FlashSACSettings(CategoricalSACSettings):
    """FlashSAC: SAC with residual networks, projected weights, categorical critics and repeated noise."""

    run = "FlashSAC"
    implementation = "headrace.learner.algorithms.flash_sac:FlashSAC"
    shape_keys = "block_expansion"
    size_keys = "block_expansion"

    tau: Tau = 0.01
    train_batch_size: PositiveCount = 512
    training_intensity: Positive | None = 512
    num_steps_sampled_before_learning_starts: Count = 10_000
    exploration_config: FlashSACExploration = FlashSACExploration()
    policy_model_config: FlashSACActor = FlashSACActor()
    policy_delay: PositiveCount = 2
    max_scaled_return: Positive | None = 5.0
    target_entropy_per_dimension: Real = round(math.log(2 * math.pi * math.e * _FLASH_TARGET_STD**2) / 2, 4)
    critic_lr: Rate = _cosine_decay(1)
    # The authors' schedule counts an optimiser's own steps, so these two cover half of the critics' decay.
    actor_lr: Rate = _cosine_decay(0.5)
    alpha_lr: Rate = _cosine_decay(0.5)

    block_expansion: PositiveCount = 4
    """Each entry of a network's `fcnet_hiddens` is a residual block of that width. Its inner layer is this many times
    as wide."""

    def _layer_widths(self, network: NetworkSettings, counter: SizeCounter, takes_action: bool) -> list[int]:
        widths: list[int] = []
        for width in super()._layer_widths(network, counter, takes_action):
            if widths[-1:] != [width]:
                widths.append(width)
            widths += [self.block_expansion * width, width]
        return widths
