"""Quantisation of weights to 16-bit integers, with error feedback.

    W[i, j] ~ row_step[i] code[i, j] column_step[j]

With U^T U the inverse input covariance and H the output curvature, column_step[j] = U[j, j] and
row_step[i] = error sqrt(12 / H[i, i]). Columns are rounded in order, and the residual r of column j is
compensated by subtracting r U[j, k] / U[j, j] from each later column k.
"""

import numpy as np

from xsarchive_formats.codecs.neural.network import Layer
from xsarchive_training.neural.layers import DenseLayer, LayerStatistics
from xsarchive_training.neural.transforms import round_mantissa

_RIDGE = 1e-4
_MAX_CODE = 20_000  # leaves a margin in int16 for propagated rounding errors


def quantise_layer(layer: DenseLayer, statistics: LayerStatistics, error: float) -> Layer:
    """Quantise a layer, and correct its bias for the mean rounding error.

    Parameters
    ----------
    layer : DenseLayer
        Trained layer.
    statistics : LayerStatistics
        Its input covariance and output curvature.
    error : float
        Root mean square error that each weight may add to the network's weighted outputs.

    Returns
    -------
    Layer
        The layer in its stored form.
    """
    covariance = statistics.covariance
    ridge = _RIDGE * covariance.diagonal().mean() + 1e-12
    cholesky_factor = np.linalg.cholesky(np.linalg.inv(covariance + ridge * np.eye(len(covariance)))).T
    column_step = round_mantissa(cholesky_factor.diagonal(), 2)
    curvature = statistics.curvature if statistics.curvature.ndim == 1 else statistics.curvature.diagonal()
    target_step = error * np.sqrt(12 / (curvature + _RIDGE * curvature.mean() + 1e-12))
    row_step = round_mantissa(
        np.maximum(target_step, np.abs(layer.weights / column_step).max(axis=1) / _MAX_CODE), 2
    )

    remaining = layer.weights.T.copy()
    codes = np.empty(remaining.shape)
    for column, step in enumerate(column_step.astype(np.float64)):
        codes[column] = np.clip(np.rint(remaining[column] / (row_step * step)), -(2**15), 2**15 - 1)
        residual = remaining[column] - codes[column] * row_step * step
        remaining[column:] -= np.outer(
            cholesky_factor[column, column:] / cholesky_factor[column, column], residual
        )
    weights = row_step[:, None].astype(np.float64) * codes.T * column_step
    grid = 2.0 ** np.floor(np.log2(row_step))
    bias = np.rint((layer.bias + (layer.weights - weights) @ statistics.mean) / grid) * grid
    return Layer(codes.T.astype(np.int16), row_step, column_step, bias.astype(np.float32), layer.activation)
