"""Archives written by the first release. They must remain readable and must never be regenerated.

answers.npz holds, for each, the k of the problem beside it, and each entry's totals and its scattering
and fission sources from a flux of ones, as spec_reader gave them.
"""

import numpy as np
import pytest

import xsarchive
from helpers.matrix_libraries import make_full_feature_library
from helpers.spec_reader import read_entries
from helpers.support import VERSION_1_FIXTURES
from xsarchive_formats.archive.reader import Archive
from xsarchive_training.bounded import write_bounded


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lossless", "bounded"])
def test_version_1_archives_reproduce_reference_values(model):
    library = Archive(VERSION_1_FIXTURES / f"{model}.djx").library()
    with np.load(VERSION_1_FIXTURES / "answers.npz") as answers:
        for name, info in library.entries.items():
            for index in range(info.state_count):
                state = library.read(name, index)
                total, scatter, fission = (
                    answers[f"{model}/{name}/{key}"][index] for key in ("total", "scatter", "fission")
                )
                np.testing.assert_array_equal(state.total, total)
                np.testing.assert_allclose(state.scatter.sum(axis=1), scatter, rtol=1e-6, atol=1e-6)
                np.testing.assert_allclose(state.get_fission_matrix().sum(axis=0), fission, rtol=1e-6)
        k = xsarchive.solve(VERSION_1_FIXTURES / f"{model}.djx", VERSION_1_FIXTURES / f"{model}.toml").k
        assert k == pytest.approx(answers[f"{model}/k"], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lossless.djx", "bounded.djx", "current writer"])
def test_specification_reader_matches_package_reader(tmp_path, name):
    path = VERSION_1_FIXTURES / name
    if name == "current writer":
        write_bounded(path := tmp_path / "a.djx", make_full_feature_library(90), 0.01)
    library = Archive(path).library()
    for entry, (totals, scatters, fissions) in read_entries(path.read_bytes()).items():
        for index, (total, scatter, fission) in enumerate(zip(totals, scatters, fissions, strict=True)):
            state = library.read(entry, index)
            np.testing.assert_array_equal(state.total, total)
            assert (abs(state.scatter - scatter) <= 1e-6 * np.maximum(np.abs(scatter), abs(scatter[0]))).all()
            np.testing.assert_allclose(state.get_fission_matrix(), fission, rtol=1e-6)
