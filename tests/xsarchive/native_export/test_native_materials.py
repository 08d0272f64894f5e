"""Materials of the native library, compared with the runtime's and with dense matrices."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.native import load_native
from helpers.support import VERSION_1_FIXTURES
from tools.support.native_library import FISSION, SCATTER, NativeError, Options, pack_composition
from tools.support.random_library import make_random_library

pytestmark = pytest.mark.slow
MIXTURE = {"water": 0.5, "fuel": 0.02, "clad": 0.004}


def assert_close(actual, expected, tolerance=1e-11):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max(initial=0))


def list_dense_matrices(material):
    identity = np.eye(material.group_count)
    moments = [
        (SCATTER, order, material.scatter_source(identity, order)) for order in range(material.order + 1)
    ]
    return [*moments, (FISSION, 0, material.fission_source(identity))]


def assert_same_material(native, handle, material, tolerance=1e-6):
    """The tolerance is the rounding of sigma-zero to float32."""
    assert native.get_integer("get_legendre_order", handle) == material.order
    assert_close(native.get_vector("get_total_xs", handle), material.total, tolerance)
    vectors = {"total": material.total, "scatter": material.scatter_rate, "nu_fission": material.nu_fission}
    for reaction, expected in (vectors | dict(material.reactions)).items():
        assert_close(native.get_vector("compute_reaction_xs", handle, reaction), expected, tolerance)
    for name, expected in material.sigma_zero.items():
        np.testing.assert_allclose(
            native.get_vector("get_sigma_zero", handle, name), expected, rtol=tolerance
        )
    for matrix, moment, expected in list_dense_matrices(material):
        assert_close(
            native.compute_source(handle, np.eye(native.group_count), matrix, moment), expected, tolerance
        )


def test_archive_describes_its_groups_and_entries(native, store):
    edges, name, names = np.empty(store.groups + 1), ctypes.c_char_p(), []
    native.call_function("get_group_edges", native.archive, edges)
    for index in range(native.get_integer("get_entry_count", native.archive)):
        native.call_function("get_entry_name", native.archive, index, ctypes.byref(name))
        names.append(name.value.decode())
    assert (native.group_count, names, edges.tolist()) == (store.groups, store.names, store.edges.tolist())


@given(
    composition=st.dictionaries(st.sampled_from(list(MIXTURE)), st.just(0.0) | st.floats(1e-9, 1)),
    temperature=st.floats(299.5, 3000.5) | st.sampled_from([300.0, 900.0, 1200.4, 3000.0]),
    escape_xs=st.floats(0, 10),
    order=st.none() | st.integers(0, 3),
)
def test_any_material_equals_the_runtime(native, store, composition, temperature, escape_xs, order):
    options = Options(order is not None, order or 0, escape_xs=escape_xs)
    handle = native.create_material(composition, temperature, options)
    assert_same_material(native, handle, store.material(composition, temperature, order, escape_xs=escape_xs))
    native.functions.xsa_free_material(handle)


def test_sources_equal_the_dense_library(tmp_path):
    library = make_random_library(groups=9, order=2)
    native, fuel, water = load_native(library, tmp_path / "out"), library.read("fuel"), library.read("water")
    handle, flux = (
        native.create_material({"fuel": 0.25, "water": 2.0}),
        np.random.default_rng(0).random((11, 9)),
    )
    assert_close(native.get_vector("get_total_xs", handle), 0.25 * fuel.total + 2 * water.total)
    for dtype, suffix, tolerance in ((np.float64, "", 1e-13), (np.float32, "_f32", 1e-6)):
        typed, source, cell_count = flux.astype(dtype), np.empty(flux.shape, dtype), ctypes.c_size_t(11)
        native.call_function(f"compute_fission_source{suffix}", handle, cell_count, typed, source)
        assert_close(source, 0.25 * flux @ fuel.nu_fission, tolerance)
        native.call_function(f"compute_scatter_source{suffix}", handle, 2, cell_count, typed, typed)
        assert_close(typed, flux @ (0.25 * fuel.scatter[2] + 2 * water.scatter[2]), tolerance)


@pytest.mark.parametrize("budget_bytes", [0, 20_000, 2**64 - 1])
def test_ranges_and_transposes_with_any_cache_budget(native, store, budget_bytes):
    native.call_function("set_cache_budget", native.archive, ctypes.c_size_t(budget_bytes))
    handle, rng = native.create_material(MIXTURE, 750), np.random.default_rng(0)
    for matrix, moment, dense in list_dense_matrices(store.material(MIXTURE, 750)):
        for cell_count, dtype in ((1, np.float64), (2, np.float32), (70, np.float32), (21, np.float64)):
            flux = rng.random((cell_count, store.groups)).astype(dtype)
            for groups, transpose in ((range(5, 6), False), (range(3, 23), True), (range(14), False)):
                source = native.compute_source(handle, flux, matrix, moment, groups, transpose)
                assert_close(source, (flux @ (dense.T if transpose else dense))[:, groups], 1e-5)


def test_bands_and_diagonal_of_a_low_rank_archive(tmp_path):
    store, composition = xsarchive.open(xsarchive.examples.library("uh3-87")), {"U235": 0.004, "H1": 0.08}
    xsarchive.convert(store.source, tmp_path / "a.djx")
    native, material = (
        load_native(tmp_path / "a.djx", tmp_path / "out"),
        xsarchive.open(tmp_path / "a.djx").material(composition),
    )
    handle, first_from, starts = (
        native.create_material(composition),
        np.empty(87, np.int64),
        np.empty(88, np.int64),
    )
    for matrix, moment, expected in list_dense_matrices(material):
        arguments = ("compute_bands", handle, matrix, moment, first_from, starts)
        native.call_function(*arguments, ctypes.c_size_t(0), None)
        values, dense = np.empty(starts[-1]), np.zeros((87, 87))
        with pytest.raises(NativeError, match=f"the bands have {len(values)} values"):
            native.call_function(*arguments, ctypes.c_size_t(len(values) - 1), values)
        native.call_function(*arguments, ctypes.c_size_t(len(values)), values)
        for sink, band in enumerate(np.split(values, starts[1:-1])):
            dense[first_from[sink] : first_from[sink] + len(band), sink] = band
        assert_close(dense, expected)
        if matrix == SCATTER:
            assert_close(native.get_vector("compute_self_scatter_xs", handle, moment), expected.diagonal())


def test_version_1_archive_interpolates_as_the_runtime_does(tmp_path):
    store = xsarchive.open(VERSION_1_FIXTURES / "bounded.djx")
    native = load_native(store, tmp_path / "out")
    for name, info in store.source.entries.items():
        temperature = np.mean(info.temperatures[:2]) if info.temperatures else None
        material = store.material({name: 1.0}, temperature)
        assert_same_material(native, native.create_material({name: 1.0}, temperature), material)


def test_entry_cross_sections_sum_to_the_material(native):
    composition = {"fuel": 0.02, "clad": 0.004}
    handle = native.create_material(composition, 750)
    parts = [
        density * native.get_vector("compute_entry_xs", handle, name, "capture")
        for name, density in composition.items()
    ]
    assert_close(sum(parts), native.get_vector("compute_reaction_xs", handle, "capture"))


def test_update_keeps_the_options_and_an_error_changes_nothing(native, store):
    escape, sigma_zeros = np.linspace(0, 2, store.groups), np.full((3, store.groups), -1.0)
    sigma_zeros[2] = np.geomspace(0.1, 1e4, store.groups)
    options = Options(1, 1, group_escape_xs=escape.ctypes.data, sigma_zeros=sigma_zeros.ctypes.data)
    handle = native.create_material(MIXTURE, 750, options)
    material = store.material(MIXTURE, 750, 1, escape_xs=escape, sigma_zero={"clad": sigma_zeros[2]})
    assert_same_material(native, handle, material)

    depleted = {"clad": 0.004, "fuel": 0.01}
    native.call_function("update_material", handle, *pack_composition(depleted), 1000.0, None)
    material.update(depleted, 1000.0)
    with pytest.raises(NativeError, match="outside"):
        native.call_function("update_material", handle, *pack_composition(MIXTURE), 5000.0, None)
    assert_same_material(native, handle, material)

    native.call_function("update_material", handle, *pack_composition(depleted), 1000.0, Options())
    assert_same_material(native, handle, store.material(depleted, 1000.0))


def test_material_outlives_its_archive(tmp_path, store):
    native = load_native(store, tmp_path / "out")
    handle = native.create_material(MIXTURE, 750)
    native.functions.xsa_close_archive(native.archive)
    assert_same_material(native, handle, store.material(MIXTURE, 750))
    assert f"{tmp_path}/out/archive.dji" in Path("/proc/self/maps").read_text()
    native.functions.xsa_free_material(handle)
    assert f"{tmp_path}/out/archive.dji" not in Path("/proc/self/maps").read_text()


def test_threads_share_materials_and_have_their_own_errors(native, store):
    flux = np.random.default_rng(0).random((300, store.groups))
    handles = [native.create_material(MIXTURE, 750) for _ in range(100)]
    expected = store.material(MIXTURE, 750).scatter_source(flux)

    def run_worker(index):
        for handle in handles:
            assert_close(native.compute_source(handle, flux), expected, 1e-6)
            with pytest.raises(NativeError, match=f"'worker{index}'"):
                native.create_material({f"worker{index}": 1.0})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_worker, range(4)))
