"""Quantisation of self-shielding tables, relative to the decoded base of each state.

A listed off-diagonal P0 element is base exp(m v + n h), with one shift level m for its row. Moving m slides
the row's lattice, so among the m near the change of the row's sum, one puts the rounded sum within the vector
bound.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.bounded.model import STEP_UNIT, SparseCodes
from xsarchive_formats.codecs.bounded.stream import encode_float_bits
from xsarchive_formats.codecs.bounded.table_model import (
    RATE_DIVISIONS,
    SCATTER_FRACTION,
    ChannelKey,
    Lattice,
    MatrixLayout,
    TableLayout,
    expand_table,
    gather_elements,
)
from xsarchive_formats.codecs.bounded.table_parsing import QuantisedChannel, QuantisedTable
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.shielding import MatrixTable, ShieldingTable
from xsarchive_formats.data.source import EntryOperators

_MAX_LEVEL = 2**31
_MAX_LOG_AMPLIFICATION = 2
_ROUNDING_MARGIN = 0.998  # fraction of each bound that quantisation may use


class TableBounds(NamedTuple):
    """Relative error bounds on elements, and on totals, diagonals, row sums and extras."""

    elements: float
    vectors: float


class _MatrixPair(NamedTuple):
    """One matrix of one state: the exact data, and the decoded base."""

    exact_base: np.ndarray  # [l, from, to]
    exact_table: MatrixTable
    decoded_base: Sequence[FactoredMatrix]
    has_diagonal: bool  # whether the diagonal has the vector bound

    def compute_row_factors(self, column: np.ndarray) -> np.ndarray:
        """Return the ratios of the row sums of `column[l, from, to]` to the base's, without the diagonal."""
        is_summed = ~np.eye(column.shape[1], dtype=bool) if self.has_diagonal else True
        return divide_or_one(
            *(matrix[0].sum(axis=1, where=is_summed) for matrix in (column, self.exact_base))
        )


class _MatrixTargets(NamedTuple):
    """The exact values that one matrix's channels approximate."""

    values: np.ndarray  # [column, l, listed element]
    row_sums: np.ndarray  # [column, from], of P0
    row_magnitudes: np.ndarray
    row_factors: np.ndarray


def quantise_tables(
    states: Sequence[CrossSections],
    bases: Sequence[EntryOperators],
    extra_names: Sequence[str],
    bounds: TableBounds,
    step_scale: float,
) -> tuple[TableLayout, list[QuantisedTable]]:
    """Quantise the tables of the states of one stream.

    Parameters
    ----------
    states : sequence of CrossSections
        Exact data. All have tables of the same shape.
    bases : sequence of EntryOperators
        Column 0 of each state, as a reader decodes it.
    extra_names : sequence of str
        The extras to tabulate.
    bounds : TableBounds
    step_scale : float
        The fraction of `bounds`, at most 1, that sets the quantisation steps.
    """
    tables = [state.shielding for state in states if state.shielding]
    bounds = TableBounds(*(_ROUNDING_MARGIN * bound for bound in bounds))
    element_step, vector_step = (
        int(2 * bound * step_scale / (1 + bound) / STEP_UNIT) * STEP_UNIT for bound in bounds
    )
    pairs = [_list_matrix_pairs(*arguments) for arguments in zip(states, tables, bases, strict=True)]
    layout = TableLayout(
        len(states[0].total),
        tables[0].column_count,
        len(states[0].scatter) - 1,
        tables[0].total.shape[1],
        element_step,
        vector_step,
        {name: states[0].extras[name].size for name in extra_names},
        {key: _select_elements([each[key] for each in pairs], bounds) for key in pairs[0]},
    )
    for is_last_attempt in (False, True):
        quantisers = [
            _StateQuantiser(layout, bounds, *arguments)
            for arguments in zip(states, tables, bases, pairs, strict=True)
        ]
        # The base's error in the unlisted elements of a row can exceed the bound on its sum. List those too.
        matrices = {}
        for key, matrix_layout in layout.matrices.items():
            failed_rows = np.any([quantiser.find_failed_rows(key) for quantiser in quantisers], axis=0)
            if failed_rows.any():
                is_listed = (
                    np.any([each[key].exact_base[0] != 0 for each in pairs], axis=0) & failed_rows[:, None]
                )
                is_listed[matrix_layout.sources, matrix_layout.sinks] = True
                sources, sinks = np.nonzero(is_listed)
                matrices[key] = MatrixLayout(sources, sinks, matrix_layout.scales_rows)
        if is_last_attempt or not matrices:
            break
        layout = replace(layout, matrices={**layout.matrices, **matrices})
    return layout, [quantiser.channels for quantiser in quantisers]


def list_shielded_extras(states: Sequence[CrossSections]) -> list[str]:
    """Return the names of the extras that depend on sigma-zero in any of `states`."""
    return list(dict.fromkeys(name for state in states if state.shielding for name in state.shielding.extras))


def _list_matrix_pairs(
    state: CrossSections, table: ShieldingTable, base: EntryOperators
) -> dict[str, _MatrixPair]:
    pairs = {"scatter": _MatrixPair(state.scatter, table.scatter, base.scatter, True)}
    if (fission := state.get_fission_matrix()) is not None and table.fission and base.fission:
        pairs["fission"] = _MatrixPair(fission[None], table.fission, (base.fission,), False)
    return pairs


def divide_or_one(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the broadcast ratios, with 1 where `denominators` is 0."""
    ones = np.ones(np.broadcast_shapes(numerators.shape, denominators.shape))
    return np.divide(numerators, denominators, out=ones, where=denominators != 0)


def _select_elements(pairs: Sequence[_MatrixPair], bounds: TableBounds) -> MatrixLayout:
    """List the elements that the base does not predict, with or without row factors: whichever are fewer."""
    group_count, has_diagonal = pairs[0].exact_base.shape[1], pairs[0].has_diagonal
    unscaled_mask, scaled_mask = np.zeros((2, group_count, group_count), bool)
    shift_error = bounds.vectors / RATE_DIVISIONS
    allowed = np.full(
        (len(pairs[0].exact_base), group_count, group_count), bounds.elements / _ROUNDING_MARGIN
    )
    if has_diagonal:
        np.fill_diagonal(allowed[0], bounds.vectors / 2)
    for pair in pairs:
        exact_base, table, decoded_base, _ = pair
        decoded = np.stack([matrix.to_dense() for matrix in decoded_base])
        for column in range(1, len(table.values)):
            exact = table.expand_column(exact_base, column)
            scale = np.maximum(abs(exact), abs(exact[0]))
            unscaled_mask |= (abs(decoded - exact) > allowed * scale).any(axis=0)
            unscaled_mask |= abs(exact[0] - exact_base[0]) > shift_error * scale[0]
            scaled = decoded * pair.compute_row_factors(exact)[:, None]
            scaled_mask |= (abs(scaled - exact) + shift_error * abs(scaled) > allowed * scale).any(axis=0)
    scales_rows = bool(scaled_mask.sum() + group_count < unscaled_mask.sum()) or not has_diagonal
    sources, sinks = np.nonzero(scaled_mask if scales_rows else unscaled_mask)
    return MatrixLayout(sources, sinks, scales_rows)


def _compute_targets(pair: _MatrixPair, layout: MatrixLayout) -> _MatrixTargets:
    columns = (
        pair.exact_table.expand_column(pair.exact_base, z) for z in range(len(pair.exact_table.values))
    )
    parts = [
        (
            m[:, layout.sources, layout.sinks],
            m[0].sum(axis=1),
            abs(m[0]).sum(axis=1),
            pair.compute_row_factors(m),
        )
        for m in columns
    ]
    return _MatrixTargets(*map(np.array, zip(*parts, strict=True)))


def _round_to_lattice(values: np.ndarray, lattice: Lattice) -> np.ndarray:
    """Return the nearest levels, or 0 where the lattice has none."""
    ratios = (values - lattice.offset) / lattice.reference
    levels = np.rint((np.log(ratios) if lattice.is_logarithmic else ratios) / lattice.step)
    return np.where(abs(levels) < _MAX_LEVEL, levels, 0).astype(np.int64)


def sum_by_source(values: np.ndarray, sources: np.ndarray, group_count: int) -> np.ndarray:
    """Sum `values[column, element]` over the elements of each of `sources`, to shape (column, from)."""
    return np.array([np.bincount(sources, column, group_count) for column in values])


class _StateQuantiser:
    """Quantises one state on construction, by supplying each channel's values to `expand_table`."""

    def __init__(
        self,
        layout: TableLayout,
        bounds: TableBounds,
        state: CrossSections,
        table: ShieldingTable,
        base: EntryOperators,
        pairs: Mapping[str, _MatrixPair],
    ) -> None:
        self._layout, self._bounds, self._pairs = layout, bounds, pairs
        self._extras, self._total = {**state.extras, **table.extras}, table.total
        self._targets = {key: _compute_targets(pair, layout.matrices[key]) for key, pair in pairs.items()}
        self._base_row_sums = {key: pair.decoded_base[0].compute_row_sums() for key, pair in pairs.items()}
        self._exact_rows: dict[str, np.ndarray] = {}
        self.channels: QuantisedTable = {}
        self._decoded = expand_table(layout, base, self._quantise_channel)

    def find_failed_rows(self, key: str) -> np.ndarray:
        """Return a mask of the rows of matrix `key` whose sum exceeds the vector bound in some column."""
        row_sums = getattr(self._decoded, key).compute_row_sums(self._base_row_sums[key])
        _, exact_sums, magnitudes, _ = self._targets[key]
        return (abs(row_sums - exact_sums) > self._bounds.vectors * magnitudes).any(axis=0)

    def _quantise_channel(self, key: ChannelKey, lattice: Lattice) -> np.ndarray:
        exact, allowed = self._get_target(key, lattice)
        target = self._add_row_sum_error(exact, allowed, lattice) if key == ("total", 0) else exact
        levels = _round_to_lattice(target, lattice)
        first_column = 0 if key[0] == "total" and key[1] != 0 else 1
        levels[:first_column] = 0
        is_exact = ~(abs(lattice.expand_levels(levels) - exact) <= allowed)
        if key == ("total", 0):
            # A reference that nearly cancels would amplify the rounding of the base, which varies by reader.
            is_exact |= levels * lattice.step > _MAX_LOG_AMPLIFICATION
        is_exact[:first_column] = False
        levels[is_exact] = 0
        codes = SparseCodes(np.flatnonzero(is_exact), encode_float_bits(exact[is_exact]))
        self.channels[key] = QuantisedChannel(levels, codes)
        return self.channels[key].expand_values(lattice)

    def _add_row_sum_error(self, total: np.ndarray, allowed: np.ndarray, lattice: Lattice) -> np.ndarray:
        """Add the error of the P0 row sums to `total`, as far as `allowed`, so that absorption has none."""
        errors = lattice.offset / SCATTER_FRACTION - self._targets["scatter"].row_sums
        limits = np.maximum(allowed - 0.51 * lattice.step * abs(total - lattice.offset), 0)
        return total + np.clip(errors, -limits, limits)

    def _get_target(self, key: ChannelKey, lattice: Lattice) -> tuple[np.ndarray, np.ndarray]:
        """Return a channel's exact values and the absolute error allowed on each, shape (column, element)."""
        component, part = key
        if component == "extras":
            size = self._layout.extra_sizes[str(part)]
            exact = np.broadcast_to(self._extras[str(part)].reshape(-1, size), (len(self._total), size))
            return exact, self._bounds.vectors * abs(exact)
        if component == "total":
            return self._total[:, int(part)], self._bounds.vectors * abs(self._total[:, int(part)])
        if part == "shifts":
            shifts = self._choose_shifts(component, lattice.step)
            return shifts, lattice.step * abs(shifts)
        values = self._targets[component].values
        if isinstance(part, int):
            return values[:, part], self._bounds.elements * np.maximum(
                abs(values[:, part]), abs(values[:, 0])
            )
        sources, sinks, _ = self._layout.matrices[component]
        is_selected = (sources == sinks) == (part == "diagonal")
        bound = self._bounds.vectors if part == "diagonal" else self._bounds.elements
        exact = values[:, 0, is_selected]
        return exact, bound * abs(exact) * ~self._exact_rows[component][:, sources[is_selected]]

    def _choose_shifts(self, key: str, step: float) -> np.ndarray:
        """Return the row shifts, shape (column, from), and record the rows whose sum no shift preserves."""
        layout, group_count = self._layout, self._layout.group_count
        sources, sinks, scales_rows = layout.matrices[key]
        values, row_sums, row_magnitudes, natural_shifts = self._targets[key]
        exact, is_diagonal = values[:, 0], sources == sinks
        base = gather_elements(self._pairs[key].decoded_base[0], sources, sinks)
        unlisted_sums = self._base_row_sums[key] - np.bincount(sources, base, group_count)
        steps = np.where(is_diagonal, layout.vector_step, layout.element_step)
        if not scales_rows:
            transfer_sums = sum_by_source(abs(np.vstack([base, exact])) * ~is_diagonal, sources, group_count)
            natural_shifts = divide_or_one(transfer_sums[1:], transfer_sums[0])
        natural_levels = _round_to_lattice(natural_shifts, Lattice(np.ones(group_count), step))
        shifts, is_pending = np.exp(natural_levels * step), np.ones(row_sums.shape, bool)
        if scales_rows:
            shifts = np.where(natural_shifts > 0, shifts, natural_shifts)
        # A factor on whole rows must stay at its natural value, or the unlisted elements exceed their bound.
        max_distance = 0 if scales_rows else int(layout.element_step / step / 2) + 1
        for distance in sorted(range(-max_distance, max_distance + 1), key=abs):
            trial = shifts * np.exp(distance * step)
            references = base * np.where(is_diagonal, 1, trial[:, sources])
            rounded = references * np.exp(np.rint(np.log(exact / references) / steps) * steps)
            listed_sums = sum_by_source(np.where(np.isfinite(rounded), rounded, exact), sources, group_count)
            errors = listed_sums + unlisted_sums * (trial if scales_rows else 1) - row_sums
            is_accepted = is_pending & (abs(errors) <= self._bounds.vectors * row_magnitudes)
            shifts[is_accepted] = trial[is_accepted]
            is_pending &= ~is_accepted
            if not is_pending[1:].any():
                break
        self._exact_rows[key] = is_pending
        return shifts
