"""`xsarchive solve`."""

from pathlib import Path
from typing import Any

import click

from xsarchive.cli import common
from xsarchive_formats.errors import UntrustedError
from xsarchive_formats.support.atomic_write import open_atomic_path, reserve_output
from xsarchive_runtime.results.result_files import RESULT_KIND


@click.command("solve")
@common.source_and_problem_arguments
@common.output_option("Save the whole result as .npz, or the report as .json.", required=False)
@common.overwrite_option
@click.option("--allow-untrusted", is_flag=True, help="Return an untrusted result, marked as such.")
@common.library_options
@common.json_option
@common.verbose_option
def run_solve(
    source: Path,
    problem: Path,
    output: Path | None,
    overwrite: bool,
    allow_untrusted: bool,
    reader_options: dict[str, Any],
    as_json: bool,
) -> None:
    """Solve PROBLEM, a TOML file, from SOURCE, an archive or a library file.

    The exit status is 3 if the iteration does not converge, or the result is untrusted.
    """
    from xsarchive.api.solving import solve
    from xsarchive.inputs import as_problem, as_store
    from xsarchive_runtime.results.result import build_result_report

    if output is not None:
        reservation = reserve_output(output, RESULT_KIND, [source, problem], overwrite)
        click.get_current_context().with_resource(reservation)
    validated_problem, store = as_problem(problem), as_store(source, **reader_options)
    try:
        with common.show_progress_bars() as progress:
            result = solve(
                store,
                problem if problem.is_file() else validated_problem,
                allow_untrusted=allow_untrusted,
                progress=progress,
            )
    except UntrustedError as error:
        raise UntrustedError(f"{error}. To see the result regardless, add --allow-untrusted") from error
    summary = result.summary()
    if output is not None and output.suffix.lower() == ".json":
        with open_atomic_path(output) as temporary_path:
            temporary_path.write_text(common.format_json(summary))
    elif output is not None:
        result.save(output, overwrite=overwrite)
    common.print_report(summary, build_result_report(result), as_json)
