"""`convert` adds, replaces and excludes entries, and `verify` checks them against their own files."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_expecting_error, run_json
from tools.support.random_library import make_random_library

pytestmark = pytest.mark.usefixtures("working_directory")
WATER = make_random_library(groups=6).read("water")


def write_entries(path, factors, mean_cosine=0.3, has_edges=True):
    """Write an .npz library with an entry for each name in `factors`, scaled by its value."""
    scales = np.array(list(factors.values()))
    scatter = np.stack([WATER.scatter[0], mean_cosine * WATER.scatter[0]])
    edges = {"edges": make_random_library(groups=6).edges} if has_edges else {}
    total = np.outer(scales, WATER.total)
    np.savez(path, names=list(factors), total=total, scatter=np.multiply.outer(scales, scatter), **edges)
    return path


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def assert_copied(old_path, new_path, name):
    old, new = xsarchive.read_library(old_path), xsarchive.read_library(new_path)
    assert old.entries[name].record == new.entries[name].record
    for field in ("total", "scatter", "nu_fission"):
        np.testing.assert_array_equal(getattr(old.read(name), field), getattr(new.read(name), field))


@pytest.mark.parametrize(
    ("options", "model", "new_bound"),
    [
        ({"model": "lossless"}, "lossless", 0),
        ({"tolerance": 1e-5}, "bounded", 1e-5),
        ({"tolerance": 1e-2}, "bounded", 1e-3),
    ],
)
def test_adding_an_entry_copies_the_others_and_does_not_loosen_the_bound(options, model, new_bound):
    xsarchive.convert("library.npz", "old.djx", **options)
    more = write_entries("more.npz", {"steam": 0.1}, mean_cosine=2, has_edges=False)
    run_command("convert", "old.djx", more, "-o", "new.djx")
    new = xsarchive.Archive("new.djx")
    assert (new.model, list(new.entries)) == (model, ["fuel", "water", "steam"])
    assert new.entries["steam"].record.error_bound == new_bound
    assert len(new.entries["steam"].record.source_notes) == 2
    for name in ("fuel", "water"):
        assert_copied("old.djx", "new.djx", name)

    run_command("convert", "new.djx", "-o", "restored.djx", "--exclude", "steam")
    provenance = xsarchive.Archive("restored.djx").provenance
    assert provenance["notes"] == xsarchive.Archive("old.djx").provenance["notes"]
    assert [source["name"] for source in provenance["sources"]] == ["new.djx", "library.npz"]
    assert_copied("old.djx", "restored.djx", "fuel")


def test_lossless_and_bounded_archives_merge_unchanged_unless_a_model_is_given():
    xsarchive.convert("library.npz", "exact.djx", model="lossless")
    xsarchive.convert(write_entries("more.npz", {"steam": 0.1}), "more.djx", tolerance=1e-4)
    xsarchive.convert(["exact.djx", "more.djx"], "new.djx")
    assert_copied("exact.djx", "new.djx", "fuel")
    assert_copied("more.djx", "new.djx", "steam")
    assert xsarchive.verify("new.djx", ["library.npz", "more.npz"]).passed
    xsarchive.convert(["exact.djx", "more.djx"], "new.djx", model="bounded")
    assert xsarchive.Archive("new.djx").entries["fuel"].record.error_bound == 1e-3


def test_replacing_an_entry_needs_the_option_and_drops_its_old_record():
    xsarchive.convert([write_entries("bad.npz", {"steam": 0.1}, mean_cosine=2), "library.npz"], "old.djx")
    good = write_entries("good.npz", {"steam": 0.2})
    assert "--replace" in run_expecting_error("convert", "old.djx", good, "-o", "new.djx")
    summary = run_json("convert", "old.djx", good, "-o", "new.djx", "--replace")
    assert "exceeds P0" in str(xsarchive.Archive("old.djx").provenance)
    assert "exceeds P0" not in str(summary) and "bad.npz" not in str(summary)
    new = xsarchive.read_library("new.djx")
    assert list(new.entries) == ["steam", "fuel", "water"]
    np.testing.assert_allclose(new.read("steam").total, 0.2 * WATER.total, rtol=1e-6)
    assert new.entries["steam"].record.sources[0].sha256 == hash_file(good)


def test_excluding_members_of_a_shared_section_keeps_the_bits_of_the_others():
    factors = dict(zip(map(str, range(40)), np.random.default_rng(0).uniform(0.5, 2, 40), strict=True))
    xsarchive.convert(write_entries("many.npz", factors), "old.djx")
    assert xsarchive.Archive("old.djx").get_sections("shared")
    xsarchive.convert(["old.djx", "library.npz"], "new.djx", exclude=["0", "old.djx:17"])
    difference = xsarchive.diff("old.djx", "new.djx", tolerance=0)
    assert (difference.removed, difference.added) == (("0", "17"), ("fuel", "water"))
    assert difference.values == ()


def test_an_invalid_exclusion_is_refused():
    arguments = ("convert", "library.npz", "-o", "new.djx", "--exclude", "fuel", "--exclude")
    assert "no entry is named 'steel'" in run_expecting_error(*arguments, "steel")
    assert "every entry is excluded" in run_expecting_error(*arguments, "water")


def test_verify_takes_several_files_or_a_directory_and_records_their_digests():
    Path("tapes").mkdir()
    files = [write_entries("tapes/a.npz", {"steam": 0.1}), write_entries("tapes/b.npz", {"ice": 0.9})]
    xsarchive.convert(["library.npz", "tapes"], "a.djx")
    digests = set(map(hash_file, ["library.npz", *files]))
    for libraries in (
        ["library.npz", *files],
        ["library.npz", "tapes"],
        ["tapes", "--against", "library.npz"],
    ):
        summary = run_json("verify", "a.djx", "--against", *libraries)
        assert len(summary["entries"]) == 4
        assert {file["sha256"] for file in summary["provenance"]["against_files"]} == digests
    report = run_command("verify", "a.djx", "--against", "tapes", "library.npz", "slab.toml").stdout
    for text in (*digests, hash_file("a.djx"), hash_file("slab.toml"), f"xsarchive {xsarchive.__version__}"):
        assert text in report


def test_verify_checks_a_single_entry_only_on_request():
    more = write_entries("more.npz", {"steam": 0.1})
    xsarchive.convert(["library.npz", more], "a.djx", rename={"steam": "vapour"})
    arguments = ("verify", "a.djx", "--against", more)
    assert "--select" in run_expecting_error(*arguments)
    assert list(run_json(*arguments, "--select", "vapour")["entries"]) == ["vapour"]
    assert "vapour, of 3 entries" in run_command(*arguments, "--select", "vapour").stdout
    assert "not selected: fuel, water" in run_expecting_error(*arguments, "slab.toml", "--select", "vapour")
    assert "no entry is named 'ice'" in run_expecting_error("verify", "a.djx", "--select", "ice")
    write_entries(more, {"steam": 0.101})
    assert "vapour: the error of" in run_command(*arguments, "--select", "vapour", status=3).stderr


@pytest.mark.parametrize("bytes_type", [bytes, bytearray, memoryview])
def test_the_bytes_of_an_archive_can_be_converted_and_verified_against(bytes_type):
    xsarchive.convert(write_entries("a.npz", {"water": 1.0}), "a.djx", model="lossless")
    content = bytes_type(Path("a.djx").read_bytes())
    xsarchive.convert(content, "b.djx", model="lossless")
    assert xsarchive.diff("a.npz", "b.djx").equal
    assert xsarchive.verify("b.djx", content).passed
