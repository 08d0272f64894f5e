"""Export of libraries and archives to other codes' formats."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import xsarchive
from helpers.support import REPOSITORY, get_shared_path
from tools.support import library_files
from tools.support.library_files import OPENSN, assert_cross_sections_close, write_file
from tools.support.random_library import make_random_library
from xsarchive.api.exporting import export
from xsarchive.cli.export import run_export
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.data.record import MACROSCOPIC, MICROSCOPIC
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library

PROBLEM = {
    "materials": {
        "core": {"composition": {"fuel": 0.25, "water": 2}},
        "pool": {"composition": {"water": 1.5}},
    },
    "geometry": {
        "kind": "slab",
        "left": "reflective",
        "right": "vacuum",
        "regions": [
            {"material": "core", "width": 3, "cells": 30},
            {"material": "pool", "width": 2, "cells": 20},
        ],
    },
}


def convert_to_archive(directory, library, model="lossless"):
    xsarchive.convert(library, directory / "a.djx", model=model)
    return directory / "a.djx"


@pytest.mark.parametrize("model", ["lossless", "bounded"])
@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_exported_materials_solve_as_the_archive_does(tmp_path, model, suffix):
    archive = convert_to_archive(tmp_path, make_random_library(), model)
    export_result = export(archive, tmp_path / f"mixed{suffix}", problem=PROBLEM)
    assert export_result.entries == ["core", "pool"]
    premixed = PROBLEM | {"materials": {name: {"composition": {name: 1}} for name in export_result.entries}}
    assert xsarchive.solve(export_result.output, premixed).k == pytest.approx(
        xsarchive.solve(archive, PROBLEM).k, abs=2e-6
    )


def test_a_temperature_between_two_stored_ones_is_interpolated(tmp_path):
    lower_state, upper_state = (
        replace(make_random_library(seed).read("fuel"), extras={"dpa": np.full(6, seed)}) for seed in (0, 4)
    )
    archive = convert_to_archive(
        tmp_path, Library(6, None, [Entry.from_states("fuel", [lower_state, upper_state], [400, 1600])])
    )
    library = read_library(export(archive, tmp_path / "fuel.h5", temperature=700, legendre_order=0).output)
    assert library.entries["fuel"].temperatures == (700,)
    np.testing.assert_allclose(
        library.read("fuel").scatter, (0.75 * lower_state.scatter + 0.25 * upper_state.scatter)[:1]
    )
    np.testing.assert_allclose(library.read("fuel").extras["dpa"], 1)


def test_mixing_keeps_delayed_data_and_reports_what_it_cannot_add(tmp_path):
    fuel = read_library(write_file(tmp_path / "fuel.xs", OPENSN)).read("fuel")
    other = replace(
        fuel, extras={**fuel.extras, "decay_rate": 5 * fuel.extras["decay_rate"], "dpa": np.ones(2)}
    )
    library = Library(2, None, [Entry.from_states("a", [fuel]), Entry.from_states("b", [other])])
    export_result = export(library, tmp_path / "mix.xs", composition={"a": 3, "b": 1})
    mixed = read_library(export_result.output).read("mix")
    np.testing.assert_allclose(mixed.get_fission_matrix(), 4 * fuel.get_fission_matrix())
    rates = fuel.extras["delayed_nu_fission"]
    np.testing.assert_allclose(mixed.extras["delayed_nu_fission"], [*(3 * rates), *rates])
    np.testing.assert_allclose(mixed.extras["decay_rate"], [0.08, 0.2, 0.4, 1])
    assert any("not mixed" in note and "dpa" in note for note in export_result.notes)


@pytest.mark.parametrize("model", ["lossless", "bounded"])
def test_delayed_data_and_an_extra_vector_survive_convert_and_export(tmp_path, model):
    original = shutil.copyfile(get_shared_path("formats/openmc/slab_delayed_2g.h5"), tmp_path / "in.h5")
    with h5py.File(original, "r+") as root:
        root["fuel/294K/my-response"] = [1.5, 2.5]
    export(convert_to_archive(tmp_path, original, model), tmp_path / "out.h5")
    with h5py.File(original) as source_file, h5py.File(tmp_path / "out.h5") as exported_file:
        assert exported_file.attrs["delayed_groups"] == 6
        for name in source_file["fuel/294K"].keys() - {"scatter_data", "nu-fission"}:
            np.testing.assert_allclose(
                exported_file["fuel/294K"][name], source_file["fuel/294K"][name], rtol=1e-6
            )


@pytest.mark.parametrize("model", ["lossless", "bounded"])
@pytest.mark.parametrize("suffix", [".h5", ".npz", ".isotxs", ".xs"])
def test_a_negative_diagonal_survives_unclipped(tmp_path, model, suffix):
    water = make_random_library(order=0).read("water")
    correction = np.diag(water.scatter[0]) + 0.1 * (water.total - np.diag(water.scatter[0]))
    water = replace(water, total=water.total - correction, scatter=water.scatter - np.diag(correction))
    assert np.diag(water.scatter[0]).max() < 0
    export(
        convert_to_archive(tmp_path, Library(6, None, [Entry.from_states("w", [water])]), model),
        tmp_path / f"w{suffix}",
    )
    assert_cross_sections_close(
        read_library(tmp_path / f"w{suffix}").read("w"), water, 1e-7 if model == "lossless" else 1e-3
    )


def test_the_command_reports_losses_and_keeps_the_reader_notes_of_its_source(tmp_path):
    sections = {(3, 1): library_files.TOTAL, (6, 2): library_files.ELASTIC[None]}
    tape = write_file(tmp_path / "tape", library_files.build_gendf_tape([(125, 1001, 300, sections)]))
    arguments = [str(tape), "-o", str(tmp_path / "ISOTXS"), "--select", "H1", "--json"]
    report = json.loads(CliRunner().invoke(run_export, arguments, catch_exceptions=False).stdout)
    assert (report["format"], report["entries"]) == ("isotxs", ["H1"])
    assert all(text in " ".join(report["notes"]) for text in ("7 digits", "infinite dilution"))


@pytest.mark.parametrize(
    ("name", "options", "expected_message"),
    [
        ("a.djx", {"format": "openmc"}, "does not match"),
        ("link.h5", {}, "overwrite the input"),
        ("out.txt", {}, "give --format"),
        ("out.h5", {"format": "npz"}, "does not match"),
        ("out.h5", {"select": ["steel"]}, "no 'steel' to select among fuel, water"),
        ("out.h5", {"composition": {"steel": 1}}, "unknown entry 'steel'"),
        ("out.h5", {"composition": {"fuel": -1}}, "density of fuel"),
        ("out.onnx", {}, "one material at one state"),
        ("full", {"format": "opensn"}, "not empty"),
    ],
)
def test_rejected_exports_write_nothing(tmp_path, name, options, expected_message):
    archive = convert_to_archive(tmp_path, make_random_library())
    (tmp_path / "link.h5").symlink_to(archive)
    (tmp_path / "full").mkdir()
    write_file(tmp_path / "full" / "existing.xs", "existing")
    initial_contents = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match=expected_message):
        export(archive, tmp_path / name, **options)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == initial_contents


@pytest.mark.slow
def test_the_manuals_example_solver_agrees_with_the_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (REPOSITORY / "docs" / "user-guide" / "external-solvers.md").read_text(encoding="utf-8")
    names = {}
    for block in page.split("```python")[1:]:
        exec(block.partition("```")[0], names)
    assert 0.8 < names["k"] < 1.2
    assert names["source"].shape == (30, 87)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, MICROSCOPIC),
        ({"temperature": 300}, MICROSCOPIC),
        ({"problem": PROBLEM}, MACROSCOPIC),
        ({"composition": {"water": 0.03}}, MACROSCOPIC),
    ],
)
def test_only_unmixed_entries_are_stated_to_be_microscopic(tmp_path, options, expected):
    library = make_random_library(groups=4)
    entries = (Entry.from_states(name, [library.read(name)]) for name in ("fuel", "water"))
    library = library.with_entries(
        Entry(info.with_record(notes=(MICROSCOPIC,)), read) for info, read in entries
    )
    notes = export(library, tmp_path / "out.npz", **options).notes
    assert any(MICROSCOPIC in note for note in notes) == (expected == MICROSCOPIC)
    for info in read_library(tmp_path / "out.npz").entries.values():
        assert [note for note in info.record.notes if "scopic" in note] == [expected]


def test_show_does_not_state_that_a_material_is_microscopic():
    info, read = Entry.from_states("water", [make_random_library(groups=4).read("water")])
    library = Library(4, None, [Entry(info.with_record(notes=(MICROSCOPIC,)), read)])
    assert xsarchive.show(library, "water").notes == [f"water: {MICROSCOPIC}"]
    assert xsarchive.show(library, composition={"water": 0.03}).notes == []
