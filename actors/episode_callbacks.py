"""Follows the episodes of one runner's envs for the user's callbacks, and calls them. A run without any skips this."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from headrace.actors.callbacks import EPISODE_HOOKS, Hook, Unavailable, is_number, make_hooks
from headrace.actors.envs.infos import ListedInfos
from headrace.actors.episode import Episode, VectorStep
from headrace.actors.episode_of_agents import MultiAgentEpisode
from headrace.actors.metrics_logger import MetricsLogger
from headrace.configs.schema.common import Settings
from headrace.core.specs import Specs

# The open episodes of one runner remember at most so many steps each, and so many bytes of records in all.
MAX_REMEMBERED_STEPS = 50_000
MAX_REMEMBERED_BYTES = 256 << 20
_NO_POLICY = "the policy is a compiled JAX function. headrace.load_policy opens one from a checkpoint"

log = logging.getLogger("headrace")


class SubEnvs:
    """Shows ordinary envs to a callback as RLlib's `env` and `base_env` do."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.envs = list(envs)
        self.num_envs = len(envs)
        self.unwrapped = self

    def get_sub_environments(self) -> list[Any]:
        return self.envs

    get_unwrapped = get_sub_environments


class _ConfigView(dict[str, Any]):
    """A copy of the config whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the config has no key {name!r}")
        return self[name]


class RunnerView:
    """Shows an env runner to a callback as RLlib's `env_runner` and `worker` do."""

    def __init__(self, settings: Settings, worker_index: int, in_evaluation: bool, env: object) -> None:
        self.worker_index = worker_index
        self.env = env
        self._settings = settings
        self._in_evaluation = in_evaluation

    @cached_property
    def config(self) -> _ConfigView:
        return _ConfigView(self._settings.model_dump(), in_evaluation=self._in_evaluation)

    @property
    def policy_config(self) -> _ConfigView:
        return self.config


class EpisodeCallbacks:
    """Keeps an `Episode` for each env, and calls the user's hooks when it starts, after each step, and at its end."""

    def __init__(
        self,
        hooks: dict[str, list[Hook]],
        settings: Settings,
        specs: Specs,
        worker_index: int,
        in_evaluation: bool,
        env: object,
    ) -> None:
        self._on_start, self._on_step, self._on_end = (hooks[name] for name in EPISODE_HOOKS)
        self._specs = specs
        self._worker_index = worker_index
        self._in_evaluation = in_evaluation
        self._episodes: dict[int, Episode] = {}  # Those that are open, by the index of their env.
        bytes_per_step = specs.record.itemsize * settings.num_envs_per_env_runner * specs.streams_per_env
        self._max_steps = min(MAX_REMEMBERED_STEPS, max(2, MAX_REMEMBERED_BYTES // bytes_per_step))
        self._may_warn = worker_index <= 1 and not in_evaluation  # Only the first runner warns, to avoid repeats.
        self._logger = MetricsLogger(warns=self._may_warn)
        runner = RunnerView(settings, worker_index, in_evaluation, env)
        self._arguments = {
            "metrics_logger": self._logger,
            "prev_episode_chunks": (),  # An episode is never cut into chunks.
            **dict.fromkeys(("env", "base_env"), env),
            **dict.fromkeys(("env_runner", "worker"), runner),
            **{name: Unavailable(name, _NO_POLICY) for name in ("rl_module", "policies")},
        }

    @classmethod
    def of(
        cls, settings: Settings, specs: Specs, worker_index: int, in_evaluation: bool, env: object
    ) -> "EpisodeCallbacks | None":
        """Returns the callbacks of one runner, or None if the user wrote no hook for episodes."""
        hooks = make_hooks(settings, EPISODE_HOOKS)
        return cls(hooks, settings, specs, worker_index, in_evaluation, env) if any(hooks.values()) else None

    def start(self, env: int, reset: VectorStep, row: int) -> None:
        """Starts an episode, unless the env has one open: an Atari game is reset after each life, and goes on."""
        if env not in self._episodes:
            episode = self._episodes[env] = self._new_episode(env)
            episode.add(reset, row)
            self._call(self._on_start, episode)

    def step(self, envs: list[int], step: VectorStep, finished: list[int]) -> None:
        """Adds a step to the episodes of these envs. Those of the `finished` ones are over with it."""
        assert step.rewards is not None
        rewards = step.rewards.tolist()
        for env in finished:
            self._episodes[env].is_done = True
        for env in envs:
            episode = self._episodes[env]
            episode.add(step, env)
            episode.length += 1
            episode.total_reward += rewards[env]
            if self._on_step:
                self._call(self._on_step, episode)

    def end(
        self, env: int, total_reward: float, length: int, info: Mapping[str, Any], info_values: dict[str, Any]
    ) -> Episode:
        """Ends an env's episode, whose `custom_metrics` also get the values from its infos, and returns it."""
        episode = self._episodes.pop(env, None)
        if episode is None:  # A JAX env's episodes are seen only when they end.
            episode = self._new_episode(env)
            episode.add(VectorStep(ListedInfos([info])), 0)
        episode.total_reward = total_reward
        episode.length = length
        episode.is_done = True
        episode.custom_metrics = info_values | episode.custom_metrics
        self._call(self._on_end, episode)
        for key, value in episode.custom_metrics.items():
            if not is_number(value):
                raise TypeError(f"a callback made custom_metrics[{key!r}] {value!r}, not a number")
        if self._may_warn and (episode.hist_data or episode.media):
            self._may_warn = False
            log.warning("Notice: an episode's hist_data and media are not reported. Put numbers into custom_metrics.")
        return episode

    def discard_open_episodes(self) -> None:
        self._episodes.clear()

    def _new_episode(self, env: int) -> Episode:
        episode_class = MultiAgentEpisode if self._specs.agents else Episode
        return episode_class(self._specs, self._worker_index, env, self._in_evaluation, self._max_steps)

    def _call(self, hooks: list[Hook], episode: Episode) -> None:
        self._logger.values = episode.logged
        for hook in hooks:
            hook({"episode": episode, "env_index": episode.vector_index, **self._arguments})
