"""Anderson acceleration of a fixed-point iteration x = G(x).

With weights W and residuals r_n = W (G(x_n) - x_n), let the columns of dR and dG be the differences of
the last m residuals and of the last m images G(x). Each step is

    gamma = argmin |r_n - dR gamma|,    x_(n+1) = G(x_n) - dG gamma.

The normal equations are solved by a Cholesky factorisation that skips linearly dependent columns.
"""

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.threads import choose_thread_count, run_in_parallel

_HISTORY_BYTES = 32 << 20
_DEPTH_RANGE = (12, 60)
_MIN_PIVOT_RATIO = 1e-11  # a column whose pivot is below this fraction of its squared norm is skipped
_OPERATIONS_PER_VALUE = 4  # cost of reading one history value, in multiply-adds
_CHUNK_SIZE = 2048  # values per block, sized for the level 1 cache


def _choose_history_depth(size: int) -> int:
    return int(np.clip(_HISTORY_BYTES // (8 * max(size, 1)), *_DEPTH_RANGE))


class AndersonAccelerator:
    """Minimises the weighted residual norm over the recent iterates.

    Parameters
    ----------
    weights : numpy.ndarray
        Weight of each state component in the norm, shape [state].
    """

    def __init__(self, weights: np.ndarray) -> None:
        depth = _choose_history_depth(len(weights))
        self._weights = weights
        # float32 suffices for differences, and halves the memory traffic that dominates the cost.
        self._history = np.empty((2, depth, len(weights)), np.float32)
        self._latest = np.zeros((2, len(weights)))
        self._gram = np.zeros((depth, depth))
        self._scratch = np.zeros((depth + 3, depth))
        self._step_count = 0

    def advance_state(self, state: np.ndarray, image: np.ndarray) -> float:
        """Replace the state by the next iterate.

        Parameters
        ----------
        state : numpy.ndarray
            The iterate x, shape [state]; updated in place.
        image : numpy.ndarray
            G(x), shape [state]; overwritten with the absolute step of each component.

        Returns
        -------
        float
            The larger of the weighted norms of the residual and of the step. The step estimates the error.
        """
        depth = len(self._gram)
        count, newest = min(self._step_count, depth), (self._step_count - 1) % depth
        self._step_count += 1
        thread_count = choose_thread_count(len(state) * (count + 4) * _OPERATIONS_PER_VALUE)
        bounds = [len(state) * thread_index // thread_count for thread_index in range(thread_count + 1)]
        arrays = (state, image, self._weights)
        products, squares = np.zeros((thread_count, 2, depth)), np.zeros((2, thread_count))

        def record_chunk(thread_index: int) -> None:
            span, sums = (bounds[thread_index], bounds[thread_index + 1]), products[thread_index]
            squares[0, thread_index] = _record_differences(
                *arrays, self._latest, self._history, newest, count, span, sums
            )

        def combine_chunk(thread_index: int) -> None:
            span = (bounds[thread_index], bounds[thread_index + 1])
            squares[1, thread_index] = _combine_differences(
                *arrays, self._history[1], self._scratch[-2], count, span
            )

        run_in_parallel(record_chunk, thread_count)
        self._gram[newest], self._scratch[-1] = products.sum(axis=0)
        self._gram[:, newest] = self._gram[newest]
        _solve_least_squares(self._gram, self._scratch, newest, count)
        run_in_parallel(combine_chunk, thread_count)
        return float(np.sqrt(squares.sum(axis=1).max()))


@kernel
def _record_differences(
    state: np.ndarray,
    image: np.ndarray,
    weights: np.ndarray,
    latest: np.ndarray,
    history: np.ndarray,
    newest: int,
    count: int,
    span: tuple[int, int],
    products: np.ndarray,
) -> float:
    """Store the newest differences, and add dR^T times the newest one and the residual to `products`."""
    square = 0.0
    for first in range(span[0], span[1], _CHUNK_SIZE):
        part = slice(first, min(first + _CHUNK_SIZE, span[1]))
        old, new, weight = state[part], image[part], weights[part]
        residuals, images = latest[0, part], latest[1, part]
        residual_change, image_change = history[0, newest, part], history[1, newest, part]
        for index in range(len(old)):
            residual = weight[index] * (new[index] - old[index])
            residual_change[index] = residual - residuals[index]
            residuals[index] = residual
            square += residual * residual
        for index in range(len(old)):
            image_change[index] = weight[index] * (new[index] - images[index])
            images[index] = new[index]
        for column in range(count):
            earlier = history[0, column, part]
            with_change = with_residual = 0.0
            for index in range(len(old)):
                with_change += np.float64(earlier[index]) * np.float64(residual_change[index])
                with_residual += np.float64(earlier[index]) * residuals[index]
            products[0, column] += with_change
            products[1, column] += with_residual
    return square


@kernel
def _solve_least_squares(gram: np.ndarray, scratch: np.ndarray, newest: int, count: int) -> None:
    """Solve the normal equations by Cholesky, newest column first, skipping dependent columns."""
    depth = len(gram)
    products, coefficients, reduced = scratch[depth + 2], scratch[depth + 1], scratch[depth]
    for age in range(count):
        column = (newest - age) % depth
        pivot, value = gram[column, column], products[column]
        for newer in range(age):
            entry = gram[column, (newest - newer) % depth]
            for inner in range(newer):
                entry -= scratch[age, inner] * scratch[newer, inner]
            scratch[age, newer] = entry * scratch[newer, newer]
            pivot -= scratch[age, newer] ** 2
            value -= scratch[age, newer] * reduced[newer]
        scratch[age, age] = 1 / np.sqrt(pivot) if pivot > _MIN_PIVOT_RATIO * gram[column, column] else 0.0
        reduced[age] = value * scratch[age, age]
    for age in range(count - 1, -1, -1):
        value = reduced[age]
        for older in range(age + 1, count):
            value -= scratch[older, age] * coefficients[(newest - older) % depth]
        coefficients[(newest - age) % depth] = value * scratch[age, age]


@kernel
def _combine_differences(
    state: np.ndarray,
    image: np.ndarray,
    weights: np.ndarray,
    changes: np.ndarray,
    coefficients: np.ndarray,
    count: int,
    span: tuple[int, int],
) -> float:
    square = 0.0
    for first in range(span[0], span[1], _CHUNK_SIZE):
        part = slice(first, min(first + _CHUNK_SIZE, span[1]))
        old, new, weight = state[part], image[part], weights[part]
        for index in range(len(old)):
            new[index] = weight[index] * (new[index] - old[index])
        for column in range(count):
            change, coefficient = changes[column, part], coefficients[column]
            for index in range(len(old)):
                new[index] -= coefficient * change[index]
        for index in range(len(old)):
            square += new[index] * new[index]
            step = new[index] / weight[index]
            old[index] += step
            new[index] = abs(step)
    return square
