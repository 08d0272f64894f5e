"""The built-in libraries, the paper's problems on them, and reference solutions. See data/README.md."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike, open_atomic_directory

DATA_DIRECTORY = Path(__file__).parent / "data"
LIBRARIES = ("uh3-87", "pu-618")


class ReferenceSolution(NamedTuple):
    """An independent direct solver's solution of the same discrete equations."""

    k: float
    region_flux: np.ndarray  # [region, group]


def library(name: str) -> Path:
    """Return the path of the lossless archive `name`, which is "uh3-87" or "pu-618"."""
    if name not in LIBRARIES:
        raise InputError(f"no built-in library is named {name!r}; there are {', '.join(LIBRARIES)}")
    return DATA_DIRECTORY / f"{name}.djx"


def problem_names(prefix: str = "") -> list[str]:
    """Return the problem names that start with `prefix`, such as "uh3-87/train"."""
    return [name for name in _read_reference_eigenvalues() if name.startswith(prefix)]


def problem(name: str) -> Path:
    """Return the path of the problem file `name`, such as "uh3-87/train/e15"."""
    return DATA_DIRECTORY / f"{_validate_problem_name(name)}.toml"


def reference(name: str) -> ReferenceSolution:
    """Return the reference solution of a built-in problem.

    Parameters
    ----------
    name : str
        One of `problem_names()`.

    Returns
    -------
    ReferenceSolution
        `k`, and `region_flux` of shape (regions, groups).
    """
    with np.load(DATA_DIRECTORY / "reference-region-flux.npz") as fluxes:
        return ReferenceSolution(
            _read_reference_eigenvalues()[_validate_problem_name(name)], fluxes[name].astype(np.float64)
        )


def copy(folder: PathLike) -> None:
    """Copy the libraries, problems and reference solutions to a directory.

    Parameters
    ----------
    folder : path
        The output directory, which must be new or empty.
    """
    with open_atomic_directory(folder) as temporary_directory:
        # copyfile omits permissions, so copies from a read-only installation are writable.
        for file in filter(Path.is_file, DATA_DIRECTORY.rglob("*")):
            target = temporary_directory / file.relative_to(DATA_DIRECTORY)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def _read_reference_eigenvalues() -> dict[str, float]:
    return json.loads((DATA_DIRECTORY / "reference-k.json").read_text())


def _validate_problem_name(name: str) -> str:
    if name not in _read_reference_eigenvalues():
        raise InputError(
            f"no built-in problem is named {name!r}; there are {', '.join(_read_reference_eigenvalues())}"
        )
    return name
