"""The tasks of the learning suite, and the files that hold their curves."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from ruamel.yaml import YAML

from headrace.configs.loading.files import shipped_configs

CURVES = Path(__file__).with_name("curves")
HEADRACE = "Headrace"


@dataclass(frozen=True)
class Task:
    """A shipped config, how long it trains, and what it is compared with."""

    config: str
    steps: int
    peer: str | None
    seeds: tuple[int, ...] = (1, 2, 3)
    greedy_episodes: int = 10
    published: float | None = None  # at `steps`; docs/evidence.md names each source
    target_return: float | None = None  # a mean training return that ends the run before `steps`
    suffix: str = ""  # tells two tasks of one config apart
    timed: bool = False  # whether it runs in one process, so that its curve's seconds can be CPU time
    baseline: str | None = None  # the name of the timed task that this timed one is compared with

    @property
    def name(self) -> str:
        return self.config + self.suffix

    @property
    def libraries(self) -> list[str]:
        return [HEADRACE, self.peer] if self.peer else [HEADRACE]

    @property
    def fingerprint(self) -> str:
        """Changes with the task's settings, so that a curve of other settings is not taken for one of these."""
        (experiment,) = YAML(typ="safe").load(shipped_configs()[self.config]).values()
        settings = [experiment["env"], experiment["run"], experiment["config"], self.steps, self.target_return]
        return f"{zlib.crc32(json.dumps(settings, sort_keys=True).encode()):08x}"


TASKS = {
    task.name: task
    for task in (
        Task("halfcheetah-sac", 100_000, peer=None, published=6156),
        Task("halfcheetah-td3", 50_000, peer="SBX"),
        Task("halfcheetah-tqc", 50_000, peer="SBX"),
        Task("halfcheetah-crossq", 50_000, peer="SBX", published=6345),
        Task("hopper-sac", 50_000, peer="SBX", seeds=tuple(range(1, 10)), greedy_episodes=20, published=530),
        Task("lunarlander-dqn", 100_000, peer="SB3", greedy_episodes=50, published=154),
        Task("minatar-breakout-dqn", 300_000, peer=None, greedy_episodes=100),
        Task("minatar-breakout-btr", 300_000, peer=None, greedy_episodes=100),
        Task("halfcheetah-sac", 50_000, peer=None, published=4212, suffix="-timed", timed=True),
        Task("halfcheetah-xqc", 50_000, peer=None, published=6754, timed=True, baseline="halfcheetah-sac-timed"),
        Task("halfcheetah-flashsac", 50_000, peer=None, timed=True, baseline="halfcheetah-sac-timed"),
        Task("hopper-sac", 50_000, peer=None, published=530, suffix="-timed", timed=True),
        Task("hopper-xqc", 50_000, peer=None, published=2735, timed=True, baseline="hopper-sac-timed"),
        Task("pong-dqn", 2_000_000, peer=None, seeds=(2,), target_return=1),
    )
}


@dataclass(frozen=True)
class Curve:
    """One finished run."""

    library: str
    version: str
    seed: int
    fingerprint: str
    cores: int
    points: list[tuple[int, float, float]]  # env steps, seconds, and the mean training return
    greedy_returns: list[float]  # of the final policy

    @property
    def score(self) -> float:
        return fmean(self.greedy_returns)

    def save(self, path: Path) -> None:
        """Writes the whole file or none of it, with a line for each field."""
        fields = asdict(self)
        fields["points"] = [(steps, round(seconds, 1), round(value, 1)) for steps, seconds, value in self.points]
        fields["greedy_returns"] = [round(value, 1) for value in self.greedy_returns]
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(f"{{\n{lines}\n}}\n")
        partial.replace(path)


def curve_path(folder: Path, task: Task, library: str, seed: int) -> Path:
    return folder / task.name / f"{library.lower()}-{seed}.json"


def load_curves(folder: Path, task: Task, library: str) -> list[Curve]:
    """Returns the library's finished runs of the task's present settings, in the order of their seeds."""
    paths = (folder / task.name).glob(f"{library.lower()}-*.json")
    curves = [Curve(**json.loads(path.read_text())) for path in paths]
    return sorted((curve for curve in curves if curve.fingerprint == task.fingerprint), key=lambda curve: curve.seed)
