"""Differences between two results of the same problem."""

from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.matrix_errors import compute_relative_error
from xsarchive_runtime.results.result import Result

_FLUX_FLOOR = 1e-8  # of a region's peak: smaller group fluxes are not compared


class ResultDifferences(NamedTuple):
    """The difference of k in pcm, and the maximum relative differences of region fluxes and cell rates."""

    k_pcm: float | None
    group_flux: float
    scatter_rate: float
    fission_production: float


def compare_results(result: Result, reference: Result, rate_floor: float = 0.0) -> ResultDifferences:
    """Compare a result with a reference on the same mesh.

    Parameters
    ----------
    result : Result
        The result to assess.
    reference : Result
        The reference result.
    rate_floor : float
        Lower bound of the denominator of a rate's relative error, as a fraction of the maximum rate.

    Returns
    -------
    ResultDifferences
        Differences, in the sense `result` minus `reference` for k.
    """

    def compute_rate_error(actual: np.ndarray, expected: np.ndarray) -> float:
        return compute_relative_error(
            actual - expected, np.maximum(abs(expected), rate_floor * abs(expected).max())
        )

    flux = reference.region_flux
    compared = flux > _FLUX_FLOOR * flux.max(axis=1, keepdims=True)
    return ResultDifferences(
        None if result.k is None or reference.k is None else 1e5 * (result.k - reference.k),
        compute_relative_error((result.region_flux - flux)[compared], flux[compared]),
        compute_rate_error(result.scatter_rate, reference.scatter_rate),
        compute_rate_error(result.fission_production, reference.fission_production),
    )
