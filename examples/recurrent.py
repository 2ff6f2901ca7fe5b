"""Recurrent SAC swings up a pendulum whose velocity it cannot see, and then plays an episode from its checkpoint."""

import gymnasium as gym
import numpy as np

import headrace


def blind_pendulum(config: dict) -> gym.Env:
    """Returns Pendulum with only the cosine and the sine of its angle as the observation."""
    space = gym.spaces.Box(-1, 1, (2,), np.float32)
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: obs[:2], space)


CONFIG = {
    "env": "recurrent:blind_pendulum",
    "run": "SAC",
    "stop": {"num_env_steps_sampled_lifetime": 30_000},
    "config": {
        "seed": 0,
        "model": {"use_lstm": True, "lstm_cell_size": 32, "max_seq_len": 40, "lstm_use_prev_action": True},
        "burn_in_len": 8,
        "train_batch_size": 8,  # sequences
        "training_intensity": 2,  # an update every four env steps
        "n_step": 3,
        "gamma": 0.97,
        "actor_lr": [[0, 0.002], [30_000, 0.0002]],
        "critic_lr": [[0, 0.002], [30_000, 0.0002]],
        "alpha_lr": 0.002,
        "initial_alpha": 0.2,
        "tau": 0.02,
        "q_model_config": {"fcnet_hiddens": [64, 64]},
        "policy_model_config": {"fcnet_hiddens": [64, 64]},
        "replay_buffer_config": {"type": "EpisodeReplayBuffer", "capacity": 100_000},
        "num_envs_per_env_runner": 4,
    },
}

if __name__ == "__main__":
    policy = headrace.load_policy(headrace.train(CONFIG).path)
    env = blind_pendulum({})
    total = 0.0
    for episode in range(20):
        obs, _ = env.reset(seed=episode)
        policy.reset()  # This clears the memory.
        for _ in range(200):
            obs, reward, *_ = env.step(policy.act(obs))
            total += reward
    print(f"mean return: {total / 20:.0f}")
