"""`xsarchive train`, and its options, which `convert` shares."""

from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import click

from xsarchive.cli import common
from xsarchive_formats.support.formatting import Report, Table, format_bytes
from xsarchive_training.neural.settings import PRESETS, TrainSettings

_SETTINGS = {setting.name: setting for setting in fields(TrainSettings)}


def _make_setting_option(setting: Field[Any]) -> Callable[[Any], Any]:
    """Return the option for `setting`. Its default is None, so that a preset's value applies."""
    name, kind = setting.name.replace("_", "-"), setting.metadata["kind"]
    default = {True: "on", False: "off"}[bool(setting.default)] if kind is bool else setting.default
    help_text = setting.metadata["help"] + ("" if default is None else f"  [default: {default}]")
    if kind is bool:
        return click.option(f"--{name}/--no-{name}", default=None, help=help_text)
    return click.option(
        f"--{name}", type=click.Choice(setting.metadata["allowed"]) if kind is str else kind, help=help_text
    )


_PRESET_OPTION = click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    help="quick: a few seconds of training. paper: the published design.",
)
# All settings but --model, whose choices differ between `train` and `convert`.
training_options = common.group_options(
    "training",
    {"preset": _PRESET_OPTION}
    | {name: _make_setting_option(setting) for name, setting in _SETTINGS.items() if name != "model"},
)


@click.command("train")
@click.argument("dataset", metavar="FLUX.zarr", type=common.INPUT_DIRECTORY)
@common.output_option("The archive to write.")
@click.option(
    "--library",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="The cross sections of a plain Zarr dataset of fluxes and compositions (repeatable).",
)
@common.library_options
@common.overwrite_option
@_make_setting_option(_SETTINGS["model"])
@training_options
@common.json_option
@common.verbose_option
def run_train(
    dataset: Path,
    output: Path,
    library: tuple[Path, ...],
    reader_options: dict[str, Any],
    model: str | None,
    overwrite: bool,
    training: dict[str, Any],
    as_json: bool,
) -> None:
    """Fit a neural archive to a dataset, and evaluate it on the dataset's validation problems.

    Repeat the command to resume an interrupted run after the last completed model.
    """
    from xsarchive.api.training import train

    with common.show_progress_bars() as progress:
        summary = train(
            dataset,
            output,
            library=library or None,
            overwrite=overwrite,
            progress=progress,
            model=model or TrainSettings.model,
            **training,
            **reader_options,
        )
    common.print_report({"output": output, **summary}, _build_report(output, summary), as_json)


def _build_report(output: Path, summary: Mapping[str, Any]) -> Report:
    validation = summary["validation"]

    def format_error(name: str, template: str) -> str | None:
        return None if validation[name] is None else template.format(validation[name])

    facts = {
        "size": f"{format_bytes(summary['bytes'])}, model {summary['model']}",
        "validation problems": "{problems}: {converged} converged, {trusted} trusted".format_map(validation),
        "worst error in k": format_error("k_pcm", "{:.1f} pcm"),
        "worst cell's scattering rate": format_error("scatter_rate", "{:.3%}"),
        "worst cell's fission production": format_error("fission_production", "{:.3%}"),
        "worst group flux": format_error("group_flux", "{:.2%}"),
    }
    fractions = [(name, f"{fraction:.3%}") for name, fraction in validation["misplaced_source"].items()]
    tables = [Table(("model", "source misplaced in validation samples"), fractions)]
    if trials := summary.get("search"):
        tables.append(
            Table(list(trials[0]), [list(trial.values()) for trial in trials], label_column_count=0)
        )
    notes = [] if validation["problems"] else ["the dataset has no problems, so k was not validated"]
    return Report(f"Wrote {output}", facts, tables, notes)
