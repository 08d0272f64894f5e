"""The two-dimensional C5G7 benchmark as a store and a problem, from the tables of its JSON file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from xsarchive_formats.data.library import Entry, Library
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem

PINS_PER_ASSEMBLY = 17


def build_c5g7(benchmark: Mapping[str, Any], cells_per_pin: int = 1, **solver: Any) -> tuple[Store, Problem]:
    """Return the store, with fission cross sections for the pin powers, and the problem."""
    tables, core = benchmark["materials"], benchmark["geometry"]
    total, scatter, nu_fission, chi = (
        [table[key] for table in tables.values()] for key in ("total", "scatter", "nu_fission", "chi")
    )
    library = Library.from_arrays(list(tables), total, scatter, None, nu_fission, chi)
    library = library.with_entries(
        Entry.from_states(
            name, [replace(library.read(name), extras={"fission": np.array(table["fission"], float)})]
        )
        for name, table in tables.items()
    )
    legend: dict[str, Any] = {
        letter: {"radii": [core["pin_radius_cm"]], "materials": [material, "moderator"]}
        for letter, material in core["legend"].items()
    }
    legend |= {name: {"map": rows} for name, rows in core["assemblies"].items()} | {"reflector": "moderator"}
    span = {"width": core["assembly_width_cm"], "cells": PINS_PER_ASSEMBLY * cells_per_pin}
    layout = {"map": [" ".join(row) for row in core["core"]], "legend": legend, "columns": span, "rows": span}
    materials = {name: {"composition": {name: 1}} for name in tables}
    geometry = {"kind": "xy", **layout, **core["boundary"]}
    return Store(library), Problem.from_dict({"materials": materials, "geometry": geometry, "solver": solver})


def compare_powers(benchmark: Mapping[str, Any], pin_power: np.ndarray) -> dict[str, float]:
    """Return the relative errors of the largest pin power and of each assembly's power."""
    expected = benchmark["expected"]
    # Rows go from the bottom, and the inner assembly is at the top left.
    (lower_mox, outer), (inner, upper_mox) = pin_power.reshape(2, PINS_PER_ASSEMBLY, 2, -1).sum(axis=(1, 3))
    assemblies = expected["assembly_power"]
    return {
        "maximum pin": pin_power.max() / expected["max_pin_power"] - 1,
        "inner UO2": inner / assemblies["inner_uo2"] - 1,
        "upper MOX": upper_mox / assemblies["each_mox"] - 1,
        "lower MOX": lower_mox / assemblies["each_mox"] - 1,
        "outer UO2": outer / assemblies["outer_uo2"] - 1,
    }
