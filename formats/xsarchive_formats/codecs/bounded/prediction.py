"""Linear prediction of the integer levels of sparse elements, from their neighbours and related matrices.

    level = residual + level(base) + floor((128 + sum_f w_f x_f) / 256)

The base is the nearest preceding neighbour. Each feature x_f is a difference from the base, in the same
matrix or in a related one (a previous state or a lower moment), and w_f is a stored integer weight. All
arithmetic is in integers, so every decoder obtains identical levels.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.bounded.stream import StreamReader
from xsarchive_formats.support.ragged import compute_offsets, find_indices, gather_or_zero

WEIGHT_BITS = 8
MAX_PREDICTORS = 64
# Squares of this size are predicted independently and in parallel, which bounds the sequential step count.
_SQUARE_SIZE = 64
_PADDED_SQUARE_SIZE = _SQUARE_SIZE + 4
_PATCH_SIZE = 16
NEIGHBOUR_COUNT = 9
_RELATED_NEIGHBOUR_COUNT = 3  # neighbours that are used in a related matrix


def _find_neighbours(positions: np.ndarray, pitch: int) -> np.ndarray:
    """Return (neighbour, element) indices into the ascending `row * pitch + column`; -1 if absent."""
    west = np.where(np.diff(positions, prepend=-2) == 1, np.arange(len(positions)) - 1, -1)
    index, padded_positions, above = (
        positions.searchsorted(positions - pitch - 1),
        np.append(positions, -1),
        [],
    )
    for shift in (-1, 0, 1):
        is_match = padded_positions[index] == positions + (shift - pitch)
        above.append(np.where(is_match, index, -1))
        index += is_match
    north_west, north, north_east = above
    neighbour_pairs = [
        (west, west),
        (north, north),
        (north_west, north_west),
        (north_west, west),
        (north_west, north),
    ]
    return np.stack(
        [
            west,
            north,
            north_west,
            north_east,
            *(np.append(second, -1)[first] for first, second in neighbour_pairs),
        ]
    )


class LevelFields(NamedTuple):
    """The stored integers from which the levels of one matrix are reconstructed."""

    weights: np.ndarray  # [feature, predictor]
    choices: np.ndarray  # [family]: the index of its predictor
    residuals: np.ndarray  # [element], in storage order


class Stencil:
    """The neighbours of each element of a sparsity pattern.

    All arrays are in decoding order. `order` gives each element's index in `positions`.

    Parameters
    ----------
    positions : ndarray of int, shape (element,)
        `from * group_count + to`, ascending.
    group_count : int
    """

    def __init__(self, positions: np.ndarray, group_count: int) -> None:
        element_count = len(positions)
        rows, columns = np.divmod(positions, group_count)
        step = (2 * (rows & _SQUARE_SIZE - 1) + (columns & _SQUARE_SIZE - 1)).astype(np.uint8)
        self.order = np.argsort(step, kind="stable")
        decode_index = np.full(element_count + 1, -1)
        decode_index[self.order] = np.arange(element_count)

        # Padding around each square excludes neighbours across its edges.
        pitch = (group_count // _SQUARE_SIZE + 1) * _PADDED_SQUARE_SIZE
        padded = (rows + rows // _SQUARE_SIZE * 4 + 2) * pitch + columns + columns // _SQUARE_SIZE * 4 + 2
        neighbour_indices = _find_neighbours(padded, pitch)
        present = neighbour_indices >= 0
        base = np.where(
            np.diff(padded // _PADDED_SQUARE_SIZE, prepend=-1) == 0, np.arange(element_count) - 1, -1
        )
        for direction in (3, 2, 1, 0):
            base = np.where(present[direction], neighbour_indices[direction], base)
        self.neighbours = decode_index[np.where(present, neighbour_indices, base).take(self.order, axis=1)]
        self.base = self.neighbours[0]  # substitutes for every missing neighbour
        by_element = np.ascontiguousarray(self.neighbours.T)
        bounds = sorted(set(compute_offsets(np.bincount(step)).tolist()))
        self._steps = [(slice(first, end), by_element[first:end]) for first, end in pairwise(bounds)]

        neighbourhood_type = np.where(present.all(axis=0), 8, present[0] + 2 * present[1] + 4 * present[2])
        patch = (
            neighbourhood_type * group_count + rows // _PATCH_SIZE
        ) * group_count + columns // _PATCH_SIZE
        # A family, the elements with the same patch and neighbourhood type, shares one predictor.
        family_order = np.argsort(patch * _PATCH_SIZE + (columns & _PATCH_SIZE - 1) // 4, kind="stable")
        starts = np.diff(patch[family_order], prepend=-1) > 0
        self._family_order = decode_index[family_order]
        self.family_count, self.family = int(starts.sum()), np.empty(element_count, np.int64)
        self.family[self._family_order] = starts.cumsum() - 1

    def compute_features(self, levels: np.ndarray) -> np.ndarray:
        """Compute the level of each neighbour minus the level of the base.

        Parameters
        ----------
        levels : ndarray of int, shape (element,)

        Returns
        -------
        ndarray, shape (8, element)
        """
        neighbour_levels = gather_or_zero(levels, self.neighbours)
        return neighbour_levels[1:] - neighbour_levels[0]

    def compute_related_features(self, related: Sequence[np.ndarray]) -> np.ndarray:
        """Compute the features of each element and its nearest neighbours in related matrices.

        Parameters
        ----------
        related : sequence of ndarray of int, shape (element,)
            The levels of each related matrix.

        Returns
        -------
        ndarray, shape (3 * len(related), element)
        """
        rows = [np.empty((0, len(self.base)), np.int64)]
        for levels in related:
            neighbour_levels = gather_or_zero(levels, self.neighbours[:_RELATED_NEIGHBOUR_COUNT])
            rows += [(levels - neighbour_levels[0])[None], neighbour_levels[1:] - neighbour_levels[0]]
        return np.concatenate(rows)

    def compute_residual_order(
        self, predictor: np.ndarray, previous_residuals: np.ndarray | None
    ) -> np.ndarray:
        """Compute the storage order of residuals, which groups those of similar expected magnitude.

        Parameters
        ----------
        predictor : ndarray of int, shape (element,)
            The predictor index of each element.
        previous_residuals : ndarray of int, shape (element,), or None
            The residuals of the most closely related matrix.

        Returns
        -------
        ndarray, shape (element,)
            A permutation of the elements.
        """
        key = predictor
        if previous_residuals is not None:
            magnitude = abs(previous_residuals)
            local_magnitude = (
                2 * magnitude
                + gather_or_zero(magnitude, self.neighbours[0])
                + gather_or_zero(magnitude, self.neighbours[1])
            )
            key = np.minimum(np.frexp(local_magnitude)[1] // 2, 3) + 4 * predictor
        return self._family_order[np.argsort(key.astype(np.uint8)[self._family_order], kind="stable")]

    def reconstruct_levels(
        self, fields: LevelFields, related: Sequence[np.ndarray], previous_residuals: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Decode the levels of one matrix.

        Parameters
        ----------
        fields : LevelFields
        related, previous_residuals
            As returned by `PredictionHistory.get_related_levels`.

        Returns
        -------
        levels, residuals : ndarray of int64, shape (element,)
        """
        element_count, own_feature_count = len(self.base), NEIGHBOUR_COUNT - 1
        weights, predictor = fields.weights, fields.choices[self.family]
        residuals = np.empty(element_count, np.int64)
        residuals[self.compute_residual_order(predictor, previous_residuals)] = fields.residuals

        constant_terms = (residuals << WEIGHT_BITS) + (1 << WEIGHT_BITS - 1)
        constant_terms += np.einsum(
            "fe,fe->e",
            self.compute_related_features(related),
            weights[own_feature_count:].take(predictor, axis=1),
        )
        # The first neighbour is the base. Its weight makes all weights sum to one.
        neighbour_weights = np.vstack(
            [(1 << WEIGHT_BITS) - weights[:own_feature_count].sum(axis=0), weights[:own_feature_count]]
        ).T.take(predictor, axis=0)
        levels = np.zeros(element_count + 1, np.int64)
        weight_bits = np.array(WEIGHT_BITS)
        for part, neighbours in self._steps:
            weighted_sum = np.vecdot(levels[neighbours], neighbour_weights[part])
            np.right_shift(weighted_sum + constant_terms[part], weight_bits, levels[part])
        return levels[:-1], residuals


class PredictionHistory:
    """The previously coded levels and residuals from which later matrices are predicted.

    Parameters
    ----------
    group_count : int
    step : float
        The logarithmic quantisation step.
    stencil_type : type
        Stencil, or a subclass that decodes the same levels.
    """

    def __init__(self, group_count: int, step: float, stencil_type: type[Stencil] = Stencil) -> None:
        self._stencil_type = stencil_type
        self._group_count = group_count
        self._unit = max(1, int(1 / step))
        self._recent_states: list[tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]] = []

    def begin_state(self, positions: np.ndarray) -> Stencil:
        """Start the next state, with sparse elements at the ascending `positions`; return its stencil."""
        if not (self._recent_states and np.array_equal(positions, self._recent_states[0][0])):
            self._stencil = self._stencil_type(positions, self._group_count)
        stencil = self._stencil
        self._matches = [
            find_indices(previous_positions, positions)[stencil.order]
            for previous_positions, _, _ in self._recent_states[:2]
        ]
        self._recent_states = [(positions, [], []), *self._recent_states[:2]]
        self._order = stencil.order
        self._levels: list[np.ndarray] = []
        self._residuals: np.ndarray | None = None
        return stencil

    def get_related_levels(self) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Return the prediction inputs of the next moment, in decoding order.

        Returns
        -------
        related : list of ndarray, shape (element,)
            The levels of each related matrix.
        previous_residuals : ndarray, shape (element,), or None
            The residuals of the most closely related matrix.
        """
        moment = len(self._levels)
        previous_states = list(zip(self._recent_states[1:], self._matches, strict=True))
        related = [gather_or_zero(levels[moment], match) for (_, levels, _), match in previous_states]
        related += self._levels[-1:]
        if moment >= 2:
            # The Legendre recurrence, which is exact for scattering at a single angle.
            second_previous = self._levels[-2] if moment > 2 else self._unit
            product = self._levels[1] * self._levels[-1] // self._unit
            related.append(((2 * moment - 1) * product - (moment - 1) * second_previous) // moment)
        if moment == 0 and previous_states:
            (_, _, residuals), match = previous_states[0]
            return related, gather_or_zero(residuals[0], match)
        return related, self._residuals

    def read_moment(self, reader: StreamReader) -> np.ndarray:
        """Decode and record the next moment. Return its levels in order of ascending position."""
        related, previous_residuals = self.get_related_levels()
        predictor_count = reader.read_natural(MAX_PREDICTORS - 1) + 1
        feature_count = NEIGHBOUR_COUNT - 1 + _RELATED_NEIGHBOUR_COUNT * len(related)
        fields = LevelFields(
            reader.read_integers(feature_count * predictor_count).reshape(feature_count, predictor_count),
            reader.read_naturals(self._stencil.family_count, predictor_count - 1),
            reader.read_integers(len(self._order)),
        )
        return self.add_moment(*self._stencil.reconstruct_levels(fields, related, previous_residuals))

    def add_moment(self, levels: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Record a moment.

        Parameters
        ----------
        levels, residuals : ndarray of int, shape (element,)
            In decoding order.

        Returns
        -------
        ndarray, shape (element,)
            The levels in order of ascending position.
        """
        self._levels.append(levels)
        self._residuals = residuals
        for values, history in zip((levels, residuals), self._recent_states[0][1:], strict=True):
            history.append(np.empty_like(values))
            history[-1][self._order] = values
        return self._recent_states[0][1][-1]
