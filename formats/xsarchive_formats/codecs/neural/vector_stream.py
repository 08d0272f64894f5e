"""The per-group vectors of a normalised entry, quantised logarithmically in one entropy-coded stream.

Each row x of [group] values is predicted from up to three earlier rows A, B and C. With its step h,

    ln|x| = ln|A| + ln|B| - ln|C| + n h,

where the logarithm of a zero, or of an omitted row, counts as 0. The encoder predicts from decoded rows, so
each value is within half a step of the original, and zeros and signs are exact.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.bounded.backend import get_backend
from xsarchive_formats.codecs.bounded.model import STEP_UNIT
from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.errors import InputError

VECTORS_KEY = "vectors"
# The last rows of each state: the positive diagonal, then the row sums of the other positive stored elements
# and of the learned part.
SUM_NAMES = ("scatter/diagonal", "scatter/near", "scaling/scatter", "fission/near", "scaling/fission")
MAX_ERROR_CODE = 63

_MAX_LOG_VALUE = 700


class VectorStream(NamedTuple):
    """The decoded stream. Its arrays are shared between callers, and must not be modified."""

    rows: np.ndarray  # [state, row, group]: the extras, then the sums of SUM_NAMES
    steps: np.ndarray  # [row]
    remainder_step: float
    linear_values: np.ndarray  # [state, 1 + order, group]: the remainder, then the mean of each moment
    transfer_errors: np.ndarray  # [group]: as a fraction of the removal cross section

    def get_sums(self, state: int, name: str) -> np.ndarray:
        """Return the row sums [from] of the part `name`, one of `SUM_NAMES`, at the state index `state`."""
        return self.rows[state, SUM_NAMES.index(name) - len(SUM_NAMES)]


def read_family_counts(section: StoredSection) -> Mapping[str, int]:
    """Return the number of families of each extra in the stream of `section`; 0 for a [group] vector."""
    counts = section.meta.get("vector_extras")
    if type(counts) is not dict or any(type(count) is not int or count < 0 for count in counts.values()):
        raise section.make_damage_error("its vector_extras are not a map of counts")
    return counts


def read_vector_stream(section: StoredSection, state_count: int, group_count: int) -> VectorStream:
    """Decode the vectors of all states of an entry.

    Parameters
    ----------
    section : StoredSection
        An "entry" section with the codec "normalised".
    state_count, group_count : int
    """
    row_count = sum(max(1, count) for count in read_family_counts(section).values()) + len(SUM_NAMES)
    if VECTORS_KEY not in section:
        raise section.make_damage_error(f"array {VECTORS_KEY} is missing")
    stream = section.read_bytes(VECTORS_KEY)
    try:
        return _decode_stream(stream, (state_count, row_count, group_count), section.meta["order"] + 1)
    except InputError as error:
        raise section.make_damage_error(f"array {VECTORS_KEY}: {error}") from error


@lru_cache(maxsize=64)  # the error estimate reads each entry of a problem again
def _decode_stream(stream: bytes, shape: tuple[int, int, int], linear_count: int) -> VectorStream:
    state_count, row_count, group_count = shape
    reader, total_count = get_backend().reader_type(np.frombuffer(stream, np.uint8)), state_count * row_count
    steps = reader.read_naturals(row_count + linear_count, round(1 / STEP_UNIT)) * STEP_UNIT
    distances = reader.read_naturals(3 * total_count, total_count).reshape(3, -1).T
    indices = np.arange(total_count)[:, None]
    if (distances > indices).any():
        raise InputError("a row is predicted from a row before the first")
    reader.check_remaining(total_count)
    operands = np.where(distances > 0, indices - distances, total_count).tolist()  # the last row stays zero
    positions = reader.read_positions(total_count * group_count)
    sign_changes = reader.read_integers(len(positions))
    starts = positions.searchsorted(np.arange(total_count + 1) * group_count).tolist()
    signs = [np.zeros(group_count, np.int8)] * (total_count + 1)
    for index, (first, _, _) in enumerate(operands):
        signs[index] = signs[first]
        if starts[index] < starts[index + 1]:
            changes, part = np.zeros(group_count, np.int64), slice(starts[index], starts[index + 1])
            changes[positions[part] % group_count] = sign_changes[part]
            signs[index] = np.sign(signs[first] + changes.cumsum()).astype(np.int8)
    is_present = np.array(signs) != 0
    logs = np.zeros(is_present.shape)
    logs[is_present] = reader.read_series(is_present[:-1].sum(axis=1))
    logs[:-1] *= np.tile(steps[:row_count], state_count)[:, None]
    for index, (first, second, third) in enumerate(operands):
        logs[index] += (logs[first] + logs[second] - logs[third]) * is_present[index]
    if not abs(logs).max() < _MAX_LOG_VALUE:
        raise InputError("a value is out of range")
    levels = reader.read_series(np.full(state_count * linear_count, group_count))
    codes = reader.read_series(group_count).clip(0, MAX_ERROR_CODE)
    return VectorStream(
        (np.exp(logs) * signs)[:-1].reshape(shape),
        steps[:row_count],
        float(steps[row_count]),
        levels.reshape(state_count, linear_count, group_count).cumsum(axis=0) * steps[row_count:, None],
        np.exp2(1.0 - codes),
    )
