"""The solver against published benchmarks, and against independent solutions on real libraries."""

import json
from functools import cache

import numpy as np
import pytest

from helpers.published import C5G7, REED, SOOD, make_c5g7_case, make_reed_case, make_sood_case, with_diamond
from helpers.support import SHARED, get_shared_path
from xsarchive import examples
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.readers.merge import read_library
from xsarchive_runtime.materials.store import open_store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.solver import solve_problem

PCM = 1e-5
REFERENCES = sorted(str(path.relative_to(SHARED / "problems")) for path in SHARED.glob("problems/**/*.toml"))


def assert_spectra_match(computed, reference, tolerance):
    reference = np.asarray(reference)
    is_compared = reference > 1e-8 * reference.max(axis=1, keepdims=True)
    np.testing.assert_allclose(computed[is_compared], reference[is_compared], rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("case", SOOD["problems"], ids=lambda case: case["id"])
def test_sood_criticality_set(case):
    result = solve_problem(*make_sood_case(case))
    assert abs(result.k - case["k"]) <= case["k_tolerance"] + 20 * PCM
    assert abs(result.balance["imbalance"]) < 1e-6
    if case["geometry"] == "infinite":
        assert result.k == pytest.approx(case["k_recomputed"], abs=0.1 * PCM)
    profile = case.get("flux_profile", {"points": []})
    centres = (result.x_edges[1:] + result.x_edges[:-1]) / 2
    for point in profile["points"]:
        scale = np.interp(profile["normalised_at_cm"], centres, result.flux[:, 0])
        flux = np.interp(point["x_cm"], centres, result.flux[:, point["group"]])
        assert flux / scale == pytest.approx(point["value"], abs=3e-3)


def test_reed_matches_the_closed_form_and_converges_at_second_order():
    errors = [
        np.abs(
            solve_problem(*make_reed_case(cell_count)).flux.reshape(32, -1).mean(axis=1)
            - REED["s8"]["bin_average_flux"]
        ).max()
        for cell_count in (100, 200, 400)
    ]
    assert errors[-1] < 1e-5
    assert np.log2(np.divide(errors[:-1], errors[1:])) == pytest.approx([2, 2], abs=0.1)


@pytest.mark.parametrize("name", ["PUb-1-0-SL", "PUb-1-0-SP", "PUb-1-0-CY"])
def test_k_converges_at_second_order(name):
    case = next(case for case in SOOD["problems"] if case["id"] == name)
    coarse, middle, fine = (
        solve_problem(*make_sood_case(case, cell_count, angles=8)).k for cell_count in (80, 160, 320)
    )
    assert np.log2((coarse - middle) / (middle - fine)) == pytest.approx(2, abs=0.15)


@pytest.mark.slow
def test_c5g7_matches_published_k_and_assembly_powers():
    result = solve_problem(*make_c5g7_case(cells_per_pin=8, angles=8))
    assert abs(result.k - C5G7["expected"]["k"]) < 200 * PCM
    by_assembly = result.fission_production.reshape(3, 136, 3, 136).sum(axis=(1, 3))[::-1]
    published = C5G7["expected"]["assembly_power"]
    assert by_assembly[1, 1] / by_assembly[0, 0] == pytest.approx(
        published["outer_uo2"] / published["inner_uo2"], rel=0.02
    )


@pytest.mark.parametrize("name", ["uh3-87/train/e15", "uh3-87/validate/interfaces", "pu-618/train/f85"])
def test_built_in_examples_match_their_references(name):
    result = solve_problem(
        open_store(examples.library(name.split("/")[0])), Problem.from_file(examples.problem(name))
    )
    k, region_flux = examples.reference(name)
    assert result.k == pytest.approx(k, abs=0.1 * PCM)
    assert_spectra_match(result.region_flux, region_flux, 1e-3)


@pytest.fixture(scope="module")
def open_lossless(tmp_path_factory):
    @cache
    def convert_library(library):
        path = tmp_path_factory.mktemp("lossless") / "library.djx"
        write_archive(path, read_library(get_shared_path(f"libraries/{library}.h5")))
        return open_store(path)

    return convert_library


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES or ["uh3-87/train/e15.toml"])
def test_lossless_archives_match_every_reference(name, open_lossless):
    path = get_shared_path(f"problems/{name}")
    reference = json.loads(path.with_suffix(".json").read_text())
    result = solve_problem(open_lossless(name.split("/")[0]), with_diamond(path))
    assert result.k == pytest.approx(reference["k"], abs=0.1 * PCM)
    assert_spectra_match(result.region_flux, reference["region_flux"], 1e-3)
    for rate in ("scatter_rate", "fission_production"):
        np.testing.assert_allclose(getattr(result, rate), reference[rate], rtol=1e-3)
