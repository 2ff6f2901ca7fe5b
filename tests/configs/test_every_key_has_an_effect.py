"""Each key of the schema, changed alone, changes what the part that it belongs to does."""

import ast
import re
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium import spaces
from making import DETERMINISTIC, SOFT, collect, experiment, results

import headrace
from headrace.buffer.shard import Shard
from headrace.configs.diagnostics import dotted
from headrace.configs.loading.experiment import Options
from headrace.configs.loading.translate import keys_of
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.core.messages import LearnerResult
from headrace.learner.algorithms.base import Clock, build_algorithm
from headrace.learner.batches import blank_block, for_device, padded, to_batch
from headrace.run.pipeline.coordinator import Coordinator
from headrace.run.preparation.preflight import prepare

ENVS = {
    "vector": {"env": "ledger:Ledger"},
    "image": {"env": "ledger:AnySpaces", "env_config": {"obs": spaces.Box(0, 255, (12, 12, 1), np.uint8)}},
    "planes": {"env": "ledger:AnySpaces", "env_config": {"obs": spaces.Box(0, 255, (8, 8, 9), np.uint8)}},
    "masked": {"env": "ledger:AnySpaces", "env_config": {"obs": spaces.Dict(action_mask=spaces.MultiBinary(2))}},
    "dict": {"env": "ledger:AnySpaces", "env_config": {"obs": spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3))}},
    "goals": {"env": "goal_ledger:GoalLedger"},
    "cartpole": {"env": "CartPole-v1"},
    "team": {"env": "teams:TeamLedger"},
    "atari": {"env": "ALE/Pong-v5"},
}


def ready(run, env, sets):
    keys = dict(ENVS[env])
    if run in (*SOFT, *DETERMINISTIC):
        keys["env_config"] = keys.get("env_config", {}) | {"continuous": True, "action": spaces.Box(-2, 2, (1,))}
    return prepare(load_experiments(experiment(run, steps=10**6, **keys), Overrides(sets))[0])


@cache
def learner(run, env, *sets):
    """The traced computation of a first update, and of acting."""
    plan = ready(run, env, sets).plan
    algorithm, layout = build_algorithm(plan.settings, plan.specs), plan.replay.layout
    block = padded(for_device(blank_block(plan.specs, layout.frames_per_row), plan.specs), plan.replay.batch_size)

    def first_update(key, block, clock):
        batch, state = to_batch(block, plan.specs, layout.frame_stack), algorithm.init(key)
        return algorithm.update(state, batch, key, clock), algorithm.act(algorithm.weights(state), batch.obs, key)

    traced = jax.make_jaxpr(first_update)(np.zeros(2, np.uint32), block, Clock(np.uint32(1), np.float32(0)))
    return re.sub("0x[0-9a-f]+", "", str(traced)), str(traced.consts)


@cache
def runner(run, env, *sets):
    """What a runner sends, at a moment when every schedule is under way."""
    prepared_run = ready(run, env, sets)
    (fragment,), _ = collect(prepared_run, [20], env_steps=5000)
    return fragment.records.tobytes(), str(fragment[5:8]), prepared_run.plan.replay.layout.frame_stack


@cache
def replay(run, env, *sets):
    """The blocks that a learner with fixed priorities gets over 1,500 steps, and the episodes that are reported."""
    prepared_run = ready(run, env, sets)
    plan, seen = prepared_run.plan, []
    coordinator, shard = Coordinator(plan.replay), Shard(plan.replay, 0)
    env_runner = plan.make_runner(prepared_run.env_factory, 0)
    weights = env_runner._inference.policy_snapshot().weights
    coordinator.record_result(LearnerResult(weights, None, None, {}, 0, 0, 1))
    while coordinator.limiter.steps < 1500:
        fragment = env_runner.collect(coordinator.request_rollout(0, weights.version))
        coordinator.record_fragment(fragment, shard.store(fragment))
        while request := coordinator.request_training(flush=True):
            block = shard.sample_block(request).block
            weights = weights._replace(version=weights.version + request.updates)
            result = LearnerResult(weights, block.id, block.id % 7 / 7, {}, 0, 0, 1)
            coordinator.record_result(shard.apply_priorities(result))
            seen.append((request.env_steps, *(np.asarray(array).tobytes() for array in block)))
    return seen, coordinator.stats().recent_episodes


@cache
def whole_run(run, env, *sets):
    config = experiment(run, "CartPole-v1", steps=300, min_sample_timesteps_per_iteration=100, epsilon=1)
    (trial,) = load_experiments(config, Overrides(sets))
    result = headrace.train({**config, **trial.options.model_dump(), "config": trial.settings.model_dump()})
    rows = [(row["num_env_steps_sampled_lifetime"], row.get("evaluation")) for row in results(result.path)]
    files = sorted(path.name for path in result.path.iterdir() if not path.name.startswith("events."))
    return rows, files, (result.checkpoint / "replay").exists()


def network_keys(section):
    custom = f"{section}.custom_model=networks:Small"
    return [
        ("image", f"{section}.conv_filters=[[2, 3, 1]]"),
        ("image", f"{section}.conv_activation=tanh"),
        ("vector", custom),
        ("vector", f"{section}.initializers={{fcnet_bias: {{name: ones}}}}"),
        ("vector", custom, f"{section}.custom_model_config={{width: 3}}"),
        ("vector", f"{section}.fcnet_hiddens=[3]"),
        ("vector", f"{section}.fcnet_activation=elu"),
        ("vector", f"{section}.post_fcnet_hiddens=[3]"),
        ("vector", f"{section}.post_fcnet_hiddens=[3]", f"{section}.post_fcnet_activation=elu"),
    ]


def impala_keys(section):
    impala = f"{section}.impala_channels=[2]"
    return [(impala,), (impala, f"{section}.impala_pool_size=2"), (impala, f"{section}.impala_spectral_norm=true")]


def cases(probe, run, texts):
    """Each is the settings that it needs, and last the one that is changed."""
    return [(probe, run, "vector", *text.split("; ")) for text in texts]


FUSION = "q_model_config.fusionnet_hiddens=[3]"
CASES = [
    *((learner, "DQN", *case) for case in network_keys("model")),
    *((learner, "SAC", *case) for case in network_keys("q_model_config") + network_keys("policy_model_config")),
    *((learner, "TD3", *case) for case in network_keys("model")[:5]),
    *((learner, "DQN", "image", *sets) for sets in impala_keys("model")),
    *((learner, "SAC", "image", *sets) for sets in impala_keys("policy_model_config")),
    *((learner, "SAC", "image", *sets) for sets in impala_keys("q_model_config")),
    (learner, "SAC", "image", "model.share_encoder=true"),
    (learner, "SAC", "image", "model.conv_activation=tanh", "q_model_config.conv_activation=relu"),
    (learner, "SAC", "dict", "actor_obs_keys=[a]"),
    (learner, "TD3", "dict", "critic_obs_keys=[a]"),
    (learner, "DQN", "planes", "image_channels=first"),
    (learner, "DQN", "masked", "action_mask_key=null"),
    (learner, "DQN", "team", "observe_agent_id=true"),
    *cases(learner, "DQN", [
        "lr=0.1", "adam_epsilon=0.1", "td_error_loss_fn=mse", "double_q=false", "dueling=false", "hiddens=[3]",
        "num_atoms=5", "num_atoms=5; v_min=-1", "num_atoms=5; v_max=1", "noisy=true", "noisy=true; sigma0=0.1",
        "num_quantiles=3", "num_quantiles=3; implicit_quantiles=true", "munchausen=true",
        *(f"munchausen=true; munchausen_{text}" for text in ("alpha=0.5", "temperature=1", "clip=-2")),
        "train_batch_size=4", "frame_stack=2", "target_network_update_freq=40", "tau=0.5", "grad_clip=1",
        "grad_clip_by=value", "exploration_config.type=SoftQ", "exploration_config.type=SoftQ; exploration_config.temperature=3",
    ]),
    *cases(learner, "SAC", ["actor_lr=0.1", "critic_lr=0.1", "alpha_lr=0.1", "twin_q=false", "initial_alpha=0.1", "target_entropy=3"]),
    *cases(learner, "SAC", ["use_huber=true", "use_huber=true; huber_threshold=3", FUSION, f"{FUSION}; q_model_config.fusionnet_activation=elu"]),
    *cases(learner, "CrossQ", ["use_huber=true", FUSION]),
    *cases(learner, "DQN", ["model.use_lstm=true", *(f"model.use_lstm=true; {text}" for text in (
        "model.lstm_cell_size=3", "model.max_seq_len=3", "model.lstm_use_prev_action=true", "burn_in_len=2",
        "model.lstm_use_prev_reward=true", "zero_init_states=true", "replay_buffer_config.replay_burn_in=2",
    ))]),
    *cases(learner, "R2D2", ["use_h_function=false", "h_function_epsilon=0.1"]),
    *cases(learner, "SimpleQ", ["td_error_loss_fn=mse"]),
    *cases(learner, "TQC", ["num_critics=3", "num_quantiles=4", "top_quantiles_to_drop_per_critic=0"]),
    *cases(learner, "CrossQ", ["policy_delay=2", "adam_beta1=0.1", "batch_norm_momentum=0.5", "batch_norm_warmup_updates=7"]),
    *cases(learner, "TD3", [
        "actor_lr=0.1", "critic_lr=0.1", "twin_q=false", "actor_hiddens=[3]", "critic_hiddens=[3]", "policy_delay=3",
        "actor_hidden_activation=elu", "critic_hidden_activation=elu", "smooth_target_policy=false", "target_noise=0.7",
        "target_noise_clip=0.7", "use_huber=true", "use_huber=true; huber_threshold=3", "l2_reg=0.1", "noise_units=normalized",
    ]),
    *(case for run in ("SAC", "TQC", "TD3", "IQL", "CQL") for case in cases(learner, run, ["num_critics=4", "critic_layer_norm=true", "critic_dropout=0.1"])),
    *cases(learner, "SAC", ["num_target_critics=1", "actor_q=mean", "policy_delay=2", "deterministic_backup=true", "target_entropy_per_dimension=-2"]),
    *cases(learner, "CrossQ", ["actor_q=mean", "deterministic_backup=true"]),
    *cases(learner, "TQC", ["policy_delay=2", "deterministic_backup=true"]),
    *cases(learner, "XQC", ["num_atoms=5", "v_min=-1", "v_max=1", "batch_norm_momentum=0.5"]),
    *cases(learner, "FlashSAC", ["block_expansion=2", "batch_norm_momentum=0.5"]),
    *cases(learner, "TD3BC", ["alpha=1", "actor_bc_coef=1", "critic_layer_norm=true"]),
    *cases(learner, "IQL", ["expectile=0.9", "beta=1", "max_weight=5", "value_lr=0.1"]),
    *cases(learner, "CQL", [
        "min_q_weight=2", "temperature=2", "num_actions=2", "lagrangian=true", "lagrangian=true; lagrangian_thresh=1",
        "bc_iters=5", "deterministic_backup=false",
    ]),
    *cases(runner, "DQN", [
        "seed=1", "env_config.lengths=[2]", "horizon=2", "clip_rewards=true", "explore=false", "epsilon=0.1",
        "num_envs_per_env_runner=2", "observation_filter=MeanStdFilter", "env_wrappers=[gymnasium.wrappers:NormalizeReward]",
        "replay_buffer_config.worker_side_prioritization=true",
    ]),
    (runner, "DQN", "atari", "observation_filter=MeanStdFilter", "filter_pixels=true"),
    (replay, "DQN", "team", "count_steps_by=agent_steps"),
    (runner, "DQN", "cartpole", "gym_env_vectorize_mode=VECTOR_ENTRY_POINT"),
    *((runner, "DQN", "atari", text) for text in ("model.dim=42", "model.framestack=false", "preprocessor_pref=null")),
    *((runner, "DQN", "goals", "hindsight=true", f"hindsight.{text}") for text in ("strategy=final", "n_sampled_goal=2")),
    *cases(runner, "SAC", ["exploration_config.random_timesteps=9000", "action_bound=400", "exploration_config.max_noise_repeat=9"]),
    *cases(runner, "DDPG", [f"exploration_config.{text}" for text in (
        "type=GaussianNoise", "random_timesteps=9000", "initial_scale=0.5", "final_scale=0.5", "scale_timesteps=7000",
        "ou_base_scale=0.5", "ou_theta=0.5", "ou_sigma=0.5", "type=GaussianNoise; exploration_config.stddev=0.5",
    )]),
    *cases(replay, "DQN", [
        "gamma=0.5", "n_step=3", "training_intensity=3", "training_intensity=null; rollout_fragment_length=5",
        "num_steps_sampled_before_learning_starts=70", "max_policy_lag=2", "optimizer.max_weight_sync_delay=3",
        "replay_buffer_config.type=ReplayBuffer", "replay_buffer_config.capacity=99", "replay_buffer_config.alpha=1",
        "replay_buffer_config.beta=1", "replay_buffer_config.prioritized_replay_eps=1", "final_prioritized_replay_beta=1",
        "final_prioritized_replay_beta=1; prioritized_replay_beta_annealing_timesteps=500", "metrics_num_episodes_for_smoothing=3",
    ]),
    *cases(whole_run, "DQN", [
        "min_sample_timesteps_per_iteration=150", "min_train_timesteps_per_iteration=400", "min_time_s_per_iteration=100",
        "store_buffer_in_checkpoints=false", "evaluation_interval=2", "profile=true", "time_budget_s=1e-9",
        "checkpoint_config.checkpoint_frequency=1", "checkpoint_config.checkpoint_frequency=1; checkpoint_config.num_to_keep=1",
        *(f"evaluation_interval=2; {text}" for text in (
            "evaluation_duration=3", "evaluation_duration_unit=timesteps", "evaluation_sample_timeout_s=1e-9",
            "evaluation_config.explore=true", "evaluation_config.env_config={sutton_barto_reward: true}",
        )),
    ]),
]  # fmt: skip

# These need Ray, several runs or more than a comparison. Each test sets its keys and checks what follows.
SHOWN_ELSEWHERE = {
    "cluster/test_runner_gpus.py::test_each_process_builds_its_simulator_once_on_its_own_gpu": "num_gpus_per_env_runner",
    "run/test_on_ray.py::test_each_role_reserves_what_the_config_says": "num_cpus_per_env_runner num_cpus_for_main_process custom_resources_per_env_runner evaluation_num_env_runners",
    "run/test_on_ray.py::test_shards_hold_every_step_once_and_resume_into_other_shards_and_runners": "optimizer.num_replay_buffer_shards",
    "run/test_on_ray.py::test_more_runners_than_a_fixed_ray_has_cpus_fail_with_the_sum": "resource_timeout_s",
    "run/test_faults.py::test_the_others_go_on_while_one_runner_is_slow_and_then_hangs_for_good": "restart_failed_env_runners ignore_env_runner_failures env_runner_health_probe_timeout_s",
    "run/test_faults.py::test_a_role_that_never_starts_ends_the_run": "env_runner_restore_timeout_s",
    "run/test_endings.py::test_an_env_that_hangs_in_process_is_warned_of_and_then_shown": "stall_timeout_s",
    "run/test_faults.py::test_a_dead_learner_and_a_dead_replay_are_restored_from_the_last_checkpoint": "max_failures",
    "run/test_endings.py::test_a_run_keeps_one_rolling_checkpoint_by_the_clock": "checkpoint_config.rolling_interval_s",
    "cluster/test_supervision.py::test_the_first_restart_is_at_once_and_the_last_is_counted": "max_num_env_runner_restarts delay_between_env_runner_restarts_s",
    "cluster/test_supervision.py::test_only_failures_without_a_step_between_them_are_consecutive": "num_consecutive_env_runner_failures_tolerance",
    "buffer/test_shards.py::test_capacity_is_divided_as_the_runners_are": "num_env_runners",
    "learner/test_learner.py::test_a_batch_split_over_two_devices_learns_what_one_device_does": "num_gpus _fake_gpus",
    "learner/test_learner.py::test_bfloat16_rounds_the_products_and_keeps_the_state_in_float32": "compute_dtype",
    "learner/test_quantiles_munchausen.py::test_the_munchausen_target_matches_the_papers_formula_over_the_legal_actions": "munchausen_network",
    "learner/test_augmentation.py::test_a_function_of_ones_own_changes_what_is_learned_from": "augmentation augmentation_config",
    "run/test_callbacks.py::test_callbacks_report_numbers_that_a_run_can_stop_on_and_cannot_change_ours": "callbacks",
    "run/test_callbacks.py::test_numbers_from_info_are_folded_over_each_episode_across_fragments": "info_metrics",
    "run/test_demonstrations.py::test_a_share_is_in_every_batch_with_its_fields_and_is_never_evicted": "demonstrations.source demonstrations.share",
    "run/test_demonstrations.py::test_a_table_is_read_as_its_keys_say_and_check_prints_what_it_holds": "demonstrations.format demonstrations.decimal demonstrations.separate_files demonstrations.time_limit demonstrations.actions_normalized demonstrations.clip_actions demonstrations.columns.obs demonstrations.columns.next_obs demonstrations.columns.action demonstrations.columns.reward demonstrations.columns.episode demonstrations.columns.step demonstrations.columns.time demonstrations.columns.terminated demonstrations.columns.truncated",
    "run/test_reward_scaling.py::test_the_scale_is_that_of_every_stored_step_across_a_resume": "scale_rewards max_scaled_return",
    "run/test_recipes.py::test_a_recipe_learns_an_env_and_stops_at_its_threshold": "recipe",
    "run/test_recipes.py::test_a_lucky_evaluation_does_not_stop_a_run_that_asks_for_several": "evaluation_passes_to_stop",
    "run/test_offline.py::test_without_an_env_a_run_counts_updates_and_measures_held_out_episodes": "input input_config.paths observation_space action_space updates_per_iteration data_evaluation.held_out",
    "run/test_offline.py::test_the_estimate_is_of_the_policy_and_only_beside_the_weights_that_it_is_of": "data_evaluation.fqe_updates data_evaluation.fqe_interval",
    "run/test_offline.py::test_each_step_holds_the_logged_next_action_and_a_users_own_fields": "critic_bc_coef",
    "run/test_init_from.py::test_a_new_run_has_the_networks_and_the_filter_and_nothing_else": "init_from",
    "run/test_observers.py::test_weights_and_biases_gets_every_result_offline_and_a_resumed_run_keeps_its_id": "wandb.project wandb.entity wandb.group wandb.mode",
    "run/test_resume.py::test_restore_starts_a_new_run_from_a_copied_checkpoint": "restore storage_path",
    "run/test_resume.py::test_the_best_checkpoints_are_kept_and_the_newest_too": "checkpoint_config.checkpoint_score_attribute checkpoint_config.checkpoint_score_order",
    "run/test_sweep.py::test_trials_that_each_need_most_of_ray_take_turns": "num_samples",
}  # fmt: skip


def keys_set_by(node, section=""):
    """Yields the dotted keys that some code gives a value, as keyword arguments, in dicts or by subscript."""
    if isinstance(node, ast.Dict):
        named = [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
    elif isinstance(node, ast.keyword):
        named = [(node.arg, node.value)]
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Subscript):
        named = [(getattr(node.target.slice, "value", None), node.value)]
    else:
        named = [(None, child) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.Assert)]
    for name, value in named:
        if isinstance(name, str) and name != "config":
            yield section + name
            yield from keys_set_by(value, f"{section}{name}.")
        else:
            yield from keys_set_by(value, section)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[1]} {case[-1]}")
def test_changing_a_key_changes_what_happens(case):
    probe, run, env, *sets = case
    if env == "atari":
        pytest.importorskip("ale_py")
    assert probe(run, env, *sets) != probe(run, env, *sets[:-1])


@pytest.mark.parametrize("probe", [learner, runner, replay, whole_run])
def test_without_a_change_each_probe_sees_the_same(probe):
    assert probe("DQN", "vector") == probe("DQN", "vector", "framework=tf")


def test_no_key_of_the_schema_is_left_out():
    paths = {path for kind in (*ALGORITHMS.values(), Options) for path in keys_of(kind)}
    keys = {dotted(path) for path in paths if not any(other[:-1] == path for other in paths)}
    keys -= {
        key.replace("demonstrations.", "input_config.") for key in keys if key.startswith("demonstrations.")
    }  # one reader
    shown = {case[-1].partition("=")[0].replace("env_config.lengths", "env_config") for case in CASES}
    assert shown | {key for names in SHOWN_ELSEWHERE.values() for key in names.split()} == keys


@pytest.mark.parametrize("test", SHOWN_ELSEWHERE)
def test_a_key_that_is_shown_elsewhere_is_set_by_the_test_that_is_named_for_it(test):
    file, name = test.split("::")
    module = ast.parse((Path(__file__).parent.parent / file).read_text())
    (function,) = [node for node in module.body if getattr(node, "name", None) == name]
    assert set(SHOWN_ELSEWHERE[test].split()) - set(keys_set_by(function)) == set()
