"""Element meshes that are graded towards the boundary layers of each region.

At the fraction u of a region's width, the number of elements for each unit of u is proportional to

    density(u) = interior + (1/(layer_left + u) + 1/(layer_right + 1 - u) + c/(inner + u)) / ln(4).

The layer terms make each element 4 times as wide as its neighbour towards an interface or a vacuum side.
The last follows the geometric fall of the flux in a curved region whose inner radius is `inner` widths.
Each level has 1.5 times the density of the one before, and layers a third as thick.
"""

from collections.abc import Sequence

import numpy as np

from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.problem.geometry_1d import Geometry

_GROWTH = np.log(4.0)
_CURVATURE_WEIGHT = {"slab": 0.0, "cylinder": 1.0, "sphere": 1.5}  # c
_LEVEL_DENSITY, _LEVEL_LAYER = 1.5, 3.0
_MIN_LAYER = 1e-9  # of a region's width: element coordinates keep several digits
_DECAY_LENGTHS = 4.0  # in one interior element of level 0
_MAX_INTERIOR = 32.0
_BISECTIONS = 40


def derive_grading(geometry: Geometry, materials: Sequence[Material]) -> np.ndarray:
    """Return [region, 3]: the reciprocal of a layer, the interior density, and the reciprocal of `inner`.

    `materials` holds the material of each region. Each value is 1 more than its estimate, rounded to a power
    of 2, so that a small change of the problem seldom changes the mesh.
    """
    widths = np.array([region.width for region in geometry.regions], np.float64)
    scales = {material: _estimate_inverse_lengths(material) for material in set(materials)}
    layer, decay = (np.array([scales[material] for material in materials]) * widths[:, None]).T
    inner_radii = np.cumsum(widths)[:-1]
    curvature = np.concatenate([[0.0], widths[1:] / inner_radii]) * (geometry.kind != "slab")
    values = np.stack([layer, np.minimum(decay / _DECAY_LENGTHS, _MAX_INTERIOR), curvature], axis=1)
    return 2 ** np.rint(np.log2(np.minimum(1 + values, 1 / _MIN_LAYER)))


def _estimate_inverse_lengths(material: Material) -> tuple[float, float]:
    """Return the reciprocals, in 1/cm, of a boundary layer's thickness and of the slowest decay length."""
    total = material.total
    # A few resonance groups carry little flux, and the scheme conserves what their unresolved layers absorb.
    layer = max(np.quantile(total, 0.9), total.max() / 30)
    absorption = np.maximum(total - material.scatter_rate - material.nu_fission, 0)
    decay = np.minimum(total, np.sqrt(3 * total * absorption))
    return layer, max(decay.min(), total.min() / 4 * (len(total) > 1))


class Grading:
    """The element meshes of one geometry, by level."""

    def __init__(self, geometry: Geometry, values: np.ndarray) -> None:
        """Use the `values[region, 3]` of `derive_grading`."""
        self._inverse_layer, self._interior, self._inverse_inner = values.T
        self._curvature_weight = _CURVATURE_WEIGHT[geometry.kind] * (self._inverse_inner > 1)
        self._has_layer = np.ones((2, len(values)))
        self._has_layer[0, 0] = geometry.left == "vacuum"
        self._has_layer[1, -1] = geometry.right == "vacuum" or geometry.kind != "slab"

    def count_elements(self, level: int) -> np.ndarray:
        """Return the number of elements [region]. It grows with every level."""
        regions = np.arange(len(self._interior))
        integral = self._integrate_density(level, regions, np.ones(len(regions)))
        counts = np.rint(integral * _LEVEL_DENSITY**level).astype(np.int64)
        return np.maximum(counts, self.count_elements(level - 1) + 1 if level else 1)

    def compute_coordinates(self, level: int) -> np.ndarray:
        """Return `Elements.coordinates`, which divide the integral of the density equally."""
        counts = self.count_elements(level)
        regions = np.repeat(np.arange(len(counts)), counts)
        shares = (np.arange(len(regions)) - (np.cumsum(counts) - counts)[regions]) / counts[regions]
        targets = shares * self._integrate_density(level, regions, np.ones(len(regions)))
        fractions = np.zeros(len(regions))
        for step in 0.5 ** np.arange(1, _BISECTIONS):
            fractions += step * (self._integrate_density(level, regions, fractions + step) <= targets)
        return np.append(regions + fractions, len(counts))

    def _integrate_density(self, level: int, regions: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        inverse = np.minimum(self._inverse_layer[regions] * _LEVEL_LAYER**level, 1 / _MIN_LAYER)
        left, right = self._has_layer[:, regions]
        graded = (
            left * np.log1p(inverse * fractions)
            + right * (np.log1p(inverse) - np.log1p(inverse * (1 - fractions)))
            + self._curvature_weight[regions] * np.log1p(self._inverse_inner[regions] * fractions)
        )
        return graded / _GROWTH + (self._interior[regions] - 0.5) * fractions
