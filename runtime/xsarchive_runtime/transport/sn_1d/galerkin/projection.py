"""Exact volume means of element polynomials over the cells of another mesh."""

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.mesh.mesh_1d import compute_face_areas
from xsarchive_runtime.transport.sn_1d.galerkin.elements import (
    NODE_POSITIONS,
    NODE_WEIGHTS,
    NODES,
    Elements,
    evaluate_basis,
)

_MARGIN = 1e-9  # of an element's mean: keeps a limited value above 0 after rounding


class Projection:
    """A segment is the intersection of one element and one target cell."""

    def __init__(self, elements: Elements, coordinates: np.ndarray) -> None:
        """Project onto the cells between `coordinates`, which are defined as in `Elements`."""
        cuts = np.union1d(elements.coordinates, coordinates)
        self._elements, starts = elements.locate_coordinates(cuts[:-1])
        self._targets = np.searchsorted(coordinates[1:-1], cuts[:-1], "right")
        lengths = np.diff(cuts) / np.diff(elements.coordinates)[self._elements]
        positions = starts[:, None] + lengths[:, None] * NODE_POSITIONS
        widths = elements.widths[self._elements, None]
        areas = compute_face_areas(elements.kind, elements.edges[self._elements, None] + widths * positions)
        volumes = widths * lengths[:, None] * NODE_WEIGHTS * areas
        segment_volumes = volumes.sum(axis=1)
        self._weights = np.einsum("sp,spn->sn", volumes, evaluate_basis(positions)) / segment_volumes[:, None]
        self._volume_fractions = segment_volumes / np.bincount(self._targets, segment_volumes)[self._targets]
        self._volumes, self._regions = elements.volumes, elements.regions

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return the means [target cell, n] of the nodal `values[cell, n]`."""
        means = np.zeros((self._targets[-1] + 1, values.shape[1]))
        weights = self._weights * self._volume_fractions[:, None]
        _add_segments(self._elements, self._targets, weights, np.ascontiguousarray(values), means)
        return means

    def limit_undershoots(self, values: np.ndarray) -> np.ndarray:
        """Return `values[cell, n]` with no negative segment mean (the limiter of Zhang and Shu, 2010).

        A polynomial that undershoots is scaled about its element mean, and one whose mean is negative
        becomes 0. Each region is then scaled to its former integral, so that the neutron balance holds.
        """
        by_element = values.reshape(len(self._volumes), NODES, -1)
        integrals = (self._volumes[:, None] @ by_element)[:, 0]
        minima = np.zeros(integrals.shape)
        _find_minima(self._elements, self._weights, np.ascontiguousarray(values), minima)
        means = np.maximum(integrals, 0) / self._volumes.sum(axis=1, keepdims=True)
        contraction = np.divide((1 - _MARGIN) * means, means - minima, np.ones_like(means), where=minima < 0)
        firsts = np.flatnonzero(np.diff(self._regions, prepend=-1))
        net, positive = (np.add.reduceat(part, firsts) for part in (integrals, np.maximum(integrals, 0)))
        scale = (np.maximum(net, 0) / np.where(positive > 0, positive, 1))[self._regions]
        limited = contraction[:, None] * by_element + ((1 - contraction) * means)[:, None]
        return (scale[:, None] * limited).reshape(values.shape)


@kernel
def _add_segments(
    elements: np.ndarray, targets: np.ndarray, weights: np.ndarray, values: np.ndarray, means: np.ndarray
) -> None:
    for segment in range(len(elements)):
        mean = means[targets[segment]]
        for node in range(NODES):
            weight, row = weights[segment, node], values[elements[segment] * NODES + node]
            for column in range(len(row)):
                mean[column] += weight * row[column]


@kernel
def _find_minima(elements: np.ndarray, weights: np.ndarray, values: np.ndarray, minima: np.ndarray) -> None:
    for segment in range(len(elements)):
        element = elements[segment]
        rows, minimum = values[element * NODES : (element + 1) * NODES], minima[element]
        for column in range(len(minimum)):
            mean = 0.0
            for node in range(NODES):
                mean += weights[segment, node] * rows[node, column]
            minimum[column] = min(minimum[column], mean)
