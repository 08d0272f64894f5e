"""The command line. Command NAME is `run_NAME` of the module NAME, which is imported on first use."""

import errno
import gc
import importlib
import logging
import signal
from types import FrameType
from typing import Any

import click

from xsarchive_formats.errors import ResultError, XsArchiveError
from xsarchive_formats.support.formatting import escape_control_characters

COMMANDS = {
    "demo": "Train and evaluate a neural archive on a built-in library.",
    "examples": "Copy the built-in libraries and problems.",
    "convert": "Convert cross-section libraries to a .djx archive.",
    "collect": "Solve problems and save their fluxes for training.",
    "train": "Fit a neural archive to collected fluxes.",
    "solve": "Solve a problem from an archive or a library.",
    "inspect": "Show an archive's contents and sizes.",
    "show": "Print an entry's or a material's cross sections.",
    "diff": "Compare two archives or libraries.",
    "verify": "Check an archive's integrity and accuracy.",
    "export": "Write an archive in another code's format.",
    "sweep": "Solve many variations of a problem.",
    "collapse": "Write flux-weighted few-group constants.",
    "plot": "Plot cross sections, results, footprints and sweeps.",
}
BAD_INPUT, UNUSABLE_RESULT = 2, 3


class _Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that temporary files and workers are cleaned up as they are after Ctrl-C."""


class _CommandError(click.ClickException):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__("\n".join(map(escape_control_characters, message.splitlines())))
        self.exit_code = exit_code  # type: ignore[misc]


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), f"run_{cmd_name}")

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        from xsarchive.parallel.isolation import disable_isolation

        try:
            with disable_isolation():
                return super().invoke(ctx)
        except XsArchiveError as error:
            status = UNUSABLE_RESULT if isinstance(error, ResultError) else BAD_INPUT
            raise _CommandError(str(error), status) from error
        except OSError as error:
            if error.errno == errno.EPIPE:  # click exits silently, as `| head` expects
                raise
            prefix = f"{error.filename}: " if error.filename else ""
            raise _CommandError(f"{prefix}{error.strerror or error}", BAD_INPUT) from error
        except MemoryError as error:
            raise _CommandError(f"this machine ran out of memory. {error}", BAD_INPUT) from error
        except KeyboardInterrupt as error:
            signal_number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
            raise _CommandError("interrupted", 128 + signal_number) from error


@click.group(
    cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="xsarchive", message="xsarchive %(version)s")
def commands() -> None:
    """Compact archives of multigroup cross sections, and S_N solvers that run directly from them.

    Exit status: 0 success, 2 bad input or a damaged file, 3 a result that must not be used.
    """


def _handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
    raise _Terminated


def main() -> None:
    """Run the command line: the entry point of the `xsarchive` script."""
    signal.signal(signal.SIGTERM, _handle_sigterm)
    warning_handler = logging.StreamHandler()
    warning_handler.setLevel(logging.WARNING)  # --verbose adds a handler for the lower levels
    logging.getLogger("xsarchive").addHandler(warning_handler)
    # Dask logs a traceback for a lost connection, which is reported here in one line.
    logging.getLogger("distributed.client").addFilter(lambda record: not record.exc_info)
    try:
        commands(prog_name="xsarchive")
    finally:
        gc.freeze()  # garbage collection of Numba's objects at exit would take a fifth of a short solve
