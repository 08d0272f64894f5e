"""Validation of a neural archive against the full matrices, on data excluded from training."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from xsarchive_formats.codecs.neural.network import NetworkModel
from xsarchive_formats.errors import InputError, ResultError
from xsarchive_formats.support.formatting import Progress
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.operators.network import Network
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.comparison import compare_results
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.solver import solve_problem
from xsarchive_training.datasets.reader import Dataset
from xsarchive_training.neural.tasks import TrainingTask
from xsarchive_training.neural.transforms import compute_band_sums

_LOGGER = logging.getLogger("xsarchive")

_SAMPLE_COUNT = 1024
_TOLERANCE = 1e-6  # a tenth of a pcm
_ITERATION_LIMIT_FACTOR = 50  # iteration limit, as a multiple of the reference solve's count
_ERROR_NAMES = ("k_pcm", "scatter_rate", "fission_production", "group_flux")


def compute_absolute_errors(result: Result, reference: Result) -> dict[str, float | None]:
    """Compute the magnitude of each difference that `compare_results` reports.

    Parameters
    ----------
    result, reference : Result
        Solutions of the same problem.

    Returns
    -------
    dict[str, float | None]
        The error of k in pcm, and relative errors of rates and fluxes; None where undefined.
    """
    return {
        name: value and abs(value) for name, value in compare_results(result, reference)._asdict().items()
    }


def compute_misplaced_fraction(model: NetworkModel, task: TrainingTask) -> float:
    """Compute the mean of sum(abs(predicted - exact)) / (2 sum(exact)) for the learned source.

    Parameters
    ----------
    model : NetworkModel
        Trained model.
    task : TrainingTask
        Provides the validation samples.

    Returns
    -------
    float
        Fraction of the learned source that is assigned to an incorrect group.
    """
    examples = task.draw_examples(_SAMPLE_COUNT, np.random.default_rng(0), validation=True)
    sources = examples.sources.astype(np.float64)
    predicted = Network(model).predict_shapes(examples.flux, examples.labels) * compute_band_sums(
        sources, model.bands
    )
    return float((np.abs(predicted - sources).sum(axis=1) / (2 * sources.sum(axis=1) + 1e-300)).mean())


class ArchiveValidator:
    """Validates archives on a dataset's validation problems, whose references are solved only once."""

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        self._dataset, self._progress = dataset, progress

    @cached_property
    def _references(self) -> Sequence[tuple[Problem, Result]]:
        store, problems, solved = Store(self._dataset.archive), self._dataset.validation_problems, []
        for completed_count, problem in enumerate(problems, 1):
            # A variation may have no solution, such as a fixed source in a supercritical system.
            with contextlib.suppress(InputError, ResultError):
                solved.append((problem, solve_problem(store, problem)))
            self._progress("solving validation problems", completed_count, len(problems))
        return solved

    def measure_errors(self, store: Store) -> dict[str, Any]:
        """Return problem counts, and the maximum of each error for `store` (None where undefined)."""
        _LOGGER.info("validating the archive on %d problems", len(self._references))
        case_errors, trusted_count, unestimated_pcm = [], 0, 0.0
        for completed_count, (problem, reference) in enumerate(self._references, 1):
            settings = replace(
                problem.solver,
                tolerance=_TOLERANCE,
                max_iterations=_ITERATION_LIMIT_FACTOR * reference.iterations,
            )
            with contextlib.suppress(ResultError):
                result = solve_problem(
                    store,
                    replace(problem, solver=settings),
                    discretisation=reference.discretisation,
                    estimate_error=False,
                    allow_untrusted=True,
                )
                case_errors.append(compute_absolute_errors(result, reference))
                trusted_count += result.trusted
                shortfall = (case_errors[-1]["k_pcm"] or 0.0) - (result.error_estimate or 0.0)
                unestimated_pcm = max(unestimated_pcm, shortfall)
            self._progress("validating", completed_count, len(self._references))
        max_errors = {
            name: max((v for case in case_errors if (v := case[name]) is not None), default=None)
            for name in _ERROR_NAMES
        }
        max_errors["unestimated_k_pcm"] = unestimated_pcm
        counts = {"problems": len(self._references), "converged": len(case_errors), "trusted": trusted_count}
        return counts | {
            name: None if value is None else round_significant(value) for name, value in max_errors.items()
        }


def round_significant(value: float) -> float:
    """Round `value` to three significant digits."""
    return float(f"{value:.3g}")


def describe_accuracy_failure(validation: dict[str, Any], accuracy: float | None) -> str | None:
    """Describe why an archive does not meet `accuracy`.

    Parameters
    ----------
    validation : dict[str, Any]
        Result of `ArchiveValidator.measure_errors`.
    accuracy : float | None
        Maximum error of k in pcm, or None for no requirement.

    Returns
    -------
    str | None
        The reason, or None if the requirement is met.
    """
    problem_count, error = validation["problems"], validation["k_pcm"]
    if accuracy is None:
        return None
    if validation["converged"] < problem_count:
        unconverged_count = problem_count - validation["converged"]
        return f"{unconverged_count} of {problem_count} validation problems did not converge"
    if error is not None and not error <= accuracy:
        return f"the validation error of k is {error:g} pcm, above the accuracy of {accuracy:g} pcm"
    if error is None and validation["trusted"] < problem_count:
        return f"only {validation['trusted']} of {problem_count} fixed-source validation problems are trusted"
    return None
