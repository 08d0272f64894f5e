"""`xsarchive export`."""

from pathlib import Path
from typing import Any

import click

from xsarchive.cli import common

FORMATS = ("openmc", "opensn", "isotxs", "npz", "onnx", "native")
scatter_format_option = click.option(
    "--scatter-format",
    type=click.Choice(["legendre", "tabular"]),
    default="legendre",
    help="OpenMC: tabular is non-negative and keeps the mean cosine.",
)


@click.command("export")
@click.argument("archive", type=common.INPUT_FILE)
@common.output_option(
    "The file to write; a directory for native, and for opensn and onnx if the name has no suffix."
)
@click.option(
    "--format",
    type=click.Choice(FORMATS, case_sensitive=False),
    help="[default: by the suffix .h5, .xs, .isotxs, .npz or .onnx]",
)
@click.option("--problem", type=common.INPUT_FILE, help="Write this problem's mixed materials.")
@click.option(
    "--composition",
    multiple=True,
    metavar="NAME=DENSITY",
    callback=common.parse_number_assignments,
    help="Write one material, mixed from these entries (repeatable).",
)
@click.option(
    "--select", multiple=True, metavar="NAME", help="Write only this entry or material (repeatable)."
)
@click.option(
    "--temperature", type=float, metavar="KELVIN", help="Write this temperature, whatever the problem states."
)
@common.state_option
@click.option("--legendre-order", type=click.IntRange(0), help="Drop the moments above this order.")
@click.option(
    "--single-spectrum",
    is_flag=True,
    help="Write fission with one spectrum, weighted by the flux of --problem.",
)
@scatter_format_option
@click.option(
    "--target-cpu",
    metavar="LEVEL",
    help="Native: the oldest processor to support, x86-64 or x86-64-v2 to -v4.  [default: this machine's]",
)
@common.overwrite_option
@common.json_option
@common.verbose_option
def run_export(archive: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Write an archive in another code's format.

    Lossless and bounded archives, and library files, export to OpenMC MGXS HDF5, OpenSn, ISOTXS or .npz.
    Any model's flux-to-source operator exports to ONNX, or to a native library for C, C++ and Fortran.
    The report lists what the format cannot represent.
    """
    from xsarchive.api.exporting import export

    with common.show_progress_bars() as progress:
        export_result = export(archive, output, progress=progress, **options)
    common.print_report(export_result.summary(), export_result.build_report(), as_json)
