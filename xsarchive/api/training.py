"""Collecting flux datasets and training neural archives."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from xsarchive.inputs import (
    ProblemLike,
    SourceLike,
    as_library,
    as_problem,
    expand_problem_directories,
    list_input_files,
    split_reader_options,
)
from xsarchive_formats.container.sections import ARCHIVE_KIND
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike, check_output, reserve_output
from xsarchive_formats.support.formatting import Progress


def collect(
    library: "SourceLike | Sequence[PathLike]",
    problems: ProblemLike | Iterable[ProblemLike],
    output: PathLike,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Solve `problems` and seeded variations of them into a Zarr dataset, or resume an interrupted one.

    Parameters
    ----------
    library : path, list of paths, Library, Archive or Store
        The cross-section library. Several files are merged.
    problems : path, Problem, dict, or a list of them
        The problems. A directory stands for the `.toml` files in it.
    output : path
        The Zarr directory to write.
    jobs : int, optional
        Number of local worker processes. The default is one per core.
    scheduler : str, optional
        Address of a Dask scheduler whose workers replace the local processes.
    progress : callable, optional
        Called as `progress(stage, done, total)`.
    **options
        `seed`, `variations`, `samples`, `legendre_order`, and the reader options of `read_library`.

    Returns
    -------
    dict
        The description of the dataset that `collect --json` prints.
    """
    from xsarchive.parallel import open_workers
    from xsarchive_training.datasets.collect import collect_dataset

    problem_list = expand_problem_directories(problems)
    reader_options, options = split_reader_options(options)
    check_output(output, list_input_files(library, problem_list), is_directory=True)
    validated_problems = [as_problem(problem) for problem in problem_list]
    full_library = as_library(library, **reader_options)
    with open_workers(jobs, scheduler) as mapper:
        summary = collect_dataset(
            full_library, validated_problems, output, mapper=mapper, progress=progress, **options
        )
    return summary | {"notes": list(full_library.notes)}


def train(
    dataset: PathLike,
    output: PathLike,
    *,
    library: "SourceLike | Sequence[PathLike] | None" = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Fit a neural archive to a flux dataset.

    TensorFlow runs in a child process, so its settings and random state do not affect the caller.

    Parameters
    ----------
    dataset : path
        The Zarr directory written by `collect` or `write_dataset`, or with `library` a plain Zarr group
        of fluxes and compositions.
    output : path
        The `.djx` file to write.
    library : path, list of paths, Library, Archive or Store, optional
        The cross sections of a plain `dataset`. Several files are merged.
    overwrite : bool
        Replace an existing `output` that is not an archive. An input is never replaced.
    progress : callable, optional
        Called as `progress(stage, done, total)`.
    **settings
        The options of `xsarchive train`, such as `model`, and the reader options of `library`.

    Returns
    -------
    dict
        The archive's size, its settings and its validation errors.
    """
    from xsarchive.parallel.isolation import call_isolated
    from xsarchive_training.neural.settings import TrainSettings

    reader_options, settings = split_reader_options(settings)
    if reader_options and library is None:
        raise InputError(f"{', '.join(reader_options)} applies to library, which is not given")
    validated_settings = TrainSettings.create(**settings)
    with ExitStack() as stack:
        stack.enter_context(
            reserve_output(output, ARCHIVE_KIND, list_input_files(dataset, library), overwrite)
        )
        if library is not None:
            from xsarchive_training.datasets.external import ExternalDataset
            from xsarchive_training.datasets.writer import write_dataset

            full_library = as_library(library, **reader_options)
            external = ExternalDataset(dataset, list(full_library.entries), full_library.groups)
            directory = TemporaryDirectory(dir=Path(output).resolve().parent, prefix=".partial-")
            dataset = Path(stack.enter_context(directory), "flux.zarr")
            write_dataset(
                dataset, full_library, external.iterate_samples(), external.read_validation_problems()
            )
        return call_isolated(partial(_train_archive, dataset, output, validated_settings), progress)


def _train_archive(
    dataset: PathLike, output: PathLike, settings: Any, progress: Progress | None
) -> dict[str, Any]:
    from xsarchive_training.neural.train import train_archive

    return train_archive(dataset, output, settings, progress)
