"""Where a run's time goes, and the one setting most likely to speed it up."""

from headrace.configs.schema import Settings
from headrace.messages import Status

PARTS = ("env", "inference", "replay", "transfer", "update")
BUSY = 0.6  # a role that works less than this share of the time is not what the others wait for

_REMEDIES = {
    "env": "raise num_env_runners",
    "inference": "raise num_envs_per_env_runner, or num_env_runners",
    "replay": "raise optimizer.num_replay_buffer_shards",
    "transfer": "raise max_policy_lag, so that fewer and larger messages travel",
    "update": "lower training_intensity, shrink the network, or give the learner a GPU",
}


def time_shares(before: Status, after: Status, seconds: float, runners: int) -> dict[str, float]:
    """The share of the time that each part was at work; for env and inference, in the average runner."""
    spent = {part: after.seconds[part] - before.seconds[part] for part in PARTS}
    return {part: spent[part] / (runners if part in ("env", "inference") else 1) / seconds for part in PARTS}


def verdict(shares: dict[str, float], settings: Settings) -> str:
    acting = max(("env", "inference"), key=shares.__getitem__)
    loads = {acting: shares["env"] + shares["inference"], **{part: shares[part] for part in PARTS[2:]}}
    part = max(loads, key=loads.__getitem__)
    if settings.num_env_runners and loads[part] < BUSY:
        part = "transfer"  # all are waiting for messages, or for a core
    spent = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    return f"Time at work: {spent}. The bottleneck is {part}: {_REMEDIES[part]}."
