"""Parsing of a bounded stream. docs/reference/formats/bounded-codec.md lists the fields."""

from collections.abc import Iterator

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.codecs.bounded.backend import get_backend
from xsarchive_formats.codecs.bounded.model import (
    NO_ELEMENTS,
    STEP_UNIT,
    FactorSide,
    QuantisedState,
    SparseCodes,
    StreamHeader,
)
from xsarchive_formats.codecs.bounded.prediction import PredictionHistory
from xsarchive_formats.codecs.bounded.stream import StreamReader
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.ragged import concatenate_ranges

MAX_TERMS = 32


def read_stream_header(reader: StreamReader, group_count: int) -> StreamHeader:
    """Read and validate the header of a stream.

    Parameters
    ----------
    reader : StreamReader
        Positioned at the start of the stream.
    group_count : int
    """
    order, is_float32, has_diagonal, step, block_count = reader.read_naturals(5).tolist()
    if order > limits.MAX_LEGENDRE_ORDER or max(is_float32, has_diagonal) > 1 or not 0 < step * STEP_UNIT < 2:
        raise InputError(
            f"invalid bounded stream header: legendre_order={order} (maximum {limits.MAX_LEGENDRE_ORDER}), "
            f"single={is_float32} and diagonal={has_diagonal} (0 or 1), "
            f"step={step * STEP_UNIT:g} (between 0 and 2)"
        )
    boxes = reader.read_naturals(4 * block_count, group_count).reshape(4, block_count).T
    terms = reader.read_naturals((order + 1) * block_count, MAX_TERMS).reshape(order + 1, block_count)
    corners, sizes = boxes[:, [0, 2]], boxes[:, [1, 3]]
    if (
        (sizes < 1).any()
        or (corners + sizes > group_count).any()
        or sizes.prod(axis=1).sum() > group_count**2
    ):
        raise InputError(f"the blocks do not fit the {group_count} groups")
    gains = [reader.read_series(counts) for counts in terms]
    columns = _read_side(reader, boxes[:, 3], terms)
    return StreamHeader(
        group_count, step * STEP_UNIT, bool(is_float32), bool(has_diagonal), boxes, terms, gains, columns
    )


def make_zero_state(header: StreamHeader) -> QuantisedState:
    """Return the all-zero state against which the first state of a stream with `header` is differenced."""
    moment_count, zero, no_positions = len(header.terms), np.zeros(1, np.int64), NO_ELEMENTS.positions
    rows = FactorSide(zero, zero, [zero] * moment_count)
    return QuantisedState(
        rows, zero, zero, no_positions, [], [zero] * moment_count, *[[NO_ELEMENTS] * moment_count] * 2
    )


def read_states(reader: StreamReader, header: StreamHeader, order: int) -> Iterator[QuantisedState]:
    """Decode the states of a stream in order. The caller must stop at the last stored state.

    Parameters
    ----------
    reader : StreamReader
        Positioned after the header.
    header : StreamHeader
    order : int
        Highest Legendre order to decode. Higher moments are skipped.

    Yields
    ------
    QuantisedState
    """
    group_count, block_element_count = header.group_count, int(header.area_starts[-1])
    previous_state, edges = make_zero_state(header), NO_ELEMENTS.positions
    history = PredictionHistory(group_count, header.step, get_backend().stencil_type)
    while True:
        row_changes = _read_side(reader, header.boxes[:, 1], header.terms)
        rows = FactorSide(
            row_changes.absent ^ previous_state.rows.absent,
            row_changes.scales + previous_state.rows.scales,
            [new + old for new, old in zip(row_changes.vectors, previous_state.rows.vectors, strict=True)],
        )
        block_shifts = reader.read_integers(group_count) + previous_state.block_shifts
        sparse_shifts = reader.read_integers(group_count) + previous_state.sparse_shifts
        edges = np.setxor1d(edges, reader.read_run_edges(group_count), assume_unique=True)
        starts, lengths = edges[::2], edges[1::2] - edges[::2]
        reader.check_remaining(int(lengths.sum()))
        positions = concatenate_ranges(starts - starts // (group_count + 1), lengths)
        state = QuantisedState(rows, block_shifts, sparse_shifts, positions, [], [], [], [])
        history.begin_state(positions)
        for moment in range(len(header.terms)):
            integer_count = reader.read_natural()
            if moment > order:
                reader.read_integers(integer_count)
                continue
            state.diagonals.append(
                reader.read_series(group_count * header.has_diagonal) + previous_state.diagonals[moment]
            )
            state.corrections.append(
                _read_elements(reader, previous_state.corrections[moment], block_element_count)
            )
            state.exact.append(_read_elements(reader, previous_state.exact[moment], group_count**2))
            state.levels.append(history.read_moment(reader))
        yield state
        previous_state = state


def _read_side(reader: StreamReader, counts: np.ndarray, terms: np.ndarray) -> FactorSide:
    absent = reader.read_naturals(int(counts.sum()), 1)
    return FactorSide(
        absent,
        reader.read_series(counts),
        [reader.read_series(np.repeat(counts, term_counts)) for term_counts in terms],
    )


def _read_elements(reader: StreamReader, previous_codes: SparseCodes, end: int) -> SparseCodes:
    positions = np.setxor1d(previous_codes.positions, reader.read_positions(end), assume_unique=True)
    return SparseCodes(positions, reader.read_integers(len(positions)) + previous_codes.get_codes(positions))
