"""The sizes and times of archives whose entries share a basis or packs, beside the same entries apart."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import xsarchive
from tools.support.benchmarking import SHARED_DATA_DIRECTORY, measure_min_seconds
from tools.support.neural_cases import get_library_path
from tools.support.related_libraries import build_blends, build_few_group_library, build_random_mixtures
from xsarchive.parallel.encoding import open_entry_mapper
from xsarchive_formats.data.library import Library
from xsarchive_formats.support.formatting import Table
from xsarchive_training.bounded import write_bounded

CASES = ("mixtures", "blends-87", "blends-618", "few-group", "unrelated")
COLUMNS = (
    "case",
    "entries",
    "bytes",
    "apart",
    "ratio",
    "convert s",
    "apart s",
    "verify",
    "open s",
    "solve / apart",
)


def build_library(case: str, data_directory: Path, count: int | None) -> Library:
    """Return the library of `case`. `count` overrides the number of mixtures or few-group entries."""
    if case == "few-group":
        return build_few_group_library(count or 10_000, 8)
    name = {"blends-87": "uh3-87", "blends-618": "pu-618"}.get(case, "lwr-361")
    nuclides = xsarchive.read_library(get_library_path(data_directory, name))
    if case == "unrelated":
        return nuclides
    if case == "mixtures":
        return build_random_mixtures(nuclides, count or 200)
    nuclides, fractions = nuclides.truncate_moments(0), np.linspace(0, 1, 28)
    if case == "blends-618":
        fissile = 0.70 + 0.27 * fractions
        return build_blends(nuclides, ["Pu241", "Pu240"], 0.049 * np.column_stack([fissile, 1 - fissile]))
    enrichment = 0.01 + 0.27 * fractions
    weights = 0.027 * np.column_stack([enrichment, 1 - enrichment, np.full(28, 3)])
    return build_blends(nuclides, ["U235", "U238", "H1"], weights)


def build_problem(names: list[str]) -> dict[str, object]:
    """Return a reflected slab with one region for each of the entries `names`."""
    return {
        "geometry": {
            "kind": "slab",
            "left": "reflective",
            "right": "vacuum",
            "regions": [{"material": name, "width": 4.0, "cells": 40} for name in names],
        },
        "materials": {name: {"composition": {name: 1.0}} for name in names},
        "solver": {"spatial_scheme": "diamond"},
    }


def measure_case(case: str, library: Library, directory: Path, apart_count: int) -> list[object]:
    """Return the row of `COLUMNS`. Only `apart_count` entries are encoded apart, and scaled to the rest."""
    shared_path, apart_path = directory / "shared.djx", directory / "apart.djx"
    start_time = time.perf_counter()
    shared_bytes = xsarchive.convert(library, shared_path).file_bytes
    shared_seconds = time.perf_counter() - start_time
    names = list(library.entries)[:apart_count]
    scale, start_time = len(library.entries) / len(names), time.perf_counter()
    with open_entry_mapper(library.groups, None, None) as mapper:
        write_bounded(
            apart_path, library.with_entries(map(library.get_entry, names)), share=None, mapper=mapper
        )
    apart_seconds, apart_bytes = scale * (time.perf_counter() - start_time), scale * apart_path.stat().st_size
    failures = xsarchive.verify(shared_path, against=library).failures
    last_name = list(library.entries)[-1]
    calls: list[Callable[[], object]] = [
        lambda: xsarchive.Archive(shared_path).load_operators(last_name, 0, 64)
    ]
    if case != "unrelated":
        problem = xsarchive.Problem.from_dict(build_problem(names[:4]))
        calls += [
            partial(xsarchive.solve, xsarchive.open(path), problem) for path in (shared_path, apart_path)
        ]
    open_seconds, *solve_seconds = measure_min_seconds(*calls, repeats=3)
    command = [sys.executable, "-m", "xsarchive", "inspect", str(shared_path)]
    (inspect_seconds,) = measure_min_seconds(
        partial(subprocess.run, command, check=True, capture_output=True), repeats=3
    )
    return [
        case,
        f"{len(library.entries):,}",
        f"{shared_bytes:,}",
        f"{apart_bytes:,.0f}",
        f"{apart_bytes / shared_bytes:.1f}",
        f"{shared_seconds:.1f}",
        f"{apart_seconds:.1f}",
        "FAILED" if failures else "passed",
        f"{open_seconds:.2f}",
        f"{solve_seconds[0] / solve_seconds[1]:.2f}" if solve_seconds else "-",
        f"{inspect_seconds:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED_DATA_DIRECTORY)
    parser.add_argument("--case", choices=CASES, action="append", help="the default is all")
    parser.add_argument("--count", type=int, help="the number of mixtures or few-group entries")
    parser.add_argument("--apart-count", type=int, default=200, help="the entries that are encoded apart")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            measure_case(
                case, build_library(case, options.data, options.count), Path(directory), options.apart_count
            )
            for case in options.case or CASES
        ]
    print(Table([*COLUMNS, "inspect s"], rows))


if __name__ == "__main__":
    main()
