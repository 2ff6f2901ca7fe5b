"""Every config key with its type, range and default. Names and defaults are RLlib's."""

import math
from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, WrapValidator


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _ascending(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    if any(later[0] <= earlier[0] for earlier, later in pairwise(points)):
        raise ValueError("must have steps that increase")
    return points


def _described(expected: str) -> WrapValidator:
    """One plain message for a key that takes several types, in place of one message for each."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"must be {expected}") from None

    return WrapValidator(validate)


_Number = BeforeValidator(_not_bool)
Count = Annotated[int, Field(ge=0), _Number]
PositiveCount = Annotated[int, Field(ge=1), _Number]
Real = Annotated[float, Field(allow_inf_nan=False), _Number]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Number]
Share = Annotated[float, Field(ge=0, le=1), _Number]
Tau = Annotated[float, Field(gt=0, le=1), _Number]
NStep = Annotated[int, Field(ge=1, le=255), _Number]
Schedule = list[tuple[int, float]]
_SCHEDULE = "a list of [env step, value] pairs whose steps increase"
Rate = Annotated[
    NonNegative | Annotated[list[tuple[Count, NonNegative]], Field(min_length=1), AfterValidator(_ascending)],
    _described(f"a number of at least 0, or {_SCHEDULE}"),
]
Epsilon = Annotated[
    Share | Annotated[list[tuple[Count, Share]], Field(min_length=1), AfterValidator(_ascending)],
    _described(f"a number from 0 to 1, or {_SCHEDULE}"),
]
FragmentLength = Annotated[PositiveCount | Literal["auto"], _described("a whole number of at least 1, or auto")]
Activation = Literal["relu", "tanh", "elu", "swish", "silu", "linear"]
THRESHOLD: TypeAdapter[float] = TypeAdapter(Real)

UNIFORM_BUFFERS = ("EpisodeReplayBuffer", "ReplayBuffer", "MultiAgentReplayBuffer", "MultiAgentEpisodeReplayBuffer")
PRIORITIZED_BUFFERS = (
    "PrioritizedEpisodeReplayBuffer",
    "PrioritizedReplayBuffer",
    "MultiAgentPrioritizedReplayBuffer",
    "MultiAgentPrioritizedEpisodeReplayBuffer",
)
BufferType = Annotated[
    Literal[(*UNIFORM_BUFFERS, *PRIORITIZED_BUFFERS)],  # type: ignore[valid-type]
    BeforeValidator(lambda name: name.rpartition(".")[2] if isinstance(name, str) else name),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class ModelSettings(Section):
    fcnet_hiddens: list[PositiveCount] = [256, 256]
    fcnet_activation: Activation = "tanh"


class SACModelSettings(ModelSettings):
    fcnet_activation: Activation = "relu"


class ReplaySettings(Section):
    type: BufferType = "PrioritizedEpisodeReplayBuffer"
    capacity: PositiveCount = 50_000
    alpha: Annotated[float, Field(ge=0, le=4), _Number] = 0.6
    beta: Share = 0.4
    prioritized_replay_eps: Positive = 1e-6
    worker_side_prioritization: bool = False

    @property
    def prioritized(self) -> bool:
        return self.type in PRIORITIZED_BUFFERS and self.alpha > 0


class ApexReplaySettings(ReplaySettings):
    capacity: PositiveCount = 2_000_000
    worker_side_prioritization: bool = True


class SACReplaySettings(ReplaySettings):
    capacity: PositiveCount = 1_000_000


class EpsilonExploration(Section):
    type: Literal["EpsilonGreedy", "PerWorkerEpsilonGreedy"] = "EpsilonGreedy"


class ApexExploration(EpsilonExploration):
    type: Literal["EpsilonGreedy", "PerWorkerEpsilonGreedy"] = "PerWorkerEpsilonGreedy"


class SamplingExploration(Section):
    type: Literal["StochasticSampling"] = "StochasticSampling"
    random_timesteps: Count = 0


class OptimizerSettings(Section):
    max_weight_sync_delay: PositiveCount | None = None


class ApexOptimizerSettings(OptimizerSettings):
    max_weight_sync_delay: PositiveCount | None = 400


class CheckpointSettings(Section):
    checkpoint_frequency: Count = 0
    num_to_keep: PositiveCount | None = None


class Settings(Section):
    """The keys that all algorithms share."""

    run: ClassVar[str]
    discrete_actions: ClassVar[bool]
    ape_x: ClassVar[bool] = False

    seed: Count | None = None
    env_config: dict[Any, Any] = {}
    gym_env_vectorize_mode: Annotated[
        Literal["SYNC", "ASYNC", "VECTOR_ENTRY_POINT"],
        BeforeValidator(lambda mode: mode.upper() if isinstance(mode, str) else mode),
    ] = "SYNC"
    frame_stack: PositiveCount = 1
    explore: bool = True

    num_env_runners: Count = 0
    num_envs_per_env_runner: PositiveCount = 1
    num_gpus: Share | None = None

    rollout_fragment_length: FragmentLength = "auto"
    train_batch_size: PositiveCount = 32
    training_intensity: Positive | None = None
    num_steps_sampled_before_learning_starts: Count = 1000
    max_policy_lag: PositiveCount = 256
    optimizer: OptimizerSettings = OptimizerSettings()

    gamma: Share = 0.99
    n_step: NStep = 1
    target_network_update_freq: Count = 500
    tau: Tau = 1.0
    grad_clip: Positive | None = None
    replay_buffer_config: ReplaySettings = ReplaySettings()
    store_buffer_in_checkpoints: bool = True

    metrics_num_episodes_for_smoothing: PositiveCount = 100
    min_sample_timesteps_per_iteration: Count = 1000
    min_time_s_per_iteration: NonNegative | None = None

    restart_failed_env_runners: bool = True
    max_num_env_runner_restarts: Count = 1000
    delay_between_env_runner_restarts_s: NonNegative = 60.0
    num_consecutive_env_runner_failures_tolerance: Count = 100
    env_runner_health_probe_timeout_s: Positive = 60.0
    env_runner_restore_timeout_s: Positive = 1800.0
    stall_timeout_s: Positive = 600.0

    @property
    def runners(self) -> int:
        """With `num_env_runners: 0` there is still one, in the driver's process."""
        return max(1, self.num_env_runners)

    @property
    def updates_per_env_step(self) -> Fraction:
        if self.training_intensity is not None or self.ape_x:
            return Fraction(str(self.training_intensity or 1)) / self.train_batch_size
        length = self.n_step if self.rollout_fragment_length == "auto" else self.rollout_fragment_length
        return Fraction(1, length * self.num_envs_per_env_runner * self.runners)

    @property
    def updates_per_target_sync(self) -> int:
        """RLlib counts the period in env steps, but in trained transitions for Ape-X."""
        per_unit = Fraction(1, self.train_batch_size) if self.ape_x else self.updates_per_env_step
        return max(1, math.ceil(self.target_network_update_freq * per_unit))


class DQNSettings(Settings):
    run = "DQN"
    discrete_actions = True

    lr: Rate = 5e-4
    adam_epsilon: Positive = 1e-8
    grad_clip: Positive | None = 40.0
    td_error_loss_fn: Literal["huber", "mse"] = "huber"
    double_q: bool = True
    dueling: bool = True
    model: ModelSettings = ModelSettings()
    hiddens: list[PositiveCount] = [256]
    epsilon: Epsilon = [(0, 1.0), (10_000, 0.02)]
    exploration_config: EpsilonExploration = EpsilonExploration()

    @property
    def epsilon_ladder(self) -> bool:
        """As in RLlib, a run without remote runners follows `epsilon` whatever the type."""
        return self.exploration_config.type == "PerWorkerEpsilonGreedy" and self.num_env_runners > 0


class ApexSettings(DQNSettings):
    run = "APEX"
    ape_x = True

    num_env_runners: Count = 32
    rollout_fragment_length: FragmentLength = 50
    train_batch_size: PositiveCount = 512
    training_intensity: Positive | None = 1.0
    num_steps_sampled_before_learning_starts: Count = 50_000
    optimizer: ApexOptimizerSettings = ApexOptimizerSettings()
    n_step: NStep = 3
    target_network_update_freq: Count = 500_000
    replay_buffer_config: ApexReplaySettings = ApexReplaySettings()
    exploration_config: ApexExploration = ApexExploration()
    min_sample_timesteps_per_iteration: Count = 25_000
    min_time_s_per_iteration: NonNegative | None = 30.0


class SACSettings(Settings):
    run = "SAC"
    discrete_actions = False

    train_batch_size: PositiveCount = 256
    num_steps_sampled_before_learning_starts: Count = 1500
    target_network_update_freq: Count = 0
    tau: Tau = 0.005
    replay_buffer_config: SACReplaySettings = SACReplaySettings()
    min_sample_timesteps_per_iteration: Count = 100
    min_time_s_per_iteration: NonNegative | None = 1.0

    actor_lr: Rate = 3e-4
    critic_lr: Rate = 3e-4
    alpha_lr: Rate = 3e-4
    initial_alpha: NonNegative = 1.0
    target_entropy: Annotated[Real | Literal["auto"], _described("a number, or auto")] = "auto"
    twin_q: bool = True
    q_model_config: SACModelSettings = SACModelSettings()
    policy_model_config: SACModelSettings = SACModelSettings()
    exploration_config: SamplingExploration = SamplingExploration()


ALGORITHMS: dict[str, type[Settings]] = {each.run: each for each in (DQNSettings, ApexSettings, SACSettings)}
