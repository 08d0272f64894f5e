"""Exported models in ONNX Runtime, compared with the xsarchive runtime."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest

import xsarchive
from helpers.support import VERSION_1_FIXTURES
from tools.support.random_library import make_random_library
from xsarchive.api.exporting import export
from xsarchive.onnx_export import build_operator_model
from xsarchive_formats.codecs.neural.network import TRANSFORMS, Layer, NetworkModel
from xsarchive_formats.codecs.neural.rates import BandRates
from xsarchive_formats.data.factored import FactoredMatrix, LowRankBlock
from xsarchive_runtime.operators.network import Network
from xsarchive_runtime.operators.terms import NeuralTerms, Term

HYDRIDE = {"U235": 0.004, "U238": 0.024, "H1": 0.08}


def create_session(model):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def make_fluxes(group_count):
    """Cells over many orders of magnitude, one of them empty."""
    flux = (
        np.exp(np.random.default_rng(0).uniform(-6, 0, (11, group_count))) * np.logspace(-6, 14, 11)[:, None]
    )
    return np.vstack([flux, np.zeros(group_count)]).astype(np.float32)


def assert_same_sources(model, material):
    flux = make_fluxes(material.group_count)
    scatter, fission, total = create_session(model).run(
        ["scatter_source", "fission_source", "total"], {"flux": flux}
    )
    np.testing.assert_allclose(total, material.total, rtol=1e-7)
    unchecked = replace(material, allow_untrusted=True)
    np.testing.assert_allclose(scatter, unchecked.scatter_source(flux), rtol=2e-6)
    np.testing.assert_allclose(fission, unchecked.fission_source(flux), rtol=2e-6, atol=1e-30)
    if not material.is_linear:
        flux[3, 5] = np.nan
        errors, trusted = create_session(model).run(["source_error", "trusted"], {"flux": flux})
        expected = material.estimate_source_error(flux)
        np.testing.assert_allclose(np.delete(errors, 3), np.delete(expected, 3), rtol=1e-3, atol=1e-5)
        np.testing.assert_array_equal(trusted, expected <= 0.05)
        assert trusted[-1] and not trusted[3]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lossless", "bounded"])
def test_matrix_models_and_their_higher_moments(tmp_path, model):
    xsarchive.convert(xsarchive.examples.library("uh3-87"), tmp_path / "a.djx", model=model)
    exported = onnx.load(export(tmp_path / "a.djx", tmp_path / "fuel.onnx", composition=HYDRIDE).output)
    material = xsarchive.open(tmp_path / "a.djx").material(HYDRIDE)
    assert_same_sources(exported, material)
    assert {item.key: json.loads(item.value) for item in exported.metadata_props}["composition"] == HYDRIDE


@pytest.mark.parametrize("model", ["ae-djinn", "djinn"])
def test_trained_archives(tmp_path, model):
    store = xsarchive.open(VERSION_1_FIXTURES / f"{model}.djx")
    problem = xsarchive.Problem.from_file(VERSION_1_FIXTURES / f"{model}.toml")
    export_result = export(store, tmp_path / "each", "onnx", problem=problem)
    assert any("training" in note for note in export_result.notes)
    for name, mixture in problem.materials.items():
        material = store.material(mixture.composition, mixture.temperature)
        assert_same_sources(onnx.load(export_result.output / f"{name}.onnx"), material)
    with pytest.raises(xsarchive.InputError, match="export it as native or onnx"):
        export(store, tmp_path / "matrices.h5")


def test_higher_moments_are_optional_and_empty_when_omitted(tmp_path):
    library = make_random_library(groups=40, order=2)
    export(library, tmp_path / "each", "onnx")
    flux = make_fluxes(40)
    outputs = ["scatter_source_1", "scatter_source_2", "fission_source"]
    first, second, fission = create_session(onnx.load(tmp_path / "each" / "water.onnx")).run(
        outputs, {"flux": flux, "flux_2": flux[:5]}
    )
    assert first.shape == (0, 40)
    assert not fission.any()
    np.testing.assert_allclose(second, flux[:5] @ library.read("water").scatter[2], rtol=2e-6)


def test_a_fission_spectrum_stays_factored(tmp_path):
    group_count = 600
    ones = np.ones((1, group_count))
    library = xsarchive.Library.from_arrays(
        ["a"], ones, [[np.eye(group_count) / 2]], None, ones, ones / group_count
    )
    assert export(library, tmp_path / "a.onnx").output.stat().st_size < 4 * group_count**2 / 10


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("latent", "labelled"), [(5, True), (None, True), (5, False)], ids=["ae-djinn", "djinn", "unlabelled"]
)
def test_networks_of_every_kind(transform, latent, labelled):
    rng, group_count, bands = np.random.default_rng(1), 21, np.array([0, 4, 5, 21])

    def make_layers(*widths, last_activation="linear"):
        activations = ["relu"] * (len(widths) - 2) + [last_activation]
        return tuple(
            Layer.from_weights(
                rng.normal(0, 1 / inputs, (outputs, inputs)), rng.uniform(0.3, 0.8, outputs), activation
            )
            for (inputs, outputs), activation in zip(pairwise(widths), activations, strict=True)
        )

    width = latent or group_count
    inputs = width + 2 * labelled
    model = NetworkModel(
        name="n",
        operator="scatter",
        entries=("fuel",),
        labelled=labelled,
        label_range=np.zeros((2, 2)),
        transform=transform,
        bands=bands,
        flux_scale=np.exp(rng.uniform(-8, 0, group_count)),
        source_scale=np.exp(rng.uniform(-8, 0, group_count)),
        encoder=make_layers(group_count, 9, latent) if latent else (),
        trees=(make_layers(inputs, 7, width), make_layers(inputs, 6, 8, width)),
        decoder=make_layers(latent, 9, group_count, last_activation="sigmoid") if latent else (),
        djinn_input=rng.uniform(0.5, 1, (2, inputs)),
        djinn_output=rng.uniform(0.2, 0.5, (2, width)),
    )
    in_band = np.repeat(np.eye(3), np.diff(bands), axis=1)
    rates = FactoredMatrix.from_parts(
        group_count, blocks=[LowRankBlock(0, 0, rng.uniform(0, 1, (3, group_count)), in_band)]
    )
    table = BandRates(np.array([0, 2, 4, 5, 13, 21]), rng.uniform(0, 1, (6, group_count)).astype(np.float32))
    label = np.array([1, 0.54])[: model.label_count]
    neural_terms = NeuralTerms((Term(0.7, rates),), Network(model), label, lambda: table)
    store = xsarchive.Store(make_random_library(groups=group_count))
    exact = store.material({"fuel": 0.3})
    material = replace(
        exact,
        scatter=(replace(exact.scatter[0], neural=neural_terms), *exact.scatter[1:]),
        fission=replace(exact.fission, neural=neural_terms),
    )
    assert_same_sources(build_operator_model(material, store), material)
