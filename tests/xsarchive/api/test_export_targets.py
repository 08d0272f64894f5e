"""Exported files, interpreted as OpenMC, OpenSn and ARMI interpret them."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.commands import run_json
from helpers.support import FAULT_FIXTURES as FAULTS
from helpers.support import get_shared_path
from tools.support.library_files import assert_cross_sections_close
from tools.support.random_library import make_random_library
from xsarchive_formats.data.delayed import MAX_DELAYED_FAMILIES, DelayedData, mix_families
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.cccc import iterate_binary_records
from xsarchive_formats.readers.merge import read_libraries, read_library
from xsarchive_formats.writers.angular import TABLE_POINT_COUNT, build_tables


def make_library(**states):
    entries = [Entry.from_states(name, [state]) for name, state in states.items()]
    return Library(len(entries[0].read(0).total), None, entries)


def make_problem(**compositions):
    return {
        "materials": {name: {"composition": composition} for name, composition in compositions.items()},
        "geometry": {
            "left": "reflective",
            "right": "reflective",
            "regions": [{"material": name, "width": 1, "cells": 2} for name in compositions],
        },
    }


def make_fuel(family_count=0, is_matrix=True, threshold_group=6, has_decay=True):
    """Return a fuel of six groups that fissions only above `threshold_group`."""
    fuel = make_random_library().read("fuel")
    prompt = fuel.nu_fission * (np.arange(6) < threshold_group)[:, None]
    if not is_matrix:
        chi = fuel.nu_fission[0] / fuel.nu_fission[0].sum()
        if not family_count:
            return replace(fuel, nu_fission=prompt.sum(axis=1), chi=chi, extras={})
        prompt = np.outer(prompt.sum(axis=1), chi)
    rates, spectra = np.outer(np.full(family_count, 1e-3), prompt.sum(axis=1)), np.eye(6)[[2] * family_count]
    extras = {"delayed_nu_fission": rates, "chi_delayed": spectra} if family_count else {}
    if family_count and has_decay:
        extras["decay_rate"] = np.geomspace(0.01, 3, family_count)
    return replace(fuel, nu_fission=prompt + rates.T @ spectra, extras=extras)


def load_fission_as_openmc(state, family_count):
    """Return the fission matrix, dividing by every sum that OpenMC divides by."""

    def normalise(values):
        assert (values.sum(axis=-1) > 0).all()
        assert values.min() > -1e-15
        return values / values.sum(axis=-1, keepdims=True)

    data = {name: values[()] for name, values in state.items() if name != "scatter_data"}
    is_vector = "chi" in data or "chi-prompt" in data
    if not family_count or "beta" in data:
        matrix = np.outer(data["nu-fission"], normalise(data["chi"])) if is_vector else data["nu-fission"]
        beta = data["beta"].reshape(family_count, -1, 1) if family_count else np.zeros((0, 1, 1))
        prompt, delayed = (1 - beta.sum(axis=0)) * matrix, beta * matrix
    elif is_vector:
        prompt = np.outer(data["prompt-nu-fission"], normalise(data["chi-prompt"]))
        delayed = data["delayed-nu-fission"][:, :, None] * normalise(data["chi-delayed"])[:, None]
    else:
        prompt, delayed = data["prompt-nu-fission"], data["delayed-nu-fission"]
    for part in (prompt, *delayed):
        normalise(part.sum(axis=0) if is_vector else part)
    if delayed.sum() > 1e-20:
        assert data["decay-rate"].min() > 0
    return prompt + delayed.sum(axis=0)


FUELS = st.builds(
    make_fuel, st.sampled_from([0, 6, 8]), st.booleans(), st.sampled_from([2, 6]), st.booleans()
)


@given(first=FUELS, second=FUELS)
def test_openmc_normalises_no_empty_row_or_family(tmp_path_factory, first, second):
    library = make_library(a=first, b=second)
    path = xsarchive.export(library, tmp_path_factory.mktemp("fuels") / "a.h5").output
    with h5py.File(path) as root:
        for name in library.entries:
            matrix = load_fission_as_openmc(root[name]["294K"], root.attrs["delayed_groups"])
            np.testing.assert_allclose(matrix, library.read(name).get_fission_matrix(), atol=1e-15)
    for name in library.entries:  # the placeholders are removed on reading
        copy, original = read_library(path).read(name), library.read(name)
        np.testing.assert_allclose(copy.get_production(), original.get_production(), rtol=1e-12, atol=0)
        assert len(copy.extras.get("decay_rate", ())) == len(original.extras.get("decay_rate", ()))


def test_a_real_threshold_fissioner_has_no_empty_row(tmp_path):
    library = read_libraries([get_shared_path(f"faults/{name}_30g.gendf") for name in ("th232", "u235")])
    with h5py.File(xsarchive.export(library, tmp_path / "a.h5").output) as root:
        for name in library.entries:
            state = root[name][next(iter(root[name]["kTs"]))]
            matrix = load_fission_as_openmc(state, root.attrs["delayed_groups"])
            np.testing.assert_allclose(matrix, library.read(name).get_fission_matrix(), atol=1e-14)


def test_delayed_data_without_decay_constants_is_written_combined(tmp_path):
    written = xsarchive.export(make_library(a=make_fuel(6, has_decay=False)), tmp_path / "a.h5")
    with h5py.File(written.output) as root:
        assert root.attrs["delayed_groups"] == 0
    assert any("written combined" in note for note in written.notes)


@pytest.mark.parametrize("suffix", [".h5", ".xs"])
def test_a_negative_prompt_spectrum_is_not_written(tmp_path, suffix):
    fuel = make_fuel(6)
    fuel = replace(
        fuel, nu_fission=fuel.get_production(), chi=np.eye(6)[0]
    )  # no emission in the delayed group
    path = xsarchive.export(make_library(a=fuel), tmp_path / f"a{suffix}").output
    assert_cross_sections_close(read_library(path).read("a"), fuel)
    if suffix == ".xs":
        assert "CHI_PROMPT" not in path.read_text()
    else:
        with h5py.File(path) as root:
            np.testing.assert_allclose(load_fission_as_openmc(root["a/294K"], 6), fuel.get_fission_matrix())


@pytest.mark.parametrize("select", [[], ["first"]])
@pytest.mark.parametrize("family_count", [0, 8])
def test_opensn_gets_precursors_for_all_fuels_or_none(tmp_path, select, family_count):
    library = make_library(a=make_fuel(6, is_matrix=False), b=make_fuel(family_count, is_matrix=False))
    problem = make_problem(first={"a": 1}, second={"b": 1})
    xsarchive.export(library, tmp_path / "out", "opensn", problem=problem, select=select)
    assert {"NUM_PRECURSORS" in path.read_text() for path in (tmp_path / "out").iterdir()} == {
        family_count > 0
    }
    assert_cross_sections_close(read_library(tmp_path / "out" / "first.xs").read("first"), library.read("a"))


@pytest.mark.parametrize(
    ("names", "family_count", "lifetime"), [("bc", 4, 12.875), ("ab", 3, 11.125), ("b", 2, 20.25)]
)
def test_mixing_keeps_families_with_different_constants_apart(tmp_path, names, family_count, lifetime):
    library = read_libraries([FAULTS / f"precursors_{name}.xs" for name in names])
    written = xsarchive.export(library, tmp_path / "mix.xs", composition=dict.fromkeys(library.entries, 0.5))
    extras = read_library(written.output).read("mix").extras
    assert len(extras["decay_rate"]) == family_count
    weights = extras["delayed_nu_fission"][:, 0]
    assert np.average(1 / extras["decay_rate"], weights=weights) == pytest.approx(lifetime)


@given(seed=st.integers(0, 99), entry_count=st.integers(1, 20), is_shared=st.booleans())
def test_mixing_preserves_delayed_production_and_mean_lifetime(seed, entry_count, is_shared):
    random = np.random.default_rng(seed)
    decay = np.geomspace(0.01, 3, 6) * (1 + np.arange(entry_count)[:, None] * (0 if is_shared else 0.01))
    rates, densities = random.uniform(size=(entry_count, 6, 3)), random.uniform(0.1, 1, entry_count)
    mixed = mix_families(
        [(densities[i], DelayedData(rates[i], np.eye(3)[[1] * 6], decay[i])) for i in range(entry_count)]
    )
    assert len(mixed.rates) == (6 if is_shared else min(6 * entry_count, MAX_DELAYED_FAMILIES))
    np.testing.assert_allclose(mixed.rates.sum(axis=0), densities @ rates.sum(axis=1))
    np.testing.assert_allclose(
        (1 / mixed.decay) @ mixed.rates.sum(axis=1), densities @ (rates.sum(axis=2) / decay).sum(axis=1)
    )


def test_the_report_gives_the_effect_of_clipping_and_a_table_avoids_it(tmp_path):
    # The series 1/2 + mu is negative below -1/2; without that part its mean is 1/2, not 2/3.
    notes = run_json("export", FAULTS / "forward_peaked.xs", "-o", tmp_path / "a.h5")["notes"]
    assert any("mean cosine by up to 0.17" in note and "--scatter-format tabular" in note for note in notes)
    run_json("export", FAULTS / "forward_peaked.xs", "-o", tmp_path / "b.h5", "--scatter-format", "tabular")
    with h5py.File(tmp_path / "b.h5") as root:
        assert root["forward_peaked/294K/scatter_data/scatter_matrix"][()].min() >= 0
    moments = read_library(tmp_path / "b.h5").read("forward_peaked").scatter
    np.testing.assert_allclose(moments[:2].ravel(), [0.9, 0.6], rtol=1e-7)


@given(seed=st.integers(0, 99), order=st.integers(1, 7))
def test_tables_keep_the_mean_cosine_of_each_row(seed, order):
    random = np.random.default_rng(seed)
    cosines, p0 = np.append([1, -1], random.uniform(-1, 1, 10)), random.uniform(0.1, 1, 12)
    moments, sources = np.polynomial.legendre.legvander(cosines, order).T * p0, np.arange(12) % 2
    tables = build_tables(moments, sources)
    assert tables.min() >= 0
    grid = np.linspace(-1, 1, 6401)
    values = np.array([np.interp(grid, np.linspace(-1, 1, TABLE_POINT_COUNT), table) for table in tables])
    np.testing.assert_allclose(np.trapezoid(values, grid), p0)
    np.testing.assert_allclose(
        np.bincount(sources, np.trapezoid(values * grid, grid)), np.bincount(sources, moments[1]), atol=1e-5
    )


def test_temperature_labels_are_those_that_openmc_derives_from_kt(tmp_path):
    temperatures = [374.5, 376.5, 750.5, 900.4]
    water = make_random_library().read("water")
    library = Library(6, None, [Entry.from_states("a", [water] * 4, temperatures)])
    with h5py.File(xsarchive.export(library, tmp_path / "a.h5").output) as root:
        derived = {
            f"{np.floor(kt[()] / 8.617333262e-5 + 0.5):.0f}K": label for label, kt in root["a/kTs"].items()
        }
    assert list(derived) == list(derived.values())
    assert "374K" in derived


def test_a_p0_entry_is_padded_for_openmc_and_read_back_as_p0(tmp_path):
    library = make_library(
        a=make_random_library(order=0).read("water"), b=make_random_library(order=3).read("water")
    )
    path = xsarchive.export(library, tmp_path / "a.h5").output
    with h5py.File(path) as root:
        assert root["a"].attrs["order"] == 1
    assert_cross_sections_close(read_library(path).read("a"), library.read("a"))


@pytest.mark.parametrize(("name", "options"), [("a.h5", {"single_spectrum": True}), ("ISOTXS", {})])
def test_one_flux_weighted_spectrum_keeps_k(tmp_path, name, options):
    library = make_library(fuel=make_fuel(6), water=make_random_library().read("water"))
    problem = make_problem(core={"fuel": 1, "water": 3})
    path = xsarchive.export(library, tmp_path / name, problem=problem, **options).output
    assert read_library(path).read("core").chi is not None
    assert xsarchive.solve(path, make_problem(core={"core": 1})).k == pytest.approx(
        xsarchive.solve(library, problem).k, abs=5e-6
    )
    if options:
        with h5py.File(path) as root:
            assert root.attrs["delayed_groups"] == 0
            assert {root["core/294K"][key].shape for key in ("nu-fission", "chi", "fission")} == {(6,)}


def test_the_report_names_the_option_whenever_it_writes_a_matrix(tmp_path):
    for is_matrix in (True, False):
        notes = xsarchive.export(make_library(a=make_fuel(0, is_matrix)), tmp_path / f"{is_matrix}.h5").notes
        assert any("--single-spectrum" in note for note in notes) == is_matrix
    with pytest.raises(InputError, match="needs --problem"):
        xsarchive.export(make_library(a=make_fuel()), tmp_path / "a.h5", single_spectrum=True)


def test_the_temperature_option_replaces_that_of_a_material(tmp_path):
    cold, hot = (make_random_library(seed).read("fuel") for seed in (0, 1))
    problem = make_problem(core={"fuel": 1})
    problem["materials"]["core"]["temperature"] = 296
    library = Library(6, None, [Entry.from_states("fuel", [cold, hot], [296, 900])])
    copy = read_library(
        xsarchive.export(library, tmp_path / "a.npz", problem=problem, temperature=900).output
    )
    assert copy.entries["core"].temperatures == (900,)
    assert_cross_sections_close(copy.read("core"), hot)


def load_isotope_as_armi(path):
    """Return the total, the sum of the partial cross sections, and the P0 scattering that ARMI builds."""
    _, control, _, header, principal, *records = iterate_binary_records(path.read_bytes())
    group_count, *_, block_count, _ = control.read_integers(8)
    header.read_text(48)
    _, has_chi, is_fissile, *flags, _, _, _ = header.read_integers(11)
    block_types, order_counts = header.read_integers(2 * block_count).reshape(2, -1)
    lengths, in_group = header.read_integers(2 * block_count * group_count).reshape(2, block_count, -1)
    table = principal.read_reals(principal.size // 4).reshape(-1, group_count)
    partials = table[2 : 3 + is_fissile].sum(axis=0) + table[3 + 2 * is_fissile + has_chi :].sum(axis=0)
    assert len(table) == 3 + 2 * is_fissile + has_chi + sum(flags)
    blocks = {
        block_type: np.zeros((group_count, group_count)) for block_type in (100, 200, 300, *block_types)
    }
    for index, record in zip(np.flatnonzero(order_counts), records, strict=True):
        for sink in range(group_count):
            sources = sink + in_group[index, sink] - 1 - np.arange(lengths[index, sink])
            blocks[block_types[index]][sources, sink] = record.read_reals(len(sources))
    return (
        table[1],
        partials + (blocks[100] + blocks[200]).sum(axis=1),
        blocks[100] + blocks[200] + 2 * blocks[300],
    )


def assert_armi_balances(directory, data):
    path = xsarchive.export(make_library(a=data), directory / "ISOTXS").output
    total, partials, scatter = load_isotope_as_armi(path)
    np.testing.assert_allclose(partials, total, rtol=3e-6)
    np.testing.assert_allclose(scatter, data.scatter[0], rtol=1e-6, atol=1e-30)


@given(seed=st.integers(0, 99), extras=st.sets(st.sampled_from(["absorption", "n2n", "n_p"])))
def test_isotxs_balances_as_armi_builds_it(tmp_path_factory, seed, extras):
    fuel = make_random_library(seed).read("fuel")
    vectors = {
        "absorption": fuel.total - fuel.scatter[0].sum(axis=1),
        "n2n": 0.1 * fuel.total * np.eye(6)[0],
        "n_p": 0.01 * fuel.total,
    }
    scatter = fuel.scatter * np.reshape([1.8, 1.1, 1, 0.98, 1, 1], (6, 1))
    fuel = replace(fuel, scatter=scatter, extras={name: vectors[name] for name in extras})
    assert_armi_balances(tmp_path_factory.mktemp("armi"), fuel)


def test_a_tallied_library_without_n2n_balances_as_armi_builds_it(tmp_path):
    assert_armi_balances(tmp_path, read_library(get_shared_path("formats/openmc/u235_172g.h5")).read("u235"))


def test_openmc_gets_at_most_eight_families(tmp_path):
    library = make_library(a=make_fuel(6), b=make_fuel(8))
    written = xsarchive.export(library, tmp_path / "mix.h5", composition={"a": 1, "b": 1})
    mixed, parts = read_library(written.output).read("mix"), [library.read(name) for name in "ab"]
    assert len(mixed.extras["decay_rate"]) == 8
    assert any("8 delayed families" in note for note in written.notes)
    np.testing.assert_allclose(mixed.get_fission_matrix(), sum(part.get_fission_matrix() for part in parts))

    def compute_precursor_inventory(data):
        return (data.extras["delayed_nu_fission"].sum(axis=1) / data.extras["decay_rate"]).sum()

    assert compute_precursor_inventory(mixed) == pytest.approx(sum(map(compute_precursor_inventory, parts)))
