"""Answers of trained archives are refused or right, against the full matrices."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import xsarchive
from tools.validation.neural_trust import ERROR_LIMITS, measure_errors, scale_to_multiplication
from xsarchive import examples
from xsarchive_formats.errors import UntrustedError
from xsarchive_runtime.iteration.eigenvalue import SupercriticalError
from xsarchive_training.datasets.variations import add_random_source, scale_densities

pytestmark = pytest.mark.slow

MATERIALS = {
    "fuel": {"composition": {"U235": 0.0096, "U238": 0.017754, "H1": 0.082062}},
    "hdpe": {"composition": {"H1_CH2": 0.083291, "C0": 0.041646}},
}
GROUPS = np.arange(87)


def make_problem(kind, *regions, tolerance=1e-7):
    geometry = {"kind": kind, "left": "reflective", "right": "vacuum", "regions": list(regions)}
    solver = {"spatial_scheme": "diamond", "angles": 4, "legendre_order": 0, "tolerance": tolerance}
    materials = {region["material"]: MATERIALS[region["material"]] for region in regions}
    return xsarchive.Problem.from_dict({"materials": materials, "geometry": geometry, "solver": solver})


def make_region(material, width, source=None):
    region = {"material": material, "width": width, "cells": 30}
    return region if source is None else region | {"source": source.tolist()}


def drive_fuel(problem):
    fuel = replace(problem.materials["fuel"], source=np.exp(-(((GROUPS - 25) / 12) ** 2)).tolist())
    return replace(problem, materials={**problem.materials, "fuel": fuel})


def solve_and_compare(archive, matrices, problem):
    """Return the archive's answer, and its errors in units of their limits."""
    result = xsarchive.solve(archive, problem, allow_untrusted=True)
    return result, measure_errors(problem, result, xsarchive.solve(matrices, problem)) / ERROR_LIMITS


@pytest.fixture(scope="module")
def critical_sphere(matrices):
    return scale_to_multiplication(make_problem("sphere", make_region("fuel", 20)), 0.9999, matrices, 20)


def test_one_group_sources_are_refused_or_right(archive, matrices):
    outcomes = []
    for group in (2, 9, 15, 22, 31, 40, 47, 63, 85):
        problem = make_problem(
            "slab", make_region("hdpe", 5, 1.0 * (group == GROUPS)), make_region("hdpe", 15)
        )
        result, errors = solve_and_compare(archive, matrices, problem)
        outcomes.append((bool(result.trusted), bool(errors.max() < 1)))
    assert (True, False) not in outcomes
    assert (False, False) in outcomes and outcomes[-1] == (True, True)  # a thermal source needs no network


def test_the_estimate_carries_the_multiplication(archive, matrices, critical_sphere):
    estimates = []
    for factor in (0.5, 0.95, 0.996):  # each has about a tenth of the previous 1 - k
        problem = drive_fuel(scale_densities(critical_sphere, factor))
        result, errors = solve_and_compare(archive, matrices, problem)
        assert result.error_estimate * 1e-5 >= (errors * ERROR_LIMITS)[1:3].max()
        assert errors.max() < 1 or not result.trusted
        estimates.append(result.error_estimate)
    assert estimates[0] < 300 and estimates[1] > 5 * estimates[0] and estimates[2] > 5 * estimates[1]


@pytest.mark.parametrize("store_name", ["archive", "matrices"])
def test_no_steady_flux_within_the_error_of_critical(archive, matrices, critical_sphere, store_name):
    """The archive's k is 0.999995, or the true k is 1.00002."""
    store, target_k = {"archive": (archive, 0.999995), "matrices": (matrices, 1.00002)}[store_name]
    problem = drive_fuel(scale_to_multiplication(critical_sphere, target_k, store, 20))
    with pytest.raises((UntrustedError, SupercriticalError), match="no steady flux"):
        xsarchive.solve(archive, problem, allow_untrusted=True)


def test_a_large_tolerance_is_not_attributed_to_the_networks(archive):
    regions = make_region("fuel", 12), make_region("hdpe", 8)
    loose, tight = (
        xsarchive.solve(archive, make_problem("slab", *regions, tolerance=tolerance), allow_untrusted=True)
        for tolerance in (1e-2, 1e-7)
    )
    assert loose.error_estimate == pytest.approx(tight.error_estimate, abs=3)
    assert loose.trusted == tight.trusted


SMOOTH_SOURCE_618 = np.exp(-(((np.arange(618) - 150) / 60) ** 2))


def make_polyethylene_slab(source):
    return make_problem("slab", make_region("hdpe", 10, source), make_region("hdpe", 30))


@pytest.fixture(scope="module")
def matrices_618():
    return xsarchive.open(examples.library("pu-618"))


@pytest.fixture(scope="module")
def archive_618(tmp_path_factory):
    """An archive of polyethylene in 618 groups, where a window holds 8 groups."""
    directory, problem = tmp_path_factory.mktemp("fine"), make_polyethylene_slab(SMOOTH_SOURCE_618)
    xsarchive.collect(examples.library("pu-618"), [problem], directory / "a.zarr", variations=8, jobs=1)
    xsarchive.train(directory / "a.zarr", directory / "a.djx", steps=250, samples=512, accuracy=None)
    return xsarchive.open(directory / "a.djx")


@pytest.mark.parametrize("group", [100, 302])
def test_a_one_group_source_in_618_groups_is_refused(archive_618, matrices_618, group):
    problem = make_polyethylene_slab(1.0 * (np.arange(618) == group))
    with pytest.raises(UntrustedError, match="the flux of group"):
        xsarchive.solve(archive_618, problem)
    assert solve_and_compare(archive_618, matrices_618, problem)[1].max() > 1


def test_graphite_is_refused_by_material_and_flagged_by_onnx(archive_618, matrices_618, tmp_path):
    flux = (
        xsarchive.solve(archive_618, make_polyethylene_slab(SMOOTH_SOURCE_618)).flux[:20].astype(np.float32)
    )
    for composition, is_trained in ((MATERIALS["hdpe"]["composition"], True), ({"C0": 0.08}, False)):
        material, path = archive_618.material(composition, legendre_order=0), tmp_path / f"{is_trained}.onnx"
        xsarchive.export(archive_618, path, composition=composition, legendre_order=0)
        source, trusted = onnxruntime.InferenceSession(path).run(
            ["scatter_source", "trusted"], {"flux": flux}
        )
        exact = matrices_618.material(composition).scatter_source(flux)
        error = np.abs(source / exact - 1)[exact > 0.01 * exact.max(axis=1, keepdims=True)].max()
        if is_trained:
            assert trusted.all() and error < 0.05
            np.testing.assert_allclose(material.scatter_source(flux), source, rtol=1e-5, atol=1e-20)
        else:
            assert not trusted.any() and error > 0.05
            with pytest.raises(UntrustedError, match="C0 fraction of 1 lies outside"):
                material.scatter_source(flux)


@pytest.mark.parametrize("group_count", [1, 2, 87, 618])
def test_random_sources_are_valid_and_in_one_material(group_count):
    problem = make_problem("slab", make_region("fuel", 12), make_region("hdpe", 8))
    for seed in range(50):
        varied = add_random_source(problem, group_count, np.random.default_rng(seed))
        (source,) = (mixture.source for mixture in varied.materials.values() if mixture.source is not None)
        assert len(source) == group_count and min(source) >= 0 and max(source) > 0.5
