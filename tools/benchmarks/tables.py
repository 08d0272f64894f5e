"""The size of shielded-361 with its self-shielding tables, and the time to convert and decode it."""

import argparse
import time
from pathlib import Path

import xsarchive
from tools.support.benchmarking import BenchmarkWorkspace
from xsarchive_formats.codecs.bounded.backend import NUMPY_BACKEND, DecoderBackend, use_backend
from xsarchive_formats.data.mixing import compute_entry_weights
from xsarchive_formats.support.formatting import Table
from xsarchive_runtime.materials.compiled_decoder import COMPILED_BACKEND

MODELS = ("bounded", "lossless")
LATTICE = "depleted/train/01.toml"


def ensure_archive(library: Path, path: Path, model: str) -> Path:
    """Convert `library` to `path` on all cores, and print the wall time, unless `path` exists."""
    if not path.exists():
        start_time = time.perf_counter()
        xsarchive.convert(library, path, model=model)
        print(f"{model}: converted in {time.perf_counter() - start_time:.0f} s")
    return path


def tabulate_sizes(paths: list[Path]) -> Table:
    """Return the bytes on disk of each component of each archive."""
    footprints = [xsarchive.inspect(path) for path in paths]
    components = [footprint.components() for footprint in footprints]
    rows = [[name, *(f"{sizes[name]['disk_bytes']:,}" for sizes in components)] for name in components[0]]
    rows.append(["file", *(f"{footprint.file_bytes:,}" for footprint in footprints)])
    rows.append(["dense", *(f"{footprint.dense_bytes:,}" for footprint in footprints)])
    return Table(["bytes", *MODELS], rows)


def measure_decoding_seconds(path: Path, problem: xsarchive.Problem, backend: DecoderBackend) -> float:
    """Return the CPU time to decode the states that `problem` uses, up to P1."""
    start_time = time.process_time()
    archive = xsarchive.Archive(path)
    states = {
        (name, state)
        for material in problem.materials.values()
        for name, state, _ in compute_entry_weights(
            archive.entries, material.composition, material.temperature
        )
    }
    with use_backend(backend):
        for name, state in sorted(states):
            archive.load_operators(name, state, 1)
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options = BenchmarkWorkspace(parser).options
    library, problem_directory = options.data / "libraries" / "shielded-361", options.data / "shielded"
    paths = [ensure_archive(library, options.work / f"shielded-361-{model}.djx", model) for model in MODELS]
    print(tabulate_sizes(paths))
    lattice = xsarchive.Problem.from_file(problem_directory / LATTICE)
    backends = {"NumPy": NUMPY_BACKEND, "compiled": COMPILED_BACKEND}
    seconds = [
        min(measure_decoding_seconds(paths[0], lattice, backend) for _ in range(3))
        for backend in backends.values()
    ]
    print(Table(["CPU s", *backends], [[f"decoding for {LATTICE}", *(f"{value:.2f}" for value in seconds)]]))


if __name__ == "__main__":
    main()
