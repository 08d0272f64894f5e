"""Quantisation of matrices and their fitted blocks to the integers of a bounded stream.

With step h, integer levels n and a shift s for each row, a sparse element is decoded as

    S'_0[i, j] = exp(h n_0[i, j] + s[i])
    S'_l[i, j] = h n_l[i, j] S'_0[i, j]    for l > 0.

The shift is chosen so that sum_j S'_0[i, j] = sum_j S_0[i, j]. A block element outside the tolerance gets
a correction, which is multiplicative for P0 and additive for higher moments.
"""

from collections.abc import Sequence

import numpy as np

from xsarchive_formats.codecs.bounded.model import (
    CORRECTION_STEP,
    DIAGONAL_DIVISIONS,
    ROW_UNIT,
    BlockFactors,
    FactorSide,
    IsotropicMoment,
    QuantisedState,
    SparseCodes,
    StreamHeader,
)
from xsarchive_formats.codecs.bounded.stream import encode_float_bits
from xsarchive_formats.support.ragged import compute_offsets
from xsarchive_training.bounded.lowrank import FittedBlock, QuantisedTerms, fit_terms
from xsarchive_training.bounded.partition import find_blocks

_BLOCK_TOLERANCE = 0.485  # maximum uncorrected error in steps, with a margin for factor rounding
_MAX_MOMENT_RATIO = 64  # a moment above this multiple of its P0 element is stored unquantised


def quantise_matrices(
    matrices: Sequence[np.ndarray],
    step: float,
    is_float32: bool,
    has_diagonal: bool,
    has_blocks: bool = True,
    has_exact_sums: bool = True,
) -> tuple[StreamHeader, list[QuantisedState]]:
    """Fit blocks and quantise the matrices of one stream.

    Parameters
    ----------
    matrices : Sequence[ndarray]
        One array [l, from, to] for each temperature.
    step : float
        Quantisation step of the natural logarithm of an element (dimensionless).
    is_float32 : bool
        Whether the decoded values are float32.
    has_diagonal : bool
        Whether the diagonal is stored separately, as it is for scattering.
    has_blocks : bool
        Whether to search for low-rank blocks.
    has_exact_sums : bool
        Whether to shift each row to its exact sum. Otherwise all shifts are 0, which costs no bytes.

    Returns
    -------
    tuple[StreamHeader, list[QuantisedState]]
        The data common to all temperatures, and the data of each.
    """
    group_count = matrices[0].shape[1]
    isotropic = _stack_moment(matrices, 0)
    blocks = find_blocks(isotropic, step, has_diagonal) if has_blocks else []
    terms = [[block.terms for block in blocks]]
    for moment in range(1, len(matrices[0])):
        stacked = _stack_moment(matrices, moment)
        terms.append([_fit_moment_terms(block, stacked, isotropic, step) for block in blocks])
    boxes = [
        (top, bottom - top, left, right - left) for top, bottom, left, right in (b.bounds for b in blocks)
    ]
    header = StreamHeader(
        group_count,
        step,
        is_float32,
        has_diagonal,
        np.array(boxes, np.int64).reshape(-1, 4),
        np.array([[len(block_terms.gains) for block_terms in moment] for moment in terms], np.int64),
        [_concatenate_flat([block_terms.gains for block_terms in moment]) for moment in terms],
        _build_factor_side(
            [block.columns for block in blocks],
            [block.column_scales for block in blocks],
            [[block_terms.outgoing for block_terms in moment] for moment in terms],
        ),
    )
    states = []
    for index, moments in enumerate(matrices):
        state_slices = [slice(block.rows[:index].sum(), block.rows[: index + 1].sum()) for block in blocks]
        rows = _build_factor_side(
            [block.rows[index] for block in blocks],
            [block.row_scales[part] for block, part in zip(blocks, state_slices, strict=True)],
            [
                [
                    block_terms.incoming[:, part]
                    for block_terms, part in zip(moment, state_slices, strict=True)
                ]
                for moment in terms
            ],
        )
        covered = [np.outer(block.rows[index], block.columns) for block in blocks]
        states.append(
            _quantise_state(
                moments, header, rows, np.flatnonzero(_concatenate_flat(covered, bool)), has_exact_sums
            )
        )
    return header, states


def _stack_moment(matrices: Sequence[np.ndarray], moment: int) -> np.ndarray:
    return matrices[0][None, moment] if len(matrices) == 1 else np.stack([m[moment] for m in matrices])


def _concatenate_flat(arrays: Sequence[np.ndarray], dtype: type = np.int64) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *(array.ravel() for array in arrays)])


def _fit_moment_terms(
    block: FittedBlock, moment: np.ndarray, isotropic: np.ndarray, step: float
) -> QuantisedTerms:
    scales = block.compute_scales(step)
    scale = block.gather_covered(isotropic) / scales
    target = np.clip(block.gather_covered(moment) / scales, -2 * scale, 2 * scale)
    return fit_terms(target, scale, step, len(moment), block.bounds)[0]


def _build_factor_side(
    masks: list[np.ndarray], scales: list[np.ndarray], vectors: list[list[np.ndarray]]
) -> FactorSide:
    def fill_uncovered(values: list[np.ndarray]) -> np.ndarray:
        # An uncovered row or column repeats the previous value, which takes the fewest bits.
        return _concatenate_flat(
            [
                lines[..., np.maximum(np.cumsum(mask) - 1, 0)]
                if mask.any()
                else np.zeros((*lines.shape[:-1], len(mask)), np.int64)
                for lines, mask in zip(values, masks, strict=True)
            ]
        )

    return FactorSide(
        1 - _concatenate_flat(masks), fill_uncovered(scales), [fill_uncovered(moment) for moment in vectors]
    )


def _quantise_state(
    moments: np.ndarray,
    header: StreamHeader,
    rows: FactorSide,
    element_indices: np.ndarray,
    has_exact_sums: bool,
) -> QuantisedState:
    group_count, step = header.group_count, header.step
    flat = moments.reshape(len(moments), -1)
    covered, fitted = BlockFactors(header, rows, np.zeros(group_count), 0).evaluate_elements(element_indices)
    block_shifts = sparse_shifts = np.zeros(group_count, np.int64)
    if has_exact_sums:
        block_shifts, needs_correction = _shift_blocks(
            covered // group_count, flat[0, covered], fitted, group_count, step
        )
    else:
        needs_correction = abs(np.log(fitted / flat[0, covered])) > step / 2
    diagonal = np.arange(group_count * header.has_diagonal) * (group_count + 1)
    outside = np.ones(group_count**2, bool)
    outside[covered] = outside[diagonal] = False
    positions = np.flatnonzero(outside & (flat[0] > 0))

    on_lattice = np.concatenate([positions, covered[needs_correction]])
    shifted = fitted[needs_correction] * np.exp(
        block_shifts[covered[needs_correction] // group_count] * ROW_UNIT
    )
    bases = np.concatenate([np.ones(len(positions)), shifted])
    if has_exact_sums:
        levels, sparse_shifts = _round_rows(
            on_lattice // group_count, flat[0, on_lattice], bases, group_count, step
        )
    else:
        levels = np.rint(np.log(flat[0, on_lattice] / bases) / step).astype(np.int64)
    negative = np.flatnonzero(outside & (flat[0] < 0))
    state = QuantisedState(
        rows,
        block_shifts,
        sparse_shifts,
        positions,
        [levels[: len(positions)]],
        [encode_float_bits(flat[0, diagonal])],
        [SparseCodes(element_indices[needs_correction], levels[len(positions) :])],
        [SparseCodes(negative, encode_float_bits(flat[0, negative]))],
    )
    if len(moments) == 1:
        return state

    isotropic = IsotropicMoment(header, state)
    units = isotropic.evaluate_block_elements(element_indices) * step * CORRECTION_STEP
    for moment, reference in enumerate(flat[1:], start=1):
        exact = abs(reference) > _MAX_MOMENT_RATIO * abs(flat[0])
        exact[negative] = reference[negative] != 0
        target = np.where(exact, 0, reference)
        levels = np.rint(target[positions] / isotropic.sparse / step)
        residuals = (
            target[covered]
            - BlockFactors(header, rows, block_shifts, moment).evaluate_elements(element_indices)[1]
        )
        codes = np.rint(residuals / units)
        # The diagonal compensates its row's error, within tolerance, to preserve the transport cross
        # section.
        row_errors = np.bincount(
            positions // group_count, target[positions] - levels * isotropic.sparse * step, group_count
        )
        row_errors = row_errors + np.bincount(covered // group_count, residuals - codes * units, group_count)
        unit = abs(isotropic.diagonal) * step / DIAGONAL_DIVISIONS
        max_adjustment = (DIAGONAL_DIVISIONS / 2 - 1) * unit
        diagonal_target = target[diagonal] + np.clip(row_errors[: len(unit)], -max_adjustment, max_adjustment)
        state.levels.append(levels.astype(np.int64))
        state.diagonals.append(np.rint(diagonal_target / np.where(unit > 0, unit, 1)).astype(np.int64))
        state.corrections.append(SparseCodes(element_indices[codes != 0], codes[codes != 0].astype(np.int64)))
        state.exact.append(SparseCodes(np.flatnonzero(exact), encode_float_bits(reference[exact])))
    return state


def _shift_blocks(
    rows: np.ndarray, reference: np.ndarray, fitted: np.ndarray, group_count: int, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return row shifts that preserve the sum of uncorrected elements, and the mask of corrected ones."""
    ratios = fitted / reference
    allowed_error = _BLOCK_TOLERANCE * np.expm1(step / 2) * 2
    needs_correction = abs(ratios - 1) > allowed_error
    while True:
        reference_sums, fitted_sums = [
            np.bincount(rows, np.where(needs_correction, 0, values), group_count)
            for values in (reference, fitted)
        ]
        factors = np.divide(reference_sums, fitted_sums, out=np.ones(group_count), where=fitted_sums > 0)
        new_violations = ~needs_correction & (abs(ratios * factors[rows] - 1) > allowed_error)
        if not new_violations.any():
            return np.rint(np.log(factors) / ROW_UNIT).astype(np.int64), needs_correction
        needs_correction |= new_violations


def _round_rows(
    rows: np.ndarray, reference: np.ndarray, bases: np.ndarray, group_count: int, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return levels and row shifts such that `bases * exp(step * level + shift)` has the exact row sums.

    As a row's shift increases by one step, its rounded sum increases continuously, decreases at each
    change of level, and is exact on average. Some shift therefore gives the exact sum within the same
    tolerance.
    """
    # Maximum error, in steps, that gives a zero mean error.
    max_error = np.log(step / -np.expm1(-step)) / step
    real_levels = np.log(reference / bases) / step + max_error
    levels = np.floor(real_levels)
    thresholds = real_levels - levels  # lattice shift at which this element's level decreases
    order = np.lexsort((thresholds, rows))
    rows, thresholds = rows[order], thresholds[order]
    weights = (
        reference[order]
        / np.bincount(rows, reference[order], group_count)[rows]
        * np.exp(step * (max_error - thresholds))
    )
    starts = compute_offsets(np.bincount(rows, minlength=group_count))
    cumulative_weights = compute_offsets(weights)
    decremented_weights = cumulative_weights[:-1] - cumulative_weights[starts[rows]]
    # For each element, the shift that gives the exact sum if only the preceding levels have decreased.
    candidate_shifts = (
        -np.log(np.bincount(rows, weights, group_count)[rows] + np.expm1(-step) * decremented_weights) / step
    )
    first = np.arange(len(rows)) == starts[rows]
    lower_limits = np.where(first, thresholds[starts[rows + 1] - 1] - 1, np.roll(thresholds, 1))
    violation = np.maximum(np.maximum(lower_limits - candidate_shifts, candidate_shifts - thresholds), 0)
    chosen = np.lexsort((violation, rows))[starts[rows]]
    levels[order] -= np.arange(len(rows)) < chosen
    shifts = np.zeros(group_count, np.int64)
    shifts[rows] = np.rint(candidate_shifts[chosen] * step / ROW_UNIT)
    return levels.astype(np.int64), shifts
