"""An open source gives the data of the version that was opened, or a clear error."""

import os
import pickle
import shutil

import numpy as np
import pytest

import xsarchive
from tools.support.library_files import write_openmc_file
from xsarchive_training.datasets.reader import Dataset

GROUP_COUNT = 40  # large enough for the OpenMC reader to defer its reads


def write_version(path, total):
    data = {"total": np.full(GROUP_COUNT, total), "scatter": np.full((GROUP_COUNT, GROUP_COUNT, 2), 0.01)}
    library = write_openmc_file(path.with_suffix(".h5"), data, temperatures=(300, 600))
    if path.suffix != ".h5":
        (xsarchive.convert if path.suffix == ".djx" else xsarchive.export)(library, path)
    return path


def read_total(store):
    return store.material({"m": 1.0}, 300).total[0]


@pytest.fixture(params=[".h5", ".djx", ".npz"])
def versions(request, tmp_path):
    return [write_version(tmp_path / f"{total}{request.param}", float(total)) for total in (1, 2)]


def test_a_store_keeps_its_version_when_the_path_is_replaced_or_deleted(versions):
    first, second = versions
    stores = [xsarchive.open(first), xsarchive.open(first)]
    second.replace(first)
    assert (read_total(stores[0]), read_total(xsarchive.open(first))) == (1, 2)
    first.unlink()
    assert read_total(stores[1]) == 1


def test_a_file_that_is_rewritten_in_place_never_gives_new_data(versions):
    first, second = versions
    os.utime(first, (1e9, 1e9))
    store = xsarchive.open(first)
    shutil.copyfile(second, first)
    if first.suffix == ".npz":  # read whole on opening
        assert read_total(store) == 1
        return
    if first.suffix == ".h5":  # it has no checksums, so the same size and time must not hide the change
        os.utime(first, (1e9, 1e9))
    with pytest.raises(xsarchive.SourceChangedError, match="modified after it was opened"):
        read_total(store)


def test_an_unpickled_archive_requires_the_same_version(tmp_path):
    first, second = (write_version(tmp_path / f"{total}.djx", float(total)) for total in (1, 2))
    pickled = pickle.dumps(xsarchive.Archive(first))
    assert read_total(xsarchive.open(pickle.loads(pickled))) == 1
    second.replace(first)
    with pytest.raises(xsarchive.SourceChangedError):
        read_total(xsarchive.open(pickle.loads(pickled)))


def test_a_dataset_that_is_replaced_gives_no_new_samples(tmp_path):
    library = xsarchive.Library.from_arrays(["m"], np.ones((1, 2)), np.full((1, 1, 2, 2), 0.1))
    xsarchive.write_dataset(tmp_path / "flux.zarr", library, [({"m": 1.0}, [[1.0, 1.0]])])
    dataset = Dataset(tmp_path / "flux.zarr")
    xsarchive.write_dataset(tmp_path / "flux.zarr", library, [({"m": 1.0}, [[1.0, 3.0]])])
    with pytest.raises(xsarchive.SourceChangedError, match="replaced"):
        dataset.read_chunk(0)
