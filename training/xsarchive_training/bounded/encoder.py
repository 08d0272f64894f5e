"""Bounded encoding of library entries, verified by decoding each stream.

For tolerance t, the decoded Legendre moments S' of the matrices S[l, from, to] satisfy

    abs(S'_l - S_l) <= t max(abs(S_l), abs(S_0))

for every element, and P0 row sums are preserved to float32 precision. The quantisation step is h = 2 u /
(1 + u), where u <= t is the effective tolerance. A matrix whose stream fails the check is stored
losslessly.
"""

import logging
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from xsarchive_formats.archive.writer import EncodedEntry, encode_lossless, write_archive
from xsarchive_formats.codecs import lossless
from xsarchive_formats.codecs.bounded import STATES_PER_STREAM, get_stream_key
from xsarchive_formats.codecs.bounded.model import STEP_UNIT, expand_state
from xsarchive_formats.codecs.bounded.parsing import read_states, read_stream_header
from xsarchive_formats.codecs.bounded.stream import StreamReader
from xsarchive_formats.codecs.lossless import Arrays
from xsarchive_formats.data.library import CrossSections, Library
from xsarchive_formats.data.matrix_errors import measure_errors
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.formatting import Progress
from xsarchive_training.bounded.quantise import quantise_matrices
from xsarchive_training.bounded.serialise import serialise_stream
from xsarchive_training.bounded.sharing.families import EntrySharer
from xsarchive_training.bounded.table_encoder import add_tables

_LOGGER = logging.getLogger("xsarchive")

DEFAULT_TOLERANCE = 1e-3
_ROUNDING_ALLOWANCE = 3e-7  # part of the tolerance reserved for float32 rounding and row shifts
_MAX_EFFECTIVE_TOLERANCE = 0.1  # larger tolerances give a negligible size reduction
# Below this group count the tolerance is reduced in proportion: errors do not average out over few groups,
# one element can change k, and the additional bytes are few.
_FINE_STRUCTURE_GROUP_COUNT = 400
_SCALED_BASE_FRACTION = 0.9
_FLOAT32_RANGE = (1e-30, 1e30)
_FLOAT64_RANGE = (1e-290, 1e290)


def write_bounded(
    path: PathLike,
    library: Library,
    tolerance: float = DEFAULT_TOLERANCE,
    progress: Progress | None = None,
    **writer_options: Any,
) -> None:
    """Write a bounded archive that is no larger than the lossless archive.

    Parameters
    ----------
    path : PathLike
        Output file.
    library : Library
        Cross sections to encode.
    tolerance : float
        Maximum relative error of a matrix element, between 0 and 1.
    progress : Progress | None
        Called with (stage, completed count, total count).
    **writer_options : Any
        `mapper` and `keep_stored` of `write_archive`. `share=None` stores every entry apart.
    """
    _check_tolerance(tolerance)
    encode = partial(encode_entry, tolerance=tolerance)
    effective_tolerance = compute_effective_tolerance(tolerance, library.groups)
    sharer = EntrySharer(library.groups, tolerance, effective_tolerance, encode, progress)
    options: dict[str, Any] = {"share": sharer, "progress": progress} | writer_options
    write_archive(path, library, "bounded", encode, tolerance=tolerance, **options)


def encode_entry(info: EntryInfo, states: Sequence[CrossSections], tolerance: float) -> EncodedEntry:
    """Encode the matrices and self-shielding tables of one entry at all its temperatures.

    Parameters
    ----------
    info : EntryInfo
        Entry metadata.
    states : Sequence[CrossSections]
        Cross sections at each temperature.
    tolerance : float
        Maximum relative error of a matrix element, between 0 and 1.

    Returns
    -------
    EncodedEntry
        Arrays to store, and the bytes of each operator after loading.
    """
    _LOGGER.info("encoding entry %s with tolerance %g", info.name, tolerance)
    # Where a table scales whole rows, the error of its factors adds to that of the base.
    scaled_tolerance = tolerance * (_SCALED_BASE_FRACTION if len(info.sigma_zeros) > 1 else 1)
    table = states[0].shielding
    is_mostly_shielded = table and 2 * len(table.scatter.sources) > np.count_nonzero(states[0].scatter[0])
    scatter_tolerance = scaled_tolerance if is_mostly_shielded else tolerance
    arrays, loaded_bytes = encode_scatter("scatter", [state.scatter for state in states], scatter_tolerance)
    memory = {"scatter": loaded_bytes}
    if info.fissile:
        matrices = [s.nu_fission[None] for s in states if s.nu_fission is not None and s.chi is None]
        encoded = (
            _encode_streams("fission", matrices, scaled_tolerance, False)
            if len(matrices) == len(states)
            else None
        )
        fission, memory["fission"] = encoded or lossless.encode_fission(states, rounded=True)
        arrays |= fission
    encoded_base = EncodedEntry("bounded", arrays, memory)
    if not info.sigma_zeros:
        return encoded_base
    step_scale = compute_effective_tolerance(tolerance, len(states[0].total)) / tolerance
    return add_tables(encoded_base, info, states, tolerance, step_scale) or encode_lossless(info, states)


def encode_scatter(key: str, matrices: Sequence[np.ndarray], tolerance: float) -> tuple[Arrays, int]:
    """Encode scattering matrices, losslessly if no stream satisfies `tolerance`.

    Parameters
    ----------
    key : str
        Prefix of the array keys.
    matrices : Sequence[ndarray]
        One array [l, from, to] for each state, in the library's units.
    tolerance : float
        Maximum relative error of a matrix element, between 0 and 1.

    Returns
    -------
    tuple[Arrays, int]
        Arrays to store, and their bytes after loading.
    """
    _check_tolerance(tolerance)
    return _encode_streams(key, matrices, tolerance, True) or lossless.encode_scatter(key, matrices)


def _check_tolerance(tolerance: float) -> None:
    if not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
        raise InputError(f"the tolerance must lie between 0 and 1, such as 1e-3, not {tolerance!r}")


def _encode_streams(
    key: str, matrices: Sequence[np.ndarray], tolerance: float, has_diagonal: bool
) -> tuple[Arrays, int] | None:
    """Return the streams and their loaded bytes, or None if `tolerance` requires lossless storage."""
    extremes = [(m.min(where=m > 0, initial=1), m.max()) for state in matrices for m in map(abs, state)]
    min_magnitude, max_magnitude = min(low for low, _ in extremes), max(high for _, high in extremes)
    if (
        tolerance < 3 * _ROUNDING_ALLOWANCE
        or min_magnitude < _FLOAT64_RANGE[0]
        or max_magnitude > _FLOAT64_RANGE[1]
    ):
        return None
    precisions = (
        (True, False) if _FLOAT32_RANGE[0] < min_magnitude and max_magnitude < _FLOAT32_RANGE[1] else (False,)
    )
    arrays: Arrays = {}
    loaded_bytes = 0
    for first_state in range(0, len(matrices), STATES_PER_STREAM):
        states = matrices[first_state : first_state + STATES_PER_STREAM]
        attempts = (
            _encode_verified_stream(states, tolerance, is_float32, has_diagonal) for is_float32 in precisions
        )
        if not (encoded := next(filter(None, attempts), None)):
            return None
        arrays[get_stream_key(key, first_state)] = encoded[0]
        loaded_bytes += encoded[1]
    return arrays, loaded_bytes


def compute_effective_tolerance(tolerance: float, group_count: int) -> float:
    """Return the relative tolerance that the quantisers aim at, for the guaranteed `tolerance`."""
    reduced = min(tolerance, _MAX_EFFECTIVE_TOLERANCE) * min(1, group_count / _FINE_STRUCTURE_GROUP_COUNT)
    return max(reduced - _ROUNDING_ALLOWANCE, 2 * _ROUNDING_ALLOWANCE)


def _encode_verified_stream(
    matrices: Sequence[np.ndarray], tolerance: float, is_float32: bool, has_diagonal: bool
) -> tuple[np.ndarray, int] | None:
    group_count = matrices[0].shape[1]
    effective_tolerance = compute_effective_tolerance(tolerance, group_count)
    # The error of a higher moment is half a step times the decoded P0, which may exceed the exact P0.
    step = int(2 * effective_tolerance / (1 + effective_tolerance) / STEP_UNIT) * STEP_UNIT
    loaded_bytes = 0
    # Overflow on extreme data is detected by the error check below.
    with np.errstate(all="ignore"):
        try:
            stream = serialise_stream(*quantise_matrices(matrices, step, is_float32, has_diagonal))
            reader = StreamReader(stream)
            header = read_stream_header(reader, group_count)
            for reference, state in zip(
                matrices, read_states(reader, header, len(matrices[0])), strict=False
            ):
                decoded = expand_state(header, state)
                if not measure_errors(reference, decoded, has_diagonal).is_within(tolerance):
                    return None
                loaded_bytes += sum(matrix.nbytes for matrix in decoded)
        except (InputError, np.linalg.LinAlgError):
            return None
    return stream, loaded_bytes
