"""The field types of an integer stream. StreamReader inverts the methods of StreamWriter."""

import numpy as np

from xsarchive_formats.codecs.bounded import entropy
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.ragged import compute_offsets, concatenate_ranges

_MAX_DIFFERENCE_ORDER = 3  # in a series
_DROPPED_BITS = 29  # low mantissa bits of a float64; the remainder has float32 precision


def encode_float_bits(values: np.ndarray) -> np.ndarray:
    """Round float64 `values` to 24 significant bits, keeping their exponent range, as int64 codes."""
    magnitudes = (np.abs(values).view(np.int64) + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS
    return np.where(values < 0, -magnitudes, magnitudes)


def decode_float_bits(codes: np.ndarray) -> np.ndarray:
    """Convert the int64 `codes` of `encode_float_bits` to float64 values."""
    return np.copysign(np.left_shift(abs(codes), _DROPPED_BITS).view(np.float64), codes)


def _compute_interleaved_order(counts: np.ndarray) -> np.ndarray:
    """Return the permutation that takes the first item of every row, then the second, and so on."""
    return np.argsort(concatenate_ranges(0, counts).astype(np.uint16), kind="stable")


def _check_maximum(value: int, maximum: int) -> int:
    if value > maximum:
        raise InputError(f"a stream contains {value:,}, expected at most {maximum:,}")
    return value


class StreamWriter:
    """Accumulates fields of integers for entropy coding."""

    def __init__(self) -> None:
        self._fields: list[np.ndarray] = []

    def to_bytes(self) -> np.ndarray:
        """Entropy-code all fields, as a uint8 array."""
        return entropy.encode_integers(np.concatenate(self._fields))

    def write_integers(self, values: np.ndarray | list[int]) -> None:
        """Append signed `values` with magnitudes below 2**40, in row-major order."""
        self._fields.append(np.asarray(values, np.int64).ravel())

    def write_nested(self, inner: "StreamWriter") -> None:
        """Append the fields of `inner`, preceded by their integer count so that a reader can skip them."""
        self.write_naturals([sum(map(len, inner._fields))])
        self._fields += inner._fields

    def write_naturals(self, values: np.ndarray | list[int]) -> None:
        """Append non-negative `values`, mapping 0, 1, 2, 3, ... to 0, 1, -1, 2, ..."""
        values = np.asarray(values, np.int64)
        self.write_integers(np.where(values & 1, (values + 1) >> 1, -(values >> 1)))

    def write_series(self, values: np.ndarray, lengths: np.ndarray | None = None) -> None:
        """Append runs of smooth values, each with the difference order that minimises its estimated size.

        Parameters
        ----------
        values : ndarray of int, shape (sum(lengths),)
        lengths : ndarray of int, shape (run,), optional
            By default all values form one run.
        """
        lengths = np.array([len(values)]) if lengths is None else lengths
        position, run = concatenate_ranges(0, lengths), np.repeat(np.arange(len(lengths)), lengths)
        differences = [values]
        for order in range(1, _MAX_DIFFERENCE_ORDER + 1):
            differences.append(
                np.where(position >= order, np.diff(differences[-1], prepend=0), differences[-1])
            )
        orders = np.argmin([np.bincount(run, np.log2(1 + abs(v)), len(lengths)) for v in differences], axis=0)
        selected = np.choose(orders[run], differences)
        self.write_naturals(orders)
        self.write_integers(selected[position == 0])
        self.write_integers(selected[position > 0])

    def write_positions(self, positions: np.ndarray) -> None:
        """Append the count of the strictly ascending `positions`, then the gaps between them."""
        self.write_naturals([len(positions)])
        self.write_naturals(np.diff(positions, prepend=-1) - 1)

    def write_run_edges(self, edges: np.ndarray, group_count: int) -> None:
        """Append the edges of the runs of a sparsity pattern.

        Parameters
        ----------
        edges : ndarray of int, shape (edge,)
            `row * (group_count + 1) + column`, ascending, with an even count in each row.
        group_count : int
        """
        rows, columns = np.divmod(edges, group_count + 1)
        counts = np.bincount(rows, minlength=group_count)
        self.write_series(counts // 2)
        self.write_integers(np.diff(columns[_compute_interleaved_order(counts)], prepend=0))


class StreamReader(entropy.IntegerDecoder):
    """Reads and validates the fields that a StreamWriter wrote."""

    def read_naturals(self, count: int, maximum: int = 1 << 41) -> np.ndarray:
        """Read `count` non-negative integers; raise InputError if one exceeds `maximum`."""
        signed_codes = self.read_integers(count)
        if count == 0:
            return signed_codes
        values = 2 * abs(signed_codes) - (signed_codes > 0)
        _check_maximum(values.max(), maximum)
        return values

    def read_natural(self, maximum: int = 1 << 41) -> int:
        """Read one non-negative integer; raise InputError if it exceeds `maximum`."""
        signed_code = self.read_integers(1).item()
        return _check_maximum(2 * abs(signed_code) - (signed_code > 0), maximum)

    def read_series(self, lengths: np.ndarray | int) -> np.ndarray:
        """Read runs of the given `lengths`, concatenated. An integer denotes a single run."""
        lengths = np.atleast_1d(lengths)
        self.check_remaining(int(lengths.sum()))
        orders = self.read_naturals(len(lengths), _MAX_DIFFERENCE_ORDER)
        position = concatenate_ranges(0, lengths)
        values = np.empty(len(position), np.int64)
        values[position == 0] = self.read_integers(int(np.count_nonzero(lengths)))
        values[position > 0] = self.read_integers(int(np.count_nonzero(position)))
        order, start = np.repeat(orders, lengths), np.arange(len(position)) - position
        for level in range(orders.max(initial=0), 0, -1):
            summed = (order >= level) & (position >= level - 1)
            totals = compute_offsets(values * summed)
            values = np.where(summed, totals[1:] - totals[start], values)
        return values

    def read_positions(self, end: int) -> np.ndarray:
        """Read ascending positions; raise InputError unless all are below `end`."""
        gaps = self.read_naturals(self.read_natural(end), end)
        if len(gaps) == 0:
            return gaps
        positions = np.cumsum(gaps + 1) - 1
        if not 0 <= positions.min() <= positions.max() < end:
            raise InputError("an element lies outside its matrix")
        return positions

    def read_run_edges(self, group_count: int) -> np.ndarray:
        """Read the edges of `StreamWriter.write_run_edges` for a matrix of `group_count` rows."""
        counts = 2 * self.read_series(group_count)
        if not 0 <= counts.min() <= counts.max() <= group_count + 1:
            raise InputError(f"a row has a run count outside 0 to {(group_count + 1) // 2}")
        interleaved = np.cumsum(self.read_integers(int(counts.sum())))
        columns = np.empty_like(interleaved)
        columns[_compute_interleaved_order(counts)] = interleaved
        edges = np.repeat(np.arange(group_count) * (group_count + 1), counts) + columns
        if ((columns < 0) | (columns > group_count)).any() or (np.diff(edges) <= 0).any():
            raise InputError("the runs of a row overlap or extend outside the matrix")
        return edges
