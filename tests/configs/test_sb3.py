"""RL Zoo's files, written for these tests, and Stable-Baselines3's keys in other configs."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from making import CONTINUOUS

import headrace
from headrace.actors.exploration import Exploration
from headrace.configs import DQNConfig
from headrace.configs.loading.files import read_document
from headrace.configs.loading.translate import keys_of
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.configs.sb3 import known_keys
from headrace.configs.sb3.arguments import ARGUMENTS
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.errors import InputError

ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
SEVERAL = f"""\
default:
  n_timesteps: 1
atari:
  n_timesteps: 2
  env_wrapper: [{ATARI_WRAPPER}]
Pendulum-v0: &shared
  n_timesteps: !!float 3e0
  gamma: 0.5
Mine-v1:
  <<: *shared
  n_timesteps: 4
Broken-v0:
  n_timesteps: 5
  use_sde: True
"""


def trials(text, name="zoo.yml", **overrides):
    Path(name).write_text(text)
    return load_experiments(name, Overrides(**overrides))


def entry(run, keys="", **overrides):
    (experiment,) = trials(f"A-v0: {{n_timesteps: 1000, {keys}}}", run=run, **overrides)
    return experiment


def value_of(experiment, key):
    value = experiment.config_json()
    for name in key.split("."):
        value = value[name]
    return value


@pytest.mark.parametrize(
    ("overrides", "env", "steps"),
    [
        ({"env": "Mine-v1"}, "Mine-v1", 4),
        ({"env": "my_module:Mine-v1"}, "my_module:Mine-v1", 4),
        ({"env": "Pendulum-v1"}, "Pendulum-v1", 3),
        ({"env": "BreakoutNoFrameskip-v4"}, "BreakoutNoFrameskip-v4", 2),
        ({"experiment": "Mine-v1"}, "Mine-v1", 4),
        ({"experiment": "Mine-v1", "env": "Other-v0"}, "Other-v0", 4),
    ],
)
def test_the_env_picks_its_entry_and_the_others_are_not_read(overrides, env, steps):
    (experiment,) = trials(SEVERAL, "dqn.yml", **overrides)
    assert (experiment.settings.run, experiment.env) == ("DQN", env)
    assert experiment.stop == {"num_env_steps_sampled_lifetime": steps}
    assert experiment.notices == []


def test_an_env_without_an_entry_gets_the_default_one_and_a_notice():
    (experiment,) = trials(SEVERAL, env="Mine-v2", run="SAC")
    assert experiment.stop == {"num_env_steps_sampled_lifetime": 1}
    assert re.search(r"the one named default is used.*Did you mean Mine-v1", experiment.notices[0])


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (SEVERAL, {"env": "Mine-v1"}, "needs --run with one of DQN, SAC, TQC, DDPG, TD3"),
        (SEVERAL, {"env": "Mine-v1", "run": "CrossQ"}, "needs --run with one of"),
        (SEVERAL, {"run": "DQN"}, "needs --env. Its entries are default, atari, Pendulum-v0"),
        (SEVERAL, {"run": "DQN", "experiment": "atari"}, "needs --env"),
        (SEVERAL, {"run": "DQN", "experiment": "B"}, "has no entry B, only default"),
        (SEVERAL, {"run": "SAC", "env": "Broken-v0"}, r"zoo.yml:14: use_sde: True is not supported.*gSDE"),
        ("A-v0: {n_timesteps: 1}", {"run": "DQN", "env": "B-v0"}, "has no entry for B-v0, and none named default"),
        ("A-v0: {policy: MlpPolicy}", {"run": "DQN"}, "zoo.yml:1: n_timesteps: is missing"),
    ],
)
def test_a_file_that_cannot_be_run_says_why(text, overrides, message):
    with pytest.raises(InputError, match=message):
        trials(text, **overrides)


SHARED_DEFAULTS = {
    "gamma": 0.99, "n_step": 1, "num_steps_sampled_before_learning_starts": 100, "preprocessor_pref": None,
    "replay_buffer_config.capacity": 10**6, "replay_buffer_config.type": "EpisodeReplayBuffer",
    "evaluation_config.explore": False, "observation_filter": "NoFilter", "num_env_runners": 0,
}  # fmt: skip
ACTOR_CRITIC = {"train_batch_size": 256, "training_intensity": 256, "tau": 0.005, "grad_clip": None, "exploration_config.random_timesteps": 100}  # fmt: skip
SAC = ACTOR_CRITIC | {"actor_lr": 3e-4, "critic_lr": 3e-4, "alpha_lr": 3e-4, "initial_alpha": 1, "twin_q": True, "target_network_update_freq": 0, "q_model_config.fcnet_hiddens": [256, 256]}  # fmt: skip
DDPG = ACTOR_CRITIC | {"actor_lr": 1e-3, "critic_lr": 1e-3, "actor_hiddens": [400, 300], "l2_reg": 0, "exploration_config.type": "GaussianNoise", "exploration_config.stddev": 0}  # fmt: skip
NATURE = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]


@pytest.mark.parametrize(
    ("run", "keys", "expected"),
    [
        ("DQN", "", SHARED_DEFAULTS | {"lr": 1e-4, "train_batch_size": 32, "training_intensity": 8, "tau": 1, "target_network_update_freq": 10_000, "grad_clip": 10, "td_error_loss_fn": "huber", "double_q": False, "dueling": False, "hiddens": [], "model.fcnet_hiddens": [64, 64], "model.fcnet_activation": "relu"}),
        ("QRDQN", "", SHARED_DEFAULTS | {"num_quantiles": 200, "lr": 5e-5, "adam_epsilon": 0.01 / 32, "grad_clip": None, "epsilon": [[0, 1], [99, 1], [100, 0.01]], "training_intensity": 8, "target_network_update_freq": 10_000, "double_q": False, "dueling": False, "hiddens": [], "model.fcnet_hiddens": [64, 64]}),
        ("QRDQN", "batch_size: 64, max_grad_norm: 5, policy_kwargs: 'dict(net_arch=[9], n_quantiles=10)'", {"num_quantiles": 10, "adam_epsilon": 0.01 / 64, "grad_clip": 5, "model.fcnet_hiddens": [9]}),
        ("QRDQN", "policy_kwargs: 'dict(optimizer_class=th.optim.Adam, optimizer_kwargs=dict(eps=1e-3))'", {"adam_epsilon": 1e-3}),
        ("SAC", "", SHARED_DEFAULTS | SAC),
        ("TQC", "", SHARED_DEFAULTS | SAC | {"num_critics": 2, "num_quantiles": 25, "top_quantiles_to_drop_per_critic": 2}),
        ("DDPG", "", SHARED_DEFAULTS | DDPG | {"twin_q": False, "smooth_target_policy": False, "target_network_update_freq": 0}),
        ("TD3", "", SHARED_DEFAULTS | DDPG | {"twin_q": True, "policy_delay": 2, "target_network_update_freq": 2, "target_noise": 0.2, "target_noise_clip": 0.5, "noise_units": "normalized"}),
        ("DQN", "learning_rate: lin_2e-3, n_steps: 3, max_grad_norm: 1, device: cpu, seed: 4", {"lr": [[0, 2e-3], [1000, 0]], "n_step": 3, "grad_clip": 1, "num_gpus": 0, "seed": 4}),
        ("DQN", 'policy_kwargs: "dict(net_arch=(7,), activation_fn=th.nn.Tanh, optimizer_kwargs=dict(eps=1e-3))"', {"model.fcnet_hiddens": [7], "model.fcnet_activation": "tanh", "adam_epsilon": 1e-3}),
        ("DQN", "policy: CnnPolicy, frame_stack: 4, policy_kwargs: {net_arch: [9]}", {"model.conv_filters": NATURE, "model.post_fcnet_hiddens": [512, 9], "frame_stack": 4}),
        ("DQN", f"env_kwargs: {{frameskip: 1}}, env_wrapper: [{{{ATARI_WRAPPER}: {{screen_size: 42, clip_reward: false}}}}, a.B]", {"preprocessor_pref": "deepmind", "model.dim": 42, "clip_rewards": False, "frame_stack": 1, "env_wrappers": ["a.B"], "env_config": {"frameskip": 1}}),
        ("SAC", "ent_coef: 0.2, env_wrapper: a.B, use_sde: false, replay_buffer_kwargs: 'dict(handle_timeout_termination=True)'", {"initial_alpha": 0.2, "alpha_lr": 0, "env_wrappers": ["a.B"]}),
        ("SAC", "ent_coef: auto_0.3, target_entropy: -2, learning_rate: lin_1e-3", {"initial_alpha": 0.3, "target_entropy": -2, "alpha_lr": [[0, 1e-3], [1000, 0]]}),
        ("SAC", "policy_kwargs: 'dict(net_arch=dict(pi=[3], qf=[4, 5]), n_critics=1)'", {"policy_model_config.fcnet_hiddens": [3], "q_model_config.fcnet_hiddens": [4, 5], "twin_q": False}),
        ("DQN", "normalize: true", {"observation_filter": "MeanStdFilter", "scale_rewards": True}),
        ("SAC", "normalize: \"{'norm_obs': True, 'norm_reward': False}\"", {"observation_filter": "MeanStdFilter", "scale_rewards": False}),
        ("TD3", "normalize: true", {"observation_filter": "MeanStdFilter", "scale_rewards": True}),
        ("SAC", "normalize: false, policy_kwargs: null", {"observation_filter": "NoFilter"}),
        ("SAC", "policy_kwargs: 'dict(n_critics=5)'", {"twin_q": True, "num_critics": 5}),
        ("DDPG", "policy_kwargs: 'dict(n_critics=3)'", {"twin_q": True, "num_critics": 3}),
        ("TQC", "top_quantiles_to_drop_per_net: 5, policy_kwargs: 'dict(n_critics=3, n_quantiles=9)'", {"num_critics": 3, "num_quantiles": 9, "top_quantiles_to_drop_per_critic": 5}),
        ("DDPG", "train_freq: [1, episode], gradient_steps: -1, policy_kwargs: 'dict(n_critics=2)'", {"training_intensity": 256, "twin_q": True}),
    ],
)  # fmt: skip
def test_an_entry_gives_sb3s_defaults_and_its_own_values(run, keys, expected):
    experiment = entry(run, keys)
    assert {key: value_of(experiment, key) for key in expected} == expected
    assert experiment.notices == []


def sb3_loop(run, n_envs, train_freq, gradient_steps, interval, tau):
    """Follows SB3's loop with an online weight that grows by 1 in each update.

    Returns the updates for each env step, and how far the target is behind, on average, when an update uses it.
    """
    steps = calls = online = target = 0
    lags = []
    while online < 30_000:
        for _ in range(train_freq):
            steps += n_envs
            calls += 1
            if run == "DQN" and calls % max(interval // n_envs, 1) == 0:
                target += tau * (online - target)
        for index in range(train_freq * n_envs if gradient_steps == -1 else gradient_steps):
            lags.append(online - target)
            online += 1
            if (run == "SAC" and index % interval == 0) or (run == "TD3" and online % interval == 0):
                target += tau * (online - target)
    return online / steps, np.mean(lags[len(lags) // 2 :])


@pytest.mark.parametrize(
    ("run", "n_envs", "train_freq", "gradient_steps", "interval", "tau"),
    [
        ("DQN", 1, 4, -1, 250, 1),
        ("DQN", 1, 256, 128, 10, 1),
        ("DQN", 1, 64, 32, 8, 0.05),
        ("DQN", 8, 4, 1, 1000, 1),
        ("DQN", 3, 1, 2, 100, 1),
        ("SAC", 1, 1, 1, 4, 0.01),
        ("SAC", 1, 64, 64, 4, 0.01),
        ("SAC", 2, 8, 10, 4, 0.01),
        ("TD3", 1, 1, 1, 2, 0.005),
        ("TD3", 3, 1, 1, 2, 0.005),
        ("TD3", 1, 1, 4, 2, 0.005),
    ],
)
def test_updates_and_targets_keep_the_pace_of_sb3s_loop(run, n_envs, train_freq, gradient_steps, interval, tau):
    interval_key = "policy_delay" if run == "TD3" else "target_update_interval"
    keys = f"n_envs: {n_envs}, train_freq: {train_freq}, gradient_steps: {gradient_steps}, {interval_key}: {interval}"
    settings = entry(run, f"{keys}, tau: {tau}, batch_size: 100").settings
    updates_per_step, lag = sb3_loop(run, n_envs, train_freq, gradient_steps, interval, tau)
    _, our_lag = sb3_loop("TD3", 1, 1, 1, settings.updates_per_target_sync, settings.tau)
    assert float(settings.updates_per_env_step) == pytest.approx(updates_per_step)
    assert our_lag == pytest.approx(lag, rel=0.03)


@pytest.mark.parametrize("warm_up", [0, 1, 50, 200, 300])
def test_epsilon_is_1_during_the_warm_up_and_then_joins_its_schedule(warm_up):
    keys = f"learning_starts: {warm_up}, exploration_fraction: 0.2, exploration_initial_eps: 0.8, exploration_final_eps: 0.1"
    steps = np.arange(1000)
    expected = np.where(steps < warm_up, 1, np.maximum(0.1, 0.8 - 0.7 * steps / 200))
    np.testing.assert_allclose(np.interp(steps, *zip(*entry("DQN", keys).settings.epsilon, strict=True)), expected)


@pytest.mark.parametrize("kind", ["normal", "ornstein-uhlenbeck"])
def test_action_noise_is_sb3s_whatever_the_envs_bounds(kind):
    experiment = entry("TD3", f"noise_type: {kind}, noise_std: 0.05")
    exploration = Exploration(experiment.settings, CONTINUOUS, 0, 1, np.random.default_rng(0))
    draws = exploration.plan(env_steps=100, vector_steps=50)
    noise = 0
    for t, normal in enumerate(draws.normal):
        noise = 0.05 * normal if kind == "normal" else noise - 0.15 * noise * 0.01 + 0.05 * 0.01**0.5 * normal
        np.testing.assert_allclose(exploration.actions(t, np.zeros((1, 2)), None), noise)
    assert any("back to 0" in notice for notice in experiment.notices) == (kind != "normal")


@pytest.mark.parametrize(
    ("run", "keys", "message"),
    [
        ("SAC", "replay_buffer_class: my.Buffer", "replay_buffer_class: must be 'ReplayBuffer'"),
        ("SAC", "replay_buffer_kwargs: {goal_selection_strategy: random}", "goal_selection_strategy: must be 'future'"),
        ("SAC", "replay_buffer_kwargs: 'dict(handle_timeout_termination=False)'", "handle_timeout_termination: must be true, since"),
        ("SAC", "normalize: 'dict(norm_reward=False, clip_obs=3)'", "normalize.clip_obs: is not a key"),
        ("SAC", "train_freq: [1, episode]", "train_freq: a number of episodes is supported only with gradient_steps: -1"),
        ("SAC", "gradient_steps: 0", "gradient_steps: must be a whole number of at least 1, or -1"),
        ("SAC", "callback: a.B", "callback: a.B is not supported"),
        ("SAC", "noise_type: normal, noise_std: 1", "noise_type: is not a key"),
        ("SAC", "policy: CnnPolicy", "policy: CnnPolicy is supported only for DQN"),
        ("SAC", "ent_coef: auto_x", "ent_coef: must be a number of at least 0, auto"),
        ("SAC", "policy_kwargs: 'dict(n_critics=0)'", "policy_kwargs.n_critics: must be"),
        ("TD3", "noise_type: normal", "noise_type: needs noise_std"),
        ("TD3", "noise_std: 1", "noise_std: needs noise_type"),
        ("DQN", "batch_sise: 3", "batch_sise: is not a key.*Did you mean batch_size"),
        ("DQN", "learning_rate: cos_1", "learning_rate: must be a number of at least 0, or lin_"),
        ("DQN", "policy: my.Policy", "policy: must be 'MlpPolicy'"),
        ("DQN", "policy_kwargs: 'dict(activation_fn=nn.GELU)'", "policy_kwargs.activation_fn: must be 'ReLU'"),
        ("DQN", "policy_kwargs: 'dict(optimizer_class=RMSprop)'", "policy_kwargs.optimizer_class: must be 'Adam'"),
        ("DQN", "policy_kwargs: 'dict(features_extractor_class=a.B)'", "features_extractor_class: a.B is not supported"),
        ("DQN", "policy: CnnPolicy, policy_kwargs: 'dict(net_arch=[3], activation_fn=nn.Tanh)'", "activation_fn: must be ReLU"),
        ("DQN", "policy_kwargs: 'dict(net_arch=[3]'", "policy_kwargs: is not a Python expression"),
        ("DQN", "policy_kwargs: 'dict(net_arch=[3] * 2)'", r"policy_kwargs: holds \[3\] \* 2, and a config evaluates no"),
        ("DQN", "policy_kwargs: 'dict(net_arch=[3], net_arch=[4])'", "policy_kwargs: has net_arch twice"),
        ("DQN", f"env_wrapper: [a.B, {ATARI_WRAPPER}]", "env_wrapper: AtariWrapper must come first"),
        ("DQN", f"env_wrapper: [{{{ATARI_WRAPPER}: {{noop_max: 0}}}}]", "env_wrapper.noop_max: must be 30"),
    ],
)  # fmt: skip
def test_what_cannot_be_honoured_is_refused_by_name(run, keys, message):
    with pytest.raises(InputError, match=f"zoo.yml:1: .*{message}"):
        entry(run, keys)


@pytest.mark.parametrize("key", known_keys.EXPRESSIONS)
def test_no_expression_is_evaluated(key):
    with pytest.raises(InputError, match=f"{key}: holds open.*evaluates no expression"):
        entry("SAC", f"{key}: \"dict(net_arch=open('touched', 'w'))\"")
    assert not Path("touched").exists()


@pytest.mark.parametrize(
    ("keys", "notice"),
    [
        ("policy_kwargs: 'dict(log_std_init=-3)'", "policy_kwargs.log_std_init: has no effect"),
        ("optimize_memory_usage: true", "optimize_memory_usage: has no effect"),
        (f"env_wrapper: {ATARI_WRAPPER}", "env_wrapper: SB3's AtariWrapper repeats each action four times even if"),
        ("train_freq: [1, episode], gradient_steps: -1", "train_freq: the target network is updated every 10,000"),
    ],
)
def test_a_key_that_does_less_than_in_sb3_gets_a_notice(keys, notice):
    (given,) = entry("DQN", keys).notices
    assert given.startswith(f"zoo.yml:1: {notice}")


def test_set_takes_sb3s_keys_and_ours():
    keys = "use_sde: true, typo: 1, normalize: true, learning_rate: lin_1e-3, policy_kwargs: 'dict(net_arch=[3])'"
    sb3_sets = [
        "use_sde=false",
        "typo=null",
        "normalize.norm_reward=false",
        "n_timesteps=50",
        "policy_kwargs.n_critics=1",
    ]
    experiment = entry("SAC", keys, sets=[*sb3_sets, "num_env_runners=2", "critic_lr=0.5", "max_failures=1"])
    settings = experiment.settings
    assert (settings.actor_lr, settings.critic_lr) == ([(0, 1e-3), (50, 0)], 0.5)
    assert (settings.twin_q, settings.q_model_config.fcnet_hiddens) == (False, [3])
    assert (settings.num_env_runners, settings.updates_per_env_step, experiment.options.max_failures) == (2, 1, 1)
    assert settings.observation_filter == "MeanStdFilter"
    with pytest.raises(InputError, match="--set: batch_size: must be greater"):
        entry("SAC", sets=["batch_size=0"])


def test_a_grid_over_one_of_sb3s_keys_changes_all_that_follows_from_it():
    found = trials("A-v0: {n_timesteps: 9}", run="DQN", sets=["batch_size={grid_search: [8, 16]}"])
    assert [(each.settings.train_batch_size, each.settings.training_intensity) for each in found] == [(8, 2), (16, 4)]


def test_a_config_whose_env_takes_n_timesteps_is_not_taken_for_a_zoo_file():
    (experiment,) = trials("env_config: {n_timesteps: 3}", env="A-v0", run="DQN")
    assert experiment.settings.double_q


@pytest.mark.parametrize(
    ("run", "text", "answer"),
    [
        ("DQN", "learning_rate: 1", "Use lr."),
        ("SAC", "learning_rate: 1", "Use actor_lr, critic_lr, alpha_lr."),
        ("DQN", "config: {train_freq: 4}", "Use training_intensity. That is batch_size x gradient_steps"),
        ("DQN", "config: {}\nbatch_size: 4", "Use train_batch_size."),
        ("TD3", "model: {net_arch: [3]}", "Use actor_hiddens, critic_hiddens."),
        ("DQN", "policy_kwargs: {net_arch: [3]}", "Use model.fcnet_hiddens, model.fcnet_activation."),
        ("DQN", "replay_buffer_class: HerReplayBuffer", "Use replay_buffer_config.type, hindsight."),
        ("DQN", "ent_coef: auto", "This algorithm has no such setting."),
        ("SAC", "use_sde: true", "Headrace has no generalised state-dependent exploration"),
        ("DQN", "n_timesteps: 9", "Write stop: {num_env_steps_sampled_lifetime: N}"),
        ("DQN", "stop: {total_timesteps: 9}", "Use num_env_steps_sampled_lifetime."),
    ],
)
def test_an_sb3_key_in_another_config_is_answered_with_ours(run, text, answer):
    with pytest.raises(InputError, match=re.escape(f"is a key of Stable-Baselines3. {answer}")):
        trials(f"env: A-v0\nrun: {run}\n{text}")


def test_a_builder_answers_sb3s_keys_too():
    with pytest.raises(InputError, match=r"max_grad_norm: is a key of Stable-Baselines3\. Use grad_clip"):
        load_experiments(DQNConfig().environment("A-v0").training(max_grad_norm=1))


def test_a_qrdqn_file_is_known_by_its_name_and_its_optimizer_kwargs_alone_get_a_notice():
    text = "A-v0: {n_timesteps: 9, policy_kwargs: 'dict(optimizer_kwargs=dict(eps=1e-3))'}"
    (experiment,) = trials(text, "qrdqn.yml")
    assert (experiment.settings.run, experiment.settings.adam_epsilon) == ("DQN", 0.01 / 32)
    assert any("policy_kwargs.optimizer_kwargs: has no effect" in notice for notice in experiment.notices)


def test_each_of_sb3s_keys_is_in_the_manual_and_each_answer_names_real_keys():
    page = (Path(__file__).parents[2] / "docs/sb3.md").read_text()
    sb3_keys = {key for schema in ARGUMENTS.values() for key in schema.model_fields}
    sb3_keys |= {key.rpartition(".")[2] for key in (*known_keys.UNSUPPORTED, *known_keys.WITHOUT_EFFECT)}
    assert {key for key in sb3_keys if f"`{key}`" not in page} == set()
    our_keys = {".".join(path) for settings in ALGORITHMS.values() for path in keys_of(settings)}
    assert {key for each in known_keys.COUNTERPARTS.values() for key in each.keys.split()} <= our_keys


@pytest.mark.slow
def test_an_entry_trains_from_its_first_step_and_its_params_give_the_same_settings():
    keys = "n_timesteps: 64, learning_starts: 0, batch_size: 8, train_freq: 8, gradient_steps: 4, buffer_size: 99"
    Path("dqn.yml").write_text(f"CartPole-v1: {{{keys}, policy_kwargs: 'dict(net_arch=[4])'}}")
    result = headrace.train("dqn.yml", output="run")
    assert result.metrics["num_env_steps_sampled_lifetime"] == 64
    assert result.metrics["learners"]["num_updates_lifetime"] == 32
    assert json.loads(Path("run/params.json").read_text()) == load_experiments("dqn.yml")[0].config_json()


HER = "replay_buffer_class: HerReplayBuffer"


@pytest.mark.parametrize(
    ("keys", "hindsight", "notice"),
    [
        (HER, {"strategy": "future", "n_sampled_goal": 4}, ""),
        (f"{HER}, replay_buffer_kwargs: \"dict(goal_selection_strategy='episode', n_sampled_goal=2)\"", {"strategy": "episode", "n_sampled_goal": 2}, ""),
        (f"{HER}, replay_buffer_kwargs: 'dict(goal_selection_strategy=GoalSelectionStrategy.FINAL, copy_info_dict=True)'", {"strategy": "final", "n_sampled_goal": 4}, "always gets the steps' infos"),
        (f"{HER}, replay_buffer_kwargs: {{n_sampled_goal: 0}}", None, ""),
        ("replay_buffer_kwargs: {n_sampled_goal: 2}", None, "has no effect without replay_buffer_class"),
    ],
)  # fmt: skip
def test_the_keys_of_her_become_hindsight(keys, hindsight, notice):
    experiment = entry("SAC", keys)
    assert value_of(experiment, "hindsight") == hindsight
    assert [notice in each for each in experiment.notices] == [True] * bool(notice)


def test_the_entry_of_a_retired_fetch_env_serves_its_successor():
    (experiment,) = trials(f"FetchReach-v1: {{n_timesteps: 7000, {HER}}}", run="SAC", env="FetchReach-v4")
    assert experiment.settings.hindsight


CORPUS = Path(os.environ.get("HEADRACE_ZOO_FILES", "absent")).absolute()


@pytest.mark.skipif(not CORPUS.is_dir(), reason="HEADRACE_ZOO_FILES names no folder of RL Zoo's files")
def test_every_entry_of_rl_zoos_own_files_loads_or_is_refused_by_one_of_its_keys():
    files = [path for run in ARGUMENTS if (path := CORPUS / f"{run.lower()}.yml").exists()]
    assert files
    for path in files:
        for name, keys in read_document(path).data.items():
            env = {"atari": "PongNoFrameskip-v4", "default": "Unlisted-v0"}.get(name, name)
            try:
                (experiment,) = load_experiments(path, Overrides(env=env))
            except InputError as error:
                refused = {re.match(r".*?:\d+: (\w+)", line)[1] for line in str(error).splitlines()}
                assert refused <= keys.keys()
            else:
                assert experiment.stop == {"num_env_steps_sampled_lifetime": keys["n_timesteps"]}
