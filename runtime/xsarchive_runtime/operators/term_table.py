"""A term table under Python: it keeps its memory alive, and gives the kernels their scratch memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.support.ragged import concatenate_ranges
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.memory import allocate_bytes
from xsarchive_runtime.backend.pointers import as_pointer, get_address, keep_alive, offset_pointer
from xsarchive_runtime.operators import expansion_kernels as expansion
from xsarchive_runtime.operators.program import PANEL, Program
from xsarchive_runtime.operators.program_builder import get_shared_program
from xsarchive_runtime.operators.row_kernels import (
    TERM_FIELD_COUNT,
    Product,
    apply_terms,
    count_scratch_bytes,
    measure_terms,
)
from xsarchive_runtime.operators.terms import Term, Terms

_TERM_DTYPE = np.dtype([("program", np.int64), ("factor", np.int64), ("weight", np.float64)])


class BandedMatrix(NamedTuple):
    """A [from, to] matrix as one band of consecutive incoming groups for each outgoing group.

    The band of group h is ``values[starts[h]:starts[h + 1]]``, and begins at group ``first_from[h]``.
    """

    first_from: np.ndarray  # int64 [to]
    starts: np.ndarray  # int64 [to + 1]
    values: np.ndarray  # float64

    def to_factored(self) -> FactoredMatrix:
        """Return the non-zero elements as a sparse matrix."""
        sources, is_present = concatenate_ranges(self.first_from, np.diff(self.starts)), self.values != 0
        return FactoredMatrix(
            np.concatenate([[0], np.cumsum(is_present)])[self.starts],
            sources[is_present].astype(np.uint16),
            self.values[is_present],
            np.empty((0, 5), np.int32),
            np.empty(0),
        )


class TermTable:
    """A sum of terms in the form that the kernels read.

    Parameters
    ----------
    rows : numpy.ndarray
        int64 [term, TERM_FIELD_COUNT].
    group_count : int
    references : object
        Keeps the programs and factors alive to which `rows` points.
    private_bytes : int
        The size of those that are not shared with other tables.
    """

    __slots__ = ("group_count", "nbytes", "operation_count", "references", "rows")

    def __init__(
        self, rows: np.ndarray, group_count: int, references: object, private_bytes: int = 0
    ) -> None:
        self.rows, self.group_count, self.references = rows, group_count, references
        self.nbytes = rows.nbytes + private_bytes
        self.operation_count = PANEL * _count_columns(rows)  # for one cell, in multiply-adds

    @classmethod
    def from_terms(cls, terms: Terms, group_count: int) -> "TermTable":
        """Tabulate `terms`, over the shared programs of their matrices."""
        if isinstance(terms, LazyTerms):
            return terms.build_table()
        programs = [get_shared_program(term.matrix) for term in terms]
        factors = [
            None if term.factor is None else np.ascontiguousarray(term.factor, np.float64) for term in terms
        ]
        rows = _make_rows(
            [
                (program.address, 0 if factor is None else factor.ctypes.data, term.weight)
                for term, program, factor in zip(terms, programs, factors, strict=True)
            ]
        )
        factor_bytes = 8 * group_count * sum(factor is not None for factor in factors)
        return cls(rows, group_count, (programs, factors), factor_bytes)

    def append(self, other: "TermTable") -> "TermTable":
        """Return a table of these terms followed by those of `other`."""
        rows = np.concatenate([self.rows, other.rows])
        return TermTable(rows, self.group_count, (self, other), self.nbytes + other.nbytes)

    def premix_terms(self) -> "TermTable":
        """Return the same sum as one program, or this table if that would not be much faster to apply."""
        buffer = _build_premixed_buffer(self.rows, self.group_count) if len(self.rows) > 1 else ()
        if not len(buffer):
            return self
        program = Program(allocate_bytes(len(buffer)))
        program.buffer[:] = buffer
        return TermTable(_make_rows([(program.address, 0, 1.0)]), self.group_count, program, len(buffer))

    def compute_diagonal(self) -> np.ndarray:
        """Return the diagonal of the sum, shape [group]."""
        return _compute_diagonal(self.rows, self.group_count)

    def compute_bands(self) -> BandedMatrix:
        """Return the elements of the sum."""
        return BandedMatrix(*_compute_bands(self.rows, self.group_count))


class LazyTerms(ABC):
    """Terms that are computed from a smaller record whenever they are needed."""

    __slots__ = ()

    @abstractmethod
    def __iter__(self) -> Iterator[Term]: ...

    @abstractmethod
    def build_table(self) -> TermTable:
        """Return the terms as a table, without creating a Term for each."""


def _make_rows(terms: list[tuple[int, int, float]]) -> np.ndarray:
    return np.array(terms, _TERM_DTYPE).view(np.int64).reshape(-1, TERM_FIELD_COUNT)


@kernel
def apply_to_rows(
    terms: np.ndarray,
    flux: np.ndarray,
    out: np.ndarray,
    first_group: int,
    is_transposed: bool,
    shaped_term_count: int,
    shape_address: int,
) -> None:
    """Overwrite `out` with the product of `flux` and a term table.

    Parameters
    ----------
    terms : numpy.ndarray
        The rows of a TermTable.
    flux : numpy.ndarray
        C-contiguous float32 or float64, shape [cell, group].
    out : numpy.ndarray
        C-contiguous and of the same type, shape [cell, result group].
    first_group : int
        The group of column 0 of `out`.
    is_transposed, shaped_term_count, shape_address
        As in `Product`.
    """
    (cell_count, group_count), result_count = flux.shape, out.shape[1]
    product = Product(
        offset_pointer(terms, 0),
        len(terms),
        group_count,
        first_group,
        first_group + result_count,
        is_transposed,
        shaped_term_count,
        shape_address,
    )
    scratch = np.empty(count_scratch_bytes(product, cell_count), np.uint8)
    apply_terms(
        product,
        cell_count,
        offset_pointer(flux, 0),
        offset_pointer(out, 0),
        result_count,
        get_address(scratch),
    )
    keep_alive(scratch)


@kernel
def _count_columns(terms: np.ndarray) -> int:
    return measure_terms(offset_pointer(terms, 0), len(terms))[0]


@kernel
def _allocate_scratch(terms: np.ndarray, group_count: int) -> np.ndarray:
    return np.empty(
        expansion.count_expansion_bytes(offset_pointer(terms, 0), len(terms), group_count), np.uint8
    )


@kernel
def _build_premixed_buffer(terms: np.ndarray, group_count: int) -> np.ndarray:
    rows, scratch = offset_pointer(terms, 0), _allocate_scratch(terms, group_count)
    buffer = np.empty(expansion.count_premixed_bytes(rows, len(terms), group_count)[1], np.uint8)
    byte_count = expansion.premix_terms(
        rows, len(terms), group_count, get_address(buffer), get_address(scratch)
    )
    keep_alive(scratch)
    return buffer[:byte_count]


@kernel
def _compute_diagonal(terms: np.ndarray, group_count: int) -> np.ndarray:
    diagonal, scratch = np.empty(group_count), _allocate_scratch(terms, group_count)
    expansion.fill_diagonal(
        offset_pointer(terms, 0), len(terms), group_count, offset_pointer(diagonal, 0), get_address(scratch)
    )
    keep_alive(scratch)
    return diagonal


@kernel
def _compute_bands(terms: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    first_from, starts = np.empty(group_count, np.int64), np.empty(group_count + 1, np.int64)
    scratch = _allocate_scratch(terms, group_count)
    arguments = (
        offset_pointer(terms, 0),
        len(terms),
        group_count,
        offset_pointer(first_from, 0),
        offset_pointer(starts, 0),
    )
    expansion.fill_bands(*arguments, as_pointer(0, np.float64), get_address(scratch))
    values = np.empty(starts[-1])
    expansion.fill_bands(*arguments, offset_pointer(values, 0), get_address(scratch))
    keep_alive(scratch)
    return first_from, starts, values
