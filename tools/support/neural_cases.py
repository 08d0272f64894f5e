"""Problems, references and cached archives shared by the scripts that study neural archives."""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

import xsarchive
from tools.support.benchmarking import SHARED_DATA_DIRECTORY, read_reference_problem
from xsarchive_formats.errors import ConvergenceError
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.result import Result
from xsarchive_training.neural.validation import compute_absolute_errors

MODELS = {"pu-618": "ae-djinn", "uh3-87": "djinn", "lwr-361": "ae-djinn"}
ERROR_NAMES = ("k_pcm", "scatter_rate", "fission_production", "group_flux")


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with `description` and the options --data and --work."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, default=SHARED_DATA_DIRECTORY, help="the directory of libraries and problems"
    )
    parser.add_argument(
        "--work", type=Path, required=True, help="datasets and archives are kept here, and reused"
    )
    return parser


def get_library_path(data_directory: Path, name: str) -> Path:
    """Return the path of the OpenMC library `name` in `data_directory`."""
    return data_directory / "libraries" / f"{name}.h5"


def load_problem_set(data_directory: Path, name: str, subset: str) -> dict[str, Problem]:
    """Return the problems of library `name` in `subset` ("train" or "validate"), by file stem."""
    return {
        path.stem: read_reference_problem(path)
        for path in sorted((data_directory / "problems" / name / subset).glob("*.toml"))
    }


def load_validation_set(data_directory: Path, name: str) -> dict[str, tuple[Problem, Result]]:
    """Return each validation problem of library `name`, with the result fields in its reference file."""
    cases = {}
    for stem, problem in load_problem_set(data_directory, name, "validate").items():
        stored = json.loads((data_directory / "problems" / name / "validate" / f"{stem}.json").read_text())
        arrays = {key: np.array(stored[key]) for key in ("region_flux", "scatter_rate", "fission_production")}
        cases[stem] = problem, cast(Result, SimpleNamespace(k=stored["k"], **arrays))
    return cases


def ensure_trained_archive(
    library: Path,
    problems: Sequence[Problem],
    dataset: Path,
    archive: Path,
    collect_options: dict[str, Any],
    **settings: Any,
) -> float | None:
    """Create `archive` if it does not exist, and first `dataset` if that does not exist.

    Parameters
    ----------
    library : Path
        Library file.
    problems : Sequence[Problem]
        Training problems.
    dataset, archive : Path
        Output paths.
    collect_options : dict[str, Any]
        Keyword arguments of `xsarchive.collect`.
    **settings : Any
        Keyword arguments of `xsarchive.train`.

    Returns
    -------
    float | None
        CPU seconds if both were created, otherwise None.
    """
    archive.parent.mkdir(parents=True, exist_ok=True)
    is_fresh, start_time = not (dataset.exists() or archive.exists()), time.process_time()
    if not archive.exists():
        if not dataset.exists():
            xsarchive.collect(library, problems, dataset, jobs=1, **collect_options)
        xsarchive.train(dataset, archive, **settings)
    return time.process_time() - start_time if is_fresh else None


def try_solve(store: Store, problem: Problem, max_iterations: int = 1000) -> Result | None:
    """Return the result, even if untrusted, or None if `max_iterations` is reached."""
    limited_problem = replace(problem, solver=replace(problem.solver, max_iterations=max_iterations))
    try:
        return xsarchive.solve(store, limited_problem, allow_untrusted=True)
    except ConvergenceError:
        return None


def compute_max_errors(cases: Sequence[tuple[Result | None, Result]]) -> dict[str, Any]:
    """Return the maximum of each error, and case counts, over pairs of a result and its reference."""
    solved = [(result, reference) for result, reference in cases if result]
    case_errors = [compute_absolute_errors(result, reference) for result, reference in solved]
    max_errors = {
        name: max((case[name] or 0.0 for case in case_errors), default=np.nan) for name in ERROR_NAMES
    }
    counts = {
        "cases": len(cases),
        "converged": len(solved),
        "trusted": sum(result.trusted for result, _ in solved),
    }
    return max_errors | counts


def format_error_cells(max_errors: dict[str, Any]) -> list[str]:
    """Format the result of `compute_max_errors` as the table cells under ERROR_HEADER."""
    percentages = [f"{100 * max_errors[name]:.3g}%" for name in ERROR_NAMES[1:]]
    return [
        f"{max_errors['k_pcm']:.1f}",
        *percentages,
        "{trusted}/{converged}/{cases}".format_map(max_errors),
    ]


ERROR_HEADER = ["k, pcm", "scatter rate", "fission production", "group flux", "trusted/converged/all"]
