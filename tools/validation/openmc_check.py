"""Run real OpenMC, in multigroup mode, on original libraries and on exported bounded archives.

Install it with `micromamba create -p DIR -c conda-forge openmc`, and pass DIR/bin/openmc.
The exit status is 1 if any two results are over three standard deviations apart.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

import xsarchive
from tools.support.benchmarking import SHARED_DATA_DIRECTORY
from tools.support.openmc_model import Estimate, OpenmcRunner
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.readers.fission import add_delayed_fission
from xsarchive_formats.readers.merge import read_libraries
from xsarchive_formats.support.formatting import Table
from xsarchive_runtime.problem.geometry_1d import Geometry, Region
from xsarchive_runtime.problem.problem import Mixture, Problem, Settings

ANGLE_COUNT, REFINEMENT_FACTOR = 128, 4
ENTRIES_AND_MATERIALS = ("nuclides", "materials")


class OpenmcCase(NamedTuple):
    name: str
    source: list[Path] | Library  # OpenMC files are also run as they are
    problem: Problem
    exports: tuple[str, ...] = ("materials",)
    options: Mapping[str, Any] = {}  # of `export`. With single_spectrum, the random ray solver is used
    edges: tuple[
        float, ...
    ] = ()  # eV. If given, the materials are collapsed, and both codes solve with those


def make_layered_problem(kind: str, left: str, order: int, *layers: Region) -> Problem:
    materials = {layer.material: Mixture({layer.material: 1}) for layer in layers}
    return Problem(materials, Geometry(kind, left, "vacuum", layers), Settings(legendre_order=order))


def make_bare_problem(kind: str, width: float, mixture: Mixture, order: int = 0) -> Problem:
    layout = Geometry(kind, "reflective", "vacuum", [Region("fuel", width, 40)])
    return Problem({"fuel": mixture}, layout, Settings(legendre_order=order))


def add_families(prompt: CrossSections, family_count: int, spectrum: np.ndarray) -> CrossSections:
    """Add synthetic delayed families with a delayed fraction of 0.007, which emit in `spectrum`."""
    rates = np.outer(np.full(family_count, 0.007 / family_count), prompt.get_production())
    data = add_delayed_fission(prompt, rates, np.tile(spectrum, (family_count, 1)))
    return replace(data, extras={**data.extras, "decay_rate": np.geomspace(0.0125, 3, family_count)})


def build_fuel_library(data_directory: Path) -> Library:
    """Return Th232, and variants of U235 with different delayed data, in 30 groups."""
    library = read_libraries([data_directory / "faults" / f"{name}_30g.gendf" for name in ("th232", "u235")])
    thorium, uranium = (replace(library.read(name), shielding=None) for name in ("Th232", "U235"))
    group_spectra = np.eye(library.groups)
    six_families = add_families(uranium, 6, group_spectra[14])
    without_decay = {name: values for name, values in six_families.extras.items() if name != "decay_rate"}
    variants = {
        "Th232": thorium,
        "U235": six_families,
        "U235_8": add_families(uranium, 8, group_spectra[15]),
        "U235_none": replace(uranium, scatter=uranium.scatter[:1]),
        "U235_no_decay": replace(six_families, extras=without_decay),
        # As read from beta with chi-delayed: the fission matrix has too few neutrons in the delayed group.
        "U235_beta": replace(uranium, extras=add_families(uranium, 6, group_spectra[-1]).extras),
    }
    entries = [Entry.from_states(name, [state]) for name, state in variants.items()]
    return Library(library.groups, library.edges, entries)


def iterate_cases(data_directory: Path) -> Iterator[OpenmcCase]:
    samples, hydride_library = (
        data_directory / "formats" / "openmc",
        data_directory / "libraries" / "uh3-87.h5",
    )
    hydride = Problem.from_file(data_directory / "problems" / "uh3-87" / "train" / "e15.toml")
    yield OpenmcCase("UH3 slab, 87 groups", [hydride_library], hydride, ENTRIES_AND_MATERIALS)
    sphere = make_layered_problem(
        "sphere", "reflective", 7, Region("Oralloy", 6.782, 60), Region("Tuballoy", 5.08, 50)
    )
    yield OpenmcCase(
        "HEU sphere, 70 groups", [samples / "oralloy_70g.h5", samples / "tuballoy_70g.h5"], sphere
    )
    slab = make_layered_problem("slab", "vacuum", 0, Region("fuel", 4, 100), Region("water", 8, 200))
    yield OpenmcCase("Delayed slab, 2 groups", [samples / "slab_delayed_2g.h5"], slab)

    fuels = build_fuel_library(data_directory)
    thorium = Mixture({"U235": 0.02, "Th232": 0.02})
    compositions = {
        "Threshold fissioner": thorium.composition,
        "6 with 8 families": {"U235": 0.02, "U235_8": 0.02},
        "6 families with none": {"U235": 0.02, "U235_none": 0.02},
        "Negative prompt remainder": {"Th232": 0.02, "U235_beta": 0.02},
    }
    for name, composition in compositions.items():
        problem = make_bare_problem("sphere", 12, Mixture(composition))
        yield OpenmcCase(name, fuels, problem, ENTRIES_AND_MATERIALS)
    for name, entry in {"with": "U235", "without": "U235_no_decay"}.items():
        driven = Mixture({entry: 0.048}, source=np.eye(fuels.groups)[0].tolist())
        problem = make_bare_problem("slab", 1.7, driven)
        yield OpenmcCase(f"Fixed source, {name} decay constants", fuels, problem, ENTRIES_AND_MATERIALS)
    yield OpenmcCase(
        "Random ray", fuels, make_bare_problem("slab", 6, thorium), options={"single_spectrum": True}
    )
    solution = make_bare_problem("sphere", 14, Mixture({"U235": 0.0005, "H1": 0.06}), order=3)
    hydride_entries = read_libraries([hydride_library])
    yield OpenmcCase(
        "Tabular scattering, P3", hydride_entries, solution, options={"scatter_format": "tabular"}
    )
    lattice = Problem.from_file(data_directory / "problems" / "lwr-361" / "hot-p3.toml")
    layers = [Region("fuel", 0.4, 8), Region("clad", 0.1, 2), Region("water", 0.5, 10)]
    cell = Problem(
        {layer.material: lattice.materials[layer.material] for layer in layers},
        Geometry("slab", "reflective", "reflective", layers),
        Settings(legendre_order=0),
    )
    yield OpenmcCase(
        "Lattice cell, collapsed to 2 groups",
        [data_directory / "libraries" / "lwr-361.h5"],
        cell,
        edges=(0.625,),
    )


def merge_library_files(paths: list[Path], output: Path) -> Path:
    """OpenMC takes one file, so copy the others' materials into it unchanged."""
    with h5py.File(output, "w") as merged:
        for path in paths:
            with h5py.File(path) as part:
                merged.attrs.update(part.attrs)
                for name in part:
                    part.copy(name, merged)
    return output


def solve_refined(archive: Path, problem: Problem) -> float:
    """Return k or, for a fixed source, the flux integral per source neutron."""
    layout = problem.geometry
    assert isinstance(layout, Geometry)
    regions = [replace(region, cells=REFINEMENT_FACTOR * region.cell_count) for region in layout.regions]
    refined = replace(
        problem,
        geometry=replace(layout, regions=regions),
        solver=replace(problem.solver, angles=ANGLE_COUNT, spatial_scheme="diamond"),
    )
    result = xsarchive.solve(archive, refined)
    return result.k or float(result.volumes @ result.flux.sum(axis=1)) / result.balance["source"]


def run_case(case: OpenmcCase, runner: OpenmcRunner, directory: Path) -> Iterator[tuple[list[str], float]]:
    """Yield the table row of each export, and its largest separation in standard deviations."""
    archive, problem = directory / "bounded.djx", case.problem
    premixed = {name: replace(mixture, composition={name: 1}) for name, mixture in problem.materials.items()}
    if case.edges:
        assert isinstance(case.source, list)
        path = xsarchive.collapse(case.source[0], problem, directory / "collapsed.h5", case.edges).output
        problem = replace(problem, materials=premixed)
        expected, actual = solve_refined(path, problem), runner.run(problem, path, True, seed=2)
        yield compare_estimates(case.name, "materials", None, actual, expected)
        return
    xsarchive.convert(case.source, archive)
    expected, original = solve_refined(archive, problem), None
    if isinstance(case.source, list):
        merged = merge_library_files(case.source, directory / "original.h5")
        original = runner.run(problem, merged, "nuclides" not in case.exports, seed=1)
    # Each export has a seed of its own, so that the runs are independent.
    for seed, kind in enumerate(case.exports, 2):
        is_mixed = kind == "materials"
        path = xsarchive.export(
            archive, directory / f"{kind}.h5", problem=problem if is_mixed else None, **case.options
        ).output
        exported_problem = replace(problem, materials=premixed) if is_mixed else problem
        actual = runner.run(exported_problem, path, is_mixed, seed, "single_spectrum" in case.options)
        yield compare_estimates(case.name, kind, original, actual, expected)


def compare_estimates(
    name: str, kind: str, original: Estimate | None, actual: Estimate, expected: float
) -> tuple[list[str], float]:
    """Return a row of the table, and the largest separation of `actual` in standard deviations."""
    sigmas = [abs(actual.value - expected) / actual.deviation]
    if original is not None:
        sigmas.append(abs(actual.value - original.value) / math.hypot(actual.deviation, original.deviation))
    return [name, kind, str(original or ""), str(actual), f"{expected:.5f}", f"{max(sigmas):.1f}"], max(
        sigmas
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("openmc", type=Path, help="the openmc program")
    parser.add_argument("--data", type=Path, default=SHARED_DATA_DIRECTORY)
    parser.add_argument("--particles", type=int, default=10_000)
    parser.add_argument("--batches", type=int, default=100, help="number of active batches")
    parser.add_argument("--case", default="", help="run only the cases whose names contain this text")
    options = parser.parse_args()
    runner = OpenmcRunner(options.openmc.absolute(), options.particles, options.batches)
    results: list[tuple[list[str], float]] = []
    for case in iterate_cases(options.data.resolve()):
        if options.case.casefold() in case.name.casefold():
            print(f"Running {case.name}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as directory:
                results += run_case(case, runner, Path(directory))
    if not results:
        parser.error(f"no case has a name that contains {options.case!r}")
    header = [
        "Problem",
        "Exported",
        "OpenMC, original",
        "OpenMC, exported",
        f"Ours, S{ANGLE_COUNT}",
        "Sigmas",
    ]
    print(Table(header, [row for row, _ in results], label_column_count=2))
    return int(not all(sigmas <= 3 for _, sigmas in results))


if __name__ == "__main__":
    sys.exit(main())
