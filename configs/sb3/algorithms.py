"""Converts one algorithm's arguments into the config that makes Headrace run the same experiment."""

import math
from typing import Any

from headrace.configs.sb3.arguments import (
    ActorCriticPolicyArguments,
    DDPGArguments,
    DQNArguments,
    NoiseArguments,
    OffPolicyArguments,
    QRDQNArguments,
    SACArguments,
    TD3Arguments,
    TQCArguments,
)
from headrace.configs.sb3.conversion import Conversion
from headrace.configs.sb3.envs import convert_env
from headrace.configs.sb3.pace import convert_pace

# These are the convolutions of SB3's NatureCNN, and the width of the dense layer that ends it.
_NATURE_FILTERS = ((32, 8, 4, "valid"), (64, 4, 2, "valid"), (64, 3, 1, "valid"))
_NATURE_FEATURES = 512
# RL Zoo leaves these arguments of SB3's Ornstein-Uhlenbeck noise at their defaults.
_OU_THETA = 0.15
_OU_DT = 0.01
# PyTorch draws the weights of its layers so, uniformly within 1 / sqrt(inputs).
_TORCH_KERNEL = {"name": "kaiming_uniform", "a": 5**0.5}
# QR-DQN's Adam epsilon is this, divided by the batch size.
_QRDQN_EPSILON = 0.01
_STEPS_PER_ITERATION = 1000
# RL Zoo's train.py evaluates for 5 episodes every 25,000 env steps.
_EVALUATION_INTERVAL = "25000 steps"
_EVALUATION_EPISODES = 5

_NET_ARCH = "policy_kwargs.net_arch"
_ACTIVATION = "policy_kwargs.activation_fn"
_CRITICS = "policy_kwargs.n_critics"


def convert(arguments: OffPolicyArguments, env: str, config: Conversion) -> None:
    """Sets every key in which the experiment could otherwise differ from SB3's, and reports what cannot be set."""
    convert_env(arguments, env, config)
    convert_pace(arguments, config)
    _convert_shared_keys(arguments, config)
    _convert_hindsight(arguments, config)
    if isinstance(arguments, DQNArguments):
        _convert_dqn(arguments, config)
    elif isinstance(arguments, SACArguments):
        _convert_sac(arguments, config)
    elif isinstance(arguments, DDPGArguments | TD3Arguments):
        _convert_ddpg(arguments, config)


def _convert_shared_keys(arguments: OffPolicyArguments, config: Conversion) -> None:
    config.put("train_batch_size", arguments.batch_size, "batch_size")
    config.put("num_steps_sampled_before_learning_starts", arguments.learning_starts, "learning_starts")
    config.put("replay_buffer_config.type", "EpisodeReplayBuffer")
    config.put("replay_buffer_config.capacity", arguments.buffer_size, "buffer_size")
    for stack in ("conv" if arguments.policy == "CnnPolicy" else "fcnet", "post_fcnet"):
        config.put(f"model.initializers.{stack}_kernel", dict(_TORCH_KERNEL))
    config.put("gamma", arguments.gamma, "gamma")
    config.put("n_step", arguments.n_steps, "n_steps")
    config.put("seed", arguments.seed, "seed")
    config.put("num_gpus", {"auto": None, "cpu": 0, "cuda": 1}[arguments.device], "device")
    config.put("metrics_num_episodes_for_smoothing", arguments.stats_window_size, "stats_window_size")
    config.put("min_sample_timesteps_per_iteration", _STEPS_PER_ITERATION)
    config.put("min_time_s_per_iteration", None)
    config.put("evaluation_interval", _EVALUATION_INTERVAL)
    config.put("evaluation_duration", _EVALUATION_EPISODES)
    config.put("evaluation_config.explore", False)


def _convert_hindsight(arguments: OffPolicyArguments, config: Conversion) -> None:
    buffer = arguments.replay_buffer_kwargs
    if arguments.replay_buffer_class != "HerReplayBuffer":
        for key in sorted(buffer.model_fields_set - {"handle_timeout_termination"}):
            config.warn(f"replay_buffer_kwargs.{key}", "has no effect without replay_buffer_class: HerReplayBuffer.")
    elif buffer.n_sampled_goal:
        config.put("hindsight.strategy", buffer.goal_selection_strategy, "replay_buffer_class")
        config.put("hindsight.n_sampled_goal", buffer.n_sampled_goal, "replay_buffer_class")


def _learning_rate(arguments: OffPolicyArguments) -> Any:
    rate = arguments.learning_rate
    return [[0, rate.initial], [arguments.n_timesteps, 0.0]] if rate.falls else rate.initial


def _convert_dqn(arguments: DQNArguments, config: Conversion) -> None:
    config.put("double_q", False)
    config.put("dueling", False)
    config.put("hiddens", [])
    config.put("lr", _learning_rate(arguments), "learning_rate")
    config.put("adam_epsilon", arguments.policy_kwargs.optimizer_kwargs.eps, "policy_kwargs.optimizer_kwargs")
    config.put("grad_clip", arguments.max_grad_norm, "max_grad_norm")
    config.put("epsilon", _epsilon(arguments), "exploration_fraction")
    if isinstance(arguments, QRDQNArguments):
        _convert_qrdqn(arguments, config)

    widths = arguments.policy_kwargs.net_arch
    activation = arguments.policy_kwargs.activation_fn.lower()
    if arguments.policy != "CnnPolicy":
        _put_layers("model.fcnet", [64, 64] if widths is None else widths, activation, config)
        return
    config.put("model.conv_filters", [list(layer) for layer in _NATURE_FILTERS], "policy")
    config.put("model.post_fcnet_hiddens", [_NATURE_FEATURES, *(widths or [])], "policy")
    if widths and activation != "relu":
        config.refuse(_ACTIVATION, "must be ReLU with CnnPolicy, whose dense layers all have one activation here.")


def _convert_qrdqn(arguments: QRDQNArguments, config: Conversion) -> None:
    """Sets the quantiles, and the Adam epsilon that SB3 chooses for QR-DQN unless it is given an `optimizer_class`."""
    policy = arguments.policy_kwargs
    config.put("num_quantiles", policy.n_quantiles, "policy_kwargs.n_quantiles")
    if "optimizer_class" in policy.model_fields_set:
        return
    config.put("adam_epsilon", _QRDQN_EPSILON / arguments.batch_size, "batch_size")
    if "optimizer_kwargs" in policy.model_fields_set:
        config.warn("policy_kwargs.optimizer_kwargs", "has no effect: SB3's QR-DQN reads it only with optimizer_class.")


def _epsilon(arguments: DQNArguments) -> list[list[float]]:
    """Returns the schedule of epsilon. SB3 acts at random until `learning_starts`, while its schedule runs on."""
    first = arguments.exploration_initial_eps
    last = arguments.exploration_final_eps
    end = max(1, round(arguments.exploration_fraction * arguments.n_timesteps))
    warm_up = arguments.learning_starts
    points = {0: 1.0, warm_up - 1: 1.0} if warm_up else {}
    if warm_up < end:
        points[warm_up] = first + (last - first) * warm_up / end
    points[max(warm_up, end)] = last
    return [[step, epsilon] for step, epsilon in points.items()]


def _put_layers(stack: str, widths: list[int], activation: str, config: Conversion) -> None:
    config.put(f"{stack}_hiddens", widths, _NET_ARCH)
    if widths:
        config.put(f"{stack}_activation", activation, _ACTIVATION)


def _convert_actor_critic(
    arguments: OffPolicyArguments, policy: ActorCriticPolicyArguments, config: Conversion
) -> None:
    config.put("actor_lr", _learning_rate(arguments), "learning_rate")
    config.put("critic_lr", _learning_rate(arguments), "learning_rate")
    config.put("twin_q", policy.n_critics > 1, _CRITICS)
    if policy.n_critics > 2:
        config.put("num_critics", policy.n_critics, _CRITICS)
    config.put("model.share_encoder", policy.share_features_extractor, "policy_kwargs.share_features_extractor")
    config.put("exploration_config.random_timesteps", arguments.learning_starts, "learning_starts")
    if arguments.policy == "CnnPolicy":
        config.refuse(
            "policy",
            "CnnPolicy is supported only for DQN and QRDQN. With --set policy=MlpPolicy, images get Headrace's own "
            "convolutions.",
        )


def _convert_sac(arguments: SACArguments, config: Conversion) -> None:
    policy = arguments.policy_kwargs
    _convert_actor_critic(arguments, policy, config)
    activation = policy.activation_fn.lower()
    _put_layers("policy_model_config.fcnet", policy.net_arch.pi if policy.net_arch else [256, 256], activation, config)
    _put_layers("q_model_config.fcnet", policy.net_arch.qf if policy.net_arch else [256, 256], activation, config)

    config.put("initial_alpha", arguments.ent_coef.initial, "ent_coef")
    if arguments.ent_coef.is_learned:
        config.put("alpha_lr", _learning_rate(arguments), "learning_rate")
    else:
        config.put("alpha_lr", 0, "ent_coef")
    config.put("target_entropy", arguments.target_entropy, "target_entropy")

    if isinstance(arguments, TQCArguments):
        config.put("num_quantiles", arguments.policy_kwargs.n_quantiles, "policy_kwargs.n_quantiles")
        dropped = arguments.top_quantiles_to_drop_per_net
        config.put("top_quantiles_to_drop_per_critic", dropped, "top_quantiles_to_drop_per_net")


def _convert_ddpg(arguments: DDPGArguments | TD3Arguments, config: Conversion) -> None:
    policy = arguments.policy_kwargs
    _convert_actor_critic(arguments, policy, config)
    actor, critic = (policy.net_arch.pi, policy.net_arch.qf) if policy.net_arch else ([400, 300], [400, 300])
    for network, widths in (("actor", actor), ("critic", critic)):
        config.put(f"{network}_hiddens", widths, _NET_ARCH)
        if widths:
            config.put(f"{network}_hidden_activation", policy.activation_fn.lower(), _ACTIVATION)
    config.put("l2_reg", 0)
    _convert_action_noise(arguments, config)
    if isinstance(arguments, TD3Arguments):
        config.put("policy_delay", arguments.policy_delay, "policy_delay")
        config.put("target_noise", arguments.target_policy_noise, "target_policy_noise")
        config.put("target_noise_clip", arguments.target_noise_clip, "target_noise_clip")
        config.put("noise_units", "normalized")


def _convert_action_noise(arguments: NoiseArguments, config: Conversion) -> None:
    """Sets the exploration noise, which SB3 adds to actions in [-1, 1], and of which it has none by default."""
    if arguments.noise_type and arguments.noise_std is None:
        config.refuse("noise_type", "needs noise_std.")
    if arguments.noise_std is not None and not arguments.noise_type:
        config.refuse("noise_std", "needs noise_type.")
    deviation = arguments.noise_std or 0.0
    config.put("exploration_config.final_scale", 1.0)
    if arguments.noise_type != "ornstein-uhlenbeck":
        config.put("exploration_config.type", "GaussianNoise", "noise_type")
        config.put("exploration_config.stddev", deviation, "noise_std")
        config.put("noise_units", "normalized")
        return
    config.put("exploration_config.type", "OrnsteinUhlenbeckNoise", "noise_type")
    config.put("exploration_config.ou_theta", _OU_THETA * _OU_DT)
    config.put("exploration_config.ou_sigma", deviation * math.sqrt(_OU_DT), "noise_std")
    config.put("exploration_config.ou_base_scale", 0.5)  # Headrace multiplies the noise by the actions' range of 2.
    config.warn(
        "noise_type",
        "SB3 sets Ornstein-Uhlenbeck noise back to 0 after each episode, and Headrace lets it run on, so it is "
        "stronger early in an episode.",
    )
