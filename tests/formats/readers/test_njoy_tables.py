"""GENDF and MATXS: self-shielding tables, completion of missing data, and tapes written by NJOY 2016.78."""

import gzip
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.support import NJOY_FIXTURES, get_shared_path
from tools.support import library_files as files
from tools.support.library_files import (
    CAPTURE,
    CHI,
    ELASTIC,
    FISSION,
    FREE_GAS,
    MATRICES,
    PROMPT,
    SCATTER,
    SECTIONS,
    TOTAL,
    VECTORS,
    build_gendf_tape,
    build_matxs_file,
)
from xsarchive_formats.data.record import INFINITE_DILUTION_DEFECT, NO_DELAYED_NEUTRONS, NO_THERMAL_SCATTERING
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library

PROMPT_NU = PROMPT.sum(axis=1) / FISSION


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("njoy") / "tape"
    return lambda text, **options: read_library(files.write_file(path, text), **options)


def build_tape(changes=None, excluded=(), **layout):
    sections = {key: data for key, data in (SECTIONS | (changes or {})).items() if key not in excluded}
    return build_gendf_tape([(9228, 92235, 300, sections)], **layout)


def read_only_entry(library, state=0):
    (name,) = library.entries
    return library.read(name, state)


@pytest.mark.parametrize("suffix", ["gendf", "matxs"])
def test_bound_moderator_is_read_with_its_elastic_component(suffix):
    data = read_only_entry(read_library(NJOY_FIXTURES / f"graphite_69g.{suffix}.gz"))
    # These are sums of MF3 vectors. The reader uses the row sums of the matrices, which conserves absorption.
    assert data.total[[50, 60, 68]] == pytest.approx([4.68036, 4.94939, 1.68938], rel=4e-5)


def test_production_sections_do_not_replace_reactions():
    gendf, matxs = (
        read_only_entry(read_library(NJOY_FIXTURES / f"al27_with_production.{suffix}.gz"))
        for suffix in ("gendf", "matxs")
    )
    np.testing.assert_allclose(gendf.total, matxs.total, rtol=1e-5)
    np.testing.assert_allclose(gendf.scatter, matxs.scatter, rtol=1e-5, atol=1e-6)
    assert gendf.extras.keys() == matxs.extras.keys()
    # MATXSR adds each production section to the vector of its reaction, which doubles that vector.
    np.testing.assert_allclose(2 * gendf.extras["n2n"], matxs.extras["n2n"], rtol=1e-5)


def test_weight_ratio_in_a_section_head_is_not_a_product(read_text):
    text = build_tape().replace(" 9.223500+4 0.000000+0", " 9.223500+4 2.326500+2")
    assert text != build_tape()
    np.testing.assert_array_equal(read_text(text).read("U235").total, TOTAL)


def test_isomer_keeps_its_mark():
    assert list(read_library(NJOY_FIXTURES / "co58m_30g.gendf.gz").entries) == ["Co58_m1"]


@pytest.mark.parametrize(
    ("mat", "za", "expected"),
    [
        (2722, 27058, "Co58"),
        (9547, 95242, "Am242_m1"),
        (6153, 61148, "Pm148_m1"),
        (7230, 72175, "Hf175_m2"),
        (1323, 13026, "Al26_m1"),
        (9914, 99254, "Es254"),
        (9915, 99254, "Es254_m1"),
        (2600, 26000, "Fe0"),
        (1156, 11023, "Na23"),  # ENDF/B-IV numbers carry no state
        (1395, 92235, "U235"),
    ],
)
def test_isomeric_state_follows_from_the_mat_number(read_text, mat, za, expected):
    assert list(read_text(build_gendf_tape([(mat, za, 300, SECTIONS)])).entries) == [expected]


def test_mt101_includes_its_parts():
    assert read_library(NJOY_FIXTURES / "mt101.gendf.gz").read("B10").extras["absorption"] == [2.0]


def test_summed_absorption_follows_its_shielded_parts(read_text):
    text = build_tape({(3, 101): 2 * CAPTURE, (3, 102): [CAPTURE, CAPTURE / 2]}, sigma_zeros=(1e10, 50))
    absorption = read_text(text).read("U235").shielding.extras["absorption"]
    np.testing.assert_array_equal(absorption, [FISSION + 2 * CAPTURE, FISSION + 1.5 * CAPTURE])


def test_absorption_includes_levels_without_their_sum(read_text):
    for text in (
        build_tape({(3, 800): CAPTURE, (3, 801): CAPTURE}),
        build_matxs_file([("nscat", 300, 1e10, VECTORS | {"a00": CAPTURE, "a01": CAPTURE}, MATRICES)]),
        build_matxs_file([("nscat", 300, 1e10, VECTORS | {"nabs": 3 * CAPTURE}, MATRICES)]),
    ):
        np.testing.assert_array_equal(
            read_only_entry(read_text(text)).extras["absorption"], FISSION + 3 * CAPTURE
        )


@given(st.lists(st.sampled_from([0.125, 0.25, 0.5, 1, 2]), min_size=12, max_size=12))
def test_fission_rows_follow_the_cross_section_of_every_state(read_text, values):
    ratios = np.vstack([np.ones(4), np.reshape(values, (3, 4))]).reshape(
        2, 2, 4
    )  # [temperature, column, group]
    gendf = build_gendf_tape(
        [
            (9228, 92235, 300, SECTIONS | {(3, 18): ratios[0] * FISSION, (3, 455): files.NU_DELAYED}),
            (9228, 92235, 900, {(3, 18): ratios[1] * FISSION}),
        ],
        sigma_zeros=(1e10, 50),
    )
    differences = [
        ("nscat", temperature, sigma_zero, {"nftot": (ratios[state, column] - 1) * FISSION}, {})
        for state, temperature in enumerate((300, 900))
        for column, sigma_zero in enumerate((1e10, 50))
    ]
    first = ("nscat", 300, 1e10, VECTORS | {"nudel": files.NU_DELAYED}, MATRICES)
    for text in (gendf, build_matxs_file([first, *differences[1:]])):
        library = read_text(text)
        base = read_only_entry(library).get_fission_matrix()
        np.testing.assert_allclose(base.sum(axis=1), (PROMPT_NU + files.NU_DELAYED) * FISSION)
        for state, column in np.ndindex(2, 2):
            data = read_only_entry(library, state).select_column(column)
            np.testing.assert_allclose(data.get_fission_matrix(), ratios[state, column, :, None] * base)


def test_constant_block_that_matxsr_corrupts_is_rebuilt(read_text):
    def build_file(vectors):
        corrupt = {"nftot": (files.FAST_FISSION, [1, 1, 1], CHI / 100)}
        later = (
            "nscat",
            300,
            50,
            {"nftot": -FISSION / 2},
            {"nftot": (-files.FAST_FISSION / 2, [1, 1, 1], CHI / 100)},
        )
        return build_matxs_file([("nscat", 300, 1e10, vectors, MATRICES | corrupt), later])

    data = read_text(build_file(VECTORS | {"nupmt": PROMPT_NU})).read("nuc")
    expected = np.outer(PROMPT.sum(axis=1), PROMPT[0] / PROMPT[0].sum())
    np.testing.assert_allclose(data.get_fission_matrix(), expected)
    np.testing.assert_allclose(data.select_column(1).get_fission_matrix(), expected / 2)
    with pytest.raises(InputError, match="constant spectrum of MT18"):
        read_text(build_file(VECTORS))


def test_fission_row_of_a_real_tape_at_a_later_temperature():
    library = read_library(get_shared_path("formats/gendf/pu238_69g_thermal.gendf"), sigma_zero=10)
    assert library.read("Pu238", 2).get_production()[37] == pytest.approx(0.1973, abs=5e-5)


def test_unshielded_elastic_matrix_follows_its_cross_section(read_text):
    elastic = ELASTIC[0].sum(axis=1)
    text = build_tape({(3, 2): [elastic, elastic / 2]}, sigma_zeros=(1e10, 50))
    np.testing.assert_array_equal(
        read_text(text).read("U235").select_column(1).scatter, SCATTER - ELASTIC / 2
    )


def test_table_holds_every_column_and_flux_moment():
    path = NJOY_FIXTURES / "fe56_30g_2sig0.gendf.gz"
    library = read_library(path)
    assert library.entries["Fe56"].sigma_zeros == (1e10, 1)
    data = pickle.loads(pickle.dumps(library.get_entry("Fe56"))).read(0)
    # The 15th LIST record of MF3 MT1: four fluxes, then the totals by sigma-zero and flux moment.
    lines = [
        line for line in gzip.decompress(path.read_bytes()).decode().splitlines() if line[70:75] == " 3  1"
    ]
    text = "".join(line[:66] for line in lines[1 + 3 * 14 + 1 :][:2])
    expected = [
        float(text[start : start + 9] + "e" + text[start + 9 : start + 11]) for start in (44, 55, 66, 77)
    ]
    assert data.shielding.total[:, :, 15].ravel().tolist() == expected
    selected = read_library(path, sigma_zero=1)
    assert selected.entries["Fe56"].sigma_zeros == (1,)
    np.testing.assert_array_equal(selected.read("Fe56").shielding.total, data.shielding.total[1:])
    np.testing.assert_allclose(selected.read("Fe56").scatter, data.select_column(1).scatter, atol=1e-14)
    dilute = read_library(path, sigma_zero=1e10).entries["Fe56"]
    assert not dilute.sigma_zeros
    assert dilute.record.has_defect(INFINITE_DILUTION_DEFECT)


def test_matxs_totals_of_each_flux_moment_take_the_thermal_shift(read_text):
    text = build_matxs_file(
        [
            ("nscat", 300, 1e10, VECTORS | {"ntot1": TOTAL}, MATRICES),
            ("nscat", 300, 10, {"ntot0": -np.ones(4), "ntot1": -2 * np.ones(4)}, {}),
            ("ntherm", 300, 1e10, {}, {"free": FREE_GAS}),
        ]
    )
    expected = TOTAL + np.array([0, 0, 0.25, 0.5]) - np.reshape([0, 0, 1, 2], (2, 2, 1))
    np.testing.assert_array_equal(read_text(text).read("nuc").shielding.total, expected)


@pytest.mark.parametrize("prompt", [{}, {(3, 456): PROMPT_NU}])
def test_total_nu_supplies_the_delayed_neutrons(read_text, prompt):
    text = build_tape({(3, 452): PROMPT_NU + files.NU_DELAYED, (5, 455): files.DELAYED_SPECTRA, **prompt})
    library = read_text(text)
    delayed = np.outer(files.NU_DELAYED * FISSION, files.DELAYED_SPECTRA.sum(axis=0))
    np.testing.assert_allclose(library.read("U235").get_fission_matrix(), PROMPT + delayed)
    assert not library.entries["U235"].record.has_defect(NO_DELAYED_NEUTRONS)


def test_matrix_of_total_nu_gets_no_delayed_neutrons(read_text):
    library = read_text(build_tape({(3, 452): PROMPT_NU}))
    np.testing.assert_array_equal(library.read("U235").get_fission_matrix(), PROMPT)
    assert not library.entries["U235"].record.has_defect(NO_DELAYED_NEUTRONS)


def test_real_tape_without_delayed_nu_keeps_its_production(read_text):
    path = get_shared_path("formats/gendf/derived/u235_361g.gendf.gz")
    lines = gzip.decompress(path.read_bytes()).decode().splitlines(keepends=True)
    library = read_text("".join(line for line in lines if line[72:75] not in ("455", "456")))
    expected = read_library(path).read("U235").get_production()
    np.testing.assert_allclose(library.read("U235").get_production(), expected, rtol=5e-4)


def test_fission_without_a_matrix_has_its_own_delayed_spectrum(read_text):
    changes = {
        (3, 456): PROMPT_NU,
        (3, 455): files.NU_DELAYED,
        (5, 18): CHI[None],
        (5, 455): files.DELAYED_SPECTRA,
    }
    expected = np.outer(PROMPT_NU, CHI) + np.outer(files.NU_DELAYED, files.DELAYED_SPECTRA.sum(axis=0))
    data = read_text(build_tape(changes, [(6, 18)])).read("U235")
    np.testing.assert_allclose(data.get_fission_matrix(), FISSION[:, None] * expected)


def test_missing_physics_is_recorded_as_defects(read_text):
    record = read_text(build_tape()).entries["U235"].record
    assert record.has_defect(NO_DELAYED_NEUTRONS)
    assert record.has_defect(NO_THERMAL_SCATTERING)
    assert (
        not read_text(build_tape(), thermal="none").entries["U235"].record.has_defect(NO_THERMAL_SCATTERING)
    )


def test_temperature_without_the_thermal_set_is_dropped(read_text):
    blocks = [(300, SECTIONS | {(6, 221): FREE_GAS[None]}), (900, SECTIONS)]
    library = read_text(build_gendf_tape([(9228, 92235, *block) for block in blocks]))
    assert library.entries["U235"].temperatures == (300,)
    assert any("900 K, which lacks the thermal set" in note for note in library.notes)


def test_invalid_data_that_no_solve_uses_is_dropped(read_text):
    heating = np.array([1, 1, 77, 1.0])
    for text in (
        build_tape({(3, 301): heating}).replace(" 7.700000+1", "NaN".rjust(11)),
        build_matxs_file([("nscat", 300, 1e10, VECTORS | {"heat": heating * np.nan}, MATRICES)]),
    ):
        library = read_text(text)
        assert "heating" not in read_only_entry(library).extras
        assert any("not kept" in note and ("MT301" in note or "heat" in note) for note in library.notes)


def test_repeated_section_is_accepted_only_if_it_agrees(read_text):
    lines = build_tape().splitlines(keepends=True)
    first = next(index for index, line in enumerate(lines) if line[70:75] == " 3102")
    section = "".join(lines[first : first + 10])
    head, tail = "".join(lines[:first]), "".join(lines[first:])
    np.testing.assert_array_equal(read_text(head + section + tail).read("U235").extras["capture"], CAPTURE)
    with pytest.raises(InputError, match="MT102 at 300 K is given twice and differs"):
        read_text(head + section.replace("2.500000-1", "3.500000-1") + tail)
