"""Solving one batch of a study's cases, on a worker."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from xsarchive.studies.critical import CriticalitySearch
from xsarchive.studies.design import order_by_proximity
from xsarchive.studies.parameters import Parameter, build_varied_problem
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.data.library import Library
from xsarchive_formats.errors import ConvergenceError, DamagedArchiveError, InputError, XsArchiveError
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import DIAMOND, Problem
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.solver import solve_problem

CaseOutcome = dict[str, Any]  # one case's values, by array name


@dataclass(frozen=True)
class BatchSolver:
    """The picklable function that is mapped over a study's batches."""

    source: Library | Archive
    problem_dict: Mapping[str, Any]
    parameters: Sequence[Parameter]
    search: CriticalitySearch | None
    discretisation: Mapping[str, Any] | None = None  # of every case that it resolves to the accuracy
    # Called on the worker with each trusted result. The outcome has its return value as "derived".
    derive: Callable[[Store, Problem, Result], Any] | None = None

    @cached_property
    def store(self) -> Store:
        """The decoded entries, cached per worker."""
        return Store(self.source)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached store, so that a worker receives only the encoded source."""
        return {name: value for name, value in vars(self).items() if name != "store"}

    def __call__(self, cases: np.ndarray) -> list[CaseOutcome]:
        """Return the outcome of each row of `cases`, of shape (cases, parameters)."""
        solver = _WarmStartSolver(self.store)
        outcomes = {
            index: self._solve_case(cases[index].tolist(), solver) for index in order_by_proximity(cases)
        }
        return [outcomes[index] for index in range(len(cases))]

    def build_problem(self, values: Sequence[float]) -> Problem:
        """Return the problem at `values`. In a search, the last value is the searched parameter's."""
        searched = [self.search.parameter] if self.search else []
        return build_varied_problem(self.problem_dict, [*self.parameters, *searched], values)

    def with_common_discretisation(self, values: Sequence[np.ndarray]) -> "BatchSolver":
        """Return a copy whose cases share one discretisation, given all the `values` of each parameter.

        It has the meshes of the median case, at the level that this case and the two extreme ones need.
        """
        bracket = [np.array([self.search.low, self.search.high])] if self.search else []
        ordered = [np.sort(column) for column in (*values, *bracket)]
        common = None
        for fraction in (0.5, 0.0, 1.0):
            with contextlib.suppress(XsArchiveError):  # the case reports its own failure
                problem = self.build_problem(
                    [column[round(fraction * (len(column) - 1))] for column in ordered]
                )
                if problem.solver.spatial_scheme == DIAMOND:
                    break
                found = solve_problem(
                    self.store, problem, discretisation=common, allow_untrusted=True
                ).discretisation
                common = found and {**(common or found), "level": found["level"]}
        return replace(self, discretisation=common)

    def _solve_case(self, values: list[float], solver: "_WarmStartSolver") -> CaseOutcome:
        solver.iteration_count, solver.seconds, solver.discretisation = 0, 0.0, self.discretisation
        critical_value = {}
        try:
            if self.search is None:
                solver.solve_next(self.build_problem(values))
            else:
                value = self.search.find_root(
                    lambda trial: solver.compute_eigenvalue(self.build_problem([*values, trial]))
                )
                critical_value = {self.search.parameter.label: value}
        except DamagedArchiveError:
            raise
        except XsArchiveError as error:
            return {
                "status": "failed",
                "message": str(error),
                "is_input_error": isinstance(error, InputError),
            }
        result = solver.latest_result
        assert result is not None
        statistics = {
            "iterations": solver.iteration_count,
            "seconds": solver.seconds,
            "error_estimate": result.error_estimate,
        }
        if not result.trusted:
            return statistics | {
                "status": "untrusted",
                "message": "; ".join(result.doubts),
                "untrusted_k": result.k,
            }
        solution = {"k": result.k, "region_flux": result.region_flux, "leakage": result.balance["leakage"]}
        if self.derive is not None:
            problem = self.build_problem([*values, *critical_value.values()])
            solution["derived"] = self.derive(self.store, problem, result)
        return statistics | critical_value | solution | {"status": "ok"}


class _WarmStartSolver:
    """Solves a sequence of problems, starting each from the flux of the previous one."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.latest_result: Result | None = None
        self.discretisation: Mapping[str, Any] | None = None
        self.iteration_count, self.seconds = 0, 0.0

    def solve_next(self, problem: Problem) -> Result:
        solve = partial(
            solve_problem, self.store, problem, discretisation=self.discretisation, allow_untrusted=True
        )
        try:
            result = solve(start=self.latest_result)
        except ConvergenceError:
            if self.latest_result is None:
                raise
            # Retry from the default initial flux, since the warm start may have caused the failure.
            result = solve()
        self.latest_result, self.discretisation = result, result.discretisation
        self.iteration_count += result.iterations
        self.seconds += result.seconds
        return result

    def compute_eigenvalue(self, problem: Problem) -> float:
        k = self.solve_next(problem).k
        assert k is not None
        return k
