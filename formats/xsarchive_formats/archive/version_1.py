"""Reconstruction of entry records from the file-level provenance of a version 1 archive."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from xsarchive_formats.data.matrix_errors import FLOAT32_ROUNDING
from xsarchive_formats.data.record import EntryRecord, Origin


def build_version_1_records(
    names: Collection[str], provenance: Mapping[str, Any], tolerance: float, is_neural: bool
) -> dict[str, EntryRecord]:
    """Build the record of each entry.

    Parameters
    ----------
    names : collection of str
        The entry names.
    provenance : mapping
        The validated provenance of the header.
    tolerance : float
        The archive's relative tolerance.
    is_neural : bool
        Whether the archive is neural. Training dropped moments that its problems did not use.
    """
    source_notes, entry_notes = [], defaultdict(list)
    for note in provenance.get("notes", ()):
        prefix, _, text = note.partition(": ")
        subjects = names if prefix == "every entry" else prefix.split(", ")
        if all(name in names for name in subjects):
            for name in subjects:
                entry_notes[name].append(text)
        else:
            source_notes.append(note)
    common = EntryRecord(
        sources=tuple(
            Origin(*(str(source.get(key, "")) for key in Origin._fields))
            for source in provenance.get("sources", ())
        ),
        has_unknown_order=is_neural,
        error_bound=tolerance,
        vector_error_bound=FLOAT32_ROUNDING if tolerance else 0.0,
        has_unknown_error=any("its matrices are already approximate" in note for note in source_notes),
        source_notes=tuple(source_notes),
    )
    return {
        name: replace(common, notes=tuple(entry_notes[name])) if name in entry_notes else common
        for name in names
    }
