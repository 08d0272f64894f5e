"""Quantisation of few-group states to a pack, verified by expanding it."""

from collections.abc import Mapping

import numpy as np

from xsarchive_formats.codecs.bounded.model import STEP_UNIT
from xsarchive_formats.codecs.bounded.stream import encode_float_bits
from xsarchive_formats.codecs.shared.layout import count_values, split_values
from xsarchive_formats.codecs.shared.pack import (
    MAX_DECIMAL_DIGITS,
    ColumnKind,
    Pack,
    dequantise_codes,
    measure_rows,
)
from xsarchive_formats.data.matrix_errors import FLOAT32_ROUNDING, compute_relative_error

_MAX_MOMENT_RATIO = 64  # a column with a moment above this multiple of its P0 element is not a ratio
_MAX_CODE = 2.0**36
_MIN_DECIMAL_DIGITS = 4


def quantise_pack(
    arrays: Mapping[str, np.ndarray], shape: tuple[int, ...], step: float, tolerance: float
) -> Pack | None:
    """Return the pack of some states, or None if it would not meet the guarantee.

    Parameters
    ----------
    arrays : mapping of str to ndarray
        The matrices and vectors of the states, each with a leading state axis.
    shape : tuple of int
        The number of entries, then the lengths of their state axes.
    step : float
        Of the logarithm of an element.
    tolerance : float
        The relative bound of the guarantee.
    """
    state_count, _, group_count, _ = arrays["scatter"].shape
    matrix_names = [name for name in ("scatter", "fission") if name in arrays]
    layout = {name: array.shape[1:] for name, array in arrays.items()}
    layout |= {f"shifts/{name}": (group_count,) for name in matrix_names}
    values = np.zeros((state_count, count_values(layout)))
    kinds = np.full(values.shape[1], ColumnKind.FLOAT)
    value_views, kind_views = split_values(layout, values), split_values(layout, kinds)
    for name, array in arrays.items():
        value_views[name][...] = array
    step_code = int(step / STEP_UNIT)
    step = step_code * STEP_UNIT
    for name in matrix_names:
        moments, exact = value_views[name], arrays[name][:, 0]
        is_lattice = ~np.eye(group_count, dtype=bool) | (name == "fission")
        rounded = np.sign(exact) * np.exp(np.rint(np.log(abs(exact)) / step) * step)
        rounded = np.where(is_lattice, rounded, exact)
        deficits, units = (exact - rounded).sum(axis=2), measure_rows(rounded, name == "scatter")[1]
        value_views[f"shifts/{name}"][...] = np.rint(deficits / np.where(units > 0, units, 1))
        is_ratio = (abs(moments[:, 1:]) <= _MAX_MOMENT_RATIO * abs(exact[:, None])).all(axis=0)
        moments[:, 1:] /= np.where(is_ratio & (rounded[:, None] != 0), abs(rounded[:, None]), 1)
        kind_views[name][0] = np.where(is_lattice, ColumnKind.LATTICE, ColumnKind.FLOAT)
        kind_views[name][1:] = np.where(is_ratio, ColumnKind.RATIO, ColumnKind.LATTICE)
        kind_views[f"shifts/{name}"][...] = ColumnKind.INTEGER

    # The first position is always kept, so that every state occupies the stream.
    positions = np.union1d(np.flatnonzero(values.any(axis=0)), [0])
    columns, kinds = np.ascontiguousarray(values[:, positions].T), kinds[positions]
    is_signed = np.isin(kinds, [ColumnKind.RATIO, ColumnKind.INTEGER])[:, None]
    signs = np.where(is_signed, 1, np.sign(columns)).astype(np.int8)
    columns = np.where(is_signed, columns, np.where(columns == 0, 1, abs(columns)))
    for digit_count in range(_MIN_DECIMAL_DIGITS, MAX_DECIMAL_DIGITS + 1):
        (indices,) = (kinds == ColumnKind.FLOAT).nonzero()
        trial = np.full(len(indices), ColumnKind.INTEGER + digit_count)
        decoded = dequantise_codes(_quantise_columns(columns[indices], trial, step), trial, step)
        kinds[indices[(abs(decoded / columns[indices] - 1) < 1e-14).all(axis=1)]] = trial[:1]
    pack = Pack(layout, shape, step_code, positions, kinds, signs, _quantise_columns(columns, kinds, step))
    return pack if _meets_guarantee(arrays, pack.expand_arrays(slice(None)), tolerance) else None


def _quantise_columns(columns: np.ndarray, kinds: np.ndarray, step: float) -> np.ndarray:
    """Invert `dequantise_codes`."""
    codes = columns.copy()
    for kind in np.unique(kinds).tolist():
        selected = columns[is_kind := kinds == kind]
        if kind == ColumnKind.FLOAT:
            codes[is_kind] = encode_float_bits(selected)
        elif kind == ColumnKind.LATTICE:
            codes[is_kind] = np.log(selected) / step
        elif kind == ColumnKind.RATIO:
            codes[is_kind] = selected / step
        elif kind > ColumnKind.INTEGER:
            first = 10 ** (kind - ColumnKind.INTEGER - 1)
            exponents = np.floor(np.log10(selected / first) + 1e-12)
            codes[is_kind] = 9 * first * exponents + np.rint(selected / 10**exponents) - first
    return np.rint(np.nan_to_num(codes).clip(-_MAX_CODE, _MAX_CODE)).astype(np.int64)


def _meets_guarantee(
    arrays: Mapping[str, np.ndarray], decoded: Mapping[str, np.ndarray], tolerance: float
) -> bool:
    for name, reference in arrays.items():
        errors, scales = decoded[name] - reference, abs(reference)
        checks = [(errors, scales, 2.0**-24)]
        if name in ("scatter", "fission"):
            checks = [
                (errors, np.maximum(scales, scales[:, :1]), tolerance),
                (errors[:, 0].sum(axis=2), scales[:, 0].sum(axis=2), FLOAT32_ROUNDING),
            ]
        if name == "scatter":
            checks.append((errors[:, 0].diagonal(0, 1, 2), scales[:, 0].diagonal(0, 1, 2), 2.0**-24))
        if any(compute_relative_error(error, scale) > bound for error, scale, bound in checks):
            return False
    return True
