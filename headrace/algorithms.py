"""The public parts for writing an algorithm: the built-in algorithms to extend, and what they are made of."""

from headrace.configs.schema.algorithms import ALGORITHMS as _ALGORITHMS
from headrace.configs.schema.algorithms import OwnSettings as Settings
from headrace.configs.schema.sections import NetworkSettings
from headrace.core.imports import find as _find
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.categorical_head import CategoricalHead
from headrace.learner.algorithms.crossq import CrossQ
from headrace.learner.algorithms.ddpg import DDPG, TD3
from headrace.learner.algorithms.discrete_actions import legal_only
from headrace.learner.algorithms.distributional_sac import DistributionalSAC
from headrace.learner.algorithms.dqn import DQN
from headrace.learner.algorithms.flash_sac import FlashSAC
from headrace.learner.algorithms.optimizer import Adam, sync_target
from headrace.learner.algorithms.projection import ProjectedAdam
from headrace.learner.algorithms.sac import SAC
from headrace.learner.algorithms.tqc import TQC
from headrace.learner.algorithms.xqc import XQC
from headrace.learner.networks.actor_critic import Actor, Critics
from headrace.learner.networks.encoders import Encoder, blank_observation
from headrace.learner.networks.layers import Network
from headrace.learner.networks.torsos import BatchNormBody, ResidualBody

__all__ = [
    "DDPG",
    "DQN",
    "SAC",
    "TD3",
    "TQC",
    "XQC",
    "Actor",
    "Adam",
    "BatchNormBody",
    "CategoricalHead",
    "Clock",
    "Critics",
    "CrossQ",
    "DistributionalSAC",
    "Encoder",
    "FlashSAC",
    "Network",
    "NetworkSettings",
    "ProjectedAdam",
    "ResidualBody",
    "Settings",
    "Specs",
    "TrainBatch",
    "blank_observation",
    "legal_only",
    "sync_target",
]


def __getattr__(name: str) -> type:
    """Returns a registered algorithm that is not imported above, so that a new one needs no line in this file.

    It must be a class of that name with a `Settings` to extend, which a preset such as APEX is not.
    """
    if name in _ALGORITHMS:
        algorithm = _find(_ALGORITHMS[name].implementation)
        if algorithm.__name__ == name and hasattr(algorithm, "Settings"):
            return algorithm
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
