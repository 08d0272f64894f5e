"""Plain-text and HTML reports. Text from user files is escaped in both."""

import dataclasses
import html
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Progress = Callable[[str, int, int], None]  # stage name, completed count, total count
MAX_REPORT_ROWS = 24


def escape_control_characters(value: object) -> str:
    """Return `str(value)` on one line, with non-printable characters as escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def escape_formula(text: str) -> str:
    """Return the CSV cell `text`, with a leading apostrophe if a spreadsheet would evaluate it."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` to three significant figures in decimal units, such as "215 kB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:,.1f} TB"


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format a count with its noun, such as "1 group" or "1,968 groups".

    Parameters
    ----------
    count : int
    singular, plural : str
        The forms of the noun. By default `plural` is `singular` followed by "s".
    """
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_legendre_orders(max_order: int) -> str:
    """Format the orders from 0 to `max_order`, such as "P0-P3"."""
    return f"P0-P{max_order}" if max_order else "P0"


def format_temperatures(temperatures: Sequence[float]) -> str:
    """Format ascending `temperatures` (K) as a list, or as a range if there are over five."""
    if len(temperatures) > 5:
        return f"{len(temperatures)} from {temperatures[0]:g} to {temperatures[-1]:g}"
    return ", ".join(f"{temperature:g}" for temperature in temperatures) or "any"


@dataclass(frozen=True)
class Table:
    """A table whose first `label_column_count` columns are left-aligned and the others right-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    label_column_count: int = 1

    def __str__(self) -> str:
        lines = [
            [escape_control_characters(cell) for cell in row] for row in (self.header, *self.rows) if row
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        alignments = "<" * self.label_column_count + ">" * len(widths)
        return "\n".join(
            "  ".join(
                f"{cell:{alignments[index]}{widths[index]}}" for index, cell in enumerate(line)
            ).rstrip()
            for line in lines
        )

    def _repr_html_(self) -> str:
        rows = [
            self._format_html_row("th", self.header),
            *(self._format_html_row("td", row) for row in self.rows),
        ]
        return f"<table>{''.join(rows)}</table>"

    def _format_html_row(self, tag: str, row: Sequence[object]) -> str:
        alignments = ["left"] * self.label_column_count + ["right"] * len(row)
        cells = (
            f'<{tag} style="text-align: {alignment}">{_escape_html(cell)}</{tag}>'
            for alignment, cell in zip(alignments, row, strict=False)
        )
        return f"<tr>{''.join(cells)}</tr>" if row else ""


@dataclass(frozen=True)
class Report:
    """A title, key-value facts, tables and notes. Facts whose value is None are omitted."""

    title: str
    facts: Mapping[str, object] = field(default_factory=dict)
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        facts = [f"  {line}" for line in str(self._build_fact_table()).splitlines()]
        notes = "\n".join(f"Note: {escape_control_characters(note)}" for note in self.notes)
        parts = ["\n".join([escape_control_characters(self.title), *facts]), *map(str, self.tables), notes]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        tables = "".join(
            table._repr_html_() for table in (self._build_fact_table(), *self.tables) if table.rows
        )
        notes = "".join(f"<p>Note: {_escape_html(note)}</p>" for note in self.notes)
        return f"<div><strong>{_escape_html(self.title)}</strong>{tables}{notes}</div>"

    def _build_fact_table(self) -> Table:
        return Table((), [fact for fact in self.facts.items() if fact[1] is not None], label_column_count=2)


class ReportDisplay(ABC):
    """Displays an object as its report: as text in a terminal, and as HTML in a notebook."""

    @abstractmethod
    def build_report(self) -> Report:
        """Return the report that the object's command prints."""

    def __repr__(self) -> str:
        return str(self.build_report())

    def _repr_html_(self) -> str:
        return self.build_report()._repr_html_()


def _escape_html(value: object) -> str:
    return html.escape(escape_control_characters(value))


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Join the first `max_count` of `names` with commas, and append the number omitted."""
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count} more" if len(names) > max_count else ""
    )


def to_builtin(value: Any, *, keep_none: bool = False, nonfinite_to_none: bool = False) -> Any:
    """Convert dataclasses, mappings, tuples and NumPy values recursively to dicts, lists and scalars.

    Parameters
    ----------
    value : object
        Values of any other type are returned unchanged.
    keep_none : bool
        Keep the keys whose value is None. By default they are omitted.
    nonfinite_to_none : bool
        Replace NaN and infinity, which JSON cannot represent, with None.
    """

    def convert_item(item: Any) -> Any:
        if hasattr(item, "tolist"):  # not isinstance: `xsarchive --help` must not import NumPy
            item = item.tolist()
            if not nonfinite_to_none:
                return item
        if isinstance(item, float):
            return None if nonfinite_to_none and not math.isfinite(item) else item
        if dataclasses.is_dataclass(item):
            item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item) if field.init}
        if isinstance(item, Mapping):
            return {key: convert_item(child) for key, child in item.items() if keep_none or child is not None}
        return [convert_item(child) for child in item] if isinstance(item, list | tuple) else item

    return convert_item(value)


def describe_omitted_rows(count: int, plural_noun: str) -> list[str]:
    """Return the notes for a table that is truncated to `MAX_REPORT_ROWS`.

    Parameters
    ----------
    count : int
        Row count before truncation.
    plural_noun : str
        What the rows represent, such as "entries".

    Returns
    -------
    list of str
        One note, or none if no row is omitted.
    """
    return (
        [f"only the first {MAX_REPORT_ROWS} of {count:,} {plural_noun} are listed"]
        if count > MAX_REPORT_ROWS
        else []
    )
