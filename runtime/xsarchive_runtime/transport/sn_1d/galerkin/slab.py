"""The direct within-group solver for slabs on discontinuous Galerkin elements.

The Galerkin projection commutes with the diagonalisation of `slab_modes`, so each mode is swept as a ray in
a pure absorber: +-psi' + rate psi = source. A sweep with no inflow gives what each region emits, one solve
couples the regions, and the response to their inflows is then added.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import fma, load4, load_scalar, splat4, store
from xsarchive_runtime.operators.kernels import Workspace, commit_solution, gather_source
from xsarchive_runtime.transport.protocol import Tallies, WithinGroupCrossSections
from xsarchive_runtime.transport.sn_1d.galerkin.diffusion import build_element_diffusion_solver
from xsarchive_runtime.transport.sn_1d.galerkin.elements import (
    NODES,
    TABLE_SIZE,
    Elements,
    build_element_tables,
    solve_element,
)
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


class _ModeData(NamedTuple):
    tables: np.ndarray  # [leftward or rightward, TABLE_SIZE]
    first_elements: np.ndarray  # [region + 1]
    widths: np.ndarray  # [element]
    slots: np.ndarray  # [element]: the slot of its first node. The others follow it
    rates: np.ndarray  # [group, region, mode]
    moments: np.ndarray  # [group, region, Legendre order, mode]
    edges: np.ndarray  # scratch [5, interface, mode]
    # Scratch [leftward or rightward, mode, element, 2, node]: the flux of the region's own source, and
    # that of a unit inflow to the region.
    fluxes: np.ndarray
    scratch: np.ndarray  # [NODES]


class ElementSlabSolver:
    """Solves each group exactly, self-scattering and reflection included."""

    is_exact = True
    flux_tolerance_factor = 1.0

    def __init__(
        self,
        elements: Elements,
        is_reflective: np.ndarray,
        cross_sections: WithinGroupCrossSections,
        basis: ModeBasis,
    ) -> None:
        self._elements, self._is_reflective = elements, is_reflective
        self.boundary = np.empty((len(cross_sections.total), 0))
        first_elements = np.flatnonzero(np.diff(elements.regions, prepend=-1, append=-1))
        blends = cross_sections.cell_blend[first_elements[:-1] * NODES]
        rates = np.ascontiguousarray(basis.rates[:, blends])
        unit = Elements("slab", np.ones(1), np.arange(2.0))
        self._data = _ModeData(
            np.stack([build_element_tables(unit, sign)[0, 0] for sign in (False, True)]),
            first_elements,
            elements.widths,
            cross_sections.slots[::NODES].copy(),
            rates,
            np.ascontiguousarray(basis.moments[:, blends]),
            np.zeros((5, len(first_elements), rates.shape[2])),
            np.zeros((2, rates.shape[2], len(elements.widths), 2, NODES)),
            np.zeros(NODES),
        )
        self._coupling = couple_regions(basis, blends, _compute_transmissions(self._data), is_reflective)

    def solve_groups(
        self, workspace: Workspace, first: int, end: int, tallies: Tallies, compute_tallies: bool
    ) -> None:
        """See `GroupSolver.solve_groups`."""
        _solve_groups(workspace, first, end, self._data, self._coupling, tallies, compute_tallies)

    def build_diffusion_solver(
        self, transport: np.ndarray, removal: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """See `Transport.build_diffusion_solver`."""
        return build_element_diffusion_solver(self._elements, self._is_reflective, transport, removal)


@kernel
def _compute_transmissions(data: _ModeData) -> np.ndarray:
    """Return the attenuation [group, region, mode] across each region."""
    tables, first_elements, widths, _, rates, _, _, _, scratch = data
    transmissions = np.ones(rates.shape)
    for group in range(rates.shape[0]):
        for region in range(rates.shape[1]):
            for element in range(first_elements[region], first_elements[region + 1]):
                for mode in range(rates.shape[2]):
                    tau = rates[group, region, mode] * widths[element]
                    transmissions[group, region, mode] *= solve_element(tables, 0, tau, splat4(0.0), scratch)[
                        3
                    ]
    return transmissions


@kernel
def _solve_groups(
    workspace: Workspace,
    first: int,
    end: int,
    data: _ModeData,
    coupling: RegionCoupling,
    tallies: Tallies,
    compute_tallies: bool,
) -> None:
    for group in range(first, end):
        gather_source(workspace, group)
        _sweep_sources(data, group, workspace.source)
        solve_interfaces(coupling, group, data.edges, tallies)
        _sum_modes(data, group, workspace.solution, tallies.current[group, 0], compute_tallies)
        commit_solution(workspace, group)


@kernel
def _sweep_sources(data: _ModeData, group: int, source: np.ndarray) -> None:
    """Sweep each region both ways with no inflow, and fill `data.fluxes` and the emitted rows of `edges`."""
    tables, first_elements, widths, slots, rates, moments, edges, fluxes, scratch = data
    order_count, slot_count = source.shape
    _, region_count, mode_count = rates.shape
    for region in range(region_count):
        first, end = first_elements[region], first_elements[region + 1]
        for mode in range(mode_count):
            rate = rates[group, region, mode]
            moment_offset = (group * region_count + region) * moments.shape[2] * mode_count + mode
            for is_rightward in range(2):
                element, step = (first, 1) if is_rightward else (end - 1, -1)
                face, attenuation = 0.0, 1.0
                for _ in range(end - first):
                    slot, width, sign = load_scalar(slots, element), load_scalar(widths, element), 1
                    emission = load4(source, slot) * load_scalar(moments, moment_offset)
                    for degree in range(1, order_count):
                        sign *= step
                        factor = (
                            sign
                            * (2 * degree + 1)
                            * load_scalar(moments, moment_offset + degree * mode_count)
                        )
                        emission += load4(source, degree * slot_count + slot) * factor
                    particular, homogeneous, gain, transmission = solve_element(
                        tables, is_rightward * TABLE_SIZE, rate * width, emission * (width / rate), scratch
                    )
                    index = ((is_rightward * mode_count + mode) * len(widths) + element) * 2 * NODES
                    store(fluxes, index, particular + homogeneous * face)
                    store(fluxes, index + NODES, homogeneous * attenuation)
                    face, attenuation = fma(transmission, face, gain), attenuation * transmission
                    element += step
                edges[EMITTED_RIGHT if is_rightward else EMITTED_LEFT, region, mode] = face


@kernel
def _sum_modes(
    data: _ModeData, group: int, solution: np.ndarray, current: np.ndarray, compute_tallies: bool
) -> None:
    """Add the response to each region's inflows, and sum the modes into the flux moments."""
    _, first_elements, widths, slots, rates, moments, edges, fluxes, _ = data
    order_count, slot_count = solution.shape
    _, region_count, mode_count = rates.shape
    half = fluxes.size // 2
    for region in range(region_count):
        from_left = (RIGHTWARD * (region_count + 1) + region) * mode_count
        from_right = (LEFTWARD_TRANSMITTED * (region_count + 1) + region + 1) * mode_count
        for degree in range(max(order_count, 2 * compute_tallies)):  # P1 is the current
            read = ((group * region_count + region) * moments.shape[2] + degree) * mode_count
            for element in range(first_elements[region], first_elements[region + 1]):
                leftward = rightward = splat4(0.0)
                for mode in range(mode_count):
                    index, factor = (
                        (mode * len(widths) + element) * 2 * NODES,
                        load_scalar(moments, read + mode),
                    )
                    leftward += load4(fluxes, index) * factor
                    leftward += load4(fluxes, index + NODES) * (
                        factor * load_scalar(edges, from_right + mode)
                    )
                    rightward += load4(fluxes, half + index) * factor
                    rightward += load4(fluxes, half + index + NODES) * (
                        factor * load_scalar(edges, from_left + mode)
                    )
                value = rightward + leftward * (1.0 - 2 * (degree & 1))
                if degree < order_count:
                    store(solution, degree * slot_count + load_scalar(slots, element), value)
                if degree == 1 and compute_tallies:
                    store(current, element * NODES, value)
