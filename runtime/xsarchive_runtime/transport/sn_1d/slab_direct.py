"""The direct within-group solver for slabs: two sweeps of the modes around one interface solve.

Each mode of slab_modes.py crosses a cell as a_out = decay a_in + sum_l source_to_mode_l q_l. A first sweep
with zero inflow gives the outflow of each region. The block-tridiagonal interface system then gives the
inflows, and a second sweep accumulates phi_l = sum over modes of mode_to_flux_l (a_in + a_out).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.memory import allocate_aligned
from xsarchive_runtime.backend.simd import fma, load4, load_scalar, splat4, store, sum_lanes
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.operators.kernels import Workspace, commit_solution, gather_source
from xsarchive_runtime.transport.protocol import Tallies, WithinGroupCrossSections
from xsarchive_runtime.transport.sn_1d.diffusion import build_diffusion_solver
from xsarchive_runtime.transport.sn_1d.slab_interfaces import (
    EMITTED_LEFT,
    EMITTED_RIGHT,
    LEFTWARD_TRANSMITTED,
    RIGHTWARD,
    RegionCoupling,
    couple_regions,
    solve_interfaces,
)
from xsarchive_runtime.transport.sn_1d.slab_modes import ModeBasis

MODE_LANES = 4
# The length of a tuple is part of its type, so each Legendre order gets sweeps with no inner loop.
Degrees = tuple[int, ...]


class _ModeTables(NamedTuple):
    first_slot: np.ndarray  # [region]
    first_cell: np.ndarray  # [region + 1]
    decay: np.ndarray  # [group, region, mode]: across one cell
    source_to_mode: np.ndarray  # [group, region, l, mode]: from a source moment to a cell's outflow
    mode_to_flux: np.ndarray  # [group, region, l, mode]: from a cell's inflow plus outflow to a flux moment
    coupling: RegionCoupling


class SlabDirectSolver:
    """Solves the diamond-difference equations of a slab exactly, including self-scattering.

    Parameters
    ----------
    mesh : Mesh
        The spatial mesh.
    cross_sections : WithinGroupCrossSections
        Total and self-scattering cross sections, in 1/cm.
    basis : ModeBasis
        The result of `diagonalise_slab`.
    """

    is_exact = True
    flux_tolerance_factor = 1.0

    def __init__(self, mesh: Mesh, cross_sections: WithinGroupCrossSections, basis: ModeBasis) -> None:
        modes = _build_mode_tables(mesh, cross_sections, basis)
        self.boundary = np.empty((len(modes.decay), 0))
        self._modes = modes
        self._edges = np.zeros((5, len(modes.first_cell), modes.decay.shape[2]))
        self._sums = allocate_aligned(
            modes.mode_to_flux.shape[2], np.diff(modes.first_cell).max(), MODE_LANES
        )
        self._degrees = tuple(range(cross_sections.self_scatter.shape[1]))
        self._mesh = mesh

    def solve_groups(
        self, workspace: Workspace, first: int, end: int, tallies: Tallies, compute_tallies: bool
    ) -> None:
        """Solve groups `first` to `end` - 1 in order; see `GroupSolver.solve_groups`."""
        _solve_groups(
            workspace,
            first,
            end,
            self._modes,
            self._degrees,
            self._edges,
            self._sums,
            tallies,
            compute_tallies,
        )

    def build_diffusion_solver(
        self, transport: np.ndarray, removal: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Build a one-group diffusion solver; see `Transport.build_diffusion_solver`."""
        return build_diffusion_solver(self._mesh, transport, removal)


def _build_mode_tables(mesh: Mesh, cross_sections: WithinGroupCrossSections, basis: ModeBasis) -> _ModeTables:
    degrees = np.arange(basis.moments.shape[2])
    first_cell = np.flatnonzero(np.diff(mesh.cell_composition, prepend=-1, append=-1))
    blends = cross_sections.cell_blend[first_cell[:-1]]
    width = mesh.widths[0][first_cell[:-1], None]
    rate, moments = basis.rates[:, blends], basis.moments[:, blends]
    decay = (2 - rate * width) / (2 + rate * width)
    region_decay = decay ** np.diff(first_cell)[:, None]
    source_to_mode = (
        (2 * degrees[:, None] + 1) * moments * (2 * width / (2 + rate * width) / rate)[:, :, None]
    )
    return _ModeTables(
        cross_sections.slots[first_cell[:-1]],
        first_cell,
        _pad_modes(decay),
        _pad_modes(source_to_mode),
        _pad_modes(moments / 2),
        couple_regions(basis, blends, region_decay, mesh.is_reflective),
    )


def _pad_modes(table: np.ndarray) -> np.ndarray:
    padded = np.zeros((*table.shape[:-1], -(-table.shape[-1] // MODE_LANES) * MODE_LANES))
    padded[..., : table.shape[-1]] = table
    return padded


@kernel
def _solve_groups(
    workspace: Workspace,
    first: int,
    end: int,
    modes: _ModeTables,
    degrees: Degrees,
    edges: np.ndarray,
    sums: np.ndarray,
    tallies: Tallies,
    compute_tallies: bool,
) -> None:
    for group in range(first, end):
        gather_source(workspace, group)
        _compute_region_outflows(modes, degrees, group, workspace.source, edges)
        solve_interfaces(modes.coupling, group, edges, tallies)
        _sweep_modes(
            modes,
            degrees,
            group,
            workspace.source,
            edges,
            sums,
            workspace.solution,
            tallies.current,
            compute_tallies,
        )
        commit_solution(workspace, group)


@kernel
def _compute_gains(
    degrees: Degrees, source_to_mode: np.ndarray, table: int, source: np.ndarray, ahead: int, back: int
) -> tuple[Any, Any]:
    """Return the gains of four rightward modes in cell `ahead`, and of the leftward ones in `back`."""
    order_count, slot_count = len(degrees), source.shape[1]
    factor = load4(source_to_mode, table)
    gain_ahead, gain_back = factor * load_scalar(source, ahead), factor * load_scalar(source, back)
    for degree in range(1, order_count):
        factor = load4(source_to_mode, table + degree * source_to_mode.shape[3])
        gain_ahead += factor * load_scalar(source, degree * slot_count + ahead)
        gain_back += factor * (load_scalar(source, degree * slot_count + back) * (1 - 2 * (degree & 1)))
    return gain_ahead, gain_back


@kernel
def _compute_region_outflows(
    modes: _ModeTables, degrees: Degrees, group: int, source: np.ndarray, edges: np.ndarray
) -> None:
    """Sweep each region in both directions with zero inflow, and store its outflows in `edges`."""
    _, interface_count, width = edges.shape
    source_to_mode = modes.source_to_mode
    for region in range(interface_count - 1):
        cell_count = modes.first_cell[region + 1] - modes.first_cell[region]
        left, row = modes.first_slot[region], group * (interface_count - 1) + region
        right = left + cell_count - 1
        for mode in range(0, width, MODE_LANES):
            table, decay = (
                row * source_to_mode.shape[2] * width + mode,
                load4(modes.decay, row * width + mode),
            )
            rightward = leftward = splat4(0.0)
            if cell_count % 2:
                rightward, leftward = _compute_gains(degrees, source_to_mode, table, source, left, right)
            # Two cells per step halve the dependency chain.
            for step in range(cell_count % 2, cell_count, 2):
                ahead, back = _compute_gains(
                    degrees, source_to_mode, table, source, left + step, right - step
                )
                next_ahead, next_back = _compute_gains(
                    degrees, source_to_mode, table, source, left + step + 1, right - step - 1
                )
                rightward = fma(decay * decay, rightward, fma(decay, ahead, next_ahead))
                leftward = fma(decay * decay, leftward, fma(decay, back, next_back))
            store(edges, (EMITTED_RIGHT * interface_count + region) * width + mode, rightward)
            store(edges, (EMITTED_LEFT * interface_count + region) * width + mode, leftward)


@kernel
def _sweep_modes(
    modes: _ModeTables,
    degrees: Degrees,
    group: int,
    source: np.ndarray,
    edges: np.ndarray,
    sums: np.ndarray,
    solution: np.ndarray,
    current: np.ndarray,
    compute_tallies: bool,
) -> None:
    """Sweep each region in both directions from its inflows. `sums` is zero on entry and on exit."""
    order_count, slot_count = len(degrees), source.shape[1]
    _, interface_count, width = edges.shape
    source_to_mode, mode_to_flux, stride = (
        modes.source_to_mode,
        modes.mode_to_flux,
        sums.shape[1] * MODE_LANES,
    )
    summed_order_count = max(order_count, 2 * compute_tallies)  # P1 is the current
    for region in range(interface_count - 1):
        first_cell = modes.first_cell[region]
        cell_count = modes.first_cell[region + 1] - first_cell
        left, row = modes.first_slot[region], group * (interface_count - 1) + region
        for mode in range(0, width, MODE_LANES):
            table, decay = (
                row * source_to_mode.shape[2] * width + mode,
                load4(modes.decay, row * width + mode),
            )
            rightward = load4(edges, (RIGHTWARD * interface_count + region) * width + mode)
            leftward = load4(edges, (LEFTWARD_TRANSMITTED * interface_count + region + 1) * width + mode)
            for ahead in range(cell_count):
                back = cell_count - 1 - ahead
                gain_ahead, gain_back = _compute_gains(
                    degrees, source_to_mode, table, source, left + ahead, left + back
                )
                sum_ahead, sum_back = rightward, leftward
                rightward, leftward = fma(decay, rightward, gain_ahead), fma(decay, leftward, gain_back)
                sum_ahead += rightward
                sum_back += leftward
                for degree in range(max(order_count, 2)):
                    if degree < order_count or compute_tallies:
                        factor = load4(mode_to_flux, table + degree * width)
                        _accumulate_product(sums, degree * stride + ahead * MODE_LANES, factor, sum_ahead)
                        _accumulate_product(sums, degree * stride + back * MODE_LANES, factor, sum_back)
                        sum_back *= -1.0
        for cell in range(cell_count if compute_tallies else 0):
            current[group, 0, first_cell + cell] = sum_lanes(load4(sums, stride + cell * MODE_LANES))
        for degree in range(summed_order_count):
            for cell in range(cell_count):
                index = degree * stride + cell * MODE_LANES
                if degree < order_count:
                    store(solution, degree * slot_count + left + cell, sum_lanes(load4(sums, index)))
                store(sums, index, splat4(0.0))


@kernel
def _accumulate_product(sums: np.ndarray, index: int, factor: Any, value: Any) -> None:
    store(sums, index, fma(factor, value, load4(sums, index)))
