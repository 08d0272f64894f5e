"""The k-eigenvalue and fixed-source solves.

With streaming and collision L, scattering S, fission F and an external source q, the equations are

    (L - S) psi = F psi / k    and    (L - S - F) psi = q.

k is the dominant eigenvalue of F (L - S)^-1, and its fission source is the only positive eigenvector.
The fixed-source equation has a non-negative solution only if k < 1, which is checked first.
"""

import logging
from collections.abc import Mapping

import numpy as np

from xsarchive_formats.errors import ConvergenceError, InputError
from xsarchive_runtime.iteration.arnoldi import iterate_ritz_pairs
from xsarchive_runtime.iteration.fixed_point import FixedSource, Iteration, StalledError
from xsarchive_runtime.iteration.state import RELATIVE_FLUX_FLOOR

_logger = logging.getLogger("xsarchive")

_MAX_NEGATIVE_FRACTION = 0.05  # diamond differencing yields smaller negative fractions than this
_MAX_RELATIVE_IMBALANCE = 1e-3
_SCREENING_TOLERANCE = 1e-4  # sufficient to distinguish most systems from critical


class SupercriticalError(InputError):
    """A fixed source is in a system that is not subcritical."""

    k = np.inf  # of the system, if it is known


def solve_eigenvalue(iteration: Iteration, tolerance: float, is_warm_start: bool) -> float:
    """Converge to the fundamental mode.

    Anderson acceleration is fast, but can converge to any eigenvector, or to one of several loosely
    coupled cores. A source that is positive and converged in every fissile cell is the fundamental mode.
    Otherwise Arnoldi's method restarts from a source in all fissile cells.

    Parameters
    ----------
    iteration : Iteration
        The iteration; its flux is the initial guess, and is overwritten.
    tolerance : float
        Relative tolerance on k and on the sources.
    is_warm_start : bool
        Whether the current flux is an approximate solution, as opposed to a flat initial guess.

    Returns
    -------
    float
        The largest eigenvalue k.

    Raises
    ------
    ConvergenceError
        If the tolerance is not reached, or the fission source is not positive.
    """
    k = _solve_with_anderson(iteration, tolerance, is_warm_start)
    if k is None:
        _logger.info(
            "fundamental mode not confirmed after %d iterations; using Arnoldi's method", iteration.pass_count
        )
        k = _solve_with_arnoldi(iteration, tolerance)
        _check_positive(
            iteration.sum_by_element(iteration.compute_production()) * np.sign(k), "fission source"
        )
    return k


def _solve_with_anderson(iteration: Iteration, tolerance: float, is_warm_start: bool) -> float | None:
    """Return k if the converged mode is provably the fundamental one, else None."""
    max_stalled_iterations = iteration.policy.max_stalled_iterations
    try:
        k = iteration.iterate_to_tolerance(
            tolerance, is_warm_start=is_warm_start, max_stalled_iterations=max_stalled_iterations
        )
    except StalledError:
        return None
    density = iteration.sum_by_element(iteration.compute_production()) / iteration.sum_by_element(
        iteration.volumes
    )
    return k if k > 0 and density.min() > 1e3 * RELATIVE_FLUX_FLOOR * density.max() else None


def _solve_with_arnoldi(iteration: Iteration, tolerance: float) -> float:
    fission = iteration.fission
    # Volume weighting makes the operator nearly symmetric.
    weights = np.sqrt(iteration.volumes + (iteration.volumes == 0))[:, None]

    def solve_generation(weighted: np.ndarray) -> np.ndarray:
        source = weighted.reshape(fission.emission.shape) / weights
        iteration.iterate_to_tolerance(tolerance / 100, FixedSource(source, includes_fission=False))
        fission.compute_emission(iteration.flux, update_operator=False)
        return (fission.emission * weights).ravel()

    iteration.flux.fill(0)
    iteration.flux[0] = 1
    for _ in range(iteration.policy.initial_generation_count):
        iteration.group_pass.scatter.update(iteration.flux)
        fission.compute_emission(iteration.flux)
        start = solve_generation((fission.emission * weights).ravel())
    k, vector, residual = next(
        pair for pair in iterate_ritz_pairs(solve_generation, start) if pair[2] <= tolerance / 10
    )
    source = vector.reshape(fission.emission.shape)
    source /= ((source / weights).sum(axis=1) * iteration.volumes).sum()
    # Arnoldi's method leaves noise of either sign where the source is small. Anderson acceleration from
    # its result converges those cells too, unless they belong to other cores of nearly equal reactivity.
    size = np.abs(source).sum(axis=1, keepdims=True)
    source[:] = np.where(size < tolerance * size.max(), np.abs(source), source)
    solve_generation(vector)
    refined_k = _solve_with_anderson(iteration, tolerance, is_warm_start=True)
    if refined_k is not None:
        return refined_k
    solve_generation(vector)
    iteration.residual = residual
    max_decrease = iteration.policy.max_k_decrease
    if max_decrease is None:
        return k
    refined_k = iteration.iterate_to_tolerance(
        tolerance, is_warm_start=True
    )  # updates the nonlinear operators with the flux
    if refined_k < k * (1 - max_decrease):
        raise ConvergenceError(
            f"the iteration left the fundamental mode: k decreased from {k:.6f} to {refined_k:.6f}"
        )
    return refined_k


def solve_fixed_source(
    iteration: Iteration, fixed_source: FixedSource, tolerance: float, is_warm_start: bool
) -> float:
    """Converge to the flux of a fixed source.

    Parameters
    ----------
    iteration : Iteration
        The iteration; its flux is the initial guess, and is overwritten.
    fixed_source : FixedSource
        The external source.
    tolerance : float
        Relative tolerance on k and on the sources.
    is_warm_start : bool
        Whether the current flux is an approximate solution, as opposed to a flat initial guess.

    Returns
    -------
    float
        k of the system without its source; 0 without fission.

    Raises
    ------
    InputError
        If the system is not subcritical.
    ConvergenceError
        If the tolerance is not reached, or the flux is not positive.
    """
    k = 0.0
    if iteration.fission.is_fissile.any():
        _logger.info("checking that the system is subcritical")
        start = iteration.flux.copy()
        k = _estimate_k(iteration, tolerance)
        if k >= 1 - 10 * tolerance:
            error = SupercriticalError(
                f"the system is not subcritical (k = {k:.4f}), so a fixed source has no steady flux"
            )
            error.k = k
            raise error
        iteration.flux[:] = start
    iteration.iterate_to_tolerance(tolerance, fixed_source, is_warm_start)
    _check_positive(iteration.flux[0].sum(axis=1), "flux")
    return k


def check_balance(balance: Mapping[str, float], external_source: float, tolerance: float) -> None:
    """Check the neutron balance of a fixed-source solution.

    A direct solver returns a finite flux even for a singular system, in which neutrons are never lost.
    That flux violates the balance.

    Parameters
    ----------
    balance : Mapping[str, float]
        `Result.balance`, in neutrons/s.
    external_source : float
        Integral of the sources and inflows, in neutrons/s.
    tolerance : float
        Relative tolerance on k and on the sources.

    Raises
    ------
    ConvergenceError
        If the relative imbalance exceeds the larger of 1e-3 and 100 times `tolerance`.
    """
    if not abs(balance["imbalance"]) <= max(_MAX_RELATIVE_IMBALANCE, 100 * tolerance) * (
        external_source + balance["fission"]
    ):
        raise ConvergenceError(
            "there is no steady flux: some source neutrons can neither leak nor be absorbed"
        )


def _estimate_k(iteration: Iteration, tolerance: float) -> float:
    try:
        k = solve_eigenvalue(iteration, _SCREENING_TOLERANCE, False)
    except InputError:  # fission neutrons cause no further fission
        return 0.0
    return k if abs(k - 1) > 100 * _SCREENING_TOLERANCE else solve_eigenvalue(iteration, tolerance, True)


def _check_positive(values: np.ndarray, quantity: str) -> None:
    negative_sum, absolute_sum = -values[values < 0].sum(), np.abs(values).sum()
    if not negative_sum <= _MAX_NEGATIVE_FRACTION * absolute_sum:
        raise ConvergenceError(
            f"the {quantity} has a negative fraction of {negative_sum / absolute_sum:.1%}, above the "
            f"limit of {_MAX_NEGATIVE_FRACTION:.0%}: check that the scattering ratio is below 1 and, "
            "with diamond difference, refine the cells, which may be too many mean free paths thick"
        )
