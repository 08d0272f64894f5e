"""Entries over state axes, from conversion to solves, sweeps and exports."""

from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_expecting_error, run_json
from helpers.spec_reader import read_entries, read_grid_points
from helpers.state_libraries import AXES, compute_k_infinity, make_state, make_state_library
from helpers.support import get_shared_path
from tools.support.library_files import assert_cross_sections_close, write_file
from xsarchive_formats import limits
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.container import sections
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_libraries, read_library

PROBLEM = """
[materials.core]
composition = { fuel = 1 }
temperature = 500
state = { Burnup = 12, void = -0.1 }
[geometry]
left = "reflective"
right = "reflective"
regions = [{ material = "core", width = 1, cells = 1 }]
[solver]
spatial_scheme = "diamond"
"""
STATE = {"burnup": 12, "void": -0.1}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("states") / "states.djx"
    xsarchive.convert(make_state_library(), path, model="lossless")
    return path


@pytest.fixture
def problem(tmp_path):
    return write_file(tmp_path / "problem.toml", PROBLEM)


def test_an_archive_keeps_the_axes_and_requires_their_feature(archive, monkeypatch):
    assert Archive(archive).entries == make_state_library().entries
    monkeypatch.setattr(sections, "FEATURES", frozenset())
    with pytest.raises(InputError, match="state-axes"):
        Archive(archive)


def test_a_reader_of_the_specification_finds_each_state(archive):
    content = archive.read_bytes()
    totals, scatter, _ = read_entries(content)["fuel"]
    for point, total, moments in zip(read_grid_points(content)["fuel"], totals, scatter, strict=True):
        assert total == pytest.approx(make_state(**point).total)
        assert moments == pytest.approx(make_state(**point).scatter)


def test_entries_with_many_states_decode_in_any_order(tmp_path):
    axes = [("burnup", range(20))]
    states = {
        name: [
            replace(make_state(i, void, 300), extras={f"odd{i % 2}": np.full(2, i + void)}) for i in range(20)
        ]
        for name, void in (("a", 0.0), ("b", 0.5))
    }
    library = Library(2, None, [Entry.from_states(name, states[name], axes=axes) for name in states])
    write_archive(tmp_path / "many.djx", library)
    stored = Archive(tmp_path / "many.djx").library()
    for name, index in [("a", 19), ("a", 2), ("b", 2), ("b", 7), ("a", 7)]:
        assert_cross_sections_close(stored.read(name, index), states[name][index])
        assert stored.read(name, index).extras.keys() == states[name][index].extras.keys()


def test_an_entry_with_more_arrays_than_a_reader_accepts_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HEADER_LIST_ITEMS", 50)
    with pytest.raises(InputError, match="number of arrays of entry 'fuel'"):
        write_archive(tmp_path / "a.djx", make_state_library())
    assert not (tmp_path / "a.djx").exists()


def test_inspect_lists_the_axes(archive):
    assert "burnup: 0, 10, 40; void: -0.2, 0.6" in run_command("inspect", archive).stdout
    assert "void: -0.2, 0.6" in repr(xsarchive.open(archive))
    axes = run_json("inspect", archive)["entries"][0]["axes"]
    assert axes == [{"name": name, "values": list(values)} for name, values in AXES.items()]


def test_a_material_interpolates_each_entry_on_its_own_axes(archive):
    material = xsarchive.open(archive).material({"fuel": 1, "water": 2, "steel": 3}, 500, state=STATE)
    expected = make_state(12, -0.1, 500)
    assert material.total == pytest.approx(expected.total + (2 * 1.1 + 3) * np.array([0.5, 1.25]))
    assert material.fission_source(np.eye(2)) == pytest.approx(expected.get_fission_matrix())


def test_an_update_keeps_the_coordinates_that_it_does_not_give(archive):
    material = xsarchive.open(archive).material({"fuel": 1}, state=STATE | {"temperature": 500})
    for changes, point in [
        ({"state": {"BURNUP": 30}}, (30, -0.1, 500)),
        ({"temperature": 600}, (30, -0.1, 600)),
        ({"state": {"temperature": 700, "void": 0.5}}, (30, 0.5, 700)),
    ]:
        material.update(**changes)
        assert material.scatter_source(np.eye(2)) == pytest.approx(make_state(*point).scatter[0])
        assert material.total == pytest.approx(make_state(*point).total)
    with pytest.raises(InputError, match="burnup = 41 lies outside"):
        material.update(state={"burnup": 41})
    material.update({"water": 1})
    assert (material.state, material.temperature) == ({"void": 0.5}, 700)


@pytest.mark.slow
def test_a_problem_file_gives_the_state(archive, problem):
    result = xsarchive.solve(archive, problem)
    assert result.k == pytest.approx(compute_k_infinity(12, -0.1, 500), abs=1e-6)
    assert "core at 12: interpolated linearly between the stored burnup 10 and 40" in result.notes
    assert result.interpolation_error is not None


@pytest.mark.slow
def test_materials_that_differ_only_in_state_are_distinct(archive, problem):
    tree = xsarchive.Problem.from_file(problem).to_dict()
    tree["materials"]["burnt"] = tree["materials"]["core"] | {"state": {"Burnup": 32, "void": -0.1}}
    tree["geometry"]["regions"] = [
        {"material": name, "width": 0.01, "cells": 1} for name in tree["materials"]
    ]
    assert xsarchive.solve(archive, tree).k == pytest.approx(compute_k_infinity(22, -0.1, 500), abs=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Burnup = 12,", "", "material core: fuel is tabulated over burnup"),
        ("12", "50", "burnup = 50 lies outside"),
        ("12", "12, boron = 1", "boron, which is not an axis of fuel"),
        ("12", '"12"', "state coordinate Burnup must be a finite number"),
    ],
)
def test_an_invalid_state_in_a_problem_file_is_refused_by_name(archive, tmp_path, old, new, message):
    problem = write_file(tmp_path / "problem.toml", PROBLEM.replace(old, new))
    assert message in " ".join(run_expecting_error("solve", archive, problem).split())


@pytest.mark.slow
def test_a_sweep_varies_state_coordinates(archive, tmp_path):
    problem = write_file(tmp_path / "problem.toml", PROBLEM.replace(", void = -0.1", ""))
    vary = {"core.state.burnup": [0, 25], "core.void": [-0.15, 0.3]}
    results = xsarchive.sweep(archive, problem, tmp_path / "study.zarr", vary, jobs=1)
    expected = [compute_k_infinity(burnup, void, 500) for burnup in (0, 25) for void in (-0.15, 0.3)]
    assert np.ravel(results.k) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match="has the state axes burnup, void"):
        xsarchive.sweep(archive, problem, tmp_path / "other.zarr", {"core.state.boron": [1]})


def test_an_npz_export_keeps_every_state(archive, tmp_path):
    expected, exported = (
        make_state_library(),
        read_library(xsarchive.export(archive, tmp_path / "a.npz").output),
    )
    assert exported.entries == expected.entries
    for state in range(12):
        assert_cross_sections_close(exported.read("fuel", state), expected.read("fuel", state))


def test_npz_rows_may_be_in_any_order_but_must_fill_their_grid(tmp_path):
    def read_rows(points, **arrays):
        total = np.sum(points, axis=1, keepdims=True)
        arrays = {"axis_names": ["x", "Temperature"], "state_values": points} | arrays
        scatter = np.zeros((len(points), 1, 1, 1))
        np.savez(tmp_path / "a.npz", names=["a"] * len(points), total=total, scatter=scatter, **arrays)
        return read_library(tmp_path / "a.npz")

    points = [(2, 600), (1, 300), (2, 300), (1, 600)]
    library = read_rows(points)
    assert [library.read("a", state).total[0] for state in range(4)] == [301, 601, 302, 602]
    assert library.entries["a"].temperatures == (300, 600)
    with pytest.raises(InputError, match="x = 1, Temperature = 600 is missing"):
        read_rows(points[:3])
    with pytest.raises(InputError, match="axis temperature is given twice"):
        read_rows(points, temperatures=[1, 2, 3, 4])
    with pytest.raises(InputError, match=r"state_values has shape \(4, 2\), expected \(4, 1\)"):
        read_rows(points, axis_names=["x"])
    for code_point in (0xD800, 0x110000):
        with pytest.raises(InputError, match="code point"):
            read_rows(points, axis_names=np.array([120, code_point], "<u4").view("<U1"))


@pytest.mark.parametrize(
    ("name", "format"), [("a.h5", "openmc"), ("a.isotxs", "isotxs"), ("files", "opensn")]
)
def test_formats_without_axes_get_an_entry_for_each_grid_point(archive, tmp_path, name, format):
    exported = read_libraries([xsarchive.export(archive, tmp_path / name, format, select=["fuel"]).output])
    states = [exported.read(n, i) for n, info in exported.entries.items() for i in range(info.state_count)]
    expected = [make_state_library().read("fuel", state) for state in range(12)]
    for data, expected_data in zip(states, expected, strict=True):
        assert data.scatter[:2] == pytest.approx(expected_data.scatter, rel=1e-6)
        assert data.get_production() == pytest.approx(expected_data.get_production(), rel=1e-6)
    assert format == "isotxs" or list(exported.entries)[-1].startswith("fuel_burnup=40_void=0.6")


@pytest.mark.parametrize("name", ["a.h5", "a.isotxs", "a.xs", "a.npz"])
@pytest.mark.parametrize("has_problem", [False, True])
def test_an_export_interpolates_to_a_state(archive, problem, tmp_path, name, has_problem):
    options = (
        ["--problem", problem]
        if has_problem
        else ["--select", "fuel", "--state", "void=-0.1", "--temperature", 500]
    )
    run_command("export", archive, "-o", tmp_path / name, "--state", "burnup=25", *options)
    exported, expected = read_library(tmp_path / name), make_state(25, -0.1, 500)
    data = exported.read(*exported.entries)
    assert data.scatter == pytest.approx(expected.scatter, rel=1e-6)
    assert data.get_fission_matrix() == pytest.approx(expected.get_fission_matrix(), rel=1e-6)


@pytest.mark.slow
def test_an_onnx_export_is_of_one_state(archive, problem, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(xsarchive.export(archive, tmp_path / "a.onnx", problem=problem).output)
    (source,) = session.run(["fission_source"], {"flux": np.eye(2, dtype=np.float32)})
    assert source == pytest.approx(make_state(12, -0.1, 500).get_fission_matrix(), rel=1e-5)
    with pytest.raises(InputError, match="a state with burnup and void"):
        xsarchive.export(archive, tmp_path / "b.onnx", select=["fuel"], temperature=300)


def test_an_export_refuses_a_coordinate_that_no_entry_has(archive, tmp_path):
    with pytest.raises(InputError, match="boron, which is not an axis"):
        xsarchive.export(archive, tmp_path / "a.npz", state={"boron": 1})


def test_verify_compares_every_state_and_the_axes(archive, tmp_path):
    arrays = dict(np.load(xsarchive.export(archive, tmp_path / "a.npz").output))
    run_command("verify", archive, "--against", tmp_path / "a.npz")
    arrays["total"][11] *= 1.01
    np.savez(tmp_path / "b.npz", **arrays)
    run_command("verify", archive, "--against", tmp_path / "b.npz", status=3)
    np.savez(tmp_path / "c.npz", **arrays | {"state_values": 2 * arrays["state_values"]})
    assert "burnup 0, 20, 80" in " ".join(
        run_expecting_error("verify", archive, "--against", tmp_path / "c.npz").split()
    )


def test_neural_training_refuses_state_tables(archive, problem, tmp_path):
    with pytest.raises(InputError, match="neural archive cannot hold the state axes of fuel"):
        xsarchive.collect(archive, [problem], tmp_path / "flux.zarr")


@pytest.mark.slow
def test_a_solve_of_serpent_constants_gives_the_infinite_medium_k_of_serpent(problem):
    tree = xsarchive.Problem.from_file(problem).to_dict()
    for burnup, expected_k in ((0, 0.993385), (500, 0.181451)):  # INF_KINF
        tree["materials"]["core"] = {"composition": {"0": 1}, "state": {"burnup": burnup}}
        result = xsarchive.solve(get_shared_path("formats/serpent/pwr_res.m"), tree)
        assert result.k == pytest.approx(expected_k, abs=1e-4)
