"""The term tables of native materials, and their cache.

A table is premixed and cached on first use while the archive's budget has room. It is never evicted, so that
threads need no lock, and is released when its material is updated or freed. Without room, each call tabulates
the shared programs, and premixes them only for MIN_PREMIX_CELL_COUNT cells or more.
"""

import mmap as mapping

import numpy as np

from xsarchive_runtime.backend import libc
from xsarchive_runtime.backend.atomics import atomic_add, atomic_load, atomic_store, install_address
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.libc import load_record, store_record
from xsarchive_runtime.backend.pointers import as_pointer, to_int64
from xsarchive_runtime.backend.simd import LINE_BYTES
from xsarchive_runtime.capi.handles import (
    BUDGET_BYTES,
    REFUSED_BYTES,
    USED_BYTES,
    NativeMixture,
    Table,
    get_image,
    get_state,
    view_mixture_record,
)
from xsarchive_runtime.capi.networks import get_network
from xsarchive_runtime.materials.mixture_terms import count_mixture_terms, tabulate_mixture
from xsarchive_runtime.operators.expansion_kernels import (
    count_expansion_bytes,
    count_premixed_bytes,
    premix_terms,
)
from xsarchive_runtime.operators.premix_cache import MIN_PREMIX_CELL_COUNT
from xsarchive_runtime.operators.row_kernels import TERM_FIELD_COUNT, write_term

_PROTECTION = mapping.PROT_READ | mapping.PROT_WRITE
_MAP_FLAGS = mapping.MAP_PRIVATE | mapping.MAP_ANONYMOUS


@kernel
def _allocate_table(term_count: int, rate_count: int, data_bytes: int) -> int:
    """Return the address of a table whose data starts LINE_BYTES after it, or 0."""
    byte_count = 2 * LINE_BYTES + data_bytes + 8 * TERM_FIELD_COUNT * (term_count + rate_count) & -LINE_BYTES
    address = libc.aligned_alloc(LINE_BYTES, byte_count)
    if address:
        store_record(address, 0, Table(byte_count, address + LINE_BYTES + data_bytes, term_count, rate_count))
    return address


@kernel
def tabulate_operator(mixture: NativeMixture, operator: int) -> int:
    """Return the address of a new table of the exact terms of a moment or of fission, or 0.

    `operator` indexes `mixture.tables`. The table has room for one band rate of each part.
    """
    directories = libc.malloc(8 * mixture.part_count + 1)
    if directories == 0:
        return 0
    stored = operator if operator <= mixture.order else get_image(mixture.archive)[1].order + 1
    for part in range(mixture.part_count):
        offsets = as_pointer(mixture.base + get_state(mixture, part).directories, np.int64)
        as_pointer(directories, np.int64)[part] = offsets[stored]
    record = view_mixture_record(mixture, directories)
    term_count, factor_count = count_mixture_terms(record)
    address = _allocate_table(term_count, mixture.part_count, 8 * factor_count * mixture.group_count)
    if address:
        table = load_record(address, 0, Table)
        factors = as_pointer(address + LINE_BYTES, np.float64)
        term_count = tabulate_mixture(record, as_pointer(table.terms, np.int64), factors)
        store_record(address, 0, Table(table.byte_count, table.terms, term_count, to_int64(0)))
    libc.free(directories)
    return address


@kernel
def _premix_table(mixture: NativeMixture, address: int) -> int:
    """Return the table at `address`, or free it and return a premixed one if that is much faster."""
    table, group_count = load_record(address, 0, Table), mixture.group_count
    terms = as_pointer(table.terms, np.int64)
    scratch_bytes = count_expansion_bytes(terms, table.term_count, group_count) + LINE_BYTES & -LINE_BYTES
    draft_bytes = scratch_bytes + count_premixed_bytes(terms, table.term_count, group_count)[1]
    # Unlike free, munmap always returns these megabytes to the operating system.
    scratch = libc.mmap(0, draft_bytes, _PROTECTION, _MAP_FLAGS, -1, 0)
    if scratch == -1:
        return address
    program_bytes = premix_terms(terms, table.term_count, group_count, scratch + scratch_bytes, scratch)
    premixed = _allocate_table(to_int64(1), mixture.part_count, program_bytes) if program_bytes else 0
    if premixed:
        table = load_record(premixed, 0, Table)
        libc.memmove(premixed + LINE_BYTES, scratch + scratch_bytes, program_bytes)
        write_term(as_pointer(table.terms, np.int64), to_int64(0), premixed + LINE_BYTES, to_int64(0), 1.0)
        store_record(premixed, 0, Table(table.byte_count, table.terms, to_int64(1), to_int64(0)))
        libc.free(address)
    libc.munmap(scratch, draft_bytes)
    return premixed if premixed else address


@kernel
def _append_band_rates(mixture: NativeMixture, matrix: int, address: int) -> None:
    table, rate_count = load_record(address, 0, Table), 0
    for part in range(mixture.part_count):
        program = as_pointer(mixture.base + get_state(mixture, part).band_rates, np.int64)[matrix]
        if program:
            weight, terms = as_pointer(mixture.weights, np.float64)[part], as_pointer(table.terms, np.int64)
            write_term(terms, table.term_count + rate_count, mixture.base + program, to_int64(0), weight)
            rate_count += 1
    store_record(address, 0, Table(table.byte_count, table.terms, table.term_count + rate_count, rate_count))


@kernel
def acquire_table(mixture: NativeMixture, operator: int, cell_count: int) -> tuple[int, bool]:
    """Return the address of the table of `operator`, or 0, and whether the caller must free it."""
    slots, archive = as_pointer(mixture.tables, np.int64), as_pointer(mixture.archive, np.int64)
    address = atomic_load(slots, operator)
    if address:
        return address, False
    address = tabulate_operator(mixture, operator)
    if address == 0:
        return 0, False
    budget = atomic_load(archive, BUDGET_BYTES)
    has_room = atomic_load(archive, USED_BYTES) + atomic_load(archive, REFUSED_BYTES) < budget
    is_prepared = has_room or cell_count >= MIN_PREMIX_CELL_COUNT
    if is_prepared and load_record(address, 0, Table).term_count > 1:
        address = _premix_table(mixture, address)
    if get_network(mixture, operator):
        _append_band_rates(mixture, to_int64(operator > mixture.order), address)
    if is_prepared:
        byte_count = load_record(address, 0, Table).byte_count
        if atomic_add(archive, USED_BYTES, byte_count) + byte_count > budget:
            atomic_store(archive, REFUSED_BYTES, byte_count)
        elif install_address(slots, operator, address):
            return address, False
        atomic_add(archive, USED_BYTES, -byte_count)
    return address, True
