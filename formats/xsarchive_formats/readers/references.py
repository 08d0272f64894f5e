"""Reading the library entries that an archive was made from, as their records describe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace

from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog
from xsarchive_formats.readers.directories import expand_library_directories
from xsarchive_formats.readers.files import LibraryFile
from xsarchive_formats.readers.merge import (
    LocatedEntry,
    LocatedFile,
    get_common_group_structure,
    locate_entries,
    prepare_entry,
)
from xsarchive_formats.readers.options import ReadOptions
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.validation import prefix_errors

_EntryIndex = dict[tuple[str | None, str | None], LocatedEntry]


def read_reference_library(paths: Sequence[PathLike], infos: Mapping[str, EntryInfo]) -> tuple[Library, int]:
    """Read the counterpart of each entry, with the file, original name and reader options in its record.

    Parameters
    ----------
    paths : sequence of path-like
        Library files. One that is not a recorded source of an entry is searched by entry name.
    infos : mapping of str to EntryInfo
        The entries of an archive.

    Returns
    -------
    library : Library
        The counterparts, under the names in `infos`.
    unused_count : int
        The number of other entries in the files that were read.
    """
    digests = {}
    paths = expand_library_directories(paths)
    for path in paths:
        with prefix_errors(path):
            library_file = LibraryFile.from_path(path)
            digests[path] = (library_file.compute_sha256(), library_file.path.name)
    files: dict[tuple[PathLike, str], LocatedFile] = {}
    indices: dict[tuple[PathLike, str], _EntryIndex] = {}

    def iterate_candidates(info: EntryInfo) -> Iterator[LocatedEntry]:
        sources, options = info.record.sources, _get_recorded_options(info)
        original = info.record.source_entry or info.name

        def rank_path(path: PathLike) -> tuple[bool, bool]:
            sha256, file_name = digests[path]
            return all(o.sha256 != sha256 for o in sources), all(o.name != file_name for o in sources)

        for patterns in ([(original, info.name), (original, None)], [(None, info.name)]):
            for path in sorted(paths, key=rank_path):
                if (key := (path, repr(options))) not in files:
                    files[key] = locate_entries(path, options)
                    indices[key] = _index_entries(files[key])
                yield from (indices[key][names] for names in patterns if names in indices[key])

    entries, used = [], set()
    for name, info in infos.items():
        if (item := next(iterate_candidates(info), None)) is None:
            original = info.record.source_entry or name
            raise InputError(
                f"the archive was not made from this library: it has no entry {original!r}. "
                "Give all its files, or check some entries with --select NAME"
            )
        used.add((item.path, item.material.name))
        reference, read_state = prepare_entry(name, item, ImportLog())
        record = reference.record.accept_defects(info.record.reader_options.get("accept_defects", ()))
        entries.append(Entry(replace(reference, record=record), read_state))
    opened = list({file.path: file for file in files.values()}.values())
    library = Library(*get_common_group_structure(opened), entries, [f.origin._asdict() for f in opened])
    return library, sum(len(file.entries) for file in opened) - len(used)


def _index_entries(file: LocatedFile) -> _EntryIndex:
    """Index the entries of `file` by (original name, name), where None matches any name."""
    return {
        names: item
        for item in reversed(file.entries)
        for original in [item.record.source_entry or item.material.name]
        for names in ((original, item.material.name), (original, None), (None, item.material.name))
    }


def _get_recorded_options(info: EntryInfo) -> ReadOptions:
    options = {name: value for name, value in info.record.reader_options.items() if name != "accept_defects"}
    if unknown := sorted(options.keys() - {item.name for item in fields(ReadOptions)}):
        raise InputError(f"{info.name} was read with the option {unknown[0]!r}, which this release lacks")
    return ReadOptions(**options)
