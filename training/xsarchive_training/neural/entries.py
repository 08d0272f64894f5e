"""Encoding of the learned entries of a neural archive, in the "normalised" codec.

Each row of a part is divided by its largest element and rounded to a logarithmic lattice. The reader restores
the row's sum from the vector stream, which has much finer steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from xsarchive_formats.archive.writer import EncodedEntry
from xsarchive_formats.codecs import bounded
from xsarchive_formats.codecs.bounded import STATES_PER_STREAM, get_stream_key
from xsarchive_formats.codecs.neural import normalised, rates
from xsarchive_formats.codecs.neural.normalised_errors import measure_normalised_errors
from xsarchive_formats.codecs.neural.vector_stream import SUM_NAMES, VECTORS_KEY
from xsarchive_formats.codecs.vectors import encode_vectors
from xsarchive_formats.container.sections import Section, StoredSection, store_in_memory
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.matrix_errors import FLOAT32_ROUNDING, MatrixErrors
from xsarchive_formats.data.source import EntryInfo, EntryOperators
from xsarchive_training.bounded.quantise import quantise_matrices
from xsarchive_training.bounded.serialise import serialise_stream
from xsarchive_training.neural.precision import EntryPrecision
from xsarchive_training.neural.split import compute_window_edges, split_matrices
from xsarchive_training.neural.tables import encode_tables
from xsarchive_training.neural.vector_encoder import VectorEncoder, round_step

_ABSORPTION_EXTRAS = ("absorption", "capture")
_PRODUCTION_EXTRAS = ("fission", "kappa_fission")
_EXTRA_STEP_FACTOR = 8  # for the extras that a solve does not use
_MAX_EXTRA_STEP = 0.02
_REMAINDER_DIVISIONS = 4  # self-shielding amplifies an error in the remainder of column 0
# Window shares and fission spectra vary little between rows, so their rounding errors do not average out.
_WINDOW_STEP_FACTOR = 0.4
_FISSION_RATE_STEP_FACTOR = 0.2
_MOMENT_STEP_FACTOR = 4  # for the higher moments of the learned part
_PEAK_ROW_FRACTION = 0.08
_MIN_PEAK_STEP_RATIO = 3
_MAX_STEP = 0.75
_MAX_BLOCK_STEP = 0.18
_MIN_ELEMENT = 1e-25  # of the largest in its row, so that products stay within float32
_MIN_BLOCK_ELEMENTS = 24  # for each group; a sparser matrix has no low-rank block worth the search
_MAX_BOUND = 0.999


def encode_entry(
    bands: Mapping[str, np.ndarray],
    exact_near: bool,
    precision: EntryPrecision,
    info: EntryInfo,
    states: Sequence[CrossSections],
) -> EncodedEntry:
    """Encode one entry at all its temperatures, and measure its error bounds by decoding it.

    Parameters
    ----------
    bands : Mapping[str, ndarray]
        Band edges [band + 1], as group indices, of each operator for which a network covers the entry.
    exact_near : bool
        Whether transfers near the diagonal are stored.
    precision : EntryPrecision
        Quantisation steps.
    info : EntryInfo
        Entry metadata.
    states : Sequence[CrossSections]
        Cross sections at each temperature.

    Returns
    -------
    EncodedEntry
        Arrays to store, and the bytes of each component after loading.
    """
    encoder = _EntryEncoder(info, states, precision)
    for operator in rates.OPERATORS[: 1 + info.fissile]:
        encoder.add_operator(operator, bands.get(operator), exact_near)
    encoder.add_vectors()
    decoded = encoder.decode_states()
    if info.sigma_zeros:
        arrays, encoder.meta["shielded_extras"] = encode_tables(states, decoded, precision)
        encoder.arrays |= arrays
        section = encoder.build_section()
        decoded = [
            replace(base, shielding=bounded.decode_table(section, info, index, base))
            for index, base in enumerate(decoded)
        ]
    errors = MatrixErrors.combine_worst(map(measure_normalised_errors, states, decoded))
    vector_bound = max(
        errors.row_sums, errors.totals, errors.shielded_vectors, np.expm1(encoder.max_step / 2)
    )
    return EncodedEntry(
        "normalised",
        encoder.arrays,
        _count_loaded_bytes(decoded, encoder.window_count),
        encoder.meta,
        (normalised.FEATURE,),
        min(float(vector_bound) + FLOAT32_ROUNDING, _MAX_BOUND),
        min(max(errors.moments + FLOAT32_ROUNDING, precision.nominal_error), _MAX_BOUND),
    )


class _EntryEncoder:
    """Accumulates the arrays of one entry."""

    def __init__(self, info: EntryInfo, states: Sequence[CrossSections], precision: EntryPrecision) -> None:
        self._info, self._states, self._precision = info, states, precision
        self._group_count = len(states[0].total)
        self._sums = dict.fromkeys(SUM_NAMES, np.zeros((len(states), self._group_count)))
        self.arrays: dict[str, np.ndarray] = {}
        self.meta: dict[str, object] = {"nominal_error": precision.nominal_error}
        self.window_count, self.max_step = 0, 0.0

    def add_operator(self, operator: str, bands: np.ndarray | None, exact_near: bool) -> None:
        """Add the streams of `operator`. If `bands` is None, all its elements are stored."""
        is_scatter, states, precision = operator == "scatter", self._states, self._precision
        steps = (
            precision.transfer_steps if is_scatter else np.full(self._group_count, precision.spectrum_step)
        )
        moments = np.array(
            [s.scatter if is_scatter else np.asarray(s.get_fission_matrix())[None] for s in states]
        )
        learned = (
            np.zeros(moments[:, 0].shape)
            if bands is None
            else split_matrices(states, operator, exact_near)[1]
        )
        near = np.where((moments[:, :1] > 0) & (learned[:, None] == 0), moments, 0)
        if is_scatter:
            self._sums["scatter/diagonal"] = near[:, 0].diagonal(axis1=1, axis2=2).copy()
            near *= 1 - np.eye(self._group_count)
        self._sums |= {f"{operator}/near": near[:, 0].sum(axis=2), f"scaling/{operator}": learned.sum(axis=2)}
        self._add_streams(f"{operator}/negative", np.where(moments[:, :1] > 0, 0, moments), steps)
        kept = near
        if is_scatter:
            budgets = precision.omitted_fractions * near[:, 0].sum(axis=2)
            kept = near * ~_find_smallest(near[:, 0], budgets)[:, None]
        # A trace entry needs fine steps only at its scattering resonances, whose rows have their own stream.
        is_peak = (steps < np.quantile(steps, _PEAK_ROW_FRACTION))[:, None]
        is_peak &= np.quantile(steps, _PEAK_ROW_FRACTION) > _MIN_PEAK_STEP_RATIO * steps.min()
        kept = _divide_by_largest(kept)
        self._add_streams(f"{operator}/near", kept * ~is_peak, steps, has_blocks=not is_scatter)
        self._add_streams(f"{operator}/peaks", kept * is_peak, steps)
        if bands is not None:
            self._add_rates(
                operator, learned, bands, steps * (1 if is_scatter else _FISSION_RATE_STEP_FACTOR)
            )
        if len(moments[0]) > 1:
            far = _divide_rows(np.where(learned[:, None] > 0, moments, 0), learned.sum(axis=2))
            is_omitted = _find_smallest(
                abs(far[:, 1:]).max(axis=1), np.broadcast_to(steps / 2, far.shape[::2])
            )
            self._add_streams(
                "scatter/far", far * ~is_omitted[:, None], _MOMENT_STEP_FACTOR * steps, has_blocks=True
            )

    def add_vectors(self) -> None:
        """Add the totals, extras and row sums, after the operators."""
        states, precision, group_count = self._states, self._precision, self._group_count
        names = [
            name
            for name, array in states[0].extras.items()
            if array.size
            and array.ndim in (1, 2)
            and array.shape[-1] == group_count
            and all(name in state.extras and state.extras[name].shape == array.shape for state in states)
        ]
        others = [replace(s, extras={k: v for k, v in s.extras.items() if k not in names}) for s in states]
        arrays, meta, _ = encode_vectors(others, rounded=True)
        self.arrays |= {key: array for key, array in arrays.items() if key != "total"}
        counts = {name: states[0].extras[name].shape[0] * (states[0].extras[name].ndim - 1) for name in names}
        self.meta |= meta | {"vector_extras": counts}
        steps = [self._get_extra_step(name) for name in names for _ in range(max(1, counts[name]))]
        steps += 3 * [precision.scatter_step] + 2 * [precision.production_step]
        rows = [
            np.vstack(
                [*(state.extras[name] for name in names), *(sums[index] for sums in self._sums.values())]
            )
            for index, state in enumerate(states)
        ]
        encoder = VectorEncoder(np.array(rows), np.array([round_step(step) for step in steps]))
        self.max_step = max(steps)

        row_sums = np.array([state.scatter.sum(axis=2) for state in states])
        positive_sums = np.sum([self._sums[name] for name in SUM_NAMES[:3]], axis=0)
        linear_values = _divide_rows(row_sums[..., None], positive_sums)[..., 0]
        unit = normalised.compute_remainder_unit(positive_sums)
        remainders = np.array([state.total for state in states]) - row_sums[:, 0]
        absorption = [s.extras["absorption"] for s in states] if counts.get("absorption") == 0 else 0.0
        linear_values[:, 0] = np.arcsinh(remainders / unit) - np.arcsinh(absorption / unit)
        linear_steps = [precision.absorption_step / _REMAINDER_DIVISIONS] + self._info.order * [
            precision.scatter_step
        ]
        linear = (linear_values, np.array([round_step(step) for step in linear_steps]))
        # The transfer errors are measured by decoding, which needs a stream.
        self.arrays[VECTORS_KEY] = encoder.serialise_vectors(*linear, np.ones(group_count))
        self.arrays[VECTORS_KEY] = encoder.serialise_vectors(*linear, self._measure_transfer_errors())

    def build_section(self) -> StoredSection:
        """Return the arrays added so far, as a reader finds them."""
        meta = self.meta | {"codec": "normalised", "order": self._info.order}
        return store_in_memory(Section("entry", self._info.name, self.arrays, meta))

    def decode_states(self, order: int | None = None) -> list[EntryOperators]:
        """Decode each state up to the Legendre order `order`; by default with all its moments."""
        section, info = self.build_section(), self._info
        return [
            normalised.decode_operators(
                section, info, self._group_count, state, info.order if order is None else order
            )
            for state in range(info.state_count)
        ]

    def _get_extra_step(self, name: str) -> float:
        if name in _ABSORPTION_EXTRAS:
            return self._precision.absorption_step
        if name in _PRODUCTION_EXTRAS:
            return self._precision.production_step
        step = self._precision.absorption_step
        return max(step, min(_EXTRA_STEP_FACTOR * step, _MAX_EXTRA_STEP))

    def _add_rates(self, operator: str, learned: np.ndarray, bands: np.ndarray, steps: np.ndarray) -> None:
        windows = compute_window_edges(bands, operator)
        into_bands, into_windows = (
            np.add.reduceat(learned, edges[:-1], axis=2) for edges in (bands, windows)
        )
        # The window with the largest rate in each band is omitted: it is the band rate minus the others.
        first_windows, window_totals = np.searchsorted(windows, bands), into_windows.sum(axis=(0, 1))
        implied = np.array(
            [first + window_totals[first:end].argmax() for first, end in pairwise(first_windows)]
        )
        window_shares = into_windows / np.repeat(
            np.where(into_bands > 0, into_bands, 1), np.diff(first_windows), 2
        )
        self.arrays |= {
            f"scaling/{operator}/edges": bands.astype(np.uint16),
            f"trust/{operator}/edges": windows.astype(np.uint16),
            f"trust/{operator}/implied": implied.astype(np.uint16),
        }
        self.window_count += len(windows) - 1
        for key, table, table_steps in (
            (f"scaling/{operator}", _divide_by_largest(into_bands[:, None]), steps),
            (
                f"trust/{operator}",
                np.delete(window_shares, implied, axis=2)[:, None],
                _WINDOW_STEP_FACTOR * steps,
            ),
        ):
            self._add_streams(
                key, np.pad(table, [(0, 0)] * 3 + [(0, self._group_count - table.shape[3])]), table_steps
            )

    def _add_streams(
        self, key: str, matrices: np.ndarray, steps: np.ndarray, has_blocks: bool = False
    ) -> None:
        """Add the nonzero streams of `matrices[state, l, from, to]`, at the least `steps[from]` in use."""
        isotropic = matrices[:, :1]
        matrices = np.where((isotropic > 0) & (isotropic < _MIN_ELEMENT), 0, matrices)
        has_blocks &= int(np.count_nonzero(matrices[0, 0])) > _MIN_BLOCK_ELEMENTS * self._group_count
        max_step = _MAX_BLOCK_STEP if has_blocks else _MAX_STEP
        step = round_step(steps.min(where=matrices.any(axis=(0, 1, 3)), initial=max_step))
        for first in range(0, len(matrices), STATES_PER_STREAM):
            if (part := matrices[first : first + STATES_PER_STREAM]).any():
                with np.errstate(all="ignore"):
                    quantised = quantise_matrices(
                        list(part), step, True, False, has_blocks, has_exact_sums=False
                    )
                self.arrays[get_stream_key(key, first)] = serialise_stream(*quantised)

    def _measure_transfer_errors(self) -> np.ndarray:
        """Return the largest sum of the errors of a row's transfers and band rates, over its removal."""
        section, errors = self.build_section(), np.zeros(self._group_count)
        for index, (state, decoded) in enumerate(zip(self._states, self.decode_states(0), strict=True)):
            stored = decoded.scatter[0].to_dense()
            differences = state.scatter[0] - stored
            is_learned = stored == 0  # an omitted element counts against the rate of its band
            bands = rates.read_band_rates(section, "scatter", len(self._states), self._group_count, index)
            band_errors = (
                np.add.reduceat(differences * is_learned, bands.edges[:-1], axis=1) - bands.vectors.T
            )
            np.fill_diagonal(differences, 0)
            row_errors = abs(differences * ~is_learned).sum(axis=1) + abs(band_errors).sum(axis=1)
            assert decoded.coding_errors is not None
            errors = np.maximum(errors, row_errors / np.maximum(decoded.coding_errors.rates[0], 1e-300))
        # Smaller errors are irrelevant to the limit, and a constant costs no bytes.
        return np.maximum(errors, self._precision.nominal_error / 2)


def _divide_rows(matrices: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    """Return `matrices[state, l, from, to]` over `divisors[state, from]`, with 0 where those are 0."""
    divisors = divisors[:, None, :, None]
    return np.divide(matrices, divisors, out=np.zeros(matrices.shape), where=divisors > 0)


def _divide_by_largest(matrices: np.ndarray) -> np.ndarray:
    return _divide_rows(matrices, matrices[:, 0].max(axis=2))


def _find_smallest(values: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """Return a mask of the smallest `values[state, from, to]`, with sums within `budgets[state, from]`."""
    ascending = np.sort(values, axis=2)
    is_over_budget = ascending.cumsum(axis=2) > budgets[:, :, None]
    return values < ascending.min(axis=2, where=is_over_budget, initial=np.inf, keepdims=True)


def _count_loaded_bytes(decoded: Sequence[EntryOperators], window_count: int) -> dict[str, int]:
    group_count = len(decoded[0].total)
    memory = {
        VECTORS_KEY: sum(
            array.nbytes for state in decoded for array in (state.total, *state.extras.values())
        ),
        "scatter": sum(matrix.nbytes for state in decoded for matrix in state.scatter),
        "fission": sum(state.fission.nbytes for state in decoded if state.fission),
        "scaling": sum(matrix.nbytes for state in decoded for matrix in state.band_rates.values()),
        "trust": 4 * len(decoded) * window_count * group_count,
        "shielding": sum(state.shielding.nbytes for state in decoded if state.shielding),
    }
    return {name: size for name, size in memory.items() if size}
