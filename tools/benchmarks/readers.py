"""Reader throughput: text in MB/s, and OpenMC files against OpenMC's own reader.

Each time is the minimum of several, in CPU seconds, and covers recognising the file, its SHA-256, and
building every entry's full matrices at every temperature. Gzipped samples are unpacked first.
"""

import argparse
import gzip
import subprocess
import tempfile
import time
import timeit
from pathlib import Path

from tools.support.benchmarking import SHARED_DATA_DIRECTORY
from xsarchive_formats.readers.merge import read_library
from xsarchive_formats.support.formatting import Table, format_bytes

TEXT_SAMPLES = (
    "opensn/graphite_168g_p3.xs",
    "opensn/mat_168g_p7.xs.gz",
    "opensn/cf252_69g_p7.cxs.gz",
    "isotxs/derived/mc2v3_25nuc_33g.ascii.gz",
    "gendf/pu238_50g_3temps_7sig0.gendf",
    "gendf/pu238_69g_thermal.gendf",
    "gendf/derived/u235_361g.gendf.gz",
    "matxs/h1_175n_42g.matxs.gz",
    "matxs/derived/u235_361g.matxs",
)
OPENMC_SAMPLES = (
    "u235_172g.h5",
    "hdpe_172g.h5",
    "oralloy_70g.h5",
    "slab_delayed_2g.h5",
    "c5g7_pincell_7g.h5",
)
OPENMC_TIMING_SCRIPT = """
import sys, time, timeit, openmc
for path in sys.argv[2:]:
    read = lambda: openmc.MGXSLibrary.from_hdf5(path)
    print(min(timeit.repeat(read, timer=time.process_time, number=1, repeat=int(sys.argv[1]))))
"""


def measure_read_seconds(path: Path, repeat_count: int) -> float:
    def read_all_states() -> None:
        library = read_library(path)
        for name, info in library.entries.items():
            for state in range(info.state_count):
                library.read(name, state)

    return min(timeit.repeat(read_all_states, timer=time.process_time, number=1, repeat=repeat_count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED_DATA_DIRECTORY)
    parser.add_argument("--openmc-python", help="a Python that has the openmc package (conda-forge)")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name in TEXT_SAMPLES:
            content, uncompressed_path = (
                (options.data / "formats" / name).read_bytes(),
                Path(directory) / "plain",
            )
            size = uncompressed_path.write_bytes(
                gzip.decompress(content) if name.endswith(".gz") else content
            )
            rows.append(
                [
                    name,
                    format_bytes(size),
                    f"{size / 1e6 / measure_read_seconds(uncompressed_path, options.repeats):.0f}",
                ]
            )
    print(Table(["Text file", "Size", "MB/s"], rows), end="\n\n")

    paths = [options.data / "formats" / "openmc" / name for name in OPENMC_SAMPLES]
    paths += sorted((options.data / "libraries").glob("*.h5"))
    xsarchive_times = [measure_read_seconds(path, options.repeats) for path in paths]
    rows = [
        [path.name, f"{1000 * seconds:.1f}"] for path, seconds in zip(paths, xsarchive_times, strict=True)
    ]
    header = ["OpenMC file", "Ours, ms"]
    if options.openmc_python:
        command = [options.openmc_python, "-c", OPENMC_TIMING_SCRIPT, str(options.repeats), *map(str, paths)]
        openmc_times = map(float, subprocess.run(command, capture_output=True, check=True).stdout.split())
        header += ["OpenMC, ms", "Times as fast"]
        for row, seconds, openmc_seconds in zip(rows, xsarchive_times, openmc_times, strict=True):
            row += [f"{1000 * openmc_seconds:.1f}", f"{openmc_seconds / seconds:.2f}"]
    print(Table(header, rows))


if __name__ == "__main__":
    main()
