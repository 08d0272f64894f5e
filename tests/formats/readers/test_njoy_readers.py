"""GENDF and MATXS, on a synthetic nuclide."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tools.support import library_files as files
from tools.support.library_files import (
    CAPTURE,
    CHI,
    ELASTIC,
    FISSION,
    FREE_GAS,
    MATRICES,
    N2N,
    PROMPT,
    SCATTER,
    SECTIONS,
    TOTAL,
    VECTORS,
    build_gendf_tape,
    build_matxs_file,
)
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.fortran import parse_fields
from xsarchive_formats.readers.merge import read_library

DELAYED = np.outer(files.NU_DELAYED * FISSION, files.DELAYED_SPECTRA.sum(axis=0))
BRAGG = np.diag([0, 0, 0.5, 0.25])[None]


@pytest.fixture
def read_tape(tmp_path):
    return lambda text, **options: read_library(files.write_file(tmp_path / "tape", text), **options)


def build_tape(changes=None, excluded=(), **layout):
    sections = {key: data for key, data in (SECTIONS | (changes or {})).items() if key not in excluded}
    return build_gendf_tape([(9228, 92235, 300, sections)], **layout)


def build_thermal_scatter(thermal):
    scatter = SCATTER.copy()
    scatter[:, 2:] = 0
    scatter[0] += thermal[0]
    return scatter


@given(st.lists(st.floats(-1e30, 1e30).filter(lambda value: value == 0 or abs(value) > 1e-30), min_size=1))
def test_endf_fields_match_python_float(values):
    fields = [files.format_endf_number(value) for value in values]
    python_literals = [field[:2] + field[2:].replace("-", "e-").replace("+", "e+") for field in fields]
    assert parse_fields("".join(fields).encode(), 11).tolist() == [float(text) for text in python_literals]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1))
def test_e_format_fields_match_python_float(values):
    fields = [f"{value:12.5E}" for value in values]
    assert parse_fields("".join(fields).encode(), 12).tolist() == list(map(float, fields))
    wide_fields = "".join(f" {value:+.16E}" for value in values).encode()
    assert parse_fields(wide_fields, 24).astype(np.float32).tolist() == values


def test_irregular_fortran_fields():
    fields = ["", "12", "-1.5D+02", "1.00000+ 2", "1.5e-3", "NaN", "1_000", "1 2", "***********", "1.0+999"]
    values = parse_fields("".join(field.rjust(11) for field in fields).encode(), 11)
    np.testing.assert_array_equal(values, [0, 12, -150, 100, 1.5e-3, *[np.nan] * 5])


@pytest.mark.parametrize("transform", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize(
    "text",
    [
        build_tape({(3, 455): files.NU_DELAYED, (5, 455): files.DELAYED_SPECTRA}),
        build_matxs_file(
            [
                (
                    "nscat",
                    300,
                    1e10,
                    VECTORS | {"nudel": files.NU_DELAYED, "chid": files.DELAYED_SPECTRA.sum(0)},
                    MATRICES,
                )
            ]
        ),
    ],
    ids=["gendf", "matxs"],
)
def test_reactions_are_summed_in_descending_energy_order(read_tape, text, transform):
    library = read_tape(transform(text))
    (name,) = library.entries
    data = library.read(name)
    np.testing.assert_array_equal(library.edges, files.EDGES)
    np.testing.assert_array_equal(data.total, TOTAL)
    np.testing.assert_array_equal(data.scatter, SCATTER)
    np.testing.assert_allclose(data.get_fission_matrix(), PROMPT + DELAYED)
    np.testing.assert_array_equal(data.extras["absorption"], CAPTURE + FISSION)
    assert any("infinite dilution" in note for note in library.notes)
    assert any("microscopic" in note for note in library.notes)


def test_redundant_reactions_are_not_double_counted(read_tape):
    half = PROMPT[None, None] / 2
    levels = {(6, 4): N2N[None], (6, 51): N2N[None] / 2, (6, 91): N2N[None] / 2, (6, 19): half, (6, 20): half}
    for excluded in ([(6, 16)], [(6, 16), (6, 18)]):
        data = read_tape(build_tape(levels, excluded)).read("U235")
        np.testing.assert_array_equal(data.scatter, SCATTER)
        np.testing.assert_array_equal(data.get_fission_matrix(), PROMPT)


def test_fission_from_nu_and_a_spectrum(read_tape):
    data = read_tape(build_tape({(3, 452): np.full(4, 2.5), (5, 18): CHI[None]}, excluded=[(6, 18)])).read(
        "U235"
    )
    np.testing.assert_array_equal(data.get_fission_matrix(), np.outer(2.5 * FISSION, CHI))


def test_missing_data_are_reported(read_tape):
    notes = " ".join(read_tape(build_tape({(3, 17): [0.1, 0, 0, 0], (13, 102): CAPTURE})).notes)
    assert all(
        text in notes
        for text in ("MT17", "neither a delayed nor a total nu", "MF13", "nothing scatters upwards")
    )


def test_sigma_zero_is_selected_and_never_interpolated(read_tape):
    shielded = SECTIONS | {(3, 1): [TOTAL, TOTAL - 1], (6, 2): np.array([ELASTIC, ELASTIC / 2])}
    text = build_gendf_tape(
        [(9228, 92235, 300, shielded), (9237, 92238, 300, shielded)], sigma_zeros=(1e10, 50)
    )
    assert read_tape(text).read("U235").total[0] == TOTAL[0]
    np.testing.assert_array_equal(read_tape(text, sigma_zero=50).read("U235").scatter, SCATTER - ELASTIC / 2)
    by_name = read_tape(text, sigma_zero={"U238": 50})
    assert [by_name.read(name).total[0] for name in by_name.entries] == [TOTAL[0], TOTAL[0] - 1]
    assert any(note.startswith("U238: sigma-zero is 50 barns") for note in by_name.notes)
    for requested, message in [(100, r"one of 1e\+10, 50"), ({"Pu239": 50}, "no entry named 'Pu239'")]:
        with pytest.raises(InputError, match=message):
            read_tape(text, sigma_zero=requested)
    with pytest.raises(InputError, match="no entry has a sigma-zero of 50"):
        read_tape(build_tape(), sigma_zero=50)


def test_unshielded_inelastic_matrix_of_a_selected_column_is_reported(read_tape):
    level = np.array([0.5, 0, 0, 0])
    text = build_tape({(3, 51): [level, level / 2], (6, 51): N2N[None]}, sigma_zeros=(1e10, 50))
    assert any("MT51 is self-shielded but" in note for note in read_tape(text, sigma_zero=50).notes)
    assert not any("MT51" in note for note in read_tape(text).notes)


def test_later_temperatures_inherit_and_a_repeated_one_starts_a_new_entry(read_tape):
    second_state = {(3, 1): TOTAL + 1, (6, 2): 2 * ELASTIC[None]}
    library = read_tape(
        build_gendf_tape(
            [(9228, 92235, *block) for block in [(900, SECTIONS), (300, second_state), (900, SECTIONS)]]
        )
    )
    assert {name: info.temperatures for name, info in library.entries.items()} == {
        "U235": (300, 900),
        "U235_2": (900,),
    }
    np.testing.assert_array_equal(library.read("U235", 0).scatter, SCATTER + ELASTIC)
    np.testing.assert_array_equal(library.read("U235", 0).get_fission_matrix(), PROMPT)


def test_thermal_matrices_replace_elastic_and_preserve_absorption(read_tape):
    text = build_tape({(6, 221): FREE_GAS[None]})
    data = read_tape(text).read("U235")
    np.testing.assert_array_equal(data.scatter, build_thermal_scatter(FREE_GAS))
    np.testing.assert_array_equal(data.total, TOTAL + np.array([0, 0, 0.25, 0.5]))
    np.testing.assert_array_equal(read_tape(text, thermal="none").read("U235").scatter, SCATTER)


@pytest.mark.parametrize(("inelastic", "option"), [(229, "graph"), (229, "MT229"), (222, "222")])
def test_thermal_option_selects_a_set_with_its_elastic_component(read_tape, inelastic, option):
    text = build_tape(
        {(6, 221): FREE_GAS[None], (6, inelastic): FREE_GAS[None] / 2, (6, inelastic + 1): BRAGG[None]}
    )
    with pytest.raises(InputError, match=f"--thermal: none, free .MT221., .*MT{inelastic}.$"):
        read_tape(text)
    np.testing.assert_array_equal(
        read_tape(text, thermal=option).read("U235").scatter, build_thermal_scatter(FREE_GAS / 2 + BRAGG)
    )
    with pytest.raises(InputError, match="no entry has the thermal set 'hh2o'"):
        read_tape(build_tape({(6, 221): FREE_GAS[None]}), thermal="hh2o")


def test_matxs_submaterials_are_differences_from_the_first_of_their_type(read_tape):
    def build_difference(step):
        return {"nwt0": np.ones(4), "ntot0": np.full(4, step)}, {"nelas": step * ELASTIC}

    conditions = [(300, 10, 1), (600, 1e10, 2), (600, 10, 3)]
    text = build_matxs_file(
        [
            ("nscat", 300, 1e10, VECTORS, MATRICES),
            *[
                ("nscat", temperature, sigma_zero, *build_difference(step))
                for temperature, sigma_zero, step in conditions
            ],
            ("ntherm", 300, 1e10, {}, {"free": FREE_GAS}),
            ("ntherm", 600, 1e10, {}, {"free": FREE_GAS / 2}),
        ]
    )
    data = read_tape(text, sigma_zero=10, thermal="none").read("nuc", 1)
    np.testing.assert_array_equal(data.total, TOTAL + 3)
    np.testing.assert_array_equal(data.scatter, SCATTER + 3 * ELASTIC)
    np.testing.assert_array_equal(data.get_fission_matrix(), PROMPT)
    np.testing.assert_array_equal(
        read_tape(text, sigma_zero=10).read("nuc", 1).scatter[0, 2:], 1.5 * FREE_GAS[0, 2:]
    )


def build_matxs(vectors=VECTORS, matrices=MATRICES):
    return build_matxs_file([("nscat", 300, 1e10, vectors, matrices)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_tape(excluded=[(6, 2), (6, 16), (6, 18)]), r"no scattering matrices \(MF6\)"),
        (build_tape(excluded=[(6, 2)]), "no elastic scattering matrix"),
        (build_tape({(3, 51): [0.5, 0, 0, 0]}), "no inelastic matrix"),
        (
            build_tape({(3, 20): FISSION, (6, 19): PROMPT[None, None]}, [(6, 18)]),
            "MT20 has a cross section but no",
        ),
        (build_tape(excluded=[(6, 18)]), "neither a fission matrix nor nu"),
        (build_tape({(23, 501): TOTAL}, excluded=SECTIONS), "no neutron cross sections.*photon"),
        (
            build_tape({(6, 18): (files.FAST_FISSION[None], files.SLOW_PRODUCTION, 2 * CHI)}),
            "constant spectrum.*sums to 2",
        ),
        (
            build_tape().replace("-1.250000+0", "        NaN"),
            "MF6 MT2 at 300 K: a field reads 'NaN' in group 3 of the tape",
        ),
        ("".join(build_tape().splitlines(keepends=True)[:-3]), "truncated"),
        (build_tape().replace("         -1          1", "          0          1"), "ENDF or PENDF.*GROUPR"),
        (build_matxs(matrices={}), "no scattering matrices"),
        (build_matxs(VECTORS | {"ng": CAPTURE * [1, 1, np.nan, 1]}), "vector ng is not a number in group 3"),
        (
            build_matxs().replace("-1.25000E+00", "NaN".rjust(12)),
            "matrix nelas: it is not a number from group 2 to group 2",
        ),
        (
            build_matxs(matrices=MATRICES | {"nftot": (files.FAST_FISSION, [1.0], CHI / 2)}),
            "constant spectrum.*sums to 0.5",
        ),
        (build_matxs().replace("nscat ", "gscat "), "no neutron scattering data"),
        (build_matxs().rpartition("10d")[0], "expected a 10d record"),
    ],
    ids=lambda value: value if len(value) < 80 else "",
)
def test_invalid_tapes_are_rejected_with_their_cause(read_tape, text, message):
    with pytest.raises(InputError, match=message):
        read_tape(text)
