"""Angular quadratures of 1-D geometries.

The angular flux is discontinuous at a cosine of 0 on every interface, and has a boundary layer there whose
width is the optical thickness of the thinnest region. Half-range Gauss rules cluster their nodes at 0.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.transport.quadrature import compute_gauss_legendre

PANEL_RATIO = 8.0  # between the ends of a panel of cosines


class AngularSet(NamedTuple):
    """The outward half of a symmetric quadrature. In a cylinder, a product of azimuths and polar levels."""

    cosines: np.ndarray  # ascending and positive: to x or r, or of the azimuth in a cylinder
    weights: np.ndarray  # summing to 1/2
    edges: np.ndarray  # [cosine + 1]: the bounds of the angular cells, from 0 to 1
    axial_cosines: np.ndarray = np.zeros(1)  # of the polar levels
    axial_weights: np.ndarray = np.ones(1)  # summing to 1


def build_standard_set(kind: str, angles: int) -> AngularSet:
    """Return the S_N set of order `angles`: Gauss-Legendre, with equally spaced azimuths in a cylinder."""
    cosines, weights = (values[angles // 2 :] for values in compute_gauss_legendre(angles))
    if kind != "cylinder":
        return AngularSet(cosines, weights, np.append(0.0, 2 * np.cumsum(weights)))
    half_steps = np.sin(np.linspace(0, np.pi / 2, angles + 1))
    return AngularSet(
        half_steps[1::2], np.full(angles // 2, 1 / angles), half_steps[::2], cosines, 2 * weights
    )


def build_half_range_set(kind: str, count: int, polar_count: int, panel_count: int) -> AngularSet:
    """Return a half-range Gauss set.

    Parameters
    ----------
    kind : str
        "slab", "sphere" or "cylinder".
    count : int
        The number of outward cosines, or of outward azimuths in a cylinder.
    polar_count : int
        The number of polar levels of a cylinder.
    panel_count : int
        In a slab, the number of further panels towards a cosine of 0, each with `count` // 2 cosines.
    """
    if kind == "cylinder":
        sines, axial_weights = _compute_gauss_rule(polar_count, np.sin)
        cosines, weights = _compute_gauss_rule(count, np.ones_like)
        edges = _fit_edges(cosines, weights, area_exponent=1)
        return AngularSet(cosines, weights / 2, edges, np.sqrt(1 - sines**2), axial_weights)
    ends = [0.0, *PANEL_RATIO ** np.arange(-panel_count, 1.0)]
    panels = []
    for low, high in pairwise(ends):
        points, weights = compute_gauss_legendre(count if high == 1 else count // 2)
        panels.append((low + (high - low) * (points + 1) / 2, (high - low) * weights / 2))
    cosines, weights = np.concatenate(panels, axis=1)
    return AngularSet(cosines, weights, _fit_edges(cosines, weights, area_exponent=2))


def _fit_edges(cosines: np.ndarray, weights: np.ndarray, area_exponent: int) -> np.ndarray:
    """Return the cell edges with which the redistribution of a flux linear in the cosine is exact.

    With face areas r^m, that requires alpha mu_(n+1/2) = sum_(j > n) w_j ((m + 1) mu_j^2 - 1) / m.
    """
    terms = weights * np.stack([((area_exponent + 1) * cosines**2 - 1) / area_exponent, cosines])
    redistributed, alpha = np.cumsum(terms[:, :0:-1], axis=1)[:, ::-1]
    return np.concatenate([[0.0], redistributed / alpha, [1.0]])


@cache
def _compute_gauss_rule(
    count: int, density: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gauss rule in sin(t) for the measure density(t) dt on [0, pi/2], with weights of sum 1.

    The Stieltjes recurrence on a fine rule gives the Jacobi matrix, whose eigenvalues are the nodes.
    """
    points, weights = compute_gauss_legendre(2 * count + 24)
    angles = np.pi / 4 * (points + 1)
    sines, weights = np.sin(angles), weights * density(angles)
    jacobi, previous, vector = np.zeros((count + 1, count + 1)), 0.0, np.sqrt(weights / weights.sum())
    for row in range(count):
        jacobi[row, row] = vector @ (sines * vector)
        remainder = (sines - jacobi[row, row]) * vector - jacobi[row, row - 1] * previous
        jacobi[row + 1, row] = np.linalg.norm(remainder)
        previous, vector = vector, remainder / jacobi[row + 1, row]
    nodes, vectors = np.linalg.eigh(jacobi[:count, :count])
    return nodes, vectors[0] ** 2
