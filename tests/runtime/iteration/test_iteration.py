"""Both slab solvers and the iteration around them, against one dense linear system."""

import gc
import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.published import make_problem, make_store
from helpers.reference_solver import solve_slab
from tools.support.random_library import make_random_library
from xsarchive import examples
from xsarchive_formats.data.library import Library
from xsarchive_formats.errors import ConvergenceError, InputError, LimitError
from xsarchive_runtime.iteration.fixed_point import Iteration
from xsarchive_runtime.materials.store import Store, open_store
from xsarchive_runtime.problem.problem import Problem, Settings
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.solver import solve_problem
from xsarchive_runtime.transport import diamond

SIDES = st.sampled_from(["vacuum", "reflective"])


@pytest.fixture(params=["direct", "swept"])
def slab_solver(request, monkeypatch):
    if request.param == "swept":
        monkeypatch.setattr(diamond, "MAX_TABLE_BYTES", 0)


def make_slab_problem(layers, left="vacuum", right="reflective", angles=4, **first_region):
    """`layers` are (fuel density, water density, width, cells)."""
    materials = {f"m{i}": {"composition": {"fuel": f, "water": w}} for i, (f, w, _, _) in enumerate(layers)}
    regions = [
        {"material": f"m{i}", "width": width, "cells": cell_count}
        for i, (_, _, width, cell_count) in enumerate(layers)
    ]
    regions[0] |= first_region
    geometry = {"left": left, "right": right, "regions": regions}
    return Problem.from_dict(
        {
            "materials": materials,
            "geometry": geometry,
            "solver": {"angles": angles, "spatial_scheme": "diamond"},
        }
    )


def assert_matches_reference(library, problem, order=0, flux_tolerance=1e-5):
    k, flux = solve_slab(library, problem, order)
    result = solve_problem(Store(library), problem)
    assert result.k == (k and pytest.approx(k, rel=3e-7))
    np.testing.assert_allclose(result.flux, flux, rtol=0, atol=flux_tolerance * flux.max())
    return result


@pytest.mark.slow
@given(st.integers(0, 999), st.sampled_from([1, 2, 5, 19]), st.integers(0, 2), SIDES, SIDES, st.booleans())
def test_random_slabs_match_the_dense_solver(slab_solver, seed, group_count, order, left, right, has_source):
    rng = np.random.default_rng(seed)
    library = make_random_library(seed, group_count, order, upscatter=rng.integers(group_count + 1))
    layers = [(rng.uniform(0.5, 1), rng.uniform(), rng.uniform(0.5, 3), 4), (0, 0, 1.0, 1), (0, 1, 2.0, 3)]
    if has_source:
        layers[0] = (0.1, 1, *layers[0][2:])
    problem = make_slab_problem(
        layers, left, right, int(rng.choice([4, 10])), **({"source": 1.0} if has_source else {})
    )
    result = assert_matches_reference(library, problem, order)
    assert abs(result.balance["imbalance"]) < 1e-5 * result.balance["absorption"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_loosely_coupled_cores_give_the_largest_k(slab_solver, seed):
    rng = np.random.default_rng(seed)
    gap, spread = rng.choice([8, 30]), rng.choice([1e-4, 1e-2, 0.2])
    layers = []
    for _ in range(5):
        layers += [
            (1, 1 + spread * rng.uniform(-1, 1), 8.0, 10),
            (0, 1, gap * rng.uniform(0.9, 1.1), int(1.4 * gap)),
        ]
    library = make_random_library(seed, groups=1 + seed % 2, order=0)
    assert_matches_reference(
        library, make_slab_problem(layers, right="vacuum", angles=2), flux_tolerance=1e-3
    )


def test_a_different_mixture_in_every_cell():
    layers = [(1 - cell / 80, cell / 80, 0.1, 1) for cell in range(80)]
    assert_matches_reference(make_random_library(3, groups=4), make_slab_problem(layers), order=1)


@pytest.mark.parametrize("diagonal", [-0.4, -2.5])
def test_transport_corrected_data_with_a_negative_diagonal(slab_solver, diagonal):
    scatter = [[[[diagonal, 0.9 - diagonal], [0.01, 0.8]]]] * 2
    library = Library.from_arrays(
        ["fuel", "water"], np.ones((2, 2)), scatter, None, [[0.1, 0.4], [0, 0]], [[1, 0]] * 2
    )
    assert_matches_reference(library, make_slab_problem([(1, 0, 6.0, 30), (0, 1, 4.0, 20)]))


def test_self_scattering_above_the_total():
    library = Library.from_arrays(
        ["fuel", "water"], [[1.0], [1.0]], [[[[0.5]]], [[[1.02]]]], None, [[0.6], [0]], [[1]] * 2
    )
    assert_matches_reference(library, make_slab_problem([(0, 1, 2.0, 20), (1, 0, 3.0, 20)]))


@pytest.mark.parametrize("kind", ["slab", "sphere"])
def test_flux_converges_deep_inside_a_shield(kind):
    store = Store(make_random_library(1, groups=4, order=0, upscatter=3))
    regions = [
        {"material": "water", "width": 1.0, "cells": 10, "source": 1},
        {"material": "water", "width": 90.0, "cells": 900},
    ]
    problem = make_problem(store, {"kind": kind, "left": "reflective", "right": "vacuum", "regions": regions})
    flux = solve_problem(store, problem).flux.sum(axis=1)
    assert flux[-1] < 1e-12 * flux[0]
    tighter = solve_problem(
        store, replace(problem, solver=replace(problem.solver, tolerance=1e-11))
    ).flux.sum(axis=1)
    np.testing.assert_allclose(flux, tighter, rtol=1e-3)


def test_a_supercritical_fixed_source_is_rejected():
    with pytest.raises(InputError, match="not subcritical"):
        solve_problem(Store(make_random_library()), make_slab_problem([(1, 0, 50.0, 100)], source=1.0))


@pytest.mark.parametrize("scatter", [1.0, 1.1])
def test_a_source_without_absorption_or_leakage_raises(scatter):
    store = make_store({"m": {"total": [1.0], "scatter": [[[scatter]]]}})
    regions = [{"material": "m", "width": 5.0, "cells": 20, "source": 1.0}]
    with pytest.raises(ConvergenceError):
        solve_problem(
            store, make_problem(store, {"left": "reflective", "right": "reflective", "regions": regions})
        )


def test_an_unconverged_solve_raises():
    problem = replace(
        make_slab_problem([(1, 1, 20.0, 50)]), solver=Settings(spatial_scheme="diamond", max_iterations=3)
    )
    with pytest.raises(ConvergenceError, match="did not converge in 3 iterations"):
        solve_problem(Store(make_random_library()), problem)


def test_a_problem_exceeding_memory_raises_with_an_estimate():
    store = Store(make_random_library(groups=500, order=3))
    with pytest.raises(LimitError, match=r"needs about [\d,.]+ GB"):
        solve_problem(store, make_slab_problem([(1, 1, 20.0, 19_000_000)]))


def test_legendre_order_is_limited_by_data_and_angles():
    store, problem = Store(make_random_library(order=3)), make_slab_problem([(1, 1, 5.0, 10)])
    assert solve_problem(store, problem).legendre_order == 3
    assert (
        solve_problem(
            store, replace(problem, solver=Settings(spatial_scheme="diamond", angles=2))
        ).legendre_order
        == 1
    )
    assert (
        solve_problem(
            store, replace(problem, solver=Settings(spatial_scheme="diamond", legendre_order=0))
        ).legendre_order
        == 0
    )
    with pytest.raises(InputError, match="only up to P3"):
        solve_problem(store, replace(problem, solver=Settings(spatial_scheme="diamond", legendre_order=4)))


def test_a_problem_without_fission_or_source_is_rejected():
    with pytest.raises(InputError, match="no fissile material and no source"):
        solve_problem(Store(make_random_library()), make_slab_problem([(0, 1, 5.0, 10)]))


def test_a_warm_start_on_another_mesh_gives_the_same_k_in_fewer_iterations():
    store = Store(make_random_library(order=0))
    problem = make_slab_problem([(0, 1, 10.0, 50), (1, 1, 20.0, 100)])
    cold = solve_problem(store, problem)
    warm = solve_problem(
        store, problem, start=solve_problem(store, make_slab_problem([(0, 1, 10.1, 60), (1, 1, 20.0, 90)]))
    )
    assert warm.k == pytest.approx(cold.k, rel=2e-7)
    assert warm.iterations < cold.iterations
    assert solve_problem(store, problem, start=cold).iterations <= 3


def test_a_solve_frees_its_arrays_without_the_cycle_collector():
    gc.collect()
    before = sum(type(instance) is Iteration for instance in gc.get_objects())
    gc.disable()
    try:
        solve_problem(
            Store(make_random_library()), make_slab_problem([(1, 1, 5.0, 10)]), progress=lambda *_: None
        )
        assert sum(type(instance) is Iteration for instance in gc.get_objects()) == before
    finally:
        gc.enable()


def test_stages_are_logged_at_info_and_each_iteration_at_debug(caplog):
    with caplog.at_level(logging.DEBUG, "xsarchive"):
        result = solve_problem(Store(make_random_library()), make_slab_problem([(1, 1, 5.0, 10)]))
    debug, info = (
        [record.getMessage() for record in caplog.records if record.levelno == level]
        for level in (logging.DEBUG, logging.INFO)
    )
    assert len(debug) == result.iterations
    assert f"k = {result.k:.8f}" in debug[-1]
    assert info[-1].startswith(f"converged in {result.iterations} iterations")


def test_result_round_trips_through_a_file(tmp_path):
    result = solve_problem(Store(make_random_library()), make_slab_problem([(1, 1, 5.0, 10)]))
    result.save(tmp_path / "result")
    assert Result.load(tmp_path / "result").summary() == result.summary()
    with np.load(tmp_path / "result") as arrays:
        np.testing.assert_array_equal(arrays["flux"], result.flux)
        assert arrays["leakage/left"].shape == (6,)
    np.savez(tmp_path / "other.npz", k=1.0)
    with pytest.raises(InputError, match="not a result"):
        Result.load(tmp_path / "other.npz")


def test_a_low_flux_core_behind_a_thick_reflector_has_a_positive_flux():
    tree = Problem.from_file(examples.problem("uh3-87/train/e20")).to_dict()
    layers = [
        ("hdpe", 26, 104),
        ("uh3_20", 0.35, 4),
        ("hdpe", 60, 240),
        ("uh3_00", 24, 96),
        ("uh3_20", 0.24, 3),
    ]
    tree["geometry"]["regions"] = [
        {"material": name, "width": width, "cells": cell_count} for name, width, cell_count in layers
    ]
    result = solve_problem(open_store(examples.library("uh3-87")), Problem.from_dict(tree))
    assert result.region_flux.sum(axis=1).min() > 0
    # The low-flux core is driven by the high-flux one, and must balance relative to its own flux.
    gain = (result.fission_production / result.k - result.absorption_rate) * result.volumes
    entering = result.current[-4].sum() - gain[-4] / 2
    assert entering + gain[-4:].sum() == pytest.approx(0, abs=1e-3 * abs(entering))
