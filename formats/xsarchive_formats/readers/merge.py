"""Reading of library files: format detection, entry selection, renaming and merging."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.archive.reader import Archive, StoredEntryReader
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.data.record import EntryRecord, Origin
from xsarchive_formats.data.source import check_group_structure, describe_group_mismatch
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers import gendf, isotxs, isoxml, matxs, npz, openmc, opensn, serpent
from xsarchive_formats.readers.contents import ImportLog, LibraryContents, PendingEntry
from xsarchive_formats.readers.directories import expand_library_directories
from xsarchive_formats.readers.files import LibraryFile, check_size
from xsarchive_formats.readers.options import ReadOptions
from xsarchive_formats.readers.recognition import detect_format
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.formatting import format_names, to_builtin
from xsarchive_formats.support.validation import check_entry_names, prefix_errors

_LOGGER = logging.getLogger("xsarchive")


def _read_archive(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    archive = Archive(file.decompressed or file.pinned)
    library = archive.library()

    def get_entry(name: str, log: ImportLog) -> Entry:
        entry = library.get_entry(name)
        check_size(library.groups, entry.info.order + 1, entry.info.state_count)
        return entry

    records = {name: info.record for name, info in library.entries.items()}
    materials = [PendingEntry(name, partial(get_entry, name)) for name in library.entries]
    return LibraryContents(library.groups, library.edges, materials, records=records)


_READERS: Mapping[str, Callable[[LibraryFile, ReadOptions], LibraryContents]] = {
    "openmc": openmc.read_openmc,
    "opensn": opensn.read_opensn,
    "isotxs": isotxs.read_isotxs_binary,
    "isotxs-text": isotxs.read_isotxs_text,
    "gendf": gendf.read_gendf,
    "matxs": matxs.read_matxs,
    "isoxml": isoxml.read_isoxml,
    "serpent-results": serpent.read_results,
    "serpent-branches": serpent.read_branches,
    "npz": npz.read_npz,
    "djx": _read_archive,
}


class LocatedEntry(NamedTuple):
    """An entry of a file, before it is selected and validated."""

    path: PathLike
    file_name: str
    material: PendingEntry
    record: EntryRecord  # before the notes and defects of the entry itself are added

    def get_qualified_names(self) -> list[str]:
        """Return the names that `select` and `rename` accept for this entry, the most specific first."""
        name = self.material.name
        return [f"{self.path}:{name}", f"{self.file_name}:{name}", name]


class LocatedFile(NamedTuple):
    """The group structure and the entries of one file."""

    path: PathLike
    origin: Origin
    group_count: int
    edges: np.ndarray | None
    entries: list[LocatedEntry]


def read_library(path: PathLike, **options: Any) -> Library:
    """Read one library file, or expand a lossless or bounded archive.

    Parameters
    ----------
    path : PathLike
        The file, in any supported format and optionally gzip-compressed.
    **options : Any
        The keyword arguments of `read_libraries`.

    Returns
    -------
    Library
        The entries. `notes` lists the choices made and the data discarded.
    """
    return read_libraries([path], **options)


def read_libraries(
    paths: Iterable[PathLike],
    *,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    replace: bool = False,
    rename: Mapping[str, str] | None = None,
    accept_defects: Sequence[str] = (),
    **options: Any,
) -> Library:
    """Read and merge library files that have the same group structure.

    Parameters
    ----------
    paths : Iterable[PathLike]
        The files, in any supported formats and optionally gzip-compressed, or directories of them.
    select : Sequence[str]
        The entries to keep, as NAME or FILE:NAME. By default, all.
    exclude : Sequence[str]
        The entries to omit, as NAME or FILE:NAME.
    replace : bool
        Whether an entry replaces that of the same name in an earlier file. Otherwise they are an error.
    rename : Mapping[str, str] | None
        New entry names, keyed by NAME or FILE:NAME.
    accept_defects : Sequence[str]
        Codes of the defects that are reported as notes instead of stopping a solve.
    **options : Any
        The fields of `ReadOptions`, such as `sigma_zero` (barns) and `thermal`.

    Returns
    -------
    Library
        The entries in file order. `notes` lists the choices made and the data discarded.

    Raises
    ------
    InputError
        If a file is invalid, the group structures differ, or an option applies to no entry.
    """
    read_options = ReadOptions(**options)
    files: list[LocatedFile] = []
    located: list[LocatedEntry] = []
    for path in expand_library_directories(paths):
        files.append(locate_entries(path, read_options))
        located += files[-1].entries
        limits.check_limit("the number of entries", len(located), limits.MAX_ENTRIES)
    group_count, edges = get_common_group_structure(files)
    located = _exclude_entries(located, _as_names(exclude))
    selected = _select_entries(located, _as_names(select), rename or {}, replace)
    logs = {name: ImportLog() for name in selected}
    entries = [prepare_entry(name, item, logs[name]) for name, item in selected.items()]
    _check_options_applied(read_options, logs.values())
    entries = _accept_defects(entries, _as_names(accept_defects))
    entries_by_path: dict[PathLike, list[Entry]] = {}
    for item, entry in zip(selected.values(), entries, strict=True):
        entries_by_path.setdefault(item.path, []).append(entry)
    used_files = [file for file in files if file.path in entries_by_path]
    noted_entries: dict[str, Entry] = {}
    for file in used_files:
        file_entries = entries_by_path[file.path]
        notes = _check_legendre_factor(file, Library(group_count, edges, file_entries))
        if len(files) > 1 and file.edges is None and file.origin.format != "djx":
            notes.append("not every file has group edges, so only their numbers of groups could be compared")
        noted = Library(group_count, edges, file_entries, notes=notes)
        noted_entries |= {name: noted.get_entry(name) for name in noted.entries}
    origins = [file.origin._asdict() for file in used_files]
    absolute_paths = [Path(file.path).absolute() for file in files]
    return Library(
        group_count, edges, map(noted_entries.__getitem__, selected), origins, paths=absolute_paths
    )


def _as_names(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def locate_entries(path: PathLike, options: ReadOptions) -> LocatedFile:
    """Detect the format of the file `path`, and list its entries as read with `options`."""
    with prefix_errors(path):
        file = LibraryFile.from_path(path)
        format_name = detect_format(file)
        contents = _deduplicate_names(_READERS[format_name](file, options))
        check_group_structure(contents.group_count, contents.edges)
        origin = Origin(file.path.name, format_name, file.compute_sha256())
    new_record = EntryRecord((origin,), reader_options=_get_changed_options(options))
    file_notes = [f"{origin.name}: {note}" for note in contents.notes]
    entries = []
    for material in contents.materials:
        record = contents.records.get(material.name, new_record)
        if format_name != "djx" and record is not new_record:  # an export
            options_used = {**record.reader_options, **new_record.reader_options}
            record = replace(record, sources=record.sources or (origin,), reader_options=options_used)
        if file_notes:
            record = replace(record, source_notes=_append_distinct(record.source_notes, file_notes))
        entries.append(LocatedEntry(path, origin.name, material, record))
    return LocatedFile(path, origin, contents.group_count, contents.edges, entries)


def _get_changed_options(options: ReadOptions) -> dict[str, Any]:
    """Return the options that differ from their defaults, as built-in types."""
    values = {item.name: getattr(options, item.name) for item in fields(options)}
    return to_builtin(
        {name: value for name, value in values.items() if value != getattr(ReadOptions(), name)}
    )


def _append_distinct(items: Iterable[Any], new_items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys((*items, *new_items)))


def prepare_entry(name: str, item: LocatedEntry, log: ImportLog) -> Entry:
    """Validate a selected entry, and give it its final `name` and its record."""
    label, record = f"{item.path}: {item.material.name}", item.record
    with prefix_errors(label):
        info, read_state = item.material.prepare_entry(log)
    source_entry = record.source_entry or item.material.name
    record = replace(
        record,
        source_entry=None if source_entry == name else source_entry,
        notes=_append_distinct(record.notes, log.notes),
        defects=_append_distinct(record.defects, log.defects),
    )
    if not isinstance(read_state, StoredEntryReader):
        read_state = partial(_read_with_error_prefix, label, read_state)
    return Entry(replace(info, name=name, record=record), read_state)


def _accept_defects(entries: list[Entry], codes: Sequence[str]) -> list[Entry]:
    for code in codes:
        if not any(entry.info.record.has_defect(code) for entry in entries):
            raise InputError(f"no entry has the defect {code!r}")

    def accept_in_record(record: EntryRecord) -> EntryRecord:
        accepted = _append_distinct(record.reader_options.get("accept_defects", ()), codes)
        options = {**record.reader_options, "accept_defects": list(accepted)}
        return replace(record.accept_defects(codes), reader_options=options)

    return [
        Entry(replace(info, record=accept_in_record(info.record)), read)
        if any(map(info.record.has_defect, codes))
        else Entry(info, read)
        for info, read in entries
    ]


def _read_with_error_prefix(
    label: str, read_state: Callable[[int], CrossSections], state_index: int
) -> CrossSections:
    with prefix_errors(label):
        return read_state(state_index)


def _deduplicate_names(contents: LibraryContents) -> LibraryContents:
    """Append _2, _3 and so on to the second and later occurrences of a name in one file."""
    used_names = {material.name for material in contents.materials}
    use_counts: Counter[str] = Counter()
    materials, renamed = [], []
    for name, prepare_entry in contents.materials:
        use_counts[name] += 1
        unique_name = name
        if use_counts[name] > 1:
            while (unique_name := f"{name}_{use_counts[name]}") in used_names:
                use_counts[name] += 1
            used_names.add(unique_name)
            renamed.append(unique_name)
        materials.append(PendingEntry(unique_name, prepare_entry))
    notes = [f"duplicate names are renamed, in file order, to {format_names(renamed)}"] * bool(renamed)
    return contents._replace(materials=materials, notes=[*contents.notes, *notes])


def get_common_group_structure(files: list[LocatedFile]) -> tuple[int, np.ndarray | None]:
    """Return the group count and edges that `files` share."""
    if not files:
        raise InputError("no library file is given")
    first = next((file for file in files if file.edges is not None), files[0])
    for other in files:
        if difference := describe_group_mismatch(
            first.group_count, first.edges, other.group_count, other.edges
        ):
            raise InputError(f"{first.path} and {other.path} have different group structures: {difference}")
    return first.group_count, first.edges


def _check_names_known(unknown: Iterable[str], located: list[LocatedEntry]) -> None:
    check_entry_names(sorted(unknown), [item.material.name for item in located])


def _exclude_entries(located: list[LocatedEntry], exclude: Sequence[str]) -> list[LocatedEntry]:
    if not (excluded := set(exclude)):
        return located
    _check_names_known(excluded.difference(*(item.get_qualified_names() for item in located)), located)
    if not (kept := [item for item in located if excluded.isdisjoint(item.get_qualified_names())]):
        raise InputError("every entry is excluded")
    return kept


def _select_entries(
    located: list[LocatedEntry], select: Sequence[str], rename: Mapping[str, str], can_replace: bool
) -> dict[str, LocatedEntry]:
    """Return the selected entries in file order, keyed by final name. A replacement keeps the position."""
    known = {qualified_name for item in located for qualified_name in item.get_qualified_names()}
    new_names = set(select) - known  # an entry may be selected by its new name too
    _check_names_known((rename.keys() - known) | (new_names - set(rename.values())), located)
    selected: dict[str, LocatedEntry] = {}
    requested, has_replaced = set(select), False
    for item in located:
        name = next((rename[old] for old in item.get_qualified_names() if old in rename), item.material.name)
        if requested and requested.isdisjoint(item.get_qualified_names()) and name not in new_names:
            continue
        if (other := selected.get(name)) is not None:
            old_name, new_name = other.get_qualified_names()[0], item.get_qualified_names()[0]
            if not can_replace or other.path == item.path:
                raise InputError(
                    f"{old_name} and {new_name} would both be named {name!r}: use --rename {new_name}=NEW, "
                    f"or --select one of them{', or convert with --replace' * (other.path != item.path)}"
                )
            _LOGGER.info("Replacing %s with %s", old_name, new_name)
            has_replaced = True
        selected[name] = item
    if can_replace and not has_replaced:
        _LOGGER.warning("--replace replaced no entry, as no name occurs in two files")
    return selected


def _check_options_applied(options: ReadOptions, logs: Iterable[ImportLog]) -> None:
    """Reject a sigma-zero or thermal set in `options` that applied to no entry."""
    sigma_zeros, thermal_sets = dict(options.get_sigma_zeros()), set(options.get_thermal_sets())
    thermal_sets -= {"none"} if len(thermal_sets) == 1 else set()
    for log in logs:
        thermal_sets -= log.thermal_sets
        for key in log.sigma_zeros:
            sigma_zeros.pop(key, None)
    for name, sigma_zero in sigma_zeros.items():
        subject = "no entry" if name is None else f"no entry named {name!r}"
        raise InputError(
            f"{subject} has a sigma-zero of {sigma_zero:g} barns; only GENDF and MATXS files offer a choice"
        )
    if thermal_sets:
        raise InputError(f"no entry has the thermal set {min(thermal_sets)!r}")


def _check_legendre_factor(file: LocatedFile, library: Library) -> list[str]:
    """Return a note if the moments appear to include the factor 2l + 1, which most formats do not specify.

    The convention applies to an entire file, so only the first anisotropic entry is checked.
    """
    if file.origin.format in ("djx", "gendf", "matxs"):  # an archive has the note already; NJOY has no factor
        return []
    for name in [name for name, info in library.entries.items() if info.order > 0][:1]:
        with np.errstate(over="ignore", invalid="ignore"):
            p0_sums, p1_sums = library.read(name).scatter[:2].sum(axis=2)
            excess_count = np.count_nonzero((p1_sums > 1.05 * p0_sums) & (p0_sums > 0))
        if excess_count:
            return [
                f"{file.origin.name}: P1 scattering exceeds P0 in {excess_count} of {library.groups} groups. "
                "Moments are used as stored: check that they lack the factor 2l + 1, "
                "and that P0 is not transport-corrected"
            ]
    return []
