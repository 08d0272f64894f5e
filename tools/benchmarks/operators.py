"""Compare materials with banded float32 loops in C and with dense BLAS, and measure their memory.

Needs a C compiler, and Linux for the memory. Run it with OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1.
"""

import argparse
import ctypes
import json
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import xsarchive
from tools.benchmarks.process import measure_peak_megabytes
from tools.support.benchmarking import BenchmarkWorkspace, measure_min_seconds
from tools.support.native_library import NativeLibrary, convert_argument
from xsarchive_formats.support.ragged import compute_offsets, concatenate_ranges, find_row_extents

PU_PROBLEM, SMALL_PROBLEM = "pu-618/anisotropic/f88-p3", "uh3-87/train/e15"
FUEL_PROBLEM = "shielded/depleted/validate/01.toml"
FUEL_REGION_COUNT, CELLS_PER_FUEL_REGION = 400, 2

HOLD_MATERIALS = """
import json, xsarchive
store, fuel = xsarchive.open(sys.argv[1]), json.loads(sys.argv[2])
temperatures = (fuel["temperature"] + 1e-4 * index for index in range(int(sys.argv[3])))
materials = [store.material(fuel["composition"], temperature) for temperature in temperatures]
"""
SOLVE = (
    "import json, xsarchive; xsarchive.solve(sys.argv[1], json.loads(pathlib.Path(sys.argv[2]).read_text()))"
)

Product = Callable[..., np.ndarray]  # takes the flux and `out`


def compile_banded_loops(work_directory: Path) -> ctypes.CDLL:
    """Compile and load the baseline."""
    source, library = Path(__file__).with_name("banded_loops.c"), work_directory / "banded_loops.so"
    subprocess.run(
        ["cc", "-O3", "-march=native", "-ffast-math", "-fPIC", "-c", source, "-o", f"{library}.o"], check=True
    )
    # Linking with -ffast-math would make the whole process flush subnormal numbers.
    subprocess.run(["cc", "-shared", f"{library}.o", "-o", library], check=True)
    return ctypes.CDLL(str(library.absolute()))


def iterate_products(materials: Sequence[xsarchive.Material]) -> Iterator[Product]:
    """Yield every scattering moment and the fission of each material."""
    for material in materials:
        yield from (partial(material.scatter_source, moment=moment) for moment in range(material.order + 1))
        if material.fissile:
            yield material.fission_source


def prepare_banded_call(
    loops: ctypes.CDLL, matrix: np.ndarray, flux: np.ndarray
) -> tuple[Callable[[], object], int]:
    """Return the faster of the two banded products of `flux` and `matrix` [from, to], and its bytes."""
    candidates, out = [], np.empty_like(flux)
    for function, rows in ((loops.apply_bands, matrix.T), (loops.apply_row_bands, matrix)):
        rows = np.where(abs(rows) < np.finfo(np.float32).tiny, 0, rows).astype(np.float32)
        first, last = find_row_extents(rows != 0)
        lengths = (last - first + 1) * rows.any(axis=1)
        values = rows[np.repeat(np.arange(len(rows)), lengths), concatenate_ranges(first, lengths)]
        pointers = [
            array.ctypes.data_as(ctypes.c_void_p)
            for array in (first, compute_offsets(lengths), values, flux, out)
        ]
        call = partial(
            function, ctypes.c_size_t(len(rows)), *pointers[:3], ctypes.c_size_t(len(flux)), *pointers[3:]
        )
        call()
        np.testing.assert_allclose(out, flux @ matrix, atol=1e-4 * abs(matrix).sum(axis=0).max())
        candidates.append((call, values.nbytes))
    return candidates[int(np.argmin(measure_min_seconds(*(call for call, _ in candidates))))]


def call_all(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()


def prepare_native_calls(
    native: NativeLibrary, materials: Sequence[xsarchive.Material], flux: np.ndarray
) -> list[Callable[[], object]]:
    """Return the products of `iterate_products` as calls of the native library, and check their results."""
    calls: list[Callable[[], object]] = []
    out, suffix = np.empty_like(flux), "_f32" if flux.dtype == np.float32 else ""
    arrays = (ctypes.c_size_t(len(flux)), convert_argument(flux), convert_argument(out))
    for material in materials:
        handle = native.create_material(material.composition, material.temperature)
        scatter, fission = (
            native.functions[f"xsa_compute_{name}_source{suffix}"] for name in ("scatter", "fission")
        )
        calls += [partial(scatter, handle, moment, *arrays) for moment in range(material.order + 1)]
        calls += [partial(fission, handle, *arrays)] * material.fissile
    for call, product in zip(calls, iterate_products(materials), strict=True):
        assert call() == 0
        np.testing.assert_allclose(out, product(flux), atol=1e-5 * abs(out).max())
    return calls


def compare_with_bands(
    loops: ctypes.CDLL,
    archive: Path,
    materials: Sequence[xsarchive.Material],
    references: Sequence[xsarchive.Material],
) -> None:
    """Time the products of `materials` of `archive`, in Python and in C, against bands of `references`."""
    group_count = materials[0].group_count
    matrices = [product(np.eye(group_count)) for product in iterate_products(references)]
    with TemporaryDirectory() as directory:
        native = NativeLibrary(xsarchive.export(archive, directory, "native").output)
    for cell_count in (1, 1000):
        flux = np.random.default_rng(0).random((cell_count, group_count))
        banded = [prepare_banded_call(loops, matrix, flux.astype(np.float32)) for matrix in matrices]
        variants: dict[str, Sequence[Callable[[], object]]] = {"bands": [call for call, _ in banded]}
        for dtype in (np.float32, np.float64):
            typed, out = flux.astype(dtype), np.empty(flux.shape, dtype)
            variants[f"native {dtype.__name__}"] = prepare_native_calls(native, materials, typed)
            variants[f"Python {dtype.__name__}"] = [
                partial(product, typed, out=out) for product in iterate_products(materials)
            ]
        bands, *seconds = measure_min_seconds(
            *(partial(call_all, calls) for calls in variants.values()), repeats=15 if cell_count > 1 else 300
        )
        ratios = (
            f"{name} {bands / value:.2f}" for name, value in zip(list(variants)[1:], seconds, strict=True)
        )
        print(
            f"  {cell_count:4} cells: {sum(size for _, size in banded) / 1e6:.1f} MB of bands take "
            f"{1e3 * bands:.3f} ms; speed-up: {', '.join(ratios)}",
            flush=True,
        )


def compare_with_blas(model: str, materials: Sequence[xsarchive.Material]) -> None:
    """Time each product on 1,000 cells, against a dense product in the same type."""
    group_count = materials[0].group_count
    for dtype in (np.float32, np.float64):
        flux, out = np.random.default_rng(0).random((2, 1000, group_count)).astype(dtype)
        dense = partial(np.matmul, flux, np.ones((group_count, group_count), dtype), out=out)
        calls = [partial(product, flux, out=out) for product in iterate_products(materials)]
        dense_seconds, *seconds = measure_min_seconds(dense, *calls, repeats=100)
        print(
            f"  {model:9} {dtype.__name__}: speed-up {dense_seconds / np.mean(seconds):.2f} for all, "
            f"{dense_seconds / max(seconds):.2f} to {dense_seconds / min(seconds):.2f} for each",
            flush=True,
        )


def mix_problem(archive: Path, problem_dict: dict[str, Any]) -> list[xsarchive.Material]:
    store, mixtures = xsarchive.open(archive), problem_dict["materials"].values()
    # The check of a network would refuse a random flux.
    return [
        store.material(mixture["composition"], mixture.get("temperature"), allow_untrusted=True)
        for mixture in mixtures
    ]


def load_fuel_problem(workspace: BenchmarkWorkspace) -> tuple[Path, dict[str, Any]]:
    """Return the path of the shielded archive, which is created if it does not exist, and FUEL_PROBLEM."""
    data, archive = workspace.options.data, workspace.options.work / "shielded-361.djx"
    if not archive.exists():
        xsarchive.convert(data / "libraries" / "shielded-361", archive)
    return archive, xsarchive.Problem.from_file(data / FUEL_PROBLEM).to_dict()


def vary_fuel(problem_dict: dict[str, Any], fuel_count: int) -> dict[str, Any]:
    """Return the lattice with its fuel divided into FUEL_REGION_COUNT regions of `fuel_count` fuels."""
    materials, rng = dict(problem_dict["materials"]), np.random.default_rng(0)
    fuel, (fuel_region, *other_regions) = materials.pop("fuel"), problem_dict["geometry"]["regions"]
    for index in range(fuel_count):
        composition = {name: density * rng.uniform(0.9, 1.1) for name, density in fuel["composition"].items()}
        materials[f"fuel{index}"] = {
            "composition": composition,
            "temperature": fuel["temperature"] + 0.1 * index,
        }
    width = fuel_region["width"] / FUEL_REGION_COUNT
    regions = [
        {"material": f"fuel{index % fuel_count}", "width": width, "cells": CELLS_PER_FUEL_REGION}
        for index in range(FUEL_REGION_COUNT)
    ]
    geometry = problem_dict["geometry"] | {"regions": regions + other_regions}
    return problem_dict | {"materials": materials, "geometry": geometry}


def measure_fuel_memory(
    archive: Path, problem_dict: dict[str, Any], work_directory: Path, material_count: int
) -> None:
    """Measure the peak memory of processes that hold many fuels, and that solve with them."""
    hold = partial(
        measure_peak_megabytes, HOLD_MATERIALS, archive, json.dumps(problem_dict["materials"]["fuel"])
    )
    few, start_time = hold(100), time.perf_counter()
    many = hold(100 + material_count)
    print(
        f"  {material_count:,} materials: {1e3 * (many - few) / material_count:.1f} kB each, "
        f"in {time.perf_counter() - start_time:.0f} s",
        flush=True,
    )
    for scheme in ({"spatial_scheme": "diamond"}, {}):
        peaks, path = [], work_directory / "fuels.json"
        for fuel_count in (1, 1, FUEL_REGION_COUNT):  # the first run compiles the kernels
            path.write_text(
                json.dumps(vary_fuel(problem_dict, fuel_count) | {"solver": {"legendre_order": 1} | scheme})
            )
            peaks.append(measure_peak_megabytes(SOLVE, archive, path))
        print(
            f"  solve, {scheme.get('spatial_scheme', 'default')} scheme: {peaks[1]:.0f} MB with one fuel, "
            f"{peaks[2]:.0f} MB with {FUEL_REGION_COUNT}: {peaks[2] / peaks[1]:.2f} times",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neural", action="store_true", help="also train and time the neural models")
    parser.add_argument("--materials", type=int, default=1000, help="fuels to hold; 0 skips the memory")
    workspace = BenchmarkWorkspace(parser)
    work = workspace.options.work
    loops = compile_banded_loops(work)

    print("pu-618 at P3, three materials, against the bands of the original library")
    materials, references = (
        mix_problem(workspace.ensure_archive(PU_PROBLEM, model, 3), workspace.load_problem_dict(PU_PROBLEM))
        for model in ("bounded", "lossless")
    )
    compare_with_bands(loops, workspace.ensure_archive(PU_PROBLEM, "bounded", 3), materials, references)

    print("87 groups, each product against dense BLAS")
    for model in ("lossless", "bounded", *(("djinn", "ae-djinn") if workspace.options.neural else ())):
        archive = workspace.ensure_archive(SMALL_PROBLEM, model)
        compare_with_blas(model, mix_problem(archive, workspace.load_problem_dict(SMALL_PROBLEM)))

    print("a 30-nuclide shielded fuel, against its own bands")
    archive, problem_dict = load_fuel_problem(workspace)
    fuels = mix_problem(archive, {"materials": {"fuel": problem_dict["materials"]["fuel"]}})
    compare_with_bands(loops, archive, fuels, fuels)
    if workspace.options.materials:
        measure_fuel_memory(archive, problem_dict, work, workspace.options.materials)


if __name__ == "__main__":
    main()
