"""Types that every reader returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.library import Entry
from xsarchive_formats.data.record import Defect, EntryRecord


@dataclass
class ImportLog:
    """The notes, defects and applied options of one imported entry."""

    notes: list[str] = field(default_factory=list)
    defects: list[Defect] = field(default_factory=list)
    # The requested options that applied to this entry. An option that applies to no entry is rejected.
    sigma_zeros: set[str | None] = field(default_factory=set)
    thermal_sets: set[str] = field(default_factory=set)

    def add_note(self, text: str) -> None:
        """Append `text` to the notes, unless it is a duplicate."""
        if text not in self.notes:
            self.notes.append(text)

    def add_defect(self, code: str, message: str, min_order: int = 0) -> None:
        """Record missing or invalid physics, which stops any solve that uses the entry.

        Parameters
        ----------
        code : str
            The kind of defect, in kebab case, by which a user can accept it.
        message : str
            The cause and its remedy.
        min_order : int
            The lowest Legendre order of a solve that the defect affects.
        """
        if (defect := Defect(code, message, min_order)) not in self.defects:
            self.defects.append(defect)

    def note_dropped(self, descriptions: Sequence[str]) -> None:
        """Record `descriptions` of the data that the import discards."""
        if descriptions:
            self.add_note(f"not kept: {', '.join(descriptions)}")


class PendingEntry(NamedTuple):
    """An entry that has been located in a file but not yet validated.

    `prepare_entry` runs only if the entry is selected, so an invalid entry does not invalidate its file.
    """

    name: str
    prepare_entry: Callable[[ImportLog], Entry]


class LibraryContents(NamedTuple):
    """The entries of one file. `edges` has shape (group_count + 1,), in eV and descending, or is None."""

    group_count: int
    edges: np.ndarray | None
    materials: Sequence[PendingEntry]
    notes: Sequence[str] = ()
    # By entry name, the records of a file that xsarchive wrote.
    records: Mapping[str, EntryRecord] = MappingProxyType({})
