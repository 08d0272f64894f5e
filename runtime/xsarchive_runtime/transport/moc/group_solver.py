"""The within-group solver: a sweep, the exact self-scattering of each block, and a diffusion correction."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import LANES, load_scalar
from xsarchive_runtime.backend.threads import run_in_parallel
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.operators.kernels import Workspace, commit_solution, gather_source
from xsarchive_runtime.transport.banded import solve_band
from xsarchive_runtime.transport.moc.basis import to_coefficients, to_node_values
from xsarchive_runtime.transport.moc.diffusion import Elements
from xsarchive_runtime.transport.moc.directions import Directions
from xsarchive_runtime.transport.moc.response import Expansion, Responses
from xsarchive_runtime.transport.moc.scattering import (
    add_correction,
    build_scattering,
    solve_blocks,
)
from xsarchive_runtime.transport.moc.spatial_level import SpatialLevel
from xsarchive_runtime.transport.moc.sweep import SweepPlan, sweep_bundles
from xsarchive_runtime.transport.moc.sweep_plan import build_sweep_plan, list_terms
from xsarchive_runtime.transport.protocol import Tallies, WithinGroupCrossSections

_DIFFUSION_DIRECTIONS = Directions(4, 3, 1)  # enough for the one-group problem of the upscatter correction
_MAX_SWEEPS = 12
# Between reflective sides that are fewer mean free paths apart, neutrons cross so often that the rounding of
# single-precision responses would act as an absorber.
_MIN_SINGLE_THICKNESS = 0.01
_CURRENT_HARMONICS = 3  # the scalar flux and both components of the current


class _NodeMap(NamedTuple):
    """Between the values at the nodes and the unknowns of `Expansion`."""

    region_ring: np.ndarray
    to_nodes: np.ndarray  # as in `Bases`
    from_nodes: np.ndarray
    harmonic_unknowns: np.ndarray  # [harmonic, function]: the index of that unknown
    function_counts: np.ndarray  # [harmonic]


class CharacteristicSolver:
    """The `Transport` of one level. Cell `region * node_count + node` of `mesh` is a node of basis.py."""

    is_exact = False
    flux_tolerance_factor = 1.0

    def __init__(
        self,
        mesh: Mesh,
        space: SpatialLevel,
        expansion: Expansion,
        cross_sections: WithinGroupCrossSections,
        max_table_bytes: float,
    ) -> None:
        blocks, bases = space.blocks, space.bases
        self._space, self._degree = space, expansion.degree
        # Every cell of a material has the same cross sections, so one cell stands for each material.
        self._material_cells = np.zeros(len(mesh.region_names), np.int64)
        self._material_cells[mesh.cell_composition] = np.arange(mesh.cell_count)
        blends = cross_sections.cell_blend[self._material_cells]
        totals, self_scatter = cross_sections.total[:, blends], cross_sections.self_scatter[:, :, blends]
        self._is_vacuum = ~mesh.is_reflective
        mean_totals = (
            totals @ np.bincount(mesh.cell_composition, mesh.volumes, totals.shape[1]) / mesh.volumes.sum()
        )
        thicknesses = np.outer(mean_totals, [edges[-1] for edges in blocks.edges])  # [group, axis]
        is_closed = mesh.is_reflective.reshape(2, 2).all(axis=1)
        is_thin = (thicknesses[mean_totals > 0][:, is_closed] < _MIN_SINGLE_THICKNESS).any()
        dtype = np.float64 if is_thin else np.float32
        self._responses = responses = Responses(blocks, bases, expansion, totals, dtype, max_table_bytes)
        self._plan, self._states = build_sweep_plan(blocks, expansion, responses, mesh.is_reflective)
        self.boundary = self._plan.boundary.reshape(len(totals), -1)
        elements = Elements(blocks, bases, expansion, self._is_vacuum, self_scatter[:, 0])
        self._scattering = build_scattering(space, expansion, elements, responses, totals, self_scatter)

        outer_axis, (functions, harmonics) = 1 - self._plan.inner_axis, expansion.unknowns
        self._sweep_counts = np.ones(len(totals), np.int64)
        if self.boundary.size:  # a lagged flux decays slowly between sides that are optically close
            self._sweep_counts += np.minimum(
                1 / (thicknesses[:, outer_axis] + 1e-30), _MAX_SWEEPS - 1
            ).astype(np.int64)
        harmonic_unknowns = np.zeros((harmonics.max() + 1, functions.max() + 1), np.int64)
        harmonic_unknowns[harmonics, functions] = np.arange(len(functions))
        self._node_map = _NodeMap(
            blocks.region_ring, bases.to_nodes, bases.from_nodes, harmonic_unknowns, np.bincount(harmonics)
        )
        self._tally_plan = self._plan  # which also gives the current
        if not expansion.source_order:
            self._tally_plan = self._plan._replace(flux_terms=list_terms(expansion, _CURRENT_HARMONICS))
        self._slots = cross_sections.slots
        self._tiles, self._lanes = np.divmod(self._slots, LANES)
        self._inverse_volumes = 1 / bases.volumes[blocks.region_ring, None]
        self._mirror_nodes = elements.list_side_nodes(2 * outer_axis)
        self._mirror_moments = elements.project_side(2 * outer_axis, expansion.face_count - 1)
        self._source, self._flux = np.zeros((2, *self._states[0].flux.shape))
        self._correction = np.zeros(elements.node_count)

    def solve_groups(
        self, workspace: Workspace, first: int, end: int, tallies: Tallies, compute_tallies: bool
    ) -> None:
        state, source_count = self._states[0], len(workspace.source)
        flux_count = max(source_count, _CURRENT_HARMONICS * compute_tallies)
        for group in range(first, end):
            gather_source(workspace, group)
            _expand_nodes(self._node_map, workspace.source.take(self._slots, axis=1), self._source)
            previous = np.ascontiguousarray(workspace.flux[:, :, group][:, self._tiles, self._lanes])
            _expand_nodes(self._node_map, previous, self._flux)
            state.inflow[:] = tallies.inflow[group]
            for _ in range(self._sweep_counts[group]):
                self._sweep_group(self._tally_plan if compute_tallies else self._plan, group)
                solve_blocks(
                    self._scattering,
                    group,
                    self._source,
                    state.flux,
                    state.source,
                    self._flux,
                    self._correction,
                )
                self._correct_flux(group)
            values = _evaluate_nodes(self._node_map, self._flux, flux_count)
            workspace.solution[:, self._slots] = values[:source_count]
            commit_solution(workspace, group)
            if compute_tallies:
                tallies.current[group], tallies.leakage[group] = values[1:_CURRENT_HARMONICS], state.leakage

    def build_diffusion_solver(
        self, transport: np.ndarray, removal: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        totals = transport[None, self._material_cells]
        scatter = totals - np.clip(removal[self._material_cells], 0, totals)
        return self._space.build_once("one-group solver", self._build_one_group_solver, totals, scatter)

    def _build_one_group_solver(
        self, totals: np.ndarray, scatter: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        blocks, bases = self._space.blocks, self._space.bases
        expansion = Expansion(self._degree, self._degree + 2, _DIFFUSION_DIRECTIONS, 0)
        elements = Elements(blocks, bases, expansion, self._is_vacuum, scatter)
        responses = Responses(blocks, bases, expansion, totals, self._responses.tables.dtype.type)
        data = build_scattering(self._space, expansion, elements, responses, totals, scatter[:, None])
        is_scalar, correction = expansion.unknowns[1] == 0, np.zeros(elements.node_count)
        moments, zeros, flux = np.zeros((3, len(blocks.region_ring), len(is_scalar)))

        def solve_diffusion(source: np.ndarray) -> np.ndarray:
            moments[:, is_scalar] = to_coefficients(blocks, bases, source[:, None])[..., 0]
            solve_blocks(data, 0, moments, zeros, zeros, flux, correction)
            solve_band(data.factors[0], correction)
            add_correction(data, 0, correction, flux)
            return to_node_values(blocks, bases, flux[:, is_scalar, None])[:, 0]

        return solve_diffusion

    def _sweep_group(self, plan: SweepPlan, group: int) -> None:
        """Sweep with the self-scattering of the current flux, and leave the sums in the first state."""
        states, bundle_count = self._states, len(self._plan.currents)
        table_row = self._responses.load_group(group)
        scatter = self._scattering.cross_sections[group, self._scattering.region_material]
        np.add(self._source, scatter * self._flux, out=states[0].source)

        def sweep_thread_bundles(thread: int) -> None:
            first, end = (bundle_count * index // len(states) for index in (thread, thread + 1))
            for values in states[thread].sums:
                values.fill(0)
            sweep_bundles(plan, states[thread], group, table_row, first, end)

        run_in_parallel(sweep_thread_bundles, len(states))
        for state in states[1:]:
            for total, values in zip(states[0].sums, state.sums, strict=True):
                total += values
        states[0].flux[:] *= self._inverse_volumes

    def _correct_flux(self, group: int) -> None:
        """Add the diffusion correction. A lagged side adds its net outflow, and takes the correction too."""
        plan, correction, nodes = self._plan, self._correction, self._mirror_nodes
        if self.boundary.size:
            np.add.at(correction, nodes, self._states[0].mirror_residual @ self._mirror_moments)
        solve_band(self._scattering.factors[group], correction)
        add_correction(self._scattering, group, correction, self._flux)
        if self.boundary.size:
            moments = correction[nodes] @ self._mirror_moments.T * plan.row_roots[:, None]
            by_sense = np.stack([moments, moments * (-1) ** np.arange(moments.shape[1])])
            plan.boundary[group] += np.einsum(
                "sro,bl->bsrol", by_sense, plan.isotropic[:, 1 - plan.inner_axis]
            )


@kernel
def _expand_nodes(node_map: _NodeMap, values: np.ndarray, out: np.ndarray) -> None:
    """Set the unknowns `out[region, unknown]` of the harmonics in `values[harmonic, cell]`."""
    region_ring, _, from_nodes, unknowns, function_counts = node_map
    node_count = from_nodes.shape[2]
    for harmonic in range(len(values)):
        for region in range(len(out)):
            start = (harmonic * len(out) + region) * node_count
            for function in range(function_counts[harmonic]):
                row, value = (region_ring[region] * node_count + function) * node_count, 0.0
                for node in range(node_count):
                    value += load_scalar(from_nodes, row + node) * load_scalar(values, start + node)
                out[region, unknowns[harmonic, function]] = value


@kernel
def _evaluate_nodes(node_map: _NodeMap, flux: np.ndarray, harmonic_count: int) -> np.ndarray:
    """Return the first harmonics of `flux[region, unknown]` as [harmonic, cell]."""
    region_ring, to_nodes, _, unknowns, function_counts = node_map
    node_count = to_nodes.shape[1]
    out, coefficients = np.empty((harmonic_count, len(flux) * node_count)), np.empty(node_count)
    for harmonic in range(harmonic_count):
        for region in range(len(flux)):
            for function in range(function_counts[harmonic]):
                coefficients[function] = flux[region, unknowns[harmonic, function]]
            for node in range(node_count):
                row, value = (region_ring[region] * node_count + node) * node_count, 0.0
                for function in range(function_counts[harmonic]):
                    value += load_scalar(to_nodes, row + function) * load_scalar(coefficients, function)
                out[harmonic, region * node_count + node] = value
    return out
