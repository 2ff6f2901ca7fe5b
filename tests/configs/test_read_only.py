"""The config of a built algorithm refuses the changes that the run would never see."""

import copy
import pickle

import pytest

from headrace.configs import DQNConfig
from headrace.configs.loading.trials import load_experiments
from headrace.errors import InputError
from headrace.run.stepwise import Algorithm


@pytest.fixture
def builder():
    return DQNConfig().environment("CartPole-v1").training(lr=0.5, model={"fcnet_hiddens": [3]})


@pytest.mark.parametrize(
    "change",
    [
        "algo.config.gamma = 0.5",
        "algo.config['gamma'] = 0.5",
        "algo.config.actor_lr = 1e-9",
        "algo.config.training(lr=1e-9, gamma=0.5)",
        "algo.config.update_from_dict({'gamma': 0.5})",
        "algo.config.copy(copy_frozen=True).lr = 1e-9",
        "algo.config.model['fcnet_hiddens'] = [1]",
        "algo.config.model['fcnet_hiddens'].append(1)",
        "algo.config.model['post_fcnet_hiddens'].append(1)",
        "algo.config.replay_buffer_config.update(capacity=1)",
        "algo.config.env_config['a'] = 1",
        "algo.config.hiddens[0] = 1",
        "algo.config = algo.config.copy()",
    ],
)
def test_a_change_raises_and_leaves_the_config_as_it_was(builder, change):
    algo = builder.build()
    with pytest.raises(InputError, match="cannot be changed, since the algorithm has been built"):
        exec(change, {"algo": algo})
    assert load_experiments(algo.config)[0].settings == load_experiments(builder)[0].settings


def test_it_can_be_read_and_its_copies_can_be_changed(builder):
    config = builder.build().config
    assert (config.lr, config.model["fcnet_hiddens"], config.model["dim"], config.gamma) == (0.5, [3], 84, 0.99)
    changed = config.copy(copy_frozen=False).training(lr=0.1, model=config.model)
    changed.model["fcnet_hiddens"].append(4)
    settings = load_experiments(changed)[0].settings
    assert (settings.lr, settings.model.fcnet_hiddens, builder.model["fcnet_hiddens"]) == (0.1, [3, 4], [3])
    for plain in (copy.deepcopy(config.model), pickle.loads(pickle.dumps(config.model)), config.to_dict()["model"]):
        plain["fcnet_hiddens"].append(5)


def test_a_config_that_was_a_dict_is_read_only_too():
    given = {"env": "CartPole-v1", "run": "DQN", "config": {"lr": 0.5}}
    algo = Algorithm(given)
    with pytest.raises(InputError, match=r"gamma: cannot be changed.* Only lr can be set"):
        algo.config["config"]["gamma"] = 0.5
    assert algo.config == given
    assert load_experiments(algo.config)[0].settings.lr == 0.5


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_built_config_can_be_changed(builder, duplicate):
    algo = builder.build()
    assert (duplicate(algo.config).training(lr=0.25).lr, algo.config.lr) == (0.25, 0.5)
