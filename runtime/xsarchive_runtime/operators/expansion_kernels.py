"""Kernels that sum a term table element by element: its diagonal, its bands and its premixed program.

    M[g, h] = sum_t weight_t factor_t[g] (sparse_t[g, h] + sum_r incoming_tr[g] outgoing_tr[h]).

The sum is formed for a strip of outgoing groups at a time, so the scratch memory is linear in the number of
groups. The kernels allocate nothing: `scratch_address` is memory of `count_expansion_bytes`, aligned to 8.
"""

from typing import Any

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.pointers import as_pointer, get_address, offset_pointer, to_int64
from xsarchive_runtime.backend.simd import load4, store, sum_lanes, vector_abs
from xsarchive_runtime.operators.panel_kernels import is_panel_needed, load_coefficients
from xsarchive_runtime.operators.program import (
    COLUMN_COUNT,
    END,
    END_TO,
    FIRST,
    FIRST_TO,
    MIDDLE,
    PANEL,
    PANEL_FIELD_COUNT,
    PARTIAL_ROW,
    ProgramView,
    initialise_program,
    locate_program_parts,
    view_program,
)
from xsarchive_runtime.operators.row_kernels import measure_terms, read_term

_STRIP_GROUP_COUNT = 64
_MAX_PREMIXED_FRACTION = 0.7  # of the columns of the terms, above which premixing gains too little


@kernel
def count_expansion_bytes(terms: Any, term_count: int, group_count: int) -> int:
    """Return the size of the scratch memory of the kernels of this module."""
    return 8 * (_STRIP_GROUP_COUNT * group_count + measure_terms(terms, term_count)[1])


@kernel
def _add_outer_product(
    program: ProgramView,
    incoming: Any,
    sum_panel: Any,
    outgoing: Any,
    factor: Any,
    from_range: tuple[int, int],
    sums: Any,
) -> None:
    """Add a low-rank term to `sums` [from, PANEL]. `incoming` points to its lane of the first coefficient."""
    first_from = to_int64(program.columns[sum_panel[FIRST]])
    end_from, shift = first_from + sum_panel[END] - sum_panel[FIRST], sum_panel[FIRST] - first_from
    for source in range(max(first_from, from_range[0]), min(end_from, from_range[1])):
        scale = incoming[(source + shift) * PANEL] * (factor[source] if get_address(factor) else 1.0)
        store(sums, source * PANEL, load4(sums, source * PANEL) + outgoing * scale)


@kernel
def _expand_strip(
    terms: Any, term_count: int, group_count: int, first_to: int, is_diagonal: bool, scratch_address: int
) -> Any:
    """Return the elements of the strip from `first_to`, as [panel, from, PANEL].

    If `is_diagonal`, return the diagonal squares of all panels instead, as [from, PANEL].
    """
    strip = as_pointer(scratch_address, np.float64)
    sum_panels = as_pointer(
        scratch_address + 8 * _STRIP_GROUP_COUNT * group_count, np.int64
    )  # by partial row
    end_to = group_count if is_diagonal else min(first_to + _STRIP_GROUP_COUNT, group_count)
    for index in range(group_count * (PANEL if is_diagonal else end_to - first_to + PANEL - 1 & -PANEL)):
        strip[index] = 0.0
    for term in range(term_count):
        program, factor, weight = read_term(terms, term)
        for panel_index in range(program.panel_count):
            panel = offset_pointer(program.panels, panel_index * PANEL_FIELD_COUNT)
            if not is_panel_needed(panel, first_to, end_to):
                continue
            if panel[PARTIAL_ROW] >= 0:
                sum_panels[panel[PARTIAL_ROW]] = panel_index
                continue
            sums = offset_pointer(strip, 0 if is_diagonal else (panel[FIRST_TO] - first_to) * group_count)
            from_range = (
                to_int64(panel[FIRST_TO] if is_diagonal else 0),
                to_int64(panel[END_TO] if is_diagonal else group_count),
            )
            for column in range(panel[FIRST], panel[MIDDLE]):
                source = to_int64(program.columns[column])
                if from_range[0] <= source < from_range[1]:
                    scale = weight * factor[source] if get_address(factor) else weight
                    store(
                        sums,
                        source * PANEL,
                        load4(sums, source * PANEL) + load_coefficients(program, column) * scale,
                    )
            for column in range(panel[MIDDLE], panel[END]):
                row, outgoing = to_int64(program.columns[column]), load_coefficients(program, column) * weight
                sum_panel = offset_pointer(program.panels, sum_panels[row & -PANEL] * PANEL_FIELD_COUNT)
                address = program.coefficient_address + row % PANEL * program.coefficient_bytes
                if program.coefficient_bytes == 4:
                    _add_outer_product(
                        program,
                        as_pointer(address, np.float32),
                        sum_panel,
                        outgoing,
                        factor,
                        from_range,
                        sums,
                    )
                else:
                    _add_outer_product(
                        program,
                        as_pointer(address, np.float64),
                        sum_panel,
                        outgoing,
                        factor,
                        from_range,
                        sums,
                    )
    return strip


@kernel
def fill_diagonal(terms: Any, term_count: int, group_count: int, diagonal: Any, scratch_address: int) -> None:
    """Overwrite `diagonal` [group] with M[g, g]."""
    squares = _expand_strip(terms, term_count, group_count, to_int64(0), np.bool_(True), scratch_address)
    for group in range(group_count):
        diagonal[group] = squares[group * PANEL + group % PANEL]


@kernel
def fill_bands(
    terms: Any,
    term_count: int,
    group_count: int,
    first_from: Any,
    starts: Any,
    values: Any,
    scratch_address: int,
) -> None:
    """Write M as one band of incoming groups for each outgoing group, from its first to its last non-zero.

    Parameters
    ----------
    terms : pointer
    term_count, group_count : int
    first_from : pointer to int64
        Overwritten with the first incoming group of each band, shape [to].
    starts : pointer to int64
        Overwritten with the offset of each band in `values`, shape [to + 1].
    values : pointer to float64
        Overwritten with the bands. If null, only the other two are written, which gives its length.
    scratch_address : int
    """
    starts[0] = 0
    for first_to in range(0, group_count, _STRIP_GROUP_COUNT):
        strip = _expand_strip(terms, term_count, group_count, first_to, np.bool_(False), scratch_address)
        for sink in range(first_to, min(first_to + _STRIP_GROUP_COUNT, group_count)):
            elements = offset_pointer(strip, (sink - first_to & -PANEL) * group_count + sink % PANEL)
            first, end = 0, group_count
            while end > 0 and elements[(end - 1) * PANEL] == 0:
                end -= 1
            while first < end and elements[first * PANEL] == 0:
                first += 1
            first_from[sink], starts[sink + 1] = first, starts[sink] + end - first
            for source in range(first, end if get_address(values) else first):
                values[starts[sink] + source - first] = elements[source * PANEL]


@kernel
def count_premixed_bytes(terms: Any, term_count: int, group_count: int) -> tuple[int, int]:
    """Return the most columns for which premixing is worthwhile, and the size of such a program in bytes."""
    panel_count = (group_count + PANEL - 1) // PANEL
    column_count = min(
        int(_MAX_PREMIXED_FRACTION * measure_terms(terms, term_count)[0]), panel_count * group_count
    )
    return column_count, locate_program_parts(panel_count, column_count, to_int64(8))[2]


@kernel
def premix_terms(terms: Any, term_count: int, group_count: int, address: int, scratch_address: int) -> int:
    """Write M as one float64 program without low-rank terms.

    Parameters
    ----------
    terms : pointer
    term_count, group_count : int
    address : int
        Memory of `count_premixed_bytes`.
    scratch_address : int

    Returns
    -------
    int
        The number of leading bytes that the program occupies; 0 if premixing is not worthwhile.
    """
    max_column_count = count_premixed_bytes(terms, term_count, group_count)[0]
    initialise_program(
        address, (group_count + PANEL - 1) // PANEL, max_column_count, to_int64(0), to_int64(8)
    )
    program, column = view_program(address), 0
    coefficients = as_pointer(program.coefficient_address, np.float64)
    for first_to in range(0, group_count, _STRIP_GROUP_COUNT):
        strip = _expand_strip(terms, term_count, group_count, first_to, np.bool_(False), scratch_address)
        for sink in range(first_to, min(first_to + _STRIP_GROUP_COUNT, group_count), PANEL):
            panel = offset_pointer(program.panels, sink // PANEL * PANEL_FIELD_COUNT)
            panel[FIRST], panel[PARTIAL_ROW] = column, -1
            for source in range(group_count):
                elements = load4(strip, (sink - first_to) * group_count + source * PANEL)
                if sum_lanes(vector_abs(elements)) != 0:
                    if column == max_column_count:
                        return 0
                    program.columns[column] = source
                    store(coefficients, column * PANEL, elements)
                    column += 1
            panel[MIDDLE] = panel[END] = column
            panel[FIRST_TO], panel[END_TO] = sink, min(sink + PANEL, group_count)
    as_pointer(address, np.int64)[COLUMN_COUNT] = column
    return program.coefficient_address - address + 8 * PANEL * column
