"""Errors of a decoded normalised entry, in the norms that its record bounds.

Single elements have no bound, so the error of a higher moment is that of a whole row:

    moments = max_g' sum_g |D_l[g', g]| / sum_g max(|S_0[g', g]|, |S_l[g', g]|)

A total's error is relative to the larger of itself and the sum of the magnitudes in its scattering row.
"""

import numpy as np

from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.matrix_errors import MatrixErrors, compute_relative_error
from xsarchive_formats.data.source import EntryOperators


def measure_normalised_errors(reference: CrossSections, decoded: EntryOperators) -> MatrixErrors:
    """Compare one state of an entry, at every sigma-zero that both tabulate.

    Parameters
    ----------
    reference : CrossSections
    decoded : EntryOperators
        Only the Legendre moments that both have are compared.

    Returns
    -------
    MatrixErrors
        With `elements` and `diagonals` left at zero. `extras` is left to the caller for column 0.
    """
    isotropic = abs(reference.scatter[0])
    moments = [
        compute_relative_error(
            abs(matrix.to_dense() - exact).sum(axis=1), np.maximum(abs(exact), isotropic).sum(axis=1)
        )
        for exact, matrix in zip(reference.scatter[1:], decoded.scatter[1:], strict=False)
    ]
    total_scale = np.maximum(abs(reference.total), isotropic.sum(axis=1))
    expected_table, table = reference.shielding, decoded.shielding
    shielded_errors = [0.0]
    if expected_table is None or table is None:
        expected_table = table = None
    elif expected_table.column_count != table.column_count:
        expected_table, table, shielded_errors = None, None, [np.inf]
    else:
        shielded_errors += [
            compute_relative_error(
                actual - expected, np.maximum(abs(expected), total_scale - abs(reference.total))
            )
            for expected, actual in zip(
                expected_table.total.swapaxes(0, 1), table.total.swapaxes(0, 1), strict=False
            )
        ]
        shielded_errors += [
            compute_relative_error(table.extras[name] - expected, abs(expected))
            for name, expected in expected_table.extras.items()
            if name in table.extras and table.extras[name].shape == expected.shape
        ]
    row_sum_errors = []
    for operator, exact, matrix in (
        ("scatter", reference.scatter[0], decoded.scatter[0]),
        ("fission", reference.get_fission_matrix(), decoded.fission),
    ):
        if exact is None or matrix is None:
            continue
        stored_sums, learned_sums = matrix.compute_row_sums(), decoded.compute_learned_sums(operator)
        exact_sums, magnitudes = exact.sum(axis=1), abs(exact).sum(axis=1)
        row_sum_errors.append(compute_relative_error(stored_sums + learned_sums - exact_sums, magnitudes))
        if expected_table and table:
            expected = getattr(expected_table, operator).compute_row_sums(exact_sums)
            actual = getattr(table, operator).compute_row_sums(stored_sums) + learned_sums
            shielded_errors.append(
                compute_relative_error(actual - expected, abs(expected) + (magnitudes - abs(exact_sums)))
            )
    return MatrixErrors(
        moments=max(moments, default=0.0),
        row_sums=max(row_sum_errors),
        totals=compute_relative_error(decoded.total - reference.total, total_scale),
        shielded_vectors=max(shielded_errors),
    )
