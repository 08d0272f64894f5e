"""The cases of a study: a grid, a table or a seeded sample, in batches of neighbouring cases."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import check_count

MAX_CASES = 1_000_000
_MAX_BATCH_SIZE = 25  # cases; a batch is solved by one worker, warm-started, and saved as one chunk

BatchSlices = tuple[slice, ...]


class ValueRange(NamedTuple):
    """A continuous range of parameter values from `low` to `high`."""

    low: float
    high: float
    logarithmic: bool = False

    def interpolate_values(self, fractions: np.ndarray) -> np.ndarray:
        """Map `fractions` in [0, 1] to values in the range, linearly or geometrically."""
        if self.logarithmic:
            return self.low * (self.high / self.low) ** fractions
        return self.low + (self.high - self.low) * fractions


def parse_values(name: str, specification: str | ArrayLike) -> np.ndarray | ValueRange:
    """Parse the values of one parameter.

    Parameters
    ----------
    name : str
        The parameter's name, for error messages.
    specification : str or array_like
        Distinct numbers, or the text A,B,C or LOW:HIGH:COUNT[:log] or LOW:HIGH[:log].

    Returns
    -------
    ndarray or ValueRange
        The values as a 1-D array, or a range if no COUNT is given.
    """
    try:
        if isinstance(specification, str) and ":" in specification:
            return _parse_range(name, specification)
        values = np.array(
            specification.split(",") if isinstance(specification, str) else specification, np.float64, ndmin=1
        )
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name}: expected A,B,C or LOW:HIGH:COUNT or LOW:HIGH, not {specification!r}"
        ) from error
    if values.ndim != 1 or not 0 < len(values) == len(np.unique(values)):
        raise InputError(f"{name}: expected a list of distinct numbers, not {specification!r}")
    return values


def _parse_range(name: str, text: str) -> np.ndarray | ValueRange:
    tokens = [word.strip() for word in text.lower().split(":")]
    logarithmic = tokens[-1] == "log"
    low, high, *counts = tokens[: len(tokens) - logarithmic]
    value_range = ValueRange(float(low), float(high), logarithmic)
    if not (math.isfinite(value_range.high - value_range.low) and value_range.low != value_range.high):
        raise InputError(f"{name}: the ends of {text!r} must be finite and differ")
    if logarithmic and min(value_range.low, value_range.high) <= 0:
        raise InputError(f"{name}: the ends of the logarithmic range {text!r} must be above 0")
    if not counts:
        return value_range
    if len(counts) > 1 or not counts[0].isdecimal() or int(counts[0]) < 2:
        raise InputError(
            f"{name}: in LOW:HIGH:COUNT, COUNT must be an integer of 2 or more, but got {text!r}"
        )
    limits.check_limit("the number of cases", int(counts[0]), MAX_CASES)
    # Rounded, so that a value can be selected as it would be typed: 1.3, not 1.3000000000000003.
    return parse_values(
        name,
        [
            float(f"{value:.13g}")
            for value in value_range.interpolate_values(np.linspace(0, 1, int(counts[0])))
        ],
    )


@dataclass(frozen=True, eq=False)
class StudyDesign:
    """The values of each parameter: the axes of a grid, or the columns of a list of cases."""

    values: tuple[np.ndarray, ...]
    is_list: bool
    chunk: tuple[int, ...]  # shape of a batch; independent of the worker count, so the results are too

    @classmethod
    def from_grid(cls, axes: Sequence[np.ndarray]) -> Self:
        """Return the Cartesian product of `axes`, one 1-D array of values per parameter."""
        case_count = math.prod(map(len, axes))
        limits.check_limit("the number of cases", case_count, MAX_CASES)
        remaining_size, chunk = _compute_batch_size(case_count), []
        for axis in reversed(axes):
            chunk.append(math.ceil(len(axis) / math.ceil(len(axis) / remaining_size)))
            remaining_size //= chunk[-1]
        return cls(tuple(axes), False, tuple(reversed(chunk)))

    @classmethod
    def from_table(cls, columns: Sequence[np.ndarray], axes: Sequence[np.ndarray]) -> Self:
        """Return each row of `columns`, in order, combined with every point of the grid `axes`."""
        case_count = len(columns[0]) * math.prod(map(len, axes))
        limits.check_limit("the number of cases", case_count, MAX_CASES)
        rows, *others = (grid.ravel() for grid in np.meshgrid(range(len(columns[0])), *axes, indexing="ij"))
        return cls((*(column[rows] for column in columns), *others), True, (_compute_batch_size(case_count),))

    @classmethod
    def from_sample(cls, choices: Sequence[np.ndarray | ValueRange], case_count: int, seed: int) -> Self:
        """Return a Latin hypercube: each of `case_count` equal strata of each parameter has one case.

        Parameters
        ----------
        choices : sequence of ndarray or ValueRange
            The discrete values or the range of each parameter.
        case_count : int
            Number of cases.
        seed : int
            Random seed.
        """
        check_count("samples", case_count)
        check_count("seed", seed, minimum=0)
        limits.check_limit("the number of cases", case_count, MAX_CASES)
        rng = np.random.default_rng(seed)
        fractions = np.stack(
            [(rng.permutation(case_count) + rng.random(case_count)) / case_count for _ in choices], axis=1
        )
        columns = _sort_into_clusters(fractions, _compute_batch_size(case_count)).T
        values = (
            choice.interpolate_values(column)
            if isinstance(choice, ValueRange)
            else choice[(column * len(choice)).astype(int)]
            for choice, column in zip(choices, columns, strict=True)
        )
        return cls(tuple(values), True, (_compute_batch_size(case_count),))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array with one element per case."""
        return (len(self.values[0]),) if self.is_list else tuple(map(len, self.values))

    def iterate_batches(self) -> Iterator[BatchSlices]:
        """Iterate over the batches, each a tuple of slices into an array of shape `shape`."""
        return product(
            *(
                [slice(first, min(first + step, length)) for first in range(0, length, step)]
                for length, step in zip(self.shape, self.chunk, strict=True)
            )
        )

    def get_cases(self, batch: BatchSlices) -> np.ndarray:
        """Return the parameter values of `batch`, of shape (cases, parameters), in C order."""
        if self.is_list:
            return np.stack([column[batch] for column in self.values], axis=1)
        return np.array(list(product(*(axis[part] for axis, part in zip(self.values, batch, strict=True)))))


def find_independent_columns(columns: Sequence[np.ndarray]) -> list[int]:
    """Return the indices of the `columns`, each of shape (cases,), that no earlier one determines.

    A constant column is omitted, and so is a density that has one value for each temperature to its left.
    """
    indices: list[int] = []
    for index, column in enumerate(columns):
        if np.ptp(column) and not any(
            len(np.unique(columns[earlier] + 1j * column)) == len(np.unique(columns[earlier]))
            for earlier in indices
        ):
            indices.append(index)
    return indices


def order_by_proximity(cases: np.ndarray) -> list[int]:
    """Return a greedy nearest-neighbour ordering of `cases`, of shape (cases, parameters)."""
    spread = np.ptp(cases, axis=0)
    scaled = cases / np.where(spread > 0, spread, 1)
    order, unvisited = [0], list(range(1, len(cases)))
    while unvisited:
        order.append(
            unvisited.pop(int(np.square(scaled[unvisited] - scaled[order[-1]]).sum(axis=1).argmin()))
        )
    return order


def _compute_batch_size(case_count: int) -> int:
    return min(_MAX_BATCH_SIZE, math.isqrt(case_count))


def _sort_into_clusters(points: np.ndarray, size: int) -> np.ndarray:
    """Reorder `points` so that each run of `size` points is a leaf of a k-d tree."""
    if len(points) <= size:
        return points
    points = points[np.argsort(points[:, np.ptp(points, axis=0).argmax()])]
    split_index = math.ceil(len(points) / size) // 2 * size
    return np.concatenate(
        [_sort_into_clusters(points[:split_index], size), _sort_into_clusters(points[split_index:], size)]
    )
