"""The check of a neural operator, on archives of format version 1, against their full matrices."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import xsarchive
from helpers.support import VERSION_1_FIXTURES
from xsarchive_training.datasets.reader import Dataset

pytestmark = pytest.mark.slow

FUEL = {"U235": 0.005, "U238": 0.022354, "H1": 0.082062}
METAL = {"U235": 0.045}


@pytest.fixture(scope="module", params=["ae-djinn", "djinn"])
def archive(request):
    return xsarchive.open(VERSION_1_FIXTURES / f"{request.param}.djx")


@pytest.fixture(scope="module")
def matrices():
    return xsarchive.Store(Dataset(VERSION_1_FIXTURES / "flux.zarr").archive)


@pytest.fixture(scope="module")
def solved_flux():
    """Two cells of the polyethylene of the training problem, then four of its fuel."""
    with np.load(VERSION_1_FIXTURES / "neural-answers.npz") as answers:
        return answers["flux"]


def measure_error(source, exact):
    is_significant = exact > 0.01 * exact.max(axis=-1, keepdims=True)
    return (np.abs(source - exact) / np.where(is_significant, exact, np.inf)).max(axis=-1)


def test_a_trained_flux_is_accepted(archive, matrices, solved_flux):
    fuel, exact, flux = archive.material(FUEL), matrices.material(FUEL), solved_flux[2:]
    assert measure_error(fuel.scatter_source(flux), exact.scatter_source(flux)).max() < 0.01
    assert measure_error(fuel.fission_source(flux), exact.fission_source(flux)).max() < 0.01
    assert not fuel.scatter_source(0 * flux).any()
    assert not exact.estimate_source_error(flux).any()


def test_an_untrained_material_is_refused_unless_allowed(archive, matrices, solved_flux):
    metal, flux = archive.material(METAL), solved_flux[:2]
    with pytest.raises(xsarchive.UntrustedError, match="U235 fraction of 1 lies outside"):
        metal.scatter_source(flux)
    source = metal.scatter_source(flux, allow_untrusted=True)
    assert measure_error(source, matrices.material(METAL).scatter_source(flux)).max() > 0.05
    metal.scatter_source(flux, moment=1)  # no network is involved
    allowed = archive.material(FUEL, allow_untrusted=True)
    allowed.update(METAL)
    np.testing.assert_array_equal(allowed.scatter_source(flux), source)


@pytest.mark.parametrize("value", [1e3, np.nan, np.inf])
def test_the_refusal_names_the_cell(archive, solved_flux, value):
    flux = np.tile(solved_flux[3], (2000, 1))
    flux[1777, 1] = value
    with pytest.raises(xsarchive.UntrustedError, match="scatter source of cell 1777"):
        archive.material(FUEL).scatter_source(flux)
    errors = archive.material(FUEL).estimate_source_error(flux.reshape(2, 1000, -1))
    assert np.argwhere(errors > 0.05).tolist() == [[1, 777]]


@given(st.integers(0, 2**32), st.floats(-100, 100))
@example(44854, 0.0)
def test_no_accepted_source_has_a_large_error(archive, matrices, solved_flux, seed, exponent):
    rng = np.random.default_rng(seed)
    composition = {name: density * 10 ** rng.uniform(-1.5, 0.5) for name, density in FUEL.items()}
    flux = solved_flux * np.exp(rng.uniform(0, 2, (6, 1)) * rng.standard_normal(solved_flux.shape))
    fuel, exact = archive.material(composition, allow_untrusted=True), matrices.material(composition)
    estimates = fuel.estimate_source_error(flux)
    np.testing.assert_allclose(fuel.estimate_source_error(10**exponent * flux), estimates, rtol=1e-4)
    for operator in ("scatter_source", "fission_source"):
        errors = measure_error(*(getattr(material, operator)(flux) for material in (fuel, exact)))
        assert (errors[estimates <= 0.05] < 0.1).all()
