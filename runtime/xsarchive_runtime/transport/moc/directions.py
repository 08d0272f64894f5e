"""The product quadrature of one quadrant, and the spherical harmonics on it.

A direction is (s cos phi, s sin phi, z). The azimuths phi are the Gauss-Legendre points of the quadrant.
They cluster along the axes, where neutrons graze slabs and stream between rows of pins. The polar sines s
come from the Gauss rule in sqrt(s) for the measure dz. It resolves the small s that matter in optically thin
regions, and with n points it integrates s^k exactly for k < n. The polar part of a harmonic of order l that
is even in z is a polynomial in s of degree l.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.transport.quadrature import compute_gauss_legendre, compute_polar_factor


def list_harmonics(order: int) -> list[tuple[int, int]]:
    """Return (l, m) of the harmonics that are even in z: cos(m phi) if m >= 0, else sin(-m phi).

    Harmonics 1 and 2 are the x and y components of the direction.
    """
    return [(degree, m) for degree in range(order + 1) for m in range(degree, -degree - 1, -2)]


@dataclass(frozen=True)
class Directions:
    """Direction `azimuth * polar_count + polar` is one lane of a *bundle* of LANES directions.

    Bit 0 of a quadrant's index is set if it travels towards -x, and bit 1 if towards -y.
    """

    azimuth_count: int
    polar_count: int
    order: int  # of the harmonics; at least 1

    @property
    def bundle_count(self) -> int:
        return -(-self.azimuth_count * self.polar_count // LANES)

    @cached_property
    def azimuths(self) -> tuple[np.ndarray, np.ndarray]:
        """The angles phi, and weights that sum to 1/4."""
        points, weights = compute_gauss_legendre(self.azimuth_count)
        return np.pi / 4 * (1 + points), weights / 4

    @cached_property
    def polar_sines(self) -> tuple[np.ndarray, np.ndarray]:
        """The sines s, and weights that sum to 1."""
        points, weights = compute_gauss_legendre(4 * self.polar_count + 32)
        fractions = (1 + points) / 2  # the square root of the polar angle, over that of pi / 2
        roots = np.sqrt(np.sin(np.pi / 2 * fractions**2))
        # Golub-Welsch: the eigenvalues of multiplication by sqrt(s), in the orthonormal polynomials.
        polynomials = np.polynomial.legendre.legvander(2 * roots - 1, self.polar_count - 1)
        basis, _ = np.linalg.qr(polynomials * (np.sqrt(weights * fractions) * roots)[:, None])
        nodes, vectors = np.linalg.eigh(basis.T @ (roots[:, None] * basis))
        return nodes**2, vectors[0] ** 2

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.array([degree for degree, _ in list_harmonics(self.order)])

    @cached_property
    def parities(self) -> np.ndarray:
        """[harmonic]: bit 0 is set if it is odd in x, and bit 1 if it is odd in y."""
        return np.array([(m + (m < 0)) % 2 + 2 * (m < 0) for _, m in list_harmonics(self.order)])

    @cached_property
    def azimuthal_factors(self) -> np.ndarray:
        """[azimuth, harmonic], in quadrant 0."""
        angles, weights = self.azimuths
        orders = np.array([m for _, m in list_harmonics(self.order)])
        phases = np.outer(angles, np.abs(orders))
        factors = np.where(orders < 0, np.sin(phases), np.cos(phases))
        # The rule is not exact for cos(m phi). Without a zero mean, scattering would not conserve neutrons.
        return factors - 4 * (weights @ factors) * ((orders > 0) & (self.parities == 0))

    @cached_property
    def polar_factors(self) -> np.ndarray:
        """[polar, harmonic]."""
        cosines = np.sqrt(1 - self.polar_sines[0] ** 2)
        return np.stack(
            [compute_polar_factor(n, abs(m), cosines) for n, m in list_harmonics(self.order)], axis=1
        )


def pack_bundles(outer: np.ndarray, polar: np.ndarray) -> np.ndarray:
    """Return the products of `outer[i, n]` and `polar[j, n]` as [bundle, n, lane], with j varying fastest."""
    products = (outer[:, None] * polar).reshape(len(outer) * len(polar), -1)
    padded = np.pad(products, [(0, -len(products) % LANES), (0, 0)])
    return np.ascontiguousarray(padded.reshape(-1, LANES, padded.shape[1]).transpose(0, 2, 1))


def compute_signs(parities: np.ndarray) -> np.ndarray:
    """Return the factors [reflection, function] of functions with `parities` under the four reflections."""
    return np.array([1.0, -1.0, -1.0, 1.0])[np.arange(4)[:, None] & parities]
