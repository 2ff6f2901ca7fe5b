"""Defines the settings of the algorithms that learn from logged data: BC, TD3+BC, IQL and CQL."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from headrace.configs.networks.counting import SizeCounter
from headrace.configs.schema.algorithms.ddpg import TD3Exploration, TD3Settings
from headrace.configs.schema.algorithms.own import OwnSettings
from headrace.configs.schema.algorithms.sac import SACSettings
from headrace.configs.schema.offline import OfflineKeys
from headrace.configs.schema.rules import Conflict, Inactive, OutOfReach
from headrace.configs.schema.sections import CriticSettings, QModelSettings
from headrace.configs.schema.values import (
    Activation,
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    Rate,
    Real,
    described,
)

if TYPE_CHECKING:
    from headrace.core.specs import Specs

_TEMPERATURE_KEYS = "alpha_lr initial_alpha target_entropy target_entropy_per_dimension"
# CQL samples actions uniformly, from the policy at s, and from the policy at s'.
CQL_PROPOSALS = 3


class BCModelSettings(QModelSettings):
    fcnet_activation: Activation = "relu"


class BCSettings(OfflineKeys, OwnSettings):
    """Behaviour cloning, for continuous or discrete actions."""

    run = "BC"
    implementation = "headrace.learner.algorithms.bc:BC"

    model: BCModelSettings = BCModelSettings()

    lr: Rate = 1e-3
    """The learning rate. It may be a schedule, `[[update, rate], ...]`, which is linear between its points."""

    def conflicting_keys(self) -> Iterator[Conflict]:
        yield from super().conflicting_keys()
        if self.input and not self.is_offline:
            yield Conflict("input", "must name data, since BC only imitates and cannot learn from an env's rewards.")

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        yield Inactive("tau target_network_update_freq n_step", "in BC, which learns no values")

    def declare_networks(self, counter: SizeCounter) -> None:
        features = counter.add_encoder(self.model)
        counter.add_body(self.model, features, outputs=counter.specs.action.size)


class TrainedPolicyExploration(TD3Exploration):
    """TD3's noise without its random steps, since the policy that goes online has been trained already."""

    random_timesteps: Count = 0


class TD3BCSettings(OfflineKeys, TD3Settings):
    """TD3 with a behaviour cloning term, and ReBRAC's changes as independent switches."""

    run = "TD3BC"
    implementation = "headrace.learner.algorithms.td3_bc:TD3BC"
    unsupported_keys = "critic_dropout num_target_critics"

    num_steps_sampled_before_learning_starts: Count = 1500
    actor_lr: Rate = 3e-4
    critic_lr: Rate = 3e-4
    actor_hiddens: list[PositiveCount] = [256, 256]
    critic_hiddens: list[PositiveCount] = [256, 256]
    noise_units: Literal["env", "normalized"] = "normalized"
    exploration_config: TrainedPolicyExploration = TrainedPolicyExploration()

    alpha: NonNegative = 2.5
    """The weight of the normalised Q-value in the actor's loss, against the mean squared distance from the logged
    action. The lower it is, the closer the policy stays to the data."""
    actor_bc_coef: NonNegative | None = None
    """If set, the actor has ReBRAC's loss in place of `alpha`'s: this times the squared distance from the logged
    action, minus the normalised lower Q-value."""
    critic_bc_coef: NonNegative = 0.0
    """ReBRAC's penalty on the next value in the TD target, for each unit of squared distance from the logged next
    action."""
    critic_layer_norm: bool = False
    """Whether layer normalisation follows each of the critics' hidden layers, as in ReBRAC."""

    @property
    def needs_next_action(self) -> bool:
        return self.critic_bc_coef > 0

    def conflicting_keys(self) -> Iterator[Conflict]:
        yield from super().conflicting_keys()
        if self.needs_next_action and not self.is_offline:
            yield Conflict(
                "critic_bc_coef", "needs the logged next action, which only an offline run has. Set it to 0."
            )
        elif self.needs_next_action and self.n_steps != (1, 1):
            yield Conflict("n_step critic_bc_coef", "critic_bc_coef needs n_step: 1.")

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        if self.actor_bc_coef is not None:
            yield Inactive("alpha", "beside actor_bc_coef")


class IQLSettings(OfflineKeys, SACSettings):  # type: ignore[misc]
    """Implicit Q-learning, for continuous or discrete actions. It has SAC's networks, and a value network."""

    run = "IQL"
    implementation = "headrace.learner.algorithms.iql:IQL"
    unsupported_keys = "num_target_critics actor_q policy_delay deterministic_backup"

    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    """The expectile of the logged actions' Q-values that the value network learns. 0.5 gives their mean, and values
    near 1 approach their maximum."""
    beta: Annotated[NonNegative | Literal["auto"], described("a number of at least 0, or auto")] = "auto"
    """The actor imitates each logged action with the weight exp(beta x its advantage). 0 gives behaviour cloning.
    `auto` means 3 over the largest absolute advantage in the batch, which suits rewards of any scale."""
    max_weight: Positive = 100.0
    """The limit of those weights."""
    value_lr: Rate = 3e-4
    """The value network's learning rate. It may be a schedule, as for `actor_lr`. `q_model_config` gives its layers."""

    def inactive_keys(self) -> Iterator[Inactive]:
        yield Inactive(_TEMPERATURE_KEYS, "in IQL, which has no entropy term")
        yield from super().inactive_keys()

    def out_of_reach_for(self, specs: "Specs") -> Iterator[OutOfReach]:
        yield from ()  # SAC's rule is about the temperature.

    def _declare_critics(self, counter: SizeCounter, critic: CriticSettings) -> None:
        super()._declare_critics(counter, critic)
        features = counter.add_encoder(critic, self.critic_obs_keys)
        counter.add_body(critic, features, outputs=1, obs_keys=self.critic_obs_keys)


class CQLSettings(OfflineKeys, SACSettings):  # type: ignore[misc]
    """Conservative Q-learning: on SAC for continuous actions, and on double DQN for discrete ones."""

    run = "CQL"
    implementation = "headrace.learner.algorithms.cql:CQL"
    shape_keys = "lagrangian"
    size_keys = "num_actions"
    unsupported_keys = "num_target_critics actor_q policy_delay"
    update_cost = 20

    actor_lr: Rate = 1e-3
    critic_lr: Rate = 1e-3
    alpha_lr: Rate = 1e-3

    min_q_weight: Annotated[NonNegative | Literal["auto"], described("a number of at least 0, or auto")] = "auto"
    """The weight of the conservative penalty in the critics' loss. `auto` means 5 for continuous actions, and 1 for
    discrete ones."""
    temperature: Positive = 1.0
    """The temperature of the penalty's soft maximum over actions."""
    num_actions: PositiveCount = 10
    """The number of continuous actions that the penalty samples from each of its three distributions."""
    lagrangian: bool = False
    """Whether to learn a multiplier on the penalty, which holds the penalty at `lagrangian_thresh`. It learns at the
    rate `critic_lr`."""
    lagrangian_thresh: Real = 5.0
    """The multiplier grows while the penalty, times `min_q_weight`, is above this, and shrinks while it is below."""
    bc_iters: Count = 0
    """The number of updates at the start of a run in which the actor only clones the logged actions."""
    deterministic_backup: bool = True
    """Whether the TD target leaves out SAC's entropy term."""

    def penalty_weight(self, specs: "Specs") -> float:
        if self.min_q_weight == "auto":
            return 1.0 if specs.action.discrete else 5.0
        return self.min_q_weight

    def conflicting_keys_for(self, specs: "Specs") -> Iterator[Conflict]:
        yield from super().conflicting_keys_for(specs)
        if specs.action.discrete and self.actor_obs_keys != self.critic_obs_keys:
            yield Conflict(
                "actor_obs_keys" if self.actor_obs_keys else "critic_obs_keys",
                "with discrete actions CQL acts by its critics, so actor_obs_keys must equal critic_obs_keys.",
            )

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        if not self.lagrangian:
            yield Inactive("lagrangian_thresh", "without lagrangian")

    def inactive_network_keys_for(self, specs: "Specs") -> Iterator[Inactive]:
        if specs.action.discrete:
            keys = "actor_lr policy_model_config model.share_encoder num_actions bc_iters deterministic_backup"
            yield Inactive(f"{keys} {_TEMPERATURE_KEYS}", "with discrete actions, where CQL has no actor")
        yield from super().inactive_network_keys_for(specs)

    def out_of_reach_for(self, specs: "Specs") -> Iterator[OutOfReach]:
        yield from ()  # SAC's rule is about the temperature with discrete actions.

    def _declare_critics(self, counter: SizeCounter, critic: CriticSettings) -> None:
        super()._declare_critics(counter, critic)
        if not counter.specs.action.discrete:
            counter.values *= 1 + CQL_PROPOSALS * self.num_actions  # The critics also value each sampled action.
