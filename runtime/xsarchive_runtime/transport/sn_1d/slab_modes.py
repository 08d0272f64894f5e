"""Diagonalises the S_N equations of each group in each region of a slab.

Scaled by sqrt(w mu), the even and odd parts of the angular flux obey e' + B_o o = q_o and
o' + B_e e = q_e, with symmetric B. With B_o = L L^T and L^T B_e L = Q diag(rate^2) Q^T, the
substitution e = L Q a, o = L^-T Q rate b leaves pairs of modes a + b and a - b that only stream and
decay. A spatial scheme commutes with that, so sweeping the modes solves the discrete equations
exactly, self-scattering included. What is left is the small system of slab_interfaces.py.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from xsarchive_runtime.transport.protocol import WithinGroupCrossSections
from xsarchive_runtime.transport.sn_1d.angular_sets import AngularSet

_ROUNDING_TOLERANCE = 1e-12


class ModeBasis(NamedTuple):
    """The modes of each group in each blend. They do not depend on the spatial mesh."""

    even: np.ndarray  # [group, blend, ordinate, mode]: L Q
    odd: np.ndarray  # [group, blend, ordinate, mode]: L^-T Q rate
    rates: np.ndarray  # [group, blend, mode], 1/cm
    moments: np.ndarray  # [group, blend, l, mode]: the flux moments of a rightward mode, to at least P1
    current_weights: np.ndarray  # [ordinate]: from a scaled angular flux to a partial current


def diagonalise_slab(
    cross_sections: WithinGroupCrossSections, angular_set: AngularSet, slab_width: float
) -> ModeBasis | None:
    """Diagonalise each group in each blend.

    Parameters
    ----------
    cross_sections : WithinGroupCrossSections
        Total and self-scattering cross sections, in 1/cm.
    angular_set : AngularSet
        The rightward ordinates.
    slab_width : float
        In cm. A void is replaced by an absorber that is 1e-10 mean free paths thick over this width.

    Returns
    -------
    ModeBasis or None
        None if a group has no real modes, because its self-scattering exceeds its total cross section.
    """
    cosines, weights = angular_set.cosines, angular_set.weights
    degrees = np.arange(max(cross_sections.self_scatter.shape[1], 2))  # P1 gives the current
    harmonics = (np.sqrt(weights / cosines)[:, None] * legvander(cosines, degrees[-1])).T
    total = np.maximum(cross_sections.total, 1e-10 / slab_width)
    bases = _compute_eigenbases(total, cross_sections.self_scatter, cosines, harmonics)
    if bases is None:
        return None
    even, odd, rates = bases
    moments = np.where(degrees[:, None] % 2, harmonics @ odd, harmonics @ even)
    return ModeBasis(even, odd, rates, moments, np.sqrt(weights * cosines))


def _compute_eigenbases(
    total: np.ndarray, self_scatter: np.ndarray, cosines: np.ndarray, harmonics: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The even and odd bases [group, blend, ordinate, mode], and the decay rates."""
    streaming = total[..., None, None] * np.diag(1 / cosines)
    parts = [streaming, streaming.copy()]
    for degree in range(self_scatter.shape[1]):
        coupling = 2 * (2 * degree + 1) * np.outer(harmonics[degree], harmonics[degree])
        parts[degree % 2] -= self_scatter[:, degree, :, None, None] * coupling
    try:
        lower = np.linalg.cholesky(parts[1])
    except np.linalg.LinAlgError:
        return None
    squares, rotation = np.linalg.eigh(lower.mT @ parts[0] @ lower)
    if (squares[..., 0] < -_ROUNDING_TOLERANCE * (total / cosines[0]) ** 2).any():
        return None
    rates = np.sqrt(
        np.maximum(squares, _ROUNDING_TOLERANCE * total[..., None] ** 2)
    )  # a pure scatterer's is 0
    return lower @ rotation, np.linalg.solve(lower.mT, rotation) * rates[..., None, :], rates
