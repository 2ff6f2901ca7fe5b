"""RLlib's files of every age, written for these tests."""

import os
import shlex
from pathlib import Path

import pytest

from headrace.configs import ApexDQNConfig, DefaultModelConfig, DQNConfig, SACConfig
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.errors import InputError


def trials(text, name="x.yaml", **overrides):
    Path(name).write_text(text)
    return load_experiments(name, Overrides(**overrides))


def settings(run, config, **overrides):
    return trials(f"x: {{env: CartPole-v1, run: {run}, config: {{{config}}}}}", **overrides)[0].settings.model_dump()


@pytest.mark.parametrize(
    ("run", "old", "new"),
    [
        ("DQN", "num_workers: 2, num_envs_per_worker: 3, sample_batch_size: 4", "num_env_runners: 2, num_envs_per_env_runner: 3, rollout_fragment_length: 4"),
        ("DQN", "buffer_size: 9, prioritized_replay: false, learning_starts: 7", "replay_buffer_config: {capacity: 9, type: EpisodeReplayBuffer}, num_steps_sampled_before_learning_starts: 7"),
        ("DQN", "schedule_max_timesteps: 2000, exploration_fraction: .5, exploration_final_eps: .1", "epsilon: [[0, 1], [1000, .1]]"),
        ("DQN", "schedule_max_timesteps: 2000", "epsilon: [[0, 1], [200, .02]]"),
        ("DQN", "exploration_config: {warmup_timesteps: 5, initial_epsilon: .5}", "epsilon: [[5, .5], [10005, .02]]"),
        ("DQN", "beta_annealing_fraction: .3, final_prioritized_replay_beta: 1", "prioritized_replay_beta_annealing_timesteps: 30000, final_prioritized_replay_beta: 1"),
        ("DQN", "soft_q: true, softmax_temp: 2", "exploration_config: {type: SoftQ, temperature: 2}"),
        ("DQN", "lr: 1, lr_schedule: [[0, .1], [9, 0]]", "lr: [[0, .1], [9, 0]]"),
        ("DQN", "lr: 1, lr_schedule: null, gpu: true", "lr: 1, num_gpus: 1"),
        ("DQN", "gpu: true, num_gpus: 0", "num_gpus: 0"),
        ("DQN", "train_batch_size_per_learner: 10, num_learners: 2, num_gpus_per_learner: 1", "train_batch_size: 20, num_gpus: 2"),
        ("DQN", "model_config: {fcnet_hiddens: [3], head_fcnet_hiddens: [2]}", "model: {fcnet_hiddens: [3]}, hiddens: [2]"),
        ("DQN", "model_config: {fcnet_bias_initializer: zeros_, fcnet_activation: ReLU}", "model: {fcnet_activation: relu, initializers: {fcnet_bias: {name: zeros}}}, hiddens: []"),
        ("SAC", "evaluation_config: {exploration_fraction: 0, exploration_final_eps: 0}", "evaluation_config: {explore: false}"),
        ("DQN", "buffer_size: -1, prioritized_replay: -1, monitor: -1, model: null, multiagent: {policies: {}, policy_mapping_fn: null}", ""),
        ("DQN", "callbacks: \"<class 'ray.rllib.agents.callbacks.DefaultCallbacks'>\", input: sampler, model: {use_lstm: false, max_seq_len: 20}", ""),
        ("APEX", "prioritized_replay: false", ""),
        ("APEX", "per_worker_exploration: false", "exploration_config: {type: EpsilonGreedy}, epsilon: [[0, 1], [100000, .05]]"),
        ("SAC", "Q_model: {hidden_layer_sizes: [5], hidden_activation: tanh}, optimization: {entropy_learning_rate: 1e-2}", "q_model_config: {fcnet_hiddens: [5], fcnet_activation: tanh}, alpha_lr: 0.01"),
        ("SAC", "policy_model: {hidden_layer_sizes: [5], fcnet_hiddens: [6]}, lr: 5, no_done_at_end: true", "policy_model_config: {fcnet_hiddens: [6]}"),
        ("SAC", "model_config: {fcnet_hiddens: [3]}", "q_model_config: {fcnet_hiddens: [3]}, policy_model_config: {fcnet_hiddens: [3]}"),
        ("SAC", "model_config: {fusionnet_hiddens: [5], fusionnet_activation: relu}", "q_model_config: {fusionnet_hiddens: [5], fusionnet_activation: relu}"),
        ("DDPG", "exploration_noise_type: gaussian, exploration_gaussian_sigma: .3, pure_exploration_steps: 5, exploration_fraction: .2", "exploration_config: {type: GaussianNoise, stddev: .3, random_timesteps: 5, scale_timesteps: 20000}"),
        ("DDPG", "exploration_should_anneal: false, exploration_final_scale: .1, per_worker_exploration: true", "exploration_config: {type: PerWorkerOrnsteinUhlenbeckNoise, final_scale: 1}"),
        ("TD3", "exploration_config: {type: OrnsteinUhlenbeckNoise}", "exploration_config: {type: OrnsteinUhlenbeckNoise, random_timesteps: 1000, final_scale: .02, scale_timesteps: 10000}"),
    ],
)  # fmt: skip
def test_an_older_form_means_what_the_newest_does(run, old, new):
    assert settings(run, old) == settings(run, new)


def test_set_beats_the_file_also_where_values_are_rewritten():
    file = "prioritized_replay: true, lr_schedule: [[0, 1]], schedule_max_timesteps: 1000, exploration_fraction: .5"
    sets = ["replay_buffer_config.type=ReplayBuffer", "lr=0.5", "exploration_fraction=0.1"]
    got = settings("DQN", file, sets=sets)
    assert (got["replay_buffer_config"]["type"], got["lr"], got["epsilon"][1][0]) == ("ReplayBuffer", 0.5, 100)


def test_no_key_is_dropped_in_silence():
    config = "framework: tf, num_workers: 1, v_max: 3, soft_horizon: true, exploration_config: {temperature: 2}"
    (trial,) = trials(f"x: {{env: Pendulum-v0, run: DQN, log_to_file: true, checkpoint_freq: 2, config: {{{config}}}}}")
    told = "\n".join(trial.notices + trial.renamings)
    keys = ("framework", "num_workers", "v_max", "soft_horizon", "temperature", "log_to_file", "checkpoint_freq")
    assert all(f"{key}: " in told for key in keys)
    assert (trial.env, "Pendulum-v0 is retired" in told) == ("Pendulum-v1", True)


def test_a_deterministic_atari_id_becomes_its_settings_which_the_file_may_change():
    (trial,) = trials("x: {env: PongDeterministic-v4, run: DQN, config: {env_config: {frameskip: 2}}}")
    assert (trial.env, trial.settings.env_config) == ("ALE/Pong-v5", {"frameskip": 2, "repeat_action_probability": 0})


def test_tunes_older_keys_around_the_config():
    extra = "checkpoint_freq: 3, keep_checkpoints_num: 2, checkpoint_score_attr: min-episode_len_mean, local_dir: ~/x"
    (trial,) = trials(
        f"x: {{env: A, run: DQN, time_budget_s: 60, stop: {{sampler_results/episode_reward_mean: 1}}, {extra}}}"
    )
    assert trial.options.checkpoint_config.model_dump() == {
        "checkpoint_frequency": 3,
        "rolling_interval_s": 60,
        "num_to_keep": 2,
        "checkpoint_score_attribute": "env_runners/episode_len_mean",
        "checkpoint_score_order": "min",
    }
    assert (trial.options.storage_path, trial.stop) == (
        "~/x",
        {"env_runners/episode_return_mean": 1, "time_total_s": 60},
    )


def test_a_bare_config_takes_its_algorithm_and_env_from_the_options():
    (trial,) = trials('{"twin_q": true, "evaluation_config": {"explore": true}}', "params.json", run="DDPG", env="A")
    assert (trial.settings.run, trial.settings.twin_q, trial.env) == ("DDPG", True, "A")
    with pytest.raises(InputError, match=r"run: is missing.*--run"):
        trials("{}", "params.json")


def test_an_unsupported_algorithm_comes_first_and_another_experiment_can_be_chosen():
    text = "a: {env: A, run: DQN, config: {gama: 1}}\nb: {env: A, run: IMPALA}\nc: {env: A, run: SAC}"
    with pytest.raises(InputError, match=r"^x.yaml:2: run: IMPALA.*\nx.yaml:1: gama"):
        trials(text)
    assert [trial.name for trial in trials(text, experiment="c")] == ["c"]


def test_trials_are_the_product_of_the_grids_and_the_samples_with_distinct_seeds():
    config = (
        "{lr: {grid_search: [1, 2]}, framework: {grid_search: [tf, torch]}, env_config: {n: [{grid_search: [3, 4]}]}}"
    )
    found = trials(f"x: {{env: {{grid_search: [A, B]}}, run: DQN, num_samples: 2, config: {config}}}")
    points = [(trial.env, trial.settings.lr, trial.settings.env_config["n"][0]) for trial in found]
    assert sorted(points) == sorted([(env, lr, n) for env in "AB" for lr in (1, 2) for n in (3, 4)] * 2)
    assert len({trial.settings.seed for trial in found}) == len({trial.name for trial in found}) == 16
    assert len({trial.setting for trial in found}) == 8
    assert "16 combinations give 8 different trials" in found[0].notices[-1]


def test_a_grid_of_seeds_is_one_setting_and_set_collapses_or_makes_a_grid():
    text = "x: {env: A, run: DQN, num_samples: 2, config: {seed: {grid_search: [0, 1]}}}"
    assert sorted(trial.settings.seed for trial in trials(text)) == [0, 1, 1_000_000, 1_000_001]
    assert {trial.setting for trial in trials(text)} == {"x"}
    assert len(trials(text, sets=["seed=5"])) == 2
    assert len(trials(text, sets=["gamma={grid_search: [0.1, 0.2, 0.3]}"])) == 12


@pytest.mark.parametrize(
    "excess",
    ["num_samples: 1000000000", f"config: {{env_config: {dict.fromkeys(range(40), {'grid_search': [1, 2]})}}}"],
)
def test_too_many_trials_are_refused_at_once(excess):
    with pytest.raises(InputError, match="the limit is 1,000"):
        trials(f"x: {{env: A, run: DQN, {excess}}}")


def test_a_builder_gives_what_the_file_does():
    builder = (
        DQNConfig()
        .environment("CartPole-v1", env_config={"a": 1})
        .framework("torch")
        .rollouts(num_rollout_workers=4)
        .env_runners(num_env_runners=2)
        .training(lr=0.1, n_step=(2, 5), replay_buffer_config={"capacity": 9})
        .training(replay_buffer_config={"alpha": 0.1})
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[3]))
        .debugging(seed=3)
    )
    builder.gamma = 0.5
    builder.model["fcnet_activation"] = "elu"
    file = "env_config: {a: 1}, num_workers: 2, lr: .1, n_step: [2, 5], buffer_size: 9, prioritized_replay_alpha: .1, seed: 3"
    expected = settings("DQN", file + ", gamma: .5, hiddens: [], model: {fcnet_hiddens: [3], fcnet_activation: elu}")
    for source in (builder, builder.copy(), builder.to_dict()):
        assert load_experiments(source)[0].settings.model_dump() == expected
    assert (builder.num_workers, builder["lr"], builder.tau, builder.model["dim"]) == (2, 0.1, 1.0, 84)
    assert ApexDQNConfig().n_step == 3


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (SACConfig().environment("A").training(gama=1), r"test_rllib.py:\d+: gama: .* Did you mean gamma"),
        (SACConfig().environment("A").multi_agent(policies={"a", "b"}), "separate policies are not supported"),
        (SACConfig().environment("A").offline_data(input_="data/"), "learn from offline data alone"),
    ],
)
def test_a_builders_errors_name_the_line(builder, message):
    with pytest.raises(InputError, match=message):
        load_experiments(builder)


def test_a_python_file_gives_its_config_and_stop():
    Path("rates.py").write_text("RATE = 0.25")
    text = "from rates import RATE\nfrom headrace.configs import TD3Config\nconfig = TD3Config().environment('A').training(actor_lr=RATE)\n"
    (trial,) = trials(text + "stop = {'timesteps_total': 5}", "X.PY")
    assert (trial.settings.run, trial.settings.actor_lr, trial.stop) == (
        "TD3",
        0.25,
        {"num_env_steps_sampled_lifetime": 5},
    )
    for broken, message in (("x = 1", "must set config"), ("\n1 / 0", r"(?s)line 2.*ZeroDivisionError")):
        with pytest.raises(InputError, match=message):
            trials(broken, "broken.py")


CORPUS = Path(os.environ.get("HEADRACE_RLLIB_FILES", "absent")).absolute()


@pytest.mark.skipif(not CORPUS.is_dir(), reason="HEADRACE_RLLIB_FILES names no folder of public files")
def test_public_files_load_or_are_refused_as_their_list_expects():
    for line in (CORPUS / "EXPECTED.tsv").read_text().splitlines()[1:]:
        name, arguments, expected = line.split("\t")
        words = shlex.split(arguments)
        overrides = Overrides(**{option[2:]: value for option, value in zip(words[::2], words[1::2], strict=True)})
        if expected == "ok":
            assert load_experiments(CORPUS / name, overrides)
        else:
            with pytest.raises(InputError, match=expected.removeprefix("refuse ")):
                load_experiments(CORPUS / name, overrides)


def test_a_builders_defaults_may_be_changed_in_place_and_it_survives_a_round_trip_through_a_dict():
    builder = (
        SACConfig()
        .environment("A")
        .evaluation(evaluation_interval=1, evaluation_config=SACConfig.overrides(explore=False))
    )
    builder.q_model_config["fcnet_hiddens"].append(3)
    builder.optimization["actor_learning_rate"] = 0.5
    values = builder.to_dict()
    values["model"]["dim"] = 42
    for source in (values, SACConfig.from_dict(values)):
        got = load_experiments(source)[0].settings
        assert (got.q_model_config.fcnet_hiddens, got.actor_lr, got.model.dim, got.evaluation_config.explore) == (
            [256, 256, 3],
            0.5,
            42,
            False,
        )


def test_in_a_params_json_with_every_key_the_one_that_rllib_read_wins():
    filler = ", ".join(f"tf_session_args_{n}_tf_session_args: 1" for n in range(70))
    leftovers = "train_batch_size: 32, model: {fcnet_hiddens: [256]}, hiddens: [256], horizon: -1, min_train_timesteps_per_reporting: null"
    read = "_train_batch_size_per_learner: 64, _model_config: {fcnet_hiddens: [5], head_fcnet_hiddens: [6]}"
    assert settings("DQN", f"{filler}, {leftovers}, {read}") == settings(
        "DQN", "train_batch_size: 64, model: {fcnet_hiddens: [5]}, hiddens: [6]"
    )


def test_set_also_reaches_the_keys_beside_config():
    sets = ["max_failures=3", "checkpoint_config.checkpoint_frequency=5", "num_samples=2"]
    options = trials("x: {env: A, run: DQN, checkpoint_freq: 1, keep_checkpoints_num: 4}", sets=sets)[1].options
    assert (
        options.max_failures,
        options.checkpoint_config.checkpoint_frequency,
        options.checkpoint_config.num_to_keep,
    ) == (3, 5, 4)


@pytest.mark.parametrize(
    ("refused", "undo"),
    [
        ("num_gpus_per_worker: 1", "num_gpus_per_worker=0"),
        ("num_gpus_per_worker: 1", "num_gpus_per_env_runner=null"),
        ("model: {use_attention: true}", "model.use_attention=false"),
        ("model: {use_attention: true}", "model=null"),
        ("model_config: {use_attention: true}", "model.use_attention=false"),
        ("input_: data/", "input=sampler"),
        ("multiagent: {policies: [a, b]}", "multiagent={}"),
        ("multiagent: {policies: [a, b]}", "policies=null"),
        ("batch_mode: complete_episodes", "batch_mode=truncate_episodes"),
        ("twin_q: true", "twin_q=null"),
        ("gama: 0.5", "gama=null"),
        ("gamma: {eval: '1 / 3'}", "gamma=0.99"),
        ("num_workers: 1, num_env_runners: 2", "num_workers=0"),
        ("buffer_size: 9", "buffer_size=null"),
    ],
)
def test_set_undoes_a_key_of_the_file(refused, undo):
    assert settings("DQN", refused, sets=[undo]) == settings("DQN", "")


def test_set_undoes_only_the_key_that_it_names():
    with pytest.raises(InputError, match="use_attention"):
        settings("DQN", "model: {use_lstm: true, use_attention: true}", sets=["model.use_lstm=false"])
    with pytest.raises(InputError, match="--set: gama"):
        settings("DQN", "", sets=["gama=null"])
    changed = settings("DQN", "env_config: {a: 1, b: 2}", sets=["env_config.a=null", "env_config={}"])
    assert changed["env_config"] == {"a": None, "b": 2}


def test_null_switches_an_option_off():
    text = "x: {env: A, run: DQN, restore: old, export_formats: [h5], checkpoint_config: {rolling_interval_s: null}}"
    options = trials(text, sets=["restore=null", "export_formats=null"])[0].options
    assert (options.restore, options.checkpoint_config.rolling_interval_s) == (None, None)


def test_a_fraction_without_its_whole_says_what_it_is_taken_of():
    (alone,) = trials("x: {env: A, run: DQN, config: {exploration_fraction: .3}}")
    (told,) = trials("x: {env: A, run: DQN, config: {exploration_fraction: .3, schedule_max_timesteps: 50}}")
    assert all(part in alone.notices[0] for part in ("of 100,000 env steps", "schedule_max_timesteps", "30,000 steps"))
    assert told.notices == []
