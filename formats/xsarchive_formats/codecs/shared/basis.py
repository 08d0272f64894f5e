"""A basis that entries share, and its expansion to the matrices and vectors of one state.

A state has weights w. Moment l of the value e, in a cluster with the transform T, is predicted as

    v[l, e] = exp(h n[e]) sum_a (w T)[a] q[a, l, e]

for the cluster's step h, integer levels n and integer coefficients q. The state's residuals then correct the
few values that are outside the tolerance. A value is a vector element, a sparse matrix element, or an
incoming factor of a low-rank block whose outgoing factors all states share. Each P0 row is scaled to its sum.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.bounded.model import SparseCodes
from xsarchive_formats.codecs.bounded.stream import decode_float_bits
from xsarchive_formats.codecs.shared.layout import Layout, build_operators, split_values
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.source import EntryOperators
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.ragged import compute_offsets, concatenate_ranges


def compute_step(step_index: int | np.ndarray) -> np.ndarray:
    """Return the quantisation step 2^(-step_index / 2)."""
    return np.exp2(-np.asarray(step_index) / 2)


@dataclass(frozen=True, eq=False)
class Cluster:
    """Values that depend on the weights in a similar way."""

    indices: np.ndarray  # [member], ascending: indices into the table
    step_index: int
    transform: np.ndarray  # [term, weight], integers
    exponents: np.ndarray  # [term]: each row of `transform` is in units of 2^exponent
    levels: np.ndarray  # [member]
    coefficients: np.ndarray  # [term, l, member], integers

    @cached_property
    def _scaled_transform(self) -> np.ndarray:
        return self.transform * np.exp2(self.exponents)[:, None]

    @cached_property
    def _scaled_coefficients(self) -> np.ndarray:
        return self.coefficients * np.exp(self.levels * compute_step(self.step_index))

    def predict_values(self, weights: np.ndarray, moment_count: int) -> np.ndarray:
        """Return the values, shape (moment_count, member), for the `weights` of one state."""
        terms = self._scaled_transform @ weights[: self.transform.shape[1]]
        return terms @ self._scaled_coefficients[:, :moment_count].transpose(1, 0, 2)


class TableResiduals(NamedTuple):
    """How one state differs from the prediction of a table. A position is `l * size + index`."""

    zero_clusters: np.ndarray  # the indices of the clusters whose values are zero
    corrections: SparseCodes
    exact: SparseCodes


class ValueTable(NamedTuple):
    """The clusters that partition `size` values of `moment_count` moments each."""

    size: int
    moment_count: int
    weight_count: int
    step_index: int  # of corrections
    clusters: list[Cluster]

    def predict_values(self, weights: np.ndarray, zero_clusters: np.ndarray, moment_count: int) -> np.ndarray:
        """Return the uncorrected values, with shape (moment_count, size)."""
        values = np.zeros((moment_count, self.size))
        for index in np.setdiff1d(np.arange(len(self.clusters)), zero_clusters, assume_unique=True):
            cluster = self.clusters[index]
            values[:, cluster.indices] = cluster.predict_values(weights, moment_count)
        return values

    def correct_moment(self, values: np.ndarray, moment: int, residuals: TableResiduals) -> None:
        """Correct `values[moment]` in place. Moment 0 of `values`, shape (l, size), is corrected first."""
        step = compute_step(self.step_index)
        indices, codes = select_moment(residuals.corrections, moment, self.size)
        if moment == 0:
            values[0, indices] *= np.exp(codes * step)
        else:
            values[moment, indices] += codes * step * abs(values[0, indices])
            values[moment, values[0] == 0] = 0
        indices, codes = select_moment(residuals.exact, moment, self.size)
        values[moment, indices] = decode_float_bits(codes)

    def decode_values(self, weights: np.ndarray, residuals: TableResiduals, moment_count: int) -> np.ndarray:
        """Return the corrected values, with shape (moment_count, size)."""
        values = self.predict_values(weights, residuals.zero_clusters, moment_count)
        for moment in range(moment_count):
            self.correct_moment(values, moment, residuals)
        return values


def select_moment(elements: SparseCodes, moment: int, size: int) -> SparseCodes:
    """Return the `elements` with positions `moment * size + index`, with their indices as positions."""
    first, end = elements.positions.searchsorted([moment * size, (moment + 1) * size])
    return SparseCodes(elements.positions[first:end] - moment * size, elements.codes[first:end])


@dataclass(frozen=True, eq=False)
class MatrixStructure:
    """The sparsity pattern and blocks of a matrix. Its values are its elements, then its incoming factors."""

    group_count: int
    positions: np.ndarray  # from * group_count + to, ascending
    blocks: np.ndarray  # [block, 5], as in FactoredMatrix
    step_index: int
    levels: np.ndarray  # [block][to]: the logarithm of each column's scale, in steps
    coefficients: np.ndarray  # [block][term][to], in steps

    @cached_property
    def factor_rows(self) -> np.ndarray:
        """The incoming group of each incoming factor."""
        first_from, heights, _, _, ranks = self.blocks.T
        return concatenate_ranges(np.repeat(first_from, ranks), np.repeat(heights, ranks))

    @property
    def size(self) -> int:
        return len(self.positions) + int(self.blocks[:, 1] @ self.blocks[:, 4])

    @cached_property
    def _outgoing(self) -> np.ndarray:
        step, (widths, ranks) = compute_step(self.step_index), self.blocks[:, 3:].T
        columns = concatenate_ranges(np.repeat(compute_offsets(widths)[:-1], ranks), np.repeat(widths, ranks))
        return np.exp(self.levels * step)[columns] * self.coefficients * step

    @cached_property
    def _is_incoming(self) -> np.ndarray:
        sizes = self.blocks[:, [1, 3]] * self.blocks[:, 4:]
        return np.repeat(np.tile([True, False], len(sizes)), sizes.ravel())

    def expand_values(
        self,
        values: np.ndarray,
        additions: SparseCodes,
        row_sums: np.ndarray,
        diagonal: np.ndarray | None,
        dtype: type[np.floating],
    ) -> tuple[FactoredMatrix, ...]:
        """Build the matrices of one state.

        Parameters
        ----------
        values : ndarray, shape (l, size)
        additions : SparseCodes
            Float codes to add, at the positions `(l * group_count + from) * group_count + to`.
        row_sums : ndarray, shape (from,)
            The sums of P0, without `diagonal`.
        diagonal : ndarray, shape (group,), or None
            Replaces the sparse elements on the diagonal of P0.
        dtype : numpy.float32 or numpy.float64
        """
        group_count, matrices = self.group_count, []
        outgoing = self._outgoing.astype(dtype)
        for moment, moment_values in enumerate(values):
            added = select_moment(additions, moment, group_count**2)
            sparse, incoming = np.split(moment_values, [len(self.positions)])
            sparse = np.concatenate([sparse, decode_float_bits(added.codes)])
            sources, sinks = np.divmod(np.concatenate([self.positions, added.positions]), group_count)
            if moment == 0:
                if diagonal is not None:
                    sparse[sources == sinks] = 0
                shifts = self._compute_row_shifts(sources, sparse, incoming, outgoing, row_sums)
                sparse += abs(sparse) * shifts[sources]
                incoming = incoming * (1 + shifts[self.factor_rows])
                if diagonal is not None:
                    sources, sinks = (np.append(a, np.arange(group_count)) for a in (sources, sinks))
                    sparse = np.append(sparse, diagonal)
            (kept,) = sparse.nonzero()
            matrix = FactoredMatrix.from_parts(
                group_count, sources[kept], sinks[kept], sparse[kept], dtype=dtype
            )
            factors = np.empty(len(self._is_incoming), dtype)
            factors[self._is_incoming], factors[~self._is_incoming] = incoming, outgoing
            blocks = self.blocks.astype(np.int32)
            matrices.append(FactoredMatrix(matrix.starts, matrix.sources, matrix.values, blocks, factors))
        return tuple(matrices)

    def _compute_row_shifts(
        self,
        sources: np.ndarray,
        sparse: np.ndarray,
        incoming: np.ndarray,
        outgoing: np.ndarray,
        row_sums: np.ndarray,
    ) -> np.ndarray:
        """Return the fraction of its magnitude to add to each element of a row, to give `row_sums`."""
        _, heights, _, widths, ranks = self.blocks.T
        terms = np.repeat(np.arange(ranks.sum()), np.repeat(widths, ranks))
        term_sums = np.repeat(np.bincount(terms, outgoing, ranks.sum()), np.repeat(heights, ranks))
        block_sums = np.bincount(self.factor_rows, incoming * term_sums, self.group_count)
        deficits = row_sums - block_sums - np.bincount(sources, sparse, self.group_count)
        magnitudes = block_sums + np.bincount(sources, abs(sparse), self.group_count)
        return np.divide(deficits, magnitudes, out=np.zeros(self.group_count), where=magnitudes != 0)


class SharedMatrix(NamedTuple):
    """The shared part of the scattering or fission matrices."""

    structure: MatrixStructure
    table: ValueTable


class StateResiduals(NamedTuple):
    """All that one state stores besides its weights."""

    is_float32: bool
    is_present: np.ndarray  # [vector of the layout]
    vectors: TableResiduals
    matrices: dict[str, tuple[TableResiduals, SparseCodes]]  # with the additions, by matrix name


class Basis(NamedTuple):
    """The decoded contents of a basis section."""

    layout: Layout  # includes "diagonal", and "row_sums/NAME" for each matrix
    vectors: ValueTable
    matrices: dict[str, SharedMatrix]  # "scatter", and optionally "fission"

    def expand_state(self, weights: np.ndarray, residuals: StateResiduals, order: int) -> EntryOperators:
        """Decode the moments up to `order` of the state with these `weights`, shape (weight,)."""
        arrays = split_values(self.layout, self.vectors.decode_values(weights, residuals.vectors, 1)[0])
        vectors = {
            name: arrays[name] for name, flag in zip(arrays, residuals.is_present, strict=True) if flag
        }
        dtype = np.float32 if residuals.is_float32 else np.float64
        matrices = {}
        for name, (table_residuals, additions) in residuals.matrices.items():
            structure, table = self.matrices[name]
            values = table.decode_values(weights, table_residuals, min(order + 1, table.moment_count))
            diagonal = arrays["diagonal"] if name == "scatter" else None
            row_sums = arrays[f"row_sums/{name}"]
            matrices[name] = structure.expand_values(values, additions, row_sums, diagonal, dtype)
        if "scatter" not in matrices:
            raise InputError("a state has no scattering matrix")
        return build_operators(vectors, matrices["scatter"], matrices.get("fission", [None])[0])
