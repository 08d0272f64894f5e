"""Partition of a matrix into low-rank blocks and sparse elements.

The partition greedily maximises the sum over its rectangles B of

    saving(B) = max(0, sum of the sparse bits of the elements covered in B - cost of the block in B).

The optimal leaves of a quadtree are found first; adjacent pairs are then merged while the saving
increases.
"""

from collections.abc import Iterator

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_training.bounded.lowrank import WORK_BITS, BlockBounds, FittedBlock, fit_block

# A block that costs fewer bits per row and column is not split, since a split doubles its vectors.
_MIN_SPLIT_BITS_PER_LINE = 14


def find_blocks(matrices: np.ndarray, step: float, avoid_diagonal: bool) -> list[FittedBlock]:
    """Fit blocks in disjoint rectangles aligned to GROUP_BLOCK_SIZE, chosen at the first temperature.

    Parameters
    ----------
    matrices : ndarray
        P0 matrices [state, from, to].
    step : float
        Quantisation step of the natural logarithm of an element (dimensionless).
    avoid_diagonal : bool
        Whether to exclude rectangles that intersect the diagonal.

    Returns
    -------
    list[FittedBlock]
        The blocks that cost fewer bits than their elements.
    """
    search, group_count = _PartitionSearch(matrices[:1], step, avoid_diagonal), matrices.shape[1]
    partition = search.merge_adjacent(set(search.find_leaves(BlockBounds(0, group_count, 0, group_count))))
    blocks = [
        fit_block(matrices, bounds, step)
        for bounds in sorted(partition)
        if search.compute_best_saving(bounds)
    ]
    return [block for block in blocks if block is not None and search.compute_block_saving(block)]


class _PartitionSearch:
    def __init__(self, matrices: np.ndarray, step: float, avoid_diagonal: bool) -> None:
        self._matrices, self._step, self._avoid_diagonal = matrices, step, avoid_diagonal
        self._sparse_bits = _estimate_sparse_bits(matrices[0], step)
        self._savings: dict[BlockBounds, float] = {}

    def compute_block_saving(self, block: FittedBlock) -> float:
        """Return the bits that `block` saves relative to sparse storage."""
        covered = block.bounds.slice_matrices(self._sparse_bits)[block.rows.any(axis=0)][:, block.columns]
        return max(0, float(covered.sum()) - block.cost)

    def compute_best_saving(self, bounds: BlockBounds) -> float:
        """Return the saving, in bits, of the best block within `bounds`."""
        if self._avoid_diagonal and bounds.top < bounds.right and bounds.left < bounds.bottom:
            return 0
        if bounds not in self._savings:
            block = fit_block(self._matrices, bounds, self._step)
            self._savings[bounds] = 0 if block is None else self.compute_block_saving(block)
        return self._savings[bounds]

    def find_leaves(self, bounds: BlockBounds) -> list[BlockBounds]:
        sparse_bits = float(bounds.slice_matrices(self._sparse_bits).sum())
        if sparse_bits == 0:
            return []
        saving, line_count = (
            self.compute_best_saving(bounds),
            bounds.bottom - bounds.top + bounds.right - bounds.left,
        )
        quadrants = _split_quadrants(bounds)
        if len(quadrants) == 1 or (
            saving > 0 and sparse_bits - saving < _MIN_SPLIT_BITS_PER_LINE * line_count
        ):
            return [bounds]
        parts = [leaf for quadrant in quadrants for leaf in self.find_leaves(quadrant)]
        return [bounds] if saving > sum(map(self.compute_best_saving, parts)) else parts

    def merge_adjacent(self, partition: set[BlockBounds]) -> set[BlockBounds]:
        while True:
            merges = [
                (gain, first, second, union)
                for first, second, union in _find_adjacent_pairs(partition)
                if (separate_saving := self.compute_best_saving(first) + self.compute_best_saving(second))
                and (gain := self.compute_best_saving(union) - separate_saving) > 0
            ]
            if not merges:
                return partition
            for _, first, second, union in sorted(merges, reverse=True):
                if {first, second} <= partition:
                    partition ^= {first, second, union}


def _estimate_sparse_bits(matrix: np.ndarray, step: float) -> np.ndarray:
    """Estimate the bits of each element in sparse storage, from the residual of a three-point predictor."""
    positive = matrix > 0
    levels = np.log(matrix, where=positive, out=np.zeros(matrix.shape, np.float32), casting="same_kind")
    residuals = abs(np.diff(np.diff(levels, axis=0), axis=1))
    residuals[~(positive[1:, 1:] & positive[:-1, 1:] & positive[1:, :-1] & positive[:-1, :-1])] = 8 * step
    bits = 0.6 * np.log2(3 + 2 * residuals / step) + WORK_BITS
    return np.pad(bits, ((1, 0), (1, 0)), constant_values=4) * positive


def _split_quadrants(bounds: BlockBounds) -> list[BlockBounds]:
    def bisect_range(first: int, end: int) -> list[tuple[int, int]]:
        middle = first + (-(-(end - first) // GROUP_BLOCK_SIZE) + 1) // 2 * GROUP_BLOCK_SIZE
        return [(first, middle), (middle, end)] if middle < end else [(first, end)]

    return [
        BlockBounds(*rows, *columns)
        for rows in bisect_range(*bounds[:2])
        for columns in bisect_range(*bounds[2:])
    ]


def _find_adjacent_pairs(
    partition: set[BlockBounds],
) -> Iterator[tuple[BlockBounds, BlockBounds, BlockBounds]]:
    """Yield each pair of rectangles that share a complete side, and their union."""
    by_corner = {(bounds.top, bounds.left): bounds for bounds in partition}
    for bounds in partition:
        right_neighbour, lower_neighbour = (
            by_corner.get((bounds.top, bounds.right)),
            by_corner.get((bounds.bottom, bounds.left)),
        )
        if right_neighbour and right_neighbour.bottom == bounds.bottom:
            yield bounds, right_neighbour, bounds._replace(right=right_neighbour.right)
        if lower_neighbour and lower_neighbour.right == bounds.right:
            yield bounds, lower_neighbour, bounds._replace(bottom=lower_neighbour.bottom)
