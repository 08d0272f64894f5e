"""`xsarchive demo`."""

import tempfile
import time
from pathlib import Path
from typing import Any

import click

from xsarchive import examples
from xsarchive.cli.common import json_option, output_option, print_report, show_progress_bars, verbose_option
from xsarchive_formats.support.atomic_write import open_atomic_directory
from xsarchive_formats.support.formatting import Progress, Report, Table, format_bytes

# For each library, the neural model that suits it and a problem outside its training set.
_CASES = {"uh3-87": ("djinn", "validate/e12"), "pu-618": ("ae-djinn", "validate/f88-50-15-35")}
_VARIATION_COUNT = 12


@click.command("demo")
@click.option(
    "--library", type=click.Choice(examples.LIBRARIES), default="pu-618", help="The built-in library."
)
@output_option("Keep the archives in this new directory.", required=False)
@json_option
@verbose_option
def run_demo(library: str, output: Path | None, as_json: bool) -> None:
    """Make a neural and a bounded archive of a built-in library, and compare them with its full matrices.

    They are compared on a problem outside the training set. This requires the train extra.
    """
    directory_context = tempfile.TemporaryDirectory() if output is None else open_atomic_directory(output)
    with directory_context as directory, show_progress_bars() as progress:
        summary = _compare_models(library, Path(directory), progress)
    print_report(summary, _build_report(summary), as_json)


def _compare_models(name: str, directory: Path, progress: Progress) -> dict[str, Any]:
    from xsarchive.api.conversion import convert
    from xsarchive.api.solving import solve

    neural_model, case = _CASES[name]
    library, problem = examples.library(name), examples.problem(f"{name}/{case}")
    training_problems = [
        examples.problem(problem_name) for problem_name in examples.problem_names(f"{name}/train")
    ]
    options_by_model: dict[str, dict[str, Any]] = {
        neural_model: {"train_on": training_problems, "preset": "quick", "variations": _VARIATION_COUNT},
        "bounded": {},
        "lossless": {},
    }
    archives: dict[str, dict[str, Any]] = {}
    for model, options in options_by_model.items():
        click.echo(f"Making the {model} archive of {name}", err=True)
        path, start_time = directory / f"{model}.djx", time.perf_counter()
        footprint = convert(library, path, model=model, legendre_order=0, progress=progress, **options)
        convert_seconds = time.perf_counter() - start_time
        result = solve(path, problem)
        archives[model] = {
            "file_bytes": footprint.file_bytes,
            "memory_bytes": footprint.memory_bytes,
            "k": result.k,
            "error_estimate": result.error_estimate,
            "seconds": result.seconds,
            "convert_seconds": convert_seconds,
        }
    for metrics in archives.values():
        metrics["error_pcm"] = 1e5 * (metrics["k"] - archives["lossless"]["k"])
    return {
        "library": name,
        "problem": case,
        "dense_bytes": footprint.dense_bytes,
        "nonzero_bytes": footprint.nonzero_bytes,
        "reference_k": examples.reference(f"{name}/{case}").k,
        "archives": archives,
    }


def _build_report(summary: dict[str, Any]) -> Report:
    facts = {
        "dense P0 matrices": format_bytes(summary["dense_bytes"]),
        "their non-zeros": format_bytes(summary["nonzero_bytes"]),
        "problem": f"{summary['problem']}, which is not among the training problems",
        "k from a separate solver": f"{summary['reference_k']:.6f}",
    }
    rows = [
        (
            "full matrices (lossless)" if model == "lossless" else model,
            format_bytes(metrics["file_bytes"]),
            format_bytes(metrics["memory_bytes"]),
            f"{metrics['k']:.6f}",
            f"{metrics['error_pcm']:+.2f}",
            f"{metrics['seconds']:.2f}",
            f"{metrics['convert_seconds']:.1f}",
        )
        for model, metrics in reversed(summary["archives"].items())
    ]
    table = Table(("Archive", "Disk", "Memory", "k", "Error (pcm)", "Solve (s)", "Convert (s)"), rows)
    notes = ["the training was short. `xsarchive examples DIRECTORY` copies the libraries and problems."]
    return Report(f"Demo on {summary['library']}", facts, [table], notes)
