"""Self-shielding tables: one entry at one state, tabulated over the background cross section.

A table has one column z for each sigma-zero, in descending order. Column 0 is the entry's own data, the base.
Moment l of a matrix in column z is

    M_z[g, h] = values[z, l, e]               if (g, h) is the listed element e
              = row_factors[z, g] M_0[g, h]   otherwise

which is also a scaled base plus a sparse residual, so that no matrix has to be rebuilt:

    M_z[g, h] = row_factors[z, g] M_0[g, h] + R_z[g, h]
    R_z[e]    = values[z, l, e] - row_factors[z, g] values[0, l, e]
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from xsarchive_formats.errors import InputError

# A sigma-zero of at least this many barns is infinite dilution.
INFINITE_DILUTION = 1e9


@dataclass(frozen=True, eq=False)
class MatrixTable:
    """The dependence of a [moment, from, to] matrix on sigma-zero.

    Attributes
    ----------
    sources, sinks : np.ndarray
        Incoming and outgoing group of each listed element, int64, shape (element,), in strictly ascending
        order of (source, sink).
    values : np.ndarray
        The listed elements, float64, shape (column, moment, element). Column 0 repeats the base.
    row_factors : np.ndarray
        Factors on the base for all other elements, float64, shape (column, from). Column 0 is 1.
    """

    sources: np.ndarray
    sinks: np.ndarray
    values: np.ndarray
    row_factors: np.ndarray

    @classmethod
    def from_columns(cls, columns: Sequence[np.ndarray]) -> Self:
        """Build the exact table of one dense (moment, from, to) array for each column."""
        is_changed = np.zeros(columns[0].shape[1:], bool)
        for column in columns[1:]:
            is_changed |= (column != columns[0]).any(axis=0)
        sources, sinks = np.nonzero(is_changed)
        values = np.stack([column[:, sources, sinks] for column in columns])
        return cls(sources, sinks, values, np.ones((len(columns), len(is_changed))))

    @classmethod
    def from_row_factors(cls, row_factors: np.ndarray, moment_count: int = 1) -> Self:
        """Build a table that only scales rows, by `row_factors` of shape (column, from)."""
        no_indices = np.empty(0, np.int64)
        return cls(no_indices, no_indices, np.empty((len(row_factors), moment_count, 0)), row_factors)

    @property
    def nbytes(self) -> int:
        return self.sources.nbytes + self.sinks.nbytes + self.values.nbytes + self.row_factors.nbytes

    def expand_column(self, base: np.ndarray, column: int) -> np.ndarray:
        """Return the dense (moment, from, to) matrix of `column`, given the dense `base` of that shape."""
        matrix = base * self.row_factors[column, :, None]
        matrix[:, self.sources, self.sinks] = self.values[column, : len(base)]
        return matrix

    def compute_residuals(self, moment: int) -> np.ndarray:
        """Return the residuals R of `moment`, shape (column, element). Column 0 is zero."""
        return self.values[:, moment] - self.row_factors[:, self.sources] * self.values[0, moment]

    def compute_row_sums(self, base_row_sums: np.ndarray) -> np.ndarray:
        """Return the P0 row sums, shape (column, from), given those of the base, shape (from,)."""
        group_count = len(base_row_sums)
        residual_sums = [np.bincount(self.sources, row, group_count) for row in self.compute_residuals(0)]
        return self.row_factors * base_row_sums + residual_sums

    def check_consistency(self, name: str, column_count: int, moment_count: int, group_count: int) -> None:
        """Raise InputError, naming the table `name`, unless it has these dimensions and is finite."""
        _check_array(f"{name} values", self.values, (column_count, moment_count, len(self.sources)))
        _check_array(f"{name} row factors", self.row_factors, (column_count, group_count))
        _check_array(f"{name} sinks", self.sinks, self.sources.shape)
        indices = np.stack([self.sources, self.sinks])
        positions = self.sources * group_count + self.sinks
        if ((indices < 0) | (indices >= group_count)).any() or (np.diff(positions) <= 0).any():
            raise InputError(f"{name} elements must be distinct, ascending and within {group_count} groups")
        if (self.row_factors[0] != 1).any():
            raise InputError(f"{name} row factors of column 0 must be 1")


@dataclass(frozen=True, eq=False)
class ShieldingTable:
    """One entry at one state, for each sigma-zero in `EntryInfo.sigma_zeros`.

    Attributes
    ----------
    total : np.ndarray
        Total cross section in barns, weighted with each flux moment, shape (column, flux moment, group).
        `total[0, 0]` repeats the base. The number of flux moments is independent of the Legendre order.
    scatter : MatrixTable
        Scattering moments, without the consistent-P term on their diagonals.
    fission : MatrixTable or None
        The fission matrix, as one moment. None if the entry is not fissile. If the base is a production
        vector and a spectrum, the table has only row factors.
    extras : Mapping[str, np.ndarray]
        The extras that depend on sigma-zero, shape (column, *base shape). Column 0 repeats the base.
    """

    total: np.ndarray
    scatter: MatrixTable
    fission: MatrixTable | None = None
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def column_count(self) -> int:
        return len(self.total)

    @property
    def nbytes(self) -> int:
        parts = [self.total, self.scatter, self.fission, *self.extras.values()]
        return sum(part.nbytes for part in parts if part is not None)

    def truncate_moments(self, order: int) -> Self:
        """Return the table with the scattering moments up to Legendre order `order`."""
        return replace(self, scatter=replace(self.scatter, values=self.scatter.values[:, : order + 1]))

    def check_consistency(self, name: str, column_count: int, moment_count: int, group_count: int) -> None:
        """Raise InputError, naming the entry `name`, unless the table has these dimensions and is finite."""
        flux_moment_count = max(1, self.total.shape[1]) if self.total.ndim == 3 else 1
        _check_array(f"{name}: shielded total", self.total, (column_count, flux_moment_count, group_count))
        self.scatter.check_consistency(f"{name}: shielded scatter", column_count, moment_count, group_count)
        if self.fission is not None:
            self.fission.check_consistency(f"{name}: shielded fission", column_count, 1, group_count)
        for key, array in self.extras.items():
            _check_array(f"{name}: shielded extra {key!r}", array, (column_count, *array.shape[1:]))


def _check_array(name: str, array: np.ndarray, expected_shape: tuple[int, ...]) -> None:
    if array.shape != expected_shape:
        raise InputError(f"{name} has shape {array.shape}, expected {expected_shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} is not finite at index {np.argwhere(~np.isfinite(array))[0].tolist()}")
