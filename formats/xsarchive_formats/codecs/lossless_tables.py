"""Exact storage of self-shielding tables."""

from collections.abc import Sequence

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.codecs.lossless import Arrays, downcast_to_float32
from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.shielding import MatrixTable, ShieldingTable
from xsarchive_formats.data.source import EntryInfo, EntryOperators

FEATURE = "shielding-tables"


def encode_tables(states: Sequence[CrossSections]) -> tuple[Arrays, int]:
    """Return the arrays for the tables of `states`, one for each state, and their loaded bytes."""
    arrays: Arrays = {}
    tables = [state.shielding for state in states if state.shielding]
    for index, table in enumerate(tables):
        values = {"total": table.total, **{f"extras/{name}": array for name, array in table.extras.items()}}
        for key, matrix in (("scatter", table.scatter), ("fission", table.fission)):
            if matrix is not None:
                positions = matrix.sources * table.total.shape[2] + matrix.sinks
                arrays[f"shielding/{index}/{key}/positions"] = positions.astype(np.uint32)
                values[f"{key}/row_factors"] = matrix.row_factors
                values |= {
                    f"{key}/{moment}": part for moment, part in enumerate(matrix.values.swapaxes(0, 1))
                }
        arrays |= {f"shielding/{index}/{key}": downcast_to_float32(array) for key, array in values.items()}
    return arrays, sum(table.nbytes for table in tables)


def decode_table(section: StoredSection, info: EntryInfo, state: int, base: EntryOperators) -> ShieldingTable:
    """Decode the table of one state.

    Parameters
    ----------
    section : StoredSection
    info : EntryInfo
    state : int
        The state index; see `EntryInfo.grid`.
    base : EntryOperators
        The decoded column 0. The table gets the same Legendre moments.
    """
    prefix, column_count, group_count = f"shielding/{state}/", len(info.sigma_zeros), len(base.total)

    def read_columns(key: str, *shape: int | None, max_size: int = 0) -> np.ndarray:
        return section.read_array(prefix + key, (column_count, *shape), max_size).astype(np.float64)

    def read_matrix(key: str, moment_count: int) -> MatrixTable:
        positions = section.read_array(f"{prefix}{key}/positions", (None,), group_count**2).astype(np.int64)
        values = np.stack(
            [read_columns(f"{key}/{moment}", len(positions)) for moment in range(moment_count)], 1
        )
        return MatrixTable(
            *np.divmod(positions, group_count), values, read_columns(f"{key}/row_factors", group_count)
        )

    max_total_size = column_count * (limits.MAX_LEGENDRE_ORDER + 1) * group_count
    total = read_columns("total", None, group_count, max_size=max_total_size)
    extras = {
        name: read_columns(f"extras/{name}", *array.shape)
        for name, array in base.extras.items()
        if f"{prefix}extras/{name}" in section
    }
    # In a bounded archive the base vectors may be rounded to float32. Column 0 must repeat them.
    total[0, :1] = base.total
    for name, array in extras.items():
        array[0] = base.extras[name]
    fission = read_matrix("fission", 1) if info.fissile else None
    return ShieldingTable(total, read_matrix("scatter", len(base.scatter)), fission, extras)
