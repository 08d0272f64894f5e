"""Export of an archive for another code: as a library file, an ONNX operator or a native library."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from xsarchive.api.shielded_export import (
    find_sigma_zeros,
    mix_shielded_materials,
    shield_library,
    summarise_entry_notes,
)
from xsarchive.api.solving import solve
from xsarchive.inputs import ProblemLike, SourceLike, as_problem, as_store, ensure_list, list_input_files
from xsarchive.provenance import build_provenance, list_original_files
from xsarchive_formats.archive.reader import NEURAL_MODELS, Archive
from xsarchive_formats.data.axes import State, merge_states, split_state
from xsarchive_formats.data.library import Library
from xsarchive_formats.data.moments import check_default_order
from xsarchive_formats.data.states import check_state_names, select_coordinates
from xsarchive_formats.errors import InputError, XsArchiveError
from xsarchive_formats.readers.files import check_size
from xsarchive_formats.support.atomic_write import OutputKind, PathLike, reserve_output
from xsarchive_formats.support.formatting import Progress, Report, ReportDisplay, format_names
from xsarchive_formats.support.validation import check_count, prefix_errors
from xsarchive_formats.writers.dispatch import is_directory_output, write_library
from xsarchive_formats.writers.marker import EXPORT_KIND
from xsarchive_runtime.problem.problem import Mixture, Problem

if TYPE_CHECKING:
    from xsarchive_runtime.materials.store import Store

_logger = logging.getLogger("xsarchive")

SUFFIXES = {
    "openmc": (".h5", ".hdf5"),
    "opensn": (".xs", ".cxs"),
    "isotxs": (".isotxs", ".iso"),
    "npz": (".npz",),
    "onnx": (".onnx",),
    "native": (),
}


@dataclass(frozen=True, repr=False)
class ExportResult(ReportDisplay):
    """The return value of `xsarchive.export`.

    Attributes
    ----------
    output : Path
        The file or directory that was written.
    format : str
        The output format.
    entries : sequence of str
        Names of the exported entries or materials.
    notes : sequence of str
        Descriptions of the data that the format cannot represent.
    provenance : mapping
        The program's version, and the SHA-256 digests of the source and of any problem.
    """

    output: Path
    format: str
    entries: Sequence[str]
    notes: Sequence[str]
    provenance: Mapping[str, Any]

    def summary(self) -> dict[str, Any]:
        """Return the dict that `export --json` prints."""
        return {**vars(self), "output": str(self.output)}

    def build_report(self) -> Report:
        """Return the report that `export` prints."""
        facts = {"Format": self.format, "Entries": format_names(self.entries)}
        return Report(f"Wrote {self.output}", facts, notes=self.notes)


def export(
    source: SourceLike,
    output: PathLike,
    format: str | None = None,
    *,
    problem: ProblemLike | None = None,
    composition: Mapping[str, float] | None = None,
    select: Sequence[str] = (),
    temperature: float | None = None,
    state: State | None = None,
    legendre_order: int | None = None,
    single_spectrum: bool = False,
    scatter_format: str = "legendre",
    target_cpu: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **reader_options: Any,
) -> ExportResult:
    """Write the entries of `source`, the materials of `problem`, or one `composition`.

    Parameters
    ----------
    source : path, Library, Archive or Store
        The cross sections: an archive or library file, or an open one.
    output : path
        The file to write. For opensn and onnx, a name without a suffix is a directory of files.
        For native it is a directory.
    format : {"openmc", "opensn", "isotxs", "npz", "onnx", "native"}, optional
        The default is inferred from the suffix of `output`.
    problem : path, Problem or dict, optional
        Export the macroscopic materials of this problem.
    composition : dict of str to float, optional
        Export one material with these densities (atoms/barn-cm), named after `output`.
    select : sequence of str
        Names of the entries or materials to export. The default is all of them.
    temperature : float, optional
        Temperature (K) to interpolate to. It replaces the temperatures that `problem` states.
    state : dict of str to float, optional
        Coordinates to interpolate to, by axis name. They replace those that `problem` states. Without them,
        every state of an entry is written.
    legendre_order : int, optional
        Highest Legendre moment to keep. The default keeps all moments.
    single_spectrum : bool
        Solve `problem`, and write each material's fission as a vector and one flux-weighted spectrum.
        ISOTXS, which has no other form, does this whenever `problem` is given.
    scatter_format : {"legendre", "tabular"}
        For openmc, "tabular" writes non-negative angular distributions with the same mean cosines.
    target_cpu : str, optional
        For native, the oldest processor that runs the library: "x86-64", or "x86-64-v2" to "x86-64-v4".
        The default is the newest that this machine supports.
    overwrite : bool
        Replace an existing file that xsarchive did not export. An input is never replaced.
    progress : callable, optional
        Called as `progress(stage, done, total)`.
    **reader_options
        Reader options of `read_library`, such as `rename` and `sigma_zero` (barns). They apply only
        to library files.

    Returns
    -------
    ExportResult
        The exported names, and notes on the data that the format cannot represent.
    """
    format = resolve_format(output, format)
    with reserve_output(
        output, get_output_kind(output, format), list_input_files(source, problem), overwrite
    ):
        if legendre_order is not None:
            check_count("legendre_order", legendre_order, minimum=0)
        composition = composition or None
        temperature, state = split_state(temperature, state)
        _check_format_options(format, problem is not None, single_spectrum, scatter_format)
        if format == "native":
            _check_native_options(
                problem is None and composition is None and temperature is None and not state
            )
        elif target_cpu is not None:
            raise InputError(f"--target-cpu applies to format native, not {format}")
        parsed_problem = None if problem is None else as_problem(problem)
        store = as_store(source, **reader_options)
        mixtures = _build_mixtures(store.names, parsed_problem, composition, Path(output).stem)
        mixtures = _set_state(store, mixtures, temperature, state)
        if parsed_problem is not None:
            parsed_problem = replace(parsed_problem, materials=mixtures)
        names = list(dict.fromkeys(ensure_list(select))) or list(mixtures)
        if unknown := [name for name in names if name not in mixtures]:
            raise InputError(f"there is no {unknown[0]!r} to select among {format_names(list(mixtures), 60)}")
        mixtures = {name: mixtures[name] for name in names}
        _logger.info("Exporting %s to %s: format %s", format_names(names), output, format)
        opened = store.source
        used_entries = {name for mixture in mixtures.values() for name in mixture.composition}
        is_bare = problem is None and composition is None
        notes = summarise_entry_notes(
            (info for name, info in opened.entries.items() if name in used_entries), is_bare
        )
        provenance = build_provenance(store, problem)
        # The library formats have the original files in the record of each entry.
        operator_provenance = {**provenance, "sources": list_original_files(store, sorted(used_entries))}
        if format == "native":
            from xsarchive.native_export import write_native_library

            notes += write_native_library(
                output, store, names, legendre_order, target_cpu, operator_provenance, progress
            )
            return ExportResult(Path(output), format, names, notes, provenance)
        sigma_zeros, shielding_notes = find_sigma_zeros(
            store, mixtures, parsed_problem, is_bare, legendre_order
        )
        notes += shielding_notes

        if format == "onnx":
            from xsarchive.onnx_export import write_operators

            notes += write_operators(
                output, store, mixtures, legendre_order, sigma_zeros, operator_provenance
            )
            return ExportResult(Path(output), format, names, notes, provenance)
        if store.model in NEURAL_MODELS:
            raise InputError(
                f"an archive of model {store.model} has no matrices to write: export it as native or onnx"
            )
        library = opened.library() if isinstance(opened, Archive) else opened
        assert isinstance(library, Library)
        if legendre_order is not None:
            library = library.truncate_moments(legendre_order)
        if legendre_order is None and (
            parsed_problem is None or parsed_problem.solver.legendre_order is None
        ):
            _check_zero_fill(library, mixtures)
        mixing_notes: dict[str, None] = {}
        options: dict[str, Any] = {"scatter_format": scatter_format, "provenance": provenance}
        if parsed_problem is not None and format == "opensn":
            used = {name: parsed_problem.get_mixture(name) for name in parsed_problem.geometry.materials}
            options["problem_library"] = mix_shielded_materials(
                library, {**used, **mixtures}, sigma_zeros, {}
            )
        if is_bare and temperature is None and not state:
            library = shield_library(library.with_entries(map(library.get_entry, names)), {})
        else:
            library = mix_shielded_materials(library, mixtures, sigma_zeros, mixing_notes)
        if parsed_problem is not None and (
            single_spectrum or (format == "isotxs" and _has_fission_matrix(library))
        ):
            try:
                options["spectrum_fluxes"] = _compute_material_fluxes(store, parsed_problem, names, progress)
            except XsArchiveError as error:
                if single_spectrum:
                    raise
                notes.append(f"the fission spectrum is not weighted by a flux: {error}")
        tolerance = opened.tolerance if isinstance(opened, Archive) else 0.0
        if tolerance:
            notes.append(f"the matrices are the archive's, which has a tolerance of {tolerance:g}")
        for name, info in library.entries.items():
            with prefix_errors(name):
                check_size(library.groups, info.order + 1)
        _logger.info("Writing %d entries of %d groups", len(library.entries), library.groups)
        notes += write_library(output, library, format, tolerance, progress, **options)
        return ExportResult(Path(output), format, names, [*notes, *mixing_notes], provenance)


def check_scatter_format(format: str, scatter_format: str) -> None:
    """Raise `InputError` unless `format` can represent scattering as `scatter_format`."""
    if scatter_format not in ("legendre", "tabular"):
        raise InputError(f"scatter_format is {scatter_format!r}, not 'legendre' or 'tabular'")
    if scatter_format != "legendre" and format != "openmc":
        raise InputError(f"--scatter-format {scatter_format} applies to format openmc, not {format}")


def _check_format_options(format: str, has_problem: bool, single_spectrum: bool, scatter_format: str) -> None:
    check_scatter_format(format, scatter_format)
    if single_spectrum and format in ("onnx", "native"):
        raise InputError(f"--single-spectrum does not apply to format {format}")
    if single_spectrum and not has_problem:
        raise InputError("--single-spectrum needs --problem, whose flux weights the spectrum")


def _check_native_options(is_unmixed: bool) -> None:
    if not is_unmixed:
        raise InputError(
            "--problem, --composition, --state and --temperature do not apply to format native, whose caller "
            "mixes materials at run time. --select chooses entries"
        )


def _set_state(
    store: "Store", mixtures: Mapping[str, Mixture], temperature: float | None, state: State | None
) -> Mapping[str, Mixture]:
    """Give each mixture `temperature`, and the coordinates of `state` that are axes of its entries."""
    if temperature is not None:
        mixtures = {name: replace(mixture, temperature=temperature) for name, mixture in mixtures.items()}
    if not state:
        return mixtures
    infos = {name: list(map(store.get_entry_info, mixture.composition)) for name, mixture in mixtures.items()}
    check_state_names(chain.from_iterable(infos.values()), state)
    return {
        name: replace(mixture, state=merge_states(mixture.state, select_coordinates(infos[name], state)))
        for name, mixture in mixtures.items()
    }


def _check_zero_fill(library: Library, mixtures: Mapping[str, Mixture]) -> None:
    """Raise `InputError` if a mixture would have zeros for moments that the source of an entry has."""
    for mixture in mixtures.values():
        infos = [library.get_entry(name).info for name in mixture.composition]
        order = max((info.order for info in infos), default=0)
        check_default_order((info for info in infos if mixture.composition[info.name] > 0), order, order)


def _has_fission_matrix(library: Library) -> bool:
    return any(info.fissile and library.read(name).chi is None for name, info in library.entries.items())


def _compute_material_fluxes(
    store: "Store", problem: Problem, names: Sequence[str], progress: Progress | None
) -> dict[str, np.ndarray]:
    """Solve `problem`, and return each material's [group] flux. An unused material gets the problem's."""
    with prefix_errors("solving the problem for the flux that weights the fission spectrum"):
        result = solve(store, problem, allow_untrusted=True, progress=progress)
    volumes = np.bincount(result.cell_region.ravel(), result.volumes.ravel(), len(result.region_names))
    # A material that is the main one in no cell still needs a positive weight.
    integrals = result.region_flux.clip(0) * volumes.clip(1e-9 * volumes.sum())[:, None]
    regions = np.array(result.region_names)
    return {
        name: integrals[(regions == name) | (name not in result.region_names)].sum(axis=0) for name in names
    }


def get_output_kind(output: PathLike, format: str) -> OutputKind | None:
    """Return the kind of file that an export in `format` may replace; None if `output` is a directory."""
    is_directory = format == "native" or (format in ("opensn", "onnx") and is_directory_output(output))
    return None if is_directory else EXPORT_KIND


def resolve_format(output: PathLike, requested: str | None) -> str:
    """Return the format that is `requested` or that the name of `output` implies, which must agree."""
    path = Path(output)
    inferred = next((name for name, suffixes in SUFFIXES.items() if path.suffix.lower() in suffixes), None)
    inferred = "isotxs" if path.name.upper() == "ISOTXS" else inferred
    format = inferred if requested is None else str(requested).lower()
    if format not in SUFFIXES:
        cause = (
            f"cannot write {output}: its name does not determine the output format"
            if requested is None
            else f"{requested!r} is not a format"
        )
        raise InputError(f"{cause}: give --format as one of {', '.join(SUFFIXES)}")
    if inferred not in (None, format) or path.suffix.lower() in (".djx", ".gz"):
        remedy = f"use the suffix {SUFFIXES[format][0]}" if SUFFIXES[format] else "name a directory"
        raise InputError(f"the name {path.name} does not match format {format}: {remedy}")
    return format


def _build_mixtures(
    entries: Sequence[str],
    problem: Problem | None,
    composition: Mapping[str, float] | None,
    name: str,
) -> Mapping[str, Mixture]:
    if problem is not None and composition is not None:
        raise InputError("give a problem or a composition, not both")
    if composition is not None:
        return {name: Mixture(composition)}
    if problem is None:
        return {entry: Mixture({entry: 1.0}) for entry in entries}
    return problem.materials
