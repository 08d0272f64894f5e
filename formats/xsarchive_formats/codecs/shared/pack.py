"""A pack: the quantised states of few-group entries, as a table of one column for each non-zero value.

With the step h, a column's kind gives the value of its integer code c:

    float     the float64 whose bits are c << 29
    decimal   (10^(d-1) + c mod n) 10^(c // n),  n = 9 10^(d-1),  for d significant digits
    lattice   exp(c h)
    ratio     c h |P0|,  for a higher moment
    integer   c

The first three have a separate sign, which may be 0. A row's integer shift then moves its lattice elements,
in proportion to their magnitudes, so that the row has its exact sum.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.bounded.model import STEP_UNIT
from xsarchive_formats.codecs.bounded.stream import decode_float_bits
from xsarchive_formats.codecs.shared.layout import Layout, build_operators, count_values, split_values
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.source import EntryOperators

MAX_STATE_SIZE = 1 << 20  # values, including zeros
SHIFT_UNIT = 2.0**-23  # of the sum of a row's magnitudes
MAX_DECIMAL_DIGITS = 7


class ColumnKind(IntEnum):
    """The kind `INTEGER + d` is a decimal number of d significant digits."""

    FLOAT = 0
    LATTICE = 1
    RATIO = 2
    INTEGER = 3


class Pack(NamedTuple):
    """The decoded contents of a pack section. A state index is row-major over `shape`."""

    layout: Layout  # "scatter", "shifts/scatter", the same for a fission matrix, and the vectors
    shape: tuple[int, ...]  # the number of member entries, then the lengths of their state axes
    step_code: int  # in units of `STEP_UNIT`
    positions: np.ndarray  # [column], ascending: indices into the values of `layout`
    kinds: np.ndarray  # [column]
    signs: np.ndarray  # [column, state]
    codes: np.ndarray  # [column, state]

    def select_members(self, members: list[int]) -> "Pack":
        """Return the pack of these `members` alone. They decode to the same values."""
        signs, codes = (
            array.reshape(len(array), self.shape[0], array.shape[1] // self.shape[0])[:, members]
            for array in (self.signs, self.codes)
        )
        shape = (len(codes), codes.shape[1] * codes.shape[2])
        return self._replace(
            shape=(len(members), *self.shape[1:]), signs=signs.reshape(shape), codes=codes.reshape(shape)
        )

    def expand_arrays(self, states: slice) -> dict[str, np.ndarray]:
        """Return the arrays of `layout` for some `states`, each with a leading state axis."""
        codes = self.codes[:, states]
        values = np.zeros((codes.shape[1], count_values(self.layout)))
        values[:, self.positions] = (
            dequantise_codes(codes, self.kinds, self.step_code * STEP_UNIT) * self.signs[:, states]
        ).T
        is_ratio = np.zeros(values.shape[1], bool)
        is_ratio[self.positions] = self.kinds == ColumnKind.RATIO
        arrays = split_values(self.layout, values)
        scatter = arrays["scatter"]
        scatter[:, 1:] *= np.where(split_values(self.layout, is_ratio)["scatter"][1:], abs(scatter[:, :1]), 1)
        for name in {"scatter", "fission"} & arrays.keys():
            movable, units = measure_rows(arrays[name][:, 0], name == "scatter")
            sums = movable.sum(axis=2)
            fractions = np.divide(
                arrays[f"shifts/{name}"] * units, sums, np.zeros(sums.shape), where=sums > 0
            )
            arrays[name][:, 0] += movable * fractions[..., None]
        return arrays

    def expand_state(self, state: int, order: int) -> EntryOperators:
        """Decode the moments up to `order` of the pack's state index `state`."""
        arrays = {name: array[0, ...] for name, array in self.expand_arrays(slice(state, state + 1)).items()}
        scatter = tuple(map(FactoredMatrix.from_dense, arrays["scatter"][: order + 1]))
        fission = FactoredMatrix.from_dense(arrays["fission"][0]) if "fission" in arrays else None
        return build_operators(arrays, scatter, fission)


def measure_rows(matrices: np.ndarray, has_diagonal: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the magnitudes that shifts move, shape (state, from, to), and the unit of each row's shift."""
    magnitudes = abs(matrices)
    units = SHIFT_UNIT * magnitudes.sum(axis=2)
    return magnitudes * (1 - has_diagonal * np.eye(matrices.shape[1])), units


def dequantise_codes(codes: np.ndarray, kinds: np.ndarray, step: float) -> np.ndarray:
    """Return the values of `codes`, shape (column, state), before their signs and the factor P0 of ratios."""
    values = codes.astype(np.float64)
    for kind in np.unique(kinds).tolist():
        selected = codes[is_kind := kinds == kind]
        if kind == ColumnKind.FLOAT:
            values[is_kind] = decode_float_bits(selected)
        elif kind == ColumnKind.LATTICE:
            values[is_kind] = np.exp(selected * step)
        elif kind == ColumnKind.RATIO:
            values[is_kind] = selected * step
        elif kind > ColumnKind.INTEGER:
            first = 10 ** (kind - ColumnKind.INTEGER - 1)
            exponents, offsets = np.divmod(selected, 9 * first)
            # Powers of ten up to 1e22 are exact, so a division then gives the nearest float64.
            powers, mantissas = 10.0 ** abs(exponents), first + offsets
            values[is_kind] = np.where(exponents < 0, mantissas / powers, mantissas * powers)
    return values
