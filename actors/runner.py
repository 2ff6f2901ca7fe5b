"""The env runner, which steps envs with the current policy and returns the experience as fragments.

`EnvRunner.collect` is the acting loop. Each step goes through these parts:

1. `Inference` computes the policy's actions from the envs' latest observations.
2. `Exploration` adds noise to them, or replaces some with random ones.
3. The env group (`envs/vector.py`) steps the envs, and resets those whose episodes end.
4. `Recorder` writes one record for each env: the new observation, with the action and reward that led to it.

A fragment is the records of one `collect` call. `buffer/table.py` stores them, and forms the transitions.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from headrace.actors.agent_recorder import AgentRecorder
from headrace.actors.base_runner import BaseRunner
from headrace.actors.calling_recorder import CallingRecorder
from headrace.actors.envs.atari import WRAPPER_ADVICE, is_wrapped_atari
from headrace.actors.envs.factory import EnvFactory
from headrace.actors.envs.vector import SerialGroup, open_group
from headrace.actors.episode_callbacks import SubEnvs
from headrace.actors.exploration import Exploration
from headrace.actors.initial_priorities import InitialPriorities
from headrace.actors.memory import Carries
from headrace.actors.policy.numpy_policy import NumpyInference
from headrace.actors.recorder import Recorder
from headrace.buffer.layout import Layout
from headrace.core.messages import Fragment, RolloutRequest
from headrace.errors import EnvError


class EnvRunner(BaseRunner):
    """Steps a group of envs with the policy, and returns what happened as fragments."""

    def __init__(
        self,
        env_factory: EnvFactory,
        layout: Layout,
        index: int,
        seed: list[int] | int,
        evaluates: bool = False,
        worker_index: int | None = None,
        waits_for_policy: bool = False,
    ) -> None:
        """Builds the envs and the policy, and starts the first episodes.

        `index` counts the run's env runners from 0. If `seed` is an int, it also seeds the first env's first reset.
        With `evaluates`, the runner belongs to an `Evaluator`: it builds as few envs as it can, and computes nothing
        that only training needs. `worker_index` overrides the one that the envs find in their `EnvContext`.
        With `waits_for_policy` it builds no policy, and the caller must call `use_policy`.
        """
        specs = layout.specs
        settings = env_factory.settings
        super().__init__(settings, specs, index, seed, evaluates, worker_index)
        self._envs_in_use = env_factory.in_use
        self._layout = layout

        with self._blame_env("building"):
            self.envs = open_group(env_factory, self._worker_index, just_one=evaluates, seed=self._env_seed)
            # An env that is refused here stays open, because another runner is still using it.
            self._envs_in_use.add(self.envs.members)
        try:
            if settings.env_wrappers and is_wrapped_atari(self.envs.first):
                self._error_advice = WRAPPER_ADVICE
            self._check_spaces(self.envs.specs)
            num_envs = self.envs.count
            self._exploration = Exploration(settings, specs, runner=index, envs=num_envs, rng=self._rng)
            self._recorder = self._make_recorder(num_envs)
            self._recorder.keeps_infos = self._set_up_hindsight(self.envs.first, num_envs, specs)
            self._carries = None
            if specs.memory:
                stores_states = specs.memory.stores_state and not evaluates
                self._carries = Carries(specs, num_envs, settings.clip_rewards, stores_states)
            if not waits_for_policy:
                self.use_policy(None)
            self.restart_episodes(seed if isinstance(seed, int) else self._env_seed)
        except BaseException:
            self.close()
            raise

    def use_policy(self, translated: NumpyInference | None) -> None:
        """Acts with a policy that another process has translated to NumPy. Without one it builds its own, with JAX."""
        if translated:
            translated.seed_noise(self._policy_seed)
            self._inference = translated
            return
        from headrace.actors.policy.inference import Inference

        settings = self._settings
        num_envs = self.envs.count
        samples = self._exploration.samples_policy
        inference = Inference(settings, self._layout.specs, self._policy_seed, num_envs, samples)
        inference.act(self._policy_inputs())  # Compiles the policy before the first rollout.
        if settings.replay_buffer_config.worker_side_prioritization and not self._evaluates:
            self._initial_priorities = InitialPriorities(self._layout, num_envs, inference)
        self._inference = inference

    def collect(
        self, request: RolloutRequest, time_limit_s: float = math.inf, stop: Callable[[], bool] | None = None
    ) -> Fragment:
        """Steps every env `request.vector_steps` times, and returns the experience as a fragment.

        It ends early, after a whole step, once `time_limit_s` has passed or `stop()` is true.
        """
        self._load_policy(request)
        specs = self._record_specs
        exploration = self._exploration
        policy_seeds = exploration.plan(request.env_steps, request.vector_steps).policy_seed
        # These arrays are updated in place, so they always hold the latest observations.
        obs = self._policy_inputs()
        carries = self._carries
        action_mask = None if specs.mask is None else obs[specs.mask][:, -1]
        annotate = self._inference.annotate if specs.extras else None

        started_at = time.perf_counter()
        stepped_at = started_at
        inference_s = 0.0
        for t in range(request.vector_steps):
            if policy_seeds is not None:
                self._inference.seed_noise(policy_seeds[t])
            policy_actions = None
            if carries:  # A recurrent policy must see every step, even one with random actions.
                policy_actions = carries.act(self._inference, obs)
            elif exploration.needs_policy(t):
                policy_actions = self._inference.act(obs)
            actions = exploration.actions(t, policy_actions, action_mask)
            if annotate:
                self._recorder.annotations = annotate(obs, actions)
            env_actions = specs.action.to_env(actions)
            inference_s += time.perf_counter() - stepped_at
            try:
                self.envs.step(self._recorder, env_actions)
            except BaseException:
                # Entering a context manager costs as much as a fast env's step, so only a failure does it.
                with self._blame_env("stepping"):
                    raise
            if carries:
                carries.follow(*self._recorder.unseen())
            stepped_at = time.perf_counter()
            if stepped_at > started_at + time_limit_s or (stop is not None and stop()):
                break

        env_s = stepped_at - started_at - inference_s
        fragment = self.fragment()
        inference_s += time.perf_counter() - stepped_at  # Computing the initial priorities is inference too.
        return fragment._replace(env_s=env_s, inference_s=inference_s)

    def fragment(self) -> Fragment:
        """Returns all that has been recorded since the last fragment, checked and with its rewards clipped.

        After an env has raised, this recovers the steps that came before the failure.
        """
        states = None
        if self._carries:
            self._carries.follow(*self._recorder.unseen())
            states = self._carries.stored.take() if self._carries.stored else None
        return self._fragment_of(self._recorder.take(), self._recorder.take_metrics())._replace(states=states)

    def restart_episodes(self, seed: int | None = None) -> None:
        """Resets every env. The episodes that were under way are not reported."""
        self._recorder.discard_open_episodes()
        with self._blame_env("resetting"):
            self.envs.reset(self._recorder, seed)
        if self._carries:
            self._carries.follow(*self._recorder.unseen())

    @property
    def has_episodes(self) -> bool:
        """Whether an episode has ended that no fragment has reported yet."""
        return self._recorder.has_episodes

    def episode_so_far(self) -> tuple[float, int]:
        """Returns the return and the length of the first env's current episode."""
        return self._recorder.episode_so_far(0)

    def close(self) -> None:
        self._envs_in_use.remove(self.envs.members)
        with self._blame_env("closing"):
            self.envs.close()

    def _policy_inputs(self) -> list[np.ndarray]:
        """Returns the envs' latest observations, and then their carries if the policy is recurrent."""
        frames = self._recorder.frames.arrays
        return [*frames, self._carries.values] if self._carries else frames

    def _make_recorder(self, num_envs: int) -> Recorder:
        agents = self.envs.specs.agents
        if self.envs.specs.streams_per_env != self._record_specs.streams_per_env and not self._evaluates:
            raise EnvError(f"{self._env_name} has another number of possible_agents than the first env that was built.")
        self._record_specs = replace(self._record_specs, agents=agents)
        if agents:
            members = self.envs.members
            metrics = self._make_metrics(len(members), SubEnvs(members))
            return AgentRecorder(self._record_specs, len(members), self._settings.frame_stack, metrics)
        env = SubEnvs(self.envs.members) if isinstance(self.envs, SerialGroup) else self.envs.first
        metrics = self._make_metrics(num_envs, env)
        # An evaluation follows only the first of several envs. Taking episodes as they end would favour short ones.
        reporting_envs = 1 if self._evaluates else num_envs
        recorder_class = CallingRecorder if metrics.callbacks else Recorder
        return recorder_class(self._record_specs, num_envs, self._settings.frame_stack, reporting_envs, metrics)

    def _load_policy(self, request: RolloutRequest) -> None:
        """Loads the weights and the observation normaliser, if the request brings new ones."""
        if request.weights is not None:
            self._inference.load_vector(request.weights.vector)
            self.weights_version = request.weights.version
        if request.normaliser is not None:
            self._inference.load_normaliser(request.normaliser)
