"""The read-only table in which the kernels hold a matrix: a *program* of panels.

A panel computes PANEL output rows from a list of input rows, its *columns*. The inputs are group fluxes and
*partial sums* (a low-rank block's incoming factor applied to the flux). The outputs are the sources of PANEL
consecutive groups, or PANEL more partial sums. A panel that writes partial sums precedes those that read
them, and their rows are reused afterwards.

A program is one block of memory without pointers, so it can be mapped from a file at any address:

    header        int64 [HEADER_FIELD_COUNT]
    panels        int32 [panel, PANEL_FIELD_COUNT]
    columns       uint16 [column]: an incoming group, or a row of the partial sums
    coefficients  float32 or float64 [column, PANEL]
"""

from typing import Any, NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.pointers import as_pointer

PANEL = 4

# The header. The offsets are in bytes from its start.
PANEL_COUNT, COLUMN_COUNT, PARTIAL_ROW_COUNT, COEFFICIENT_BYTES, COLUMN_OFFSET, COEFFICIENT_OFFSET = range(6)
HEADER_FIELD_COUNT = 6
HEADER_BYTES = 8 * HEADER_FIELD_COUNT

# A panel. Its columns FIRST to MIDDLE read the flux, and MIDDLE to END partial sums. If PARTIAL_ROW is -1, it
# writes the groups FIRST_TO to END_TO, where FIRST_TO is a multiple of PANEL. Otherwise it writes the partial
# sums from that row, which those groups read, and its columns are consecutive groups.
FIRST, MIDDLE, END, PARTIAL_ROW, FIRST_TO, END_TO = range(6)
PANEL_FIELD_COUNT = 6

COEFFICIENT_ALIGNMENT = 32


class ProgramView(NamedTuple):
    """The parts of a program, inside a kernel."""

    panel_count: int
    column_count: int
    partial_row_count: int
    coefficient_bytes: int  # 4 or 8
    panels: Any  # pointer
    columns: Any  # pointer
    coefficient_address: int


@kernel
def view_program(address: int) -> ProgramView:
    """Return the parts of the program at `address`."""
    header = as_pointer(address, np.int64)
    return ProgramView(
        header[PANEL_COUNT],
        header[COLUMN_COUNT],
        header[PARTIAL_ROW_COUNT],
        header[COEFFICIENT_BYTES],
        as_pointer(address + HEADER_BYTES, np.int32),
        as_pointer(address + header[COLUMN_OFFSET], np.uint16),
        address + header[COEFFICIENT_OFFSET],
    )


@kernel
def locate_program_parts(panel_count: int, column_count: int, coefficient_bytes: int) -> tuple[int, int, int]:
    """Return the offsets of the columns and of the coefficients, and the size of the program, in bytes."""
    column_offset = HEADER_BYTES + 4 * PANEL_FIELD_COUNT * panel_count
    coefficient_offset = (
        -(-(column_offset + 2 * column_count) // COEFFICIENT_ALIGNMENT) * COEFFICIENT_ALIGNMENT
    )
    return column_offset, coefficient_offset, coefficient_offset + column_count * PANEL * coefficient_bytes


@kernel
def initialise_program(
    address: int, panel_count: int, column_count: int, partial_row_count: int, coefficient_bytes: int
) -> None:
    """Write the header of a program at `address`, which has the size given by `locate_program_parts`."""
    header = as_pointer(address, np.int64)
    header[PANEL_COUNT], header[COLUMN_COUNT] = panel_count, column_count
    header[PARTIAL_ROW_COUNT], header[COEFFICIENT_BYTES] = partial_row_count, coefficient_bytes
    header[COLUMN_OFFSET], header[COEFFICIENT_OFFSET], _ = locate_program_parts(
        panel_count, column_count, coefficient_bytes
    )


class Program:
    """Owns the memory of a program.

    Parameters
    ----------
    buffer : numpy.ndarray
        The program's bytes, aligned to COEFFICIENT_ALIGNMENT.
    """

    __slots__ = ("address", "buffer")

    def __init__(self, buffer: np.ndarray) -> None:
        self.buffer, self.address = buffer, buffer.ctypes.data

    @property
    def operation_count(self) -> int:
        """The cost for one cell, in multiply-adds."""
        return PANEL * self._get_header_field(COLUMN_COUNT)

    @property
    def partial_row_count(self) -> int:
        return self._get_header_field(PARTIAL_ROW_COUNT)

    def _get_header_field(self, field: int) -> int:
        return int(self.buffer[:HEADER_BYTES].view(np.int64)[field])
