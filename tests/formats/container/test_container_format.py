"""Exact round trips and error detection in the container, its filters and the lossless codec."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from helpers.matrix_libraries import add_noise, make_full_feature_library, make_library, make_moderator
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.container import filters
from xsarchive_formats.container.sections import Section, read_container, write_container
from xsarchive_formats.errors import DamagedArchiveError, InputError

TYPES = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", ">f8", ">i2"]


@given(arrays.arrays(st.sampled_from(TYPES), arrays.array_shapes(min_dims=0, min_side=0, max_side=20)))
def test_any_array_round_trips_exactly(tmp_path_factory, array):
    path = tmp_path_factory.mktemp("container") / "a.djx"
    write_container(path, {"a": 1}, [Section("kind", "näme", {"x": array, "t": array.T}, {"b": [2]})])
    container = read_container(path)
    (section,) = container.sections
    assert (container.meta, section.kind, section.name, section.meta) == (
        {"a": 1},
        "kind",
        "näme",
        {"b": [2]},
    )
    for key, expected in (("x", array), ("t", array.T)):
        if np.isfinite(expected).all():
            actual = section.read_array(key, expected.shape)
        else:  # the filters preserve non-finite values, but read_array rejects them
            with pytest.raises(DamagedArchiveError, match=f"array {key} is not finite"):
                section.read_array(key, expected.shape)
            record = section.records[key]
            actual = filters.decompress_array(
                section.read_bytes(key), record.filter, record.dtype, record.shape, record.nbytes
            )
        assert actual.tobytes() == expected.astype(actual.dtype).tobytes()
        assert actual.dtype == expected.dtype.newbyteorder("=")


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4", "f8"])
@pytest.mark.parametrize("shape", [(3000,), (3, 1000), (3, 10, 100)])
def test_smooth_arrays_are_stored_as_differences(dtype, shape):
    walk = 30_000 + np.random.default_rng(0).integers(-3, 4, 3000).cumsum()
    array = (walk if len(shape) == 1 else walk[:1000] - np.arange(3)[:, None]).reshape(shape)
    array = array.astype(f"u{dtype[1]}").view(dtype)
    name, stored = filters.compress_array(array)
    assert name == "delta-zstd"
    assert filters.decompress_array(stored, name, dtype, shape, array.nbytes).tobytes() == array.tobytes()


def test_zero_array_is_padded_to_the_maximum_compression_ratio(tmp_path):
    write_container(tmp_path / "a.djx", {}, [Section("kind", "", {"x": np.zeros(1 << 17)})])
    (section,) = read_container(tmp_path / "a.djx").sections
    assert section.records["x"].stored_bytes == (1 << 20) // filters.MAX_COMPRESSION_RATIO
    assert not section.read_array("x", (1 << 17,)).any()


@pytest.mark.parametrize(
    ("meta", "array"), [({}, np.array(["text"])), ({}, np.array([None])), ({"a": {1: 2}}, np.zeros(1))]
)
def test_unreadable_content_is_rejected_before_writing(tmp_path, meta, array):
    with pytest.raises(InputError):
        write_container(tmp_path / "a.djx", meta, [Section("kind", "", {"x": array})])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "library",
    [
        make_full_feature_library(40),
        make_library(tiny=[make_moderator(1)]),
        make_library(noisy=[add_noise(make_moderator(9), 0, noise=1, zeros=0.6, negative=0.3, decades=300)]),
    ],
)
def test_lossless_archive_round_trips_its_library(tmp_path, library):
    write_archive(tmp_path / "a.djx", library)
    for archive in (Archive(tmp_path / "a.djx"), Archive((tmp_path / "a.djx").read_bytes())):
        assert archive.entries == library.entries
        np.testing.assert_array_equal(archive.edges, library.edges)
        for name, info in library.entries.items():
            for state in range(info.state_count):
                actual, expected = archive.library().read(name, state), library.read(name, state)
                np.testing.assert_equal(vars(actual), vars(expected))


def test_only_the_entries_in_use_are_read(tmp_path):
    path = tmp_path / "a.djx"
    write_archive(path, make_full_feature_library(40))
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    archive = Archive(path)
    assert len(archive.load_operators("fuel", 2, 1).scatter) == 2
    with pytest.raises(DamagedArchiveError, match=r"'vector'.*checksum"):
        archive.load_operators("vector", 0, 1)


def test_an_open_archive_keeps_its_data_when_the_file_is_replaced(tmp_path):
    write_archive(tmp_path / "a.djx", make_library(a=[make_moderator(20)]))
    archive = Archive(tmp_path / "a.djx")
    write_archive(tmp_path / "a.djx", make_library(a=[make_moderator(20, temperature=900)]))
    actual = archive.load_operators("a", 0, 0).scatter[0].to_dense()
    np.testing.assert_array_equal(actual, make_moderator(20).scatter[0])
