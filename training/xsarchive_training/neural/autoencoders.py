"""Closed-form autoencoders, from which joint fine-tuning starts.

Linear autoencoders are a reduced-rank regression: for whitened inputs X and weighted, centred outputs Y, the
leading singular vectors of X^T Y give the encoder and the decoder.

ReLU autoencoders contain that regression. In a hidden layer, half of the units pass on principal components
of the layer's inputs, with a bias that keeps them active, and the others are hinge functions of the leading
components. A sigmoid output layer is fitted to the logits of the outputs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xsarchive_training.neural.layers import DenseLayer, compute_whitening

_RIDGE = 1e-4
_HINGE_COMPONENT_COUNT = 8
_ACTIVE_MARGIN = 1.0  # of a unit that must stay active, relative to the range of its training values
_MAX_SIGMOID_OUTPUT = 0.5  # in the first draw of samples
_SIGMOID_CAP = 0.99  # keeps the logits of later draws finite


class Autoencoders(NamedTuple):
    """The flux encoder and the source decoder, and the source encoder that gives DJINN its targets."""

    encoder: list[DenseLayer]
    encode_sources: Callable[[np.ndarray], np.ndarray]  # from outputs [sample, group] to [sample, latent]
    decoder: list[DenseLayer]


def fit_linear_autoencoders(
    inputs: np.ndarray, outputs: np.ndarray, weights: np.ndarray, latent_count: int
) -> Autoencoders:
    """Return the optimal linear map of rank `latent_count`, factorised at its latent values.

    Parameters
    ----------
    inputs : ndarray
        Transformed fluxes, or features of them, [sample, input].
    outputs, weights : ndarray
        Transformed sources and the weights of their errors, [sample, group].
    latent_count : int
        Maximum number of latent values.
    """
    importance = np.sqrt((weights.astype(np.float64) ** 2).mean(axis=0))
    importance += _RIDGE * importance.mean() + 1e-12
    input_mean, output_mean = inputs.mean(axis=0, dtype=np.float64), outputs.mean(axis=0, dtype=np.float64)
    centred = inputs - input_mean
    axes = compute_whitening(centred.T @ centred / len(centred), _RIDGE)
    regression = axes.T @ (centred.T @ ((outputs - output_mean) * importance)) / len(centred)
    left, _, right = np.linalg.svd(regression)
    encoding, source_encoding = (axes @ left[:, :latent_count]).T, right[:latent_count] * importance
    return Autoencoders(
        [DenseLayer(encoding, -encoding @ input_mean)],
        DenseLayer(source_encoding, -source_encoding @ output_mean),
        [DenseLayer((right[:latent_count] / importance).T, output_mean)],
    )


def fit_relu_autoencoders(
    inputs: np.ndarray,
    outputs: np.ndarray,
    weights: np.ndarray,
    hidden_count: int,
    latent_count: int,
    output_activation: str,
    min_output: float,
    rng: np.random.Generator,
) -> Autoencoders:
    """Return autoencoders with a hidden ReLU layer on each side of a ReLU latent layer.

    Parameters
    ----------
    inputs, outputs, weights : ndarray
        Transformed fluxes, transformed sources and the weights of their errors, [sample, group].
    hidden_count, latent_count : int
        Width of the hidden layers, and maximum number of latent values.
    output_activation : str
        "linear" or "sigmoid".
    min_output : float
        Output that is negligible. It is added to `outputs` before their logits are taken.
    rng : random.Generator
        Source of all random numbers.
    """
    # Outputs are normalised after decoding, so their scale is arbitrary.
    scale = _MAX_SIGMOID_OUTPUT / outputs.max()

    def invert_activation(values: np.ndarray) -> np.ndarray:
        if output_activation == "linear":
            return values
        bounded = np.minimum(scale * (values + min_output), _SIGMOID_CAP)
        return np.log(bounded / (1 - bounded))

    targets = invert_activation(outputs.astype(np.float64))
    if output_activation == "sigmoid":
        weights = weights / (2 + 2 * np.cosh(targets))  # the slope of the sigmoid
    first_layer = _build_hidden_layer(inputs.astype(np.float64), hidden_count, rng)
    features = first_layer(inputs.astype(np.float64))
    linear = fit_linear_autoencoders(features, targets, weights, latent_count)
    latents = linear.encode_sources(targets)
    decoder_layer = _build_hidden_layer(latents, hidden_count, rng)
    return Autoencoders(
        [first_layer, _make_active_layer(linear.encoder[0].weights, features)],
        lambda values: linear.encode_sources(invert_activation(values)),
        [decoder_layer, _fit_output_layer(decoder_layer(latents), targets, output_activation)],
    )


def _make_active_layer(weights: np.ndarray, inputs: np.ndarray) -> DenseLayer:
    """Return a ReLU layer that is linear within _ACTIVE_MARGIN of the range of `inputs[sample, in]`."""
    values = inputs @ weights.T
    return DenseLayer(weights, _ACTIVE_MARGIN * np.ptp(values, axis=0) - values.min(axis=0), "relu")


def _build_hidden_layer(inputs: np.ndarray, unit_count: int, rng: np.random.Generator) -> DenseLayer:
    """Return a ReLU layer of principal components of `inputs[sample, in]`, and hinge functions of them."""
    centred = inputs - inputs.mean(axis=0)
    axes = compute_whitening(centred.T @ centred / len(centred), _RIDGE, -(-unit_count // 2)).T
    active = _make_active_layer(axes, inputs)
    leading = axes[:_HINGE_COMPONENT_COUNT]
    directions = rng.normal(0, len(leading) ** -0.5, (unit_count - len(axes), len(leading))) @ leading
    # Each hinge passes through a random sample.
    offsets = -(directions * inputs[rng.integers(len(inputs), size=len(directions))]).sum(axis=1)
    return DenseLayer(np.vstack([axes, directions]), np.concatenate([active.bias, offsets]), "relu")


def _fit_output_layer(inputs: np.ndarray, targets: np.ndarray, activation: str) -> DenseLayer:
    """Return the layer whose values before `activation` are the ridge regression of `targets` on `inputs`."""
    mean = inputs.mean(axis=0)
    centred = inputs - mean
    axes = compute_whitening(centred.T @ centred / len(centred), _RIDGE)
    matrix = (axes @ (axes.T @ (centred.T @ targets)) / len(centred)).T
    return DenseLayer(matrix, targets.mean(axis=0) - matrix @ mean, activation)
