"""Errors of a decoded self-shielding table, in the norms that the bounded model guarantees.

Each column after the first is measured as in `matrix_errors`. The totals of higher flux moments are measured
in every column.
"""

import numpy as np

from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.matrix_errors import MatrixErrors, compute_relative_error, measure_errors
from xsarchive_formats.data.source import EntryOperators

MAX_SHIELDED_VECTOR_ERROR = 2e-4


def compute_vector_bound(tolerance: float) -> float:
    """Return the relative bound on shielded totals, diagonals, row sums and extras at `tolerance`."""
    return min(MAX_SHIELDED_VECTOR_ERROR, tolerance / 5)


def measure_table_errors(reference: CrossSections, decoded: EntryOperators) -> MatrixErrors:
    """Compare the self-shielding tables of one state, expanding one column at a time.

    Parameters
    ----------
    reference : CrossSections
    decoded : EntryOperators
        With the same columns. Only the Legendre moments that it has are compared.

    Returns
    -------
    MatrixErrors
        `totals` covers the totals of all flux moments and the shielded extras. It is infinite if only one of
        the two has a table, or if their shapes differ.
    """
    expected, actual = reference.shielding, decoded.shielding
    if expected is None or actual is None or expected.total.shape != actual.total.shape:
        return MatrixErrors(totals=0.0 if expected is actual else np.inf)
    vectors: list[tuple[np.ndarray, np.ndarray | None]] = [(expected.total, actual.total)]
    for name in (expected.extras.keys() | actual.extras.keys()) & reference.extras.keys():
        vectors.append(
            (
                expected.extras.get(name, reference.extras[name]),
                {**decoded.extras, **actual.extras}.get(name),
            )
        )
    errors = [MatrixErrors(totals=max(_measure_vector_error(*pair) for pair in vectors))]
    matrices = [(reference.scatter, expected.scatter, decoded.scatter, actual.scatter, True)]
    fission = reference.get_fission_matrix()
    if fission is not None and expected.fission and decoded.fission and actual.fission:
        matrices.append((fission[None], expected.fission, (decoded.fission,), actual.fission, False))
    for reference_base, reference_table, moments, table, has_diagonal in matrices:
        base = np.stack([moment.to_dense() for moment in moments])
        for column in range(1, expected.column_count):
            decoded_column = table.expand_column(base, column)
            reference_column = reference_table.expand_column(reference_base, column)
            errors.append(measure_errors(reference_column, decoded_column, has_diagonal))
    return MatrixErrors.combine_worst(errors)


def is_table_within(errors: MatrixErrors, tolerance: float, vector_bound: float) -> bool:
    """Test that elements and moments meet the relative `tolerance`, and the rest `vector_bound`."""
    is_within_vector_bound = max(errors.diagonals, errors.row_sums, errors.totals) <= vector_bound
    return is_within_vector_bound and max(errors.elements, errors.moments) <= tolerance


def _measure_vector_error(expected: np.ndarray, actual: np.ndarray | None) -> float:
    if actual is None:
        return np.inf
    expected, actual = np.broadcast_arrays(expected, actual)
    return compute_relative_error(actual - expected, abs(expected))
