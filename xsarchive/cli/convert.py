"""`xsarchive convert`."""

from pathlib import Path
from typing import Any

import click

from xsarchive.cli import common
from xsarchive.cli.train import training_options
from xsarchive_formats.archive.reader import MODELS


@click.command("convert", cls=common.VariadicOptionCommand)
@click.argument(
    "libraries", metavar="LIBRARY...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@common.output_option("The archive to write.")
@common.overwrite_option
@click.option("--model", type=click.Choice(MODELS), help="How to store the matrices.  [default: bounded]")
@click.option("--tolerance", type=float, help="bounded: each element's relative error.  [default: 0.001]")
@click.option("--exclude", multiple=True, metavar="NAME", help="Omit this entry (repeatable).")
@click.option(
    "--replace", is_flag=True, help="Let an entry replace that of the same name in an earlier file."
)
@click.option("--legendre-order", type=click.IntRange(0), help="Drop the moments above this order.")
@common.library_options
@common.cluster_options
@common.json_option
@common.verbose_option
@click.option(
    "--train-on",
    multiple=True,
    metavar="PROBLEM...",
    type=click.Path(exists=True, path_type=Path),
    help="Neural models: problem files, or directories of them. The options below are also for these models.",
)
@click.option("--variations", type=click.IntRange(0), help="Variations of those problems to solve.")
@click.option(
    "--dataset", type=click.Path(path_type=Path), help="Directory that stores the fluxes, for resuming."
)
@training_options
def run_convert(
    libraries: tuple[Path, ...],
    output: Path,
    reader_options: dict[str, Any],
    training: dict[str, Any],
    as_json: bool,
    **options: Any,
) -> None:
    """Convert library files to one archive.

    A LIBRARY is OpenMC MGXS HDF5, OpenSn, ISOTXS, GENDF, MATXS, ISOXML, Serpent's _res.m or .coe, .npz,
    or a lossless or bounded archive.
    A directory stands for the library files in it. With a neural model this is `collect` and then `train`.

    To edit an archive, give it first: `convert OLD.djx MORE.h5 -o NEW.djx` copies its entries unchanged.
    """
    from xsarchive.api.conversion import convert

    with common.show_progress_bars() as progress:
        footprint = convert(
            libraries,
            output,
            progress=progress,
            **common.select_specified(options),
            **reader_options,
            **training,
        )
    common.print_report({"output": output, **footprint.summary()}, footprint.build_overview(), as_json)
