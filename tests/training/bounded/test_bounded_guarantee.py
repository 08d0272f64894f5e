"""The error bound of the bounded model, checked independently of `measure_errors`."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.matrix_libraries import add_noise, make_full_feature_library, make_library, make_moderator
from helpers.support import get_shared_path
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library
from xsarchive_training.bounded import encode_entry, encoder, write_bounded


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("bounded")


def convert_and_check(output_directory, library, tolerance=1e-3, **options):
    """Return the bounded archive of `library`, after asserting its error bound."""
    write_bounded(output_directory / "bounded.djx", library, tolerance, **options)
    archive = Archive((output_directory / "bounded.djx").read_bytes())
    for name, info in library.entries.items():
        for state in range(info.state_count):
            reference, stored = library.read(name, state), archive.load_operators(name, state, info.order)
            np.testing.assert_allclose(stored.total, reference.total, rtol=6e-8)
            scatter = np.array([matrix.to_dense() for matrix in stored.scatter])
            scale = np.maximum(abs(reference.scatter), abs(reference.scatter[0]))
            assert (abs(scatter - reference.scatter) <= tolerance * scale).all()
            np.testing.assert_allclose(scatter[0].diagonal(), reference.scatter[0].diagonal(), rtol=1.2e-7)
            pairs = [
                (stored.scatter[0], reference.scatter[0]),
                (stored.fission, reference.get_fission_matrix()),
            ]
            for matrix, expected in pairs[: 1 + info.fissile]:
                assert (abs(matrix.to_dense() - expected) <= tolerance * abs(expected)).all()
                assert (
                    abs(matrix.compute_row_sums() - expected.sum(axis=1))
                    <= 2.4e-7 * abs(expected).sum(axis=1)
                ).all()
                # Zeros are structural: no stored value or factor contributes to them.
                parts = replace(matrix, values=abs(matrix.values), factors=abs(matrix.factors))
                assert not parts.to_dense()[expected == 0].any()
    return archive


def count_entry_bytes(archive):
    """Return the bytes of the entries' arrays and directories. The header also records the error bounds."""
    return sum(section.stored_bytes + len(section.directory) for section in archive.get_sections("entry"))


def is_streamed(library, tolerance):
    """Return whether every entry is encoded without the lossless fallback."""
    for name, info in library.entries.items():
        states = [library.read(name, state) for state in range(info.state_count)]
        if any(key.endswith("/bands") for key in encode_entry(info, states, tolerance).arrays):
            return False
    return True


@pytest.mark.slow
@given(
    seed=st.integers(0, 10**6),
    group_count=st.sampled_from([1, 2, 3, 7, 16, 17, 40, 66]),
    order=st.integers(0, 4),
    state_count=st.integers(1, 3),
    tolerance=st.sampled_from([1e-5, 1e-3, 1e-3, 0.03, 0.9]),
    noise=st.sampled_from([0, 1e-4, 1e-2, 1]),
    zeros=st.sampled_from([0, 0, 0.02, 0.9]),
    negative=st.sampled_from([0, 0, 0.02, 0.5]),
    decades=st.sampled_from([0, 10, 100]),
)
def test_error_bound_holds_on_irregular_libraries(
    output_directory, seed, group_count, order, state_count, tolerance, **noise_options
):
    temperatures = (300.0, 500.0, 700.0)[:state_count]
    entry = [
        add_noise(make_moderator(group_count, t, order), seed + int(t) * (seed % 2), **noise_options)
        for t in temperatures
    ]
    library = make_library(temperatures, entry=entry)
    archive = convert_and_check(output_directory, library, tolerance)
    assert is_streamed(library, tolerance)
    write_archive(output_directory / "lossless.djx", library)
    assert count_entry_bytes(archive) <= count_entry_bytes(Archive(output_directory / "lossless.djx"))


@pytest.mark.parametrize(("group_count", "history_count"), [(1, 8), (2, 64), (8, 100), (70, 16), (70, 10**5)])
def test_monte_carlo_tallies_are_never_larger_than_lossless(output_directory, group_count, history_count):
    state, rng = make_moderator(group_count, order=0, fissile=False), np.random.default_rng(0)
    counts = rng.poisson(state.scatter * history_count)
    p1 = rng.normal(0.3 * counts, np.sqrt(counts)).round()
    library = make_library(
        tally=[CrossSections(np.ones(group_count), np.concatenate([counts, p1]) / history_count)]
    )
    write_archive(output_directory / "lossless.djx", library)
    lossless_bytes = count_entry_bytes(Archive(output_directory / "lossless.djx"))
    assert count_entry_bytes(convert_and_check(output_directory, library)) <= lossless_bytes


@pytest.mark.parametrize(
    ("factor", "tolerance"), [(0, 1e-3), (1e-305, 1e-3), (1e300, 1e-3), (1, 1e-9), (1, 1e-6)]
)
def test_extreme_values_and_tolerances(output_directory, factor, tolerance):
    state = make_moderator(40)
    convert_and_check(
        output_directory, make_library(a=[replace(state, scatter=state.scatter * factor)]), tolerance
    )


@pytest.mark.slow
def test_blocks_exclude_diagonal_group_blocks_and_memory_matches_header(output_directory):
    archive = convert_and_check(output_directory, make_library(a=[make_moderator(420, order=1)]))
    stored = archive.load_operators("a", 0, 1)
    for matrix in stored.scatter:
        assert len(matrix.blocks) > 5
        assert matrix.values.dtype == matrix.factors.dtype == np.float32
        assert len(matrix.values) + len(matrix.factors) < np.count_nonzero(matrix.to_dense()) / 2
        for top, height, left, width, _ in matrix.blocks:
            assert (top + height - 1) // GROUP_BLOCK_SIZE < left // GROUP_BLOCK_SIZE or (
                left + width - 1
            ) // GROUP_BLOCK_SIZE < top // GROUP_BLOCK_SIZE
    memory = archive.get_sections("entry")[0].memory
    assert memory["scatter"] == sum(matrix.nbytes for matrix in stored.scatter)
    assert memory["fission"] == stored.fission.nbytes


def test_lower_moments_do_not_depend_on_how_many_are_read(output_directory):
    archive = convert_and_check(output_directory, make_full_feature_library())
    all_moments, low_moments = (
        archive.load_operators("fuel", 2, 3).scatter,
        archive.load_operators("fuel", 2, 1).scatter,
    )
    np.testing.assert_array_equal(
        [m.to_dense() for m in low_moments], [m.to_dense() for m in all_moments[:2]]
    )


@pytest.mark.slow
def test_data_common_to_temperatures_is_stored_once(output_directory):
    state = add_noise(make_moderator(100, order=1), 0, noise=0.1)
    one, eight = (make_library(tuple(range(300, 308)), a=[state] * count) for count in (1, 8))
    assert (
        convert_and_check(output_directory, eight).container.file_bytes
        < 1.3 * convert_and_check(output_directory, one).container.file_bytes
    )


def test_many_temperatures_use_several_streams(output_directory):
    temperatures = tuple(range(300, 1400, 100))
    archive = convert_and_check(
        output_directory,
        make_library(temperatures, a=[make_moderator(36, t, order=1) for t in temperatures]),
        share=None,
    )
    assert {"scatter/1", "fission/1"} <= set(archive.get_sections("entry")[0].records)


def test_faulty_encoding_falls_back_to_lossless(output_directory, monkeypatch):
    quantise_matrices = encoder.quantise_matrices
    monkeypatch.setattr(
        encoder,
        "quantise_matrices",
        lambda matrices, step, *rest: quantise_matrices(matrices, 64 * step, *rest),
    )
    library = make_full_feature_library(40)
    convert_and_check(output_directory, library)
    assert not is_streamed(library, 1e-3)


def test_the_same_library_gives_the_same_bytes(output_directory):
    for name in ("first.djx", "second.djx"):
        write_bounded(output_directory / name, make_full_feature_library())
    assert (output_directory / "first.djx").read_bytes() == (output_directory / "second.djx").read_bytes()


@pytest.mark.parametrize("tolerance", [0, -1e-3, 1, np.nan, np.inf, "1e-3", True])
def test_invalid_tolerance_is_rejected(tmp_path, tolerance):
    with pytest.raises(InputError, match="tolerance"):
        write_bounded(tmp_path / "a.djx", make_full_feature_library(40), tolerance)
    assert not list(tmp_path.iterdir())


def test_large_tolerance_needs_no_lossless_fallback_on_real_data():
    library = read_library(get_shared_path("libraries/pu-618.h5")).truncate_moments(0)
    assert is_streamed(library.with_entries([library.get_entry("C0")]), 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "max_bytes"), [("uh3-87", 45_000), ("pu-618", 215_000)])
def test_real_libraries_are_small(output_directory, name, max_bytes):
    archive = convert_and_check(
        output_directory, read_library(get_shared_path(f"libraries/{name}.h5")).truncate_moments(0)
    )
    assert archive.container.file_bytes <= max_bytes
    if archive.groups > 600:
        sections = archive.get_sections("entry")
        loaded_bytes = sum(sum(section.memory.values()) for section in sections)
        assert loaded_bytes < sum(section.meta["dense_bytes"] for section in sections) / 10
