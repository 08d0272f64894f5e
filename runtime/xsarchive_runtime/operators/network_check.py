"""The check of a network's source against exact window rates, for any flux. The kernels allocate nothing.

With the rates R[w, g'] into the windows w that subdivide a band B, and the network's shape s,

    rho_w = sum_g' R[w, g'] phi_g',    e_w = (sum of s_g over w) (sum of rho over B) - rho_w.

e_w is the measured error. It does not resolve the groups of a window, whose source has steps if it comes
from a line in the flux. With x = |phi| / flux_scale, the line part of the flux and its rate are

    u_g = flux_scale_g max(0, x_g - LINE_RATIO b_g),    r_w = sum_g' R[w, g'] u_g',

where b_g is the smaller of the maxima of x over the LINE_REACH groups on either side of g. Lines whose
source has the network's shape, as in fission, are harmless. So with the error e'_w of the line part alone,

    l_w = min(r_w, LINE_GAIN |e'_w|).


With the operator's reaction rate c_w in the window, the error of a cell is the largest

    (MEASURED_FACTOR |e_w| + LINE_FACTOR l_w) / max(|rho_w|, c_w, floor).

docs/methods/neural-error-estimate.md gives the calibration.
"""

from typing import Any

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import LANES, load8, load_scalar, splat8, store, vector_abs

SOURCE_ERROR_LIMIT = 0.05
MEASURED_FACTOR = 4.0
LINE_RATIO = 2.0
LINE_REACH = 3  # groups; a narrower dip, as at a resonance, does not make its neighbours lines
LINE_GAIN = 32.0
LINE_FACTOR = 1.0
RATE_FLOOR = 1e-3  # of a cell's largest window rate

# The sections of the scratch array, each of shape [window, lane]. The line part of the flux follows them.
MEASURED_ERROR, LINE_RATE, WINDOW_RATE, REACTION_RATE = range(4)
SECTION_COUNT = 4


@kernel
def count_check_scratch(group_count: int, window_count: int) -> int:
    """Return the number of float64 values in the `scratch` of the other kernels."""
    return (SECTION_COUNT * window_count + group_count) * LANES


@kernel
def _compute_maximum(first: Any, second: Any) -> Any:
    return (first + second + vector_abs(first - second)) * 0.5


@kernel
def _compute_minimum(first: Any, second: Any) -> Any:
    return (first + second - vector_abs(first - second)) * 0.5


@kernel
def _fill_line_flux(flux: np.ndarray, flux_scale: np.ndarray, lines: np.ndarray) -> None:
    last = len(flux_scale) - 1
    for group in range(last + 1):
        above, below = splat8(0.0), splat8(0.0)
        for distance in range(1, LINE_REACH + 1):
            upper, lower = max(group - distance, 0), min(group + distance, last)
            above = _compute_maximum(above, vector_abs(load8(flux, upper * LANES)) * (1 / flux_scale[upper]))
            below = _compute_maximum(below, vector_abs(load8(flux, lower * LANES)) * (1 / flux_scale[lower]))
        background = _compute_minimum(above, below) * (LINE_RATIO * flux_scale[group])
        excess = vector_abs(load8(flux, group * LANES)) - background
        store(lines, group * LANES, _compute_maximum(excess, splat8(0.0)))


@kernel
def fill_window_errors(
    flux: np.ndarray,
    shapes: np.ndarray,
    table: np.ndarray,
    windows: np.ndarray,
    bands: np.ndarray,
    flux_scale: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Write e, l, |rho| and c of one tile to the sections of `scratch`.

    `flux` and `shapes` have the shape [group, lane]. The parameters are otherwise those of
    `measure_source_errors`.
    """
    group_count, window_count = len(flux_scale), len(windows) - 1
    size = window_count * LANES
    lines = scratch[SECTION_COUNT * size :]
    _fill_line_flux(flux, flux_scale, lines)
    first_window = 0
    for band in range(len(bands) - 1):
        end_window, band_rate, band_line_rate = first_window, splat8(0.0), splat8(0.0)
        while windows[end_window] < bands[band + 1]:
            rate, line_rate = splat8(0.0), splat8(0.0)
            for group in range(group_count):
                value = np.float64(load_scalar(table, end_window * group_count + group))
                if value != 0:
                    rate += load8(flux, group * LANES) * value
                    line_rate += load8(lines, group * LANES) * value
            store(scratch, MEASURED_ERROR * size + end_window * LANES, rate)
            store(scratch, LINE_RATE * size + end_window * LANES, line_rate)
            band_rate += rate
            band_line_rate += line_rate
            end_window += 1
        for window in range(first_window, end_window):
            fraction, reaction_rate = splat8(0.0), splat8(0.0)
            for group in range(windows[window], windows[window + 1]):
                row_sum = np.float64(load_scalar(table, window_count * group_count + group))
                fraction += load8(shapes, group * LANES)
                reaction_rate += vector_abs(load8(flux, group * LANES) * row_sum)
            rate = load8(scratch, MEASURED_ERROR * size + window * LANES)
            store(scratch, MEASURED_ERROR * size + window * LANES, fraction * band_rate - rate)
            line_rate = load8(scratch, LINE_RATE * size + window * LANES)
            line_error = vector_abs(fraction * band_line_rate - line_rate) * LINE_GAIN
            store(
                scratch,
                LINE_RATE * size + window * LANES,
                _compute_minimum(vector_abs(line_rate), line_error),
            )
            store(scratch, WINDOW_RATE * size + window * LANES, vector_abs(rate))
            store(scratch, REACTION_RATE * size + window * LANES, reaction_rate)
        first_window = end_window


@kernel
def measure_source_errors(
    flux: np.ndarray,
    shapes: np.ndarray,
    table: np.ndarray,
    windows: np.ndarray,
    bands: np.ndarray,
    flux_scale: np.ndarray,
    scratch: np.ndarray,
    errors: np.ndarray,
) -> float:
    """Estimate the relative error of a neural source in each cell, and return the largest.

    Parameters
    ----------
    flux, shapes : numpy.ndarray
        The scalar flux and the network's output for it, shape [tile, group, lane].
    table : numpy.ndarray
        float32, shape [window + 1, from]: the rates into each window, then the operator's row sums.
    windows, bands : numpy.ndarray
        Edges as group indices, shapes [window + 1] and [band + 1].
    flux_scale : numpy.ndarray
        The network's mean training flux, shape [group].
    scratch : numpy.ndarray
        `count_check_scratch` values.
    errors : numpy.ndarray
        Overwritten, shape [tile * lane]. Zero for a zero flux, and infinite for one that is not finite.
    """
    size, max_error = (len(windows) - 1) * LANES, 0.0
    for tile in range(len(flux)):
        fill_window_errors(flux[tile], shapes[tile], table, windows, bands, flux_scale, scratch)
        references = scratch[WINDOW_RATE * size :]
        for index in range(size):
            references[index] = max(references[index], scratch[REACTION_RATE * size + index])
        for lane in range(LANES):
            floor, cell_error = 1e-300, 0.0
            for index in range(lane, size, LANES):
                floor = max(floor, RATE_FLOOR * references[index])
            for index in range(lane, size, LANES):
                reference = references[index]
                error = (
                    MEASURED_FACTOR * abs(scratch[MEASURED_ERROR * size + index])
                    + LINE_FACTOR * scratch[LINE_RATE * size + index]
                ) / max(reference, floor)
                cell_error = max(cell_error, error) if error + reference < np.inf else np.inf
            errors[tile * LANES + lane] = cell_error
            max_error = max(max_error, cell_error)
    return max_error
