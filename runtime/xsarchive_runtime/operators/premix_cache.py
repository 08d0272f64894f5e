"""The cache of the tables through which materials are applied outside a solve."""

import threading
import weakref

from xsarchive_formats.support.validation import check_count
from xsarchive_runtime.operators.term_table import TermTable
from xsarchive_runtime.operators.terms import MaterialOperator

DEFAULT_BUDGET_BYTES = 32_000_000
_ENTRY_BYTES = 600  # Python's overhead for one table
MIN_PREMIX_CELL_COUNT = 64  # from this many cells, one call repays the cost of premixing


class PremixCache:
    """Holds a table for each operator in use, premixed where that is faster, within a budget of bytes.

    An operator is added on first use while there is room. In a full cache, a call with at least
    MIN_PREMIX_CELL_COUNT cells evicts the oldest tables, and a smaller call applies the shared programs.
    A table is released with its operator. All methods are thread-safe.
    """

    def __init__(self) -> None:
        self._budget_bytes, self._used_bytes, self._is_full = DEFAULT_BUDGET_BYTES, 0, False
        self._tables: dict[weakref.ref[MaterialOperator], TermTable] = {}
        self._lock = threading.RLock()  # re-entrant, because garbage collection calls `_discard_table`

    @property
    def used_bytes(self) -> int:
        return self._used_bytes

    @property
    def budget_bytes(self) -> int:
        """The limit on `used_bytes`. Setting it evicts the oldest tables that exceed it."""
        return self._budget_bytes

    @budget_bytes.setter
    def budget_bytes(self, byte_count: int) -> None:
        check_count("budget_bytes", byte_count, minimum=0)
        with self._lock:
            self._budget_bytes, self._is_full = byte_count, byte_count == 0
            self._evict_oldest(0)

    def get_table(self, operator: MaterialOperator, group_count: int, cell_count: int) -> TermTable:
        """Return the table of `operator` for a call on `cell_count` cells: exact terms, then band rates."""
        table = self._tables.get(weakref.ref(operator))
        if table is not None:
            return table
        table, may_evict = (
            TermTable.from_terms(operator.exact, group_count),
            cell_count >= MIN_PREMIX_CELL_COUNT,
        )
        is_prepared = may_evict or not self._is_full
        if is_prepared:
            table = table.premix_terms()
        if operator.neural is not None:
            table = table.append(TermTable.from_terms(operator.neural.rates, group_count))
        if is_prepared:
            self._insert_table(operator, table, may_evict)
        return table

    def _insert_table(self, operator: MaterialOperator, table: TermTable, may_evict: bool) -> None:
        byte_count = table.nbytes + _ENTRY_BYTES
        with self._lock:
            if weakref.ref(operator) in self._tables:
                return
            if may_evict and byte_count <= self._budget_bytes:
                self._evict_oldest(byte_count)
            self._is_full = self._used_bytes + byte_count > self._budget_bytes
            if not self._is_full:
                self._tables[weakref.ref(operator, self._discard_table)] = table
                self._used_bytes += byte_count

    def _evict_oldest(self, required_bytes: int) -> None:
        while self._tables and self._used_bytes + required_bytes > self._budget_bytes:
            self._discard_table(next(iter(self._tables)))

    def _discard_table(self, key: weakref.ref[MaterialOperator]) -> None:
        with self._lock:
            table = self._tables.pop(key, None)
            if table is not None:
                self._used_bytes -= table.nbytes + _ENTRY_BYTES
                self._is_full = False


premix_cache = PremixCache()
