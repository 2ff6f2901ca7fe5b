"""What an algorithm of your own is made from: the built-in ones to extend, and their parts."""

from headrace.configs.algorithms import OwnSettings as Settings
from headrace.configs.sections import NetworkSettings
from headrace.learner.actor_critic import Actor, Critics
from headrace.learner.algorithm import Clock
from headrace.learner.choices import legal_only
from headrace.learner.crossq import CrossQ
from headrace.learner.ddpg import DDPG, TD3
from headrace.learner.dqn import DQN
from headrace.learner.encoders import Encoder, blank_observation
from headrace.learner.networks import Network
from headrace.learner.optimizer import Adam, sync_target
from headrace.learner.sac import SAC
from headrace.learner.tqc import TQC
from headrace.messages import TrainBatch
from headrace.specs import Specs

__all__ = [
    "DDPG",
    "DQN",
    "SAC",
    "TD3",
    "TQC",
    "Actor",
    "Adam",
    "Clock",
    "Critics",
    "CrossQ",
    "Encoder",
    "Network",
    "NetworkSettings",
    "Settings",
    "Specs",
    "TrainBatch",
    "blank_observation",
    "legal_only",
    "sync_target",
]
