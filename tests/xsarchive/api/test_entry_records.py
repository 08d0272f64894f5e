"""An entry's record through conversion, merging, export, verification and solving."""

import hashlib
import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_expecting_error, run_json, write_inputs
from helpers.matrix_libraries import make_library, make_moderator
from helpers.shielded_libraries import make_columns, make_shielded_library
from helpers.spec_reader import read_records
from helpers.support import VERSION_1_FIXTURES
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.data.library import Entry
from xsarchive_formats.data.record import Defect


@pytest.fixture(autouse=True)
def _write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path, group_count=24)


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def get_record(path, name):
    return xsarchive.open(path).get_entry_info(name).record


def read_stored_bytes(path, name):
    section = xsarchive.Archive(path).get_entry_section(name)
    return {key: section.read_bytes(key) for key in section.records}


def write_problem(order):
    Path("stated.toml").write_text(f"{Path('slab.toml').read_text()}legendre_order = {order}\n")
    return "stated.toml"


def change_water_record(**changes):
    library = xsarchive.read_library("library.npz")
    info, read = library.get_entry("water")
    return library.with_entries([library.get_entry("fuel"), Entry(info.with_record(**changes), read)])


def write_smooth_library(path="smooth.npz", **changes):
    """Write one entry that the bounded codec approximates, with `absorption` and `fission` vectors."""
    state = make_moderator(40, order=1)
    arrays = {"absorption": state.extras["absorption"], "fission": state.nu_fission.sum(axis=1) / 2.5}
    arrays |= {"total": state.total, "scatter": state.scatter, "nu_fission": state.nu_fission}
    arrays = {key: [array * changes.get(key, 1)] for key, array in arrays.items()}
    np.savez(path, names=["fuel"], edges=np.geomspace(2e7, 1e-2, 41), **arrays)
    return path


@pytest.mark.parametrize(
    ("options", "bound", "title"),
    [
        ({}, 0.1, "bounded to 0.1,"),
        ({"tolerance": 0.001}, 0.1, "bounded to 0.1,"),
        ({"tolerance": 0.2}, 0.32, "bounded to 0.32,"),
        ({"model": "lossless"}, 0.1, "exact encoding of data bounded to 0.1,"),
    ],
)
@pytest.mark.parametrize("open_source", [str, xsarchive.open, xsarchive.read_library])
def test_reconversion_states_the_bound_against_the_original(open_source, options, bound, title):
    xsarchive.convert(write_smooth_library(), "first.djx", tolerance=0.1)
    footprint = xsarchive.convert(open_source("first.djx"), "second.djx", **options)
    assert title in repr(footprint)
    assert footprint.summary()["tolerance"] == pytest.approx(bound)
    verification = xsarchive.verify("second.djx", "smooth.npz")
    assert verification.passed
    assert 0.005 < verification.worst.elements <= bound
    assert get_record("second.djx", "fuel").sources[0].sha256 == hash_file("smooth.npz")
    against_input = xsarchive.verify("second.djx", "first.djx")
    assert against_input.passed
    assert against_input.limits.tolerance <= 0.2


@pytest.mark.parametrize("tolerance", [1e-4, 1e-3, 1e-2])
def test_adding_an_entry_copies_the_others(tolerance):
    xsarchive.convert("library.npz", "old.djx", tolerance=tolerance)
    write_inputs(Path("more").mkdir() or "more", group_count=24)
    np.savez("more.npz", **{**np.load("more/library.npz"), "names": ["oxide", "steam"]})
    xsarchive.convert(["old.djx", "more.npz"], "new.djx", rename={"water": "coolant"})
    assert read_stored_bytes("new.djx", "fuel") == read_stored_bytes("old.djx", "fuel")
    assert read_stored_bytes("new.djx", "coolant") == read_stored_bytes("old.djx", "water")
    records = read_records(Path("new.djx").read_bytes())
    assert {name: (r["error_bound"], r["sources"][0]["sha256"]) for name, r in records.items()} == {
        **dict.fromkeys(["fuel", "coolant"], (tolerance, hash_file("library.npz"))),
        **dict.fromkeys(["oxide", "steam"], (min(tolerance, 1e-3), hash_file("more.npz"))),
    }
    assert xsarchive.verify("new.djx", ["more.npz", "library.npz"]).passed


def test_a_version_1_entry_is_copied_with_its_bound():
    old = xsarchive.Archive(VERSION_1_FIXTURES / "bounded.djx")
    xsarchive.convert(old, "new.djx")
    assert read_stored_bytes("new.djx", "fuel") == read_stored_bytes(
        VERSION_1_FIXTURES / "bounded.djx", "fuel"
    )
    assert get_record("new.djx", "fuel").error_bound == old.container.meta["tolerance"] > 0


def test_each_entry_is_verified_against_its_own_bound():
    xsarchive.convert("library.npz", "loose.djx", tolerance=0.1, select=["fuel"])
    xsarchive.convert("library.npz", "tight.djx", select=["water"])
    xsarchive.convert(["loose.djx", "tight.djx"], "both.djx")
    arrays = dict(np.load("library.npz"))
    arrays["scatter"][1, 1] *= 1.05
    np.savez("altered.npz", **arrays)
    assert xsarchive.verify("both.djx", "library.npz").passed
    (failure,) = xsarchive.verify("both.djx", "altered.npz").failures
    assert failure.startswith("water: the error of higher moments")


@pytest.mark.parametrize("extra", ["absorption", "fission"])
@pytest.mark.parametrize("model", ["bounded", "lossless"])
def test_verify_compares_every_stored_vector(model, extra):
    xsarchive.convert(write_smooth_library(), "a.djx", model=model)
    run_command("verify", "a.djx", "--against", "smooth.npz")
    doubled = write_smooth_library("doubled.npz", **{extra: 2})
    message = run_command("verify", "a.djx", "--against", doubled, status=3).stderr
    assert f"fuel: the error of the extra '{extra}' is 0.5," in message


def test_verify_reuses_each_entrys_reader_options():
    h5py = pytest.importorskip("h5py")
    xsarchive.export(write_smooth_library(), "smooth.h5")
    with h5py.File("smooth.h5", "r+") as file:
        file["fuel"].attrs.pop("xsarchive_record", None)
        next(group for name, group in file["fuel"].items() if name != "kTs")["absorption"][...] *= 1.001
    xsarchive.convert("smooth.h5", "stored.djx", scatter_normalisation="stored", rename={"fuel": "stored"})
    xsarchive.convert(["stored.djx", "smooth.h5"], "both.djx")
    assert get_record("both.djx", "stored").reader_options == {"scatter_normalisation": "stored"}
    assert xsarchive.verify("both.djx", "smooth.h5").passed
    other_options = {"scatter_normalisation": "absorption", "rename": {"fuel": "stored"}}
    assert not xsarchive.verify("stored.djx", "smooth.h5", **other_options).passed


def test_moments_that_nobody_chose_to_drop_are_refused():
    write_archive("p0.djx", xsarchive.read_library("library.npz").truncate_moments(0, is_chosen=False))
    assert "legendre_order = 0" in run_expecting_error("solve", "p0.djx", "slab.toml")
    assert (
        "legendre_order"
        in run_command("verify", "p0.djx", "--against", "library.npz", "slab.toml", status=3).stderr
    )
    expected = xsarchive.solve("library.npz", write_problem(0)).k
    assert xsarchive.solve("p0.djx", "stated.toml").k == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_a_dataset_records_the_moments_that_its_problems_did_not_use():
    pytest.importorskip("zarr")
    from xsarchive_training.datasets.reader import Dataset

    for output, options in (("implied.zarr", {}), ("chosen.zarr", {"legendre_order": 0})):
        xsarchive.collect("library.npz", write_problem(0), output, variations=0, jobs=1, **options)
        record = Dataset(output).archive.entries["water"].record
        assert (record.source_order, record.is_order_chosen) == (1, bool(options))


def test_zero_filling_moments_of_the_source_needs_a_stated_order():
    xsarchive.convert("library.npz", "water.djx", select=["water"], legendre_order=0)
    xsarchive.convert(["water.djx", "library.npz"], "merged.djx", select=["water.djx:water", "fuel"])
    assert "water is stored only up to P0" in run_expecting_error("solve", "merged.djx", "slab.toml")
    with pytest.raises(xsarchive.InputError, match="legendre_order"):
        xsarchive.open("merged.djx").material({"fuel": 1, "water": 1})
    notes = xsarchive.solve("merged.djx", write_problem(1)).notes
    assert "water: moments above P0 are not stored, and are filled with zeros up to P1" in notes


def test_zero_filling_an_isotropic_source_is_only_noted():
    library = xsarchive.read_library("library.npz")
    water = library.read("water")
    isotropic = Entry.from_states("water", [replace(water, scatter=water.scatter[:1])])
    result = xsarchive.solve(library.with_entries([library.get_entry("fuel"), isotropic]), "slab.toml")
    assert result.legendre_order == 1
    assert any(note.startswith("water: moments above P0") for note in result.notes)


def test_notes_on_the_entries_in_use_reach_the_result():
    library = change_water_record(notes=("a choice was made",))
    unused = Entry(replace(library.entries["fuel"], name="unused").with_record(notes=("irrelevant",)), None)
    library = library.with_entries(
        [*map(library.get_entry, library.entries), unused._replace(read=library.get_entry("fuel").read)]
    )
    xsarchive.convert(library, "a.djx")
    result = xsarchive.solve("a.djx", "slab.toml")
    assert result.notes == xsarchive.solve(library, "slab.toml").notes == ("water: a choice was made",)
    assert run_command("solve", "a.djx", "slab.toml").stdout.count("a choice was made") == 1
    assert run_json("solve", "a.djx", "slab.toml")["notes"] == list(result.notes)
    result.save("result.npz")
    loaded = xsarchive.Result.load("result.npz")
    assert (loaded.notes, loaded.provenance) == (result.notes, result.provenance)


def test_provenance_has_the_digests_of_the_files():
    xsarchive.convert("library.npz", "a.djx")
    for source in ("library.npz", "a.djx"):
        assert run_json("solve", source, "slab.toml")["provenance"] == {
            "version": version("xsarchive"),
            "source_sha256": hash_file(source),
            "problem_sha256": hash_file("slab.toml"),
        }


def test_a_defect_stops_only_the_solves_that_it_affects():
    xsarchive.convert(change_water_record(defects=(Defect("bad-p1", "P1 is wrong", 1),)), "a.djx")
    assert "water: P1 is wrong" in run_expecting_error("solve", "a.djx", "slab.toml")
    run_command("solve", "a.djx", write_problem(0))
    assert xsarchive.open("a.djx").material({"fuel": 1, "water": 0}).order == 1
    run_command("convert", "a.djx", "-o", "b.djx", "--accept-defect", "bad-p1")
    assert "water: accepted defect bad-p1: P1 is wrong" in xsarchive.solve("b.djx", "slab.toml").notes
    assert xsarchive.verify("b.djx", "a.djx", "slab.toml").passed
    assert "no entry has the defect" in run_expecting_error(
        "convert", "b.djx", "-o", "c.djx", "--accept-defect", "x"
    )


EXPORTS = ["out.npz", "out.h5", "out.xs", "out.isotxs"]


@pytest.mark.parametrize("output", EXPORTS)
def test_an_export_carries_the_record(output):
    pytest.importorskip("h5py")
    library = change_water_record(notes=("two\nlines é",), defects=(Defect("cut", "it is cut short"),))
    xsarchive.convert(library, "a.djx", tolerance=0.1, legendre_order=0)
    xsarchive.export("a.djx", output, select=["water"])
    footprint = xsarchive.convert(output, "b.djx")
    (info,) = footprint.archive.entries.values()
    assert 0.1011 <= round(info.record.error_bound, 9) < 0.103
    assert (info.order, info.record.source_order) == (0, 1)
    assert info.record.sources[0].sha256 == hash_file("library.npz")
    assert len(info.record.defects) == 1
    assert output.endswith("isotxs") or "two\nlines é" in info.record.notes
    assert hash_file(output) in json.dumps(footprint.summary())


@pytest.mark.parametrize("output", ["out.npz", "out.h5", "out.isotxs"])
def test_an_export_does_not_hide_dropped_moments(output):
    pytest.importorskip("h5py")
    xsarchive.convert("library.npz", "water.djx", select=["water"], legendre_order=0)
    xsarchive.convert(["water.djx", "library.npz"], "merged.djx", select=["water.djx:water", "fuel"])
    xsarchive.export("merged.djx", output)
    assert "water is stored only up to P0" in run_expecting_error("solve", output, "slab.toml")
    with pytest.raises(xsarchive.InputError, match="legendre_order"):
        xsarchive.export("merged.djx", f"mixed-{output}", problem="slab.toml")
    xsarchive.export("merged.djx", f"mixed-{output}", problem=write_problem(1))
    assert output.endswith("isotxs") or "filled with zeros" in " ".join(
        get_record(f"mixed-{output}", "fuel").notes
    )


def test_an_export_that_replaces_a_fission_matrix_states_no_bound():
    xsarchive.export(write_smooth_library(), "out.isotxs")
    assert "unknown error" in repr(xsarchive.convert("out.isotxs", "a.djx", model="lossless"))


def test_an_interpolated_export_has_no_negative_transfers():
    temperatures = (300.0, 600.0, 1200.0)
    library = make_library(temperatures, water=[make_moderator(40, t, 1, False) for t in temperatures])
    material = xsarchive.open(library).material({"water": 1}, 400)
    assert material.scatter_source(np.eye(40)).min() < 0
    xsarchive.export(library, "out.npz", temperature=400)
    scatter = xsarchive.read_library("out.npz").read("water").scatter[0]
    assert scatter.min() == 0
    np.testing.assert_allclose(scatter.sum(axis=1), material.scatter_rate, rtol=1e-12)
    mean_groups = material.scatter_source(np.eye(40)) @ np.arange(40)
    np.testing.assert_allclose(scatter @ np.arange(40), mean_groups, rtol=1e-6)


def make_tabulated_library(column=0, **factors):
    """Return one shielded entry, with the fields of one column of its table multiplied by `factors`."""
    columns = make_columns(16, [300.0], order=1)
    data, totals = columns[0][column]
    extras = {**data.extras, "capture": data.extras["capture"] * factors.get("capture", 1)}
    columns[0][column] = (
        replace(data, scatter=data.scatter * factors.get("scatter", 1), extras=extras),
        totals,
    )
    return make_shielded_library([300.0], fuel=columns)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "factors", "failure"),
    [
        (2, {"capture": 1.001}, "shielded vectors"),
        (3, {"scatter": 1.01}, "P0 and fission"),
        (0, {"capture": 1.0001}, "the extra 'capture'"),
    ],
)
def test_verify_compares_every_sigma_zero(column, factors, failure):
    xsarchive.convert(make_tabulated_library(), "a.djx")
    assert xsarchive.verify("a.djx", make_tabulated_library()).passed
    assert failure in xsarchive.verify("a.djx", make_tabulated_library(column, **factors)).describe_failures()


def test_an_export_of_a_bare_entry_records_that_it_lost_its_table():
    xsarchive.export(make_tabulated_library(), "out.npz")
    assert get_record("out.npz", "fuel").has_defect("infinite-dilution")
