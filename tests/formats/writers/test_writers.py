from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.support import get_shared_path
from tools.support.library_files import OPENSN, assert_cross_sections_close, write_file
from tools.support.random_library import make_random_library
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_libraries, read_library
from xsarchive_formats.writers.dispatch import FORMATS, write_library

DELAYED = ("delayed_nu_fission", "chi_delayed", "decay_rate")


def write_and_read(directory, library, format):
    notes = write_library(directory / "out", library, format)
    paths = sorted((directory / "out").iterdir()) if format == "opensn" else [directory / "out"]
    return read_libraries(paths), " ".join(notes)


def make_library(*entries):
    return Library(len(entries[0].read(0).total), None, entries)


@pytest.mark.parametrize("format", FORMATS)
@given(
    seed=st.integers(0, 99),
    group_count=st.integers(1, 9),
    order=st.integers(0, 3),
    upscatter=st.integers(0, 9),
)
def test_round_trip_preserves_every_element(tmp_path_factory, format, seed, group_count, order, upscatter):
    library = make_random_library(seed, group_count, order, upscatter)
    actual, notes = write_and_read(tmp_path_factory.mktemp("trip"), library, format)
    np.testing.assert_allclose(actual.edges, library.edges, rtol=1e-7)
    assert_cross_sections_close(
        actual.read("water"), library.read("water"), 1e-7 if format == "isotxs" else 0
    )
    fuel, expected = actual.read("fuel"), library.read("fuel")
    if format == "isotxs":
        assert ("reduced to one spectrum" in notes) == (group_count > 1)
        np.testing.assert_allclose(fuel.get_production(), expected.get_production(), rtol=1e-6)
    else:
        assert_cross_sections_close(fuel, expected, 0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "name",
    [
        "openmc/u235_172g.h5",
        "openmc/slab_delayed_2g.h5",
        "openmc/c5g7_pincell_7g.h5",
        "opensn/xs6g_delayed_crit_2p.cxs",
        "isotxs/derived/njoy_pu238_ifopt1.isotxs",
    ],
)
def test_sample_files_round_trip_through_every_format(tmp_path, name, format):
    library = read_library(get_shared_path(f"formats/{name}"))
    actual, _ = write_and_read(tmp_path, library, format)
    for original, copy in zip(library.entries, actual.entries, strict=True):
        assert_cross_sections_close(
            actual.read(copy), library.read(original), 3e-7 if format == "isotxs" else 1e-12
        )


@pytest.mark.parametrize("format", ["openmc", "npz"])
def test_delayed_data_are_preserved_when_another_entry_has_none(tmp_path, format):
    fuel = read_library(write_file(tmp_path / "fuel.xs", OPENSN)).read("fuel")
    without_extras = replace(fuel, extras={})
    actual, _ = write_and_read(
        tmp_path,
        make_library(Entry.from_states("a", [fuel]), Entry.from_states("b", [without_extras])),
        format,
    )
    assert_cross_sections_close(actual.read("a"), fuel)
    assert_cross_sections_close(actual.read("b"), without_extras)
    for name in (*DELAYED, "prompt_nu_fission", "chi_prompt", "fission"):
        np.testing.assert_allclose(actual.read("a").extras[name], fuel.extras[name])
    assert not actual.read("b").extras.keys() & DELAYED


@pytest.mark.parametrize("format", ["openmc", "opensn"])
def test_delayed_neutrons_beside_a_prompt_matrix_are_counted_once(tmp_path, format):
    fuel = make_random_library().read("fuel")
    extras = {
        "delayed_nu_fission": 0.01 * fuel.get_production()[None],
        "chi_delayed": np.eye(1, 6),
        "decay_rate": np.ones(1),
    }
    actual, notes = write_and_read(
        tmp_path, make_library(Entry.from_states("a", [replace(fuel, extras=extras)])), format
    )
    assert_cross_sections_close(actual.read("a"), fuel)
    assert ("decay_rate" in notes) == ("decay_rate" not in actual.read("a").extras) == (format == "opensn")


@pytest.mark.parametrize("format", FORMATS)
def test_an_extra_is_written_or_reported(tmp_path, format):
    water = replace(make_random_library().read("water"), extras={"dpa": np.arange(6.0), "total": np.ones(6)})
    actual, notes = write_and_read(tmp_path, make_library(Entry.from_states("a", [water])), format)
    assert_cross_sections_close(actual.read("a"), water, 1e-7)
    if format in ("openmc", "npz"):
        assert actual.read("a").extras["dpa"].tolist() == [0, 1, 2, 3, 4, 5]
    else:
        assert "no field for them: dpa" in notes


@pytest.mark.parametrize("format", FORMATS)
def test_close_temperatures_remain_distinct_or_are_rejected(tmp_path, format):
    states = [make_random_library(seed).read("water") for seed in (0, 1)]
    library = make_library(Entry.from_states("a", states, [300.2, 300.4]))
    if format == "openmc":
        with pytest.raises(InputError, match=r"cannot distinguish 300\.2 K from 300\.4 K"):
            write_library(tmp_path / "out", library, format)
        assert not list(tmp_path.iterdir())
        return
    actual, _ = write_and_read(tmp_path, library, format)
    copies = [
        actual.read(name, state) for name, info in actual.entries.items() for state in range(info.state_count)
    ]
    for copy, state in zip(copies, states, strict=True):
        assert_cross_sections_close(copy, state, 1e-7)
    temperatures = [temperature for info in actual.entries.values() for temperature in info.temperatures]
    assert temperatures == [300.2, 300.4] or list(actual.entries) == ["a_300.2K", "a_300.4K"]


@pytest.mark.parametrize("format", FORMATS)
def test_unsafe_names_are_sanitised_and_remain_distinct(tmp_path, format):
    names = [
        "../up",
        "..",
        ".",
        "a/b",
        "a_b",
        "A_B",
        "x\nNUM_GROUPS 1",
        "uranium-235",
        "uranium-238",
        "\u94c0",
    ]
    entries = [
        Entry.from_states(name, [make_random_library(seed).read("water")]) for seed, name in enumerate(names)
    ]
    actual, _ = write_and_read(tmp_path, make_library(*entries), format)
    totals = sorted(actual.read(name).total[0] for name in actual.entries)
    assert totals == pytest.approx(sorted(entry.read(0).total[0] for entry in entries))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert format == "opensn" or "A_B" in actual.entries


def test_openmc_absorption_and_multiplicity_reproduce_row_sums(tmp_path):
    """OpenMC scatters the total less absorption, and multiplies each neutron's weight by the multiplicity."""
    fuel = make_random_library().read("fuel")
    fuel = replace(
        fuel, scatter=fuel.scatter * np.reshape([2, 1, 1, 1, 1, 1], (6, 1))
    )  # (n,2n) above the total
    write_library(tmp_path / "out.h5", make_library(Entry.from_states("a", [fuel])), "openmc")
    with h5py.File(tmp_path / "out.h5") as root:
        assert root.attrs["filetype"] == b"mgxs"
        state = root["a/294K"]
        lengths = state["scatter_data/g_max"][()] - state["scatter_data/g_min"][()] + 1
        multiplicity = state["scatter_data/multiplicity_matrix"][()][np.cumsum(lengths) - 1]
        assert state["absorption"][()].min() > 0
        emitted = (state["total"][()] - state["absorption"][()]) * multiplicity
    np.testing.assert_allclose(emitted, fuel.scatter[0].sum(axis=1))


def test_single_opensn_file_rejects_two_entries(tmp_path):
    with pytest.raises(InputError, match=r"one material at one state.*fuel, water"):
        write_library(tmp_path / "out.xs", make_random_library(), "opensn")


@pytest.mark.parametrize("format", ["openmc", "isotxs", "npz"])
def test_the_same_library_gives_the_same_bytes(tmp_path, format):
    for name in ("a", "b"):
        write_library(tmp_path / name, make_random_library(), format)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
