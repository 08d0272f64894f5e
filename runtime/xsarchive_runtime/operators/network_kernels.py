"""The network forward pass, one tile at a time so that all intermediate values stay in cache.

    x_g = T(|phi_g| / (flux_scale_g sum |phi|)),    y = layers(x, labels),    s_g = source_scale_g U(y_g),

and the shape is s_g divided by the sum of s over its band. T is a cube root, a scaled logarithm, a
min-max scaling or the identity; U is the inverse of the first two and the identity for the others.
"""

import numpy as np

from xsarchive_formats.codecs.neural.network import FLUX_CAP, FLUX_FLOOR, LOG_RANGE
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import LANES, load8, load_scalar, splat8, store, vector_abs

ROWS = 4  # outputs of a layer that are summed together, in registers
STEP_FIELD_COUNT = 6  # in a row of the `steps` of `run_forward_pass`
CUBE_ROOT, MIN_MAX, LOG, IDENTITY = range(4)  # as in TRANSFORMS
LINEAR, RELU, SIGMOID, ACCUMULATE = range(4)  # as in ACTIVATIONS, then a linear layer added to its target

# This constant minus a third of a float32's bit pattern approximates its inverse cube root within 4%.
_INVERSE_CUBE_ROOT_BITS = 0x54A21D2A


@kernel
def _compute_cube_roots(values: np.ndarray) -> None:
    """Take cube roots in place, accurate to 1e-8 and smooth to float64 rounding, in vectorisable code."""
    one, third, two_ninths = np.float32(1), np.float32(1 / 3), np.float32(2 / 9)
    for index in range(len(values)):
        value = np.float32(values[index])
        bits = np.int32(np.float32(np.float32(value).view(np.int32)) * third)
        inverse = np.int32(_INVERSE_CUBE_ROOT_BITS - bits).view(np.float32)
        residual = one - value * inverse * inverse * inverse
        estimate = np.float64(inverse + inverse * residual * (third + residual * two_ninths))
        root = values[index] * estimate * estimate
        error = 1 - root * estimate
        values[index] = root + root * error * (2 / 3 + error * (5 / 9))


@kernel
def _clip_values(values: np.ndarray, low: float, high: float) -> None:
    """Clip in place; NaN becomes `low`."""
    for index in range(len(values)):
        value = values[index] if values[index] > low else low
        values[index] = value if value < high else high


@kernel
def _transform_flux(flux: np.ndarray, inverse_scale: np.ndarray, transform: int, values: np.ndarray) -> None:
    total = splat8(1e-300)
    for group in range(len(inverse_scale)):
        total += vector_abs(load8(flux, group * LANES))
    inverse_total = splat8(1.0) / total
    for group in range(len(inverse_scale)):
        fraction = vector_abs(load8(flux, group * LANES)) * inverse_total
        store(values, group * LANES, fraction * load_scalar(inverse_scale, group) + FLUX_FLOOR)
    _clip_values(values, FLUX_FLOOR, FLUX_CAP)
    if transform == CUBE_ROOT:
        _compute_cube_roots(values)
    elif transform == LOG:
        for index in range(len(values)):
            values[index] = 1 + np.log(values[index]) / LOG_RANGE
    elif transform == MIN_MAX:
        for lane in range(LANES):
            low = high = values[lane]
            for index in range(lane, len(values), LANES):
                low, high = min(low, values[index]), max(high, values[index])
            for index in range(lane, len(values), LANES):
                values[index] = (values[index] - low) / (high - low + FLUX_FLOOR)


@kernel
def _apply_dense_layer(weights: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, activation: int) -> None:
    """`weights` is [row / ROWS, 1 + column, ROWS], the biases being the first column."""
    position = 0
    for row in range(0, len(outputs), ROWS * LANES):
        first, second = splat8(load_scalar(weights, position)), splat8(load_scalar(weights, position + 1))
        third, fourth = splat8(load_scalar(weights, position + 2)), splat8(load_scalar(weights, position + 3))
        position += ROWS
        for column in range(0, len(inputs), LANES):
            value = load8(inputs, column)
            first += value * load_scalar(weights, position)
            second += value * load_scalar(weights, position + 1)
            third += value * load_scalar(weights, position + 2)
            fourth += value * load_scalar(weights, position + 3)
            position += ROWS
        if activation == ACCUMULATE:
            first += load8(outputs, row)
            second += load8(outputs, row + LANES)
            third += load8(outputs, row + 2 * LANES)
            fourth += load8(outputs, row + 3 * LANES)
        store(outputs, row, first)
        store(outputs, row + LANES, second)
        store(outputs, row + 2 * LANES, third)
        store(outputs, row + 3 * LANES, fourth)
    if activation == RELU:
        _clip_values(outputs, 0.0, np.inf)
    elif activation == SIGMOID:
        for index in range(len(outputs)):
            outputs[index] = 1 / (1 + np.exp(-outputs[index]))


@kernel
def _convert_to_shapes(
    values: np.ndarray, scale: np.ndarray, transform: int, bands: np.ndarray, out: np.ndarray
) -> None:
    if transform == LOG:
        for index in range(len(values)):
            values[index] = np.exp((values[index] - 1) * LOG_RANGE)
    for band in range(len(bands) - 1):
        total = splat8(0.0)
        for group in range(bands[band], bands[band + 1]):
            value = load8(values, group * LANES)
            if transform == CUBE_ROOT:
                value = value * value * value
            value = value * load_scalar(scale, group)
            store(values, group * LANES, value)
            total += value
        inverse_total = splat8(1.0) / total
        for group in range(bands[band], bands[band + 1]):
            store(out, group * LANES, load8(values, group * LANES) * inverse_total)


@kernel
def run_forward_pass(
    flux: np.ndarray,
    labels: np.ndarray,
    out: np.ndarray,
    steps: np.ndarray,
    weights: np.ndarray,
    input_start: int,
    label_start: int,
    inverse_flux_scale: np.ndarray,
    source_scale: np.ndarray,
    transform: int,
    output_range: tuple[float, float],
    bands: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Evaluate a packed network.

    Parameters
    ----------
    flux : numpy.ndarray
        Scalar flux, shape [tile, group, lane].
    labels : numpy.ndarray
        Shape [slot, label].
    out : numpy.ndarray
        Overwritten with the shapes, shape [tile, group, lane].
    steps : numpy.ndarray
        One row per layer: offset in `weights`, input range and output range in `scratch`, activation.
    weights : numpy.ndarray
        The packed biases and weights of all layers.
    input_start : int
        Offset of the transformed flux in `scratch`.
    label_start : int
        Offset of the labels in `scratch`.
    inverse_flux_scale : numpy.ndarray
        Shape [group].
    source_scale : numpy.ndarray
        Shape [group].
    transform : int
        CUBE_ROOT, MIN_MAX, LOG or IDENTITY.
    output_range : tuple[float, float]
        Bounds to which the last layer's output is clipped.
    bands : numpy.ndarray
        Band edges as group indices, shape [band + 1].
    scratch : numpy.ndarray
        The intermediate values of one tile.
    """
    size = len(source_scale) * LANES
    for tile in range(len(flux)):
        _transform_flux(flux[tile], inverse_flux_scale, transform, scratch[input_start : input_start + size])
        for lane in range(LANES):
            for index in range(labels.shape[1]):
                scratch[label_start + index * LANES + lane] = labels[tile * LANES + lane, index]
        for step in steps:
            _apply_dense_layer(
                weights[step[0] :], scratch[step[1] : step[2]], scratch[step[3] : step[4]], step[5]
            )
        values = scratch[steps[-1, 3] : steps[-1, 3] + size]
        _clip_values(values, output_range[0], output_range[1])
        _convert_to_shapes(values, source_scale, transform, bands, out[tile])
