"""Time against Scarabee's ReflectorSN (pip install scarabee) on the same slab, both from cold starts.

Scarabee takes one fission spectrum and an absorption vector, so only times are comparable, not k.
"""

import argparse
from functools import partial

import numpy as np
import scarabee

import xsarchive
from tools.support.benchmarking import BenchmarkWorkspace, measure_min_seconds

SMALL_PROBLEM, LARGE_PROBLEM = "uh3-87/train/e15", "pu-618/validate/f88-50-15-35"
TOLERANCE = 1e-5  # 100 times the default tolerance of xsarchive


def build_cross_section(store: xsarchive.Store, mixture: xsarchive.Mixture) -> scarabee.CrossSection:
    material = store.material(mixture.composition, mixture.temperature, 0)
    identity = np.eye(store.groups)
    vectors = (material.total, material.total - material.scatter_rate, material.scatter_source(identity))
    if not material.fissile:
        return scarabee.CrossSection(*vectors)
    spectrum = material.fission_source(np.ones(store.groups))
    return scarabee.CrossSection(
        *vectors, material.nu_fission / 2.5, material.nu_fission, spectrum / spectrum.sum()
    )


def build_scarabee_solver(store: xsarchive.Store, problem: xsarchive.Problem) -> scarabee.ReflectorSN:
    materials = {name: build_cross_section(store, mixture) for name, mixture in problem.materials.items()}
    assert isinstance(problem.geometry, xsarchive.Geometry)
    # Scarabee's reflective boundary is on the left.
    cells = [region for region in reversed(problem.geometry.regions) for _ in range(region.cell_count)]
    widths = np.array([region.width / region.cell_count for region in cells])
    solver = scarabee.ReflectorSN(
        [materials[cell.material] for cell in cells], widths, problem.solver.angles, False
    )
    solver.keff_tolerance = solver.flux_tolerance = TOLERANCE
    return solver


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--long", action="store_true", help="also 618 groups, which takes Scarabee a quarter of an hour"
    )
    workspace = BenchmarkWorkspace(parser)
    scarabee.set_logging_level(scarabee.LogLevel.Off)
    for name in [SMALL_PROBLEM, LARGE_PROBLEM] if workspace.options.long else [SMALL_PROBLEM]:
        problem = xsarchive.Problem.from_file(workspace.get_problem_path(name))
        stores = {
            model: xsarchive.open(workspace.ensure_archive(name, model)) for model in ("lossless", "bounded")
        }
        xsarchive_times = measure_min_seconds(
            *(partial(xsarchive.solve, store, problem) for store in stores.values())
        )
        scarabee_solver = build_scarabee_solver(stores["lossless"], problem)
        (scarabee_seconds,) = measure_min_seconds(scarabee_solver.solve, repeats=1)
        print(f"{name}: Scarabee {scarabee_seconds:.1f} s (k = {scarabee_solver.keff:.5f})")
        for (model, store), seconds in zip(stores.items(), xsarchive_times, strict=True):
            k = xsarchive.solve(store, problem).k
            print(
                f"  {model:9} {seconds:.3f} s (k = {k:.5f}): {scarabee_seconds / seconds:,.0f}x faster",
                flush=True,
            )


if __name__ == "__main__":
    main()
