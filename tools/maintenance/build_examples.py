"""Regenerate the built-in examples from the full libraries, problems and reference solutions."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from tools.support.benchmarking import SHARED_DATA_DIRECTORY, copy_reference_problem
from xsarchive.examples import DATA_DIRECTORY
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.readers.merge import read_library

PROCESSING = "In barns, by NJOY 2016.78 at 296 K and infinite dilution; for testing, not for design work."
HYDROGEN = "hydrogen in polyethylene from ENDF/B-III tape 322"
NOTES = {
    "uh3-87": [f"U-235 and U-238 from JENDL-3.3, {HYDROGEN}, the rest from ENDF/B-VII.1.", PROCESSING],
    "pu-618": [
        f"From ENDF/B-VII.1, except {HYDROGEN}.",
        PROCESSING,
        "Truncated to P0, with matrices rounded to float32.",
    ],
}
PROBLEM_SETS = {"uh3-87": ("train", "validate", "anisotropic"), "pu-618": ("train", "validate")}


def round_matrices(state: CrossSections) -> CrossSections:
    def round_to_float32(matrix: np.ndarray) -> np.ndarray:
        return matrix.astype(np.float32).astype(np.float64)

    fission = None if state.nu_fission is None else round_to_float32(state.nu_fission)
    return replace(state, scatter=round_to_float32(state.scatter), nu_fission=fission)


def build_library(data_directory: Path, name: str) -> None:
    library = read_library(data_directory / "libraries" / f"{name}.h5")
    if name == "pu-618":  # in float64 its P0 matrices alone take 7 MB
        library = library.truncate_moments(0)
        library = library.with_entries(
            Entry.from_states(entry, [round_matrices(library.read(entry))], info.temperatures)
            for entry, info in library.entries.items()
        )
    entries = map(library.get_entry, library.entries)
    annotated_library = Library(library.groups, library.edges, entries, library.origins, NOTES[name])
    write_archive(DATA_DIRECTORY / f"{name}.djx", annotated_library)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=SHARED_DATA_DIRECTORY)
    data_directory = parser.parse_args().data
    eigenvalues, fluxes = {}, {}
    for name, sets in PROBLEM_SETS.items():
        build_library(data_directory, name)
        for kind in sets:
            (DATA_DIRECTORY / name / kind).mkdir(parents=True, exist_ok=True)
            for problem in sorted((data_directory / "problems" / name / kind).glob("*.toml")):
                copy_reference_problem(problem, DATA_DIRECTORY / name / kind / problem.name)
                reference = json.loads(problem.with_suffix(".json").read_text())
                eigenvalues[f"{name}/{kind}/{problem.stem}"] = reference["k"]
                fluxes[f"{name}/{kind}/{problem.stem}"] = np.array(reference["region_flux"], np.float32)
    (DATA_DIRECTORY / "reference-k.json").write_text(json.dumps(eigenvalues, indent=1) + "\n")
    np.savez_compressed(DATA_DIRECTORY / "reference-region-flux.npz", allow_pickle=False, **fluxes)
    total_bytes = sum(path.stat().st_size for path in DATA_DIRECTORY.rglob("*") if path.is_file())
    print(f"{total_bytes:,} bytes in {DATA_DIRECTORY}")


if __name__ == "__main__":
    main()
