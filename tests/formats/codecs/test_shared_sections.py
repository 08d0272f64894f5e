"""Shared sections against their specification, and with valid checksums but inconsistent contents."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.related_entries import build_grid_entry, build_mixtures
from helpers.spec_shared_reader import read_shared_state
from tools.support.related_libraries import build_few_group_library
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.codecs.bounded.stream import StreamReader, StreamWriter
from xsarchive_formats.container.sections import Section, write_container
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.errors import DamagedArchiveError
from xsarchive_training.bounded import write_bounded

pytestmark = pytest.mark.slow


def build_basis_library():
    mixtures = build_mixtures(14, absent_fraction=0.1)
    state = mixtures.read("m0", 0)
    scatter = state.scatter.copy()
    scatter[0, 66, 68] *= 1.002  # a correction
    scatter[1, 69, 69] += 0.002 * scatter[0, 69, 69]
    scatter[:, 3, 60] *= 1.01  # an addition to a block
    others = map(mixtures.get_entry, list(mixtures.entries)[1:])
    return mixtures.with_entries([Entry.from_states("m0", [replace(state, scatter=scatter)]), *others])


def build_pack_library():
    generator, entries = np.random.default_rng(0), []
    for index in range(3):
        info, read = build_grid_entry(f"m{index}", (4, 3, 2), 3, index)
        states = [
            replace(
                s,
                extras={"decimal": generator.integers(-3, 4, 3) / 100},
                nu_fission=s.get_fission_matrix(),
                chi=None,
            )
            for s in map(read, range(info.state_count))
        ]
        entries.append(Entry(info, states.__getitem__))
    return Library(3, None, entries)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shared")
    for codec, library in (("basis", build_basis_library()), ("pack", build_pack_library())):
        write_bounded(directory / f"{codec}.djx", library)
        assert Archive(directory / f"{codec}.djx").get_entry_section("m0").meta["codec"] == codec
    return {codec: directory / f"{codec}.djx" for codec in ("basis", "pack")}


def rewrite_archive(source, target, edit_section):
    """Copy `source` with new checksums, after `edit_section(section)` has changed each section in place."""
    container, sections = Archive(source).container, []
    for item in container.sections:
        arrays = {key: item.read_array(key, record.shape) for key, record in item.records.items()}
        sections.append(Section(item.kind, item.name, arrays, dict(item.meta), item.memory, item.requires))
        edit_section(sections[-1])
    write_container(target, container.meta, sections)
    return Archive(target)


@pytest.mark.parametrize(
    ("codec", "name", "state"), [("basis", "m0", 0), ("pack", "m0", 0), ("pack", "m2", 17)]
)
def test_the_specification_gives_the_same_values(paths, codec, name, state):
    expected = read_shared_state(paths[codec].read_bytes(), name, state)
    decoded = Archive(paths[codec]).expand_state(name, state)
    precision = 1e-6 if codec == "basis" else 1e-14  # a basis is loaded in float32
    scales = np.maximum(abs(expected["scatter"]), abs(expected["scatter"][0]))
    assert (abs(decoded.scatter - expected["scatter"]) <= precision * scales).all()
    np.testing.assert_allclose(decoded.get_fission_matrix(), expected["fission"][0], precision)
    np.testing.assert_allclose(decoded.total, expected["total"], 1e-12)
    assert {f"extras/{key}" for key in decoded.extras} == {key for key in expected if "extras/" in key}
    for key, array in decoded.extras.items():
        np.testing.assert_allclose(array, expected[f"extras/{key}"], 1e-12)


@pytest.mark.parametrize(
    ("codec", "kind", "changes", "message"),
    [
        ("basis", "entry", {"shared": ["0" * 32]}, "shared section that it needs is missing"),
        ("basis", "entry", {"shared": [[]]}, "shared section that it needs is missing"),
        ("basis", "entry", {"order": 2}, "Legendre order or fission data differ"),
        ("basis", "entry", {"fissile": False}, "Legendre order or fission data differ"),
        ("basis", "entry", {"codec": "pack"}, "shape is not a list"),
        ("basis", "entry", {"sigma_zeros": [1.0]}, "cannot have sigma-zeros"),
        ("basis", "shared", {"layout": {"total": [70]}}, "lack the diagonal"),
        ("basis", "shared", {"layout": [1]}, "not a map of shapes"),
        ("pack", "entry", {"member": 3}, "member index"),
        ("pack", "entry", {"member": -1}, "member index"),
        ("pack", "entry", {"codec": "basis"}, "array basis is missing"),
        ("pack", "shared", {"shape": [3, 2]}, "too few states"),
        ("pack", "shared", {"shape": [3, 2**40, 2**40]}, "ends before its last field"),
        ("pack", "shared", {"layout": {"scatter": [1, 4, 4]}}, "not of 3 groups"),
    ],
)
def test_inconsistent_metadata_is_rejected(paths, tmp_path, codec, kind, changes, message):
    archive = rewrite_archive(
        paths[codec], tmp_path / "a.djx", lambda s: s.kind == kind and s.meta.update(changes)
    )
    with pytest.raises(DamagedArchiveError, match=message):
        archive.load_operators("m0", archive.entries["m0"].state_count - 1, 2)


@pytest.mark.parametrize(("codec", "key"), [("basis", "basis"), ("basis", "residuals/0"), ("pack", "pack")])
def test_altered_integers_are_rejected_or_decode_to_finite_values(paths, tmp_path, codec, key):
    generator, rejected_count = np.random.default_rng(0), 0
    section = next(item for item in Archive(paths[codec]).container.sections if key in item)
    stream = np.frombuffer(section.read_bytes(key), np.uint8)
    integers = StreamReader(stream).read_integers(256 * int(stream[:4].view("<u4")[0]))
    for _ in range(20):
        altered, writer = integers.copy(), StreamWriter()
        altered[int(len(altered) ** generator.random()) - 1] = generator.choice([-7, 1, 300, 2**39])
        writer.write_integers(altered)
        arrays = {key: writer.to_bytes()}
        archive = rewrite_archive(
            paths[codec],
            tmp_path / "a.djx",
            lambda s, arrays=arrays: s.name == section.name and s.arrays.update(arrays),
        )
        rejected_count += 1
        with suppress(DamagedArchiveError):
            assert np.isfinite(archive.expand_state("m0", 0).scatter).all()
            rejected_count -= 1
    assert rejected_count


@pytest.mark.parametrize("codec", ["basis", "pack"])
def test_a_flipped_bit_in_a_shared_section_is_detected(paths, tmp_path, codec):
    content = bytearray(paths[codec].read_bytes())
    content[-9] ^= 4
    (tmp_path / "a.djx").write_bytes(content)
    with pytest.raises(DamagedArchiveError, match="fails its checksum"):
        Archive(tmp_path / "a.djx").load_operators("m1", 0, 0)
    with pytest.raises(DamagedArchiveError, match="fails its checksum"):
        xsarchive.convert(tmp_path / "a.djx", tmp_path / "b.djx")


def test_the_report_of_many_entries_is_short(tmp_path):
    footprint = xsarchive.convert(build_few_group_library(300, 2), tmp_path / "a.djx")
    report, summary = str(footprint), footprint.summary()
    assert len(report.splitlines()) < 60
    assert "first 24 of 300 entries" in report
    assert len(summary["entries"]) == 300
    assert sum(sizes["disk_bytes"] for sizes in summary["components"].values()) == footprint.file_bytes
    shared_bytes = summary["components"]["pack"]["disk_bytes"]
    assert 0 <= shared_bytes - sum(entry["shared_bytes"] for entry in summary["entries"]) < 300
