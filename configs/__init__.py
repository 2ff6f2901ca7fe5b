"""Experiment files: reading them, RLlib's names, the schema, the builders and the shipped experiments."""

from headrace.configs.builders import (
    AlgorithmConfig,
    ApexDDPGConfig,
    ApexDQNConfig,
    CrossQConfig,
    DDPGConfig,
    DefaultModelConfig,
    DQNConfig,
    SACConfig,
    SimpleQConfig,
    TD3Config,
    TQCConfig,
)

__all__ = [
    "AlgorithmConfig",
    "ApexDDPGConfig",
    "ApexDQNConfig",
    "CrossQConfig",
    "DDPGConfig",
    "DQNConfig",
    "DefaultModelConfig",
    "SACConfig",
    "SimpleQConfig",
    "TD3Config",
    "TQCConfig",
]
