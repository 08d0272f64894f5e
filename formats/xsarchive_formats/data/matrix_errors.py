"""Errors of decoded matrices, in the norms that the bounded model guarantees.

With reference moments S_l[g', g] and differences D_l = decoded - S_l:

    elements = max |D_0| / |S_0|
    moments  = max |D_l| / max(|S_l|, |S_0|),  l >= 1
    row_sums = max_g' |sum_g D_0| / sum_g |S_0|

`diagonals` is `elements` restricted to g' = g. A zero difference is a zero error, whatever the denominator.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from xsarchive_formats.data.factored import FactoredMatrix

# Values, factors and row shifts are each rounded, so a sum can have an error of two float32 ulps.
FLOAT32_ROUNDING = 2.0**-22


class MatrixErrors(NamedTuple):
    """Maximum relative errors. A non-zero value whose reference is zero has an infinite error."""

    elements: float = 0.0  # of P0 or fission, relative to the element
    moments: float = 0.0  # above P0, relative to the larger of the element and P0's
    diagonals: float = 0.0
    row_sums: float = 0.0  # relative to the sum of the row's magnitudes
    totals: float = 0.0
    extras: float = 0.0
    shielded_vectors: float = 0.0  # the diagonals, row sums, totals and extras of a self-shielding table

    @classmethod
    def combine_worst(cls, errors: Iterable["MatrixErrors"]) -> Self:
        """Return the maximum of each field over `errors`."""
        return cls(*np.array([cls(), *errors]).max(axis=0).tolist())

    def is_within(self, tolerance: float) -> bool:
        """Test that elements and moments meet the relative `tolerance`, and the rest float32 rounding."""
        is_exact = max(self.diagonals, self.row_sums, self.totals, self.extras) <= FLOAT32_ROUNDING
        return is_exact and max(self.elements, self.moments) <= tolerance


class Deviation(NamedTuple):
    """The differences of one array from its reference, and the denominators of their relative errors."""

    kind: str  # a field of `MatrixErrors`
    reference: np.ndarray
    difference: np.ndarray
    scale: np.ndarray
    moment: int = 0

    @property
    def is_matrix(self) -> bool:
        """Whether the array holds matrix elements, to which the tolerance of an encoding applies."""
        return self.kind in ("elements", "moments")

    def compute_max_error(self) -> float:
        """Return the maximum relative error."""
        return compute_relative_error(self.difference, self.scale)


def iterate_matrix_deviations(
    reference: np.ndarray, decoded: Sequence[FactoredMatrix] | np.ndarray, diagonal: bool = True
) -> Iterator[Deviation]:
    """Yield the deviations that `measure_errors`, with the same parameters, reduces to their maxima."""
    matrices = iter(decoded) if isinstance(decoded, np.ndarray) else map(FactoredMatrix.to_dense, decoded)
    p0, scale = reference[0], abs(reference[0])
    difference = next(matrices) - p0
    yield Deviation("elements", p0, difference, scale)
    if diagonal:
        yield Deviation("diagonals", p0.diagonal(), difference.diagonal(), scale.diagonal())
    yield Deviation("row_sums", p0.sum(axis=1), difference.sum(axis=1), scale.sum(axis=1))
    for index, (moment, matrix) in enumerate(zip(reference[1:], matrices, strict=False), start=1):
        yield Deviation("moments", moment, matrix - moment, np.maximum(abs(moment), scale), index)


def measure_errors(
    reference: np.ndarray, decoded: Sequence[FactoredMatrix] | np.ndarray, diagonal: bool = True
) -> MatrixErrors:
    """Compare decoded moments with reference moments, expanding one matrix at a time.

    Parameters
    ----------
    reference : ndarray, shape (l, from, to)
    decoded : sequence of FactoredMatrix, or ndarray of shape (l, from, to)
        By Legendre order. Only the orders present in both are compared.
    diagonal : bool
        Whether to measure the diagonal error.

    Returns
    -------
    MatrixErrors
        With `totals` and `extras` left at zero.
    """
    errors: dict[str, float] = {}
    for deviation in iterate_matrix_deviations(reference, decoded, diagonal):
        errors[deviation.kind] = max(errors.get(deviation.kind, 0.0), deviation.compute_max_error())
    return MatrixErrors(**errors)


def compute_relative_error(difference: np.ndarray, scale: np.ndarray) -> float:
    """Return the maximum of `|difference| / scale` over arrays of equal shape; infinity for NaN."""
    with np.errstate(all="ignore"):
        ratios = np.divide(abs(difference), scale, out=np.zeros(scale.shape), where=difference != 0)
    max_ratio = float(ratios.max(initial=0))
    return np.inf if np.isnan(max_ratio) else max_ratio
