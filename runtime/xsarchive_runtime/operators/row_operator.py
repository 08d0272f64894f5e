"""Applies a material's operator to a caller's flux array, [..., group]."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from xsarchive_formats.errors import InputError
from xsarchive_runtime.backend.memory import allocate_aligned
from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.backend.threads import run_in_chunks
from xsarchive_runtime.operators.kernels import copy_to_tiles
from xsarchive_runtime.operators.premix_cache import premix_cache
from xsarchive_runtime.operators.term_table import TermTable, apply_to_rows
from xsarchive_runtime.operators.terms import MaterialOperator, NeuralTerms

# Receives the index of a batch's first cell, and the estimated relative error of each of its cells.
ErrorCheck = Callable[[int, np.ndarray], None]

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_CHUNK_CELL_COUNT = 2 * LANES  # threads divide whole tiles of either type, so that rounding is unaffected
_NEURAL_BATCH_VALUE_COUNT = 1 << 15  # flux values whose shapes are computed at a time, for the level 2 cache


def apply_operator(
    operator: MaterialOperator,
    group_count: int,
    flux: ArrayLike,
    out: np.ndarray | None,
    groups: range | None,
    transpose: bool,
    check_errors: ErrorCheck | None = None,
) -> np.ndarray:
    """Validate the arguments of `Material.scatter_source`, and compute the source.

    The arithmetic is float32 if the flux and the source are and the operator is linear; otherwise float64.
    `check_errors` is called for each batch of cells of a neural operator, before its source is written.
    """
    flux = np.asarray(flux)
    if flux.shape[-1:] != (group_count,) or flux.dtype.kind not in "fiu":
        raise InputError(f"flux must be real and [..., {group_count}], not {flux.dtype} {flux.shape}")
    if transpose:
        operator.check_linear("transpose")
    first_group, shape = 0, flux.shape
    if groups is not None:
        if not (
            isinstance(groups, range) and groups.step == 1 and 0 <= groups.start < groups.stop <= group_count
        ):
            raise InputError(
                f"groups must be a non-empty range of step 1 within range({group_count}), not {groups!r}"
            )
        first_group, shape = groups.start, (*shape[:-1], len(groups))
    dtype = _FLOAT32 if flux.dtype == _FLOAT32 else _FLOAT64
    if out is None:
        out, is_direct = np.empty(shape, dtype), True
    elif (
        isinstance(out, np.ndarray)
        and out.shape == shape
        and out.dtype in (_FLOAT64, _FLOAT32)
        and out.flags.writeable
    ):
        is_direct = out.flags.carray and (out is flux or not np.may_share_memory(out, flux))
    else:
        actual = f"{out.dtype} {out.shape}" if isinstance(out, np.ndarray) else type(out).__name__
        raise InputError(f"out must be writable, float32 or float64, and {shape}, not {actual}")
    if out.dtype != dtype or operator.neural is not None:
        dtype = _FLOAT64
    result = out if is_direct and out.dtype == dtype else np.empty(shape, dtype)
    if not (flux.dtype == dtype and flux.flags.c_contiguous and flux.flags.aligned):
        flux = np.array(flux, dtype, order="C")
    rows, sources = flux.reshape(-1, group_count), result.reshape(-1, shape[-1])
    table = premix_cache.get_table(operator, group_count, len(rows))
    if operator.neural is None and len(rows) <= _CHUNK_CELL_COUNT:
        apply_to_rows(table.rows, rows, sources, first_group, bool(transpose), 0, 0)
    else:
        _apply_in_chunks(table, operator.neural, rows, sources, first_group, bool(transpose), check_errors)
    if result is not out:
        out[...] = result
    return out


def _apply_in_chunks(
    table: TermTable,
    neural: NeuralTerms | None,
    flux: np.ndarray,
    out: np.ndarray,
    first_group: int,
    transpose: bool,
    check_errors: ErrorCheck | None,
) -> None:
    def apply_to_chunks(chunks: slice) -> None:
        cells = slice(chunks.start * _CHUNK_CELL_COUNT, chunks.stop * _CHUNK_CELL_COUNT)
        if neural is None:
            apply_to_rows(table.rows, flux[cells], out[cells], first_group, transpose, 0, 0)
        else:
            _apply_with_network(table, neural, flux, out, cells, first_group, check_errors)

    cell_operation_count = table.operation_count + (neural.network.operation_count if neural else 0)
    run_in_chunks(apply_to_chunks, -(-len(flux) // _CHUNK_CELL_COUNT), len(flux) * cell_operation_count)


def _apply_with_network(
    table: TermTable,
    neural: NeuralTerms,
    flux: np.ndarray,
    out: np.ndarray,
    chunk: slice,
    first_group: int,
    check_errors: ErrorCheck | None,
) -> None:
    flux, out = flux[chunk], out[chunk]
    cell_count, group_count = flux.shape
    tile_count = max(
        1, min(-(-cell_count // LANES), max(2, _NEURAL_BATCH_VALUE_COUNT // (group_count * LANES)))
    )
    batch, rate_count = allocate_aligned(2, tile_count, group_count, LANES), sum(1 for _ in neural.rates)
    for first in range(0, cell_count, tile_count * LANES):
        cells = slice(first, first + tile_count * LANES)
        tiles, shapes = batch[:, : -(-len(flux[cells]) // LANES)]
        copy_to_tiles(flux[cells], tiles)
        neural.network.compute_shapes(tiles, neural.label, shapes)
        if check_errors is not None:
            errors = neural.network.measure_errors(tiles, shapes, neural.mix_check_table())
            check_errors(chunk.start + first, errors[: len(flux[cells])])
        apply_to_rows(table.rows, flux[cells], out[cells], first_group, False, rate_count, shapes.ctypes.data)
