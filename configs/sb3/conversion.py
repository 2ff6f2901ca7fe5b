"""Collects the keys of Headrace's config that SB3's arguments give, each with the argument that it comes from."""

from typing import Any

from headrace.configs.diagnostics import Diagnostics
from headrace.configs.sb3.reading import OriginOf


class Conversion:
    """A config in the making. SB3's keys and Headrace's are both dotted."""

    def __init__(self, origin: OriginOf, diagnostics: Diagnostics) -> None:
        self.origin = origin
        self.diagnostics = diagnostics
        self.values: dict[str, Any] = {}
        self.sources: dict[str, str] = {}  # For each of Headrace's keys that has one, this is SB3's.

    def put(self, key: str, value: Any, source: str | None = None) -> None:
        """Sets a key of Headrace's config. Without a `source`, the value is one that SB3 does not let a user choose."""
        self.values[key] = value
        if source:
            self.sources[key] = source

    def refuse(self, source: str, message: str) -> None:
        """Reports an error about one of SB3's keys."""
        self.diagnostics.problem(self.origin(tuple(source.split("."))), message)

    def warn(self, source: str, message: str) -> None:
        """Gives a notice about one of SB3's keys."""
        self.diagnostics.notice(self.origin(tuple(source.split("."))), message)
