"""Defines the settings of the deterministic policy gradient family: DDPG, TD3 and Ape-X DDPG."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import model_validator

from headrace.configs.networks.counting import SizeCounter
from headrace.configs.schema.algorithms.actor_critic import ActorCriticSettings
from headrace.configs.schema.algorithms.apex import ApeX
from headrace.configs.schema.rules import Inactive
from headrace.configs.schema.sections import LargeUniformReplay, NoiseExploration, NoiseType
from headrace.configs.schema.values import Activation, Count, NonNegative, PositiveCount, Tau

if TYPE_CHECKING:
    from headrace.core.specs import Specs


class DDPGSettings(ActorCriticSettings):
    """Deep deterministic policy gradient, with TD3's three changes as independent switches."""

    run = "DDPG"
    implementation = "headrace.learner.algorithms.ddpg:DDPG"
    action_kinds = ("continuous",)
    shape_keys = "actor_hidden_activation critic_hidden_activation"
    width_keys = "actor_hiddens critic_hiddens"

    tau: Tau = 0.002

    actor_hiddens: list[PositiveCount] = [400, 300]
    """The widths of the actor's hidden layers."""
    actor_hidden_activation: Activation = "relu"
    """The activation after each layer of `actor_hiddens`."""
    critic_hiddens: list[PositiveCount] = [400, 300]
    """The widths of each critic's hidden layers. The action is part of the first layer's input."""
    critic_hidden_activation: Activation = "relu"
    """The activation after each layer of `critic_hiddens`."""
    smooth_target_policy: bool = False
    """Whether to add clipped Gaussian noise to the action in the TD target (target policy smoothing)."""
    target_noise: NonNegative = 0.2
    """The standard deviation of the smoothing noise, in `noise_units`."""
    target_noise_clip: NonNegative = 0.5
    """The limit to which the smoothing noise is clipped, in `noise_units`."""
    noise_units: Literal["env", "normalized"] = "env"
    """The units of Gaussian noise and of the smoothing noise: those of the `env`, or `normalized` ones, in which every
    action lies between -1 and 1."""
    l2_reg: NonNegative | None = 1e-6
    """The coefficient of the L2 penalty on the actor and the critics. The penalty is half the sum of the squared
    weights, without the biases."""
    exploration_config: NoiseExploration = NoiseExploration()

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        if not self.smooth_target_policy:
            yield Inactive("target_noise target_noise_clip", "without smooth_target_policy")
            if "Gaussian" not in self.exploration_config.type:
                yield Inactive("noise_units", "without Gaussian noise or smooth_target_policy")

    def noise_half_range(self, specs: "Specs") -> Any:
        """Returns half of the actions' range in `noise_units`. Noise that is divided by it suits actions in [-1, 1]."""
        return specs.action.half_range if self.noise_units == "env" else 1.0

    def inactive_network_keys(self) -> Iterator[Inactive]:
        if not self.actor_hiddens:
            yield Inactive("actor_hidden_activation", "without actor_hiddens")
        if not self.critic_hiddens:
            yield Inactive("critic_hidden_activation critic_layer_norm critic_dropout", "without critic_hiddens")

    def declare_networks(self, counter: SizeCounter) -> None:
        action_size = counter.specs.action.size
        critic_features = counter.add_encoder(self.model, self.critic_obs_keys)
        counter.add_dense(critic_features + action_size, [*self.critic_hiddens, 1], copies=self.critic_count)
        actor_features = counter.add_encoder(self.model, self.actor_obs_keys)
        counter.add_dense(actor_features, [*self.actor_hiddens, action_size])


class TD3Exploration(NoiseExploration):
    """TD3's exploration, which is Gaussian noise of a constant scale."""

    type: NoiseType = "GaussianNoise"
    random_timesteps: Count = 10_000
    final_scale: NonNegative = 1.0
    scale_timesteps: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _use_plain_defaults_for_other_types(cls, values: Any) -> Any:
        """Gives any other type of noise the defaults of `NoiseExploration`, since these belong to the Gaussian one."""
        if not isinstance(values, dict):
            return values
        noise_type = str(values.get("type", "GaussianNoise")).split(".")[-1]
        return values if noise_type == "GaussianNoise" else NoiseExploration().model_dump() | values


class TD3Settings(DDPGSettings):
    """Twin delayed DDPG, which differs from DDPG only in its defaults."""

    run = "TD3"

    train_batch_size: PositiveCount = 100
    num_steps_sampled_before_learning_starts: Count = 10_000
    tau: Tau = 0.005
    replay_buffer_config: LargeUniformReplay = LargeUniformReplay()
    twin_q: bool = True
    policy_delay: PositiveCount = 2
    smooth_target_policy: bool = True
    l2_reg: NonNegative | None = 0.0
    exploration_config: TD3Exploration = TD3Exploration()


class ApexNoiseExploration(NoiseExploration):
    type: NoiseType = "PerWorkerOrnsteinUhlenbeckNoise"


class ApexDDPGSettings(ApeX, DDPGSettings):  # type: ignore[misc]
    """DDPG with Ape-X's defaults."""

    run = "APEX_DDPG"

    exploration_config: ApexNoiseExploration = ApexNoiseExploration()
