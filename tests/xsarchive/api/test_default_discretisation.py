"""The commands that solve several problems, with error control and no solver settings."""

import numpy as np
import pytest

import xsarchive
from helpers.published import SOOD
from xsarchive import examples

pytestmark = pytest.mark.slow
PCM = 1e-5
CRITICAL_RADIUS = next(case for case in SOOD["problems"] if case["id"] == "PUb-1-0-SP")["regions"][0][
    "width_cm"
]


def make_sphere(composition, radius, **solver):
    geometry = {"kind": "sphere", "right": "vacuum", "regions": [{"material": "fuel", "width": radius}]}
    return {"materials": {"fuel": {"composition": composition}}, "geometry": geometry, "solver": solver}


@pytest.fixture(scope="module")
def plutonium():
    table = SOOD["materials"]["PUb"]
    arrays = ([table[key]] for key in ("total", "scatter", "nu_fission", "chi"))
    return xsarchive.Library.from_arrays(["Pu"], next(arrays), next(arrays), None, *arrays)


def test_a_sweep_has_no_step_where_separate_solves_change_their_level(plutonium, tmp_path):
    pytest.importorskip("zarr")
    radii = np.linspace(10, 26, 65).tolist()
    separate = [xsarchive.solve(plutonium, make_sphere({"Pu": 1}, radius)) for radius in radii]
    assert len({tuple(result.discretisation["level"]) for result in separate}) > 1
    study = xsarchive.sweep(
        plutonium,
        make_sphere({"Pu": 1}, 18.0),
        output=tmp_path / "s.zarr",
        vary={"fuel.width": radii},
        jobs=1,
    )
    expected = np.array([result.k for result in separate])
    np.testing.assert_allclose(study["k"], expected, atol=20 * PCM)
    assert np.abs(np.diff(study["k"], 5)).max() < 1 * PCM < np.abs(np.diff(expected, 5)).max()


def test_a_search_finds_the_published_critical_radius(plutonium, tmp_path):
    pytest.importorskip("zarr")
    study = xsarchive.sweep(
        plutonium,
        make_sphere({"Pu": 1}, 5.0),
        output=tmp_path / "s.zarr",
        critical=("fuel.width", 4, 9),
        jobs=1,
    )
    assert study["fuel_width"] == pytest.approx(CRITICAL_RADIUS, rel=20 * PCM)


def test_verify_compares_on_one_discretisation(tmp_path):
    library = examples.library("uh3-87")
    xsarchive.convert(library, tmp_path / "bounded.djx")
    problem = make_sphere({"U235": 0.045, "U238": 0.003}, 8.7, k_accuracy=100)
    verification = xsarchive.verify(tmp_path / "bounded.djx", problems=[problem], against=library)
    (comparison,) = verification.problems
    assert verification.passed and abs(comparison.k - comparison.reference_k) < 2 * PCM


def test_a_missed_accuracy_is_a_result_error(plutonium):
    with pytest.raises(xsarchive.ResultError, match="work_budget"):
        xsarchive.solve(plutonium, make_sphere({"Pu": 1}, 6.0, work_budget=1e-6))
