import h5py
import numpy as np
import pytest

from tools.support.library_files import write_openmc_file
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library

SCATTER = np.array([[0.3, 0.1, 0.02], [0, 0.5, 0.2], [0, 0.05, 0.7]])
BASE = {"total": [1, 2, 3], "absorption": [0.58, 1.3, 2.25], "scatter": SCATTER[..., None]}
RATE, CHI = np.array([0.2, 0.4, 1.0]), np.array([0.75, 0.25, 0])
BETA, CHI_DELAYED = np.array([0.002, 0.004]), np.array([[0.5, 0.5, 0], [0, 0.5, 0.5]])
DELAYED = np.outer(BETA, RATE)
ONE_SPECTRUM = np.outer(RATE, CHI)
SEPARATE_SPECTRA = 0.994 * ONE_SPECTRUM + DELAYED.T @ CHI_DELAYED
PROMPT_DATASETS = {"prompt-nu-fission": 0.994 * RATE, "chi-prompt": CHI}


@pytest.fixture
def read_openmc(tmp_path):
    def read_openmc(datasets=None, options=None, **layout):
        return read_library(
            write_openmc_file(tmp_path / "m.h5", BASE | (datasets or {}), **layout), **options or {}
        )

    return read_openmc


@pytest.mark.parametrize(
    ("family_count", "datasets", "expected"),
    [
        (0, {"nu-fission": RATE, "chi": 4 * CHI}, ONE_SPECTRUM),
        (0, {"nu-fission": SEPARATE_SPECTRA}, SEPARATE_SPECTRA),
        (0, {"nu-fission": RATE, "chi": CHI, **PROMPT_DATASETS}, ONE_SPECTRUM),
        (2, {"nu-fission": RATE, "chi": CHI, "beta": BETA}, ONE_SPECTRUM),
        (2, {"nu-fission": SEPARATE_SPECTRA, "beta": np.outer(BETA, [1, 1, 1])}, SEPARATE_SPECTRA),
        (
            2,
            {"nu-fission": RATE, "chi-prompt": CHI, "chi-delayed": CHI_DELAYED, "beta": BETA},
            SEPARATE_SPECTRA,
        ),
        (2, {**PROMPT_DATASETS, "delayed-nu-fission": DELAYED, "chi-delayed": CHI_DELAYED}, SEPARATE_SPECTRA),
        (
            2,
            {**PROMPT_DATASETS, "delayed-nu-fission": DELAYED.T, "chi-delayed": CHI_DELAYED.T},
            SEPARATE_SPECTRA,
        ),
        (2, {**PROMPT_DATASETS, "delayed-nu-fission": DELAYED, "chi-delayed": CHI}, ONE_SPECTRUM),
        (
            2,
            {
                "prompt-nu-fission": 0.994 * ONE_SPECTRUM,
                "delayed-nu-fission": DELAYED[:, :, None] * CHI_DELAYED[:, None, :],
            },
            SEPARATE_SPECTRA,
        ),
    ],
)
def test_every_form_of_fission_gives_prompt_plus_delayed(read_openmc, family_count, datasets, expected):
    data = read_openmc(datasets, family_count=family_count).read("m")
    np.testing.assert_allclose(data.get_fission_matrix(), expected, atol=1e-15)
    if family_count:
        np.testing.assert_allclose(data.extras["delayed_nu_fission"], DELAYED)


def test_large_entries_are_read_lazily(tmp_path):
    scatter = np.arange(40.0 * 40 * 2).reshape(40, 40, 2)
    path = write_openmc_file(
        tmp_path / "m.h5", {"total": np.ones(40), "scatter": scatter}, temperatures=(300, 600)
    )
    library = read_library(path)
    np.testing.assert_array_equal(library.read("m", 1).scatter, scatter.transpose(2, 0, 1))
    with h5py.File(path, "r+") as root:
        root["m/600K/total"][0] = 7
    with pytest.raises(InputError, match="modified after it was opened"):
        library.read("m", 1)


def test_multiplicity_is_not_applied_again(read_openmc):
    absorption = BASE["total"] - SCATTER.sum(axis=1) / 2
    library = read_openmc({"scatter_data/multiplicity_matrix": np.full(9, 2), "absorption": absorption})
    np.testing.assert_array_equal(library.read("m").scatter[0], SCATTER)
    assert any("multiplicity" in note for note in library.notes)


def test_a_linear_table_has_exactly_its_two_moments(read_openmc):
    table = SCATTER[..., None] * (1 + 3 * 0.2 * np.linspace(-1, 1, 9)) / 2
    scatter = read_openmc({"scatter": table}, scatter_format="tabular", order=9).read("m").scatter
    np.testing.assert_allclose(scatter, SCATTER * np.reshape([1, 0.2, *[0] * 6], (8, 1, 1)), atol=1e-15)


def test_a_histogram_of_the_forward_half_has_its_known_moments(read_openmc):
    scatter = read_openmc(
        {"scatter": SCATTER[..., None] * [0, 0, 0.5, 0.5]}, scatter_format="histogram", order=4
    )
    np.testing.assert_allclose(
        scatter.read("m").scatter[:, 0, 1],
        0.1 * np.array([1, 1 / 2, 0, -1 / 8, 0, 1 / 16, 0, -5 / 128]),
        atol=1e-15,
    )


def test_angles_are_averaged_over_solid_angle_and_only_on_request(read_openmc):
    factors = np.reshape([1, 2, 7], (3, 1, 1))  # the middle third of the polar angle is half the sphere
    datasets = {key: np.multiply.outer(factors[..., 0], values) for key, values in BASE.items()}
    layout = {"representation": "angle", "num_polar": 3, "num_azimuthal": 1}
    data = read_openmc(datasets, {"average_angles": True}, **layout).read("m")
    np.testing.assert_allclose(data.total, [3, 6, 9])
    np.testing.assert_allclose(data.scatter[0], 3 * SCATTER)
    with pytest.raises(InputError, match="direction"):
        read_openmc(datasets, **layout)


def test_temperatures_come_from_kts_in_ascending_order(read_openmc):
    library = read_openmc(temperatures=[2100, 300.4, 300.2, 296])
    assert library.entries["m"].temperatures == (296.0, 300.2, 300.4, 2100.0)
    assert [library.read("m", state_index).total[0] for state_index in range(4)] == [4, 3, 2, 1]


def test_vectors_become_extras_and_other_datasets_are_reported(read_openmc):
    library = read_openmc({"kappa-fission": [1, 2, 3], "dpa": [4, 5, 6], "mesh": np.ones((5, 5))})
    assert library.read("m").extras.keys() == {"absorption", "kappa_fission", "dpa"}
    assert "m: not kept: mesh" in library.notes


def test_a_missing_total_is_absorption_plus_scattering(tmp_path):
    path = write_openmc_file(tmp_path / "m.h5", {key: BASE[key] for key in ("absorption", "scatter")})
    assert read_library(path).read("m").total == pytest.approx([1, 2, 3])


@pytest.mark.parametrize(
    ("datasets", "attributes", "message"),
    [
        ({}, {"scatter_shape": "[Order][G][G']"}, "scatter_shape"),
        ({}, {"order": 1}, r"scatter_matrix has shape \(9,\), expected \(18,\)"),
        ({"total": [1, np.nan, 3]}, {}, r"total is not finite at index \[1\]"),
        ({"nu-fission": RATE, "chi": [0, 0, 0]}, {}, "chi does not have a positive sum"),
        ({"nu-fission": RATE}, {}, "has no 'chi'"),
        ({"nu-fission": RATE, "chi": CHI}, {"fissionable": False}, "marked as not fissionable"),
    ],
)
def test_inconsistent_files_are_rejected(read_openmc, datasets, attributes, message):
    with pytest.raises(InputError, match=message):
        read_openmc(datasets, **attributes).read("m")


def test_links_to_other_files_are_not_followed(tmp_path):
    other, path = (write_openmc_file(tmp_path / name, BASE) for name in ("other.h5", "m.h5"))
    with h5py.File(path, "r+") as root:
        root["linked"] = h5py.ExternalLink(str(other), "m")
    with pytest.raises(InputError, match="links are not followed"):
        read_library(path)


def test_rejected_file_is_closed_and_can_be_overwritten(tmp_path):
    path = write_openmc_file(tmp_path / "m.h5", BASE | {"total": [1, 2]})
    with pytest.raises(InputError, match="total has shape") as error_info:
        read_library(path).read("m")
    assert error_info.tb is not None
    assert read_library(write_openmc_file(path, BASE)).read("m").total.tolist() == [1, 2, 3]
