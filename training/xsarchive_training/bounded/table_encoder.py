"""Bounded encoding of an entry's self-shielding tables, verified by decoding every column."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xsarchive_formats.archive.writer import EncodedEntry
from xsarchive_formats.codecs import bounded
from xsarchive_formats.codecs.vectors import decode_vectors, encode_vectors
from xsarchive_formats.container.sections import Section, StoredSection, store_in_memory
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.shielding_errors import (
    compute_vector_bound,
    is_table_within,
    measure_table_errors,
)
from xsarchive_formats.data.source import EntryInfo, EntryOperators
from xsarchive_formats.errors import InputError
from xsarchive_training.bounded.table_quantise import TableBounds, list_shielded_extras, quantise_tables
from xsarchive_training.bounded.table_serialise import serialise_tables

_MIN_TOLERANCE = 5e-6  # below this, the vector bound approaches the float32 rounding of the base


def add_tables(
    encoded: EncodedEntry,
    info: EntryInfo,
    states: Sequence[CrossSections],
    tolerance: float,
    step_scale: float,
) -> EncodedEntry | None:
    """Add the self-shielding tables to an entry whose column 0 is already encoded.

    Parameters
    ----------
    encoded : EncodedEntry
        Column 0, in the bounded codec.
    info : EntryInfo
    states : sequence of CrossSections
        Exact data at each temperature.
    tolerance : float
        Maximum relative error of a matrix element.
    step_scale : float
        The fraction of the bounds, at most 1, that sets the quantisation steps.

    Returns
    -------
    EncodedEntry or None
        None if only lossless storage satisfies the bounds.
    """
    extra_names = list_shielded_extras(states)
    shapes = {
        (
            state.shielding and state.shielding.total.shape,
            *(state.extras[name].shape if name in state.extras else None for name in extra_names),
        )
        for state in states
    }
    if len(shapes) > 1 or tolerance < _MIN_TOLERANCE:
        return None
    bounds = TableBounds(tolerance, compute_vector_bound(tolerance))
    vector_arrays, vector_meta, _ = encode_vectors(states, rounded=True)
    base_section = store_in_memory(
        Section("entry", info.name, {**vector_arrays, **encoded.arrays}, vector_meta)
    )
    meta = {"shielded_extras": extra_names}
    arrays, loaded_bytes = dict(encoded.arrays), 0
    for first_state in range(0, len(states), bounded.STATES_PER_STREAM):
        indices = range(len(states))[first_state : first_state + bounded.STATES_PER_STREAM]
        bases = [_decode_base(base_section, info, len(states[0].total), index) for index in indices]
        key = bounded.get_stream_key("shielding", first_state)
        # Overflow on extreme data is detected by the error check below.
        with np.errstate(all="ignore"):
            try:
                quantised = quantise_tables(
                    [states[i] for i in indices], bases, extra_names, bounds, step_scale
                )
                arrays[key] = serialise_tables(*quantised)
                section = store_in_memory(Section("entry", info.name, {key: arrays[key]}, meta))
                for index, base in zip(indices, bases, strict=True):
                    table = bounded.decode_table(section, info, index, base)
                    if not is_table_within(
                        measure_table_errors(states[index], replace(base, shielding=table)), *bounds
                    ):
                        return None
                    loaded_bytes += table.nbytes
            except (InputError, np.linalg.LinAlgError):
                return None
    memory = {**encoded.memory, "shielding": loaded_bytes}
    return EncodedEntry("bounded", arrays, memory, meta, vector_error_bound=bounds.vectors)


def _decode_base(section: StoredSection, info: EntryInfo, group_count: int, state: int) -> EntryOperators:
    total, extras = decode_vectors(section, info, group_count, state)
    return EntryOperators(total, *bounded.decode_entry(section, info, group_count, state, info.order), extras)
