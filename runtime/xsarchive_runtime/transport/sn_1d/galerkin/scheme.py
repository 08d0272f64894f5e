"""The default scheme of 1-D geometries: graded cubic elements, and half-range Gauss quadratures."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from math import ceil, log, sqrt
from typing import Any, NamedTuple, Self

import numpy as np

from xsarchive_formats.errors import ConvergenceError
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.mesh.mesh_1d import build_1d_mesh
from xsarchive_runtime.problem.geometry_1d import Geometry, Region
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.transport.protocol import Transport, WithinGroupCrossSections
from xsarchive_runtime.transport.scheme import (
    ANGLE_AXIS,
    DIRECT_FLUX_COPIES,
    Axis,
    Cost,
    Discretisation,
    Level,
)
from xsarchive_runtime.transport.sn_1d.angular_sets import (
    PANEL_RATIO,
    AngularSet,
    build_half_range_set,
    build_standard_set,
)
from xsarchive_runtime.transport.sn_1d.galerkin.diffusion import RESPONSE_SIZE
from xsarchive_runtime.transport.sn_1d.galerkin.elements import (
    NODE_POSITIONS,
    NODES,
    TABLE_SIZE,
    Elements,
    evaluate_basis,
)
from xsarchive_runtime.transport.sn_1d.galerkin.grading import Grading, derive_grading
from xsarchive_runtime.transport.sn_1d.galerkin.projection import Projection
from xsarchive_runtime.transport.sn_1d.galerkin.slab import ElementSlabSolver
from xsarchive_runtime.transport.sn_1d.galerkin.sweeps import ElementSweepSolver
from xsarchive_runtime.transport.sn_1d.ordinates import build_1d_ordinates, get_moment_degrees
from xsarchive_runtime.transport.sn_1d.slab_interfaces import MAX_TABLE_BYTES, estimate_table_bytes
from xsarchive_runtime.transport.sn_1d.slab_modes import ModeBasis, diagonalise_slab

_MONITORS = 4  # in each region
_MAX_SPACE_LEVEL = 12
_MAX_HALF_RANGE = 768  # cosines of one Gauss rule
_MIN_SLAB_COSINES, _MIN_CURVED_COSINES = 4, 6
_POLAR_GROWTH = 1.6  # of the number of polar levels, in one step
_MAX_MODES = 32  # above this, sweeps cost less than the diagonalisation
_MAX_MODAL_PANELS = 3  # with smaller cosines, the slowest decay rate loses its digits
_MIN_ORBIT_DEPTH = 2e-3  # mean free paths, along a chord of the outermost material
_OPAQUE_DEPTH = 3.0  # mean free paths
_MAX_PANELS, _MAX_SOURCE_PANELS = 4, 14
_REUSE_FACTOR = 4  # the largest ratio between given and derived grading values at which the given are used


class _AngleCounts(NamedTuple):
    outward: int  # cosines, or azimuths, in all the panels
    polar: int
    half_range: int  # cosines of the main panel; 0 for the standard set of `Settings.angles`


class ElementScheme:
    """See `Scheme`. A level is (space, angle), or (space, polar, angle) in a cylinder without `angles`."""

    def __init__(
        self,
        problem: Problem,
        materials: Mapping[str, Material],
        legendre_order: int,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        geometry = problem.geometry
        assert isinstance(geometry, Geometry)
        self._geometry, self._order, self._angles = geometry, legendre_order, problem.solver.angles
        by_region = [materials[region.material] for region in geometry.regions]
        self._group_count = by_region[0].group_count
        # With a stated order, the angle axis has one step, from Gauss-Legendre to a half-range set.
        slab_ratio = 1.0 if self._angles is None else 0.25
        angle_axis = Axis(ANGLE_AXIS, slab_ratio if geometry.kind == "slab" else 0.6)
        polar_axes = [Axis("polar", 0.8)] * (geometry.kind == "cylinder" and self._angles is None)
        self.axes: tuple[Axis, ...] = (Axis("space", 0.5), *polar_axes, angle_axis)
        self.degrees = get_moment_degrees(geometry.kind, legendre_order)
        self._widths = np.array([region.width for region in geometry.regions], np.float64)
        # A stated order keeps the weighted diamond in every direction.
        self._trapping_radius = np.inf if self._angles else _find_trapping_radius(problem, by_region)
        derived = {
            "kind": geometry.kind,
            "grading": derive_grading(geometry, by_region).tolist(),
            "panel_count": _count_panels(problem, by_region) if geometry.kind == "slab" else 0,
            "min_half_range": _choose_min_half_range(geometry, by_region),
        }
        self.parameters: Mapping[str, Any] = (
            parameters if parameters and _is_similar(parameters, derived) else derived
        )
        self._grading = Grading(geometry, np.array(self.parameters["grading"]))
        self._elements: dict[int, Elements] = {}
        self._latest_basis: tuple[AngularSet, WithinGroupCrossSections, ModeBasis | None] | None = None
        self._angular_sets: dict[_AngleCounts, AngularSet] = {}

    @cached_property
    def result_mesh(self) -> Mesh:
        """See `Scheme.result_mesh`."""
        return build_1d_mesh(self._geometry)

    def estimate_cost(self, level: Level) -> Cost | None:
        """See `Scheme.estimate_cost`."""
        counts = self._count_angles(level)
        if level[0] > _MAX_SPACE_LEVEL or max(counts.half_range, counts.polar) > _MAX_HALF_RANGE:
            return None
        element_count, groups = int(self._grading.count_elements(level[0]).sum()), self._group_count
        element_work = 2 * counts.outward * counts.polar * element_count * (8 + 3 * len(self.degrees))
        if self._is_modal(counts.outward):
            work: float = 2 * element_work + 12 * len(self._widths) * counts.outward**2
            table_bytes = 3 * estimate_table_bytes(groups, len(self._widths), 2 * counts.outward)
            return Cost(element_count * NODES, work, table_bytes, DIRECT_FLUX_COPIES)
        work, value_count = (
            2 * element_work,
            element_count * (6 * counts.outward * TABLE_SIZE + groups * RESPONSE_SIZE),
        )
        if self._geometry.right == "reflective":
            block_size = 1 if self._geometry.kind == "slab" else counts.outward
            work *= 2 + block_size / 100  # two sweeps, and the share of one iteration in T
            value_count += 3 * groups * counts.outward * counts.polar * block_size
        return Cost(element_count * NODES, work, 8 * value_count)

    def build_discretisation(self, level: Level) -> "ElementDiscretisation":
        """See `Scheme.build_discretisation`."""
        kind, counts = self._geometry.kind, self._count_angles(level)
        if counts not in self._angular_sets:
            self._angular_sets[counts] = (
                build_half_range_set(kind, counts.half_range, counts.polar, self.parameters["panel_count"])
                if counts.half_range
                else build_standard_set(kind, 2 * counts.outward)
            )
        return ElementDiscretisation(self, self.get_elements(level[0]), self._angular_sets[counts])

    def get_elements(self, space_level: int) -> Elements:
        """Return the elements of `space_level`, which are built once."""
        if space_level not in self._elements:
            coordinates = self._grading.compute_coordinates(space_level)
            self._elements[space_level] = Elements(self._geometry.kind, self._widths, coordinates)
        return self._elements[space_level]

    def build_transport(
        self, elements: Elements, angular_set: AngularSet, cross_sections: WithinGroupCrossSections
    ) -> Transport:
        """Return the modal solver where it applies, and otherwise the sweeps."""
        is_reflective = self.result_mesh.is_reflective
        if self._is_modal(len(angular_set.cosines)):
            latest = self._latest_basis  # levels that differ only in space have the same modes
            if not (
                latest
                and latest[0] is angular_set
                and np.array_equal(latest[1].total, cross_sections.total)
                and np.array_equal(latest[1].self_scatter, cross_sections.self_scatter)
            ):
                latest = (
                    angular_set,
                    cross_sections,
                    diagonalise_slab(cross_sections, angular_set, elements.edges[-1]),
                )
            self._latest_basis = latest
            if latest[2] is not None:
                return ElementSlabSolver(elements, is_reflective, cross_sections, latest[2])
        ordinates = build_1d_ordinates(elements.kind, angular_set, cross_sections.self_scatter.shape[1] - 1)
        return ElementSweepSolver(elements, is_reflective, cross_sections, ordinates, self._trapping_radius)

    def _count_angles(self, level: Level) -> _AngleCounts:
        is_cylinder, stated = self._geometry.kind == "cylinder", (self._angles or 0) // 2
        if stated and level[-1] == 0:
            return _AngleCounts(stated, stated if is_cylinder else 1, 0)
        # A rule of L + 1 nodes integrates the products of the harmonics up to P_L exactly, and one of
        # L // 2 + 1 nodes the harmonics themselves, which conserves neutrons.
        half_range = max(self._order + 1, stated, self.parameters["min_half_range"]) * 2 ** level[-1]
        polar = round(max(self._order // 2 + 1, stated, 2) * _POLAR_GROWTH ** level[1]) if is_cylinder else 1
        return _AngleCounts(half_range + half_range // 2 * self.parameters["panel_count"], polar, half_range)

    def _is_modal(self, mode_count: int) -> bool:
        return (
            self._geometry.kind == "slab"
            and mode_count <= _MAX_MODES
            and self.parameters["panel_count"] <= _MAX_MODAL_PANELS
            and estimate_table_bytes(self._group_count, len(self._widths), 2 * mode_count) <= MAX_TABLE_BYTES
        )


class ElementDiscretisation(Discretisation):
    """One element mesh with one angular set. The cells of `mesh` are the nodes of the elements."""

    def __init__(self, scheme: ElementScheme, elements: Elements, angular_set: AngularSet) -> None:
        self._scheme, self._elements, self._angular_set = scheme, elements, angular_set
        self.mesh = replace(
            scheme.result_mesh,
            edges=(elements.edges,),
            widths=(elements.widths,),
            volumes=elements.volumes.ravel(),
            cell_composition=np.repeat(elements.regions, NODES),
            element_size=NODES,
        )
        coordinates = elements.coordinates
        self._node_coordinates = coordinates[:-1, None] + np.diff(coordinates)[:, None] * NODE_POSITIONS

    @cached_property
    def _result_coordinates(self) -> np.ndarray:
        regions = self._scheme.result_mesh.cell_composition
        counts = np.bincount(regions)
        fractions = (np.arange(len(regions)) - (np.cumsum(counts) - counts)[regions]) / counts[regions]
        return np.append(regions + fractions, len(counts))

    @cached_property
    def _projection(self) -> Projection:
        return Projection(self._elements, self._result_coordinates)

    def build_transport(self, cross_sections: WithinGroupCrossSections) -> Transport:
        """See `Discretisation.build_transport`."""
        return self._scheme.build_transport(self._elements, self._angular_set, cross_sections)

    def transfer_flux(self, previous: Self, flux: np.ndarray) -> np.ndarray:
        """See `Discretisation.transfer_flux`."""
        if previous._elements is self._elements:
            return flux
        indices, positions = previous._elements.locate_coordinates(self._node_coordinates.ravel())
        by_element = flux.reshape(-1, NODES, flux.shape[1])[indices]
        return (evaluate_basis(positions)[:, None] @ by_element)[:, 0]

    def project_to_result(self, values: np.ndarray) -> np.ndarray:
        """See `Discretisation.project_to_result`."""
        return self._projection.compute_means(values)

    def sample_from_result(self, values: np.ndarray) -> np.ndarray:
        """See `Discretisation.sample_from_result`."""
        return values[np.searchsorted(self._result_coordinates[1:-1], self._node_coordinates.ravel())]

    def limit_flux(self, flux: np.ndarray) -> np.ndarray:
        """See `Discretisation.limit_flux`."""
        return self._projection.limit_undershoots(flux)

    def compute_monitors(self, flux: np.ndarray, fission_rate: np.ndarray) -> np.ndarray:
        """Return the total flux in equal parts of each region, so that its shape converges too."""
        region_count = len(self._elements.region_widths)
        projection = Projection(self._elements, np.arange(region_count * _MONITORS + 1) / _MONITORS)
        return projection.compute_means(flux.sum(axis=1, keepdims=True))[:, 0]


def _has_source(problem: Problem, region: Region) -> bool:
    sources = (region.source, problem.get_mixture(region.material).source)
    return any(np.any(source) for source in sources if source is not None)


def _count_panels(problem: Problem, materials: list[Material]) -> int:
    """Return the panels of cosines that resolve the grazing directions of a slab's thinnest region."""
    assert isinstance(problem.geometry, Geometry)
    count = 0
    for number, (region, material) in enumerate(zip(problem.geometry.regions, materials, strict=True), 1):
        has_source, total = _has_source(problem, region), material.total[material.total > 0]
        if has_source and not len(total) and problem.solver.angles is None:
            raise ConvergenceError(
                f"region {number} of the slab is a void with a source, so its flux is infinite: neutrons "
                "that travel parallel to its faces never leave it. Give the region a material, however dilute"
            )
        if len(total):
            thickness = region.width * np.quantile(total, 0.0 if has_source else 0.1)
            needed = ceil(-log(16 * thickness + 1e-300) / log(PANEL_RATIO))
            count = max(count, min(needed, _MAX_SOURCE_PANELS if has_source else _MAX_PANELS))
    return count


def _choose_min_half_range(geometry: Geometry, materials: list[Material]) -> int:
    """Return the number of outward cosines, or azimuths, at level 0.

    In curved geometry, a set that resolves neither of two angles can change little from level to level. One
    is the grazing angle of a thin shell. The other is the angle that an interface subtends at a reflective
    side, which returns a neutron to the radius that it came from unless the layers between them are opaque.
    """
    if geometry.kind == "slab":
        return _MIN_SLAB_COSINES
    regions, required = geometry.regions, 1.0
    radii, depths = np.cumsum([region.width for region in regions]), np.zeros(1)
    for index in range(len(regions) - 1, 0, -1):
        inner, outer = regions[index - 1 : index + 1]
        thicknesses = outer.width * materials[index].total
        depths = depths + thicknesses
        if inner.material != outer.material or inner.source is not outer.source:
            grazing_cosine = max(thicknesses.min(), sqrt(2 * outer.width / radii[index]))
            required = max(required, 2 / sqrt(grazing_cosine))  # the smallest of n cosines is 1.4 / n^2
            if geometry.right == "reflective" and depths.min() < _OPAQUE_DEPTH:
                required = max(required, radii[-1] / radii[index - 1] / 2)
    doublings = ceil(log(min(required, _MAX_HALF_RANGE / 10) / _MIN_CURVED_COSINES, 2))
    return _MIN_CURVED_COSINES * 2 ** max(doublings, 0)


def _find_trapping_radius(problem: Problem, materials: list[Material]) -> float:
    """Return the outer radius of the last material, in cm, inside a reflective curved side; else infinity."""
    geometry = problem.geometry
    assert isinstance(geometry, Geometry)
    if geometry.kind == "slab" or geometry.right != "reflective":
        return np.inf
    count = max((number for number, material in enumerate(materials, 1) if material.total.any()), default=0)
    for number, region in enumerate(geometry.regions[count:], count + 1):
        if _has_source(problem, region):
            raise ConvergenceError(
                f"region {number} of the {geometry.kind} is a void with a source and no material outside it, "
                "so its flux is infinite: the reflective side keeps neutrons on paths that never collide"
            )
    radii = np.cumsum([0.0, *(region.width for region in geometry.regions[:count])])
    if count > 1:
        depth = 2 * np.sqrt(radii[-1] ** 2 - radii[-2] ** 2) * materials[count - 1].total.max()
        if depth < _MIN_ORBIT_DEPTH:
            raise ConvergenceError(
                f"region {count} of the {geometry.kind} is {depth:.1g} mean free paths along its longest "
                "chord, so the flux that the reflective side traps in it cannot be resolved. Make it a void"
            )
    return float(radii[-1]) or np.inf


def _is_similar(given: Mapping[str, Any], derived: Mapping[str, Any]) -> bool:
    if given.get("kind") != derived["kind"] or np.shape(given["grading"]) != np.shape(derived["grading"]):
        return False
    ratios = np.append(
        np.divide(given["grading"], derived["grading"]), given["min_half_range"] / derived["min_half_range"]
    )
    is_close = max(ratios.max(), 1 / ratios.min()) <= _REUSE_FACTOR
    return is_close and abs(given["panel_count"] - derived["panel_count"]) <= 1
