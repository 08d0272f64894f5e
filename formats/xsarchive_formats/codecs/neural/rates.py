"""Reaction-rate vectors: a matrix summed over ranges of outgoing groups, quantised logarithmically.

    R[b, g'] = sum_{g in range b} M[g', g],    code = round(ln(R) / h)

The ranges are either bands, whose rates scale a network's output, or finer windows, whose rates test it.
Decoded band rates are renormalised to the stored row sums, sum_g M[g', g].
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.codecs.bounded import decode_scatter, get_stream_key
from xsarchive_formats.codecs.neural.vector_stream import read_vector_stream
from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.data.factored import FactoredMatrix, LowRankBlock
from xsarchive_formats.errors import InputError

OPERATORS = ("scatter", "fission")

_MAX_LOG_RATE = 80  # within float32
_MAX_RATE_COUNT = 400_000_000


class BandRates(NamedTuple):
    """The rate from each incoming group into each range of outgoing groups, in cross-section units."""

    edges: np.ndarray  # [range + 1]: the first outgoing group of each range, then the number of groups
    vectors: np.ndarray  # [range, from]

    def to_matrix(self, downscatter: bool) -> FactoredMatrix:
        """Build the matrix that assigns to every outgoing group the rate into its whole range.

        Each low-rank block covers four ranges, which the kernels evaluate in one pass over the flux.

        Parameters
        ----------
        downscatter : bool
            Split the blocks so that none reads a group in or below its own ranges (in energy) unless that
            group has a non-zero rate into them.
        """
        group_count = self.vectors.shape[1]
        blocks = []
        for first in range(0, len(self.vectors), 4):
            ranges = range(first, min(first + 4, len(self.vectors)))
            common_end = self.edges[first] if downscatter else group_count
            blocks.append(self._build_block(ranges, 0, common_end))
            for index in ranges if downscatter else ():
                range_start = self.edges[index]
                blocks += [
                    self._build_block([index], common_end, range_start),
                    self._build_block([index], range_start, group_count),
                ]
        return FactoredMatrix.from_parts(group_count, blocks=list(filter(None, blocks)), dtype=np.float32)

    def _build_block(self, ranges: Sequence[int], first: int, end: int) -> LowRankBlock | None:
        nonzero_ranges = np.array([index for index in ranges if self.vectors[index, first:end].any()])
        if not len(nonzero_ranges):
            return None
        sources = first + np.flatnonzero(self.vectors[nonzero_ranges, first:end].any(axis=0))
        sinks = np.arange(self.edges[nonzero_ranges[0]], self.edges[nonzero_ranges[-1] + 1])
        outgoing = (self.edges[nonzero_ranges, None] <= sinks) & (
            sinks < self.edges[nonzero_ranges + 1, None]
        )
        return LowRankBlock(
            int(sources[0]),
            int(sinks[0]),
            self.vectors[nonzero_ranges, sources[0] : sources[-1] + 1],
            outgoing,
        )


def has_rates(section: StoredSection, operator: str) -> bool:
    """Test whether a network predicts a part of `operator` for the entry in `section`."""
    return f"scaling/{operator}/edges" in section


def normalise_rows(row_sums: np.ndarray, target_sums: np.ndarray) -> np.ndarray:
    """Return the factors [from] that scale `row_sums` to `target_sums`; 0 for an empty row."""
    return np.divide(target_sums, row_sums, out=np.zeros(len(row_sums)), where=row_sums > 0)


def read_band_rates(
    section: StoredSection, operator: str, state_count: int, group_count: int, state: int
) -> BandRates:
    """Read the band rates, which scale a network's output.

    Parameters
    ----------
    section : StoredSection
        An "entry" section.
    operator : str
        One of `OPERATORS`.
    state_count, group_count : int
    state : int
        The state index; see `EntryInfo.grid`.
    """
    key = f"scaling/{operator}"
    edges = read_edges(section, f"{key}/edges", group_count)
    shape = (state_count, len(edges) - 1, group_count)
    if section.meta["codec"] == "normalised":
        sums = read_vector_stream(section, state_count, group_count).get_sums(state, key)
        table = _read_stream_table(section, key, shape, state)
    else:
        sums = section.read_array(f"{key}/sums", (state_count, group_count))[state].astype(np.float64)
        table = _read_table(section, "scaling", operator, shape, state)
    if sums.min() < 0:
        raise section.make_damage_error(f"a {operator} rate is negative")
    return BandRates(edges, table * normalise_rows(table.sum(axis=0), sums))


def read_window_rates(
    section: StoredSection, operator: str, state_count: int, group_count: int, state: int
) -> BandRates:
    """Read the window rates, which the scaling does not use and which therefore test a network.

    Parameters are as in `read_band_rates`.
    """
    bands = read_band_rates(section, operator, state_count, group_count, state)
    edges = read_edges(section, f"trust/{operator}/edges", group_count)
    implied = section.read_array(f"trust/{operator}/implied", (len(bands.vectors),)).astype(np.int64)
    first_windows = np.searchsorted(edges, bands.edges)
    if (edges[first_windows] != bands.edges).any() or (
        (implied < first_windows[:-1]) | (implied >= first_windows[1:])
    ).any():
        raise section.make_damage_error(f"the {operator} windows do not fit the bands")
    stored = np.delete(np.arange(len(edges) - 1), implied)
    shape = (state_count, len(stored), group_count)
    if section.meta["codec"] == "normalised":
        band_rates = np.repeat(bands.vectors, np.diff(first_windows), axis=0)[stored]
        table = _read_stream_table(section, f"trust/{operator}", shape, state) * band_rates
    else:
        table = _read_table(section, "trust", operator, shape, state)
    vectors = np.zeros((len(edges) - 1, group_count))
    vectors[stored] = table
    vectors[implied] = bands.vectors - np.add.reduceat(vectors, first_windows[:-1])
    return BandRates(edges, vectors.astype(np.float32))


def read_edges(section: StoredSection, key: str, group_count: int) -> np.ndarray:
    """Read the array `key` of `section`, and check that it ascends strictly from 0 to `group_count`."""
    edges = section.read_array(key, (None,), max_size=group_count + 1).astype(np.int64)
    if len(edges) < 2 or edges[0] != 0 or edges[-1] != group_count or (np.diff(edges) <= 0).any():
        raise section.make_damage_error(f"array {key} does not divide the {group_count} groups")
    return edges


def encode_zigzag(signed: np.ndarray) -> np.ndarray:
    """Map `signed` 0, -1, 1, -2, ... to 0, 1, 2, 3, ..., in the smallest sufficient unsigned type."""
    values = signed.astype(np.int64)
    codes = np.where(values < 0, -2 * values - 1, 2 * values)
    return codes.astype(np.min_scalar_type(codes.max(initial=0)))


def decode_zigzag(codes: np.ndarray) -> np.ndarray:
    """Convert the `codes` of `encode_zigzag` to signed int64 values."""
    values = codes.astype(np.int64)
    return (values >> 1) ^ -(values & 1)


def _read_stream_table(
    section: StoredSection, key: str, shape: tuple[int, int, int], state: int
) -> np.ndarray:
    """Read one state of the table, of `shape` (state, range, from), in the bounded streams under `key`."""
    state_count, range_count, group_count = shape
    table = np.zeros((range_count, group_count))
    if get_stream_key(key, state) in section:
        try:
            matrix = decode_scatter(section, key, group_count, state, 0, state_count)[0]
        except InputError as error:
            raise section.make_damage_error(f"{key}: {error}") from error
        if len(matrix.blocks) or matrix.starts[range_count] < len(matrix.values) or (matrix.values < 0).any():
            raise section.make_damage_error(f"{key} is not a table of {range_count} non-negative columns")
        table[matrix.get_sinks(), matrix.sources] = matrix.values
    return table


def _read_table(
    section: StoredSection, component: str, operator: str, shape: tuple[int, int, int], state: int
) -> np.ndarray:
    """Read one state of a rate table of the "neural" codec, whose `shape` is (state, range, from)."""
    key, steps = f"{component}/{operator}", section.meta.get("log_steps")
    step = steps.get(component) if isinstance(steps, dict) else None
    if not (isinstance(step, float) and 0 < step < 1):
        raise section.make_damage_error(f"it has no valid log step for the {component} rates")
    limits.check_limit("the number of an entry's rates", math.prod(shape), _MAX_RATE_COUNT)
    bits = section.read_array(f"{key}/present", (*shape[:2], (shape[2] + 7) // 8))[state].astype(np.uint8)
    codes = (
        decode_zigzag(section.read_array(f"{key}/codes", shape)[: state + 1])
        .sum(axis=0)
        .cumsum(axis=0)
        .cumsum(axis=1)
    )
    logs = np.where(np.unpackbits(bits, axis=1, count=shape[2]), codes * step, -np.inf)
    if logs.max(initial=0) > _MAX_LOG_RATE:
        raise section.make_damage_error(f"a rate in {key} is out of range")
    return np.exp(logs)
