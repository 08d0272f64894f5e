"""Diamond difference on exactly the stated cells and angles: one discretisation, with no error estimate."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.mesh.mesh_1d import build_1d_mesh
from xsarchive_runtime.problem.geometry_1d import Geometry
from xsarchive_runtime.problem.geometry_xy import XYGeometry
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.transport.protocol import Transport, WithinGroupCrossSections
from xsarchive_runtime.transport.scheme import DIRECT_FLUX_COPIES, Axis, Cost, Discretisation, Level
from xsarchive_runtime.transport.sn_1d.angular_sets import build_standard_set
from xsarchive_runtime.transport.sn_1d.ordinates import get_moment_degrees
from xsarchive_runtime.transport.sn_1d.slab_direct import SlabDirectSolver
from xsarchive_runtime.transport.sn_1d.slab_interfaces import MAX_TABLE_BYTES, estimate_table_bytes
from xsarchive_runtime.transport.sn_1d.slab_modes import diagonalise_slab
from xsarchive_runtime.transport.sn_1d.sweeps import SweepSolver1D


def build_result_mesh(geometry: Geometry | XYGeometry) -> Mesh:
    """Return the mesh of the `cells` of `geometry`."""
    if isinstance(geometry, Geometry):
        return build_1d_mesh(geometry)
    from xsarchive_runtime.mesh.mesh_xy import build_xy_mesh

    return build_xy_mesh(geometry)


class DiamondScheme(Discretisation):
    """See `Scheme`. The scheme is also its only discretisation, whose mesh is the result mesh."""

    axes: tuple[Axis, ...] = ()

    def __init__(
        self,
        problem: Problem,
        materials: Mapping[str, Material],
        legendre_order: int,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._geometry, self._angle_count = problem.geometry, problem.solver.fixed_angles or 8
        self.parameters: Mapping[str, Any] = {}
        self._build_transport: Callable[[Mesh, WithinGroupCrossSections, int], Transport]
        if self._geometry.kind == "xy":
            from xsarchive_runtime.transport.sn_xy import ordinates, sweeps

            self.degrees = ordinates.get_moment_degrees(legendre_order)
            self._build_transport = sweeps.CartesianSweepSolver
        else:
            self.degrees = get_moment_degrees(self._geometry.kind, legendre_order)
            self._build_transport = _build_1d_transport

    @cached_property
    def result_mesh(self) -> Mesh:
        """See `Scheme.result_mesh`."""
        return build_result_mesh(self._geometry)

    def estimate_cost(self, level: Level) -> Cost:
        """See `Scheme.estimate_cost`. Only the memory is estimated, as no work budget applies."""
        cost = Cost(self._geometry.cell_count, 0.0, 0.0)
        return cost._replace(flux_copies=DIRECT_FLUX_COPIES) if self._geometry.kind == "slab" else cost

    def build_discretisation(self, level: Level) -> Self:
        """See `Scheme.build_discretisation`."""
        self.mesh = self.result_mesh
        return self

    def build_transport(self, cross_sections: WithinGroupCrossSections) -> Transport:
        """See `Discretisation.build_transport`."""
        return self._build_transport(self.mesh, cross_sections, self._angle_count)

    def transfer_flux(self, previous: Self, flux: np.ndarray) -> np.ndarray:
        """See `Discretisation.transfer_flux`."""
        return flux

    def project_to_result(self, values: np.ndarray) -> np.ndarray:
        """See `Discretisation.project_to_result`."""
        return values

    def sample_from_result(self, values: np.ndarray) -> np.ndarray:
        """See `Discretisation.sample_from_result`."""
        return values


def _build_1d_transport(mesh: Mesh, cross_sections: WithinGroupCrossSections, angle_count: int) -> Transport:
    region_count = len(mesh.compositions)
    # The set-up time and tables of the direct solver scale with the number of regions, so it is used for
    # slabs with several cells per region.
    is_layered = region_count <= max(64, mesh.cell_count // 8)
    table_bytes = estimate_table_bytes(len(cross_sections.total), region_count, angle_count)
    if mesh.kind == "slab" and is_layered and table_bytes <= MAX_TABLE_BYTES:
        basis = diagonalise_slab(cross_sections, build_standard_set("slab", angle_count), mesh.edges[0][-1])
        if basis is not None:
            return SlabDirectSolver(mesh, cross_sections, basis)
    return SweepSolver1D(mesh, cross_sections, angle_count)
