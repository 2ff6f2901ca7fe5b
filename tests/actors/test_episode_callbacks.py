"""Callbacks see every reset, step and end of each env's episodes, in each of RLlib's forms."""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from ledger import Constant, length_of, reward_of, terminates
from making import collect, experiment, prepared, results
from simulators import TORCH

import headrace
from headrace.actors import episode_callbacks
from headrace.actors.envs.atari import LIFE_LOST
from headrace.configs import DefaultCallbacks, DQNConfig, RLlibCallback
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.errors import EnvError, InputError


def builder(**config):
    return DQNConfig.from_dict(experiment(**config)["config"]).environment("ledger:Ledger")


def ledger_part(obs):
    return (obs["policy"] if isinstance(obs, dict) else obs).tolist()


@pytest.mark.parametrize(
    ("env", "env_config"),
    [
        ("ledger:Ledger", {}),
        *(("ledger:vector_ledger", {"mode": mode}) for mode in ("NEXT_STEP", "SAME_STEP", "DISABLED")),
        ("simulators:VectorLedger", {"arrays": "torch", "final": "batch"}),
        ("simulators:VectorLedger", {"arrays": "numpy"}),  # This one loses each episode's last observation.
    ],
)
def test_each_episode_starts_steps_and_ends_with_what_its_env_gave(env, env_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", TORCH)
    loses_last = env_config == {"arrays": "numpy"}
    ended = []

    class Watching:
        def on_episode_start(self, episode):
            assert (len(episode), episode.last_reward_for(), episode.is_done) == (0, 0, False)
            episode.user_data["seen"] = [ledger_part(episode.last_observation_for())]

        def on_episode_step(self, *, episode, env_index, **_):
            episode.custom_data["seen"].append(ledger_part(episode.get_observations(-1)))
            episode.add_temporary_timestep_data("rest", (episode.last_reward_for(), episode.is_done, env_index))

        def on_episode_end(self, episode):
            ended.append(episode)

    ready = prepared(env=env, env_config=env_config, num_envs_per_env_runner=3, frame_stack=2, callbacks=Watching)
    fragments, _ = collect(ready, [2, 28])
    reported = [each for fragment in fragments for each in fragment.episodes]
    assert [(episode.get_return(), episode.length) for episode in ended] == reported
    assert len({episode.episode_id for episode in ended}) == len(ended) > 10
    for episode in ended:
        env_id = episode.vector_index
        number = int(episode.user_data["seen"][0][1])
        steps = range(length_of(env_id, number))
        rewards = [reward_of(env_id, number, t) for t in steps]
        observations = [[env_id, number, t, action] for t, action in enumerate([-1, *episode.get_actions()])]
        if loses_last:
            observations[-1] = observations[-2]
        assert episode.user_data["seen"] == list(map(ledger_part, episode.observations)) == observations
        assert episode.get_temporary_timestep_data("rest") == [(rewards[t], t == steps[-1], env_id) for t in steps]
        assert (episode.get_rewards(), episode.get_rewards(slice(-2, None))) == (rewards, rewards[-2:])
        assert (episode.is_terminated, episode.is_truncated) == (terminates(number), not terminates(number))


class Lives(Constant):
    """Loses a life at each second step, is over at the sixth, and reuses its info."""

    def __init__(self, config):
        super().__init__({"continuous": True})
        self.action_space = gym.spaces.Box(300, 500, (1,))
        self.info = {"steps": np.zeros(1)}

    def reset(self, *, seed=None, options=None):
        self.info["steps"] %= 6
        return super().reset()[0], self.info

    def step(self, action):
        self.action = action.copy()
        self.info["steps"] += 1
        self.info[LIFE_LOST] = self.info["steps"][0] in (2, 4)
        return np.ones(1, np.float32), 5.0, self.info["steps"][0] % 2 == 0, False, self.info


def test_an_episode_is_a_whole_game_with_its_own_infos_and_the_envs_units():
    seen = []

    def on_step(*, episode, base_env, env, worker, policies):
        assert base_env.get_sub_environments()[0].unwrapped is env.unwrapped.envs[0].unwrapped
        assert env.envs[0].unwrapped.action == episode.last_action_for() >= 300
        assert (worker.worker_index, worker.config.in_evaluation, worker.policy_config["seed"]) == (0, False, 0)

    def on_end(info):
        seen.append(([each["steps"][0] for each in info["episode"].get_infos()], info["episode"].rewards))

    hooks = {"on_episode_start": lambda: seen.append("start"), "on_episode_step": on_step, "on_episode_end": on_end}
    collect(prepared("SAC", env=Lives, clip_rewards=True, callbacks=hooks), [7])
    assert seen == ["start", ([0, 1, 2, 3, 4, 5, 6], [5] * 6), "start"]


def test_a_long_episode_forgets_its_first_steps_and_says_so(monkeypatch):
    monkeypatch.setattr(episode_callbacks, "MAX_REMEMBERED_STEPS", 3)

    def on_end(episode):
        assert [obs[2] for obs in episode.get_observations([-4, 8])] == [5, 8]
        episode.get_rewards()

    with pytest.raises(EnvError, match="has 8 steps and remembers only its last 3"):
        collect(prepared(env_config={"lengths": [8]}, callbacks={"on_episode_end": on_end}), [8])


class Logging(DefaultCallbacks):
    def __init__(self, factor=1):
        super().__init__()
        self.factor = factor

    def on_episode_start(self, *, worker, base_env, policies, episode, env_index, **kwargs):
        super().on_episode_start(worker=worker, episode=episode, **kwargs)
        self.number = episode.last_observation_for()[1]
        episode.custom_metrics["steps"] = 0

    def on_episode_step(self, *, episode, metrics_logger, **kwargs):
        episode.custom_metrics["steps"] += self.factor
        metrics_logger.log_dict({"t": {"mean": len(episode)}}, key="of")

    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        metrics_logger.log_value("number", self.number, reduce="min", window=3)
        metrics_logger.log_value("episode_len_mean", -1)

    def on_train_result(self, *, algorithm, result, metrics_logger, **kwargs):
        result["per_episode"] = result["timesteps_total"] / result["episodes_this_iter"]
        metrics_logger.log_value("again", result["custom_metrics"]["steps_max"] + algorithm.iteration)


@pytest.mark.slow
def test_what_callbacks_log_is_reported_under_rllibs_keys_in_training_and_in_evaluation():
    config = builder(env_config={"lengths": [4]}, evaluation_interval=1).callbacks(partial(Logging, factor=10))
    algo = config.callbacks(on_episode_end=lambda episode: episode.custom_metrics.update(later=1)).build(output="run")
    algo.train()
    result = algo.train()
    algo.stop()
    assert (result["custom_metrics"]["steps_mean"], result["per_episode"], result["again"]) == (40, 400 / 50, 42)
    row = results("run")[-1]
    assert "timesteps_total" not in row
    for part, episodes in ((row["env_runners"], 100), (row["evaluation"]["env_runners"], 20)):
        assert (part["of_t_mean"], part["number"], part["episode_len_mean"]) == (2.5, episodes - 3, 4)
        custom = part["custom_metrics"]
        assert (custom["number_max"], custom["steps_min"], custom["later_mean"]) == (episodes - 1, 40, 1)


@pytest.mark.slow
def test_logged_names_that_keep_changing_are_bounded():
    def on_end(episode, metrics_logger):
        metrics_logger.log_value(episode.id_, 1)

    keys = {"env_config": {"lengths": [1]}, "metrics_num_episodes_for_smoothing": 400}
    run = headrace.train(experiment(**keys, callbacks={"on_episode_end": on_end})).path
    assert len({key for row in results(run) for key in row["env_runners"] if len(key) == 32}) == 64


def test_a_file_names_classes_and_functions_and_set_replaces_them_all():
    config = experiment(callbacks=["own:Callbacks"], callbacks_on_episode_step=["own:count", "own:count"])
    (trial,) = load_experiments(config)
    assert trial.config_json()["callbacks"] == ["own:Callbacks", {"on_episode_step": ["own:count", "own:count"]}]
    assert load_experiments(config, Overrides(["callbacks=null"]))[0].settings.callbacks is None
    env = {"env": "own:Costly", "env_config": {"lengths": [4]}}
    (fragment,), _ = collect(prepared(**env, callbacks=trial.config_json()["callbacks"]), [4])
    assert (fragment.episode_metrics[0]["counted"], fragment.episode_metrics[0]["twice"]) == (8, 8)


class Sampling(RLlibCallback):
    def on_sample_end(self, **_):
        pass


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"callbacks": [RLlibCallback, Sampling]}, "RLlibCallback has no hook"),
        ({"callbacks": Sampling}, "Sampling has on_sample_end. Headrace calls on_episode_start"),
        ({"callbacks": {"on_sample_end": "own:count"}}, "the mapping has on_sample_end"),
        ({"callbacks_on_sample_end": "own:count"}, "callbacks_on_sample_end: 'own:count' is not supported"),
        ({"callbacks": {"on_episode_end": lambda episode, batch: 0}}, "missing a required argument: 'batch'"),
        ({"callbacks": "own:count"}, "Give a single hook under its name"),
        ({"callbacks": [3]}, "callbacks: must be a class"),
    ],
)
def test_what_could_not_be_called_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        prepared(**config)


@pytest.mark.slow
def test_a_jax_env_refuses_the_hooks_that_would_run_inside_its_loop():
    with pytest.raises(InputError, match="on_episode_start and on_episode_step cannot be called for a JAX env"):
        prepared(env="jax_ledger:GymnaxLedger", callbacks=Logging)
    with pytest.raises(EnvError, match="a JAX env's episode has only its return, its length and its last info"):
        collect(
            prepared(env="jax_ledger:GymnaxLedger", callbacks={"on_episode_end": lambda episode: episode.rewards}), [30]
        )


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda policies: policies["default_policy"], "cannot use policies: the policy is a compiled JAX function"),
        (lambda metrics_logger: metrics_logger.log_value("film", np.zeros(3)), "logs only numbers"),
        (lambda metrics_logger: metrics_logger.log_value("a", 1, reduce="lifetime_sum"), "not by 'lifetime_sum'"),
    ],
)
def test_what_a_hook_cannot_do_is_an_error_that_says_why(hook, message):
    with pytest.raises(EnvError, match=message):
        collect(prepared(callbacks={"on_episode_step": hook}), [1])


def test_what_is_not_reported_as_rllib_would_gets_one_notice(caplog):
    def on_end(episode, metrics_logger):
        episode.hist_data["rewards"] = episode.rewards
        metrics_logger.log_value("wins", 1, reduce="sum")

    collect(prepared(callbacks={"on_episode_end": on_end}), [20])
    assert (caplog.text.count("hist_data and media are not reported"), caplog.text.count("No total")) == (1, 1)
