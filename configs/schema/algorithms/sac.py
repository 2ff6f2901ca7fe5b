"""Defines the settings of the soft actor-critic family: SAC, TQC and CrossQ."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from headrace.configs.networks.counting import SizeCounter
from headrace.configs.networks.obs_keys import is_seen, seen_specs
from headrace.configs.networks.shapes import ENCODER_KEYS, dense_stacks, inherits, with_model
from headrace.configs.schema.algorithms.actor_critic import ActorCriticSettings
from headrace.configs.schema.rules import Conflict, Inactive, OutOfReach, under
from headrace.configs.schema.sections import (
    CONV_KEYS,
    CriticSettings,
    EncoderSettings,
    LargeReplay,
    LargeUniformReplay,
    NetworkSettings,
    SamplingEvaluation,
    SamplingExploration,
)
from headrace.configs.schema.values import Count, NonNegative, PositiveCount, Rate, Real, Tau, described

if TYPE_CHECKING:
    from headrace.core.specs import LeafSpec, Specs

# For each pair of quantiles, TQC's loss holds a rank, an error, a loss and its gradient.
_VALUES_PER_QUANTILE_PAIR = 4


class SACSettings(ActorCriticSettings):
    """Soft actor-critic, for continuous or discrete actions."""

    run = "SAC"
    implementation = "headrace.learner.algorithms.sac:SAC"

    tau: Tau = 0.005
    replay_buffer_config: LargeReplay = LargeReplay()
    min_sample_timesteps_per_iteration: Count = 100
    min_time_s_per_iteration: NonNegative | None = 1.0
    evaluation_config: SamplingEvaluation = SamplingEvaluation()
    actor_lr: Rate = 3e-4
    critic_lr: Rate = 3e-4
    twin_q: bool = True

    alpha_lr: Rate = 3e-4
    """The learning rate of the entropy temperature alpha. With 0, the temperature stays fixed."""
    initial_alpha: NonNegative = 1.0
    """The entropy temperature at the start of a run."""
    target_entropy: Annotated[Real | Literal["auto"] | None, described("a number, or auto")] = "auto"
    """The policy entropy towards which the temperature is tuned. `auto` means `target_entropy_per_dimension` x the
    number of action dimensions, or for discrete actions 0.98 x the logarithm of the number of legal actions."""
    target_entropy_per_dimension: Real = -1.0
    """What each dimension of a continuous action adds to a `target_entropy` of `auto`."""
    actor_q: Literal["min", "mean"] = "min"
    """Whether the actor maximises the lowest of the critics' Q-values (`min`), or their `mean` as in REDQ and DroQ."""
    deterministic_backup: bool = False
    """Whether the TD target leaves out SAC's entropy term."""
    q_model_config: CriticSettings = CriticSettings()
    policy_model_config: NetworkSettings = NetworkSettings()
    exploration_config: SamplingExploration = SamplingExploration()

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        if self.alpha_lr == 0:
            keys = "target_entropy target_entropy_per_dimension"
            yield Inactive(keys, "with alpha_lr: 0, which fixes the temperature")
        if isinstance(self.target_entropy, float):
            yield Inactive("target_entropy_per_dimension", "unless target_entropy is auto")
        if self.critic_count == 1:
            yield Inactive("actor_q", "with one critic")

    def inactive_network_keys(self) -> Iterator[Inactive]:
        if self.model.share_encoder:
            keys = under("policy_model_config", " ".join(ENCODER_KEYS))
            yield Inactive(keys, "on the encoder with share_encoder, where the actor uses the critics'")

    def inactive_network_keys_for(self, specs: "Specs") -> Iterator[Inactive]:
        yield from super().inactive_network_keys_for(specs)
        if specs.action.discrete:
            yield Inactive(under("q_model_config", "fusionnet_hiddens fusionnet_activation"), "with discrete actions")
            yield Inactive("target_entropy_per_dimension", "with discrete actions")
        critic_specs = seen_specs(specs, self.critic_obs_keys)
        critic = with_model(self.q_model_config, self)
        if not any(stack.widths for stack in dense_stacks(critic, critic_specs, not specs.action.discrete)):
            yield Inactive("critic_layer_norm critic_dropout", "since the critics have no dense hidden layers")
        actor_leaves = seen_specs(specs, self.actor_obs_keys).leaves
        for section, leaves in (("policy_model_config", actor_leaves), ("q_model_config", critic_specs.leaves)):
            takes_action = section == "q_model_config" and not specs.action.discrete
            if not any(leaf.image_axes for leaf in leaves):
                yield Inactive(under(section, CONV_KEYS), "since that network sees no image")
            elif all(leaf.image_axes for leaf in leaves) and not takes_action:
                reason = "since that network sees only images. post_fcnet_hiddens adds layers after the convolutions"
                yield Inactive(under(section, "fcnet_hiddens fcnet_activation"), reason)

    def out_of_reach_for(self, specs: "Specs") -> Iterator[OutOfReach]:
        if not (specs.action.discrete and isinstance(self.target_entropy, float)) or self.alpha_lr == 0:
            return
        actions = specs.action.size
        highest = math.log(actions)
        if self.target_entropy > highest:
            yield OutOfReach(
                "target_entropy",
                f"is {self.target_entropy:g}, and a policy over {actions:,} actions has an entropy of at most "
                f"log({actions}) = {highest:.4g}, so the temperature grows without bound. Lower it, or use auto.",
            )

    def encoders_by_key(self, leaf: "LeafSpec | None" = None) -> dict[str, list[EncoderSettings]]:
        """Returns the encoders that read each key. A network takes from `model` the keys that it leaves unset."""
        networks: dict[str, NetworkSettings] = {}
        if leaf is None or is_seen(leaf, self.critic_obs_keys):
            networks["q_model_config"] = self.q_model_config
        if not self.model.share_encoder and (leaf is None or is_seen(leaf, self.actor_obs_keys)):
            networks["policy_model_config"] = self.policy_model_config
        encoders: dict[str, list[EncoderSettings]] = {key: [] for key in super().encoders_by_key()}
        for name, network in networks.items():
            for key in ENCODER_KEYS:
                section = "model" if inherits(network, key) else name
                encoders[f"{section}.{key}"].append(with_model(network, self))
        return encoders

    def declare_networks(self, counter: SizeCounter) -> None:
        critic = with_model(self.q_model_config, self)
        self._declare_critics(counter, critic)

        actor = with_model(self.policy_model_config, self)
        features = counter.add_encoder(critic if self.model.share_encoder else actor, self.actor_obs_keys)
        self._declare_actor(counter, actor, features)

    def _declare_actor(self, counter: SizeCounter, actor: NetworkSettings, features: int) -> None:
        action = counter.specs.action
        # A Gaussian policy has a mean and a standard deviation for each dimension.
        outputs = action.size if action.discrete else 2 * action.size
        counter.add_body(actor, features, outputs, obs_keys=self.actor_obs_keys)

    def _declare_critics(self, counter: SizeCounter, critic: CriticSettings) -> None:
        action = counter.specs.action
        features = counter.add_encoder(critic, self.critic_obs_keys)
        copies = self.critic_count
        if action.discrete:
            counter.add_body(critic, features, outputs=action.size, copies=copies, obs_keys=self.critic_obs_keys)
        else:
            counter.add_body(critic, features, outputs=1, action_size=action.size, copies=copies)


class ContinuousSACSettings(SACSettings):
    """The base of SAC's variants, which take only continuous actions."""

    action_kinds = ("continuous",)


class TQCSettings(ContinuousSACSettings):
    """Truncated quantile critics: SAC with distributional critics whose highest quantiles are dropped."""

    run = "TQC"
    implementation = "headrace.learner.algorithms.tqc:TQC"
    shape_keys = "num_quantiles"
    size_keys = "num_quantiles"
    unsupported_keys = "num_target_critics actor_q"

    replay_buffer_config: LargeUniformReplay = LargeUniformReplay()  # type: ignore[assignment]

    num_quantiles: PositiveCount = 25
    """The number of quantiles of the return that each critic predicts."""
    top_quantiles_to_drop_per_critic: Count = 2
    """The target pools all the critics' quantiles and drops the highest: this many for each critic."""

    def conflicting_keys(self) -> Iterator[Conflict]:
        yield from super().conflicting_keys()
        if self.top_quantiles_to_drop_per_critic >= self.num_quantiles:
            yield Conflict(
                "num_quantiles top_quantiles_to_drop_per_critic",
                "top_quantiles_to_drop_per_critic must be below num_quantiles.",
            )

    def inactive_keys(self) -> Iterator[Inactive]:
        yield Inactive("use_huber huber_threshold", "in TQC, whose critics have a quantile loss")
        yield from super().inactive_keys()

    def _declare_critics(self, counter: SizeCounter, critic: CriticSettings) -> None:
        copies = self.critic_count
        features = counter.add_encoder(critic, self.critic_obs_keys)
        counter.add_body(
            critic, features, outputs=self.num_quantiles, action_size=counter.specs.action.size, copies=copies
        )
        # The loss pairs each quantile of a transition with each quantile of its target.
        counter.loss_values += _VALUES_PER_QUANTILE_PAIR * (copies * self.num_quantiles) ** 2


class WideCritic(CriticSettings):
    fcnet_hiddens: list[PositiveCount] = [1024, 1024]


class CrossQSettings(ContinuousSACSettings):
    """CrossQ: SAC with batch renormalisation and wide critics, and without target networks."""

    run = "CrossQ"
    implementation = "headrace.learner.algorithms.crossq:CrossQ"
    unsupported_keys = "critic_layer_norm critic_dropout num_target_critics"
    why_no_memory = "whose batch normalisation needs independent transitions"

    replay_buffer_config: LargeUniformReplay = LargeUniformReplay()  # type: ignore[assignment]
    q_model_config: WideCritic = WideCritic()
    actor_lr: Rate = 1e-3
    critic_lr: Rate = 1e-3
    alpha_lr: Rate = 1e-3
    policy_delay: PositiveCount = 3

    adam_beta1: Annotated[NonNegative, Field(lt=1)] = 0.5
    """The decay rate of Adam's running mean of the gradient."""
    batch_norm_momentum: Annotated[NonNegative, Field(lt=1)] = 0.99
    """The decay rate of the running statistics in the batch normalisation layers."""
    batch_norm_warmup_updates: Count = 100_000
    """The number of a network's updates that use plain batch normalisation, before batch renormalisation begins."""

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        yield Inactive("tau target_network_update_freq", "in CrossQ, which has no target networks")

    def _declare_critics(self, counter: SizeCounter, critic: CriticSettings) -> None:
        super()._declare_critics(counter, critic)
        counter.values *= 2  # The critics take both observations of a transition in one pass.
