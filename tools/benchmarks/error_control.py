"""The time of error control in 1-D: on the problems of converged/, and against diamond difference."""

import argparse
import json
from functools import partial
from typing import Any

import xsarchive
from tools.support.benchmarking import BenchmarkWorkspace, measure_min_seconds

SLAB = "pu-618/train/f85"


def main() -> None:
    workspace = BenchmarkWorkspace(argparse.ArgumentParser(description=__doc__))
    data_directory = workspace.options.data
    for path in sorted((data_directory / "converged").glob("*.toml")):
        problem, expected = (
            xsarchive.Problem.from_file(path),
            json.loads(path.with_suffix(".json").read_text()),
        )
        if problem.geometry.kind != "xy":
            solve = partial(xsarchive.solve, xsarchive.open(data_directory / expected["library"]), problem)
            result = solve()
            k_error = "" if result.k is None else f", k {1e5 * (result.k - expected['k']):+.1f} pcm"
            print(f"{path.stem:14} {measure_min_seconds(solve, repeats=3)[0]:.2f} s{k_error}")
    store = xsarchive.open(workspace.ensure_archive(SLAB, "bounded"))
    settings: dict[str, dict[str, Any]] = {
        "diamond, S8": {},
        "error control, S8": {"spatial_scheme": "auto"},
        "error control": {"spatial_scheme": "auto", "angles": None},
    }
    problems = [
        xsarchive.Problem.from_dict(workspace.load_problem_dict(SLAB, **each)) for each in settings.values()
    ]
    times = measure_min_seconds(*(partial(xsarchive.solve, store, problem) for problem in problems))
    for title, seconds in zip(settings, times, strict=True):
        print(f"618-group slab, {title}: {seconds:.3f} s, {seconds / times[0]:.1f}x")


if __name__ == "__main__":
    main()
