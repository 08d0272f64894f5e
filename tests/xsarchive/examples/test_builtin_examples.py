from pathlib import Path

import numpy as np
import pytest

import xsarchive
from helpers.commands import read_directory_contents, run_command, run_expecting_error
from helpers.support import get_shared_path
from xsarchive import examples


@pytest.mark.parametrize("name", ["uh3-87/validate/mixed", "uh3-87/anisotropic/e20-p3", "pu-618/train/f80"])
def test_the_built_in_libraries_give_the_reference_solutions(name):
    result = xsarchive.solve(examples.library(name.partition("/")[0]), examples.problem(name))
    k, region_flux = examples.reference(name)
    assert result.k == pytest.approx(k, abs=1e-6)
    significant = region_flux > 1e-8 * region_flux.max(axis=1, keepdims=True)
    np.testing.assert_allclose(result.region_flux[significant], region_flux[significant], rtol=1e-3)


@pytest.mark.parametrize(("name", "rounding"), [("uh3-87", 0), ("pu-618", 2.0**-24)])
def test_the_built_in_libraries_differ_from_their_sources_only_as_stated(name, rounding):
    source = xsarchive.read_library(get_shared_path(f"libraries/{name}.h5"))
    built_in = xsarchive.read_library(examples.library(name))
    for entry in source.entries:
        actual, expected = built_in.read(entry), source.read(entry)
        np.testing.assert_array_equal(actual.total, expected.total)
        assert (
            abs(actual.scatter - expected.scatter[: len(actual.scatter)])
            <= rounding * abs(actual.scatter) + 1e-45
        ).all()


def test_the_examples_are_copied_only_into_a_new_directory(tmp_path):
    run_command("examples", tmp_path / "copy")
    copied = read_directory_contents(tmp_path / "copy")
    assert copied == read_directory_contents(examples.DATA_DIRECTORY)
    assert sum(map(len, copied.values())) <= 4_000_000
    assert {str(Path(f"{name}.toml")) for name in examples.problem_names()} == {
        path for path in copied if ".toml" in path
    }
    assert "not empty" in run_expecting_error("examples", tmp_path / "copy")
