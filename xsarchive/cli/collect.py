"""`xsarchive collect`."""

from pathlib import Path
from typing import Any

import click

from xsarchive.cli import common
from xsarchive_formats.support.formatting import Report


@click.command("collect")
@click.argument("library", type=common.INPUT_FILE)
@click.argument(
    "problems", metavar="PROBLEM...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@common.output_option("The Zarr dataset to write.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Random seed of the variations.")
@click.option(
    "--variations", type=click.IntRange(0), help="Variations of the problems to solve.  [default: 120]"
)
@click.option(
    "--samples", type=click.IntRange(1), help="Cells sampled per material and solve.  [default: 40]"
)
@click.option(
    "--legendre-order", type=click.IntRange(0), help="Keep moments up to this.  [default: as the problems]"
)
@common.library_options
@common.cluster_options
@common.json_option
@common.verbose_option
def run_collect(
    library: Path,
    problems: tuple[Path, ...],
    output: Path,
    reader_options: dict[str, Any],
    as_json: bool,
    **options: Any,
) -> None:
    """Solve problems, and variations of them, into a dataset for `train`.

    A PROBLEM is a file, or a directory of them. Repeat the command to resume an interrupted run.
    """
    from xsarchive.api.training import collect

    with common.show_progress_bars() as progress:
        summary = collect(
            library, problems, output, progress=progress, **common.select_specified(options), **reader_options
        )
    facts = {
        "entries": ", ".join(summary["entries"]),
        "groups": f"{summary['groups']}, moments to P{summary['legendre_order']}",
        "samples": f"{summary['samples']:,} from {summary['cases']:,} solves",
        "validation": f"{summary['held_back']} problems",
        "resumed": f"after {summary['resumed_at']:,} solves" if summary["resumed_at"] else None,
    }
    common.print_report(
        {"output": output, **summary}, Report(f"Wrote {output}", facts, notes=summary["notes"]), as_json
    )
