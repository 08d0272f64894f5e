"""Source iteration with diffusion synthetic acceleration, common to all sweep solvers.

Each step sweeps L psi = sigma_s phi_old + q for phi_new, and may then add to the scalar flux the solution of

    -div(grad f / (3 sigma_t)) + (sigma_t - sigma_s0) f = sigma_s0 (phi_new - phi_old),

with the Marshak condition (net outflow f / 2) on vacuum sides.
"""

from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import LANES, load_scalar, store
from xsarchive_runtime.operators.kernels import Workspace, commit_solution, gather_source
from xsarchive_runtime.transport.protocol import WithinGroupCrossSections

MARSHAK_COEFFICIENT = 0.5  # net outflow over flux at a vacuum face
MIN_REMOVAL_RATIO = 1e-9  # removal over total: keeps the diffusion operator nonsingular without absorption
_MIN_DIFFUSIVE_RATIO = 0.25  # self-scattering ratio above which the diffusion correction is applied
_MAX_SWEEP_COUNT = 12


class GroupArrays(NamedTuple):
    """The buffers of one group, in mesh cell order."""

    degrees: np.ndarray  # [moment]
    total: np.ndarray  # [cell]
    source: np.ndarray  # [moment, cell], self-scattering included
    previous_flux: np.ndarray  # [moment, cell]: the flux from which `source` was computed
    flux: np.ndarray  # [moment, cell]
    residual: np.ndarray  # [cell]: the source of the diffusion correction

    @classmethod
    def allocate_zeros(cls, degrees: np.ndarray, cell_count: int) -> "GroupArrays":
        """Allocate the buffers.

        Parameters
        ----------
        degrees : numpy.ndarray
            Legendre order of each flux moment, shape [moment].
        cell_count : int
            Number of cells.

        Returns
        -------
        GroupArrays
            Zero-filled buffers.
        """
        total, residual = np.zeros((2, cell_count))
        source, previous_flux, flux = np.zeros((3, len(degrees), cell_count))
        return cls(degrees, total, source, previous_flux, flux, residual)


def compute_void_total(extent: float) -> float:
    """Compute the lower bound of the total cross section in the diffusion operator.

    Parameters
    ----------
    extent : float
        Size of the problem, in cm.

    Returns
    -------
    float
        Cross section in 1/cm.
    """
    return 0.1 / extent


def compute_sweep_schedule(
    cross_sections: WithinGroupCrossSections, volumes: np.ndarray, reflective_distance: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Choose the number of sweeps and the acceleration of each group.

    Parameters
    ----------
    cross_sections : WithinGroupCrossSections
        Total and self-scattering cross sections, in 1/cm.
    volumes : numpy.ndarray
        Cell volumes, shape [cell].
    reflective_distance : float or None
        Smallest distance between two opposite reflective sides, in cm; None if there are none.

    Returns
    -------
    tuple[numpy.ndarray, numpy.ndarray]
        Sweeps per solve, and whether a diffusion correction follows each sweep; both of shape [group].
    """
    ratios = np.abs(cross_sections.self_scatter) / np.maximum(cross_sections.total, 1e-30)[:, None]
    # Diffusion corrects only the scalar flux. Extra sweeps reduce the error in the higher moments, which
    # decays slowly with forward-peaked self-scattering, and in the angular flux between optically close
    # reflective sides.
    sweep_counts = 1 + np.minimum(4 * ratios[:, 1:].max(axis=(1, 2), initial=0), 3)
    if reflective_distance is not None:
        mean_total = cross_sections.total @ np.bincount(cross_sections.cell_blend, volumes) / volumes.sum()
        sweep_counts = np.maximum(
            sweep_counts, np.minimum(1 + 1 / (mean_total * reflective_distance + 1e-30), _MAX_SWEEP_COUNT)
        )
    return sweep_counts.astype(np.int64), (ratios[:, 0].max(axis=1) > _MIN_DIFFUSIVE_RATIO) | (
        reflective_distance is not None
    )


@kernel
def load_group(
    workspace: Workspace, cross_sections: WithinGroupCrossSections, group: int, arrays: GroupArrays
) -> None:
    """Gather the source of a group, and copy its total cross section and flux into `arrays`.

    Parameters
    ----------
    workspace : Workspace
        The flux, the scattering plan and the source and solution buffers of one group.
    cross_sections : WithinGroupCrossSections
        Total and self-scattering cross sections, in 1/cm.
    group : int
        Group index, fastest group first.
    arrays : GroupArrays
        Buffers of one group, in mesh cell order.
    """
    gather_source(workspace, group)
    slots, cell_blend, total, _ = cross_sections
    flux, sigma, out = workspace.flux, arrays.total, arrays.flux
    moment_count, tile_count, group_count, _ = flux.shape
    for cell in range(len(slots)):
        sigma[cell] = load_scalar(total, group * total.shape[1] + cell_blend[cell])
    for moment in range(moment_count):
        for cell in range(len(slots)):
            tile, lane = slots[cell] // LANES, slots[cell] % LANES
            out[moment, cell] = load_scalar(
                flux, ((moment * tile_count + tile) * group_count + group) * LANES + lane
            )


@kernel
def add_self_scatter(
    workspace: Workspace, cross_sections: WithinGroupCrossSections, group: int, arrays: GroupArrays
) -> None:
    """Compute the source of the next sweep, save the flux as `previous_flux`, and zero it.

    Parameters
    ----------
    workspace : Workspace
        The flux, the scattering plan and the source and solution buffers of one group.
    cross_sections : WithinGroupCrossSections
        Total and self-scattering cross sections, in 1/cm.
    group : int
        Group index, fastest group first.
    arrays : GroupArrays
        Buffers of one group, in mesh cell order.
    """
    slots, cell_blend, _, self_scatter = cross_sections
    degrees, _, source, previous_flux, flux, _ = arrays
    fixed = workspace.source
    for moment in range(len(degrees)):
        scatter = self_scatter[group, degrees[moment]]
        for cell in range(len(slots)):
            previous_flux[moment, cell], flux[moment, cell] = flux[moment, cell], 0.0
            scattered = load_scalar(scatter, cell_blend[cell]) * previous_flux[moment, cell]
            source[moment, cell] = load_scalar(fixed, moment * fixed.shape[1] + slots[cell]) + scattered


@kernel
def compute_residual(cross_sections: WithinGroupCrossSections, group: int, arrays: GroupArrays) -> None:
    """Set `arrays.residual` to the change of the P0 self-scattering source in the last sweep.

    Parameters
    ----------
    cross_sections : WithinGroupCrossSections
        Total and self-scattering cross sections, in 1/cm.
    group : int
        Group index, fastest group first.
    arrays : GroupArrays
        Buffers of one group, in mesh cell order.
    """
    _, total, _, previous_flux, flux, residual = arrays
    scatter, cell_blend = cross_sections.self_scatter[group, 0], cross_sections.cell_blend
    for cell in range(len(total)):
        residual[cell] = load_scalar(scatter, cell_blend[cell]) * (flux[0, cell] - previous_flux[0, cell])


@kernel
def store_group(
    workspace: Workspace, cross_sections: WithinGroupCrossSections, group: int, arrays: GroupArrays
) -> None:
    """Copy `arrays.flux` into the flux of a group.

    Parameters
    ----------
    workspace : Workspace
        The flux, the scattering plan and the source and solution buffers of one group.
    cross_sections : WithinGroupCrossSections
        Total and self-scattering cross sections, in 1/cm.
    group : int
        Group index, fastest group first.
    arrays : GroupArrays
        Buffers of one group, in mesh cell order.
    """
    slots, flux, solution = cross_sections.slots, arrays.flux, workspace.solution
    for moment in range(len(flux)):
        for cell in range(len(slots)):
            store(solution, moment * solution.shape[1] + slots[cell], flux[moment, cell])
    commit_solution(workspace, group)
