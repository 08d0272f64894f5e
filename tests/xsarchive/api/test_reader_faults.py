"""Files that are easy to misread, each with its independently known value."""

import re
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.commands import run_expecting_error, run_json
from helpers.support import FAULT_FIXTURES as FAULTS
from helpers.support import get_shared_path
from tools.support.library_files import (
    CAPTURE,
    NUCLIDE,
    OPENSN,
    build_isotxs_file,
    write_file,
    write_openmc_file,
)
from tools.support.random_library import make_random_library
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.errors import InputError, UntrustedError, XsArchiveError
from xsarchive_formats.readers.merge import read_library


def compute_k_infinity(library):
    data = library.read(next(iter(library.entries)))
    loss = np.diag(data.total) - data.scatter[0].T
    return np.linalg.eigvals(np.linalg.solve(loss, data.get_fission_matrix().T)).real.max()


def make_problem(entry="fuel", radius=None, **material):
    geometry = {"kind": "sphere", "right": "vacuum"} if radius else {"kind": "slab", "right": "reflective"}
    regions = [{"material": "m", "width": radius or 1, "cells": 10}]
    return {
        "materials": {"m": {"composition": {entry: 1}, **material}},
        "geometry": {"left": "reflective", "regions": regions, **geometry},
    }


def copy_with_datasets(directory, name, **datasets):
    """Copy an OpenMC fixture, and set or (for None) delete datasets of its only material."""
    path = shutil.copyfile(FAULTS / name, directory / name)
    with h5py.File(path, "r+") as root:
        state = root[next(iter(root))]["294K"]
        for key, values in datasets.items():
            state.pop(key, None)
            if values is not None:
                state[key] = values
    return path


def format_blocks(**blocks):
    return "".join(f"{name}_BEGIN\n{body}\n{name}_END\n" for name, body in blocks.items())


@pytest.mark.parametrize(
    ("name", "options", "k"),
    [
        ("opensn_export_style.xs", {}, 1.19801),
        ("one_group_no_chi.h5", {}, 1.3),
        ("nan_extra.h5", {}, 1.19801),
        ("unbalanced_scatter.h5", {}, 1.346154),
        ("unbalanced_scatter.h5", {"scatter_normalisation": "stored"}, 1.904715),
        ("no_chi_prompt.h5", {}, 1.235572),
        ("legacy_precursor_keywords.cxs", {}, 1.2),
    ],
)
def test_infinite_medium_has_its_known_k(name, options, k):
    assert compute_k_infinity(read_library(FAULTS / name, **options)) == pytest.approx(k, abs=5e-6)


def test_scatter_normalisation_is_a_command_line_option():
    arguments = ("solve", FAULTS / "unbalanced_scatter.h5", FAULTS / "infinite_fuel.toml")
    assert run_json(*arguments)["k"] == pytest.approx(1.346154, abs=2e-5)
    assert run_json(*arguments, "--scatter-normalisation", "stored")["k"] == pytest.approx(1.904715, abs=2e-5)


@given(seed=st.integers(0, 99))
def test_noisy_rows_are_restored_in_every_moment(tmp_path_factory, seed):
    random = np.random.default_rng(seed)
    scatter, multiplicity = random.uniform(0.1, 1, (3, 3, 2)), random.uniform(1, 2, (3, 3))
    datasets = {
        "total": (scatter[..., 0] / multiplicity).sum(axis=1) + 0.2,
        "absorption": np.full(3, 0.2),
        "scatter": scatter * random.uniform(0.96, 1.04, (3, 1, 1)),
        "scatter_data/multiplicity_matrix": multiplicity.ravel(),
    }
    library = read_library(write_openmc_file(tmp_path_factory.mktemp("noise") / "m.h5", datasets))
    np.testing.assert_allclose(library.read("m").scatter, scatter.transpose(2, 0, 1))
    assert any("--scatter-normalisation stored" in note for note in library.notes)


@pytest.mark.parametrize("bin_count", [1, 2, 3])
def test_a_histogram_of_few_bins_has_moments_up_to_p7(tmp_path, bin_count):
    datasets = {"total": [2], "scatter": np.eye(bin_count)[-1].reshape(1, 1, -1)}
    path = write_openmc_file(tmp_path / "m.h5", datasets, scatter_format="histogram", order=bin_count)
    integrals = [np.polynomial.Legendre.basis(order).integ(lbnd=1 - 2 / bin_count)(1) for order in range(8)]
    np.testing.assert_allclose(
        read_library(path).read("m").scatter.ravel(), np.array(integrals) * bin_count / 2, atol=1e-14
    )


def test_an_extra_with_nan_is_dropped_with_a_note():
    library = read_library(FAULTS / "nan_extra.h5")
    assert "inverse_velocity" not in library.read("m").extras
    assert any("inverse-velocity" in note for note in library.notes)


@pytest.mark.parametrize("name", ["decay-rate", "chi-delayed", "fission", "kappa-fission", "nu-fission"])
def test_nan_in_unused_openmc_data_does_not_change_k(tmp_path, name):
    shape = {"decay-rate": 2, "chi-delayed": (2, 3)}.get(name, 3)
    library = read_library(copy_with_datasets(tmp_path, "no_chi_prompt.h5", **{name: np.full(shape, np.nan)}))
    assert compute_k_infinity(library) == pytest.approx(1.235572, abs=1e-6)


def test_nan_in_unused_data_of_other_formats_is_dropped_with_a_note(tmp_path):
    np.savez(
        tmp_path / "a.npz", names=["a"], total=[[1, 2]], scatter=np.zeros((1, 1, 2, 2)), dpa=[[1, np.nan]]
    )
    write_file(tmp_path / "a.xs", OPENSN + format_blocks(VELOCITY="0 nan"))
    write_file(tmp_path / "ISOTXS", build_isotxs_file([NUCLIDE | {"capture": CAPTURE * [1, np.nan, 1, 1]}]))
    for file_name, extra in {"a.npz": "dpa", "a.xs": "VELOCITY", "ISOTXS": "capture"}.items():
        library = read_library(tmp_path / file_name)
        extras = library.read(next(iter(library.entries))).extras
        assert all(np.isfinite(values).all() for values in extras.values())
        assert any("not kept" in note and extra in note for note in library.notes)


def test_an_invalid_isotope_is_ignored_unless_selected(tmp_path):
    invalid = NUCLIDE | {"name": "invalid", "total": NUCLIDE["total"] * np.nan}
    path = write_file(tmp_path / "ISOTXS", build_isotxs_file([invalid, NUCLIDE]))
    assert list(read_library(path, select=["U 235"]).entries) == ["U 235"]


def test_chi_tech_group_structure_is_read():
    np.testing.assert_allclose(read_library(FAULTS / "chitech_edges.cxs").edges, [2e7, 1e6, 1e-5])


def test_invalid_edges_are_dropped_with_a_note(tmp_path):
    library = read_library(write_file(tmp_path / "a.xs", OPENSN + format_blocks(GROUP_STRUCTURE="1\n2\n3")))
    assert library.edges is None
    assert any("GROUP_STRUCTURE is not kept" in note for note in library.notes)


@pytest.mark.parametrize(
    "suffix",
    [
        format_blocks(NU="0 2.4"),
        format_blocks(CHI="0 1.0", BETA="0 0.0083333", NU_SIGMA_F="0 0.24"),
        format_blocks(SIGMA_T="0 0.8", PRECURSOR_GAMMA="0 1.0") + "NUM_GROUPS 1\n",
        format_blocks(PRODUCTION_MATRIX="G_GPRIME_VAL 0 0 0.24"),
        format_blocks(PRODUCTION_MATRIX="G_GPRIME_VAL 0 0 0.238"),  # prompt only
        "PRODUCTION_MATRIX_BEGIN\nG_GPRIME_VAL 0 0 0.24\n",  # OpenSn's exporter omits the end marker
    ],
)
def test_redundant_blocks_that_agree_are_accepted(tmp_path, suffix):
    text = (FAULTS / "legacy_precursor_keywords.cxs").read_text() + "\n" + suffix
    library = read_library(write_file(tmp_path / "a.cxs", text))
    assert compute_k_infinity(library) == pytest.approx(1.2)
    assert library.read("a").extras["delayed_nu_fission"].sum() == pytest.approx(0.002)


def test_chi_tech_prose_among_transfers_is_ignored_but_a_misspelt_line_is_not(tmp_path):
    text = (FAULTS / "legacy_precursor_keywords.cxs").read_text()
    with_prose = text.replace("M_GPRIME", "Zeroth moment (l=0)\nM_GPRIME")
    assert compute_k_infinity(read_library(write_file(tmp_path / "a.cxs", with_prose))) == pytest.approx(1.2)
    with pytest.raises(InputError, match="M_GPRIME_G_VL"):
        read_library(
            write_file(tmp_path / "a.cxs", text.replace("M_GPRIME", "M_GPRIME_G_VL 0 0 0 0.1\nM_GPRIME"))
        )


@pytest.mark.parametrize("name", ["opensn_export_style.xs", "forward_peaked.xs", "precursors_b.xs"])
def test_a_file_cut_before_its_transfer_block_is_refused(tmp_path, name):
    text = (FAULTS / name).read_text().partition("TRANSFER_MOMENTS_BEGIN")[0]
    with pytest.raises(InputError, match=r"truncated|no spectrum"):
        read_library(write_file(tmp_path / name, text))


@pytest.mark.parametrize("name", ["xs_fuel_g2.xs", "xs_water_g2.xs", "c5g7/XS_UO2.xs"])
def test_a_sample_cut_before_its_transfer_block_is_refused(tmp_path, name):
    text = get_shared_path(f"formats/opensn/{name}").read_text().partition("TRANSFER_MOMENTS_BEGIN")[0]
    with pytest.raises(InputError, match="truncated"):
        read_library(write_file(tmp_path / "a.xs", text))


@pytest.mark.parametrize(
    "name", ["library.h5", "lossless.djx", "bounded.djx", "a.h5", "a.npz", "fuel.xs", "ISOTXS"]
)
def test_missing_thermal_groups_stop_only_the_solves_that_need_them(tmp_path, name):
    original, path = FAULTS / "no_thermal_groups.h5", tmp_path / name
    if name == "library.h5":
        path = original
    elif path.suffix == ".djx":
        xsarchive.convert(original, path, model=path.stem)
    else:
        xsarchive.export(original, path)
    assert any("thermal groups" in note for note in read_library(path).notes)
    message = run_expecting_error("solve", path, FAULTS / "infinite_fuel.toml", status=3)
    assert "lacks thermal groups (the groups stop at 10 eV)" in message
    assert xsarchive.solve(path, make_problem(radius=1)).trusted


def test_an_untrusted_result_is_returned_on_request():
    result = xsarchive.solve(FAULTS / "no_thermal_groups.h5", make_problem(), allow_untrusted=True)
    assert result.k == pytest.approx(0.0688, abs=1e-4)
    assert not result.trusted
    worth = 0.002 / 0.05 + 0.048 / 0.05 * 0.012 / 0.01 - 0.0688
    assert f"{1e5 * worth:,.0f}"[:-2] in result.doubts[0]


def test_missing_thermal_groups_stop_a_fixed_source_solve():
    data = replace(read_library(FAULTS / "no_thermal_groups.h5").read("fuel"), nu_fission=None, chi=None)
    library = Library(2, None, [Entry.from_states("fuel", [data])])
    with pytest.raises(UntrustedError, match="pcm in the flux"):
        xsarchive.solve(library, make_problem(source=[1, 0]))


def test_a_row_far_above_its_balance_is_refused_unless_kept_as_stored(tmp_path):
    path = copy_with_datasets(tmp_path, "one_group_no_chi.h5", **{"scatter_data/scatter_matrix": [0.33]})
    with pytest.raises(UntrustedError, match="--scatter-normalisation stored"):
        xsarchive.solve(path, make_problem())
    stored = read_library(path, scatter_normalisation="stored")
    assert xsarchive.solve(stored, make_problem()).k == pytest.approx(0.13 / 0.07)


def test_absorption_that_excludes_fission_is_not_an_imbalance(tmp_path):
    text = (FAULTS / "legacy_precursor_keywords.cxs").read_text() + "\n" + format_blocks(SIGMA_A="0 0.1")
    assert xsarchive.solve(write_file(tmp_path / "fuel.xs", text), make_problem()).k == pytest.approx(1.2)


def test_an_absorption_edit_that_does_not_balance_causes_no_refusal():
    water = make_random_library().read("water")
    library = Library(
        6,
        None,
        [
            Entry.from_states(
                "fuel", [replace(water, total=2 * water.total, extras={"absorption": np.zeros(6)})]
            )
        ],
    )
    assert xsarchive.solve(library, make_problem(source=1)).trusted


def test_an_isotxs_file_that_lacks_transfers_is_refused(tmp_path):
    path = write_file(
        tmp_path / "ISOTXS",
        build_isotxs_file([NUCLIDE | {"blocks": {100: 0.5 * NUCLIDE["blocks"][100][:1]}}]),
    )
    with pytest.raises(UntrustedError, match="miss their balance"):
        xsarchive.solve(path, make_problem("U 235"))


def test_an_invalid_spectrum_is_an_error_only_if_fission_needs_it(tmp_path):
    text = (FAULTS / "opensn_export_style.xs").read_text() + format_blocks(CHI="0 nan")
    assert compute_k_infinity(read_library(write_file(tmp_path / "a.xs", text))) == pytest.approx(
        1.19801, abs=5e-6
    )
    with pytest.raises(InputError, match=r"in CHI.*not finite"):
        read_library(write_file(tmp_path / "b.xs", text.replace("PRODUCTION_MATRIX", "UNUSED")))


def test_a_file_with_prompt_neutrons_only_is_solved_only_on_request(tmp_path):
    text = re.sub("(NU|CHI)_(BEGIN|END)", r"\1_PROMPT_\2", (FAULTS / "forward_peaked.xs").read_text())
    path = write_file(tmp_path / "fuel.xs", text)
    with pytest.raises(XsArchiveError, match="delayed"):
        xsarchive.solve(path, make_problem())
    accepted = read_library(path, accept_defects=["no-delayed-neutrons"])
    assert xsarchive.solve(accepted, make_problem()).k == pytest.approx(1.5)
