"""Experiment files: reading them, RLlib's names, the schema, the builders and the shipped experiments."""

from headrace.configs.builders import (
    AlgorithmConfig,
    ApexDDPGConfig,
    ApexDQNConfig,
    DDPGConfig,
    DefaultModelConfig,
    DQNConfig,
    SACConfig,
    SimpleQConfig,
    TD3Config,
)

__all__ = [
    "AlgorithmConfig",
    "ApexDDPGConfig",
    "ApexDQNConfig",
    "DDPGConfig",
    "DQNConfig",
    "DefaultModelConfig",
    "SACConfig",
    "SimpleQConfig",
    "TD3Config",
]
