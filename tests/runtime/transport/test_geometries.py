"""Physics that every geometry must get right, and the x-y mesh."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.published import SOOD, make_problem, make_sood_case, make_store
from tools.support.random_library import make_random_library
from xsarchive_formats.errors import InputError, LimitError
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.mesh.mesh_xy import build_xy_mesh
from xsarchive_runtime.solver import solve_problem

SIDES = ("left", "right", "bottom", "top")
STORE = Store(make_random_library(2, groups=5, order=3))


def make_xy_geometry(map, width=3.0, cell_count=12, boundary="vacuum", **overrides):
    span = {"width": width, "cells": cell_count}
    return (
        {"kind": "xy", "map": map, "columns": span, "rows": span} | dict.fromkeys(SIDES, boundary) | overrides
    )


def make_uniform_geometry(kind, material, boundary):
    if kind == "xy":
        return make_xy_geometry(material, boundary=boundary)
    left = boundary if kind == "slab" else "reflective"
    return {
        "kind": kind,
        "left": left,
        "right": boundary,
        "regions": [{"material": material, "width": 3.0, "cells": 30}],
    }


parametrize_kinds = pytest.mark.parametrize("kind", ["slab", "sphere", "cylinder", "xy"])


@parametrize_kinds
def test_all_reflective_boundaries_give_k_infinity(kind):
    fuel = STORE.source.read("fuel")
    k = np.linalg.eigvals(np.linalg.solve(np.diag(fuel.total) - fuel.scatter[0], fuel.nu_fission)).real.max()
    assert solve_problem(
        STORE, make_problem(STORE, make_uniform_geometry(kind, "fuel", "reflective"))
    ).k == pytest.approx(k, rel=1e-6)


@parametrize_kinds
@pytest.mark.parametrize("material", ["void", "scatterer"])
def test_isotropic_inflow_gives_a_uniform_flux_without_absorption(kind, material):
    store = make_store({"scatterer": {"total": [1.0], "scatter": [[[1.0]], [[0.3]]]}})
    geometry = make_uniform_geometry(kind, material, "vacuum")
    geometry["inflow"] = {side: 1.0 for side in SIDES if geometry.get(side) == "vacuum"}
    result = solve_problem(store, make_problem(store, geometry, angles=32))
    np.testing.assert_allclose(result.flux, 4, rtol=2e-3)  # the flux of an isotropic current of 1
    assert abs(result.balance["leakage"]) < 1e-2


@parametrize_kinds
def test_leakage_and_currents_balance_the_reactions(kind):
    reflective_sides = {"top": "reflective", "bottom": "reflective"} if kind == "xy" else {}
    result = solve_problem(
        STORE, make_problem(STORE, make_uniform_geometry(kind, "fuel", "vacuum") | reflective_sides)
    )
    balance = result.balance
    assert balance["leakage"] > 0.2 * balance["fission"]
    assert balance["fission"] == pytest.approx(balance["absorption"] + balance["leakage"], rel=1e-6)
    assert (result.fission_production * result.volumes).sum() == pytest.approx(1)
    # By Gauss's theorem, the current through a cell's middle is what is gained on one side of it.
    gain = (result.fission_production / result.k - result.absorption_rate) * result.volumes
    radii, current = result.x_edges, result.current.sum(axis=-1)
    if kind == "xy":
        gain, current = gain.sum(axis=0), result.current[..., 0].sum(axis=(0, 2)) * 0.25
    area = {"sphere": 4 * np.pi * radii**2, "cylinder": 2 * np.pi * radii}.get(kind, np.ones_like(radii))
    face_current = np.cumsum([-result.leakage["left"].sum(), *gain]) / np.maximum(area, 1e-30)
    np.testing.assert_allclose(
        current, (face_current[1:] + face_current[:-1]) / 2, atol=1e-5 * np.abs(current).max()
    )


@pytest.mark.parametrize(("order", "angles"), [(0, 2), (1, 6), (3, 8)])
@pytest.mark.parametrize(
    "sides", [("vacuum", "reflective"), ("reflective", "vacuum"), ("reflective", "reflective")]
)
def test_xy_uniform_in_y_matches_the_slab(order, angles, sides):
    layers = [("water", 2.0, 9), ("fuel", 3.0, 14), ("void", 1.0, 2), ("water", 1.0, 5)]
    ends = dict(zip(SIDES, sides, strict=False))
    regions = [
        {"material": material, "width": width, "cells": cell_count} for material, width, cell_count in layers
    ]
    columns = [{"width": width, "cells": cell_count} for _, width, cell_count in layers]
    xy_geometry = make_xy_geometry("water fuel void water", 1.0, 3, "reflective", columns=columns, **ends)
    slab_result, xy_result = (
        solve_problem(STORE, make_problem(STORE, geometry, angles=angles, legendre_order=order))
        for geometry in ({"regions": regions, **ends}, xy_geometry)
    )
    assert xy_result.k == pytest.approx(slab_result.k, abs=1e-6)
    np.testing.assert_allclose(
        xy_result.flux, np.broadcast_to(slab_result.flux, xy_result.flux.shape), rtol=1e-4
    )


def test_xy_uniform_in_x_converges_to_the_slab():
    regions = [
        {"material": "fuel", "width": 3.0, "cells": 12},
        {"material": "water", "width": 3.0, "cells": 12},
    ]
    slab_result = solve_problem(
        STORE, make_problem(STORE, {"left": "reflective", "right": "vacuum", "regions": regions}, angles=32)
    )
    xy_result = solve_problem(
        STORE,
        make_problem(STORE, make_xy_geometry("water\nfuel", boundary="reflective", top="vacuum"), angles=32),
    )
    assert xy_result.k == pytest.approx(slab_result.k, abs=2e-4)
    np.testing.assert_allclose(3 * xy_result.flux[:, 0], slab_result.flux, rtol=5e-3)


def test_a_reflected_quarter_matches_the_full_geometry():
    legend = {"p": {"radii": [1.0], "materials": ["fuel", "water"]}, "w": "water"}
    whole = solve_problem(
        STORE, make_problem(STORE, make_xy_geometry("wwww\nwppw\nwppw\nwwww", legend=legend))
    )
    quarter = solve_problem(
        STORE,
        make_problem(STORE, make_xy_geometry("pw\nww", legend=legend, left="reflective", top="reflective")),
    )
    assert quarter.k == pytest.approx(whole.k, abs=1e-6)
    np.testing.assert_allclose(quarter.flux, 4 * whole.flux[:24, 24:], atol=1e-5 * quarter.flux.max())


def test_a_circle_in_a_void_matches_the_cylinder():
    case = next(case for case in SOOD["problems"] if case["id"] == "Ub-1-1-CY")
    store, radius = make_sood_case(case)[0], case["regions"][0]["width_cm"]
    legend = {"p": {"radii": [radius], "materials": [store.names[0], "void"]}}
    result = solve_problem(
        store, make_problem(store, make_xy_geometry("p", 2 * radius, 120, legend=legend), angles=16)
    )
    assert result.k == pytest.approx(1, abs=5e-4)


def test_result_is_independent_of_thread_count(force_thread_count):
    problem = make_problem(STORE, make_xy_geometry("fuel water", left="reflective", right="reflective"))
    serial = solve_problem(STORE, problem)
    force_thread_count(2)
    threaded = solve_problem(STORE, problem)
    for field in ("flux", "current"):
        np.testing.assert_allclose(
            getattr(threaded, field), getattr(serial, field), atol=1e-7 * serial.flux.max()
        )


@given(st.floats(0.05, 0.24), st.floats(0.25, 0.5), st.integers(1, 23), st.integers(1, 23))
def test_pins_keep_their_exact_areas_on_any_mesh(inner, outer, columns, rows):
    legend = {
        "p": {"radii": [inner, outer], "materials": ["void", "fuel", "water"]},
        "w": "water",
        "A": {"map": "pw\npp\nwp"},
    }
    spans = {"columns": {"width": 2.0, "cells": columns}, "rows": {"width": 3.0, "cells": rows}}
    mesh = build_xy_mesh(make_problem(STORE, make_xy_geometry("A w", legend=legend, **spans)).geometry)
    areas = {
        name: mesh.volumes
        @ np.array([composition.fractions.get(name, 0) for composition in mesh.compositions])[
            mesh.cell_composition
        ]
        for name in ("void", "fuel", "water")
    }
    expected = {
        "void": 4 * np.pi * inner**2,
        "fuel": 4 * np.pi * (outer**2 - inner**2),
        "water": 12 - 4 * np.pi * outer**2,
    }
    assert areas == pytest.approx(expected, abs=1e-7)


def test_the_first_row_of_a_map_is_at_the_top():
    rows = [{"width": 1.0, "cells": 1}, {"width": 5.0, "cells": 1}]
    result = solve_problem(
        STORE, make_problem(STORE, make_xy_geometry("fuel water\nwater water", 1.0, 1, rows=rows))
    )
    assert result.y_edges.tolist() == [0, 5, 6]
    assert np.argwhere(result.fission_production).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"map": "fuel water\nfuel"}, "rows of equal length"),
        ({"map": "fuel steel"}, "'steel', which is not defined"),
        ({"map": "A", "legend": {"A": {"map": "fuel A"}}}, "contains itself"),
        ({"map": "p", "legend": {"p": {"radii": [2.0], "materials": ["fuel", "water"]}}}, "radius of 2 cm"),
        ({"map": "p", "legend": {"p": {"radii": [1.0], "materials": ["fuel"]}}}, "must name 2"),
        ({"columns": [{"width": 1, "cells": 1}] * 2}, "has 1 columns"),
    ],
)
def test_invalid_maps_are_rejected(change, message):
    with pytest.raises(InputError, match=message):
        solve_problem(STORE, make_problem(STORE, make_xy_geometry("fuel") | change))


def test_exponentially_nested_lattices_are_rejected():
    legend = {f"L{depth}": {"map": " ".join([f"L{depth + 1}"] * 10)} for depth in range(15)} | {"L15": "fuel"}
    with pytest.raises(LimitError, match="pins and blocks"):
        make_problem(STORE, make_xy_geometry("L0", legend=legend))
