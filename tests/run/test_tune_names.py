"""`register_with_tune` makes Tune run Headrace's algorithms under RLlib's names and classes."""

import pytest
from making import experiment, newest, on_ray

import headrace
from headrace.configs import SAC, Algorithm, DQNConfig

tune = pytest.importorskip("ray.tune")


def test_a_tuner_trains_headraces_dqn_by_name_and_its_checkpoint_goes_on_with_ray_runners(shared_ray, tmp_path):
    def on_step(episode):
        episode.custom_metrics["runner"] = episode.worker_index

    headrace.register_with_tune()
    # RLlib does this to all its names whenever Tune looks up one that it does not know.
    tune.register_trainable("DQN", lambda config: {"theirs": True})
    config = DQNConfig.from_dict(experiment()["config"]).environment("CartPole-v1").callbacks(on_episode_step=on_step)
    options = tune.RunConfig(
        storage_path=str(tmp_path / "tune"),
        stop={"env_runners/num_env_steps_sampled_lifetime": 400},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        verbose=0,
    )
    (result,) = tune.Tuner("DQN", param_space=config.training(lr=tune.choice([0.01])), run_config=options).fit()
    assert (result.metrics["timesteps_total"], result.metrics["custom_metrics"]["runner_max"]) == (400, 0)
    assert newest(result.checkpoint.path).manifest.config["lr"] == 0.01

    with pytest.raises(headrace.InputError, match=r"on_step, which has no importable name.*callbacks=\.\.\."):
        Algorithm.from_checkpoint(result.checkpoint)
    keys = {"num_env_runners": 1, "evaluation_interval": 1, "callbacks": {"on_episode_step": on_step}}
    algo = Algorithm.from_checkpoint(result.checkpoint, **keys)
    resumed = algo.train()
    algo.stop()
    assert (resumed["training_iteration"], resumed["custom_metrics"]["runner_max"]) == (3, 1)
    assert resumed["replay"]["size"] == resumed["timesteps_total"] >= 600
    assert resumed["evaluation"]["custom_metrics"]["runner_max"] == 0


@pytest.mark.slow
def test_a_class_stands_for_its_name_and_a_config_for_another_algorithm_is_refused():
    from ray.tune.experiment import Experiment
    from ray.tune.registry import get_trainable_cls

    headrace.register_with_tune()
    trainable = get_trainable_cls(Experiment.register_if_needed(SAC))
    assert trainable.get_default_config().algo_class is SAC
    config = on_ray("SAC", runners=3)["config"] | {"env": "Pendulum-v1"}
    assert trainable.default_resource_request(config).required_resources["CPU"] == 4
    with pytest.raises(headrace.InputError, match="asked to run SAC, but the config is for DQN"):
        trainable.default_resource_request(DQNConfig().to_dict())
