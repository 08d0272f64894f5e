"""`show` and `plot cross-sections` give the stored values, and the values that a solve uses."""

import csv
import io

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_expecting_error, run_json
from helpers.shielded_libraries import make_column, make_columns, make_shielded_library
from helpers.state_libraries import AXES, make_state, make_state_library
from helpers.support import VERSION_1_FIXTURES
from tools.support.random_library import make_random_library
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_training.datasets.reader import Dataset

pytestmark = pytest.mark.usefixtures("working_directory")


def test_an_entry_is_printed_as_stored():
    library = make_random_library(groups=6)
    fuel = library.read("fuel")
    rows = list(csv.DictReader(io.StringIO(run_command("show", "library.npz", "fuel", "--csv").stdout)))
    for name, expected in (
        ("total", fuel.total),
        ("lower_energy", library.edges[1:]),
        ("scatter_p1", fuel.scatter[1].sum(axis=1)),
        ("nu_fission", fuel.nu_fission.sum(axis=1)),
    ):
        assert [float(row[name]) for row in rows] == expected.tolist()
    assert f"{fuel.total[3]:.5e}" in run_command("show", "library.npz", "fuel").stdout
    summary, matrix = run_json("show", "library.npz", "fuel", "--matrix", "scatter"), np.zeros((7, 7))
    matrix[summary["from_group"], summary["to_group"]] = summary["columns"]["scatter"]
    np.testing.assert_array_equal(matrix[1:, 1:], fuel.scatter[0])


def test_names_stay_text_in_csv():
    data = CrossSections(np.ones(1), np.zeros((1, 1, 1)), extras={"@sum": -np.ones(1), "total": np.zeros(1)})
    library = Library(1, None, [Entry.from_states(name, [data]) for name in ('=1+1,"a"', "007")])
    for name, expected in (('=1+1,"a"', '\'=1+1,"a"'), ("007", "007")):
        text = xsarchive.show(library, name).to_csv()
        (row,) = csv.DictReader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC)
        assert (row["name"], row["'@sum"], row["total"], row["extra/total"]) == (expected, -1, 1, 0)


def test_a_state_is_interpolated_and_defaults_to_the_first_point():
    library = make_state_library()
    table = xsarchive.show(library, "fuel", temperature=450, state={"burnup": 12, "void": 0.1})
    expected = make_state(12, 0.1, 450)
    np.testing.assert_allclose(table["nu_fission"], expected.nu_fission)
    np.testing.assert_allclose(table["scatter"], expected.scatter[0].sum(axis=1))
    np.testing.assert_allclose(table["chi"], expected.chi)
    assert repr(xsarchive.show(library, "fuel")).startswith(
        "fuel at burnup = 0, void = -0.2, temperature = 300"
    )
    for options, message in (
        ({"state": {"burnup": 41}}, "outside"),
        ({"state": {"boron": 1}}, "not an axis"),
        ({"sigma_zero": 10}, "no self-shielding table"),
        ({"reactions": ["n2n"]}, "it has total"),
        ({"composition": {"fuel": 1}}, "give the material a temperature"),
    ):
        with pytest.raises(xsarchive.InputError, match=message):
            xsarchive.show(library, "fuel", **options)


def test_a_material_of_a_problem_is_the_sum_of_its_entries():
    library = make_random_library(groups=6)
    expected = library.read("fuel").total + 0.2 * library.read("water").total
    for options in (["fuel", "--problem", "slab.toml"], ["--composition=fuel=1", "--composition=water=0.2"]):
        np.testing.assert_allclose(run_json("show", "library.npz", *options)["columns"]["total"], expected)
    assert "fuel, water" in run_expecting_error("show", "library.npz", "ice", "--problem", "slab.toml")
    assert "name an entry: fuel, water" in run_expecting_error("show", "library.npz")


@pytest.mark.slow
def test_shielded_values_are_the_stored_columns_or_those_of_a_material():
    xsarchive.convert(make_shielded_library([300.0], u=make_columns(8, [300.0])), "u.djx", model="lossless")
    store, column = xsarchive.open("u.djx"), make_column(8, 300.0, 30.0)[0]
    table = xsarchive.show(store, "u", sigma_zero=30)
    np.testing.assert_allclose(table["scatter"], column.scatter[0].sum(axis=1), rtol=1e-12)
    np.testing.assert_array_equal(table["delayed_nu_fission/2"], column.extras["delayed_nu_fission"][1])
    for table, material in (
        (xsarchive.show(store, "u", sigma_zero=50), store.material({"u": 1}, sigma_zero={"u": 50})),
        (xsarchive.show(store, composition={"u": 0.02}), store.material({"u": 0.02})),
    ):
        for name, expected in (("total", material.total), ("scatter", material.scatter_rate)):
            np.testing.assert_allclose(table[name], expected, rtol=1e-5)
    assert "outside" in run_expecting_error("show", "u.djx", "u", "--sigma-zero", "0.5")


def test_a_neural_archive_shows_its_rates_and_no_spectrum():
    store = xsarchive.open(VERSION_1_FIXTURES / "ae-djinn.djx")
    pytest.importorskip("zarr")
    table = xsarchive.show(store, "U235")
    exact = xsarchive.show(Dataset(VERSION_1_FIXTURES / "flux.zarr").archive, "U235")
    for name in ("total", "scatter", "nu_fission"):
        np.testing.assert_allclose(table[name], exact[name], rtol=1e-5)
    assert not {"chi", "self_scatter"} & table.columns.keys()
    with pytest.raises(xsarchive.InputError, match="a network predicts"):
        xsarchive.show(store, "U235", matrix="nu_fission")


@pytest.mark.slow
def test_plots_draw_the_values_against_energy_or_an_axis():
    library = make_state_library()
    (panel,) = xsarchive.plots.cross_sections(library, "steel", reactions=["total"]).axes
    np.testing.assert_array_equal(panel.patches[0].get_data().values, library.read("steel").total)
    options = {"axis": "Burnup", "reactions": ["nu_fission"], "groups": [2], "state": {"void": 0}}
    (line,) = xsarchive.plots.cross_sections(library, "fuel", **options).axes[0].lines
    expected = [(burnup, make_state(burnup, 0, 300).nu_fission[1]) for burnup in AXES["burnup"]]
    np.testing.assert_allclose(line.get_xydata(), expected)
    for changes, message in (
        ({"axis": "boron"}, "burnup, void, temperature"),
        ({"axis": "void"}, "cannot be given a value"),
        ({"groups": [3]}, "no group 3"),
    ):
        with pytest.raises(xsarchive.InputError, match=message):
            xsarchive.plots.cross_sections(library, "fuel", **options | changes)
