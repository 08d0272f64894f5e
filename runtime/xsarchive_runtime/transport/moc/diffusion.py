"""The coarse-mesh diffusion correction, on continuous Lagrange elements that coincide with the blocks.

    -div D grad e + sigma_removal e = neutrons that leave the blocks without having been swept,

with Marshak's condition on vacuum sides. D and sigma_removal are homogenised over each block.
"""

import numpy as np
from numpy.polynomial import polynomial

from xsarchive_runtime.mesh.source_regions import BlockMesh
from xsarchive_runtime.mesh.tracks import build_gauss_rule
from xsarchive_runtime.transport.banded import add_elements, factorise_band
from xsarchive_runtime.transport.moc.basis import MAX_ELEMENT_DEGREE, Bases
from xsarchive_runtime.transport.moc.response import Expansion
from xsarchive_runtime.transport.moc.segment_integrals import evaluate_legendre
from xsarchive_runtime.transport.source_iteration import (
    MARSHAK_COEFFICIENT,
    MIN_REMOVAL_RATIO,
    compute_void_total,
)

_DEGREE_THICKNESSES = (3.0, 8.0)  # scattering mean free paths across a block that need degrees 2 and 3
# In thicker blocks, elements with terms that the blocks' own polynomials lack would overcorrect.
_LOCKING_THICKNESS = 40.0
_FACTOR_VALUES = 16 << 20  # the band factors of all groups may always hold this many values
_FACTOR_VALUES_PER_BLOCK = 200  # and each factor this many for each block


class Elements:
    """The finite elements. Their degree along each axis follows the optical thickness of the blocks."""

    def __init__(
        self,
        blocks: BlockMesh,
        bases: Bases,
        expansion: Expansion,
        is_vacuum: np.ndarray,
        scatter: np.ndarray,
    ) -> None:
        """`is_vacuum` is by side, and `scatter[group, material]` is the P0 self-scattering."""
        self._blocks, self._is_vacuum = blocks, is_vacuum
        self._volumes = np.split(bases.volumes, blocks.ring_starts[1:-1])
        counts = [len(widths) for widths in blocks.widths]
        self._degrees = self._choose_degrees(np.abs(scatter), expansion.degree)
        sizes = [count * degree + 1 for count, degree in zip(counts, self._degrees, strict=True)]
        self._strides = (1, sizes[0]) if sizes[0] <= sizes[1] else (sizes[1], 1)
        self.node_count, self._bandwidth = sizes[0] * sizes[1], int(np.dot(self._strides, self._degrees)) + 1
        # [power, node]: the Lagrange polynomials on (-1/2, 1/2)
        self._lagrange = [
            np.linalg.inv(np.vander(np.linspace(-0.5, 0.5, degree + 1), increasing=True))
            for degree in self._degrees
        ]
        x, y = (
            self._number_nodes(axis, index, blocks.block_reflection >> axis & 1)
            for axis, index in enumerate(np.divmod(np.arange(counts[0] * counts[1]), counts[0])[::-1])
        )
        self.nodes = (x[:, :, None] + y[:, None]).reshape(len(x), -1)  # [block, local node of its shape]
        self.prolongation = self._project_elements(bases, expansion)

    def list_side_nodes(self, side: int) -> np.ndarray:
        """Return [block along the side, local node] for `side`, which is 2 * axis + end."""
        axis, count = side // 2, len(self._blocks.widths[1 - side // 2])
        offset = side % 2 * len(self._blocks.widths[axis]) * self._degrees[axis] * self._strides[axis]
        return offset + self._number_nodes(1 - axis, np.arange(count), np.zeros(count, np.int64))

    def project_side(self, side: int, degree: int) -> np.ndarray:
        """Return [order, local node]: the Legendre moments of the elements along `side`."""
        points, weights = build_gauss_rule(degree + MAX_ELEMENT_DEGREE)
        values = polynomial.polyval(points - 0.5, self._lagrange[1 - side // 2])
        return (evaluate_legendre(points, degree).T * weights) @ values.T

    def factorise(self, transport: np.ndarray, removal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the band factors and D[type] of each case, for cross sections by [case, material]."""
        blocks = self._blocks
        coefficients, removals = np.empty((2, len(transport), len(blocks.type_shape)))
        min_total = compute_void_total(max(edges[-1] for edges in blocks.edges))
        for index, (shape, materials) in enumerate(
            zip(blocks.type_shape, blocks.type_materials, strict=True)
        ):
            fractions, ring_transport = (
                self._volumes[shape] / self._volumes[shape].sum(),
                transport[:, materials],
            )
            # Neutrons stream around a dense ring, so its excess cross section saturates.
            background = ring_transport.min(axis=1, keepdims=True)
            excess = ring_transport - background
            excess /= 1 + excess * min(blocks.shapes[shape][:2]) / 4
            total = np.maximum((background + excess) @ fractions, min_total)
            coefficients[:, index] = 1 / (3 * total)
            removals[:, index] = np.maximum(removal[:, materials] @ fractions, MIN_REMOVAL_RATIO * total)
        (x_mass, x_stiffness), (y_mass, y_stiffness) = map(_integrate_products, self._lagrange)
        terms = np.array(
            [np.kron(x_stiffness, y_mass), np.kron(x_mass, y_stiffness), np.kron(x_mass, y_mass)]
        )
        widths, heights = (values.ravel() for values in np.meshgrid(*blocks.widths))
        bands = np.zeros((len(transport), self.node_count, self._bandwidth))
        for side in np.flatnonzero(self._is_vacuum).tolist():
            lengths, mass = blocks.widths[1 - side // 2], (y_mass, x_mass)[side // 2]
            add_elements(
                self.list_side_nodes(side), mass[None], MARSHAK_COEFFICIENT * lengths[:, None], bands[0]
            )
        bands[1:] = bands[0]
        scales = np.column_stack([heights / widths, widths / heights, widths * heights])
        for band, values in zip(bands, np.stack([coefficients, coefficients, removals], axis=2), strict=True):
            add_elements(self.nodes, terms, scales * values[blocks.block_type], band)
            factorise_band(band, 1e-14)
        return bands, coefficients

    def _choose_degrees(self, scatter: np.ndarray, block_degree: int) -> list[int]:
        blocks, thicknesses, max_degree = self._blocks, np.zeros(2), min(block_degree, MAX_ELEMENT_DEGREE)
        for shape, materials in zip(blocks.type_shape, blocks.type_materials, strict=True):
            mean_scatter = np.average(scatter[:, materials], axis=1, weights=self._volumes[shape]).max()
            thicknesses = np.maximum(thicknesses, mean_scatter * np.array(blocks.shapes[shape][:2]))
        if thicknesses.min() > _LOCKING_THICKNESS:
            max_degree = min(max_degree, block_degree // 2)
        budget = max(_FACTOR_VALUES / len(scatter), _FACTOR_VALUES_PER_BLOCK * len(blocks.block_type))
        while True:
            degrees = np.minimum(1 + np.searchsorted(_DEGREE_THICKNESSES, thicknesses), max_degree)
            sizes = degrees * [len(widths) for widths in blocks.widths] + 1
            if max_degree == 1 or sizes.prod() * sizes.min() * degrees[sizes.argmax()] <= budget:
                return degrees.tolist()
            max_degree -= 1

    def _number_nodes(self, axis: int, elements: np.ndarray, is_reversed: np.ndarray) -> np.ndarray:
        local = np.arange(self._degrees[axis] + 1)
        local = np.where(is_reversed[:, None], local[::-1], local)
        return (elements[:, None] * self._degrees[axis] + local) * self._strides[axis]

    def _project_elements(self, bases: Bases, expansion: Expansion) -> np.ndarray:
        """Return [ring, unknown, local node]: each element at harmonic 0, and its gradient at 1 and 2."""
        (functions, harmonics), (x, y) = expansion.unknowns, self._lagrange
        sizes = np.repeat(
            [shape[:2] for shape in self._blocks.shapes], np.diff(self._blocks.ring_starts), axis=0
        )
        scales = np.column_stack([np.ones(len(sizes)), 1 / sizes])
        result = np.zeros((len(sizes), len(functions), len(x) * len(y)))
        for harmonic, (along_x, along_y) in enumerate(
            [(x, y), (polynomial.polyder(x), y), (x, polynomial.polyder(y))]
        ):
            moments = bases.block_moments[:, functions[harmonics == harmonic], : len(along_x), : len(along_y)]
            values = (along_x.T @ moments @ along_y).reshape(*moments.shape[:2], -1)
            result[:, harmonics == harmonic] = values * scales[:, harmonic, None, None]
        return result


def _integrate_products(lagrange: np.ndarray) -> list[np.ndarray]:
    """Return the mass and stiffness matrices of the polynomials `lagrange[power, node]` on (-1/2, 1/2)."""
    points, weights = build_gauss_rule(len(lagrange))
    samples = (
        polynomial.polyval(points - 0.5, values) for values in (lagrange, polynomial.polyder(lagrange))
    )
    return [(values * weights) @ values.T for values in samples]
