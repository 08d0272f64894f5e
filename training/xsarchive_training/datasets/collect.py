"""Collection of training fluxes by solving problems and seeded variations of them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.data.library import Library
from xsarchive_formats.errors import InputError, ResultError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.dependencies import import_optional
from xsarchive_formats.support.formatting import Progress
from xsarchive_formats.support.validation import check_count
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.solver import solve_problem
from xsarchive_training.datasets.variations import (
    NARROW_RANGE,
    WIDE_RANGE,
    add_random_source,
    scale_densities,
    vary_problem,
)
from xsarchive_training.datasets.writer import (
    SampleBlock,
    build_sample_block,
    check_materials,
    open_dataset_writer,
    serialise_library,
)

_LOGGER = logging.getLogger("xsarchive")

DEFAULT_VARIATION_COUNT = 120
DEFAULT_SAMPLE_COUNT = 40  # for each material of each solve
VALIDATION_PROBLEM_COUNT = 8

_MAX_VARIATION_COUNT = 1_000_000
_MAX_SAMPLE_COUNT = 100_000
_MAX_ATTEMPTS = 8  # a variation may have no fuel, or be a supercritical fixed-source problem
_DRIVEN_CASE_PERIOD = 4  # every fourth variation has a random fixed source
_TOLERANCE = 1e-5  # samples need not be converged: the source of any flux is computed exactly
_MAX_ITERATES = 8  # early iterates are sampled so that networks are accurate from a cold start


def collect_dataset(
    library: Library,
    problems: Sequence[Problem],
    path: PathLike,
    *,
    seed: int = 0,
    variations: int | None = None,
    samples: int = DEFAULT_SAMPLE_COUNT,
    legendre_order: int | None = None,
    mapper: Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]] = map,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write a flux dataset, or resume an interrupted one.

    Parameters
    ----------
    library : Library
        Cross sections. All entries are stored, so that the archive can keep those that the problems lack.
    problems : Sequence[Problem]
        Base problems.
    path : PathLike
        Output directory.
    seed : int
        Seed of the variations and of the cell selection.
    variations : int | None
        Number of additional, varied problems.
    samples : int
        Number of cells sampled in each material of each solve.
    legendre_order : int | None
        Highest moment stored; by default the highest that a problem uses.
    mapper : Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
        Equivalent of `map` that runs the solves, possibly in other processes.
    progress : Progress | None
        Called with (stage, completed count, total count).

    Returns
    -------
    dict[str, Any]
        Summary of the dataset.
    """
    import_optional("zarr", "train")
    variations = DEFAULT_VARIATION_COUNT if variations is None else variations
    check_count("seed", seed, minimum=0)
    check_count("variations", variations, minimum=0)
    check_count("samples", samples)
    limits.check_limit("variations", variations, _MAX_VARIATION_COUNT)
    limits.check_limit("samples", samples, _MAX_SAMPLE_COUNT)
    if not problems:
        raise InputError("a neural archive needs at least one training problem, but problems is empty")
    library_bytes = serialise_library(_select_required_moments(library, problems, legendre_order))
    order = max(info.order for info in Archive(library_bytes).entries.values())
    base_problems = [_limit_legendre_order(problem, order) for problem in problems]
    validation_problems = [
        vary_problem(
            base_problems[index * len(base_problems) // VALIDATION_PROBLEM_COUNT],
            base_problems,
            NARROW_RANGE,
            np.random.default_rng([seed, 1, index]),
        )
        for index in range(VALIDATION_PROBLEM_COUNT)
    ]
    case_count = len(base_problems) + variations
    recipe = {"seed": int(seed), "variations": int(variations), "samples": int(samples)}
    with open_dataset_writer(
        path, library_bytes, {"given": base_problems, "held_back": validation_problems}, recipe
    ) as writer:
        _LOGGER.info("collecting %d flux cases, of which %d are complete", case_count, writer.case_count)
        for blocks in mapper(
            _CaseSampler(library_bytes, base_problems, seed, samples), range(writer.case_count, case_count)
        ):
            writer.add_case(blocks)
            if progress:
                progress("collecting", writer.case_count, case_count)
    return writer.build_summary()


def _select_required_moments(library: Library, problems: Sequence[Problem], order: int | None) -> Library:
    store = Store(library)
    for problem in problems:
        check_materials(store, problem)
    mixtures = [problem.get_mixture(name) for problem in problems for name in problem.geometry.materials]
    if not any(mixture.composition for mixture in mixtures):
        raise InputError("every material of the problems is void")
    is_chosen = order is not None
    if order is None:
        orders = [problem.solver.legendre_order for problem in problems]
        order = max(limits.MAX_LEGENDRE_ORDER if requested is None else requested for requested in orders)
    check_count("legendre_order", order, minimum=0)
    return library.truncate_moments(order, is_chosen)


def _limit_legendre_order(problem: Problem, order: int) -> Problem:
    requested = problem.solver.legendre_order
    return replace(
        problem, solver=replace(problem.solver, legendre_order=requested and min(requested, order))
    )


@dataclass(frozen=True)
class _CaseSampler:
    """Computes the samples of a case, which depend only on the case index and the seed."""

    library: bytes
    base_problems: Sequence[Problem]
    seed: int
    sample_count: int

    @cached_property
    def store(self) -> Store:
        return Store(Archive(self.library))

    def __call__(self, case_index: int) -> list[SampleBlock]:
        rng = np.random.default_rng([self.seed, 0, case_index])
        problem = self.base_problems[case_index % len(self.base_problems)]
        if case_index < len(self.base_problems):
            return self._sample_problem(problem, rng)
        variation_range = NARROW_RANGE if rng.random() < 0.4 else WIDE_RANGE
        is_driven = (case_index - len(self.base_problems)) % _DRIVEN_CASE_PERIOD == _DRIVEN_CASE_PERIOD - 1
        for attempt in range(_MAX_ATTEMPTS):
            try:
                varied = vary_problem(problem, self.base_problems, variation_range, rng)
                if is_driven:  # each attempt leaks more, until the system is subcritical
                    varied = add_random_source(scale_densities(varied, 0.6**attempt), self.store.groups, rng)
                return self._sample_problem(varied, rng)
            except (InputError, ResultError):
                continue
        return []

    def _sample_problem(self, problem: Problem, rng: np.random.Generator) -> list[SampleBlock]:
        iterates: list[tuple[Mesh, np.ndarray, np.ndarray]] = []
        latest: list[tuple[Mesh, np.ndarray]] = []

        def record_iterate(mesh: Mesh, flux: np.ndarray) -> None:
            # The previous call was an iterate, as only the last call has the converged flux.
            if latest and len(iterates) < _MAX_ITERATES:
                iterate_mesh, iterate = latest[0]
                cells = rng.integers(len(iterate), size=1 + self.sample_count // 16)
                iterates.append((iterate_mesh, cells, iterate[cells]))
            latest[:] = [(mesh, flux)]

        # The networks see the solver's own unknowns, so those are sampled, not the cells of the result.
        settings = replace(problem.solver, tolerance=max(problem.solver.tolerance, _TOLERANCE))
        solve_problem(self.store, replace(problem, solver=settings), observe_unknowns=record_iterate)
        ((mesh, flux),) = latest
        blocks = []
        for name in problem.geometry.materials:
            has_material = _find_material_cells(mesh, name)
            if has_material.any():
                iterate_fluxes = [
                    values[_find_material_cells(iterate_mesh, name)[cells]]
                    for iterate_mesh, cells, values in iterates
                ]
                fluxes = np.concatenate(
                    [flux[_choose_cells(has_material, self.sample_count, rng)], *iterate_fluxes]
                )
                blocks.append(build_sample_block(self.store, problem.get_mixture(name), fluxes))
        return blocks


def _find_material_cells(mesh: Mesh, name: str) -> np.ndarray:
    """Return whether each cell of `mesh` holds some of the material `name`."""
    has_material = [composition.fractions.get(name, 0) > 0 for composition in mesh.compositions]
    return np.array(has_material)[mesh.cell_composition]


def _choose_cells(has_material: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Select cells of one material, weighted towards its interfaces, where the spectrum varies most."""
    cells = np.flatnonzero(has_material)
    interfaces = np.flatnonzero(np.diff(has_material, prepend=False, append=False)) - 0.5
    next_interface = np.searchsorted(interfaces, cells)
    inverse_distances = 1 / np.minimum(
        cells - interfaces[next_interface - 1], interfaces[next_interface] - cells
    )
    weights = inverse_distances / inverse_distances.sum() + 1 / len(cells)
    return np.sort(rng.choice(cells, min(count, len(cells)), replace=False, p=weights / weights.sum()))
