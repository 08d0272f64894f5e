"""The levels of the method of characteristics."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.mesh.mesh_xy import build_xy_mesh
from xsarchive_runtime.mesh.source_regions import Sizing, UnitGrid
from xsarchive_runtime.problem.geometry_xy import XYGeometry
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.transport.moc.cost import estimate_level_cost
from xsarchive_runtime.transport.moc.directions import Directions, list_harmonics
from xsarchive_runtime.transport.moc.discretisation import CharacteristicDiscretisation
from xsarchive_runtime.transport.moc.response import Expansion
from xsarchive_runtime.transport.moc.spatial_level import SpatialLevel
from xsarchive_runtime.transport.scheme import ANGLE_AXIS, Axis, Cost, Level


class _SpaceLevel(NamedTuple):
    degree: int
    layer_paths: float  # the width next to an interface, in mean free paths of the short-range groups
    layer_fraction: float  # its upper limit, as a fraction of the extent
    feature_ratio: float  # and as a multiple of the size of the adjacent feature
    max_paths: float  # the largest width, in mean free paths of the most penetrating group
    max_count: int
    min_count: int


# Degrees are even, as odd terms vanish in a symmetric block and would hide its error.
_SPACE_LEVELS = (
    _SpaceLevel(2, 2.0, 1 / 4, 2.0, 2.0, 8, 1),
    _SpaceLevel(4, 1.3, 1 / 8, 1.2, 2.0, 12, 1),
    _SpaceLevel(6, 0.8, 1 / 16, 0.6, 2.0, 16, 1),
    _SpaceLevel(6, 0.25, 1 / 50, 0.2, 1.0, 32, 2),
    _SpaceLevel(6, 0.07, 1 / 170, 0.06, 0.5, 64, 4),
    _SpaceLevel(6, 0.02, 1 / 600, 0.02, 0.25, 128, 8),
)
_POLAR_COUNTS = (3, 4, 6, 8, 12, 16, 24, 32)
_AZIMUTH_COUNTS = (8, 16, 32, 64, 128, 256, 512)  # in each quadrant
# The shadows of pins need more polynomials on a face than its block has, and more with each azimuthal level.
_FACE_COUNTS = (6, 8, 10, 12, 14, 18, 22)
# The shadow is sharp, and needs two more, if a radius times the jump in the total cross section exceeds this.
_OPAQUE_CONTRAST = 1.5
_LAYER_QUANTILE = 0.95  # over groups: the peaks of narrow resonances do not set the width of the layers
_MIN_FUEL_YIELD = 1e-3  # of the largest nu-fission of any pin: less is a detector, not fuel
_MAX_BLOCK_COUNT = 1_000_000
_TABLE_MEMORY_FRACTION = 0.25  # of `memory_budget`: larger response tables are interpolated in every pass


class CharacteristicScheme:
    """The `Scheme` of an x-y problem."""

    def __init__(
        self,
        problem: Problem,
        materials: Mapping[str, Material],
        legendre_order: int,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        assert isinstance(problem.geometry, XYGeometry)
        self._geometry, self._angles, self._order = problem.geometry, problem.solver.angles, legendre_order
        # A stated order fixes the polar angles as well as the azimuths.
        self.axes = (Axis("polar", 0.5), Axis("space", 0.3), Axis(ANGLE_AXIS, 0.5))[
            self._angles is not None :
        ]
        self._grid = grid = UnitGrid(problem.geometry)
        self._spatial_level: tuple[int, SpatialLevel | None] | None = None  # the latest, with its index
        self._totals = np.column_stack([materials[name].total for name in grid.material_names])
        self._max_table_bytes = _TABLE_MEMORY_FRACTION * 1e9 * problem.solver.memory_budget
        self.degrees = np.array([degree for degree, _ in list_harmonics(legendre_order)])
        sources = [
            *problem.geometry.inflow.values(),
            *(problem.get_mixture(name).source for name in materials),
        ]
        spectra = [np.atleast_1d(source) for source in sources if source is not None]
        emitters = [name for name in materials if problem.get_mixture(name).source is not None]
        self._source_width = grid.measure_smallest(emitters) if spectra else None
        if parameters is None or set(parameters.get("attenuation", ())) != set(materials):
            is_multiplying = any(material.fissile for material in materials.values())
            first_group = 0 if is_multiplying else min((int(np.argmax(s != 0)) for s in spectra), default=0)
            parameters = {
                "attenuation": {
                    name: _estimate_attenuation(value, first_group) for name, value in materials.items()
                }
            }
        self.parameters = parameters
        totals = {name: rates[0] for name, rates in parameters["attenuation"].items()}
        self._is_opaque = any(
            radius * abs(totals[inner] - totals[outer]) > _OPAQUE_CONTRAST
            for pin in grid.kinds
            for radius, (inner, outer) in zip(pin.radii, pairwise(pin.materials), strict=True)
        )
        yields = np.array(
            [
                bool(pin.radii) * max(materials[name].nu_fission.max() for name in pin.materials)
                for pin in grid.kinds
            ]
        )
        self._is_fuel = (yields > _MIN_FUEL_YIELD * yields.max())[grid.unit_kind]

    @cached_property
    def result_mesh(self) -> Mesh:
        return build_xy_mesh(self._geometry)

    def estimate_cost(self, level: Level) -> Cost | None:
        if (
            level[-2] >= len(_SPACE_LEVELS)
            or level[-1] >= len(_AZIMUTH_COUNTS)
            or level[0] >= len(_POLAR_COUNTS)
        ):
            return None
        space, expansion = self._get_spatial_level(level[-2]), self._build_expansion(level)
        if space is None:
            return None
        is_reflective = np.array([side == "reflective" for side in self._geometry.sides.values()])
        return estimate_level_cost(
            space.blocks, expansion, self._totals, is_reflective, self._max_table_bytes
        )

    def build_discretisation(self, level: Level) -> CharacteristicDiscretisation:
        space = self._get_spatial_level(level[-2])
        assert space is not None
        return CharacteristicDiscretisation(
            self._grid,
            space,
            self._build_expansion(level),
            self.result_mesh,
            self._is_fuel,
            self._source_width,
            self._max_table_bytes,
        )

    def _get_spatial_level(self, index: int) -> SpatialLevel | None:
        """Return level `index` of the space axis, or None if it has too many blocks."""
        if self._spatial_level is None or self._spatial_level[0] != index:
            level, attenuation = _SPACE_LEVELS[index], self.parameters["attenuation"].items()
            layer_limit = level.layer_fraction * self._grid.extent
            sizing = Sizing(
                {name: level.layer_paths / (rates[0] + 1e-30) for name, rates in attenuation},
                {name: level.max_paths / (rates[1] + 1e-30) for name, rates in attenuation},
                layer_limit,
                level.feature_ratio,
                level.max_count,
                level.min_count,
            )
            column_count, row_count = (len(self._grid.grade_axis(axis, sizing)) - 1 for axis in range(2))
            is_feasible = column_count * row_count <= _MAX_BLOCK_COUNT
            space = SpatialLevel(self._grid.build_blocks(sizing), level.degree) if is_feasible else None
            self._spatial_level = index, space
        return self._spatial_level[1]

    def _build_expansion(self, level: Level) -> Expansion:
        *_, space, angle = level
        if self._angles is None:
            azimuth_count, polar_count, face_level = _AZIMUTH_COUNTS[angle], _POLAR_COUNTS[level[0]], angle
        else:
            azimuth_count, polar_count, face_level = (
                self._angles << angle,
                max(3, self._angles // 2) + angle,
                space,
            )
        polar_count += max(0, self._order - 2)  # so that scattering conserves neutrons
        degree = _SPACE_LEVELS[space].degree
        face_count = degree + 2
        if self._grid.is_pin.any():
            face_count = max(face_count, _FACE_COUNTS[face_level] + 2 * (self._is_opaque and face_level > 0))
        return Expansion(
            degree, face_count, Directions(azimuth_count, polar_count, max(self._order, 1)), self._order
        )


def _estimate_attenuation(material: Material, first_group: int) -> list[float]:
    """Return the total cross sections of the short-range groups and of the most penetrating one, per cm."""
    total = material.total[first_group:]
    return [float(np.quantile(total, _LAYER_QUANTILE, method="nearest")), float(total.min())]
