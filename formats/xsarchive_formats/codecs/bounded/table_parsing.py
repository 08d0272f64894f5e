"""Parsing of a table's stream. docs/reference/formats/shielding-tables.md lists the fields."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.codecs.bounded.backend import get_backend
from xsarchive_formats.codecs.bounded.model import STEP_UNIT, SparseCodes
from xsarchive_formats.codecs.bounded.stream import StreamReader, decode_float_bits
from xsarchive_formats.codecs.bounded.table_model import (
    Channel,
    ChannelKey,
    Lattice,
    MatrixLayout,
    TableLayout,
)
from xsarchive_formats.codecs.bounded.table_prediction import FEATURE_COUNT, ChannelState
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError


class QuantisedChannel(NamedTuple):
    """One channel at one state."""

    levels: np.ndarray  # [column, element]
    exact: SparseCodes  # values that replace those of the levels, at column * element_count + element

    def expand_values(self, lattice: Lattice) -> np.ndarray:
        """Return the values, shape (column, element)."""
        values = lattice.expand_levels(self.levels)
        if len(self.exact.positions):
            np.put(values, self.exact.positions, decode_float_bits(self.exact.codes))
        return values


QuantisedTable = dict[ChannelKey, QuantisedChannel]


def read_table_layout(
    reader: StreamReader, info: EntryInfo, group_count: int, extra_sizes: Mapping[str, int]
) -> TableLayout:
    """Read and validate the header of a table's stream.

    Parameters
    ----------
    reader : StreamReader
        Positioned at the start of the stream.
    info : EntryInfo
    group_count : int
    extra_sizes : mapping of str to int
        The number of values of each shielded extra in one column.
    """
    flux_moment_count, *steps = reader.read_naturals(3).tolist()
    element_step, vector_step = (step * STEP_UNIT for step in steps)
    if not 0 < flux_moment_count <= limits.MAX_LEGENDRE_ORDER + 1:
        raise InputError(f"a self-shielding table has {flux_moment_count:,} flux moments")
    matrices = {}
    position_count = group_count**2 if len(info.sigma_zeros) > 1 else 0
    for key in ("scatter", "fission")[: 1 + info.fissile]:
        scales_rows = bool(reader.read_natural(1))
        sources, sinks = np.divmod(reader.read_positions(position_count), group_count)
        matrices[key] = MatrixLayout(sources, sinks, scales_rows)
    return TableLayout(
        group_count,
        len(info.sigma_zeros),
        info.order,
        flux_moment_count,
        element_step,
        vector_step,
        extra_sizes,
        matrices,
    )


def get_related_changes(
    states: Mapping[ChannelKey, ChannelState], channel: Channel, previous: ChannelState
) -> np.ndarray:
    """Return the changes in `states` of the channel related to `channel`, with the shape of `previous`."""
    if channel.related_key is None:
        return np.zeros_like(previous.changes)
    return states[channel.related_key].changes.take(channel.related_indices, axis=1)


def read_tables(reader: StreamReader, layout: TableLayout, order: int) -> Iterator[QuantisedTable]:
    """Decode the states of a table's stream in order. The caller must stop at the last stored state.

    Parameters
    ----------
    reader : StreamReader
        Positioned after the header.
    layout : TableLayout
    order : int
        Highest Legendre order to decode. Higher moments are skipped.
    """
    column_count, channels = layout.column_count, layout.list_channels()
    reconstruct_channel = get_backend().reconstruct_channel
    states: dict[ChannelKey, ChannelState] = {}
    while True:
        table: QuantisedTable = {}
        for key, channel in channels.items():
            element_count = len(channel.related_indices)
            stored_count = column_count - channel.first_column if element_count else 0
            weights = reader.read_integers(stored_count * FEATURE_COUNT).reshape(stored_count, FEATURE_COUNT)
            residuals = reader.read_integers(stored_count * element_count).reshape(
                stored_count, element_count
            )
            positions = reader.read_positions(column_count * element_count)
            exact = SparseCodes(positions, reader.read_integers(len(positions)))
            if channel.legendre_order > order:
                continue
            state = states.get(key) or ChannelState.make_zeros(column_count, element_count)
            if stored_count:
                state = reconstruct_channel(
                    weights, residuals, state, get_related_changes(states, channel, state)
                )
            states[key] = state
            table[key] = QuantisedChannel(state.levels[:column_count], exact)
        yield table
