"""A config with `recipe: auto`, or only `--env`, gets settings that suit its env and yield to the user's own."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from making import CONTINUOUS, DISCRETE, cli, experiment, results
from small_tasks import Match

import headrace
from headrace.configs.loading.short_form import as_yaml
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.configs.recipes.facts import EnvFacts, Measurements
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.run.preparation.check import notices_of
from headrace.run.preparation.loading import load_trials
from headrace.run.preparation.preflight import prepare
from headrace.run.saving.resume import resumed_run, resumed_trials

STEPS = "num_env_steps_sampled_lifetime"
GREEDY_RETURN = "evaluation/env_runners/episode_return_mean"
MATCH = "small_tasks:Match-v0"


def chosen(env=MATCH, *sets, **overrides):
    (trial,) = load_trials(None, Overrides(sets=sets, env=env, **overrides))
    return trial


def given(*sets, specs=DISCRETE, stops=(), run=None, **measured):
    """Returns the trial that a recipe makes of these measurements, with no env built."""
    facts = EnvFacts(specs, Measurements(**{"cores": 2, "step_s": 1e-5, "time_limit": 200} | measured))
    (trial,) = load_experiments(None, Overrides(sets, stops, "Any-v0", run), survey=lambda *_: facts)
    return trial


def test_a_recipe_learns_an_env_and_stops_at_its_threshold():
    config = {"env": MATCH, "recipe": "auto", "seed": 0, "stop": {"timesteps_total": 15_000}}
    result = headrace.train(config, "run")
    assert headrace.load_results(result)[STEPS][-1] == result.metrics[STEPS] < 5000
    best = headrace.load_policy("run/best")
    assert [best.act(np.array([level])) for level in (400, 600)] == [0, 1]


def test_a_lucky_evaluation_does_not_stop_a_run_that_asks_for_several():
    config = experiment(
        env="small_tasks:Scripted",
        steps=2400,
        evaluation_interval=1,
        evaluation_duration=1,
        evaluation_config={"env_config": {"evaluates": True}},
        evaluation_passes_to_stop=3,
    )
    config["stop"][GREEDY_RETURN] = 9
    headrace.train(config, "run")
    evaluations = [result["evaluation"] for result in results("run")]
    assert [each["env_runners"]["episode_return_mean"] for each in evaluations] == [9, 0, 9, 9, 0, 9, 9, 9]
    assert [each["num_passes_left"] for each in evaluations] == [2, 3, 2, 1, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("obs", "action", "name", "run"),
    [
        (spaces.Box(-1, 1, (4,)), spaces.Discrete(3), "discrete", "DQN"),
        (spaces.Discrete(50), spaces.MultiDiscrete([2, 3]), "table", "DQN"),
        (spaces.Dict(x=spaces.Discrete(4), action_mask=spaces.MultiBinary(2)), spaces.Discrete(2), "table", "DQN"),
        (spaces.Box(-1, 1, (20,)), spaces.Box(-1, 1, (3,)), "continuous", "SAC"),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Discrete(3), "grids", "DQN"),
        (spaces.Box(0, 1, (10, 10, 4), bool), spaces.Discrete(3), "grids", "DQN"),
        (spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(3), "pixels", "DQN"),
    ],
)
def test_the_spaces_choose_the_recipe_and_it_sets_nothing_to_complain_of(obs, action, name, run):
    config = {"env": "ledger:AnySpaces", "recipe": "auto", "env_config": {"obs": obs, "action": action}}
    (trial,) = load_trials(config)
    assert (trial.recipe.name, trial.settings.run) == (name, run)
    assert [notice for notice in notices_of(prepare(trial).experiment) if "env_config" not in notice] == []


@pytest.mark.parametrize("run", [run for run, kind in ALGORITHMS.items() if "input" not in kind.model_fields])
def test_a_recipe_is_written_in_the_keys_of_any_algorithm(run):
    specs = DISCRETE if "discrete" in ALGORITHMS[run].action_kinds else CONTINUOUS
    trial = given(specs=specs, run=run)
    assert trial.settings.run == run
    assert notices_of(trial) == []


@pytest.mark.parametrize(("env", "name"), [("Walk", "discrete goals"), ("SteeredWalk", "continuous goals")])
def test_hindsight_gets_a_recipe_with_short_targets_and_uniform_replay(env, name):
    trial = chosen(f"goal_ledger:{env}", "hindsight=true")
    assert (trial.recipe.name, trial.settings.n_step) == (name, 1)
    assert not trial.settings.replay_buffer_config.prioritized
    assert notices_of(prepare(trial).experiment) == []


@pytest.mark.parametrize("sets", [["num_envs_per_worker=64"], ["num_env_runners=7"], ["train_batch_size=16"]])
def test_more_envs_or_another_batch_leave_the_updates_and_the_target_period(sets):
    plain, changed = given().settings, given(*sets).settings
    assert changed != plain
    assert changed.updates_per_env_step == plain.updates_per_env_step
    assert changed.updates_per_target_sync == plain.updates_per_target_sync


@pytest.mark.parametrize("ratio", ["training_intensity=1", "training_intensity=null", "rollout_fragment_length=4"])
def test_the_target_period_follows_the_users_replay_ratio(ratio):
    assert given(ratio).settings.updates_per_target_sync == given().settings.updates_per_target_sync


@pytest.mark.parametrize(
    ("run", "sets", "time_limit", "expected"),
    [
        ("DQN", (), 200, (32, 8, 16)),
        ("R2D2", (), 200, (32, 8, 16)),
        ("DQN", (), 50, (50, 0, 10)),
        ("DQN", ("burn_in_len=4",), 200, (32, 4, 16)),
        ("DQN", ("model.max_seq_len=16", "burn_in=2"), 200, (16, 2, 32)),
    ],
)
def test_a_recurrent_recipe_sizes_its_sequences_and_keeps_its_pace(run, sets, time_limit, expected):
    trial = given("model.use_lstm=true", *sets, run=run, time_limit=time_limit)
    settings = trial.settings
    assert (settings.sequence_length, settings.burn_in, settings.rows_per_batch) == expected
    assert (settings.updates_per_env_step * 16, settings.updates_per_target_sync, trial.notices) == (1, 100, [])


def test_schedules_stretch_over_the_users_budget():
    short, long = (given(stops=[f"timesteps_total={steps}"]) for steps in (100_000, 10_000_000))
    assert (short.stop, long.stop) == ({STEPS: 100_000}, {STEPS: 10_000_000})
    assert (short.settings.lr[-1][0], long.settings.lr[-1][0]) == (100_000, 10_000_000)
    assert long.settings.epsilon[-1][0] > 50 * short.settings.epsilon[-1][0]


def test_the_users_keys_win_under_any_of_their_names():
    trial = given("lr=0.5", "buffer_size=777", "exploration_config.final_epsilon=0.3", "explore=false")
    assert (trial.settings.lr, trial.settings.replay_buffer_config.capacity) == (0.5, 777)
    assert trial.settings.epsilon[-1][1] == 0.3
    assert not [notice for notice in trial.notices if "recipe" in notice]


@pytest.mark.parametrize(
    ("stops", "sets", "expected"),
    [
        ([], [], {GREEDY_RETURN: 5}),
        (["episode_reward_mean=4"], [], {"env_runners/episode_return_mean": 4}),
        ([f"{GREEDY_RETURN}=null"], [], {}),
        (["time_total_s=9"], [], {GREEDY_RETURN: 5, "time_total_s": 9}),
        ([], ["evaluation_interval=0"], {"env_runners/episode_return_mean": 5}),
    ],
)
def test_the_envs_threshold_yields_to_the_users_own(stops, sets, expected):
    stop = chosen(MATCH, *sets, stops=stops).stop
    assert stop.pop(STEPS) > 0
    assert stop == expected


@pytest.mark.parametrize(
    ("measured", "runners"),
    [
        ({"cores": 64}, 0),
        ({"step_s": 0.01, "cores": 1}, 0),
        ({"step_s": 0.01, "cores": 6}, 6),
        ({"step_s": 0.01, "cores": 1, "cpu_share": 0.01}, 16),
    ],
)
def test_runners_are_added_for_a_slow_env_as_far_as_the_cores_allow(measured, runners):
    trial = given(**measured)
    assert trial.settings.num_env_runners == runners
    assert notices_of(trial) == []


def test_a_slow_env_gets_fewer_steps_and_more_updates_for_each():
    fast, slow = given(), given(step_s=0.1)
    assert slow.stop[STEPS] * 0.1 <= 3600 < fast.stop[STEPS] * 0.1
    assert slow.settings.updates_per_env_step == 1 > fast.settings.updates_per_env_step


@pytest.mark.parametrize(
    ("ends_by", "is_limited"), [("truncation", False), ("count", False), ("mistake", True), ("nothing", True)]
)
def test_only_an_env_that_shows_no_time_limit_is_given_one(ends_by, is_limited):
    trial = chosen("small_tasks:Match", f"env_config.ends_by={ends_by}")
    assert bool(trial.settings.horizon) == is_limited
    assert any("time limit" in line for line in trial.recipe_summary()) == is_limited


def test_a_resumed_run_keeps_its_recipe_although_the_env_has_become_slow():
    arguments = {"stops": ["timesteps_total=40"]}
    first = chosen(MATCH, **arguments)
    Path("run").mkdir()
    Path("run/params.json").write_text(json.dumps(first.config_json()))
    Path("run/run_options.json").write_text(json.dumps(first.lasting_options_json()))
    resumed = resumed_run(Path("run"))
    again = chosen(MATCH, "env_config.step_s=0.02", resumed=resumed, **arguments)
    assert again.settings.model_copy(update={"env_config": {}}) == first.settings
    (from_params,) = load_trials("run/params.json", Overrides(run="DQN", resumed=resumed))
    assert from_params.settings.model_dump() == first.settings.model_dump()


@pytest.mark.parametrize("source", ["CartPole-v1", "Pendulum-v1", "cartpole-apex", "pong-dqn", "halfcheetah-td3"])
def test_the_short_yaml_runs_the_same(source):
    sets = ["seed={grid_search: [1, 2]}", "info_metrics={'on': last, '1e3': sum}", "max_failures=2"]
    trials = load_trials(source, Overrides(sets))
    Path("short.yaml").write_text(as_yaml(trials))
    for original, written in zip(trials, load_experiments("short.yaml"), strict=True):
        assert (written.env, written.stop) == (original.env, original.stop)
        assert written.config_json() == original.config_json()
        assert written.options == original.options.model_copy(update={"recipe": None})


def test_a_value_that_yaml_cannot_hold_is_named():
    (trial,) = load_experiments(experiment(env_config={"table": np.zeros(2)}))
    with pytest.raises(headrace.InputError, match=r"env_config\.table.*cannot hold"):
        as_yaml([trial])
    with pytest.raises(headrace.InputError, match=r"env: .*lambda.*cannot hold"):
        as_yaml(load_experiments(experiment(env=lambda config: Match())))
    assert "env: small_tasks:Match\n" in as_yaml(load_experiments(experiment(env=Match)))


def test_check_writes_a_short_file_and_refuses_a_recipe_without_its_env():
    in_process = "num_env_runners=0"  # On a busy machine, the env's measured cost might decide otherwise.
    done = cli("check", "--env", MATCH, "--set", in_process, "--yaml")
    assert len(done.stdout.splitlines()) < 45
    Path("my.yaml").write_text(done.stdout)
    assert load_experiments("my.yaml")[0].config_json() == chosen(MATCH, in_process).config_json()
    with pytest.raises(headrace.InputError, match="recipe: chooses the config from the env"):
        load_experiments(MATCH)
    with pytest.raises(headrace.InputError, match=r"Give a config.*--env"):
        load_trials(None)


@pytest.mark.parametrize("env", ["small_tasks:WithNote", "MiniGrid-Empty-5x5-v0"])
def test_the_line_in_the_error_about_a_text_field_mends_it(env):
    wrapper = "gymnasium.wrappers:RecordEpisodeStatistics"
    with pytest.raises(headrace.InputError, match="no fixed shape") as error:
        chosen(env, f"env_wrappers=[{wrapper}]")
    option, value = shlex.split(str(error.value).partition("add: ")[2])
    assert option == "--set"
    assert prepare(chosen(env, value)).plan.settings.env_wrappers[0] == wrapper


def test_envs_of_other_libraries_are_told_their_converter():
    class OfDeepMind:
        def reset(self): ...
        def observation_spec(self): ...

    class OfOldGym:
        action_space = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()

        def reset(self): ...

    for env, converter in ((OfDeepMind, "DmControlCompatibilityV0"), (OfOldGym, "GymV21CompatibilityV0")):
        with pytest.raises(headrace.InputError, match=rf"pip install .*--set 'env_wrappers=\[shimmy:{converter}\]'"):
            load_trials({"env": env, "recipe": "auto"})
    with pytest.raises(headrace.InputError, match="Run: pip install highway-env"):
        chosen("parking-v0")


def test_an_env_that_sleeps_is_told_from_one_that_computes():
    assert chosen().recipe.measured.cpu_share == 1
    assert chosen(MATCH, "env_config.step_s=0.005").recipe.measured.cpu_share < 0.5


def test_a_long_episode_is_neither_cut_short_nor_evaluated_at_any_cost():
    trial = given(time_limit=None, may_never_end=True, longest_episode=5000).settings
    assert trial.horizon > 5000
    assert trial.evaluation_duration * trial.horizon <= int(trial.evaluation_interval.split()[0])
    in_steps = given("evaluation_duration_unit=timesteps").settings
    assert in_steps.evaluation_duration == given().settings.evaluation_duration * 200


def test_hidden_layers_of_the_users_do_not_get_the_learning_rate_of_a_table():
    assert chosen("Taxi-v4").recipe.name == "table"
    assert chosen("Taxi-v4", "model.fcnet_hiddens=[64]").recipe.name == "discrete"


def test_a_resumed_sweep_keeps_each_envs_measurements():
    slow = Measurements(cores=3, step_s=0.1)
    Path("sweep/trial").mkdir(parents=True)
    Path("sweep/trial/params.json").write_text(json.dumps(chosen().config_json()))
    Path("sweep/trial/run_options.json").write_text(json.dumps({"recipe_measurements": slow.model_dump()}))
    config = {"env": {"grid_search": [MATCH, "CartPole-v1"]}, "recipe": "auto"}
    same_env, other_env = load_trials(config, resumed_trials=resumed_trials(Path("sweep")))
    assert same_env.recipe.measured == slow != other_env.recipe.measured


def test_a_builder_and_a_tune_trial_take_a_recipe():
    from headrace.configs import DQNConfig
    from headrace.tune import Trainable

    (trial,) = load_trials(DQNConfig().environment(MATCH).update_from_dict({"recipe": "auto", "lr": 0.5}))
    assert (trial.recipe.name, trial.settings.lr) == ("discrete", 0.5)
    slow = {"env": MATCH, "recipe": "auto", "env_config": {"step_s": 0.002}}
    assert Trainable.default_resource_request(slow).bundles == [{"CPU": 1}]


@pytest.mark.parametrize(("run", "layers"), [("XQC", "dense layers"), ("FlashSAC", "residual blocks")])
def test_the_summary_says_what_the_widths_stand_for(run, layers):
    trial = given("q_model_config.fcnet_hiddens=[32]", specs=CONTINUOUS, run=run)
    assert any(f"{run} with {layers} of [32]" in line for line in trial.recipe_summary())
