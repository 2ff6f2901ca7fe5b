"""Declares the keys of an RL Zoo entry that Headrace honours, with the defaults of SB3 2.9 and of its TQC and QR-DQN.

`known_keys.py` has the keys that are refused or that have no effect.
"""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from headrace.configs.schema.hindsight import Strategy
from headrace.configs.schema.values import (
    WITHOUT_MODULE,
    Count,
    NonNegative,
    NStep,
    Positive,
    PositiveCount,
    Real,
    Share,
    Tau,
    Wrapper,
    described,
)


class LearningRate(NamedTuple):
    """A learning rate that is constant, or that falls linearly to 0 over the run."""

    initial: float
    falls: bool = False


class EntropyCoefficient(NamedTuple):
    """SAC's temperature, which is learned or fixed."""

    initial: float
    is_learned: bool


def _learning_rate(value: Any) -> LearningRate:
    falls = isinstance(value, str) and value.startswith("lin_")
    return LearningRate(TypeAdapter(NonNegative).validate_python(value.removeprefix("lin_") if falls else value), falls)


def _entropy_coefficient(value: Any) -> EntropyCoefficient:
    if value == "auto":
        return EntropyCoefficient(1.0, is_learned=True)
    if isinstance(value, str) and value.startswith("auto_"):
        return EntropyCoefficient(TypeAdapter(Positive).validate_python(value.removeprefix("auto_")), is_learned=True)
    return EntropyCoefficient(TypeAdapter(NonNegative).validate_python(value), is_learned=False)


def _with_unit(frequency: Any) -> Any:
    return frequency if isinstance(frequency, list | tuple) else (frequency, "step")


def _as_list(wrappers: Any) -> Any:
    return wrappers if isinstance(wrappers, list) else [wrappers]


def _for_both_networks(widths: Any) -> Any:
    return {"pi": widths, "qf": widths} if isinstance(widths, list) else widths


def _strategy_name(name: Any) -> Any:
    """Returns `future` for `FUTURE` and for `GoalSelectionStrategy.FUTURE`."""
    return name.rpartition(".")[2].lower() if isinstance(name, str) else name


def _not_zero(steps: int) -> int:
    if steps == 0:
        raise ValueError("must not be 0")
    return steps


class Arguments(BaseModel):
    """A group of SB3's keyword arguments that refuses unknown ones."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Normalization(Arguments):
    """The arguments of `VecNormalize`."""

    norm_obs: bool = True
    norm_reward: bool = True


class AtariArguments(Arguments):
    """The arguments of `AtariWrapper`. Those with a single value are fixed in Headrace's preprocessing."""

    screen_size: PositiveCount = 84
    clip_reward: bool = True
    noop_max: Literal[30] = 30
    frame_skip: Literal[4] = 4
    terminal_on_life_loss: Literal[True] = True
    action_repeat_probability: Annotated[Annotated[float, Field(ge=0, le=0)], described("0")] = 0


class BufferArguments(Arguments):
    """The `replay_buffer_kwargs`. The last two are those of `HerReplayBuffer`."""

    handle_timeout_termination: Annotated[
        Literal[True], described("true, since Headrace always bootstraps at a time limit")
    ] = True
    n_sampled_goal: Count = 4
    goal_selection_strategy: Annotated[Strategy, BeforeValidator(_strategy_name)] = "future"


class PolicyArguments(Arguments):
    """The `policy_kwargs` of every algorithm."""

    activation_fn: Annotated[Literal["ReLU", "Tanh", "ELU", "SiLU"], WITHOUT_MODULE] = "ReLU"
    optimizer_class: Annotated[Literal["Adam"], WITHOUT_MODULE] = "Adam"
    normalize_images: Literal[True] = True


class AdamArguments(Arguments):
    eps: Positive = 1e-8


class QPolicyArguments(PolicyArguments):
    net_arch: list[PositiveCount] | None = None
    optimizer_kwargs: AdamArguments = AdamArguments()


class QRDQNPolicyArguments(QPolicyArguments):
    n_quantiles: Annotated[PositiveCount, Field(ge=2), described("a whole number of at least 2")] = 200


class ActorAndCriticWidths(Arguments):
    pi: list[PositiveCount]
    qf: list[PositiveCount]


class ActorCriticPolicyArguments(PolicyArguments):
    net_arch: Annotated[
        ActorAndCriticWidths | None,
        BeforeValidator(_for_both_networks),
        described("a list of widths, or dict(pi=[...], qf=[...])"),
    ] = None
    n_critics: PositiveCount = 2
    share_features_extractor: bool = False


class DDPGPolicyArguments(ActorCriticPolicyArguments):
    n_critics: PositiveCount = 1


class TQCPolicyArguments(ActorCriticPolicyArguments):
    n_quantiles: PositiveCount = 25


Rate = Annotated[Any, AfterValidator(_learning_rate), described("a number of at least 0, or lin_ and such a number")]
Frequency = Annotated[
    tuple[PositiveCount, Literal["step", "episode"]],
    BeforeValidator(_with_unit),
    described('a number of steps, or [number, "step"] or [number, "episode"]'),
]


class OffPolicyArguments(Arguments):
    """The keys that RL Zoo reads itself, and the arguments that all of SB3's off-policy algorithms take."""

    n_timesteps: PositiveCount
    n_envs: PositiveCount = 1
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    env_wrapper: Annotated[list[Wrapper], BeforeValidator(_as_list)] = Field(default_factory=list)
    frame_stack: PositiveCount = 1
    normalize: Annotated[Normalization | None, BeforeValidator(lambda on: {} if on is True else on or None)] = None

    policy: Literal["MlpPolicy", "CnnPolicy", "MultiInputPolicy"] = "MlpPolicy"
    learning_rate: Rate = LearningRate(1e-3)
    buffer_size: PositiveCount = 1_000_000
    replay_buffer_class: Annotated[Literal["ReplayBuffer", "DictReplayBuffer", "HerReplayBuffer"], WITHOUT_MODULE] = (
        "ReplayBuffer"
    )
    replay_buffer_kwargs: BufferArguments = BufferArguments()
    learning_starts: Count = 100
    batch_size: PositiveCount = 256
    tau: Tau = 0.005
    gamma: Share = 0.99
    n_steps: NStep = 1
    train_freq: Frequency = (1, "step")
    gradient_steps: Annotated[
        int, Field(ge=-1), AfterValidator(_not_zero), described("a whole number of at least 1, or -1")
    ] = 1
    stats_window_size: PositiveCount = 100
    seed: Count | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"


class DQNArguments(OffPolicyArguments):
    learning_rate: Rate = LearningRate(1e-4)
    batch_size: PositiveCount = 32
    tau: Tau = 1.0
    train_freq: Frequency = (4, "step")

    target_update_interval: PositiveCount = 10_000
    exploration_fraction: NonNegative = 0.1
    exploration_initial_eps: Share = 1.0
    exploration_final_eps: Share = 0.05
    max_grad_norm: Positive = 10
    policy_kwargs: QPolicyArguments = QPolicyArguments()


class QRDQNArguments(DQNArguments):
    learning_rate: Rate = LearningRate(5e-5)
    exploration_fraction: NonNegative = 0.005
    exploration_final_eps: Share = 0.01
    max_grad_norm: Positive | None = None  # type: ignore[assignment]
    policy_kwargs: QRDQNPolicyArguments = QRDQNPolicyArguments()


class SACArguments(OffPolicyArguments):
    learning_rate: Rate = LearningRate(3e-4)

    ent_coef: Annotated[
        Any, AfterValidator(_entropy_coefficient), described("a number of at least 0, auto, or auto_ and a number")
    ] = EntropyCoefficient(1.0, is_learned=True)
    target_entropy: Annotated[Real | Literal["auto"], described("a number, or auto")] = "auto"
    target_update_interval: PositiveCount = 1
    policy_kwargs: ActorCriticPolicyArguments = ActorCriticPolicyArguments()


class TQCArguments(SACArguments):
    top_quantiles_to_drop_per_net: Count = 2
    policy_kwargs: TQCPolicyArguments = TQCPolicyArguments()


class NoiseArguments(OffPolicyArguments):
    """The keys from which RL Zoo makes the `action_noise` of a deterministic policy."""

    noise_type: Literal["normal", "ornstein-uhlenbeck"] | None = None
    noise_std: NonNegative | None = None


class DDPGArguments(NoiseArguments):
    policy_kwargs: DDPGPolicyArguments = DDPGPolicyArguments()


class TD3Arguments(NoiseArguments):
    policy_delay: PositiveCount = 2
    target_policy_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5
    policy_kwargs: ActorCriticPolicyArguments = ActorCriticPolicyArguments()


ARGUMENTS: dict[str, type[OffPolicyArguments]] = {
    "DQN": DQNArguments,
    "SAC": SACArguments,
    "TQC": TQCArguments,
    "DDPG": DDPGArguments,
    "TD3": TD3Arguments,
    "QRDQN": QRDQNArguments,
}
# These algorithms of SB3's are switches of one of Headrace's. The others have the same name in both.
RUN_AS = {"QRDQN": "DQN"}
