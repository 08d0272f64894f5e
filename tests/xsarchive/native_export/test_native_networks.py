"""Neural archives in the native library: the runtime's sources, and its refusals."""

import ctypes

import numpy as np
import pytest

import xsarchive
from helpers.native import load_native
from helpers.support import VERSION_1_FIXTURES
from tools.support.native_library import FISSION, SCATTER, NativeError, Options

pytestmark = pytest.mark.slow
FUEL, METAL = {"U235": 0.005, "U238": 0.022354, "H1": 0.082062}, {"U235": 0.045}


@pytest.fixture(scope="module", params=["ae-djinn", "djinn"])
def archives(request, tmp_path_factory):
    store = xsarchive.open(VERSION_1_FIXTURES / f"{request.param}.djx")
    return store, load_native(store, tmp_path_factory.mktemp("neural"))


@pytest.fixture(scope="module")
def fuel_flux():
    """Converged fluxes of the fuel, in more cells than one batch holds."""
    with np.load(VERSION_1_FIXTURES / "neural-answers.npz") as answers:
        return np.tile(answers["flux"][2:], (11, 1))[:43] * np.arange(43)[:, None]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-6)])
def test_sources_equal_the_runtime(archives, fuel_flux, dtype, tolerance):
    store, native = archives
    material, handle, flux = store.material(FUEL), native.create_material(FUEL), fuel_flux.astype(dtype)
    for matrix, expected in (
        (SCATTER, material.scatter_source(flux)),
        (FISSION, material.fission_source(flux)),
    ):
        np.testing.assert_allclose(native.compute_source(handle, flux, matrix), expected, tolerance, 1e-30)
        source = native.compute_source(handle, flux[5:6], matrix, groups=range(3, 9))
        np.testing.assert_allclose(source, expected[5:6, 3:9], tolerance, 1e-30)
    for reaction, expected in (("scatter", material.scatter_rate), ("nu_fission", material.nu_fission)):
        np.testing.assert_allclose(native.get_vector("compute_reaction_xs", handle, reaction), expected, 1e-9)


def test_untrusted_source_has_status_3_unless_allowed(archives, fuel_flux):
    store, native = archives
    flux, source = fuel_flux.copy(), np.empty(fuel_flux.shape)
    flux[37, 20] = 1e3 * flux[37].max()
    expected = store.material(FUEL, allow_untrusted=True).scatter_source(flux)
    arguments = (0, ctypes.c_size_t(len(flux)), flux, source)
    with pytest.raises(NativeError, match="cell 37 ") as caught:
        native.call_function("compute_scatter_source", native.create_material(FUEL), *arguments)
    assert caught.value.status == 3
    np.testing.assert_allclose(source, expected, 1e-9)
    allowed = native.create_material(FUEL, options=Options(allow_untrusted=1))
    np.testing.assert_array_equal(native.compute_source(allowed, flux), source)


def test_each_material_is_accepted_or_refused_as_in_python(archives, fuel_flux):
    store, native = archives
    statuses = []
    for composition in (
        FUEL,
        METAL,
        {},
        dict.fromkeys(store.names, 0.01),
        *({name: 0.05} for name in store.names),
    ):
        expected = actual = 0
        try:
            store.material(composition).scatter_source(fuel_flux)
        except (xsarchive.InputError, xsarchive.UntrustedError) as error:
            expected = 2 if isinstance(error, xsarchive.InputError) else 3
        try:
            native.compute_source(native.create_material(composition), fuel_flux)
        except NativeError as error:
            actual = error.status
        assert actual == expected, composition
        statuses.append(actual)
    assert {0, 3} <= set(statuses)


def test_a_network_has_no_transpose_or_bands(archives, fuel_flux):
    native = archives[1]
    handle, indices = native.create_material(FUEL), np.empty(native.group_count + 1, np.int64)
    with pytest.raises(NativeError, match="not linear"):
        native.compute_source(handle, fuel_flux, transpose=True)
    with pytest.raises(NativeError, match="not linear"):
        native.call_function("compute_bands", handle, SCATTER, 0, indices, indices, ctypes.c_size_t(0), None)
