"""Low-rank approximation of one rectangular block of a matrix.

With row scales r and column scales c that give each row and column of A / (r c^T) a mean of 1,

    A[i, j] ~ r[i] c[j] (1 + sum_k 2^(-g[k] / GAIN_DIVISIONS) u[k, i] v[k, j]),

where u and v are singular vectors rounded to integers and g are integer gains. The rank minimises the bits
of the vectors, plus those of the corrections to elements outside the tolerance, plus WORK_BITS for each
multiply-add per cell.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.bounded.model import GAIN_DIVISIONS, SCALE_DIVISIONS

# Costs are in bits. One multiply-add per cell is charged this many, to trade size against solve time.
WORK_BITS = 3.0
_BLOCK_BITS = 100.0
_SCALE_BITS = 5.0
_CORRECTION_BITS = 8.0
_MAX_RANK = 24
# Terms cancel at elements far below the product of their scales, where float32 factors lose accuracy.
_MIN_BALANCED_VALUE = 0.02
_MAX_CORRECTION = 0.6  # maximum relative error before correction; limits cancellation
_VECTOR_STEP = 0.2  # element error from rounding a term's vectors, in quantisation steps
_FIT_TOLERANCE = 0.45  # maximum error of a fit before rounding, in quantisation steps


class BlockBounds(NamedTuple):
    """Rows [top, bottom) and columns [left, right) of a matrix."""

    top: int
    bottom: int
    left: int
    right: int

    def slice_matrices(self, matrices: np.ndarray) -> np.ndarray:
        """Return the view of `matrices[..., from, to]` within the bounds."""
        return matrices[..., self.top : self.bottom, self.left : self.right]

    def count_multiply_adds(self, rank: int) -> int:
        """Return the multiply-adds per cell at `rank`. Kernels process incoming vectors in sets of four."""
        return rank * (self.right - self.left) + -(-rank // 4) * 4 * (self.bottom - self.top)


class QuantisedTerms(NamedTuple):
    """Integer vectors whose outer products, scaled by their gains, sum to a matrix."""

    incoming: np.ndarray  # [term, row]
    outgoing: np.ndarray  # [term, column]
    gains: np.ndarray

    def to_dense(self) -> np.ndarray:
        """Return the sum of the terms, [row, column]."""
        return (self.incoming.T * np.exp2(-self.gains / GAIN_DIVISIONS)) @ self.outgoing


@dataclass(frozen=True, eq=False)
class FittedBlock:
    """P0 within `bounds`, at all temperatures, as row scale * column scale * (1 + terms)."""

    bounds: BlockBounds
    rows: np.ndarray  # bool [state, from]: rows within the bounds that the block covers
    columns: np.ndarray
    row_scales: np.ndarray  # for the covered rows and columns only, like the terms
    column_scales: np.ndarray
    terms: QuantisedTerms
    cost: float

    def gather_covered(self, matrices: np.ndarray) -> np.ndarray:
        """Return the covered elements of `matrices[state, from, to]`, with the rows of all states stacked."""
        return self.bounds.slice_matrices(matrices)[self.rows][:, self.columns]

    def compute_scales(self, step: float) -> np.ndarray:
        """Return row scale * column scale, [covered row, covered column], for quantisation step `step`."""
        unit = step / SCALE_DIVISIONS
        return np.outer(np.exp(self.row_scales * unit), np.exp(self.column_scales * unit))


def fit_block(matrices: np.ndarray, bounds: BlockBounds, step: float) -> FittedBlock | None:
    """Fit the block of minimum cost to a positive submatrix within `bounds`.

    Parameters
    ----------
    matrices : ndarray
        P0 matrices [state, from, to].
    bounds : BlockBounds
        Rows and columns to consider.
    step : float
        Quantisation step of the natural logarithm of an element (dimensionless).

    Returns
    -------
    FittedBlock | None
        None if the submatrix is too small or has no accurate fit.
    """
    rows, columns = _find_positive_submatrix(bounds.slice_matrices(matrices) > 0)
    used_rows, used_columns = np.flatnonzero(rows.any(axis=0)), np.flatnonzero(columns)
    if min(len(used_rows), len(used_columns)) < 3:
        return None
    values = bounds.slice_matrices(matrices)[rows][:, columns]
    row_scales, column_scales = _compute_balancing_scales(values)
    balanced = values / row_scales[:, None] / column_scales
    if not balanced.min() > _MIN_BALANCED_VALUE:
        return None
    top, bottom, left, right = used_rows[0], used_rows[-1] + 1, used_columns[0], used_columns[-1] + 1
    trimmed = BlockBounds(bounds.top + top, bounds.top + bottom, bounds.left + left, bounds.left + right)
    terms, cost = fit_terms(balanced - 1, balanced, step, len(matrices), trimmed, has_constant=True)
    # Rounding the terms can cause large relative errors at the smallest elements.
    if not (np.isfinite(cost) and abs((1 + terms.to_dense()) / balanced - 1).max() < _MAX_CORRECTION):
        return None
    unit = step / SCALE_DIVISIONS
    return FittedBlock(
        trimmed,
        rows[:, top:bottom],
        columns[left:right],
        np.rint(np.log(row_scales) / unit).astype(np.int64),
        np.rint(np.log(column_scales) / unit).astype(np.int64),
        terms,
        cost + _BLOCK_BITS + _SCALE_BITS * (len(used_rows) + len(used_columns)),
    )


def fit_terms(
    target: np.ndarray,
    scale: np.ndarray,
    step: float,
    state_count: int,
    bounds: BlockBounds,
    has_constant: bool = False,
) -> tuple[QuantisedTerms, float]:
    """Fit the terms of minimum cost, counting a correction for each error above `scale * step / 2`.

    Parameters
    ----------
    target : ndarray
        Values to approximate, [row, column], with the rows of all states stacked.
    scale : ndarray
        Magnitude that each error is relative to, [row, column].
    step : float
        Quantisation step of the natural logarithm of an element (dimensionless).
    state_count : int
        Number of states in `target`.
    bounds : BlockBounds
        Extent of the block, for the multiply-add count.
    has_constant : bool
        Whether a constant term is added. Corrections are then multiplicative, so the fit must have the sign
        and approximate magnitude of `scale`.

    Returns
    -------
    tuple[QuantisedTerms, float]
        The terms, and their cost in bits per state.
    """
    height, width = target.shape
    allowed_errors = _FIT_TOLERANCE * step * scale

    def estimate_cost(residual: np.ndarray, rank: int) -> float:
        error_ratios = abs(residual) / allowed_errors
        violations = error_ratios[error_ratios > 1]
        if has_constant and violations.max(initial=0) * _FIT_TOLERANCE * step > _MAX_CORRECTION:
            return np.inf
        corrections = (_CORRECTION_BITS + 3 * WORK_BITS) * len(violations) + np.log2(violations).sum()
        return WORK_BITS * bounds.count_multiply_adds(rank + has_constant) + corrections / state_count

    best_cost, rank = estimate_cost(target, 0), 0
    if best_cost < 4 * (height / state_count + width) + WORK_BITS * bounds.count_multiply_adds(has_constant):
        return QuantisedTerms(
            np.empty((0, height), np.int64), np.empty((0, width), np.int64), np.empty(0, int)
        ), best_cost
    left, singular_values, right = _compute_truncated_svd(target)
    trial_terms = _quantise_terms(left, singular_values, right, _VECTOR_STEP * step / 2)
    bits = np.cumsum(
        _estimate_series_bits(trial_terms.incoming) / state_count
        + _estimate_series_bits(trial_terms.outgoing)
    )
    residual = target.copy()
    for term in range(len(singular_values)):
        if bits[term] > best_cost:
            break
        residual -= np.outer(left[term] * singular_values[term], right[term])
        if (total := bits[term] + estimate_cost(residual, term + 1)) < best_cost:
            best_cost, rank = total, term + 1
    precision = _VECTOR_STEP * step / np.sqrt(max(rank, 1))
    return _quantise_terms(left[:rank], singular_values[:rank], right[:rank], precision), best_cost


def _quantise_terms(
    left: np.ndarray, singular_values: np.ndarray, right: np.ndarray, precision: float
) -> QuantisedTerms:
    """Round singular vectors to integers, of which one unit changes a typical element by `precision`."""
    height, width = left.shape[1], right.shape[1]
    rms_values = singular_values / np.sqrt(height * width)
    units = np.maximum(rms_values / precision, 2)
    gains = np.rint(GAIN_DIVISIONS * np.log2(units**2 / rms_values)).astype(np.int64)
    lengths = np.sqrt(singular_values * np.exp2(gains / GAIN_DIVISIONS))[:, None]
    aspect = (height / width) ** 0.25
    incoming, outgoing = np.rint(left * lengths * aspect), np.rint(right * lengths / aspect)
    return QuantisedTerms(incoming.astype(np.int64), outgoing.astype(np.int64), gains)


def _estimate_series_bits(vectors: np.ndarray) -> np.ndarray:
    return 12 + np.log2(2.5 + 3 * abs(np.diff(vectors, 2))).sum(axis=1)


def _compute_truncated_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return left vectors [term, row], the leading singular values, and right vectors [term, column]."""
    if matrix.shape[0] > matrix.shape[1]:
        right, singular_values, left = _compute_truncated_svd(matrix.T)
        return left, singular_values, right
    if len(matrix) > 3 * _MAX_RANK:
        sample = matrix[np.linspace(0, len(matrix) - 1, _MAX_RANK + 8).astype(int)]
        basis = np.linalg.qr(matrix @ np.linalg.qr(matrix.T @ (matrix @ sample.T))[0])[0]
        left, singular_values, right = _compute_truncated_svd(basis.T @ matrix)
        return left @ basis.T, singular_values, right
    squares, vectors = np.linalg.eigh(matrix @ matrix.T)
    rank = min(_MAX_RANK, np.count_nonzero(squares > max(1e-14 * squares[-1], 0)))
    left, singular_values = vectors.T[::-1][:rank], np.sqrt(squares[::-1][:rank])
    return left, singular_values, left @ matrix / singular_values[:, None]


def _compute_balancing_scales(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return scales that give each row and column a mean of 1, so that the first term is constant."""
    height, width = values.shape
    columns = (1 / values.sum(axis=1)) @ values
    for _ in range(4):
        rows = values @ (1 / columns) / width
        columns = (1 / rows) @ values / height
    return rows, columns


def _find_positive_submatrix(positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of rows [state, from] and columns that select a large, all-positive submatrix."""
    counts = positive.sum(axis=(0, 1))
    if counts.min() == positive[..., 0].size:
        return positive[..., 0], positive[0, 0]
    column_masks = [counts >= max(1, fraction * counts.max()) for fraction in (0, 0.6, 0.9, 1)]
    candidates = [(np.asarray(positive[..., columns].all(axis=2)), columns) for columns in column_masks]
    return max(candidates, key=lambda pair: pair[0].sum() * pair[1].sum())
