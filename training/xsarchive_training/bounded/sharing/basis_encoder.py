"""Fitting a basis to related states, and encoding each state as weights and residuals."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from xsarchive_formats.codecs.bounded.model import NO_ELEMENTS, SparseCodes
from xsarchive_formats.codecs.bounded.stream import decode_float_bits, encode_float_bits
from xsarchive_formats.codecs.shared.basis import (
    Basis,
    SharedMatrix,
    StateResiduals,
    TableResiduals,
    ValueTable,
    compute_step,
)
from xsarchive_formats.codecs.shared.layout import (
    Layout,
    count_values,
    get_matrices,
    get_vectors,
    split_values,
)
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.matrix_errors import measure_errors
from xsarchive_formats.data.source import EntryOperators
from xsarchive_training.bounded.sharing.blocks import ValueSelector, find_structure
from xsarchive_training.bounded.sharing.clusters import fit_table, is_mostly_nonzero

_VECTOR_TOLERANCE = 2.0**-24
# Another machine's rounding of the prediction must not take an element out of the tolerance.
_SAFETY_FACTOR = 0.999
_MAX_PROBE_COUNT, _MIN_PROBE_COUNT = 24, 3
_MAX_HELD_VALUES = 40_000_000  # float64 values of the probes, and then of the states that are fitted
_MAX_CODE = 2.0**30
_ADDITION_PASS_COUNT = 4

StateReader = Callable[[], CrossSections]


class BasisEncoder:
    """A basis fitted to some states.

    Parameters
    ----------
    readers : sequence of callable
        Each returns one state. The first ones should differ as much as possible.
    weights : ndarray, shape (state, weight)
        Of those states. The last weight is 1, and only vectors use it.
    layout : Layout
        The union of the states' vectors.
    patterns : mapping of str to ndarray of bool, shape (from, to)
        The union of the states' non-zero elements, by matrix name.
    tolerance : float
        The relative tolerance to aim at.
    """

    def __init__(
        self,
        readers: Sequence[StateReader],
        weights: np.ndarray,
        layout: Layout,
        patterns: Mapping[str, np.ndarray],
        tolerance: float,
    ) -> None:
        group_count = len(patterns["scatter"])
        layout = layout | dict.fromkeys(["diagonal", *(f"row_sums/{n}" for n in patterns)], (group_count,))
        moment_counts = {"scatter": len(readers[0]().scatter), "fission": 1}
        probe_count = _MAX_HELD_VALUES // (2 * (moment_counts["scatter"] + 1) * group_count**2)
        probes = [
            get_matrices(read())
            for read in readers[: np.clip(probe_count, _MIN_PROBE_COUNT, _MAX_PROBE_COUNT)]
        ]
        structures, self._selectors = {}, dict[str, ValueSelector]()
        for name, pattern in patterns.items():
            stacked = np.stack([probe.pop(name, np.zeros((1, *pattern.shape))) for probe in probes])
            structures[name], self._selectors[name] = find_structure(
                stacked, pattern, tolerance, name == "scatter"
            )
            del stacked

        sizes = {name: (structure.size, moment_counts[name]) for name, structure in structures.items()}
        readers = readers[: max(_MAX_HELD_VALUES // sum(1 + a * b for a, b in sizes.values()), len(probes))]
        weights = weights[: len(readers)]
        vectors = np.zeros((count_values(layout), 1, len(readers)))
        values = {name: np.zeros((*size, len(readers))) for name, size in sizes.items()}
        for index, read in enumerate(readers):
            vectors[:, 0, index] = _flatten_vectors(state := read(), layout)
            for name, moments in get_matrices(state).items():
                values[name][..., index] = self._selectors[name].gather_values(moments).T
        self._vector_tolerances = np.full(len(vectors), _VECTOR_TOLERANCE)
        matrices = {}
        for name, selector in self._selectors.items():
            sources, sinks = np.divmod(selector.positions, group_count)
            coordinates = np.stack([sources, abs(sinks - sources)])
            table = fit_table(values.pop(name), weights[:, :-1], selector.tolerances, coordinates)
            matrices[name] = SharedMatrix(structures[name], table)
        # A constant that the other weights nearly span would only make the transforms ill-conditioned.
        fitted = weights[:, :-1] @ np.linalg.lstsq(weights[:, :-1], weights[:, -1])[0]
        vector_weights = weights[:, :-1] if abs(fitted - 1).max() < 1e-6 else weights
        indices = np.arange(len(vectors))
        coordinates = np.stack([indices, indices % group_count])
        self.basis = Basis(
            layout, fit_table(vectors, vector_weights, self._vector_tolerances, coordinates), matrices
        )

    def encode_state(
        self, state: CrossSections, weights: np.ndarray, tolerance: float
    ) -> tuple[StateResiduals, EntryOperators] | None:
        """Return the residuals of `state` and their decoded form, or None if they exceed `tolerance`.

        Parameters
        ----------
        state : CrossSections
        weights : ndarray, shape (weight,)
        tolerance : float
            The relative bound of the guarantee.
        """
        basis, matrices, vectors = self.basis, get_matrices(state), get_vectors(state)
        flat_vectors = _flatten_vectors(state, basis.layout)[None]
        residuals = StateResiduals(
            True,
            np.array([name in vectors for name in basis.layout]),
            _compute_residuals(basis.vectors, weights, flat_vectors, self._vector_tolerances),
            {},
        )
        for name, moments in matrices.items():
            selector, table = self._selectors[name], basis.matrices[name].table
            values = selector.gather_values(moments)
            residuals.matrices[name] = (
                _compute_residuals(table, weights, values, selector.tolerances),
                NO_ELEMENTS,
            )
        magnitudes = [abs(moments[moments != 0]) for moments in matrices.values()]
        is_in_range = all(m.min(initial=1) > 1e-30 and m.max(initial=1) < 1e30 for m in magnitudes)
        for is_float32 in (True, False) if is_in_range else (False,):
            trial = residuals._replace(is_float32=is_float32, matrices=dict(residuals.matrices))
            if operators := self._add_elements(matrices, weights, trial, tolerance * _SAFETY_FACTOR):
                return trial, operators
        return None

    def _add_elements(
        self,
        matrices: Mapping[str, np.ndarray],
        weights: np.ndarray,
        residuals: StateResiduals,
        tolerance: float,
    ) -> EntryOperators | None:
        """Extend the additions of `residuals` until the decoded `matrices` meet the guarantee."""
        for _ in range(_ADDITION_PASS_COUNT):
            operators = self.basis.expand_state(weights, residuals, len(matrices["scatter"]))
            decoded = {
                "scatter": operators.scatter,
                "fission": [operators.fission] if operators.fission else [],
            }
            is_changed = False
            for name, moments in matrices.items():
                dense = np.stack([matrix.to_dense() for matrix in decoded[name]])
                if measure_errors(moments, dense, name == "scatter").is_within(tolerance):
                    continue
                errors, bounds = moments - dense, tolerance * np.maximum(abs(moments), abs(moments[0]))
                additions = np.where(abs(errors) > 0.95 * bounds, errors, 0).ravel()
                if not additions.any():
                    return None
                table_residuals, (positions, codes) = residuals.matrices[name]
                additions[positions] += decode_float_bits(codes)
                (positions,) = additions.nonzero()
                residuals.matrices[name] = (
                    table_residuals,
                    SparseCodes(positions, encode_float_bits(additions[positions])),
                )
                is_changed = True
            if not is_changed:
                return operators
        return None


def _flatten_vectors(state: CrossSections, layout: Layout) -> np.ndarray:
    """Return the values of the vector table, with zeros for the vectors that `state` lacks."""
    flat = np.zeros(count_values(layout))
    views, vectors = split_values(layout, flat), get_vectors(state)
    vectors["diagonal"] = state.scatter[0].diagonal()
    for name, moments in get_matrices(state).items():
        is_summed = ~np.eye(len(state.total), dtype=bool) if name == "scatter" else True
        vectors[f"row_sums/{name}"] = moments[0].sum(axis=1, where=is_summed)
    for name, vector in vectors.items():
        views[name][...] = vector
    return flat


def _compute_residuals(
    table: ValueTable, weights: np.ndarray, targets: np.ndarray, tolerances: np.ndarray
) -> TableResiduals:
    """Return the residuals that bring the prediction within `tolerances` of `targets`, shape (l, value)."""
    zero_clusters = np.flatnonzero([not is_mostly_nonzero(targets[0, c.indices]) for c in table.clusters])
    values, step = table.predict_values(weights, zero_clusters, len(targets)), compute_step(table.step_index)
    parts = []
    for moment, target in enumerate(targets):
        predicted = values[moment] * (values[0] != 0)
        is_valid = abs(predicted - target) <= tolerances * np.maximum(abs(target), abs(targets[0]))
        (indices,) = (~is_valid).nonzero()
        target, predicted = target[indices], predicted[indices]
        codes = np.rint(
            (np.log(target / predicted) if moment == 0 else (target - predicted) / abs(values[0, indices]))
            / step
        )
        is_exact = ~(abs(codes) < _MAX_CODE)
        positions = moment * table.size + indices
        corrections = SparseCodes(positions[~is_exact], codes[~is_exact].astype(np.int64))
        exact = SparseCodes(positions[is_exact], encode_float_bits(target[is_exact]))
        table.correct_moment(values, moment, TableResiduals(zero_clusters, corrections, exact))
        parts.append((*corrections, *exact))
    merged = [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
    return TableResiduals(zero_clusters, SparseCodes(*merged[:2]), SparseCodes(*merged[2:]))
