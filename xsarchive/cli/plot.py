"""`xsarchive plot`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from xsarchive.cli.common import INPUT_DIRECTORY, INPUT_FILE, output_option, overwrite_option, verbose_option
from xsarchive.cli.show import selection_arguments
from xsarchive_formats.support.atomic_write import reserve_output


def _figure_options(command: Callable[..., None]) -> Callable[..., None]:
    return output_option("The figure to write: .png, .svg, .pdf or .jpg.")(overwrite_option(command))


@click.group("plot")
def run_plot() -> None:
    """Plot cross sections, results, footprints and sweeps."""


def _write_plot(name: str, output: Path, *inputs: Any, overwrite: bool, **options: Any) -> None:
    from xsarchive import plots
    from xsarchive.plots.figures import FIGURE_KIND, get_figure_format

    input_paths = [item for item in (*inputs, *options.values()) if isinstance(item, Path)]
    with reserve_output(output, FIGURE_KIND, input_paths, overwrite):
        get_figure_format(output)
        plots.save(getattr(plots, name)(*inputs, **options), output, overwrite=overwrite)


@run_plot.command("cross-sections")
@selection_arguments
@_figure_options
@click.option("--axis", metavar="NAME", help="Plot against temperature, sigma_zero or a state axis.")
@click.option(
    "--group", "groups", type=int, multiple=True, help="With --axis: plot this group, from 1 (repeatable)."
)
@verbose_option
def plot_cross_sections(
    source: Path, entry: str | None, output: Path, selection: dict[str, Any], **options: Any
) -> None:
    """Cross sections against energy or a state axis.

    SOURCE, ENTRY and the options that select the data are those of `xsarchive show`.
    """
    _write_plot("cross_sections", output, source, entry, **selection, **options)


@run_plot.command("flux")
@click.argument("result", type=INPUT_FILE)
@_figure_options
@click.option(
    "--group", "groups", type=int, multiple=True, help="Plot this group, counted from 1 (repeatable)."
)
@verbose_option
def plot_flux(result: Path, output: Path, **options: Any) -> None:
    """Flux and rates along the geometry, or maps in x-y.

    RESULT is a file from `xsarchive solve -o`.
    """
    _write_plot("flux", output, result, **options)


@run_plot.command("spectrum")
@click.argument("result", type=INPUT_FILE)
@_figure_options
@click.option(
    "--reference", type=INPUT_FILE, help="Add the error against this result, or .json with region_flux."
)
@click.option(
    "--region", "regions", type=int, multiple=True, help="Plot this region, counted from 1 (repeatable)."
)
@verbose_option
def plot_spectrum(result: Path, output: Path, reference: Path | None, **options: Any) -> None:
    """Each region's spectrum, and its error.

    RESULT is a file from `xsarchive solve -o`. By default the first ten regions are plotted.
    """
    _write_plot("spectrum", output, result, reference, **options)


@run_plot.command("footprint")
@click.argument("archive", type=INPUT_FILE)
@_figure_options
@verbose_option
def plot_footprint(archive: Path, output: Path, **options: Any) -> None:
    """An archive's size by component."""
    _write_plot("footprint", output, archive, **options)


@run_plot.command("operator")
@click.argument("source", type=INPUT_FILE)
@click.argument("entry")
@_figure_options
@click.option("--moment", type=click.IntRange(0), default=0, help="The Legendre moment of scattering.")
@click.option("--fission", is_flag=True, help="Plot the fission matrix instead.")
@click.option("--temperature", type=float, help="Use the nearest stored temperature (K).  [default: lowest]")
@verbose_option
def plot_operator(source: Path, entry: str, output: Path, **options: Any) -> None:
    """A matrix's elements, and how they are stored.

    SOURCE is an archive or a library file, and ENTRY one of its nuclides or materials.
    """
    _write_plot("operator", output, source, entry, **options)


@run_plot.command("sweep")
@click.argument("results", type=INPUT_DIRECTORY)
@_figure_options
@click.option(
    "--quantity", metavar="COLUMN", help="A column of the CSV summary.  [default: k, or what was searched]"
)
@verbose_option
def plot_sweep(results: Path, output: Path, **options: Any) -> None:
    """A sweep's results against its parameters."""
    _write_plot("sweep", output, results, **options)
