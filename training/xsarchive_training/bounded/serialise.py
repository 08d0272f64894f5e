"""Serialisation of a bounded stream: the inverse of `xsarchive_formats.codecs.bounded.parsing`."""

from collections.abc import Sequence

import numpy as np

from xsarchive_formats.codecs.bounded.model import (
    STEP_UNIT,
    FactorSide,
    QuantisedState,
    SparseCodes,
    StreamHeader,
)
from xsarchive_formats.codecs.bounded.parsing import make_zero_state
from xsarchive_formats.codecs.bounded.prediction import PredictionHistory
from xsarchive_formats.codecs.bounded.stream import StreamWriter
from xsarchive_training.bounded.predictors import write_levels


def serialise_stream(header: StreamHeader, states: Sequence[QuantisedState]) -> np.ndarray:
    """Write the header, then each state as its difference from the previous state.

    Parameters
    ----------
    header : StreamHeader
        Data common to all states.
    states : Sequence[QuantisedState]
        Quantised states, in order of increasing temperature.

    Returns
    -------
    ndarray
        The stream, as uint8 [byte].
    """
    writer, group_count = StreamWriter(), header.group_count
    step = round(header.step / STEP_UNIT)
    writer.write_naturals(
        [len(header.terms) - 1, header.is_float32, header.has_diagonal, step, len(header.boxes)]
    )
    writer.write_naturals(header.boxes.T)
    writer.write_naturals(header.terms)
    for gains, counts in zip(header.gains, header.terms, strict=True):
        writer.write_series(gains, counts)
    _write_side(writer, header.columns, header.boxes[:, 3], header.terms)

    history = PredictionHistory(group_count, header.step)
    for previous, state in zip([make_zero_state(header), *states], states, strict=False):
        difference = FactorSide(
            state.rows.absent ^ previous.rows.absent,
            state.rows.scales - previous.rows.scales,
            [new - old for new, old in zip(state.rows.vectors, previous.rows.vectors, strict=True)],
        )
        _write_side(writer, difference, header.boxes[:, 1], header.terms)
        writer.write_integers(state.block_shifts - previous.block_shifts)
        writer.write_integers(state.sparse_shifts - previous.sparse_shifts)
        writer.write_run_edges(
            np.setxor1d(
                _find_run_edges(previous.positions, group_count),
                _find_run_edges(state.positions, group_count),
            ),
            group_count,
        )
        stencil = history.begin_state(state.positions)
        for moment, levels in enumerate(state.levels):
            moment_writer = StreamWriter()
            moment_writer.write_series(state.diagonals[moment] - previous.diagonals[moment])
            _write_elements(moment_writer, state.corrections[moment], previous.corrections[moment])
            _write_elements(moment_writer, state.exact[moment], previous.exact[moment])
            ordered = levels[stencil.order]
            history.add_moment(
                ordered, write_levels(moment_writer, stencil, ordered, *history.get_related_levels())
            )
            writer.write_nested(moment_writer)
    return writer.to_bytes()


def _find_run_edges(positions: np.ndarray, group_count: int) -> np.ndarray:
    """Return the start and end indices of the runs of consecutive elements in each row."""
    padded_indices = positions + positions // group_count
    return np.setxor1d(padded_indices, padded_indices + 1, assume_unique=True)


def _write_side(writer: StreamWriter, side: FactorSide, counts: np.ndarray, terms: np.ndarray) -> None:
    writer.write_naturals(side.absent)
    writer.write_series(side.scales, counts)
    for vectors, ranks in zip(side.vectors, terms, strict=True):
        writer.write_series(vectors, np.repeat(counts, ranks))


def _write_elements(writer: StreamWriter, elements: SparseCodes, previous: SparseCodes) -> None:
    writer.write_positions(np.setxor1d(previous.positions, elements.positions, assume_unique=True))
    writer.write_integers(elements.codes - previous.get_codes(elements.positions))
