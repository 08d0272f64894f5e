"""Measure the native library's shared and private memory on each rank of an MPI job.

Needs `mpicc` and `mpiexec`. The proportional share of the image is its resident size divided by the number
of processes that map the same pages.
"""

import argparse
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xsarchive
from tools.benchmarks.operators import PU_PROBLEM, load_fuel_problem
from tools.support.benchmarking import BenchmarkWorkspace


def run_ranks(archive: Path, mixtures: Iterable[Mapping[str, Any]], rank_count: int, copy_count: int) -> None:
    """Export `archive`, and hold `copy_count` copies of each of `mixtures` on each rank."""
    arguments: list[object] = []
    for mixture in mixtures:
        arguments += [mixture.get("temperature") or 0, len(mixture["composition"])]
        arguments += [value for item in mixture["composition"].items() for value in item]
    with TemporaryDirectory(dir=archive.parent.absolute()) as name:
        directory, source = xsarchive.export(archive, name, "native").output, Path(__file__).with_suffix(".c")
        program, image = directory / "native_memory", directory / "archive.dji"
        options = [f"-I{directory}", f"-L{directory}", f"-Wl,-rpath,{directory}", "-lxsarchive"]
        subprocess.run(["mpicc", "-O2", str(source), "-o", str(program), *options], check=True)
        print(f"  image: {image.stat().st_size / 1e6:.2f} MB", flush=True)
        command = ["mpiexec", "-n", rank_count, program, image, copy_count, *arguments]
        subprocess.run(list(map(str, command)), check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--materials", type=int, default=1000, help="fuels to hold; 0 skips them")
    workspace = BenchmarkWorkspace(parser)
    print("pu-618 at P3, three materials")
    mixtures = workspace.load_problem_dict(PU_PROBLEM)["materials"].values()
    run_ranks(workspace.ensure_archive(PU_PROBLEM, "bounded", 3), mixtures, workspace.options.ranks, 1)
    if material_count := workspace.options.materials:
        print(f"{material_count:,} shielded fuels of 30 nuclides")
        archive, problem_dict = load_fuel_problem(workspace)
        run_ranks(archive, [problem_dict["materials"]["fuel"]], 1, material_count)


if __name__ == "__main__":
    main()
