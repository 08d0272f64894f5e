"""Kernels that apply the panels of one program, to tiles of cells or to a single cell.

    out[row + i] += weight * sum_c factor[columns[c]] * coefficients[c, i] * input[columns[c]],    i < PANEL.

One row of a tile is a line: one cache line and one SIMD vector, of 8 cells in float64 or 16 in float32.
Tiles are computed in their own type, and a single cell in float64.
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
from xsarchive_runtime.backend.simd import (
    LINE_BYTES,
    fma,
    get_lane_count,
    get_zero_line,
    load4,
    load_line,
    splat4,
    store,
    sum_lanes,
)
from xsarchive_runtime.operators.program import (
    END,
    END_TO,
    FIRST,
    FIRST_TO,
    MIDDLE,
    PANEL,
    PANEL_FIELD_COUNT,
    PARTIAL_ROW,
    ProgramView,
)

_SEGMENT_COLUMN_COUNT = 256  # columns of a panel that are converted at a time, on the stack
_SEGMENT_VALUE_COUNT = _SEGMENT_COLUMN_COUNT * PANEL


class Tiles(NamedTuple):
    """Consecutive tiles [tile, row, lane], inside a kernel."""

    values: Any  # pointer to row 0 of the first tile
    stride: int  # elements from one tile to the next


@kernel
def load_coefficients(program: ProgramView, column: int) -> Any:
    """Return the PANEL coefficients of `column` as a float64 vector."""
    if program.coefficient_bytes == 4:
        return load4(as_pointer(program.coefficient_address, np.float32), column * PANEL)
    return load4(as_pointer(program.coefficient_address, np.float64), column * PANEL)


@kernel
def is_panel_needed(panel: Any, first_to: int, end_to: int) -> bool:
    """Return whether a panel contributes to the panels that write the groups `first_to` to `end_to`."""
    return panel[END_TO] > first_to & -PANEL and panel[FIRST_TO] & -PANEL < end_to


@kernel
def _convert_segment(
    program: ProgramView, first: int, middle: int, end: int, factor: Any, buffer: Any
) -> Any:
    """Return the coefficients from column `first`, in the type of `buffer` and scaled by `factor`."""
    if get_address(factor) == 0:
        if program.coefficient_bytes * get_lane_count(buffer) == LINE_BYTES:
            return offset_pointer(as_pointer(program.coefficient_address, buffer), first * PANEL)
        middle = first
    for column in range(first, middle):
        scaled = load_coefficients(program, column) * factor[program.columns[column]]
        store(buffer, (column - first) * PANEL, scaled)
    for column in range(middle, end):
        store(buffer, (column - first) * PANEL, load_coefficients(program, column))
    return buffer


@kernel
def _multiply_columns(columns: Any, coefficients: Any, first: int, end: int, rows: Any, sums: Any) -> Any:
    a, b, c, d = sums
    for column in range(first, end):
        value = load_line(rows, columns[column] * get_lane_count(rows))
        a += value * coefficients[column * PANEL]
        b += value * coefficients[column * PANEL + 1]
        c += value * coefficients[column * PANEL + 2]
        d += value * coefficients[column * PANEL + 3]
    return a, b, c, d


@kernel
def add_panels(
    program: ProgramView,
    panel_range: tuple[int, int],
    group_range: tuple[int, int],
    factor: Any,
    tile_count: int,
    flux: Tiles,
    partials: Tiles,
    out: Tiles,
    weights: Tiles,
    shapes: Tiles,
) -> None:
    """Add the product of a range of panels to tiles.

    Parameters
    ----------
    program : ProgramView
    panel_range : tuple[int, int]
        The first panel and one past the last.
    group_range : tuple[int, int]
        The outgoing groups that are required. Others of the same panels are written too.
    factor : pointer
        Shape [from], or null.
    tile_count : int
    flux : Tiles
        One row for each group.
    partials : Tiles
        The partial sums, which the next range of panels may read.
    out : Tiles
        One row for each group.
    weights : Tiles
        One row, which multiplies the product.
    shapes : Tiles
        One row for each group, which multiplies the product; or null.
    """
    lanes, zero = get_lane_count(flux.values), get_zero_line(flux.values)
    buffer = allocate_on_stack(_SEGMENT_VALUE_COUNT, flux.values)
    for panel_index in range(panel_range[0], panel_range[1]):
        panel = offset_pointer(program.panels, panel_index * PANEL_FIELD_COUNT)
        if not is_panel_needed(panel, group_range[0], group_range[1]):
            continue
        partial_row, first_to, to_count = panel[PARTIAL_ROW], panel[FIRST_TO], panel[END_TO] - panel[FIRST_TO]
        for first in range(to_int64(panel[FIRST]), to_int64(panel[END]), _SEGMENT_COLUMN_COUNT):
            end = min(first + _SEGMENT_COLUMN_COUNT, panel[END])
            middle, is_first_segment = min(max(panel[MIDDLE], first), end), first == panel[FIRST]
            coefficients = _convert_segment(program, first, middle, end, factor, buffer)
            columns = offset_pointer(program.columns, first)
            for tile in range(tile_count):
                tile_flux = offset_pointer(flux.values, tile * flux.stride)
                tile_partials = offset_pointer(partials.values, tile * partials.stride)
                sums = _multiply_columns(
                    columns, coefficients, 0, middle - first, tile_flux, (zero, zero, zero, zero)
                )
                sums = _multiply_columns(
                    columns, coefficients, middle - first, end - first, tile_partials, sums
                )
                if partial_row >= 0:
                    for index in range(PANEL):
                        offset = (partial_row + index) * lanes
                        previous = zero if is_first_segment else load_line(tile_partials, offset)
                        store(tile_partials, offset, previous + sums[index])
                    continue
                weight = load_line(weights.values, tile * weights.stride)
                target = offset_pointer(out.values, tile * out.stride + first_to * lanes)
                if to_count == PANEL and get_address(shapes.values) == 0:
                    for index in range(PANEL):
                        store(target, index * lanes, load_line(target, index * lanes) + sums[index] * weight)
                    continue
                for index in range(PANEL):
                    if index < to_count:
                        value = sums[index] * weight
                        if get_address(shapes.values):
                            value *= load_line(
                                shapes.values, tile * shapes.stride + (first_to + index) * lanes
                            )
                        store(target, index * lanes, load_line(target, index * lanes) + value)


@kernel
def _distribute_columns(
    columns: Any, coefficients: Any, first: int, end: int, rows: Any, inputs: Any
) -> None:
    a, b, c, d = inputs
    for column in range(first, end):
        offset, index = columns[column] * get_lane_count(rows), column * PANEL
        value = load_line(rows, offset) + a * coefficients[index] + b * coefficients[index + 1]
        store(rows, offset, value + c * coefficients[index + 2] + d * coefficients[index + 3])


@kernel
def add_transposed_panels(
    program: ProgramView,
    weight: float,
    factor: Any,
    tile_count: int,
    flux: Tiles,
    partials: Tiles,
    out: Tiles,
) -> None:
    """Add the product of the transposed matrix to tiles, by running the panels backwards.

    Parameters
    ----------
    program : ProgramView
    weight : float
    factor : pointer
        Shape [from], or null.
    tile_count : int
    flux : Tiles
        One row for each outgoing group of the matrix, padded with zeros to a multiple of PANEL.
    partials : Tiles
        Zero on entry and on return.
    out : Tiles
        One row for each incoming group of the matrix.
    """
    lanes, buffer = get_lane_count(flux.values), allocate_on_stack(_SEGMENT_VALUE_COUNT, flux.values)
    for panel_index in range(program.panel_count - 1, -1, -1):
        panel = offset_pointer(program.panels, panel_index * PANEL_FIELD_COUNT)
        is_partial = panel[PARTIAL_ROW] >= 0
        inputs, row, scale = (
            (partials, panel[PARTIAL_ROW], 1.0) if is_partial else (flux, panel[FIRST_TO], weight)
        )
        for first in range(to_int64(panel[FIRST]), to_int64(panel[END]), _SEGMENT_COLUMN_COUNT):
            end = min(first + _SEGMENT_COLUMN_COUNT, panel[END])
            middle = min(max(panel[MIDDLE], first), end)
            coefficients = _convert_segment(program, first, middle, end, factor, buffer)
            columns = offset_pointer(program.columns, first)
            for tile in range(tile_count):
                rows = offset_pointer(inputs.values, tile * inputs.stride + row * lanes)
                lines = (
                    load_line(rows, 0) * scale,
                    load_line(rows, lanes) * scale,
                    load_line(rows, 2 * lanes) * scale,
                    load_line(rows, 3 * lanes) * scale,
                )
                tile_out = offset_pointer(out.values, tile * out.stride)
                tile_partials = offset_pointer(partials.values, tile * partials.stride)
                _distribute_columns(columns, coefficients, 0, middle - first, tile_out, lines)
                _distribute_columns(columns, coefficients, middle - first, end - first, tile_partials, lines)
                for index in range(PANEL if is_partial and end == panel[END] else 0):
                    store(rows, index * lanes, get_zero_line(rows))


@kernel
def _multiply_cell_columns(columns: Any, coefficients: Any, first: int, end: int, inputs: Any) -> Any:
    # Four independent sums hide the latency of the multiply-adds.
    a = b = c = d = splat4(0.0)
    unrolled_end = first + (end - first & -4)
    for column in range(first, unrolled_end, 4):
        a = fma(load4(coefficients, column * PANEL), splat4(inputs[columns[column]]), a)
        b = fma(load4(coefficients, (column + 1) * PANEL), splat4(inputs[columns[column + 1]]), b)
        c = fma(load4(coefficients, (column + 2) * PANEL), splat4(inputs[columns[column + 2]]), c)
        d = fma(load4(coefficients, (column + 3) * PANEL), splat4(inputs[columns[column + 3]]), d)
    for column in range(unrolled_end, end):
        a = fma(load4(coefficients, column * PANEL), splat4(inputs[columns[column]]), a)
    return (a + b) + (c + d)


@kernel
def _multiply_cell_panel(
    program: ProgramView, coefficients: Any, panel: Any, flux: Any, partials: Any
) -> Any:
    return _multiply_cell_columns(
        program.columns, coefficients, to_int64(panel[FIRST]), to_int64(panel[MIDDLE]), flux
    ) + _multiply_cell_columns(
        program.columns, coefficients, to_int64(panel[MIDDLE]), to_int64(panel[END]), partials
    )


@kernel
def add_cell_panels(
    program: ProgramView, group_range: tuple[int, int], weight: float, flux: Any, partials: Any, out: Any
) -> None:
    """Add the product for one cell, vectorised over the outputs of each panel.

    Parameters
    ----------
    program : ProgramView
    group_range : tuple[int, int]
        The outgoing groups that are required. Others of the same panels are written too.
    weight : float
    flux, partials, out : pointer to float64
        `out` is padded to a multiple of PANEL.
    """
    for panel_index in range(program.panel_count):
        panel = offset_pointer(program.panels, panel_index * PANEL_FIELD_COUNT)
        if not is_panel_needed(panel, group_range[0], group_range[1]):
            continue
        if program.coefficient_bytes == 4:
            sums = _multiply_cell_panel(
                program, as_pointer(program.coefficient_address, np.float32), panel, flux, partials
            )
        else:
            sums = _multiply_cell_panel(
                program, as_pointer(program.coefficient_address, np.float64), panel, flux, partials
            )
        if panel[PARTIAL_ROW] >= 0:
            store(partials, panel[PARTIAL_ROW], sums)
        else:
            store(out, panel[FIRST_TO], load4(out, panel[FIRST_TO]) + sums * weight)


@kernel
def add_transposed_cell_panels(program: ProgramView, flux: Any, partials: Any, out: Any) -> None:
    """Add the product of the transposed matrix for one cell.

    Parameters
    ----------
    program : ProgramView
    flux, partials, out : pointer to float64
        `flux` is padded with zeros to a multiple of PANEL. `partials` is zero on entry and on return.
    """
    for panel_index in range(program.panel_count - 1, -1, -1):
        panel = offset_pointer(program.panels, panel_index * PANEL_FIELD_COUNT)
        if panel[PARTIAL_ROW] >= 0:
            inputs = load4(partials, panel[PARTIAL_ROW])
            store(partials, panel[PARTIAL_ROW], splat4(0.0))
        else:
            inputs = load4(flux, panel[FIRST_TO])
        for column in range(panel[FIRST], panel[END]):
            target = out if column < panel[MIDDLE] else partials
            target[program.columns[column]] += sum_lanes(load_coefficients(program, column) * inputs)
