"""Planning a study: its parameters, its cases, and the function that solves a batch of them."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from xsarchive.studies.case_table import read_case_table
from xsarchive.studies.critical import CriticalitySearch
from xsarchive.studies.design import StudyDesign, ValueRange, parse_values
from xsarchive.studies.parameters import Parameter, find_parameters, resolve_parameter
from xsarchive.studies.runner import BatchSolver
from xsarchive_formats.archive.portable import make_portable_archive, make_portable_library
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.data.library import Library
from xsarchive_formats.errors import DamagedArchiveError, InputError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.validation import check_number
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.mesh.assignment import assign_materials, mix_materials, resolve_legendre_order
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.transport.diamond import build_result_mesh

CasesLike: TypeAlias = PathLike | Mapping[str, ArrayLike]

_SEARCH_TOLERANCE = 1e-6  # 0.1 pcm


@dataclass(frozen=True)
class StudyPlan:
    """The validated cases of a study, and what its cases have in common."""

    design: StudyDesign
    batch_solver: BatchSolver
    region_names: list[str]
    is_fixed_source: bool
    provenance: dict[str, str]  # "cases_sha256", if the cases were read from a file


def plan_study(
    source: Library | Archive,
    base_problem: Problem,
    vary: Mapping[str, str | ArrayLike] | None,
    cases: CasesLike | None,
    critical: tuple[str, float, float] | None,
    target_k: float | None,
    samples: int | None = None,
    seed: int | None = None,
) -> StudyPlan:
    """Resolve and validate the arguments of `sweep` that have the same names, without solving a case."""
    vary = dict(vary or {})
    if not (vary or critical or cases is not None):
        raise InputError("a sweep needs something to vary, or a parameter to search for criticality")
    resolve_legendre_order(Store(source), base_problem)  # rejects unknown entries
    table = _load_case_table(cases, base_problem, source)
    all_parameters = find_parameters(
        [*table, *vary, *([critical[0]] if critical else [])], base_problem, source.entries
    )
    parameters = all_parameters[: len(table) + len(vary)]
    search = _build_search(all_parameters[-1] if critical else None, critical, target_k, base_problem)
    design = _build_design(parameters, list(table.values()), list(vary.values()), samples, seed)
    batch_solver = BatchSolver(
        _make_portable_source(source, base_problem, all_parameters),
        base_problem.to_dict(),
        parameters,
        search,
    )
    region_names, is_fixed_source = _inspect_first_valid_case(batch_solver, design)
    if search and is_fixed_source:
        raise InputError("a problem with sources has no k to search for; remove its sources")
    provenance = {}
    if isinstance(cases, str | os.PathLike):
        provenance["cases_sha256"] = hashlib.sha256(Path(cases).read_bytes()).hexdigest()
    return StudyPlan(design, batch_solver, region_names, is_fixed_source, provenance)


def _load_case_table(
    cases: CasesLike | None, base_problem: Problem, source: Library | Archive
) -> dict[str, np.ndarray]:
    if cases is None:
        return {}
    if isinstance(cases, str | os.PathLike):
        resolve = partial(resolve_parameter, problem=base_problem, entries=source.entries)
        return read_case_table(cases, cache(resolve))
    expected = "cases must be a CSV file, or map names to lists of numbers of one length"
    try:
        table = {str(name): np.asarray(values, np.float64) for name, values in cases.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{expected}: {error}") from error
    shapes = [column.shape for column in table.values()]
    if len(set(shapes)) != 1 or len(shapes[0]) != 1 or shapes[0] == (0,):
        raise InputError(f"{expected}, not of shapes {shapes}")
    return table


def _build_search(
    parameter: Parameter | None,
    critical: tuple[str, float, float] | None,
    target_k: float | None,
    base_problem: Problem,
) -> CriticalitySearch | None:
    if parameter is None or critical is None:
        if target_k is not None:
            raise InputError("a target k applies only to a criticality search")
        return None
    _, low, high = critical
    for value in (low, high):
        parameter.check_value(value)
    target = 1.0 if target_k is None else target_k
    check_number("the target k", target, positive=True)
    # The search cannot be more accurate in k than the solver.
    tolerance = max(_SEARCH_TOLERANCE, 2 * base_problem.solver.tolerance)
    return CriticalitySearch(parameter, float(low), float(high), float(target), tolerance)


def _build_design(
    parameters: list[Parameter],
    columns: list[np.ndarray],
    specifications: list[Any],
    samples: int | None,
    seed: int | None,
) -> StudyDesign:
    """Combine the table `columns` of the first parameters with the `specifications` of the others."""
    if columns and samples is not None:
        raise InputError("give a table of cases or a number of samples, not both")
    choices: list[np.ndarray | ValueRange] = list(columns)
    choices += [
        parse_values(parameter.name, values)
        for parameter, values in zip(parameters[len(columns) :], specifications, strict=True)
    ]
    axes = []
    for parameter, choice in zip(parameters, choices, strict=True):
        for value in choice[:2] if isinstance(choice, ValueRange) else (choice.min(), choice.max()):
            parameter.check_value(float(value))
        if not isinstance(choice, ValueRange):
            axes.append(choice)
        elif samples is None:
            raise InputError(f"{parameter.name}: give a grid as LOW:HIGH:COUNT, or a number of samples")
    if samples is None:
        if seed is not None:
            raise InputError("a seed applies only to a sample; give a number of samples")
        return (
            StudyDesign.from_table(columns, axes[len(columns) :]) if columns else StudyDesign.from_grid(axes)
        )
    if not choices:
        raise InputError("a sample needs something to vary")
    return StudyDesign.from_sample(choices, samples, seed or 0)


def _make_portable_source(
    source: Library | Archive, base_problem: Problem, parameters: list[Parameter]
) -> Library | Archive:
    if isinstance(source, Archive):
        return make_portable_archive(source)
    used_names: set[object] = {
        name
        for material in base_problem.geometry.materials
        for name in base_problem.get_mixture(material).composition
    }
    targets = (target for parameter in parameters for target in parameter.targets)
    used_names |= {key_path[-1] for target in targets for key_path in target.key_paths}
    return make_portable_library(source, [name for name in source.entries if name in used_names])


def _inspect_first_valid_case(batch_solver: BatchSolver, design: StudyDesign) -> tuple[list[str], bool]:
    """Return the region names of the first valid case, and whether it has fixed sources.

    If no case is valid, raise the `InputError` of the first.
    """
    search = batch_solver.search
    bracket_values = [[search.low], [search.high]] if search else [[]]
    first_error = None
    for values in (case for batch in design.iterate_batches() for case in design.get_cases(batch).tolist()):
        try:
            for bracket_value in bracket_values:
                problem = batch_solver.build_problem(values + bracket_value)
                materials = mix_materials(
                    batch_solver.store, problem, resolve_legendre_order(batch_solver.store, problem)
                )
            mesh = build_result_mesh(problem.geometry)
            assignment = assign_materials(mesh, problem, materials, batch_solver.store.groups)
            return list(mesh.region_names), assignment.composition_source is not None
        except DamagedArchiveError:
            raise
        except InputError as error:
            first_error = first_error or error
    assert first_error is not None
    raise first_error
