"""Kernels that apply a term table to fluxes in row order, [cell, group]. They allocate nothing.

    source = flux @ M,    M[from, to] = sum_t weight_t factor_t[from] program_t[from, to].

A term table is int64 [term, TERM_FIELD_COUNT]. Cells are transposed into tiles a batch at a time, so that the
batch stays in the level 2 cache. Cells too few for a tile are computed one at a time.
"""

from typing import Any, NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.pointers import (
    allocate_on_stack,
    as_pointer,
    get_address,
    offset_pointer,
    to_int64,
)
from xsarchive_runtime.backend.simd import LINE_BYTES, get_lane_count, get_zero_line, store, transpose_square
from xsarchive_runtime.operators.panel_kernels import (
    Tiles,
    add_cell_panels,
    add_panels,
    add_transposed_cell_panels,
    add_transposed_panels,
)
from xsarchive_runtime.operators.program import PANEL, ProgramView, view_program

# A term: the address of its program, the address of its float64 factor [from] or 0, and its float64 weight.
TERM_PROGRAM, TERM_FACTOR, TERM_WEIGHT = range(3)
TERM_FIELD_COUNT = 3

_BATCH_LINE_COUNT = 2560  # lines of flux in a batch
_MAX_BATCH_TILE_COUNT = 32
_MAX_SINGLE_CELL_COUNT = 3  # above this number, a partly filled tile is faster


class Product(NamedTuple):
    """The product to compute, inside a kernel."""

    terms: Any  # pointer to the term table
    term_count: int
    group_count: int
    first_group: int  # the range of groups of the result
    end_group: int
    is_transposed: bool
    # The last `shaped_term_count` terms are multiplied by the shapes at `shape_address`: tiles of all cells,
    # [tile, group, lane], in the type of the flux. Not valid if `is_transposed`.
    shaped_term_count: int
    shape_address: int


@kernel
def read_term(terms: Any, term: int) -> tuple[ProgramView, Any, float]:
    """Return the program, the factor pointer and the weight of row `term` of a term table."""
    row = offset_pointer(terms, term * TERM_FIELD_COUNT)
    weight = as_pointer(get_address(row), np.float64)[TERM_WEIGHT]
    return view_program(row[TERM_PROGRAM]), as_pointer(row[TERM_FACTOR], np.float64), weight


@kernel
def write_term(terms: Any, term: int, program_address: int, factor_address: int, weight: float) -> None:
    """Set row `term` of a term table."""
    row = offset_pointer(terms, term * TERM_FIELD_COUNT)
    row[TERM_PROGRAM], row[TERM_FACTOR] = program_address, factor_address
    as_pointer(get_address(row), np.float64)[TERM_WEIGHT] = weight


@kernel
def measure_terms(terms: Any, term_count: int) -> tuple[int, int]:
    """Return the total number of columns of a term table, and its largest number of partial rows."""
    column_count = partial_row_count = 0
    for term in range(term_count):
        program = read_term(terms, term)[0]
        column_count += program.column_count
        partial_row_count = max(partial_row_count, program.partial_row_count)
    return column_count, partial_row_count


@kernel
def _plan_scratch(product: Product, cell_count: int) -> tuple[int, int, int]:
    """Return the tiles in a batch, and the numbers of group rows and of partial rows in a tile."""
    row_count = product.group_count + PANEL - 1 & -PANEL
    tile_count = min(max(2, _BATCH_LINE_COUNT // row_count), _MAX_BATCH_TILE_COUNT, (cell_count + 7) // 8)
    return tile_count, row_count, measure_terms(product.terms, product.term_count)[1]


@kernel
def count_scratch_bytes(product: Product, cell_count: int) -> int:
    """Return the size of the scratch memory of `apply_terms`, which need not be aligned or initialised."""
    tile_count, row_count, partial_row_count = _plan_scratch(product, cell_count)
    return (1 + tile_count * (2 * row_count + partial_row_count)) * LINE_BYTES


@kernel
def transpose_matrix(
    source: Any, source_stride: int, target: Any, target_stride: int, row_count: int, column_count: int
) -> None:
    """Set ``target[column * target_stride + row] = source[row * source_stride + column]``."""
    size = get_lane_count(source) // 2
    if row_count < size or column_count < size:
        for row in range(row_count):
            for column in range(column_count):
                target[column * target_stride + row] = source[row * source_stride + column]
        return
    # The last square of each direction overlaps the previous one.
    for next_row in range(0, row_count, size):
        row = min(next_row, row_count - size)
        for next_column in range(0, column_count, size):
            column = min(next_column, column_count - size)
            transpose_square(
                offset_pointer(source, row * source_stride + column),
                source_stride,
                offset_pointer(target, column * target_stride + row),
                target_stride,
            )


@kernel
def _clear_lines(values: Any, first: int, end: int) -> None:
    for line in range(first, end):
        store(values, line * get_lane_count(values), get_zero_line(values))


@kernel
def _apply_to_cell(
    product: Product, flux: Any, out: Any, scratch: Any, row_count: int, partial_row_count: int
) -> None:
    # `scratch` holds the flux, a scaled copy or one term's product, the source, and the partial sums.
    group_count, group_range = product.group_count, (product.first_group, product.end_group)
    scaled, source = offset_pointer(scratch, row_count), offset_pointer(scratch, 2 * row_count)
    partials = offset_pointer(scratch, 3 * row_count)
    for group in range(group_count):
        scratch[group] = flux[group]
    for index in range(group_count, 3 * row_count + partial_row_count):
        scratch[index] = 0.0
    for term in range(product.term_count):
        program, factor, weight = read_term(product.terms, term)
        has_factor = get_address(factor) != 0
        if product.is_transposed:
            add_transposed_cell_panels(program, scratch, partials, scaled)
            for group in range(group_count):
                source[group] += scaled[group] * (weight * factor[group] if has_factor else weight)
                scaled[group] = 0.0
        else:
            for group in range(group_count if has_factor else 0):
                scaled[group] = scratch[group] * factor[group]
            add_cell_panels(program, group_range, weight, scaled if has_factor else scratch, partials, source)
    for group in range(product.first_group, product.end_group):
        out[group - product.first_group] = source[group]


@kernel
def _apply_to_tiles(
    product: Product, tile_count: int, flux: Tiles, partials: Tiles, out: Tiles, shapes: Tiles
) -> None:
    weights, no_shapes = Tiles(allocate_on_stack(16, flux.values), 0), Tiles(as_pointer(0, flux.values), 0)
    for term in range(product.term_count):
        program, factor, weight = read_term(product.terms, term)
        if product.is_transposed:
            add_transposed_panels(program, weight, factor, tile_count, flux, partials, out)
            continue
        store(weights.values, 0, get_zero_line(flux.values) + weight)
        add_panels(
            program,
            (to_int64(0), program.panel_count),
            (product.first_group, product.end_group),
            factor,
            tile_count,
            flux,
            partials,
            out,
            weights,
            shapes if term >= product.term_count - product.shaped_term_count else no_shapes,
        )


@kernel
def apply_terms(
    product: Product, cell_count: int, flux: Any, out: Any, out_stride: int, scratch_address: int
) -> None:
    """Compute a product for rows of flux.

    Parameters
    ----------
    product : Product
    cell_count : int
    flux : pointer to float32 or float64
        Shape [cell, group].
    out : pointer of the same type
        Overwritten with the product's range of groups for each cell. It may equal `flux`.
    out_stride : int
        Elements from one cell to the next in `out`.
    scratch_address : int
        Memory of `count_scratch_bytes`.
    """
    group_count, first_group, lanes = product.group_count, product.first_group, get_lane_count(flux)
    result_count, scratch_address = (
        product.end_group - first_group,
        scratch_address + LINE_BYTES - 1 & -LINE_BYTES,
    )
    batch_tile_count, row_count, partial_row_count = _plan_scratch(product, cell_count)
    tiled_count = cell_count
    if product.shaped_term_count == 0 and cell_count % lanes <= _MAX_SINGLE_CELL_COUNT:
        tiled_count -= cell_count % lanes
    tile_flux = Tiles(as_pointer(scratch_address, flux), (2 * row_count + partial_row_count) * lanes)
    tile_out = Tiles(offset_pointer(tile_flux.values, row_count * lanes), tile_flux.stride)
    partials = Tiles(offset_pointer(tile_out.values, row_count * lanes), tile_flux.stride)
    for first in range(0, tiled_count, max(1, batch_tile_count) * lanes):
        tile_count = min(batch_tile_count, (tiled_count - first + lanes - 1) // lanes)
        for tile in range(tile_count):
            cell, values = first + tile * lanes, offset_pointer(tile_flux.values, tile * tile_flux.stride)
            used_lanes = min(lanes, tiled_count - cell)
            _clear_lines(values, group_count if used_lanes == lanes else 0, 2 * row_count + partial_row_count)
            transpose_matrix(
                offset_pointer(flux, cell * group_count), group_count, values, lanes, used_lanes, group_count
            )
        shapes = Tiles(
            offset_pointer(as_pointer(product.shape_address, flux), first * group_count), group_count * lanes
        )
        _apply_to_tiles(product, tile_count, tile_flux, partials, tile_out, shapes)
        for tile in range(tile_count):
            cell, values = (
                first + tile * lanes,
                offset_pointer(tile_out.values, tile * tile_out.stride + first_group * lanes),
            )
            transpose_matrix(
                values,
                lanes,
                offset_pointer(out, cell * out_stride),
                out_stride,
                result_count,
                min(lanes, tiled_count - cell),
            )
    for cell in range(tiled_count, cell_count):
        _apply_to_cell(
            product,
            offset_pointer(flux, cell * group_count),
            offset_pointer(out, cell * out_stride),
            as_pointer(scratch_address, np.float64),
            row_count,
            partial_row_count,
        )
