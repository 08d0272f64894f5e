"""Self-contained libraries and archives, for workers that have no shared file system."""

import hashlib
import pickle
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain

import numpy as np
import zstandard

from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.data.library import CrossSections, Entry, Library


def make_portable_library(library: Library, names: Iterable[str]) -> Library:
    """Copy entries into a picklable library that stores them compressed in memory.

    Parameters
    ----------
    library : Library
    names : iterable of str
        The entries to copy.
    """
    entries = []
    for name in names:
        info = library.get_entry(name).info
        states = [
            zstandard.compress(pickle.dumps(library.read(name, state)), 1)
            for state in range(info.state_count)
        ]
        entries.append(Entry(info, partial(_decompress_state, states)))
    return library.with_entries(entries)


def make_portable_archive(archive: Archive) -> Archive:
    """Return a copy of `archive` that is backed by bytes in memory instead of a path."""
    content = archive.container.sections[0].content
    return Archive(content if isinstance(content, bytes) else content.read_bytes())


def compute_source_digest(source: Library | Archive) -> str:
    """Return the SHA-256 digest of the file of `source`; of the digests of several files; or of its data."""
    if isinstance(source, Archive):
        return source.sha256
    digests = [str(origin.get("sha256")) for origin in source.origins]
    if not digests:
        return compute_fingerprint(source)
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def compute_fingerprint(source: Library | Archive) -> str:
    """Return a hexadecimal SHA-256 digest of all data in `source` that affects a solution."""
    if isinstance(source, Archive):
        return source.sha256
    digest = hashlib.sha256()
    for info in source.entries.values():
        digest.update(repr((info.name, info.temperatures, *info.axes)).encode())
        for data in (source.read(info.name, state) for state in range(info.state_count)):
            arrays = [data.total, data.scatter, data.nu_fission, data.chi]
            if table := data.shielding:
                matrices = [vars(matrix).values() for matrix in (table.scatter, table.fission) if matrix]
                arrays += [np.array(info.sigma_zeros), table.total, *chain(*matrices, table.extras.values())]
            for array in arrays:
                digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _decompress_state(states: Sequence[bytes], state: int) -> CrossSections:
    return pickle.loads(zstandard.decompress(states[state]))
