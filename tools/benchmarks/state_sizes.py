"""The size of bounded archives of few-group state tables, beside SZ3. Needs hdf5plugin.

SZ3 is given logarithms, and ratios to P0, in three ways: each matrix on its own, as in size.py; each entry's
matrices stacked over its states; and the stacked matrices and vectors, at the precision of the archive.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import xsarchive
from tools.benchmarks.size import LOGS_OF_ZERO, compress_with_sz3, iterate_sz3_inputs, measure_sz3_bytes
from tools.support.benchmarking import SHARED_DATA_DIRECTORY
from xsarchive_formats.codecs.shared.layout import get_vectors
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.support.formatting import Table
from xsarchive_training.bounded.encoder import DEFAULT_TOLERANCE, compute_effective_tolerance

PATTERNS = ("states/*.xml*", "states/*.coe*", "states/*.m", "formats/serpent/*.m")
COLUMNS = ("file", "states", "bounded", "SZ3 by matrix", "SZ3 stacked", "SZ3 whole")


def measure_stacked_bytes(states: list[CrossSections], bound: float) -> int:
    """Return the SZ3 size of the matrices of `states`, with one array for each moment and for fission."""
    sizes = []
    for log_of_zero in LOGS_OF_ZERO:
        inputs = zip(*(iterate_sz3_inputs(state, log_of_zero) for state in states), strict=True)
        sizes.append([compress_with_sz3(np.stack(arrays), bound) for arrays in inputs])
    return int(np.min(sizes, axis=0).sum())


def measure_vector_bytes(states: list[CrossSections]) -> int:
    """Return the SZ3 size of the vectors and P0 diagonals of `states`, at float32 precision, unsigned."""
    rows = [
        np.concatenate([a.ravel() for a in (*get_vectors(s).values(), s.scatter[0].diagonal())])
        for s in states
    ]
    magnitudes = abs(np.concatenate(rows) if len({len(row) for row in rows}) > 1 else np.stack(rows))
    logs = np.log(magnitudes, out=np.full(magnitudes.shape, LOGS_OF_ZERO[0]), where=magnitudes > 0)
    return min(compress_with_sz3(array, 2.0**-24) for array in (logs, logs.T.copy()))


def measure_file(path: Path, directory: str) -> list[str]:
    """Return the row of `COLUMNS` for the library file `path`."""
    library = xsarchive.read_library(path)
    size = xsarchive.convert(library, Path(directory, "bounded.djx")).file_bytes
    effective_tolerance = compute_effective_tolerance(DEFAULT_TOLERANCE, library.groups)
    sz3 = np.zeros(3, np.int64)
    for name, info in library.entries.items():
        states = [library.read(name, index) for index in range(info.state_count)]
        sz3 += (
            sum(measure_sz3_bytes(state, DEFAULT_TOLERANCE) for state in states),
            measure_stacked_bytes(states, DEFAULT_TOLERANCE),
            measure_stacked_bytes(states, effective_tolerance) + measure_vector_bytes(states),
        )
    state_count = sum(info.state_count for info in library.entries.values())
    return [path.name, f"{state_count:,}", f"{size:,}", *(f"{n:,} ({size / n:.2f})" for n in sz3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=SHARED_DATA_DIRECTORY)
    data_directory = parser.parse_args().data
    paths = [path for pattern in PATTERNS for path in sorted(data_directory.glob(pattern))]
    with tempfile.TemporaryDirectory() as directory:
        print(Table(COLUMNS, [measure_file(path, directory) for path in paths]))


if __name__ == "__main__":
    main()
