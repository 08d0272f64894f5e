"""`xsarchive show`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from xsarchive.cli import common
from xsarchive_formats.support.formatting import escape_control_characters

_SELECTION_OPTIONS = {
    "problem": click.option("--problem", type=common.INPUT_FILE, help="ENTRY is a material of this problem."),
    "composition": click.option(
        "--composition",
        multiple=True,
        metavar="NAME=DENSITY",
        callback=common.parse_number_assignments,
        help="Mix a material from these entries (repeatable).",
    ),
    "temperature": click.option(
        "--temperature", type=float, metavar="KELVIN", help="[default: the material's, or an entry's lowest]"
    ),
    "state": common.state_option,
    "sigma_zero": click.option(
        "--sigma-zero", type=float, metavar="BARNS", help="Shield an entry to this.  [default: its highest]"
    ),
    "reactions": click.option(
        "--reaction", "reactions", multiple=True, metavar="NAME", help="Keep this column (repeatable)."
    ),
}


def selection_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Add SOURCE, ENTRY, and the options that select cross sections, which are passed as `selection`."""
    reader_options = {name: item for name, item in common.READER_OPTIONS.items() if name != "sigma_zero"}
    command = common.group_options("selection", _SELECTION_OPTIONS | reader_options)(command)
    return click.argument("source", type=common.INPUT_FILE)(click.argument("entry", required=False)(command))


@click.command("show")
@selection_arguments
@click.option("--matrix", metavar="NAME", help="List the elements of scatter, scatter_p1... or nu_fission.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every column as CSV.")
@common.json_option
@common.verbose_option
def run_show(
    source: Path,
    entry: str | None,
    selection: dict[str, Any],
    matrix: str | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Print the cross sections of an entry, or of a material from --problem or --composition.

    SOURCE is an archive or a library file. The title states the temperature, state and sigma-zero.
    """
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    from xsarchive.api.showing import show

    table = show(source, entry, matrix=matrix, **selection)
    if as_csv:
        click.echo(table.to_csv(), nl=False)
        for note in table.notes:
            click.echo(f"Note: {escape_control_characters(note)}", err=True)
    else:
        click.echo(common.format_json(table.summary()) if as_json else str(table.build_report()))
