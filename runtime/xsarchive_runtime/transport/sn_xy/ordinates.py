"""The product quadrature of one quadrant: Gauss cosines along x, with equally spaced azimuths about x.

    mu = mu_i,    eta = sqrt(1 - mu_i^2) cos(omega_j),    omega_j = (j + 1/2) pi / N,    j < N / 2.

The cosines along x are those of a slab, so a problem that is uniform in y reproduces that slab exactly.
"""

from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.transport.quadrature import compute_gauss_legendre, compute_polar_factor


class QuadrantOrdinates(NamedTuple):
    """Directions in bundles of LANES; the last bundle is padded with zero-weight directions."""

    cosines: np.ndarray  # [axis, bundle, lane], positive
    weights: np.ndarray  # [bundle, lane], summing to 1/4
    # [bundle, x sign, y sign, moment, lane], where sign 0 is the negative direction
    moment_to_discrete: np.ndarray  # from a source moment to the angular source
    discrete_to_moment: np.ndarray  # from the angular flux to a flux moment


def _list_moments(order: int) -> list[tuple[int, int]]:
    # The flux is even in z, which leaves the cosine harmonics of the azimuth from y.
    return [(degree, m) for degree in range(order + 1) for m in range(degree + 1)]


def get_moment_degrees(order: int) -> np.ndarray:
    """List the Legendre order of each flux moment.

    Parameters
    ----------
    order : int
        Legendre order of the scattering expansion.

    Returns
    -------
    numpy.ndarray
        Shape [moment].
    """
    return np.array([degree for degree, _ in _list_moments(order)])


def build_quadrant(angle_count: int, order: int) -> QuadrantOrdinates:
    """Build the quadrature and its moment matrices.

    Parameters
    ----------
    angle_count : int
        The order N of the S_N quadrature; even.
    order : int
        Legendre order of the scattering expansion.

    Returns
    -------
    QuadrantOrdinates
        (N / 2)^2 directions, before padding.
    """
    half = angle_count // 2
    level_cosines, level_weights = (values[half:] for values in compute_gauss_legendre(angle_count))
    direction_count = -(-(half**2) // LANES) * LANES
    along_x = np.resize(np.repeat(level_cosines, half), direction_count)
    azimuths = np.resize(np.pi / 2 * (np.arange(half) + 0.5) / half, direction_count)
    weights = np.resize(np.repeat(level_weights / angle_count, half), direction_count) * (
        np.arange(direction_count) < half**2
    )
    harmonics = np.array(
        [
            [
                [
                    compute_polar_factor(n, m, x_sign * along_x) * np.cos(m * azimuths) * y_sign**m
                    for n, m in _list_moments(order)
                ]
                for y_sign in (-1, 1)
            ]
            for x_sign in (-1, 1)
        ]
    )

    def split_bundles(table: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(table.reshape(*table.shape[:-1], -1, LANES), -2, 0))

    return QuadrantOrdinates(
        np.stack([along_x, np.sqrt(1 - along_x**2) * np.cos(azimuths)]).reshape(2, -1, LANES),
        split_bundles(weights),
        split_bundles(harmonics * (2 * get_moment_degrees(order)[:, None] + 1)),
        split_bundles(harmonics * weights),
    )
