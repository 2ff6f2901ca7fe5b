"""Lists the built-in algorithms.

A line here makes an algorithm's name valid as `run`, gives it a builder (`TQCSettings` gives `TQCConfig`), and puts
its keys in the config reference. Messages and the reference list the algorithms in this order.
"""

from headrace.configs.schema.algorithms import categorical_sac, ddpg, offline, q_learning, r2d2, sac
from headrace.configs.schema.common import Settings

_BUILT_IN: tuple[type[Settings], ...] = (
    q_learning.SimpleQSettings,
    q_learning.DQNSettings,
    q_learning.ApexDQNSettings,
    r2d2.R2D2Settings,
    sac.SACSettings,
    sac.TQCSettings,
    sac.CrossQSettings,
    categorical_sac.XQCSettings,
    categorical_sac.FlashSACSettings,
    ddpg.DDPGSettings,
    ddpg.TD3Settings,
    ddpg.ApexDDPGSettings,
    offline.BCSettings,
    offline.TD3BCSettings,
    offline.IQLSettings,
    offline.CQLSettings,
)

ALGORITHMS: dict[str, type[Settings]] = {settings_class.run: settings_class for settings_class in _BUILT_IN}
