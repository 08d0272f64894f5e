"""Transform coding, to a relative tolerance, of values that are linear in the weights of their states.

Value e of state j is x[j, e] = sum_k W[j, k] B[k, e]. Values are clustered so that within a cluster
|x[j, e]| is near s[j] m[e]. The relative errors of x are then the absolute errors of x / (s m), which a
Karhunen-Loeve transform within the span of W / s and a uniform quantiser code well. Most clusters need
few terms: only some nuclides scatter into their elements, and few of those depend on temperature.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.shared.basis import Cluster, ValueTable, compute_step

_MIN_SPLIT_SIZE = 8
_MIN_SPLIT_BITS, _FORCED_SPLIT_BITS = 4_000, 100_000
_MAX_DEPTH = 30
_SAMPLE_RUN_COUNT, _SAMPLE_RUN_LENGTH = 6, 12  # the values from which the size of a cluster is estimated
_ZERO_LOG = -20.0  # the feature of a zero, relative to the logarithm of its value's scale
_MAX_INTEGER = 2.0**35  # third differences stay below the limit of a stream
_MAX_STEP_INDEX = 54
_EXACT_BITS = 36.0
_CLUSTER_BITS = 100.0
_RUN_BITS = 7.0


def find_step_index(max_step: float) -> int:
    """Return the index of the largest step that does not exceed `max_step`; see `compute_step`."""
    return int(np.ceil(-2 * np.log2(max_step)))


def is_mostly_nonzero(isotropic: np.ndarray) -> np.ndarray:
    """Test, along axis 0 of the P0 values of a cluster, whether a state uses its prediction."""
    return 2 * np.count_nonzero(isotropic, axis=0) > len(isotropic)


def fit_table(
    values: np.ndarray, weights: np.ndarray, tolerances: np.ndarray, coordinates: np.ndarray
) -> ValueTable:
    """Cluster and quantise `values`.

    Parameters
    ----------
    values : ndarray, shape (value, l, state)
    weights : ndarray, shape (state, weight)
    tolerances : ndarray, shape (value,)
        Relative to the larger of a value and its P0. There must be few distinct tolerances.
    coordinates : ndarray, shape (key, value)
        Keys at whose median a cluster may also be split.
    """
    is_nonzero = values[:, 0] != 0
    logs = np.log(abs(values[:, 0]), out=np.zeros(is_nonzero.shape), where=is_nonzero)
    logs -= (logs.sum(axis=1) / np.maximum(is_nonzero.sum(axis=1), 1))[:, None]
    features = np.where(is_nonzero, logs, _ZERO_LOG).astype(np.float32)

    def estimate_bits(indices: np.ndarray, step_index: int, stride: int = 0) -> _Estimate:
        projection = _Projection(values[_sample_runs(indices)], weights, tolerances[indices[0]])
        bits = projection.search_step(step_index, stride, len(indices))
        return bits._replace(total=bits.total + _RUN_BITS * (1 + np.count_nonzero(np.diff(indices) > 1)))

    def split_cluster(indices: np.ndarray, bits: _Estimate, depth: int) -> tuple[float, list[np.ndarray]]:
        if depth == _MAX_DEPTH or len(indices) < _MIN_SPLIT_SIZE or bits.total < _MIN_SPLIT_BITS:
            return bits.total, [indices]
        masks = [
            _bisect_features(features, indices),
            *(key <= np.median(key) for key in coordinates[:, indices]),
        ]
        candidates = [
            [(half, estimate_bits(half, bits.step_index)) for half in (indices[mask], indices[~mask])]
            for mask in masks
            if not mask.all()
        ]
        if not candidates:
            return bits.total, [indices]
        halves = min(candidates, key=lambda halves: sum(b.total for _, b in halves))
        halves = [(half, estimate_bits(half, bits.step_index, 2)) for half, _ in halves]
        # A split that gains nothing may lead to one that does.
        is_promising = bits.total > _FORCED_SPLIT_BITS or bits.residuals > 0.3 * bits.total
        if sum(b.total for _, b in halves) > bits.total and not is_promising:
            return bits.total, [indices]
        (first_bits, first), (second_bits, second) = (split_cluster(*half, depth + 1) for half in halves)
        if first_bits + second_bits < bits.total:
            return first_bits + second_bits, first + second
        return bits.total, [indices]

    def iterate_clusters() -> Iterator[Cluster]:
        for tolerance in np.unique(tolerances):
            members, initial_index = np.flatnonzero(tolerances == tolerance), find_step_index(tolerance / 2)
            for indices in split_cluster(members, estimate_bits(members, initial_index, 2), 0)[1]:
                projection = _Projection(values[indices], weights, tolerance)
                step_index = estimate_bits(indices, initial_index, 2).step_index
                step_index = projection.search_step(step_index, 1, len(indices)).step_index
                yield projection.quantise_cluster(indices, step_index)

    step_index = find_step_index(2 * tolerances.min(initial=1))
    return ValueTable(len(values), values.shape[1], weights.shape[1], step_index, list(iterate_clusters()))


def _sample_runs(indices: np.ndarray) -> np.ndarray:
    if len(indices) <= _SAMPLE_RUN_COUNT * _SAMPLE_RUN_LENGTH:
        return indices
    # The estimate grows with the logarithm of the size, since a large cluster has more kinds of value.
    run_count = _SAMPLE_RUN_COUNT * max(1, int(np.log2(len(indices) / 200)))
    starts = np.linspace(0, len(indices) - _SAMPLE_RUN_LENGTH, run_count).astype(int)
    return indices[(starts[:, None] + np.arange(_SAMPLE_RUN_LENGTH)).ravel()]


def _bisect_features(features: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Split `features[indices]` at the two-means threshold of their first principal component."""
    centred = features[indices]
    centred -= centred.mean(axis=0)
    squared_norms = np.einsum("ij,ij->i", centred, centred)
    if squared_norms.max() < 1e-8:
        return np.ones(len(indices), bool)
    direction = centred[squared_norms.argmax()]
    for _ in range(4):
        direction = (centred @ direction) @ centred
        direction /= np.linalg.norm(direction)
    scores = (centred @ direction).astype(np.float64)
    ordered, counts = np.sort(scores), np.arange(1, len(scores))
    gains = np.cumsum(ordered - ordered.mean())[:-1] ** 2 / (counts * counts[::-1])
    return scores <= ordered[gains.argmax()]


class _Estimate(NamedTuple):
    """The estimated size of a cluster in bits."""

    total: float
    residuals: float  # the part of `total` that the states store
    step_index: int


class _Projection:
    """The Karhunen-Loeve transform of `values`, shape (value, l, state), within the span of `weights`."""

    def __init__(self, values: np.ndarray, weights: np.ndarray, tolerance: float) -> None:
        is_used = is_mostly_nonzero(values[:, 0])
        self._unused_bits = (_EXACT_BITS + 10) * np.count_nonzero(values[..., ~is_used])
        if not is_used.any():
            values, is_used = np.ones(values.shape), ~is_used
        values, weights = values[..., is_used], weights[is_used]
        is_nonzero = values[:, 0] != 0
        logs = np.log(abs(values[:, 0]), out=np.zeros(is_nonzero.shape), where=is_nonzero)
        value_logs = logs.sum(axis=1) / np.maximum(is_nonzero.sum(axis=1), 1)
        state_scales = np.exp((logs - value_logs[:, None] * is_nonzero).sum(axis=0) / is_nonzero.sum(axis=0))
        scaled = values / (np.exp(value_logs)[:, None, None] * state_scales)
        scaled_weights, norm = weights / state_scales[:, None], np.sqrt(len(weights))
        left, singular, right = np.linalg.svd(scaled_weights, full_matrices=False)
        is_kept = singular > 1e-13 * singular[0]
        left, inverse = left[:, is_kept], right[is_kept] / singular[is_kept, None]
        coordinates = scaled.clip(-1e6, 1e6) @ (left / norm)

        # The first term is the cluster's mean shape. Its P0 coefficient is 1 or -1 by the choice of scales.
        first = np.where(scaled[:, 0].sum(axis=1) < 0, -1, 1) @ coordinates[:, 0].clip(-2, 2) + 1e-100
        first /= np.linalg.norm(first)
        scales = np.maximum(abs(coordinates[:, 0] @ first), 0.05)
        coordinates /= scales[:, None, None]
        flat = coordinates.reshape(-1, len(first))
        complement = np.linalg.qr(first[:, None], mode="complete")[0][:, 1:]
        rotation = np.linalg.svd(np.linalg.qr(flat @ complement, mode="r"), full_matrices=False)[2]
        directions = np.vstack([first, rotation @ complement.T])

        self._log_scales = value_logs + np.log(scales)
        self._targets = scaled / scales[:, None, None]
        magnitudes = np.maximum(abs(self._targets), abs(self._targets[:, :1]))
        self._inverse_bounds = 1 / np.maximum(magnitudes * tolerance, 1e-100)
        self._coefficients = coordinates @ directions.T  # [value, l, term]
        self._peaks = abs(self._coefficients).max(axis=(0, 1))
        self._shapes = directions @ left.T * norm  # [term, state]
        self._transform = directions @ inverse * norm  # [term, weight]
        # Rounding the transform to this unit changes a value by a small part of a step.
        self._transform_unit = 0.5 / np.linalg.norm(scaled_weights, axis=1).max()

    def _quantise_coefficients(self, step: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the mask of the terms in use, the levels, and each coefficient's factor and code."""
        is_kept = np.append(True, self._peaks[1:] > 0.6 * step)
        # The levels are chosen so that the first coefficient rounds to a constant.
        levels = np.rint((self._log_scales - np.log(step * round(1 / step))) / step)
        factors = np.exp(self._log_scales - step * levels)[:, None, None] / step
        codes = np.rint(self._coefficients[..., is_kept] * factors).clip(-_MAX_INTEGER, _MAX_INTEGER)
        return is_kept, levels, factors, codes

    def search_step(self, step_index: int, stride: int, value_count: int) -> _Estimate:
        """Find the best step index for `value_count` values like these, in strides from `step_index`.

        A `stride` of 0 keeps `step_index`.
        """
        best = self.estimate_bits(step_index, value_count)
        for direction in (stride, -stride) if stride else ():
            initial = best
            while 0 <= (step_index := best.step_index + direction) <= _MAX_STEP_INDEX:
                trial = self.estimate_bits(step_index, value_count)
                if not trial.total < best.total:
                    break
                best = trial
            if best is not initial:
                break
        return best

    def estimate_bits(self, step_index: int, value_count: int) -> _Estimate:
        """Estimate the size of `value_count` values like these."""
        step = float(compute_step(step_index))
        is_kept, levels, factors, codes = self._quantise_coefficients(step)
        errors = (codes / factors) @ self._shapes[is_kept]
        errors -= self._targets
        excess = np.abs(errors, out=errors)
        excess *= self._inverse_bounds
        excess = excess[excess > 1]
        position_bits = np.log2(errors.size / (1 + len(excess)) + 1) + 3
        residual_bits = np.minimum(np.log2(excess), _EXACT_BITS).sum() + position_bits * len(excess)
        series = np.column_stack([levels, codes.reshape(len(codes), -1)])
        code_bits = sum(
            np.minimum.reduce(
                [
                    np.log2(1 + 3 * abs(np.diff(series, order, axis=0))).mean(axis=0)
                    for order in range(min(3, len(series)))
                ]
            )
        )
        units = self._transform_unit * step / np.maximum(self._peaks[is_kept], step)
        transform_bits = np.log2(2 + 3 * abs(self._transform[is_kept]) / units[:, None]).sum()
        residual_bits = (residual_bits + self._unused_bits) * value_count / len(codes)
        start_bits = np.log2(2 + abs(series[0])).sum()
        total = code_bits * value_count + residual_bits + transform_bits + start_bits + _CLUSTER_BITS
        return _Estimate(float(total), float(residual_bits), step_index)

    def quantise_cluster(self, indices: np.ndarray, step_index: int) -> Cluster:
        """Return the cluster of the table's values `indices`, which this projection holds."""
        step = float(compute_step(step_index))
        is_kept, levels, _, codes = self._quantise_coefficients(step)
        transform = self._transform[is_kept] * step
        units = np.maximum(
            self._transform_unit * step**2 / np.maximum(self._peaks[is_kept], step),
            abs(transform).max(axis=1) / (8 * _MAX_INTEGER),
        )
        exponents = np.floor(np.log2(units))
        return Cluster(
            indices,
            step_index,
            np.rint(transform / np.exp2(exponents)[:, None]).astype(np.int64),
            exponents.astype(np.int64),
            levels.astype(np.int64),
            codes.transpose(2, 1, 0).astype(np.int64),
        )
