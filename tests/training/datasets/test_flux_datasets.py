"""`collect`, and datasets that users write."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.commands import SLAB, read_directory_contents, run_expecting_error, run_json, write_inputs
from helpers.support import VERSION_1_FIXTURES
from tools.support.random_library import make_random_library
from xsarchive_formats.errors import InputError
from xsarchive_training.datasets.collect import collect_dataset
from xsarchive_training.datasets.reader import Dataset
from xsarchive_training.datasets.variations import NARROW_RANGE, WIDE_RANGE, add_random_source, vary_problem

pytestmark = pytest.mark.slow

VERSION_1 = VERSION_1_FIXTURES / "flux.zarr"


@pytest.fixture
def slab(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    return xsarchive.Problem.from_file("slab.toml")


def test_a_dataset_describes_itself_and_its_sources_are_the_matrix_products(slab):
    summary = run_json("collect", "library.npz", "slab.toml", "-o", "flux.zarr", "--variations", 5, "-j", 1)
    group, library = zarr.open_group("flux.zarr", mode="r"), make_random_library()
    assert group.metadata.zarr_format == 3 and group["flux"].compressors
    assert group["flux"].shape == (summary["samples"], 6) and set(group["case"][:]) == set(range(6))
    flux, label = group["flux"][:], group["label"][:]
    states = [library.read(name) for name in group.attrs["entries"]]
    scatter = np.einsum("se,sg,egh->sh", label, flux, [state.scatter[0] for state in states])
    np.testing.assert_allclose(group["scatter_source"][:], scatter, rtol=1e-5)
    np.testing.assert_allclose(
        group["fission_source"][:], label[:, :1] * flux @ states[0].nu_fission, rtol=1e-5
    )
    assert label[group["case"][:] == 0].tolist()[0] == [1.0, 0.2]
    assert len(np.unique(label, axis=0)) > 8
    assert slab not in Dataset("flux.zarr").validation_problems


def test_requesting_an_adjoint_does_not_change_the_samples(slab):
    with_adjoint = replace(slab, solver=replace(slab.solver, adjoint=True))
    for path, problem in (("forward.zarr", slab), ("adjoint.zarr", with_adjoint)):
        collect_dataset(make_random_library(), [problem], path, variations=4)
    expected, actual = (zarr.open_group(path, mode="r") for path in ("forward.zarr", "adjoint.zarr"))
    assert set(actual["case"][:]) == set(range(5))  # case 4 has a fixed source
    np.testing.assert_array_equal(actual["flux"][:], expected["flux"][:])


def test_a_problem_with_a_power_gets_fixed_source_variations(slab):
    with_power = replace(slab, power=1.0, energy_per_fission=2e8)
    expected, actual = (add_random_source(p, 6, np.random.default_rng(0)) for p in (slab, with_power))
    assert actual == expected and actual.has_source


def test_interrupted_collection_resumes_to_identical_bytes_with_any_mapper(slab):
    def raise_interrupt(stage, completed_count, total):
        if completed_count == 70:
            raise KeyboardInterrupt

    def map_with_pickling(function, cases):
        solved.extend(cases)
        return (pickle.loads(pickle.dumps(function))(case) for case in cases)

    library, solved = make_random_library(), []
    collect_dataset(library, [slab], "whole.zarr", variations=75)
    with pytest.raises(KeyboardInterrupt):
        collect_dataset(library, [slab], "cut.zarr", variations=75, progress=raise_interrupt)
    assert not Path("cut.zarr").exists()
    with pytest.raises(InputError, match="unfinished"):
        Dataset("cut.zarr.partial")
    shutil.copytree("cut.zarr.partial", "other.zarr.partial")
    summary = collect_dataset(library, [slab], "cut.zarr", variations=75, mapper=map_with_pickling)
    assert 0 < summary["resumed_at"] == solved[0] and not Path("cut.zarr.partial").exists()
    assert read_directory_contents("cut.zarr") == read_directory_contents("whole.zarr")
    assert collect_dataset(library, [slab], "other.zarr", variations=1, seed=1)["resumed_at"] == 0


def test_invalid_input_creates_and_replaces_no_files(slab, tmp_path):
    collect_dataset(make_random_library(), [slab], "flux.zarr", variations=0)
    Path("flux.zarr/notes.txt").write_text("mine")
    Path("unknown.toml").write_text(SLAB.replace("water = 0.2", "steel = 0.2"))
    Path("no-fuel.toml").write_text(SLAB.replace("fuel = 1.0, ", ""))
    before = read_directory_contents(tmp_path)
    assert "notes.txt" in run_expecting_error("collect", "library.npz", "slab.toml", "-o", "flux.zarr")
    assert "steel" in run_expecting_error("collect", "library.npz", "unknown.toml", "-o", "new.zarr")
    assert "fissi" in run_expecting_error("collect", "library.npz", "no-fuel.toml", "-o", "new.zarr", "-j", 1)
    assert "not a flux dataset" in run_expecting_error("train", "flux.zarr/flux", "-o", "new.djx")
    assert "depth" in run_expecting_error("train", "flux.zarr", "-o", "new.djx", "--depth", 1)
    assert "epochs" in run_expecting_error("train", "flux.zarr", "-o", "new.djx", "--steps", 0)
    assert read_directory_contents(tmp_path) == before and not list(tmp_path.glob("new*"))


@pytest.mark.parametrize("part", ["flux/c/0/0", "label/c/0/0", "library/c/0", "flux/zarr.json"])
@pytest.mark.parametrize("is_missing", [True, False])
def test_damaged_dataset_is_rejected(tmp_path, part, is_missing):
    damaged_path = shutil.copytree(VERSION_1, tmp_path / "flux.zarr") / part
    damaged_path.unlink() if is_missing else damaged_path.write_bytes(
        damaged_path.read_bytes()[:-9] + bytes(9)
    )
    assert "damaged" in run_expecting_error("train", tmp_path / "flux.zarr", "-o", tmp_path / "a.djx")
    assert [path.name for path in tmp_path.iterdir()] == ["flux.zarr"]


def test_fluxes_from_another_solver_make_a_dataset_in_one_call(slab):
    flux = np.random.default_rng(0).random((300, 6))
    samples = iter(
        [({"fuel": 2.0}, flux), (xsarchive.Mixture({"water": 1.0}, 300), [flux[0], 0 * flux[0]]), ({}, flux)]
    )
    assert xsarchive.write_dataset("own.zarr", make_random_library(), samples, [slab])["samples"] == 301
    dataset = Dataset("own.zarr")
    np.testing.assert_allclose(
        dataset.read_chunk(0).flux, (flux / flux.sum(axis=1, keepdims=True))[:256], rtol=1e-6
    )
    assert (
        dataset.read_chunk(1).densities[-2:].tolist() == [[2, 0], [0, 1]]
        and dataset.read_chunk(1).temperature[-1] == 300
    )
    assert dataset.validation_problems == [slab]
    for invalid_flux in (flux[:, :5], flux * np.nan, [["a"] * 6], [[1.0] * 6, [1.0]], 0 * flux):
        with pytest.raises(InputError):
            xsarchive.write_dataset("bad.zarr", make_random_library(), [({"fuel": 1.0}, invalid_flux)])
    assert not list(Path().glob("bad*"))


@given(st.integers(0, 2**32), st.sampled_from([NARROW_RANGE, WIDE_RANGE]))
def test_variations_are_reproducible_and_use_only_base_entry_sets(seed, variation_range):
    base_problems = [
        xsarchive.Problem.from_file(xsarchive.examples.problem(f"uh3-87/train/e{e}")) for e in ("05", "25")
    ]
    first, repeated = (
        vary_problem(base_problems[0], base_problems, variation_range, np.random.default_rng(seed))
        for _ in range(2)
    )
    assert first == repeated and first.geometry != base_problems[0].geometry
    for mixture in first.materials.values():
        assert mixture.temperature == 296 and min(mixture.composition.values()) > 0
        assert set(mixture.composition) <= {"H1", "U235", "U238"} or set(mixture.composition) == {
            "C0",
            "H1_CH2",
        }
