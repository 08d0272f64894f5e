import csv
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xarray

import xsarchive
from helpers.commands import SLAB, read_directory_contents, run_command, run_expecting_error, run_json
from helpers.reference_solver import solve_slab
from tools.support.random_library import make_random_library
from xsarchive.studies import runner
from xsarchive_formats.data.library import CrossSections, Entry

pytestmark = pytest.mark.usefixtures("working_directory")
SWEEP = ("sweep", "library.npz", "slab.toml", "-o", "out.zarr", "--jobs", 1)


def solve_reference(width=2.0, water=0.2, source=""):
    text = SLAB.replace("width = 2.0", f"width = {width}{source}").replace("water = 0.2", f"water = {water}")
    return solve_slab(make_random_library(), xsarchive.Problem.from_dict(tomllib.loads(text)), order=1)


def read_csv_rows(path="out.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def make_infinite_medium():
    """One group, in which k = 0.6 / (1 - scatter), and scatter is 0.5 at 400 K and 0.3 at 900 K."""
    states = [
        CrossSections(np.ones(1), np.full((1, 1, 1), scatter), np.full((1, 1), 0.6)) for scatter in (0.5, 0.3)
    ]
    geometry = xsarchive.Geometry("slab", "reflective", "reflective", [xsarchive.Region("=m", 1.0, 2)])
    problem = xsarchive.Problem({"=m": xsarchive.Mixture({"fuel": 1.0})}, geometry)
    return xsarchive.Library(1, None, [Entry.from_states("fuel", states, [400, 900])]), problem


@pytest.mark.filterwarnings("error")
def test_a_grid_is_labelled_in_zarr_and_csv_and_matches_an_independent_solver():
    summary = run_json(*SWEEP, "--vary", "fuel.width=1:3:3", "fuel.water=0,0.5")
    assert summary["cases"] == summary["ok"] == len(read_csv_rows()) == 6
    data = xarray.open_dataset("out.zarr", engine="zarr")
    assert data.region_flux.dims == ("fuel_width", "fuel_water", "region", "group")
    assert data.fuel_width.units == "cm" and data.region_name.values.tolist() == ["fuel", "water"]
    for row in read_csv_rows():
        k, flux = solve_reference(row["fuel_width"], row["fuel_water"])
        case = data.sel(fuel_width=float(row["fuel_width"]), fuel_water=float(row["fuel_water"]))
        assert float(row["k"]) == float(case.k) == pytest.approx(k, abs=1e-6)
        np.testing.assert_allclose(case.region_flux.sel(region=2), flux[8:].mean(axis=0), rtol=1e-5)
        assert float(row["flux_region1"]) == pytest.approx(flux[:8].mean(axis=0).sum(), rel=1e-5)


def test_a_table_of_cases_keeps_its_order_and_combines_with_a_grid():
    table = b"Case;Fuel.Width (cm)\r\nwide;2,5\r\nnarrow;1\r\n"
    Path("cases.csv").write_bytes(table)
    run_command(*SWEEP, "--cases", "cases.csv", "--vary", "fuel.water=0,0.5")
    points = [(float(row["fuel_width"]), float(row["fuel_water"])) for row in read_csv_rows()]
    assert points == [(2.5, 0), (2.5, 0.5), (1, 0), (1, 0.5)]
    expected = [solve_reference(*point)[0] for point in points]
    np.testing.assert_allclose(xarray.open_dataset("out.zarr", engine="zarr").k, expected, atol=1e-6)
    arguments = ("sweep", "library.npz", "slab.toml", "--cases", "cases.csv", "-o", "cases.zarr")
    assert "cannot write cases.csv" in run_expecting_error(*arguments, "--overwrite")
    assert "not both" in run_expecting_error(*SWEEP, "--cases", "cases.csv", "--samples", 2)
    assert Path("cases.csv").read_bytes() == table


def test_a_sample_is_labelled_by_case():
    run_command(*SWEEP, "--vary", "fuel.width=1:3", "--vary", "fuel.water=0:1", "--samples", 5, "--seed", 3)
    k = xarray.open_dataset("out.zarr", engine="zarr").k
    assert k.dims == ("case",)
    expected = [solve_reference(float(case.fuel_width), float(case.fuel_water))[0] for case in k]
    np.testing.assert_allclose(k, expected, atol=1e-6)


def test_warm_starts_save_iterations():
    problem = xsarchive.Problem.from_file(xsarchive.examples.problem("uh3-87/train/e15"))
    regions = [replace(region, cells=region.cells // 10) for region in problem.geometry.regions]
    problem = replace(problem, geometry=replace(problem.geometry, regions=regions))
    vary = {"uh3_15.width": [35, 35.01, 35.02, 35.03]}
    results = xsarchive.sweep(xsarchive.examples.library("uh3-87"), problem, "out.zarr", vary, jobs=1)
    cold, warm = results["iterations"].reshape(2, 2).T
    assert (warm < cold).all()


def test_failed_cases_are_recorded_and_the_others_are_solved():
    results = xsarchive.sweep(
        *make_infinite_medium(), "out.zarr", {"=m.temperature": [100, 400, 650, 900]}, jobs=1
    )
    assert results.status.tolist() == ["failed", "ok", "ok", "ok"]
    np.testing.assert_allclose(results.k, [np.nan, 0.6 / 0.5, 0.6 / 0.6, 0.6 / 0.7], atol=1e-6)
    assert read_csv_rows()[0]["k"] == "" and "100 K lies outside" in read_csv_rows()[0]["message"]
    assert not any(name.startswith("=") for name in read_csv_rows()[0])


def test_a_message_cannot_become_a_spreadsheet_formula(monkeypatch):
    def raise_convergence_error(*arguments, **options):
        raise xsarchive.ConvergenceError("=1+1")

    monkeypatch.setattr(runner, "solve_problem", raise_convergence_error)
    run_command(*SWEEP, "--vary", "fuel.width=1", status=3)
    assert read_csv_rows()[0]["message"] == "'=1+1"


def test_a_sweep_with_no_usable_case_ends_with_status_3():
    Path("slab.toml").write_text(SLAB.replace("angles = 4", "max_iterations = 1"))
    assert run_json(*SWEEP, "--vary", "fuel.width=1,2", status=3)["failed"] == 2


def test_a_fixed_source_sweep_reports_fluxes():
    Path("slab.toml").write_text(SLAB.replace("width = 2.0", "width = 0.5, source = 1.0"))
    assert run_json(*SWEEP, "--vary", "region1.source=1,3")["k"] == [None, None]
    expected = solve_reference(0.5, source=", source = 3.0")[1][:8].mean(axis=0).sum()
    assert float(read_csv_rows()[1]["flux_region1"]) == pytest.approx(expected, rel=1e-5)
    assert "no k to search for" in run_expecting_error(*SWEEP, "--critical", "fuel.width=0.1:1")


def test_an_interrupted_sweep_resumes_without_solving_anything_twice():
    def run_study(output, progress=None):
        vary = {"fuel.width": "1:3:16"}
        return xsarchive.sweep("library.npz", "slab.toml", output, vary, jobs=1, progress=progress)

    def interrupt_sweep(stage, done, total):
        if done == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_study("out.zarr", interrupt_sweep)
    partial_results = xsarchive.SweepResults("out.zarr")
    assert partial_results.status.tolist() == ["ok"] * 8 + ["pending"] * 8
    seconds = partial_results["seconds"][:8]
    resumed = run_study("out.zarr")
    np.testing.assert_array_equal(resumed["seconds"][:8], seconds)
    np.testing.assert_array_equal(resumed["region_flux"], run_study("whole.zarr")["region_flux"])


def test_a_different_study_does_not_resume_from_this_one(working_directory):
    run_command(*SWEEP, "--vary", "fuel.width=1,2")
    initial_contents = read_directory_contents(working_directory / "out.zarr")
    assert "different sweep" in run_expecting_error(*SWEEP, "--vary", "fuel.width=1,3")
    with pytest.raises(xsarchive.InputError, match="different sweep"):
        xsarchive.sweep(make_random_library(seed=1), "slab.toml", "out.zarr", {"fuel.width": [1, 2]})
    Path("slab.toml").write_text(SLAB.replace("angles = 4", "angles = 8"))
    assert "different sweep" in run_expecting_error(*SWEEP, "--vary", "fuel.width=1,2")
    assert read_directory_contents(working_directory / "out.zarr") == initial_contents


def test_the_search_finds_the_critical_width_of_each_case():
    target = solve_reference(1.7, 0)[0]
    summary = run_json(
        *SWEEP, "--vary", "fuel.water=0,0.5", "--critical", "fuel.width=0.1:20", "--target-k", target
    )
    assert summary["critical"][0] == pytest.approx(1.7, rel=1e-4)
    assert solve_reference(summary["critical"][1], 0.5)[0] == pytest.approx(target, abs=2e-6)


def test_the_search_alone_finds_a_critical_temperature():
    results = xsarchive.sweep(*make_infinite_medium(), "out.zarr", critical=("=m.temperature", 400, 900))
    assert results["m_temperature"] == pytest.approx(650, abs=0.01)
    assert xarray.open_dataset("out.zarr", engine="zarr").k == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("", "something to vary"),
        ("--vary fuel.width=-1,1", "above 0"),
        ("--vary fuel.width=nan,1", "above 0"),
        ("--vary fuel.fuel/fuel+water=5,10", "fraction"),
        ("--vary fuel.temperature=300,600", "no temperatures"),
        ("--vary fuel.width=1:2", "number of samples"),
        ("--vary fuel.width=1,2 --seed 1", "only to a sample"),
        ("--vary fuel.width=1,2 --target-k 1", "only to a criticality search"),
        ("--vary fuel.width=1,2 fuel.width=3", "given twice"),
        ("--vary fuel.width=1:2:2000 water.width=1:2:2000", "above the limit"),
        ("--vary solver.angles=3,5", "must be even"),
        ("--vary fuel.width=1,2 --critical fuel.width=1:2", "same number"),
        ("--vary fuel.width=1,2 --csv out.zarr", "outside the Zarr directory"),
    ],
)
def test_an_invalid_study_is_rejected_before_anything_is_written(
    working_directory, options, expected_message
):
    initial_contents = read_directory_contents(working_directory)
    assert expected_message in run_expecting_error(*SWEEP, *options.split())
    assert read_directory_contents(working_directory) == initial_contents
