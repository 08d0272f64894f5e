"""The published benchmarks as libraries and problems. Each JSON file states its provenance."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from tools.support.c5g7 import build_c5g7
from xsarchive_formats.data.library import Library
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem

SOOD, REED, C5G7 = (
    json.loads((Path(__file__).parents[1] / "runtime" / "benchmarks" / f"{name}.json").read_text())
    for name in ("sood", "reed", "c5g7")
)


def make_store(materials):
    """A store of macroscopic entries given as tables of total, scatter, nu_fission and chi."""
    tables = list(materials.values())
    group_count, moment_count = len(tables[0]["total"]), max(len(table["scatter"]) for table in tables)
    scatter = np.zeros((len(tables), moment_count, group_count, group_count))
    for moments, table in zip(scatter, tables, strict=True):
        moments[: len(table["scatter"])] = table["scatter"]
    total, nu_fission, chi = (
        [t.get(key, [0] * group_count) for t in tables] for key in ("total", "nu_fission", "chi")
    )
    return Store(Library.from_arrays(list(materials), total, scatter, None, nu_fission, chi))


def with_diamond(problem):
    """The problem, or problem file, with the discrete equations of the stored reference solutions."""
    problem = problem if isinstance(problem, Problem) else Problem.from_file(problem)
    return replace(problem, solver=replace(problem.solver, spatial_scheme="diamond"))


def make_problem(store, geometry, **solver):
    """A problem in which each entry of `store` is a material. By default it has diamond difference."""
    solver.setdefault("spatial_scheme", "diamond")
    materials = {name: {"composition": {name: 1}} for name in store.names}
    return Problem.from_dict({"materials": materials, "geometry": geometry, "solver": solver})


def make_sood_case(case, cell_count=1000, angles=64, **solver):
    store = make_store(
        {region["material"]: SOOD["materials"][region["material"]] for region in case["regions"]}
    )
    regions = [
        {"material": r["material"], "width": r["width_cm"] or 1.0, "cells": cell_count}
        for r in case["regions"]
    ]
    kind = "slab" if case["geometry"] == "infinite" else case["geometry"]
    boundaries = case["boundary"] or {"left": "reflective", "right": "reflective"}
    return store, make_problem(
        store, {"kind": kind, "regions": regions, **boundaries}, angles=angles, **solver
    )


def make_reed_case(cells_per_cm, angles=8, **solver):
    layers = REED["regions"]
    store = make_store(
        {str(i): {"total": [r["total"]], "scatter": [[[r["scatter"]]]]} for i, r in enumerate(layers)}
    )
    regions = [
        {
            "material": str(i),
            "width": r["width_cm"],
            "cells": r["width_cm"] * cells_per_cm,
            "source": r["source"],
        }
        for i, r in enumerate(layers)
    ]
    return store, make_problem(store, {"regions": regions, **REED["boundary"]}, angles=angles, **solver)


def make_c5g7_case(cells_per_pin, angles):
    return build_c5g7(C5G7, cells_per_pin, angles=angles, spatial_scheme="diamond")
