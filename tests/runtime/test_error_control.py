"""The error controller: estimates, budgets, stated angles and the reuse of a discretisation."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from helpers.published import SOOD, make_problem, make_sood_case, make_store
from tools.support.random_problems import generate_problem
from tools.validation.error_control import MAX_ERROR_RATIO, compare_with_finer
from xsarchive_formats.errors import AccuracyError, ConvergenceError, InputError
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem, Settings
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.solver import solve_problem

PCM = 1e-5
CRITICAL_CASES = ["PUb-1-0-SL", "PUb-1-0-SP", "PUb-1-0-CY"]  # k is 1 to within 0.1 pcm


def make_critical_case(name="PUb-1-0-SP", cells=None, angles=None, **solver):
    case = next(case for case in SOOD["problems"] if case["id"] == name)
    return make_sood_case(case, cells, angles, **({"spatial_scheme": "auto"} | solver))


def replace_region(problem, **changes):
    regions = [replace(problem.geometry.regions[0], **changes)]
    return replace(problem, geometry=replace(problem.geometry, regions=regions))


@pytest.mark.parametrize("name", CRITICAL_CASES)
@pytest.mark.parametrize("k_accuracy", [200, 20, 2])
def test_the_estimate_bounds_the_error_and_is_within_the_accuracy(name, k_accuracy):
    result = solve_problem(*make_critical_case(name, k_accuracy=k_accuracy))
    assert abs(result.k - 1) / PCM - 0.1 <= result.discretisation_error["k"] <= k_accuracy


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["slab", "sphere", "cylinder"])
def test_seeded_problems_are_within_their_accuracy(kind):
    errors = {}
    for seed in range(2010, 2016):
        library, problem = generate_problem(seed, kind)
        store, problem = Store(library), replace(problem, solver=Settings(work_budget=0.1))
        with contextlib.suppress(AccuracyError):
            if comparison := compare_with_finer(
                store, problem, solve_problem(store, problem), work_budget=0.3
            ):
                errors[seed] = max(comparison.k, comparison.flux)
    assert len(errors) >= 4 and max(errors.values()) <= MAX_ERROR_RATIO, errors


@pytest.mark.parametrize("name", CRITICAL_CASES)
def test_stated_angles_are_used_and_their_error_is_reported(name):
    result = solve_problem(*make_critical_case(name, angles=4))
    diamond = solve_problem(*make_critical_case(name, 1000, 4, spatial_scheme="diamond"))
    assert result.k == pytest.approx(diamond.k, abs=5 * PCM)
    error = abs(result.k - 1) / PCM
    assert error <= result.discretisation_error["k"]
    if result.kind != "cylinder":  # there the polar and azimuthal errors of S4 cancel
        assert 100 < result.discretisation_error["k"] < 2 * error
    assert diamond.discretisation_error is None


def test_cells_only_set_the_mesh_of_the_results():
    coarse, fine = (solve_problem(*make_critical_case(cells=cells)) for cells in (1, 50))
    assert coarse.k == fine.k and coarse.flux.shape == (1, 1) and fine.flux.shape == (50, 1)
    assert np.average(fine.flux[:, 0], weights=fine.volumes) == pytest.approx(coarse.flux[0, 0])
    assert fine.region_volumes == pytest.approx(4 / 3 * np.pi * fine.x_edges[-1] ** 3)


@pytest.mark.parametrize(
    ("solver", "cause"),
    [
        ({"work_budget": 0.005}, "work_budget"),
        ({"memory_budget": 5e-4}, "memory_budget"),
        ({}, "no finer level"),
    ],
)
def test_a_missed_accuracy_is_an_error_that_says_what_was_reached(solver, cause):
    messages = []
    for _ in range(2):
        with pytest.raises(
            AccuracyError, match=rf"k = 1\.000\d+ and an estimated error of .*{cause}"
        ) as error:
            solve_problem(*make_critical_case(k_accuracy=1e-3, **solver))
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_max_iterations_counts_all_levels():
    iteration_count = solve_problem(*make_critical_case()).iterations
    with pytest.raises(ConvergenceError, match="max_iterations"):
        solve_problem(*make_critical_case(max_iterations=iteration_count - 1))


def test_a_source_is_solved_where_only_a_coarse_level_is_supercritical():
    store, problem = make_critical_case(flux_accuracy=0.1)
    radius = problem.geometry.regions[0].width
    subcritical = replace_region(problem, width=radius * (1 - 60 * PCM))
    k = solve_problem(store, replace(subcritical, solver=Settings(k_accuracy=0.5))).k
    coarsest = {**solve_problem(store, subcritical).discretisation, "level": [0, 0]}
    assert k < 1 < solve_problem(store, subcritical, discretisation=coarsest, estimate_error=False).k
    balance = solve_problem(store, replace_region(subcritical, source=1.0)).balance
    assert balance["fission"] / balance["source"] == pytest.approx(1 / (1 - k), rel=0.3)
    with pytest.raises(InputError, match="not subcritical"):
        solve_problem(store, replace_region(problem, width=radius * 1.01, source=1.0))


@pytest.mark.parametrize("keyword", ["start", "discretisation"])
def test_a_reused_discretisation_gives_a_difference_far_below_the_accuracy(keyword):
    store, problem = make_critical_case(k_accuracy=5)
    base = solve_problem(store, problem)
    larger = replace_region(problem, width=problem.geometry.regions[0].width * (1 + 1e-5))
    exact = [
        solve_problem(store, replace(each, solver=Settings(k_accuracy=0.5, tolerance=1e-10))).k
        for each in (problem, larger)
    ]
    # Solved on its own, a problem with this looser accuracy would stop on a coarser level.
    larger = replace(larger, solver=Settings(k_accuracy=100))
    result = solve_problem(store, larger, **{keyword: base if keyword == "start" else base.discretisation})
    assert result.discretisation == base.discretisation != solve_problem(store, larger).discretisation
    assert result.k - base.k == pytest.approx(exact[1] - exact[0], abs=0.02 * PCM)


def test_a_reused_discretisation_is_refined_if_it_misses_the_accuracy():
    coarse = solve_problem(*make_critical_case(k_accuracy=500))
    for name in CRITICAL_CASES:
        result = solve_problem(*make_critical_case(name, k_accuracy=5), discretisation=coarse.discretisation)
        assert result.k == pytest.approx(1, abs=5 * PCM)
    with pytest.raises(InputError, match="discretisation must be"):
        solve_problem(*make_critical_case(), discretisation={"level": "fine"})


def test_result_files_keep_the_new_fields_and_load_without_them(tmp_path):
    result = solve_problem(*make_critical_case())
    result.save(tmp_path / "new.npz")
    assert Result.load(tmp_path / "new.npz").summary() == result.summary()
    with np.load(tmp_path / "new.npz") as file:
        arrays = {key: file[key] for key in file if not key.startswith(("discretisation", "region_volumes"))}
    np.savez(tmp_path / "old.npz", **arrays)
    old = Result.load(tmp_path / "old.npz")
    assert (old.k, old.discretisation_error, old.region_volumes) == (result.k, None, None)


def test_stored_problems_keep_their_scheme():
    for problem in (
        make_critical_case()[1],
        make_critical_case(cells=9, angles=8, spatial_scheme="diamond")[1],
    ):
        tree = problem.to_stored_dict()
        assert Problem.from_stored_dict(tree) == problem
        # Version 0.1.0 has no such key: it reads the diamond problem, and refuses the other.
        assert ("spatial_scheme" in tree["solver"]) == (problem.solver.spatial_scheme == "auto")


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        ({"spatial_scheme": "diamond"}, "needs cells"),
        ({"spatial_scheme": "step"}, "spatial_scheme must be one of"),
        ({"k_accuracy": 0}, "k_accuracy"),
        ({"flux_accuracy": 2}, "flux_accuracy is a fraction"),
        ({"work_budget": -1}, "work_budget"),
    ],
)
def test_invalid_settings_are_refused(solver, message):
    with pytest.raises(InputError, match=message):
        make_critical_case(**solver)


def test_cells_are_optional_in_xy():
    store = make_store({"m": {"total": [1.0], "scatter": [[[0.5]]]}})
    sides = dict.fromkeys(("left", "right", "bottom", "top"), "vacuum")
    spans = {"columns": [{"width": 3.0}, {"width": 1.0, "cells": 2}], "rows": {"width": 2.0}}
    problem = make_problem(store, {"kind": "xy", "map": "m m", **spans, **sides}, spatial_scheme="auto")
    assert problem.geometry.cell_count == (75 + 2) * 100
