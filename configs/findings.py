"""What is wrong or notable in a config, gathered so that all of it is reported at once."""

import difflib
from collections.abc import Iterable
from typing import Any, NamedTuple

from headrace.configs.files import KeyPath
from headrace.errors import InputError


class Origin(NamedTuple):
    where: str  # file and line, or the option
    key: str  # as the user wrote it

    def says(self, message: str) -> str:
        return f"{self.where}: {self.key}: {message}"


class Findings:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.notices: list[str] = []

    def problem(self, origin: Origin, message: str) -> None:
        self.problems.append(origin.says(message))

    def notice(self, origin: Origin, message: str) -> None:
        self.notices.append(origin.says(message))

    def raise_problems(self) -> None:
        if self.problems:
            raise InputError("\n".join(dict.fromkeys(self.problems)))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def suggestion(wrong: Any, choices: Iterable[str]) -> str:
    """' Did you mean X?', or nothing if no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(wrong).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""
