"""The exact solution along one segment of optical length tau, for polynomial sources.

With P_a the Legendre polynomials of mean square 1 on (0, 1),

    e_a(tau)  = int_0^1 P_a(t) exp(-tau t) dt
    m_ab(tau) = int_0^1 P_a(t) int_0^t exp(-tau (t - t')) P_b(t') dt' dt = sum_c kappa_abc e_c(tau),

where c <= a + b + 1. The functions (tau + 8) e_c are smooth in z = tau / (tau + 8) from a void to an
opaque segment, and are tabulated as piecewise cubics in z.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import LANES, load8, load_scalar, splat8, store
from xsarchive_runtime.mesh.tracks import build_gauss_rule

_SCALE = 8.0
_INTERVALS = 1024
_DECAY_LENGTHS = 40.0  # beyond this optical distance the integrand is below rounding
MOMENT_COUNT = 2 * LANES  # of the tabulated e_c: enough for degree 7


class SegmentRule(NamedTuple):
    offsets: np.ndarray  # [point]: Gauss points of a segment, from -1/2 to 1/2
    projection: np.ndarray  # [a, point]: from the values there to the coefficients of P_a
    convolution: np.ndarray  # [a, b, c]: kappa
    cubics: np.ndarray  # [interval, power, c]


def evaluate_legendre(points: np.ndarray, degree: int) -> np.ndarray:
    """Return P_0 to P_degree at `points` of (0, 1), along a new last axis."""
    return np.polynomial.legendre.legvander(2 * points - 1, degree) * np.sqrt(2 * np.arange(degree + 1) + 1)


@cache
def build_segment_rule(degree: int) -> SegmentRule:
    points, weights = build_gauss_rule(degree + 1)
    lags, lag_weights = build_gauss_rule(2 * degree + 2)
    earlier = np.outer(1 - lags, points)
    convolution = np.einsum(
        "l,p,lpa,lpb,lc->abc",
        lag_weights * (1 - lags),
        weights,
        evaluate_legendre(earlier + lags[:, None], degree),
        evaluate_legendre(earlier, degree),
        evaluate_legendre(lags, 2 * degree + 1),
    )
    projection = np.ascontiguousarray(evaluate_legendre(points, degree).T * weights)
    return SegmentRule(points - 0.5, projection, np.ascontiguousarray(convolution), _tabulate_moments())


@cache
def _tabulate_moments() -> np.ndarray:
    fractions = np.array([0.0, 0.25, 0.75, 1.0])
    z = np.minimum((np.arange(_INTERVALS)[:, None] + fractions) / _INTERVALS, 1 - 1e-14)
    tau = (_SCALE * z / (1 - z))[..., None]
    points, weights = build_gauss_rule(40)
    support = _DECAY_LENGTHS / np.maximum(tau, _DECAY_LENGTHS)
    integrand = (tau + _SCALE) * support * weights * np.exp(-tau * support * points)
    values = np.einsum("ifp,ifpc->ifc", integrand, evaluate_legendre(support * points, MOMENT_COUNT - 1))
    return np.linalg.inv(np.vander(fractions, increasing=True)) @ values


@kernel
def integrate_segment(
    rule: SegmentRule, rates: np.ndarray, length: float, moments: np.ndarray, collisions: np.ndarray
) -> None:
    """Fill `moments[c, lane]` with e_c and `collisions[a, b, lane]` with m_ab, for tau = `rates * length`.

    The row of `moments` after the first MOMENT_COUNT receives exp(-tau). Two more rows are scratch space.
    """
    cubics, convolution = rule.cubics, rule.convolution
    size, _, moment_count = convolution.shape
    scratch = (MOMENT_COUNT + 1) * LANES
    for lane in range(LANES):
        tau = load_scalar(rates, lane) * length
        inverse = 1 / (tau + _SCALE)
        position = tau * inverse * _INTERVALS
        interval: Any = min(np.int64(position), _INTERVALS - 1)
        for first in range(0, moment_count, LANES):
            value = splat8(0.0)
            for power in range(3, -1, -1):
                coefficient = load8(cubics, (4 * interval + power) * MOMENT_COUNT + first)
                value = value * (position - interval) + coefficient
            store(moments, scratch + first, value * inverse)
        for c in range(moment_count):
            store(moments, c * LANES + lane, load_scalar(moments, scratch + c))
        store(moments, MOMENT_COUNT * LANES + lane, np.exp(-tau))
    for a in range(size):
        for b in range(a + 1):
            value = splat8(0.0)
            for c in range(a + b + 2):
                value += load8(moments, c * LANES) * load_scalar(
                    convolution, (a * size + b) * moment_count + c
                )
            store(collisions, (a * size + b) * LANES, value)
            store(collisions, (b * size + a) * LANES, value * (1.0 - 2.0 * ((a + b) & 1)))
