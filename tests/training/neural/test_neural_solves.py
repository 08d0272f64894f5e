"""Trained archives against the full matrices."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.native import load_native
from tools.support.native_library import NativeError
from xsarchive import examples
from xsarchive_formats.data.library import Entry
from xsarchive_formats.errors import InputError, UntrustedError
from xsarchive_training.neural.validation import compute_absolute_errors

pytestmark = pytest.mark.slow

FUEL = {"U235": 0.005, "U238": 0.022354, "H1": 0.082062}
MATERIALS = {"fuel": {"composition": FUEL}, "hdpe": {"composition": {"H1_CH2": 0.083291, "C0": 0.041646}}}


def make_regions(*regions):
    return [{"material": name, "width": width, "cells": round(8 * width)} for name, width in regions]


def make_problem(geometry, order=0, **materials):
    solver = {"angles": 4, "legendre_order": order}
    return xsarchive.Problem.from_dict(
        {"materials": MATERIALS | materials, "geometry": geometry, "solver": solver}
    )


CORE = make_regions(("fuel", 12), ("void", 1), ("hdpe", 8))
SLAB = {"left": "reflective", "right": "vacuum", "regions": CORE}
SPAN = {"width": 2.0, "cells": 3}
PROBLEMS = {
    "sphere": make_problem({**SLAB, "kind": "sphere"}),
    "cylinder": make_problem({**SLAB, "kind": "cylinder"}),
    "P3": make_problem(SLAB, order=3),
    "source": make_problem(
        {**SLAB, "regions": make_regions(("fuel", 3), ("hdpe", 8))},
        fuel={"composition": FUEL, "source": list(np.exp(-(((np.arange(87) - 40) / 10) ** 2)))},
    ),
    "xy": make_problem(
        {
            "kind": "xy",
            **dict.fromkeys(("left", "right", "bottom", "top"), "reflective"),
            "map": ["pin"],
            "legend": {"pin": {"radii": [0.9], "materials": ["fuel", "hdpe"]}},
            **{"columns": SPAN, "rows": SPAN},
        }
    ),
}


@pytest.mark.parametrize("name", examples.problem_names("uh3-87/validate"))
def test_unseen_problems_match_an_independent_solver(archive, name):
    result, reference = xsarchive.solve(archive, examples.problem(name)), examples.reference(name)
    assert result.k == pytest.approx(reference.k, abs=25e-5)
    is_significant = reference.region_flux > 1e-8 * reference.region_flux.max(axis=1, keepdims=True)
    np.testing.assert_allclose(
        result.region_flux[is_significant], reference.region_flux[is_significant], rtol=0.02
    )


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_kind_of_problem_runs_on_slab_training(archive, matrices, name):
    result, reference = (xsarchive.solve(store, PROBLEMS[name]) for store in (archive, matrices))
    errors = compute_absolute_errors(result, reference)
    assert (errors["k_pcm"] or 0) < 25 and errors["group_flux"] < 0.02 and errors["scatter_rate"] < 0.003
    assert result.error_estimate > 0


def test_the_networks_are_smooth_enough_for_any_tolerance(archive):
    problem = make_problem(SLAB)
    tight = xsarchive.solve(
        archive, replace(problem, solver=replace(problem.solver, tolerance=1e-11, max_iterations=100))
    )
    assert xsarchive.solve(archive, problem).k == pytest.approx(tight.k, abs=1e-6)


@given(st.integers(0, 2**32), st.floats(-200, 200), st.floats(0.01, 100))
def test_band_rates_hold_for_any_flux_and_density_is_a_factor(archive, matrices, seed, exponent, density):
    rng = np.random.default_rng(seed)
    flux = 10 ** rng.uniform(-12, 0, (9, 87)) * (rng.random((9, 87)) < rng.random((9, 1)))
    flux[0] = 0
    fuel, exact = archive.material(FUEL, allow_untrusted=True), matrices.material(FUEL)
    denser = archive.material({name: density * value for name, value in FUEL.items()}, allow_untrusted=True)
    vector_bound = max(archive.source.entries[name].record.vector_error_bound for name in FUEL)
    for operator in ("scatter", "fission"):
        source, reference = (getattr(material, f"{operator}_source")(flux) for material in (fuel, exact))
        band_starts = fuel.get_operator(operator).neural.network.model.bands[:-1]
        assert (source >= 0).all()
        np.testing.assert_allclose(source.sum(axis=1), reference.sum(axis=1), rtol=vector_bound)
        np.testing.assert_allclose(
            *(np.add.reduceat(s, band_starts, axis=1) for s in (source, reference)), rtol=0.02
        )
        scaled = getattr(denser, f"{operator}_source")(-(10**exponent) * flux)
        np.testing.assert_allclose(scaled / (-density * 10**exponent), source, rtol=1e-6)


def test_mixture_without_a_model_is_rejected(archive):
    with pytest.raises(InputError, match="no scatter model of this archive spans a mixture of U235, C0"):
        archive.material({"U235": 0.01, "C0": 0.05})


def test_an_entry_that_no_training_problem_has_is_kept_in_bounded_form(tmp_path):
    exact = xsarchive.Archive(examples.library("uh3-87")).library()
    carbon = exact.read("C0")
    absorption = 40 * np.sqrt(0.0253 / exact.edges[:-1])
    boron = replace(carbon, total=carbon.total + absorption, extras={"absorption": absorption})
    library = exact.with_entries([*map(exact.get_entry, exact.entries), Entry.from_states("B10", [boron])])
    options = {"variations": 12, "preset": "quick", "jobs": 1}
    xsarchive.convert(library, tmp_path / "a.djx", model="djinn", train_on=[make_problem(SLAB)], **options)
    archive = xsarchive.open(tmp_path / "a.djx")
    assert archive.source.get_entry_section("B10").meta["codec"] == "bounded"
    clean_k = xsarchive.solve(library, make_problem(SLAB)).k
    for composition in ({"H1_CH2": 0.083291, "C0": 0.041646, "B10": 0.002}, {"B10": 0.1}):
        problem = make_problem(SLAB, hdpe={"composition": composition})
        expected = xsarchive.solve(library, problem).k
        assert abs(expected - clean_k) > 200e-5
        assert xsarchive.solve(archive, problem).k == pytest.approx(expected, abs=25e-5)


def test_a_trace_entry_is_rejected_where_it_dominates_a_material(tmp_path, matrices):
    def make_reflected_problem(carbon, hydrogen):
        return make_problem(SLAB, hdpe={"composition": {"H1_CH2": hydrogen, "C0": carbon}})

    options = {"variations": 4, "steps": 250, "samples": 512, "jobs": 1}
    training = make_reflected_problem(1e-5, 0.08)
    xsarchive.convert(
        examples.library("uh3-87"), tmp_path / "a.djx", model="djinn", train_on=[training], **options
    )
    archive, similar = xsarchive.open(tmp_path / "a.djx"), make_reflected_problem(1e-4, 0.07)
    result = xsarchive.solve(archive, similar, allow_untrusted=True)
    assert result.k == pytest.approx(xsarchive.solve(matrices, similar).k, abs=25e-5)
    assert not any("stored transfers" in doubt for doubt in result.doubts)
    graphite, message = make_reflected_problem(0.08, 1e-5), "C0 has a larger share of this material"
    with pytest.raises(UntrustedError, match=f"in hdpe, the stored transfers .* {message}"):
        xsarchive.solve(archive, graphite)
    material = archive.material(graphite.materials["hdpe"].composition)
    with pytest.raises(UntrustedError, match=message):
        material.scatter_source(np.ones(87))
    with pytest.raises(UntrustedError, match=message):
        xsarchive.export(archive, tmp_path / "models", "onnx", problem=graphite)
    assert material.scatter_source(np.ones(87), allow_untrusted=True).sum() > 0
    native = load_native(archive, tmp_path / "native")
    # A zero flux passes the check of the networks, which comes first.
    with pytest.raises(NativeError, match="too coarse for this material"):
        native.compute_source(native.create_material(material.composition), np.zeros((1, 87)))


def test_validation_errors_are_recorded(archive):
    validation = archive.source.provenance["validation"]
    assert validation["problems"] == validation["converged"] == 8
    assert 0 < validation["k_pcm"] <= 25 and 0 < max(validation["misplaced_source"].values()) < 0.01


@pytest.fixture(scope="module")
def single_slab_archive(tmp_path_factory):
    """An archive trained on one slab, with few bands, so that its accuracy depends on its networks."""
    directory = tmp_path_factory.mktemp("narrow")
    xsarchive.collect(
        examples.library("uh3-87"),
        [make_problem(SLAB)],
        directory / "a.zarr",
        variations=0,
        samples=200,
        jobs=1,
    )
    settings = {
        "perturb": False,
        "bands": 6,
        "fission_bands": 1,
        "steps": 250,
        "samples": 512,
        "accuracy": None,
    }
    xsarchive.train(directory / "a.zarr", directory / "a.djx", **settings)
    return xsarchive.open(directory / "a.djx")


def test_inaccurate_k_is_rejected_with_its_cause(single_slab_archive, matrices):
    assert xsarchive.solve(single_slab_archive, make_problem(SLAB)).error_estimate < 15
    metal = make_problem(
        {**SLAB, "regions": make_regions(("fuel", 3))}, fuel={"composition": {"U235": 0.045, "H1": 0.002}}
    )
    with pytest.raises(UntrustedError, match=r"U235 fraction of 0\.957 lies outside"):
        xsarchive.solve(single_slab_archive, metal)
    result = xsarchive.solve(single_slab_archive, metal, allow_untrusted=True)
    assert not result.trusted
    assert (
        50
        < compute_absolute_errors(result, xsarchive.solve(matrices, metal))["k_pcm"]
        < result.error_estimate
    )


def test_inaccurate_fixed_source_result_is_rejected(single_slab_archive, matrices):
    fusion = make_problem(
        {**SLAB, "regions": make_regions(("hdpe", 10)), "inflow": {"right": list(1.0 * (np.arange(87) == 8))}}
    )
    result = xsarchive.solve(single_slab_archive, fusion, allow_untrusted=True)
    assert compute_absolute_errors(result, xsarchive.solve(matrices, fusion))["group_flux"] > 0.2
    assert not result.trusted and "spectrum is unlike" in result.doubts[0]
