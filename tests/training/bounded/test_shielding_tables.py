"""Self-shielding tables in archives, checked column by column against the dense data."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.shielded_libraries import SIGMA_ZEROS, make_columns, make_shielded_library
from helpers.spec_table_reader import read_columns
from helpers.support import REPOSITORY, get_shared_path
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.codecs import bounded
from xsarchive_formats.codecs.bounded.entropy import IntegerDecoder, encode_integers
from xsarchive_formats.container.sections import Section, write_container
from xsarchive_formats.data.shielding_errors import is_table_within, measure_table_errors
from xsarchive_formats.errors import DamagedArchiveError
from xsarchive_formats.readers.merge import read_library
from xsarchive_training.bounded import write_bounded

TEMPERATURES = (300.0, 600.0, 900.0)


@pytest.fixture(scope="module")
def archive_path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "tables.djx"


def convert_library(path, library, tolerance=1e-3):
    """Return the archive of `library`: lossless for a `tolerance` of 0."""
    if tolerance:
        write_bounded(path, library, tolerance)
    else:
        write_archive(path, library)
    return Archive(path.read_bytes())


def is_streamed(archive, name):
    return "shielding/0" in archive.get_entry_section(name)


def assert_columns_within(archive, name, states, tolerance):
    """Assert the guarantee for every state and column. `states` is as from `make_columns`."""
    vector_bound = min(2e-4, tolerance / 5)
    library = archive.library()
    for index, columns in enumerate(states):
        decoded = library.read(name, index)
        for z, (expected, expected_totals) in enumerate(columns):
            actual, bound = decoded.select_column(z), vector_bound if z else min(tolerance, 2.4e-7)
            np.testing.assert_allclose(actual.total, expected.total, rtol=bound)
            np.testing.assert_allclose(decoded.shielding.total[z], expected_totals, rtol=vector_bound)
            assert actual.extras.keys() == expected.extras.keys()
            for key, array in expected.extras.items():
                np.testing.assert_allclose(actual.extras[key], array, rtol=bound)
            np.testing.assert_allclose(
                actual.scatter[0].diagonal(), expected.scatter[0].diagonal(), rtol=bound
            )
            pairs = [(actual.scatter, expected.scatter)]
            if expected.nu_fission is not None:
                pairs.append((actual.get_fission_matrix()[None], expected.get_fission_matrix()[None]))
            for matrix, exact in pairs:
                assert (abs(matrix - exact) <= tolerance * np.maximum(abs(exact), abs(exact[0]))).all()
                assert (abs((matrix - exact)[0].sum(axis=1)) <= bound * abs(exact[0]).sum(axis=1)).all()


@pytest.mark.slow
@settings(max_examples=20)
@given(
    seed=st.integers(0, 10**6),
    group_count=st.sampled_from([1, 2, 7, 17, 40]),
    order=st.integers(0, 3),
    state_count=st.integers(1, 3),
    column_count=st.integers(1, 4),
    fission=st.sampled_from([None, "matrix", "vector"]),
    tolerance=st.sampled_from([1e-5, 1e-3, 1e-3, 0.03, 0.9]),
    noise=st.sampled_from(
        [None, {"noise": 1e-3}, {"noise": 1, "zeros": 0.1}, {"negative": 0.1, "decades": 9}]
    ),
)
def test_error_bound_holds_in_every_column(
    archive_path, group_count, state_count, column_count, tolerance, **options
):
    temperatures, sigma_zeros = TEMPERATURES[:state_count], SIGMA_ZEROS[:column_count]
    states = make_columns(group_count, temperatures, sigma_zeros, **options)
    archive = convert_library(
        archive_path, make_shielded_library(temperatures, sigma_zeros, fuel=states), tolerance
    )
    assert archive.entries["fuel"].sigma_zeros == sigma_zeros
    assert_columns_within(archive, "fuel", states, tolerance)
    assert is_streamed(archive, "fuel") or group_count < 17


@pytest.mark.parametrize("tolerance", [0, 1e-6])
def test_tables_are_exact_when_lossless_or_below_the_minimum_tolerance(archive_path, tolerance):
    states = make_columns(20, TEMPERATURES, noise={"zeros": 0.05})
    archive = convert_library(archive_path, make_shielded_library(TEMPERATURES, fuel=states), tolerance)
    assert_columns_within(archive, "fuel", states, tolerance)
    np.testing.assert_array_equal(
        archive.expand_state("fuel", 1).select_column(2).scatter, states[1][2][0].scatter
    )


def test_stored_archive_keeps_its_values():
    archive = Archive(REPOSITORY / "tests" / "fixtures" / "v2" / "tables.djx")
    assert is_streamed(archive, "fuel")
    assert_columns_within(archive, "fuel", make_columns(16, TEMPERATURES), 1e-3)


@pytest.fixture(scope="module")
def fuel_states():
    return make_columns(48, TEMPERATURES)


@pytest.fixture(scope="module")
def fuel_archive(archive_path, fuel_states):
    return convert_library(archive_path, make_shielded_library(TEMPERATURES, fuel=fuel_states))


def test_absorption_by_difference_keeps_its_relative_accuracy(fuel_archive, fuel_states):
    for index, columns in enumerate(fuel_states):
        for z, (expected, _) in enumerate(columns):
            actual = fuel_archive.expand_state("fuel", index).select_column(z)
            absorption = actual.total - actual.scatter[0].sum(axis=1)
            allowed = 5e-5 * expected.extras["absorption"] + 1e-6 * expected.total
            assert (abs(absorption - expected.extras["absorption"]) <= allowed).all()


def test_factored_form_equals_the_columns_and_lists_few_elements(fuel_archive, fuel_states):
    operators = fuel_archive.load_operators("fuel", 1, 1)
    table, flux = operators.shielding, np.random.default_rng(0).random(48)
    assert table.scatter.values.shape[1] == 2
    assert len(table.scatter.sources) <= 3 * 48
    assert len(table.fission.sources) <= 1
    for z, (expected, _) in enumerate(fuel_states[1]):
        for part, base, exact in (
            (table.scatter, operators.scatter[0], expected.scatter[0]),
            (table.fission, operators.fission, expected.nu_fission),
        ):
            source = (flux * part.row_factors[z]) @ base.to_dense()
            source += np.bincount(part.sinks, flux[part.sources] * part.compute_residuals(0)[z], 48)
            np.testing.assert_allclose(source, flux @ exact, rtol=1e-3)
            row_sums = part.compute_row_sums(base.compute_row_sums())[z]
            np.testing.assert_allclose(row_sums, exact.sum(axis=1), rtol=2e-4)


def test_states_decode_alike_in_any_order_and_consecutive_ones_share_a_pass(fuel_archive, monkeypatch):
    expected = [fuel_archive.load_operators("fuel", state, 2) for state in range(3)]
    for state, order in [(1, 2), (0, 2), (2, 2), (0, 0), (1, 2), (1, 1), (2, 1)]:
        actual = fuel_archive.load_operators("fuel", state, order)
        np.testing.assert_array_equal(actual.scatter[order].values, expected[state].scatter[order].values)
        np.testing.assert_array_equal(actual.shielding.total, expected[state].shielding.total)
        values = expected[state].shielding.scatter.values[:, : order + 1]
        np.testing.assert_array_equal(actual.shielding.scatter.values, values)
    fuel_archive.load_operators("fuel", 1, 1)
    monkeypatch.delattr(bounded, "get_backend")
    fuel_archive.load_operators("fuel", 2, 1)


@pytest.mark.slow
def test_more_temperatures_than_one_stream_holds(archive_path):
    temperatures = tuple(300.0 + 50 * index for index in range(10))
    states = make_columns(17, temperatures, order=0)
    archive = convert_library(archive_path, make_shielded_library(temperatures, fuel=states))
    assert "shielding/1" in archive.get_entry_section("fuel")
    assert_columns_within(archive, "fuel", states, 1e-3)


@pytest.mark.slow
def test_row_factors_replace_a_list_when_whole_rows_scale(archive_path):
    ((base, totals),) = make_columns(400, [300.0], [1e10], order=0, fission=None)[0]
    factors = np.linspace(1, 0.9, 400)[:, None] * (1 + 0.02 * np.eye(400))
    states = [[(base, totals), (replace(base, scatter=base.scatter * factors), totals)]]
    archive = convert_library(archive_path, make_shielded_library([300.0], [1e10, 1], light=states))
    assert_columns_within(archive, "light", states, 1e-3)
    assert len(archive.load_operators("light", 0, 0).shielding.scatter.sources) == 400


def test_measured_errors_show_a_wrong_value_in_any_part(fuel_archive, fuel_states):
    reference = make_shielded_library(TEMPERATURES, fuel=fuel_states).read("fuel", 2)
    for get_part in (
        lambda table: table.total[0, 2],
        lambda table: table.extras["capture"][3],
        lambda table: table.scatter.values[1, 0],
        lambda table: table.scatter.values[2, 1],
        lambda table: table.fission.row_factors[3],
    ):
        decoded = fuel_archive.load_operators("fuel", 2, 2)
        assert is_table_within(measure_table_errors(reference, decoded), 1e-3, 2e-4)
        get_part(decoded.shielding)[5] *= 1.01
        assert not is_table_within(measure_table_errors(reference, decoded), 1e-3, 2e-4)
    assert measure_table_errors(reference, replace(decoded, shielding=None)).totals == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("tolerance", [0, 1e-3])
def test_specification_decodes_the_same_tables(archive_path, tolerance):
    library = make_shielded_library(
        TEMPERATURES,
        fuel=make_columns(24, TEMPERATURES, noise={"zeros": 0.01, "negative": 0.01}),
        vector=make_columns(24, TEMPERATURES, order=0, fission="vector"),
    )
    archive = convert_library(archive_path, library, tolerance)
    entries = read_columns(archive_path.read_bytes())
    assert entries.keys() == library.entries.keys()
    for name, states in entries.items():
        assert is_streamed(archive, name) == bool(tolerance)
        for index, columns in enumerate(states):
            decoded = archive.expand_state(name, index)
            for z, expected in enumerate(columns):
                actual = decoded.select_column(z)
                np.testing.assert_allclose(decoded.shielding.total[z], expected["total"], rtol=1e-6)
                scale = np.maximum(abs(actual.scatter), abs(actual.scatter[0]))
                assert (abs(actual.scatter - expected["scatter"]) <= 1e-6 * scale).all()
                np.testing.assert_allclose(actual.get_fission_matrix(), expected["fission"][0], rtol=1e-6)
                for key, array in actual.extras.items():
                    np.testing.assert_allclose(array, expected["extras"][key], rtol=1e-12)


@pytest.mark.slow
def test_altered_stream_is_decoded_or_refused_as_damage(fuel_archive, tmp_path):
    section = fuel_archive.get_entry_section("fuel")
    arrays = {key: section.read_array(key, record.shape) for key, record in section.records.items()}
    lane_count = int(arrays["shielding/0"][:4].view("<u4")[0])
    integers = IntegerDecoder(arrays["shielding/0"]).read_integers(256 * lane_count)
    rng, refusal_count = np.random.default_rng(0), 0
    for index in [*range(6), *rng.integers(len(integers), size=14), None]:
        altered = integers.copy() if index is not None else integers[:300]
        altered[index or 0] += rng.choice([1, -7, 2**39])
        arrays["shielding/0"] = encode_integers(altered)
        altered_section = Section("entry", "fuel", arrays, section.meta, requires=section.requires)
        write_container(tmp_path / "altered.djx", fuel_archive.container.meta, [altered_section])
        try:
            table = Archive(tmp_path / "altered.djx").load_operators("fuel", 2, 2).shielding
        except DamagedArchiveError:
            refusal_count += 1
        else:
            assert np.isfinite(table.total).all()
    assert refusal_count >= 5


@pytest.mark.slow
def test_uranium_238_is_within_its_bounds_and_small(archive_path):
    library = read_library(get_shared_path("libraries/shielded-361/U238.gendf.gz"))
    archive = convert_library(archive_path, library)
    states = [library.read("U238", index) for index in range(4)]
    columns = [[(state.select_column(z), state.shielding.total[z]) for z in range(8)] for state in states]
    assert_columns_within(archive, "U238", columns, 1e-3)
    assert archive.get_entry_section("U238").records["shielding/0"].stored_bytes < 45_000
