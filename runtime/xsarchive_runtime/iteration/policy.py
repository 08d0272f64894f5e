"""The iteration limits that depend on whether the scattering and fission operators are linear."""

from typing import NamedTuple


class IterationPolicy(NamedTuple):
    """Limits of the eigenvalue and fixed-source iterations.

    Attributes
    ----------
    allows_single_pass : bool
        Whether one pass is exact when no flux is lagged and there is no fission source.
    max_stalled_iterations : int
        Passes without progress after which Anderson acceleration is replaced by Arnoldi's method.
    initial_generation_count : int
        Power iterations before Arnoldi's method, each preceded by an update of the operators.
    max_k_decrease : float or None
        Largest relative decrease of k allowed when the operators are updated again after Arnoldi's
        method, which holds them fixed. None if that final iteration is not needed.
    """

    allows_single_pass: bool
    max_stalled_iterations: int
    initial_generation_count: int
    max_k_decrease: float | None


LINEAR_POLICY = IterationPolicy(
    allows_single_pass=True, max_stalled_iterations=30, initial_generation_count=1, max_k_decrease=None
)
# A nonlinear operator must be updated with a physical spectrum before it is held fixed. Between two such
# spectra it changes k by less than `max_k_decrease`.
NONLINEAR_POLICY = IterationPolicy(
    allows_single_pass=False, max_stalled_iterations=180, initial_generation_count=3, max_k_decrease=1e-4
)
