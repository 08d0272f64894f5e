"""An entry's record as exports carry it: JSON, or two 8-character fields of an ISOTXS isotope."""

import json
import re
from collections.abc import Mapping
from decimal import ROUND_CEILING, Context
from typing import NamedTuple

from xsarchive_formats.data.record import DEFERRED_DEFECTS, Defect, EntryRecord, Origin
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError

RECORD_KEY = "xsarchive_record"  # the name of the HDF5 attribute, the .npz array and the OpenSn comment
ISOTXS_TITLE = "Exported by xsarchive"
_ISOTXS_DEFECTS = (*DEFERRED_DEFECTS, "exported-defect")  # the last stands for any other code
_ISOTXS_FIELDS = re.compile(r"X(\d\d)([0-9A-F]{2})(\d)([+-]\d)(\d\.\d\dE[+-]\d\d)")


class ExportedRecord(NamedTuple):
    """An entry's name and record, and its Legendre order before any padding by the export."""

    name: str
    record: EntryRecord
    order: int


def format_json_record(info: EntryInfo, provenance: Mapping[str, str]) -> str:
    """Return the record, name and order of the entry `info`, and the export's `provenance`, as ASCII."""
    values = {**info.record.to_dict(), "source_entry": info.record.source_entry or info.name}
    values |= {"name": info.name, "order": info.order, "provenance": dict(provenance)}
    return json.dumps(values, separators=(",", ":"))


def parse_json_record(text: str | bytes) -> ExportedRecord:
    """Invert `format_json_record`. Raise InputError if `text` is not a valid record."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"its {RECORD_KEY} is not valid JSON: {error}") from error
    record = EntryRecord.from_dict(values)
    name, order = values.get("name"), values.get("order")
    if type(name) is not str or type(order) is not int or order < 0:
        raise InputError(f"its {RECORD_KEY} has an invalid name or order")
    return ExportedRecord(name, record, order)


def format_isotxs_title(records: list[EntryRecord], source_sha256: str | None) -> str:
    """Return the title (HSETID), with the digest of the only file of `records`, or `source_sha256`."""
    digests = {origin.sha256 for record in records for origin in record.sources}
    digest = digests.pop() if len(digests) == 1 else source_sha256
    return f"{ISOTXS_TITLE} from {digest}" if digest else ISOTXS_TITLE


def format_isotxs_fields(record: EntryRecord) -> str:
    """Return the 16 characters of HIDENT and HMAT for `record`, with its bounds rounded up."""
    codes = {code if code in DEFERRED_DEFECTS else _ISOTXS_DEFECTS[-1] for code, _, _ in record.defects}
    flags = [record.is_order_chosen, record.has_unknown_error, *(code in codes for code in _ISOTXS_DEFECTS)]
    vector_bound = f"{_round_up(max(record.vector_error_bound, 1e-9), 1):.0E}"
    return (
        f"X{record.source_order or 0:02d}{sum(flag << bit for bit, flag in enumerate(flags)):02X}"
        f"{vector_bound[0]}{vector_bound[2]}{vector_bound[-1]}{_round_up(record.error_bound, 3):.2E}"
    )


def parse_isotxs_fields(title: str, fields: str) -> EntryRecord | None:
    """Invert `format_isotxs_title` and `format_isotxs_fields`; None if another program wrote the file."""
    if not title.startswith(ISOTXS_TITLE) or not (match := _ISOTXS_FIELDS.fullmatch(fields)):
        return None
    source_order, flags, mantissa, exponent, bound = match.groups()
    is_order_chosen, has_unknown_error, *has_defects = (bool(int(flags, 16) >> bit & 1) for bit in range(8))
    return EntryRecord(
        tuple(Origin("", "", digest) for digest in re.findall("[0-9a-f]{64}", title)),
        source_order=int(source_order) or None,
        is_order_chosen=is_order_chosen,
        error_bound=float(bound),
        vector_error_bound=float(f"{mantissa}e{exponent}"),
        has_unknown_error=has_unknown_error,
        defects=tuple(
            Defect(code, f"its source had a defect ({code}) when this file was exported")
            for code, is_present in zip(_ISOTXS_DEFECTS, has_defects, strict=False)
            if is_present
        ),
    )


def _round_up(value: float, digit_count: int) -> float:
    return float(Context(digit_count, ROUND_CEILING).create_decimal(repr(value)))
