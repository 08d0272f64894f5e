"""Criticality search: the root x of f(x) = k(x) - target_k within a bracket.

The method is regula falsi with Anderson-Bjorck weighting. From a retained point a and the latest point b,
with f(a) f(b) < 0, the next point is

    x = (a f(b) - b f(a)) / (f(b) - f(a)).

If f(x) f(b) < 0, b becomes the retained point. Otherwise f(a) is scaled by max(1 - f(x) / f(b), 0.1), which
prevents stagnation at one end. No iterate leaves the bracket.
"""

from collections.abc import Callable
from dataclasses import dataclass

from xsarchive.studies.parameters import Parameter
from xsarchive_formats.errors import ConvergenceError

_MAX_SOLVES = 60


@dataclass(frozen=True)
class CriticalitySearch:
    """A search of `parameter` between `low` and `high` for k = `target_k`."""

    parameter: Parameter
    low: float
    high: float
    target_k: float
    tolerance: float  # absolute, on k

    def find_root(self, compute_k: Callable[[float], float]) -> float:
        """Return the parameter value at which k is within `tolerance` of `target_k`.

        Parameters
        ----------
        compute_k : callable
            Returns k for a parameter value.

        Returns
        -------
        float
            The root, which is also the last argument passed to `compute_k`.

        Raises
        ------
        ConvergenceError
            If `low` and `high` do not bracket the target, or k is discontinuous there.
        """
        endpoints = []
        for value in (self.low, self.high):
            endpoints.append((value, compute_k(value) - self.target_k))
            if abs(endpoints[-1][1]) <= self.tolerance:
                return value
        (retained, retained_residual), (latest, latest_residual) = endpoints
        if retained_residual * latest_residual > 0:
            raise ConvergenceError(
                f"k is {self.target_k + retained_residual:.5f} at {self.parameter.name} = {retained:g} and "
                f"{self.target_k + latest_residual:.5f} at {latest:g}, "
                f"so these do not bracket k = {self.target_k:g}"
            )
        for _ in range(_MAX_SOLVES):
            value = (retained * latest_residual - latest * retained_residual) / (
                latest_residual - retained_residual
            )
            residual = compute_k(value) - self.target_k
            if abs(residual) <= self.tolerance:
                return value
            if residual * latest_residual < 0:
                retained, retained_residual = latest, latest_residual
            else:
                retained_residual *= max(1 - residual / latest_residual, 0.1)
            latest, latest_residual = value, residual
        raise ConvergenceError(f"k jumps across {self.target_k:g} near {self.parameter.name} = {latest:g}")
