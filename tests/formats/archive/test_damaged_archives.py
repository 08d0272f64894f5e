"""Archives that are corrupt, or that have valid checksums but inconsistent contents."""

import struct
import subprocess
import sys
import zlib
from contextlib import suppress

import msgpack
import numpy as np
import pytest
import zstandard

from helpers.support import REPOSITORY
from xsarchive_formats import limits
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.codecs.bounded import entropy
from xsarchive_formats.codecs.bounded.stream import StreamReader, StreamWriter
from xsarchive_formats.container import filters
from xsarchive_formats.container.sections import MAGIC
from xsarchive_formats.errors import DamagedArchiveError, InputError, LimitError

FIXTURES = REPOSITORY / "tests" / "fixtures" / "v1"


def build_container_bytes(header, payload=b"", version=(1, 0)):
    prefix = struct.pack("<8sHHI", MAGIC, *version, len(header)) + header
    return prefix + struct.pack("<I", zlib.crc32(prefix)) + payload


class EditableArchive:
    """A parsed fixture that can be modified and serialised with new checksums. `entry` is its first entry."""

    def __init__(self, model):
        content = (FIXTURES / f"{model}.djx").read_bytes()
        container = Archive(content).container
        self.tree = msgpack.unpackb(content[16 : container.header_bytes - 4])
        self.meta, self.entry, self.stored_entry = (
            self.tree["meta"],
            self.tree["sections"][1],
            container.sections[1],
        )
        for item, section in zip(self.tree["sections"], container.sections, strict=True):
            for key, record in item["arrays"].items():
                record[3:] = [section.read_bytes(key)]

    def set_array(self, key, array):
        self.entry["arrays"][key] = [array.dtype.str[1:], array.shape, *filters.compress_array(array)]

    def set_first_value(self, key, value):
        array = self.stored_entry.read_array(key, max_size=10**6)
        array.flat[0] = value
        self.set_array(key, array)

    def set_stream(self, *fields):
        writer = StreamWriter()
        writer.write_naturals(np.concatenate(fields))
        self.set_array("scatter/0", writer.to_bytes())

    def to_bytes(self, version=(1, 0)):
        payload = []
        for record in (record for item in self.tree["sections"] for record in item["arrays"].values()):
            payload.append(record[3])
            record[3:] = [len(record[3]), zlib.crc32(record[3])]
        return build_container_bytes(msgpack.packb(self.tree), b"".join(payload), version)


def load_all_entries(content):
    archive = Archive(content)
    archive.check_integrity()
    return [
        archive.load_operators(name, info.state_count - 1, info.order)
        for name, info in archive.entries.items()
    ]


def compress_zeros(size):
    return zstandard.ZstdCompressor(level=1).compress(bytes(size))


STEP = 1 << 23
INCONSISTENT = {
    "unknown model": (lambda archive: archive.meta.update(model="magic"), "model 'magic'"),
    "no groups": (lambda archive: archive.meta.update(groups=0), "number of groups"),
    "other groups": (lambda archive: archive.meta.update(groups=5), "shape"),
    "groups as text": (lambda archive: archive.meta.update(groups="70"), "number of groups"),
    "tolerance": (lambda archive: archive.meta.update(tolerance=float("nan")), "tolerance"),
    "notes": (lambda archive: archive.meta["provenance"].update(notes=5), "notes are not a list"),
    "sources": (
        lambda archive: archive.meta["provenance"].update(sources=["a.h5"]),
        "sources are not a list",
    ),
    "nesting": (
        lambda archive: archive.meta["provenance"].update(x=msgpack.unpackb(b"\x91" * 40 + b"\x00")),
        "nested",
    ),
    "no entries": (lambda archive: archive.tree.update(sections=[]), "no entries"),
    "same name": (lambda archive: archive.entry.update(name="vector"), "same name"),
    "unknown codec": (lambda archive: archive.entry["meta"].update(codec="os"), "unknown codec"),
    "missing key": (lambda archive: archive.entry["meta"].pop("order"), "malformed"),
    "missing moments": (lambda archive: archive.entry["meta"].update(order=9), "missing|no moment"),
    "temperatures": (lambda archive: archive.entry["meta"].update(temperatures=[3, 2, 1]), "ascending"),
    "fewer temperatures": (lambda archive: archive.entry["meta"].update(temperatures=[3]), "shape"),
    "NaN total": (
        lambda archive: archive.set_array("total", np.full((3, archive.meta["groups"]), np.nan)),
        "not finite",
    ),
    "signalling NaN": (
        lambda archive: archive.set_array(
            "total", np.full((3, archive.meta["groups"]), 0x7FA00000, "u4").view("f4")
        ),
        "not finite",
    ),
    "NaN extra": (lambda archive: archive.set_array("extras/2/fission", np.array([np.inf])), "not finite"),
    "objects": (lambda archive: archive.entry["arrays"]["total"].__setitem__(0, "O"), "unknown type"),
    "edges": (lambda archive: archive.tree["sections"][0]["arrays"]["edges"].__setitem__(0, "i2"), "decode"),
    "excessive declared size": (
        lambda archive: archive.entry["arrays"].update(
            {"extras/2/x": ["u1", [1 << 26], "zstd", compress_zeros(1 << 26)]}
        ),
        "cannot be stored in",
    ),
    "excessive frame size": (
        lambda archive: archive.entry["arrays"].update(
            {"extras/2/x": ["u1", [8], "zstd", compress_zeros(1 << 26)]}
        ),
        "size of its shape",
    ),
    "empty with oversized axis": (
        lambda archive: archive.entry["arrays"].update({"extras/2/x": ["f8", [0, 1 << 63], "raw", b""]}),
        "decode",
    ),
}
INCONSISTENT_BY_MODEL = {
    "band outside": ("lossless", lambda archive: archive.set_first_value("scatter/2/0/bands", 32), "outside"),
    "short values": (
        "lossless",
        lambda archive: archive.set_array("scatter/2/0/values", np.ones(3)),
        "shape",
    ),
    "NaN value": (
        "lossless",
        lambda archive: archive.set_first_value("fission/2/values", np.nan),
        "not finite",
    ),
    "no stream": ("bounded", lambda archive: archive.set_array("scatter/0", np.zeros(0, "u1")), "lanes"),
    "many lanes": (
        "bounded",
        lambda archive: archive.set_array("scatter/0", np.full(99, 255, "u1")),
        "lanes",
    ),
    "no step": (
        "bounded",
        lambda archive: archive.set_stream([3, 1, 1, 0, 0]),
        "invalid bounded stream header",
    ),
    "many blocks": ("bounded", lambda archive: archive.set_stream([3, 1, 1, STEP, 10**11]), "ends before"),
    "block outside": (
        "bounded",
        lambda archive: archive.set_stream([3, 1, 1, STEP, 1], [60, 20, 0, 5]),
        "do not fit",
    ),
    "high rank": (
        "bounded",
        lambda archive: archive.set_stream([3, 1, 1, STEP, 1], [0, 5, 20, 5, 10**6]),
        "at most 32",
    ),
    "few states": ("bounded", lambda archive: archive.set_stream([3, 1, 1, STEP, 0]), "ends before"),
} | {
    f"{model}, {name}": (model, *case)
    for name, case in INCONSISTENT.items()
    for model in ("lossless", "bounded")
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "change", "message"), INCONSISTENT_BY_MODEL.values(), ids=INCONSISTENT_BY_MODEL
)
def test_inconsistent_contents_are_rejected(model, change, message):
    change(editable := EditableArchive(model))
    with pytest.raises(DamagedArchiveError, match=message):
        load_all_entries(editable.to_bytes())


@pytest.mark.slow
def test_modified_stream_is_rejected_or_decodes_to_finite_matrices():
    stored = EditableArchive("bounded").stored_entry.read_array("scatter/0", max_size=10**6)
    integers = StreamReader(stored).read_integers(entropy.LANE_LENGTH * int(stored[:4].view("<u4")[0]))
    rng, valid_count = np.random.default_rng(0), 0
    for _ in range(40):
        changed, editable = integers.copy(), EditableArchive("bounded")
        changed[int(len(integers) ** rng.random()) - 1] += int(2 ** rng.uniform(0, 39)) * rng.choice([-1, 1])
        editable.set_array("scatter/0", entropy.encode_integers(changed))
        with suppress(DamagedArchiveError):
            for matrix in Archive(editable.to_bytes()).load_operators("fuel", 2, 3).scatter:
                assert np.isfinite(matrix.to_dense()).all()
            valid_count += 1
    assert 0 < valid_count < 40


def test_newer_minor_version_opens_and_newer_major_version_is_rejected():
    editable = EditableArchive("bounded")
    editable.meta["unknown_field"] = editable.entry["meta"]["unknown_field"] = [1]
    editable.set_array("unknown_field", np.ones(3))
    editable.tree["sections"].append(
        {"kind": "unknown_field", "name": "", "meta": {}, "memory": {}, "arrays": {}}
    )
    assert len(load_all_entries(editable.to_bytes(version=(1, 7)))) == 2
    with pytest.raises(InputError, match=r"format version 3\.0"):
        load_all_entries(EditableArchive("bounded").to_bytes(version=(3, 0)))


def build_oversized_archive(case):
    editable = EditableArchive("bounded")
    if case == "header":
        return struct.pack("<8sHHI", MAGIC, 1, 0, limits.MAX_HEADER_BYTES + 1)
    if case == "groups":
        editable.meta["groups"] = limits.MAX_GROUPS + 1
    elif case == "entries":
        editable.tree["sections"] += [
            editable.entry | {"name": str(n), "arrays": {}} for n in range(limits.MAX_ENTRIES)
        ]
    else:
        editable.entry["meta"] |= {
            "order": {"order": 10**9},
            "temperatures": {"temperatures": [*range(2000)]},
        }[case]
    return editable.to_bytes()


@pytest.mark.parametrize("case", ["header", "groups", "entries", "order", "temperatures"])
def test_sizes_above_the_limits_are_rejected(case):
    with pytest.raises(LimitError, match=f"(?i){case}.*above the limit"):
        Archive(build_oversized_archive(case))


@pytest.mark.slow
@pytest.mark.parametrize(
    "header",
    [
        b"\x82\xa1a\x01\xa1a\x02",  # a repeated key
        b"\x91" * 100_000,  # lists within lists
        b"\xdd\xff\xff\xff\xff",  # a list of four billion
        b"\xdc\x00\xc8" + (b"\xdc\xff\xff" + b"\x90" * 65535) * 200,  # thirteen million empty lists
    ],
    ids=["repeated", "deep", "long", "wide"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
def test_malformed_header_is_rejected_within_one_gigabyte_of_memory(tmp_path, header):
    (tmp_path / "a.djx").write_bytes(build_container_bytes(header))
    script = 'ulimit -v 1000000; OPENBLAS_NUM_THREADS=1 exec "$0" -m xsarchive inspect "$1"'
    process = subprocess.run(
        ["sh", "-c", script, sys.executable, tmp_path / "a.djx"], capture_output=True, text=True
    )
    assert process.returncode == 2
    assert "its header is malformed" in process.stderr


def test_truncations_and_bit_flips_are_detected():
    command = [sys.executable, "-m", "tools.fuzzing.damage_archives", "--cases", "90"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "refused" in process.stdout
