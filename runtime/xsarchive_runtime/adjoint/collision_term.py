"""The integral over a zone and all directions of psi* psi, by group, which multiplies a total cross section.

The solver stores the moments P psi up to the order of the scattering, but the integral needs all moments. The
remainder R = <psi*, (1 - P) psi> is found without the angular flux. Let q and q* be the converged emission
densities, and L the streaming and collision operator. Add d to the total cross section of the zone, and solve

    (L + d) psi' = q + d P psi.

Then <q*, psi' - psi> = -d R to first order. The groups are uncoupled, so one sweep gives R in all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_formats.errors import ConvergenceError
from xsarchive_runtime.backend.memory import allocate_aligned
from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.iteration.anderson import AndersonAccelerator
from xsarchive_runtime.level_solver import LevelSolution
from xsarchive_runtime.operators.cell_operator import CellOperator
from xsarchive_runtime.operators.kernels import Workspace
from xsarchive_runtime.transport.protocol import Tallies, Transport, WithinGroupCrossSections
from xsarchive_runtime.transport.source_iteration import compute_void_total

MAX_PERTURBATION_COUNT = 32  # beyond this number of zones, consecutive zones are perturbed together
# d over the total cross section. In x-y the responses are accurate to only 1e-6, so the step is large, and
# the difference is central.
_FORWARD_STEP, _CENTRAL_STEP = 1e-4, 0.02
# On the step of the lagged boundary flux, relative to that flux and to the first step of a perturbation.
_BOUNDARY_TOLERANCE, _STEP_TOLERANCE = 1e-9, 1e-4
_MAX_SWEEP_COUNT = 500


class ZoneCells(NamedTuple):
    """The cells that contain a zone, its volume fraction in each, and its total cross section [group]."""

    cells: np.ndarray
    fractions: np.ndarray
    total: np.ndarray


def integrate_remainders(
    forward: LevelSolution,
    degrees: np.ndarray,
    flux: np.ndarray,
    importance: np.ndarray,
    zones: Sequence[ZoneCells],
    overlaps: np.ndarray,
) -> np.ndarray:
    """Return R, shape [zone, group].

    Parameters
    ----------
    forward : LevelSolution
        The solution of an eigenvalue problem.
    degrees : numpy.ndarray
        Legendre order of each flux moment, shape [moment].
    flux, importance : numpy.ndarray
        The forward moments and `AdjointSolution.importance`, shape [moment, cell, group].
    zones : Sequence[ZoneCells]
    overlaps : numpy.ndarray
        <psi*, P psi>, shape [zone, group]. Zones that are perturbed together share R in proportion to it.
    """
    discretisation, mesh = forward.discretisation, forward.discretisation.mesh
    emission = _compute_emission(forward, degrees, flux, transpose=False)
    weights = _compute_emission(forward, degrees, importance, transpose=True)
    for moment in weights:
        moment[:] = discretisation.to_orthonormal(moment)
    sweeper = _UncollidedSolver(forward, degrees)

    def measure_worth(members: np.ndarray, step: np.ndarray | float) -> np.ndarray:
        change = np.zeros(flux.shape[1:])
        for zone in members:
            change[zones[zone].cells] += zones[zone].fractions[:, None] * step
        moments = zip(weights, sweeper.solve_flux(emission + change * flux, change), strict=True)
        return np.sum(
            [np.einsum("cg,cg->g", a, discretisation.to_orthonormal(b)) for a, b in moments], axis=0
        )

    is_central, indices = mesh.kind == "xy", np.arange(len(zones))
    base_worth = None if is_central else measure_worth(indices[:0], 0.0)
    remainders, min_total = (
        np.empty(overlaps.shape),
        compute_void_total(max(edges[-1] for edges in mesh.edges)),
    )
    for members in np.array_split(indices, min(len(zones), MAX_PERTURBATION_COUNT)):
        total = np.min([zones[zone].total for zone in members], axis=0)
        step = (_CENTRAL_STEP if is_central else _FORWARD_STEP) * np.maximum(total, min_total)
        lower = -np.minimum(step, total / 2) * is_central
        lower_worth = measure_worth(members, lower) if base_worth is None else base_worth
        remainder = (lower_worth - measure_worth(members, step)) / (step - lower)
        shares = np.abs(overlaps[members]) + 1e-300
        remainders[members] = remainder * (shares / shares.sum(axis=0))
    return remainders


def _compute_emission(
    forward: LevelSolution, degrees: np.ndarray, moments: np.ndarray, transpose: bool
) -> np.ndarray:
    """Apply S + F / k, or its transpose, to `moments[moment, cell, group]`."""
    emission = np.zeros(moments.shape)
    for material, cells, fractions in forward.assignment.get_material_cells():
        for index, degree in enumerate(degrees[degrees <= material.order].tolist()):
            rows = moments[index, cells] * fractions[:, None]
            emission[index, cells] += material.scatter_source(rows, degree, transpose=transpose)
            if degree == 0 and material.fissile:
                emission[0, cells] += (
                    material.fission_source(rows, transpose=transpose) / forward.multiplication
                )
    return emission


class _UncollidedSolver:
    """Solves without scattering. The boundary flux of the first solve is the initial one of the others."""

    def __init__(self, forward: LevelSolution, degrees: np.ndarray) -> None:
        self._discretisation, self._layout = forward.discretisation, forward.layout
        mesh, layout, self._order = forward.discretisation.mesh, forward.layout, int(degrees.max())
        # Materials with equal cross sections share a blend, so the compositions replace the blends.
        _, self._first_cells, self._cell_blend = np.unique(
            mesh.cell_composition, return_index=True, return_inverse=True
        )
        self._total = layout.mix_by_blend(lambda material: material.total)[
            layout.cell_blend[self._first_cells]
        ]
        group_count, tiles = self._total.shape[1], (len(degrees), layout.tile_count)
        self._workspace = Workspace(
            CellOperator([], group_count).plan,
            allocate_aligned(*tiles, group_count, LANES),
            allocate_aligned(2, *tiles, GROUP_BLOCK_SIZE, LANES),
            allocate_aligned(len(degrees), layout.tile_count * LANES),
            allocate_aligned(len(degrees), layout.tile_count * LANES),
            np.zeros((group_count, 2)),
        )
        self._tallies = Tallies(*map(np.zeros_like, forward.tallies))
        self._source, self._boundary = np.zeros(self._workspace.flux.shape), np.empty(0)

    def solve_flux(self, source: np.ndarray, total_change: np.ndarray) -> list[np.ndarray]:
        """Return the flux moments of `source[moment, cell, group]`, with `total_change[cell, group]`."""
        total = np.ascontiguousarray((self._total + total_change[self._first_cells]).T)
        no_scatter = np.zeros((len(total), self._order + 1, total.shape[1]))
        transport = self._discretisation.build_transport(
            WithinGroupCrossSections(self._layout.slots, self._cell_blend, total, no_scatter)
        )
        for moment, tiles in zip(source, self._source, strict=True):
            self._layout.scatter_cells(moment, tiles)
        if transport.boundary.size:
            self._converge_boundary(transport)
        else:
            self._sweep_groups(transport)
        return [self._layout.gather_cells(tiles) for tiles in self._workspace.flux]

    def _converge_boundary(self, transport: Transport) -> None:
        boundary, is_first = transport.boundary, not self._boundary.size
        if is_first:
            self._sweep_groups(transport)
        else:
            boundary[:] = self._boundary
        norms = np.linalg.norm(boundary, axis=1)
        weights = 1 / (norms + 1e-14 * norms.max() + 1e-300) / np.sqrt(len(norms))
        anderson, state = AndersonAccelerator(np.repeat(weights, boundary.shape[1])), boundary.flatten()
        tolerance = _BOUNDARY_TOLERANCE
        for sweep in range(_MAX_SWEEP_COUNT):
            self._sweep_groups(transport)
            step = anderson.advance_state(state, boundary.flatten())
            boundary[:] = state.reshape(boundary.shape)
            if sweep == 0 and not is_first:
                tolerance = max(tolerance, _STEP_TOLERANCE * step)
            if step <= tolerance:
                self._boundary = boundary.copy() if is_first else self._boundary
                return
        raise ConvergenceError(
            f"the boundary flux of the sensitivities has a step of {step:.1e} after {_MAX_SWEEP_COUNT} sweeps"
        )

    def _sweep_groups(self, transport: Transport) -> None:
        for run, first in enumerate(range(0, self._workspace.flux.shape[2], GROUP_BLOCK_SIZE)):
            source = self._source[:, :, first : first + GROUP_BLOCK_SIZE]
            self._workspace.run_sources[run % 2, :, :, : source.shape[2]] = source
            transport.solve_groups(self._workspace, first, first + source.shape[2], self._tallies, False)
