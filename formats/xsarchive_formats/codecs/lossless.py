"""The lossless codec, which stores the non-zero band of each matrix column exactly."""

from collections.abc import Sequence

import numpy as np

from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.support.ragged import find_row_extents

Arrays = dict[str, np.ndarray]


def encode_matrix(key: str, matrix: np.ndarray) -> Arrays:
    """Encode, for each outgoing group, the band from its first to its last non-zero incoming group.

    Parameters
    ----------
    key : str
        Prefix of the array names.
    matrix : ndarray, shape (from, to)

    Returns
    -------
    dict of str to ndarray
        `key/bands`, the start and length of each band with shape (2, to), and `key/values`.
    """
    present = matrix.T != 0
    first, last = find_row_extents(present)
    end = last + present.any(axis=1)
    group_indices = np.arange(len(matrix))
    values = matrix.T[(group_indices >= first[:, None]) & (group_indices < end[:, None])]
    bands = np.stack([first, end - first]).astype(np.uint16)
    return {f"{key}/bands": bands, f"{key}/values": downcast_to_float32(values)}


def decode_matrix(section: StoredSection, key: str, group_count: int) -> FactoredMatrix:
    """Invert `encode_matrix`.

    Parameters
    ----------
    section : StoredSection
    key : str
        Prefix of the array names.
    group_count : int
    """
    first, counts = section.read_array(f"{key}/bands", (2, group_count)).astype(np.int64)
    if (
        min(first.min(), counts.min()) < 0
        or max(first.max(), counts.max(), (first + counts).max()) > group_count
    ):
        raise section.make_damage_error(f"a band of {key} lies outside the {group_count} groups")
    starts = np.concatenate([[0], np.cumsum(counts)])
    values = section.read_array(f"{key}/values", (int(starts[-1]),)).astype(np.float64, copy=False)
    sources = (np.arange(starts[-1]) - np.repeat(starts[:-1] - first, counts)).astype(np.uint16)
    return FactoredMatrix(starts, sources, values, np.empty((0, 5), np.int32), np.empty(0))


def downcast_to_float32(values: np.ndarray, rounded: bool = False) -> np.ndarray:
    """Convert to float32 if every value is preserved; otherwise return `values` unchanged.

    Parameters
    ----------
    values : ndarray
    rounded : bool
        Accept a relative error of 2**-24 instead of requiring equality.
    """
    with np.errstate(over="ignore"):
        as_float32 = values.astype(np.float32)
    is_preserved = abs(as_float32 - values) <= 2.0**-24 * abs(values) if rounded else as_float32 == values
    return as_float32 if is_preserved.all() else values


def encode_entry(states: Sequence[CrossSections]) -> tuple[Arrays, dict[str, int]]:
    """Encode the scattering and fission matrices of an entry.

    Parameters
    ----------
    states : sequence of CrossSections
        One for each state.

    Returns
    -------
    arrays : dict of str to ndarray
    memory : dict of str to int
        Loaded size of each component in bytes.
    """
    arrays, loaded_bytes = encode_scatter("scatter", [state.scatter for state in states])
    if states[0].nu_fission is None:
        return arrays, {"scatter": loaded_bytes}
    fission, fission_bytes = encode_fission(states)
    return arrays | fission, {"scatter": loaded_bytes, "fission": fission_bytes}


def encode_scatter(key: str, matrices: Sequence[np.ndarray]) -> tuple[Arrays, int]:
    """Encode scattering moments.

    Parameters
    ----------
    key : str
        Prefix of the array names.
    matrices : sequence of ndarray, shape (l, from, to)
        One for each state.

    Returns
    -------
    arrays : dict of str to ndarray
    loaded_bytes : int
    """
    arrays: Arrays = {}
    for state, moments in enumerate(matrices):
        for moment, matrix in enumerate(moments):
            arrays |= encode_matrix(f"{key}/{state}/{moment}", matrix)
    return arrays, _count_loaded_bytes(arrays)


def encode_fission(states: Sequence[CrossSections], rounded: bool = False) -> tuple[Arrays, int]:
    """Encode fission data in its original form: a matrix, or nu-fission and chi vectors.

    Parameters
    ----------
    states : sequence of CrossSections
        One for each state.
    rounded : bool
        Allow the vectors to be rounded to float32.

    Returns
    -------
    arrays : dict of str to ndarray
    loaded_bytes : int
    """
    arrays: Arrays = {}
    for index, state in enumerate(states):
        if state.nu_fission is not None and state.chi is not None:
            arrays[f"fission/{index}/vectors"] = downcast_to_float32(
                np.stack([state.nu_fission, state.chi]), rounded
            )
        elif state.nu_fission is not None:
            arrays |= encode_matrix(f"fission/{index}", state.nu_fission)
    return arrays, _count_loaded_bytes(arrays)


def _count_loaded_bytes(arrays: Arrays) -> int:
    bytes_per_value = {"values": 10, "bands": 4, "vectors": 8}
    return sum(array.size * bytes_per_value[key.rpartition("/")[2]] for key, array in arrays.items())


def decode_entry(
    section: StoredSection, info: EntryInfo, group_count: int, state: int, order: int
) -> tuple[tuple[FactoredMatrix, ...], FactoredMatrix | None]:
    """Decode one state of an entry.

    Parameters
    ----------
    section : StoredSection
    info : EntryInfo
    group_count : int
    state : int
        The state index; see `EntryInfo.grid`.
    order : int
        Highest Legendre order to decode, at most `info.order`.

    Returns
    -------
    scatter : tuple of FactoredMatrix
        By Legendre order.
    fission : FactoredMatrix or None
    """
    scatter = decode_scatter(section, "scatter", group_count, state, order)
    return scatter, decode_fission(section, group_count, state) if info.fissile else None


def decode_scatter(
    section: StoredSection, key: str, group_count: int, state: int, order: int
) -> tuple[FactoredMatrix, ...]:
    """Decode the moments stored under the prefix `key`. Other parameters are as in `decode_entry`."""
    return tuple(
        decode_matrix(section, f"{key}/{state}/{moment}", group_count) for moment in range(order + 1)
    )


def decode_fission(section: StoredSection, group_count: int, state: int) -> FactoredMatrix:
    """Decode the fission matrix of one state. Parameters are as in `decode_entry`."""
    if f"fission/{state}/vectors" in section:
        return FactoredMatrix.from_outer(*section.read_array(f"fission/{state}/vectors", (2, group_count)))
    return decode_matrix(section, f"fission/{state}", group_count)
