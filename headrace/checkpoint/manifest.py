"""Defines a checkpoint's manifest, and converts it to and from the bytes of `manifest.json`.

Reading takes four steps: parse the JSON, verify its checksum, migrate it to today's format, and validate it into a
`Manifest`. Other modules see only that type, and so need to know nothing of earlier formats.
"""

import json
import zlib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, ValidationError, field_validator, with_config
from typing_extensions import TypedDict  # before Python 3.12, pydantic cannot validate the one in `typing`

from headrace.buffer.snapshot import ShardEntry
from headrace.checkpoint.migrations import migrate
from headrace.configs import result_keys
from headrace.core.checked_files import Damaged, Listing
from headrace.core.specs import Specs
from headrace.errors import InputError

FORMAT_VERSION = 3

ScoreCriterion = tuple[str, Literal["max", "min"]]  # a result key, and whether a high or a low value is good


@with_config(ConfigDict(extra="allow"))
class LimiterCounts(TypedDict):
    """The rate limiter's saved state. Its other keys are read only by the rate limiter itself."""

    steps: int
    """The env steps that the run has stored."""
    updates: int
    """The gradient updates that the run has made."""


@with_config(ConfigDict(extra="allow"))
class CoordinatorCounts(TypedDict):
    """The coordinator's saved totals, as plain JSON."""

    episodes: int
    """The number of episodes that have ended."""
    lag_max: int
    """The largest policy lag so far, in updates."""
    recent_episodes: list[list[Any]]
    """The return and the length of each episode in the smoothing window."""
    recent_metrics: list[dict[str, Any]]
    """The user's metrics of the episodes in that window."""
    limiter: LimiterCounts
    """The rate limiter's state."""


class Manifest(BaseModel):
    """Holds all that a checkpoint says about its run, apart from the arrays and the replay's chunks.

    The driver gives the fields from `iteration` to `result`. The later ones are filled in as the files are written.
    """

    model_config = ConfigDict(populate_by_name=True)

    format_version: int = FORMAT_VERSION
    """The format in which the checkpoint was written. The other fields always have today's form."""
    iteration: int
    """The training iteration at whose end, or for a rolling checkpoint in whose middle, it was taken."""
    run: str
    """The algorithm: a built-in name, or the import path of the user's own."""
    config: dict[str, Any]
    """The resolved config, as in the run's `params.json`."""
    exact_values: dict[str, Any]
    """By config key, the arguments of the user's env, wrappers and networks, encoded so as to keep their types."""
    metric_names: dict[str, list[str]] = {}
    """By group, the names of the user's metrics that the run reports."""
    source_directory: str
    """Where the user's modules were: the config file's directory, or else the working directory."""
    specs: InstanceOf[Specs]
    """The observation's leaves, the action, the algorithm's extra fields, and any memory, goals or agents."""
    seed: int
    """The run's seed, which was drawn at random if the config has none."""
    result: dict[str, Any]
    """The iteration's result, flat, with keys such as `env_runners/episode_return_mean`."""
    coordinator_counts: CoordinatorCounts | None = Field(default=None, validation_alias="tally")
    """The coordinator's totals, under the key `tally` on disk. It is None in a checkpoint that is only a policy."""
    replay: list[ShardEntry] = []
    """One entry for each shard. It is empty if the replay was not saved."""
    score: int | float | None = None
    """The value by which checkpoints are ranked, if there is one."""
    scored_by: ScoreCriterion | Literal["unknown"] | None = None
    """What `score` measures. It is None if the run ranked nothing, and "unknown" if the format did not record it."""
    files: Listing = {}
    """The size and the CRC-32 of each of the checkpoint's other files."""
    has_legacy_networks: bool = False
    """Whether the run began in format 1 or 2, when some network keys had no effect yet. It is written only if true."""
    env_config_is_text: bool = False
    """Whether `env_config` held objects of which the checkpoint has only the printed form. Only a migration sets it."""

    @property
    def env_steps(self) -> int:
        """The env steps that the checkpoint holds. Through Ray, they may be a few more than `result` has."""
        counts = self.coordinator_counts
        return counts["limiter"]["steps"] if counts else self.result[result_keys.STEPS]

    @property
    def updates(self) -> int:
        """The updates that the checkpoint holds. Through Ray, they may be a few more than `result` has."""
        counts = self.coordinator_counts
        return counts["limiter"]["updates"] if counts else self.result[result_keys.UPDATES]

    def was_scored_by(self, criterion: ScoreCriterion | None) -> bool:
        """Tells whether `score` was measured by this criterion, and so can be compared with others that were."""
        if self.scored_by != "unknown":
            return self.scored_by == criterion
        # The score is usually one of the result's own values, which shows what it measures.
        expected = self.result.get(criterion[0]) if criterion else None
        return self.score == expected

    def to_bytes(self) -> bytes:
        """Returns the content of `manifest.json` in today's format, with its checksum."""
        content = {
            "format_version": FORMAT_VERSION,
            "iteration": self.iteration,
            "run": self.run,
            "config": self.config,
            "exact_values": self.exact_values,
            "metric_names": self.metric_names,
            "source_directory": self.source_directory,
            "specs": self.specs.to_json(),
            "seed": self.seed,
            "result": self.result,
            "tally": self.coordinator_counts,
            "replay": self.replay,
            "score": self.score,
            "scored_by": self.scored_by,
            "files": self.files,
        }
        if self.coordinator_counts is None:  # only a policy
            del content["tally"]
            del content["scored_by"]
        if self.has_legacy_networks:
            content["has_legacy_networks"] = True
        content["crc32"] = _checksum(content)
        # Pydantic's own encoder would write NaN and the infinities as null.
        return json.dumps(content, indent=1).encode()

    @field_validator("specs", mode="before")
    @classmethod
    def _parse_specs(cls, specs: Any) -> Specs:
        try:
            return specs if isinstance(specs, Specs) else Specs.from_json(specs)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"does not describe an env's spaces ({error!r})") from None

    @field_validator("config")
    @classmethod
    def _check_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return _require_keys(config, "env")

    @field_validator("result")
    @classmethod
    def _check_result(cls, result: dict[str, Any]) -> dict[str, Any]:
        return _require_keys(result, result_keys.ITERATION, result_keys.TIME, result_keys.STEPS, result_keys.UPDATES)


def read_manifest(path: Path) -> Manifest:
    """Reads a `manifest.json` of any released format.

    Raises `Damaged` if it cannot be read, fails its checksum or has wrong fields, and `InputError` if it is too new.
    """
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        checksum = content.pop("crc32", None)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path}: is damaged: {error!r}.") from None
    # The version is checked first, since a later format may compute its checksum in another way.
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path}: has format version {version}, and this Headrace reads {FORMAT_VERSION}. Upgrade it.")
    if checksum != _checksum(content):
        raise Damaged(f"{path}: is damaged: its checksum is not the one that was written.")
    if not isinstance(version, int) or version < 1:
        raise _invalid(path, f"format_version: {version!r} is not a known version")
    try:
        migrate(content)
    except (AttributeError, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise _invalid(path, f"it does not have the fields of format version {version} ({error!r})") from None
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise _invalid(path, _describe(error)) from None


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _require_keys(mapping: dict[str, Any], *keys: str) -> dict[str, Any]:
    missing = [key for key in keys if key not in mapping]
    if missing:
        raise ValueError(f"lacks {', '.join(missing)}")
    return mapping


def _describe(error: ValidationError) -> str:
    """Returns each wrong field with its problem, on one line."""
    problems = []
    for problem in error.errors():
        field = ".".join(map(str, problem["loc"]))
        problems.append(f"{field}: {problem['msg'].removeprefix('Value error, ')}")
    return "; ".join(problems)


def _invalid(path: Path, problem: str) -> Damaged:
    return Damaged(f"{path}: is not a valid manifest: {problem}. Use a checkpoint as Headrace wrote it.")
