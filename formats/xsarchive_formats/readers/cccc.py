"""Records of a CCCC file: Fortran sequential binary, or ARMI's text form with one line per record."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.fortran import convert_to_integers, parse_fields

_MARKER_DTYPES = ("<i8", ">i8", "<i4", ">i4")


class CcccRecord:
    """Sequential reader of one record. `size` is the record's binary length in bytes.

    As a context manager, it checks on exit that the entire record was consumed.
    """

    def __init__(self, data: bytes, size: int, byte_order: str | None) -> None:
        self._data, self.size, self._byte_order = data, size, byte_order  # None for text
        self._position = self._consumed_size = 0

    def _read_bytes(self, count: int, item_size: int, column_count: int) -> bytes:
        self._consumed_size += count * item_size
        start = self._position
        self._position += count * (item_size if self._byte_order else column_count)
        if count < 0 or self._consumed_size > self.size or self._position > len(self._data):
            raise InputError(
                f"a record of {self.size} bytes is too short for {count} more values of {item_size} bytes"
            )
        return self._data[start : self._position]

    def read_text(self, length: int) -> str:
        """Read a string of `length` characters, without its padding."""
        return self._read_bytes(1, length, length + 1).decode("latin-1").strip(" \0")

    def read_integers(self, count: int) -> np.ndarray:
        """Read `count` 4-byte integers as an int64 array."""
        data = self._read_bytes(count, 4, 11)
        if self._byte_order:
            return np.frombuffer(data, f"{self._byte_order}i4").astype(np.int64)
        if (values := convert_to_integers(parse_fields(data, 11))) is None:
            raise InputError("a record has a non-integer value in an 11-column integer field")
        return values

    def read_reals(self, count: int) -> np.ndarray:
        """Read `count` 4-byte reals as a float64 array."""
        data = self._read_bytes(count, 4, 24)
        if self._byte_order:
            return np.frombuffer(data, f"{self._byte_order}f4").astype(np.float64)
        return parse_fields(data, 24).astype(np.float32).astype(np.float64)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is None and self._consumed_size != self.size:
            raise InputError(
                f"a record has {self.size} bytes but its declared counts require {self._consumed_size}"
            )


def detect_marker_dtype(header: bytes) -> np.dtype | None:
    """Detect the type of the byte counts that delimit Fortran records.

    Parameters
    ----------
    header : bytes
        The first bytes of the file.

    Returns
    -------
    np.dtype | None
        None unless `header` starts with a complete Fortran record.
    """
    for marker in map(np.dtype, _MARKER_DTYPES):
        width = marker.itemsize
        size = int.from_bytes(header[:width], "little" if marker.str[0] == "<" else "big")
        if size > 0 and header[width + size : 2 * width + size] == header[:width]:
            return marker
    return None


def iterate_binary_records(data: bytes) -> Iterator[CcccRecord]:
    """Yield the records of `data`, the contents of a Fortran sequential binary file."""
    marker = detect_marker_dtype(data)
    assert marker is not None
    position, width = 0, marker.itemsize
    while position < len(data):
        size_marker = data[position : position + width]
        size = int.from_bytes(size_marker, "little" if marker.str[0] == "<" else "big")
        start, end = position + width, position + width + size
        if data[end : end + width] != size_marker:
            raise InputError(f"the record at byte {position} is truncated, or its two byte counts differ")
        yield CcccRecord(data[start:end], size, marker.str[0])
        position = end + width


def iterate_text_records(text: bytes) -> Iterator[CcccRecord]:
    """Yield one record per non-blank line of `text`."""
    for line_number, line in enumerate(text.split(b"\n"), 1):
        if line := line.rstrip():
            size_field = line[:11].strip().removeprefix(b"+")
            if len(line) < 22 or line[-11:] != line[:11] or not size_field.isdigit():
                raise InputError(f"line {line_number} does not start and end with the same byte count")
            yield CcccRecord(line[11:-11], int(size_field), None)
