"""Write the tiny neural archives and dataset of format version 1, with their answers, into a new directory.

Those in tests/fixtures/v1 are never rebuilt: every later release must give their answers.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import xsarchive
from xsarchive_formats.data.library import CrossSections, Entry, Library

GROUP_COUNT = 24
PROBLEM = """\
[materials.hdpe]
temperature = 296
composition = { H1_CH2 = 0.083291, C0 = 0.041646 }

[materials.fuel]
temperature = 296
composition = { U235 = 0.005, U238 = 0.022354, H1 = 0.082062 }

[geometry]
kind = "slab"
left = "vacuum"
right = "reflective"
regions = [{ material = "hdpe", width = 4.0, cells = 20 }, { material = "fuel", width = 6.0, cells = 40 }]

[solver]
spatial_scheme = "diamond"
angles = 4
"""
# Between them these use every transform, an ensemble, labels and none, and both kinds of weights.
DESIGNS: dict[str, dict[str, Any]] = {
    "ae-djinn": {"latent": 8, "fission_latent": 3, "trees": 2, "depth": 2, "fission_transform": "log"},
    "djinn": {"fission_transform": "min-max", "labelled": False, "rounding": 0.0},
}


def build_small_library(problem: xsarchive.Problem) -> Library:
    """The built-in uranium hydride library in fewer groups, with a synthetic P1 moment."""
    store = xsarchive.open(xsarchive.examples.library("uh3-87"))
    counts = np.diff(np.linspace(0, store.groups, GROUP_COUNT + 1).round().astype(int)).tolist()
    with tempfile.TemporaryDirectory() as directory:
        library = xsarchive.collapse(
            store, problem, Path(directory, "few.djx"), group_counts=counts, by_entry=True, legendre_order=0
        ).library

    def add_p1_moment(state: CrossSections) -> CrossSections:
        return replace(state, scatter=state.scatter * np.array([1, 0.3])[:, None, None])

    return library.with_entries(
        Entry.from_states(name, [add_p1_moment(library.read(name))], info.temperatures)
        for name, info in library.entries.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir()
    for model in DESIGNS:
        (output_directory / f"{model}.toml").write_text(PROBLEM)
    problem = xsarchive.Problem.from_file(output_directory / "djinn.toml")
    library = build_small_library(problem)
    xsarchive.collect(library, [problem], output_directory / "flux.zarr", variations=7, samples=14, jobs=1)
    reference = xsarchive.solve(library, problem)
    answers: dict[str, Any] = {"matrices/k": reference.k, "flux": reference.flux[::10]}
    for model, settings in DESIGNS.items():
        xsarchive.train(
            output_directory / "flux.zarr",
            output_directory / f"{model}.djx",
            model=model,
            preset="quick",
            **settings,
        )
        store = xsarchive.open(output_directory / f"{model}.djx")
        fuel = store.material(problem.materials["fuel"].composition)
        answers[f"{model}/k"] = xsarchive.solve(store, problem).k
        answers[f"{model}/scatter_source"] = fuel.scatter_source(reference.flux[::10])
        answers[f"{model}/fission_source"] = fuel.fission_source(reference.flux[::10])
    np.savez(output_directory / "neural-answers.npz", **answers)


if __name__ == "__main__":
    main()
