"""Polynomials on the source regions, and the nodes that represent them in the iteration.

The basis of a region is the Gram-Schmidt orthonormalisation of the monomials u^i v^j with i + j <= p, in
order of degree, where (u, v) are coordinates in which the region has zero mean and unit covariance. Each
basis function has a mean square of 1, so the first coefficient of a polynomial is its mean.

A region with n basis functions is partitioned into n *nodes*. The means of a polynomial over the nodes
determine it, so the iteration can treat each node as a cell with a volume.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.mesh.source_regions import BlockMesh, Shape
from xsarchive_runtime.mesh.tracks import build_gauss_rule, build_track_rule, trace_tracks

MAX_ELEMENT_DEGREE = 3  # of the finite elements of the diffusion correction
_SAMPLE_TRACKS, _VOLUME_TRACKS = 10, 40  # for each interval of a shape with circles


class Bases(NamedTuple):
    """Arrays by the rings of all shapes. Coordinates are those of the shape."""

    volumes: np.ndarray  # [ring]
    frames: np.ndarray  # [ring, 5]: x0, y0, a, b, c with u = a (x - x0) and v = b (x - x0) + c (y - y0)
    monomials: np.ndarray  # [ring, function, monomial]: the coefficients of each basis function
    to_nodes: np.ndarray  # [ring, node, function]
    from_nodes: np.ndarray  # [ring, function, node]
    node_fractions: np.ndarray  # [ring, node]: of the ring's volume
    points: np.ndarray  # [ring, node, axis]: a point inside each node
    points_to_nodes: np.ndarray  # [ring, node, point]: from the values at `points` to the nodes' means
    block_moments: np.ndarray  # [ring, function, i, j]: its mean product with (x / width)^i (y / height)^j


@cache
def list_exponents(degree: int) -> np.ndarray:
    """Return (i, j) of each monomial u^i v^j, as [monomial, 2]."""
    return np.array([(total - j, j) for total in range(degree + 1) for j in range(total + 1)])


def get_parities(degree: int) -> np.ndarray:
    """Return [function]: bit 0 is set if it is odd in x in a symmetric shape, and bit 1 if odd in y."""
    return list_exponents(degree) % 2 @ np.array([1, 2])


def build_bases(shapes: list[Shape], degree: int) -> Bases:
    """Return the bases of total degree `degree` on the rings of `shapes`."""
    rings = [ring for shape in shapes for ring in _build_shape_bases(shape, degree)]
    return Bases(*(np.array(field) for field in zip(*rings, strict=True)))


def to_coefficients(blocks: BlockMesh, bases: Bases, values: np.ndarray) -> np.ndarray:
    """Return the coefficients [region, function, n] of the polynomials with the means `values[cell, n]`."""
    values = values.reshape(len(blocks.region_ring), -1, values.shape[1])
    return multiply_by_ring(bases.from_nodes, blocks.region_ring, np.ascontiguousarray(values))


def to_node_values(blocks: BlockMesh, bases: Bases, coefficients: np.ndarray) -> np.ndarray:
    """The inverse of `to_coefficients`."""
    values = multiply_by_ring(bases.to_nodes, blocks.region_ring, np.ascontiguousarray(coefficients))
    return values.reshape(-1, values.shape[2])


@kernel
def multiply_by_ring(matrices: np.ndarray, region_ring: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `matrices[region_ring] @ values`, without a copy of the matrix for each region."""
    out = np.zeros(values.shape)
    for region in range(len(values)):
        for i in range(values.shape[1]):
            for j in range(values.shape[1]):
                factor = matrices[region_ring[region], i, j]
                for column in range(values.shape[2]):
                    out[region, i, column] += factor * values[region, j, column]
    return out


@kernel
def evaluate_monomials(frame: np.ndarray, x: float, y: float, out: np.ndarray) -> None:
    """Fill `out` with the monomials at (`x`, `y`), in the order of `list_exponents`."""
    u, v = frame[2] * (x - frame[0]), frame[3] * (x - frame[0]) + frame[4] * (y - frame[1])
    out[0], first, count = 1.0, 1, 1
    while first < len(out):
        for index in range(count):
            out[first + index] = u * out[first - count + index]
        out[first + count] = v * out[first - 1]
        first, count = first + count + 1, count + 1


def _build_shape_bases(shape: Shape, degree: int) -> list[Bases]:
    size = np.array(shape[:2])
    if not shape.radii:
        square = _build_square_basis(degree)
        frames = square.frames / size[[0, 1, 0, 0, 1]]
        return [square._replace(volumes=size.prod(), frames=frames, points=square.points * size)]
    cosine, sine = size / np.hypot(*size)
    coarse, fine = (
        trace_tracks(shape[:4], np.array(shape.radii), cosine, sine, build_track_rule(count))
        for count in (_SAMPLE_TRACKS, _VOLUME_TRACKS)
    )
    offsets, offset_weights = build_gauss_rule(degree + 2)
    bases = []
    for ring, volume in enumerate(np.bincount(fine.rings, fine.segments[:, 2] * fine.segments[:, 3])):
        x, y, lengths, widths = coarse.segments[coarse.rings == ring].T[:, :, None]
        steps = lengths * (offsets - 0.5)
        points = np.column_stack([(x + cosine * steps).ravel(), (y + sine * steps).ravel()])
        weights = (lengths * widths * offset_weights).ravel()
        for axis in range(2):  # symmetric samples give every basis function an exact parity
            if not shape.asymmetry >> axis & 1:
                points = np.concatenate([points, points * np.where(np.arange(2) == axis, -1, 1)])
                weights = np.tile(weights, 2)
        bases.append(_build_ring_basis(points, weights / weights.sum(), size, volume, degree))
    return bases


@cache
def _build_square_basis(degree: int) -> Bases:
    offsets, weights = build_gauss_rule(3 * degree + 4)
    points = np.stack(np.meshgrid(offsets, offsets), axis=2).reshape(-1, 2) - 0.5
    return _build_ring_basis(points, np.outer(weights, weights).ravel(), np.ones(2), 1.0, degree)


def _build_ring_basis(
    points: np.ndarray, weights: np.ndarray, size: np.ndarray, volume: float, degree: int
) -> Bases:
    """Return the basis of one ring from a quadrature of it, with `weights` that sum to 1."""
    centroid = weights @ points
    centred = points - centroid
    whitening = np.linalg.inv(np.linalg.cholesky(centred.T @ (weights[:, None] * centred)))
    u, v = (np.vander(values, degree + 1, increasing=True) for values in whitening @ centred.T)
    i, j = list_exponents(degree).T
    roots = np.sqrt(weights)[:, None]
    orthogonal, triangle = np.linalg.qr(u[:, i] * v[:, j] * roots)
    signs = np.sign(triangle.diagonal())
    values = orthogonal * signs / roots  # [point, function]
    pivots, _ = select_pivots(values.copy(), values.shape[1], 0.0)  # approximate Fekete points
    interpolation = np.linalg.inv(values[pivots])
    # Each point belongs to the node whose Lagrange polynomial is largest there.
    membership = ((values @ interpolation).argmax(axis=1) == np.arange(len(pivots))[:, None]) * weights
    fractions = membership.sum(axis=1)
    to_nodes = membership @ values / fractions[:, None]
    x, y = (np.vander(values, MAX_ELEMENT_DEGREE + 1, increasing=True) for values in (points / size).T)
    moments = (values.T * weights) @ (x[:, :, None] * y[:, None]).reshape(len(x), -1)
    return Bases(
        np.array(volume),
        np.array([*centroid, whitening[0, 0], *whitening[1]]),
        np.linalg.inv(triangle * signs[:, None]).T,
        to_nodes,
        np.linalg.inv(to_nodes),
        fractions,
        points[pivots],
        to_nodes @ interpolation,
        moments.reshape(-1, x.shape[1], y.shape[1]),
    )


@kernel
def select_pivots(residual: np.ndarray, max_count: int, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Apply pivoted Gram-Schmidt to the rows of `residual`, in place, until no norm exceeds `tolerance`.

    Returns at most `max_count` pivot rows, and the coefficients [row, pivot] in their orthogonalised basis.
    """
    row_count, size = residual.shape
    pivots, coefficients = np.empty(max_count, np.int64), np.empty((row_count, max_count))
    direction, count = np.zeros(size), 0
    while True:
        pivot, max_square = 0, 0.0
        for row in range(row_count):
            product = square = 0.0
            for column in range(size):
                product += residual[row, column] * direction[column]
            for column in range(size):
                residual[row, column] -= product * direction[column]
                square += residual[row, column] ** 2
            coefficients[row, count - 1] = product
            if square > max_square:
                pivot, max_square = row, square
        if count == max_count or max_square <= tolerance**2:
            return pivots[:count], coefficients[:, :count]
        for column in range(size):
            direction[column] = residual[pivot, column] / np.sqrt(max_square)
        pivots[count], count = pivot, count + 1
