"""The memory behind `xsa_archive` and `xsa_material`.

A handle is the address of int64 fields. Each kernel of this package whose first parameter is `message` writes
the cause of a failure to that buffer, and returns a status.
"""

from typing import NamedTuple

import numpy as np

from xsarchive_formats.image import ROOT_OFFSET, ImageEntry, ImageHeader, ImageRoot, ImageState
from xsarchive_runtime.backend.atomics import atomic_add
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.libc import free, load_record, munmap, strcmp, write_error
from xsarchive_runtime.backend.pointers import as_pointer
from xsarchive_runtime.materials.mixture_terms import MixtureRecord

# The fields of an archive. The references are its opener and its materials. REFUSED_BYTES is the size of the
# last table that the cache had no room for.
TAG, BASE, REFERENCE_COUNT, BUDGET_BYTES, USED_BYTES, REFUSED_BYTES = range(6)
ARCHIVE_FIELD_COUNT = 6
# The fields of a material after TAG. An update replaces its mixture.
MIXTURE = 1
MATERIAL_FIELD_COUNT = 2
ARCHIVE_TAG, MATERIAL_TAG = (int.from_bytes(tag, "little") for tag in (b"xsa_arch", b"xsa_matl"))


class Part(NamedTuple):
    """One stored state of an entry in a mixture."""

    entry: int  # index in the image
    state: int  # address of its ImageState
    is_stated: int  # whether the caller gave its sigma-zero


class NativeMixture(NamedTuple):
    """The start of the one allocation that holds a material's arrays. Fields that name them are addresses."""

    archive: int
    base: int  # of the image
    group_count: int
    order: int
    stated_order: int  # or -1
    allow_untrusted: int
    part_count: int
    parts: int  # Part [part]; those of one entry are consecutive
    weights: int  # this and the next two are as in MixtureRecord
    sigma_zero_rows: int
    sigma_zero: int
    total: int  # float64 [group]
    escape: int  # float64 [group]
    tables: int  # int64 [order + 2]: the cached table of each moment, then of fission; or 0
    # int64 [3]: the address of the ImageNetwork of scattering and of fission, or 0; then a group whose stored
    # transfers are too coarse for the mixture, or -1
    networks: int
    temperature: int  # float64 [1]


class Table(NamedTuple):
    """The start of the one allocation that holds a term table, and its factors or its premixed program."""

    byte_count: int
    terms: int  # address
    term_count: int
    rate_count: int  # the last terms, which are band rates


@kernel
def check_archive(message: int, archive: int) -> int:
    """Check that `archive` is an archive handle."""
    if archive == 0 or as_pointer(archive, np.int64)[TAG] != ARCHIVE_TAG:
        return write_error(message, "archive is NULL, or not a result of xsa_open_archive", ())
    return 0


@kernel
def check_material(message: int, material: int) -> int:
    """Check that `material` is a material handle."""
    if material == 0 or as_pointer(material, np.int64)[TAG] != MATERIAL_TAG:
        return write_error(message, "material is NULL, or not a result of xsa_create_material", ())
    return 0


@kernel
def get_image(archive: int) -> tuple[int, ImageRoot]:
    """Return the address of an archive's image, and its root."""
    base = as_pointer(archive, np.int64)[BASE]
    return base, load_record(base + ROOT_OFFSET, 0, ImageRoot)


@kernel
def get_entry(base: int, index: int) -> ImageEntry:
    """Return entry `index` of the image at `base`."""
    return load_record(base + load_record(base + ROOT_OFFSET, 0, ImageRoot).entries, index, ImageEntry)


@kernel
def get_mixture(material: int) -> NativeMixture:
    """Return the mixture of a material handle."""
    return load_record(as_pointer(material, np.int64)[MIXTURE], 0, NativeMixture)


@kernel
def get_state(mixture: NativeMixture, part: int) -> ImageState:
    """Return the stored state of `part`."""
    return load_record(load_record(mixture.parts, part, Part).state, 0, ImageState)


@kernel
def view_mixture_record(mixture: NativeMixture, directories: int) -> MixtureRecord:
    """Return the runtime's view of `mixture`, with the int64 directory offsets at `directories`."""
    return MixtureRecord(
        mixture.base,
        mixture.group_count,
        mixture.part_count,
        as_pointer(directories, np.int64),
        as_pointer(mixture.weights, np.float64),
        as_pointer(mixture.sigma_zero_rows, np.int64),
        as_pointer(mixture.sigma_zero, np.float32),
    )


@kernel
def find_entry(message: int, archive: int, name: int) -> int:
    """Return the index of the entry with the string `name`. Otherwise write a message, and return -1."""
    if name == 0:
        write_error(message, "an entry name is NULL", ())
        return -1
    base, root = get_image(archive)
    low, high = 0, root.entry_count
    while low < high:
        middle = (low + high) // 2
        index = as_pointer(base + root.sorted_entries, np.int64)[middle]
        comparison = strcmp(name, base + get_entry(base, index).name)
        if comparison == 0:
            return index
        low, high = (low, middle) if comparison < 0 else (middle + 1, high)
    write_error(message, "unknown entry '%.200s'; xsa_get_entry_name lists those of the image", (name,))
    return -1


@kernel
def release_archive(archive: int) -> None:
    """Drop one reference to `archive`, and unmap it after the last."""
    fields = as_pointer(archive, np.int64)
    if atomic_add(fields, REFERENCE_COUNT, -1) == 1:
        munmap(fields[BASE], load_record(fields[BASE], 0, ImageHeader).byte_count)
        free(archive)


@kernel
def free_mixture(address: int) -> None:
    """Free the mixture at `address` and its cached tables."""
    mixture = load_record(address, 0, NativeMixture)
    for operator in range(mixture.order + 2):
        table = as_pointer(mixture.tables, np.int64)[operator]
        if table:
            atomic_add(
                as_pointer(mixture.archive, np.int64), USED_BYTES, -load_record(table, 0, Table).byte_count
            )
            free(table)
    free(address)


@kernel
def report_no_memory(message: int) -> int:
    """Write the message of a failed allocation."""
    return write_error(message, "out of memory", ())
