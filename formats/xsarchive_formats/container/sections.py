"""The layout of a .djx file: a preamble, a msgpack header, then compressed, checksummed arrays.

docs/reference/formats/djx.md is the specification.
"""

import hashlib
import math
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgpack
import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.container import filters
from xsarchive_formats.container.features import FEATURES
from xsarchive_formats.container.header import (
    DTYPE_WIDTHS,
    ArrayRecord,
    compress_header,
    decompress_header,
    parse_array_records,
    parse_count,
    parse_tree,
    require_type,
)
from xsarchive_formats.errors import DamagedArchiveError, InputError
from xsarchive_formats.support.atomic_write import OutputKind, PathLike, open_atomic_path, read_file_prefix
from xsarchive_formats.support.pinned_file import PinnedFile

MAGIC = b"\x89DJX\r\n\x1a\n"
ARCHIVE_KIND = OutputKind("a .djx archive", lambda path: read_file_prefix(path, len(MAGIC)) == MAGIC)
VERSION = (2, 0)
_PREAMBLE = struct.Struct("<8sHHI")  # magic, major, minor, header length
_CHECKSUM = struct.Struct("<I")
_EMPTY_DIRECTORY = msgpack.packb({})
_HASH_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class Section:
    """Named arrays to store together. An array's name is `component/rest` or just `component`."""

    kind: str
    name: str
    arrays: Mapping[str, np.ndarray]
    meta: Mapping[str, Any] = field(default_factory=dict)
    # Loaded size of each component in bytes, if it differs from the size of its arrays.
    memory: Mapping[str, int] = field(default_factory=dict)
    requires: tuple[str, ...] = ()  # the format features that a reader needs; see features.py


@dataclass(frozen=True, eq=False)
class StoredSection:
    """A section of an open file, whose arrays are read on demand."""

    kind: str
    name: str
    meta: Mapping[str, Any]
    memory: Mapping[str, int]
    requires: tuple[str, ...]
    directory: bytes  # the array records, as msgpack
    offset: int  # of the first array, in bytes from the start of the file
    stored_bytes: int
    content: PinnedFile | bytes

    @cached_property
    def records(self) -> Mapping[str, ArrayRecord]:
        """The record of each array. It is parsed on first use, so that a large archive opens quickly."""
        if self.directory == _EMPTY_DIRECTORY and not self.stored_bytes:
            return {}
        try:
            records = parse_array_records(parse_tree(self.directory), self.offset)
        except (ValueError, TypeError) as error:
            raise self.make_damage_error(f"its array directory is malformed: {error!r}") from error
        if sum(record.stored_bytes for record in records.values()) != self.stored_bytes:
            raise self.make_damage_error(f"its arrays do not occupy its {self.stored_bytes:,} bytes")
        return records

    def __contains__(self, key: str) -> bool:
        return key in self.records

    def make_damage_error(self, reason: str) -> DamagedArchiveError:
        """Build an error that names the file, this section and `reason`."""
        if isinstance(self.content, PinnedFile):
            self.content.check_unchanged()  # a modified file is not a damaged one
        return DamagedArchiveError(
            f"{_describe_content(self.content)} is damaged: {self.kind} {self.name!r}: {reason}"
        )

    def read_array(
        self, key: str, shape: tuple[int | None, ...] | None = None, max_size: int = 0
    ) -> np.ndarray:
        """Read and decode an array. Its size is validated before any memory is allocated.

        Parameters
        ----------
        key : str
            The array name.
        shape : tuple of int or None, optional
            The expected shape. None matches any length along that axis.
        max_size : int
            Maximum element count. It applies only if `shape` is not fully specified.

        Raises
        ------
        DamagedArchiveError
            If the array is missing, has an unexpected shape, is corrupt or is not finite.
        """
        if key not in self.records:
            raise self.make_damage_error(f"array {key} is missing")
        record = self.records[key]
        if shape is not None and (
            len(shape) != len(record.shape)
            or any(
                expected not in (None, length) for expected, length in zip(shape, record.shape, strict=True)
            )
        ):
            raise self.make_damage_error(f"array {key} has shape {record.shape}, expected {shape}")
        if (shape is None or None in shape) and math.prod(record.shape) > max_size:
            raise self.make_damage_error(
                f"array {key} has shape {record.shape}, expected at most {max_size:,} values"
            )
        stored = self.read_bytes(key)
        try:
            array = filters.decompress_array(stored, record.filter, record.dtype, record.shape, record.nbytes)
        except ValueError as error:
            raise self.make_damage_error(f"array {key} does not decode: {error}") from error
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise self.make_damage_error(f"array {key} is not finite")
        return array

    def read_bytes(self, key: str) -> bytes:
        """Read the stored bytes of the array `key` and verify their checksum."""
        record = self.records[key]
        stored = _read_range(self.content, record.offset, record.stored_bytes)
        if len(stored) != record.stored_bytes or zlib.crc32(stored) != record.checksum:
            raise self.make_damage_error(f"array {key} fails its checksum")
        return stored

    def copy_packed(self, name: str) -> "PackedSection":
        """Return this section under a new `name`, with its stored bytes verified and unchanged."""
        section = Section(self.kind, name, {}, self.meta, self.memory, self.requires)
        return _build_packed_section(section, self.directory, b"".join(map(self.read_bytes, self.records)))


class Container(NamedTuple):
    """The parsed header of a file."""

    version: tuple[int, int]
    meta: Mapping[str, Any]
    sections: tuple[StoredSection, ...]
    header_bytes: int
    file_bytes: int

    def compute_sha256(self) -> str:
        """Return the hexadecimal SHA-256 digest of the file, which must have at least one section."""
        digest = hashlib.sha256()
        for offset in range(0, self.file_bytes, _HASH_CHUNK_BYTES):
            digest.update(_read_range(self.sections[0].content, offset, _HASH_CHUNK_BYTES))
        return digest.hexdigest()


class PackedSection(NamedTuple):
    """A serialised section: its header description and its compressed arrays."""

    description: Mapping[str, Any]
    payload: bytes

    @property
    def file_bytes(self) -> int:
        return len(msgpack.packb(self.description)) + len(self.payload)


def pack_section(section: Section) -> PackedSection:
    """Compress the arrays of `section`, and build its header description."""
    limits.check_limit(
        f"the number of arrays of {section.kind} {section.name!r}",
        len(section.arrays),
        limits.MAX_HEADER_LIST_ITEMS,
    )
    records, payload = {}, []
    for key, array in section.arrays.items():
        dtype = array.dtype.str[1:]
        if dtype not in DTYPE_WIDTHS:
            raise InputError(f"an archive cannot store an array of type {array.dtype}")
        filter_name, stored = filters.compress_array(array)
        records[key] = [dtype, array.shape, filter_name, len(stored), zlib.crc32(stored)]
        payload.append(stored)
    return _build_packed_section(section, msgpack.packb(records), b"".join(payload))


def _build_packed_section(section: Section, directory: bytes, payload: bytes) -> PackedSection:
    description = {
        "kind": section.kind,
        "name": section.name,
        "meta": dict(section.meta),
        "memory": dict(section.memory),
        **({"requires": list(section.requires)} if section.requires else {}),
        "bytes": len(payload),
        "arrays": directory,
    }
    return PackedSection(description, payload)


def write_container(
    path: PathLike, meta: Mapping[str, Any], sections: Iterable[Section | PackedSection]
) -> None:
    """Write a container atomically, with one section in memory at a time.

    Parameters
    ----------
    path : path-like
    meta : mapping
        File-level metadata, serialisable by msgpack with string keys. It is read after `sections`.
    sections : iterable of Section or PackedSection
    """
    with (
        open_atomic_path(path) as temporary_path,
        tempfile.TemporaryFile(dir=temporary_path.parent) as payload,
    ):
        table = []
        for section in sections:
            packed = pack_section(section) if isinstance(section, Section) else section
            table.append(packed.description)
            payload.write(packed.payload)
        requires = sorted({feature for item in table for feature in item.get("requires", ())})
        header = msgpack.packb({"requires": requires, "meta": dict(meta), "sections": table})
        limits.check_limit("the header's size in bytes", len(header), limits.MAX_HEADER_BYTES)
        try:
            parse_tree(header)
        except ValueError as error:
            raise InputError(f"the archive's header could not be read back: {error}") from error
        header = compress_header(header)
        prefix = _PREAMBLE.pack(MAGIC, *VERSION, len(header)) + header
        payload.seek(0)
        with temporary_path.open("wb") as file:
            file.write(prefix + _CHECKSUM.pack(zlib.crc32(prefix)))
            shutil.copyfileobj(payload, file)


def read_container(content: PathLike | bytes) -> Container:
    """Read and validate the header of a container, without reading any array.

    Parameters
    ----------
    content : path-like or bytes
        The file's path or its contents. The file stays open, so that later reads are of the same version.

    Returns
    -------
    Container
    """
    content = content if isinstance(content, bytes | PinnedFile) else PinnedFile(content)
    label = _describe_content(content)
    file_bytes = len(content) if isinstance(content, bytes) else content.size
    preamble = _read_range(content, 0, _PREAMBLE.size)
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(MAGIC):
        raise DamagedArchiveError(f"{label} is not a .djx archive: it does not begin with the type tag")
    _, major, minor, length = _PREAMBLE.unpack(preamble)
    if not 1 <= major <= VERSION[0]:
        raise InputError(
            f"{label} has format version {major}.{minor}; this release reads 1.x to {VERSION[0]}.x"
        )
    limits.check_limit(f"{label}: the header's size in bytes", length, limits.MAX_HEADER_BYTES)
    header_and_checksum = _read_range(content, _PREAMBLE.size, length + _CHECKSUM.size)
    header = header_and_checksum[:length]
    if header_and_checksum[length:] != _CHECKSUM.pack(zlib.crc32(preamble + header)):
        raise DamagedArchiveError(f"{label} is damaged: the header fails its checksum")
    header_bytes = offset = len(preamble) + len(header_and_checksum)
    try:
        tree = parse_tree(header if major == 1 else decompress_header(header))
        # An unknown feature may change the layout of sections, so this check precedes their parsing.
        _check_features(label, _parse_features(require_type(tree, dict)))
        meta = require_type(tree["meta"], dict)
        sections = []
        for item in require_type(tree["sections"], list):
            if major == 1:
                records = parse_array_records(item["arrays"], offset).values()
                item["bytes"] = sum(record.stored_bytes for record in records)
                item["arrays"] = msgpack.packb(item["arrays"])
            sections.append(_parse_section(require_type(item, dict), offset, content))
            offset += sections[-1].stored_bytes
        _check_features(label, [feature for section in sections for feature in section.requires])
    except InputError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedArchiveError(f"{label} is damaged: its header is malformed: {error!r}") from error
    if offset != file_bytes:
        raise DamagedArchiveError(f"{label} is damaged: it has {file_bytes:,} bytes, expected {offset:,}")
    return Container((major, minor), meta, tuple(sections), header_bytes, file_bytes)


def _describe_content(content: PinnedFile | bytes) -> str:
    return "the archive" if isinstance(content, bytes) else str(content)


def _read_range(content: PinnedFile | bytes, offset: int, size: int) -> bytes:
    if isinstance(content, bytes):
        return content[offset : offset + size]
    return content.read_range(offset, size)


def _parse_features(description: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(require_type(name, str) for name in require_type(description.get("requires", []), list))


def _check_features(label: str, requires: Iterable[str]) -> None:
    if unknown := sorted(set(requires) - FEATURES):
        raise InputError(
            f"{label} requires the format feature {unknown[0]!r}, which this release lacks: upgrade xsarchive"
        )


def _parse_section(item: Mapping[str, Any], offset: int, content: PinnedFile | bytes) -> StoredSection:
    for size in require_type(item["memory"], dict).values():
        parse_count(size)
    return StoredSection(
        require_type(item["kind"], str),
        require_type(item["name"], str),
        require_type(item["meta"], dict),
        item["memory"],
        _parse_features(item),
        require_type(item["arrays"], bytes),
        offset,
        parse_count(item["bytes"]),
        content,
    )


def store_in_memory(section: Section) -> StoredSection:
    """Pack `section`, and return it in the form that the decoders read."""
    description, payload = pack_section(section)
    return StoredSection(
        section.kind, section.name, section.meta, {}, (), description["arrays"], 0, len(payload), payload
    )
