"""Running a study: mapping its cases over workers and writing the results."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from xsarchive.inputs import (
    ProblemLike,
    SourceLike,
    as_problem,
    as_source,
    get_reader_notes,
    list_input_files,
)
from xsarchive.parallel import open_workers
from xsarchive.provenance import build_provenance
from xsarchive.studies.plan import CasesLike, plan_study
from xsarchive.studies.results import SweepResults, make_summary_kind
from xsarchive.studies.writer import StudySchema, StudyWriter
from xsarchive_formats.archive.portable import (
    compute_fingerprint,
)
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike, check_output, reserve_output
from xsarchive_formats.support.dependencies import import_optional
from xsarchive_formats.support.formatting import Progress

_logger = logging.getLogger("xsarchive")


def sweep(
    source: SourceLike,
    problem: ProblemLike,
    output: PathLike,
    vary: Mapping[str, str | ArrayLike] | None = None,
    *,
    cases: CasesLike | None = None,
    samples: int | None = None,
    seed: int | None = None,
    critical: tuple[str, float, float] | None = None,
    target_k: float | None = None,
    csv: PathLike | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **reader_options: Any,
) -> SweepResults:
    """Solve `problem` on a grid, a table or a sample of parameter values, into Zarr and a CSV file.

    Failed and untrusted cases are recorded with that status. Repeating the call resumes an interrupted study.

    Parameters
    ----------
    source : path, Library, Archive or Store
        The cross sections: an archive or library file, or an open one.
    problem : path, Problem or dict
        The problem: a TOML file, a `Problem`, or a dict with the keys of a problem file.
    output : path
        The Zarr directory to write or to resume.
    vary : dict, optional
        Maps names such as "fuel.width" to lists of values, or to text such as "1:2:11" and "1:2". Lengths are
        in cm, temperatures in K and densities in atoms/barn-cm. Names joined by "=" take the same value.
    cases : path or dict, optional
        A CSV file with a column for each parameter and a row for each case, or its columns by name. Each row
        is combined with every point of `vary`.
    samples : int, optional
        Solve a Latin hypercube sample of this many cases instead of the grid.
    seed : int, optional
        Random seed of the sample (default 0).
    critical : tuple of (str, float, float), optional
        A parameter to search, and two values of it that bracket `target_k` in every case.
    target_k : float, optional
        The eigenvalue to search for (default 1).
    csv : path, optional
        The CSV file. The default is `output` with the suffix `.csv`.
    overwrite : bool
        Replace an existing CSV file that is not this study's summary. An input is never replaced.
    jobs : int, optional
        Number of local worker processes. The default is one per core.
    scheduler : str, optional
        Address of a Dask scheduler whose workers replace the local processes.
    progress : callable, optional
        Called as `progress(stage, done, total)`.
    **reader_options
        Reader options of `read_library`, such as `select`, `rename` and `sigma_zero` (barns). They apply only
        to library files.

    Returns
    -------
    SweepResults
        The study's arrays.
    """
    import_optional("zarr", "sweep")
    csv_path = _validate_outputs(output, csv, list_input_files(source, problem, cases))
    base_problem, opened_source = as_problem(problem), as_source(source, **reader_options)
    plan = plan_study(opened_source, base_problem, vary, cases, critical, target_k, samples, seed)
    design, batch_solver = plan.design, plan.batch_solver
    parameters, search = batch_solver.parameters, batch_solver.search
    description = {
        "source_model": opened_source.model,
        "source_sha256": compute_fingerprint(batch_solver.source),
        "problem": base_problem.to_stored_dict(),
        "fixed_source": plan.is_fixed_source,
        "samples": design.shape[0] if design.is_list else None,
        "seed": None if samples is None else int(seed or 0),
        "search": search and {"low": search.low, "high": search.high, "target_k": search.target_k},
    }
    axes = [
        (parameter.name, values.tolist()) for parameter, values in zip(parameters, design.values, strict=True)
    ]
    fingerprint_json = json.dumps([description, axes, search and search.parameter.name, design.chunk])
    description |= {
        "csv": csv_path.name,
        "fingerprint": hashlib.sha256(fingerprint_json.encode()).hexdigest(),
        "notes": get_reader_notes(opened_source),
        "provenance": build_provenance(opened_source, problem) | plan.provenance,
    }
    schema = StudySchema(
        design,
        parameters,
        search.parameter if search else None,
        plan.region_names,
        opened_source.groups,
        opened_source.edges,
    )

    with (
        reserve_output(output),
        reserve_output(csv_path, make_summary_kind(output), overwrite=overwrite),
        open_workers(jobs, scheduler) as mapper,
    ):
        writer = StudyWriter(output, schema, description)
        batches = [batch for batch in design.iterate_batches() if writer.pending[batch].any()]
        done = writer.pending.size - int(writer.pending.sum())
        _logger.info(
            "Sweeping %d cases: %d already complete, %d batches to solve",
            writer.pending.size,
            done,
            len(batches),
        )
        progress = progress or (lambda stage, done, total: None)
        progress("sweeping", done, writer.pending.size)
        if batches:
            batch_solver = batch_solver.with_common_discretisation(design.values)
        for batch, outcomes in zip(
            batches, mapper(batch_solver, map(design.get_cases, batches)), strict=True
        ):
            writer.write_batch(batch, outcomes)
            done += int(writer.pending[batch].sum())
            statuses = Counter(outcome["status"] for outcome in outcomes)
            _logger.debug(
                "Completed %d of %d cases; this batch: %s", done, writer.pending.size, dict(statuses)
            )
            progress("sweeping", done, writer.pending.size)
        results = SweepResults(output)
        _logger.info("Writing %s", csv_path)
        results.write_csv(csv_path, overwrite=True)  # its reservation has checked it
    return results


def get_default_csv_path(output: PathLike) -> Path:
    """Return the default path of the CSV file: RESULTS.csv for the `output` RESULTS.zarr."""
    directory = Path(output) if Path(output).name not in ("", "..") else Path(output).resolve()
    return directory.with_name(directory.name.removesuffix(".zarr") + ".csv")


def _validate_outputs(output: PathLike, csv: PathLike | None, inputs: list[Any]) -> Path:
    check_output(output, inputs, is_directory=True)
    csv_path = get_default_csv_path(output) if csv is None else Path(csv)
    check_output(csv_path, inputs)
    if csv_path.resolve().is_relative_to(Path(output).resolve()):
        raise InputError(f"the CSV file {csv_path} must lie outside the Zarr directory {output}")
    return csv_path
