"""Options, archives and timing shared by the solver benchmarks."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import xsarchive

SHARED_DATA_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"


def read_reference_problem(path: Path) -> xsarchive.Problem:
    """Read a problem of problems/ with diamond difference, the scheme of its stored solution."""
    problem = xsarchive.Problem.from_file(path)
    return replace(problem, solver=replace(problem.solver, spatial_scheme="diamond"))


def copy_reference_problem(source: Path, target: Path) -> Path:
    """Copy a problem of problems/ to `target`, stating diamond difference, and return `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(source.read_text().replace("[solver]\n", '[solver]\nspatial_scheme = "diamond"\n'))
    return target


class BenchmarkWorkspace:
    """Adds --data and --work to `parser`, parses the options, and caches archives in the work directory."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--data", type=Path, default=SHARED_DATA_DIRECTORY, help="the directory of libraries and problems"
        )
        parser.add_argument("--work", type=Path, required=True, help="archives are kept here, and reused")
        self.options = parser.parse_args()
        self.options.work.mkdir(parents=True, exist_ok=True)

    def get_problem_path(self, name: str) -> Path:
        """Return the path of a diamond-difference copy of the problem `name`, such as "uh3-87/train/e15"."""
        relative_path = Path("problems", f"{name}.toml")
        return copy_reference_problem(self.options.data / relative_path, self.options.work / relative_path)

    def load_problem_dict(self, name: str, **solver: Any) -> dict[str, Any]:
        """Return the problem `name` as a dict, with its solver settings overridden by `solver`."""
        problem_dict = xsarchive.Problem.from_file(self.get_problem_path(name)).to_dict()
        problem_dict["solver"] |= solver
        return problem_dict

    def ensure_archive(self, name: str, model: str, order: int | None = 0) -> Path:
        """Return the path of an archive, and create the archive if it does not exist.

        Parameters
        ----------
        name : str
            Problem name, whose first component is the library.
        model : str
            Archive model. A neural model is trained on the library's train/ problems.
        order : int | None
            Highest Legendre moment, or None for all.
        """
        library = name.partition("/")[0]
        path = self.options.work / f"{library}-{model}-{order}.djx"
        if not path.exists():
            training_problems = sorted((self.options.data / "problems" / library / "train").glob("*.toml"))
            source = self.options.data / "libraries" / f"{library}.h5"
            xsarchive.convert(
                source,
                path,
                model=model,
                legendre_order=order,
                train_on=list(map(read_reference_problem, training_problems)) * ("djinn" in model),
            )
        return path


def measure_min_seconds(*calls: Callable[[], object], repeats: int = 5) -> list[float]:
    """Time the calls in alternation, so that background load affects them equally.

    Parameters
    ----------
    repeats : int
        Number of measurements of each.
    *calls : Callable[[], object]
        Functions to time.

    Returns
    -------
    list[float]
        Minimum wall time of each call, in seconds.
    """
    min_seconds = [float("inf")] * len(calls)
    for _ in range(repeats):
        for index, call in enumerate(calls):
            start_time = time.perf_counter()
            call()
            min_seconds[index] = min(min_seconds[index], time.perf_counter() - start_time)
    return min_seconds
