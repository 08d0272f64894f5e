"""`xsarchive examples`."""

from pathlib import Path

import click

from xsarchive import examples
from xsarchive.cli.common import json_option, print_report, verbose_option
from xsarchive_formats.support.formatting import Report


@click.command("examples")
@click.argument("directory", metavar="DIRECTORY", type=click.Path(path_type=Path))
@json_option
@verbose_option
def run_examples(directory: Path, as_json: bool) -> None:
    """Copy the built-in libraries, problems and reference solutions to a new or empty DIRECTORY."""
    examples.copy(directory)
    libraries = [examples.library(name).name for name in examples.LIBRARIES]
    problems = [f"{name}.toml" for name in examples.problem_names()]
    facts = {
        "libraries": ", ".join(libraries),
        "problems": len(problems),
        "start with": directory / "README.md",
    }
    data = {"folder": directory, "libraries": libraries, "problems": problems}
    print_report(data, Report(f"Copied the examples to {directory}", facts), as_json)
