"""Encoding of an entry's vectors: the inverse of `xsarchive_formats.codecs.neural.vector_stream`."""

import numpy as np

from xsarchive_formats.codecs.bounded.model import STEP_UNIT
from xsarchive_formats.codecs.bounded.stream import StreamWriter
from xsarchive_formats.codecs.neural.vector_stream import MAX_ERROR_CODE

_SEARCH_WINDOW = 16  # earlier rows of the same state that are tried as predictors
_SIGN_CHANGE_BITS = 8


def round_step(step: float) -> float:
    """Return the largest step that a stream can store and that does not exceed `step`."""
    return max(1, int(step / STEP_UNIT)) * STEP_UNIT


class VectorEncoder:
    """Quantises the logarithmic rows on construction.

    Parameters
    ----------
    rows : ndarray, shape (state, row, group)
    steps : ndarray, shape (row,)
        Steps of the natural logarithm, from `round_step`.
    """

    def __init__(self, rows: np.ndarray, steps: np.ndarray) -> None:
        self._steps, row_count = steps, len(steps)
        flat = rows.reshape(-1, rows.shape[2])
        signs = np.vstack([np.sign(flat), np.zeros(flat.shape[1])]).astype(np.int64)
        logs = np.zeros(signs.shape)  # the last row stands for an omitted operand
        self._distances, self._levels, self._sign_changes = [], [], []
        for index, row in enumerate(flat):
            is_present, step = row != 0, steps[index % row_count]
            distances = _list_predictors(index, row_count)
            first, second, third = np.where(distances > 0, index - distances, -1).T
            predictions = (logs[first] + logs[second] - logs[third])[:, is_present]
            levels = np.rint((np.log(abs(row[is_present])) - predictions) / step)
            changes = np.diff(signs[index] - signs[first], prepend=0)
            bits = [np.log2(1 + abs(np.diff(levels, order))).sum(axis=1) for order in range(3)]
            initial_bits = np.log2(1 + abs(levels[:, :2])).sum(axis=1)
            best = np.argmin(
                np.min(bits, axis=0) + initial_bits + _SIGN_CHANGE_BITS * (changes != 0).sum(axis=1)
            )
            logs[index, is_present] = predictions[best] + levels[best] * step
            self._distances.append(distances[best])
            self._levels.append(levels[best].astype(np.int64))
            self._sign_changes.append(changes[best])

    def serialise_vectors(
        self, linear_values: np.ndarray, linear_steps: np.ndarray, errors: np.ndarray
    ) -> np.ndarray:
        """Return the stream, as uint8 [byte].

        Parameters
        ----------
        linear_values : ndarray, shape (state, 1 + order, group)
            The remainder, then the mean of each higher moment.
        linear_steps : ndarray, shape (1 + order,)
            Their steps, from `round_step`.
        errors : ndarray, shape (group,)
            The transfer errors, which are rounded to a power of 2.
        """
        writer, group_count = StreamWriter(), len(errors)
        writer.write_naturals(np.rint(np.concatenate([self._steps, linear_steps]) / STEP_UNIT))
        writer.write_naturals(np.array(self._distances).T)
        changes = np.concatenate(self._sign_changes)
        writer.write_positions(np.flatnonzero(changes))
        writer.write_integers(changes[changes != 0])
        writer.write_series(np.concatenate(self._levels), np.array([len(row) for row in self._levels]))
        levels = np.diff(np.rint(linear_values / linear_steps[:, None]).astype(np.int64), axis=0, prepend=0)
        writer.write_series(levels.ravel(), np.full(levels.size // group_count, group_count))
        codes = np.rint(1 - np.log2(np.maximum(errors, 2.0**-MAX_ERROR_CODE)))
        writer.write_series(codes.clip(0, MAX_ERROR_CODE).astype(np.int64))
        return writer.to_bytes()


def _list_predictors(index: int, row_count: int) -> np.ndarray:
    """Return the distances [candidate, 3] back to the rows A, B and C; 0 omits one."""
    nearby = range(1, min(index % row_count, _SEARCH_WINDOW) + 1)
    candidates = []
    if index >= row_count:
        candidates += [
            (row_count, 0, 0),
            *((row_count, distance, distance + row_count) for distance in nearby),
        ]
    if index >= 2 * row_count:
        candidates.append((row_count, row_count, 2 * row_count))
    return np.array([*candidates, (0, 0, 0), *((distance, 0, 0) for distance in nearby)])
