"""Compare each model with full matrices: cold solves, operator application to 1,000 cells, and memory."""

import argparse
import time
from functools import partial

import numpy as np

import xsarchive
from tools.support.benchmarking import BenchmarkWorkspace, measure_min_seconds

CASES = {  # problem -> its Legendre order, and the neural model that --neural adds
    "uh3-87/train/e15": (0, "djinn"),
    "lwr-361/hot-p3": (3, None),
    "pu-618/validate/f88-50-15-35": (0, "ae-djinn"),
    "pu-618/anisotropic/f88-p3": (3, None),
    "uh3-1968/e20": (0, None),
}
CELL_COUNT = 1000
BLAS_IDLE_SECONDS = 0.3  # BLAS threads busy-wait after a product, and would compete for a core


def benchmark_solves(stores: dict[str, xsarchive.Store], problem: xsarchive.Problem) -> None:
    results = {model: xsarchive.solve(store, problem) for model, store in stores.items()}
    times = measure_min_seconds(*(partial(xsarchive.solve, store, problem) for store in stores.values()))
    for (model, result), seconds in zip(results.items(), times, strict=True):
        error = 1e5 * ((result.k or 0) - (results["lossless"].k or 0))
        print(
            f"  solve {model:9} {seconds:6.3f} s  {times[0] / seconds:4.2f}x  {result.iterations:3} passes  "
            f"{error:+6.2f} pcm  loaded {stores[model].loaded_bytes / 1e6:6.2f} MB"
        )


def benchmark_operators(stores: dict[str, xsarchive.Store], problem: xsarchive.Problem) -> None:
    group_count = stores["lossless"].groups
    flux, out = np.random.default_rng(0).random((2, CELL_COUNT, group_count))
    for name, mixture in problem.materials.items():
        # The check of a network would refuse a random flux.
        materials = {
            model: store.material(mixture.composition, mixture.temperature, allow_untrusted=True)
            for model, store in stores.items()
        }
        for operator in ["scatter_source"] + ["fission_source"] * materials["lossless"].fissile:
            matrix = getattr(materials["lossless"], operator)(np.eye(group_count))
            (dense,) = measure_min_seconds(partial(np.matmul, flux, matrix, out=out), repeats=20)
            time.sleep(BLAS_IDLE_SECONDS)
            archive_seconds = measure_min_seconds(
                *(partial(getattr(m, operator), flux, out=out) for m in materials.values()), repeats=20
            )
            ratios = "  ".join(
                f"{model} {dense / seconds:5.2f}x"
                for model, seconds in zip(materials, archive_seconds, strict=True)
            )
            print(f"  {name:8} {operator:15} dense BLAS {1e3 * dense:6.2f} ms  {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neural", action="store_true", help="also train and time the neural models")
    workspace = BenchmarkWorkspace(parser)
    for name, (order, neural_model) in CASES.items():
        models = [
            "lossless",
            "bounded",
            *([neural_model] if neural_model and workspace.options.neural else []),
        ]
        stores = {model: xsarchive.open(workspace.ensure_archive(name, model, order)) for model in models}
        problem = xsarchive.Problem.from_file(workspace.get_problem_path(name))
        print(name)
        benchmark_solves(stores, problem)
        if order == 0:
            entries = {entry for mixture in problem.materials.values() for entry in mixture.composition}
            matrix_count = sum(1 + stores["lossless"].get_entry_info(entry).fissile for entry in entries)
            dense = 8 * matrix_count * stores["lossless"].groups ** 2
            ratio = dense / stores["bounded"].loaded_bytes
            print(f"  dense matrices {dense / 1e6:.1f} MB: {ratio:.1f}x bounded")
            benchmark_operators(stores, problem)


if __name__ == "__main__":
    main()
