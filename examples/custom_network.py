"""A Flax network of your own, with batch norm, through training, evaluation and loading."""

import flax.linen as nn
import jax
import numpy as np

import headrace


class Residual(nn.Module):
    """From a batch of observations to features. Headrace adds the heads."""

    width: int

    @nn.compact
    def __call__(self, obs: jax.Array, train: bool) -> jax.Array:
        x = nn.Dense(self.width)(nn.BatchNorm(use_running_average=not train)(obs))
        return nn.relu(x + nn.Dense(self.width)(nn.relu(nn.LayerNorm()(x))))


CONFIG = {
    "env": "CartPole-v1",
    "run": "DQN",
    "stop": {"evaluation/env_runners/episode_return_mean": 200, "num_env_steps_sampled_lifetime": 60_000},
    "config": {
        "seed": 0,
        "model": {"custom_model": "custom_network:Residual", "custom_model_config": {"width": 64}},
        "hiddens": [],
        "num_envs_per_env_runner": 8,
        "training_intensity": 8,
        "n_step": 5,
        "lr": 0.001,
        "evaluation_interval": 2,
        "evaluation_duration": 5,
    },
}

if __name__ == "__main__":
    result = headrace.train(CONFIG)
    policy = headrace.load_policy(result.path / "best")
    print(f"with the pole falling to the right, it pushes: {policy.act(np.array([0, 0, 0.1, 1.0]))}")
    print(f"evaluation return: {result.metrics['evaluation']['env_runners']['episode_return_mean']:.0f}")
