"""Angular distributions of scattering, as tables that a Monte Carlo code can sample.

The Legendre series of a transfer with normalised moments f_l = S_l / S_0,

    f(mu) = sum_l (l + 1/2) f_l P_l(mu)

can be negative. OpenMC samples max(f, 0), which has a smaller mean cosine than f_1. The table

    t(mu) = c max(f(mu), 0) exp(s mu)

is non-negative and, with the slope s found by bisection, has the mean cosine f_1.
"""

from collections.abc import Iterator

import numpy as np
from numpy.polynomial import legendre

TABLE_POINT_COUNT = 65
_OPENMC_POINT_COUNT = 33  # of the table that OpenMC builds from a Legendre series
_MAX_MEAN_COSINE = 0.9895  # just below 1 - spacing / 3, that of a table with one non-zero value
_CHUNK_SIZE = 4096  # elements


def _build_quadrature(point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosines, and [point, 2] weights that give P0 and P1 of a piecewise linear table."""
    cosines, spacing = np.linspace(-1, 1, point_count, retstep=True)
    weights, centroids = np.full(point_count, spacing), cosines.copy()
    weights[[0, -1]] /= 2
    centroids[[0, -1]] += spacing / 3, -spacing / 3
    return cosines, np.stack([weights, weights * centroids], axis=1)


def _iterate_series(moments: np.ndarray, cosines: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield slices of the elements, each with f [element, point]. f is isotropic where P0 is zero."""
    basis = (legendre.legvander(cosines, len(moments) - 1) * (np.arange(len(moments)) + 0.5)).T
    for start in range(0, moments.shape[1], _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        p0 = moments[0, chunk]
        normalised = np.divide(
            moments[:, chunk], p0, out=np.zeros((len(moments), len(p0))), where=abs(p0) > 1e-200
        )
        normalised[0] = 1
        yield chunk, normalised.T @ basis


def _compute_mean_cosines(tables: np.ndarray, weights: np.ndarray) -> np.ndarray:
    integrals = tables @ weights
    return integrals[:, 1] / integrals[:, 0]


def _average_by_row(values: np.ndarray, p0: np.ndarray, sources: np.ndarray) -> np.ndarray:
    row_sums = np.bincount(sources, abs(p0))
    return np.bincount(sources, abs(p0) * values) / np.where(row_sums > 0, row_sums, 1)


def compute_clipping_shift(moments: np.ndarray, sources: np.ndarray) -> float:
    """Return the largest change that OpenMC's clipping makes in the mean cosine of a source group.

    Parameters
    ----------
    moments : np.ndarray
        Legendre moments, shape (moment, element).
    sources : np.ndarray
        Source group of each element, shape (element,).
    """
    cosines, weights = _build_quadrature(_OPENMC_POINT_COUNT)
    shifts = np.zeros(len(sources))
    for chunk, series in _iterate_series(moments, cosines):
        # The series integrates to 1, and the negative part is what clipping removes.
        removed = (-series).clip(0) @ weights
        mean_cosines = series @ weights[:, 1]
        shifts[chunk] = (mean_cosines + removed[:, 1]) / (1 + removed[:, 0]) - mean_cosines
    return float(abs(_average_by_row(shifts, moments[0], sources)).max())


def build_tables(moments: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Build non-negative tables that keep P0 of each element and the mean cosine of each source group.

    The mean cosine of an element is kept too, unless its row has one beyond the reach of a table.

    Parameters
    ----------
    moments : np.ndarray
        Legendre moments, shape (moment, element), in barns or 1/cm.
    sources : np.ndarray
        Source group of each element, shape (element,).

    Returns
    -------
    np.ndarray
        Values at evenly spaced cosines, shape (element, TABLE_POINT_COUNT), which integrate to P0.
    """
    cosines, weights = _build_quadrature(TABLE_POINT_COUNT)
    p0, p1 = moments[0], moments[1:2].sum(axis=0)
    exact = np.divide(p1, p0, out=np.zeros(len(p0)), where=abs(p0) > 1e-200)
    targets = exact.clip(-_MAX_MEAN_COSINE, _MAX_MEAN_COSINE)
    for _ in range(50):  # the other elements of a row make up for those that are clipped
        targets += _average_by_row(exact - targets, p0, sources)[sources]
        targets = targets.clip(-_MAX_MEAN_COSINE, _MAX_MEAN_COSINE)
    tables = np.empty((len(p0), TABLE_POINT_COUNT))
    for chunk, series in _iterate_series(moments, cosines):
        logarithms = np.log(series.clip(1e-9))  # the floor makes every mean cosine reachable
        low, high = np.full((2, len(series)), [[-8.0], [8.0]])  # bounds on asinh(s)
        for _ in range(32):
            middle = (low + high) / 2
            exponents = logarithms + np.sinh(middle)[:, None] * cosines
            tilted = np.exp((exponents - exponents.max(axis=1, keepdims=True)).clip(-100))
            is_below = _compute_mean_cosines(tilted, weights) < targets[chunk]
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        tables[chunk] = tilted * (p0[chunk] / (tilted @ weights[:, 0]))[:, None]
    return tables
