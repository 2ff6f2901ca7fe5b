"""Defines the nested sections of a config that several algorithms use.

The string under each key is its entry in the config reference.
"""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from headrace.configs.schema.initializers import checked_initializers
from headrace.configs.schema.intervals import IntervalValue
from headrace.configs.schema.rules import Inactive, under
from headrace.configs.schema.values import (
    PRIORITIZED_BUFFERS,
    WITHOUT_MODULE,
    Activation,
    BufferType,
    ConvFilters,
    Count,
    ImportPath,
    InheritedActivation,
    NoiseRepeat,
    NonNegative,
    Positive,
    PositiveCount,
    Share,
)

KeyList = Literal["shape_keys", "size_keys", "width_keys"]

# These keys of an encoder describe its convolutions, and so have an effect only on images.
CONV_KEYS = "conv_filters conv_activation impala_channels impala_spectral_norm impala_pool_size"


class Section(BaseModel):
    """An immutable group of config keys that refuses unknown ones.

    A class names only its own keys in the three lists below, separated by spaces. `declared_keys` adds those of its
    bases and of its nested sections.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), serialize_by_alias=True, defer_build=True
    )

    # These keys determine the networks or the stored transitions, so a resumed run may not change them.
    shape_keys: ClassVar[str] = ""
    # These keys can make the learner large, so a message about too little memory may name them.
    size_keys: ClassVar[str] = ""
    # These keys hold lists of dense layer widths. They count as shape keys and as size keys too.
    width_keys: ClassVar[str] = ""

    @classmethod
    def declared_keys(cls, *lists: KeyList) -> list[str]:
        """Returns the dotted keys that this class, its bases and its nested sections name in these lists."""
        keys: list[str] = []
        for base in reversed(cls.__mro__):
            for list_name in lists:
                keys += vars(base).get(list_name, "").split()
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                keys += [f"{name}.{key}" for key in field.default.declared_keys(*lists)]
        return keys


def with_module_as_class(section: Any) -> Any:
    """Returns a section's keys with a Flax module's class and fields in place of its instance, for checkpoints."""
    module = section.get("custom_model") if isinstance(section, dict) else None
    if isinstance(module, type) or not (dataclasses.is_dataclass(module) and hasattr(module, "apply")):
        return section
    arguments = {}
    for field in dataclasses.fields(module):
        value = getattr(module, field.name)
        # A checkpoint could not keep a default such as an activation function, and has no need to.
        is_default_object = value is field.default and not isinstance(value, int | float | str | tuple | None)
        if field.init and field.name not in ("name", "parent") and not is_default_object:
            arguments[field.name] = value
    given = section.get("custom_model_config") or {}
    merged = arguments | given if isinstance(given, dict) else given
    return section | {"custom_model": type(module), "custom_model_config": merged}


class EncoderSettings(Section):
    """The keys of an encoder, which turns observations into features."""

    shape_keys = f"{CONV_KEYS} custom_model custom_model_config"
    size_keys = "conv_filters impala_channels impala_pool_size"

    conv_filters: ConvFilters | None = None
    """The convolutions for images. Each is `[channels, kernel, stride]`, optionally followed by the padding `same` or
    `valid`. If unset, they are chosen by the image's size."""
    conv_activation: Activation = "relu"
    """The activation after each convolution."""
    impala_channels: list[PositiveCount] | None = None
    """The channels of each stage of IMPALA's residual encoder, such as `[16, 32, 32]`. If set, that encoder takes the
    place of `conv_filters`. Each stage halves the image's height and width."""
    impala_spectral_norm: bool | None = None
    """Whether the IMPALA encoder divides each residual convolution's kernel by its largest singular value."""
    impala_pool_size: PositiveCount | None = None
    """The height and width to which an adaptive max-pool brings the IMPALA encoder's output. If unset, it has none."""
    custom_model: ImportPath | None = None
    """A Flax module of your own that turns observations into features, as `module:Name`, a class or an instance."""
    custom_model_config: dict[str, Any] = {}
    """The keyword arguments of `custom_model`."""
    initializers: Annotated[dict[str, Any], AfterValidator(checked_initializers)] = {}
    """How the [first weights](rllib.md#initial-weights) are drawn, as in `{fcnet_kernel: {name: orthogonal, gain:
    2}}`. RLlib's `*_initializer` keys are read into it. Those in `model` apply to every network."""

    @model_validator(mode="before")
    @classmethod
    def _take_module_apart(cls, section: Any) -> Any:
        return with_module_as_class(section)


class NetworkSettings(EncoderSettings):
    """The keys of an encoder and of the dense layers that follow it."""

    shape_keys = "fcnet_activation post_fcnet_activation"
    width_keys = "fcnet_hiddens post_fcnet_hiddens"

    conv_activation: InheritedActivation = "auto"  # type: ignore[assignment]
    """The activation after each convolution. `auto` takes the value of `model.conv_activation`."""
    fcnet_hiddens: list[PositiveCount] = [256, 256]
    """The widths of the dense layers after the encoder. They are skipped if images or `custom_model` give all the
    features, except in a critic that takes the action as an input."""
    fcnet_activation: Activation = "relu"
    """The activation after each layer of `fcnet_hiddens`."""
    post_fcnet_hiddens: list[PositiveCount] = []
    """The widths of further dense layers, which come after all the others in this section and are never skipped."""
    post_fcnet_activation: Activation = "relu"
    """The activation after each layer of `post_fcnet_hiddens`."""


class CriticSettings(NetworkSettings):
    """The keys of a critic's network, which takes the action as an input if actions are continuous."""

    shape_keys = "fusionnet_activation"
    width_keys = "fusionnet_hiddens"

    fusionnet_hiddens: list[PositiveCount] = []
    """The widths of dense layers between `fcnet_hiddens` and `post_fcnet_hiddens`. They are built only for
    continuous actions."""
    fusionnet_activation: Activation = "tanh"
    """The activation after each layer of `fusionnet_hiddens`."""


class ModelSettings(Section):
    """The keys that `model` has in every algorithm: those of the Atari preprocessing, and of a recurrent policy."""

    shape_keys = "use_lstm lstm_cell_size max_seq_len lstm_use_prev_action lstm_use_prev_reward"
    size_keys = "lstm_cell_size max_seq_len"

    dim: PositiveCount = 84
    """The height and width, in pixels, to which Atari frames are resized."""
    framestack: bool = True
    """Whether to stack four Atari frames. `frame_stack` overrides it."""
    use_lstm: bool = False
    """Whether the networks have [memory](memory.md): an LSTM after the encoder, or a `custom_model` that is a
    recurrent cell. The replay then holds sequences."""
    lstm_cell_size: PositiveCount = 256
    """The number of the LSTM's units."""
    max_seq_len: PositiveCount = 20
    """The number of steps in a sequence, which includes `burn_in_len`. Gradients reach back no further."""
    lstm_use_prev_action: bool = False
    """Whether the previous action is an input of the LSTM."""
    lstm_use_prev_reward: bool = False
    """Whether the previous reward is an input of the LSTM."""


class QModelSettings(ModelSettings, NetworkSettings):
    """The `model` section of an algorithm that has a single network."""

    conv_activation: InheritedActivation = "relu"
    """The activation after each convolution."""
    fcnet_activation: Activation = "tanh"


class ReplaySettings(Section):
    """The keys of `replay_buffer_config`. The subclasses only change defaults."""

    shape_keys = "replay_burn_in"
    size_keys = "replay_burn_in"

    type: BufferType = "PrioritizedEpisodeReplayBuffer"
    """How transitions are sampled: `PrioritizedEpisodeReplayBuffer` by priority, or `EpisodeReplayBuffer` uniformly.
    RLlib's other names for these work too."""
    capacity: PositiveCount = 50_000
    """The number of transitions that the replay holds, over all shards."""
    alpha: Annotated[NonNegative, Field(le=4)] = 0.6
    """The priority exponent. A transition is sampled with a probability proportional to (priority + eps) ** alpha."""
    beta: Share = 0.4
    """The exponent of the importance-sampling weights."""
    prioritized_replay_eps: Positive = 1e-6
    """The eps that is added to every priority, so that every transition can be sampled."""
    worker_side_prioritization: bool = False
    """Whether env runners compute each transition's first priority. Otherwise it gets the highest priority so far."""
    replay_burn_in: Count = 0
    """A burn-in, like `burn_in_len`, whose steps are added to `model.max_seq_len`."""

    @property
    def prioritized(self) -> bool:
        """Whether sampling uses priorities. With an `alpha` of 0 it is uniform, whatever the type."""
        return self.type in PRIORITIZED_BUFFERS and self.alpha > 0


class UniformReplay(ReplaySettings):
    type: BufferType = "EpisodeReplayBuffer"


class LargeReplay(ReplaySettings):
    capacity: PositiveCount = 1_000_000


class LargeUniformReplay(UniformReplay):
    capacity: PositiveCount = 1_000_000


QExplorationType = Annotated[Literal["EpsilonGreedy", "PerWorkerEpsilonGreedy", "SoftQ"], WITHOUT_MODULE]


class QExploration(Section):
    """The `exploration_config` of the Q-learning family."""

    type: QExplorationType = "EpsilonGreedy"
    """`EpsilonGreedy` follows `epsilon`, `PerWorkerEpsilonGreedy` gives each env runner a fixed epsilon from 0.4 down
    to 0.4 ** 8, and `SoftQ` samples from a softmax of the Q-values."""
    temperature: Positive = 1.0
    """The temperature of `SoftQ`, which samples actions from softmax(Q / temperature)."""


class SamplingExploration(Section):
    """The `exploration_config` of an algorithm that explores by sampling from its policy."""

    type: Annotated[Literal["StochasticSampling"], WITHOUT_MODULE] = "StochasticSampling"
    """The only type is `StochasticSampling`, which samples actions from the policy."""
    random_timesteps: Count = 0
    """The number of env steps at the start of a run in which actions are uniformly random."""
    max_noise_repeat: NoiseRepeat = 1
    """The most steps for which one draw of the noise is held. A draw lasts k steps with a probability proportional to
    1 / k ** 2. With 1, every step has a new draw."""


NoiseType = Annotated[
    Literal["OrnsteinUhlenbeckNoise", "GaussianNoise", "PerWorkerOrnsteinUhlenbeckNoise", "PerWorkerGaussianNoise"],
    WITHOUT_MODULE,
]


class NoiseExploration(Section):
    """The `exploration_config` of an algorithm that adds noise to the actions of a deterministic policy."""

    type: NoiseType = "OrnsteinUhlenbeckNoise"
    """The action noise is `OrnsteinUhlenbeckNoise` or `GaussianNoise`. With `PerWorker` before either name, each env
    runner has its own fixed noise scale."""
    random_timesteps: Count = 1000
    """The number of env steps at the start of a run in which actions are uniformly random."""
    initial_scale: NonNegative = 1.0
    """The factor on the noise when the random steps end."""
    final_scale: NonNegative = 0.02
    """The factor on the noise after `scale_timesteps` more env steps, and from then on."""
    scale_timesteps: Count = 10_000
    """The number of env steps over which the factor moves linearly from `initial_scale` to `final_scale`."""
    stddev: NonNegative = 0.1
    """The standard deviation of Gaussian noise, in `noise_units`."""
    ou_base_scale: NonNegative = 0.1
    """A constant factor on Ornstein-Uhlenbeck noise. The noise is the product of this, the current scale, the
    process's state and the action's range."""
    ou_theta: Share = 0.15
    """The fraction by which the Ornstein-Uhlenbeck state moves towards 0 in each step."""
    ou_sigma: NonNegative = 0.2
    """The standard deviation of the random change to the Ornstein-Uhlenbeck state in each step."""
    max_noise_repeat: NoiseRepeat = 1
    """The most steps for which one draw of the noise is held. A draw lasts k steps with a probability proportional to
    1 / k ** 2. With 1, every step has a new draw."""

    def inactive_keys(self, has_remote_runners: bool) -> Iterator[Inactive]:
        """Yields the keys of this section that the type of noise, or its schedule, leaves unused."""
        section = "exploration_config"
        other_noise = "ou_base_scale ou_theta ou_sigma" if "Gaussian" in self.type else "stddev"
        yield Inactive(under(section, other_noise), f"with {self.type}")
        if self.type.startswith("PerWorker") and has_remote_runners:
            schedule = under(section, "initial_scale final_scale scale_timesteps")
            yield Inactive(schedule, f"on training with {self.type}, which gives each runner a fixed scale")
        if self.initial_scale == self.final_scale:
            yield Inactive(under(section, "scale_timesteps"), "while initial_scale and final_scale are equal")


class OptimizerSettings(Section):
    """The keys of `optimizer`, which is RLlib's name for Ape-X's data flow and has nothing to do with Adam."""

    num_replay_buffer_shards: PositiveCount = 1
    """The number of replay shards. Each env runner writes to one, so there are never more shards than runners."""
    max_weight_sync_delay: PositiveCount | None = None
    """The largest number of env steps that an env runner takes with one set of weights."""


class EvaluationSettings(Section):
    """The keys of `evaluation_config`, in which evaluation differs from training."""

    explore: bool = False
    """Whether evaluation explores as training does. Otherwise its actions are greedy."""
    env_config: dict[Any, Any] = {}
    """Values that are merged into `env_config` for evaluation."""


class SamplingEvaluation(EvaluationSettings):
    explore: bool = True


class WandbSettings(Section):
    """The keys of `wandb`, which stands beside `config`."""

    project: str | None = None
    """The Weights & Biases project to which every result is also logged."""
    entity: str | None = None
    """The user or team that owns the project."""
    group: str | None = None
    """The group of the run. If unset, it is the experiment's name with its grid values other than the seed."""
    mode: Literal["online", "offline"] | None = None
    """Whether to log `online` or `offline`. If unset, `WANDB_MODE` decides, and without that it is online."""


class CheckpointSettings(Section):
    """The keys of `checkpoint_config`, which stands beside `config`."""

    checkpoint_frequency: IntervalValue = 0
    """The interval between checkpoints: a number of iterations, env steps as in `5000 steps`, or time as in `30 s`,
    `10 min` or `2 h`. With 0, there is only the rolling one and one at the end."""
    rolling_interval_s: Positive | None = 60.0
    """After this many seconds without a checkpoint, a rolling checkpoint is written, which the next one replaces.
    `null` turns this off."""
    num_to_keep: PositiveCount | None = None
    """The number of checkpoints to keep: the best by `checkpoint_score_attribute` if that is set, and otherwise the
    latest. The newest is always kept."""
    checkpoint_score_attribute: str | None = None
    """The result key by which checkpoints are ranked."""
    checkpoint_score_order: Literal["max", "min"] = "max"
    """Whether the highest score (`max`) or the lowest (`min`) is the best."""
