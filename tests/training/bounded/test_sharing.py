"""Entries that share a basis or a pack: the guarantee, sizes, and copying."""

from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.related_entries import build_grid_entry, build_mixtures, build_nuclides
from tools.support.related_libraries import build_few_group_library
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.codecs.shared import sections
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_training.bounded import write_bounded
from xsarchive_training.bounded.sharing import families


def write_and_open(path, library, tolerance=1e-3, **options):
    write_bounded(path, library, tolerance, **options)
    return Archive(path)


def get_codecs(archive):
    return [section.meta["codec"] for section in archive.get_sections("entry")]


def list_arrays(state):
    return [
        state.total,
        state.scatter,
        state.get_fission_matrix(),
        *map(state.extras.get, sorted(state.extras)),
    ]


def assert_guarantee(archive, library, tolerance):
    for name, info in library.entries.items():
        for index in range(info.state_count):
            exact, decoded = library.read(name, index), archive.expand_state(name, index)
            pairs = [(exact.scatter, decoded.scatter)]
            if info.fissile:
                pairs.append((exact.get_fission_matrix()[None], decoded.get_fission_matrix()[None]))
            for reference, matrices in pairs:
                bounds = tolerance * np.maximum(abs(reference), abs(reference[0]))
                assert (abs(matrices - reference) <= bounds).all()
                row_errors = abs((matrices[0] - reference[0]).sum(axis=1))
                assert (row_errors <= 2.0**-22 * abs(reference[0]).sum(axis=1)).all()
            np.testing.assert_allclose(decoded.scatter[0].diagonal(), exact.scatter[0].diagonal(), 1.2e-7)
            np.testing.assert_allclose(decoded.total, exact.total, 6e-8)
            assert decoded.extras.keys() == exact.extras.keys()
            for key, array in exact.extras.items():
                assert decoded.extras[key].shape == array.shape
                np.testing.assert_allclose(decoded.extras[key], array, 6e-8)


def assert_same_bits(first, second, names):
    for name in names:
        for state in range(first.entries[name].state_count):
            pairs = (list_arrays(archive.expand_state(name, state)) for archive in (first, second))
            assert all(np.array_equal(*pair) for pair in zip(*pairs, strict=True))


def corrupt_state(state, generator):
    """Make a few elements and an extra non-linear: scaled, negated, removed, or where P0 is zero."""
    scatter, group_count = state.scatter.copy(), len(state.total)
    for factor in (1.01, 30, -1, 0):
        group = generator.integers(group_count - 2)
        scatter[:, group, group + generator.integers(2)] *= factor
    scatter[-1, -1, 0] = generator.normal() * 1e-40
    return replace(state, scatter=scatter, extras={**state.extras, "noise": generator.normal(size=(2, 3))})


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "tolerance"), [(0, 1e-3), (1, 0.05), (2, 1e-4), (3, 1e-3)])
def test_a_basis_meets_the_guarantee(tmp_path, seed, tolerance):
    generator = np.random.default_rng(seed)
    mixtures = build_mixtures(30, seed=seed, absent_fraction=0.25 * (seed % 2))
    states = [mixtures.read(name, 0) for name in mixtures.entries]
    if seed == 2:
        states = [replace(state, scatter=state.scatter.astype(np.float32).astype(float)) for state in states]
    if seed == 3:
        states[::6] = [corrupt_state(state, generator) for state in states[::6]]
    library = mixtures.with_entries(Entry.from_states(f"m{i}", [state]) for i, state in enumerate(states))
    archive = write_and_open(tmp_path / "a.djx", library, tolerance)
    assert get_codecs(archive).count("basis") >= 22
    assert_guarantee(archive, library, tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_a_pack_meets_the_guarantee(tmp_path, seed):
    generator = np.random.default_rng(seed)
    group_count, tolerance = (1, 2, 3, 5, 8, 4)[seed], (1e-3, 0.2, 2e-5)[seed % 3]

    def draw_array(*shape):
        values = generator.choice([0, 1, 1, 1, -1], shape) * 10 ** generator.uniform(-6 * seed - 1, 3, shape)
        return np.char.mod("%.5e", values).astype(float) if seed % 2 else values

    def draw_state():
        scatter, fission = draw_array(3, group_count, group_count), draw_array(group_count, group_count)
        extras = {"families": draw_array(2, group_count), "scalar": draw_array(1).reshape(())}
        return CrossSections(draw_array(group_count), scatter, fission, None, extras)

    axes = [("burnup", [0, 1, 2])]
    entries = [
        Entry.from_states(name, [draw_state() for _ in range(6)], [300, 600], axes=axes) for name in "abcd"
    ]
    library = Library(group_count, None, entries)
    archive = write_and_open(tmp_path / "a.djx", library, tolerance)
    assert set(get_codecs(archive)) == {"pack"}
    assert_guarantee(archive, library, tolerance)


@pytest.mark.slow
def test_blends_are_much_smaller_and_an_unrelated_entry_stays_apart(tmp_path):
    mixtures = build_mixtures(24)
    stranger = Entry.from_states("stranger", [build_nuclides(seed=9).read("n0", 0)])
    library = mixtures.with_entries([stranger, *map(mixtures.get_entry, mixtures.entries)])
    archive = write_and_open(tmp_path / "a.djx", library)
    apart = write_and_open(tmp_path / "b.djx", library, share=None)
    assert get_codecs(archive) == ["bounded", *["basis"] * 24]
    assert archive.container.file_bytes < 0.4 * apart.container.file_bytes
    assert len(archive.load_operators("m3", 0, 0).scatter) == 1
    assert len(archive.load_operators("m3", 0, 0).scatter[0].blocks)


@pytest.mark.slow
def test_unrelated_entries_give_the_same_file_as_without_sharing(tmp_path):
    library = build_nuclides(count=7)
    write_bounded(tmp_path / "a.djx", library)
    write_bounded(tmp_path / "b.djx", library, share=None)
    assert (tmp_path / "a.djx").read_bytes() == (tmp_path / "b.djx").read_bytes()


@pytest.mark.slow
def test_the_states_of_one_entry_share_a_basis(tmp_path):
    mixtures = build_mixtures(20)
    states = [mixtures.read(name, 0) for name in mixtures.entries]
    library = mixtures.with_entries([Entry.from_states("fuel", states, axes=[("burnup", range(20))])])
    archive = write_and_open(tmp_path / "a.djx", library)
    assert get_codecs(archive) == ["basis"]
    assert_guarantee(archive, library, 1e-3)


def test_a_smooth_grid_takes_few_bits_for_each_value(tmp_path):
    library = Library(4, None, [build_grid_entry("fuel", (12, 10, 5))])
    archive = write_and_open(tmp_path / "a.djx", library)
    value_count = 600 * sum(np.count_nonzero(a) for a in list_arrays(library.read("fuel", 0))[:2])
    assert 8 * archive.container.file_bytes < 8 * value_count


def test_a_large_entry_is_split_among_packs(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_MAX_PACK_SIZE", 1200)
    library = Library(4, None, [build_grid_entry("fuel", (3, 5, 4))])
    archive = write_and_open(tmp_path / "a.djx", library)
    assert len(archive.get_sections("shared")) > 2
    assert_guarantee(archive, library, 1e-3)


def test_opening_an_entry_decodes_only_its_own_pack(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_MAX_PACK_MEMBER_COUNT", 10)
    archive = write_and_open(tmp_path / "a.djx", build_few_group_library(45, 3))
    shapes, read_pack = [], sections.read_pack
    monkeypatch.setattr(sections, "read_pack", lambda *args: shapes.append(args[2]) or read_pack(*args))
    for name in ("m12", "m17", "m44"):
        archive.load_operators(name, 0, 1)
    assert shapes == [(10,), (5,)]


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["basis", "pack"])
def test_copied_entries_keep_their_bits(tmp_path, codec):
    library = build_mixtures(16) if codec == "basis" else build_few_group_library(40, 4)
    first = write_and_open(tmp_path / "a.djx", library)
    assert set(get_codecs(first)) == {codec}
    added = library.with_entries([Entry.from_states("added", [library.read("m0", 0)])])
    xsarchive.convert(added, tmp_path / "added.djx", model="lossless")
    xsarchive.convert([tmp_path / "added.djx", tmp_path / "a.djx"], tmp_path / "b.djx")
    second = Archive(tmp_path / "b.djx")
    assert_same_bits(first, second, first.entries)
    assert [s.name for s in second.get_sections("shared")] == [s.name for s in first.get_sections("shared")]

    xsarchive.convert(tmp_path / "b.djx", tmp_path / "c.djx", select=["m9", "m2"])
    third = Archive(tmp_path / "c.djx")
    assert_same_bits(first, third, ["m9", "m2"])
    if codec == "pack":  # no data of the other members remains
        assert [section.meta["shape"] for section in third.get_sections("shared")] == [[2]]
    xsarchive.convert(tmp_path / "b.djx", tmp_path / "d.djx", select=["added"])
    assert not Archive(tmp_path / "d.djx").get_sections("shared")
