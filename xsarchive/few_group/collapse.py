"""The `collapse` command: solving the cases, and writing their few-group constants."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from xsarchive.api.exporting import check_scatter_format, export, get_output_kind, resolve_format
from xsarchive.few_group.case import CaseCollapser, CollapsedCase
from xsarchive.few_group.groups import find_coarse_groups
from xsarchive.few_group.result import CollapseResult
from xsarchive.few_group.tables import StatePoints, build_library, find_state_points
from xsarchive.inputs import (
    ProblemLike,
    SourceLike,
    as_problem,
    as_source,
    as_store,
    ensure_list,
    list_input_files,
)
from xsarchive.parallel import check_worker_options, open_workers
from xsarchive.provenance import build_provenance
from xsarchive.studies.plan import CasesLike, StudyPlan, plan_study
from xsarchive_formats.archive.reader import NEURAL_MODELS
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.container.sections import ARCHIVE_KIND
from xsarchive_formats.data.axes import format_state
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.data.record import Origin, summarise_notes
from xsarchive_formats.errors import InputError, ResultError
from xsarchive_formats.support.atomic_write import PathLike, reserve_output
from xsarchive_formats.support.formatting import Progress, format_names
from xsarchive_formats.support.validation import check_count
from xsarchive_formats.writers.common import SPLIT_FISSION_EXTRAS
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.solver import solve_problem

_logger = logging.getLogger("xsarchive")

ARCHIVE_FORMAT = "djx"


def collapse(
    source: SourceLike,
    problem: ProblemLike,
    output: PathLike,
    edges: float | Sequence[float] = (),
    *,
    group_counts: Sequence[int] = (),
    materials: Sequence[str] = (),
    homogenise: bool = False,
    name: str | None = None,
    by_entry: bool = False,
    format: str | None = None,
    legendre_order: int | None = None,
    single_spectrum: bool = False,
    scatter_format: str = "legendre",
    vary: Mapping[str, str | ArrayLike] | None = None,
    cases: CasesLike | None = None,
    critical: tuple[str, float, float] | None = None,
    target_k: float | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **reader_options: Any,
) -> CollapseResult:
    """Solve `problem`, and write flux-weighted few-group constants: by default, an entry for each material.

    Parameters
    ----------
    source : path, Library, Archive or Store
        The fine-group cross sections: a library, or a lossless or bounded archive.
    problem : path, Problem or dict
        The problem whose flux and self-shielding weight the constants.
    output : path
        A `.djx` file, which is lossless, or any output of `export`.
    edges : float or sequence of float
        The energies between the coarse groups, in eV. Each moves to the source's edge that is nearest in
        lethargy, with a note.
    group_counts : sequence of int
        Instead of `edges`: the number of fine groups in each coarse group, fastest first.
    materials : sequence of str
        The materials to collapse. The default is all those of the geometry.
    homogenise : bool
        Write one entry for all `materials`, weighted by flux and volume.
    name : str, optional
        The name of that entry (default "homogenised").
    by_entry : bool
        Write the source's own entries, in their own units, weighted by flux and density.
    format : str, optional
        "djx", or a format of `export`. The default is inferred from the suffix of `output`.
    legendre_order : int, optional
        Highest Legendre moment to write. The default is all moments, whatever the order of the solve.
    single_spectrum : bool
        Write fission as a vector and one flux-weighted spectrum, as is always done for ISOTXS.
    scatter_format : {"legendre", "tabular"}
        As in `export`.
    vary, cases, critical, target_k, jobs, scheduler
        As in `sweep`. The cases must fill a grid, whose parameters become the axes of a state table.
    overwrite : bool
        Replace an existing file that xsarchive did not write. An input is never replaced.
    progress : callable, optional
        Called as `progress(stage, done, total)`.
    **reader_options
        Reader options of `read_library`. They apply only to library files.

    Returns
    -------
    CollapseResult
        The constants, their weights, and k in the fine and in the coarse groups.

    Raises
    ------
    ResultError
        If a case has no usable result. Nothing is then written.
    """
    format = _resolve_output_format(output, format, scatter_format)
    kind = ARCHIVE_KIND if format == ARCHIVE_FORMAT else get_output_kind(output, format)
    check_worker_options(jobs, scheduler)
    if legendre_order is not None:
        check_count("legendre_order", legendre_order, minimum=0)
    with reserve_output(output, kind, list_input_files(source, problem, cases), overwrite):
        base_problem, store = as_problem(problem), as_store(source, **reader_options)
        if store.model in NEURAL_MODELS:
            raise InputError(
                f"an archive of model {store.model} has no matrices to collapse: "
                "use its library, or a bounded archive"
            )
        groups = find_coarse_groups(store.groups, store.edges, ensure_list(edges), ensure_list(group_counts))
        collapser = CaseCollapser(
            groups,
            _select_materials(base_problem, ensure_list(materials)),
            _resolve_homogenised_name(homogenise, name, by_entry),
            by_entry,
            legendre_order,
        )
        is_single_entry_file = format in ("opensn", "onnx") and kind is not None
        if is_single_entry_file and (entry_count := collapser.count_entries(base_problem)) > 1:
            raise InputError(
                f"{output} holds one entry, not {entry_count}: give --homogenise or --materials, "
                "or --format and a directory name with no suffix"
            )
        provenance = build_provenance(store, problem)
        if vary or critical or cases is not None or target_k is not None:
            plan = plan_study(as_source(store), base_problem, vary, cases, critical, target_k)
            provenance |= plan.provenance
            grid = find_state_points(plan.design, plan.batch_solver.parameters)
            if len(grid.points) > 1 and (format == "onnx" or is_single_entry_file):
                raise InputError(f"{output} cannot hold the {len(grid.points)} states of the study")
            collapsed = _collapse_study(plan, collapser, jobs, scheduler, progress)
        else:
            grid = StatePoints()
            collapsed = [
                collapser(store, base_problem, solve_problem(store, base_problem, progress=progress))
            ]

        origins = [
            Origin(_get_file_name(source), store.model, provenance["source_sha256"]),
            Origin(_get_file_name(problem), "problem", provenance["problem_sha256"]),
        ]
        if "cases_sha256" in provenance:
            origins.append(Origin(_get_file_name(cases), "cases", provenance["cases_sha256"]))
        library = build_library(
            store, collapser, collapsed, grid, origins, single_spectrum or format == "isotxs"
        )
        notes = summarise_notes({name: info.record for name, info in library.entries.items()})
        if format == ARCHIVE_FORMAT:
            write_archive(output, library, provenance={"collapse": provenance}, progress=progress)
        else:
            if single_spectrum and format == "openmc":  # as its random ray solver requires
                library = _combine_delayed_fission(library)
                notes.append("any delayed fission is written combined with prompt fission")
            notes += export(
                library, output, format, scatter_format=scatter_format, overwrite=overwrite, progress=progress
            ).notes

    return CollapseResult(
        Path(output),
        format,
        library,
        grid.axes,
        {
            name: grid.arrange_values([case.entries[name].flux for case in collapsed])
            for name in library.entries
        },
        grid.arrange_values([case.k for case in collapsed]),
        grid.arrange_values([case.few_group_k for case in collapsed]),
        grid.arrange_values([case.critical_value for case in collapsed]) if critical else None,
        list(dict.fromkeys(notes)),
        provenance,
    )


def _resolve_output_format(output: PathLike, requested: str | None, scatter_format: str) -> str:
    is_archive_name = Path(output).suffix.lower() == f".{ARCHIVE_FORMAT}"
    is_archive = is_archive_name if requested is None else str(requested).lower() == ARCHIVE_FORMAT
    if is_archive and not is_archive_name:
        raise InputError(f"the name {Path(output).name} does not match format djx: use the suffix .djx")
    format = ARCHIVE_FORMAT if is_archive else resolve_format(output, requested)
    check_scatter_format(format, scatter_format)
    return format


def _select_materials(problem: Problem, requested: Sequence[str]) -> list[str]:
    available = list(problem.geometry.materials)
    if unknown := [name for name in requested if name not in available]:
        raise InputError(f"the geometry has no material {unknown[0]!r}; it has {format_names(available, 60)}")
    return list(requested) or available


def _resolve_homogenised_name(homogenise: bool, name: str | None, by_entry: bool) -> str | None:
    if homogenise and by_entry:
        raise InputError("give --homogenise or --by-entry, not both")
    if name is not None and not homogenise:
        raise InputError("--name applies only with --homogenise")
    return (name or "homogenised") if homogenise else None


def _get_file_name(argument: object) -> str:
    return Path(argument).name if isinstance(argument, str | os.PathLike) else "(in memory)"


def _collapse_study(
    plan: StudyPlan,
    collapser: CaseCollapser,
    jobs: int | None,
    scheduler: str | None,
    progress: Progress | None,
) -> list[CollapsedCase]:
    """Solve and collapse every case of `plan`, batch by batch. Raise an error at the first that fails."""
    design, search = plan.design, plan.batch_solver.search
    batches = list(map(design.get_cases, design.iterate_batches()))
    names, case_count = [parameter.name for parameter in plan.batch_solver.parameters], sum(map(len, batches))
    _logger.info("Collapsing %d cases in %d batches", case_count, len(batches))
    batch_solver = replace(plan.batch_solver.with_common_discretisation(design.values), derive=collapser)
    collapsed = []
    with open_workers(jobs, scheduler) as mapper:
        for batch, outcomes in zip(batches, mapper(batch_solver, batches), strict=True):
            for values, outcome in zip(batch, outcomes, strict=True):
                label = format_state(dict(zip(names, values, strict=True))) or "of the problem"
                if outcome["status"] != "ok":
                    error_type = InputError if outcome.get("is_input_error") else ResultError
                    raise error_type(f"the case {label} has no usable result: {outcome['message']}")
                case = outcome["derived"]
                if search is not None:
                    case = case._replace(critical_value=outcome[search.parameter.label])
                collapsed.append(case)
            if progress is not None:
                progress("collapsing", len(collapsed), case_count)
    return collapsed


def _combine_delayed_fission(library: Library) -> Library:
    """Return `library` without the extras that split fission into prompt and delayed parts."""

    def read_state(name: str, state: int) -> CrossSections:
        data = library.read(name, state)
        return replace(data, extras={k: v for k, v in data.extras.items() if k not in SPLIT_FISSION_EXTRAS})

    return library.with_entries(
        Entry(info, partial(read_state, name)) for name, info in library.entries.items()
    )
