"""The version 2 header: its version marker, required features, records and size."""

import struct
import zlib

import msgpack
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.matrix_libraries import make_library, make_moderator
from helpers.spec_reader import read_header
from helpers.support import VERSION_1_FIXTURES
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.archive.version_1 import build_version_1_records
from xsarchive_formats.archive.writer import EncodedEntry, encode_lossless, write_archive
from xsarchive_formats.data.library import Library
from xsarchive_formats.data.record import Defect, EntryRecord, Origin
from xsarchive_formats.errors import DamagedArchiveError, InputError


@pytest.fixture
def content(tmp_path):
    write_archive(tmp_path / "a.djx", make_library(fuel=[make_moderator(6)]))
    return (tmp_path / "a.djx").read_bytes()


def replace_header(content, stored, major=2):
    prefix = content[:8] + struct.pack("<HHI", major, 0, len(stored)) + stored
    return prefix + struct.pack("<I", zlib.crc32(prefix)) + content[read_header(content)[1] :]


def edit_header(content, edit):
    edit(header := read_header(content)[0])
    return replace_header(content, zstandard.compress(msgpack.packb(header)))


def test_a_version_1_reader_must_refuse_the_file(content):
    """The version 1 specification: "A reader rejects another major version"."""
    assert struct.unpack_from("<HH", content, 8) == (2, 0)


def test_a_feature_that_the_reader_lacks_is_refused(tmp_path):
    def encode(info, states):
        exact = encode_lossless(info, states)
        return EncodedEntry(exact.codec, exact.arrays, exact.memory, requires=("future-feature",))

    write_archive(tmp_path / "a.djx", make_library(fuel=[make_moderator(6)]), encode=encode)
    with pytest.raises(InputError, match="requires the format feature 'future-feature'"):
        Archive(tmp_path / "a.djx")


def test_a_required_feature_is_reported_before_a_layout_that_it_changes(content):
    with pytest.raises(InputError, match="requires the format feature 'columns'"):
        Archive(edit_header(content, lambda header: header.update(requires=["columns"], sections=7)))


@pytest.mark.parametrize(
    "edit",
    [
        lambda header: header.update(requires="text"),
        lambda header: header["meta"].pop("records"),
        lambda header: header["meta"].update(records=[[]]),
        lambda header: header["meta"].update(records=[{"error_bound": -1.0}]),
        lambda header: header["meta"].update(records=[{"error_bound": float("nan")}]),
        lambda header: header["meta"].update(records=[{"defects": [{"code": "x"}]}]),
        lambda header: header["meta"].update(records=[{"notes": "text"}]),
        lambda header: header["meta"]["provenance"].update(creator=b"binary"),
        lambda header: header["meta"]["provenance"].update(creator={"arrays": b"binary"}),
        lambda header: header["sections"][1]["meta"].update(record=-1),
        lambda header: header["sections"][1]["meta"].update(tolerance=2.0),
        lambda header: header["sections"][1].update(arrays=b"\xc1"),
        lambda header: header["sections"][1].update(arrays=b"\x80"),
        lambda header: header["sections"][1].update(bytes=0),
    ],
)
def test_an_inconsistent_header_is_rejected(content, edit):
    with pytest.raises(DamagedArchiveError):
        Archive(edit_header(content, edit)).check_integrity()


@pytest.mark.parametrize("stored", [b"", b"not a frame", zstandard.compress(bytes(1 << 22))], ids=len)
def test_an_invalid_or_oversized_header_frame_is_rejected(content, stored):
    with pytest.raises(DamagedArchiveError):
        Archive(replace_header(content, stored))


def test_many_entries_share_one_record_and_a_small_header(tmp_path):
    rng, count = np.random.default_rng(0), 200
    names = [f"material {index}" for index in range(count)]
    library = Library.from_arrays(names, 2 + rng.random((count, 2)), rng.random((count, 1, 2, 2)))
    write_archive(tmp_path / "a.djx", Library(2, None, map(library.get_entry, names), notes=["shared"]))
    container = Archive(tmp_path / "a.djx").container
    assert container.meta["records"] == [{"source_notes": ["shared"]}]
    assert container.header_bytes < 30 * count


TEXT, BOUND = st.text(max_size=5), st.floats(0, 1)


@given(
    st.builds(
        EntryRecord,
        sources=st.lists(st.builds(Origin, TEXT, TEXT, TEXT), max_size=2).map(tuple),
        source_order=st.none() | st.integers(1, 64),
        is_order_chosen=st.booleans(),
        error_bound=BOUND,
        notes=st.lists(TEXT, max_size=2).map(tuple),
        defects=st.lists(st.builds(Defect, TEXT, TEXT, st.integers(0, 3)), max_size=2).map(tuple),
    )
)
def test_a_record_round_trips(record):
    assert EntryRecord.from_dict(msgpack.unpackb(msgpack.packb(record.to_dict()))) == record


def test_version_1_notes_are_assigned_to_their_entries():
    notes = [
        "a.djx: its matrices are already approximate, to its own tolerance",
        "U235, H1: x: y",
        "every entry: z",
    ]
    records = build_version_1_records(["U235", "H1", "O16"], {"notes": notes}, 0.0, is_neural=False)
    assert [record.notes for record in records.values()] == [("x: y", "z"), ("x: y", "z"), ("z",)]
    assert all(record.has_unknown_error for record in records.values())


@pytest.mark.slow
def test_a_version_1_neural_archive_at_p0_needs_a_stated_order():
    content = (VERSION_1_FIXTURES / "djinn.djx").read_bytes()
    header, _ = read_header(content)
    for section in header["sections"]:
        if section["kind"] == "entry":
            section["meta"]["order"] = 0
    archive = Archive(replace_header(content, msgpack.packb(header), major=1))
    problem = xsarchive.Problem.from_file(VERSION_1_FIXTURES / "djinn.toml").to_dict()
    with pytest.raises(InputError, match="legendre_order = 0"):
        xsarchive.solve(archive, problem)
    problem["solver"]["legendre_order"] = 0
    assert xsarchive.solve(archive, problem, allow_untrusted=True).legendre_order == 0
