"""The env runner role: grants in, fragments out."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from headrace.actors.envs import EnvMaker
from headrace.actors.exploration import Exploration
from headrace.actors.groups import open_group
from headrace.actors.priorities import FirstPriorities
from headrace.actors.recorder import Recorder
from headrace.buffer.layout import Layout
from headrace.configs.schema import Settings
from headrace.errors import EnvError, RunError
from headrace.learner.inference import Inference
from headrace.messages import Fragment, Grant


class EnvRunner:
    def __init__(self, maker: EnvMaker, settings: Settings, layout: Layout, index: int, seed: list[int]) -> None:
        self.index = index
        self.weights_version = -1
        self._specs = specs = layout.specs
        worker_index = index + 1 if settings.num_env_runners else 0
        self._name = f"the env of runner {worker_index}" if worker_index else "the env"
        envs = settings.num_envs_per_env_runner
        rng = np.random.default_rng(seed)
        env_seed, policy_seed = rng.integers(2**31 - envs, size=2).tolist()

        self._exploration = Exploration(settings, specs.action, index, rng)
        self._recorder = Recorder(specs, envs, settings.frame_stack)
        self._inference = Inference(settings, specs, policy_seed)
        self._inference.act(self._recorder.frames.arrays, self._exploration.samples_policy)  # compiles
        prioritizes = settings.replay_buffer_config.worker_side_prioritization
        self._priorities = FirstPriorities(layout, envs, self._inference) if prioritizes else None

        with self._blame_env("building"):
            self._envs = open_group(maker, settings, worker_index)
        try:
            if self._envs.specs != specs:
                raise EnvError(f"{self._name} has other spaces than the first that was built. All must be alike.")
            with self._blame_env("resetting"):
                self._envs.reset(self._recorder, env_seed)
        except EnvError:
            self.close()
            raise

    def collect(self, grant: Grant, time_limit_s: float = math.inf) -> Fragment:
        """Step the envs as often as the grant allows, or until the time is up."""
        if grant.weights is not None:
            self._inference.load_vector(grant.weights.vector)
            self.weights_version = grant.weights.version
        at_random, random_actions = self._exploration.draw(grant.env_steps, grant.vector_steps)
        randoms = at_random.reshape(len(at_random), -1).sum(axis=1).tolist()
        frames, sample = self._recorder.frames.arrays, self._exploration.samples_policy
        deadline = time.monotonic() + time_limit_s
        for t in range(grant.vector_steps):
            if randoms[t] == at_random.shape[1]:
                actions = random_actions[t]
            else:
                actions = self._inference.act(frames, sample)
                if randoms[t]:
                    actions = np.where(at_random[t], random_actions[t], actions)
            env_actions = self._specs.action.to_env(actions)
            try:
                self._envs.step(self._recorder, env_actions)
            except Exception as error:
                raise EnvError.of(error, f"stepping {self._name}") from error
            if time.monotonic() > deadline:
                break
        return self.fragment()

    def fragment(self) -> Fragment:
        """What has been recorded and not yet handed over. After an env has raised, that is the steps before."""
        records, envs, steps, episodes = self._recorder.take()
        self._check_finite(records, envs)
        priorities = self._priorities.of(records, envs) if self._priorities else None
        return Fragment(self.index, records, envs, steps, self.weights_version, episodes, priorities)

    def close(self) -> None:
        with self._blame_env("closing"):
            self._envs.close()

    @contextmanager
    def _blame_env(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise EnvError.of(error, f"{doing} {self._name}") from error

    def _check_finite(self, records: np.ndarray, envs: np.ndarray) -> None:
        names = {"reward": "a reward"} | {
            field: leaf.name for field, leaf in zip(self._specs.obs_fields, self._specs.leaves, strict=True)
        }
        for field, name in names.items():
            if records[field].dtype.kind == "f" and not (finite := np.isfinite(records[field])).all():
                env = envs[np.argwhere(~finite)[0, 0]]
                raise RunError(f"{self._name} (vector_index {env}) gave a NaN or an infinity in {name}.")
