"""Defines multi-agent envs with PettingZoo's parallel interface, whose every transition can be checked."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces

AGENTS = ("stays", "leaves", "late", "returns", "never")
LENGTHS = (2, 9, 6, 12)


def length_of(env_id, episode):
    return LENGTHS[(env_id + episode) % len(LENGTHS)]


def lives_of(env_id, episode, agent):
    """Returns the first step, the last step and whether it terminates, for each life of an agent in an episode."""
    length = length_of(env_id, episode)
    spans = [[(0, length)], [(0, 1 + episode % 4)], [(2, length)], [(0, 1), (3, 5), (6, length)], []][agent]
    lives = [(first, min(last, length)) for first, last in spans if first < length]
    return [(first, last, (episode + agent + first) % 3 != 0) for first, last in lives]


def reward_of(env_id, episode, agent, t):
    """Returns the reward for the action that an agent takes at step t."""
    return (env_id % 7 + 2 * (episode % 5) + 3 * t + 16 * agent) / 8


def return_of(env_id, episode):
    return sum(
        reward_of(env_id, episode, agent, t)
        for agent in range(len(AGENTS))
        for first, last, _ in lives_of(env_id, episode, agent)
        for t in range(first, last)
    )


def mask_of(episode, agent, t):
    return np.int8([(episode + agent + t + action) % 2 for action in range(4)])


class TeamLedger:
    """Each agent observes [env id, episode, agent, t, the action that led here], in an array that the env reuses.

    `mask` is "obs" or "info". With `silent_ends`, an agent that leaves gets no last observation.
    """

    metadata: ClassVar = {"render_fps": 5}

    def __init__(self, config):
        self.config = config
        self.possible_agents = list(AGENTS[: config.get("agents", len(AGENTS))])
        self.id = getattr(config, "worker_index", 0) * 100 + getattr(config, "vector_index", 0)
        self.episode = -1
        self.obs = np.zeros((len(AGENTS), 5))
        self.render_mode = config.get("render_mode")

    def observation_space(self, agent):
        box = spaces.Box(-np.inf, np.inf, (5,), np.float64)
        is_masked = self.config.get("mask") == "obs"
        return spaces.Dict(observation=box, action_mask=spaces.MultiBinary(4)) if is_masked else box

    def action_space(self, agent):
        return spaces.Box(300, 500, (1,)) if self.config.get("continuous") else spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.episode += 1
        self.t = 0
        self.agents = []
        observations, infos = {}, {}
        self._admit(observations, infos)
        return observations, infos

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        observations, rewards, terminations, truncations, infos = {}, {}, {}, {}, {}
        self.t += 1
        for name, action in actions.items():
            agent = AGENTS.index(name)
            assert self.action_space(name).contains(action)
            assert not self.config.get("mask") or mask_of(self.episode, agent, self.t - 1)[action]
            endings = [terminates for _, last, terminates in lives_of(self.id, self.episode, agent) if last == self.t]
            rewards[name] = reward_of(self.id, self.episode, agent, self.t - 1)
            terminations[name], truncations[name] = endings == [True], endings == [False]
            if endings:
                self.agents.remove(name)
            if not (endings and self.config.get("silent_ends")):
                self._show(name, np.ravel(action)[0], observations, infos)
        self._admit(observations, infos)
        return observations, rewards, terminations, truncations, infos

    def render(self):
        return np.full((16, 16, 3), 10 * self.t, np.uint8) if self.render_mode == "rgb_array" else None

    def close(self):
        pass

    def _admit(self, observations, infos):
        for agent, name in enumerate(self.possible_agents):
            if any(first == self.t for first, _, _ in lives_of(self.id, self.episode, agent)):
                self.agents.append(name)
                self._show(name, -1, observations, infos)

    def _show(self, name, action, observations, infos):
        agent = AGENTS.index(name)
        self.obs[agent] = self.id, self.episode, agent, self.t, action
        mask = {"action_mask": mask_of(self.episode, agent, self.t)}
        where = self.config.get("mask")
        observations[name] = {"observation": self.obs[agent], **mask} if where == "obs" else self.obs[agent]
        infos[name] = {"place": agent, "t": self.t} | (mask if where == "info" else {})


def assert_exact(obs, action, reward, discount, next_obs, n_step=1, gamma=0.99):
    """Asserts that each transition is a true window of one life of one agent, and returns what names each."""
    names = []
    for row in range(len(reward)):
        stack, next_stack = np.atleast_2d(obs[row]), np.atleast_2d(next_obs[row])
        env_id, episode, agent, t = (int(value) for value in stack[-1, :4])
        ((first, last, terminates),) = [life for life in lives_of(env_id, episode, agent) if life[0] <= t < life[1]]
        k = min(n_step, last - t)
        for frames, newest in ((stack, t), (next_stack, t + k)):
            expected = [[env_id, episode, agent, max(first, newest - age)] for age in reversed(range(len(frames)))]
            assert frames[:, :4].tolist() == expected
        if k <= len(next_stack):
            assert np.ravel(action[row])[0] == next_stack[-k, 4]
        assert abs(reward[row] - sum(gamma**i * reward_of(env_id, episode, agent, t + i) for i in range(k))) < 1e-4
        assert abs(discount[row] - (0 if t + k == last and terminates else gamma**k)) < 1e-6
        names.append((env_id, episode, agent, t))
    return names


def agent_steps(env_id, env_steps, first_episode=1):
    """Returns the env id, episode, agent and t of every agent's step in an env's first `env_steps`.

    The first env of a runner has had one reset more than the others, in which Headrace looked for action masks.
    """
    steps, episode = [], first_episode
    while env_steps > 0:
        for agent in range(len(AGENTS)):
            for first, last, _ in lives_of(env_id, episode, agent):
                steps += [(env_id, episode, agent, t) for t in range(first, min(last, env_steps))]
        env_steps -= length_of(env_id, episode)
        episode += 1
    return steps
