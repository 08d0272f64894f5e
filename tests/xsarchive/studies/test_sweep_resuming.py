"""A resumed sweep solves again exactly the cases that are lost or were refused for lack of memory."""

from pathlib import Path

import numpy as np
import pytest
import xarray

import xsarchive
from helpers.commands import SLAB
from xsarchive.studies.runner import BatchSolver
from xsarchive_runtime.backend import memory

pytestmark = pytest.mark.usefixtures("working_directory")


def run_study(output="out.zarr"):
    return xsarchive.sweep("library.npz", "slab.toml", output, {"fuel.width": "1:4:4"}, jobs=1)


def test_a_case_refused_for_memory_is_retried_and_its_neighbours_are_kept(monkeypatch):
    expected_k, available_bytes = run_study("whole.zarr").k, []
    build_problem = BatchSolver.build_problem
    monkeypatch.setattr(memory, "get_memory_limit", lambda: available_bytes[-1])

    def run_with_refusals(*refused_widths):
        def set_limit_and_build(self, values):
            available_bytes.append(1 if values[0] in refused_widths else np.inf)
            return build_problem(self, values)

        monkeypatch.setattr(BatchSolver, "build_problem", set_limit_and_build)
        return run_study()

    assert run_with_refusals(2, 4).status.tolist() == ["ok", "failed", "ok", "failed"]
    assert run_with_refusals(3, 4).status.tolist() == ["ok", "ok", "ok", "failed"]
    results = run_with_refusals()
    np.testing.assert_allclose(results.k, expected_k, rtol=1e-6)
    assert not any(results["message"].tolist())


@pytest.mark.parametrize("chunk", ["k/c/1", "region_flux/c/1/0/0", "status/c/1"])
@pytest.mark.parametrize("is_deleted", [True, False])
def test_a_missing_or_damaged_chunk_is_solved_again(chunk, is_deleted):
    names, path = ("k", "region_flux", "status"), Path("out.zarr", chunk)
    results = run_study()
    expected, seconds = [results[name] for name in names], results["seconds"]
    path.unlink() if is_deleted else path.write_bytes(path.read_bytes()[:12])
    if chunk == "k/c/1" and is_deleted:
        assert xsarchive.SweepResults("out.zarr").status.tolist() == ["ok", "ok", "pending", "pending"]
    results = run_study()
    np.testing.assert_equal([results[name] for name in names], expected)
    assert (results["seconds"] == seconds).tolist() == [True, True, False, False]


def test_non_ascii_names_are_distinct_labels():
    text = SLAB.replace("materials.fuel", 'materials."топливо"').replace('= "fuel"', '= "топливо"')
    text = text.replace("materials.water", 'materials."вода"').replace('= "water"', '= "вода"')
    Path("slab.toml").write_text(text, encoding="utf-8")
    vary = {"топливо.width": [1, 2], "вода.width": [3]}
    xsarchive.sweep("library.npz", "slab.toml", "out.zarr", vary, jobs=1)
    k = xarray.open_dataset("out.zarr", engine="zarr").k.sel({"топливо_width": 2, "вода_width": 3})
    assert float(k) == pytest.approx(xsarchive.solve("library.npz", "slab.toml").k, rel=1e-5)
    assert Path("out.csv").read_text(encoding="utf-8").startswith("case,топливо_width,вода_width,")
