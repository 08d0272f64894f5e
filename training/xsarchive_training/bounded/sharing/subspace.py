"""Detection of states that are linear combinations of a few matrices, from short sketches of them.

The sketches of the states are the rows of a matrix. If its numerical rank is well below their number, its
leading left singular vectors are the weights of each state in a common basis.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.shared.layout import get_matrices
from xsarchive_formats.data.library import CrossSections

MIN_STATE_COUNT = 6
_MAX_RANK = 96
_MAX_RANK_FRACTION = 0.6  # of the number of states
# Root mean square residuals of the sketches, as multiples of the tolerance.
_RELATED_TOLERANCE, _RANK_TOLERANCE = 10, 1 / 30
_ROUNDING_RESIDUAL = 2e-8  # a smaller residual needs no correction of vectors
_RANK_COST = 30  # the size of one more basis vector, in bits for each vector element
_SKETCH_LENGTH, _MAGNITUDE_COUNT = 1200, 4096
_MIN_SELF_SHARING_STATE_COUNT = 17  # a stream of the bounded codec codes fewer states about as well


class Sketch(NamedTuple):
    """A summary of one state."""

    sums: np.ndarray  # linear functions of the state
    log_magnitudes: np.ndarray  # of a fixed sample of P0 and fission elements


class Sketcher:
    """Computes comparable sketches of states of `group_count` groups and one Legendre order."""

    def __init__(self, group_count: int) -> None:
        generator = np.random.default_rng(0)
        self._columns = np.column_stack([np.ones(group_count), generator.random((group_count, 2))])
        self._positions = generator.integers(group_count**2, size=_MAGNITUDE_COUNT // 2)

    def compute_sketch(self, state: CrossSections) -> Sketch:
        """Return the sketch of `state`. Fission that is not a matrix counts as zero."""
        scatter = state.scatter
        fission = get_matrices(state).get("fission", np.zeros_like(scatter[:1]))[0]
        diagonal = scatter[0].diagonal()
        transfers = scatter[0] @ self._columns - diagonal[:, None] * self._columns
        parts = [state.total, diagonal, transfers, scatter[1:] @ self._columns[:, 1], fission @ self._columns]
        sums = np.concatenate([part.ravel() for part in parts])
        if len(sums) > _SKETCH_LENGTH:
            sums = sums[np.random.default_rng(0).permutation(len(sums))[:_SKETCH_LENGTH]]
        elements = np.concatenate([matrix.ravel()[self._positions] for matrix in (scatter[0], fission)])
        return Sketch(sums, np.log(abs(elements) + 1e-40).astype(np.float32))


def select_related_entries(sketches: Sequence[Sequence[Sketch]], tolerance: float) -> list[int]:
    """Return the indices of the entries, each a sequence of `sketches`, that the others help to predict."""
    normalised, _ = _normalise_sums([sketch for entry in sketches for sketch in entry])
    left, singular, _ = np.linalg.svd(normalised, full_matrices=False)
    rank = _count_terms(_compute_residuals(singular), _RELATED_TOLERANCE * tolerance)
    # An entry that adds a direction of its own has a combination of states with a leverage of 1.
    coordinates = np.split(left[:, :rank], np.cumsum([len(entry) for entry in sketches])[:-1])
    return [
        index
        for index, entry in enumerate(coordinates)
        if len(entry) >= _MIN_SELF_SHARING_STATE_COUNT or np.linalg.norm(entry, 2) < 0.99999
    ]


def compute_weights(sketches: Sequence[Sketch], tolerance: float) -> np.ndarray | None:
    """Return the weights, shape (state, weight), or None if the rank of `sketches` is too high."""
    normalised, state_scales = _normalise_sums(sketches)
    left, singular, _ = np.linalg.svd(normalised, full_matrices=False)
    residuals, state_count = _compute_residuals(singular), len(sketches)
    max_rank = min(_MAX_RANK, int(_MAX_RANK_FRACTION * state_count), len(singular))
    ranks = np.arange(_count_terms(residuals, _RANK_TOLERANCE * tolerance), max_rank + 1)
    if not len(ranks):
        return None
    # Terms beyond the tolerance of matrices shorten the residuals of vectors, which are exact.
    unbiased = residuals[ranks] * np.sqrt(state_count / (state_count - ranks))
    rank = ranks[
        np.argmin(state_count * np.log2(np.maximum(unbiased, _ROUNDING_RESIDUAL)) + _RANK_COST * ranks)
    ]
    # Columns that are not exactly linear get less weight, so that they do not disturb the others.
    for _ in range(2):
        errors = np.linalg.norm(normalised - left[:, :rank] @ (left[:, :rank].T @ normalised), axis=0)
        left = np.linalg.svd(normalised / np.maximum(errors, 1e-9), full_matrices=False)[0]
    return left[:, :rank] * state_scales[:, None]


def order_by_diversity(sketches: Sequence[Sketch], count: int) -> list[int]:
    """Return `count` indices into `sketches`, each of the state that is farthest from those before it."""
    features = np.stack([sketch.log_magnitudes for sketch in sketches])
    distances, order = ((features - features.mean(axis=0)) ** 2).sum(axis=1), []
    for _ in range(min(count, len(sketches))):
        order.append(index := int(distances.argmax()))
        new_distances = ((features - features[index]) ** 2).sum(axis=1)
        distances = np.minimum(distances, new_distances) if len(order) > 1 else new_distances
        distances[index] = -1
    return order


def _normalise_sums(sketches: Sequence[Sketch]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums, shape (state, sum), with rows and columns of similar size, and the row scales."""
    sums = np.stack([sketch.sums for sketch in sketches])
    sums = sums[:, sums.any(axis=0)] if sums.any() else sums + 1
    sums /= abs(sums).max(axis=0)
    state_scales = np.where(sums.any(axis=1), abs(sums).mean(axis=1), 1)
    sums /= state_scales[:, None]
    return sums / np.linalg.norm(sums, axis=0), state_scales


def _compute_residuals(singular: np.ndarray) -> np.ndarray:
    """Return the relative root mean square residual at each rank from 0 to `len(singular)`."""
    return np.sqrt(np.append(np.cumsum(singular[::-1] ** 2)[::-1], 0) / (singular**2).sum())


def _count_terms(residuals: np.ndarray, max_residual: float) -> int:
    return int(np.argmax(residuals <= max_residual))
