"""Low-rank blocks whose outgoing factors hold for every state of a basis.

A block is an interpolative decomposition of the stacked moments of some probe states:

    S_l[i, j] = sum_k (S_l[i, j_k] / c[j_k]) c[j] Q[k, j]

where j_k are a few of its columns and c are column scales. The incoming factors are then scaled matrix
elements, and so depend linearly on a state's weights. Their errors grow by the block's amplification,
max sum_k |S_0[i, j_k] c[j] Q[k, j] / c[j_k]| / S_0[i, j].
"""

from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.shared.basis import MatrixStructure, compute_step
from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_training.bounded.sharing.clusters import find_step_index

# Fractions of the tolerance.
_FIT_TOLERANCE = 0.4
_FACTOR_TOLERANCE = 0.45
_ELEMENT_TOLERANCE = 0.9
_DIAGONAL_TOLERANCE = 0.25  # higher moments of the diagonal dominate the transport cross section
_OUTGOING_STEP = 1 / 16
_MAX_RANK = 10
_MAX_AMPLIFICATION = 6.0


class _Block(NamedTuple):
    rows: slice
    columns: slice
    skeleton: np.ndarray  # the columns j_k, from the start of the block
    levels: np.ndarray
    coefficients: np.ndarray  # [term, to]
    amplification: float

    @property
    def cost(self) -> float:
        """In sparse elements. Outgoing factors are stored once, and incoming factors for each weight."""
        return len(self.skeleton) * (1.3 * (self.rows.stop - self.rows.start) + 0.3 * len(self.levels))


class ValueSelector(NamedTuple):
    """How the values of a `MatrixStructure` derive from dense matrices."""

    positions: np.ndarray  # [value]: from * group_count + to
    scales: np.ndarray
    tolerances: np.ndarray  # relative

    def gather_values(self, moments: np.ndarray) -> np.ndarray:
        """Return the values, shape (l, value), of `moments`, shape (l, from, to)."""
        return moments.reshape(len(moments), -1)[:, self.positions] * self.scales


def find_structure(
    probes: np.ndarray, pattern: np.ndarray, tolerance: float, has_diagonal: bool
) -> tuple[MatrixStructure, ValueSelector]:
    """Cover a sparsity pattern with blocks and sparse elements.

    Parameters
    ----------
    probes : ndarray, shape (state, l, from, to)
        States that differ as much as possible.
    pattern : ndarray of bool, shape (from, to)
        The elements that are non-zero in any state.
    tolerance : float
        Relative, for a decoded element.
    has_diagonal : bool
        Whether to keep blocks out of the diagonal squares.
    """
    group_count, step_index = len(pattern), find_step_index(_OUTGOING_STEP * tolerance)
    step = float(compute_step(step_index))

    def cover_tile(rows: slice, columns: slice) -> tuple[float, list[_Block]]:
        best: tuple[float, list[_Block]] = (float(np.count_nonzero(pattern[rows, columns])), [])
        if not best[0]:
            return best
        if not (has_diagonal and rows.start < columns.stop and columns.start < rows.stop):
            block = _fit_block(probes, pattern, rows, columns, tolerance, step)
            if block and block.cost < 0.7 * best[0]:
                best = (block.cost, [block])
                if len(block.skeleton) <= probes.shape[1]:
                    return best
        tiles = [(r, c) for r in _halve_range(rows) for c in _halve_range(columns)]
        if len(tiles) == 1:
            return best
        parts = [cover_tile(*tile) for tile in tiles]
        cost = sum(part[0] for part in parts)
        return (cost, [block for part in parts for block in part[1]]) if cost < best[0] else best

    _, blocks = cover_tile(slice(0, group_count), slice(0, group_count))
    is_sparse, indices = pattern.copy(), np.arange(group_count**2).reshape(pattern.shape)
    for block in blocks:
        is_sparse[block.rows, block.columns] = False
    positions = np.flatnonzero(is_sparse)
    is_diagonal = has_diagonal & (positions % (group_count + 1) == 0)
    parts = [
        (positions, np.ones(len(positions)), np.where(is_diagonal, _DIAGONAL_TOLERANCE, _ELEMENT_TOLERANCE))
    ]
    for rows, columns, skeleton, levels, _, amplification in blocks:
        skeleton_positions = indices[rows, columns][:, skeleton].T.ravel()
        scales = np.repeat(np.exp(-step * levels[skeleton]), rows.stop - rows.start)
        fraction = _FACTOR_TOLERANCE / 2 ** np.ceil(np.log2(max(amplification / 1.1, 1)))
        parts.append((skeleton_positions, scales, np.full(len(scales), fraction)))
    boxes = [
        (b.rows.start, b.rows.stop - b.rows.start, b.columns.start, len(b.levels), len(b.skeleton))
        for b in blocks
    ]
    structure = MatrixStructure(
        group_count,
        positions,
        np.array(boxes, np.int64).reshape(-1, 5),
        step_index,
        np.concatenate([positions[:0], *(block.levels for block in blocks)]),
        np.concatenate([positions[:0], *(block.coefficients.ravel() for block in blocks)]),
    )
    value_positions, scales, fractions = map(np.concatenate, zip(*parts, strict=True))
    return structure, ValueSelector(value_positions, scales, fractions * tolerance)


def _halve_range(groups: slice) -> list[slice]:
    """Split at a multiple of `GROUP_BLOCK_SIZE`, if there is one inside `groups`."""
    square_count = -(-(groups.stop - groups.start) // GROUP_BLOCK_SIZE)
    middle = groups.start + square_count // 2 * GROUP_BLOCK_SIZE
    return [slice(groups.start, middle), slice(middle, groups.stop)] if square_count > 1 else [groups]


def _fit_block(
    probes: np.ndarray, pattern: np.ndarray, rows: slice, columns: slice, tolerance: float, step: float
) -> _Block | None:
    is_used = pattern[rows, columns].any(axis=0)
    if not (pattern[rows, columns] == np.outer(pattern[rows, columns].any(axis=1), is_used)).all():
        return None
    tile = probes[:, :, rows, columns][..., is_used].transpose(1, 0, 2, 3)
    is_line_used = tile.any(axis=(0, 3))
    if not (is_line_used.any() and (tile[0][is_line_used] > 0).all()):
        return None
    lines = tile[:, is_line_used]  # [l, line, to]
    logs = np.log(lines[0])
    levels = np.rint((logs - logs.max(axis=1, keepdims=True)).mean(axis=0) / step)
    lines /= np.exp(step * levels)
    lines /= lines[0].mean(axis=1, keepdims=True)
    stacked = lines.reshape(-1, lines.shape[2])
    gram = remainder = stacked.T @ stacked
    skeleton: list[int] = []
    while len(skeleton) < min(_MAX_RANK, len(gram) // 2):
        # The first column is the most typical, and each later one has the largest residual.
        scores = remainder.diagonal() if skeleton else (gram**2).sum(axis=0) / gram.diagonal()
        skeleton.append(pivot := int(scores.argmax()))
        if not remainder[pivot, pivot] > 1e-13 * gram[pivot, pivot]:
            return None
        remainder = remainder - np.outer(remainder[pivot], remainder[pivot] / remainder[pivot, pivot])
        if (remainder.diagonal() > (_FIT_TOLERANCE * tolerance) ** 2 * gram.diagonal()).any():
            continue
        coefficients = np.rint(np.linalg.solve(gram[np.ix_(skeleton, skeleton)], gram[skeleton]) / step)
        errors = abs(lines[..., skeleton] @ (coefficients * step) - lines)
        if (errors <= _FIT_TOLERANCE * tolerance * np.maximum(abs(lines), lines[0])).all():
            amplification = float((lines[0][:, skeleton] @ abs(coefficients * step) / lines[0]).max())
            if amplification > _MAX_AMPLIFICATION:
                return None
            nearest = np.maximum(np.cumsum(is_used) - 1, 0)
            full = (coefficients[:, nearest] * is_used).astype(np.int64)
            skeleton_columns = np.flatnonzero(is_used)[skeleton]
            return _Block(
                rows, columns, skeleton_columns, levels[nearest].astype(np.int64), full, amplification
            )
    return None
