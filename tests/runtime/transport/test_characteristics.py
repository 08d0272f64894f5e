"""The default x-y scheme against analytic answers, the 1-D solvers, symmetry and C5G7."""

from itertools import product

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import k0

from helpers.published import C5G7, make_problem, make_store
from tools.support.c5g7 import build_c5g7, compare_powers
from xsarchive_runtime.solver import solve_problem

pytestmark = pytest.mark.slow

SIDES = ("left", "right", "bottom", "top")


def make_table(total, scatter, mean_cosine=0.0, order=0, **fission):
    return {
        "total": total,
        "scatter": [np.multiply(scatter, mean_cosine**n) for n in range(order + 1)],
    } | fission


def make_two_group_store(order=0):
    fission = {"nu_fission": [0.03, 0.9], "chi": [1, 0]}
    return make_store(
        {
            "fuel": make_table([0.4, 0.9], [[0.35, 0.01], [0.002, 0.4]], 0.1, order, **fission),
            "water": make_table([0.6, 2.2], [[0.52, 0.079], [0.01, 2.16]], 0.45, order),
            "absorber": make_table([0.5, 20.0], [[0.3, 0.0], [0.0, 0.5]], 0.1, order),
        }
    )


STORE = make_two_group_store()


def make_geometry(symbols, width, boundary="vacuum", cells=None, **overrides):
    span = {"width": width, "cells": cells}
    geometry = {"kind": "xy", "map": symbols, "columns": span, "rows": span}
    return geometry | dict.fromkeys(SIDES, boundary) | overrides


def make_pin(radius, *materials):
    return {"radii": np.atleast_1d(radius).tolist(), "materials": list(materials)}


def solve(store, geometry, level=None, sources=(), **solver):
    """Solve with error control or, given a `level`, on that level alone."""
    problem = make_problem(store, geometry, spatial_scheme="auto", **solver)
    tree = problem.to_dict()
    for name, source in dict(sources).items():
        tree["materials"][name]["source"] = source
    fixed = {"discretisation": {"level": level, "parameters": {}}, "estimate_error": False} if level else {}
    return solve_problem(store, type(problem).from_dict(tree), **fixed)


def test_an_infinite_medium_has_its_analytic_k_whatever_circles_divide_it():
    legend = {"p": make_pin([0.3, 0.45], "fuel", "fuel", "fuel"), "L": {"map": ["pp", "pp"]}}
    result = solve(STORE, make_geometry(["L p"], 2.0, "reflective", legend=legend), level=[0, 0, 0])
    loss = np.diag([0.4, 0.9]) - np.array([[0.35, 0.01], [0.002, 0.4]]).T
    assert result.k == pytest.approx(np.linalg.solve(loss, [1, 0]) @ [0.03, 0.9], rel=2e-6)
    assert np.ptp(result.flux[..., 0]) < 1e-5 * result.flux[..., 0].mean()


def test_the_thread_count_does_not_change_the_result(force_thread_count):
    geometry = make_geometry(["p water", "water absorber"], 2.0, legend={"p": make_pin(0.8, "fuel", "water")})
    results = []
    for thread_count in (1, 3):
        force_thread_count(thread_count)
        results.append(solve(STORE, geometry, level=[0, 0, 0]))
    assert results[1].k == pytest.approx(results[0].k, rel=1e-7)
    np.testing.assert_allclose(results[1].region_flux, results[0].region_flux, rtol=1e-6)


@pytest.mark.parametrize("is_reflective", list(product([False, True], repeat=4))[:-1])
def test_a_uniform_inflow_fills_scatterers_and_voids_uniformly(is_reflective):
    store = make_store({"thin": make_table([0.01], [[0.01]]), "thick": make_table([30.0], [[30.0]])})
    sides = {side: "reflective" for side, flag in zip(SIDES, is_reflective, strict=True) if flag}
    geometry = make_geometry(
        ["p void", "thin thick"],
        1.0,
        cells=3,
        legend={"p": make_pin([0.2, 0.4], "void", "thick", "thin")},
        inflow={side: 1.0 for side in SIDES if side not in sides},
        **sides,
    )
    result = solve(store, geometry, level=[0, 0, 0])
    np.testing.assert_allclose(result.flux, 4, rtol=1e-3)  # an isotropic flux is 4 times its partial current
    assert np.abs(result.current).max() < 2e-3


@pytest.mark.parametrize(
    ("axis", "order", "low"), [(0, 0, "vacuum"), (1, 1, "reflective"), (0, 3, "reflective")]
)
def test_a_problem_that_is_uniform_along_one_axis_is_the_slab(axis, order, low):
    store, layers = (
        make_two_group_store(order),
        [("fuel", 4.0), ("void", 1.0), ("absorber", 0.02), ("water", 9.0)],
    )
    regions = [{"material": name, "width": width, "cells": 4} for name, width in layers]
    slab = solve(
        store, {"regions": regions, "left": low, "right": "vacuum"}, k_accuracy=1, flux_accuracy=1e-3
    )
    names, spans = [name for name, _ in layers], [{"width": width, "cells": 4} for _, width in layers]
    if axis:
        geometry = make_geometry(
            names[::-1], 0.1, "reflective", 1, rows=spans[::-1], bottom=low, top="vacuum"
        )
    else:
        geometry = make_geometry(
            [" ".join(names)], 0.1, "reflective", 1, columns=spans, left=low, right="vacuum"
        )
    result = solve(store, geometry)
    assert result.k == pytest.approx(slab.k, abs=20e-5)
    np.testing.assert_allclose(0.1 * result.flux.reshape(-1, 2), slab.flux, rtol=0.02)
    current = 0.1 * result.current.reshape(-1, 2, 2)
    np.testing.assert_allclose(current[..., axis], slab.current, atol=0.005 * np.abs(slab.current).max())
    assert np.abs(current[..., 1 - axis]).max() < 1e-4 * np.abs(slab.current).max()
    np.testing.assert_allclose(result.leakage[SIDES[2 * axis + 1]], slab.leakage["right"], rtol=0.02)


@pytest.mark.parametrize(("radius", "order"), [(0.05, 0), (1.0, 1), (6.0, 0)])
def test_a_pin_in_a_void_is_the_cylinder(radius, order):
    store = make_two_group_store(order)
    regions = [{"material": "fuel", "width": radius}, {"material": "water", "width": radius / 2}]
    cylinder = solve(store, {"kind": "cylinder", "regions": regions, "right": "vacuum"}, k_accuracy=1)
    legend = {"p": make_pin([radius, 1.5 * radius], "fuel", "water", "void")}
    result = solve(store, make_geometry(["p"], 3.2 * radius, legend=legend))
    assert result.k == pytest.approx(cylinder.k, abs=20e-5)
    np.testing.assert_allclose(
        result.region_flux[:2].sum(axis=1), cylinder.region_flux.sum(axis=1), rtol=0.02
    )
    np.testing.assert_allclose(result.region_volumes[:2], cylinder.region_volumes, rtol=1e-8)


@pytest.mark.parametrize("count", [2, 5], ids=["direct closure", "lagged closure"])
def test_a_reflected_lattice_is_its_pin_cell(count):
    store, legend = make_two_group_store(1), {"p": make_pin(0.4, "fuel", "water")}
    cell, lattice = (
        solve(store, make_geometry(["p" * n] * n, 1.2, "reflective", 2, legend=legend), level=[0, 0, 0])
        for n in (1, count)
    )
    assert lattice.k == pytest.approx(cell.k, abs=2e-6)
    np.testing.assert_allclose(lattice.pin_power, np.ones((count, count)), rtol=1e-5)
    np.testing.assert_allclose(lattice.current[:2, :2] * count**2, cell.current, atol=1e-5 * cell.flux.max())


def test_an_optically_tiny_pin_cell_has_the_k_of_the_homogeneous_mixture():
    geometry = make_geometry(["p"], 1e-5, "reflective", legend={"p": make_pin(4e-6, "fuel", "water")})
    fraction = np.pi * 0.4**2
    loss = fraction * np.array([[0.05, -0.002], [-0.01, 0.5]]) + (1 - fraction) * np.array(
        [[0.08, -0.01], [-0.079, 0.04]]
    )
    expected = fraction * np.linalg.solve(loss, [1, 0]) @ [0.03, 0.9]
    assert solve(STORE, geometry).k == pytest.approx(expected, abs=2e-5)


def test_cutting_a_pin_between_blocks_does_not_change_the_answer():
    # The lattice of voids puts grid lines through the pin, so that its blocks are reflections of each other.
    store = make_two_group_store(1)
    legend = {"p": make_pin([0.8, 1.4], "fuel", "water", "void"), "q": make_pin(0.1, "void", "void")}
    whole = solve(store, make_geometry(["p"], 3.0, cells=4, legend=legend))
    cut = solve(store, make_geometry(["p L"], 3.0, cells=4, legend=legend | {"L": {"map": ["q"] * 3}}))
    assert cut.k == pytest.approx(whole.k, abs=20e-5)
    np.testing.assert_allclose(cut.flux[:, :4], whole.flux, rtol=0.02)
    np.testing.assert_allclose(cut.current[:, :4], whole.current, atol=0.02 * np.abs(whole.current).max())


def test_a_small_source_in_an_absorber_has_no_ray_effects():
    store = make_store({name: make_table([0.2], [[0.0]]) for name in ("source", "absorber")})
    geometry = make_geometry(["p"], 40.0, cells=20, legend={"p": make_pin(0.3, "source", "absorber")})
    result = solve(store, geometry, sources={"source": 1.0})
    centres = np.arange(-19.0, 20, 2)
    radii = np.hypot(centres[:, None], centres)
    # The uncollided flux of a line source is its strength times Ki_1(sigma r) / (2 pi r).
    bickley = np.vectorize(lambda x: quad(k0, x, np.inf)[0])
    expected = np.pi * 0.3**2 * bickley(0.2 * radii[radii > 5]) / (2 * np.pi * radii[radii > 5])
    np.testing.assert_allclose(result.flux[radii > 5, 0], expected, rtol=0.1)


def test_all_the_neutrons_of_a_source_in_a_void_leak():
    geometry = make_geometry(["p"], 2.0, legend={"p": make_pin(0.5, "emitter", "void")})
    problem_store = make_store({"emitter": make_table([0.0], [[0.0]])})
    result = solve(problem_store, geometry, sources={"emitter": 1.0})
    assert [leakage[0] for leakage in result.leakage.values()] == pytest.approx([np.pi / 16] * 4, rel=1e-5)
    # The mean of 1 / distance between two points of a disc is 16 / (3 pi R), and the kernel is 1 / (4 r).
    assert result.region_flux[0, 0] == pytest.approx(4 * 0.5 / 3, rel=0.02)


def test_results_on_a_fine_mesh_are_non_negative_and_conserve_the_rates():
    geometry = make_geometry(["p absorber"], 3.0, cells=37, legend={"p": make_pin(1.0, "absorber", "fuel")})
    result = solve(STORE, geometry, level=[0, 0, 0])
    assert result.flux.min() >= 0
    integrals = np.einsum("rc,rcg->g", result.volumes, result.flux)
    np.testing.assert_allclose(integrals, result.region_volumes @ result.region_flux, rtol=1e-5)
    assert (result.fission_production * result.volumes).sum() == pytest.approx(1, rel=1e-4)


def test_negative_self_scattering_converges_as_in_a_slab():
    store = make_store(
        {"m": make_table([0.1, 1.0], [[-0.3, 0.39], [0.0, 0.9]], nu_fission=[0, 0.2], chi=[1, 0])}
    )
    slab = solve(
        store, {"regions": [{"material": "m", "width": 20.0}], "left": "reflective", "right": "vacuum"}
    )
    result = solve(store, make_geometry(["m"], 20.0, "reflective", right="vacuum"))
    assert result.k == pytest.approx(slab.k, abs=20e-5)


def test_the_coarse_mesh_converges_a_large_core_in_few_iterations():
    legend = {"p": make_pin(2.0, "fuel", "water"), "A": {"map": ["p" * 12] * 12}}
    result = solve(STORE, make_geometry(["AA", "AA"], 70.0, legend=legend), level=[0, 0, 0])
    assert result.iterations < 25  # the dominance ratio is about 0.98
    np.testing.assert_allclose(result.pin_power, result.pin_power[::-1].T, rtol=1e-5)


def test_stated_angles_are_kept_and_their_error_is_reported():
    geometry = make_geometry(["p"], 1.2, "reflective", legend={"p": make_pin(0.4, "fuel", "water")})
    coarse, converged = solve(STORE, geometry, angles=2), solve(STORE, geometry, k_accuracy=5)
    assert 0.5 < coarse.discretisation_error["k"] / (1e5 * abs(coarse.k - converged.k)) < 5


def test_threads_give_the_same_answer(force_thread_count):
    geometry = make_geometry(["ppppp"] * 5, 1.2, "reflective", legend={"p": make_pin(0.4, "fuel", "water")})
    results = []
    for thread_count in (1, 3):
        force_thread_count(thread_count)
        results.append(solve(STORE, geometry, level=[0, 0, 0]))
    np.testing.assert_allclose(results[0].flux, results[1].flux, rtol=1e-6)


def test_c5g7_with_no_solver_settings():
    result = solve_problem(*build_c5g7(C5G7))
    assert result.k == pytest.approx(C5G7["expected"]["k"], abs=20e-5)
    assert max(map(abs, compare_powers(C5G7, result.pin_power).values())) < 0.005
    assert np.count_nonzero(result.pin_power > 0.01) == 1056
    assert result.pin_power.sum() == pytest.approx(1056, rel=1e-5)
