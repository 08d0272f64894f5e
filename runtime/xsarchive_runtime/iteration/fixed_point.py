"""The outer iteration: Gauss-Seidel passes over the groups, accelerated as one fixed-point problem.

Split scattering into S_d (downscatter and self-scatter) and S_u (upscatter). One pass maps the state
x = (fission band sums, lagged flux, boundary angular flux) to G(x) by solving

    (L - S_d) psi_new = S_u psi + F psi / k + q,    k = integral of F psi_new,

followed by the two-grid correction. A fixed-source problem has k = 1, an eigenvalue problem q = 0.
Anderson acceleration solves x = G(x). Nonlinear operators are updated with the flux before each pass.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_formats.errors import ConvergenceError, InputError
from xsarchive_runtime.iteration.anderson import AndersonAccelerator
from xsarchive_runtime.iteration.fission import FissionSource
from xsarchive_runtime.iteration.group_pass import GroupPass
from xsarchive_runtime.iteration.policy import LINEAR_POLICY, NONLINEAR_POLICY
from xsarchive_runtime.iteration.rebalance import SourceRebalance
from xsarchive_runtime.iteration.state import IterationState
from xsarchive_runtime.iteration.two_grid import (
    ErrorMode,
    TwoGridAccelerator,
    compute_error_mode,
    compute_transport_totals,
)
from xsarchive_runtime.mesh.cell_layout import CellLayout
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.problem.problem import Settings
from xsarchive_runtime.transport.protocol import Tallies, Transport

_logger = logging.getLogger("xsarchive")

_GROUP_TOLERANCE_FACTOR = 100  # multiple of the tolerance allowed for the change of one group
_NEAR_CONVERGENCE_FACTOR = 30  # a local error within this factor does not restart the acceleration
_K_HISTORY_LENGTH = 4  # passes over which k must be constant if the flux tolerance is relaxed
_MAX_STALLED_REBALANCES = 5  # passes without halving the residual, after which the rebalance is dropped
_MAX_STALLED_ITERATIONS = 200  # passes within which the residual must halve


class StalledError(ConvergenceError):
    """The residual of the accelerated iteration has stopped decreasing."""


class FixedSource(NamedTuple):
    """An isotropic external source and the boundary inflow."""

    volume: np.ndarray  # [tile, group, lane] of the trailing tiles, in neutrons/(cm^3 s)
    inflow: np.ndarray | float = 0.0  # [group, side], in neutrons/(cm^2 s)
    # If False, a single generation is transported and the operators are not updated.
    includes_fission: bool = True


class AdjointAcceleration(NamedTuple):
    """What the accelerations of an adjoint solve take from the forward one, in the adjoint's group order."""

    error_mode: ErrorMode | None
    transport_totals: np.ndarray  # [blend, group], in 1/cm
    spectrum: np.ndarray  # [group]


class Iteration:
    """The state of the outer iteration of one problem.

    Parameters
    ----------
    mesh : Mesh
        The spatial mesh.
    layout : CellLayout
        The mapping from cells to tiles.
    group_pass : GroupPass
        The flux and the scattering operator.
    transport : Transport
        The within-group solver, built for `group_pass.cross_sections`.
    settings : Settings
        The solver settings.
    adjoint : AdjointAcceleration or None
        Given if the materials of `layout` are transposed.
    """

    def __init__(
        self,
        mesh: Mesh,
        layout: CellLayout,
        group_pass: GroupPass,
        transport: Transport,
        settings: Settings,
        adjoint: AdjointAcceleration | None = None,
    ) -> None:
        group_count = group_pass.flux.shape[2]
        self.group_pass, self.transport = group_pass, transport
        self.fission = FissionSource(layout, group_count)
        is_linear = group_pass.scatter.is_linear and self.fission.is_linear
        self.policy = LINEAR_POLICY if is_linear else NONLINEAR_POLICY
        lagged = group_pass.lagged_groups
        self.error_mode = adjoint.error_mode if adjoint else compute_error_mode(layout, group_pass)
        self._two_grid = self.error_mode and TwoGridAccelerator(layout, self.error_mode, lagged, transport)
        # The groups after the run of the last lagged group are solved after the two-grid correction.
        self._first_corrected = min(group_count, lagged.stop - lagged.stop % -GROUP_BLOCK_SIZE)
        self._rebalance = None
        if mesh.positions is not None and self.fission.bands.size:
            totals, weights = adjoint[1:] if adjoint else (compute_transport_totals(layout), 1.0)
            self._rebalance = SourceRebalance(mesh, layout, totals, weights)
        side_shape = (group_count, len(mesh.sides))
        self.tallies = Tallies(
            np.zeros(side_shape),
            np.zeros(side_shape),
            np.zeros((group_count, len(mesh.edges), mesh.cell_count)),
        )
        self.volumes = layout.tile_by_cell(mesh.volumes)[self.fission.first_tile :]
        self.element_size = mesh.element_size
        self.flux = self.group_pass.flux
        self.pass_count = 0
        self.residual = np.inf
        self.after_pass: Callable[[np.ndarray, float], None] = lambda flux, residual: None
        self._max_iterations = settings.max_iterations
        self._state = IterationState(
            self.fission.bands,
            self.flux[:, :, lagged if transport.is_exact else slice(None)],
            self.transport.boundary,
        )

    def compute_production(self) -> np.ndarray:
        """Return the fission neutrons/s produced in each cell of the fissile tiles, shape [tile, lane]."""
        return self.fission.bands.sum(axis=1) * self.volumes

    def sum_by_element(self, values: np.ndarray) -> np.ndarray:
        """Sum `values[tile, lane]` of the fissile tiles over each fissile element of the mesh."""
        return values[self.fission.is_fissile].reshape(-1, self.element_size).sum(axis=1)

    def iterate_to_tolerance(
        self,
        tolerance: float,
        fixed_source: FixedSource | None = None,
        is_warm_start: bool = False,
        max_stalled_iterations: int = _MAX_STALLED_ITERATIONS,
    ) -> float:
        """Iterate from the current flux until the residual is within the tolerance.

        Parameters
        ----------
        tolerance : float
            Relative tolerance on k and on the sources.
        fixed_source : FixedSource or None
            The external source; None for an eigenvalue problem.
        is_warm_start : bool
            If False, the current flux sets only the first fission source and the first operator update. If
            True, an eigenvalue flux must be normalised to one source neutron, so that it produces k.
        max_stalled_iterations : int
            Passes allowed without halving the residual, while far from convergence.

        Returns
        -------
        float
            k, or 1 with a `fixed_source`.

        Raises
        ------
        StalledError
            If the residual stops decreasing or is not finite.
        ConvergenceError
            If `Settings.max_iterations` is reached.
        """
        includes_fission = fixed_source is None or fixed_source.includes_fission
        k = self._initialise_state(fixed_source, is_warm_start)
        state, image = np.empty((2, self._state.size))
        self._state.copy_to(state)
        if not is_warm_start:
            # The first pass is too far from the solution to enter the Anderson history.
            is_direct = self.policy.allows_single_pass and not (
                self._state.lagged.size or (includes_fission and self._state.bands.size)
            )
            k = self._run_pass(state, fixed_source, compute_tallies=is_direct, update_operator=False)
            _logger.debug("iteration %d: initial pass, without acceleration", self.pass_count)
            if is_direct:
                self.residual = 0.0
                return k
            self._state.copy_to(state)
        anderson, compute_tallies, best_residual, best_pass = None, False, np.inf, self.pass_count
        is_local, tolerance_factor = False, self.transport.flux_tolerance_factor
        recent_k = deque([k], maxlen=1 if tolerance_factor == 1 else _K_HISTORY_LENGTH)
        while self.pass_count - best_pass <= (
            max_stalled_iterations
            if best_residual > _NEAR_CONVERGENCE_FACTOR * tolerance
            else _MAX_STALLED_ITERATIONS
        ):
            k = self._run_pass(state, fixed_source, compute_tallies, update_operator=includes_fission)
            self._state.copy_to(image)
            anderson = anderson or AndersonAccelerator(self._state.compute_weights(is_local))
            previous_residual, step = self.residual, anderson.advance_state(state, image)
            step = (
                max(step, self.group_pass.compute_max_change() / _GROUP_TOLERANCE_FACTOR) / tolerance_factor
            )
            self.residual = max(step, *(abs(1 - previous_k / k) for previous_k in recent_k))
            recent_k.append(k)
            if fixed_source is None:
                _logger.debug("iteration %d: k = %.8f, residual = %.2e", self.pass_count, k, self.residual)
            else:
                _logger.debug("iteration %d: residual = %.2e", self.pass_count, self.residual)
            if not np.isfinite(step * k):
                break
            if includes_fission:
                self.after_pass(self.flux[0], self.residual)
            if self.residual < best_residual / 2:
                best_residual, best_pass = self.residual, self.pass_count
            if (
                self._rebalance
                and fixed_source is None
                and self.pass_count - best_pass >= _MAX_STALLED_REBALANCES
            ):
                # The rebalance also amplifies the error of the within-group solves, which thick cells leave.
                self._rebalance, anderson, best_pass = None, None, self.pass_count
            if self.residual <= tolerance and compute_tallies:
                excess = (
                    self._state.compute_local_error(image) / (tolerance * tolerance_factor)
                    if includes_fission
                    else 0
                )
                if excess <= 1:
                    return k
                if (
                    excess > _NEAR_CONVERGENCE_FACTOR
                    or self.residual < tolerance / _NEAR_CONVERGENCE_FACTOR**2
                ):
                    anderson, is_local = None, True
            # Tallies are computed only in a pass that is predicted to be the last.
            compute_tallies = (
                self.residual * min(1, self.residual / (previous_residual + 1e-300)) <= 3 * tolerance
            )
        raise StalledError(
            f"the solve did not converge: its residual stalled near {best_residual:.1e}. Check that "
            "neutrons can leak or be absorbed and that the scattering ratio is below 1 and, with diamond "
            "difference, refine cells that are many mean free paths thick"
        )

    def _initialise_state(self, fixed_source: FixedSource | None, is_warm_start: bool) -> float:
        self.tallies.inflow[:] = 0 if fixed_source is None else fixed_source.inflow
        self.transport.boundary[:] = 0
        if fixed_source is None or fixed_source.includes_fission:
            self.group_pass.scatter.update(self.flux)
        k = self._update_fission_source(fixed_source)
        if not is_warm_start:
            self.flux.fill(0)
        if fixed_source is not None and not (is_warm_start and fixed_source.includes_fission):
            self.fission.bands.fill(0)
        return k

    def _run_pass(
        self,
        state: np.ndarray,
        fixed_source: FixedSource | None,
        compute_tallies: bool,
        update_operator: bool,
    ) -> float:
        if self.pass_count >= self._max_iterations:
            raise ConvergenceError(
                f"the solve did not converge in {self.pass_count} iterations, when its residual was "
                f"{self.residual:.1e}: raise max_iterations"
            )
        self.pass_count += 1
        bands, lagged, boundary = self._state.split_vector(state)
        self._state.lagged[:], self._state.boundary[:] = lagged, boundary
        if update_operator:
            self.group_pass.scatter.update(self.flux)
        arguments = (
            self.transport,
            self._build_isotropic_source(bands, fixed_source),
            self.tallies,
            compute_tallies,
        )
        self.group_pass.sweep_groups(*arguments, end=self._first_corrected)
        if self._two_grid is not None:
            self._two_grid.correct_flux(lagged[0], self.flux[0])
        if self._first_corrected < self.flux.shape[2]:
            self.group_pass.sweep_groups(*arguments, first=self._first_corrected)
        k = self._update_fission_source(fixed_source)
        if self._rebalance is not None and fixed_source is None:
            self._rebalance.correct_source(bands, self.fission.bands, self.flux)
        return k

    def _build_isotropic_source(self, bands: np.ndarray, fixed_source: FixedSource | None) -> np.ndarray:
        if fixed_source is not None and not (fixed_source.includes_fission and bands.size):
            return fixed_source.volume
        self.fission.set_bands(bands)
        if fixed_source is None:
            return self.fission.emission
        isotropic_source = fixed_source.volume.copy()
        isotropic_source[self.fission.first_tile :] += self.fission.emission
        return isotropic_source

    def _update_fission_source(self, fixed_source: FixedSource | None) -> float:
        """Compute the fission source; in an eigenvalue problem, normalise it to 1 and return k."""
        if fixed_source is None or fixed_source.includes_fission:
            self.fission.compute_emission(self.flux)
        if fixed_source is not None:
            return 1.0
        k = float(self.compute_production().sum())
        if k == 0:
            raise InputError("no fission neutron causes another fission, so the problem has no eigenvalue")
        self.fission.bands /= k
        return k
