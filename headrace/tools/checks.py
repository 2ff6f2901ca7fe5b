"""Defines a line of the output of `headrace doctor`."""

from typing import NamedTuple


class Check(NamedTuple):
    """One finding. With a remedy it is a fault, or only a warning if a run gets round it by itself."""

    topic: str
    fact: str
    remedy: str = ""
    is_warning: bool = False

    @property
    def is_fault(self) -> bool:
        return bool(self.remedy) and not self.is_warning

    def __str__(self) -> str:
        if not self.remedy:
            return format_line("ok", self.topic, self.fact)
        finding = format_line("warn" if self.is_warning else "FAULT", self.topic, self.fact)
        return f"{finding}\n{format_line('', '', self.remedy)}"


def format_line(status: str, topic: str, text: str) -> str:
    return f"{status:<7}{topic:<14} {text}"
