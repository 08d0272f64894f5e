"""Linear prediction of the quantised levels of sparse elements.

An element e of family f, with difference d[e] from its base neighbour and features x[e], is stored as

    residual[e] = d[e] - round(w[p(f)] . x[e] / 2^WEIGHT_BITS).

The integer weights w and the predictor p(f) of each family minimise sum_e log2(0.6 + abs(residual[e])), by
alternating reweighted least squares with reassignment of the families.
"""

from collections.abc import Sequence

import numpy as np

from xsarchive_formats.codecs.bounded.prediction import MAX_PREDICTORS, WEIGHT_BITS, Stencil
from xsarchive_formats.codecs.bounded.stream import StreamWriter
from xsarchive_formats.support.ragged import gather_or_zero

_ITERATION_COUNT = 12
_MAX_SAMPLE_COUNT = 120_000
_WEIGHT_COST = 7  # bits
_MAX_WEIGHT = 16


def write_levels(
    writer: StreamWriter,
    stencil: Stencil,
    levels: np.ndarray,
    related: Sequence[np.ndarray],
    previous_residuals: np.ndarray | None,
) -> np.ndarray:
    """Write predictors and residuals: the inverse of `Stencil.read_levels`.

    Parameters
    ----------
    writer : StreamWriter
        Destination stream.
    stencil : Stencil
        Neighbours and family of each element.
    levels : ndarray
        Integer levels [element], in the stencil's order.
    related : Sequence[ndarray]
        Levels [element] of related moments and states.
    previous_residuals : ndarray | None
        Residuals [element] that determine the output order, if any.

    Returns
    -------
    ndarray
        Integer residuals [element].
    """
    features = np.concatenate([stencil.compute_features(levels), stencil.compute_related_features(related)])
    differences = levels - gather_or_zero(levels, stencil.base)
    weights, choices = _fit_predictors(features, differences, stencil.family, stencil.family_count)
    predictor = choices[stencil.family]
    predicted = np.einsum("fe,fe->e", features, weights.T[:, predictor]) + (1 << WEIGHT_BITS - 1)
    residuals = differences - (predicted >> WEIGHT_BITS)
    writer.write_naturals([len(weights) - 1])
    writer.write_integers(weights.T)
    writer.write_naturals(choices)
    writer.write_integers(residuals[stencil.compute_residual_order(predictor, previous_residuals)])
    return residuals


def _fit_predictors(
    features: np.ndarray, differences: np.ndarray, family: np.ndarray, family_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return integer weights [predictor, feature] and each family's predictor, by clustering on bit cost."""
    if len(differences) < 8 * len(features):
        return np.zeros((1, len(features)), np.int64), np.zeros(family_count, np.int64)
    inputs, targets = features.T.astype(np.float64), differences.astype(np.float64)

    def compute_costs(weights: np.ndarray, subset: slice) -> np.ndarray:
        errors = (weights @ inputs[subset].T - targets[subset]).astype(np.float32)
        return np.array(
            [np.bincount(family[subset], row, family_count) for row in np.log2(0.6 + abs(errors))]
        )

    subset = slice(None, None, 1 + len(differences) // _MAX_SAMPLE_COUNT)
    x, y, sample_family = np.ascontiguousarray(inputs[subset]), targets[subset], family[subset]
    predictor_count = int(np.clip(np.sqrt(len(differences)) / 4, 1, MAX_PREDICTORS))
    # Families are ordered by neighbourhood type and then by position, so adjacent ones start in one cluster.
    choices = np.arange(family_count) * predictor_count // family_count
    errors = np.abs(y) / 4 + np.median(np.abs(x), axis=1) / 4
    for iteration in range(_ITERATION_COUNT):
        weights = np.zeros((predictor_count, len(features)))
        for index in range(predictor_count):
            (members,) = (choices[sample_family] == index).nonzero()
            weights[index] = fit_robust_weights(x[members], y[members], errors[members])
        cost_table = compute_costs(weights, subset)
        if iteration >= 2:
            retained = _prune_predictors(cost_table * subset.step, _WEIGHT_COST * len(features))
            weights, cost_table, predictor_count = weights[retained], cost_table[retained], len(retained)
        choices = cost_table.argmin(axis=0)
        errors = abs(np.einsum("ef,ef->e", x, weights[choices[sample_family]]) - y)
    if subset.step > 1:
        choices = compute_costs(weights, slice(None)).argmin(axis=0)
    usage_order = np.argsort(-np.bincount(choices, minlength=predictor_count), kind="stable")
    return np.rint(weights[usage_order] * (1 << WEIGHT_BITS)).astype(np.int64), np.argsort(usage_order)[
        choices
    ]


def fit_robust_weights(x: np.ndarray, y: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Reduce the sum of the logarithms of the errors by iteratively reweighted least squares."""
    for _ in range(2):
        weighted = x.T / (1.5 + errors**2)
        normal = weighted @ x
        ridge = np.diag(1 + 1e-12 * normal.diagonal())
        weights = np.clip(np.linalg.solve(normal + ridge, weighted @ y), -_MAX_WEIGHT, _MAX_WEIGHT)
        errors = abs(x @ weights - y)
    return np.rint(weights * (1 << WEIGHT_BITS)) / (1 << WEIGHT_BITS)


def _prune_predictors(cost_table: np.ndarray, predictor_bits: float) -> list[int]:
    """Return the rows of `cost_table[predictor, family]` that save more than `predictor_bits`."""
    retained = list(range(len(cost_table)))
    while len(retained) > 1:
        best, second = np.sort(cost_table[retained], axis=0)[:2]
        savings = np.bincount(cost_table[retained].argmin(axis=0), second - best, len(retained))
        if savings.min() > predictor_bits:
            break
        del retained[savings.argmin()]
    return retained
