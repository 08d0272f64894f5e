"""The `.dji` image: the uncompressed tables of an archive, which the native library maps into memory.

Each record consists of little-endian int64 fields. A field that names an array or a string holds its offset
in bytes from the start of the image, or 0 if it is absent. docs/reference/formats/dji.md specifies the file.
"""

import hashlib
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_formats.errors import InputError

MAGIC = b"\x89DJI\r\n\x1a\n"
VERSION = 1
ALIGNMENT = 64
ROOT_OFFSET = ALIGNMENT
CURVATURE_COUNT = 4  # states from the one below a temperature interval to the one above it


class ImageHeader(NamedTuple):
    """The start of the file. Its layout is the same in every version."""

    magic: int
    version: int
    byte_count: int
    checksum: int  # CRC-32 of all bytes after this field


HEADER_BYTES = 8 * len(ImageHeader._fields)


class ImageRoot(NamedTuple):
    """The record at ROOT_OFFSET."""

    group_count: int
    order: int  # the highest Legendre order of any entry
    edges: int  # float64 [group + 1], optional
    source_digest: int  # string
    entry_count: int
    entries: int  # ImageEntry [entry]
    sorted_entries: int  # int64 [entry]: indices in the byte order of the names
    reaction_count: int
    reaction_names: int  # string [reaction]; the first is "total"
    curve_row_count: int
    curve_sigma_zeros: int  # float64 [row]
    curves: int  # float64 [row, group]
    network_count: int
    networks: int  # ImageNetwork [network]


class ImageEntry(NamedTuple):
    """A nuclide or a macroscopic material."""

    name: int  # string
    order: int
    is_fissile: int
    column_count: int  # of its self-shielding tables; 0 without them
    temperature_count: int
    temperatures: int  # float64 [temperature]
    curvatures: int  # float64 [temperature - 1, CURVATURE_COUNT]
    axis_count: int  # besides temperature
    axes: int  # ImageAxis [axis]
    states: int  # ImageState [each axis, ..., max(1, temperature)]
    refusals: int  # optional string [is the order stated, order of the material]


class ImageAxis(NamedTuple):
    """A state axis other than temperature."""

    name: int  # string
    value_count: int
    values: int  # float64 [value], ascending


class ImageState(NamedTuple):
    """One entry at one point of its grid."""

    directories: int  # term directory [root order + 2]: each scattering moment, then fission
    curve_row: int  # its first row in the root's curves
    vectors: int  # ImageVector [reaction]
    band_rates: int  # optional program [2]: scattering and fission
    check_tables: int  # [2], each float32 [window + 1, group] if that matrix has a network
    transfer_errors: int  # float64 [2, group], optional: the removal, and its error divided by the limit


class ImageVector(NamedTuple):
    """A cross section by incoming group."""

    row_count: int  # 0 if it is unknown, 1 if it is independent of sigma-zero, else the entry's column count
    values: int  # float64 [row, group]


class ImageNetwork(NamedTuple):
    """A network, packed for the forward pass."""

    matrix: int  # 0 for scattering, 1 for fission
    entry_count: int
    entries: int  # int64 [entry]: the index of each entry that it covers, or -1 if that is not in the image
    label_count: int
    step_count: int
    steps: int  # int64 [step, 6]
    weight_count: int
    weights: int  # float64 [weight]
    input_start: int
    label_start: int
    scratch_count: int
    scales: int  # float64 [3, group]: the flux scale, its inverse, and the source scale
    transform: int
    output_range: int  # float64 [2]
    band_count: int
    bands: int  # int64 [band + 1]
    window_count: int
    windows: int  # int64 [window + 1]


class ImageBuilder:
    """Assembles an image in memory. Equal arrays are stored once."""

    def __init__(self) -> None:
        self._content = bytearray(ROOT_OFFSET)
        self._offsets: dict[bytes, int] = {}
        self.reserve_bytes(8 * len(ImageRoot._fields))

    def reserve_bytes(self, byte_count: int) -> int:
        """Append `byte_count` zeros and padding, and return their offset."""
        offset = len(self._content)
        self._content += bytes(byte_count + -byte_count % ALIGNMENT)
        return offset

    def write_bytes(self, offset: int, data: bytes) -> None:
        """Overwrite reserved bytes from `offset`."""
        self._content[offset : offset + len(data)] = data

    def add_bytes(self, data: bytes) -> int:
        """Store `data`, and return its offset."""
        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self.reserve_bytes(len(data))
            self.write_bytes(self._offsets[digest], data)
        return self._offsets[digest]

    def add_floats(self, values: Sequence | np.ndarray) -> int:
        """Store `values` as float64 in C order, and return their offset."""
        return self.add_bytes(np.asarray(values, "<f8").tobytes())

    def add_integers(self, values: Sequence | np.ndarray) -> int:
        """Store integers or records as int64 in C order, and return their offset."""
        return self.add_bytes(np.asarray(values, "<i8").tobytes())

    def add_string(self, text: str) -> int:
        """Store `text` as NUL-terminated UTF-8, and return its offset."""
        if "\0" in text:
            raise InputError(f"{text!r:.80} contains a NUL character, which a C string cannot hold")
        return self.add_bytes(text.encode() + b"\0")

    def finish_image(self, root: ImageRoot) -> bytearray:
        """Write `root` and the header, and return the contents of the file."""
        self.write_bytes(ROOT_OFFSET, np.array(root, "<i8").tobytes())
        self.reserve_bytes(ALIGNMENT)  # terminates a string at any offset
        checksum = zlib.crc32(memoryview(self._content)[HEADER_BYTES:])
        self.write_bytes(0, MAGIC + np.array([VERSION, len(self._content), checksum], "<i8").tobytes())
        return self._content
