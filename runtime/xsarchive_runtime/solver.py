"""Mixes the materials of a problem, solves it to its accuracy and assembles the result."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import log10
from typing import Any

import numpy as np

from xsarchive_formats.errors import InputError, UntrustedError
from xsarchive_formats.support.formatting import Progress
from xsarchive_runtime.backend.jit import measure_compile_time
from xsarchive_runtime.backend.memory import check_memory
from xsarchive_runtime.level_solver import LevelSolution, LevelSolver
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.mesh.assignment import mix_materials, resolve_legendre_order
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.mesh.source_regions import UnitGrid
from xsarchive_runtime.problem.geometry_xy import XYGeometry
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.refinement import refine_solution
from xsarchive_runtime.results.data_checks import average_sigma_zeros, check_data
from xsarchive_runtime.results.entry_rates import (
    EntryReactionRates,
    MaterialZone,
    build_power_function,
    build_response_functions,
    integrate_region_flux,
    list_zones,
    scale_to_power,
)
from xsarchive_runtime.results.reaction_rates import compute_result_fields, project_result_fields
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.results.row_balance import check_row_balance
from xsarchive_runtime.transport.registry import create_scheme
from xsarchive_runtime.transport.scheme import Discretisation, Level, Scheme

_RESULT_BYTES = 32  # for each cell and group of the result mesh: the flux, the current and their temporaries
_logger = logging.getLogger("xsarchive")


@check_row_balance
def solve_problem(
    store: Store,
    problem: Problem,
    *,
    start: Result | None = None,
    discretisation: Mapping[str, Any] | None = None,
    estimate_error: bool = True,
    include_adjoint: bool = False,
    allow_untrusted: bool = False,
    observe: Callable[[np.ndarray], None] | None = None,
    observe_unknowns: Callable[[Mesh, np.ndarray], None] | None = None,
    progress: Progress | None = None,
) -> Result:
    """Solve for k or, if the problem has a source or an inflow, for the fixed-source flux.

    Parameters
    ----------
    store : Store
        The open library or archive.
    problem : Problem
        The problem definition.
    start : Result or None
        Result of a similar problem, used as the initial flux if the meshes correspond.
    discretisation : Mapping[str, Any] or None
        `Result.discretisation` of a similar problem; by default that of `start`. The answer is on the same
        mesh and angles unless they miss the accuracy, so a difference between the two has no mesh noise.
    estimate_error : bool
        If False, `discretisation` is used with no check. That suits a small perturbation of a checked solve.
    include_adjoint : bool
        Whether to solve the adjoint if `problem.solver.adjoint` requests it. Auxiliary solves do not.
    allow_untrusted : bool
        Whether to return a result despite a large neural error, or data that is inadequate for it.
    observe : Callable[[numpy.ndarray], None] or None
        Called after each iteration with the scalar flux, shape [cell, group].
    observe_unknowns : Callable[[Mesh, numpy.ndarray], None] or None
        Like `observe`, with the solver's own mesh and the flux on it; called last with the converged flux.
    progress : Progress or None
        Called after each iteration with the stage, the converged digits and the required digits.

    Returns
    -------
    Result
        The converged solution.

    Raises
    ------
    ConvergenceError
        If the iteration does not reach the tolerance.
    AccuracyError
        If the accuracy is not reached within the budgets.
    UntrustedError
        If the neural error or the data make the result unusable, and `allow_untrusted` is False.
    LimitError
        If the problem does not fit in memory.
    """
    group_count, cell_count = store.groups, problem.geometry.cell_count
    has_adjoint = include_adjoint and problem.solver.adjoint is not False
    if has_adjoint and store.network_registry is not None:
        raise InputError(
            f"adjoint needs the transposed matrices, but the networks of this {store.model} archive are "
            "not linear in the flux and have no transpose: use a bounded or lossless archive"
        )
    order = resolve_legendre_order(store, problem)
    check_memory(
        f"a problem of {cell_count:,} cells and {group_count:,} groups",
        _RESULT_BYTES * cell_count * group_count,
    )
    final_level, parameters = _parse_discretisation(discretisation or (start and start.discretisation))

    def report_pass(current: Discretisation, gather_flux: Callable[[], np.ndarray], residual: float) -> None:
        if observe is not None:
            observe(current.project_to_result(gather_flux()))
        if observe_unknowns is not None:
            observe_unknowns(current.mesh, gather_flux())
        if progress is not None and 0 < residual < 1:
            digit_count = round(-log10(problem.solver.tolerance))
            progress("solving", min(digit_count, int(-log10(residual))), digit_count)

    _logger.info(
        "mixing %d materials in %d groups at P%d", len(problem.geometry.materials), group_count, order
    )
    materials = mix_materials(store, problem, order)
    start_time = time.perf_counter()
    with measure_compile_time() as compile_timer, np.errstate(over="ignore", invalid="ignore"):
        scheme = create_scheme(problem, materials, order, parameters)
        zones = list_zones(store, problem, materials, scheme.result_mesh.region_names, order)
        functions = dict(
            zip(problem.responses, build_response_functions(problem, zones, group_count), strict=True)
        )
        power_function = None if problem.power is None else build_power_function(problem, zones, group_count)
        level_solver = LevelSolver(problem, materials, scheme, start, report_pass, functions.values())
        solution, error = refine_solution(level_solver, final_level, estimate_error)
        k, mesh, flux = solution.k, solution.discretisation.mesh, solution.fields["flux"]
        if observe_unknowns is not None:
            observe_unknowns(mesh, flux)
        fields = _remove_undershoots(solution) if scheme.axes else solution.fields
        result_fields = project_result_fields(fields, solution.discretisation, scheme.result_mesh)
        if isinstance(problem.geometry, XYGeometry):
            segments, circles = UnitGrid(problem.geometry).find_outlines()
            result_fields |= {"outline_segments": segments, "outline_circles": circles}
        if has_adjoint:
            result_fields |= _compute_adjoint_fields(store, problem, zones, scheme, solution, functions)
        estimate = None
        if store.network_registry is not None:
            from xsarchive_runtime.neural_error import estimate_neural_error

            estimate = estimate_neural_error(
                store.network_registry.archive, problem, materials, scheme, solution
            )
            _logger.info("estimated error of the neural archive: %.1f pcm", estimate.error_pcm)
    if estimate is not None and not estimate.trusted and not allow_untrusted:
        raise UntrustedError(
            f"the neural archive cannot be trusted on this problem: {'; '.join(estimate.reasons)}. "
            "Use a bounded archive, or train on problems like this one"
        )
    result = Result(
        k=k,
        converged=True,
        trusted=estimate is None or bool(estimate.trusted),
        error_estimate=None if estimate is None else float(estimate.error_pcm),
        doubts=() if estimate is None or estimate.trusted else tuple(estimate.reasons),
        iterations=level_solver.iteration_count,
        residual=solution.residual,
        seconds=time.perf_counter() - start_time - compile_timer.seconds,
        model=store.model,
        legendre_order=order,
        energy_edges=store.edges,
        discretisation_error=error,
        discretisation={"level": list(solution.level), "parameters": scheme.parameters}
        if scheme.axes
        else None,
        **result_fields,
    )
    doubts, notes = check_data(store, problem, zones, result)
    if doubts and not allow_untrusted:
        raise UntrustedError("; ".join(doubts))
    if power_function is not None and problem.power is not None:
        result = scale_to_power(result, power_function, problem.power)
    region_integrals = integrate_region_flux(result.region_flux, result.region_volumes)
    return replace(
        result,
        entry_reaction_rates=EntryReactionRates(zones, region_integrals),
        responses={name: float(np.vdot(function, region_integrals)) for name, function in functions.items()},
        trusted=result.trusted and not doubts,
        doubts=(*result.doubts, *doubts),
        notes=(*result.notes, *notes),
        sigma_zero=average_sigma_zeros(zones, result),
    )


def _compute_adjoint_fields(
    store: Store,
    problem: Problem,
    zones: Sequence[MaterialZone],
    scheme: Scheme,
    forward: LevelSolution,
    response_functions: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    """Solve the adjoint on the level of `forward`, and return the fields of `Result` that need it."""
    from xsarchive_runtime.adjoint.flux import solve_adjoint
    from xsarchive_runtime.adjoint.perturbation import compute_perturbation_fields

    discretisation, response, source = forward.discretisation, problem.get_adjoint_response(), None
    if response is not None:
        function, mesh = response_functions[response], discretisation.mesh
        if not function.any():
            raise InputError(f"response {response} is zero in every group, so it has no adjoint")
        by_composition = [list(parts.values()) @ function[list(parts)] for parts in mesh.composition_regions]
        source = np.array(by_composition)[mesh.cell_composition]
    _logger.info("solving the adjoint of %s", response or "k")
    importance, k, iteration_count = solve_adjoint(forward, scheme.degrees, problem.solver, source)
    _logger.info("the adjoint converged in %d iterations", iteration_count)
    fields: dict[str, Any] = {"adjoint_k": k}
    if response is None:
        _logger.info("computing the sensitivities")
        fields |= compute_perturbation_fields(store, problem, zones, forward, scheme.degrees, importance)
    means = discretisation.project_to_result(discretisation.limit_flux(importance[0]))
    return fields | {"adjoint_flux": means.reshape(*scheme.result_mesh.shape, -1)}


def _parse_discretisation(record: Any) -> tuple[Level | None, Mapping[str, Any] | None]:
    """Return the level and the scheme's parameters in `record`, a `Result.discretisation` or None."""
    match record:
        case None:
            return None, None
        case {"level": [*level], "parameters": {}} if all(isinstance(index, int) for index in level):
            return tuple(level), record["parameters"]
    raise InputError(f"discretisation must be the `discretisation` of a result, not {record!r:.200}")


def _remove_undershoots(solution: LevelSolution) -> dict[str, Any]:
    """Return the fields of `solution` with no negative flux, and no negative outflow through a side."""
    mesh, tallies = solution.discretisation.mesh, solution.tallies
    flux = solution.discretisation.limit_flux(solution.fields["flux"])
    leakage = np.maximum(tallies.leakage, 0 - solution.assignment.inflow * mesh.side_areas)
    return compute_result_fields(
        mesh, solution.assignment, solution.layout, flux, tallies._replace(leakage=leakage), solution.k
    )
