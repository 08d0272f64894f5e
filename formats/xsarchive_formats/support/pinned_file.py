"""Read access to one version of a file, whatever later happens to its path."""

import hashlib
import io
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from xsarchive_formats.errors import SourceChangedError
from xsarchive_formats.support.atomic_write import PathLike

_SEEK_LOCK = threading.Lock()


class PinnedFile:
    """An open file whose reads return the contents that it had when it was opened, or raise.

    The descriptor stays open, so renaming, replacing or deleting the path has no effect. A modification in
    place raises `SourceChangedError`. An unpickled copy reopens the path, and requires the same version.

    Parameters
    ----------
    path : path-like
        The file to open.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self.name = self.path.name
        self._status = os.fstat(self._descriptor)
        self._digest: str | None = None
        self.size = self._status.st_size

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_descriptor"}

    @cached_property
    def _descriptor(self) -> int:
        file = self.path.open("rb", buffering=0)
        weakref.finalize(self, file.close)
        return file.fileno()

    @contextmanager
    def open_stream(self) -> Iterator[BinaryIO]:
        """Yield a stream with its own position, and check on exit that the file is unchanged."""
        try:
            with self._create_stream() as stream:
                yield stream
        finally:
            self.check_unchanged()

    def read_range(self, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`, or fewer at the end of the file."""
        with self.open_stream() as stream:
            stream.seek(offset)
            return stream.read(size)

    def read_bytes(self) -> bytes:
        """Read the entire file."""
        return self.read_range(0, self.size)

    def compute_sha256(self) -> str:
        """Return the hexadecimal SHA-256 digest of the contents."""
        if self._digest is None:
            digest = self._hash_contents()
            self.check_unchanged()
            self._digest = digest
        return self._digest

    def _create_stream(self) -> io.BufferedReader:
        return io.BufferedReader(_PositionalReader(self._descriptor, self.size))

    def _hash_contents(self) -> str:
        with self._create_stream() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def check_unchanged(self) -> None:
        """Raise `SourceChangedError` if the file was modified after it was opened."""
        current, opened = os.fstat(self._descriptor), self._status
        is_unchanged = all(
            getattr(current, name) == getattr(opened, name) for name in ("st_ino", "st_size", "st_mtime_ns")
        )
        # A writer can restore st_mtime but not st_ctime, which a rename also updates. The digest decides.
        if self._digest is not None and not (is_unchanged and current.st_ctime_ns == opened.st_ctime_ns):
            is_unchanged = current.st_size == self.size and self._hash_contents() == self._digest
        if not is_unchanged:
            raise SourceChangedError(f"{self.path} was modified after it was opened: open it again")
        self._status = current


class _PositionalReader(io.RawIOBase):
    """Reads without the descriptor's file offset, which threads and forked processes share."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size, self._position = descriptor, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if hasattr(os, "preadv"):
            byte_count = os.preadv(self._descriptor, [buffer], self._position)
        else:  # Windows, which has no fork
            with _SEEK_LOCK, io.FileIO(self._descriptor, closefd=False) as file:
                file.seek(self._position)
                byte_count = file.readinto(buffer) or 0
        self._position += byte_count
        return byte_count
