"""CPU time of the 2-D C5G7 benchmark against Scarabee's MOCDriver with CMFD (pip install scarabee).

xsarchive runs with no solver settings, so its time includes the error control. Both times include the ray
tracing and all threads, and exclude the compilation of xsarchive's kernels.
"""

import argparse
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scarabee

import xsarchive
from tools.support.benchmarking import SHARED_DATA_DIRECTORY
from tools.support.c5g7 import PINS_PER_ASSEMBLY, build_c5g7, compare_powers

TOLERANCE = 1e-5  # 100 times the default tolerance of xsarchive
FINE_REFLECTOR_PINS = 11  # pitches of reflector, next to the fuel, that have small flat-source regions


def build_scarabee_driver(benchmark: Mapping[str, Any], reflector_cells: int) -> scarabee.MOCDriver:
    """Each pin has 3 fuel rings and 2 moderator rings of 8 sectors. CMFD has 7 groups, and a cell a pin."""
    core, materials = benchmark["geometry"], {}
    for name, table in benchmark["materials"].items():
        total, scatter = np.array(table["total"]), np.array(table["scatter"][0])
        fission = [np.array(table[key], float) for key in ("fission", "nu_fission", "chi")]
        materials[name] = scarabee.CrossSection(total, total - scatter.sum(axis=1), scatter, *fission)
    pitch, radius, water = core["pin_pitch_cm"], core["pin_radius_cm"], materials["moderator"]
    radii = [*(radius * np.sqrt(np.arange(1, 4) / 3)), (radius + pitch / 2) / 2]
    pins = {
        letter: scarabee.PinCell(radii, [materials[name]] * 3 + [water] * 2, pitch, pitch)
        for letter, name in core["legend"].items()
    }

    def build_reflector(count: int) -> scarabee.Cartesian2D:
        tile = scarabee.Cartesian2D([pitch / count] * count, [pitch / count] * count)
        tile.set_tiles([scarabee.EmptyCell(water, pitch / count, pitch / count)] * count**2)
        return tile

    fine, coarse, size = build_reflector(reflector_cells), build_reflector(1), 3 * PINS_PER_ASSEMBLY
    tiles = []
    for row, column in np.ndindex(size, size):  # from the top left
        assembly = core["assemblies"].get(core["core"][row // PINS_PER_ASSEMBLY][column // PINS_PER_ASSEMBLY])
        if assembly is not None:
            tiles.append(pins[assembly[row % PINS_PER_ASSEMBLY][column % PINS_PER_ASSEMBLY]])
        else:
            tiles.append(fine if max(row, column) < 2 * PINS_PER_ASSEMBLY + FINE_REFLECTOR_PINS else coarse)
    geometry = scarabee.Cartesian2D([pitch] * size, [pitch] * size)
    geometry.set_tiles(tiles)
    vacuum = scarabee.BoundaryCondition.Vacuum
    driver = scarabee.MOCDriver(geometry, xmaxbc=vacuum, yminbc=vacuum)
    driver.cmfd = scarabee.CMFD([pitch] * size, [pitch] * size, [(group, group) for group in range(7)])
    driver.keff_tolerance = driver.flux_tolerance = TOLERANCE
    return driver


def main() -> None:
    """Print both codes' errors in k and CPU times, and the errors of xsarchive's powers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--benchmark", type=Path, default=SHARED_DATA_DIRECTORY / "benchmarks" / "c5g7.json")
    parser.add_argument("--azimuths", type=int, default=64, help="of Scarabee")
    parser.add_argument("--spacing", type=float, default=0.05, help="of Scarabee's tracks, in cm")
    parser.add_argument("--reflector-cells", type=int, default=5, help="of Scarabee, along each pin pitch")
    options = parser.parse_args()
    benchmark = json.loads(options.benchmark.read_text())
    expected_k = benchmark["expected"]["k"]

    xsarchive.solve(*build_c5g7(benchmark))  # compiles or loads the kernels
    store, problem = build_c5g7(benchmark)
    start_time = time.process_time()
    result = xsarchive.solve(store, problem)
    seconds = time.process_time() - start_time
    assert result.k is not None and result.pin_power is not None
    print(f"xsarchive: {1e5 * (result.k - expected_k):+.1f} pcm in {seconds:.1f} s of CPU", flush=True)
    for name, error in compare_powers(benchmark, result.pin_power).items():
        print(f"  {name:12} {error:+.2%}", flush=True)

    scarabee.set_logging_level(scarabee.LogLevel.Off)
    start_time = time.process_time()
    driver = build_scarabee_driver(benchmark, options.reflector_cells)
    driver.generate_tracks(options.azimuths, options.spacing, scarabee.YamamotoTabuchi6())
    driver.solve()
    scarabee_seconds = time.process_time() - start_time
    print(f"Scarabee: {1e5 * (driver.keff - expected_k):+.1f} pcm in {scarabee_seconds:.1f} s of CPU")
    print(f"ratio of CPU times: {scarabee_seconds / seconds:.1f}")


if __name__ == "__main__":
    main()
