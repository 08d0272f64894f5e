"""`xsarchive diff`."""

from pathlib import Path
from typing import Any

import click

from xsarchive.cli import UNUSABLE_RESULT, common


@click.command("diff")
@click.argument("first", type=click.Path(exists=True, path_type=Path))
@click.argument("second", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--tolerance", type=float, help="The limit of every relative difference.  [default: the recorded bounds]"
)
@common.library_options
@common.json_option
@common.verbose_option
def run_diff(
    first: Path, second: Path, tolerance: float | None, reader_options: dict[str, Any], as_json: bool
) -> None:
    """Compare two archives, library files or directories of library files.

    Lists added and removed entries, and the worst difference by entry, reaction, state and group.
    The exit status is 0 if they are equal within the tolerance, and 3 otherwise.
    """
    from xsarchive.api.differences import diff

    with common.show_progress_bars() as progress:
        difference = diff(first, second, tolerance=tolerance, progress=progress, **reader_options)
    common.print_report(difference.summary(), difference.build_report(), as_json)
    if not difference.equal:
        click.get_current_context().exit(UNUSABLE_RESULT)
