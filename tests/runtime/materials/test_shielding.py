"""Shielded materials, against the narrow-resonance averages of an explicit resonance."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.resonance_library import SIGMA_ZEROS, average_subgroups, build_table_library
from helpers.support import NJOY_FIXTURES
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library
from xsarchive_runtime.materials.shielding import build_curve, compute_column_weights
from xsarchive_runtime.materials.store import Store

STORE = Store(build_table_library())


def get_matrix(material, moment):
    return material.scatter_source(np.eye(material.group_count), moment)


@given(st.floats(-1, 7))
def test_interpolation_follows_the_resonance_between_decades(exponent):
    scatter, absorption, _, total = average_subgroups("absorber", 10**exponent)
    material = STORE.material({"absorber": 2.0}, sigma_zero={"absorber": 10**exponent})
    actual = [material.total[0], material.reactions["absorption"][0], get_matrix(material, 0)[0, 0]]
    np.testing.assert_allclose(actual, 2 * np.array([total, absorption, scatter]), 1e-2)
    assert actual[0] == pytest.approx(actual[1] + actual[2])


@given(st.floats(2, 9), st.integers(0, 10**6))
def test_columns_far_below_the_total_do_not_amplify_rounding(exponent, seed):
    sigma_zeros, pointwise = np.array([1e10, 1e5, 1e4, 1e3, 100, 10**exponent]), np.linspace(1.8e6, 2.2e6, 50)
    flux = 1 / (pointwise + sigma_zeros[:, None])
    *totals, expected = flux @ pointwise / flux.sum(axis=1)
    rounded = (totals * np.random.default_rng(seed).uniform(1 - 2e-4, 1 + 2e-4, 5))[:, None]
    weights = np.empty((5, 1))
    compute_column_weights(
        sigma_zeros[:5], build_curve(sigma_zeros[:5], rounded, None), sigma_zeros[5:], weights
    )
    assert abs(weights).sum() <= 4.001
    assert (weights * rounded).sum() == pytest.approx(expected, 2e-3)


@pytest.mark.parametrize(("sigma_zeros", "tolerance"), [((1e10, 1000), 0.1), ((1e10, 1000, 10), 0.03)])
def test_short_tables_are_interpolated(sigma_zeros, tolerance):
    total = Store(build_table_library(sigma_zeros)).material({"absorber": 1}, escape_xs=3000).total[0]
    assert total == pytest.approx(average_subgroups("absorber", 3000)[3], tolerance)


@pytest.mark.parametrize("sigma_zero", SIGMA_ZEROS[1:])
def test_escape_and_moderator_are_equivalent_backgrounds(sigma_zero):
    expected = 0.02 * average_subgroups("absorber", sigma_zero)[1]
    for material in (
        STORE.material({"absorber": 0.02}, escape_xs=0.02 * sigma_zero),
        STORE.material({"absorber": 0.02, "moderator": 0.001 * sigma_zero}),
        STORE.material(
            {"absorber": 0.02, "moderator": 0.0005 * sigma_zero}, escape_xs=[0.01 * sigma_zero, 0]
        ),
    ):
        assert material.sigma_zero["absorber"][0] == pytest.approx(sigma_zero, 1e-6)
        assert material.reactions["absorption"][0] == pytest.approx(expected, 1e-6)


@given(st.floats(1e-6, 0.1), st.floats(1e-6, 0.1), st.floats(0, 1))
def test_each_background_is_the_shielded_total_of_the_others(absorber, iron, escape):
    composition = {"absorber": absorber, "iron": iron}
    material = STORE.material(composition, escape_xs=escape)
    for name, other in (("absorber", "iron"), ("iron", "absorber")):
        alone = STORE.material({other: composition[other]}, sigma_zero=material.sigma_zero)
        np.testing.assert_allclose(composition[name] * material.sigma_zero[name], alone.total + escape, 1e-4)


def test_infinite_sigma_zero_is_the_first_column():
    material = STORE.material({"absorber": 1}, sigma_zero={"absorber": math.inf})
    np.testing.assert_allclose(get_matrix(material, 0), STORE.source.read("absorber").scatter[0])


def test_materials_share_their_matrices():
    first, second = (STORE.material({"absorber": 0.02}, escape_xs=escape) for escape in (1, 1.5))
    assert first.total[0] < second.total[0]
    assert [term.matrix for term in first.scatter[0].exact] == [
        term.matrix for term in second.scatter[0].exact
    ]


@pytest.mark.parametrize("sigma_zero", [0.1, 1, 10, 100])
def test_total_of_the_second_flux_moment_is_derived(sigma_zero):
    material = STORE.material({"iron": 1}, sigma_zero={"iron": sigma_zero})
    first, second = (average_subgroups("iron", sigma_zero, moment)[3] for moment in (1, 2))
    actual = material.total[0] - get_matrix(material, 2)[0, 0]
    assert actual == pytest.approx(second, rel=0.05)
    assert abs(actual - second) < (first - second) / 2


def test_shielded_iron_creates_no_neutrons():
    library = read_library(NJOY_FIXTURES / "fe56_30g_2sig0.gendf.gz")
    column, below_n2n = library.read("Fe56").select_column(1), slice(5, None)
    assert (column.total - column.scatter[0].sum(axis=1))[below_n2n].min() < -0.01
    material = Store(library).material({"Fe56": 1}, escape_xs=1)
    np.testing.assert_allclose(material.total, column.total)
    np.testing.assert_allclose(
        (material.total - material.scatter_rate)[below_n2n], column.extras["absorption"][below_n2n], atol=5e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"escape_xs": -1}, "escape_xs must be"),
        ({"escape_xs": math.nan}, "escape_xs must be"),
        ({"escape_xs": "1"}, "escape_xs must be"),
        ({"escape_xs": [1, 2, 3]}, "each of 2 groups"),
        ({"sigma_zero": {"absorber": -1}}, "sigma_zero of absorber"),
        ({"sigma_zero": {"moderator": 10}}, "no self-shielding table"),
        ({"sigma_zero": {"absorbr": 10}}, "unknown entry"),
        ({"sigma_zero": 10}, "sigma_zero must map"),
    ],
)
def test_invalid_backgrounds_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        STORE.material({"absorber": 1, "moderator": 1}, **options)
