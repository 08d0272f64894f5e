"""The default scheme of slabs, spheres and cylinders, against closed forms and published answers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.polynomial.legendre import leggauss

from helpers.published import REED, SOOD, make_problem, make_reed_case, make_sood_case, make_store
from helpers.support import get_shared_path
from tools.support.random_library import make_random_library
from tools.support.random_problems import generate_problem
from xsarchive_formats.errors import ConvergenceError
from xsarchive_runtime.materials.store import Store, open_store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.solver import solve_problem
from xsarchive_runtime.transport.sn_1d.galerkin import scheme

PCM = 1e-5
ABSORBER = make_store({"absorber": {"total": [1.0], "scatter": [[[0.0]]]}})
CONVERGED_PROBLEMS = [
    "absorber",
    "bare-sphere",
    "coarse-core",
    "metal-in-poly",
    "plate",
    "shield",
    "thermal-beam",
    "thin-plates",
    "void-shell",
]


def compute_e3(depths):
    """The exponential integral E_3, by quadrature in the logarithm of the cosine."""
    points, weights = leggauss(300)
    cosines = np.exp(15 * (points - 1))
    return np.exp(-np.divide.outer(depths, cosines)) @ (15 * weights * cosines**2)


def solve_absorber(kind, regions, **geometry):
    sides = {"left": "vacuum" if kind == "slab" else "reflective", "right": "vacuum"}
    problem = make_problem(
        ABSORBER, {"kind": kind, "regions": regions} | sides | geometry, spatial_scheme="auto"
    )
    return solve_problem(ABSORBER, problem)


@pytest.mark.parametrize("width", [0.01, 1.0, 20.0, 35.0])
def test_a_beam_is_attenuated_as_the_exponential_integral(width):
    result = solve_absorber("slab", [{"material": "absorber", "width": width}], inflow={"left": 1.0})
    transmitted = 2 * compute_e3(result.x_edges)
    assert result.leakage["right"][0] == pytest.approx(transmitted[-1], rel=0.02, abs=0)
    np.testing.assert_allclose(result.flux[:, 0], -np.diff(transmitted) / result.volumes, rtol=0.02)


@pytest.mark.parametrize("width", [1e-9, 1e-4, 0.1])
def test_a_thin_source_slab_has_the_flux_of_its_grazing_directions(width):
    result = solve_absorber("slab", [{"material": "absorber", "width": width, "source": 1.0}])
    # The collision probability; its series avoids the cancellation in a very thin slab.
    series = width / 2 * (1.5 - np.euler_gamma - np.log(width))
    expected = series if width < 1e-3 else 1 - (0.5 - compute_e3(width)) / width
    assert result.region_flux[0, 0] == pytest.approx(expected, rel=0.02, abs=0)


@pytest.mark.parametrize(("kind", "mean_distance"), [("sphere", 3 / 4), ("cylinder", 4 / 3)])
def test_a_source_in_a_void_has_the_mean_distance_to_the_surface_as_flux(kind, mean_distance):
    result = solve_absorber(kind, [{"material": "void", "width": 5.0, "source": 1.0}])
    assert result.region_flux[0, 0] == pytest.approx(5 * mean_distance, rel=0.02)
    assert result.leakage["right"][0] == pytest.approx(result.region_volumes[0])


def test_a_source_in_a_void_slab_is_refused():
    with pytest.raises(ConvergenceError, match="region 1 of the slab is a void with a source"):
        solve_absorber("slab", [{"material": "void", "width": 1.0, "source": 1.0}])


def test_a_source_in_a_void_inside_a_reflective_curved_side_is_refused():
    regions = [{"material": "absorber", "width": 1.0}, {"material": "void", "width": 1.0, "source": 1.0}]
    with pytest.raises(ConvergenceError, match="region 2 of the sphere is a void with a source"):
        solve_absorber("sphere", regions, right="reflective")


@pytest.mark.parametrize("kind", ["sphere", "cylinder"])
def test_a_source_that_a_reflective_void_encloses_has_the_infinite_medium_flux(kind):
    regions = [{"material": "absorber", "width": 0.5, "source": 1.0}, {"material": "void", "width": 5.0}]
    np.testing.assert_allclose(solve_absorber(kind, regions, right="reflective").flux, 1, rtol=1e-4)


@pytest.mark.parametrize("kind", ["sphere", "cylinder"])
def test_a_void_inside_a_reflective_curved_side_changes_neither_k_nor_the_material_fluxes(kind):
    """Specular reflection returns a neutron to the last material with the cosine at which it left."""
    store = Store(make_random_library(groups=12))
    regions = [{"material": "fuel", "width": 0.8}, {"material": "water", "width": 0.6}]
    geometry = {"kind": kind, "left": "reflective", "right": "reflective"}
    expected, actual = (
        solve_problem(store, make_problem(store, geometry | {"regions": each}, spatial_scheme="auto"))
        for each in (regions, [*regions, {"material": "void", "width": 0.3}])
    )
    assert actual.k == pytest.approx(expected.k, abs=20 * PCM)
    np.testing.assert_allclose(actual.region_flux[:2], expected.region_flux, rtol=0.01)
    assert actual.discretisation["level"][-1] <= expected.discretisation["level"][-1] + 1


def test_a_small_source_falls_as_the_inverse_square_across_a_void_and_an_absorber():
    regions = [
        {"material": "void", "width": 0.1, "source": 1.0},
        {"material": "void", "width": 99.9},
        {"material": "absorber", "width": 10.0},
    ]
    result = solve_absorber("sphere", regions)
    strength, radii = result.region_volumes[0], result.x_edges
    expected = strength * np.diff(radii) / result.volumes
    np.testing.assert_allclose(result.flux[21:40, 0], expected[21:40], rtol=0.02)
    assert result.leakage["right"][0] == pytest.approx(strength * np.exp(-10), rel=0.02)


@pytest.mark.parametrize("case", SOOD["problems"], ids=lambda case: case["id"])
def test_sood_criticality_set_needs_no_settings(case):
    result = solve_problem(*make_sood_case(case, None, None, spatial_scheme="auto"))
    assert abs(result.k - case["k"]) <= case["k_tolerance"] + 20 * PCM
    assert result.discretisation_error["k"] <= 20
    assert abs(result.balance["imbalance"]) < 1e-6


def test_reed_matches_the_closed_form_of_the_stated_order():
    result = solve_problem(*make_reed_case(4, spatial_scheme="auto", flux_accuracy=1e-4))
    np.testing.assert_allclose(result.flux[:, 0], REED["s8"]["bin_average_flux"], rtol=1e-3)


@pytest.mark.parametrize("seed", range(2000, 2008))
def test_modal_and_swept_slabs_solve_the_same_equations(seed, monkeypatch):
    library, problem = generate_problem(seed, "slab")
    modal = solve_problem(Store(library), problem)
    monkeypatch.setattr(scheme, "MAX_TABLE_BYTES", 0)
    swept = solve_problem(Store(library), problem, discretisation=modal.discretisation, estimate_error=False)
    assert (swept.k or 1) == pytest.approx(modal.k or 1, rel=1e-5)
    np.testing.assert_allclose(swept.flux, modal.flux, rtol=1e-3, atol=1e-6 * modal.flux.max())
    np.testing.assert_allclose(swept.current, modal.current, rtol=1e-3, atol=1e-5 * modal.flux.max())


@pytest.mark.parametrize("kind", ["slab", "sphere", "cylinder"])
@pytest.mark.parametrize("right", ["vacuum", "reflective"])
def test_elements_and_fine_diamond_cells_agree_at_one_order(kind, right):
    library = generate_problem(2004, kind).library
    store = Store(library)
    regions = [
        {"material": name, "width": width, "cells": 800}
        for name, width in (("fuel", 2.0), ("void", 1.0), ("scatterer", 1.5))
    ]
    geometry = {"kind": kind, "left": "reflective", "right": right, "regions": regions}
    diamond = make_problem(store, geometry, angles=8)
    settings = replace(diamond.solver, spatial_scheme="auto", k_accuracy=1.0)
    expected, actual = (solve_problem(store, each) for each in (diamond, replace(diamond, solver=settings)))
    assert actual.k == pytest.approx(expected.k, abs=2 * PCM)
    np.testing.assert_allclose(actual.region_flux, expected.region_flux, rtol=1e-3)
    np.testing.assert_allclose(actual.current, expected.current, atol=5e-3 * abs(expected.current).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERGED_PROBLEMS)
def test_problems_match_their_converged_answers(name):
    path = get_shared_path(f"converged/{name}.toml")
    expected = json.loads(path.with_suffix(".json").read_text())
    result = solve_problem(open_store(get_shared_path(expected["library"])), Problem.from_file(path))
    assert (result.k or 1) == pytest.approx(expected.get("k", 1), abs=20 * PCM)
    actual = {
        "region_total_flux": result.region_flux.sum(axis=1),
        "leakage_right": result.leakage["right"].sum(),
    }
    for key in actual.keys() & expected.keys():
        np.testing.assert_allclose(actual[key], expected[key], rtol=0.02)
    assert result.flux.min() >= 0


@pytest.mark.parametrize(("total", "is_resolved"), [(1e-2, True), (1e-4, False)])
def test_the_flux_in_a_gas_inside_a_reflective_cylinder_is_right_or_refused(total, is_resolved):
    """In a transparent gas, only the directions that meet the core carry its unit angular flux."""
    store = make_store(
        {name: {"total": [xs], "scatter": [[[0.0]]]} for name, xs in (("core", 1), ("gas", total))}
    )
    regions = [{"material": "core", "width": 1.0, "source": 1.0}, {"material": "gas", "width": 0.3}]
    geometry = {"kind": "cylinder", "right": "reflective", "regions": regions}
    problem, radii = make_problem(store, geometry, spatial_scheme="auto"), np.linspace(1, 1.3, 2001)
    if is_resolved:
        expected = np.average(2 / np.pi * np.arcsin(1 / radii), weights=radii)
        assert solve_problem(store, problem).region_flux[1, 0] == pytest.approx(expected, rel=0.02)
    else:
        with pytest.raises(ConvergenceError, match="region 2 of the cylinder"):
            solve_problem(store, problem)
