"""Exact storage of float32 extras as differences from predictions.

Extras repeat one another: absorption is mostly capture, and each delayed family is a multiple of fission.
Every [group] row of every state is predicted from up to three earlier rows A, B and C, as A, A + B - C,
A B / C or a multiple of A. The difference between the bits of the row and its float32 prediction is stored.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.errors import InputError

FEATURE = "packed-extras"
_META_KEY, _PREDICTORS_KEY, _RESIDUALS_KEY = (
    "packed_extras",
    "extras/packed/predictors",
    "extras/packed/residuals",
)
_MIN_VALUE_COUNT = 4096  # below this, two more arrays cost what prediction saves
_SEARCH_WINDOW = 64  # earlier rows of the same state that the encoder tries
_FLOAT32 = np.finfo(np.float32)

Predictor = tuple[int, int, int, int]  # the mode, and the distances back to A, B and C


class _Mode(IntEnum):
    COPY = 0  # A, with no residuals
    PREVIOUS_GROUP = 1
    SUM = 2
    RATIO = 3
    MULTIPLE = 4  # the field of B holds the bits of the float32 factor


_OPERAND_COUNTS: dict[int, int] = {
    _Mode.COPY: 1,
    _Mode.PREVIOUS_GROUP: 0,
    _Mode.SUM: 3,
    _Mode.RATIO: 3,
    _Mode.MULTIPLE: 1,
}


def select_extras(stacked: Mapping[str, np.ndarray], group_count: int) -> list[str]:
    """Return the names of the arrays in `stacked`, each of shape (state, ...), that are worth packing."""
    names = [
        name
        for name, array in stacked.items()
        if array.dtype == np.float32
        and array.ndim in (2, 3)
        and array.shape[-1] == group_count
        and array.size
    ]
    return names if sum(stacked[name].size for name in names) >= _MIN_VALUE_COUNT else []


def pack_extras(stacked: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and the metadata that store float32 extras of shape (state, [family,] group)."""
    by_state = np.concatenate(
        [array.reshape(len(array), -1, array.shape[-1]) for array in stacked.values()], 1
    )
    rows, stride = by_state.reshape(-1, by_state.shape[2]), by_state.shape[1]
    copies: dict[bytes, int] = {}
    predictors: list[Predictor] = []
    residuals = []
    for index, row in enumerate(rows):
        if (original := copies.get(row.tobytes())) is not None:
            predictors.append((_Mode.COPY, index - original, 0, 0))
        else:
            candidates = {
                each: _compute_residuals(rows, index, each) for each in _list_predictors(rows, index, stride)
            }
            predictors.append(min(candidates, key=lambda each: np.log2(1.0 + candidates[each]).sum()))
            residuals.append(candidates[predictors[-1]])
        copies[row.tobytes()] = index
    arrays = {_PREDICTORS_KEY: np.array(predictors, np.int32).T, _RESIDUALS_KEY: np.array(residuals)}
    family_counts = {name: array.shape[1] if array.ndim == 3 else 0 for name, array in stacked.items()}
    return arrays, {_META_KEY: family_counts}


def unpack_extras(
    section: StoredSection, state_count: int, group_count: int, state: int
) -> dict[str, np.ndarray]:
    """Return the packed extras of the state index `state`, in float32; none if `section` has none."""
    family_counts = section.meta.get(_META_KEY)
    if family_counts is None:
        return {}
    if type(family_counts) is not dict or any(type(n) is not int or n < 0 for n in family_counts.values()):
        raise section.make_damage_error(f"its {_META_KEY} are not a map of counts")
    stride = sum(max(1, count) for count in family_counts.values())
    predictors = section.read_array(_PREDICTORS_KEY, (4, state_count * stride)).astype(np.int32)
    stored_count = int(np.count_nonzero(predictors[0]))
    residuals = section.read_array(_RESIDUALS_KEY, (stored_count, group_count)).astype(np.uint32)
    try:
        rows = _decode_rows(predictors.T.tobytes(), residuals.tobytes(), group_count)
    except InputError as error:
        raise section.make_damage_error(str(error)) from error
    extras, start = {}, state * stride
    for name, count in family_counts.items():
        extras[name] = np.array(rows[start : start + count]) if count else rows[start]
        start += max(1, count)
    return extras


@lru_cache(maxsize=1)  # the states of an entry are loaded in succession
def _decode_rows(predictor_bytes: bytes, residual_bytes: bytes, group_count: int) -> list[np.ndarray]:
    """Return the rows of all states, which must not be modified."""
    folded = np.frombuffer(residual_bytes, np.uint32).reshape(-1, group_count)
    decoded = (folded >> 1) ^ -(folded & 1)
    stored_rows = iter(decoded)
    rows: list[np.ndarray] = []
    for index, predictor in enumerate(np.frombuffer(predictor_bytes, np.int32).reshape(-1, 4).tolist()):
        mode, *distances = predictor
        if mode not in _OPERAND_COUNTS or not all(0 < n <= index for n in distances[: _OPERAND_COUNTS[mode]]):
            raise InputError(f"packed row {index} has the invalid predictor {predictor}")
        if mode == _Mode.COPY:
            rows.append(rows[index - distances[0]])
            continue
        bits = next(stored_rows)
        if mode == _Mode.PREVIOUS_GROUP:
            bits[:] = bits.cumsum(dtype=np.uint32)
        else:
            bits += _predict_bits(rows, index, predictor)
        rows.append(bits.view(np.float32))
    if not np.isfinite(decoded.view(np.float32)).all():
        raise InputError("a packed extra is not finite")
    return rows


def _list_predictors(rows: np.ndarray, index: int, stride: int) -> Iterator[Predictor]:
    """Yield candidates for `rows[index]`, where a state has `stride` rows."""
    yield _Mode.PREVIOUS_GROUP, 0, 0, 0
    distances = range(1, 1 + min(index % stride, _SEARCH_WINDOW))
    if index >= stride:
        yield _Mode.SUM, stride, stride, stride
        for distance in distances:
            if not np.array_equal(rows[index - distance], rows[index - distance - stride]):
                yield from ((mode, stride, distance, distance + stride) for mode in (_Mode.SUM, _Mode.RATIO))
        return
    peak = int(abs(rows[index]).argmax())
    for distance in distances:
        if rows[index - distance, peak]:
            yield _Mode.SUM, distance, distance, distance
            with np.errstate(over="ignore"):
                factor = rows[index, peak] / rows[index - distance, peak]
            yield _Mode.MULTIPLE, distance, int(factor.view(np.int32)), 0


def _predict_bits(rows: np.ndarray | list[np.ndarray], index: int, predictor: Sequence[int]) -> np.ndarray:
    """Return the uint32 bits of the float32 prediction of row `index`, computed in float64."""
    mode, a, b, c = predictor
    with np.errstate(all="ignore"):
        first = rows[index - a].astype(np.float64)
        if mode == _Mode.MULTIPLE:
            values = first * np.int32(b).view(np.float32)
        elif mode == _Mode.SUM:
            values = first + rows[index - b] - rows[index - c]
        else:
            values = first * rows[index - b] / rows[index - c]
        is_normal = (abs(values) >= _FLOAT32.smallest_normal) & (abs(values) <= _FLOAT32.max)
    return np.where(is_normal, values, 0).astype(np.float32).view(np.uint32)


def _compute_residuals(rows: np.ndarray, index: int, predictor: Predictor) -> np.ndarray:
    """Return the differences from the prediction, with 0, -1, 1, -2, ... mapped to 0, 1, 2, 3, ..."""
    bits = rows[index].view(np.uint32)
    if predictor[0] == _Mode.PREVIOUS_GROUP:
        differences = np.diff(bits, prepend=np.uint32(0))
    else:
        differences = bits - _predict_bits(rows, index, predictor)
    return (differences << 1) ^ -(differences >> 31)
