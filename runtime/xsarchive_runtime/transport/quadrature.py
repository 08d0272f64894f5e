"""Gauss-Legendre quadrature and real spherical harmonics.

    Y_lm = sqrt((2 - delta_m0) (l - m)! / (l + m)!) P_l^m(mu) cos(m omega)

Like a Legendre polynomial, each harmonic has a mean square of 1 / (2l + 1).
"""

from math import factorial, sqrt

import numpy as np
from numpy.polynomial import legendre


def compute_gauss_legendre(angle_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute the Gauss-Legendre quadrature on [-1, 1].

    Parameters
    ----------
    angle_count : int
        Number of points.

    Returns
    -------
    tuple[numpy.ndarray, numpy.ndarray]
        Ascending cosines and weights that sum to 1, each of shape [angle].
    """
    cosines, weights = legendre.leggauss(angle_count)
    return cosines, weights / 2


def compute_polar_factor(degree: int, order: int, cosines: np.ndarray) -> np.ndarray:
    """Evaluate the polar factor of a real spherical harmonic.

    Parameters
    ----------
    degree : int
        The degree l.
    order : int
        The azimuthal order m, from 0 to l.
    cosines : numpy.ndarray
        Polar cosines mu, of any shape.

    Returns
    -------
    numpy.ndarray
        Y_lm without its factor cos(m omega), with the shape of `cosines`.
    """
    derivative = legendre.legval(cosines, legendre.legder([0] * degree + [1], order))
    scale = sqrt((2 if order else 1) * factorial(degree - order) / factorial(degree + order))
    return scale * derivative * (1 - cosines**2) ** (order / 2)
