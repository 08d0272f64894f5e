"""Errors of bounded archives on every reference problem, and of temperature interpolation."""

import argparse
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import xsarchive
from tools.support.benchmarking import SHARED_DATA_DIRECTORY, read_reference_problem
from tools.support.neural_cases import get_library_path
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.support.formatting import Table

# For each omitted temperature in K, the stored ones of a linear and of a quadratic interpolation.
STORED_TEMPERATURES = {600: ((296, 900), (296, 900, 1200)), 900: ((600, 1200), (296, 600, 1200))}
# Bare slabs with thermal, intermediate and fast spectra.
MIXTURES = {
    "solution": {"H1": 0.066, "O16": 0.033, "U235": 6e-5},
    "tight lattice": {"H1": 0.015, "O16": 0.035, "U235": 7e-4, "U238": 0.012},
    "fast oxide": {"O16": 0.03, "U235": 0.003, "U238": 0.012, "Fe56": 0.02},
}


def compare_with_references(store: xsarchive.Store, directory: Path) -> list[object]:
    k_errors, flux_errors = [], []
    for problem in sorted(directory.rglob("*.toml")):
        reference, result = (
            json.loads(problem.with_suffix(".json").read_text()),
            xsarchive.solve(store, read_reference_problem(problem)),
        )
        reference_flux = np.array(reference["region_flux"])
        is_significant = reference_flux > 1e-8 * reference_flux.max(axis=1, keepdims=True)
        k_errors.append(1e5 * abs(result.k - reference["k"]))
        flux_errors.append(abs(result.region_flux[is_significant] / reference_flux[is_significant] - 1).max())
    return [directory.name, len(k_errors), f"{max(k_errors):.2f}", f"{max(flux_errors):.3%}"]


def select_temperatures(library: Library, temperatures: Sequence[float]) -> Library:
    def select_from_entry(entry: Entry) -> Entry:
        states = [entry.info.temperatures.index(temperature) for temperature in temperatures]
        return Entry(
            replace(entry.info, temperatures=tuple(temperatures)), lambda index: entry.read(states[index])
        )

    return library.with_entries(select_from_entry(library.get_entry(name)) for name in library.entries)


def compare_interpolation_rules(library: Library, lattice: Path) -> list[list[str]]:
    rows = []
    for temperature, grids in STORED_TEMPERATURES.items():
        problems: dict[str, Any] = {"cold-p1, heated": read_reference_problem(lattice).to_dict()}
        for name, composition in MIXTURES.items():
            regions = [{"material": "core", "width": 50.0 if name != "solution" else 20.0, "cells": 40}]
            geometry = {"kind": "slab", "left": "vacuum", "right": "reflective", "regions": regions}
            problems[name] = {
                "materials": {"core": {"composition": composition}},
                "geometry": geometry,
                "solver": {"spatial_scheme": "diamond"},
            }
        sphere = {
            "kind": "sphere",
            "right": "vacuum",
            "regions": [{"material": "core", "width": 16.0, "cells": 24}],
        }
        fuel = {"composition": MIXTURES["solution"] | {"U235": 1.3e-4}}
        problems["solution sphere"] = {"materials": {"core": fuel}, "geometry": sphere}
        stores = [xsarchive.open(select_temperatures(library, grid)) for grid in ((temperature,), *grids)]
        for name, problem in problems.items():
            for material in problem["materials"].values():
                material["temperature"] = temperature
            reference, *results = (xsarchive.solve(store, problem) for store in stores)
            cells = [
                (f"{1e5 * ((r.k or 0) - (reference.k or 0)):+.0f}", f"{r.interpolation_error:.0f}")
                for r in results
            ]
            rows.append([f"{name}, {temperature:g} K", *cells[0], *cells[1]])
    return rows


def compute_hot_lattice_error(library: Library, problem: Path, output: Path) -> float:
    """Return the error of k, in pcm, from a bounded archive without the 600 K state."""
    xsarchive.convert(select_temperatures(library, (296, 900, 1200)), output)
    return 1e5 * (
        xsarchive.solve(output, problem).k - json.loads(problem.with_suffix(".json").read_text())["k"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=SHARED_DATA_DIRECTORY)
    data_directory = parser.parse_args().data
    lwr, lattices = (
        xsarchive.read_library(get_library_path(data_directory, "lwr-361")),
        data_directory / "problems" / "lwr-361",
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows, output = [], Path(temporary_directory, "bounded.djx")
        for directory in sorted((data_directory / "problems").iterdir()):
            xsarchive.convert(get_library_path(data_directory, directory.name), output)
            rows.append(compare_with_references(xsarchive.open(output), directory))
        print(Table(["library", "problems", "worst k, pcm", "worst group flux"], rows))
        k_error = compute_hot_lattice_error(lwr, lattices / "hot-p3.toml", output)
        print(f"\nhot-p3 without 600 K: {k_error:+.1f} pcm\n")
    print(
        Table(
            ["pcm", "linear", "estimate", "quadratic", "estimate"],
            compare_interpolation_rules(lwr, lattices / "cold-p1.toml"),
        )
    )


if __name__ == "__main__":
    main()
