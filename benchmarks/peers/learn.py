"""Trains Stable-Baselines3 or SBX with the settings of a Headrace config. Runs in the peers' environment.

The config is what `headrace check --json` prints. The last line of output is the learning curve and the greedy returns.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

Config = dict[str, Any]


class Curve(BaseCallback):
    """Notes the mean training return at a fixed interval of env steps."""

    def __init__(self, interval: int) -> None:
        super().__init__()
        self.interval = interval
        self.began = time.perf_counter()
        self.points: list[tuple[int, float, float]] = []

    def _on_step(self) -> bool:
        episodes = self.model.ep_info_buffer
        if episodes and self.num_timesteps % self.interval == 0:
            mean_return = fmean(episode["r"] for episode in episodes)
            self.points.append((self.num_timesteps, time.perf_counter() - self.began, mean_return))
        return True


def require(config: Config, **expected: Any) -> None:
    """Refuses a config that the peer cannot follow, since the comparison would not be of equal settings."""
    for key, value in expected.items():
        if config[key] != value:
            raise SystemExit(f"The peer can only follow {key}: {value}, and the config has {config[key]}.")


def shared_arguments(trial: Config) -> Config:
    config = trial["config"]
    require(config, observation_filter="NoFilter", frame_stack=1, env_wrappers=[], env_config={}, clip_rewards=None)
    require(config["replay_buffer_config"], type="EpisodeReplayBuffer")
    envs = config["num_envs_per_env_runner"] * max(1, config["num_env_runners"])
    return {
        "policy": "MlpPolicy",
        "env": make_vec_env(trial["env"], envs, seed=config["seed"]),
        "seed": config["seed"],
        "gamma": config["gamma"],
        "n_steps": config["n_step"],
        "batch_size": config["train_batch_size"],
        "buffer_size": config["replay_buffer_config"]["capacity"],
        "learning_starts": config["num_steps_sampled_before_learning_starts"],
        "train_freq": 1,
        "gradient_steps": round(envs * trial["derived"]["updates_per_env_step"]),
        "stats_window_size": config["metrics_num_episodes_for_smoothing"],
    }


def make_dqn(trial: Config, steps: int) -> BaseAlgorithm:
    from stable_baselines3 import DQN

    config = trial["config"]
    require(config, double_q=False, dueling=False, noisy=False, num_atoms=1, hiddens=[], td_error_loss_fn="huber")
    require(config, num_quantiles=1, munchausen=False)
    require(config["model"], fcnet_activation="relu")
    (_, first_epsilon), (epsilon_steps, last_epsilon) = config["epsilon"]
    return DQN(
        learning_rate=config["lr"],
        tau=config["tau"],
        target_update_interval=config["target_network_update_freq"],
        max_grad_norm=config["grad_clip"],
        exploration_initial_eps=first_epsilon,
        exploration_final_eps=last_epsilon,
        exploration_fraction=epsilon_steps / steps,
        policy_kwargs={"net_arch": config["model"]["fcnet_hiddens"]},
        **shared_arguments(trial),
    )


def make_actor_critic(trial: Config) -> BaseAlgorithm:
    import sbx

    config, run = trial["config"], trial["run"]
    require(config, twin_q=True, grad_clip=None, target_network_update_freq=0)
    require(config["exploration_config"], random_timesteps=config["num_steps_sampled_before_learning_starts"])
    arguments = shared_arguments(trial) | {"learning_rate": config["actor_lr"], "qf_learning_rate": config["critic_lr"]}
    if run == "TD3":
        return sbx.TD3(**arguments, **td3_arguments(config, arguments["env"].action_space))
    # SBX gives the temperature the actor's learning rate.
    require(config, alpha_lr=config["actor_lr"], initial_alpha=1.0, target_entropy="auto")
    layers = {"pi": config["policy_model_config"]["fcnet_hiddens"], "qf": config["q_model_config"]["fcnet_hiddens"]}
    policy: Config = {"net_arch": layers}
    if run == "CrossQ":
        policy["batch_norm_momentum"] = config["batch_norm_momentum"]
        policy["renorm_warmup_steps"] = config["batch_norm_warmup_updates"]
        policy["optimizer_kwargs"] = {"b1": config["adam_beta1"]}
        return sbx.CrossQ(**arguments, policy_delay=config["policy_delay"], policy_kwargs=policy)
    if run == "TQC":
        require(config, num_critics=2)
        policy["n_quantiles"] = config["num_quantiles"]
        dropped = config["top_quantiles_to_drop_per_critic"]
        return sbx.TQC(**arguments, tau=config["tau"], top_quantiles_to_drop_per_net=dropped, policy_kwargs=policy)
    return sbx.SAC(**arguments, tau=config["tau"], policy_kwargs=policy)


def td3_arguments(config: Config, actions: gym.spaces.Box) -> Config:
    exploration = config["exploration_config"]
    require(exploration, type="GaussianNoise", initial_scale=1.0, final_scale=1.0)
    # Headrace gives noise in the env's units, and SBX in those of an action in [-1, 1].
    half_range = float(actions.high[0] - actions.low[0]) / 2
    stddev = np.full(actions.shape, exploration["stddev"] / half_range)
    return {
        "tau": config["tau"],
        "policy_delay": config["policy_delay"],
        "action_noise": NormalActionNoise(np.zeros_like(stddev), stddev),
        "target_policy_noise": config["target_noise"] / half_range,
        "target_noise_clip": config["target_noise_clip"] / half_range,
        "policy_kwargs": {"net_arch": {"pi": config["actor_hiddens"], "qf": config["critic_hiddens"]}},
    }


def greedy_returns(model: BaseAlgorithm, env_id: str, episodes: int, seed: int) -> list[float]:
    env, returns = gym.make(env_id), []
    for episode in range(episodes):
        obs, _ = env.reset(seed=seed if episode == 0 else None)
        total, over = 0.0, False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(model.predict(obs, deterministic=True)[0])
            total += float(reward)
            over = terminated or truncated
        returns.append(total)
    return returns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", type=Path, help="a file with one trial of `headrace check --json`")
    for name in ("steps", "episodes", "evaluation-seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    given = parser.parse_args()
    trial = json.loads(given.trial.read_text())
    model = make_dqn(trial, given.steps) if trial["run"] == "DQN" else make_actor_critic(trial)
    curve = Curve(trial["config"]["min_sample_timesteps_per_iteration"])
    model.learn(given.steps, callback=curve, log_interval=None)
    returns = greedy_returns(model, trial["env"], given.episodes, given.evaluation_seed)
    print(json.dumps({"points": curve.points, "greedy_returns": returns}))


if __name__ == "__main__":
    main()
