"""The `normalised` codec against the exact matrices, and against its specification."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import xsarchive
from helpers import spec_normalised_reader, spec_reader
from helpers.matrix_libraries import add_noise, make_full_feature_library, make_library, make_moderator
from helpers.shielded_libraries import make_columns, make_shielded_library
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.codecs.neural import rates
from xsarchive_formats.container.sections import Section, read_container, write_container
from xsarchive_formats.errors import DamagedArchiveError, InputError
from xsarchive_training.neural.entries import encode_entry
from xsarchive_training.neural.precision import EntryShares, choose_precision
from xsarchive_training.neural.settings import TrainSettings
from xsarchive_training.neural.split import split_matrices

pytestmark = pytest.mark.slow

TEMPERATURES = (300.0, 900.0)


def write_normalised(path, library, share=1.0):
    """Write `library` without networks. Each entry has `share` of its material, except at one resonance."""
    group_count = library.groups
    removal_shares = np.where(np.arange(group_count) == group_count // 3, 1.0, share)
    precision = choose_precision(EntryShares(removal_shares, share, share, share), 0.01)
    edges = np.unique([0, group_count // 5, group_count // 2, group_count])

    def encode(info, states):
        operators = rates.OPERATORS[: 1 + (info.fissile and not info.sigma_zeros)]
        return encode_entry(dict.fromkeys(operators, edges), True, precision, info, states)

    write_archive(path, library, "ae-djinn", encode, tolerance=1e-3)
    return Archive(path), precision


def make_tabulated_library(group_count=24):
    return make_shielded_library(TEMPERATURES, fuel=make_columns(group_count, TEMPERATURES))


@settings(max_examples=8, phases=[Phase.generate])
@given(
    st.integers(0, 2**32), st.integers(2, 40), st.floats(0, 0.9), st.sampled_from([0, 0.1]), st.floats(-5, 0)
)
def test_irregular_matrices_keep_their_rates(tmp_path_factory, seed, group_count, zeros, negative, log_share):
    options = {"noise": 0.5, "zeros": zeros, "negative": negative, "decades": 6}
    states = [add_noise(make_moderator(group_count, t, 1), [seed, int(t)], **options) for t in TEMPERATURES]
    library, path = make_library(TEMPERATURES, fuel=states), tmp_path_factory.mktemp("codec") / "a.djx"
    archive, precision = write_normalised(path, library, 10**log_share)
    for index, exact in enumerate(states):
        stored = archive.load_operators("fuel", index, 1)
        for operator, matrix, decoded, step in (
            ("scatter", exact.scatter[0], stored.scatter[0], precision.scatter_step),
            ("fission", exact.nu_fission, stored.fission, precision.production_step),
        ):
            row_sums = decoded.compute_row_sums() + stored.compute_learned_sums(operator)
            assert (
                abs(row_sums - matrix.sum(axis=1)) <= (0.51 * step + 3e-7) * abs(matrix).sum(axis=1)
            ).all()
            np.testing.assert_allclose(decoded.to_dense()[matrix < 0], matrix[matrix < 0], rtol=1e-6)
            bands = rates.read_band_rates(archive.get_entry_section("fuel"), operator, 2, group_count, index)
            expected = np.add.reduceat(
                split_matrices(states, operator, True)[1][index], bands.edges[:-1], axis=1
            )
            max_ratio = np.exp(precision.spectrum_step + step)
            assert (max_ratio * expected >= bands.vectors.T).all()
            assert (expected / max_ratio <= bands.vectors.T).all()
        scatter_sums = stored.scatter[0].compute_row_sums() + stored.compute_learned_sums("scatter")
        absorption, magnitudes = exact.total - exact.scatter[0].sum(axis=1), abs(exact.scatter[0]).sum(axis=1)
        allowed = precision.absorption_step * (abs(absorption) + magnitudes / 256) + 3e-7 * magnitudes
        assert (abs(stored.total - scatter_sums - absorption) <= allowed).all()
    assert xsarchive.verify(path, against=library).passed


def test_a_minor_entry_takes_fewer_bytes_and_records_a_larger_error(tmp_path):
    library = make_library(TEMPERATURES, fuel=[make_moderator(96, t, 1) for t in TEMPERATURES])
    major, minor = (write_normalised(tmp_path / f"{share}.djx", library, share)[0] for share in (1.0, 1e-3))
    assert minor.get_entry_section("fuel").stored_bytes < 0.6 * major.get_entry_section("fuel").stored_bytes
    major_errors, minor_errors = (a.load_operators("fuel", 0, 0).coding_errors.errors for a in (major, minor))
    assert (minor_errors.mean(axis=1) > 5 * major_errors.mean(axis=1)).all()
    exact, decoded = library.read("fuel").scatter[0], major.load_operators("fuel", 0, 0).scatter[0].to_dense()
    assert (decoded != 0).tolist() == (
        split_matrices([library.read("fuel", s) for s in (0, 1)], "scatter", True)[0][0] != 0
    ).tolist()
    np.testing.assert_allclose(decoded[decoded != 0], exact[decoded != 0], rtol=2 * 0.01 * 96 / 600 + 2e-4)


@pytest.mark.parametrize("share", [1.0, 1e-3])
def test_every_sigma_zero_keeps_its_absorption_and_production(tmp_path, share):
    library = make_tabulated_library()
    archive, precision = write_normalised(tmp_path / "a.djx", library, share)
    for index in range(2):
        exact, stored = library.read("fuel", index), archive.load_operators("fuel", index, 0)
        table = stored.shielding
        row_sums = table.scatter.compute_row_sums(stored.scatter[0].compute_row_sums())
        absorption = table.total[:, 0] - row_sums - stored.compute_learned_sums("scatter")
        production = table.fission.compute_row_sums(stored.fission.compute_row_sums())
        for z in range(table.column_count):
            column = exact.select_column(z)
            np.testing.assert_allclose(
                production[z], column.get_production(), rtol=1.1 * precision.production_step + 1e-6
            )
            np.testing.assert_allclose(
                table.extras["absorption"][z], column.extras["absorption"], rtol=3 * precision.absorption_step
            )
            error = abs(absorption[z] - column.extras["absorption"])
            assert (error <= 3 * precision.absorption_step * column.total).all()
    assert xsarchive.verify(tmp_path / "a.djx", against=library).passed


def test_verification_detects_other_data(tmp_path):
    state = make_moderator(24, order=1)
    write_normalised(tmp_path / "a.djx", make_library(fuel=[state]))
    for changed in (
        replace(state, total=1.01 * state.total),
        replace(state, nu_fission=1.01 * state.nu_fission),
    ):
        assert not xsarchive.verify(tmp_path / "a.djx", against=make_library(fuel=[changed])).passed


@pytest.mark.parametrize(
    "library", [make_full_feature_library(40), make_tabulated_library(16)], ids=["plain", "tables"]
)
def test_the_specification_decodes_the_same_values(tmp_path, library):
    archive, _ = write_normalised(tmp_path / "a.djx", library, 0.02)
    for section, arrays in spec_reader.read_sections((tmp_path / "a.djx").read_bytes()):
        if section["kind"] != "entry":
            continue
        assert "normalised-entries" in section["requires"]
        name, info = section["name"], library.entries[section["name"]]
        state = info.state_count - 1
        expected = spec_normalised_reader.read_state(section["meta"], arrays, state, library.groups)
        actual = archive.load_operators(name, state, info.order)
        np.testing.assert_allclose(actual.total, expected["total"], rtol=1e-6)
        np.testing.assert_allclose(actual.coding_errors.errors[0], expected["errors"])
        scatter = np.array([matrix.to_dense() for matrix in actual.scatter])
        np.testing.assert_allclose(scatter, expected["scatter"], rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(actual.fission.to_dense(), expected["fission"][0], rtol=1e-5)
        assert actual.extras.keys() == expected["extras"].keys()
        for key, values in actual.extras.items():
            np.testing.assert_allclose(values, expected["extras"][key], rtol=1e-6)
        assert actual.band_rates.keys() == expected["rates"].keys()
        for operator in actual.band_rates:
            arguments = (archive.get_entry_section(name), operator, info.state_count, library.groups, state)
            np.testing.assert_allclose(
                rates.read_band_rates(*arguments).vectors, expected["rates"][operator], rtol=1e-6
            )
            np.testing.assert_allclose(
                rates.read_window_rates(*arguments).vectors,
                expected["windows"][operator],
                rtol=1e-5,
                atol=1e-6,
            )
        for z, column in enumerate(expected.get("columns", ())):
            np.testing.assert_allclose(actual.shielding.total[z], column["total"], rtol=1e-5)
            np.testing.assert_allclose(
                actual.shielding.scatter.expand_column(scatter, z), column["scatter"], rtol=1e-5, atol=1e-5
            )


def test_damaged_streams_and_metadata_are_rejected(tmp_path):
    """A changed byte with a valid checksum gives either other finite values or a DamagedArchiveError."""
    write_normalised(tmp_path / "a.djx", make_library(fuel=[make_moderator(24, order=1)]))
    container, rng = read_container(tmp_path / "a.djx"), np.random.default_rng(0)
    stored = container.sections[-1]
    arrays = {key: stored.read_array(key, record.shape) for key, record in stored.records.items()}

    def load_changed(array_changes, meta_changes):
        section = Section("entry", "fuel", arrays | array_changes, stored.meta | meta_changes)
        write_container(tmp_path / "b.djx", container.meta, [section])
        return Archive(tmp_path / "b.djx").load_operators("fuel", 0, 1)

    for changes in ({"vector_extras": []}, {"vector_extras": {"absorption": 10**12}}, {"nominal_error": "a"}):
        with pytest.raises(DamagedArchiveError):
            load_changed({}, changes)
    with pytest.raises(DamagedArchiveError, match="is not a table of 3 non-negative columns"):
        load_changed({"scaling/scatter/0": arrays["scatter/near/0"]}, {})
    rejected_count = 0
    for _ in range(40):
        stream = arrays["vectors"].copy()
        stream[rng.integers(len(stream))] ^= 1 << rng.integers(8)
        try:
            assert np.isfinite(load_changed({"vectors": stream}, {}).total).all()
        except DamagedArchiveError:
            rejected_count += 1
    assert rejected_count > 10


@pytest.mark.parametrize("value", [0, 1e-5, 0.1])
def test_transfer_error_outside_its_range_is_rejected(value):
    with pytest.raises(InputError, match="transfer_error"):
        TrainSettings(transfer_error=value)


def test_show_and_diff_include_the_learned_rates_at_every_sigma_zero(tmp_path):
    library = make_tabulated_library()
    archive, _ = write_normalised(tmp_path / "a.djx", library)
    bound = archive.entries["fuel"].record.vector_error_bound
    for sigma_zero in (1e10, 1.0):
        actual, expected = (xsarchive.show(s, "fuel", sigma_zero=sigma_zero) for s in (archive, library))
        for name in ("total", "scatter", "nu_fission"):
            np.testing.assert_allclose(actual[name], expected[name], rtol=bound)
    rows = [row for row in xsarchive.diff(library, archive).values if row.reaction.endswith("row sums")]
    assert rows and not any(row.exceeds_limit for row in rows)
