"""The training of `--preset paper`: closed-form ReLU autoencoders, and the identity transform."""

import numpy as np
import pytest

import xsarchive
from helpers.support import VERSION_1_FIXTURES
from xsarchive_training.neural.autoencoders import fit_relu_autoencoders
from xsarchive_training.neural.layers import apply_layers


@pytest.mark.parametrize("seed", range(3))
def test_relu_autoencoders_reproduce_a_low_rank_map_on_unseen_samples(seed):
    rng = np.random.default_rng(seed)
    input_basis, output_basis = rng.normal(size=(2, 3, 20))
    coefficients = rng.uniform(-1, 1, (500, 3))
    outputs = coefficients @ output_basis
    autoencoders = fit_relu_autoencoders(
        coefficients @ input_basis, outputs, np.ones_like(outputs), 12, 3, "linear", 0.0, rng
    )
    unseen = rng.uniform(-0.8, 0.8, (50, 3))
    latents = apply_layers(autoencoders.encoder, unseen @ input_basis)
    expected = unseen @ output_basis
    source_latents = autoencoders.encode_sources(expected)
    features = np.column_stack([latents, np.ones(len(latents))])
    residual = source_latents - features @ np.linalg.lstsq(features, source_latents, rcond=None)[0]
    assert np.abs(residual).max() < 0.01 * source_latents.std()
    np.testing.assert_allclose(apply_layers(autoencoders.decoder, source_latents), expected, atol=0.02)


def test_a_sigmoid_decoder_reproduces_positive_outputs_up_to_a_factor():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-1, 1, (500, 2))
    outputs = np.exp(inputs @ rng.normal(size=(2, 10)) - np.arange(10))
    autoencoders = fit_relu_autoencoders(inputs, outputs, 1 / outputs, 16, 4, "sigmoid", 0.0, rng)
    ratios = apply_layers(autoencoders.decoder, autoencoders.encode_sources(outputs)) / outputs
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=0.02)


@pytest.mark.slow
def test_djinn_alone_is_untransformed_and_reproduces_k(tmp_path):
    path = tmp_path / "a.djx"
    xsarchive.train(VERSION_1_FIXTURES / "flux.zarr", path, preset="paper", model="djinn", steps=500)
    for section in xsarchive.open(path).source.get_sections("network"):
        assert (section.meta["transform"], section.requires) == ("identity", ("identity-transform",))
    k = xsarchive.solve(path, VERSION_1_FIXTURES / "djinn.toml", allow_untrusted=True).k
    assert k == pytest.approx(np.load(VERSION_1_FIXTURES / "neural-answers.npz")["matrices/k"], abs=157e-5)
