"""Writing a library's entries into a .djx archive."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import msgpack
import numpy as np

from xsarchive_formats.archive.reader import Archive, StoredEntryReader
from xsarchive_formats.codecs import lossless, lossless_tables, packed_extras
from xsarchive_formats.codecs.shared import sections as shared_sections
from xsarchive_formats.codecs.vectors import encode_vectors
from xsarchive_formats.container.sections import (
    PackedSection,
    Section,
    StoredSection,
    pack_section,
    write_container,
)
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.data.matrix_errors import FLOAT32_ROUNDING
from xsarchive_formats.data.record import EntryRecord
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.formatting import Progress

_LOGGER = logging.getLogger("xsarchive")
_AXES_FEATURE = "state-axes"


@dataclass(frozen=True)
class EncodedEntry:
    """The encoded matrices of one entry, at all its states.

    The writer stores the self-shielding tables exactly unless there is a component "shielding", and the
    totals and extras unless there is a component "vectors".
    """

    codec: str
    arrays: Mapping[str, np.ndarray]
    memory: Mapping[str, int]  # bytes of each component once loaded
    meta: Mapping[str, Any] = field(default_factory=dict)
    requires: tuple[str, ...] = ()  # format features; see container/features.py
    vector_error_bound: float = 0.0  # relative, if vectors are approximated beyond float32 rounding
    tolerance: float | None = None  # the entry's own bound, which overrides the writer's


class SharedEntries(NamedTuple):
    """Entries that were encoded together, by name, and the shared sections that they refer to."""

    entries: dict[str, PackedSection]
    sections: list[PackedSection]


Encoder = Callable[[EntryInfo, Sequence[CrossSections]], EncodedEntry]


def encode_lossless(info: EntryInfo, states: Sequence[CrossSections]) -> EncodedEntry:
    """Encode `states`, ordered by state index, with the lossless codec. This is the default `Encoder`."""
    return EncodedEntry("lossless", *lossless.encode_entry(states))


def write_archive(
    path: PathLike,
    library: Library,
    model: str = "lossless",
    encode: Encoder = encode_lossless,
    provenance: Mapping[str, Any] | None = None,
    sections: Iterable[Section] = (),
    tolerance: float = 0.0,
    *,
    mapper: Callable[[Callable[[Entry], PackedSection], Iterable[Entry]], Iterable[PackedSection]] = map,
    progress: Progress | None = None,
    keep_stored: bool = False,
    keep_lossless: bool = False,
    share: Callable[[Sequence[Entry]], SharedEntries] | None = None,
) -> None:
    """Write an archive atomically, with one entry in memory at a time.

    An entry of another archive is copied byte for byte unless a change of model or a looser `tolerance`
    requires it to be encoded again.

    Parameters
    ----------
    path : path-like
    library : Library
    model : str
        The model name to record in the header.
    encode : Encoder
        Encodes the matrices of each entry.
    provenance : mapping, optional
        Additional provenance fields.
    sections : iterable of Section
        Additional sections, written after the entries.
    tolerance : float
        The relative bound that `encode` meets. If positive, per-group vectors may be rounded to float32.
    mapper : callable
        Equivalent of `map` that encodes the entries, possibly in other processes.
    progress : callable, optional
        Called as `progress(stage, done, total)`.
    keep_stored : bool
        Whether to copy bounded entries that were encoded with a tighter tolerance too.
    keep_lossless : bool
        Whether to copy lossless entries into a bounded archive too.
    share : callable, optional
        Receives the entries that are not copied, and encodes those that it can. `encode` gets the others.
    """
    entries = [library.get_entry(name) for name in library.entries]
    origins = [*library.origins, *(o._asdict() for entry in entries for o in entry.info.record.sources)]
    records: list[dict[str, Any]] = []
    record_indices: dict[bytes, int] = {}
    meta = {
        "model": model,
        "groups": library.groups,
        "provenance": {
            "creator": f"xsarchive {version('xsarchive')}",
            "sources": list({origin.get("sha256"): dict(origin) for origin in origins}.values()),
            **(provenance or {}),
        },
        "records": records,
    }

    def index_record(packed: PackedSection) -> PackedSection:
        """Replace the record in `packed` with its index in `records`."""
        record = packed.description["meta"]["record"]
        index = record_indices.setdefault(msgpack.packb(record), len(records))
        if index == len(records):
            records.append(record)
        return _update_meta(packed, record=index)

    def iterate_sections() -> Iterator[Section | PackedSection]:
        if library.edges is not None:
            yield Section("groups", "", {"edges": lossless.downcast_to_float32(library.edges)})
        readers = [
            _find_copyable_reader(entry, model, tolerance, keep_stored, keep_lossless) for entry in entries
        ]
        pending = [entry for entry, reader in zip(entries, readers, strict=True) if not reader]
        shared = share(pending) if share else SharedEntries({}, [])
        copied_sections, changes = _copy_shared_sections(filter(None, readers))
        pack = partial(pack_entry, group_count=library.groups, encode=encode, tolerance=tolerance)
        encoded = iter(mapper(pack, [entry for entry in pending if entry.info.name not in shared.entries]))
        for done, (entry, reader) in enumerate(zip(entries, readers, strict=True)):
            if progress:
                progress("encoding entries", done, len(entries))
            _LOGGER.debug("%s entry %s", "Encoding" if reader is None else "Copying", entry.info.name)
            if reader is None:
                yield index_record(shared.entries.get(entry.info.name) or next(encoded))
            else:
                yield index_record(_update_meta(_copy_entry(entry.info, reader), **changes.get(reader, {})))
        if progress:
            progress("encoding entries", len(entries), len(entries))
        yield from {item.description["name"]: item for item in (*copied_sections, *shared.sections)}.values()
        yield from sections

    write_container(path, meta, iterate_sections())


def pack_entry(entry: Entry, group_count: int, encode: Encoder, tolerance: float) -> PackedSection:
    """Read, encode and compress one entry, and compound the error bounds of its record.

    Parameters
    ----------
    entry : Entry
    group_count : int
    encode : Encoder
    tolerance : float
        The relative bound that `encode` meets.
    """
    info = entry.info
    states = [entry.read(state) for state in range(info.state_count)]
    for state in states:
        state.check_consistency(info, group_count)
    encoded = encode(info, states)
    tolerance = tolerance if encoded.tolerance is None else encoded.tolerance
    vector_error_bound = max(encoded.vector_error_bound, FLOAT32_ROUNDING if tolerance else 0.0)
    record = info.record.add_errors(tolerance, vector_error_bound)
    candidates = [pack_section(_build_entry_section(info, states, encoded, tolerance > 0))]
    if encoded.codec == "bounded":
        # The lossless encoding is smaller for very small or very noisy entries.
        exact = encode_lossless(info, states)
        candidates.append(pack_section(_build_entry_section(info, states, exact, rounded=False)))
    return _attach_record(min(candidates, key=lambda section: section.file_bytes), record, tolerance)


def pack_shared_entry(
    info: EntryInfo, group_count: int, encoded: EncodedEntry, nonzero_count: int, tolerance: float
) -> PackedSection:
    """Return the section of an entry whose codec stores its vectors too, with the help of shared sections.

    Parameters
    ----------
    info : EntryInfo
    group_count : int
    encoded : EncodedEntry
    nonzero_count : int
        The sum of `count_nonzeros` over its states.
    tolerance : float
        The relative bound that `encoded` meets.
    """
    meta = _describe_entry(info, group_count, encoded.codec, nonzero_count) | dict(encoded.meta)
    requires = (shared_sections.FEATURE, *[_AXES_FEATURE] * bool(info.axes))
    packed = pack_section(Section("entry", info.name, encoded.arrays, meta, encoded.memory, requires))
    return _attach_record(packed, info.record.add_errors(tolerance, FLOAT32_ROUNDING), tolerance)


def _copy_shared_sections(
    readers: Iterable[StoredEntryReader],
) -> tuple[list[PackedSection], dict[StoredEntryReader, Mapping[str, Any]]]:
    """Return the shared sections that the entries of `readers` need, and the changes to their metadata."""
    users: dict[Archive, list[StoredSection]] = {}
    for reader in readers:
        section = reader.archive.get_entry_section(reader.name)
        if section.meta["codec"] in shared_sections.SHARED_CODECS:
            users.setdefault(reader.archive, []).append(section)
    sections, changes = [], dict[StoredEntryReader, Mapping[str, Any]]()
    for archive, entry_sections in users.items():
        copies, changes_by_name = archive.shared_sections.copy_sections(entry_sections)
        sections += copies
        changes |= {StoredEntryReader(archive, name): meta for name, meta in changes_by_name.items()}
    return sections, changes


def _find_copyable_reader(
    entry: Entry, model: str, tolerance: float, keep_stored: bool, keep_lossless: bool
) -> StoredEntryReader | None:
    """Return the reader of `entry` if encoding its stored section again would gain nothing."""
    reader = entry.read
    if not isinstance(reader, StoredEntryReader):
        return None
    stored_info = reader.archive.entries[reader.name]
    if replace(stored_info, name=entry.info.name) != entry.info:
        return None
    stored_tolerance = reader.archive.get_encoding_tolerance(reader.name)
    if model == "bounded" and stored_tolerance > 0:
        return reader if keep_stored or tolerance <= stored_tolerance else None
    return reader if (model == "lossless" or keep_lossless) and stored_tolerance == 0 else None


def _copy_entry(info: EntryInfo, reader: StoredEntryReader) -> PackedSection:
    packed = reader.archive.get_entry_section(reader.name).copy_packed(info.name)
    return _attach_record(packed, info.record, reader.archive.get_encoding_tolerance(reader.name))


def _attach_record(packed: PackedSection, record: EntryRecord, tolerance: float) -> PackedSection:
    return _update_meta(packed, tolerance=float(tolerance), record=record.to_dict())


def _update_meta(packed: PackedSection, **changes: Any) -> PackedSection:
    return packed._replace(description={**packed.description, "meta": packed.description["meta"] | changes})


def _build_entry_section(
    info: EntryInfo, states: Sequence[CrossSections], encoded: EncodedEntry, rounded: bool
) -> Section:
    arrays, vector_meta, memory = (
        ({}, {}, {}) if "vectors" in encoded.memory else encode_vectors(states, rounded)
    )
    requires = [
        *encoded.requires,
        *[packed_extras.FEATURE] * ("packed_extras" in {**vector_meta, **encoded.meta}),
    ]
    if info.axes:
        requires.append(_AXES_FEATURE)
    if info.sigma_zeros:
        requires.append(lossless_tables.FEATURE)
        if "shielding" not in encoded.memory:
            table_arrays, memory["shielding"] = lossless_tables.encode_tables(states)
            arrays |= table_arrays
    meta = _describe_entry(info, len(states[0].total), encoded.codec, sum(map(count_nonzeros, states)))
    meta |= vector_meta | dict(encoded.meta)
    return Section(
        "entry", info.name, arrays | dict(encoded.arrays), meta, {**memory, **encoded.memory}, tuple(requires)
    )


def _describe_entry(info: EntryInfo, group_count: int, codec: str, nonzero_count: int) -> dict[str, Any]:
    matrix_count = info.state_count * (info.order + 1 + info.fissile) * max(1, len(info.sigma_zeros))
    return {
        "temperatures": list(info.temperatures),
        **({"sigma_zeros": list(info.sigma_zeros)} if info.sigma_zeros else {}),
        **(
            {"axes": [{"name": name, "values": list(values)} for name, values in info.axes]}
            if info.axes
            else {}
        ),
        "order": info.order,
        "fissile": info.fissile,
        "codec": codec,
        "dense_bytes": 8 * matrix_count * group_count**2,
        "nonzero_bytes": 8 * nonzero_count,
    }


def count_nonzeros(state: CrossSections) -> int:
    """Count the non-zero matrix elements of all sigma-zero columns."""
    columns = map(state.select_column, range(state.shielding.column_count if state.shielding else 1))
    arrays = (array for column in columns for array in (column.scatter, column.nu_fission, column.chi))
    return sum(int(np.count_nonzero(array)) for array in arrays if array is not None)
