"""The record of an entry: its origin, its error against the original data, its notes and its defects.

Relative error bounds compound. Data within a of the original, encoded again within b, is within

    (1 + a)(1 + b) - 1 = a + b + ab

of the original. Each value of a mixture with non-negative weights is within the largest bound of its
entries, relative to the weighted sum of their magnitudes.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from math import isfinite
from typing import Any, NamedTuple, Self

from xsarchive_formats.errors import InputError
from xsarchive_formats.support.formatting import format_names

INFINITE_DILUTION_DEFECT = "infinite-dilution"
NO_DELAYED_NEUTRONS = "no-delayed-neutrons"
NO_THERMAL_SCATTERING = "no-thermal-scattering"
# Whether these defects affect a solution depends on its flux, so mixing does not reject them.
DEFERRED_DEFECTS = (INFINITE_DILUTION_DEFECT, NO_DELAYED_NEUTRONS, NO_THERMAL_SCATTERING)
# A note on the units of an entry ends with one of these.
MICROSCOPIC = "microscopic (barns): compositions need atoms per barn-cm"
MACROSCOPIC = "macroscopic (1/cm): compositions need plain weights, such as 1"


class Origin(NamedTuple):
    """A file that data was read from."""

    name: str
    format: str
    sha256: str


class Defect(NamedTuple):
    """Missing or invalid physics, which stops any solve of Legendre order `min_order` or more."""

    code: str
    message: str
    min_order: int = 0


@dataclass(frozen=True)
class EntryRecord:
    """The history of an entry, which merging, conversion and export preserve."""

    sources: tuple[Origin, ...] = ()  # the original files
    source_entry: str | None = None  # the name in the original file, if the entry was renamed
    reader_options: Mapping[str, Any] = field(default_factory=dict)  # those that differ from the default
    source_order: int | None = None  # the original Legendre order, if moments were dropped
    is_order_chosen: bool = False  # whether the user asked for the moments to be dropped
    has_unknown_order: bool = False  # whether moments may have been dropped without a record
    error_bound: float = 0.0  # relative, of matrix elements
    vector_error_bound: float = 0.0  # relative, of totals, extras, diagonals and row sums
    has_unknown_error: bool = False  # whether an earlier approximation is missing from the bounds
    notes: tuple[str, ...] = ()
    source_notes: tuple[str, ...] = ()  # about the whole file or library
    defects: tuple[Defect, ...] = ()

    def has_defect(self, code: str) -> bool:
        """Test whether the entry has a defect with this `code`."""
        return any(defect.code == code for defect in self.defects)

    def add_errors(self, error_bound: float, vector_error_bound: float) -> Self:
        """Return the record after a further approximation with these relative bounds."""
        return replace(
            self,
            error_bound=compound_bounds(self.error_bound, error_bound),
            vector_error_bound=compound_bounds(self.vector_error_bound, vector_error_bound),
        )

    def accept_defects(self, codes: Iterable[str]) -> Self:
        """Return the record with the defects of these `codes` converted to notes."""
        accepted = [defect for defect in self.defects if defect.code in codes]
        return replace(
            self,
            notes=(*self.notes, *(f"accepted defect {code}: {message}" for code, message, _ in accepted)),
            defects=tuple(defect for defect in self.defects if defect not in accepted),
        )

    def remove_units_notes(self) -> Self:
        """Return the record without its notes on units, which do not hold for a mixture of the entry."""
        return replace(self, notes=tuple(n for n in self.notes if not n.endswith((MICROSCOPIC, MACROSCOPIC))))

    @classmethod
    def from_mixture(cls, records: Iterable["EntryRecord"]) -> Self:
        """Return the record of a mixture: the worst bounds, and all sources, notes and defects."""
        parts = list(records)
        truncated = [part for part in parts if part.source_order is not None]

        def collect_distinct(name: str) -> Any:
            return tuple(dict.fromkeys(item for part in parts for item in getattr(part, name)))

        return cls(
            sources=collect_distinct("sources"),
            reader_options={key: value for part in parts for key, value in part.reader_options.items()},
            source_order=max((part.source_order or 0 for part in truncated), default=None),
            is_order_chosen=bool(truncated) and all(part.is_order_chosen for part in truncated),
            has_unknown_order=any(part.has_unknown_order for part in parts),
            error_bound=max((part.error_bound for part in parts), default=0.0),
            vector_error_bound=max((part.vector_error_bound for part in parts), default=0.0),
            has_unknown_error=any(part.has_unknown_error for part in parts),
            notes=collect_distinct("notes"),
            source_notes=collect_distinct("source_notes"),
            defects=collect_distinct("defects"),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as types that JSON and msgpack can store."""
        values = vars(self) | {
            "sources": [origin._asdict() for origin in self.sources],
            "reader_options": dict(self.reader_options),
            "notes": list(self.notes),
            "source_notes": list(self.source_notes),
            "defects": [defect._asdict() for defect in self.defects],
        }
        return {name: value for name, value in values.items() if value}

    @classmethod
    def from_dict(cls, stored: Any) -> Self:
        """Invert `to_dict`, ignoring unknown keys. Raise InputError if a field has an invalid type."""
        if not isinstance(stored, dict):
            raise InputError("an entry's record is not a map")
        values: dict[str, Any] = {}
        for name in (item.name for item in fields(cls) if item.name in stored):
            try:
                values[name] = _FIELD_PARSERS[name](stored[name])
            except (TypeError, KeyError) as error:
                raise InputError(f"the field {name} of an entry's record is invalid: {error!r}") from error
        return cls(**values)


def compound_bounds(first: float, second: float) -> float:
    """Return the relative error bound of two successive approximations."""
    return first + second + first * second


def summarise_notes(records: Mapping[str, EntryRecord]) -> list[str]:
    """Return each distinct note and defect of `records` once, prefixed with the names of its entries."""
    names_by_note = defaultdict(list)
    for name, record in records.items():
        for note in (*record.notes, *(defect.message for defect in record.defects)):
            names_by_note[note].append(name)
    source_notes = dict.fromkeys(note for record in records.values() for note in record.source_notes)
    return [
        *source_notes,
        *(
            f"{'every entry' if len(names) == len(records) > 1 else format_names(names, 60)}: {note}"
            for note, names in names_by_note.items()
        ),
    ]


def _check_type(value: Any, *types: type) -> Any:
    if type(value) not in types or (type(value) in (int, float) and not (isfinite(value) and value >= 0)):
        raise TypeError(f"{value!r:.40} is not a valid {types[0].__name__}")
    return value


def _parse_strings(value: Any) -> tuple[str, ...]:
    return tuple(_check_type(item, str) for item in _check_type(value, list))


_FIELD_PARSERS: Mapping[str, Any] = {
    "sources": lambda items: tuple(
        Origin(*(_check_type(item[key], str) for key in Origin._fields)) for item in _check_type(items, list)
    ),
    "source_entry": lambda value: _check_type(value, str),
    "reader_options": lambda value: _check_type(value, dict),
    "source_order": lambda value: _check_type(value, int),
    **dict.fromkeys(
        ("is_order_chosen", "has_unknown_order", "has_unknown_error"), lambda value: _check_type(value, bool)
    ),
    **dict.fromkeys(
        ("error_bound", "vector_error_bound"), lambda value: float(_check_type(value, float, int))
    ),
    **dict.fromkeys(("notes", "source_notes"), _parse_strings),
    "defects": lambda items: tuple(
        Defect(
            _check_type(item["code"], str),
            _check_type(item["message"], str),
            _check_type(item["min_order"], int),
        )
        for item in _check_type(items, list)
    ),
}
