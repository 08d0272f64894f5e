"""Interpolation in sigma-zero, and the Bondarenko iteration of one mixture.

The background cross section of entry r, with density N_r and escape cross section E_r, is

    sigma_0,r = (E_r + sum_(j != r) N_j sigma_t,j(sigma_0,j)) / N_r

in each group. A table is interpolated by the cubic through its four nearest columns, in the variable

    y = sqrt((sigma_0 + a) / (sigma_0 + b))

in which the cross section of one narrow resonance is linear: a is the total between resonances, and b the
peak. The kernels allocate nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel

# A curve has one row for each column of the table, which holds the total in barns, then the rows a and b.
SCALE_ROW_COUNT = 2
_TOLERANCE = 1e-6  # on the change of any entry's share of the mixture's total
_MAX_ITERATIONS = 100
_MAX_AMPLIFICATION = 4.0  # the sum of the magnitudes of the weights, above which they tend to the linear ones
MAX_SIGMA_ZERO = 1e30  # barns; finite in float32


def build_curve(sigma_zeros: np.ndarray, totals: np.ndarray, absorption: np.ndarray | None) -> np.ndarray:
    """Estimate a and b for each group of a table.

    For one resonance, the mean of ln(sigma_0 + a), weighted by the change of a cross section, is ln(b / 4).

    Parameters
    ----------
    sigma_zeros : numpy.ndarray
        In barns, descending, shape [column].
    totals : numpy.ndarray
        In barns, shape [column, group].
    absorption : numpy.ndarray or None
        In barns, shape [column, group]. It reveals resonances that are too weak to change the total.

    Returns
    -------
    numpy.ndarray
        `totals`, a and b, shape [column + 2, group].
    """
    low = np.maximum(totals[-1], 1e-3)
    if len(sigma_zeros) == 1:
        return np.vstack([totals, low, 2 * low])
    logarithms = np.log(sigma_zeros[:, None] + low)
    midpoints = np.minimum((logarithms[:-1] + logarithms[1:]) / 2, logarithms[1:] + 1.2)
    # The floor exceeds the rounding of a table, so that rounding cannot determine b.
    changes = np.full(midpoints.shape, 1e-3)
    for values in (totals,) if absorption is None else (totals, absorption):
        changes += abs(np.diff(values, axis=0)) / np.maximum(abs(values).max(axis=0), 1e-30)
    return np.vstack([totals, low, 4 * np.exp((changes * midpoints).sum(axis=0) / changes.sum(axis=0))])


@kernel
def _compute_stencil(
    sigma_zeros: np.ndarray, curve: np.ndarray, group: int, sigma_zero: float
) -> tuple[int, tuple[float, float, float, float]]:
    """Return the first of four consecutive columns, and their weights. Those past the last column are 0."""
    column_count = len(sigma_zeros)
    if sigma_zero >= sigma_zeros[0]:
        return 0, (1.0, 0.0, 0.0, 0.0)
    if sigma_zero <= sigma_zeros[column_count - 1]:
        return column_count - 1, (1.0, 0.0, 0.0, 0.0)
    upper = 0
    while sigma_zeros[upper + 1] > sigma_zero:
        upper += 1
    low, high = curve[column_count, group], curve[column_count + 1, group]

    def transform_sigma_zero(value: float) -> float:
        """Return y - 1, without cancellation."""
        ratio = (low - high) / (value + high)
        return ratio / (1 + np.sqrt(1 + ratio))

    y, upper_y, lower_y = (
        transform_sigma_zero(sigma_zero),
        transform_sigma_zero(sigma_zeros[upper]),
        transform_sigma_zero(sigma_zeros[upper + 1]),
    )
    upper_weight = (y - lower_y) / (upper_y - lower_y)
    if column_count > 2:
        first = max(0, min(upper - 1, column_count - 4))
        y0, y1, y2 = (
            transform_sigma_zero(sigma_zeros[first]),
            transform_sigma_zero(sigma_zeros[first + 1]),
            transform_sigma_zero(sigma_zeros[first + 2]),
        )
        w0 = (y - y1) * (y - y2) / ((y0 - y1) * (y0 - y2))
        w1 = (y - y0) * (y - y2) / ((y1 - y0) * (y1 - y2))
        w2 = (y - y0) * (y - y1) / ((y2 - y0) * (y2 - y1))
        w3 = 0.0
        if column_count > 3:
            y3 = transform_sigma_zero(sigma_zeros[first + 3])
            w0, w1, w2 = w0 * (y - y3) / (y0 - y3), w1 * (y - y3) / (y1 - y3), w2 * (y - y3) / (y2 - y3)
            w3 = 1 - w0 - w1 - w2
        # Columns far below the total nearly coincide in y, and the polynomial then amplifies their rounding.
        fraction = min(1.0, _MAX_AMPLIFICATION / (abs(w0) + abs(w1) + abs(w2) + abs(w3))) ** 2

        def blend_weight(weight: float, column: int) -> float:
            linear = upper_weight if column == upper else 1 - upper_weight if column == upper + 1 else 0.0
            return linear + fraction * (weight - linear)

        weights = (
            blend_weight(w0, first),
            blend_weight(w1, first + 1),
            blend_weight(w2, first + 2),
            blend_weight(w3, first + 3),
        )
        total = 0.0
        for offset in range(min(4, column_count)):
            total += weights[offset] * curve[first + offset, group]
        ends = curve[upper, group], curve[upper + 1, group]
        if 0.9 * min(ends) <= total <= 1.1 * max(ends):  # otherwise the table is too coarse for a polynomial
            return first, weights
    return upper, (upper_weight, 1 - upper_weight, 0.0, 0.0)


@kernel
def compute_column_weights(
    sigma_zeros: np.ndarray, curve: np.ndarray, sigma_zero: np.ndarray, out: np.ndarray
) -> None:
    """Compute the weights of a table's columns. Outside the table, the nearest column has weight 1.

    Parameters
    ----------
    sigma_zeros : numpy.ndarray
        The columns in barns, descending, shape [column].
    curve : numpy.ndarray
        The result of `build_curve`.
    sigma_zero : numpy.ndarray
        In barns, shape [group].
    out : numpy.ndarray
        Receives the weights, shape [column, group]. They sum to 1 in each group.
    """
    for group in range(len(sigma_zero)):
        first, weights = _compute_stencil(sigma_zeros, curve, group, sigma_zero[group])
        for column in range(len(sigma_zeros)):
            out[column, group] = weights[column - first] if 0 <= column - first < 4 else 0.0


class MixtureCurves(NamedTuple):
    """The total cross sections of a mixture. A *part* is one stored state of an entry that has a table.

    Mixtures may share `sigma_zeros` and `curves`.
    """

    densities: np.ndarray  # [entry], atoms/(b cm)
    entry_starts: np.ndarray  # [entry + 1]: the index of each entry's first part
    part_weights: np.ndarray  # [part]: interpolation weights, which sum to 1 for each entry
    part_rows: np.ndarray  # [part, 2]: its first row in `curves` and `sigma_zeros`, and its column count
    sigma_zeros: np.ndarray  # [row], barns
    curves: np.ndarray  # [row, group]
    other_total: np.ndarray  # [group], 1/cm: of the entries without a table


@kernel
def interpolate_total(mixture: MixtureCurves, entry: int, group: int, sigma_zero: float) -> float:
    """Return the total cross section in barns of `entry` in `group`, at `sigma_zero` barns."""
    total = 0.0
    for part in range(mixture.entry_starts[entry], mixture.entry_starts[entry + 1]):
        row, column_count = mixture.part_rows[part, 0], mixture.part_rows[part, 1]
        curve = mixture.curves[row : row + column_count + SCALE_ROW_COUNT]
        first, weights = _compute_stencil(
            mixture.sigma_zeros[row : row + column_count], curve, group, sigma_zero
        )
        for offset in range(min(4, column_count - first)):
            total += mixture.part_weights[part] * weights[offset] * curve[first + offset, group]
    return total


@kernel
def iterate_sigma_zeros(
    mixture: MixtureCurves, escape: np.ndarray, sigma_zero: np.ndarray, totals: np.ndarray
) -> None:
    """Solve the Bondarenko equations of a mixture, group by group.

    Parameters
    ----------
    mixture : MixtureCurves
        The totals of its entries.
    escape : numpy.ndarray
        Escape cross sections in 1/cm, shape [entry, group].
    sigma_zero : numpy.ndarray
        In barns, shape [entry, group]. Holds the previous solution, or NaN, and receives the new one.
    totals : numpy.ndarray
        The total of each entry at `sigma_zero`, in barns, shape [entry, group]. Updated likewise.
    """
    entry_count, group_count = sigma_zero.shape
    for group in range(group_count):
        mixed = mixture.other_total[group]
        for entry in range(entry_count):
            if np.isnan(sigma_zero[entry, group]):
                sigma_zero[entry, group] = MAX_SIGMA_ZERO
                totals[entry, group] = interpolate_total(mixture, entry, group, MAX_SIGMA_ZERO)
            mixed += mixture.densities[entry] * totals[entry, group]
        for _ in range(_MAX_ITERATIONS):
            change = 0.0
            for entry in range(entry_count):
                density = mixture.densities[entry]
                others = (
                    mixed - density * totals[entry, group] if entry_count > 1 else mixture.other_total[group]
                )
                value = min(max(others + escape[entry, group], 0.0) / density, MAX_SIGMA_ZERO)
                if abs(value - sigma_zero[entry, group]) > _TOLERANCE * value:
                    total = interpolate_total(mixture, entry, group, value)
                    change = max(change, density * abs(total - totals[entry, group]))
                    sigma_zero[entry, group], totals[entry, group] = value, total
                    mixed = others + density * total
            if change <= _TOLERANCE * mixed:
                break


class MixtureShielding:
    """The sigma-zeros of one mixture, for the entries `names` that have more than one column.

    Attributes
    ----------
    sigma_zero, totals : numpy.ndarray
        In barns, shape [entry, group]; NaN before the first call of `solve_sigma_zeros`.
    """

    def __init__(
        self, names: Sequence[str], curves: MixtureCurves, sigma_zero: np.ndarray, totals: np.ndarray
    ) -> None:
        self.names, self.curves = list(names), curves
        self.sigma_zero, self.totals = sigma_zero, totals

    def solve_sigma_zeros(self, escape: np.ndarray | float) -> None:
        """Update both attributes for `escape` in 1/cm, which broadcasts to [entry, group]."""
        if self.names:
            escapes = np.zeros(self.totals.shape) + escape
            iterate_sigma_zeros(self.curves, escapes, self.sigma_zero, self.totals)

    def compute_total(self) -> np.ndarray:
        """Return the mixture's total cross section in 1/cm, shape [group]."""
        return self.curves.other_total + self.curves.densities @ self.totals

    def get_sigma_zeros(self) -> dict[str, np.ndarray]:
        """Return the sigma-zero of each entry in barns, shape [group]."""
        return dict(zip(self.names, self.sigma_zero, strict=True))
