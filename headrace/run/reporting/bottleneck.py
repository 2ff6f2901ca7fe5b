"""Works out where a run's time goes, and names the one setting that is most likely to speed it up."""

from headrace.configs.schema.common import Settings
from headrace.core.messages import RunStats

_RUNNER_PARTS = ("env", "inference")
_OTHER_PARTS = ("replay", "transfer", "update")
PARTS = _RUNNER_PARTS + _OTHER_PARTS

# Through Ray, a role that is busy for less than this fraction of the time is not what the others wait for.
MIN_BOTTLENECK_FRACTION = 0.6
# Work is counted when it ends, so the fractions of a shorter time than this say little.
MIN_MEASURED_S = 2.0

_REMEDIES = {
    "env": "raise num_env_runners",
    "inference": "raise num_envs_per_env_runner, or num_env_runners",
    "replay": "raise optimizer.num_replay_buffer_shards",
    "transfer": "raise max_policy_lag, so that fewer and larger messages travel",
    "update": "give the learner a GPU, shrink the network, or lower training_intensity",
}
_ALL_ROLES_WAIT = "The roles mostly wait, for messages, cores or the driver: raise max_policy_lag, or use more cores."
_DRIVER_IS_BUSY = (
    "More time goes to results, callbacks, evaluations and checkpoints than to any of these: "
    "raise min_sample_timesteps_per_iteration or evaluation_interval."
)


class TimeAccount:
    """Measures where a pipeline's time goes. It leaves out the warm-up, in which the learner has nothing to do.

    Each `time_s` is the run's `time_total_s` at the moment of the totals that come with it.
    """

    def __init__(self, stats: RunStats, time_s: float, runners: int) -> None:
        self._runners = runners
        self._at_start = stats, time_s
        self._at_first_update: tuple[RunStats, float] | None = None

    def note(self, stats: RunStats, time_s: float) -> None:
        """Begins to measure, if these are the first totals with a new update."""
        if not self._at_first_update and stats.updates > self._at_start[0].updates:
            self._at_first_update = stats, time_s

    def while_learning(self, stats: RunStats, time_s: float) -> dict[str, float] | None:
        """Returns each part's fraction of the time since the first update, or None if that is still too short."""
        if not self._at_first_update or time_s - self._at_first_update[1] < MIN_MEASURED_S:
            return None
        return self._since(self._at_first_update, stats, time_s)

    def at_end(self, stats: RunStats, time_s: float) -> dict[str, float] | None:
        """Returns the same, or for a short run the fractions of all its time, or None if no time has passed."""
        if time_s <= self._at_start[1]:
            return None
        return self.while_learning(stats, time_s) or self._since(self._at_start, stats, time_s)

    def _since(self, start: tuple[RunStats, float], stats: RunStats, time_s: float) -> dict[str, float]:
        return time_shares(start[0], stats, time_s - start[1], self._runners)


def time_shares(before: RunStats, after: RunStats, seconds: float, runners: int) -> dict[str, float]:
    """Returns the fraction of `seconds` for which each part was busy. Env and inference are means over the runners."""
    fractions = {}
    for part in PARTS:
        workers = runners if part in _RUNNER_PARTS else 1
        busy_s = (after.seconds[part] - before.seconds[part]) / workers
        # Work is counted when it ends, so some of it may have been done before this interval began.
        fractions[part] = min(1.0, busy_s / seconds)
    return fractions


def busiest_part(fractions: dict[str, float], settings: Settings) -> str | None:
    """Returns the part that the others wait for, or None if the fractions show none."""
    # A runner steps its envs and runs inference in turn. So their sum is its load, listed under the larger one's name.
    larger_runner_part = max(_RUNNER_PARTS, key=fractions.__getitem__)
    loads = {larger_runner_part: fractions["env"] + fractions["inference"]}
    loads |= {part: fractions[part] for part in _OTHER_PARTS}
    busiest = max(loads, key=loads.__getitem__)
    if settings.num_env_runners:
        return busiest if loads[busiest] >= MIN_BOTTLENECK_FRACTION else None
    drivers_own_work = 1 - sum(fractions.values())  # In one process the parts take turns, and this is what is left.
    return busiest if loads[busiest] >= drivers_own_work else None


def verdict(fractions: dict[str, float], settings: Settings, heading: str = "Time at work") -> str:
    """Returns a line with each part's fraction and advice. It names a bottleneck only if the fractions show one."""
    busiest = busiest_part(fractions, settings)
    if busiest:
        advice = f"The bottleneck is {busiest}: {_remedy(busiest, settings)}"
    else:
        advice = _ALL_ROLES_WAIT if settings.num_env_runners else _DRIVER_IS_BUSY
    listed = ", ".join(f"{part} {fraction:.0%}" for part, fraction in fractions.items())
    return f"{heading}: {listed}. {advice}"


def _remedy(part: str, settings: Settings) -> str:
    """Returns what speeds a part up, with a warning if that would change the replay ratio."""
    remedy = _REMEDIES[part]
    ratio = f"{settings.replay_ratio:g}"
    if part == "update":
        return f"{remedy}. The last lowers the replay ratio from {ratio}, so learning may need more env steps."
    adds_envs = part in _RUNNER_PARTS
    if part == "replay" and settings.shards == settings.runners:  # Each shard needs a runner of its own.
        remedy += " and num_env_runners"
        adds_envs = True
    if adds_envs and settings.training_intensity is None and not settings.ape_x:
        return f"{remedy}. Set training_intensity: {ratio} too, or more envs will lower the replay ratio."
    return f"{remedy}."
