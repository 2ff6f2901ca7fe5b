from fractions import Fraction
from pathlib import Path

import pytest

from headrace.configs.loading.files import shipped_configs
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.errors import InputError


def load(config="{}", run="DQN", stop="{training_iteration: 1}", **overrides):
    Path("x.yaml").write_text(f"x:\n  env: CartPole-v1\n  run: {run}\n  stop: {stop}\n  config:\n    {config}\n")
    return load_experiments("x.yaml", Overrides(**overrides))[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "gama: 0.9"}, "x.yaml:6: gama: is not a known key. Did you mean gamma?"),
        ({"config": "model:\n      fcnet_hidens: [8]"}, "x.yaml:7: model.fcnet_hidens: is not a known key. Did you mean fcnet_hiddens?"),
        ({"config": "capacity: 5"}, "x.yaml:6: capacity: is in the wrong place. Did you mean replay_buffer_config.capacity?"),
        ({"config": "gamma: 1.5"}, "x.yaml:6: gamma: must be less than or equal to 1, not 1.5."),
        ({"config": "num_workers: many"}, "x.yaml:6: num_workers: must be a valid integer, not 'many'."),
        ({"config": "train_batch_size: true"}, "x.yaml:6: train_batch_size: must be a number, not True."),
        ({"config": "lr: .nan"}, "x.yaml:6: lr: must be a number of at least 0, or a list"),
        ({"config": "model: {fcnet_activation: rleu}"}, "not 'rleu'. Did you mean relu?"),
        ({"config": "model: 5"}, "x.yaml:6: model: must be a mapping of keys, not 5."),
        ({"config": "target_noise: 0.1"}, "target_noise: is a key of DDPG, TD3, APEX_DDPG"),
        ({"config": "twin_q: true"}, ", not of DQN."),
        ({"config": "actor_le: 0.1", "run": "DDPG"}, "actor_le: is not a known key. Did you mean actor_lr?"),
        ({"config": "{num_atoms: 51, v_min: 3, v_max: 3}"}, "v_min: v_min (3) must be below v_max (3)."),
        ({"config": "{num_atoms: 51, num_quantiles: 8}"}, "num_quantiles: num_quantiles and num_atoms are two ways"),
        ({"config": "implicit_quantiles: true"}, "x.yaml:6: implicit_quantiles: needs num_quantiles above 1"),
        ({"config": "munchausen_clip: 1"}, "munchausen_clip: must be less than or equal to 0"),
        ({"config": "munchausen: true", "run": "SimpleQ"}, "munchausen: is a key of DQN, APEX"),
        ({"run": "QRDQN"}, "QRDQN is DQN with num_quantiles above 1."),
        ({"config": "n_step: [4, 2]"}, "n_step: must be a whole number from 1 to 255, or a pair"),
        ({"config": "lr: {eval: '1 / 3'}"}, "x.yaml:6: lr: eval is not supported"),
        ({"config": "input: {data.json: 0.25, sampler: 0.75}"}, "learn from offline data alone"),
        ({"config": "multiagent: {policies: [p0, p1]}"}, "has p0, p1, but separate policies are not supported"),
        ({"config": "model: {custom_model: my_net}"}, "must be an import path, such as my_module:MyClass, not 'my_net'"),
        ({"config": "parameter_noise: true"}, "ParameterNoise is not supported"),
        ({"config": "exploration_config: {type: EpsilonGreedy}", "run": "DDPG"}, "not 'EpsilonGreedy'"),
        ({"config": "batch_mode: complete_episodes"}, "Set training_intensity."),
        ({"config": "normalize_actions: false", "run": "SAC"}, "an unsquashed Gaussian, is not supported"),
        ({"config": "explore: True,"}, "explore: must be a valid boolean, not 'True,'."),
        ({"config": "evaluation_config: {gamma: 1}"}, "cannot be changed for evaluation"),
        ({"config": "{prioritized_replay: true, replay_buffer_config: {type: ReplayBuffer}}"}, "disagrees with"),
        ({"config": "{num_gpus: 3}"}, "3 GPUs cannot share a train_batch_size of 32"),
        ({"config": "{lr: {grid_search: []}}"}, "with a list of at least one value"),
        ({"stop": "{evaluation/episode_reward_mean: 1}"}, "will never have a value. Set evaluation_interval."),
        ({"config": "model: {use_attention: true}"}, "x.yaml:6: model.use_attention: True is not supported"),
        ({"config": "num_workers: 1\n    num_env_runners: 2"}, "x.yaml:7: num_env_runners: disagrees with num_workers"),
        ({"config": "replay_buffer_config: {type: ReplayBuffer}", "run": "APEX"}, "x.yaml:6: replay_buffer_config: worker_side"),
        ({"run": "PPO"}, "x.yaml:3: run: PPO is on-policy, and so not supported"),
        ({"stop": "{env_runners/episode_retrun_mean: 1}"}, "x.yaml:4: stop.env_runners/episode_retrun_mean: is not a result key. Did you mean env_runners/episode_return_mean?"),
        ({"stop": "{time_total_s: soon}"}, "x.yaml:4: stop.time_total_s: must be a valid number"),
        ({"sets": ["gama=1"]}, "--set: gama: is not a known key. Did you mean gamma?"),
        ({"sets": ["gamma"]}, "must have the form KEY=VALUE"),
        ({"experiment": "y"}, "has no experiment y, only x"),
    ],
)  # fmt: skip
def test_an_error_names_the_file_the_line_the_key_and_the_remedy(arguments, message):
    with pytest.raises(InputError) as caught:
        load(**arguments)
    assert message in str(caught.value)


def test_every_error_is_reported_at_once():
    with pytest.raises(InputError) as caught:
        load("gama: 1\n    tau: 7\n    n_step: 0", stop="{steps: 1}")
    assert sorted(line.split(":")[1] for line in str(caught.value).splitlines()) == ["4", "6", "7", "8"]


def test_options_beat_the_file_whichever_alias_either_uses():
    experiment = load(
        "num_workers: 4\n    replay_buffer_config: {capacity: 9, alpha: 0.5}\n    epsilon: [[0, 0.8], [500, 0.1]]",
        stop="{timesteps_total: 5, episode_reward_mean: 7}",
        sets=["num_env_runners=2", "buffer_size=1e3", "env_config.a.b=[1]", "exploration_config.final_epsilon=0.3"],
        stops=["num_env_steps_sampled_lifetime=6", "time_total_s=1.5"],
        env="Acrobot-v1",
    )
    settings, replay = experiment.settings, experiment.settings.replay_buffer_config
    assert (experiment.env, settings.num_env_runners, replay.capacity, replay.alpha) == ("Acrobot-v1", 2, 1000, 0.5)
    assert settings.env_config == {"a": {"b": [1]}}
    assert settings.epsilon == [(0, 0.8), (500, 0.3)]
    assert experiment.stop == {
        "num_env_steps_sampled_lifetime": 6,
        "env_runners/episode_return_mean": 7,
        "time_total_s": 1.5,
    }


@pytest.mark.parametrize(
    ("run", "config", "per_step", "per_sync"),
    [
        ("DQN", "{}", 1, 500),
        ("DQN", "n_step: 3", "1/3", 167),
        ("DQN", "{rollout_fragment_length: 4, num_env_runners: 2, num_envs_per_env_runner: 5}", "1/40", 13),
        ("DQN", "{training_intensity: 0.1, target_network_update_freq: 3200}", "1/320", 10),
        ("APEX", "{}", "1/512", 977),
        ("APEX", "{training_intensity: null}", "1/512", 977),
        ("SAC", "{}", 1, 1),
    ],
)
def test_the_ratio_and_the_target_period_mean_what_they_do_in_rllib(run, config, per_step, per_sync):
    settings = load(config, run).settings
    assert (settings.updates_per_env_step, settings.updates_per_target_sync) == (Fraction(per_step), per_sync)


def test_a_key_without_effect_gets_a_notice():
    assert load("framework: torch").notices == ["x.yaml:6: framework: has no effect: Headrace runs on JAX."]


def test_a_run_in_one_process_ignores_the_clock_unless_asked():
    assert load("num_env_runners: 1", "SAC").settings.min_time_s_per_iteration == 1
    assert load("{}", "SAC").settings.min_time_s_per_iteration is None
    assert load("min_iter_time_s: 2", "SAC").settings.min_time_s_per_iteration == 2


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_is_clean_and_its_resolved_form_reads_back_the_same(name):
    (experiment,) = load_experiments(name)
    (again,) = load_experiments(experiment.config_json(), Overrides(run=experiment.settings.run))
    assert experiment.notices == []
    assert (again.env, again.settings.model_dump()) == (experiment.env, experiment.settings.model_dump())
