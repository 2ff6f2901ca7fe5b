"""Writes the config reference from the schema: python -m headrace.configs.reference > docs/config-reference.md"""

import ast
import inspect
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from headrace.configs.loading.experiment import Options
from headrace.configs.rllib import known_keys
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.sections import Section

_INTRODUCTION = """\
# Config reference

This page lists every config key. It is generated from the schema by `python -m headrace.configs.reference`.
[Configs](configs.md) describes the files, and `headrace check` prints the values that a file resolves to.

A dot in a key stands for nesting: `model.dim` is `dim` inside `model`. Where algorithms have different defaults, the
most common one comes first."""
_KEY_COLUMNS = ("Key", "Default", "Meaning")

Row = Sequence[str]


class _Key(NamedTuple):
    """One config key as one algorithm has it, with its default and its description in Markdown."""

    name: str
    default: str
    description: str


def reference() -> str:
    """Returns the whole page as Markdown."""
    options = _table("Beside `config`", _KEY_COLUMNS, _keys_in(Options()))
    return "\n\n".join([_INTRODUCTION, options, *_algorithm_tables(), *_rllib_tables()])


def _algorithm_tables() -> Iterator[str]:
    """Yields one table for each set of algorithms that has keys in common."""
    keys: dict[str, dict[str, _Key]] = defaultdict(dict)  # By the key's name, and then by the algorithm's.
    for run, settings_class in ALGORITHMS.items():
        for key in _keys_in(settings_class.model_validate({})):
            if settings_class.supports(key.name.strip("`")):
                keys[key.name][run] = key
    rows_by_title: dict[str, list[Row]] = defaultdict(list)
    for name, by_run in keys.items():
        title = "Every algorithm" if len(by_run) == len(ALGORITHMS) else ", ".join(by_run)
        defaults = _defaults_cell({run: key.default for run, key in by_run.items()})
        descriptions = _descriptions_cell({run: key.description for run, key in by_run.items()})
        rows_by_title[title].append((name, defaults, descriptions))
    for title, rows in rows_by_title.items():
        yield _table(title, _KEY_COLUMNS, rows)


def _keys_in(section: Section, prefix: str = "") -> Iterator[_Key]:
    """Yields the keys of a section that holds its defaults, and those of the sections inside it."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        dotted_key = prefix + (field.alias or name)
        if isinstance(value, Section):
            yield from _keys_in(value, f"{dotted_key}.")
        else:
            default = value if isinstance(value, str) else json.dumps(value)
            yield _Key(f"`{dotted_key}`", f"`{default}`", _description(type(section), name))


def _description(section_class: type[Section], name: str) -> str:
    """Returns a key's description. A subclass that only changes the default inherits it."""
    for base in section_class.__mro__:
        if issubclass(base, Section) and name in _descriptions_in(base):
            return _descriptions_in(base)[name]
    raise ValueError(f"{section_class.__name__}.{name} has no description. Write one as a string under the key.")


@cache
def _descriptions_in(section_class: type[Section]) -> dict[str, str]:
    """Returns the string that stands under each key in the class's own source, joined into one line."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(section_class))).body[0]
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(key.target): " ".join(ast.literal_eval(below.value).split())
        for key, below in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _defaults_cell(default_by_run: dict[str, str]) -> str:
    """Returns the most common default, followed by each other one with the algorithms that have it."""
    runs = _runs_by_text(default_by_run)
    most_common, *others = sorted(runs, key=lambda default: -len(runs[default]))
    return "; ".join([most_common, *(f"{', '.join(runs[default])}: {default}" for default in others)])


def _descriptions_cell(description_by_run: dict[str, str]) -> str:
    """Returns the description, or each one with its algorithms where they describe the key differently."""
    runs = _runs_by_text(description_by_run)
    if len(runs) == 1:
        return next(iter(runs))
    return " ".join(f"**{', '.join(runs[description])}:** {description}" for description in runs)


def _runs_by_text(text_by_run: dict[str, str]) -> dict[str, list[str]]:
    runs: dict[str, list[str]] = defaultdict(list)
    for run, text in text_by_run.items():
        runs[text].append(run)
    return runs


def _rllib_tables() -> Iterator[str]:
    """Yields the tables of RLlib's keys that are renamed, without effect, or refused."""
    older_names: dict[str, list[str]] = defaultdict(list)
    for old, new in (known_keys.ALIASES | known_keys.OFFLINE_ALIASES | known_keys.EXPERIMENT_ALIASES).items():
        older_names[new].append(old)
    renamed = [(_as_code(new), _as_code(old)) for new, old in older_names.items()]
    yield _table("RLlib's older names", ("Read as", "Older names"), renamed)

    unused = [(_as_code(keys), reason) for reason, keys in known_keys.WITHOUT_EFFECT.items()]
    for run, keys in known_keys.UNUSED_BY.items():
        family = [name for name, settings_class in ALGORITHMS.items() if issubclass(settings_class, ALGORITHMS[run])]
        unused.append((_as_code(keys), f"{', '.join(family)} do not use it"))
    unused.append((_as_code(known_keys.EXPERIMENT_WITHOUT_EFFECT), "it is an option of Ray Tune, beside `config`"))
    yield _table("Keys that only get a notice", ("Keys", "Why they have no effect"), unused)

    refused = [(_as_code(keys), remedy) for keys, (remedy, _) in known_keys.UNSUPPORTED.items()]
    refused += [(_as_code(key), remedy) for key, remedy in known_keys.EXPERIMENT_UNSUPPORTED.items()]
    yield _table("Keys that are refused unless they are off", ("Keys", "Remedy"), refused)


def _as_code(keys: str | Iterable[str]) -> str:
    """Returns keys, given as a list or separated by spaces, in backticks and separated by commas."""
    names = keys.split() if isinstance(keys, str) else keys
    return ", ".join(f"`{name}`" for name in names)


def _table(title: str, columns: Row, rows: Iterable[Row]) -> str:
    """Returns a Markdown table under a heading."""
    lines = [f"## {title}", "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    lines += [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())
