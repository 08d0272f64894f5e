"""An exclusive lock between processes, which the operating system releases when its holder exits."""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def hold_lock_file(path: Path) -> Iterator[None]:
    """Create and lock a file for the duration of the `with` block, and then delete it.

    Parameters
    ----------
    path : Path
        The lock file. One that a killed process has left is reused.

    Raises
    ------
    BlockingIOError
        If another process or thread holds the lock.
    """
    while True:
        with path.open("ab") as file:
            _lock_descriptor(file.fileno(), path)
            if not _refers_to_path(file.fileno(), path):  # the previous holder has deleted it
                continue
            try:
                yield
            finally:
                if sys.platform == "win32":  # an open file cannot be deleted
                    file.close()
                with suppress(OSError):
                    path.unlink()
            return


def _refers_to_path(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _lock_descriptor(descriptor: int, path: Path) -> None:
    if sys.platform == "win32":
        import msvcrt

        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error
    else:
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            logging.getLogger("xsarchive").warning(
                "the file system of %s has no locks, so a second writer is not detected", path.parent
            )
