"""The interface between the outer iteration and a within-group transport solver.

For a given source q, a solver computes the flux moments phi_lm of one group from

    Omega . grad psi + sigma_t psi = sum_lm (2l + 1) Y_lm(Omega) (sigma_s_l phi_lm + q_lm),

where sigma_s_l is the self-scattering and phi_lm is the mean of Y_lm psi over all directions.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from xsarchive_runtime.operators.kernels import Workspace


class WithinGroupCrossSections(NamedTuple):
    """Total and self-scattering cross sections in 1/cm. A blend is a distinct mixture of materials."""

    slots: np.ndarray  # [cell]: index into `Workspace.source` and `Workspace.solution`
    cell_blend: np.ndarray  # [cell]
    total: np.ndarray  # [group, blend]
    self_scatter: np.ndarray  # [group, Legendre order, blend]


class Tallies(NamedTuple):
    """Boundary and current arrays. Sides are in the order of `Mesh.sides`."""

    inflow: np.ndarray  # [group, side]: the given isotropic inflow, per cm^2. Read by the solver
    leakage: np.ndarray  # [group, side]: the net outflow through the whole side
    current: np.ndarray  # [group, axis, cell]: the net current, averaged over each cell


class GroupSolver(Protocol):
    """Solves the one-group equation, including self-scattering. Moment 0 is the scalar flux."""

    # If False, a solve is one iteration from the flux in the workspace, and the same linear map each time.
    is_exact: bool
    boundary: np.ndarray  # [group, :]: angular fluxes that are carried from one solve to the next

    def solve_groups(
        self, workspace: Workspace, first: int, end: int, tallies: Tallies, compute_tallies: bool
    ) -> None:
        """For each group in order, call `gather_source`, fill `workspace.solution` and call
        `commit_solution`.

        Parameters
        ----------
        workspace : Workspace
            The flux, the scattering plan and the source and solution buffers of one group.
        first : int
            Index of the first group to solve.
        end : int
            Index one past the last group to solve.
        tallies : Tallies
            The inflow to read, and the leakage and current to fill.
        compute_tallies : bool
            Whether to fill the leakage and current.
        """


class Transport(GroupSolver, Protocol):
    """A within-group solver on a spatial mesh."""

    flux_tolerance_factor: float  # multiple of the tolerance allowed for the flux residual; usually 1

    def build_diffusion_solver(
        self, transport: np.ndarray, removal: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Factor a one-group diffusion operator on the mesh.

        Parameters
        ----------
        transport : numpy.ndarray
            Transport cross section in 1/cm, shape [cell].
        removal : numpy.ndarray
            Removal cross section in 1/cm, shape [cell].

        Returns
        -------
        Callable[[numpy.ndarray], numpy.ndarray]
            Maps a source in 1/(cm^3 s) to a flux in 1/(cm^2 s), both of shape [cell].
        """
