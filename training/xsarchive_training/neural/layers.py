"""NumPy networks used during training: the forward pass and the statistics of each layer.

A layer computes y = f(W x + b). The curvature H of the squared error is backpropagated as

    H_z = H_y * mean(f' f'^T)    (elementwise),    H_x = W^T H_z W,

and a weight change D increases the squared error by approximately trace(H_z D C D^T), with C = cov(x).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class DenseLayer:
    """A fully connected layer with float64 parameters."""

    weights: np.ndarray  # [out, in]
    bias: np.ndarray
    activation: str = "linear"

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        values = inputs @ self.weights.T.astype(inputs.dtype) + self.bias.astype(inputs.dtype)
        if self.activation == "sigmoid":
            return (1 + np.tanh(values / 2)) / 2
        return np.maximum(values, 0) if self.activation == "relu" else values

    def compute_slopes(self, outputs: np.ndarray) -> np.ndarray:
        """Return the derivative of the activation at `outputs[sample, out]`."""
        if self.activation == "sigmoid":
            return outputs * (1 - outputs)
        return (outputs > 0).astype(outputs.dtype) if self.activation == "relu" else np.ones_like(outputs)


def make_glorot_layers(
    widths: Sequence[int], activations: Sequence[str], rng: np.random.Generator
) -> list[DenseLayer]:
    """Build layers with Glorot uniform weights and zero biases, as Keras does.

    Parameters
    ----------
    widths : Sequence[int]
        Input width, then the output width of each layer.
    activations : Sequence[str]
        Activation of each layer.
    rng : random.Generator
        Source of all random numbers.
    """
    return [
        DenseLayer(
            rng.uniform(-1, 1, (rows, columns)) * np.sqrt(6 / (rows + columns)), np.zeros(rows), activation
        )
        for columns, rows, activation in zip(widths, widths[1:], activations, strict=False)
    ]


def apply_layers(layers: Sequence[DenseLayer], values: np.ndarray) -> np.ndarray:
    """Apply `layers` in order to `values[sample, in]`, and return [sample, out]."""
    for layer in layers:
        values = layer(values)
    return values


@dataclass(frozen=True)
class LayerStatistics:
    """The input covariance and output curvature that give the sensitivity of the loss to a layer."""

    mean: np.ndarray  # [in]
    covariance: np.ndarray  # [in, in]
    curvature: np.ndarray  # of the squared error, before the activation: [out, out], or its diagonal [out]


@dataclass(eq=False)
class ModelPipeline:
    """Encoder, DJINN ensemble and decoder, between transformed fluxes and transformed sources."""

    encoder: list[DenseLayer]
    trees: list[list[DenseLayer]]
    decoder: list[DenseLayer]
    djinn_input: np.ndarray  # [2, label + latent]: scale and offset
    djinn_output: np.ndarray

    def list_layers(self) -> list[DenseLayer]:
        """Return the layers of the encoder, of each tree and of the decoder, in that order."""
        return [*self.encoder, *(layer for tree in self.trees for layer in tree), *self.decoder]

    def compute_tree_inputs(self, inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the scaled labels and encoded `inputs[sample, group]`, as [sample, label + latent]."""
        scale, offset = self.djinn_input.astype(inputs.dtype)
        return np.hstack([labels, apply_layers(self.encoder, inputs)]) * scale + offset

    def compute_decoder_inputs(self, tree_inputs: np.ndarray) -> np.ndarray:
        """Return the rescaled ensemble mean for `tree_inputs`, as [sample, latent]."""
        scale, offset = self.djinn_output.astype(tree_inputs.dtype)
        return np.mean([apply_layers(tree, tree_inputs) for tree in self.trees], axis=0) * scale + offset

    def __call__(self, inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return apply_layers(
            self.decoder, self.compute_decoder_inputs(self.compute_tree_inputs(inputs, labels))
        )

    def compute_statistics(
        self, inputs: np.ndarray, labels: np.ndarray, curvature: np.ndarray
    ) -> dict[DenseLayer, LayerStatistics]:
        """Compute the statistics of every layer.

        Parameters
        ----------
        inputs, labels : ndarray
            Transformed fluxes [sample, group] and labels [sample, label].
        curvature : ndarray
            Curvature [group] of the squared error in the outputs.
        """
        statistics: dict[DenseLayer, LayerStatistics] = {}

        def backpropagate_curvature(
            layers: Sequence[DenseLayer], values: np.ndarray, curvature: np.ndarray
        ) -> np.ndarray:
            for layer, layer_inputs, outputs in reversed(list(_trace_layers(layers, values))):
                slopes = layer.compute_slopes(outputs)
                active = (slopes**2).mean(axis=0) if curvature.ndim == 1 else slopes.T @ slopes / len(slopes)
                curvature = curvature * active
                mean = layer_inputs.mean(axis=0)
                centred = layer_inputs - mean
                statistics[layer] = LayerStatistics(
                    mean, (centred.T @ centred).astype(np.float64) / len(centred), curvature
                )
                curvature = (
                    layer.weights.T * curvature if curvature.ndim == 1 else layer.weights.T @ curvature
                ) @ layer.weights
            return curvature

        scaled = self.compute_tree_inputs(inputs, labels)
        curvature = backpropagate_curvature(self.decoder, self.compute_decoder_inputs(scaled), curvature)
        curvature = _rescale_curvature(curvature, self.djinn_output[0] / len(self.trees))
        # The trees are correlated through their common input, so their effects are summed before squaring.
        curvature = len(self.trees) * np.sum(
            [backpropagate_curvature(tree, scaled, curvature) for tree in self.trees], axis=0
        )
        latent = slice(labels.shape[1], None)
        backpropagate_curvature(
            self.encoder, inputs, _rescale_curvature(curvature, self.djinn_input[0])[latent, latent]
        )
        return statistics


def _trace_layers(
    layers: Sequence[DenseLayer], values: np.ndarray
) -> Iterator[tuple[DenseLayer, np.ndarray, np.ndarray]]:
    for layer in layers:
        inputs, values = values, layer(values)
        yield layer, inputs, values


def _rescale_curvature(curvature: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return curvature * (scale**2 if curvature.ndim == 1 else np.outer(scale, scale))


def compute_whitening(covariance: np.ndarray, ridge: float, max_components: int | None = None) -> np.ndarray:
    """Compute the projection onto principal components of unit variance.

    Parameters
    ----------
    covariance : ndarray
        Covariance matrix [value, value].
    ridge : float
        Fraction of the mean variance that is added to each variance.
    max_components : int | None
        Number of leading components to retain; all by default.

    Returns
    -------
    ndarray
        Projection [value, component].
    """
    variances, axes = np.linalg.eigh(covariance)
    floor = ridge * variances.mean() + 1e-12
    return (axes / np.sqrt(np.maximum(variances, 0) + floor))[:, ::-1][:, :max_components]
