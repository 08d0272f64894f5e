"""Error control: solving on finer levels until the estimated discretisation error is within the accuracy.

A step raises one axis of the level by 1. If it changes a quantity by d, and the step before it on that axis
changed the quantity by d', the error that remains on the axis is estimated as

    e = max(r, min(3, d / (d' - d))) * max(d, d' q^2 / 2),    q = r / (1 + r),

where r is `Axis.error_ratio`. The first factor sums a geometric series that converges more slowly than the
scheme states, and the second guards against a change that is small by cancellation. The errors of the axes
are added. The quantities are k, each region's total flux, each side's leakage, each response, and the
scheme's monitors.
"""

import logging
from typing import NamedTuple

import numpy as np

from xsarchive_formats.errors import AccuracyError, ConvergenceError
from xsarchive_runtime.iteration.eigenvalue import SupercriticalError
from xsarchive_runtime.level_solver import BudgetError, LevelSolution, LevelSolver
from xsarchive_runtime.problem.problem import Settings
from xsarchive_runtime.results.reaction_rates import select_fission_rate
from xsarchive_runtime.results.result import format_discretisation_error
from xsarchive_runtime.transport.scheme import ANGLE_AXIS, Level

_logger = logging.getLogger("xsarchive")

_PCM = 1e-5
# The fraction of the accuracy to which a solve from level 0 refines. The margin lets similar problems keep
# its level.
_TARGET_FRACTION = 0.8
_MAX_ERROR_RATIO = 3.0
# The iteration's tolerance is at most these fractions of the accuracies. It is as large as they allow on a
# level that is not expected to be the last.
_K_TOLERANCE_FRACTION, _FLUX_TOLERANCE_FRACTION = 0.02, 2e-4
_FINAL_STEP_ERROR = 4.0  # in accuracies: from a larger error, one step is not expected to be enough
_MAX_FAILURE_COUNT = 2  # levels that are skipped if their iteration fails
_MIN_SUPERCRITICAL_K = 1.1  # no refinement brings a larger k below 1
# A quantity's change is relative to itself, or to these fractions of the largest flux and of a side's inflow.
_FLUX_FLOOR, _NET_LEAKAGE_FLOOR = 1e-20, 1e-3


class Refinement(NamedTuple):
    """The accepted solution and its estimated error."""

    solution: LevelSolution
    error: dict[str, float | None] | None  # `Result.discretisation_error`


class _AxisError:
    """The error estimate of one axis, from the changes that its steps have made."""

    def __init__(self, error_ratio: float) -> None:
        self._error_ratio = error_ratio
        self._change: np.ndarray | None = None
        self.error = np.zeros(1)  # [quantity], in units of the accuracy

    def record_step(self, change: np.ndarray) -> None:
        ratio, previous, self._change = self._error_ratio, self._change, change
        if previous is not None:
            latest, earlier = change.max(), previous.max()
            observed = latest / max(earlier - latest, latest / _MAX_ERROR_RATIO, 1e-300)
            change = np.maximum(change, previous * (ratio / (1 + ratio)) ** 2 / 2)
            ratio = max(ratio, observed)
        self.error = ratio * change


def refine_solution(
    solver: LevelSolver, final_level: Level | None = None, check_level: bool = True
) -> Refinement:
    """Solve to the `k_accuracy` and `flux_accuracy` of the problem's settings.

    Parameters
    ----------
    solver : LevelSolver
        The solver of the problem.
    final_level : Level or None
        The level of a similar problem. Its last step on each axis is repeated, and it is the answer's level
        unless the error is then beyond the accuracy.
    check_level : bool
        If False, only `final_level` is solved, and there is no error estimate.

    Raises
    ------
    AccuracyError
        If the accuracy needs a level that is beyond a budget, or beyond the finest of the scheme.
    """
    axes, settings = solver.scheme.axes, solver.problem.solver
    if not axes:
        return Refinement(solver.solve_level((), settings.tolerance, None), None)
    is_free = np.array([axis.name != ANGLE_AXIS or settings.angles is None for axis in axes])
    level, target = np.zeros(len(axes), np.int64), _TARGET_FRACTION
    if final_level is not None and len(final_level) == len(axes):
        if not check_level:
            return Refinement(solver.solve_level(final_level, settings.tolerance, None), None)
        level, target = np.maximum(np.array(final_level) - 1, 0) * is_free, 1.0
    for failure_count in range(_MAX_FAILURE_COUNT + 1):
        try:
            solution, error = _converge_axes(solver, level, is_free, target)
            break
        except (ConvergenceError, SupercriticalError) as failure:
            is_final = isinstance(failure, SupercriticalError) and failure.k > _MIN_SUPERCRITICAL_K
            is_final |= (
                failure_count == _MAX_FAILURE_COUNT or solver.iteration_count >= settings.max_iterations
            )
            # A coarse level can be unstable or supercritical where the problem is not.
            level += is_free
            if is_final or not solver.is_within_budget(tuple(level.tolist())):
                raise
            _logger.info("continuing on a finer level, because %s", failure)
    for index in np.flatnonzero(~is_free):
        finer_level = tuple(value + (axis == index) for axis, value in enumerate(solution.level))
        try:
            finer = solver.solve_level(tuple(map(int, finer_level)), _get_max_tolerance(settings), solution)
        except BudgetError as failure:
            raise AccuracyError(
                f"the error of angles = {settings.angles} cannot be estimated, because {failure}"
            ) from None
        error = error + (1 + axes[index].error_ratio) * _measure_change(solution, finer, settings)
    return Refinement(solution, _to_physical_error(solution, error, settings))


def _converge_axes(
    solver: LevelSolver, level: np.ndarray, is_free: np.ndarray, target: float
) -> tuple[LevelSolution, np.ndarray]:
    """Raise `level` in place until the error, in units of the accuracy, is within `target`."""
    settings, axes = solver.problem.solver, solver.scheme.axes
    estimates = {index: _AxisError(axes[index].error_ratio) for index in np.flatnonzero(is_free)}
    unstepped, solution, error = list(estimates), None, None
    max_tolerance = _get_max_tolerance(settings)
    final_tolerance = min(settings.tolerance, max_tolerance)
    stepped = None  # the axis that was raised last
    while True:
        # A step leaves the errors of the other axes as they are.
        other_error = sum((estimates[index].error for index in estimates if index != stepped), np.zeros(1))
        is_intermediate = bool(unstepped) or other_error.max() > 1
        is_intermediate |= error is not None and error.max() > _FINAL_STEP_ERROR
        try:
            latest = solver.solve_level(
                tuple(level.tolist()), max_tolerance if is_intermediate else final_tolerance, solution
            )
        except BudgetError as failure:
            if solution and error is not None and error.max() <= 1 and solution.tolerance == final_tolerance:
                return solution, error
            raise AccuracyError(_describe_accuracy_failure(solution, error, settings, failure)) from None
        if solution is not None and latest.level != solution.level:
            assert stepped is not None
            estimates[stepped].record_step(_measure_change(solution, latest, settings))
        solution = latest
        if unstepped:
            stepped = unstepped.pop(0)
            level[stepped] += 1
            continue
        errors = np.array([estimate.error for estimate in estimates.values()])
        error = errors.sum(axis=0)
        _logger.info(
            "estimated error of level %s: %s", solution.level, _format_error(solution, error, settings)
        )
        if not error.max() <= target:
            stepped = list(estimates)[errors[:, error.argmax()].argmax()]
            level[stepped] += 1
        elif solution.tolerance == final_tolerance:
            return solution, error


def _get_max_tolerance(settings: Settings) -> float:
    return min(
        _K_TOLERANCE_FRACTION * settings.k_accuracy * _PCM, _FLUX_TOLERANCE_FRACTION * settings.flux_accuracy
    )


def _measure_change(coarse: LevelSolution, fine: LevelSolution, settings: Settings) -> np.ndarray:
    """Return the change in k and then in each flux quantity, in units of their accuracies."""
    (coarse_values, _), (values, floors) = _collect_quantities(coarse), _collect_quantities(fine)
    flux_changes = np.abs(values - coarse_values) / np.maximum(np.abs(values), floors)
    if not np.isfinite(flux_changes).all():
        raise ConvergenceError(f"the flux of level {coarse.level} or {fine.level} is not finite")
    k_change = abs((fine.k or 0) - (coarse.k or 0)) / _PCM
    return np.append(k_change / settings.k_accuracy, flux_changes / settings.flux_accuracy)


def _collect_quantities(solution: LevelSolution) -> tuple[np.ndarray, np.ndarray]:
    """Return the fluxes, leakages, monitors and responses, and the floor of each one's relative change."""
    fields, discretisation = solution.fields, solution.discretisation
    fluxes = fields["region_flux"].sum(axis=1)
    leakages = np.array([leakage.sum() for leakage in fields["leakage"].values()])
    monitors = discretisation.compute_monitors(fields["flux"], select_fission_rate(fields))
    floor = _FLUX_FLOOR * np.abs(fluxes).max()
    floors = [
        np.full(len(fluxes), floor),
        (floor + _NET_LEAKAGE_FLOOR * solution.assignment.inflow.sum(axis=0))
        * discretisation.mesh.side_areas,
        np.full(len(monitors), _FLUX_FLOOR * np.abs(monitors).max(initial=0)),
        np.zeros(len(solution.responses)),
    ]
    return np.concatenate([fluxes, leakages, monitors, solution.responses]), np.concatenate(floors) + 1e-300


def _to_physical_error(
    solution: LevelSolution, error: np.ndarray, settings: Settings
) -> dict[str, float | None]:
    return {
        "k": None if solution.k is None else float(error[0] * settings.k_accuracy),
        "flux": float(error[1:].max() * settings.flux_accuracy),
    }


def _format_error(solution: LevelSolution, error: np.ndarray, settings: Settings) -> str:
    return format_discretisation_error(_to_physical_error(solution, error, settings))


def _describe_accuracy_failure(
    solution: LevelSolution | None, error: np.ndarray | None, settings: Settings, failure: BudgetError
) -> str:
    reached = "" if solution is None or solution.k is None else f"k = {solution.k:.6f} and "
    if solution is None or error is None:
        reached += "no error estimate"
    else:
        reached += f"an estimated error of {_format_error(solution, error, settings)}"
    return (
        f"the solve did not reach k_accuracy = {settings.k_accuracy:g} pcm and flux_accuracy = "
        f"{settings.flux_accuracy:g}. It stopped with {reached}, because {failure}"
    )
