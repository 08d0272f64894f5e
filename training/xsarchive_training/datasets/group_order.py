"""Detection of fluxes whose groups are in reversed order, slowest first.

The neutrons that collisions remove from a group differ from those that they add only by leakage:

    r[g] = (total[g] - S[g, g]) flux[g] / (sum over h != g of S[h, g] flux[h] + fission source[g]).

Leakage varies slowly with energy, so r does too. The imbalance of a flux is the median of
|ln r[g + 1] - ln r[g]|. A solution of the transport equation has a tenth or less of its reverse's.
"""

import numpy as np

from xsarchive_formats.errors import InputError
from xsarchive_runtime.materials.material import Material

_MAX_CELL_COUNT = 16  # examined of each material
_REVERSED_IMBALANCE_RATIO = 0.4  # of the reversed to the given order, below which fluxes are rejected
_MIN_GROUP_COUNT = 8  # with fewer, leakage does not vary slowly between groups


def compute_imbalances(material: Material, flux: np.ndarray) -> np.ndarray:
    """Compute the imbalance of fluxes in the given and in the reversed group order.

    Parameters
    ----------
    material : Material
        The material in which the fluxes were computed.
    flux : ndarray
        Scalar flux [cell, group], in any unit.

    Returns
    -------
    ndarray
        The two imbalances, each summed over a subset of the cells.
    """
    if material.group_count < _MIN_GROUP_COUNT or not len(flux):
        return np.zeros(2)
    subset = np.abs(flux[:: len(flux) // _MAX_CELL_COUNT + 1])
    candidates = np.stack([subset, subset[:, ::-1]])
    self_scatter = material.compute_self_scatter()
    removal = candidates * (material.total - self_scatter)
    inflow = material.scatter_source(candidates) - candidates * self_scatter
    inflow += material.fission_source(candidates)
    steps = np.ma.abs(np.ma.diff(np.ma.log(removal) - np.ma.log(inflow), axis=2))
    return np.ma.median(steps, axis=2).filled(0).sum(axis=1)


def check_group_order(imbalances: np.ndarray) -> None:
    """Raise InputError if `imbalances`, summed results of `compute_imbalances`, show a reversed order."""
    given, reversed_order = imbalances
    if reversed_order < _REVERSED_IMBALANCE_RATIO * given:
        raise InputError(
            "the fluxes are in reversed group order: their neutron balance improves "
            f"{given / max(reversed_order, 1e-3 * given):.1f} times when they are reversed. "
            "Give them with the fastest group first"
        )
