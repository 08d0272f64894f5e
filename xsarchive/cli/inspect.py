"""`xsarchive inspect`."""

from pathlib import Path

import click

from xsarchive.api.footprint import Footprint
from xsarchive.cli.common import INPUT_FILE, json_option, print_report, verbose_option
from xsarchive_formats.archive.reader import Archive


@click.command("inspect")
@click.argument("archive", type=INPUT_FILE)
@json_option
@verbose_option
def run_inspect(archive: Path, as_json: bool) -> None:
    """Show the contents of ARCHIVE, and its size by component and by entry, on disk and in memory.

    Only the header is read. `xsarchive verify` checks the rest.
    """
    footprint = Footprint.from_archive(Archive(archive))
    print_report(footprint.summary() if as_json else {}, footprint.build_report(), as_json)
