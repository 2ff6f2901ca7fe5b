"""Defines the keys that say how logged data is read, which `input_config` and `demonstrations` share.

The string under each key is its entry in the config reference.
"""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from headrace.configs.schema.sections import Section
from headrace.configs.schema.values import NonNegative, PositiveCount, Sources, described


def _number_as_text(name: object) -> object:
    """Returns the name of a column such as `0` as text, which YAML has read as a number."""
    return str(name) if type(name) is int else name


def _one_as_list(names: object) -> object:
    return [names] if isinstance(names, str | int) else names


_Name = Annotated[str, Field(min_length=1), BeforeValidator(_number_as_text)]
_Names = Annotated[list[_Name], Field(min_length=1), BeforeValidator(_one_as_list)]
Column = Annotated[_Name | None, described("the name of a column")]
Columns = Annotated[_Names | None, described("the name of a column, or a list of them")]
ObservationColumns = Annotated[
    _Names | Annotated[dict[_Name, _Names], Field(min_length=1)] | None,
    described("the name of a column, a list of them, or a mapping from each key of a Dict observation to such a list"),
]


class ColumnSettings(Section):
    """The keys of `columns`, which say what each column of a table holds."""

    obs: ObservationColumns = None
    """The columns of the observation, in order. For a Dict observation, it maps each key to its columns. If unset, it
    is the column `obs`."""
    action: Columns = None
    """The columns of the action that was taken after the row's observation. If unset, it is `actions` or `action`."""
    reward: Column = None
    """The column of the reward for the row's action. If unset, it is `rewards` or `reward`."""
    episode: Columns = None
    """The column that identifies the row's episode, or several that do so together. If unset, it is `eps_id`,
    `episode` or `episode_id`, if there is one."""
    next_obs: ObservationColumns = None
    """The columns of the observation after the action. If it and `obs` are unset, it is `new_obs` or `next_obs`, if
    there is one. Without it, the next observation is that of the episode's next row."""
    terminated: Column = None
    """The column that is true where the action led to a terminal state. If unset, it is `terminateds`, `terminated`,
    `dones` or `done`, if there is one."""
    truncated: Column = None
    """The column that is true where an episode was cut off, as by a time limit. If unset, it is `truncateds` or
    `truncated`, if there is one."""
    step: Column = None
    """A column that counts each episode's rows. No transition spans a skipped number, and a number that does not rise
    begins a new episode."""
    time: Column = None
    """A column of numbers or ISO 8601 times. No transition spans more than 1.5 times the usual interval between rows,
    and a time that does not rise begins a new episode."""


class ReadingSettings(Section):
    """The keys that say how the files of logged data are read."""

    columns: ColumnSettings = ColumnSettings()
    format: Literal["csv", "parquet", "json", "npz"] | None = None
    """The format of the files. In a folder, only the files of this format are read. If unset, each file's suffix
    decides."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a CSV file. The other mark then separates thousands. If unset, the file's numbers decide."""
    separate_files: Annotated[bool | Literal["auto"], described("true, false or auto")] = "auto"
    """Whether every episode ends with its file. With false, the same episode id in two files is one episode. With
    `auto`, an episode goes on in a later file only where the data shows that it does."""
    time_limit: PositiveCount | None = None
    """The length at which the logged episodes were cut off. One that is marked as terminated after this many steps
    counts as truncated."""
    actions_normalized: bool = False
    """Whether the logged actions are in [-1, 1], which stands for the bounds of the action space."""
    clip_actions: bool = False
    """Whether a logged continuous action that is out of bounds is clipped. Otherwise it is an error."""


class InputSettings(ReadingSettings):
    """The keys of `input_config`, which say how the data of an offline run is read."""

    paths: Sources = []
    """Where the data comes from if `input` is `dataset`, as RLlib's files have it."""


class DemonstrationSettings(ReadingSettings):
    """The keys of `demonstrations`, which adds recorded episodes to what the learner trains on."""

    source: Sources = []
    """Where the demonstrations come from: a CSV, Parquet, JSON or `.npz` file, a folder or a glob of such files, a run
    or checkpoint directory, `minari:ID`, a Minari dataset's folder, or a list of these."""
    share: Annotated[NonNegative, Field(lt=1)] = 0.0
    """The fraction of every batch that is sampled from the demonstrations, which are then never evicted. With 0, they
    are put into the replay at the start instead."""
