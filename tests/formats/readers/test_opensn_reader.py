import re

import numpy as np
import pytest

from tools.support.library_files import OPENSN, assert_cross_sections_close, write_file
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library


@pytest.fixture
def read_opensn(tmp_path):
    return lambda text: read_library(write_file(tmp_path / "fuel.xs", text))


def build_file_with_blocks(**blocks):
    """Return the sample file with `blocks` in place of its fission data."""
    base_text = OPENSN[: OPENSN.index("SIGMA_F_BEGIN")] + OPENSN[OPENSN.index("TRANSFER_MOMENTS_BEGIN") :]
    return base_text + "".join(f"{name}_BEGIN\n{body}\n{name}_END\n" for name, body in blocks.items())


def test_prompt_and_delayed_neutrons_have_their_own_spectra(read_opensn):
    data = read_opensn(OPENSN).read("fuel")
    np.testing.assert_array_equal(data.scatter, [[[0.4, 0.05], [0, 0.9]], [[0, -1.5e-3], [0, 0]]])
    expected = np.outer([0.027, 0.48], [1, 0]) + np.outer([0.0001, 0.004], [0.625, 0.375])
    np.testing.assert_allclose(data.get_fission_matrix(), expected)
    np.testing.assert_array_equal(data.extras["decay_rate"], [0.08, 0.2])


@pytest.mark.parametrize(
    "blocks",
    [
        {"SIGMA_F": "1 0.2", "NU": "1 2.5", "CHI": "0 3\n1 1"},
        {"NU_SIGMA_F": "1 0.5", "NU": "0 1.1\n1 1.1", "CHI": "0 0.75\n1 0.25"},
        {"SIGMA_F": "1 0.2", "PRODUCTION_MATRIX": "GPRIME_G_VAL 0 1 0.375\nGPRIME_G_VAL 1 1 0.125"},
    ],
)
def test_alternative_fission_blocks_give_the_same_matrix(read_opensn, blocks):
    np.testing.assert_allclose(
        read_opensn(build_file_with_blocks(**blocks)).read("fuel").get_fission_matrix(),
        [[0, 0], [0.375, 0.125]],
    )


def test_all_zero_fission_is_not_fissile(read_opensn):
    assert (
        not read_opensn(build_file_with_blocks(SIGMA_F="0 0", NU="0 2.4", CHI="0 1")).entries["fuel"].fissile
    )


def test_an_assumed_unit_of_the_edges_is_reported(read_opensn):
    library = read_opensn(build_file_with_blocks(GROUP_STRUCTURE="20\n1e-6\n0"))
    assert library.edges.tolist() == [2e7, 1, 0]
    assert any("MeV is assumed" in note for note in library.notes)


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.lower().rstrip(),
        lambda text: text.replace(" ", " \t ").replace("\n", "  \n\n "),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: text.replace("\n", " # SIGMA_T_END 1 2\n# NU_BEGIN\n"),
        lambda text: (
            "Fuel, 2 groups\n" + text.replace("_END\n", "_END\nSee SIGMA_T_BEGIN above\n2 more follow\n")
        ),
        lambda text: text.replace("M_GFROM_GTO_VAL", "M_GPRIME_G_VAL"),
        lambda text: text.replace("1.5e-3", "1.5D-03").replace(" 0.5", " +.5").replace("1.25", "125E-2"),
        lambda text: ("# d\xe9j\xe0 vu\n" + text).encode("latin-1"),
    ],
)
def test_encoding_and_whitespace_variants_give_the_same_data(read_opensn, transform):
    assert_cross_sections_close(
        read_opensn(transform(OPENSN)).read("fuel"), read_opensn(OPENSN).read("fuel"), 0
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1 1.25", "1 1,25", "line 6, in SIGMA_T, reads '1 1,25'"),
        ("1 1.25", "1 1.25 0.3", "line 6"),
        ("1 1.25", "1 nan", "line 6.*not finite"),
        ("1 1.25", "2 1.25", "line 6.*from 0 to 1"),
        ("1 1.25", "0 1.25", "line 6.*same indices"),
        ("VAL 1 0 1", "VAL 2 0 1", "line 40.*index 1 must be from 0 to 1"),
        ("M_GFROM_GTO_VAL 0 0 1", "M_GTO_GFROM_VAL 0 0 1", "line 38.*start with M_GFROM_GTO_VAL"),
        ("SIGMA_T_END\n", "", "expected SIGMA_T_END"),
        ("SIGMA_T_END\n", "SIGMA_T_END\n1 3.0\n", "line 8.*outside any block"),
        ("TRANSFER_MOMENTS_END\n", "", "ends before TRANSFER_MOMENTS_END"),
        ("NU_DELAYED", "NU_PROMPT", "given twice"),
        ("NU_DELAYED", "NU_DELAYD", "neither NU_DELAYED nor BETA"),
        ("CHI_PROMPT", "CHI_PRMPT", "no spectrum"),
        ("SIGMA_F", "SIGMA_FIS", "neither SIGMA_F nor NU_SIGMA_F"),
        ("NUM_MOMENTS 2", "NUM_MOMENTS two", "line 2"),
        ("NUM_MOMENTS 2", "", "no NUM_MOMENTS"),
    ],
)
def test_invalid_files_are_rejected_with_their_cause(read_opensn, old, new, message):
    with pytest.raises(InputError, match=message):
        read_opensn(OPENSN.replace(old, new))


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"SIGMA_F": "1 0.2", "NU": "1 2.5", "NU_SIGMA_F": "1 0.6", "CHI": "0 1"}, "not nu times SIGMA_F"),
        ({"SIGMA_F": "1 0.2", "NU": "1 2.5", "NU_PROMPT": "1 2.4", "CHI": "0 1"}, "both NU and NU_PROMPT"),
        ({"NU_SIGMA_F": "1 0.5", "CHI": "0 1", "CHI_PROMPT": "1 1"}, "CHI and CHI_PROMPT differ"),
        ({"SIGMA_F": "1 0.2", "NU": "1 2.5", "NU_DELAYED": "1 0.02", "BETA": "1 0.004"}, "BETA is not"),
    ],
)
def test_ambiguous_fission_is_rejected(read_opensn, blocks, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_opensn(build_file_with_blocks(**blocks))
