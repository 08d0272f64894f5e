"""Behaviour common to all formats: detection, gzip, merging, selection, renaming and limits."""

import gzip
import io
import pickle
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

from tools.support.library_files import OPENSN, assert_cross_sections_close, write_file, write_openmc_file
from tools.support.random_library import make_random_library
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.data.library import Library
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_libraries, read_library
from xsarchive_formats.writers.dispatch import FORMATS, write_library

ARRAYS = {"names": ["a", "b"], "total": [[1, 2], [3, 4]], "scatter": np.arange(8).reshape(2, 1, 2, 2) / 10}


def write_npz(path, **changes):
    np.savez(path, **ARRAYS | changes)
    return path


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("format", [*FORMATS, "djx"])
def test_format_is_detected_from_plain_or_gzipped_content(tmp_path, format, compress):
    library = make_random_library()
    library = library.with_entries([library.get_entry("water")])
    if format == "djx":
        write_archive(tmp_path / "plain.x", library)
    else:
        write_library(tmp_path / "plain.x", library, format)
    actual = read_library(write_file(tmp_path / "water.txt", compress((tmp_path / "plain.x").read_bytes())))
    assert [(origin["name"], origin["format"]) for origin in actual.origins] == [("water.txt", format)]
    # Libraries are pickled for worker processes.
    assert_cross_sections_close(pickle.loads(pickle.dumps(actual)).read("water"), library.read("water"), 1e-7)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"name,total\n", "none of the formats read"),
        (OPENSN.encode("utf-16"), "UTF-16"),
        (gzip.compress(OPENSN.encode())[:-9], "gzip compression is damaged"),
        (struct.pack("<i80xi", 80, 80), "MODER"),
        (struct.pack("<i28si", 28, b"matxs   ", 28), "binary MATXS"),
        (b"VERSION (idx, [1: 14]) = 'Serpent 2.1.29' ;", "Serpent"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5 structure is damaged"),
        (b"PK\x03\x04" + bytes(99), "not a valid .npz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_file_error_names_the_format(tmp_path, content, message):
    with pytest.raises(InputError, match=f"library.h5: .*{message}"):
        read_library(write_file(tmp_path / "library.h5", content))


@pytest.mark.parametrize(
    ("attributes", "dataset", "message"),
    [
        ({"# groups": 2}, "material/a", "OpenMOC"),
        ({}, "a/capture", "MC/DC"),
        ({"filetype": "statepoint"}, "a", "statepoint"),
    ],
)
def test_unsupported_hdf5_error_names_the_layout(tmp_path, attributes, dataset, message):
    with h5py.File(tmp_path / "other.h5", "w") as root:
        root.attrs.update(attributes)
        root[dataset] = [1.0]
    with pytest.raises(InputError, match=message):
        read_library(tmp_path / "other.h5")


def test_npz_as_documented(tmp_path):
    path = write_npz(
        tmp_path / "l.npz",
        nu_fission=[[1, 2], [0, 0]],
        chi=[[0.75, 0.25], [0, 0]],
        dpa=[[5, 6], [7, 8]],
        title="x",
    )
    library = read_library(path)
    assert [info.fissile for info in library.entries.values()] == [True, False]
    assert library.read("a").get_fission_matrix().tolist() == [[0.75, 0.25], [1.5, 0.5]]
    assert library.read("b").scatter.tolist() == [[[0.4, 0.5], [0.6, 0.7]]]
    assert library.read("b").extras["dpa"].tolist() == [7, 8]
    assert "l.npz: not kept: title" in library.notes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"names": np.array(["a", "b"], object)}, "Python objects"),
        ({"scatter": np.ones((2, 2, 2))}, r"\[m, l, from, to\]"),
        ({"nu_fission": np.ones((2, 2))}, "a vector with chi"),
        ({"nu_fission": np.ones((2, 2)), "chi": np.ones((2, 2))}, "chi sums to 2"),
        ({"nufission": np.ones((2, 2, 2))}, "a matrix named 'nufission'"),
        ({"edges": [1, 2, 3]}, "descend"),
        ({"total": [[1, 2], [np.inf, 4]]}, r"\(b\): total is not finite"),
        ({"names": ["a", "a"], "temperatures": [300, 300]}, "distinct"),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_library(write_npz(tmp_path / "l.npz", **changes))


@pytest.mark.filterwarnings("error")
def test_python_2_npz_header_is_read_without_warnings(tmp_path):
    with (
        zipfile.ZipFile(write_npz(tmp_path / "new.npz")) as new,
        zipfile.ZipFile(tmp_path / "old.npz", "w") as old,
    ):
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"(2, 2), }  ", b"(2L, 2L), }"))
    assert read_library(tmp_path / "old.npz").read("b").total.tolist() == [3, 4]


def test_merging_selecting_and_renaming(tmp_path):
    paths = [
        write_npz(tmp_path / "one.npz"),
        write_npz(tmp_path / "two.npz", total=[[5, 6], [7, 8]]),
        write_file(tmp_path / "c.xs", OPENSN),
    ]
    with pytest.raises(InputError, match=r"would both be named 'a': use --rename .*two\.npz:a=NEW"):
        read_libraries(paths)
    merged = read_libraries(paths, select=["c", "one.npz:a", "z"], rename={"two.npz:a": "z", "c": "fuel"})
    assert {name: merged.read(name).total[0] for name in merged.entries} == {"a": 1, "z": 5, "fuel": 0.5}
    assert len(merged.origins) == 3
    assert read_library(paths[0], rename={"a": "b", "b": "a"}).read("a").total[0] == 3
    for options in ({"select": ["x"]}, {"rename": {"x": "y"}}):
        with pytest.raises(InputError, match="no entry is named 'x'; there are a, b"):
            read_library(paths[0], **options)


def test_different_group_structures_are_rejected(tmp_path):
    first = write_npz(tmp_path / "one.npz", edges=[2e7, 0.625, 0])
    with pytest.raises(InputError, match=r"different group structures: edge 2 is 0\.625 and 0\.626 eV"):
        read_libraries([first, write_npz(tmp_path / "two.npz", edges=[2e7, 0.626, 0])])
    write_library(tmp_path / "six.npz", make_random_library(), "npz")
    with pytest.raises(InputError, match="2 and 6 groups"):
        read_libraries([first, tmp_path / "six.npz"])


def test_suspected_legendre_factor_is_reported(tmp_path):
    write_library(tmp_path / "h.npz", Library.from_arrays(["H"], [[1]], [[[[1]], [[2]]]]), "npz")
    assert any("2l + 1" in note for note in read_library(tmp_path / "h.npz").notes)


@pytest.mark.filterwarnings("error")
def test_legendre_factor_check_ignores_overflow(tmp_path):
    np.savez(tmp_path / "h.npz", names=["H"], total=np.ones((1, 2)), scatter=np.full((1, 2, 2, 2), 1e308))
    assert not any("2l + 1" in note for note in read_library(tmp_path / "h.npz").notes)


def write_oversized_files(directory):
    yield write_file(directory / "gzip", gzip.compress(bytes(1 << 24)) * 500)
    for group_count, moment_count in ((20_001, 1), (20_000, 1), (5_000, 60), (2, 999_999_999)):
        text = OPENSN.replace("GROUPS 2", f"GROUPS {group_count}").replace(
            "MOMENTS 2", f"MOMENTS {moment_count}"
        )
        yield write_file(directory / f"{group_count}.xs", text.replace("M_GFROM_GTO_VAL 1 0 1 -1.5e-3", ""))
    for group_count, order in ((10**9, 0), (8_000, 1), (8_000, 64)):
        path = write_openmc_file(directory / f"{group_count}-{order}.h5", {"scatter": [[[1]]]}, order=order)
        with h5py.File(path, "r+") as root:
            root.attrs.update({"energy_groups": group_count, "group structure": np.arange(8_001.0)})
            bands = root["m/294K/scatter_data"]
            bands.clear()
            for name, size, fill in (
                ("g_min", 8_000, 1),
                ("g_max", 8_000, 8_000),
                ("scatter_matrix", 2 * 8_000**2, 0),
            ):
                bands.create_dataset(name, (size,), "f8", fillvalue=fill)  # allocates no storage
        yield path
    for shape in ((1, 1, 10**6, 10**6), (20_000, 1, 20_000, 20_000)):
        with zipfile.ZipFile(path := directory / f"{shape[0]}.npz", "w") as zip_file:
            header = io.BytesIO()
            np.lib.format.write_array_header_1_0(
                header, {"descr": "<f8", "fortran_order": False, "shape": shape}
            )
            zip_file.writestr("scatter.npy", header.getvalue())
        yield path


MEMORY_LIMITED_SCRIPT = """
import resource, sys
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
for path in sys.argv[1:]:
    try:
        library = read_library(path)
        library.read(next(iter(library.entries)))
    except InputError as error:
        print(type(error).__name__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_oversized_dimensions_are_rejected_within_1_gb(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    paths = list(write_oversized_files(tmp_path))
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *paths], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["LimitError"] * len(paths)
