"""Diffusion-accelerated diamond-difference sweeps for spheres, cylinders and finely layered slabs.

In a cell of volume V with inner and outer face areas A_i and A_o, direction n satisfies

    mu_n (A_o psi_o - A_i psi_i) + (A_o - A_i) (alpha_(n+1/2) psi_(n+1/2) - alpha_(n-1/2) psi_(n-1/2)) / w_n
        + sigma_t V psi_n = V q_n,

with psi_n = (psi_i + psi_o) / 2. ordinates.py gives alpha and the closure in angle.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import load_scalar
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.mesh.mesh_1d import compute_face_areas
from xsarchive_runtime.operators.kernels import Workspace
from xsarchive_runtime.transport.protocol import Tallies, WithinGroupCrossSections
from xsarchive_runtime.transport.sn_1d.angular_sets import build_standard_set
from xsarchive_runtime.transport.sn_1d.diffusion import (
    add_diffusion_flux,
    build_diffusion_solver,
    factor_diffusion,
)
from xsarchive_runtime.transport.sn_1d.ordinates import Ordinates, build_1d_ordinates
from xsarchive_runtime.transport.sn_1d.recurrence import solve_recurrence
from xsarchive_runtime.transport.source_iteration import (
    GroupArrays,
    add_self_scatter,
    compute_residual,
    compute_sweep_schedule,
    load_group,
    store_group,
)


class _SweepData1D(NamedTuple):
    # Row 1 of `areas` and `volumes` has the slab values, for the zero-weight starting directions.
    areas: np.ndarray  # [2, face]
    volumes: np.ndarray  # [2, cell]
    is_reflective: np.ndarray  # [side]
    boundary: np.ndarray  # [group, direction]: outgoing angular flux on a reflective right side
    sweep_counts: np.ndarray  # [group]
    is_diffusive: np.ndarray  # [group]
    factors: np.ndarray  # [group, 2, face], of the diffusion equations
    scratch: np.ndarray  # [4, face]
    outflow: np.ndarray  # [direction]


class SweepSolver1D:
    """Source iteration on a 1-D mesh.

    Parameters
    ----------
    mesh : Mesh
        The spatial mesh.
    cross_sections : WithinGroupCrossSections
        Total and self-scattering cross sections, in 1/cm.
    angle_count : int
        The order N of the S_N quadrature; even.
    """

    is_exact = False
    flux_tolerance_factor = 1.0

    def __init__(self, mesh: Mesh, cross_sections: WithinGroupCrossSections, angle_count: int) -> None:
        group_count, order_count, _ = cross_sections.self_scatter.shape
        self._cross_sections, self._mesh = cross_sections, mesh
        self._ordinates = build_1d_ordinates(
            mesh.kind, build_standard_set(mesh.kind, angle_count), order_count - 1
        )
        self._arrays = GroupArrays.allocate_zeros(self._ordinates.degrees, mesh.cell_count)
        direction_count, edges = len(self._ordinates.cosines), mesh.edges[0]
        is_reflective = mesh.is_reflective
        self.boundary = np.zeros((group_count, direction_count * int(is_reflective[1])))
        self._data = _SweepData1D(
            np.stack([compute_face_areas(mesh.kind, edges), np.ones_like(edges)]),
            np.stack([mesh.volumes, mesh.widths[0]]),
            is_reflective,
            self.boundary,
            *compute_sweep_schedule(cross_sections, mesh.volumes, edges[-1] if is_reflective[1] else None),
            factor_diffusion(
                mesh,
                cross_sections.total,
                cross_sections.total - cross_sections.self_scatter[:, 0],
                cross_sections.cell_blend,
            ),
            np.zeros((4, mesh.cell_count + 1)),
            np.zeros(direction_count),
        )

    def solve_groups(
        self, workspace: Workspace, first: int, end: int, tallies: Tallies, compute_tallies: bool
    ) -> None:
        """Solve groups `first` to `end` - 1 in order; see `GroupSolver.solve_groups`."""
        _solve_groups(
            workspace,
            first,
            end,
            self._cross_sections,
            self._data,
            self._ordinates,
            self._arrays,
            tallies,
            compute_tallies,
        )

    def build_diffusion_solver(
        self, transport: np.ndarray, removal: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Build a one-group diffusion solver; see `Transport.build_diffusion_solver`."""
        return build_diffusion_solver(self._mesh, transport, removal)


@kernel
def _solve_groups(
    workspace: Workspace,
    first: int,
    end: int,
    cross_sections: WithinGroupCrossSections,
    data: _SweepData1D,
    ordinates: Ordinates,
    arrays: GroupArrays,
    tallies: Tallies,
    compute_tallies: bool,
) -> None:
    for group in range(first, end):
        load_group(workspace, cross_sections, group, arrays)
        for _ in range(data.sweep_counts[group]):
            add_self_scatter(workspace, cross_sections, group, arrays)
            boundary_residual = _sweep_directions(data, ordinates, arrays, group, tallies, compute_tallies)
            if data.is_diffusive[group]:
                compute_residual(cross_sections, group, arrays)
                factor, volumes = data.factors[group], data.volumes[0]
                right = add_diffusion_flux(
                    factor, volumes, arrays.residual, boundary_residual, data.scratch, arrays.flux[0]
                )
                for direction in range(data.boundary.shape[1]):
                    data.boundary[group, direction] += right * (ordinates.cosines[direction] > 0)
        store_group(workspace, cross_sections, group, arrays)


@kernel
def _sweep_directions(
    data: _SweepData1D,
    ordinates: Ordinates,
    arrays: GroupArrays,
    group: int,
    tallies: Tallies,
    compute_tallies: bool,
) -> float:
    """Sweep all directions once. Return the net outflow on the right side if it is reflective, else 0."""
    (
        cosines,
        weights,
        reflected_index,
        harmonics,
        degrees,
        redistributions_in,
        redistributions_out,
        extrapolations,
    ) = ordinates
    source, flux, current = arrays.source, arrays.flux, tallies.current[group, 0]
    sigma, transmission, gain, angular_edge_flux, faces = (
        arrays.total,
        data.scratch[0],
        data.scratch[1],
        data.scratch[2],
        data.scratch[3],
    )
    cell_count = source.shape[1]
    half_current = left = right = 0.0
    for direction in range(len(cosines)):
        half_current += weights[direction] * max(cosines[direction], 0.0)
    for cell in range(cell_count if compute_tallies else 0):
        current[cell] = 0.0
    for direction in range(len(cosines)):
        cosine, weight = cosines[direction], weights[direction]
        areas, volumes = data.areas[np.int64(weight == 0)], data.volumes[np.int64(weight == 0)]
        redistribution_in, redistribution_out, extrapolation = (
            redistributions_in[direction],
            redistributions_out[direction],
            extrapolations[direction],
        )
        for cell in range(cell_count):
            gain[cell] = source[0, cell]
        for moment in range(1, len(degrees)):
            factor = (2 * degrees[moment] + 1) * harmonics[direction, moment]
            for cell in range(cell_count):
                gain[cell] += factor * source[moment, cell]
        # Each cell's outflow is transmission * inflow + gain. Only that recurrence is serial.
        for cell in range(cell_count):
            inner, outer = load_scalar(areas, cell), load_scalar(areas, cell + 1)
            streaming, area_change = abs(cosine) * (inner + outer), outer - inner
            scale = 2 / (
                sigma[cell] * volumes[cell] + streaming + area_change * (cosine + redistribution_out)
            )
            transmission[cell] = streaming * scale - 1
            gain[cell] = (
                gain[cell] * volumes[cell] + area_change * redistribution_in * angular_edge_flux[cell]
            ) * scale
        if cosine < 0:
            inflow = tallies.inflow[group, 1] / half_current
            faces[cell_count] = (
                data.boundary[group, reflected_index[direction]] if data.is_reflective[1] else inflow
            )
            solve_recurrence(transmission, gain, faces, -1)
            data.outflow[direction] = faces[0]
        else:
            inflow = tallies.inflow[group, 0] / half_current
            faces[0] = data.outflow[reflected_index[direction]] if data.is_reflective[0] else inflow
            solve_recurrence(transmission, gain, faces, 1)
            data.outflow[direction] = faces[cell_count]
        left -= weight * cosine * areas[0] * faces[0]
        right += weight * cosine * areas[cell_count] * faces[cell_count]
        for cell in range(cell_count):
            gain[cell] = 0.5 * (load_scalar(faces, cell) + load_scalar(faces, cell + 1))
            angular_edge_flux[cell] += extrapolation * (gain[cell] - angular_edge_flux[cell])
        for moment in range(len(degrees)):
            factor = weight * harmonics[direction, moment]
            for cell in range(cell_count):
                flux[moment, cell] += factor * gain[cell]
        for cell in range(cell_count if compute_tallies else 0):
            current[cell] += weight * cosine * gain[cell]
    for direction in range(data.boundary.shape[1]):
        data.boundary[group, direction] = data.outflow[direction] * (cosines[direction] > 0)
    tallies.leakage[group, 0], tallies.leakage[group, 1] = left, right
    return right if data.is_reflective[1] else 0.0
