"""The discrete ordinates of a slab, sphere or cylinder, in sweep order.

In curved geometry, angular redistribution has the coefficients alpha_(n+1/2) = alpha_(n-1/2) - w_n mu_n,
with alpha_(1/2) = 0, and is closed by the weighted diamond relation

    psi_(n+1/2) = psi_(n-1/2) + (psi_n - psi_(n-1/2)) (mu_(n+1/2) - mu_(n-1/2)) / (mu_n - mu_(n-1/2)).
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from xsarchive_runtime.transport.quadrature import compute_polar_factor
from xsarchive_runtime.transport.sn_1d.angular_sets import AngularSet


class Ordinates(NamedTuple):
    """Arrays over directions. In curved geometry each level begins with a zero-weight inward direction."""

    cosines: np.ndarray  # along x or r
    weights: np.ndarray
    reflected_index: np.ndarray  # index of the direction that reflects into this one
    harmonics: np.ndarray  # [direction, moment]
    degrees: np.ndarray  # [moment]
    # Coefficients of psi_(n-1/2) and psi_n in the redistribution term, per unit difference of the face
    # areas.
    redistribution_in: np.ndarray
    redistribution_out: np.ndarray
    extrapolation: np.ndarray  # the ratio of cosine differences in the weighted diamond relation


def get_moment_degrees(kind: str, order: int) -> np.ndarray:
    """List the Legendre order of each flux moment.

    Parameters
    ----------
    kind : str
        ``"slab"``, ``"sphere"`` or ``"cylinder"``.
    order : int
        Legendre order of the scattering expansion.

    Returns
    -------
    numpy.ndarray
        Shape [moment].
    """
    return np.array(
        [degree for degree, _ in _list_cylinder_moments(order)] if kind == "cylinder" else range(order + 1)
    )


def build_1d_ordinates(kind: str, angular_set: AngularSet, order: int) -> Ordinates:
    """Build the quadrature of a 1-D geometry.

    Parameters
    ----------
    kind : str
        ``"slab"``, ``"sphere"`` or ``"cylinder"``.
    angular_set : AngularSet
        The outward half of the quadrature.
    order : int
        Legendre order of the scattering expansion.

    Returns
    -------
    Ordinates
        Directions whose weights sum to 1.
    """
    cosines = np.concatenate([-angular_set.cosines[::-1], angular_set.cosines])
    weights = np.concatenate([angular_set.weights[::-1], angular_set.weights])
    edges, angle_count = np.concatenate([-angular_set.edges[:0:-1], angular_set.edges]), len(cosines)
    degrees = get_moment_degrees(kind, order)
    if kind == "slab":
        zeros = np.zeros(angle_count)
        return Ordinates(
            cosines,
            weights,
            np.arange(angle_count)[::-1].copy(),
            _evaluate_legendre(cosines, order),
            degrees,
            zeros,
            zeros,
            zeros,
        )
    if kind == "sphere":
        levels = [
            _build_level(
                cosines, weights, edges, _evaluate_legendre(np.concatenate([[-1.0], cosines]), order)
            )
        ]
    else:
        with_start = np.concatenate([[np.pi], np.arccos(cosines)])
        levels = []
        for axial, weight in zip(angular_set.axial_cosines, angular_set.axial_weights, strict=True):
            sine = np.sqrt(1 - axial**2)
            rows = [
                compute_polar_factor(n, m, axial) * np.cos(m * with_start)
                for n, m in _list_cylinder_moments(order)
            ]
            levels.append(
                _build_level(sine * cosines, weight * weights, sine * edges, np.stack(rows, axis=1))
            )
    within_level = np.concatenate([[angle_count], np.arange(angle_count, 0, -1)])
    reflected_index = np.concatenate(
        [within_level + index * (angle_count + 1) for index in range(len(levels))]
    )
    cosines, weights, harmonics, redistribution_in, redistribution_out, extrapolation = map(
        np.concatenate, zip(*levels, strict=True)
    )
    return Ordinates(
        cosines,
        weights,
        reflected_index,
        np.ascontiguousarray(harmonics),
        degrees,
        redistribution_in,
        redistribution_out,
        extrapolation,
    )


def _evaluate_legendre(cosines: np.ndarray, order: int) -> np.ndarray:
    return np.ascontiguousarray(legvander(cosines, order))


def _list_cylinder_moments(order: int) -> list[tuple[int, int]]:
    # The flux is even along the axis and in the azimuth.
    return [(degree, m) for degree in range(order + 1) for m in range(degree % 2, degree + 1, 2)]


def _build_level(
    cosines: np.ndarray, weights: np.ndarray, edges: np.ndarray, harmonics: np.ndarray
) -> tuple[np.ndarray, ...]:
    alpha = np.concatenate([[0.0], -np.cumsum(weights * cosines)])
    extrapolation = np.diff(edges) / (cosines - edges[:-1])
    redistribution_in, redistribution_out = (
        (alpha[:-1] + alpha[1:] * (extrapolation - 1)) / weights,
        alpha[1:] * extrapolation / weights,
    )
    return (
        np.concatenate([edges[:1], cosines]),
        np.concatenate([[0.0], weights]),
        harmonics,
        np.concatenate([[0.0], redistribution_in]),
        np.concatenate([[0.0], redistribution_out]),
        np.concatenate([[1.0], extrapolation]),
    )
