"""Self-shielded k against continuous energy, the error of compression, and the cost of shielding."""

import argparse
import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xsarchive
from tools.support.benchmarking import BenchmarkWorkspace, measure_min_seconds
from xsarchive_formats.support.formatting import Table
from xsarchive_runtime.solver import solve_problem

METHODS = {"none": 100, "mixture": 100, "geometry": 20}  # with the k_accuracy of each, in pcm


def solve_with_method(store: xsarchive.Store, path: Path, method: str, **settings: Any) -> xsarchive.Result:
    """Solve the problem at `path` with `self_shielding = method`, even if its tables are too short."""
    problem = xsarchive.Problem.from_file(path)
    problem = replace(problem, solver=replace(problem.solver, self_shielding=method, **settings))
    return xsarchive.solve(store, problem, allow_untrusted=method != "geometry")


def compare_with_references(store: xsarchive.Store, tables: xsarchive.Store, directory: Path) -> None:
    """Print the error in k of each method, and the difference between `store` and the full `tables`."""
    rows, eigenvalues, references = [], {}, {}
    for path in sorted(directory.glob("*.toml")):
        reference = references[path.stem] = json.loads(path.with_suffix(".json").read_text())
        results = [
            solve_with_method(store, path, method, k_accuracy=accuracy)
            for method, accuracy in METHODS.items()
        ]
        eigenvalues[path.stem] = results[-1].k or 0
        exact_k = (
            solve_problem(
                tables, xsarchive.Problem.from_file(path), start=results[-1], estimate_error=False
            ).k
            or 0
        )
        errors = [f"{1e5 * ((result.k or 0) - reference['k']):+,.0f}" for result in results]
        compression = f"{1e5 * (eigenvalues[path.stem] - exact_k):+.1f}"
        rows.append([path.stem, f"{1e5 * reference['k_sigma']:.0f}", *errors, compression])
    print(Table(["Error in k, pcm", "Reference sigma", *METHODS, "Compression"], rows))
    cold, hot = references["pin-cold"], references["pin-hot"]
    print(
        f"\nDoppler difference: {1e5 * (eigenvalues['pin-hot'] - eigenvalues['pin-cold']):+,.0f} pcm; "
        f"continuous energy {1e5 * (hot['k'] - cold['k']):+,.0f} "
        f"+/- {1e5 * math.hypot(hot['k_sigma'], cold['k_sigma']):.0f}\n"
    )


def measure_cost(store: xsarchive.Store, paths: list[Path]) -> None:
    """Print the time of a solve with and without shielding, once its entries are decoded."""
    rows = []
    for path in paths:
        solves = [partial(solve_with_method, store, path, method) for method in ("none", "geometry")]
        unshielded, shielded = measure_min_seconds(*solves, repeats=3)
        rows.append([path.stem, f"{unshielded:.3f}", f"{shielded:.3f}", f"{shielded / unshielded:.2f}"])
    print(Table(["Seconds", "none", "geometry", "Ratio"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost", action="store_true", help="measure times instead of errors")
    options = BenchmarkWorkspace(parser).options
    tapes = sorted((options.data / "libraries" / "shielded-361").glob("*.gendf.gz"))
    paths = {model: options.work / f"shielded-361-{model}.djx" for model in ("bounded", "lossless")}
    for model in ("bounded",) if options.cost else paths:
        if not paths[model].exists():
            xsarchive.convert(tapes, paths[model], model=model)
    store, directory = xsarchive.open(paths["bounded"]), options.data / "shielded"
    if options.cost:
        measure_cost(store, [*sorted(directory.glob("*.toml")), directory / "depleted" / "train" / "01.toml"])
    else:
        compare_with_references(store, xsarchive.open(paths["lossless"]), directory)


if __name__ == "__main__":
    main()
