"""Shielded materials as records over shared tables: their products, size, copies and solves."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import xsarchive
from helpers.factored_matrices import sum_dense_terms
from helpers.shielded_libraries import make_columns, make_shielded_library
from xsarchive_formats.errors import InputError
from xsarchive_runtime.mesh import cell_layout
from xsarchive_runtime.operators.premix_cache import premix_cache
from xsarchive_runtime.problem.problem import Mixture
from xsarchive_runtime.solver import solve_problem
from xsarchive_training.bounded import write_bounded

GROUP_COUNT, TEMPERATURES = 40, (300.0, 600.0, 1200.0)
COMPOSITION = {"fuel": 0.02, "absorber": 0.005, "structure": 0.03}


@pytest.fixture(scope="module")
def archive_bytes(tmp_path_factory):
    fissions = {"fuel": "matrix", "absorber": "vector", "structure": None}
    entries = {name: make_columns(GROUP_COUNT, TEMPERATURES, fission=kind) for name, kind in fissions.items()}
    path = tmp_path_factory.mktemp("mixture") / "shielded.djx"
    write_bounded(path, make_shielded_library(TEMPERATURES, **entries), 1e-3)
    return path.read_bytes()


@pytest.fixture(scope="module")
def store(archive_bytes):
    return xsarchive.open(archive_bytes)


def compute_matrices(material):
    identity = np.eye(GROUP_COUNT)
    return [
        *(material.scatter_source(identity, moment) for moment in range(3)),
        material.fission_source(identity),
    ]


@pytest.mark.slow
def test_bytes_open_as_an_archive_or_raise(archive_bytes):
    assert xsarchive.open(bytearray(archive_bytes)).names == list(COMPOSITION)
    for contents, options in [(archive_bytes[:200], {}), (b"", {}), (archive_bytes, {"select": ["fuel"]})]:
        with pytest.raises(InputError):
            xsarchive.open(contents, **options)


@pytest.mark.slow
@pytest.mark.parametrize("budget_bytes", [0, 10**7])
def test_products_equal_the_sum_of_the_shielded_parts(store, monkeypatch, budget_bytes):
    monkeypatch.setattr(premix_cache, "budget_bytes", budget_bytes)
    material = store.material(COMPOSITION, 450.0, escape_xs=0.3)
    parts = [
        part.apply_shielding(material.sigma_zero[part.name])
        for part in store.load_parts(Mixture(COMPOSITION, 450.0), None)[0]
    ]
    terms = [[term for part in parts for term in part.build_scatter_terms(moment)] for moment in range(3)]
    terms.append([term for part in parts for term in part.build_fission_terms()])
    for actual, expected in zip(compute_matrices(material), map(sum_dense_terms, terms), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-14)
    np.testing.assert_allclose(material.nu_fission, sum_dense_terms(terms[-1]).sum(axis=1), atol=1e-14)


@pytest.mark.slow
def test_update_keeps_the_arguments_that_are_not_given(store):
    escape = np.full(GROUP_COUNT, 0.3)
    material = store.material(COMPOSITION, 450.0, escape_xs=escape, sigma_zero={"structure": 50})
    compute_matrices(material)
    escape[:] = 9
    material.update(COMPOSITION | {"absorber": 0.01})
    material.update(temperature=900.0)
    expected = store.material(
        COMPOSITION | {"absorber": 0.01}, 900.0, escape_xs=0.3, sigma_zero={"structure": 50}
    )
    np.testing.assert_array_equal(material.total, expected.total)
    np.testing.assert_allclose(compute_matrices(material), compute_matrices(expected), atol=1e-14)
    material.update(escape_xs=5.0)
    assert (material.sigma_zero["fuel"] > expected.sigma_zero["fuel"]).all()


@pytest.mark.slow
def test_a_pickled_material_holds_no_address_of_the_original(archive_bytes):
    material = xsarchive.open(archive_bytes).material(COMPOSITION, 450.0)
    expected, pickled = compute_matrices(material), pickle.dumps(material)
    addresses = material.scatter[0].exact.build_table().rows[:, 0]
    copied = pickle.loads(pickled)
    assert not np.isin(copied.scatter[0].exact.build_table().rows[:, 0], addresses).any()
    del material
    gc.collect()
    np.testing.assert_allclose(compute_matrices(copied), expected, atol=1e-14)


@pytest.mark.slow
def test_a_material_holds_less_than_one_of_its_matrices(store):
    store.material(COMPOSITION, 450.0)
    tracemalloc.start()
    try:
        materials = [store.material(COMPOSITION, 450.0 + index) for index in range(20)]
        byte_count = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert byte_count / len(materials) < 8 * GROUP_COUNT**2


@pytest.mark.slow
def test_premixed_shared_and_deferred_terms_give_the_same_solution(store, monkeypatch):
    materials = {
        f"fuel{index}": {
            "composition": COMPOSITION | {"fuel": 0.002 * (index + 1)},
            "temperature": 400 + 50 * index,
        }
        for index in range(13)
    }
    regions = [
        {"material": name, "width": 1.0, "cells": 9 if index == 5 else 1 + index % 4}
        for index, name in enumerate(materials)
    ]
    problem = xsarchive.Problem.from_dict(
        {
            "materials": materials,
            "geometry": {"kind": "slab", "left": "reflective", "right": "vacuum", "regions": regions},
            "solver": {"spatial_scheme": "diamond", "angles": 4, "legendre_order": 1, "tolerance": 1e-9},
        }
    )
    results = []
    for premixed_count, many_blends in [(len(materials), 64), (1, 64), (1, 4)]:
        monkeypatch.setattr(cell_layout, "_MANY_BLENDS", many_blends)
        monkeypatch.setattr(cell_layout, "_MIN_PREMIXED_BLENDS", premixed_count)
        results.append(solve_problem(store, problem, allow_untrusted=True))
    for result in results[1:]:
        assert result.k == pytest.approx(results[0].k, rel=1e-6)
        np.testing.assert_allclose(result.flux, results[0].flux, rtol=1e-5, atol=1e-9 * result.flux.max())
