"""Export of a library: selection of the writer, and atomic creation of the output files."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike, open_atomic_directory, open_atomic_path
from xsarchive_formats.support.formatting import Progress, format_names
from xsarchive_formats.writers import isotxs, npz, openmc, opensn
from xsarchive_formats.writers.common import ExportJob, make_unique_label

_SINGLE_FILE_WRITERS = {"openmc": openmc.write_openmc, "isotxs": isotxs.write_isotxs, "npz": npz.write_npz}
FORMATS = ("openmc", "opensn", "isotxs", "npz")


def write_library(
    path: PathLike,
    library: Library,
    format: str,
    tolerance: float = 0.0,
    progress: Progress | None = None,
    **options: Any,
) -> list[str]:
    """Write a library atomically.

    Parameters
    ----------
    path : PathLike
        Output file. For OpenSn, a path with no suffix is a new directory, with one file per entry and
        state.
    library : Library
        The entries to write.
    format : str
        One of `FORMATS`.
    tolerance : float
        Relative tolerance of the archive that `library` was read from.
    progress : Progress | None
        Called after each entry.
    **options : Any
        The remaining fields of `ExportJob`.

    Returns
    -------
    list[str]
        Notes on the data that `format` cannot represent.
    """
    tabulated_names = [name for name, info in library.entries.items() if info.axes and format != "npz"]
    if tabulated_names:
        library = library.with_entries(
            part for name in library.entries for part in _split_entry(library.get_entry(name))
        )
    job = ExportJob(library, tolerance, progress, **options)
    for name in tabulated_names:
        job.add_note("the format has no state axes: each grid point is written as an entry of its own", name)
    if format == "opensn":
        labels = [
            name if info.state_count == 1 else f"{name}_{info.temperatures[state]:g}K"
            for name, info in library.entries.items()
            for state in range(info.state_count)
        ]
        has_precursors = opensn.can_write_precursors(job)
        with open_file_per_label(path, labels, ".xs") as files:
            for state, file in zip(job.iterate_states(), files, strict=True):
                opensn.write_state(file, state, job, has_precursors)
    elif format in _SINGLE_FILE_WRITERS:
        with open_atomic_path(path) as temporary_path:
            _SINGLE_FILE_WRITERS[format](temporary_path, job)
    else:
        raise InputError(f"the format is {format!r}, not one of {', '.join(FORMATS)}")
    return job.format_notes()


def _split_entry(entry: Entry) -> Iterator[Entry]:
    """Yield an entry for each point of the axes other than temperature, named as in "fuel_burnup=12"."""
    info = entry.info
    for first_index in range(0, info.state_count, max(1, len(info.temperatures))):
        point = info.get_coordinates(first_index)
        labels = [f"{name}={point[name]:.15g}" for name, values in info.axes if len(values) > 1]
        part_info = replace(info, name="_".join([info.name, *labels]), axes=())
        yield Entry(part_info, partial(_read_with_offset, entry.read, first_index))


def _read_with_offset(read: Callable[[int], CrossSections], offset: int, state_index: int) -> CrossSections:
    return read(offset + state_index)


def is_directory_output(path: PathLike) -> bool:
    """Return whether `path` denotes a directory, for a format that stores one material per file."""
    return Path(path).is_dir() or not Path(path).suffix


@contextmanager
def open_file_per_label(path: PathLike, labels: Sequence[str], suffix: str) -> Iterator[list[Path]]:
    """Yield one temporary path per label; the files are published together if the context succeeds.

    Parameters
    ----------
    path : PathLike
        Output directory, or the output file if there is one label.
    labels : Sequence[str]
        File name stems, which are sanitised and made unique.
    suffix : str
        File name suffix, including the dot.
    """
    if is_directory_output(path):
        used_names: set[str] = set()
        with open_atomic_directory(path) as directory:
            safe_names = (re.sub(r"[^\w.+=-]|^[.-]", "_", label, flags=re.ASCII) for label in labels)
            # Some file systems ignore letter case.
            yield [
                directory / f"{make_unique_label(name, used_names, key=str.casefold)}{suffix}"
                for name in safe_names
            ]
    elif len(labels) == 1:
        with open_atomic_path(path) as temporary_path:
            yield [temporary_path]
    else:
        raise InputError(
            f"one {suffix} file stores one material at one state, and there are {len(labels)} "
            f"({format_names(labels)}): choose with --select, --temperature and --state, "
            "or give --format and a directory name with no suffix to get a file for each"
        )
