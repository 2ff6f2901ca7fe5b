"""Defines the settings of the Q-learning family: SimpleQ, DQN and Ape-X DQN."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from headrace.configs.networks.counting import SizeCounter
from headrace.configs.networks.shapes import dense_stacks
from headrace.configs.schema.algorithms.apex import ApeX
from headrace.configs.schema.common import Settings
from headrace.configs.schema.rules import Conflict, Inactive
from headrace.configs.schema.sections import QExploration, QExplorationType, QModelSettings, UniformReplay
from headrace.configs.schema.values import (
    Epsilon,
    FragmentLength,
    NonNegative,
    Positive,
    PositiveCount,
    Rate,
    Real,
    Share,
)

WidthsOrNull = Annotated[list[PositiveCount], BeforeValidator(lambda widths: [] if widths is None else widths)]

# An implicit quantile network embeds each fraction as this many cosines.
FRACTION_COSINES = 64
# For each pair of quantiles, the loss holds an error, a loss and its gradient.
_VALUES_PER_QUANTILE_PAIR = 3


class ApexExploration(QExploration):
    type: QExplorationType = "PerWorkerEpsilonGreedy"


class QSettings(Settings):
    """The keys and rules of every algorithm that learns one Q-network over discrete actions."""

    action_kinds = ("discrete",)

    grad_clip: Positive | None = 40.0
    model: QModelSettings = QModelSettings()

    lr: Rate = 5e-4
    """The learning rate. It may be a schedule, `[[env step, rate], ...]`, which is linear between its points."""
    adam_epsilon: Positive = 1e-8
    """The epsilon in the denominator of the Adam update."""
    td_error_loss_fn: Literal["huber", "mse"] = "huber"
    """The loss on the TD error: `huber` or `mse`. The Huber loss undervalues rare, large rewards. With `num_atoms`
    or `num_quantiles` above 1, a loss on distributions replaces either."""
    epsilon: Epsilon = [(0, 1.0), (10_000, 0.02)]
    """The probability of a random action. It may be a schedule, as for `lr`."""
    exploration_config: QExploration = QExploration()

    def inactive_keys(self) -> Iterator[Inactive]:
        exploration_type = self.exploration_config.type
        if not self.explore:
            yield Inactive("epsilon", "on training with explore: false")
        if exploration_type.startswith("PerWorker") and self.num_env_runners:
            yield Inactive("epsilon", f"on training with {exploration_type}, which gives each runner a fixed epsilon")
        if exploration_type == "SoftQ":
            yield Inactive("epsilon", "with SoftQ")
        else:
            yield Inactive("exploration_config.temperature", "without SoftQ")

    def declare_networks(self, counter: SizeCounter) -> None:
        features = counter.add_encoder(self.model)
        counter.add_body(self.model, features, outputs=counter.specs.action.size)


class SimpleQSettings(QSettings):
    """Plain deep Q-learning with uniform replay."""

    run = "SimpleQ"
    implementation = "headrace.learner.algorithms.simple_q:SimpleQ"

    rollout_fragment_length: FragmentLength = 4
    replay_buffer_config: UniformReplay = UniformReplay()


class DQNSettings(QSettings):
    """DQN with the extensions of Rainbow and of Beyond the Rainbow as independent switches."""

    run = "DQN"
    implementation = "headrace.learner.algorithms.dqn:DQN"
    shape_keys = "dueling noisy num_atoms num_quantiles implicit_quantiles"
    size_keys = "num_atoms num_quantiles"
    width_keys = "hiddens"

    double_q: bool = True
    """Whether to use double Q-learning, in which the online network chooses the next action and the target network
    values it."""
    dueling: bool = True
    """Whether the network has separate heads for the state's value and for the actions' advantages."""
    hiddens: WidthsOrNull = [256]
    """The widths of the ReLU layers in each head."""
    num_atoms: PositiveCount = 1
    """The number of atoms in each return distribution. A value above 1 turns on distributional Q-learning (C51)."""
    v_min: Real = -10.0
    """The return that the lowest atom stands for."""
    v_max: Real = 10.0
    """The return that the highest atom stands for."""
    num_quantiles: PositiveCount = 1
    """The number of quantiles of the return that the network predicts for each action. A value above 1 turns on
    quantile regression (QR-DQN), which needs no range of returns."""
    implicit_quantiles: bool = False
    """Whether the network takes a quantile's fraction as an input (IQN). An update then draws `num_quantiles` fractions
    for each observation, and the greedy policy averages over as many evenly spaced ones."""
    munchausen: bool = False
    """Whether to use the Munchausen target, which bootstraps from a softmax policy and adds the scaled log-probability
    of the action taken to the reward."""
    munchausen_alpha: Share = 0.9
    """The weight of that log-probability. With 0, the target is that of soft Q-learning."""
    munchausen_temperature: Positive = 0.03
    """The temperature of that softmax policy. The default suits rewards of about 1."""
    munchausen_clip: Annotated[Real, Field(le=0)] = -1.0
    """The lowest value of the temperature times the log-probability."""
    munchausen_network: Literal["target", "online"] = "target"
    """The network that gives the log-probability: `target` as in Munchausen DQN, or `online` as in Beyond the
    Rainbow."""
    noisy: bool = False
    """Whether the heads use noisy layers (NoisyNet) to explore. `epsilon` still applies."""
    sigma0: NonNegative = 0.5
    """The initial scale of the noise in the noisy layers."""

    @property
    def outputs_per_action(self) -> int:
        """The number of a head's outputs for each action. An implicit quantile network runs its heads repeatedly."""
        return 1 if self.implicit_quantiles else max(self.num_atoms, self.num_quantiles)

    def conflicting_keys(self) -> Iterator[Conflict]:
        yield from super().conflicting_keys()
        if self.num_atoms > 1 and self.v_min >= self.v_max:
            yield Conflict("v_min v_max", f"v_min ({self.v_min:g}) must be below v_max ({self.v_max:g}).")
        if self.num_atoms > 1 and self.num_quantiles > 1:
            yield Conflict(
                "num_quantiles num_atoms",
                "num_quantiles and num_atoms are two ways to predict the return's distribution. Set one of them to 1.",
            )
        if self.implicit_quantiles and self.num_quantiles == 1:
            yield Conflict("implicit_quantiles", "needs num_quantiles above 1, such as 8.")

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        if self.num_atoms == 1:
            yield Inactive("v_min v_max", "unless num_atoms is above 1")
        else:
            yield Inactive("td_error_loss_fn", "with num_atoms above 1")
        if self.num_quantiles > 1:
            yield Inactive("td_error_loss_fn", "with num_quantiles above 1")
        if not self.munchausen:
            keys = "munchausen_alpha munchausen_temperature munchausen_clip munchausen_network"
            yield Inactive(keys, "without munchausen")
        elif self.munchausen_alpha == 0:
            yield Inactive("munchausen_clip munchausen_network", "with munchausen_alpha: 0")
        if not self.noisy:
            yield Inactive("sigma0", "without noisy")

    def declare_networks(self, counter: SizeCounter) -> None:
        # C51's projection pairs the atoms, but XLA fuses those pairs away, so the loss adds nothing.
        features = counter.add_encoder(self.model)
        for stack in dense_stacks(self.model, counter.specs, takes_action=False):
            features = counter.add_dense(features, stack.widths)
        values_before_heads = counter.values
        if self.implicit_quantiles:
            counter.add_dense(FRACTION_COSINES, [features])
            counter.values += features  # the product of the features and the embedding
        # A noisy layer has a second weight, and a second product, for each one of a plain layer.
        copies = 2 if self.noisy else 1
        counter.add_dense(features, [*self.hiddens, counter.specs.action.size * self.outputs_per_action], copies)
        if self.dueling:
            counter.add_dense(features, [*self.hiddens, self.outputs_per_action], copies)
        if self.implicit_quantiles:  # The embedding and the heads run once for each fraction.
            counter.values += (self.num_quantiles - 1) * (counter.values - values_before_heads)
        if self.num_quantiles > 1:
            counter.loss_values += _VALUES_PER_QUANTILE_PAIR * self.num_quantiles**2


class ApexDQNSettings(ApeX, DQNSettings):  # type: ignore[misc]
    """DQN with Ape-X's defaults."""

    run = "APEX"

    exploration_config: ApexExploration = ApexExploration()
