"""Compare default solves of seeded problems with much finer ones.

    python -m tools.validation.error_control [--count 200] [--first-seed 0] [--kinds slab xy]

Each error is divided by the accuracy that was asked for. The exit status is 1 if an accepted answer is off by
more than 1.5 times that, or has a negative flux. The schemes were calibrated on seeds from 1000 up.
"""

import argparse
import sys
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tools.support.random_problems import KINDS, generate_problem
from xsarchive_formats.errors import ResultError, XsArchiveError
from xsarchive_formats.support.formatting import Table
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.solver import solve_problem

MAX_ERROR_RATIO = 1.5
_EXTRA_LEVELS = {"slab": 3, "sphere": 3, "cylinder": 2, "xy": 2}  # of the reference, on every axis


class Comparison(NamedTuple):
    """The errors of one accepted answer, in units of the accuracy."""

    k: float
    flux: float  # the worst of the region fluxes and the leakages; infinite if a cell's flux is negative
    extra_levels: int  # by which the reference is finer


def compare_with_finer(
    store: Store, problem: Problem, result: Result, work_budget: float
) -> Comparison | None:
    """Compare `result` with the finest reference within `work_budget`; None if there is no finer one."""
    assert result.discretisation is not None
    budgeted = replace(problem, solver=replace(problem.solver, work_budget=work_budget))
    for extra_levels in range(_EXTRA_LEVELS[result.kind], 0, -1):
        level = [index + extra_levels for index in result.discretisation["level"]]
        try:
            reference = solve_problem(
                store,
                budgeted,
                start=result,
                discretisation={**result.discretisation, "level": level},
                estimate_error=False,
            )
        except ResultError:
            continue
        return Comparison(*measure_errors(problem, result, reference), extra_levels)
    return None


def measure_errors(problem: Problem, result: Result, reference: Result) -> tuple[float, float]:
    """Return the errors of `result` in k and in flux, in units of the accuracies of `problem`."""
    actual, expected = (
        np.append(each.region_flux.sum(axis=1), [leakage.sum() for leakage in each.leakage.values()])
        for each in (result, reference)
    )
    relative = np.abs(actual - expected) / np.maximum(np.abs(expected), 1e-20 * expected.max())
    flux_error = float(relative.max()) if result.flux.min() >= 0 else np.inf
    k_error = 1e5 * abs((result.k or 0) - (reference.k or 0))
    return k_error / problem.solver.k_accuracy, flux_error / problem.solver.flux_accuracy


def main() -> int:
    """Print each refusal and each large error, then a table by geometry."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=200, help="problems, shared equally between the kinds")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument(
        "--work-budget", type=float, default=30.0, help="of each solve, and of each reference"
    )
    options = parser.parse_args()
    rows, worst = [], 0.0
    for kind in options.kinds:
        comparisons, seconds, refused_count = [], [], 0
        for seed in range(options.first_seed, options.first_seed + options.count // len(options.kinds)):
            library, problem = generate_problem(seed, kind)
            store, start_time = Store(library), time.process_time()
            problem = replace(problem, solver=replace(problem.solver, work_budget=options.work_budget))
            try:
                result = solve_problem(store, problem)
            except XsArchiveError as error:
                refused_count += 1
                print(f"{kind} {seed}: refused: {error}", flush=True)
                continue
            seconds.append(time.process_time() - start_time)
            comparison = compare_with_finer(store, problem, result, options.work_budget)
            if comparison is None or max(comparison.k, comparison.flux) > 0.75:
                print(
                    f"{kind} {seed}: {comparison or 'no reference'}, {result.discretisation_error}",
                    flush=True,
                )
            comparisons += [comparison] if comparison else []
        errors = np.max([comparison[:2] for comparison in comparisons] or [(0.0, 0.0)], axis=0)
        worst = max(worst, *errors)
        counts = (len(seconds), refused_count, len(comparisons))
        figures = (*errors, np.median(seconds or [0]))
        rows.append((kind, *map(str, counts), *(f"{figure:.2f}" for figure in figures)))
    print(Table(("kind", "accepted", "refused", "compared", "worst k", "worst flux", "median CPU s"), rows))
    return int(worst > MAX_ERROR_RATIO)


if __name__ == "__main__":
    sys.exit(main())
