"""Defines the errors that Headrace raises on purpose, and helpers for their messages.

The command line prints these errors without a traceback of its own.
"""

import difflib
import json
import os
import shlex
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

# The path of each of Headrace's modules starts with this, as long as this file stays at the package's root. Links are
# not resolved, because in a checkout the package reaches some of its folders through them.
PACKAGE_PREFIX = os.path.join(os.path.dirname(os.path.abspath(__file__)), "")


class HeadraceError(Exception):
    """The base class of every error that Headrace raises on purpose."""


class InputError(HeadraceError, ValueError):
    """The config, an argument or a file is wrong. Nothing was started or written."""


class RunError(HeadraceError, RuntimeError):
    """A run that had started could not go on."""


class RoleLost(RunError):
    """An actor has died, or does not answer."""


class RoleFailed(RoleLost):
    """An actor's code raised. The learner or the replay would raise the same again, so they are not restarted."""


class RunnersStalled(RoleLost):
    """No runner delivers steps, but the learner and the replay are intact."""


class UserCodeError(RunError):
    """The user's code raised. The message holds its traceback, so that it survives leaving a process."""

    @classmethod
    def of(cls, error: BaseException, doing: str) -> Self:
        """Returns an error that says "`doing` failed", with the traceback of `error` less Headrace's own frames."""
        trace = traceback.TracebackException.from_exception(error)
        user_frames = [frame for frame in trace.stack if not frame.filename.startswith((PACKAGE_PREFIX, "<frozen"))]
        trace.stack = traceback.StackSummary.from_list(user_frames or trace.stack)
        return cls(f"{doing} failed:\n{''.join(trace.format()).rstrip()}")


class EnvError(UserCodeError):
    """The user's env raised."""


class Terminated(SystemExit):
    """SIGTERM or SIGHUP ends the program. It has a class of its own so that it is not taken for an env's `sys.exit`."""


def suggestion(wrong: object, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the closest choice, or an empty string if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(wrong).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def short_repr(value: object, max_length: int = 80) -> str:
    """Returns a value's `repr`, cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def needs_extra(what: str, extra: str) -> str:
    """Returns a message that says that `what` needs an optional dependency, and how to install it."""
    return f"{what} needs the {extra} extra. Run: {install_command(extra)}"


def install_command(extra: str) -> str:
    """Returns the pip command that installs an extra.

    Headrace is on no registry, so the command names the repository or the folder that this copy came from.
    """
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("headrace").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    url = urlsplit(origin.get("url", ""))
    if "vcs_info" in origin:
        repository = origin["vcs_info"]
        requirement = f"headrace[{extra}] @ {repository['vcs']}+{url.geturl()}@{repository['commit_id']}"
        return f"pip install {shlex.quote(requirement)}"
    path = unquote(url.path)
    if url.scheme == "file" and Path(path).exists():
        editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
        return f"pip install {editable}{shlex.quote(f'{path}[{extra}]')}"
    return f'pip install ".[{extra}]" (in Headrace\'s checkout)'
