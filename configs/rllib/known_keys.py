"""Lists RLlib's keys that the schema lacks under that name: those that are renamed, have no effect, or are refused.

Keys of `q_model_config` and `policy_model_config` are looked up as if under `model`, and those of
`evaluation_config` as if at the top. `WITHOUT_EFFECT`, `UNUSED_BY` and `UNSUPPORTED` hold glob patterns,
separated by white space.
"""

from typing import Any

UNSET = -1  # RLlib writes this into params.json for a retired key.

# Each older name maps to the current one. The value stays as it is.
ALIASES = {
    "num_workers": "num_env_runners",
    "num_rollout_workers": "num_env_runners",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "custom_resources_per_worker": "custom_resources_per_env_runner",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "num_cpus_for_local_worker": "num_cpus_for_main_process",
    "num_learner_workers": "num_learners",
    "num_gpus_per_learner_worker": "num_gpus_per_learner",
    "num_cpus_per_learner_worker": "num_cpus_per_learner",
    "_train_batch_size_per_learner": "train_batch_size_per_learner",
    "sample_batch_size": "rollout_fragment_length",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "replay_buffer_config.learning_starts": "num_steps_sampled_before_learning_starts",
    "buffer_size": "replay_buffer_config.capacity",
    "prioritized_replay_alpha": "replay_buffer_config.alpha",
    "prioritized_replay_beta": "replay_buffer_config.beta",
    "prioritized_replay_eps": "replay_buffer_config.prioritized_replay_eps",
    "replay_buffer_config.prioritized_replay_alpha": "replay_buffer_config.alpha",
    "replay_buffer_config.prioritized_replay_beta": "replay_buffer_config.beta",
    "replay_buffer_config.final_prioritized_replay_beta": "final_prioritized_replay_beta",
    "replay_buffer_config.prioritized_replay_beta_annealing_timesteps": "prioritized_replay_beta_annealing_timesteps",
    "worker_side_prioritization": "replay_buffer_config.worker_side_prioritization",
    "multiagent.count_steps_by": "count_steps_by",
    "burn_in": "replay_buffer_config.replay_burn_in",
    "replay_buffer_config.zero_init_states": "zero_init_states",
    "replay_buffer_config.replay_zero_init_states": "zero_init_states",
    "callbacks_class": "callbacks",
    "grad_norm_clipping": "grad_clip",
    "Q_model": "q_model_config",
    "policy_model": "policy_model_config",
    "_model_config": "model_config",
    "model_config_dict": "model_config",
    "model.custom_options": "model.custom_model_config",
    "evaluation_config.exploration_enabled": "evaluation_config.explore",
    "optimization_config": "optimization",
    "optimization.actor_learning_rate": "actor_lr",
    "optimization.critic_learning_rate": "critic_lr",
    "optimization.entropy_learning_rate": "alpha_lr",
    "exploration_final_eps": "exploration_config.final_epsilon",
    "exploration_initial_eps": "exploration_config.initial_epsilon",
    "softmax_temp": "exploration_config.temperature",
    "pure_exploration_steps": "exploration_config.random_timesteps",
    "exploration_ou_noise_scale": "exploration_config.ou_base_scale",
    "exploration_ou_theta": "exploration_config.ou_theta",
    "exploration_ou_sigma": "exploration_config.ou_sigma",
    "exploration_gaussian_sigma": "exploration_config.stddev",
    "exploration_final_scale": "exploration_config.final_scale",
    "timesteps_per_iteration": "min_sample_timesteps_per_iteration",
    "min_sample_timesteps_per_reporting": "min_sample_timesteps_per_iteration",
    "min_train_timesteps_per_reporting": "min_train_timesteps_per_iteration",
    "min_iter_time_s": "min_time_s_per_iteration",
    "min_time_s_per_reporting": "min_time_s_per_iteration",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "evaluation_num_episodes": "evaluation_duration",
    "evaluation_num_workers": "evaluation_num_env_runners",
    "ignore_worker_failures": "ignore_env_runner_failures",
    "recreate_failed_workers": "restart_failed_env_runners",
    "recreate_failed_env_runners": "restart_failed_env_runners",
    "max_num_worker_restarts": "max_num_env_runner_restarts",
    "delay_between_worker_restarts_s": "delay_between_env_runner_restarts_s",
    "num_consecutive_worker_failures_tolerance": "num_consecutive_env_runner_failures_tolerance",
    "worker_health_probe_timeout_s": "env_runner_health_probe_timeout_s",
    "worker_restore_timeout_s": "env_runner_restore_timeout_s",
}

# These are renamed only for the algorithms that learn from logged data.
OFFLINE_ALIASES = {
    "input_": "input",
    "actions_in_input_normalized": "input_config.actions_normalized",
    "dataset_num_iters_per_learner": "updates_per_iteration",
    "input_read_schema": "input_config.columns",
    "input_config.columns.actions": "input_config.columns.action",
    "input_config.columns.rewards": "input_config.columns.reward",
    "input_config.columns.new_obs": "input_config.columns.next_obs",
    "input_config.columns.eps_id": "input_config.columns.episode",
    "input_config.columns.terminateds": "input_config.columns.terminated",
    "input_config.columns.dones": "input_config.columns.terminated",
    "input_config.columns.truncateds": "input_config.columns.truncated",
}

# Each reason maps to the keys that have no effect because of it. Setting one gives a notice.
WITHOUT_EFFECT: dict[str, str] = {
    "Headrace runs on JAX": """
        framework framework_str use_pytorch eager *eager_* *tf_session_args torch_* _torch_* _tf_* enable_tf1_*
        simple_optimizer export_native_model_files""",
    "a network always ends in a linear layer": "model.no_final_linear",
    "only the critics of SAC and its variants have a fusion network": """
        model.fusionnet_hiddens model.fusionnet_activation""",
    "the LSTM has initialisers of its own": "model.lstm_*_initializer*",
    "the replay always cuts episodes into sequences itself": "replay_buffer_config.replay_sequence_override",
    "time limits always bootstrap": "soft_horizon no_done_at_end",
    "actions are always within their bounds": "clip_actions",
    "replay stores each frame once, uncompressed": "compress_observations",
    "evaluation through Ray never holds up training": """
        evaluation_parallel_to_training enable_async_evaluation always_attach_evaluation_results""",
    "a failed env restarts its whole runner": "restart_failed_sub_environments",
    "gym_env_vectorize_mode: ASYNC gives each env a process": "remote_worker_envs remote_env_batch_wait_ms",
    "the replay is in the checkpoint, and `headrace export` writes it out": "output output_*",
    "RLlib does not use it for these algorithms either": """
        model.grayscale model.zero_mean model.vf_share_layers model.free_log_std
        model.log_std_clip_param model.state_shape replay_buffer_config.prioritized_replay num_epochs minibatch_size
        shuffle_batch_per_epoch num_sgd_iter categorical_distribution_temperature optimizer.debug optimizer_class""",
    "the reader tells from the files how they hold their data": """
        input_read_method input_read_episodes input_read_sample_batches input_compress_columns""",
    "all agents share one policy, and each agent's transitions are sampled by themselves": """
        policy_map_* policy_mapping_fn policies_to_train policy_states_* replay_mode
        replay_buffer_config.replay_mode""",
    "it tunes a feature that is off": """
        model.attention_* model._time_major model.conv_transpose_* input_?* offline_*
        *_offline_eval_* *_per_eval_runner dataset_num_iters_* prelearner_* materialize_* map_batches_kwargs
        iter_batches_kwargs actions_in_input_normalized postprocess_inputs shuffle_buffer_size ignore_final_observation
        off_policy_estimation_methods ope_* evaluation_auto_duration_*""",
    "it sets up a part of RLlib that Headrace does not have": """
        log_level log_sys_usage log_gradients logger_* monitor record_env render_env disable_env_checking
        max_requests_in_flight_* timeout_s_* sample_timeout_s collect_metrics_timeout metrics_episode_collection_*
        enable_rl_module_and_learner enable_env_runner_and_connector_v2 enable_connectors _enable_* _disable_* _use_*
        _AlgorithmConfig__*
        _validate_config _is_* is_atari _prior_* _dont_auto_* _per_module_overrides _deterministic_loss model._*
        model.always_check_shapes model.encoder_latent_dim placement_strategy memory* object_store_memory*
        synchronize_filters sync_filters_* *_worker_filter_stats sample_async sample_collector sampler_perf_*
        _use_trajectory_view_api create_env_on_* create_local_env_runner validate_*_after_construction
        extra_python_environs_* in_evaluation keep_per_episode_custom_metrics checkpoint_trainable_policies_only
        auto_wrap_old_gym_envs episodes_to_numpy episode_lookback_horizon add_default_connectors_* local_gpu_idx
        *_env_runner_states *env_runner_state_server* num_aggregator_* never_skip_update stats_cls_lookup
        evaluation_force_reset_* evaluation_unhealthy_* evaluation_error_after_* observation_space action_space
        replay_batch_size replay_buffer_config.replay_batch_size replay_buffer_config.no_local_replay_buffer
        replay_buffer_config._enable_replay_buffer_api replay_buffer_config.replay_buffer_shards_colocated_with_driver
        replay_buffer_config.metrics_* replay_buffer_shards_colocated_with_driver learner_queue_* optimizer.learner_*
        algo_class num_cpus_per_learner""",
}

_UNUSED_BY_ACTOR_CRITICS = "lr lr_schedule adam_epsilon model.fcnet_* model.post_fcnet_*"
# RLlib accepts these keys for an algorithm and never reads them. They get a notice, in algorithms built on it too.
UNUSED_BY = {"SAC": f"{_UNUSED_BY_ACTOR_CRITICS} use_state_preprocessor", "DDPG": _UNUSED_BY_ACTOR_CRITICS}

# Keys of some algorithms map to the keys that do the same job in others, which a message then suggests.
COUNTERPARTS = {
    "lr lr_schedule": "actor_lr critic_lr",
    "model.fcnet_* model.post_fcnet_* hiddens": "policy_model_config q_model_config actor_hiddens critic_hiddens",
    "td_error_loss_fn": "use_huber",
    "use_huber": "td_error_loss_fn",
}

_OFF: tuple[Any, ...] = (None, {}, [], False, "")
# The keys of each feature that Headrace lacks map to the remedy, and to the values that leave the feature off.
UNSUPPORTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "algorithm_config_overrides_per_module": ("All agents share one policy. Set its keys in the main config.", _OFF),
    "input input_": (
        "Only BC, TD3BC, IQL and CQL learn from offline data alone. For the others, see demonstrations.",
        ("sampler", None),
    ),
    "model.use_attention": ("model.use_lstm gives a policy memory, and a custom_model may be your own cell.", _OFF),
    "parameter_noise": ("ParameterNoise is not supported; noisy: true explores through the weights.", _OFF),
    "use_state_preprocessor": ("Images get convolutions without it; model.custom_model takes your own.", _OFF),
    "model.custom_preprocessor observation_fn env_task_fn _env_to_module_connector _module_to_env_connector": (
        "Put that code in a wrapper, under env_wrappers.",
        _OFF,
    ),
    "model.num_framestacks": ("Use frame_stack.", ("auto",)),
    "model.*_use_layernorm model.custom_action_dist *rl_module_spec": (
        "Use model.custom_model for a network of your own.",
        _OFF,
    ),
    "callbacks_*": ("Headrace calls only on_episode_start, _step and _end, and on_train_result.", _OFF),
    "before_learn_on_batch": ("Use augmentation.", _OFF),
    """custom_*eval*_function *_class *_cls _learner_connector
    learner_config_dict fake_sampler custom_resources_for_main_process custom_resources_per_learner""": (
        "Remove the key.",
        _OFF,
    ),
}

# The tables below are for Tune's keys, which stand beside an experiment's `config`.
EXPERIMENT_ALIASES = {
    "checkpoint_freq": "checkpoint_config.checkpoint_frequency",
    "keep_checkpoints_num": "checkpoint_config.num_to_keep",
    "checkpoint_score_attr": "checkpoint_config.checkpoint_score_attribute",
    "checkpoint_at_end": "checkpoint_config.checkpoint_at_end",
    "failure_config.max_failures": "max_failures",
    "local_dir": "storage_path",
}
EXPERIMENT_WITHOUT_EFFECT = (
    "frameworks",
    "log_to_file",
    "loggers",
    "pass_criteria",
    "sync_config",
    "sync_to_driver",
    "trial_dirname_creator",
    "trial_name_creator",
    "verbose",
)
EXPERIMENT_UNSUPPORTED = {
    "export_formats": "Use `headrace export` after the run.",
    "resources_per_trial": "A trial's resources follow from num_env_runners and num_gpus.",
    "upload_dir": "Give the URI as storage_path.",
}
