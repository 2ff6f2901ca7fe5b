"""Defines the keys and rules that the algorithms which can learn from logged data have in common."""

from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from headrace.configs.schema.data import InputSettings
from headrace.configs.schema.rules import Conflict, Inactive, under
from headrace.configs.schema.sections import EvaluationSettings, LargeUniformReplay, Section
from headrace.configs.schema.shared_keys import Filter
from headrace.configs.schema.spaces import PlainSpace
from headrace.configs.schema.values import Count, NonNegative, PositiveCount, Sources, described

if TYPE_CHECKING:
    from headrace.configs.schema.common import Settings as _Base
else:
    # With `Settings` as its base, the mixin would put the shared keys' defaults in front of each family's own.
    _Base = Section

# These two values of `input` are RLlib's: the run's own env runners, and the paths under `input_config`.
SAMPLER = "sampler"
DATASET = "dataset"

UPDATES_PER_ITERATION = 1000
HELD_OUT_FRACTION = 0.1
FQE_UPDATES = 10_000

GO_ONLINE = "To learn in the env, with the data as a share of each batch, set input: sampler and demonstrations."
_RUNNER_KEYS = """
    num_envs_per_env_runner gym_env_vectorize_mode rollout_fragment_length training_intensity max_policy_lag
    num_steps_sampled_before_learning_starts min_sample_timesteps_per_iteration metrics_num_episodes_for_smoothing
    optimizer.max_weight_sync_delay explore"""


class DataEvaluationSettings(Section):
    """The keys of `data_evaluation`, which judges an offline run's policy by the data alone."""

    held_out: Annotated[
        Annotated[NonNegative, Field(lt=1)] | Literal["auto"], described("a fraction below 1, or auto")
    ] = "auto"
    """The fraction of the episodes that is kept out of training, to measure the TD error and the distance from the
    logged actions on. `auto` means 0.1 without an env, and 0 with one."""
    fqe_updates: Annotated[Count | Literal["auto"], described("a whole number, or auto")] = "auto"
    """The number of updates of fitted Q evaluation, which estimates the policy's discounted return when the run ends.
    0 turns it off. `auto` means 10,000 without an env, and 0 with one."""
    fqe_interval: PositiveCount | None = None
    """If set, fitted Q evaluation also runs after every so many iterations."""

    def held_out_fraction(self, has_env: bool) -> float:
        if self.held_out == "auto":
            return 0.0 if has_env else HELD_OUT_FRACTION
        return self.held_out

    def num_fqe_updates(self, has_env: bool) -> int:
        """Returns the length of fitted Q evaluation. An interval asks for it even if there is an env."""
        if self.fqe_updates == "auto":
            return 0 if has_env and not self.fqe_interval else FQE_UPDATES
        return self.fqe_updates


class OfflineKeys(_Base):
    """A mixin for an algorithm that can learn from `input`. It comes before the family's settings among the bases."""

    # An update's cost, as a multiple of one forward and backward pass of every network. It sizes the blocks.
    update_cost: ClassVar[int] = 1
    why_no_memory: ClassVar[str] = "which learns from single logged transitions. frame_stack gives it memory"

    train_batch_size: PositiveCount = 256
    observation_filter: Filter = "MeanStdFilter"
    replay_buffer_config: LargeUniformReplay = LargeUniformReplay()
    evaluation_config: EvaluationSettings = EvaluationSettings()

    input: Sources = []
    """The logged data to learn from: a file, a folder, a glob, a run directory, `minari:ID`, or a list of these.
    `dataset` means `input_config.paths`. With `sampler`, the algorithm learns online, in the env."""
    input_config: InputSettings = InputSettings()
    observation_space: PlainSpace = None
    """The observation space of a run without an env, written as `action_space` is. If unset, the data decides it."""
    action_space: PlainSpace = None
    """The action space of a run without an env: a Gymnasium space, `{low: [-2], high: [2]}` or `{n: 3}`. If unset, the
    data decides it."""
    updates_per_iteration: Annotated[PositiveCount | Literal["auto"], described("a whole number, or auto")] = "auto"
    """The least number of updates in an iteration of an offline run. `auto` means 1,000, unless
    `min_train_timesteps_per_iteration` or `min_time_s_per_iteration` is set."""
    data_evaluation: DataEvaluationSettings = DataEvaluationSettings()

    @property
    def is_offline(self) -> bool:
        return bool(self.input) and self.input != [SAMPLER]

    @property
    def sources(self) -> list[str]:
        """Where the data of an offline run comes from."""
        return self.input_config.paths if self.input == [DATASET] else self.input

    @property
    def needs_next_action(self) -> bool:
        """Whether each transition must hold the action that the data has next."""
        return False

    @property
    def updates_per_env_step(self) -> Fraction:
        """An offline run makes no env steps, so each key that counts them counts its updates."""
        return Fraction(1) if self.is_offline else super().updates_per_env_step

    @property
    def least_updates_per_iteration(self) -> int:
        if self.updates_per_iteration != "auto":
            return self.updates_per_iteration
        return 1 if self.min_train_timesteps_per_iteration or self.min_time_s_per_iteration else UPDATES_PER_ITERATION

    def conflicting_keys(self) -> Iterator[Conflict]:
        yield from super().conflicting_keys()
        if not self.is_offline:
            return
        if SAMPLER in self.input:
            yield Conflict("input", f"cannot list sampler beside data. {GO_ONLINE}")
        if self.demonstrations.source:
            yield Conflict("demonstrations.source", f"cannot be used beside input, which takes a list. {GO_ONLINE}")
        if not self.sources:
            yield Conflict("input", "is dataset, so input_config.paths must name the data.")
        if self.replay_buffer_config.worker_side_prioritization:
            key = "replay_buffer_config.worker_side_prioritization"
            yield Conflict(key, "needs env runners, and an offline run has none. Set it to false.")

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from super().inactive_keys()
        if not self.is_offline:
            keys = "input_config observation_space action_space updates_per_iteration data_evaluation"
            yield Inactive(keys, "without data as input")
            return
        yield Inactive(_RUNNER_KEYS, "in an offline run, which has no env runner")
        yield Inactive("replay_buffer_config.capacity", "in an offline run, whose replay holds all the data")
        if not self.evaluation_config.explore:
            yield Inactive("exploration_config", "in an offline run, unless evaluation_config.explore is set")
        if self.input != [DATASET]:
            yield Inactive("input_config.paths", "unless input is dataset")
        if self.data_evaluation.fqe_updates == 0:
            yield Inactive(under("data_evaluation", "fqe_interval"), "with fqe_updates: 0")
