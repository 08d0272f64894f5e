"""Prediction of the integer levels of a self-shielding table, in exact integer arithmetic.

A channel has levels n[s, z, e] for state s, sigma-zero column z and element e. Columns are coded from the
most shielded to the least, as changes d[s] = n[s] - n[s - 1] from the previous state:

    d[s, z] = residual + round(w . (n[s - 1, z], d[s - 1, z], r[s, z], r[s, z + 1], d[s, z + 1], d[s, z + 2]))

where r is the change of a related channel, and the weights w are stored for each column.
"""

from typing import NamedTuple

import numpy as np

TABLE_WEIGHT_BITS = 6
FEATURE_COUNT = 6
_PADDING = 2  # columns of zeros after the last, so that z + 1 and z + 2 are valid indices


class ChannelState(NamedTuple):
    """One channel at one state. Each array is int64, shape (column + 2, element)."""

    levels: np.ndarray
    changes: np.ndarray
    magnitudes: np.ndarray  # of the residuals

    @classmethod
    def make_zeros(cls, column_count: int, element_count: int) -> "ChannelState":
        """Return the state that precedes the first state of a stream."""
        return cls(*np.zeros((3, column_count + _PADDING, element_count), np.int64))

    def compute_features(self, related_changes: np.ndarray) -> np.ndarray:
        """Return the first four features of the next state, shape (column, 4, element)."""
        features = (self.levels, self.changes, related_changes, related_changes[1:])
        return np.stack([feature[: len(self.levels) - _PADDING] for feature in features], axis=1)


def compute_residual_order(previous: ChannelState, current: ChannelState, column: int) -> np.ndarray:
    """Return the storage order of the residuals of `column`, sorted by their expected magnitude.

    The direction alternates between columns, so that the entropy coder's running mean stays continuous.
    """
    expected = current.magnitudes[column + 1] + previous.magnitudes[column]
    expected += abs(current.changes[column + 1]) >> 4
    bit_lengths = np.frexp(expected)[1].astype(np.int8)
    return (-bit_lengths if column & 1 else bit_lengths).argsort(kind="stable")


def reconstruct_channel(
    weights: np.ndarray, residuals: np.ndarray, previous: ChannelState, related_changes: np.ndarray
) -> ChannelState:
    """Decode the next state of a channel.

    Parameters
    ----------
    weights : ndarray of int64, shape (stored column, feature)
        From the last column down. Columns that are not stored have level 0.
    residuals : ndarray of int64, shape (stored column, element)
        In storage order.
    previous : ChannelState
    related_changes : ndarray of int64, shape (column + 2, element)
    """
    column_count = len(previous.levels) - _PADDING
    current = ChannelState.make_zeros(column_count, residuals.shape[1])
    features = previous.compute_features(related_changes)[::-1][: len(weights)]
    partial_sums = np.einsum("zf,zfe->ze", weights[:, :4], features) + (1 << TABLE_WEIGHT_BITS - 1)
    for index in range(len(weights)):
        column = column_count - 1 - index
        change = current.changes[column]
        change[compute_residual_order(previous, current, column)] = residuals[index]
        np.abs(change, out=current.magnitudes[column])
        weighted_sum = weights[index, 4:] @ current.changes[column + 1 : column + 3]
        change += (weighted_sum + partial_sums[index]) >> TABLE_WEIGHT_BITS
    np.add(previous.levels, current.changes, out=current.levels)
    return current
