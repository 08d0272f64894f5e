"""Random factored matrices, and dense sums of terms as the reference for the operators."""

import numpy as np

from xsarchive_formats.data.factored import FactoredMatrix, LowRankBlock


def make_factored_matrix(rng, group_count, dtype=np.float64):
    """Return a non-negative matrix with sparse elements and blocks anywhere, the diagonal included."""
    blocks = []
    for corner in rng.integers(group_count, size=(rng.integers(1, 9), 2)):
        rank, (rows, columns) = (
            rng.integers(1, min(7, group_count + 1)),
            rng.integers(1, group_count - corner + 1),
        )
        blocks.append(LowRankBlock(*corner, rng.random((rank, rows)), rng.random((rank, columns)) / columns))
    positions = np.unique(rng.integers(group_count**2, size=4 * group_count))
    sources, sinks = np.divmod(positions, group_count)
    return FactoredMatrix.from_parts(group_count, sources, sinks, rng.random(len(sinks)), blocks, dtype)


def sum_dense_terms(terms):
    """Return the [from, to] sum of `terms`."""
    return sum(
        term.weight * (1 if term.factor is None else term.factor[:, None]) * term.matrix.to_dense()
        for term in terms
    )
