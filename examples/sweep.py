"""Two learning rates on two seeds each, on Ray Tune. Needs the tune extra. `headrace plot` then draws the directory."""

import headrace

CONFIG = {
    "env": "CartPole-v1",
    "run": "DQN",
    "stop": {"num_env_steps_sampled_lifetime": 10_000},
    "num_samples": 2,
    "config": {
        "lr": {"grid_search": [1e-6, 1e-3]},
        "num_envs_per_env_runner": 8,
        "training_intensity": 8,
        "n_step": 5,
        "model": {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"},
        "hiddens": [],
    },
}

if __name__ == "__main__":
    result = headrace.train(CONFIG)
    print(f"headrace plot {result.path} --output sweep.png")
    print(f"the best of {len(result.trials)} trials: {result.checkpoint.parent.name}")
