"""Defines the keys and rules that the SAC and DDPG families share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from headrace.configs.networks.obs_keys import is_seen, keys_leading_to, seen_leaves
from headrace.configs.schema.common import Settings
from headrace.configs.schema.rules import Conflict, Inactive, under
from headrace.configs.schema.sections import CONV_KEYS, EncoderSettings, ModelSettings
from headrace.configs.schema.values import Count, DictKeys, NonNegative, Positive, PositiveCount, Rate

if TYPE_CHECKING:
    from headrace.core.specs import LeafSpec, Specs


class ActorCriticModelSettings(ModelSettings, EncoderSettings):
    """The `model` section of an actor-critic. It describes only the encoder, since each network has its own layers."""

    shape_keys = "share_encoder"

    share_encoder: bool = False
    """Whether the actor uses the critics' encoder (their convolutions or `custom_model`). Only the critics train it."""


class ActorCriticSettings(Settings):
    """The keys and rules of every algorithm that has an actor and critics."""

    shape_keys = "twin_q num_critics critic_layer_norm actor_obs_keys critic_obs_keys"
    size_keys = "num_critics"

    train_batch_size: PositiveCount = 256
    num_steps_sampled_before_learning_starts: Count = 1500
    target_network_update_freq: Count = 0
    zero_init_states: bool = True
    model: ActorCriticModelSettings = ActorCriticModelSettings()

    actor_lr: Rate = 1e-3
    """The actor's learning rate. It may be a schedule, `[[env step, rate], ...]`, which is linear between its
    points."""
    critic_lr: Rate = 1e-3
    """The critics' learning rate. It may be a schedule, as for `actor_lr`."""
    twin_q: bool = False
    """Whether to train two critics, or `num_critics`, and use the lowest value (clipped double Q-learning)."""
    num_critics: PositiveCount = 2
    """The number of critics. With `twin_q: false` there is only one."""
    num_target_critics: PositiveCount | None = None
    """If set, each update's target takes the lowest value of only this many critics, drawn at random, as in REDQ."""
    critic_layer_norm: bool = False
    """Whether each of the critics' hidden layers has layer normalisation before its activation."""
    critic_dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    """The dropout rate in each of the critics' hidden layers. As in DroQ, it applies to the target critics too."""
    policy_delay: PositiveCount = 1
    """The number of critic updates for each update of the actor."""
    use_huber: bool = False
    """Whether the critics use the Huber loss instead of half the squared error. The Huber loss undervalues rare, large
    rewards."""
    huber_threshold: Positive = 1.0
    """The TD error beyond which the Huber loss is linear."""
    actor_obs_keys: DictKeys = None
    """The keys of a Dict observation that the actor sees, with dots between nested keys. If unset, it sees all of them.
    A trained policy needs only these, and the action mask."""
    critic_obs_keys: DictKeys = None
    """The keys of a Dict observation that the critics see. If unset, they see all of them."""

    @property
    def critic_count(self) -> int:
        """The number of critics that are built."""
        return self.num_critics if self.twin_q else 1

    def conflicting_keys(self) -> Iterator[Conflict]:
        yield from super().conflicting_keys()
        for key, field in type(self).model_fields.items():
            if not self.supports(key) and getattr(self, key) != field.default:
                yield Conflict(key, f"is not supported by {self.run}. Remove the key.")
        if (self.num_target_critics or 1) > self.critic_count:
            yield Conflict(
                "num_target_critics num_critics twin_q",
                f"num_target_critics is {self.num_target_critics}, but the number of critics is {self.critic_count}. "
                "Lower it, or set twin_q: true and raise num_critics.",
            )
        if self.model.share_encoder and self.actor_obs_keys != self.critic_obs_keys:
            yield Conflict(
                "model.share_encoder actor_obs_keys critic_obs_keys",
                "with model.share_encoder the actor sees what the critics see, so actor_obs_keys and critic_obs_keys "
                "must be the same. Remove share_encoder to give the critics other parts of the observation.",
            )
        if self.is_recurrent and not self.zero_init_states and not self.model.share_encoder:
            yield Conflict(
                "zero_init_states",
                "can be false only with model.share_encoder, since env runners know the actor's state and not the "
                "critics'. Use burn_in_len, or a model.max_seq_len that covers an episode.",
            )

    def conflicting_keys_for(self, specs: "Specs") -> Iterator[Conflict]:
        is_dict = any(leaf.path and isinstance(leaf.path[0], str) for leaf in specs.leaves)
        known = dict.fromkeys(key for leaf in specs.leaves for key in keys_leading_to(leaf))
        for name in ("actor_obs_keys", "critic_obs_keys"):
            unknown = [key for key in getattr(self, name) or [] if key not in known]
            if getattr(self, name) and not is_dict:
                yield Conflict(
                    name, "needs a Dict observation with named parts, and this env has none. Remove the key."
                )
            elif unknown:
                yield Conflict(name, f"the observation has no {' or '.join(unknown)}. Its keys are {', '.join(known)}.")

    def inactive_keys(self) -> Iterator[Inactive]:
        if not self.use_huber:
            yield Inactive("huber_threshold", "without use_huber")
        if not self.twin_q:
            yield Inactive("num_critics num_target_critics", "with twin_q: false")

    def inactive_network_keys_for(self, specs: "Specs") -> Iterator[Inactive]:
        has_image = any(leaf.image_axes and self._is_seen(leaf) for leaf in specs.leaves)
        if not has_image:
            yield Inactive(under("model", CONV_KEYS), "since no network sees an image")
        if not has_image and not self.custom_models and not self.is_recurrent:
            yield Inactive("model.share_encoder", "without an image or a custom_model, as there is nothing to share")

    def policy_leaves(self, specs: "Specs") -> list[int]:
        """Returns the leaves that the actor sees, and the action mask, which applies whether it sees that or not."""
        mask = [] if specs.mask is None else [specs.mask]
        return sorted({*seen_leaves(specs, self.actor_obs_keys), *mask})

    def encoders_by_key(self, leaf: "LeafSpec | None" = None) -> dict[str, list[EncoderSettings]]:
        return super().encoders_by_key() if leaf is None or self._is_seen(leaf) else {}

    def _is_seen(self, leaf: "LeafSpec") -> bool:
        return is_seen(leaf, self.actor_obs_keys) or is_seen(leaf, self.critic_obs_keys)
