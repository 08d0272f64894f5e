"""Checks and notes for entries that lack Legendre moments."""

from collections.abc import Iterable

from xsarchive_formats import limits
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import MissingMomentsError


def check_default_order(
    infos: Iterable[EntryInfo], order: int, max_order: int = limits.MAX_LEGENDRE_ORDER
) -> None:
    """Raise MissingMomentsError if a Legendre order that the user did not state omits moments of a source.

    Parameters
    ----------
    infos : iterable of EntryInfo
        The entries in use.
    order : int
        The order that would be used.
    max_order : int
        The highest order that could be used if the entries had all their moments.
    """
    for info in infos:
        record = info.record
        if info.order < min(record.source_order or 0, order if record.is_order_chosen else max_order):
            cause = f"its source has moments up to P{record.source_order}"
        elif record.has_unknown_order and info.order == 0 < max_order:
            cause = "a neural archive of format version 1 does not record the moments that training dropped"
        else:
            continue
        raise MissingMomentsError(
            f"{info.name} is stored only up to P{info.order}, and {cause}. State "
            f"legendre_order = {info.order} to use it without them, or convert its source with all moments"
        )


def describe_missing_moments(info: EntryInfo, order: int) -> list[str]:
    """Return notes on the moments that the entry `info` lacks in a mixture of Legendre order `order`."""
    record, notes = info.record, []
    if info.order < (record.source_order or 0):
        notes.append(f"stored only up to P{info.order}; its source has moments up to P{record.source_order}")
    elif record.has_unknown_order:
        notes.append(f"stored up to P{info.order}; training may have dropped higher moments of its source")
    if info.order < order:
        notes.append(f"moments above P{info.order} are not stored, and are filled with zeros up to P{order}")
    return notes
