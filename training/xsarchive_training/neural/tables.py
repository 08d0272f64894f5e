"""Self-shielding tables of a normalised entry, coded as the exact ratios to its coarse column 0.

For every quantity x, the target in column z is x_z x_0' / x_0, where x_0' is the decoded base. The total is
rebuilt from the changes of the row sum, of absorption and of the tape's imbalance, so that the error of
a transfer does not become absorption.
"""

from collections.abc import Sequence

import numpy as np

from xsarchive_formats.codecs.bounded import STATES_PER_STREAM, get_stream_key
from xsarchive_formats.codecs.bounded.table_model import RATE_DIVISIONS
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.shielding import MatrixTable, ShieldingTable
from xsarchive_formats.data.source import EntryOperators
from xsarchive_training.bounded.table_quantise import (
    TableBounds,
    divide_or_one,
    list_shielded_extras,
    quantise_tables,
    sum_by_source,
)
from xsarchive_training.bounded.table_serialise import serialise_tables
from xsarchive_training.neural.precision import EntryPrecision
from xsarchive_training.neural.split import find_shielded_elements

_MAX_ELEMENT_BOUND = 0.25


def encode_tables(
    states: Sequence[CrossSections], bases: Sequence[EntryOperators], precision: EntryPrecision
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Encode the tables of all temperatures.

    Parameters
    ----------
    states : Sequence[CrossSections]
        Exact data, with tables.
    bases : Sequence[EntryOperators]
        Column 0 of each state, as a reader decodes it.
    precision : EntryPrecision

    Returns
    -------
    arrays : dict of str to ndarray
        The streams.
    extra_names : list of str
        The extras that they tabulate.
    """
    extra_names = [
        name
        for name in list_shielded_extras(states)
        if all(
            name in state.extras and state.extras[name].shape == states[0].extras[name].shape
            for state in states
        )
    ]
    flux_moment_count = min(state.shielding.total.shape[1] for state in states if state.shielding)
    vector_bound = RATE_DIVISIONS * min(precision.absorption_step, precision.production_step) / 2
    bounds = TableBounds(
        max(min(precision.transfer_steps.min() / 2, _MAX_ELEMENT_BOUND), vector_bound), vector_bound
    )
    arrays = {}
    for first in range(0, len(states), STATES_PER_STREAM):
        part = slice(first, first + STATES_PER_STREAM)
        targets = [
            _rebase_state(state, base, extra_names, flux_moment_count)
            for state, base in zip(states[part], bases[part], strict=True)
        ]
        with np.errstate(all="ignore"):  # a value that no lattice represents is stored exactly
            quantised = quantise_tables(targets, bases[part], extra_names, bounds, 1.0)
        arrays[get_stream_key("shielding", first)] = serialise_tables(*quantised)
    return arrays, extra_names


def _rebase_state(
    state: CrossSections, base: EntryOperators, extra_names: Sequence[str], flux_moment_count: int
) -> CrossSections:
    """Return the stored part of `base` as dense matrices, with the table that has the ratios of `state`."""
    table = state.shielding
    assert table is not None
    decoded = np.stack([matrix.to_dense() for matrix in base.scatter])
    scatter = _rebase_scatter(state, decoded)
    extras = {
        name: np.broadcast_to(
            table.extras.get(name, state.extras[name]), (table.column_count, *state.extras[name].shape)
        )
        * divide_or_one(base.extras[name], state.extras[name])
        for name in extra_names
    }
    remainders = table.total[:, 0] - table.scatter.compute_row_sums(state.scatter[0].sum(axis=1))
    if "absorption" in extras and extras["absorption"].shape == remainders.shape:
        remainders = remainders - table.extras.get("absorption", 0.0) + extras["absorption"]
    else:
        decoded_remainder = base.total - decoded[0].sum(axis=1) - base.compute_learned_sums("scatter")
        remainders = remainders * divide_or_one(decoded_remainder, remainders[0])
    changes = remainders + scatter.compute_row_sums(decoded[0].sum(axis=1))
    flux_moment_ratios = divide_or_one(table.total[:, :flux_moment_count], table.total[:, :1])
    total = (base.total + changes - changes[0])[:, None] * flux_moment_ratios
    fission = fission_table = None
    if base.fission is not None and table.fission is not None:
        fission, production = base.fission.to_dense(), table.fission.compute_row_sums(state.get_production())
        fission_table = MatrixTable.from_row_factors(divide_or_one(production, production[0]))
    shielding = ShieldingTable(total, scatter, fission_table, extras)
    return CrossSections(base.total, decoded, fission, None, base.extras, shielding)


def _rebase_scatter(state: CrossSections, decoded: np.ndarray) -> MatrixTable:
    """Return the table of the stored moments `decoded[l, from, to]`."""
    table = state.shielding
    assert table is not None
    group_count, columns = decoded.shape[1], range(table.column_count)
    sources, sinks = np.nonzero(find_shielded_elements(state))
    exact = np.array([table.scatter.expand_column(state.scatter, z)[:, sources, sinks] for z in columns])
    stored = decoded[:, sources, sinks]
    scaled = exact * divide_or_one(stored[0], exact[0, 0])
    values = scaled + (stored - scaled[0]) * divide_or_one(exact[:, :1], exact[0, 0])
    # A factor on each row gives the sum of its listed elements the exact ratio.
    exact_sums, sums = (sum_by_source(array[:, 0], sources, group_count) for array in (exact, values))
    factors = divide_or_one(exact_sums * divide_or_one(sums[0], exact_sums[0]), sums).clip(0.5, 2)
    values *= factors[:, None, sources]
    values[0] = stored
    is_listed = values.any(axis=(0, 1))
    return MatrixTable(
        sources[is_listed], sinks[is_listed], values[:, :, is_listed], np.ones((len(columns), group_count))
    )
