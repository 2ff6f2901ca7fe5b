"""Plays briefly with random actions, which shows that an env can be stepped, how fast, and how its episodes end."""

import resource
import time
from collections import Counter
from contextlib import closing
from statistics import fmean
from typing import NamedTuple

import numpy as np

from headrace.actors.agent_recorder import AgentRecorder
from headrace.actors.envs.factory import EnvFactory
from headrace.actors.envs.failures import blaming_env
from headrace.actors.envs.vector import open_group
from headrace.actors.exploration import legal_choice
from headrace.actors.recorder import Recorder
from headrace.core.specs import StepType

MAX_STEPS_PER_ENV = 300
MAX_SECONDS = 1.0


class RandomPlay(NamedTuple):
    """What a brief play with random actions has shown."""

    steps: int
    transitions: int  # One for each env step, or with several agents for each agent's part of one.
    starts: int  # The episodes, of envs or of agents, that began after the first reset.
    episode_lengths: list[int]  # Of the episodes that ended.
    has_truncated: bool
    step_s: float  # The mean time of an env step, with its part of the resets.
    cpu_share: float  # The part of that time in which this process computed.


def episode_starts_per_step(env_factory: EnvFactory, env_name: str = "the env") -> float:
    """Returns how many episodes start for each transition under random actions.

    Each start stores an observation without adding a transition, so short episodes need more replay memory.
    """
    play = play_randomly(env_factory, env_name, MAX_STEPS_PER_ENV)
    return play.starts / max(1, play.transitions)


def play_randomly(env_factory: EnvFactory, env_name: str, max_steps_per_env: int) -> RandomPlay:
    """Plays as few envs as can be built for up to a second. `env_name` is what an error calls the env."""
    group = open_group(env_factory, worker_index=0, just_one=True)
    num_envs = group.count // group.specs.streams_per_env
    rng = np.random.default_rng(0)
    recorder: Recorder
    if group.specs.agents:
        recorder = AgentRecorder(group.specs, num_envs, frame_stack=1)
    else:
        recorder = Recorder(group.specs, num_envs, frame_stack=1, reporting_envs=num_envs)
    step_types: Counter[int] = Counter()
    lengths: list[int] = []

    def step() -> tuple[int, float]:
        """Steps the envs once, and returns the env steps made and the seconds that they took."""
        actions = group.specs.action.to_env(_random_actions(recorder, group.count, rng))
        began = time.perf_counter()
        group.step(recorder, actions)
        seconds = time.perf_counter() - began
        recording = recorder.take()
        step_types.update(recording.records["kind"].tolist())
        lengths.extend(length for _, length in recording.episodes)
        return recording.steps, seconds

    with closing(group), blaming_env(f"trying {env_name} with random actions"):
        group.reset(recorder, seed=0)
        recorder.take()
        steps, _ = step()  # The first is not timed, since an env may load or compile something in it.
        began = time.monotonic()
        cpu_began = time.process_time()
        earlier_waits = _count_waits()
        durations: list[float] = []
        while not durations or (steps < max_steps_per_env * num_envs and time.monotonic() < began + MAX_SECONDS):
            new_steps, seconds = step()
            steps += new_steps
            durations.append(seconds)
        cpu_share = min(1.0, (time.process_time() - cpu_began) / (time.monotonic() - began))
        env_waits = _count_waits() - earlier_waits >= len(durations) / 2
    step_s = fmean(durations) / num_envs
    if not env_waits:  # The time without a core went to other programs, and is no cost of the env's.
        step_s *= cpu_share
        cpu_share = 1.0
    return RandomPlay(
        steps=steps,
        transitions=step_types.total() - step_types[StepType.START],
        starts=step_types[StepType.START],
        episode_lengths=lengths,
        has_truncated=step_types[StepType.TRUNCATED] > 0,
        step_s=step_s,
        cpu_share=cpu_share,
    )


def _count_waits() -> int:
    """Returns how often this process has given up its core by itself, as for a sleep or a simulator's reply."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _random_actions(recorder: Recorder, num_envs: int, rng: np.random.Generator) -> np.ndarray:
    """Returns a uniformly random action for each env, among those that its latest action mask allows."""
    specs = recorder.specs
    shape = (num_envs, specs.action.size)
    if not specs.action.discrete:
        return rng.uniform(-1, 1, shape)
    mask = np.ones(shape) if specs.mask is None else recorder.frames.arrays[specs.mask]
    return legal_choice(mask, rng.random(num_envs))
