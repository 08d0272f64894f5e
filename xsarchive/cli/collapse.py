"""`xsarchive collapse`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from xsarchive.cli import common
from xsarchive.cli.export import FORMATS, scatter_format_option
from xsarchive.cli.sweep import study_options


def _make_list_parser(item_type: click.ParamType) -> Callable[..., list[Any]]:
    """Return a click callback that converts values separated by spaces or commas to `item_type`."""

    def parse_list(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[Any]:
        if ambiguous := [value for value in values if item_type is click.FLOAT and re.search(r",0\d", value)]:
            raise click.BadParameter(f"commas separate values, so write {ambiguous[0]!r} without them")
        return [item_type(item, option, ctx) for value in values for item in value.split(",") if item]

    return parse_list


@click.command("collapse", cls=common.VariadicOptionCommand)
@common.source_and_problem_arguments
@common.output_option("The archive to write, or any output of export.")
@click.option(
    "--edges",
    multiple=True,
    metavar="EV...",
    callback=_make_list_parser(click.FLOAT),
    help="The energies between the coarse groups. Each moves to the nearest edge of the source.",
)
@click.option(
    "--group-counts",
    multiple=True,
    metavar="N...",
    callback=_make_list_parser(click.INT),
    help="Instead of --edges: the number of fine groups in each coarse group, fastest first.",
)
@click.option("--materials", multiple=True, metavar="NAME...", help="Collapse only these materials.")
@click.option("--homogenise", is_flag=True, help="Write one entry for all the materials.")
@click.option("--name", help="The name of that entry.  [default: homogenised]")
@click.option("--by-entry", is_flag=True, help="Write the source's own entries, such as nuclides.")
@click.option(
    "--format", type=click.Choice(["djx", *FORMATS], case_sensitive=False), help="[default: by the suffix]"
)
@click.option("--legendre-order", type=click.IntRange(0), help="Drop the moments above this order.")
@click.option("--single-spectrum", is_flag=True, help="Write fission with one flux-weighted spectrum.")
@scatter_format_option
@study_options
@common.overwrite_option
@common.cluster_options
@common.library_options
@common.json_option
@common.verbose_option
def run_collapse(
    source: Path, problem: Path, output: Path, reader_options: dict[str, Any], as_json: bool, **options: Any
) -> None:
    """Solve PROBLEM from SOURCE, and write flux-weighted few-group constants for each material.

    With --vary or --cases, as in `xsarchive sweep`, the constants are tabulated over the parameters.
    The report compares k in the fine groups with k from the constants.
    """
    from xsarchive.few_group.collapse import collapse

    with common.show_progress_bars() as progress:
        result = collapse(source, problem, output, progress=progress, **options, **reader_options)
    common.print_report(result.summary(), result.build_report(), as_json)
