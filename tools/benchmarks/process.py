"""Measure process start-up, first compilation, and peak memory relative to an import. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from tools.support.benchmarking import BenchmarkWorkspace, measure_min_seconds

SMALL, LARGE = "uh3-87/train/e15", "pu-618/validate/f88-50-15-35"
# A child inherits its parent's peak in getrusage, so each reports its own.
REPORT_PEAK = (
    "import atexit, pathlib, re, sys;"
    "status = pathlib.Path('/proc/self/status');"
    "atexit.register(lambda: print(re.search(r'VmHWM:\\s*(\\d+)', status.read_text())[1], file=sys.stderr));"
)
COMMAND_LINE = "from xsarchive.cli import main; main()"


def measure_peak_megabytes(script: str, *arguments: object, **environment: str) -> float:
    """The peak memory, in MB, of a Python process."""
    command = [sys.executable, "-c", REPORT_PEAK + script, *map(str, arguments)]
    completed = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    )
    return int(completed.stderr.split()[-1]) * 1024 / 1e6


def main() -> None:
    workspace = BenchmarkWorkspace(argparse.ArgumentParser(description=__doc__))
    idle_megabytes = measure_peak_megabytes("import xsarchive, xsarchive_runtime.solver")
    print(
        f"idle import of the solver: {idle_megabytes:.0f} MB; "
        f"of the package alone: {measure_peak_megabytes('import xsarchive'):.0f} MB"
    )
    for name in (SMALL, LARGE):
        for model in ("lossless", "bounded"):
            solve = partial(
                measure_peak_megabytes,
                COMMAND_LINE,
                "solve",
                workspace.ensure_archive(name, model),
                workspace.get_problem_path(name),
            )
            solve_seconds, inspect_seconds = measure_min_seconds(
                solve,
                partial(
                    measure_peak_megabytes, COMMAND_LINE, "inspect", workspace.ensure_archive(name, model)
                ),
            )
            print(
                f"{name} {model:9} solve {solve_seconds:.2f} s, "
                f"{solve() - idle_megabytes:.0f} MB above idle; "
                f"inspect {inspect_seconds:.2f} s"
            )
    with tempfile.TemporaryDirectory() as cache_directory:
        start_time = time.perf_counter()
        measure_peak_megabytes(
            COMMAND_LINE,
            "solve",
            workspace.ensure_archive(SMALL, "bounded"),
            workspace.get_problem_path(SMALL),
            NUMBA_CACHE_DIR=cache_directory,
        )
        print(f"first solve, compiling: {time.perf_counter() - start_time:.1f} s")


if __name__ == "__main__":
    main()
