"""The terms of a shielded mixture, computed from its weights and sigma-zeros whenever they are needed.

A *part* is one stored state of an entry. With the weights w_z[g] of the columns of its self-shielding table,
the factor of each of its matrices is one of

    1,    w_z[g] for one column z,    sum_z w_z[g] f_z[g] for stored factors f_z.

A part's *directory* for one operator lists those matrices. It is read-only and shared by all mixtures:

    int64 [DIRECTORY_HEADER_COUNT + term * DIRECTORY_TERM_FIELD_COUNT]

Its addresses are relative to a base address, which is 0 under Python. The kernels allocate nothing.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.pointers import as_pointer, get_address, offset_pointer, to_int64, view_array
from xsarchive_runtime.materials.shielding import SCALE_ROW_COUNT, compute_column_weights
from xsarchive_runtime.operators.program_builder import get_shared_program
from xsarchive_runtime.operators.row_kernels import (
    TERM_FACTOR,
    TERM_FIELD_COUNT,
    TERM_PROGRAM,
    TERM_WEIGHT,
    write_term,
)
from xsarchive_runtime.operators.term_table import LazyTerms, TermTable
from xsarchive_runtime.operators.terms import Term

# The header of a directory. COLUMN_COUNT is 0 without a table. The addresses are of the float64 arguments of
# `compute_column_weights`.
TERM_COUNT, COLUMN_COUNT, SIGMA_ZEROS, CURVE = range(4)
DIRECTORY_HEADER_COUNT = 4
# A term: the address of its program; z, or -1; the address of f, float64 [column, group], or 0.
PROGRAM, COLUMN, COLUMN_FACTORS = range(3)
DIRECTORY_TERM_FIELD_COUNT = 3


class StoredTerm(NamedTuple):
    """A matrix of a part, and how its factor depends on sigma-zero."""

    matrix: FactoredMatrix
    column: int = -1  # z, if the factor is w_z
    column_factors: np.ndarray | None = None  # f, C-contiguous float64 [column, group]


class TermDirectory:
    """Owns the directory of one part and operator.

    Parameters
    ----------
    terms : Sequence[StoredTerm]
    table : tuple of numpy.ndarray
        Empty, or the part's `sigma_zeros` and `curve` as `compute_column_weights` takes them, C-contiguous.
    """

    def __init__(self, terms: Sequence[StoredTerm], table: tuple[np.ndarray, ...] = ()) -> None:
        self.terms, self.table = terms, table
        # The matrices keep their shared programs alive.
        addresses = [get_shared_program(term.matrix).address for term in terms]
        self.matrices = {address: term.matrix for address, term in zip(addresses, terms, strict=True)}
        fields = [
            len(terms),
            *((len(table[0]), *(array.ctypes.data for array in table)) if table else (0, 0, 0)),
        ]
        for address, (_, column, factors) in zip(addresses, terms, strict=True):
            fields += [address, column, 0 if factors is None else factors.ctypes.data]
        self._fields = np.array(fields, np.int64)
        self.address = self._fields.ctypes.data

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy the data and not the addresses."""
        return TermDirectory, (self.terms, self.table)


class MixtureRecord(NamedTuple):
    """One operator of a mixture, inside a kernel. The arrays are pointers."""

    base_address: int
    group_count: int
    part_count: int
    directories: Any  # int64 [part]: relative addresses
    weights: Any  # float64 [part]: the density times the interpolation weight of the state
    sigma_zero_rows: Any  # int64 [part]: its row of `sigma_zero`, or -1 if its table has one column or none
    sigma_zero: Any  # float32 [row, group], in barns


@kernel
def count_mixture_terms(record: MixtureRecord) -> tuple[int, int]:
    """Return the numbers of rows that `tabulate_mixture` needs for the terms and for the factors."""
    term_count = factor_count = 0
    for part in range(record.part_count):
        directory = as_pointer(record.base_address + record.directories[part], np.int64)
        term_count += directory[TERM_COUNT]
        factor_count += directory[COLUMN_COUNT] if directory[TERM_COUNT] else 0
        for term in range(directory[TERM_COUNT]):
            fields = offset_pointer(directory, DIRECTORY_HEADER_COUNT + term * DIRECTORY_TERM_FIELD_COUNT)
            factor_count += fields[COLUMN_FACTORS] != 0
    return term_count, factor_count


@kernel
def fill_column_weights(record: MixtureRecord, part: int, weights: Any) -> None:
    """Overwrite `weights`, a pointer to float64 [column, group], with w of a part."""
    base, group_count, row = record.base_address, record.group_count, record.sigma_zero_rows[part]
    directory = as_pointer(base + record.directories[part], np.int64)
    column_count = directory[COLUMN_COUNT]
    if row < 0:
        for index in range(column_count * group_count):
            weights[index] = index < group_count
        return
    compute_column_weights(
        view_array(as_pointer(base + directory[SIGMA_ZEROS], np.float64), (column_count,)),
        view_array(
            as_pointer(base + directory[CURVE], np.float64), (column_count + SCALE_ROW_COUNT, group_count)
        ),
        view_array(offset_pointer(record.sigma_zero, row * group_count), (group_count,)),
        view_array(weights, (column_count, group_count)),
    )


@kernel
def tabulate_mixture(record: MixtureRecord, terms: Any, factors: Any) -> int:
    """Write the term table of a mixture, without the terms whose factor is zero, and return its length.

    Parameters
    ----------
    record : MixtureRecord
    terms : pointer to int64
        Shape [term, TERM_FIELD_COUNT].
    factors : pointer to float64
        Shape [factor, group]; the terms point to its rows.
    """
    base, group_count, count = record.base_address, record.group_count, 0
    for part in range(record.part_count):
        directory, weights = as_pointer(base + record.directories[part], np.int64), factors
        if directory[TERM_COUNT] == 0:
            continue
        if directory[COLUMN_COUNT]:
            fill_column_weights(record, part, weights)
        factors = offset_pointer(factors, directory[COLUMN_COUNT] * group_count)
        for term in range(directory[TERM_COUNT]):
            fields = offset_pointer(directory, DIRECTORY_HEADER_COUNT + term * DIRECTORY_TERM_FIELD_COUNT)
            factor, is_used = as_pointer(0, np.float64), fields[COLUMN] < 0
            if fields[COLUMN] >= 0:
                factor = offset_pointer(weights, fields[COLUMN] * group_count)
                for group in range(group_count):
                    is_used |= factor[group] != 0
            elif fields[COLUMN_FACTORS]:
                factor, factors = factors, offset_pointer(factors, group_count)
                column_factors = as_pointer(base + fields[COLUMN_FACTORS], np.float64)
                for group in range(group_count):
                    factor[group] = 0.0
                for first in range(0, directory[COLUMN_COUNT] * group_count, group_count):
                    for group in range(group_count):
                        factor[group] += weights[first + group] * column_factors[first + group]
            if is_used:
                write_term(terms, count, base + fields[PROGRAM], get_address(factor), record.weights[part])
                count += 1
    return count


@kernel
def _tabulate_arrays(
    directories: np.ndarray, weights: np.ndarray, sigma_zero_rows: np.ndarray, sigma_zero: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    record = MixtureRecord(
        to_int64(0),
        sigma_zero.shape[1],
        len(weights),
        offset_pointer(directories, 0),
        offset_pointer(weights, 0),
        offset_pointer(sigma_zero_rows, 0),
        offset_pointer(sigma_zero, 0),
    )
    term_count, factor_count = count_mixture_terms(record)
    terms, factors = (
        np.empty((term_count, TERM_FIELD_COUNT), np.int64),
        np.empty((factor_count, record.group_count)),
    )
    return terms[: tabulate_mixture(record, offset_pointer(terms, 0), offset_pointer(factors, 0))], factors


class _DirectoryList:
    """The directories of one operator, shared by all mixtures of the same parts."""

    def __init__(self, directories: tuple[TermDirectory, ...]) -> None:
        self.directories = directories
        self.addresses = np.array([directory.address for directory in directories], np.int64)
        self.matrices = {address: matrix for part in directories for address, matrix in part.matrices.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy the data and not the addresses."""
        return _DirectoryList, (self.directories,)


_directory_lists: WeakValueDictionary[tuple[TermDirectory, ...], _DirectoryList] = WeakValueDictionary()


class MixtureTerms(LazyTerms):
    """The terms of one operator of a mixture.

    Parameters
    ----------
    directories : Sequence[TermDirectory]
        One for each part.
    arrays : tuple of numpy.ndarray
        `weights`, `sigma_zero_rows` and `sigma_zero` as in `MixtureRecord`, shared by all its operators.
    """

    __slots__ = ("_arrays", "_parts")

    def __init__(
        self, directories: Sequence[TermDirectory], arrays: tuple[np.ndarray, np.ndarray, np.ndarray]
    ) -> None:
        key = tuple(directories)
        self._parts, self._arrays = _directory_lists.get(key) or _DirectoryList(key), arrays
        _directory_lists.setdefault(key, self._parts)

    def __bool__(self) -> bool:
        return bool(self._parts.matrices)

    def __iter__(self) -> Iterator[Term]:
        rows, factors = _tabulate_arrays(self._parts.addresses, *self._arrays)
        factor_rows = (rows[:, TERM_FACTOR] - factors.ctypes.data) // (8 * factors.shape[1])
        for address, weight, row in zip(
            rows[:, TERM_PROGRAM].tolist(),
            rows.view(np.float64)[:, TERM_WEIGHT].tolist(),
            factor_rows.tolist(),
            strict=True,
        ):
            yield Term(weight, self._parts.matrices[address], factors[row] if row >= 0 else None)

    def build_table(self) -> TermTable:
        """Return the terms as a table."""
        rows, factors = _tabulate_arrays(self._parts.addresses, *self._arrays)
        return TermTable(rows, factors.shape[1], (self._parts, factors), factors.nbytes)
