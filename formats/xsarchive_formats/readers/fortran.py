"""Vectorised parsing of fixed-width Fortran numbers."""

from functools import cache

import numpy as np

_BLANK, _ZERO, _POINT, _PLUS, _MINUS, _EXPONENT, _INVALID = b" 0.+-e?"
_CHARACTER_TABLE = bytearray([_INVALID]) * 256
for _code, _replacement in zip(b"0123456789.+- \0eEdD", b"0123456789.+-  eeee", strict=True):
    _CHARACTER_TABLE[_code] = _replacement
_PATTERN_TABLE = bytes.maketrans(b"123456789-", b"000000000+")
_CHUNK_FIELD_COUNT = 1 << 13  # small enough that the temporaries stay in cache
# The layout of nearly every real that NJOY and ARMI write, by field width. The first + may also be blank.
_COMMON_LAYOUTS = {11: "+0.000000+0", 12: "+0.00000e+00", 24: " +0.0000000000000000e+00"}
_POWERS_OF_TEN = np.array([float(10**power) for power in range(120)])
# Within these limits, one float64 product or quotient is rounded correctly.
_MAX_EXACT_DIGITS, _MAX_EXACT_POWER = 15, 22


def parse_fields(text: bytes, width: int) -> np.ndarray:
    """Parse consecutive fixed-width numeric fields.

    Exponents may use D, or no letter (`1.72799-13`). Up to 15 digits are rounded correctly.

    Parameters
    ----------
    text : bytes
        The concatenated fields.
    width : int
        Columns per field.

    Returns
    -------
    np.ndarray
        One float64 per field: 0 for a blank field, and NaN for one that is not a finite number.
    """
    field_count = -(-len(text) // width)
    fields = np.frombuffer(text.ljust(field_count * width).translate(_CHARACTER_TABLE), np.uint8).reshape(
        field_count, width
    )
    values = np.full(field_count, np.nan)
    for start in range(0, field_count, _CHUNK_FIELD_COUNT):
        chunk, parsed = fields[start : start + _CHUNK_FIELD_COUNT], values[start : start + _CHUNK_FIELD_COUNT]
        if width in _COMMON_LAYOUTS:
            parsed[:] = _parse_common_layout(chunk, _COMMON_LAYOUTS[width])
        if len(unparsed := np.flatnonzero(np.isnan(parsed))):
            parsed[unparsed] = _parse_any_layout(chunk[unparsed])
    values[np.isinf(values)] = np.nan
    return values


@cache
def _compute_digit_weights(layout: str) -> np.ndarray:
    """Return each column's weight in the integer mantissa and in the exponent, shape (width, 2)."""
    weights = np.zeros((len(layout), 2))
    for part, columns in enumerate(np.split(np.arange(len(layout)), [layout.rindex("+")])):
        digits = [column for column in columns[::-1] if layout[column] == "0"]
        weights[digits, part] = _POWERS_OF_TEN[: len(digits)]
    return weights


def _parse_common_layout(fields: np.ndarray, layout: str) -> np.ndarray:
    """Parse the `fields` that match `layout` by digit arithmetic; return NaN for the others."""
    patterns = np.frombuffer(fields.tobytes().translate(_PATTERN_TABLE), f"S{len(layout)}")
    matches_layout = (patterns == layout.encode()) | (patterns == layout.replace("+", " ", 1).encode())
    mantissa, exponent = ((fields - _ZERO) @ _compute_digit_weights(layout)).T
    mantissa = np.where(fields[:, layout.index("+")] == _MINUS, -mantissa, mantissa)
    exponent = np.where(fields[:, layout.rindex("+")] == _MINUS, -exponent, exponent).astype(np.int64)
    digit_count = layout[: layout.rindex("+")].count("0")
    exponent -= digit_count - 1
    scale = _POWERS_OF_TEN.take(abs(exponent), mode="clip")
    values = np.where(exponent < 0, mantissa / scale, mantissa * scale)
    return np.where(
        matches_layout & ((abs(exponent) <= _MAX_EXACT_POWER) | (digit_count > _MAX_EXACT_DIGITS)),
        values,
        np.nan,
    )


def _parse_any_layout(fields: np.ndarray) -> np.ndarray:
    field_count, width = fields.shape
    normalised_text = np.full((field_count, width + 1), _BLANK, np.uint8)
    normalised_text[:, :width] = fields
    flat = normalised_text.ravel()
    signs = np.flatnonzero((flat == _PLUS) | (flat == _MINUS))
    preceding = flat[signs - 1]
    row, column = np.divmod(signs[(preceding >= _POINT) & (preceding <= _ZERO + 9)], width + 1)
    for sign_column in np.flatnonzero(np.bincount(column)):
        rows = row[column == sign_column]
        normalised_text[rows, sign_column + 1 :] = fields[rows, sign_column:]
        normalised_text[rows, sign_column] = _EXPONENT
    tokens = normalised_text.view(f"S{width + 1}").ravel()
    is_non_blank = tokens != b" " * (width + 1)
    values = np.zeros(field_count)
    try:
        values[is_non_blank] = tokens[is_non_blank].astype(np.float64)
    except ValueError:
        values[is_non_blank] = [_parse_float_or_nan(token) for token in tokens[is_non_blank].tolist()]
    return values


def _parse_float_or_nan(token: bytes) -> float:
    try:
        return float(token.replace(b"e+ ", b"e+").replace(b"e- ", b"e-"))  # old tapes write 1.0+ 5
    except ValueError:
        return np.nan


def convert_to_integers(values: np.ndarray) -> np.ndarray | None:
    """Return `values` as int64, or None if any is not representable as a 4-byte integer."""
    is_integer = (abs(values) < 2**31) & (values == np.rint(values))
    return values.astype(np.int64) if is_integer.all() else None
