"""Extras that are stored as differences from one another decode to their float32 values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.matrix_libraries import make_library
from helpers.spec_reader import read_sections
from helpers.spec_table_reader import read_extras
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.container.sections import Section, write_container
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.errors import DamagedArchiveError

GROUP_COUNT = 150


def write_extras(path, seed, decades=3):
    """Write extras that are sums, multiples and copies of one another. Return them for each state."""
    rng = np.random.default_rng(seed)
    threshold = rng.normal(size=GROUP_COUNT) * (np.arange(GROUP_COUNT) < 20)
    states = []
    for _ in range(3):
        capture, fission = 10 ** rng.uniform(-decades, decades, (2, GROUP_COUNT))
        extras = {"capture": capture, "n_p": threshold, "absorption": capture + threshold, "fission": fission}
        extras |= {
            "delayed_nu_fission": np.outer(np.geomspace(1e-3, 1e-2, 6), fission),
            "decay_rate": rng.random(6),
        }
        states.append(CrossSections(np.ones(GROUP_COUNT), np.eye(GROUP_COUNT)[None], extras=extras))
    write_archive(path, make_library((1.0, 2.0, 3.0), fuel=states), "bounded", tolerance=1e-3)
    return [state.extras for state in states]


@settings(max_examples=5)
@given(seed=st.integers(0, 10**6), decades=st.sampled_from([3, 30]))
def test_reader_and_specification_give_the_float32_values(tmp_path_factory, seed, decades):
    path = tmp_path_factory.getbasetemp() / "extras.djx"
    states = write_extras(path, seed, decades)
    section, arrays = list(read_sections(path.read_bytes()))[-1]
    assert section["requires"] == ["packed-extras"]
    for index, expected in enumerate(states):
        decoded = Archive(path).load_operators("fuel", index, 0).extras
        for actual in (decoded, read_extras(section["meta"], arrays, index)):
            assert actual.keys() == expected.keys()
            for name, array in expected.items():
                np.testing.assert_array_equal(actual[name], array.astype(np.float32))


def test_dependent_extras_cost_less_than_the_independent_ones(tmp_path):
    write_extras(tmp_path / "extras.djx", 0)
    records = Archive(tmp_path / "extras.djx").get_entry_section("fuel").records
    independent_bytes = 3 * 2 * GROUP_COUNT * 4
    assert records["extras/packed/residuals"].stored_bytes < 2 * independent_bytes


@pytest.mark.parametrize("predictor", [(5, 1, 1, 1), (2, 1, 1, 0), (3, 99, 1, 1), (0, 1, 0, 0)])
def test_invalid_predictor_is_refused(tmp_path, predictor):
    write_extras(tmp_path / "extras.djx", 0)
    archive = Archive(tmp_path / "extras.djx")
    section = archive.get_entry_section("fuel")
    arrays = {key: section.read_array(key, record.shape) for key, record in section.records.items()}
    arrays["extras/packed/predictors"][:, 1] = predictor
    write_container(
        tmp_path / "altered.djx", archive.container.meta, [Section("entry", "fuel", arrays, section.meta)]
    )
    with pytest.raises(DamagedArchiveError, match=r"predictor|residuals"):
        Archive(tmp_path / "altered.djx").load_operators("fuel", 0, 0)
