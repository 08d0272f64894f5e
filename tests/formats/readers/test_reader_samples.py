"""Files from other projects, compared with the values that those projects' readers return."""

import json
import shutil

import h5py
import numpy as np
import pytest

from helpers.support import SHARED, get_shared_path
from tools.support.library_files import assert_cross_sections_close, write_file
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_libraries, read_library

EXPECTED = SHARED / "formats" / "expected.json"
FILES = json.loads(EXPECTED.read_text())["files"] if EXPECTED.exists() else {}
ANGLE_DEPENDENT_FILE = "openmc/slab_angle_histogram_1g.h5"
FILE_WITHOUT_MATRICES = "gendf/pu241_30g_delayed_chi.gendf"


def parametrize_samples(directory, excluded=()):
    names = [name for name in FILES if name.startswith(directory) and name not in excluded]
    return pytest.mark.parametrize("name", names or [directory])


def read_sample(name, **options):
    library = read_library(get_shared_path(f"formats/{name}"), scatter_normalisation="stored", **options)
    expected = FILES[name]
    assert library.groups == np.ravel(expected["groups"])[0]
    assert library.origins[0]["sha256"] == expected["sha256"]
    if "energy_top_eV" in expected:
        assert library.edges[[0, -1]] == pytest.approx(
            [expected["energy_top_eV"], expected["energy_bottom_eV"]]
        )
    return library, expected


def compute_k_infinity(data, fission, total):
    nonzero_groups = np.ix_(total != 0, total != 0)
    return abs(
        np.linalg.eigvals(
            np.linalg.solve((np.diag(total) - data.scatter[0].T)[nonzero_groups], fission.T[nonzero_groups])
        )
    ).max()


def compute_prompt_matrix(data):
    delayed = data.extras.get("delayed_nu_fission")
    return data.get_fission_matrix() - (0 if delayed is None else delayed.T @ data.extras["chi_delayed"])


def assert_matches_reference(data, expected, tolerance=1e-8, fission=None, total=None):
    total = data.total if total is None else total
    fission = data.get_fission_matrix() if fission is None else fission

    def assert_close(actual, reference):
        assert actual == pytest.approx(reference, rel=tolerance, abs=1e-300)

    assert_close([total[int(group) - 1] for group in expected["total"]], list(expected["total"].values()))
    assert_close(total.sum(), expected["total_sum"])
    assert_close(data.scatter[0].sum(), expected["p0_sum"])
    assert np.count_nonzero(data.scatter[0]) == expected["p0_nonzero"]
    if "higher_moment_sums" in expected:
        assert_close(data.scatter[1:].sum(axis=(1, 2)), expected["higher_moment_sums"])
    for element in expected["elements"]:
        source, sink = element["from_group"] - 1, element["to_group"] - 1
        assert_close(data.scatter[0, [source, sink], [sink, source]], [element["p0"], element["p0_reverse"]])
        if "p1" in element:
            assert_close(data.scatter[1, source, sink], element["p1"])
    assert (fission is not None) == ("nu_fission_sum" in expected)
    if fission is not None:
        assert_close(fission.sum(), expected["nu_fission_sum"])
    if "k_inf" in expected:
        assert_close(compute_k_infinity(data, fission, total), expected["k_inf"])


def assert_matches_openmc(library, materials):
    for name, material in materials.items():
        info = library.entries[name]
        assert info.temperatures == pytest.approx(material["temperatures_K"])
        assert info.fissile == material["fissionable"]
        for state, temperature in enumerate(info.temperatures):
            data, expected = library.read(name, state), dict(material["at"][f"{round(temperature)}K"])
            if "k_inf_prompt_plus_delayed_spectra" in expected:
                # The default reference values are for the file's separate tally of all fission neutrons.
                expected["k_inf"] = expected["k_inf_prompt_plus_delayed_spectra"]
                expected["nu_fission_sum"] = sum(
                    data.extras[f"{component}_nu_fission"].sum() for component in ("prompt", "delayed")
                )
            assert_matches_reference(data, expected, 1e-8 if name != "uo2_ang" else 1e-6)


@parametrize_samples("openmc", excluded=[ANGLE_DEPENDENT_FILE])
def test_openmc_samples_match_reference(name):
    library, expected = read_sample(name)
    assert list(library.entries) == expected["material_names"]
    assert_matches_openmc(library, expected["materials"])


def test_openmc_isotropic_sets_are_read_from_a_file_that_has_angle_dependent_ones():
    path = get_shared_path(f"formats/{ANGLE_DEPENDENT_FILE}")
    materials = {
        name: material
        for name, material in FILES[ANGLE_DEPENDENT_FILE]["materials"].items()
        if material["representation"] == "isotropic"
    }
    library, _ = read_sample(ANGLE_DEPENDENT_FILE, select=list(materials))
    assert_matches_openmc(library, materials)
    # The file has the same tallies as moments and as a histogram.
    moments, histogram = (library.read(name).scatter[:3, 0, 0] for name in ("lwtr_iso", "lwtr_iso_mu"))
    assert histogram == pytest.approx(moments, rel=0.03)
    with pytest.raises(InputError, match=r"clad_ang.*--average-angles"):
        read_library(path)


def test_openmc_angle_dependent_sets_match_in_their_first_bin(tmp_path):
    path = shutil.copyfile(get_shared_path(f"formats/{ANGLE_DEPENDENT_FILE}"), tmp_path / "first.h5")
    materials = {
        name: material
        for name, material in FILES[ANGLE_DEPENDENT_FILE]["materials"].items()
        if material["representation"] == "angle"
    }
    with h5py.File(path, "r+") as root:
        for name in materials:
            state = root[name]["294K"]
            for dataset in [*state.values(), *state["scatter_data"].values()]:
                if isinstance(dataset, h5py.Dataset):
                    dataset[...] = np.resize(dataset[()].reshape(32, -1)[0], dataset.shape)
    assert_matches_openmc(read_library(path, average_angles=True, scatter_normalisation="stored"), materials)


@parametrize_samples("opensn")
def test_opensn_samples_match_reference(name):
    library, expected = read_sample(name)
    (entry,) = library.entries.values()
    data = library.read(entry.name)
    assert entry.order == expected["legendre_order"]
    assert len(data.extras.get("decay_rate", ())) == expected["delayed_groups"]
    assert_matches_reference(data, expected)
    if "k_inf_prompt_only" in expected:
        assert compute_k_infinity(data, compute_prompt_matrix(data), data.total) == pytest.approx(
            expected["k_inf_prompt_only"]
        )


@parametrize_samples("isotxs")
def test_isotxs_samples_match_reference(name):
    library, expected = read_sample(name)
    assert list(library.entries) == expected["material_names"]
    assert not any("miss the total" in note for note in library.notes)
    for entry, material in expected["materials"].items():
        assert library.entries[entry].order == expected["legendre_order"]
        assert sum(library.entries[entry].temperatures) == pytest.approx(material["temperature_K"])
        assert_matches_reference(library.read(entry), material, 1e-6)


@parametrize_samples("gendf", excluded=[FILE_WITHOUT_MATRICES])
def test_gendf_samples_match_reference(name):
    library, expected = read_sample(name, thermal="none")
    (entry,) = library.entries.values()
    assert entry.temperatures == tuple(block["temperature_K"] for block in expected["blocks"])
    shielded, _ = read_sample(name, thermal="none", sigma_zero=expected["blocks"][0]["sigma_zero"][-1])
    by_default, _ = read_sample(name)
    for state, block in enumerate(expected["blocks"]):
        data = library.read(entry.name, state)
        assert entry.order == block["legendre_order"]
        # The reference repeats the fission matrix of the first temperature. The reader scales its rows.
        fission = compute_prompt_matrix(library.read(entry.name))
        assert_matches_reference(data, block["infinite_dilution"], fission=fission)
        if "last_sigma_zero" in block:
            for column in (shielded.read(entry.name, state), data.select_column(-1)):
                assert_matches_reference(
                    column, block["last_sigma_zero"], fission=shielded.read(entry.name).get_fission_matrix()
                )
        if "delayed" in block:
            family_rates = data.extras["delayed_nu_fission"][:, -1]
            assert data.extras["decay_rate"] == pytest.approx(block["delayed"]["decay_constants"])
            assert family_rates / family_rates.sum() == pytest.approx(
                block["delayed"]["family_sums"], rel=1e-6
            )
        if "infinite_dilution_with_mt221" in block:
            # The reference uses the tape's total. The reader shifts it to preserve absorption.
            thermal = by_default.read(entry.name, state)
            shift = (thermal.scatter[0] - data.scatter[0]).sum(axis=1)
            assert_matches_reference(
                thermal, block["infinite_dilution_with_mt221"], fission=fission, total=thermal.total - shift
            )


@parametrize_samples("matxs")
def test_matxs_samples_match_reference(name):
    library, expected = read_sample(name)
    (entry,) = library.entries.values()
    data = library.read(entry.name)
    assert [entry.name, entry.order] == [*expected["material_names"], expected["legendre_order"]]
    assert_matches_reference(
        data, expected["first_submaterial"], fission=compute_prompt_matrix(data) if entry.fissile else None
    )


def test_matxs_and_gendf_of_one_nuclide_agree_including_delayed_neutrons():
    library = read_libraries(
        map(
            get_shared_path,
            ["formats/gendf/derived/u235_361g.gendf.gz", "formats/matxs/derived/u235_361g.matxs"],
        )
    )
    assert_cross_sections_close(
        library.read("U235"), library.read("u235"), 2e-5, atol=1e-8
    )  # six digits, and moments that cancel


def test_both_isotxs_orderings_are_equal_with_no_option():
    first, second = (
        read_sample(f"isotxs/derived/njoy_pu238_ifopt{n}.isotxs")[0].read("pu238") for n in (1, 2)
    )
    assert_cross_sections_close(first, second, 0, atol=1e-10)  # NJOY leaves smaller values out of one of them


def test_low_energy_fission_is_present():
    data = read_sample("gendf/pu238_50g_3temps_7sig0.gendf")[0].read("Pu238")
    assert data.get_production()[-1] / data.extras["fission"][-1] == pytest.approx(2.75, abs=0.005)


def test_tape_without_matrices_is_rejected():
    with pytest.raises(InputError, match=r"Pu241: it has no scattering matrices \(MF6\)"):
        read_sample(FILE_WITHOUT_MATRICES)


def test_nan_field_error_names_the_reaction_and_group(tmp_path):
    lines = (
        get_shared_path("formats/gendf/pu238_50g_3temps_7sig0.gendf").read_text().splitlines(keepends=True)
    )
    line = next(number for number, line in enumerate(lines) if line[70:75] == " 3102") + 6
    lines[line] = lines[line][:11] + "NaN".rjust(11) + lines[line][22:]
    with pytest.raises(InputError, match="MF3 MT102 at 300 K: a field reads 'NaN' in group 2 of the tape"):
        read_library(write_file(tmp_path / "tape", "".join(lines)))


def test_corrupt_constant_spectrum_is_rejected(tmp_path):
    text = get_shared_path("formats/matxs/derived/u235_361g.matxs").read_text()
    with pytest.raises(InputError, match=r"constant spectrum of MT19 sums to 1\.24"):
        read_library(
            write_file(
                tmp_path / "matxs", text.replace("10d          2.41848E-05", "10d          2.41848E-01")
            )
        )


def test_unsupported_format_error_names_the_code():
    with pytest.raises(InputError, match="MC/DC"):
        read_sample("mcdc/c5g7_td.h5")
