"""Access to a library file, optionally gzip-compressed, and the size checks that precede allocation."""

import gzip
import io
import zlib
from codecs import BOM_UTF8
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError, LimitError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.pinned_file import PinnedFile

# One entry's scattering as full matrices: 20,000 groups at P1, or 2,000 groups at P7 and 30 temperatures.
MAX_DENSE_BYTES = 8 << 30
# A file that is loaded into memory while it is read: text, ISOTXS, and anything gzipped.
MAX_FILE_BYTES = 4 << 30
# The gzip compression ratio is 3 to 30 for real libraries, and 1,000 for one repeated byte.
_MAX_GZIP_RATIO = 200
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class LibraryFile:
    """One version of an input file. A gzip-compressed file is decompressed once, into memory."""

    pinned: PinnedFile
    decompressed: bytes | None  # the contents of a gzipped file

    @classmethod
    def from_path(cls, path: PathLike) -> Self:
        """Check that `path` is a regular file, and decompress it if it has the gzip signature."""
        path = Path(path).absolute()
        if not path.is_file():
            raise InputError("it is not a regular file" if path.exists() else "there is no such file")
        pinned = PinnedFile(path)
        if pinned.read_range(0, 2) != b"\x1f\x8b":
            return cls(pinned, None)
        with pinned.open_stream() as stream:
            return cls(pinned, _decompress_gzip(stream))

    @property
    def path(self) -> Path:
        """The absolute path that was opened."""
        return self.pinned.path

    @property
    def stem(self) -> str:
        """The name without its suffixes, for formats that do not name their material."""
        return Path(self.path.name.removesuffix(".gz")).stem

    def open_stream(self) -> AbstractContextManager[BinaryIO]:
        """Open the decompressed contents as a binary stream."""
        return self.pinned.open_stream() if self.decompressed is None else io.BytesIO(self.decompressed)

    def read_bytes(self) -> bytes:
        """Return the decompressed contents, of at most `MAX_FILE_BYTES`."""
        if self.decompressed is not None:
            return self.decompressed
        limits.check_limit("the file's size in bytes", self.pinned.size, MAX_FILE_BYTES)
        return self.pinned.read_bytes()

    def read_text(self) -> bytes:
        """Return the contents without a byte-order mark, and with line endings converted to LF."""
        text = self.read_bytes().removeprefix(BOM_UTF8)
        return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text

    def compute_sha256(self) -> str:
        """Return the hexadecimal SHA-256 digest of the file as stored."""
        return self.pinned.compute_sha256()


def _decompress_gzip(stream: BinaryIO) -> bytes:
    decompressed = io.BytesIO()
    try:
        with gzip.open(stream) as gzip_stream:
            while decompressed.write(gzip_stream.read(_CHUNK_BYTES)):
                limits.check_limit("the file's expanded size in bytes", decompressed.tell(), MAX_FILE_BYTES)
                if decompressed.tell() > 32 * _CHUNK_BYTES + _MAX_GZIP_RATIO * stream.tell():
                    raise LimitError(f"it expands more than the limit of {_MAX_GZIP_RATIO} times its size")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"its gzip compression is damaged: {error}") from error
    return decompressed.getvalue()


def check_size(group_count: int, moment_count: int = 1, state_count: int = 1) -> None:
    """Validate the dimensions that a file declares, before any array of that size is allocated.

    Parameters
    ----------
    group_count : int
        Number of energy groups.
    moment_count : int
        Number of Legendre moments.
    state_count : int
        Number of states.

    Raises
    ------
    InputError
        If a dimension, or the size of the dense matrices, is outside its limits.
    """
    if group_count < 1 or moment_count < 1:
        raise InputError(f"it states {group_count} groups and {moment_count} moments; both must be 1 or more")
    limits.check_limit("the number of groups", group_count, limits.MAX_GROUPS)
    limits.check_limit("the Legendre order", moment_count - 1, limits.MAX_LEGENDRE_ORDER)
    limits.check_limit("the number of states", state_count, limits.MAX_STATES)
    matrix_count = moment_count * state_count
    limits.check_limit(
        f"the size in bytes of its {matrix_count} full matrices",
        8 * matrix_count * group_count**2,
        MAX_DENSE_BYTES,
    )
