"""The bounded codec: low-rank blocks and sparse elements, with a relative error bound on each element.

docs/reference/formats/bounded-codec.md is the specification.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from xsarchive_formats.codecs import lossless
from xsarchive_formats.codecs.bounded.backend import get_backend
from xsarchive_formats.codecs.bounded.model import QuantisedState, StreamHeader, expand_state
from xsarchive_formats.codecs.bounded.parsing import read_states, read_stream_header
from xsarchive_formats.codecs.bounded.stream import StreamReader
from xsarchive_formats.codecs.bounded.table_model import TableLayout, expand_table
from xsarchive_formats.codecs.bounded.table_parsing import QuantisedTable, read_table_layout, read_tables
from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.shielding import ShieldingTable
from xsarchive_formats.data.source import EntryInfo, EntryOperators
from xsarchive_formats.errors import InputError

# Each state is predicted from the previous states of its stream, so this bounds the time to load one.
STATES_PER_STREAM = 8

_State = TypeVar("_State")
# The most recent stream of each key, and its next state index: interpolation loads two states in a row.
_suspended_streams: dict[str, tuple[Hashable, int, Iterator[Any]]] = {}


def decode_entry(
    section: StoredSection, info: EntryInfo, group_count: int, state: int, order: int
) -> tuple[tuple[FactoredMatrix, ...], FactoredMatrix | None]:
    """Decode one state of an entry. Parameters and results are as in `lossless.decode_entry`."""
    scatter = decode_scatter(section, "scatter", group_count, state, order, info.state_count)
    if not info.fissile:
        return scatter, None
    fission = _decode_stream(section, "fission", group_count, state, 0, info.state_count)
    return scatter, fission[0] if fission else lossless.decode_fission(section, group_count, state)


def decode_scatter(
    section: StoredSection, key: str, group_count: int, state: int, order: int, state_count: int = 1
) -> tuple[FactoredMatrix, ...]:
    """Decode scattering moments from a bounded stream, or from lossless arrays if there is no stream.

    Parameters
    ----------
    section : StoredSection
    key : str
        Prefix of the array names.
    group_count : int
    state : int
        The state index; see `EntryInfo.grid`.
    order : int
        Highest Legendre order to decode.
    state_count : int
        If there are states after `state`, the decoder is kept so that it can continue with them.

    Returns
    -------
    tuple of FactoredMatrix
        By Legendre order.
    """
    moments = _decode_stream(section, key, group_count, state, order, state_count)
    return moments or lossless.decode_scatter(section, key, group_count, state, order)


def get_stream_key(key: str, state: int) -> str:
    """Return the name of the array, under the prefix `key`, that contains the state index `state`."""
    return f"{key}/{state // STATES_PER_STREAM}"


def decode_table(section: StoredSection, info: EntryInfo, state: int, base: EntryOperators) -> ShieldingTable:
    """Decode the self-shielding table of one state. Parameters are as in `lossless_tables.decode_table`."""
    names = section.meta.get("shielded_extras")
    if type(names) is not list or not all(type(name) is str and name in base.extras for name in names):
        raise InputError("its shielded_extras are not a list of its extras")
    extra_sizes = tuple((name, base.extras[name].size) for name in names)
    arguments = (info, len(base.total), extra_sizes, len(base.scatter) - 1)
    layout, channels = _read_state(section, "shielding", state, info.state_count, _iterate_tables, *arguments)
    with np.errstate(all="ignore"):
        return expand_table(layout, base, lambda key, lattice: channels[key].expand_values(lattice))


def _decode_stream(
    section: StoredSection, key: str, group_count: int, state: int, order: int, state_count: int
) -> tuple[FactoredMatrix, ...]:
    if get_stream_key(key, state) not in section:
        return ()
    # Overflow in a damaged stream gives a non-finite value, which FactoredMatrix rejects.
    with np.errstate(all="ignore"):
        return expand_state(
            *_read_state(section, key, state, state_count, _iterate_states, group_count, order)
        )


def _iterate_states(
    reader: StreamReader, group_count: int, order: int
) -> Iterator[tuple[StreamHeader, QuantisedState]]:
    header = read_stream_header(reader, group_count)
    if order >= len(header.terms):
        raise InputError(f"a stream has no moment P{order}")
    return ((header, state) for state in read_states(reader, header, order))


def _iterate_tables(
    reader: StreamReader,
    info: EntryInfo,
    group_count: int,
    extra_sizes: Iterable[tuple[str, int]],
    order: int,
) -> Iterator[tuple[TableLayout, QuantisedTable]]:
    layout = read_table_layout(reader, info, group_count, dict(extra_sizes))
    return ((layout, table) for table in read_tables(reader, layout, order))


def _read_state(
    section: StoredSection,
    key: str,
    state: int,
    state_count: int,
    iterate: Callable[..., Iterator[_State]],
    *arguments: Hashable,
) -> _State:
    """Return item `state` of `iterate(reader, *arguments)`, resuming a suspended read if possible."""
    stream_key = get_stream_key(key, state)
    if stream_key not in section:
        raise InputError(f"array {stream_key} is missing")
    stream, index = section.read_bytes(stream_key), state % STATES_PER_STREAM
    # Removing the iterator gives this thread sole use of it, and discards it if the stream is damaged.
    identity, next_index, states = _suspended_streams.pop(key, (None, 0, iter(())))
    if identity != (stream, arguments) or next_index > index:
        next_index, states = (
            0,
            iterate(get_backend().reader_type(np.frombuffer(stream, np.uint8)), *arguments),
        )
    result = next(islice(states, index - next_index, None))
    if state + 1 < state_count:
        _suspended_streams[key] = ((stream, arguments), index + 1, states)
    return result
