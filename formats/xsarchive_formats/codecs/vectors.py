"""Storage of an entry's totals and extras, for the codecs that do not encode these themselves."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from xsarchive_formats.codecs import packed_extras
from xsarchive_formats.codecs.lossless import Arrays, downcast_to_float32
from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.source import EntryInfo

_MIN_CACHED_STATE_COUNT = 16


class _StackedVectors(NamedTuple):
    """The vectors of all states of an entry."""

    total: np.ndarray
    extras: Arrays
    keys_by_state: dict[str, dict[str, str]]  # of the extras that are stored for one state


# At most one item. Without it, the time to decode every state would be quadratic in their number.
_last_vectors: WeakKeyDictionary[StoredSection, _StackedVectors] = WeakKeyDictionary()


def encode_vectors(
    states: Sequence[CrossSections], rounded: bool
) -> tuple[Arrays, dict[str, Any], dict[str, int]]:
    """Encode the totals and extras of an entry.

    Parameters
    ----------
    states : sequence of CrossSections
        In the order of their state indices.
    rounded : bool
        Allow the values to be rounded to float32.

    Returns
    -------
    arrays : dict of str to ndarray
    meta : dict
        Keys for the entry's metadata. It is empty unless extras are packed.
    memory : dict of str to int
        Loaded size of each component in bytes.
    """

    def convert_array(array: np.ndarray) -> np.ndarray:
        return downcast_to_float32(array.astype(np.float64), rounded)

    arrays = {"total": convert_array(np.stack([state.total for state in states]))}
    memory = {"total": 8 * arrays["total"].size}
    stacked: Arrays = {}
    for name in dict.fromkeys(name for state in states for name in state.extras):
        by_state = {
            i: np.asarray(state.extras[name]) for i, state in enumerate(states) if name in state.extras
        }
        memory["extras"] = memory.get("extras", 0) + sum(8 * array.size for array in by_state.values())
        if len(by_state) == len(states) and len({array.shape for array in by_state.values()}) == 1:
            stacked[name] = convert_array(np.stack(list(by_state.values())))
        else:
            arrays |= {f"extras/{index}/{name}": convert_array(array) for index, array in by_state.items()}
    packed_names = packed_extras.select_extras(stacked, len(states[0].total)) if rounded else []
    arrays |= {f"extras/all/{name}": array for name, array in stacked.items() if name not in packed_names}
    if not packed_names:
        return arrays, {}, memory
    packed_arrays, meta = packed_extras.pack_extras({name: stacked[name] for name in packed_names})
    return arrays | packed_arrays, meta, memory


def decode_vectors(
    section: StoredSection, info: EntryInfo, group_count: int, state: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the total, shape (group,), and the extras of the state index `state`, in float64."""
    vectors = _last_vectors.get(section) or _read_stacked_vectors(
        section, info.state_count, section.read_array("total", (info.state_count, group_count))
    )
    if info.state_count >= _MIN_CACHED_STATE_COUNT:
        _last_vectors.clear()
        _last_vectors[section] = vectors
    return vectors.total[state].astype(np.float64), _select_extras(section, info, group_count, state, vectors)


def decode_extras(
    section: StoredSection, info: EntryInfo, group_count: int, state: int
) -> dict[str, np.ndarray]:
    """Return the extras as `decode_vectors` does, for an entry that has no array "total"."""
    vectors = _read_stacked_vectors(section, info.state_count, np.empty(0))
    return _select_extras(section, info, group_count, state, vectors)


def _select_extras(
    section: StoredSection, info: EntryInfo, group_count: int, state: int, vectors: _StackedVectors
) -> dict[str, np.ndarray]:
    extras = packed_extras.unpack_extras(section, info.state_count, group_count, state)
    extras |= {name: array[state, ...] for name, array in vectors.extras.items()}
    for name, key in vectors.keys_by_state.get(str(state), {}).items():
        extras[name] = section.read_array(key, section.records[key].shape)
    return {name: array.astype(np.float64) for name, array in extras.items()}


def _read_stacked_vectors(section: StoredSection, state_count: int, total: np.ndarray) -> _StackedVectors:
    vectors = _StackedVectors(total, {}, {})
    for key, record in section.records.items():
        component, state_key, name = [*key.split("/", 2), "", ""][:3]
        if component == "extras" and state_key == "all":
            vectors.extras[name] = section.read_array(key, (state_count, *record.shape[1:]))
        elif component == "extras":
            vectors.keys_by_state.setdefault(state_key, {})[name] = key
    return vectors
