"""Conversion of libraries to archives. Training code is imported only when a model needs it."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xsarchive.api.footprint import Footprint, inspect
from xsarchive.api.training import collect, train
from xsarchive.inputs import (
    ProblemLike,
    SourceLike,
    as_library,
    ensure_list,
    expand_problem_directories,
    is_paths,
    list_input_files,
    split_reader_options,
)
from xsarchive.parallel import check_worker_options
from xsarchive.parallel.encoding import EntryMapper, open_entry_mapper
from xsarchive_formats.archive.reader import MODELS, NEURAL_MODELS, StoredEntryReader
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.container.sections import ARCHIVE_KIND
from xsarchive_formats.data.library import Library
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.directories import expand_library_directories
from xsarchive_formats.support.atomic_write import PathLike, reserve_output
from xsarchive_formats.support.dependencies import import_optional
from xsarchive_formats.support.formatting import Progress
from xsarchive_formats.support.validation import check_choice, check_count

_logger = logging.getLogger("xsarchive")


def convert(
    library: "SourceLike | Sequence[PathLike]",
    output: PathLike,
    *,
    model: str | None = None,
    tolerance: float | None = None,
    exclude: Sequence[str] = (),
    replace: bool = False,
    legendre_order: int | None = None,
    train_on: ProblemLike | Iterable[ProblemLike] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Footprint:
    """Write a library, or several merged library files, as an archive.

    With `exclude`, or with several files of which one is an archive, the conversion is an edit. Unless
    `model` or `tolerance` is given, it copies the stored entries, and encodes the others to the
    archive's tolerance if that is tighter than the default.

    Parameters
    ----------
    library : path, list of paths, Library, Archive or Store
        The cross-section library. Several files are merged. A directory stands for the library files in it.
    output : path
        The `.djx` file to write.
    model : {"bounded", "lossless", "ae-djinn", "djinn"}, optional
        The representation of the matrices. The default is "bounded"; a lossless archive that is edited
        stays lossless.
    tolerance : float, optional
        Bound on the relative error of each element, for the bounded model (default 0.001).
    exclude : sequence of str
        Entries to omit, as NAME or FILE:NAME.
    replace : bool
        Let an entry replace that of the same name in an earlier file.
    legendre_order : int, optional
        Highest Legendre moment to keep. The default keeps all moments.
    train_on : path, Problem, dict, or a list of them
        The problems whose fluxes train a neural model.
    jobs : int, optional
        Number of local processes that encode entries, or collect fluxes. The default is one per core.
    scheduler : str, optional
        Address of a Dask scheduler whose workers replace the local processes.
    overwrite : bool
        Replace an existing `output` that is not an archive. An input is never replaced.
    progress : callable, optional
        Called as `progress(stage, done, total)`.
    **options
        Reader options of `read_library`. A neural model also accepts `variations`, the settings of `train`,
        and `dataset`, a directory in which to keep the fluxes.

    Returns
    -------
    Footprint
        The sizes of the new archive.

    Raises
    ------
    InputError
        If an option does not apply to `model`.
    """
    has_default_encoding = model is None and tolerance is None
    model = "bounded" if model is None else model
    check_choice("model", model, MODELS)
    problems = expand_problem_directories(train_on)
    reader_options, neural_options = split_reader_options(options)
    reader_options |= {name: value for name, value in (("exclude", exclude), ("replace", replace)) if value}
    _reject_unused_options(model, tolerance, bool(problems), neural_options)
    if legendre_order is not None:
        check_count("legendre_order", legendre_order, minimum=0)
    check_worker_options(jobs, scheduler)
    if is_paths(library):
        library = expand_library_directories(ensure_list(library))
    inputs = list_input_files(library, problems, neural_options.get("dataset"))
    with reserve_output(output, ARCHIVE_KIND, inputs, overwrite):
        if model in NEURAL_MODELS:
            collect_options: dict[str, Any] = {"jobs": jobs, "scheduler": scheduler}
            if "variations" in neural_options:
                collect_options["variations"] = neural_options.pop("variations")
            collect_options |= reader_options | {"legendre_order": legendre_order}
            _collect_and_train(
                library,
                problems,
                output,
                progress,
                collect_options,
                neural_options | {"model": model},
                overwrite,
            )
        else:
            _logger.info("Reading the library")
            full_library = as_library(library, **reader_options)
            is_edit = has_default_encoding and (bool(exclude) or len(full_library.paths) > 1)
            edited_tolerances = _list_stored_tolerances(full_library) if is_edit else []
            if edited_tolerances and not any(edited_tolerances):
                model = "lossless"
            _logger.info(
                "Encoding %d entries of %d groups: model %s",
                len(full_library.entries),
                full_library.groups,
                model,
            )
            if legendre_order is not None:
                full_library = full_library.truncate_moments(legendre_order)
            with open_entry_mapper(full_library.groups, jobs, scheduler) as mapper:
                _write_matrices(full_library, output, model, tolerance, edited_tolerances, progress, mapper)
        footprint = inspect(Path(output))
    _logger.info("Wrote %s: %d bytes", output, footprint.file_bytes)
    return footprint


def _reject_unused_options(
    model: str, tolerance: float | None, has_problems: bool, neural_options: dict[str, Any]
) -> None:
    if tolerance is not None and model != "bounded":
        raise InputError(f"a tolerance applies to the bounded model, not to {model}")
    if model in NEURAL_MODELS:
        if not has_problems:
            raise InputError(f"the {model} model needs problems to train on (--train-on)")
    elif has_problems or neural_options:
        unused = ["train_on"] * has_problems + list(neural_options)
        raise InputError(
            f"the {model} model takes no {', '.join(name.replace('_', '-') for name in unused)}; "
            f"only {' and '.join(NEURAL_MODELS)} are trained"
        )


def _list_stored_tolerances(library: Library) -> list[float]:
    """Return the tolerance of the last encoding of each entry that `library` reads from an archive."""
    readers = (library.get_entry(name).read for name in library.entries)
    return [r.archive.get_encoding_tolerance(r.name) for r in readers if isinstance(r, StoredEntryReader)]


def _write_matrices(
    library: Library,
    output: PathLike,
    model: str,
    tolerance: float | None,
    edited_tolerances: list[float],
    progress: Progress | None,
    mapper: EntryMapper,
) -> None:
    if model == "lossless":
        write_archive(output, library, model, mapper=mapper, progress=progress)
    else:
        from xsarchive_training.bounded.encoder import DEFAULT_TOLERANCE, write_bounded

        default_tolerance = min(DEFAULT_TOLERANCE, max(edited_tolerances, default=DEFAULT_TOLERANCE))
        write_bounded(
            output,
            library,
            default_tolerance if tolerance is None else tolerance,
            progress,
            mapper=mapper,
            keep_stored=tolerance is None,
            keep_lossless=bool(edited_tolerances),
        )


def _collect_and_train(
    library: "SourceLike | Sequence[PathLike]",
    problems: list[ProblemLike],
    output: PathLike,
    progress: Progress | None,
    collect_options: dict[str, Any],
    options: dict[str, Any],
    overwrite: bool,
) -> None:
    from xsarchive_training.neural.settings import TrainSettings

    dataset = options.pop("dataset", None)
    # Validate the settings and dependencies of training before the collection, which takes minutes.
    seed = TrainSettings.create(**options).seed
    for module in ("tensorflow", "keras", "sklearn"):
        if find_spec(module) is None:
            import_optional(module, "train")
    with tempfile.TemporaryDirectory(
        dir=Path(output).resolve().parent, prefix=".partial-"
    ) as temporary_directory:
        dataset = dataset or Path(temporary_directory, "flux.zarr")
        _logger.info("Collecting the fluxes of %d problems and their variations", len(problems))
        collect(library, problems, dataset, seed=seed, progress=progress, **collect_options)
        _logger.info("Training model %s", options["model"])
        train(dataset, output, overwrite=overwrite, progress=progress, **options)
