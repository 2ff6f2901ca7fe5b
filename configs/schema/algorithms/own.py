"""Defines the settings that a user's algorithm starts from if it extends no built-in one."""

from headrace.configs.schema.common import Settings
from headrace.configs.schema.sections import QModelSettings, SamplingExploration


class OwnSettings(Settings):
    """The shared keys, one network under `model`, and exploration by sampling from the policy."""

    model: QModelSettings = QModelSettings()
    exploration_config: SamplingExploration = SamplingExploration()
    zero_init_states: bool = True  # A stored state is the policy's, and would be wrong for a critic's own cell.
