"""The time and peak memory of `xsarchive convert` on lwr-361, and on a library with ten times its entries."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import h5py

from tools.support.benchmarking import SHARED_DATA_DIRECTORY
from tools.support.neural_cases import get_library_path
from xsarchive_formats.support.formatting import Table, format_bytes


def write_repeated_library(source: Path, target: Path, copy_count: int) -> int:
    """Write an OpenMC library with `copy_count` copies of each entry of `source`. Return its entry count."""
    with h5py.File(source) as original, h5py.File(target, "w") as file:
        file.attrs.update(original.attrs)
        for copy_index in range(copy_count):
            for name in original:
                original.copy(name, file, f"{name}_{copy_index}")
        return len(file)


def measure_conversion(library: Path, model: str) -> tuple[float, int]:
    """Return the CPU seconds and peak bytes of a conversion in a separate process."""
    arguments = [
        "-m",
        "xsarchive",
        "convert",
        library,
        "-o",
        library.with_suffix(".djx"),
        "--model",
        model,
        "--jobs",
        1,
    ]
    discard_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    child_pid = os.posix_spawn(
        sys.executable, [sys.executable, *map(str, arguments)], os.environ, file_actions=discard_stdout
    )
    _, status, usage = os.wait4(child_pid, 0)
    if status:
        sys.exit("the conversion failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=SHARED_DATA_DIRECTORY)
    parser.add_argument("--model", choices=["bounded", "lossless"], default="bounded")
    options = parser.parse_args()
    measured = {}
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "library.h5")
        for copy_count in (1, 10):
            entry_count = write_repeated_library(
                get_library_path(options.data, "lwr-361"), library, copy_count
            )
            measured[entry_count] = measure_conversion(library, options.model)
    rows = [
        [entry_count, f"{seconds:.1f}", format_bytes(peak_bytes)]
        for entry_count, (seconds, peak_bytes) in measured.items()
    ]
    ratios = [f"{large / small:.2f}" for small, large in zip(*measured.values(), strict=True)]
    print(Table(["entries", "CPU s", "peak memory"], [*rows, ["ratio", *ratios]]))


if __name__ == "__main__":
    main()
