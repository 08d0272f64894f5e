"""Cold solves of many kinds of problem from bounded archives, and how cost grows with the cells."""

import argparse
import tracemalloc
from collections.abc import Iterator
from functools import partial
from typing import Any

import xsarchive
from tools.support.benchmarking import BenchmarkWorkspace, measure_min_seconds

ProblemDict = dict[str, Any]
SMALL, SMALL_P3 = "uh3-87/train/e15", "uh3-87/anisotropic/e20-p3"
LARGE, LARGE_P3 = "pu-618/train/f85", "pu-618/anisotropic/f88-p3"
LATTICE = "lwr-361/hot-p3"


def make_curved_problem(problem_dict: ProblemDict, kind: str) -> ProblemDict:
    regions = problem_dict["geometry"]["regions"][::-1]
    return problem_dict | {"geometry": {"kind": kind, "right": "vacuum", "regions": regions}}


def make_graded_problem(problem_dict: ProblemDict, step_count: int = 500) -> ProblemDict:
    materials = {
        f"fuel{step}": {
            "composition": {"Pu241": 0.0395 * (1 - step / step_count), "Pu240": 0.0395 * step / step_count}
        }
        for step in range(step_count)
    }
    regions = [
        problem_dict["geometry"]["regions"][0],
        *({"material": name, "width": 0.01, "cells": 1} for name in materials),
    ]
    return problem_dict | {
        "materials": problem_dict["materials"] | materials,
        "geometry": problem_dict["geometry"] | {"regions": regions},
    }


def add_inflow(problem_dict: ProblemDict, group_count: int) -> ProblemDict:
    return problem_dict | {
        "geometry": problem_dict["geometry"] | {"inflow": {"left": [1.0] + [0.0] * (group_count - 1)}}
    }


def make_pin_problem(
    problem_dict: ProblemDict,
    radii: list[float],
    materials: list[str],
    width: float,
    cell_count: int,
    sides: str,
) -> ProblemDict:
    span, legend = {"width": width, "cells": cell_count}, {"p": {"radii": radii, "materials": materials}}
    geometry = {"kind": "xy", "map": "p", "legend": legend, "columns": span, "rows": span}
    return problem_dict | {"geometry": geometry | dict.fromkeys(("left", "right", "bottom", "top"), sides)}


def refine_mesh(problem_dict: ProblemDict, factor: int) -> ProblemDict:
    regions = [region | {"cells": region["cells"] * factor} for region in problem_dict["geometry"]["regions"]]
    return problem_dict | {"geometry": problem_dict["geometry"] | {"regions": regions}}


def iterate_cases(workspace: BenchmarkWorkspace) -> Iterator[tuple[str, str, ProblemDict]]:
    yield "87 groups, slab, S8", SMALL, workspace.load_problem_dict(SMALL)
    yield "87 groups, slab, S64, P3", SMALL, workspace.load_problem_dict(SMALL_P3, angles=64)
    yield "87 groups, sphere", SMALL, make_curved_problem(workspace.load_problem_dict(SMALL), "sphere")
    yield "87 groups, cylinder", SMALL, make_curved_problem(workspace.load_problem_dict(SMALL), "cylinder")
    yield "87 groups, fixed source with fission", SMALL, add_inflow(workspace.load_problem_dict(SMALL), 87)
    yield "618 groups, slab, S8", LARGE, workspace.load_problem_dict(LARGE)
    yield "618 groups, slab, S64, P3", LARGE, workspace.load_problem_dict(LARGE_P3, angles=64)
    yield "618 groups, slab, 500 mixtures", LARGE, make_graded_problem(workspace.load_problem_dict(LARGE))
    yield "618 groups, sphere", LARGE, make_curved_problem(workspace.load_problem_dict(LARGE), "sphere")
    yield (
        "618 groups, sphere, P3",
        LARGE,
        make_curved_problem(workspace.load_problem_dict(LARGE_P3), "sphere"),
    )
    yield (
        "618 groups, x-y rod, 48 x 48",
        LARGE,
        make_pin_problem(
            workspace.load_problem_dict(LARGE), [2.5, 3.5], ["fuel", "pu240", "hdpe"], 10, 48, "vacuum"
        ),
    )
    cell = make_pin_problem(
        workspace.load_problem_dict(LATTICE, legendre_order=1),
        [0.41, 0.47],
        ["fuel", "clad", "water"],
        1.26,
        16,
        "reflective",
    )
    yield "361 groups, x-y pin cell, 16 x 16, P1", LATTICE, cell


def measure_peak_bytes(store: xsarchive.Store, problem: xsarchive.Problem) -> int:
    tracemalloc.start()
    xsarchive.solve(store, problem)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    workspace = BenchmarkWorkspace(argparse.ArgumentParser(description=__doc__))
    stores = {
        name: xsarchive.open(workspace.ensure_archive(name, "bounded", 3)) for name in (SMALL, LARGE, LATTICE)
    }
    for title, name, problem_dict in iterate_cases(workspace):
        solve = partial(xsarchive.solve, stores[name], xsarchive.Problem.from_dict(problem_dict))
        iteration_count = solve().iterations
        print(
            f"{title:42} {measure_min_seconds(solve, repeats=2)[0]:6.3f} s  {iteration_count:3} passes",
            flush=True,
        )
    for name in (SMALL, LARGE):
        for kind, problem_dict in (
            ("slab", workspace.load_problem_dict(name)),
            ("sphere", make_curved_problem(workspace.load_problem_dict(name), "sphere")),
        ):
            problems = [xsarchive.Problem.from_dict(refine_mesh(problem_dict, factor)) for factor in (1, 10)]
            coarse_seconds, fine_seconds = measure_min_seconds(
                *(partial(xsarchive.solve, stores[name], p) for p in problems), repeats=3
            )
            coarse_bytes, fine_bytes = (measure_peak_bytes(stores[name], problem) for problem in problems)
            print(
                f"{name} {kind}, 10x the cells: time {fine_seconds / coarse_seconds:.1f}x, "
                f"memory {fine_bytes / coarse_bytes:.1f}x"
            )


if __name__ == "__main__":
    main()
