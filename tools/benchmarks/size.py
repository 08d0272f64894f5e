"""The size of bounded archives, beside SZ3 and zstd. Needs hdf5plugin.

Archives are whole files. The baselines hold matrices only, and must be expanded before use.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import zstandard

import xsarchive
from tools.support.benchmarking import SHARED_DATA_DIRECTORY
from tools.support.neural_cases import get_library_path
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.support.formatting import Table

CASES = (("uh3-87", 0), ("uh3-87", 3), ("pu-618", 0), ("pu-618", 3), ("lwr-361", 3), ("uh3-1968", 0))
LOGS_OF_ZERO = (-100.0, -700.0)


def iterate_sz3_inputs(state: CrossSections, log_of_zero: float) -> Iterator[np.ndarray]:
    """Yield logarithms of P0 and fission, and ratios to P0, whose absolute errors are relative errors."""
    p0 = state.scatter[0]
    for matrix in (p0, state.nu_fission):
        if matrix is not None:
            yield np.log(matrix, out=np.full(matrix.shape, log_of_zero), where=matrix > 0)
    for moment in state.scatter[1:]:
        yield np.divide(moment, p0, out=np.zeros(p0.shape), where=p0 > 0)


def measure_sz3_bytes(state: CrossSections, tolerance: float) -> int:
    """Return the SZ3 size, taking for each array the better of two substitutes for the logarithm of zero."""
    candidates = (iterate_sz3_inputs(state, log_of_zero) for log_of_zero in LOGS_OF_ZERO)
    return sum(
        min(compress_with_sz3(array, tolerance) for array in arrays)
        for arrays in zip(*candidates, strict=True)
    )


def compress_with_sz3(array: np.ndarray, bound: float) -> int:
    """Return the bytes of `array` as one SZ3 chunk with the absolute error `bound`."""
    with h5py.File(io.BytesIO(), "w") as file:
        settings = hdf5plugin.SZ3(absolute=bound)
        return file.create_dataset(None, data=array, chunks=array.shape, **settings).id.get_storage_size()


def measure_zstd_bytes(state: CrossSections) -> int:
    """Return the size of the matrices as byte-shuffled float32, at zstd level 19."""
    matrices = [matrix for matrix in (*state.scatter, state.nu_fission) if matrix is not None]
    planes = (matrix.astype(np.float32).reshape(-1, 1).view(np.uint8).T for matrix in matrices)
    return sum(len(zstandard.compress(plane.tobytes(), 19)) for plane in planes)


def measure_case(data_directory: Path, name: str, order: int, tolerance: float, directory: str) -> list[str]:
    library = xsarchive.read_library(get_library_path(data_directory, name)).truncate_moments(order)
    lossless_bytes = xsarchive.convert(library, Path(directory, "lossless.djx"), model="lossless").file_bytes
    start_time = time.process_time()
    size = xsarchive.convert(library, Path(directory, "bounded.djx"), tolerance=tolerance).file_bytes
    conversion_end_time = time.process_time()
    archive = xsarchive.Archive(Path(directory, "bounded.djx"))
    for entry in archive.entries:
        archive.load_operators(entry, 0, order)
    times = [f"{conversion_end_time - start_time:.1f}", f"{time.process_time() - conversion_end_time:.2f}"]
    sz3 = zstd = 0
    for entry, info in library.entries.items():
        for index in range(info.state_count):
            state = library.read(entry, index)
            sz3, zstd = sz3 + measure_sz3_bytes(state, tolerance), zstd + measure_zstd_bytes(state)
    sections = archive.get_sections("entry")
    dense_bytes = sum(section.meta["dense_bytes"] for section in sections)
    loaded_bytes = sum(sum(section.memory.values()) for section in sections)
    sizes = [f"{count:,}" for count in (size, sz3, zstd, lossless_bytes, dense_bytes, loaded_bytes)]
    return [f"{name} P{order}", *sizes, f"{sz3 / size:.2f}", f"{dense_bytes / loaded_bytes:.1f}", *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=SHARED_DATA_DIRECTORY)
    parser.add_argument("--tolerance", type=float, default=1e-3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            measure_case(options.data, name, order, options.tolerance, directory) for name, order in CASES
        ]
    sizes = ["bounded", "SZ3", "zstd", "lossless", "dense", "loaded", "SZ3/bounded", "dense/loaded"]
    print(Table(["bytes", *sizes, "convert CPU s", "load CPU s"], rows))


if __name__ == "__main__":
    main()
