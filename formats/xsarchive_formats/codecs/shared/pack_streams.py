"""The integer stream of a pack. Each column is predicted along the state axes, and from earlier columns.

A column's codes, less its offset, are differenced 0 to 2 times along each axis. With d these differences,

    residual[c] = d[c] - ((sum_k weight[c, k] d[c - distance[c, k]] + 2^11) >> 12)
"""

import math

import numpy as np

from xsarchive_formats.codecs.bounded.stream import StreamReader, StreamWriter
from xsarchive_formats.codecs.shared.layout import Layout, count_values
from xsarchive_formats.codecs.shared.pack import MAX_DECIMAL_DIGITS, MAX_STATE_SIZE, ColumnKind, Pack
from xsarchive_formats.errors import InputError

_MAX_ORDER = 2
_REFERENCE_COUNT = 4
_WEIGHT_BITS = 12
_REFERENCE_BITS = 30  # the saving that pays for a reference
_BATCH_SIZE, _WINDOW_SIZE = 256, 1024  # columns whose references are chosen together, and their candidates
_MAX_DIFFERENCE = 1 << 38


def write_pack(pack: Pack) -> np.ndarray:
    """Return the stream of `pack`, as a uint8 array. Its layout and shape are not part of it."""
    is_varying = (pack.signs != pack.signs[:, :1]).any(axis=1)
    # The code of a zero is unused. It repeats a neighbour, which takes the fewest bits.
    is_nonzero = pack.signs != 0
    sources = np.where(is_nonzero, np.arange(is_nonzero.shape[1]), is_nonzero.argmax(axis=1)[:, None])
    codes = np.take_along_axis(pack.codes * is_nonzero, np.maximum.accumulate(sources, axis=1), axis=1)
    offsets = np.median(codes, axis=1).astype(np.int64)
    orders, differences = _choose_orders((codes - offsets[:, None]).reshape(-1, *pack.shape))
    differences = differences.reshape(codes.shape)
    distances, weights = _choose_references(differences)
    writer = StreamWriter()
    writer.write_naturals([pack.step_code])
    writer.write_positions(pack.positions)
    writer.write_series(pack.kinds)
    writer.write_integers(np.where(is_varying, 2, pack.signs[:, 0]) - 1)
    writer.write_integers(pack.signs[is_varying] - 1)
    writer.write_series(offsets)
    writer.write_naturals(orders.T)
    writer.write_naturals(distances.T)
    writer.write_integers(weights.T[distances.T > 0])
    references = np.arange(len(codes))[:, None] - distances
    writer.write_integers(differences - _predict_columns(weights, differences[references]))
    return writer.to_bytes()


def read_pack(reader: StreamReader, layout: Layout, shape: tuple[int, ...], group_count: int) -> Pack:
    """Invert `write_pack`, for the arrays of `layout` and the members and axes of `shape`."""
    for name in ("scatter", *["fission"] * ("fission" in layout)):
        moment_count, *sizes = layout.get(name) or (0,)
        if not moment_count or (*sizes, *layout.get(f"shifts/{name}", ())) != (group_count,) * 3:
            raise InputError(f"its {name} matrix or its shifts are missing, or not of {group_count} groups")
    if count_values(layout) > MAX_STATE_SIZE:
        raise InputError(f"a state has over {MAX_STATE_SIZE:,} values")
    step_code, positions = reader.read_natural(), reader.read_positions(count_values(layout))
    column_count, state_count = len(positions), math.prod(shape)
    reader.check_remaining(max(column_count, 1) * state_count)
    kinds, signs = reader.read_series(column_count), reader.read_integers(column_count) + 1
    is_varying, signs = signs == 2, np.repeat(signs[:, None], state_count, axis=1)
    signs[is_varying] = reader.read_integers(int(is_varying.sum()) * state_count).reshape(-1, state_count) + 1
    if (abs(signs) > 1).any() or ((kinds < 0) | (kinds > ColumnKind.INTEGER + MAX_DECIMAL_DIGITS)).any():
        raise InputError("a column has an unknown kind or sign")
    offsets = reader.read_series(column_count)
    orders = reader.read_naturals(len(shape) * column_count, _MAX_ORDER).reshape(len(shape), column_count)
    distances = reader.read_naturals(_REFERENCE_COUNT * column_count).reshape(_REFERENCE_COUNT, column_count)
    references, weights = np.arange(column_count) - distances, np.zeros_like(distances)
    if (references < 0).any():
        raise InputError("a column refers to one before the first")
    weights[distances > 0] = reader.read_integers(int(np.count_nonzero(distances)))
    codes = reader.read_integers(column_count * state_count).reshape(column_count, state_count).copy()
    for column in np.flatnonzero(distances.any(axis=0)):
        codes[column] += _predict_columns(weights[:, column], codes[references[:, column]])
    grid = codes.reshape(column_count, *shape)
    for axis, axis_orders in enumerate(orders, start=1):
        lines = np.moveaxis(grid, axis, 1)
        for order in range(_MAX_ORDER, 0, -1):
            is_summed = axis_orders >= order
            lines[is_summed, order - 1 :] = lines[is_summed, order - 1 :].cumsum(axis=1)
    return Pack(layout, shape, step_code, positions, kinds, signs.astype(np.int8), codes + offsets[:, None])


def _predict_columns(weights: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Combine `references`, shape (..., reference, state), with `weights`, shape (..., reference)."""
    return ((weights[..., None] * references).sum(axis=-2) + (1 << _WEIGHT_BITS - 1)) >> _WEIGHT_BITS


def _estimate_bits(columns: np.ndarray) -> np.ndarray:
    axes, magnitudes = tuple(range(1, columns.ndim)), abs(columns).astype(np.float32)
    is_storable = magnitudes.max(axis=axes) < _MAX_DIFFERENCE
    return np.where(is_storable, np.log2(1 + 3 * magnitudes).sum(axis=axes), np.inf)


def _choose_orders(grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Difference `grid`, shape (column, ...), greedily. Return the orders, shape (column, axis), and it."""
    orders, bits = np.zeros((len(grid), grid.ndim - 1), np.int64), _estimate_bits(grid)
    for order in range(1, _MAX_ORDER + 1):
        for axis in sorted(range(1, grid.ndim), key=lambda axis: -grid.shape[axis]):
            (columns,) = (orders[:, axis - 1] == order - 1).nonzero()
            trial = grid[columns]
            lines = np.moveaxis(trial, axis, 1)
            lines[:, order:] = np.diff(lines[:, order - 1 :], axis=1)
            trial_bits = _estimate_bits(trial)
            is_better = trial_bits < bits[columns] - 2
            columns = columns[is_better]
            grid[columns], bits[columns] = trial[is_better], trial_bits[is_better]
            orders[columns, axis - 1] = order
    return orders, grid


def _choose_references(differences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return distances and weights, each of shape (column, reference), by orthogonal matching pursuit."""
    column_count, state_count = differences.shape
    distances, weights = np.zeros((2, column_count, _REFERENCE_COUNT), np.int64)
    # The first state, and the start of each axis, have large differences that must not dominate the fit.
    robust = differences.astype(np.float64)
    robust /= 1 + 3 * np.median(abs(robust), axis=1, keepdims=True)
    robust /= np.maximum(np.sqrt((robust**2).mean(axis=0)), 1) if column_count else 1
    column_scales = 1 + 3 * np.median(abs(differences), axis=1)
    norms = np.maximum(np.linalg.norm(robust, axis=1), 1e-9)
    unit_columns, column_scales = robust / norms[:, None], column_scales * norms
    for first in range(0, column_count * (state_count >= 8), _BATCH_SIZE):
        columns = np.arange(first, min(first + _BATCH_SIZE, column_count))
        window = np.arange(max(first - _WINDOW_SIZE, 0), columns[-1] + 1)
        bits, remainders = _estimate_bits(differences[columns]), unit_columns[columns]
        references = np.empty((len(columns), 0), np.int64)
        for count in range(1, _REFERENCE_COUNT + 1):
            scores = abs(remainders @ unit_columns[window].T) * (window < columns[:, None])
            references = np.column_stack([references, window[scores.argmax(axis=1)]])
            features = unit_columns[references]
            gram = features @ features.transpose(0, 2, 1) + 1e-12 * np.eye(count)
            fit = np.linalg.solve(gram, features @ unit_columns[columns, :, None])
            remainders = unit_columns[columns] - (fit * features).sum(axis=1)
            real_weights = fit[..., 0] * column_scales[columns, None] / column_scales[references]
            trial = np.rint(real_weights.clip(-4096, 4096) * 2**_WEIGHT_BITS).astype(np.int64)
            trial *= references < columns[:, None]
            trial_bits = _estimate_bits(
                differences[columns] - _predict_columns(trial, differences[references])
            )
            is_better = trial_bits + _REFERENCE_BITS < bits
            columns, references, remainders = columns[is_better], references[is_better], remainders[is_better]
            bits, weights[columns, :count] = trial_bits[is_better], trial[is_better]
            distances[columns, :count] = (columns[:, None] - references) * (trial[is_better] != 0)
    return distances, weights
