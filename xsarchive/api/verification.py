"""Verification of an archive: its integrity, its errors against its library, and its solutions."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from xsarchive.api.entry_errors import BAND_RATE_ROUNDING, measure_state_errors
from xsarchive.api.verification_report import EntryCheck, ProblemComparison, Verification, VerificationLimits
from xsarchive.inputs import (
    ProblemLike,
    SourceLike,
    as_archive,
    as_library,
    as_problem,
    as_store,
    ensure_list,
    expand_problem_directories,
    is_paths,
)
from xsarchive.provenance import build_provenance, compute_problem_digest
from xsarchive_formats.archive.portable import compute_source_digest
from xsarchive_formats.archive.reader import NEURAL_MODELS, Archive
from xsarchive_formats.codecs.neural.network import NetworkModel
from xsarchive_formats.codecs.neural.rates import read_window_rates
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.data.matrix_errors import (
    FLOAT32_ROUNDING,
    MatrixErrors,
)
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError, MissingMomentsError, ResultError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.formatting import Progress, format_names
from xsarchive_formats.support.validation import check_entry_names, check_number
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.comparison import compare_results

if TYPE_CHECKING:
    from xsarchive_runtime.materials.store import Store

_logger = logging.getLogger("xsarchive")

_RATE_FLOOR = 1e-3  # minimum denominator of a relative rate error, as a fraction of the maximum cell rate
_NEURAL_MAX_PCM, _NEURAL_MAX_FLUX_ERROR = 100.0, 0.1
# Maximum differences in k (pcm) and in relative flux between two solves of the same equations.
_SOLVER_ERROR_PCM, _SOLVER_FLUX_ERROR = 0.1, 1e-4


def verify(
    archive: SourceLike,
    against: "SourceLike | Sequence[PathLike] | None" = None,
    problems: ProblemLike | Iterable[ProblemLike] = (),
    *,
    select: Sequence[str] = (),
    tolerance: float | None = None,
    max_pcm: float | None = None,
    max_flux_error: float | None = None,
    progress: Progress | None = None,
    **reader_options: Any,
) -> Verification:
    """Decode all of an archive, measure its errors against its library, and solve `problems` from both.

    Parameters
    ----------
    archive : path, Archive or Store
        The `.djx` archive.
    against : path, list of paths, Library, Archive or Store, optional
        The library that the archive was made from: files, or directories of them. Without it, no errors
        are measured.
    problems : path, Problem, dict, or a list of them
        The problems. A directory stands for the `.toml` files in it.
    select : sequence of str
        The entries to check. The default is all of them.
    tolerance : float, optional
        Limit on the relative error of a matrix element. The default is each entry's recorded bound.
    max_pcm : float, optional
        Limit on the error in k (pcm). The default depends on the model.
    max_flux_error : float, optional
        Limit on the relative error of group fluxes and rates. The default depends on the model.
    progress : callable, optional
        Called as `progress(stage, done, total)`.
    **reader_options
        Reader options of `read_library`, such as `rename` and `sigma_zero` (barns). They apply only to
        library files. By default each entry is read with the name and options that its record states.

    Returns
    -------
    Verification
        Errors above a limit do not raise: they are listed in its `failures`.

    Raises
    ------
    DamagedArchiveError
        If a checksum fails or an entry does not decode.
    """
    opened_archive = as_archive(archive)
    limit_options = {"tolerance": tolerance, "max_pcm": max_pcm, "max_flux_error": max_flux_error}
    limit_overrides = {name: value for name, value in limit_options.items() if value is not None}
    for name, value in limit_overrides.items():
        check_number(name, value, positive=True)
    if against is None and (limit_overrides or reader_options):
        raise InputError(f"{', '.join(limit_overrides | reader_options)} needs a library to verify against")
    problem_inputs = expand_problem_directories(problems)
    named_problems = [
        (str(problem) if isinstance(problem, str | os.PathLike) else f"problem {number}", as_problem(problem))
        for number, problem in enumerate(problem_inputs, start=1)
    ]
    provenance: dict[str, Any] = build_provenance(opened_archive)
    provenance["problem_sha256"] = {
        name: compute_problem_digest(problem)
        for (name, _), problem in zip(named_problems, problem_inputs, strict=True)
    }
    report_progress = progress or (lambda stage, done, total: None)

    _logger.info("Checking the integrity of the %s archive", opened_archive.model)
    opened_archive.check_integrity()
    for section in opened_archive.get_sections("network"):
        NetworkModel.from_section(section, opened_archive.groups)
    selected_names = list(dict.fromkeys(ensure_list(select)))
    if (reader_options or not opened_archive.entries.keys() >= set(selected_names)) and is_paths(against):
        # The names may be those of the library, as they were given to `convert`.
        reader_options |= {"select": selected_names}
        infos: Mapping[str, EntryInfo] = opened_archive.entries
    else:
        infos = _select_infos(opened_archive, selected_names)
    library, notes = None, []
    if against is not None:
        library, unused_count = _read_reference(infos, against, reader_options)
        if selected_names:
            infos = {name: info for name, info in infos.items() if name in library.entries} or infos
        notes = _check_library_matches(opened_archive, infos, library)
        if unused_count and not selected_names:
            notes.append(f"The archive leaves out {unused_count} of the library's entries.")
        provenance["against_sha256"] = compute_source_digest(library)
        provenance["against_files"] = [dict(origin) for origin in library.origins]
    for name, problem in named_problems if selected_names and library is not None else ():
        if unselected := sorted(set(problem.get_entry_names()) - infos.keys()):
            raise InputError(f"{name} uses entries that are not selected: {format_names(unselected)}")
    errors, checks = {}, {}
    stored_only: set[str] = set()
    reference_only: set[str] = set()
    _logger.info("Decoding %d entries", len(infos))
    for done, (name, info) in enumerate(infos.items(), start=1):
        _logger.debug("Checking entry %s", name)
        state_errors, worst_extra = [], (0.0, "")
        for state in range(info.state_count):
            stored = opened_archive.load_operators(name, state, info.order)
            for operator in stored.band_rates:
                section = opened_archive.get_entry_section(name)
                read_window_rates(section, operator, info.state_count, opened_archive.groups, state)
            if library is not None:
                reference = library.read(name, state)
                matrix_errors, extra_errors = measure_state_errors(reference, stored)
                state_errors.append(matrix_errors)
                worst_extra = max([worst_extra, *((error, extra) for extra, error in extra_errors.items())])
                stored_only |= stored.extras.keys() - reference.extras.keys()
                reference_only |= reference.extras.keys() - stored.extras.keys()
        if state_errors:
            errors[name] = MatrixErrors.combine_worst(state_errors)
        checks[name] = _get_entry_limits(opened_archive, library, name)._replace(worst_extra=worst_extra[1])
        report_progress("checking entries", done, len(infos))
    for extras, owner in ((stored_only, "archive"), (reference_only, "library")):
        if extras:
            notes.append(f"Not compared, as only the {owner} has them: {format_names(sorted(extras))}.")

    comparisons = []
    if named_problems:
        store = as_store(opened_archive)
        reference_store = None if library is None else as_store(_match_interpolation(library, infos))
        for done, (name, problem) in enumerate(named_problems, start=1):
            _logger.info("Solving %s (%d of %d)", name, done, len(named_problems))
            comparisons.append(_compare_solutions(name, problem, store, reference_store))
            report_progress("solving problems", done, len(named_problems))
    if named_problems and library is None:
        notes.append("Give the library (--against) to compare these results with the full matrices.")
    if errors and opened_archive.model in NEURAL_MODELS:
        notes.append("Networks replace the P0 and fission elements, so only problems measure their error.")
    return Verification(
        opened_archive.model,
        _get_default_limits(opened_archive.model, checks.values())._replace(**limit_overrides),
        errors,
        tuple(comparisons),
        tuple(notes),
        {name: check._replace(tolerance=tolerance or check.tolerance) for name, check in checks.items()},
        len(opened_archive.entries),
        provenance,
    )


def _select_infos(archive: Archive, names: Sequence[str]) -> Mapping[str, EntryInfo]:
    """Return the metadata of the entries `names`, or of all entries if there are none."""
    check_entry_names(names, archive.entries)
    return {name: archive.entries[name] for name in names} or archive.entries


def _read_reference(
    infos: Mapping[str, EntryInfo], against: "SourceLike | Sequence[PathLike]", reader_options: dict[str, Any]
) -> tuple[Library, int]:
    """Return the library to compare the entries `infos` with, and the number of its other entries."""
    if is_paths(against):
        from xsarchive_formats.readers.directories import expand_library_directories
        from xsarchive_formats.readers.references import read_reference_library

        if not reader_options:
            return read_reference_library(ensure_list(against), infos)
        paths = expand_library_directories(ensure_list(against))
        first, *others = (info.record.reader_options for info in infos.values())
        shared = {name: value for name, value in first.items() if all(o.get(name) == value for o in others)}
        source_names = {origin.name for info in infos.values() for origin in info.record.sources}
        if any(Path(path).name in source_names for path in paths):
            reader_options = shared | reader_options
        against = paths
    library = as_library(against, **reader_options)
    return library, len(library.entries.keys() - infos.keys())


def _get_entry_limits(archive: Archive, library: Library | None, name: str) -> EntryCheck:
    """Return the relative bounds that the entry `name` must meet against `library`."""
    info, tolerance = archive.entries[name], archive.get_encoding_tolerance(name)
    bound, vector_bound = info.record.error_bound, info.record.vector_error_bound
    if library is not None and library.entries[name].record.error_bound:
        inputs = {source.get("sha256") for source in archive.provenance.get("sources", ())}
        if library.origins and all(origin.get("sha256") in inputs for origin in library.origins):
            bound = tolerance  # only the last encoding separates the archive from its approximate input
    # Except in the "normalised" codec, a single encoding only rounds the first sigma-zero column.
    is_rounded = bound == tolerance and archive.get_entry_section(name).meta["codec"] != "normalised"
    rounding = min(vector_bound, FLOAT32_ROUNDING) if is_rounded else vector_bound
    return EntryCheck(bound, rounding + BAND_RATE_ROUNDING * (archive.model in NEURAL_MODELS), vector_bound)


def _match_interpolation(library: Library, infos: Mapping[str, EntryInfo]) -> Library:
    """Return the entries of `library` that are in `infos`, with the archive's interpolation rule."""
    return library.with_entries(
        Entry(
            replace(library.entries[name], is_always_linear=info.is_always_linear),
            library.get_entry(name).read,
        )
        for name, info in infos.items()
    )


def _get_default_limits(model: str, checks: Iterable[EntryCheck]) -> VerificationLimits:
    tolerance, rounding = map(max, zip(*((check.tolerance, check.rounding) for check in checks), strict=True))
    if model in NEURAL_MODELS:
        return VerificationLimits(tolerance, rounding, _NEURAL_MAX_PCM, _NEURAL_MAX_FLUX_ERROR)
    return VerificationLimits(
        tolerance, rounding, max(_SOLVER_ERROR_PCM, 1e4 * tolerance), max(_SOLVER_FLUX_ERROR, 10 * tolerance)
    )


def _check_library_matches(archive: Archive, infos: Mapping[str, EntryInfo], library: Library) -> list[str]:
    """Raise `InputError` if the entries `infos` were not made from `library`. Return notes on omissions."""

    def make_mismatch_error(reason: str) -> InputError:
        return InputError(f"the archive was not made from this library: {reason}")

    if archive.groups != library.groups:
        raise make_mismatch_error(f"it has {archive.groups} groups, and the library has {library.groups}")
    if not (
        archive.edges is None or library.edges is None or np.allclose(archive.edges, library.edges, 1e-6, 0)
    ):
        raise make_mismatch_error("their group edges differ")
    notes: dict[str, None] = {}
    for name, info in infos.items():
        if name not in library.entries:
            raise make_mismatch_error(f"the library has no entry {name!r}")
        reference = library.entries[name]
        sigma_zeros = reference.sigma_zeros if info.sigma_zeros else ()
        if info != replace(reference, order=min(reference.order, info.order), sigma_zeros=sigma_zeros):
            raise make_mismatch_error(
                f"{name} is {_describe_entry(info)} in it, and {_describe_entry(reference)} in the library"
            )
        if info.order < reference.order:
            notes[
                "The archive leaves out higher moments of the library; only problems measure their effect."
            ] = None
        if len(reference.sigma_zeros) > max(1, len(sigma_zeros)):
            notes["The archive leaves out self-shielding tables; only problems measure their effect."] = None
        if reference.record.error_bound or reference.record.has_unknown_error:
            notes["The library is itself approximate, so these are not errors against the original."] = None
    return list(notes)


def _describe_entry(info: EntryInfo) -> str:
    grids = (
        f", at {', '.join(f'{value:g}' for value in values)} {unit}"
        for values, unit in ((info.temperatures, "K"), (info.sigma_zeros, "barns"))
        if values
    )
    axes = "".join(
        f", over {name} {', '.join(f'{value:.9g}' for value in values)}" for name, values in info.axes
    )
    return f"{'' if info.fissile else 'not '}fissile, to P{info.order}{''.join(grids)}{axes}"


def _compare_solutions(
    name: str, problem: Problem, store: "Store", reference_store: "Store | None"
) -> ProblemComparison:
    from xsarchive_runtime.solver import solve_problem

    try:
        result = solve_problem(store, problem, allow_untrusted=True)
    except (ResultError, MissingMomentsError) as error:
        return ProblemComparison(name, doubts=(str(error),))
    if reference_store is None:
        return ProblemComparison(name, result.k, doubts=result.doubts)
    reference = solve_problem(
        reference_store, problem, discretisation=result.discretisation, estimate_error=False
    )
    return ProblemComparison(
        name, result.k, reference.k, *compare_results(result, reference, _RATE_FLOOR), result.doubts
    )
