"""Time `xsarchive sweep` on 1,000 variations of the 87-group slab, beside cold solves of some of them."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import xsarchive
from xsarchive.studies.parameters import build_varied_problem, find_parameters

RANGES = {"hdpe.width": "30:60", "uh3_15.width": "20:50", "uh3_15.U235/U235+U238": "0.05:0.3"}
COLD_SOLVE_COUNT = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["bounded", "lossless"], default="bounded")
    parser.add_argument("--points", type=int, default=10, help="on each of the three axes")
    parser.add_argument("--sample", action="store_true", help="as many seeded points, instead of the grid")
    options = parser.parse_args()
    path = xsarchive.examples.problem("uh3-87/train/e15")
    problem, case_count = xsarchive.Problem.from_file(path), options.points**3
    count_suffix = "" if options.sample else f":{options.points}"
    design = ["--vary", *(f"{name}={span}{count_suffix}" for name, span in RANGES.items())]
    design += ["--samples", str(case_count)] * options.sample

    with tempfile.TemporaryDirectory() as directory:
        archive, output = Path(directory, "uh3.djx"), Path(directory, "study.zarr")
        xsarchive.convert(
            xsarchive.examples.library("uh3-87"), archive, model=options.model, legendre_order=0
        )
        store = xsarchive.open(archive)
        xsarchive.solve(store, problem)  # compiles the kernels if they are not cached
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "xsarchive", "sweep", archive, path, "-o", output, *design], check=True
        )
        seconds = time.perf_counter() - start_time
        table = xsarchive.SweepResults(output).to_table()

        parameters = find_parameters(list(RANGES), problem, store.source.entries)
        case_indices = np.random.default_rng(0).choice(
            case_count, min(case_count, COLD_SOLVE_COUNT), replace=False
        )
        values = np.stack([table[parameter.label] for parameter in parameters], axis=1)[case_indices]
        start_time = time.perf_counter()
        cold_results = [
            xsarchive.solve(store, build_varied_problem(problem.to_dict(), parameters, case))
            for case in values
        ]
        cold_seconds = (time.perf_counter() - start_time) / len(cold_results) * case_count

    difference = np.abs(table["k"][case_indices] - np.array([result.k for result in cold_results])).max()
    print(f"\n{case_count:,} cases of 1,000 cells, as a whole process: {seconds:.1f} s")
    print(f"cold solves in a loop, scaled up: {cold_seconds:.1f} s ({cold_seconds / seconds:.2f}x)")
    iterations = (
        table["iterations"][case_indices].mean(),
        np.mean([result.iterations for result in cold_results]),
    )
    print("iterations a case: {:.1f} warm, {:.1f} cold".format(*iterations))
    print(f"largest difference in k from a cold solve: {1e5 * difference:.3f} pcm")


if __name__ == "__main__":
    main()
