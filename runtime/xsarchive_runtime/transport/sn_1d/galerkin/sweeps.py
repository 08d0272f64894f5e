"""Diffusion-accelerated sweeps on discontinuous Galerkin elements.

Each direction m obeys, with the weighted-diamond coefficients of `Ordinates`,

    (mu_m / A) d(A psi_m)/dr + (A'/A) (turn_out_m psi_m - turn_in_m psi_(m-1/2)) + total psi_m = source_m.

A starting direction, which has no weight and points at the centre, obeys the equation of a slab.

A reflective right side is not iterated. If T takes the inflow of the side to its outflow without collisions,
and a sweep with no inflow gives the outflow b, then a second sweep starts from the exact inflow (I - T)^-1 b.

If a void extends from the trapping radius to that side, the directions whose paths stay beyond that radius
never collide. The weighted diamond does not damp them, so I - T would be nearly singular. They use the step
relation psi_(m+1/2) = psi_m instead, which gives them the flux that grazes the trapping radius.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import LANES, fma, load4, load8, load_scalar, store
from xsarchive_runtime.operators.kernels import Workspace
from xsarchive_runtime.transport.protocol import Tallies, WithinGroupCrossSections
from xsarchive_runtime.transport.sn_1d.galerkin.diffusion import (
    ElementDiffusion,
    add_element_diffusion,
    build_element_diffusion_solver,
    factor_element_diffusion,
)
from xsarchive_runtime.transport.sn_1d.galerkin.elements import (
    NODES,
    TABLE_SIZE,
    Elements,
    build_element_tables,
    solve_element,
)
from xsarchive_runtime.transport.sn_1d.ordinates import Ordinates
from xsarchive_runtime.transport.source_iteration import (
    GroupArrays,
    add_self_scatter,
    compute_residual,
    compute_sweep_schedule,
    load_group,
    store_group,
)

_BOUNDARY_LOSS = 1e-13  # keeps I - T regular where a direction never collides


class _SweepData(NamedTuple):
    tables: np.ndarray  # [table, element, TABLE_SIZE]
    # [table, element, 2]: `Ordinates.redistribution_in` over |cosine|, and `Ordinates.extrapolation`
    angular_factors: np.ndarray
    direction_tables: np.ndarray  # [direction]: index into `tables`
    widths: np.ndarray  # [element]
    curvature: np.ndarray  # [cell]
    side_areas: np.ndarray  # [side]
    is_reflective: np.ndarray  # [side]
    # [block, n]: the outward directions that T couples. A block is a polar level, or one direction of a slab.
    outward: np.ndarray
    closures: np.ndarray  # [group, block, n, n]: (I - T)^-1; empty if the right side is a vacuum
    reflected: np.ndarray  # scratch [direction]: what an outward direction returns at the right side
    sweep_counts: np.ndarray  # [group]
    is_accelerated: np.ndarray  # [group]
    edge_flux: np.ndarray  # scratch [cell]: psi_(m-1/2)
    outflow: np.ndarray  # scratch [direction]
    scratch: np.ndarray  # [NODES]


class ElementSweepSolver:
    """The within-group solver of spheres, cylinders, and slabs that the modal solver does not suit.

    `trapping_radius` is in cm, and infinite if every direction keeps the weighted diamond.
    """

    is_exact = False
    flux_tolerance_factor = 1.0

    def __init__(
        self,
        elements: Elements,
        is_reflective: np.ndarray,
        cross_sections: WithinGroupCrossSections,
        ordinates: Ordinates,
        trapping_radius: float,
    ) -> None:
        self._elements, self._cross_sections, self._ordinates = elements, cross_sections, ordinates
        volumes, direction_count = elements.volumes.ravel(), len(ordinates.cosines)
        self._arrays = GroupArrays.allocate_zeros(ordinates.degrees, len(volumes))
        group_count, is_outward = len(cross_sections.total), ordinates.cosines > 0
        self.boundary = np.empty((group_count, 0))
        block_count = np.count_nonzero(ordinates.weights == 0) or np.count_nonzero(is_outward)
        outward = np.flatnonzero(is_outward).reshape(block_count, -1)
        closures = np.zeros((group_count * int(is_reflective[1]), *outward.shape, outward.shape[1]))
        self._data = _SweepData(
            *_build_direction_tables(elements, ordinates, trapping_radius),
            elements.widths,
            elements.curvature.ravel(),
            elements.areas[[0, -1]],
            is_reflective,
            outward,
            closures,
            np.zeros(direction_count),
            *compute_sweep_schedule(cross_sections, volumes, None),
            np.zeros(len(volumes)),
            np.zeros(direction_count),
            np.zeros(NODES),
        )
        blends = cross_sections.cell_blend[::NODES]
        total = cross_sections.total[:, blends]
        removal = total - cross_sections.self_scatter[:, 0, blends]
        self._diffusion = factor_element_diffusion(elements, is_reflective, total, removal)
        if is_reflective[1]:
            if elements.kind == "slab":
                directions = np.column_stack([ordinates.reflected_index[outward], outward])
            else:
                directions = np.arange(direction_count).reshape(block_count, -1)
            _compute_returns(self._data, ordinates, directions, np.ascontiguousarray(total))
            closures[:] = np.linalg.inv((1 + _BOUNDARY_LOSS) * np.eye(outward.shape[1]) - closures)

    def solve_groups(
        self, workspace: Workspace, first: int, end: int, tallies: Tallies, compute_tallies: bool
    ) -> None:
        """See `GroupSolver.solve_groups`."""
        arguments = (self._cross_sections, self._data, self._diffusion, self._ordinates, self._arrays)
        _solve_groups(workspace, first, end, *arguments, tallies, compute_tallies)

    def build_diffusion_solver(
        self, transport: np.ndarray, removal: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """See `Transport.build_diffusion_solver`."""
        return build_element_diffusion_solver(self._elements, self._data.is_reflective, transport, removal)


def _build_direction_tables(
    elements: Elements, ordinates: Ordinates, trapping_radius: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `_SweepData.tables`, `angular_factors` and `direction_tables`.

    Divided by |cosine|, the equations are the same on every polar level of a cylinder, and for all the
    directions of a slab that have the same sign.
    """
    cosines, is_start, element_count = ordinates.cosines, ordinates.weights == 0, len(elements.widths)
    if elements.kind == "slab":
        tables = [build_element_tables(elements, is_outward) for is_outward in (False, True)]
        return np.concatenate(tables), np.zeros((2, element_count, 2)), (cosines > 0).astype(np.int64)
    count = len(cosines) // np.count_nonzero(is_start)
    inflow, outflow, extrapolation = (
        values[:count, None]
        for values in (ordinates.redistribution_in, ordinates.redistribution_out, ordinates.extrapolation)
    )
    closest_radii = np.outer(np.sqrt(1 - (cosines[:count] / cosines[0]) ** 2), elements.edges[:-1])
    is_trapped = closest_radii > trapping_radius
    # With alpha_(n+1/2) / w_n = outflow / extrapolation, both coefficients fall by the same amount.
    decrease, secants = is_trapped * (outflow - outflow / extrapolation), 1 / np.abs(cosines[:count, None])
    inward, outward = np.split(((outflow - decrease) * secants)[1:], 2)
    tables = [
        build_element_tables(replace(elements, kind="slab"), False),
        build_element_tables(elements, False, inward),
        build_element_tables(elements, True, outward),
    ]
    factors = np.stack([(inflow - decrease) * secants, np.where(is_trapped, 1.0, extrapolation)], axis=2)
    return np.concatenate(tables), factors, np.arange(len(cosines)) % count


@kernel
def _solve_groups(
    workspace: Workspace,
    first: int,
    end: int,
    cross_sections: WithinGroupCrossSections,
    data: _SweepData,
    diffusion: ElementDiffusion,
    ordinates: Ordinates,
    arrays: GroupArrays,
    tallies: Tallies,
    compute_tallies: bool,
) -> None:
    for group in range(first, end):
        load_group(workspace, cross_sections, group, arrays)
        for _ in range(data.sweep_counts[group]):
            add_self_scatter(workspace, cross_sections, group, arrays)
            if data.is_reflective[1]:
                data.reflected[:] = 0.0
                _sweep_directions(data, ordinates, arrays, group, tallies, np.bool_(False))
                _close_boundary(data, group)
            _sweep_directions(data, ordinates, arrays, group, tallies, compute_tallies)
            if data.is_accelerated[group]:
                compute_residual(cross_sections, group, arrays)
                add_element_diffusion(diffusion, group, arrays.residual, arrays.flux[0])
        store_group(workspace, cross_sections, group, arrays)


@kernel
def _compute_returns(
    data: _SweepData, ordinates: Ordinates, directions: np.ndarray, total: np.ndarray
) -> None:
    """Fill `data.closures` with T, for `total[group, element]`. The lanes of a vector are columns of T.

    `directions[block, :]` are all the directions of each block, in sweep order.
    """
    tables, widths, curvature, closures = data.tables, data.widths, data.curvature, data.closures
    (block_count, size), element_count = data.outward.shape, len(widths)
    vector_count = -(-size // LANES)
    faces = np.zeros((len(ordinates.cosines), vector_count, LANES))
    edge_flux = np.empty((element_count, vector_count, NODES, LANES))
    # The rows are the responses to the edge flux at each node, and to the inflow.
    nodal, exits, unit = np.empty((NODES + 1, NODES)), np.empty(NODES + 1), np.zeros((NODES, NODES))
    for node in range(NODES):
        unit[node, node] = 1.0
    for case in range(len(total) * block_count):
        group, block = divmod(case, block_count)
        edge_flux.fill(0.0)
        for direction in directions[block]:
            cosine, reflected_direction = ordinates.cosines[direction], ordinates.reflected_index[direction]
            secant = 1 / abs(cosine)
            for column in range(vector_count * LANES):
                is_entering = column < size and data.outward[block, column] == reflected_direction
                returned = (
                    load_scalar(faces, reflected_direction * vector_count * LANES + column)
                    * data.is_reflective[0]
                )
                store(
                    faces, direction * vector_count * LANES + column, returned if cosine > 0 else is_entering
                )
            for step in range(element_count):
                element = step if cosine > 0 else element_count - 1 - step
                table = data.direction_tables[direction] * element_count + element
                redistribution_in = load_scalar(data.angular_factors, 2 * table)
                extrapolation = load_scalar(data.angular_factors, 2 * table + 1)
                tau = total[group, element] * widths[element] * secant
                for node in range(NODES):
                    weight = curvature[element * NODES + node] * redistribution_in
                    particular, homogeneous, exits[node], exits[NODES] = solve_element(
                        tables, table * TABLE_SIZE, tau, load4(unit, node * NODES) * weight, data.scratch
                    )
                    store(nodal, node * NODES, particular)
                    store(nodal, NODES * NODES, homogeneous)
                for vector in range(vector_count):
                    face_index = (direction * vector_count + vector) * LANES
                    start, face = (element * vector_count + vector) * NODES * LANES, load8(faces, face_index)
                    edges = (
                        load8(edge_flux, start),
                        load8(edge_flux, start + LANES),
                        load8(edge_flux, start + 2 * LANES),
                        load8(edge_flux, start + 3 * LANES),
                    )
                    outflow = face * load_scalar(exits, NODES)
                    for node in range(NODES):
                        outflow += edges[node] * load_scalar(exits, node)
                        angular = face * load_scalar(nodal, NODES * NODES + node)
                        for other in range(NODES):
                            angular += edges[other] * load_scalar(nodal, other * NODES + node)
                        value = edges[node] + (angular - edges[node]) * extrapolation
                        store(edge_flux, start + node * LANES, value)
                    store(faces, face_index, outflow)
        for row in range(size):
            for column in range(size):
                start = data.outward[block, row] * vector_count * LANES
                closures[group, block, row, column] = load_scalar(faces, start + column)


@kernel
def _close_boundary(data: _SweepData, group: int) -> None:
    block_count, size = data.outward.shape
    for block in range(block_count):
        for row in range(size):
            value = 0.0
            for column in range(size):
                value += data.closures[group, block, row, column] * data.outflow[data.outward[block, column]]
            data.reflected[data.outward[block, row]] = value


@kernel
def _sweep_directions(
    data: _SweepData,
    ordinates: Ordinates,
    arrays: GroupArrays,
    group: int,
    tallies: Tallies,
    compute_tallies: bool,
) -> None:
    cosines, weights, reflected_index, harmonics, degrees, _, _, _ = ordinates
    tables, widths, curvature, edge_flux = data.tables, data.widths, data.curvature, data.edge_flux
    total, source, flux, current = arrays.total, arrays.source, arrays.flux, tallies.current[group, 0]
    angular_factors, (moment_count, cell_count) = data.angular_factors, source.shape
    half_current = left = right = 0.0
    for direction in range(len(cosines)):
        half_current += weights[direction] * max(cosines[direction], 0.0)
    flux[:] = 0.0
    current[: cell_count * compute_tallies] = 0.0
    for direction in range(len(cosines)):
        cosine, weight = cosines[direction], weights[direction]
        secant = 1 / abs(cosine)
        if not data.is_reflective[np.int64(cosine < 0)]:
            face = tallies.inflow[group, np.int64(cosine < 0)] / half_current
        else:
            face = (
                data.reflected[reflected_index[direction]]
                if cosine < 0
                else data.outflow[reflected_index[direction]]
            )
        entering = face
        element, step = (len(widths) - 1, -1) if cosine < 0 else (0, 1)
        first_table = data.direction_tables[direction] * len(widths)
        for _ in range(len(widths)):
            cell, path = element * NODES, load_scalar(widths, element) * secant
            emission, edge = load4(source, cell), load4(edge_flux, cell)
            redistribution_in = load_scalar(angular_factors, 2 * (first_table + element))
            extrapolation = load_scalar(angular_factors, 2 * (first_table + element) + 1)
            for moment in range(1, moment_count):
                factor = (2 * load_scalar(degrees, moment) + 1) * load_scalar(
                    harmonics, direction * moment_count + moment
                )
                emission += load4(source, moment * cell_count + cell) * factor
            particular, homogeneous, gain, transmission = solve_element(
                tables,
                (first_table + element) * TABLE_SIZE,
                load_scalar(total, cell) * path,
                emission * path + load4(curvature, cell) * edge * redistribution_in,
                data.scratch,
            )
            angular = particular + homogeneous * face
            face = fma(transmission, face, gain)
            store(edge_flux, cell, angular if weight == 0 else edge + (angular - edge) * extrapolation)
            angular = angular * weight
            for moment in range(moment_count):
                index, factor = (
                    moment * cell_count + cell,
                    load_scalar(harmonics, direction * moment_count + moment),
                )
                store(flux, index, load4(flux, index) + angular * factor)
            if compute_tallies:
                store(current, cell, load4(current, cell) + angular * cosine)
            element += step
        data.outflow[direction] = face
        left -= weight * cosine * (face if cosine < 0 else entering)
        right += weight * cosine * (entering if cosine < 0 else face)
    tallies.leakage[group, 0], tallies.leakage[group, 1] = (
        left * data.side_areas[0],
        right * data.side_areas[1],
    )
