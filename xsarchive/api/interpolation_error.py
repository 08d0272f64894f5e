"""The estimated effect on k of interpolating between states: the change in k under another rule.

    error = 1e5 |k(alternative weights) - k|,  in pcm

`compute_state_weights` defines both rules.
"""

import logging
from dataclasses import replace

from xsarchive_formats.errors import ConvergenceError
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.provenance import describe_interpolation
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.solver import solve_problem

_logger = logging.getLogger("xsarchive")

_TOLERANCE = 1e-5  # of the second solve, which need only resolve about 1 pcm


def add_interpolation_error(store: Store, problem: Problem, result: Result) -> Result:
    """Return `result` with its intervals in `notes` and, if it has a k, `interpolation_error`."""
    notes, error = describe_interpolation(store, problem), None
    if notes and result.k is not None:
        has_axes = any(store.get_entry_info(name).axes for name in problem.get_entry_names())
        subject = "the state" if has_axes else "temperature"
        _logger.info("Estimating the error of interpolating in %s", subject)
        settings = replace(problem.solver, tolerance=max(problem.solver.tolerance, _TOLERANCE))
        try:
            alternative = solve_problem(
                store.with_alternative_weights(),
                replace(problem, solver=settings),
                start=result,
                estimate_error=False,
                allow_untrusted=True,
            )
        except ConvergenceError as failure:
            notes.append(f"the effect on k of interpolating in {subject} is unknown: {failure}")
        else:
            error = 1e5 * abs((alternative.k or 0.0) - result.k)
            notes.append(f"interpolating in {subject} has an estimated effect on k of {error:.0f} pcm")
    return replace(result, notes=(*result.notes, *notes), interpolation_error=error)
