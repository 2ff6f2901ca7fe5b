"""Decides which columns of a table hold the observation, the action and the rest, and defines a batch of its rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.core.specs import LeafPath
from headrace.data.reading import Reading
from headrace.errors import InputError, suggestion

# The names under which a column is found if the config does not name it, with RLlib's first.
DEFAULT_NAMES = {
    "obs": ("obs",),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "episode": ("eps_id", "episode", "episode_id"),
    "next_obs": ("new_obs", "next_obs"),
    "terminated": ("terminateds", "terminated", "dones", "done"),
    "truncated": ("truncateds", "truncated"),
    "step": (),
    "time": (),
}
_MAX_LISTED_COLUMNS = 30

ColumnsByLeaf = dict[LeafPath, list[str]]


class Roles(NamedTuple):
    """Holds a file's own names for the columns of each role. A role that the file lacks has none."""

    obs: ColumnsByLeaf
    next_obs: ColumnsByLeaf
    action: list[str]
    reward: list[str]
    episode: list[str]
    terminated: list[str]
    truncated: list[str]
    step: list[str]
    time: list[str]
    extras: list[str]

    @property
    def shows_succession(self) -> bool:
        """Whether the columns show that one row follows from another."""
        return bool(self.next_obs or self.step or self.time)

    @property
    def names(self) -> list[str]:
        """Every column that has to be read, once."""
        groups = [*self.obs.values(), *self.next_obs.values(), *self[2:]]
        return list(dict.fromkeys(name for group in groups for name in group))


class Origin(NamedTuple):
    """Names a file, and says how a message counts its rows."""

    file: str
    row_word: str = "row"

    def error(self, row: int, step: int, column: str, problem: str) -> InputError:
        """Returns the error for one cell. `step` counts from 1 within a row that holds several, and is otherwise 0."""
        within = f", step {step}" if step else ""
        return InputError(f"{self.file}, {self.row_word} {row}{within}, column {column}: {problem}")


class Batch(NamedTuple):
    """Holds some consecutive steps of one file, with its columns as the file has them."""

    origin: Origin
    roles: Roles
    columns: Mapping[str, Any]  # each is a pyarrow array, or a list with a value for each step
    rows: np.ndarray  # each step's row in the file, from 1
    steps: np.ndarray  # each step's number within its row, as `Origin.error` takes it
    decimal: str = "."

    def error(self, index: int, column: str, problem: str) -> InputError:
        return self.origin.error(self.rows[index], self.steps[index], column, problem)


def find_roles(names: Sequence[str], file: str, reading: Reading, extras: Sequence[str]) -> Roles:
    """Returns the roles of a file's columns, or raises an `InputError` that lists the columns that there are."""
    header = _Header(names, file, reading)
    named = reading.settings.columns
    obs = header.observation("obs")
    # A default would not match the columns that were chosen for the observation.
    has_default_obs = named.obs in (None, ["obs"])
    next_obs = header.observation("next_obs") if named.next_obs or has_default_obs else {}
    roles = Roles(
        obs=obs,
        next_obs=next_obs,
        **{role: header.columns(role) for role in DEFAULT_NAMES if role not in ("obs", "next_obs")},
        extras=[header.required(name, "which the algorithm needs as an extra field") for name in extras],
    )
    for role in ("obs", "action", "reward"):
        if not getattr(roles, role):
            wanted = " or ".join(DEFAULT_NAMES[role])
            raise header.error(f"has no column {wanted}. Name the right one in {reading.key(f'columns.{role}')}.")
    if next_obs and set(next_obs) != set(obs):
        raise header.error(f"needs the same keys in {reading.key('columns.next_obs')} as in obs.")
    marks_ends = roles.episode or roles.terminated or roles.truncated or roles.shows_succession
    if not marks_ends and reading.settings.separate_files is not True:
        raise header.error(
            f"has no column that tells its episodes apart. Name one in {reading.key('columns.episode')}, or set "
            f"{reading.key('separate_files')} if each file is one episode."
        )
    return roles


def expected_names(reading: Reading) -> set[str]:
    """Returns every name under which a column is looked for, in its `plain` form."""

    def names_of(role: str) -> Iterator[str]:
        named = getattr(reading.settings.columns, role)
        for group in named.values() if isinstance(named, dict) else [named or DEFAULT_NAMES[role]]:
            yield from [group] if isinstance(group, str) else group

    return {plain(name) for role in DEFAULT_NAMES for name in names_of(role)}


def plain(name: str) -> str:
    """Returns a column's name without the differences of case, spacing and underscores that are ignored."""
    return " ".join(name.replace("_", " ").split()).casefold()


def _leaf_path(name: str) -> LeafPath:
    """Returns the keys in a name such as `arm.[0]`, where brackets mark an index into a Tuple."""
    return tuple(int(key[1:-1]) if re.fullmatch(r"\[\d+\]", key) else key for key in name.split("."))


class _Header:
    """Looks up the columns of one file."""

    def __init__(self, names: Sequence[str], file: str, reading: Reading) -> None:
        self._names = names
        self._file = file
        self._reading = reading

    def observation(self, role: str) -> ColumnsByLeaf:
        """Returns the columns of each leaf. Nested columns such as `obs.arm` and `obs.goal` make a Dict."""
        named = getattr(self._reading.settings.columns, role)
        if isinstance(named, dict):
            return {(key,): self._named(role, names) for key, names in named.items()}
        if named and (len(named) > 1 or self._find(named[0])):
            return {(): self._named(role, named)}
        for parent in named or DEFAULT_NAMES[role]:
            if found := self._find(parent):
                return {(): [found]}
            if nested := [name for name in self._names if name.startswith(f"{parent}.")]:
                return {_leaf_path(name.removeprefix(f"{parent}.")): [name] for name in nested}
        return {(): self._named(role, named)} if named else {}

    def columns(self, role: str) -> list[str]:
        """Returns the columns that the config names for a role, or else the first default that the file has."""
        named = getattr(self._reading.settings.columns, role)
        if named:
            return self._named(role, [named] if isinstance(named, str) else named)
        return next(([found] for name in DEFAULT_NAMES[role] if (found := self._find(name))), [])

    def required(self, name: str, why: str) -> str:
        found = self._find(name)
        if found is None:
            raise self.error(f"has no column {name}, {why}.{suggestion(name, self._names)}")
        return found

    def error(self, problem: str) -> InputError:
        listed = ", ".join(name for name in self._names[:_MAX_LISTED_COLUMNS] if name.strip())
        more = ", ..." if len(self._names) > _MAX_LISTED_COLUMNS else ""
        advice = " It is not UTF-8, so save it again as that." if "\\x" in listed else ""
        return InputError(f"{self._file}: {problem} Its columns are {listed or 'none'}{more}.{advice}")

    def _named(self, role: str, names: Sequence[str]) -> list[str]:
        return [self.required(name, f"which {self._reading.key(f'columns.{role}')} names") for name in names]

    def _find(self, name: str) -> str | None:
        """Returns the file's own spelling of a name. An exact match comes first."""
        matches = [each for each in self._names if each == name]
        matches = matches or [each for each in self._names if plain(each) == plain(name)]
        if len(matches) > 1:
            raise self.error(f"has {len(matches)} columns named {name}. Rename all but one.")
        return matches[0] if matches else None
