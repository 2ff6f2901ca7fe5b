"""The errors that Headrace raises on purpose. The command line prints them without its own traceback."""

import traceback
from pathlib import Path


class HeadraceError(Exception):
    """Base of the errors below."""


class InputError(HeadraceError, ValueError):
    """The config, an argument or a file is wrong. Nothing was started or written."""


class RunError(HeadraceError, RuntimeError):
    """A run that had started could not go on."""


class EnvError(RunError):
    """The user's env raised. The message holds its traceback, so that it survives leaving a process."""

    @classmethod
    def of(cls, error: BaseException, doing: str) -> "EnvError":
        report = traceback.TracebackException.from_exception(error)
        ours = str(Path(__file__).parent)
        theirs = [frame for frame in report.stack if not frame.filename.startswith((ours, "<frozen"))]
        report.stack = traceback.StackSummary.from_list(theirs or report.stack)
        return cls(f"{doing} failed:\n{''.join(report.format()).rstrip()}")
