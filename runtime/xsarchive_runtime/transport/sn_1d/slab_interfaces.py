"""The block-tridiagonal system that couples the modes of a slab's regions.

The angular flux is continuous at an interface, and a mode leaves a region as region_decay * inflow + emitted.
The spatial scheme supplies both. Interface z is left of region z. Outside the slab the modes are the
ordinates.
"""

from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.transport.protocol import Tallies
from xsarchive_runtime.transport.sn_1d.slab_modes import ModeBasis

MAX_TABLE_BYTES = 100 << 20  # with larger interface matrices, a slab is solved by sweeps
REFLECT, TRANSMIT, SAME, OPPOSITE = range(4)  # the matrices of an interface
# The rows of `edges[row, interface, mode]`: the outflows due to a region's own source, and the total mode
# amplitudes on both sides of an interface.
EMITTED_RIGHT, EMITTED_LEFT, RIGHTWARD, _LEFTWARD, LEFTWARD_TRANSMITTED = range(5)


class RegionCoupling(NamedTuple):
    """The factored interface system of each group."""

    region_decay: np.ndarray  # [group, region, mode]: across the region
    # [group, interface, matrix, mode, mode]. Right of an interface, rightward = REFLECT leftward +
    # TRANSMIT incident; left of it, leftward = SAME leftward + OPPOSITE rightward.
    interfaces: np.ndarray
    closure: np.ndarray  # [group, mode, mode]: the response of a reflective right side
    current_weights: np.ndarray  # [mode]: from ordinates beyond the slab to a partial current


def estimate_table_bytes(group_count: int, region_count: int, angle_count: int) -> int:
    """Estimate the memory of the interface matrices.

    Parameters
    ----------
    group_count : int
        Number of energy groups.
    region_count : int
        Number of regions.
    angle_count : int
        The order N of the S_N quadrature; even.

    Returns
    -------
    int
        Size in bytes.
    """
    return 8 * group_count * (region_count + 1) * angle_count**2


def couple_regions(
    basis: ModeBasis, blends: np.ndarray, region_decay: np.ndarray, is_reflective: np.ndarray
) -> RegionCoupling:
    """Eliminate the interface system from left to right.

    Parameters
    ----------
    basis : ModeBasis
        The modes of each blend.
    blends : numpy.ndarray
        Index of each region's blend, shape [region].
    region_decay : numpy.ndarray
        Attenuation of each mode across each region, shape [group, region, mode].
    is_reflective : numpy.ndarray
        For the left and the right side.
    """
    even, odd, rates, _, current_weights = basis
    group_count, _, mode_count = rates.shape
    identity = np.broadcast_to(np.eye(mode_count), (group_count, mode_count, mode_count))
    outside = (identity, identity, np.ones((group_count, mode_count)))
    layers = [outside, *((even[:, blend], odd[:, blend], rates[:, blend]) for blend in blends), outside]
    interfaces = np.empty((group_count, len(blends) + 1, 4, *identity.shape[1:]))
    albedo = identity * is_reflective[0]
    for index, matrices in enumerate(interfaces.transpose(1, 2, 0, 3, 4)):
        (left_even, left_odd, left_rate), (right_even, right_odd, _) = layers[index : index + 2]
        even_part = left_odd.mT @ right_even / (2 * left_rate[..., None])
        odd_part = left_even.mT @ right_odd / (2 * left_rate[..., None])
        matrices[SAME], matrices[OPPOSITE] = even_part + odd_part, even_part - odd_part
        matrices[TRANSMIT] = np.linalg.inv(matrices[SAME] - albedo @ matrices[OPPOSITE])
        matrices[REFLECT] = matrices[TRANSMIT] @ (albedo @ matrices[SAME] - matrices[OPPOSITE])
        if index < len(blends):
            albedo = region_decay[:, index, :, None] * matrices[REFLECT] * region_decay[:, index, None, :]
    closure = (
        np.linalg.inv(identity - interfaces[:, -1, REFLECT]) if is_reflective[1] else np.zeros(identity.shape)
    )
    return RegionCoupling(np.ascontiguousarray(region_decay), interfaces, closure, current_weights)


@kernel
def solve_interfaces(coupling: RegionCoupling, group: int, edges: np.ndarray, tallies: Tallies) -> None:
    """Block elimination from left to right, then substitution back, for the fluxes between regions."""
    region_decay, matrices, closure, current_weights = coupling
    mode_count, last = len(current_weights), edges.shape[1] - 1
    isotropic = 0.0
    for row in range(mode_count):
        isotropic += current_weights[row] ** 2
    incident = edges[EMITTED_RIGHT, last]  # unused row: there is one more interface than regions
    for row in range(mode_count):
        incident[row] = tallies.inflow[group, 0] * current_weights[row] / isotropic
    for face in range(last + 1):
        for row in range(mode_count):
            value = 0.0
            for column in range(mode_count):
                value += matrices[group, face, TRANSMIT, row, column] * incident[column]
            edges[RIGHTWARD, face, row] = value
        for row in range(mode_count if face < last else 0):
            value = edges[RIGHTWARD, face, row]
            for column in range(mode_count):
                value += matrices[group, face, REFLECT, row, column] * edges[EMITTED_LEFT, face, column]
            incident[row] = region_decay[group, face, row] * value + edges[EMITTED_RIGHT, face, row]
    for row in range(mode_count):
        value = tallies.inflow[group, 1] * current_weights[row] / isotropic
        for column in range(mode_count):
            value += closure[group, row, column] * edges[RIGHTWARD, last, column]
        edges[_LEFTWARD, last, row] = value
    for face in range(last, -1, -1):
        for row in range(mode_count):
            value = edges[RIGHTWARD, face, row]
            for column in range(mode_count):
                value += matrices[group, face, REFLECT, row, column] * edges[_LEFTWARD, face, column]
            edges[RIGHTWARD, face, row] = value
        for row in range(mode_count):
            value = 0.0
            for column in range(mode_count):
                value += matrices[group, face, SAME, row, column] * edges[_LEFTWARD, face, column]
                value += matrices[group, face, OPPOSITE, row, column] * edges[RIGHTWARD, face, column]
            edges[LEFTWARD_TRANSMITTED, face, row] = value
            if face > 0:
                emitted = edges[EMITTED_LEFT, face - 1, row]
                edges[_LEFTWARD, face - 1, row] = region_decay[group, face - 1, row] * value + emitted
    left, right = -tallies.inflow[group, 0], -tallies.inflow[group, 1]
    for row in range(mode_count):
        left += current_weights[row] * edges[LEFTWARD_TRANSMITTED, 0, row]
        right += current_weights[row] * edges[RIGHTWARD, last, row]
    tallies.leakage[group, 0], tallies.leakage[group, 1] = left, right
