"""Converting directories, and encoding entries on several workers."""

import gzip
from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.matrix_libraries import make_library, make_moderator
from helpers.shielded_libraries import make_columns, make_shielded_library
from xsarchive.parallel import encoding
from xsarchive_formats.data.library import Entry
from xsarchive_formats.errors import InputError

TEMPERATURES = (300.0, 600.0)


@pytest.fixture(scope="module")
def library():
    entries = {f"entry{order}": make_columns(20, TEMPERATURES, order=order) for order in range(3)}
    return make_shielded_library(TEMPERATURES, **entries)


@pytest.fixture(scope="module")
def serial_archive(library, tmp_path_factory):
    path = tmp_path_factory.mktemp("serial") / "serial.djx"
    xsarchive.convert(library, path, jobs=1)
    return path


@pytest.mark.slow
def test_local_workers_write_the_same_bytes(library, serial_archive, tmp_path):
    xsarchive.convert(library, tmp_path / "parallel.djx", jobs=2)
    assert (tmp_path / "parallel.djx").read_bytes() == serial_archive.read_bytes()


@pytest.mark.slow
def test_dask_workers_write_the_same_bytes(library, serial_archive, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as cluster:
        xsarchive.convert(library, tmp_path / "dask.djx", scheduler=cluster.scheduler_address)
    assert (tmp_path / "dask.djx").read_bytes() == serial_archive.read_bytes()


@pytest.mark.slow
def test_invalid_entry_in_a_worker_is_named_and_leaves_no_output(library, tmp_path):
    info, read = library.get_entry("entry1")
    invalid = Entry(info, lambda state: replace(read(state), total=np.full(20, np.nan)))
    with pytest.raises(InputError, match="entry1: total is not finite"):
        xsarchive.convert(
            library.with_entries([library.get_entry("entry0"), invalid]), tmp_path / "out.djx", jobs=2
        )
    assert not list(tmp_path.iterdir())


def test_default_job_count_follows_the_work_and_the_memory(library, monkeypatch):
    monkeypatch.setattr(encoding, "count_cores", lambda: 16)
    entries = [library.get_entry("entry2")] * 40
    assert [encoding._choose_job_count(entries, group_count) for group_count in (20, 361, 2000, 9000)] == [
        1,
        16,
        5,
        1,
    ]


def test_inspect_and_verify_cover_the_tables(library, serial_archive):
    footprint = xsarchive.inspect(serial_archive)
    records = [section.records["shielding/0"] for section in footprint.archive.get_sections("entry")]
    assert footprint.components()["shielding"]["disk_bytes"] == sum(record.stored_bytes for record in records)
    assert footprint.dense_bytes == 8 * 20**2 * 2 * 4 * (2 + 3 + 4)
    assert "4, down to 1 b" in str(footprint)
    assert xsarchive.verify(serial_archive, library).passed
    changed = {
        name: make_columns(20, TEMPERATURES, order=info.order) for name, info in library.entries.items()
    }
    changed["entry1"][1][2][0].scatter[1, 4, 5] *= 1.01
    assert not xsarchive.verify(serial_archive, make_shielded_library(TEMPERATURES, **changed)).passed


@pytest.fixture
def library_directory(tmp_path):
    directory = tmp_path / "library"
    (directory / "old").mkdir(parents=True)
    for name in ("b", "a", "old/a", ".hidden"):
        state = make_moderator(4, order=0, fissile=False)
        np.savez(directory / f"{name}.npz", names=[name], total=[state.total], scatter=[state.scatter])
    (directory / "README").write_text("Processed by hand.")
    xsarchive.convert(make_library(c=[state]), directory / "earlier.djx")
    return directory


def test_directory_stands_for_its_library_files(library_directory, caplog):
    output = library_directory / "earlier.djx"
    assert list(xsarchive.convert(library_directory, output).archive.entries) == ["a", "b"]
    assert "README" in caplog.text
    assert xsarchive.verify(output, library_directory).passed
    with pytest.raises(InputError, match="input"):
        xsarchive.convert(library_directory, library_directory / "a.npz", overwrite=True)


def test_damaged_file_in_a_directory_is_not_skipped(library_directory, tmp_path):
    (library_directory / "d.gendf.gz").write_bytes(gzip.compress(bytes(range(256)) * 99)[:-20])
    with pytest.raises(InputError, match=r"d\.gendf\.gz"):
        xsarchive.convert(library_directory, tmp_path / "out.djx")


def test_directory_without_libraries_is_refused(tmp_path):
    with pytest.raises(InputError, match="contains no library file"):
        xsarchive.convert(tmp_path, tmp_path / "out.djx")
