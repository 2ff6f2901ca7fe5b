"""Trains one policy for the three agents of a PettingZoo parallel env, and then plays an episode with it.

The agents stand before three doors, and each gets through only if it is alone at its door. All see the same, so a
shared greedy policy would send them to one door. With `observe_agent_id` it learns a door for each.

Run it with: python examples/multi_agent.py
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import headrace


class Doors(ParallelEnv):
    """An agent observes the time. It leaves once it is through a door, which earns 1, or after five tries."""

    def __init__(self):
        self.possible_agents = ["ada", "bo", "cy"]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.tries = 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.tries += 1
        doors = list(actions.values())
        is_through = {agent: doors.count(door) == 1 for agent, door in actions.items()}
        rewards = {agent: float(is_through[agent]) for agent in actions}
        is_late = dict.fromkeys(actions, self.tries == 5)
        observations = self.observe()
        self.agents = [agent for agent in actions if not (is_through[agent] or is_late[agent])]
        return observations, rewards, is_through, is_late, {agent: {} for agent in actions}

    def observe(self):
        return {agent: np.float32([self.tries / 5]) for agent in self.agents}


CONFIG = {
    "env": Doors,
    "run": "DQN",
    "stop": {"num_env_steps_sampled_lifetime": 4000},
    "config": {
        "seed": 0,
        "observe_agent_id": True,
        "num_envs_per_env_runner": 4,
        "num_steps_sampled_before_learning_starts": 200,
        "training_intensity": 16,
        "target_network_update_freq": 100,
        "epsilon": [[0, 1.0], [2000, 0.05]],
        # Old transitions show team-mates that acted differently, so the replay keeps only the latest.
        "replay_buffer_config": {"capacity": 1500},
        "gamma": 0.5,
        "lr": 0.003,
        "model": {"fcnet_hiddens": [32]},
        "hiddens": [],
    },
}

if __name__ == "__main__":
    policy = headrace.load_policy(headrace.train(CONFIG).path)
    env = Doors()
    observations, _ = env.reset()
    doors = {
        agent: policy.act({"observation": observations[agent], "agent_id": env.possible_agents.index(agent)})
        for agent in env.agents
    }
    rewards = env.step(doors)[1]
    print(f"doors: {doors}, through at the first try: {sum(rewards.values()):.0f}")
