"""The sparse plus low-rank form in which every codec passes a group-to-group matrix to the runtime.

    M[g', g] = S[g', g] + sum_b sum_r U_b[r, g' - i_b] V_b[r, g - j_b]

Here g' is the incoming group and g the outgoing group. S is sparse and stored by outgoing group. Block b has
the factors U_b (`incoming`) and V_b (`outgoing`), and is zero outside the rectangle that starts at
(i_b, j_b). A product with a flux costs one operation per stored value, instead of G^2.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from xsarchive_formats.errors import InputError

# The solver processes groups in blocks of this size. Within one, sparse elements are applied in
# Gauss-Seidel order; a low-rank block that overlaps a diagonal square of this size is lagged.
GROUP_BLOCK_SIZE = 16


class LowRankBlock(NamedTuple):
    """The term `incoming.T @ outgoing`, added to the rectangle that starts at [first_from, first_to]."""

    first_from: int
    first_to: int
    incoming: np.ndarray  # [rank, from]
    outgoing: np.ndarray  # [rank, to]


@dataclass(frozen=True, eq=False)
class FactoredMatrix:
    """A [from, to] matrix as the sum of sparse elements and low-rank blocks.

    The indices are validated on construction, because the kernels do no bounds checking.
    """

    starts: np.ndarray  # int64 [to + 1]: offset of each outgoing group in `sources` and `values`
    sources: np.ndarray  # uint16: incoming group of each sparse element
    values: np.ndarray  # float32 or float64
    blocks: np.ndarray  # int32 [block, 5]: first from, from count, first to, to count, rank
    factors: np.ndarray  # dtype of `values`: block by block, incoming and then outgoing

    def __post_init__(self) -> None:
        group_count, element_count = self.group_count, len(self.sources)
        first_from, row_count, first_to, column_count, rank = self.blocks.astype(np.int64).T
        is_consistent = (
            self.starts[0] == 0
            and self.starts[-1] == element_count == len(self.values)
            and (np.diff(self.starts) >= 0).all()
            and (element_count == 0 or self.sources.max() < group_count)
            and (self.blocks >= [0, 1, 0, 1, 1]).all()
            and (first_from + row_count <= group_count).all()
            and (first_to + column_count <= group_count).all()
            and (rank <= group_count).all()
            and ((row_count + column_count) * rank).sum() == len(self.factors)
        )
        if not is_consistent:
            raise InputError(f"a matrix has indices that are invalid for {group_count} groups")
        if not (np.isfinite(self.values).all() and np.isfinite(self.factors).all()):
            raise InputError("a matrix contains a value that is not finite")

    @classmethod
    def from_parts(
        cls,
        group_count: int,
        sources: np.ndarray | Sequence[int] = (),
        sinks: np.ndarray | Sequence[int] = (),
        values: np.ndarray | Sequence[float] = (),
        blocks: Sequence[LowRankBlock] = (),
        dtype: type[np.floating] = np.float64,
    ) -> Self:
        """Build a matrix from sparse elements and low-rank blocks.

        Parameters
        ----------
        group_count : int
        sources, sinks : array_like of int, shape (element,)
            Incoming and outgoing group of each sparse element, in any order. Duplicates are summed.
        values : array_like, shape (element,)
        blocks : sequence of LowRankBlock
        dtype : numpy.float32 or numpy.float64
            Storage type of the values and factors.
        """
        sources, sinks = np.asarray(sources, np.int64), np.asarray(sinks, np.int64)
        if not len(sources) == len(sinks) == len(values):
            raise InputError("a matrix has different numbers of indices and values")
        if any(
            len(index) and not 0 <= index.min() <= index.max() < group_count for index in (sources, sinks)
        ):
            raise InputError(f"a matrix has indices that are invalid for {group_count} groups")
        if any(len(block.incoming) != len(block.outgoing) for block in blocks):
            raise InputError("a low-rank block has factors of different ranks")
        order = np.argsort(sinks.astype(np.uint16), kind="stable")
        block_table = [
            (b.first_from, b.incoming.shape[1], b.first_to, b.outgoing.shape[1], len(b.incoming))
            for b in blocks
        ]
        factors = [factor.ravel() for block in blocks for factor in (block.incoming, block.outgoing)]
        return cls(
            np.concatenate([[0], np.cumsum(np.bincount(sinks, minlength=group_count))]),
            sources.astype(np.uint16)[order],
            np.asarray(values, dtype)[order],
            np.array(block_table, np.int32).reshape(-1, 5),
            np.concatenate([np.empty(0), *factors]).astype(dtype),
        )

    @classmethod
    def from_dense(cls, matrix: np.ndarray) -> Self:
        """Store the non-zero elements of `matrix`, of shape (from, to), exactly."""
        present = matrix.T != 0
        return cls(
            np.concatenate([[0], np.cumsum(present.sum(axis=1))]),
            np.broadcast_to(np.arange(len(matrix), dtype=np.uint16), matrix.shape)[present],
            matrix.T[present].astype(np.float64, copy=False),
            np.empty((0, 5), np.int32),
            np.empty(0),
        )

    @classmethod
    def from_outer(cls, incoming: np.ndarray, outgoing: np.ndarray) -> Self:
        """Build the rank-one matrix `incoming[from] * outgoing[to]`."""
        return cls.from_parts(len(incoming), blocks=[LowRankBlock(0, 0, incoming[None], outgoing[None])])

    @property
    def group_count(self) -> int:
        return len(self.starts) - 1

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (self.starts, self.sources, self.values, self.blocks, self.factors))

    def get_sinks(self) -> np.ndarray:
        """Return the outgoing group of each sparse element, with shape (element,)."""
        return np.repeat(np.arange(self.group_count), np.diff(self.starts))

    def iterate_blocks(self) -> Iterator[LowRankBlock]:
        """Yield each low-rank block, with factors that are views of `factors`."""
        offset = 0
        for first_from, row_count, first_to, column_count, rank in self.blocks.tolist():
            middle, end = offset + rank * row_count, offset + rank * (row_count + column_count)
            incoming, outgoing = self.factors[offset:middle], self.factors[middle:end]
            yield LowRankBlock(
                first_from, first_to, incoming.reshape(rank, row_count), outgoing.reshape(rank, column_count)
            )
            offset = end

    def scale_rows(self, row_factors: np.ndarray) -> Self:
        """Return ``row_factors[from] * M[from, to]`` in float64, sharing the index arrays."""
        factors = [
            factor.ravel()
            for first_from, _, incoming, outgoing in self.iterate_blocks()
            for factor in (incoming * np.float64(row_factors[first_from:][: incoming.shape[1]]), outgoing)
        ]
        return replace(
            self,
            values=np.multiply(self.values, row_factors[self.sources], dtype=np.float64),
            factors=np.concatenate([np.empty(0), *factors]),
        )

    def compute_row_sums(self) -> np.ndarray:
        """Sum over outgoing groups, giving the float64 reaction-rate vector of shape (from,)."""
        sums = np.bincount(self.sources, self.values, self.group_count).astype(np.float64)
        for first_from, _, incoming, outgoing in self.iterate_blocks():
            sums[first_from : first_from + incoming.shape[1]] += outgoing.sum(1, dtype=np.float64) @ incoming
        return sums

    def compute_sparse_diagonal(self) -> np.ndarray:
        """Return the float64 diagonal of the sparse elements, with shape (group,)."""
        is_diagonal = self.sources == self.get_sinks()
        return np.bincount(self.sources[is_diagonal], self.values[is_diagonal], self.group_count).astype(
            np.float64
        )

    def to_dense(self) -> np.ndarray:
        """Expand to a float64 (from, to) array, for verification and export. Solvers do not call this."""
        flat_indices = self.sources.astype(np.int64) * self.group_count + self.get_sinks()
        dense = np.bincount(flat_indices, self.values, self.group_count**2).astype(np.float64, copy=False)
        dense = dense.reshape(self.group_count, self.group_count)
        for first_from, first_to, incoming, outgoing in self.iterate_blocks():
            submatrix = dense[first_from:, first_to:]
            submatrix[: incoming.shape[1], : outgoing.shape[1]] += incoming.T.astype(np.float64) @ outgoing
        return dense
