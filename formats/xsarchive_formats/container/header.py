"""Serialisation and validation of the msgpack header of a .djx file."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgpack
import numpy as np
import zstandard

from xsarchive_formats import limits
from xsarchive_formats.container import filters

DTYPE_WIDTHS = {
    code: np.dtype(code).itemsize
    for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8")
}
_CONTAINER_TYPES = frozenset({dict, list})


class ArrayRecord(NamedTuple):
    """The header record of one array. `offset` is in bytes from the start of the file."""

    dtype: str
    shape: tuple[int, ...]
    filter: str
    stored_bytes: int
    checksum: int
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_WIDTHS[self.dtype]


def compress_header(header: bytes) -> bytes:
    """Return `header` as one Zstandard frame, padded to the maximum compression ratio."""
    frame = zstandard.compress(header, 19 if len(header) < 1 << 18 else 7)
    return frame.ljust(-(-len(header) // filters.MAX_COMPRESSION_RATIO), b"\0")


def decompress_header(stored: bytes) -> bytes:
    """Invert `compress_header`. Raise ValueError if the frame is invalid or exceeds a limit."""
    try:
        size = zstandard.frame_content_size(stored)
        if not 0 < size <= min(limits.MAX_HEADER_BYTES, filters.MAX_COMPRESSION_RATIO * len(stored)):
            raise ValueError(f"a header of {size:,} bytes cannot be stored in {len(stored):,}")
        return zstandard.ZstdDecompressor().decompress(stored)
    except zstandard.ZstdError as error:
        raise ValueError(error) from error


def parse_tree(header: bytes) -> Any:
    """Parse msgpack, limiting the item count: an item of one stored byte can occupy 60 bytes in memory.

    The `bin` type is valid only for the array directory of a section.
    """
    item_count = binary_count = 0

    def count_items(container: Any) -> Any:
        nonlocal item_count, binary_count
        binary_count += [*map(type, container if type(container) is list else container.values())].count(
            bytes
        )
        item_count += 6 + len(container)
        if item_count > limits.MAX_HEADER_ITEMS:
            raise ValueError(f"it has over {limits.MAX_HEADER_ITEMS:,} items")
        return container

    tree = msgpack.unpackb(
        header,
        object_pairs_hook=lambda pairs: count_items(_build_unique_mapping(pairs)),
        list_hook=count_items,
        max_array_len=limits.MAX_HEADER_LIST_ITEMS,
        max_map_len=limits.MAX_HEADER_LIST_ITEMS,
        max_ext_len=0,
    )
    sections = tree.get("sections") if type(tree) is dict else None
    directories = (
        [item.get("arrays") for item in sections if type(item) is dict] if type(sections) is list else []
    )
    if binary_count != [*map(type, directories)].count(bytes):
        raise ValueError("it has binary data outside the array directories")
    level: list[Any] = [[tree]]
    for _ in range(limits.MAX_HEADER_DEPTH + 1):
        children = chain.from_iterable(part.values() if type(part) is dict else part for part in level)
        if not (level := [child for child in children if type(child) in _CONTAINER_TYPES]):
            return tree
    raise ValueError(f"it is nested more than {limits.MAX_HEADER_DEPTH} deep")


def parse_array_records(directory: Any, offset: int) -> Mapping[str, ArrayRecord]:
    """Validate the array directory of a section whose first array starts at the byte `offset`."""
    records = {}
    for key, fields in require_type(directory, dict).items():
        dtype, shape, filter_name, stored_bytes, checksum = require_type(fields, list)
        if (
            dtype not in DTYPE_WIDTHS
            or filter_name not in filters.FILTERS
            or len(require_type(shape, list)) > 8
        ):
            raise ValueError("an array has an unknown type or filter, or over 8 axes")
        for count in (*shape, stored_bytes, checksum):
            parse_count(count)
        record = records[key] = ArrayRecord(dtype, tuple(shape), filter_name, stored_bytes, checksum, offset)
        if record.nbytes > filters.MAX_COMPRESSION_RATIO * stored_bytes:
            raise ValueError(f"an array of {record.nbytes:,} bytes cannot be stored in {stored_bytes:,}")
        offset += stored_bytes
    return records


def require_type(value: Any, expected_type: type) -> Any:
    """Return `value`, or raise TypeError unless its type is exactly `expected_type`."""
    if type(value) is not expected_type:
        raise TypeError(f"expected {expected_type.__name__}, got {type(value).__name__}")
    return value


def parse_count(value: Any) -> int:
    """Return `value`, or raise ValueError unless it is a non-negative integer."""
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r:.40} is negative or not an integer")
    return value


def _build_unique_mapping(pairs: Sequence[tuple[Any, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)  # msgpack allows only str and bytes as keys
    if len(mapping) < len(pairs) or bytes in map(type, mapping):
        counts = Counter(key for key, _ in pairs)
        key = next(key for key, count in counts.items() if count > 1 or type(key) is not str)
        raise ValueError(f"the key {key!r:.40} is repeated or not a string")
    return mapping
