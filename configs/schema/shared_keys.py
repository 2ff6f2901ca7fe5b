"""Defines the config keys that all algorithms share. Their names and defaults are RLlib's.

The string under each key is its entry in the config reference.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from headrace.configs.schema.data import DemonstrationSettings
from headrace.configs.schema.hindsight import Hindsight
from headrace.configs.schema.intervals import IntervalValue
from headrace.configs.schema.sections import (
    EvaluationSettings,
    ModelSettings,
    OptimizerSettings,
    ReplaySettings,
    Section,
)
from headrace.configs.schema.values import (
    Augmentation,
    Callbacks,
    Count,
    FragmentLength,
    Gpus,
    InfoMetrics,
    NonNegative,
    NStepOrRange,
    Positive,
    PositiveCount,
    RewardClip,
    Share,
    Tau,
    Wrapper,
)


def _vectorize_mode_name(mode: object) -> str:
    """Returns the name of a mode that is given in any case, or as a member of Gymnasium's enum."""
    return str(getattr(mode, "value", mode)).upper()


def _filter_name(name: object) -> str:
    """Returns the name of a filter, reading RLlib's `ConcurrentMeanStdFilter` as `MeanStdFilter`."""
    return "NoFilter" if name is None else str(name).removeprefix("Concurrent")


VectorizeMode = Annotated[Literal["SYNC", "ASYNC", "VECTOR_ENTRY_POINT"], BeforeValidator(_vectorize_mode_name)]
GpusOrNone = Annotated[Gpus, BeforeValidator(lambda gpus: 0 if gpus is None else gpus)]
Filter = Annotated[Literal["NoFilter", "MeanStdFilter"], BeforeValidator(_filter_name)]


class SharedKeys(Section):
    """The keys that every algorithm has. `Settings` adds the values that follow from them."""

    shape_keys = "frame_stack n_step observation_filter filter_pixels burn_in_len zero_init_states scale_rewards"
    size_keys = "train_batch_size frame_stack augmentation_config"

    # The env and its observations.
    seed: Count | None = None
    """The seed of the envs, exploration, networks and replay. If unset, the run picks a random one and prints it."""
    env_config: dict[Any, Any] = {}
    """The keyword arguments of `gymnasium.make`, or the single argument of your env's class or factory."""
    env_wrappers: list[Wrapper] = []
    """The wrappers to put around the env, innermost first. Each is `module:Name` or
    `{module:Name: {argument: value}}`."""
    horizon: PositiveCount | None = None
    """The time limit of an episode, in steps. It replaces the env's own `TimeLimit`, even one that a factory added."""
    gym_env_vectorize_mode: VectorizeMode = "SYNC"
    """How an env runner steps its envs. `SYNC` steps them in a loop, `ASYNC` gives each a process, and
    `VECTOR_ENTRY_POINT` uses the env's native vector implementation."""
    preprocessor_pref: str | None = "deepmind"
    """`deepmind` applies the standard preprocessing to Atari games. Any other value turns it off, and so does
    Gymnasium's `AtariPreprocessing` in `env_wrappers`."""
    frame_stack: PositiveCount = 1
    """The number of consecutive observations that are stacked on a new leading axis. For Atari the default is 4."""
    image_channels: Literal["auto", "first", "last"] = "auto"
    """Whether an image's channel axis comes `first` or `last`. `auto` takes two equal sides as the height and width,
    and otherwise takes the shorter of the two end axes as the channels."""
    observation_filter: Filter = "NoFilter"
    """`MeanStdFilter` normalises observations by their running mean and standard deviation. `NoFilter` does not."""
    filter_pixels: bool = False
    """Whether `MeanStdFilter` also subtracts the mean image from each image, which removes a fixed background."""
    clip_rewards: RewardClip = None
    """How rewards are clipped for learning; reported returns are not affected. `true` keeps only the sign, and a
    number c clips to [-c, c]. If unset, it is `true` for Atari and `false` otherwise."""
    action_mask_key: str | None = "action_mask"
    """The entry of a Dict observation that says which actions are legal. A multi-agent env may give it in each agent's
    `info` instead."""
    observe_agent_id: bool = False
    """Whether each agent of a [multi-agent env](multi-agent.md) also observes its index in `possible_agents`, as the
    entry `agent_id` of a Dict observation."""
    action_bound: Positive | None = None
    """Limits each dimension of a Box of actions to this distance from 0. An unbounded action space needs it."""
    explore: bool = True
    """Whether env runners explore. With `false` they act greedily."""
    model: ModelSettings = ModelSettings()

    # Processes and devices.
    num_env_runners: Count = 0
    """The number of Ray actors that step envs. With 0, everything runs in this process without Ray, and a seeded run
    repeats bit for bit on a CPU."""
    num_envs_per_env_runner: PositiveCount = 1
    """The number of envs that an env runner steps together, with one call of the policy."""
    num_cpus_per_env_runner: NonNegative = 1
    """The number of CPUs that an env runner reserves in Ray. It is also the size of the runner's thread pools."""
    num_gpus_per_env_runner: GpusOrNone = 0
    """The GPUs, or the share of one, that each env runner and each evaluator gets for its simulator."""
    custom_resources_per_env_runner: dict[str, Positive] = {}
    """Other Ray resources that each env runner reserves."""
    num_cpus_for_main_process: NonNegative = 1
    """The number of CPUs that the learner reserves in Ray."""
    num_gpus: Gpus | None = None
    """The number of GPUs for the learner. If unset, it uses one if there is one. With more than one, each batch is
    split over them."""
    fake_gpus: bool = Field(False, alias="_fake_gpus")
    """Whether virtual CPU devices stand in for the GPUs."""
    compute_dtype: Literal["float32", "bfloat16"] = "float32"
    """The type in which the learner computes its hidden dense and convolution layers: `float32` or `bfloat16`.
    Weights, outputs, losses and acting stay `float32`."""

    # The balance between acting and learning.
    rollout_fragment_length: FragmentLength = "auto"
    """Sets the replay ratio if `training_intensity` is unset: the learner makes one update each time that every env
    has taken this many steps. `auto` means the value of `n_step`."""
    train_batch_size: PositiveCount = 32
    """The number of transitions in the batch of one update. With `model.use_lstm` it counts sequences, except in
    R2D2."""
    training_intensity: Positive | None = None
    """The replay ratio, as the number of transitions trained on for each env step. With `model.use_lstm` it has the
    unit of `train_batch_size`."""
    num_steps_sampled_before_learning_starts: Count = 1000
    """The number of env steps before the first update."""
    count_steps_by: Literal["env_steps", "agent_steps"] = "env_steps"
    """With `agent_steps`, the replay ratio, the warm-up, the target period and the lengths of an iteration and of an
    evaluation count the steps of a multi-agent env's [agents](multi-agent.md#what-a-step-is)."""
    max_policy_lag: PositiveCount = 500
    """The largest number of updates that the learner may make while an env runner acts with one set of weights. The
    mean lag is at most about half of it. In one process, acting and learning take turns, whose length it sets. There
    it counts as at most 64, or as 16 with hindsight and discrete actions."""
    optimizer: OptimizerSettings = OptimizerSettings()

    # The update and the replay.
    gamma: Share = 0.99
    """The discount factor."""
    scale_rewards: bool = False
    """Whether the learner divides rewards by the standard deviation of the running discounted return."""
    max_scaled_return: Positive | None = None
    """If set, `scale_rewards` divides by at least so much that the largest running return so far becomes this."""
    n_step: NStepOrRange = 1
    """The number of rewards that are summed in a TD target. With `[lowest, highest]`, each sampled transition gets a
    random number from that range."""
    target_network_update_freq: Count = 500
    """The number of env steps between updates of the target networks. Ape-X counts trained transitions instead. With
    0, the targets are updated after every gradient update."""
    tau: Tau = 1.0
    """The Polyak coefficient: a target update sets target = tau x online + (1 - tau) x target."""
    grad_clip: Positive | None = None
    """The limit to which each optimiser's gradient is clipped. `null` turns clipping off."""
    grad_clip_by: Literal["global_norm", "norm", "value"] = "global_norm"
    """What `grad_clip` limits: the gradient's `global_norm`, each tensor's `norm`, or each `value`."""
    replay_buffer_config: ReplaySettings = ReplaySettings()
    burn_in_len: Count = 0
    """The number of a sequence's first steps that only bring the recurrent state up to date, and are not learned
    from."""
    zero_init_states: bool = False
    """Whether each sequence starts from a recurrent state of zeros. Otherwise the replay stores the state that the
    policy had there, which an actor-critic can use only with `model.share_encoder`."""
    final_prioritized_replay_beta: Share | None = None
    """If set, `replay_buffer_config.beta` is annealed linearly to this value."""
    prioritized_replay_beta_annealing_timesteps: PositiveCount = 20_000
    """The number of env steps over which beta is annealed."""
    store_buffer_in_checkpoints: bool = True
    """Whether checkpoints hold the contents of the replay."""
    hindsight: Hindsight = None
    """[Hindsight experience replay](goals.md) (HER), for an env with goals: `true`, or a mapping with `strategy`
    (`future`, `final` or `episode`) and `n_sampled_goal`. Their defaults are `future` and 4."""
    demonstrations: DemonstrationSettings = DemonstrationSettings()
    augmentation: Augmentation = None
    """The data augmentation that the learner applies to each batch: `random_shift` for images, or a function of your
    own as `module:name`."""
    augmentation_config: dict[str, Any] = {}
    """The keyword arguments of `augmentation`. `random_shift` takes `pad`, the largest shift in pixels, which is 4
    unless set."""

    # Results.
    metrics_num_episodes_for_smoothing: PositiveCount = 100
    """The number of recent episodes over which the mean return is taken."""
    min_sample_timesteps_per_iteration: Count = 1000
    """The least number of env steps in an iteration. Each iteration reports one result. An evaluation or a checkpoint
    that is due by env steps or by time ends an iteration before this minimum and the next two are reached."""
    min_train_timesteps_per_iteration: Count = 0
    """The least number of trained transitions in an iteration."""
    min_time_s_per_iteration: NonNegative | None = None
    """The least number of seconds that an iteration lasts. With `num_env_runners: 0` the default is `null`."""
    info_metrics: InfoMetrics = None
    """The keys of the env's `info` to report, each with how an episode's values are reduced: `last`, `sum`, `mean`,
    `min` or `max`. If unset, every number in an episode's last `info` is reported."""
    callbacks: Callbacks = None
    """Your [callbacks](results.md#your-own-metrics-and-callbacks): a class as `module:Name`, a mapping from the names
    of hooks to functions, or a list of these."""
    profile: bool = False
    """Whether to write `trace.json`, a timeline of what each part of the run was doing."""

    # Evaluation.
    evaluation_interval: IntervalValue | None = None
    """The interval between evaluations: a number of iterations, env steps as in `5000 steps`, or time as in `30 s`,
    `10 min` or `2 h`. If unset or 0, the run does not evaluate."""
    evaluation_passes_to_stop: PositiveCount = 1
    """The number of evaluations in a row that must meet a stop condition on an `evaluation/` key. With more than one,
    a lucky evaluation does not end the run."""
    evaluation_duration: PositiveCount = 10
    """The length of an evaluation, in the unit that `evaluation_duration_unit` gives."""
    evaluation_duration_unit: Literal["episodes", "timesteps"] = "episodes"
    """The unit of `evaluation_duration`: `episodes` or `timesteps`."""
    evaluation_num_env_runners: Count = 0
    """The number of Ray actors over which an evaluation is split. 0 means one."""
    evaluation_sample_timeout_s: Positive = 180.0
    """An evaluation that takes more than this many seconds is cut short, with a warning."""
    evaluation_config: EvaluationSettings = EvaluationSettings()

    # Failures.
    restart_failed_env_runners: bool = True
    """Whether to replace an env runner that raises an error, dies or hangs."""
    ignore_env_runner_failures: bool = False
    """Whether the run goes on without an env runner that is not replaced, as long as one runner is left."""
    max_num_env_runner_restarts: Count = 1000
    """The largest number of times that each env runner is restarted."""
    delay_between_env_runner_restarts_s: NonNegative = 60.0
    """The number of seconds to wait before an env runner's second and later restarts. The first is immediate."""
    num_consecutive_env_runner_failures_tolerance: Count = 100
    """The number of times in a row that an env runner may fail without taking a step."""
    env_runner_health_probe_timeout_s: Positive = 60.0
    """An env runner that is silent for this many seconds counts as hung."""
    env_runner_restore_timeout_s: Positive = 1800.0
    """The number of seconds that an env runner, or any other actor of the run, may take to start."""
    resource_timeout_s: NonNegative = 30.0
    """The number of seconds that a run waits for a cluster to have enough free resources. It then starts if half of
    its env runners fit, and otherwise fails."""
    stall_timeout_s: Positive = 600.0
    """A run that makes no env step and no update for this many seconds fails, and says what each part waits for."""
