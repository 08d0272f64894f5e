"""Diffusion-accelerated diamond-difference sweeps of an x-y mesh, eight directions at a time.

With a = 2 |mu| / dx, b = 2 |eta| / dy and the incoming face fluxes psi_x and psi_y, the cell flux is

    psi = (q + a psi_x + b psi_y) / (sigma_t + a + b),

and the outgoing face fluxes are 2 psi - psi_x and 2 psi - psi_y.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.memory import check_memory
from xsarchive_runtime.backend.simd import LANES, fma, load8, load_scalar, splat8, store, sum_lanes
from xsarchive_runtime.backend.threads import choose_thread_count, run_in_parallel
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.operators.kernels import Workspace
from xsarchive_runtime.transport.protocol import Tallies, WithinGroupCrossSections
from xsarchive_runtime.transport.sn_xy.diffusion import BilinearDiffusion
from xsarchive_runtime.transport.sn_xy.ordinates import QuadrantOrdinates, build_quadrant, get_moment_degrees
from xsarchive_runtime.transport.source_iteration import (
    GroupArrays,
    add_self_scatter,
    compute_residual,
    compute_sweep_schedule,
    load_group,
    store_group,
)

# Diamond differencing weakly damps the checkerboard mode between opposite reflective boundaries. The
# boundary flux is under-relaxed by `_RELAXATION` to damp it. With four reflective sides some of the mode
# remains; it does not affect k, so the flux tolerance is relaxed.
_RELAXATION = 0.7
_REFLECTIVE_TOLERANCE_FACTOR = 20.0
_OPERATIONS_PER_BUNDLE = 200  # cost of one bundle in one cell over all quadrants, in multiply-adds


class _SweepDataXY(NamedTuple):
    """Mesh and boundary arrays. *Lines* are the rows (transport along x), followed by the columns."""

    line_widths: np.ndarray  # [line]: the rows' heights, then the columns' widths
    streaming_factors: np.ndarray  # [line]: 2 / line width
    row_count: int
    is_reflective: np.ndarray  # [side]
    half_currents: np.ndarray  # [axis]: of a unit isotropic flux
    # [group, bundle, sign of the other axis, line, lane]: outgoing flux on the far one of two opposite
    # reflective sides
    boundary: np.ndarray


class _ThreadSums(NamedTuple):
    """The accumulators of one thread's directions."""

    flux: np.ndarray  # [moment, cell]
    current: np.ndarray  # [axis, cell]
    outflow: np.ndarray  # [end, line]: the net outflow at each line's low and high end
    edges: np.ndarray  # [sign of the other axis, line, lane]: face angular fluxes during a sweep


class CartesianSweepSolver:
    """Source iteration on an x-y mesh, with the directions divided between threads.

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

    def __init__(self, mesh: Mesh, cross_sections: WithinGroupCrossSections, angle_count: int) -> None:
        group_count, order_count, _ = cross_sections.self_scatter.shape
        check_memory("the quadrature", 8 * 4 * angle_count**2 * len(get_moment_degrees(order_count - 1)))
        self._cross_sections, self._quadrant = cross_sections, build_quadrant(angle_count, order_count - 1)
        self._arrays = GroupArrays.allocate_zeros(get_moment_degrees(order_count - 1), mesh.cell_count)
        bundle_count, row_count = len(self._quadrant.weights), mesh.shape[0]
        line_widths = np.concatenate(mesh.widths[::-1])
        is_reflective = mesh.is_reflective
        closed = is_reflective[::2] & is_reflective[1::2]
        boundary_shape = (group_count, bundle_count, 2, len(line_widths) * int(closed.any()), LANES)
        check_memory(
            "the angular flux between reflective sides", 8 * 18 * np.prod(boundary_shape, dtype=float)
        )
        half_currents = 2 * (self._quadrant.cosines * self._quadrant.weights).sum(axis=(1, 2))
        self._data = _SweepDataXY(
            line_widths, 2 / line_widths, row_count, is_reflective, half_currents, np.zeros(boundary_shape)
        )
        self.flux_tolerance_factor = _REFLECTIVE_TOLERANCE_FACTOR if closed.all() else 1.0
        self.boundary = self._data.boundary.reshape(group_count, -1)

        distances = [edges[-1] for edges, is_closed in zip(mesh.edges, closed, strict=True) if is_closed]
        self._sweep_counts, is_diffusive = compute_sweep_schedule(
            cross_sections, mesh.volumes, min(distances, default=None)
        )
        self._diffusion = BilinearDiffusion(
            mesh, cross_sections.self_scatter[:, 0].max(), int(is_diffusive.sum())
        )
        self._padded = self._diffusion.allocate_padded()
        self._factors = {
            group: self._diffusion.factor_matrix(
                cross_sections.total[group, cross_sections.cell_blend],
                (cross_sections.total[group] - cross_sections.self_scatter[group, 0])[
                    cross_sections.cell_blend
                ],
            )
            for group in np.flatnonzero(is_diffusive).tolist()
        }
        thread_count = min(
            bundle_count, choose_thread_count(mesh.cell_count * bundle_count * _OPERATIONS_PER_BUNDLE)
        )
        self._bundle_bounds = [bundle_count * thread // thread_count for thread in range(thread_count + 1)]
        self._sums = [
            _ThreadSums(
                np.zeros_like(self._arrays.flux) if thread else self._arrays.flux,
                np.zeros((2, mesh.cell_count)),
                np.zeros((2, len(line_widths))),
                np.zeros((2, len(line_widths), LANES)),
            )
            for thread in range(thread_count)
        ]

    def solve_groups(
        self, workspace: Workspace, first: int, end: int, tallies: Tallies, compute_tallies: bool
    ) -> None:
        """Solve groups `first` to `end` - 1 in order; see `GroupSolver.solve_groups`."""
        for group in range(first, end):
            load_group(workspace, self._cross_sections, group, self._arrays)
            for _ in range(self._sweep_counts[group]):
                add_self_scatter(workspace, self._cross_sections, group, self._arrays)
                self._sweep_directions(group, tallies.inflow[group], compute_tallies)
                if group in self._factors:
                    self._correct_flux(group)
            store_group(workspace, self._cross_sections, group, self._arrays)
            if compute_tallies:
                _, current, outflow, _ = self._sums[0]
                tallies.current[group] = current
                tallies.leakage[group] = np.add.reduceat(outflow, [0, self._data.row_count], axis=1).T.ravel()

    def build_diffusion_solver(
        self, transport: np.ndarray, removal: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Build a one-group diffusion solver; see `Transport.build_diffusion_solver`."""
        factor, volumes = self._diffusion.factor_matrix(transport, removal), self._diffusion.volumes

        def solve_diffusion(source: np.ndarray) -> np.ndarray:
            padded = np.pad(source.reshape(volumes.shape) * volumes, 1)
            self._diffusion.solve_in_place(factor, padded)
            return padded[1:-1, 1:-1].ravel()

        return solve_diffusion

    def _sweep_directions(self, group: int, inflow: np.ndarray, compute_tallies: bool) -> None:
        def sweep_thread_bundles(thread: int) -> None:
            sums, (first, end) = self._sums[thread], self._bundle_bounds[thread : thread + 2]
            _sweep_bundles(
                self._data, self._quadrant, self._arrays, group, inflow, first, end, sums, compute_tallies
            )

        run_in_parallel(sweep_thread_bundles, len(self._sums))
        flux, current, outflow, _ = self._sums[0]
        for other in self._sums[1:]:
            flux += other.flux
            outflow += other.outflow
            if compute_tallies:
                current += other.current
            other.flux.fill(0)

    def _correct_flux(self, group: int) -> None:
        compute_residual(self._cross_sections, group, self._arrays)
        _build_padded_residual(self._data, self._arrays.residual, self._sums[0].outflow, self._padded)
        self._diffusion.solve_in_place(self._factors[group], self._padded)
        _add_correction(self._data, group, self._padded, self._arrays.flux[0])


@kernel
def _build_padded_residual(
    data: _SweepDataXY, residual: np.ndarray, outflow: np.ndarray, padded: np.ndarray
) -> None:
    """Fill `padded` with the scattering residual and the net outflow on lagged reflective sides."""
    row_count, column_count = padded.shape[0] - 2, padded.shape[1] - 2
    line_widths, is_reflective = data.line_widths, data.is_reflective
    for row in range(row_count):
        padded[row + 1, 0], padded[row + 1, column_count + 1] = (
            0.0,
            outflow[1, row] * (is_reflective[0] and is_reflective[1]),
        )
        for column in range(column_count):
            volume = line_widths[row] * load_scalar(line_widths, row_count + column)
            store(
                padded,
                (row + 1) * (column_count + 2) + column + 1,
                load_scalar(residual, row * column_count + column) * volume,
            )
    for column in range(column_count + 2):
        is_closed = is_reflective[2] and is_reflective[3] and 0 < column <= column_count
        padded[0, column], padded[row_count + 1, column] = (
            0.0,
            outflow[1, row_count + column - 1] if is_closed else 0.0,
        )


@kernel
def _add_correction(data: _SweepDataXY, group: int, padded: np.ndarray, flux: np.ndarray) -> None:
    row_count, column_count = padded.shape[0] - 2, padded.shape[1] - 2
    for row in range(row_count):
        for column in range(column_count):
            cell = row * column_count + column
            store(
                flux,
                cell,
                load_scalar(flux, cell) + load_scalar(padded, (row + 1) * (column_count + 2) + column + 1),
            )
    _, bundle_count, _, line_count, _ = data.boundary.shape
    for line in range(line_count):
        axis = np.int64(line >= row_count)
        if data.is_reflective[2 * axis] and data.is_reflective[2 * axis + 1]:
            value = (
                padded[row_count + 1, line - row_count + 1] if axis else padded[line + 1, column_count + 1]
            )
            for half in range(2 * bundle_count):
                index = ((group * 2 * bundle_count + half) * line_count + line) * LANES
                store(data.boundary, index, load8(data.boundary, index) + value)


@kernel
def _sweep_bundles(
    data: _SweepDataXY,
    directions: QuadrantOrdinates,
    arrays: GroupArrays,
    group: int,
    inflow: np.ndarray,
    first: int,
    end: int,
    sums: _ThreadSums,
    compute_tallies: bool,
) -> None:
    is_reflective, row_count, line_count = data.is_reflective, data.row_count, len(data.line_widths)
    for index in range(sums.outflow.size):
        store(sums.outflow, index, 0.0)
    for index in range(sums.current.size if compute_tallies else 0):
        store(sums.current, index, 0.0)
    # Start from a vacuum side if there is one, so that the opposite reflective side uses the flux of this
    # sweep.
    first_signs = (
        np.int64(is_reflective[1] and not is_reflective[0]),
        np.int64(is_reflective[3] and not is_reflective[2]),
    )
    for bundle in range(first, end):
        weights = load8(directions.weights, bundle * LANES)
        for quadrant_index in range(4):
            signs = (first_signs[0] ^ (quadrant_index & 1), first_signs[1] ^ (quadrant_index >> 1))
            for is_done in range(2):
                if is_done:
                    _sweep_quadrant(
                        data, directions, arrays, bundle, signs[0], signs[1], sums, compute_tallies
                    )
                for line in range(line_count):
                    axis = np.int64(line >= row_count)
                    sign, is_first = signs[axis], signs[axis] == first_signs[axis]
                    edge = (signs[1 - axis] * line_count + line) * LANES
                    boundary_index = (
                        group * len(directions.weights) + bundle
                    ) * 2 * line_count * LANES + edge
                    is_closed = is_reflective[2 * axis] and is_reflective[2 * axis + 1]
                    line_end = sign if is_done else 1 - sign
                    if is_done:
                        if is_closed and not is_first:
                            previous = load8(data.boundary, boundary_index)
                            store(
                                data.boundary,
                                boundary_index,
                                previous + _RELAXATION * (load8(sums.edges, edge) - previous),
                            )
                    elif not is_reflective[2 * axis + line_end]:
                        store(
                            sums.edges, edge, splat8(inflow[2 * axis + line_end] / data.half_currents[axis])
                        )
                    elif is_first:
                        store(sums.edges, edge, load8(data.boundary, boundary_index))
                    cosines = load8(directions.cosines, (axis * len(directions.weights) + bundle) * LANES)
                    crossing = sum_lanes(weights * cosines * load8(sums.edges, edge)) * data.line_widths[line]
                    sums.outflow[line_end, line] += crossing if is_done else -crossing


@kernel
def _sweep_quadrant(
    data: _SweepDataXY,
    directions: QuadrantOrdinates,
    arrays: GroupArrays,
    bundle: int,
    x_sign: int,
    y_sign: int,
    sums: _ThreadSums,
    compute_tallies: bool,
) -> None:
    streaming_factors, row_count, line_count = (
        data.streaming_factors,
        data.row_count,
        len(data.streaming_factors),
    )
    total, source, (flux, current, _, edges) = arrays.total, arrays.source, sums
    moment_to_discrete, discrete_to_moment = directions.moment_to_discrete, directions.discrete_to_moment
    moment_count, cell_count = source.shape
    column_count = line_count - row_count
    mu = load8(directions.cosines, bundle * LANES)
    eta = load8(directions.cosines, (len(directions.weights) + bundle) * LANES)
    weights = load8(directions.weights, bundle * LANES)
    x_step, y_step = 2 * x_sign - 1, 2 * y_sign - 1
    table = ((bundle * 2 + x_sign) * 2 + y_sign) * moment_count * LANES
    row = (1 - y_sign) * (row_count - 1)
    for _ in range(row_count):
        y_streaming = eta * load_scalar(streaming_factors, row)
        x_face_flux = load8(edges, (y_sign * line_count + row) * LANES)
        column = (1 - x_sign) * (column_count - 1)
        for _ in range(column_count):
            cell, edge = row * column_count + column, (x_sign * line_count + row_count + column) * LANES
            x_streaming, y_face_flux = (
                mu * load_scalar(streaming_factors, row_count + column),
                load8(edges, edge),
            )
            gain = y_streaming * y_face_flux + load_scalar(source, cell)
            for moment in range(1, moment_count):
                gain += load8(moment_to_discrete, table + moment * LANES) * load_scalar(
                    source, moment * cell_count + cell
                )
            inverse = 1.0 / (x_streaming + y_streaming + load_scalar(total, cell))
            coupling, gain = x_streaming * inverse, gain * inverse
            centre = coupling * x_face_flux + gain
            x_face_flux = fma(2.0 * coupling - 1.0, x_face_flux, 2.0 * gain)
            store(edges, edge, 2.0 * centre - y_face_flux)
            store(flux, cell, load_scalar(flux, cell) + sum_lanes(weights * centre))
            for moment in range(1, moment_count):
                index = moment * cell_count + cell
                store(
                    flux,
                    index,
                    load_scalar(flux, index)
                    + sum_lanes(load8(discrete_to_moment, table + moment * LANES) * centre),
                )
            if compute_tallies:
                store(current, cell, load_scalar(current, cell) + x_step * sum_lanes(weights * mu * centre))
                store(
                    current,
                    cell_count + cell,
                    load_scalar(current, cell_count + cell) + y_step * sum_lanes(weights * eta * centre),
                )
            column += x_step
        store(edges, (y_sign * line_count + row) * LANES, x_face_flux)
        row += y_step
