"""`xsarchive verify`."""

from pathlib import Path
from typing import Any

import click

from xsarchive.cli import common
from xsarchive_formats.errors import AccuracyError, InputError
from xsarchive_formats.support.validation import prefix_errors


def _is_library(path: Path) -> bool:
    """Test whether `path` is a library file, or a directory without problem files."""
    if path.is_dir():
        return not any(child.suffix.lower() == ".toml" for child in path.iterdir())
    if path.suffix.lower() == ".toml":
        return False
    from xsarchive_formats.readers.files import LibraryFile
    from xsarchive_formats.readers.recognition import detect_format

    with prefix_errors(path):
        file = LibraryFile.from_path(path)
    try:
        detect_format(file)
    except InputError:
        return False
    return True


@click.command("verify")
@click.argument("archive", type=common.INPUT_FILE)
@click.argument("problems", nargs=-1, type=click.Path(exists=True, path_type=Path), metavar="[PROBLEM]...")
@click.option(
    "--against",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    metavar="LIBRARY...",
    help="The library that ARCHIVE was made from (files, or directories of them).",
)
@click.option("--tolerance", type=float, help="The limit of an element's error.  [default: the archive's]")
@click.option("--max-pcm", type=float, help="The limit of the error in k.  [default: by model]")
@click.option(
    "--max-flux-error",
    type=float,
    help="The limit of group fluxes and rates, such as 0.003.  [default: by model]",
)
@common.library_options
@common.json_option
@common.verbose_option
def run_verify(
    archive: Path,
    problems: tuple[Path, ...],
    against: tuple[Path, ...],
    reader_options: dict[str, Any],
    as_json: bool,
    **limits: Any,
) -> None:
    """Check that ARCHIVE is intact and, --against its library, measure its maximum errors.

    Each PROBLEM, a file or a directory of them, is solved from both, to compare k, rates and spectra.
    With --select, only those entries are checked.
    The exit status is 2 if the archive is damaged, and 3 if an error exceeds its limit.
    """
    from xsarchive.api.verification import verify

    # Click gives --against one value, and the paths after it to PROBLEM.
    libraries = tuple(filter(_is_library, problems)) if against else ()
    against += libraries
    problems = tuple(path for path in problems if path not in libraries)
    with common.show_progress_bars() as progress:
        verification = verify(
            archive, against or None, problems, progress=progress, **limits, **reader_options
        )
    common.print_report(verification.summary(), verification.build_report(), as_json)
    if not verification.passed:
        raise AccuracyError(verification.describe_failures())
