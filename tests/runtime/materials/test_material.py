"""The operator interface, against dense products."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.factored_matrices import make_factored_matrix
from helpers.published import make_problem
from tools.support.random_library import make_random_library
from xsarchive_formats.data.source import EntryInfo, EntryOperators
from xsarchive_formats.errors import InputError
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.solver import solve_problem


class FactoredSource:
    """A source of one entry whose matrices have blocks anywhere, the diagonal included."""

    model, edges = "library", None

    def __init__(self, seed, group_count):
        rng = np.random.default_rng(seed)
        self.groups, self.entries = group_count, {"m": EntryInfo("m", (), 0, True)}
        self.scatter, self.fission = (make_factored_matrix(rng, group_count) for _ in range(2))

    def load_operators(self, name, state, order):
        return EntryOperators(1.2 * self.scatter.to_dense().sum(axis=1) + 1, (self.scatter,), self.fission)


@given(st.integers(0, 999), st.integers(1, 70), st.integers(0, 90))
def test_factored_products_equal_dense_ones(seed, group_count, cell_count):
    source = FactoredSource(seed, group_count)
    flux = np.random.default_rng(seed).normal(size=(cell_count, group_count))
    material = Store(source).material({"m": 2.0})
    np.testing.assert_allclose(
        material.scatter_source(flux), 2 * flux @ source.scatter.to_dense(), atol=1e-12
    )
    np.testing.assert_allclose(
        material.fission_source(flux), 2 * flux @ source.fission.to_dense(), atol=1e-12
    )


@given(st.integers(0, 999), st.integers(1, 70))
def test_gauss_seidel_order_holds_for_any_blocks(seed, group_count):
    source = FactoredSource(seed, group_count)
    loss = np.diag(source.load_operators("m", 0, 0).total) - source.scatter.to_dense()
    k = np.linalg.eigvals(np.linalg.solve(loss, source.fission.to_dense())).real.max()
    geometry = {
        "left": "reflective",
        "right": "reflective",
        "regions": [{"material": "m", "width": 1, "cells": 3}],
    }
    store = Store(source)
    assert solve_problem(store, make_problem(store, geometry)).k == pytest.approx(k, rel=1e-6)


@pytest.fixture
def mixed_material():
    library = make_random_library(groups=21)
    matrix = 0.3 * library.read("fuel").scatter[1] + 0.5 * library.read("water").scatter[1]
    return (
        Store(library).material({"fuel": 0.3, "water": 0.5}),
        matrix,
        np.random.default_rng(0).random((4, 5, 21)),
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sources_keep_the_flux_type_and_shape(mixed_material, dtype):
    material, matrix, flux = mixed_material
    for given_flux in (flux.astype(dtype), flux[0, 0].astype(dtype), np.asfortranarray(flux.astype(dtype))):
        source = material.scatter_source(given_flux, moment=1)
        assert source.dtype == dtype
        # The bound on the rounding of a sum, in the type in which it is computed
        assert (
            abs(source - given_flux @ matrix) <= 4 * np.finfo(dtype).eps * (given_flux @ abs(matrix))
        ).all()


def test_out_may_be_strided_or_the_flux_itself(mixed_material):
    material, matrix, flux = mixed_material
    expected = flux @ matrix
    for out in (np.empty_like(flux), np.empty((4, 5, 42))[..., ::2], flux):
        assert material.scatter_source(flux, 1, out=out) is out
        np.testing.assert_allclose(out, expected, atol=1e-15)


def test_a_float64_out_gives_float64_arithmetic(mixed_material):
    material, matrix, flux = mixed_material
    source = material.scatter_source(flux.astype(np.float32), 1, out=np.empty(flux.shape))
    np.testing.assert_allclose(source, flux.astype(np.float32) @ matrix, atol=1e-15)


@pytest.mark.parametrize("groups", [None, range(5, 6), range(3, 21)])
def test_group_ranges_and_transposes_equal_dense_products(mixed_material, groups):
    material, matrix, flux = mixed_material
    fission, columns = (
        0.3 * make_random_library(groups=21).read("fuel").get_fission_matrix(),
        groups or range(21),
    )
    for transpose, orient in ((False, np.asarray), (True, np.transpose)):
        source = material.scatter_source(flux, 1, groups=groups, transpose=transpose)
        np.testing.assert_allclose(source, flux @ orient(matrix)[:, columns], atol=1e-15)
        source = material.fission_source(flux, groups=groups, transpose=transpose)
        np.testing.assert_allclose(source, flux @ orient(fission)[:, columns], atol=1e-15)
    np.testing.assert_allclose(material.compute_self_scatter(1), np.diag(matrix), atol=1e-16)
    np.testing.assert_allclose(material.compute_scatter_bands(1).to_factored().to_dense(), matrix, atol=1e-16)
    np.testing.assert_allclose(material.compute_fission_bands().to_factored().to_dense(), fission, atol=1e-16)


def test_update_replaces_every_cached_value(mixed_material):
    material, matrix, flux = mixed_material
    library = make_random_library(groups=21)
    assert material.nu_fission.any() and material.scatter_source(flux, 1).any()
    with pytest.raises(InputError, match="unknown entry"):
        material.update({"lead": 1.0})
    np.testing.assert_allclose(material.scatter_source(flux, 1), flux @ matrix, atol=1e-15)
    material.update({"water": 2.0})
    assert material.composition == {"water": 2.0} and not material.nu_fission.any()
    np.testing.assert_allclose(material.total, 2 * library.read("water").total)
    np.testing.assert_allclose(
        material.scatter_source(flux, 1), 2 * flux @ library.read("water").scatter[1], atol=1e-15
    )


def test_invalid_arguments_raise_with_the_cause(mixed_material):
    material, _, flux = mixed_material
    store = Store(make_random_library())
    for call, message in [
        (lambda: material.scatter_source(flux[..., :20]), r"\[\.\.\., 21\]"),
        (lambda: material.scatter_source(flux, moment=2), "holds P0 to P1"),
        (lambda: material.fission_source(flux, out=flux[0]), "out must be"),
        (lambda: material.fission_source(flux, out=[]), "out must be"),
        (lambda: material.fission_source(flux, groups=range(20, 22)), r"within range\(21\)"),
        (lambda: material.fission_source(flux, groups=range(0, 4, 2)), "step 1"),
        (lambda: material.fission_source(flux, groups=range(3, 3)), "non-empty"),
        (lambda: material.compute_self_scatter(-1), "moment"),
        (lambda: store.material({"Fuel": 1}), "did you mean fuel"),
        (lambda: store.material({"fuel": -1}), "density of fuel"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_material_that_cannot_fission_has_no_fission_source():
    assert not Store(make_random_library()).material({"water": 1}).fission_source(np.ones((3, 6))).any()


@pytest.mark.slow
def test_solving_imports_no_heavy_package():
    script = """
import sys
sys.modules.update(dict.fromkeys(["scipy", "tensorflow", "keras", "sklearn", "zarr", "h5py", "matplotlib"]))
import xsarchive
from xsarchive import examples
print(xsarchive.solve(examples.library("uh3-87"), examples.problem("uh3-87/train/e15")).k)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert float(output) == pytest.approx(0.7995976, abs=1e-6)
