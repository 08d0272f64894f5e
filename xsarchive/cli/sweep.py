"""`xsarchive sweep`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from xsarchive.cli import common
from xsarchive_formats.errors import ResultError


def _parse_bracket(
    ctx: click.Context, option: click.Parameter, text: str | None
) -> tuple[str, float, float] | None:
    if text is None:
        return None
    name, _, bounds = text.rpartition("=")
    try:
        low, high = map(float, bounds.split(":"))
    except ValueError:
        raise click.BadParameter(f"expected NAME=LOW:HIGH, not {text!r}") from None
    return name, low, high


def study_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --vary, --cases, --critical and --target-k to a `VariadicOptionCommand`."""
    vary = click.option(
        "--vary",
        multiple=True,
        metavar="NAME=VALUES...",
        callback=common.parse_assignments,
        help="Parameters to vary.",
    )
    cases = click.option(
        "--cases", type=common.INPUT_FILE, help="A CSV table: a column for each NAME, a row for each case."
    )
    critical = click.option(
        "--critical",
        metavar="NAME=LOW:HIGH",
        callback=_parse_bracket,
        help="Search this for k = 1 in each case.",
    )
    target_k = click.option("--target-k", type=float, help="The k to search for.  [default: 1]")
    return vary(cases(critical(target_k(command))))


@click.command("sweep", cls=common.VariadicOptionCommand)
@common.source_and_problem_arguments
@common.output_option("The Zarr directory to write, or to resume.")
@study_options
@click.option("--samples", type=click.IntRange(1), help="Solve this many seeded points, not the grid.")
@click.option("--seed", type=click.IntRange(0), help="The sample's seed.  [default: 0]")
@click.option("--csv", type=click.Path(path_type=Path), help="The summary.  [default: RESULTS.csv]")
@common.overwrite_option
@common.cluster_options
@common.library_options
@common.json_option
@common.verbose_option
def run_sweep(
    source: Path, problem: Path, output: Path, reader_options: dict[str, Any], as_json: bool, **options: Any
) -> None:
    """Solve variations of PROBLEM from SOURCE, an archive or a library file.

    \b
    NAME is one of
      fuel.width            the width of each region of material fuel
      region2.width         the width of the second region
      fuel.temperature      in kelvin
      temperature           the same, in every material
      fuel.state.burnup     a coordinate of its state
      fuel.density          a factor on all of its densities, varied ones too
      fuel.U235             one entry's density
      fuel.U235/U235+U238   one entry's share of a fixed sum
      solver.angles         any number in the problem file, by its path
      NAME=NAME             linked: both take the same value

    \b
    VALUES is one of
      1,1.5,2               a list
      1:2:11                11 points from 1 to 2
      1:100:3:log           3 points in equal ratios
      1:2                   a range, with --samples

    Failed and untrusted cases are recorded with empty results, and the exit status is 3 only if no case
    is usable. Repeat the command to resume an interrupted sweep.
    """
    from xsarchive.studies.sweep import get_default_csv_path, sweep

    with common.show_progress_bars() as progress:
        results = sweep(source, problem, output, progress=progress, **options, **reader_options)
    summary, text_report = results.summary(), results.build_report()
    csv_path = options["csv"] or get_default_csv_path(output)
    common.print_report(
        summary | {"csv": csv_path},
        replace(text_report, facts={**text_report.facts, "summary": csv_path}),
        as_json,
    )
    if not summary["ok"]:
        raise ResultError("no case gave a usable result")
