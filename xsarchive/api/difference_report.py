"""The differences that `diff` finds, and their report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from xsarchive_formats.data.axes import format_state
from xsarchive_formats.support.formatting import Report, ReportDisplay, Table, format_count, format_names

_MAX_REPORTED_ROWS = 30


class ValueDifference(NamedTuple):
    """The worst difference of one quantity of an entry, over its states, sigma-zeros and groups."""

    entry: str
    reaction: str  # a matrix has a row each for its elements, its "row sums" and its "diagonal"
    relative_difference: float
    limit: float
    state: Mapping[str, float]  # the coordinates in the first source, with any "sigma_zero" in barns
    group: int | None  # from 1; the incoming group of a matrix
    to_group: int | None
    family: int | None  # from 1, of delayed neutrons
    first: float
    second: float

    @property
    def exceeds_limit(self) -> bool:
        return not self.relative_difference <= self.limit

    def format_position(self) -> str:
        """Format the indices, such as "3 -> 5" or "family 2, 17"."""
        groups = " -> ".join(str(group) for group in (self.group, self.to_group) if group)
        return ", ".join(filter(None, [f"family {self.family}" if self.family else "", groups]))


class Mismatch(NamedTuple):
    """A difference in what is stored. `entry` is None if it concerns the whole sources."""

    entry: str | None
    description: str


@dataclass(frozen=True, repr=False)
class Difference(ReportDisplay):
    """The return value of `xsarchive.diff`."""

    added: tuple[str, ...]  # entries of the second source alone
    removed: tuple[str, ...]  # entries of the first source alone
    common_count: int
    mismatches: tuple[Mismatch, ...]
    values: tuple[ValueDifference, ...]  # non-zero ones, those above their limit first, then descending
    notes: tuple[str, ...]
    provenance: Mapping[str, str]

    @property
    def changed(self) -> list[str]:
        """The entries of both sources that have a mismatch, or a value above its limit."""
        names = [row.entry for row in self.values if row.exceeds_limit]
        return list(dict.fromkeys(names + [name for name, _ in self.mismatches if name is not None]))

    @property
    def equal(self) -> bool:
        """Whether the sources have the same entries and structure, and no value is above its limit."""
        return not (self.added or self.removed or self.mismatches or self.changed)

    def summary(self) -> dict[str, Any]:
        """Return the dict that `diff --json` prints."""
        return {
            "equal": self.equal,
            "added": list(self.added),
            "removed": list(self.removed),
            "changed": self.changed,
            "common_count": self.common_count,
            "mismatches": [mismatch._asdict() for mismatch in self.mismatches],
            "values": [row._asdict() for row in self.values],
            "notes": list(self.notes),
            "provenance": dict(self.provenance),
        }

    def build_report(self) -> Report:
        """Return the report that `diff` prints."""
        facts = {
            "first": f"SHA-256 {self.provenance['first_sha256']}",
            "second": f"SHA-256 {self.provenance['second_sha256']}",
            "program": f"xsarchive {self.provenance['version']}",
            "in both": format_count(self.common_count, "entry", "entries"),
            "added": format_names(self.added, 60) or None,
            "removed": format_names(self.removed, 60) or None,
            "changed": format_names(self.changed, 60) or None,
        }
        tables, notes = [], list(self.notes)
        names_by_description: dict[str, list[str]] = {}
        for name, description in self.mismatches:
            names_by_description.setdefault(description, []).append(name or "all")
        mismatches = [(format_names(names, 3), text) for text, names in names_by_description.items()]
        if mismatches:
            tables.append(Table(["Entry", "Mismatch"], mismatches[:_MAX_REPORTED_ROWS], 2))
        if rows := self._select_reported_values():
            header = ["Entry", "Reaction", "State", "Group", "First", "Second", "Difference", "Limit"]
            tables.append(Table(header, list(map(_format_row, rows)), label_column_count=4))
        if len(rows) < len(self.values) or len(mismatches) > _MAX_REPORTED_ROWS:
            notes.append("only the largest differences are listed; --json has all of them")
        title = "The sources are equal within the tolerance" if self.equal else "The sources differ"
        return Report(title, facts, tables, notes)

    def _select_reported_values(self) -> list[ValueDifference]:
        """Return rows above their limit, with each entry's worst if possible; else each reaction's worst."""
        if not (rows := [row for row in self.values if row.exceeds_limit]):
            worst = set({row.reaction: id(row) for row in reversed(self.values)}.values())
            return [row for row in self.values if id(row) in worst][:_MAX_REPORTED_ROWS]
        worst = set({row.entry: id(row) for row in reversed(rows)}.values())
        rows = sorted(rows, key=lambda row: id(row) not in worst)[:_MAX_REPORTED_ROWS]
        return sorted(rows, key=lambda row: -row.relative_difference)


def _format_row(row: ValueDifference) -> list[str]:
    numbers = [f"{row.first:.7g}", f"{row.second:.7g}", f"{row.relative_difference:.2e}", f"{row.limit:.1e}"]
    return [row.entry, row.reaction, format_state(row.state) or "-", row.format_position() or "-", *numbers]
