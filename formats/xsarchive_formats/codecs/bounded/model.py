"""The quantised contents of a bounded stream, and their expansion to factored matrices.

With the logarithmic step h, element (i, j) of a block of moment l is

    B_l = exp((r_i + c_j) h / 8 + b_i / 2^24) (delta_l0 + sum_k 2^(-g_k / 4) u_ki v_kj)

for integer scales r and c, block shifts b, gains g and vectors u and v. A sparse element with integer levels
n_l and sparse shift s_i is

    S_0 = exp(n_0 h + s_i / 2^24),    S_l = S_0 n_l h

Each matrix is the sum of its blocks, sparse elements, diagonal, block corrections and exact elements.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.bounded.stream import decode_float_bits
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.support.ragged import compute_offsets, concatenate_ranges, find_indices, gather_or_zero

STEP_UNIT = 2.0**-32
ROW_UNIT = 2.0**-24  # quantisation step of the logarithm of a row's scale factor
SCALE_DIVISIONS = 8  # block scales are quantised to step / SCALE_DIVISIONS
DIAGONAL_DIVISIONS = 16  # diagonals of higher moments are quantised to step / DIAGONAL_DIVISIONS
CORRECTION_STEP = 31 / 32  # fraction of the step for higher moments; the margin covers factor rounding
GAIN_DIVISIONS = 4  # gain levels per factor of two


class SparseCodes(NamedTuple):
    """Integer codes at sparse positions."""

    positions: np.ndarray  # ascending
    codes: np.ndarray

    def get_codes(self, positions: np.ndarray) -> np.ndarray:
        """Return the code at each of `positions`, or zero where there is none."""
        return gather_or_zero(self.codes, find_indices(self.positions, positions))


NO_ELEMENTS = SparseCodes(np.empty(0, np.int64), np.empty(0, np.int64))


class FactorSide(NamedTuple):
    """The quantised row factors, or column factors, of all blocks, concatenated."""

    absent: np.ndarray  # 1 where the block omits this row or column
    scales: np.ndarray
    vectors: list[np.ndarray]  # by moment: [block][term][line]


@dataclass(frozen=True, eq=False)
class StreamHeader:
    """The data that is common to all states of a stream."""

    group_count: int
    step: float
    is_float32: bool  # whether float32 values satisfy the error bound
    has_diagonal: bool  # whether the diagonal is stored separately
    boxes: np.ndarray  # [block, 4]: first from, from count, first to, to count
    terms: np.ndarray  # [moment, block]; P0 has an additional constant term
    gains: list[np.ndarray]  # by moment: [block][term]
    columns: FactorSide

    @property
    def area_starts(self) -> np.ndarray:
        """Offset of each block, shape (block + 1,), in the row-major indexing of all block elements."""
        return compute_offsets(self.boxes[:, 1] * self.boxes[:, 3])


@dataclass(frozen=True, eq=False)
class QuantisedState:
    """The integers of one state. Lists are indexed by Legendre order."""

    rows: FactorSide
    block_shifts: np.ndarray  # [from]: the two shifts make the row sums exact
    sparse_shifts: np.ndarray
    positions: np.ndarray  # from * group_count + to, of the sparse elements
    levels: list[np.ndarray]
    diagonals: list[np.ndarray]
    corrections: list[SparseCodes]  # positions are block element indices; see StreamHeader.area_starts
    exact: list[SparseCodes]


class BlockFactors:
    """The low-rank blocks of one moment at one state.

    Parameters
    ----------
    header : StreamHeader
    rows : FactorSide
    block_shifts : ndarray of int, shape (from,)
        Logarithm of each row's scale factor, in units of `ROW_UNIT`.
    moment : int
        The Legendre order.
    """

    def __init__(self, header: StreamHeader, rows: FactorSide, block_shifts: np.ndarray, moment: int) -> None:
        self._header = header
        first_from, heights, _, widths = header.boxes.T
        self._ranks = header.terms[moment] + (moment == 0)
        is_stored = concatenate_ranges(0, self._ranks) >= (moment == 0)
        gains = np.ones(len(is_stored))
        gains[is_stored] = np.exp2(-header.gains[moment] / GAIN_DIVISIONS)

        def expand_side(
            factor_side: FactorSide, counts: np.ndarray, shifts: np.ndarray | float
        ) -> np.ndarray:
            scales = np.exp(factor_side.scales * (header.step / SCALE_DIVISIONS) + shifts) * (
                factor_side.absent == 0
            )
            lengths = np.repeat(counts, self._ranks)
            values = scales[concatenate_ranges(np.repeat(compute_offsets(counts)[:-1], self._ranks), lengths)]
            values[np.repeat(is_stored, lengths)] *= factor_side.vectors[moment]
            return values

        self._incoming = expand_side(
            rows, heights, block_shifts[concatenate_ranges(first_from, heights)] * ROW_UNIT
        )
        self._incoming *= np.repeat(gains, np.repeat(heights, self._ranks))
        self._outgoing = expand_side(header.columns, widths, 0.0)

    def evaluate_elements(self, element_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate selected block elements, without corrections.

        Parameters
        ----------
        element_indices : ndarray of int, shape (element,)
            As defined by `StreamHeader.area_starts`.

        Returns
        -------
        positions : ndarray of int, shape (element,)
            `from * group_count + to`.
        values : ndarray, shape (element,)
        """
        first_from, heights, first_to, widths = self._header.boxes.T
        starts = self._header.area_starts
        block = starts.searchsorted(element_indices, "right") - 1
        row, column = np.divmod(element_indices - starts[block], widths[block])
        incoming = compute_offsets(self._ranks * heights)[block] + row
        outgoing = compute_offsets(self._ranks * widths)[block] + column
        values, active = np.zeros(len(element_indices)), np.arange(len(element_indices))
        for term in range(self._ranks.max(initial=0)):
            active = active[self._ranks[block[active]] > term]
            values[active] += (
                self._incoming[incoming[active] + term * heights[block[active]]]
                * self._outgoing[outgoing[active] + term * widths[block[active]]]
            )
        return (first_from[block] + row) * self._header.group_count + first_to[block] + column, values

    def pack_blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `blocks` and `factors` arrays of a FactoredMatrix."""
        sizes = self._header.boxes[:, [1, 3]] * self._ranks[:, None]
        is_incoming = np.repeat(np.tile([True, False], len(sizes)), sizes.ravel())
        factors = np.empty(len(is_incoming))
        factors[is_incoming], factors[~is_incoming] = self._incoming, self._outgoing
        return np.column_stack([self._header.boxes, self._ranks])[self._ranks > 0].astype(np.int32), factors


class IsotropicMoment:
    """The decoded P0 of one state, which sets the scale of the higher moments."""

    def __init__(self, header: StreamHeader, state: QuantisedState) -> None:
        self._header, self._state = header, state
        self.factors = BlockFactors(header, state.rows, state.block_shifts, 0)
        self.sparse = self._dequantise_levels(state.positions, state.levels[0])
        self.diagonal = decode_float_bits(state.diagonals[0])

    def _dequantise_levels(self, positions: np.ndarray, levels: np.ndarray) -> np.ndarray:
        shifts = self._state.sparse_shifts[positions // self._header.group_count]
        return np.exp(levels * self._header.step + shifts * ROW_UNIT)

    def evaluate_block_elements(self, element_indices: np.ndarray) -> np.ndarray:
        """Return the corrected values at `element_indices`; see `BlockFactors.evaluate_elements`."""
        positions, values = self.factors.evaluate_elements(element_indices)
        corrections = self._state.corrections[0]
        match = find_indices(corrections.positions, element_indices)
        return values * np.where(
            match < 0, 1, self._dequantise_levels(positions, gather_or_zero(corrections.codes, match))
        )


def expand_state(header: StreamHeader, state: QuantisedState) -> tuple[FactoredMatrix, ...]:
    """Dequantise one state.

    Parameters
    ----------
    header : StreamHeader
    state : QuantisedState

    Returns
    -------
    tuple of FactoredMatrix
        One for each Legendre order in `state`.
    """
    isotropic = IsotropicMoment(header, state)
    dtype = np.float32 if header.is_float32 else np.float64
    matrices = []
    for moment, (corrections, exact) in enumerate(zip(state.corrections, state.exact, strict=True)):
        factors = (
            BlockFactors(header, state.rows, state.block_shifts, moment) if moment else isotropic.factors
        )
        corrected, fitted = factors.evaluate_elements(corrections.positions)
        scale = isotropic.evaluate_block_elements(corrections.positions)
        if moment == 0:
            parts = [isotropic.sparse, isotropic.diagonal, scale - fitted]
        else:
            parts = [
                isotropic.sparse * state.levels[moment] * header.step,
                abs(isotropic.diagonal) * state.diagonals[moment] * (header.step / DIAGONAL_DIVISIONS),
                scale * corrections.codes * (header.step * CORRECTION_STEP),
            ]
        diagonal = np.arange(len(isotropic.diagonal)) * (header.group_count + 1)
        positions = np.concatenate([state.positions, diagonal, corrected, exact.positions])
        values = np.concatenate([*parts, decode_float_bits(exact.codes)])
        (nonzero,) = values.nonzero()
        nonzero = nonzero[np.argsort(positions[nonzero], kind="stable")]
        sources, sinks = np.divmod(positions[nonzero], header.group_count)
        sparse = FactoredMatrix.from_parts(header.group_count, sources, sinks, values[nonzero], dtype=dtype)
        blocks, factor_values = factors.pack_blocks()
        matrices.append(
            FactoredMatrix(sparse.starts, sparse.sources, sparse.values, blocks, factor_values.astype(dtype))
        )
    return tuple(matrices)
