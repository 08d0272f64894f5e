"""Serialisation of quantised self-shielding tables: the inverse of `table_parsing`."""

from collections.abc import Sequence

import numpy as np

from xsarchive_formats.codecs.bounded.model import STEP_UNIT
from xsarchive_formats.codecs.bounded.stream import StreamWriter
from xsarchive_formats.codecs.bounded.table_model import ChannelKey, TableLayout
from xsarchive_formats.codecs.bounded.table_parsing import QuantisedTable, get_related_changes
from xsarchive_formats.codecs.bounded.table_prediction import (
    FEATURE_COUNT,
    TABLE_WEIGHT_BITS,
    ChannelState,
    compute_residual_order,
)
from xsarchive_training.bounded.predictors import fit_robust_weights

_FIT_ROUNDS = 3


def serialise_tables(layout: TableLayout, tables: Sequence[QuantisedTable]) -> np.ndarray:
    """Return the stream, a uint8 array, of the quantised `tables` of consecutive states."""
    writer = StreamWriter()
    steps = [round(step / STEP_UNIT) for step in (layout.element_step, layout.vector_step)]
    writer.write_naturals([layout.flux_moment_count, *steps])
    for sources, sinks, scales_rows in layout.matrices.values():
        writer.write_naturals([scales_rows])
        writer.write_positions(sources * layout.group_count + sinks)
    channels = layout.list_channels()
    states: dict[ChannelKey, ChannelState] = {
        key: ChannelState.make_zeros(layout.column_count, len(channel.related_indices))
        for key, channel in channels.items()
    }
    for table in tables:
        for key, channel in channels.items():
            levels, exact = table[key]
            if levels[channel.first_column :].size:
                related_changes = get_related_changes(states, channel, states[key])
                states[key] = _write_channel(
                    writer, levels, states[key], related_changes, channel.first_column
                )
            writer.write_positions(exact.positions)
            writer.write_integers(exact.codes)
    return writer.to_bytes()


def _write_channel(
    writer: StreamWriter,
    levels: np.ndarray,
    previous: ChannelState,
    related_changes: np.ndarray,
    first_column: int,
) -> ChannelState:
    current = ChannelState.make_zeros(*levels.shape)
    current.levels[: len(levels)] = levels
    np.subtract(current.levels, previous.levels, out=current.changes)
    known_features = previous.compute_features(related_changes)
    ordered_residuals = []
    for column in reversed(range(first_column, len(levels))):
        features = np.vstack([known_features[column], current.changes[column + 1 : column + 3]])
        weights = _fit_weights(features, current.changes[column])
        residuals = current.changes[column] - _predict_changes(weights, features)
        writer.write_integers(weights)
        ordered_residuals.append(residuals[compute_residual_order(previous, current, column)])
        current.magnitudes[column] = abs(residuals)
    writer.write_integers(np.array(ordered_residuals))
    return current


def _predict_changes(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    return (weights @ features + (1 << TABLE_WEIGHT_BITS - 1)) >> TABLE_WEIGHT_BITS


def _fit_weights(features: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Return integer weights, shape (feature,): the fitted ones, or zeros if those cost fewer bits."""
    zeros = np.zeros(FEATURE_COUNT, np.int64)
    if not changes.any():
        return zeros
    inputs, errors = features.T.astype(np.float64), abs(changes) / 8
    for _ in range(_FIT_ROUNDS):
        fitted = fit_robust_weights(inputs, changes, errors)
        errors = abs(inputs @ fitted - changes)

    def estimate_bits(weights: np.ndarray) -> float:
        residuals = changes - _predict_changes(weights, features)
        return float(np.log2(1 + 2 * abs(residuals)).sum() + 1.5 * np.log2(1 + 2 * abs(weights)).sum())

    return min(zeros, np.rint(fitted * (1 << TABLE_WEIGHT_BITS)).astype(np.int64), key=estimate_bits)
