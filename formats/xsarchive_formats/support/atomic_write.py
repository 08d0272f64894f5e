"""Atomic, locked output of files and directories, and the checks of what an output may replace."""

import json
import mmap
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from xsarchive_formats.errors import InputError
from xsarchive_formats.support.lock_file import hold_lock_file

PathLike = str | os.PathLike[str]

_TEMPORARY_PREFIX = ".partial-"  # names incomplete output, which remains only if the process is killed
_MAX_LOCK_NAME_BYTES = 200
_check_by_held_lock: dict[tuple[int, int, Path], Callable[[], None]] = {}  # by process, thread and output


class OutputKind(NamedTuple):
    """The files that one kind of command writes, and may therefore replace."""

    description: str  # completes the message "it exists, and is not ..."
    matches_file: Callable[[Path], bool]


def check_output(path: PathLike, inputs: Iterable[object] = (), is_directory: bool = False) -> None:
    """Check that an output path is writable and does not overlap any input.

    Symbolic links and hard links are resolved.

    Parameters
    ----------
    path : path-like
        The output path.
    inputs : iterable
        The input paths. Items that are not paths are ignored.
    is_directory : bool
        Whether the output is a directory instead of a regular file.

    Raises
    ------
    InputError
        If `path` cannot be written, or equals, contains or is inside an input.
    """
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not (target.is_dir() if is_directory else target.is_file()):
        raise InputError(
            f"cannot write {path}: it exists and is not a {'directory' if is_directory else 'regular file'}"
        )
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: the directory {target.parent} does not exist")
    modified_paths = [target] if target.is_dir() else [target.parent, target]
    if not all(os.access(modified, os.W_OK) for modified in modified_paths if modified.exists()):
        raise InputError(f"cannot write {path}: permission denied")
    for input_path in inputs:
        if isinstance(input_path, str | os.PathLike):
            source = Path(os.path.realpath(input_path))
            if source.is_dir() and _is_within(target.parent, source):
                raise InputError(f"cannot write {path}: it lies inside the input {input_path}")
            if _is_within(source, target):
                raise InputError(f"cannot write {path}: that would overwrite the input {input_path}")


@contextmanager
def reserve_output(
    path: PathLike, kind: OutputKind | None = None, inputs: Iterable[object] = (), overwrite: bool = False
) -> Iterator[None]:
    """Validate an output path, and hold its lock for the duration of the `with` block.

    The lock is re-entrant within a thread. The operating system releases it if the process is killed.

    Parameters
    ----------
    path : path-like
        The output path.
    kind : OutputKind, optional
        The kind of file to be written. None denotes a directory, whose contents the caller checks.
    inputs : iterable
        The input paths, as for `check_output`.
    overwrite : bool
        Allow the replacement of a file of any other kind, except an input.

    Raises
    ------
    InputError
        If `path` overlaps an input, is locked by another writer, or is a non-empty file of another kind.
    """

    def check_existing_file() -> None:
        file = Path(path)
        if kind and not overwrite and file.is_file() and file.stat().st_size and not kind.matches_file(file):
            raise InputError(
                f"cannot write {path}: it exists, and is not {kind.description}. "
                "Choose another name, or replace it with --overwrite (overwrite=True)"
            )

    check_output(path, inputs, is_directory=kind is None)
    with _lock_output(path, check_existing_file):
        check_existing_file()
        yield


def list_held_locks() -> list[Path]:
    """Return the outputs that this thread has locked."""
    return [key[2] for key in list(_check_by_held_lock) if key[:2] == (os.getpid(), threading.get_ident())]


def adopt_locks(targets: Iterable[Path]) -> None:
    """Let this thread write `targets`, the result of `list_held_locks` in a parent that waits for it."""
    for target in targets:
        _check_by_held_lock[os.getpid(), threading.get_ident(), target] = lambda: None


@contextmanager
def _lock_output(path: PathLike, check: Callable[[], None] = lambda: None) -> Iterator[Callable[[], None]]:
    """Lock `path` unless this thread holds its lock, and yield the `check` of the outermost caller."""
    target = Path(path).resolve()
    key = (os.getpid(), threading.get_ident(), target)
    with ExitStack() as cleanup:
        if key not in _check_by_held_lock:
            # An existing output directory may be writable although its parent is not.
            directory = target.parent if os.access(target.parent, os.W_OK) else target
            name = os.fsdecode(os.fsencode(target.name)[:_MAX_LOCK_NAME_BYTES])
            try:
                with _set_error_filename(path):
                    cleanup.enter_context(hold_lock_file(directory / f"{_TEMPORARY_PREFIX}{name}.lock"))
            except BlockingIOError:
                raise InputError(f"cannot write {path}: another xsarchive run is writing it") from None
            _check_by_held_lock[key] = check
            cleanup.callback(_check_by_held_lock.pop, key)
        yield _check_by_held_lock[key]


def read_file_prefix(path: Path, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes of the file `path`."""
    with path.open("rb") as file:
        return file.read(byte_count)


def file_contains_all(path: Path, markers: Iterable[bytes]) -> bool:
    """Return whether the non-empty file `path` contains each of `markers`, without loading the file."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return all(contents.find(marker) >= 0 for marker in markers)


def _is_within(inner: Path, outer: Path) -> bool:
    return outer.exists() and any(p.exists() and p.samefile(outer) for p in (inner, *inner.parents))


@contextmanager
def open_atomic_path(path: PathLike) -> Iterator[Path]:
    """Write a file atomically.

    Parameters
    ----------
    path : path-like
        The output file. It is replaced only if the `with` block succeeds, and keeps its permissions.

    Yields
    ------
    Path
        A temporary path in the same directory, to be written by the caller.
    """
    check_output(path)
    target = Path(path).resolve()
    temporary_path = _make_temporary_path(target)
    try:
        with _lock_output(path) as check_existing_file, _set_error_filename(path):
            yield temporary_path
            _sync_file(temporary_path)
            check_existing_file()  # another program may have created it in the meantime
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomic_directory(path: PathLike) -> Iterator[Path]:
    """Write a directory that is moved to `path` only if the `with` block succeeds.

    Parameters
    ----------
    path : path-like
        The output directory, which must be absent or empty.

    Yields
    ------
    Path
        An empty temporary directory, to be filled by the caller.
    """
    target = Path(path).resolve()
    with reserve_output(path):
        if target.exists() and any(
            not child.name.startswith(_TEMPORARY_PREFIX) for child in target.iterdir()
        ):
            raise InputError(f"cannot write {path}: the directory exists and is not empty")
        # An existing directory may be a mount point or a working directory, so it is filled, not replaced.
        temporary_path = _make_temporary_path(target / "new" if target.exists() else target)
        try:
            with _set_error_filename(path):
                temporary_path.mkdir()
                yield temporary_path
                if temporary_path.parent == target:
                    for child in sorted(temporary_path.iterdir()):
                        child.rename(target / child.name)
                else:
                    temporary_path.rename(target)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


def replace_directory(source_directory: Path, target: Path) -> None:
    """Replace a directory using two renames.

    If the process is killed between them, the previous directory remains intact as TARGET.replaced-*.

    Parameters
    ----------
    source_directory : Path
        The complete new directory.
    target : Path
        The directory to replace. The caller must have checked that it may be deleted.
    """
    backup_path = target.with_name(f"{target.name}.replaced-{secrets.token_hex(6)}")
    try:
        if target.exists():
            target.rename(backup_path)
        source_directory.rename(target)
    finally:
        if backup_path.exists() and not target.exists():
            backup_path.rename(target)
        shutil.rmtree(backup_path, ignore_errors=True)


def _make_temporary_path(target: Path) -> Path:
    return target.with_name(f"{_TEMPORARY_PREFIX}{secrets.token_hex(6)}{target.suffix}")


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _set_error_filename(path: PathLike) -> Iterator[None]:
    """Make an OSError, such as a full disk, report `path` instead of the temporary path."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or _TEMPORARY_PREFIX in str(error.filename)):
            error.filename = os.fspath(path)
        raise


def read_zarr_attributes(directory: PathLike, format: str) -> dict[str, Any]:
    """Read the attributes of a Zarr group without importing Zarr.

    Parameters
    ----------
    directory : path-like
        The directory of the group.
    format : str
        The expected value of the "format" attribute.

    Returns
    -------
    dict
        The attributes; empty if they are unreadable or name another format.
    """
    try:
        attributes = json.loads(Path(directory, "zarr.json").read_bytes())["attributes"]
        return attributes if attributes["format"] == format else {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}
