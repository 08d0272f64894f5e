"""The state coordinates of a native material: the counterpart of `compute_axis_weights` over an image.

A corner of the grid cell has one bit for each axis, which selects the lower or the upper node.
"""

from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats.data.states import AXIS_TOLERANCE
from xsarchive_formats.image import ImageAxis, ImageEntry
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.libc import load_record, strcasecmp, write_error
from xsarchive_runtime.backend.pointers import as_pointer
from xsarchive_runtime.capi.handles import get_entry


class StateArguments(NamedTuple):
    """The state of a material. `axis_names` and `coordinates` are the caller's addresses."""

    axis_count: int
    axis_names: int
    coordinates: int


@kernel
def _find_coordinate(state: StateArguments, axis_name: int) -> int:
    """Return the first index of `state` with the string `axis_name`, or -1."""
    for index in range(state.axis_count):
        if strcasecmp(as_pointer(state.axis_names, np.int64)[index], axis_name) == 0:
            return index
    return -1


@kernel
def check_axis_names(message: int, base: int, state: StateArguments, entry_count: int, indices: Any) -> int:
    """Check that each name of `state` is distinct, and is an axis of one of the image's entries `indices`."""
    if state.axis_count < 0:
        return write_error(message, "axis_count must be 0 or more, not %ld", (state.axis_count,))
    if state.axis_count and not (state.axis_names and state.coordinates):
        return write_error(message, "axis_names or coordinates is NULL", ())
    for index in range(state.axis_count):
        name, is_known = as_pointer(state.axis_names, np.int64)[index], False
        if name == 0:
            return write_error(message, "an axis name is NULL", ())
        if _find_coordinate(state, name) != index:
            return write_error(message, "axis_names lists %.200s twice", (name,))
        for item in range(entry_count):
            entry = get_entry(base, indices[item])
            for axis in range(entry.axis_count):
                is_known |= strcasecmp(name, base + load_record(base + entry.axes, axis, ImageAxis).name) == 0
        if not is_known:
            return write_error(message, "the state gives %.200s, which is not an axis of any entry", (name,))
    return 0


@kernel
def check_coordinates(message: int, base: int, entry: ImageEntry, state: StateArguments) -> int:
    """Check that `state` has a coordinate within each axis of `entry` that has several values."""
    for axis in range(entry.axis_count):
        name, count, offset = load_record(base + entry.axes, axis, ImageAxis)
        stored, index = as_pointer(base + offset, np.float64), _find_coordinate(state, base + name)
        low, high = stored[0], stored[count - 1]
        if index < 0 and count > 1:
            return write_error(
                message,
                "%s is tabulated over %s, from %.9g to %.9g: give the material a state with that axis",
                (base + entry.name, base + name, low, high),
            )
        coordinate = low if index < 0 else as_pointer(state.coordinates, np.float64)[index]
        if not low - AXIS_TOLERANCE * abs(low) <= coordinate <= high + AXIS_TOLERANCE * abs(high):
            return write_error(
                message,
                "%s is tabulated from %.9g to %.9g, and %s = %.9g lies outside that range",
                (base + entry.name, low, high, base + name, coordinate),
            )
    return 0


@kernel
def weigh_corner(base: int, entry: ImageEntry, state: StateArguments, corner: int) -> tuple[int, float]:
    """Return the state index of a corner at the lowest temperature, and its weight, which is 0 if unused."""
    point, weight = 0, 1.0
    for axis in range(entry.axis_count):
        name, count, offset = load_record(base + entry.axes, axis, ImageAxis)
        stored, index = as_pointer(base + offset, np.float64), _find_coordinate(state, base + name)
        coordinate = stored[0] if index < 0 else as_pointer(state.coordinates, np.float64)[index]
        lower, fraction, is_upper = 0, 0.0, corner >> axis & 1
        while lower + 1 < count and stored[lower + 1] <= coordinate:
            lower += 1
        if lower + 1 < count and coordinate > stored[lower]:
            fraction = (coordinate - stored[lower]) / (stored[lower + 1] - stored[lower])
        elif is_upper:
            return 0, 0.0
        point, weight = point * count + lower + is_upper, weight * (fraction if is_upper else 1 - fraction)
    return point * max(1, entry.temperature_count), weight
