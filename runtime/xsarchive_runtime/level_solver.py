"""Solves one problem on the levels of its scheme, within a budget of work and memory.

The work of an iteration is counted from the sizes of its arrays, not timed, so a solve stops at the same
level on every machine.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats.errors import ConvergenceError, LimitError, ResultError
from xsarchive_runtime.backend.memory import allocate_aligned, check_memory
from xsarchive_runtime.iteration.eigenvalue import check_balance, solve_eigenvalue, solve_fixed_source
from xsarchive_runtime.iteration.fixed_point import FixedSource, Iteration
from xsarchive_runtime.iteration.group_pass import GroupPass
from xsarchive_runtime.iteration.two_grid import ErrorMode
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.assignment import MaterialAssignment, assign_materials
from xsarchive_runtime.mesh.cell_layout import CellLayout
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.entry_rates import integrate_region_flux
from xsarchive_runtime.results.reaction_rates import compute_result_fields
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.transport.protocol import Tallies
from xsarchive_runtime.transport.scheme import Cost, Discretisation, Level, Scheme

_logger = logging.getLogger("xsarchive")

_GIGA = 1e9
_FIRST_LEVEL_PASSES = 8  # expected, for the budget
_WORK_PER_MULTIPLY_ADD = 0.2  # in the scattering operator
_WORK_PER_FLUX_COPY = 1.5  # for each value, in the Anderson acceleration and the other passes over the flux

# Called after each iteration with the discretisation, a function that returns its scalar flux [cell, group],
# and the residual.
PassObserver = Callable[[Discretisation, Callable[[], np.ndarray], float], None]


class BudgetError(ResultError):
    """A level is beyond the work budget, the memory budget or the finest level of the scheme."""


class LevelSolution(NamedTuple):
    """The converged solution of one level. An eigenvalue's flux produces one fission neutron per second."""

    level: Level
    discretisation: Discretisation
    assignment: MaterialAssignment
    layout: CellLayout
    k: float | None
    tallies: Tallies
    fields: dict[str, Any]  # of `compute_result_fields`, on the cells of `discretisation`
    tolerance: float
    residual: float
    multiplication: float  # k, also of a system with a fixed source
    responses: np.ndarray  # [response]
    moments: np.ndarray  # [moment, tile, group, lane] of `layout`; for an eigenvalue, of one source neutron
    error_mode: ErrorMode | None  # of the upscatter iteration


class LevelSolver:
    """Solves levels one after another, and counts their iterations and work.

    Parameters
    ----------
    problem : Problem
        The problem definition.
    materials : dict[str, Material]
        The materials of the geometry, by name.
    scheme : Scheme
        The discretisations of `problem`. The budgets apply only if it has axes.
    start : Result or None
        Result of a similar problem: the initial flux of the first level, if the meshes correspond.
    after_pass : PassObserver or None
        Called after each iteration.
    response_functions : Iterable[numpy.ndarray]
        The factors on the flux that give each response, shape [region, group].
    """

    def __init__(
        self,
        problem: Problem,
        materials: Mapping[str, Material],
        scheme: Scheme,
        start: Result | None = None,
        after_pass: PassObserver | None = None,
        response_functions: Iterable[np.ndarray] = (),
    ) -> None:
        self.problem, self.scheme, self._response_functions = problem, scheme, list(response_functions)
        self.iteration_count = 0
        self._materials, self._start, self._after_pass = materials, start, after_pass
        self._group_count = next(iter(materials.values())).group_count
        self._work = 0.0
        self._scatter_work_per_cell, self._expected_pass_count = (
            0.0,
            _FIRST_LEVEL_PASSES,
        )  # of the latest level

    def solve_level(self, level: Level, tolerance: float, previous: LevelSolution | None) -> LevelSolution:
        """Solve `level` to `tolerance`, starting from the solution `previous` of another level.

        Raises
        ------
        BudgetError
            If the level is beyond a budget, or does not exist.
        ConvergenceError
            If the iteration does not reach the tolerance.
        LimitError
            If the problem does not fit in the memory of the machine on its first level.
        """
        cost = self._check_budget(level, is_first=previous is None)
        discretisation = self.scheme.build_discretisation(level)
        mesh, settings = discretisation.mesh, self.problem.solver
        _logger.info(
            "building the %s mesh and operators: level %s, %d cells", mesh.kind, level, mesh.cell_count
        )
        assignment = assign_materials(mesh, self.problem, self._materials, self._group_count)
        template = previous.layout if previous and previous.layout.blends == assignment.blends else None
        layout = CellLayout(assignment.blends, assignment.cell_blend, template)
        group_pass = GroupPass(layout, self._group_count, self.scheme.degrees)
        self._scatter_work_per_cell = (
            _WORK_PER_MULTIPLY_ADD * group_pass.scatter.operation_count / mesh.cell_count
        )
        pass_work, first_pass = self._estimate_pass_work(cost), self.iteration_count
        if self.scheme.axes:
            affordable = first_pass + int((settings.work_budget * _GIGA - self._work) / pass_work)
            settings = replace(settings, max_iterations=int(np.clip(affordable, 1, settings.max_iterations)))
        transport = discretisation.build_transport(group_pass.cross_sections)
        iteration = Iteration(mesh, layout, group_pass, transport, settings)
        if not self.scheme.axes:
            layout.clear_programs()
        iteration.pass_count = first_pass
        if (after_pass := self._after_pass) is not None:
            iteration.after_pass = lambda tiles, residual: after_pass(
                discretisation, lambda: layout.gather_cells(tiles), residual
            )
        is_warm_start = self._set_initial_flux(iteration.flux, discretisation, assignment, layout, previous)
        try:
            multiplication = _converge_iteration(
                iteration, mesh, assignment, layout, tolerance, is_warm_start
            )
        except ConvergenceError:
            if iteration.pass_count >= settings.max_iterations < self.problem.solver.max_iterations:
                raise BudgetError(f"the work_budget of {settings.work_budget:g} was spent") from None
            raise
        finally:
            self.iteration_count, self._expected_pass_count = (
                iteration.pass_count,
                iteration.pass_count - first_pass,
            )
            self._work += pass_work * self._expected_pass_count
        _logger.info(
            "converged in %d iterations, residual %.2e", self._expected_pass_count, iteration.residual
        )
        k = multiplication if assignment.composition_source is None else None
        flux, tallies = layout.gather_cells(iteration.flux[0]), iteration.tallies
        for values in (flux, tallies.leakage, tallies.current):
            values *= 1 / (k or 1.0)
        fields = compute_result_fields(mesh, assignment, layout, flux, tallies, k)
        external = assignment.integrate_external_source(mesh)
        if external is not None:
            check_balance(fields["balance"], float(external.sum()), tolerance)
        region_integrals = integrate_region_flux(fields["region_flux"], fields["region_volumes"])
        return LevelSolution(
            level,
            discretisation,
            assignment,
            layout,
            k,
            tallies,
            fields,
            tolerance,
            float(iteration.residual),
            multiplication,
            np.array([np.vdot(function, region_integrals) for function in self._response_functions]),
            iteration.flux,
            iteration.error_mode,
        )

    def is_within_budget(self, level: Level) -> bool:
        """Return whether `level` exists and is expected to fit in the remaining budgets."""
        try:
            self._check_budget(level, is_first=False)
        except BudgetError:
            return False
        return True

    def _check_budget(self, level: Level, is_first: bool) -> Cost:
        cost, settings = self.scheme.estimate_cost(level), self.problem.solver
        if cost is None:
            raise BudgetError("the scheme has no finer level")
        values_per_cell = self._group_count * (len(self.scheme.degrees) * cost.flux_copies + 4) + 60
        required_bytes = 8 * cost.cell_count * values_per_cell + cost.transport_bytes
        work = self._work + self._expected_pass_count * self._estimate_pass_work(cost)
        for name, required in (("memory_budget", required_bytes), ("work_budget", work)):
            if self.scheme.axes and required > getattr(settings, name) * _GIGA:
                raise BudgetError(
                    f"the next level needs a {name} of about {required / _GIGA:.3g}, "
                    f"not {getattr(settings, name):g}"
                )
        try:
            check_memory(
                f"a problem of {cost.cell_count:,} cells and {self._group_count:,} groups", required_bytes
            )
        except LimitError as error:
            if is_first:
                raise
            raise BudgetError(str(error)) from None
        return cost

    def _estimate_pass_work(self, cost: Cost) -> float:
        flux_work = _WORK_PER_FLUX_COPY * cost.flux_copies * len(self.scheme.degrees) * self._group_count
        return self._group_count * cost.group_work + cost.cell_count * (
            flux_work + self._scatter_work_per_cell
        )

    def _set_initial_flux(
        self,
        moments: np.ndarray,
        discretisation: Discretisation,
        assignment: MaterialAssignment,
        layout: CellLayout,
        previous: LevelSolution | None,
    ) -> bool:
        """Fill `moments[moment, tile, group, lane]`. Return False if that is a flat flux, not a solution."""
        if previous is not None:
            for previous_tiles, tiles in zip(previous.moments, moments, strict=True):
                values = previous.layout.gather_cells(previous_tiles)
                layout.scatter_cells(discretisation.transfer_flux(previous.discretisation, values), tiles)
            return True
        start, self._start = self._start, None
        if start is not None and (start.k is None) == (assignment.composition_source is not None):
            flux = _interpolate_result_flux(start, self.scheme.result_mesh, self._group_count)
            if flux is not None:
                source_rate = 1.0 if start.k is None else start.balance["fission"]
                layout.scatter_cells(discretisation.sample_from_result(flux) / source_rate, moments[0])
                return True
        moments[0] = layout.tile_by_cell(np.ones(discretisation.mesh.cell_count))[:, None]
        return False


def _converge_iteration(
    iteration: Iteration,
    mesh: Mesh,
    assignment: MaterialAssignment,
    layout: CellLayout,
    tolerance: float,
    is_warm_start: bool,
) -> float:
    """Converge `iteration` from its flux, and return k of the system."""
    if assignment.composition_source is None:
        _logger.info("solving for k to a tolerance of %g", tolerance)
        return solve_eigenvalue(iteration, tolerance, is_warm_start)
    _logger.info("solving the fixed-source problem to a tolerance of %g", tolerance)
    volume = allocate_aligned(*iteration.flux.shape[1:])
    layout.scatter_cells(assignment.composition_source[mesh.cell_composition], volume)
    fixed_source = FixedSource(volume, assignment.inflow)
    return solve_fixed_source(iteration, fixed_source, tolerance, is_warm_start)


def _interpolate_result_flux(start: Result, mesh: Mesh, group_count: int) -> np.ndarray | None:
    """Map the flux of `start` to `mesh`, shape [cell, group]; None if the meshes do not correspond."""
    if start.flux.shape == (*mesh.shape, group_count):
        return start.flux.reshape(-1, group_count)
    if (
        start.flux.shape[1:] != (group_count,)
        or len(mesh.shape) > 1
        or len(start.region_names) != len(mesh.compositions)
    ):
        return None
    old, new = np.bincount(start.cell_region), np.bincount(mesh.cell_composition)
    nearest = np.interp(np.arange(mesh.cell_count) + 0.5, [0, *np.cumsum(new)], [0, *np.cumsum(old)])
    return start.flux[nearest.astype(np.int64)]
