"""A key that does nothing for the algorithm or the env at hand gets a notice, and one that does something does not."""

import numpy as np
import pytest
from gymnasium import spaces

from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.configs.schema.algorithms import ALGORITHMS, ActorCriticSettings
from headrace.run.preparation.check import notices_of
from headrace.run.preparation.preflight import prepare

CONTINUOUS = {"action": spaces.Box(-1, 1, (1,))}
IMAGE = {"obs": spaces.Box(0, 255, (12, 12, 1), np.uint8)}
GRID = {"obs": spaces.Box(0, 255, (7, 7, 3), np.uint8)}
MASKED = {"obs": spaces.Dict(legal=spaces.MultiBinary(2))}
FILTERS = "conv_filters=[[2, 3, 1]]"


def notices(run, env_config, *sets):
    config = {"env": "ledger:AnySpaces", "run": run, "env_config": env_config}
    (experiment,) = load_experiments(config, Overrides(sets))
    prepared = experiment if experiment.settings.own_code else prepare(experiment).experiment
    return [notice for notice in notices_of(prepared, on_this_machine=False) if notice.startswith("--set")]


@pytest.mark.parametrize(
    ("run", "env", "sets", "reason"),
    [
        ("DQN", {}, f"model.{FILTERS}", "no part of the observation is an image"),
        ("DQN", GRID, "model.conv_filters=[[2, 9, 1]]", "only (7, 7) pixels of obs are left by then, so that small grid is flattened"),
        ("DQN", GRID, "model.conv_activation=tanh", "no part of the observation is an image"),
        ("DQN", GRID, "image_channels=last", "no image"),
        ("DQN", {}, "model.impala_channels=[2]", "no part of the observation is an image"),
        ("DQN", IMAGE, "model.impala_channels=[2]; model.conv_filters=[[2, 99, 1]]", "with impala_channels"),
        ("DQN", IMAGE, "model.impala_spectral_norm=true", "without impala_channels"),
        ("SAC", IMAGE, "policy_model_config.impala_channels=[2]; q_model_config.impala_pool_size=2", "without impala_channels"),
        ("DQN", {}, "num_quantiles=4; td_error_loss_fn=mse", "with num_quantiles above 1"),
        ("DQN", {}, "munchausen_temperature=0.1", "without munchausen"),
        ("DQN", {}, "model.dim=42", "without the Atari preprocessing"),
        ("DQN", {}, "model.framestack=true", "frame_stack stacks any observation"),
        ("DQN", IMAGE, "model.fcnet_hiddens=[3]", "on images. post_fcnet_hiddens"),
        ("DQN", IMAGE, "observation_filter=MeanStdFilter", "without filter_pixels"),
        ("DQN", IMAGE, "filter_pixels=true", "without observation_filter"),
        ("DQN", GRID, "observation_filter=MeanStdFilter; filter_pixels=true", "no image"),
        ("DQN", IMAGE, f"model.custom_model=networks:Small; model.{FILTERS}", "with custom_model"),
        ("DQN", {}, "model.custom_model=networks:Small; model.fcnet_activation=elu", "with custom_model"),
        ("DQN", {}, "model.custom_model_config={width: 3}", "without custom_model"),
        ("DQN", {}, "model.post_fcnet_activation=elu", "without post_fcnet_hiddens"),
        ("DQN", {}, "model.fusionnet_hiddens=[3]", "only the critics of SAC"),
        ("DQN", MASKED, "action_mask_key=mask", "obs['mask'] is not among obs['legal']"),
        ("TD3", MASKED | CONTINUOUS, "action_mask_key=legal", "with continuous actions"),
        ("DQN", {}, "explore=false; epsilon=0.5", "with explore: false"),
        ("TD3", CONTINUOUS, "explore=false; exploration_config.stddev=1", "with explore: false"),
        ("TD3", CONTINUOUS, "exploration_config.scale_timesteps=9", "initial_scale and final_scale are equal"),
        ("DQN", {}, "exploration_config.type=PerWorkerEpsilonGreedy", "with num_env_runners: 0"),
        ("DQN", {}, "max_num_env_runner_restarts=3", "with num_env_runners: 0"),
        ("DQN", {}, "evaluation_interval=1; evaluation_num_env_runners=2", "with num_env_runners: 0"),
        ("DQN", {}, "_fake_gpus=true", "unless num_gpus"),
        ("DQN", {}, "max_failures=2", "no actor to lose"),
        ("DQN", {}, "wandb.group=a", "without wandb.project"),
        ("DQN", {}, "checkpoint_config.checkpoint_score_attribute=time_total_s", "without num_to_keep"),
        ("TD3", CONTINUOUS, "model.share_encoder=true", "nothing to share"),
        ("SAC", IMAGE, f"model.share_encoder=true; policy_model_config.{FILTERS}", "the actor uses the critics'"),
        ("SAC", IMAGE, f"q_model_config.{FILTERS}; policy_model_config.{FILTERS}; model.{FILTERS}", "sets this key itself"),
        ("SAC", IMAGE, "q_model_config.fcnet_hiddens=[3]", "on images"),
        ("SAC", {}, "q_model_config.fusionnet_hiddens=[3]", "with discrete actions"),
        ("SAC", {}, "q_model_config.fcnet_hiddens=[]; critic_layer_norm=true", "no dense hidden layers"),
        ("SAC", IMAGE, "q_model_config.post_fcnet_hiddens=[]; critic_dropout=0.1", "no dense hidden layers"),
        ("TD3", CONTINUOUS, "critic_hiddens=[]; critic_layer_norm=true", "without critic_hiddens"),
        ("SAC", {}, "alpha_lr=0; target_entropy=1", "fixes the temperature"),
    ],
)  # fmt: skip
def test_the_last_key_gets_one_notice_with_the_reason(run, env, sets, reason):
    (notice,) = notices(run, env, *sets.split("; "))
    key = sets.split("; ")[-1].partition("=")[0]
    assert notice.startswith(f"--set: {key}: has no effect")
    assert reason in notice


@pytest.mark.parametrize(
    ("run", "env", "sets"),
    [
        ("DQN", GRID, f"model.{FILTERS}; model.conv_activation=tanh; image_channels=last"),
        ("DQN", GRID, "model.impala_channels=[2]; model.impala_pool_size=2; model.conv_activation=tanh"),
        ("DQN", GRID, "model.fcnet_hiddens=[3]; observation_filter=MeanStdFilter"),
        ("DQN", MASKED, "action_mask_key=legal"),
        ("DQN", {}, "restart_failed_env_runners=false"),
        ("DQN", {}, "model.conv_filters=null; model.framestack=false; action_mask_key=null"),
        ("DQN", {}, "num_env_runners=1; max_num_env_runner_restarts=3; exploration_config.type=PerWorkerEpsilonGreedy"),
        ("SAC", IMAGE | CONTINUOUS, "q_model_config.fcnet_hiddens=[3]; model.share_encoder=true; model.fusionnet_hiddens=[3]"),
        ("SAC", IMAGE, f"q_model_config.{FILTERS}; model.{FILTERS}"),
        ("SAC", IMAGE | CONTINUOUS, "critic_layer_norm=true; critic_dropout=0.1"),
    ],
)  # fmt: skip
def test_keys_that_act_or_ask_for_nothing_get_no_notice(run, env, sets):
    assert notices(run, env, *sets.split("; ")) == []


@pytest.mark.parametrize("run", [run for run, kind in ALGORITHMS.items() if issubclass(kind, ActorCriticSettings)])
def test_every_actor_critic_treats_lr_alike(run):
    (experiment,) = load_experiments({"env": "A", "run": run, "lr": 0.1, "input": "sampler"})
    assert experiment.notices == [f"config: lr: has no effect: {run} does not use it. Set actor_lr or critic_lr."]


@pytest.mark.parametrize("run", ["DQN", "SAC"])
def test_the_defaults_in_a_runs_own_params_get_no_notice(run):
    (first,) = load_experiments({"env": "CartPole-v1", "run": run})
    (again,) = load_experiments(first.config_json(), Overrides(run=run))
    assert prepare(again).experiment.notices == []
