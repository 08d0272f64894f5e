"""Compares an adjoint solve with forward solves: k, the sensitivities, and the processor time."""

import argparse
import time
from dataclasses import replace
from math import exp, log

import xsarchive
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.solver import solve_problem

_LOG_STEP = 0.01


def compute_direct_sensitivities(store: Store, problem: Problem, result: Result) -> dict[str, float]:
    """Return (dk/k) / (dN/N) of each density, by central differences on the discretisation of `result`."""

    def solve_varied(name: str, entry: str, log_factor: float) -> float:
        mixture = problem.materials[name]
        composition = {**mixture.composition, entry: mixture.composition[entry] * exp(log_factor)}
        varied = replace(
            problem,
            materials={**problem.materials, name: replace(mixture, composition=composition)},
            solver=replace(problem.solver, tolerance=1e-9),
        )
        return log(
            solve_problem(store, varied, start=result, estimate_error=False, allow_untrusted=True).k or 0
        )

    return {
        f"{name}/{entry}": (solve_varied(name, entry, _LOG_STEP) - solve_varied(name, entry, -_LOG_STEP))
        / (2 * _LOG_STEP)
        for name in problem.geometry.materials
        for entry, density in problem.get_mixture(name).composition.items()
        if density > 0
    }


def _measure_seconds(store: Store, problem: Problem, include_adjoint: bool) -> tuple[float, Result]:
    start = time.process_time()
    result = solve_problem(store, problem, include_adjoint=include_adjoint, allow_untrusted=True)
    return time.process_time() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="an archive or library")
    parser.add_argument("problems", nargs="+", help="eigenvalue problems")
    parser.add_argument("--repeats", type=int, default=3, help="solves of which the fastest is reported")
    parser.add_argument("--spatial-scheme", default="auto")
    arguments = parser.parse_args()
    store = xsarchive.open(arguments.source)
    for path in arguments.problems:
        problem = Problem.from_file(path)
        problem = replace(
            problem, solver=replace(problem.solver, adjoint=True, spatial_scheme=arguments.spatial_scheme)
        )
        runs = [
            _measure_seconds(store, problem, flag) for _ in range(arguments.repeats) for flag in (True, False)
        ]
        both, forward = (min(seconds for seconds, _ in runs[first::2]) for first in range(2))
        result = runs[0][1]
        assert result.k is not None and result.adjoint_k is not None
        print(
            f"{path}: adjoint k - k = {1e5 * (result.adjoint_k - result.k):.3f} pcm; the adjoint and the "
            f"sensitivities take {both / forward - 1:.2f} times the forward {forward:.3f} s"
        )
        for key, expected in compute_direct_sensitivities(store, problem, result).items():
            print(f"  {key:20} direct {expected:+.4e}, error {result.sensitivities[key] / expected - 1:+.2%}")


if __name__ == "__main__":
    main()
