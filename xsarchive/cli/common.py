"""Shared parts of the commands: file arguments, --json, --verbose, progress bars and reader options."""

import functools
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from xsarchive_formats.support.formatting import Progress, Report, escape_control_characters, to_builtin

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
INPUT_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace an output file that this kind of command did not write."
)


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, since messages contain names read from files."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


@contextmanager
def _log_verbosely() -> Iterator[None]:
    """Write the INFO and DEBUG records of the `xsarchive` logger to standard error."""
    logger, handler = logging.getLogger("xsarchive"), logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    handler.addFilter(lambda record: record.levelno < logging.WARNING)  # `main` handles the other levels
    previous_level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _configure_logging(ctx: click.Context, option: click.Parameter, verbose: bool) -> None:
    if verbose:
        ctx.find_root().with_resource(_log_verbosely())


verbose_option = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_configure_logging,
    help="Log stages and iterations to standard error.",
)


class VariadicOptionCommand(click.Command):
    """A command whose options with a metavar ending in "..." take all arguments up to the next option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        variadic_flags = {
            flag for option in self.params if (option.metavar or "").endswith("...") for flag in option.opts
        }
        expanded_args: list[str] = []
        flag = None
        for argument in args:
            if argument.startswith("-"):
                flag = argument.partition("=")[0]
            elif flag in variadic_flags and expanded_args[-1] != flag:
                expanded_args.append(flag)
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)


def output_option(help_text: str, required: bool = True) -> Callable[[Any], Any]:
    """Return the decorator that adds -o/--output. Call `reserve_output` on it before any long work."""
    return click.option("-o", "--output", type=click.Path(path_type=Path), required=required, help=help_text)


def source_and_problem_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Add the arguments SOURCE and PROBLEM."""

    def check_argument_order(ctx: click.Context, argument: click.Parameter, source: Path) -> Path:
        if source.suffix.lower() == ".toml":
            raise click.BadParameter("the archive or library comes first, and the problem file second")
        return source

    source = click.argument("source", type=INPUT_FILE, callback=check_argument_order)
    return source(click.argument("problem", type=INPUT_FILE)(command))


def print_report(data: Mapping[str, Any], text_report: Report | str, as_json: bool) -> None:
    """Print `data` as JSON if `as_json`, and otherwise the text report, to standard output."""
    click.echo(format_json(data) if as_json else str(text_report))


def format_json(data: Mapping[str, Any]) -> str:
    """Serialise `data` as strict JSON, in which NaN and infinity become null."""
    return json.dumps(to_builtin(data, keep_none=True, nonfinite_to_none=True), default=str)


@contextmanager
def show_progress_bars() -> Iterator[Progress]:
    """Yield a `progress(stage, done, total)` that draws on standard error for stages over 1 s."""
    from tqdm import tqdm

    bar: Any = None

    def update_progress(stage: str, done: int, total: int) -> None:
        nonlocal bar
        stage = escape_control_characters(stage)
        if bar is None or bar.desc != stage or done < bar.n:
            if bar is not None:
                bar.close()
            # Update less often when standard error is a log file.
            interval = 0.1 if sys.stderr.isatty() else 5
            bar = tqdm(desc=stage, initial=done, delay=1, mininterval=interval, maxinterval=30, unit="")
        bar.total = total or None
        bar.update(done - bar.n)

    try:
        yield update_progress
    finally:
        if bar is not None:
            bar.close()


def parse_assignments(ctx: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    """Parse the values of a repeatable NAME=VALUE option (a click callback)."""
    values: dict[str, str] = {}
    for pair in pairs:
        name, _, value = (part.strip() for part in pair.rpartition("="))
        if not (name and value):
            raise click.BadParameter(f"expected {str(option.metavar).rstrip('.')}, not {pair!r}")
        if name in values:
            raise click.BadParameter(f"{name!r} is given twice")
        values[name] = value
    return values


def parse_number_assignments(
    ctx: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, float]:
    """Parse the values of a repeatable NAME=NUMBER option (a click callback)."""
    pairs = parse_assignments(ctx, option, values)
    return {name: click.FLOAT(value, option, ctx) for name, value in pairs.items()}


state_option = click.option(
    "--state",
    multiple=True,
    metavar="AXIS=VALUE",
    callback=parse_number_assignments,
    help="Interpolate to this coordinate of a state axis, such as burnup=12 (repeatable).",
)


def _parse_sigma_zeros(
    ctx: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> float | dict[str, float]:
    if len(values) == 1 and "=" not in values[0]:
        return click.FLOAT(values[0], option, ctx)
    return parse_number_assignments(ctx, option, values)


READER_OPTIONS = {
    "select": click.option("--select", multiple=True, metavar="NAME", help="Keep this entry (repeatable)."),
    "rename": click.option(
        "--rename",
        multiple=True,
        metavar="OLD=NEW",
        callback=parse_assignments,
        help="Rename an entry (repeatable).",
    ),
    "accept_defects": click.option(
        "--accept-defect",
        "accept_defects",
        multiple=True,
        metavar="CODE",
        help="Solve despite this defect of an entry, and report it as a note (repeatable).",
    ),
    "sigma_zero": click.option(
        "--sigma-zero",
        multiple=True,
        metavar="[NAME=]BARNS",
        callback=_parse_sigma_zeros,
        help="GENDF, MATXS: keep one background cross section, for all or by name (repeatable).",
    ),
    "thermal": click.option(
        "--thermal", metavar="WHICH", help="GENDF, MATXS: none, free, an MT number or a MATXS name."
    ),
    "isotxs_ordering": click.option(
        "--isotxs-ordering", type=click.Choice(["standard", "njoy"]), help="ISOTXS: the order of moments."
    ),
    "average_angles": click.option(
        "--average-angles", is_flag=True, default=None, help="OpenMC: average angle-dependent data."
    ),
    "scatter_normalisation": click.option(
        "--scatter-normalisation",
        type=click.Choice(["absorption", "stored"]),
        help="OpenMC: scale scattering to the total less absorption, or keep it.  [default: absorption]",
    ),
}


def group_options(key: str, options: Mapping[str, Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """Return a decorator that adds `options` and passes the specified ones as the dict `key`."""

    def add_options(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def call_with_group(**values: Any) -> None:
            specified = select_specified({name: values.pop(name) for name in options})
            command(**{key: specified}, **values)

        return functools.reduce(
            lambda inner, option: option(inner), reversed(list(options.values())), call_with_group
        )

    return add_options


def select_specified(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the user specified, so that the others keep the API's defaults."""
    return {name: value for name, value in options.items() if value not in (None, (), {})}


library_options = group_options("reader_options", READER_OPTIONS)


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --jobs and --scheduler, for `xsarchive.parallel`."""
    jobs = click.option("-j", "--jobs", type=click.IntRange(1), help="Local processes.  [default: all cores]")
    scheduler = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    return jobs(scheduler(command))
