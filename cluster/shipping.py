"""Makes the user's code, data files and environment variables available to Ray actors, on whichever node they run.

Ray's `runtime_env` cannot do this. It uploads folders only in `ray.init`, which the user's program may have called.
"""

import io
import logging
import os
import site
import sys
import sysconfig
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import ray

from headrace.cluster.process_folder import make_process_folder
from headrace.cluster.variables import variables_for_actors
from headrace.errors import PACKAGE_PREFIX, InputError

MAX_SHIPPED_BYTES = 128 << 20
MAX_SHIPPED_FILES = 20_000
FETCH_TIMEOUT_S = 600.0
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
# A folder that holds one of these is a Python environment or a run directory, and is skipped too.
_MARKS_OF_SKIPPED_FOLDERS = ("pyvenv.cfg", "conda-meta", "events.out.tfevents.0.headrace")

log = logging.getLogger("headrace")


@dataclass(frozen=True)
class WorkerSetup:
    """What an actor needs to import modules, open relative paths and configure libraries as the driver does."""

    paths: list[str]  # The driver's `sys.path`.
    directory: str  # The driver's working directory.
    node: str  # The id of the driver's node.
    variables: dict[str, str]  # The driver's environment variables that apply on every node.
    roots: list[str] = field(default_factory=list)  # The user's folders. The archive has root i under the name i.
    archive: "ray.ObjectRef[bytes] | None" = None  # A zip file of the roots, for actors on other nodes.

    @classmethod
    def here(cls, ship: bool) -> "WorkerSetup":
        """Returns the setup of the calling process. With `ship`, it includes a copy of the user's folders."""
        paths = [os.path.abspath(entry) for entry in sys.path]
        roots = _user_roots(paths) if ship else []
        return cls(
            paths=paths,
            directory=os.getcwd(),
            node=ray.get_runtime_context().get_node_id(),
            variables=variables_for_actors(os.environ),
            roots=roots,
            archive=ray.put(_zip_roots(roots)) if roots else None,
        )

    def adopt(self) -> None:
        """Gives this process the driver's variables, import path and working directory.

        On another node the paths lead into a copy of the user's folders. Call it before JAX or the user's code loads.
        """
        os.environ.update(self.variables)
        paths = self.paths
        directory = self.directory
        if self.archive is not None and ray.get_runtime_context().get_node_id() != self.node:
            archive = ray.get(self.archive, timeout=FETCH_TIMEOUT_S)
            copy = make_process_folder()
            zipfile.ZipFile(io.BytesIO(archive)).extractall(copy)
            paths = [self._path_in_copy(path, copy) for path in paths]
            directory = self._path_in_copy(directory, copy)
        sys.path[:] = dict.fromkeys([*paths, *sys.path])
        if os.path.isdir(directory):
            os.chdir(directory)

    def _path_in_copy(self, path: str, copy: str) -> str:
        """Returns where one of the driver's paths is in the extracted archive, or the path itself if it is not."""
        for number, root in enumerate(self.roots):
            if Path(path).is_relative_to(root):
                copied = Path(copy, str(number), Path(path).relative_to(root))
                if copied.exists():
                    return str(copied)
        return path


def pickled_for_actors(value: object, parts: Mapping[str, object]) -> bytes:
    """Pickles a value with all that a script or a notebook has defined for it.

    `parts` has the user's objects in the value, by config key. If one cannot be pickled, an `InputError` names it.
    """
    try:
        return ray.cloudpickle.dumps(value)
    except Exception:
        for key, part in parts.items():
            try:
                ray.cloudpickle.dumps(part)
            except Exception as error:
                raise InputError(
                    f"{key}: cannot be sent to Ray's actors: {error}. It is pickled with the variables that its code "
                    "refers to. Create files, locks and connections inside that code, or move it into a module."
                ) from None
        raise


def _user_modules() -> dict[str, str]:
    """Returns, by module name, the file of each imported module that is neither installed nor Headrace's own."""
    libraries = [*map(sysconfig.get_path, ("stdlib", "scripts")), *site.getsitepackages(), site.getusersitepackages()]
    library_prefixes = (PACKAGE_PREFIX, *(os.path.join(library, "") for library in libraries))
    files = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if isinstance(file, str) and os.path.isfile(file):
            files[name] = os.path.abspath(file)
    return {name: file for name, file in files.items() if not file.startswith(library_prefixes)}


def _user_roots(paths: list[str]) -> list[str]:
    """Returns the entries of the import path from which the user's modules have come, without nested ones."""
    roots = set()
    for name, file in _user_modules().items():
        if name == "__main__":
            roots.add(os.path.dirname(file))
        else:
            package = name.partition(".")[0]
            sources = [path for path in paths if file.startswith(os.path.join(path, package))]
            roots.update(sources[:1])

    # Data files are opened from the working directory, so that goes too if it holds the code and is not a home.
    if Path.cwd() != Path.home() and any(Path(root).is_relative_to(Path.cwd()) for root in roots):
        roots.add(os.getcwd())

    def is_nested(root: str) -> bool:
        return any(root != other and Path(root).is_relative_to(other) for other in roots)

    return [root for root in sorted(roots) if not is_nested(root)]


def _zip_roots(roots: list[str]) -> bytes:
    """Returns a zip file of the roots. Python files go in first, then the others from the smallest, up to a limit."""
    name_in_archive = [
        (file, Path(str(number), file.relative_to(root)))
        for number, root in enumerate(roots)
        for file in _files_under(root)
    ]
    name_in_archive.sort(key=lambda pair: (pair[0].suffix != ".py", pair[0].stat().st_size))
    buffer = io.BytesIO()
    total_bytes = 0
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for count, (file, name) in enumerate(name_in_archive):
            total_bytes += file.stat().st_size
            if total_bytes > MAX_SHIPPED_BYTES or count == MAX_SHIPPED_FILES:
                log.warning(
                    f"Other nodes get at most {MAX_SHIPPED_BYTES >> 20} MB in {MAX_SHIPPED_FILES:,} files of your "
                    f"folders. {len(name_in_archive) - count} larger files are not copied, starting with {file}. "
                    "If the actors need them, list them under file_mounts in the cluster's file."
                )
                break
            archive.write(file, name)
    return buffer.getvalue()


def _files_under(root: str) -> Iterator[Path]:
    """Yields the readable files under a root, except hidden ones, private keys and those in skipped folders."""
    visited = set()  # Links are followed, and may form a circle.
    for folder, subfolders, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        subfolders[:] = [
            name
            for name in subfolders
            if not _is_skipped(folder, name) and os.path.realpath(os.path.join(folder, name)) not in visited
        ]
        files = (Path(folder, name) for name in names if not name.startswith(".") and not name.endswith(".pem"))
        yield from (file for file in files if file.is_file() and os.access(file, os.R_OK))


def _is_skipped(parent: str, name: str) -> bool:
    if name.startswith(".") or name in _SKIPPED_FOLDERS:
        return True
    return any(os.path.exists(os.path.join(parent, name, mark)) for mark in _MARKS_OF_SKIPPED_FOLDERS)
