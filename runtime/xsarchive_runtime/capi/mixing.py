"""Builds the mixture of a native material: the counterpart of `Store.material` over an image."""

from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats.data.states import TEMPERATURE_TOLERANCE
from xsarchive_formats.image import CURVATURE_COUNT, ImageEntry, ImageState, ImageVector
from xsarchive_runtime.backend import libc
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.libc import INPUT_ERROR, load_record, store_record, write_error
from xsarchive_runtime.backend.pointers import allocate_on_stack, as_pointer, to_int64, view_array
from xsarchive_runtime.capi.handles import (
    NativeMixture,
    Part,
    find_entry,
    get_entry,
    get_image,
    get_state,
    report_no_memory,
    view_mixture_record,
)
from xsarchive_runtime.capi.networks import select_networks
from xsarchive_runtime.capi.states import StateArguments, check_axis_names, check_coordinates, weigh_corner
from xsarchive_runtime.materials.mixture_terms import fill_column_weights
from xsarchive_runtime.materials.shielding import MAX_SIGMA_ZERO, MixtureCurves, iterate_sigma_zeros

_MIXTURE_BYTES, _PART_BYTES = 8 * len(NativeMixture._fields), 8 * len(Part._fields)
_STATE_BYTES = 8 * len(ImageState._fields)
_COMPUTED = -1.0  # in `xsa_options.sigma_zeros`


class Recipe(NamedTuple):
    """The arguments of a material. Fields that name arrays are the caller's addresses."""

    entry_count: int
    entry_names: int
    densities: int
    temperature: float
    state: StateArguments
    stated_order: int  # or -1
    allow_untrusted: int
    escape: int  # float64, with `escape_stride` of 0 or 1 between groups; or 0
    escape_stride: int
    sigma_zeros: int  # or 0
    previous: int  # the address of a NativeMixture whose stated sigma-zeros are kept, or 0


@kernel
def _weigh_temperatures(base: int, entry: ImageEntry, temperature: float, weights: Any) -> int:
    """Overwrite CURVATURE_COUNT `weights`, and return the index of the first. Absent temperatures get 0."""
    stored, count = as_pointer(base + entry.temperatures, np.float64), entry.temperature_count
    lower = 0
    while lower + 1 < count and stored[lower + 1] <= temperature:
        lower += 1
    for index in range(CURVATURE_COUNT):
        weights[index] = index == 1
    if lower + 1 < count and temperature > stored[lower]:
        low, high = np.sqrt(stored[lower]), np.sqrt(stored[lower + 1])
        fraction = (np.sqrt(temperature) - low) / (high - low)
        weights[1], weights[2] = 1 - fraction, fraction
        curvatures = as_pointer(base + entry.curvatures, np.float64)
        for index in range(max(0, 1 - lower), min(CURVATURE_COUNT, count + 1 - lower)):
            weights[index] += fraction * (1 - fraction) * curvatures[lower * CURVATURE_COUNT + index]
    return lower - 1


@kernel
def _check_temperature(message: int, base: int, entry: ImageEntry, temperature: float) -> int:
    stored, count = as_pointer(base + entry.temperatures, np.float64), entry.temperature_count
    if count == 0 or (count == 1 and temperature == 0):
        return 0
    low, high = stored[0], stored[count - 1]
    if not low - TEMPERATURE_TOLERANCE <= temperature <= high + TEMPERATURE_TOLERANCE:
        return write_error(
            message,
            "%s is stored from %g to %g K, and %g K lies outside that range",
            (base + entry.name, low, high, temperature),
        )
    return 0


@kernel
def _check_recipe(message: int, archive: int, recipe: Recipe, indices: Any, is_listed: Any) -> int:
    """Overwrite `indices` [listed entry] with image indices. Return the Legendre order, or -1 on failure."""
    base, root = get_image(archive)
    densities, stored_order = as_pointer(recipe.densities, np.float64), 0
    for item in range(recipe.entry_count):
        name = as_pointer(recipe.entry_names, np.int64)[item]
        index = find_entry(message, archive, name)
        if index < 0:
            return -1
        if is_listed[index]:
            write_error(message, "entry_names lists %s twice", (name,))
            return -1
        if not 0 <= densities[item] < np.inf:
            write_error(
                message, "the density of %s must be finite and 0 or more, not %g", (name, densities[item])
            )
            return -1
        indices[item], is_listed[index] = index, 1
        stored_order = max(stored_order, get_entry(base, index).order)
    if check_axis_names(message, base, recipe.state, recipe.entry_count, indices):
        return -1
    is_stated = recipe.stated_order >= 0
    order = min(recipe.stated_order, root.order) if is_stated else stored_order
    for item in range(recipe.entry_count):
        entry = get_entry(base, indices[item])
        refusal = as_pointer(base + entry.refusals, np.int64)[is_stated * (root.order + 1) + order]
        if densities[item] > 0 and refusal:
            write_error(message, "%s", (base + refusal,))
            return -1
        if densities[item] > 0 and (
            _check_temperature(message, base, entry, recipe.temperature)
            or check_coordinates(message, base, entry, recipe.state)
        ):
            return -1
    return min(order, stored_order)


@kernel
def _allocate_mixture(archive: int, recipe: Recipe, indices: Any, order: int) -> int:
    """Return the address of a mixture whose parts and weights are set, or 0 if there is no memory."""
    base, root = get_image(archive)
    densities, group_count = as_pointer(recipe.densities, np.float64), root.group_count
    state_weights, part_count, row_count = allocate_on_stack(CURVATURE_COUNT, np.float64), 0, 0
    for item in range(recipe.entry_count):
        if densities[item] > 0:
            entry = get_entry(base, indices[item])
            _weigh_temperatures(base, entry, recipe.temperature, state_weights)
            row_count += entry.column_count > 1
            for corner in range(1 << entry.axis_count):
                if weigh_corner(base, entry, recipe.state, corner)[1] != 0:
                    for index in range(CURVATURE_COUNT):
                        part_count += state_weights[index] != 0
    weights = _MIXTURE_BYTES + _PART_BYTES * part_count
    total = weights + 16 * part_count
    tables = total + 16 * group_count
    networks = tables + 8 * (order + 2)
    sigma_zero = networks + 32
    address = libc.calloc(sigma_zero + 4 * row_count * group_count, 1)
    if address == 0:
        return 0
    mixture = NativeMixture(
        archive,
        base,
        group_count,
        order,
        recipe.stated_order,
        recipe.allow_untrusted,
        part_count,
        address + _MIXTURE_BYTES,
        address + weights,
        address + weights + 8 * part_count,
        address + sigma_zero,
        address + total,
        address + total + 8 * group_count,
        address + tables,
        address + networks,
        address + networks + 24,
    )
    store_record(address, 0, mixture)
    part = row = 0
    for item in range(recipe.entry_count):
        if densities[item] > 0:
            entry = get_entry(base, indices[item])
            first_temperature = _weigh_temperatures(base, entry, recipe.temperature, state_weights)
            for corner in range(1 << entry.axis_count):
                first_state, corner_weight = weigh_corner(base, entry, recipe.state, corner)
                for index in range(CURVATURE_COUNT):
                    if corner_weight == 0 or state_weights[index] == 0:
                        continue
                    state = base + entry.states + (first_state + first_temperature + index) * _STATE_BYTES
                    weight = densities[item] * corner_weight * state_weights[index]
                    store_record(mixture.parts, part, Part(indices[item], state, to_int64(0)))
                    as_pointer(mixture.weights, np.float64)[part] = weight
                    as_pointer(mixture.sigma_zero_rows, np.int64)[part] = (
                        row if entry.column_count > 1 else -1
                    )
                    part += 1
            row += entry.column_count > 1
    return address


@kernel
def find_part(mixture: NativeMixture, entry_index: int) -> int:
    """Return the first part of the image's entry `entry_index`, or -1."""
    for part in range(mixture.part_count):
        if load_record(mixture.parts, part, Part).entry == entry_index:
            return part
    return -1


@kernel
def add_vector(mixture: NativeMixture, part: int, reaction: int, weight: float, out: Any) -> bool:
    """Add `weight` times a cross section of `part` to `out` [group]. Return false if out of memory."""
    state, group_count = get_state(mixture, part), mixture.group_count
    row_count, offset = load_record(mixture.base + state.vectors, reaction, ImageVector)
    values = as_pointer(mixture.base + offset, np.float64)
    if row_count == 1:
        for group in range(group_count):
            out[group] += weight * values[group]
        return True
    buffer = libc.malloc(8 * row_count * group_count)
    if buffer == 0:
        return False
    # Every directory of a state has its table. The record indexes directories by part.
    record, column_weights = (
        view_mixture_record(mixture, mixture.base + state.directories - 8 * part),
        as_pointer(buffer, np.float64),
    )
    fill_column_weights(record, part, column_weights)
    for first in range(0, row_count * group_count, group_count):
        for group in range(group_count):
            out[group] += weight * column_weights[first + group] * values[first + group]
    libc.free(buffer)
    return True


@kernel
def _compute_sigma_zeros(mixture: NativeMixture) -> bool:
    """Solve the Bondarenko equations. `mixture.total` holds the untabulated parts. False if out of memory."""
    (base, root), group_count, part_count = (
        get_image(mixture.archive),
        mixture.group_count,
        mixture.part_count,
    )
    rows, weights = as_pointer(mixture.sigma_zero_rows, np.int64), as_pointer(mixture.weights, np.float64)
    row_count = 0
    for part in range(part_count):
        row_count = max(row_count, rows[part] + 1)
    size = row_count * group_count
    buffer = libc.calloc(3 * size + 5 * part_count + 1, 8)
    if buffer == 0:
        return False
    address = buffer + 24 * size
    curves = MixtureCurves(
        view_array(as_pointer(address, np.float64), (row_count,)),
        view_array(as_pointer(address + 32 * part_count, np.int64), (row_count + 1,)),
        view_array(as_pointer(address + 8 * part_count, np.float64), (part_count,)),
        view_array(as_pointer(address + 16 * part_count, np.int64), (part_count, to_int64(2))),
        view_array(as_pointer(base + root.curve_sigma_zeros, np.float64), (root.curve_row_count,)),
        view_array(as_pointer(base + root.curves, np.float64), (root.curve_row_count, group_count)),
        view_array(as_pointer(mixture.total, np.float64), (group_count,)),
    )
    count = 0
    for part in range(part_count):
        if rows[part] >= 0:
            curves.densities[rows[part]] += weights[part]
            curves.entry_starts[rows[part] + 1] = count + 1
            curves.part_weights[count] = weights[part]
            curves.part_rows[count, 0] = get_state(mixture, part).curve_row
            curves.part_rows[count, 1] = get_entry(
                base, load_record(mixture.parts, part, Part).entry
            ).column_count
            count += 1
    escape = view_array(as_pointer(buffer, np.float64), (row_count, group_count))
    sigma_zero = view_array(as_pointer(buffer + 8 * size, np.float64), (row_count, group_count))
    totals = view_array(as_pointer(buffer + 16 * size, np.float64), (row_count, group_count))
    for row in range(row_count):
        for index in range(curves.entry_starts[row], curves.entry_starts[row + 1]):
            curves.part_weights[index] /= curves.densities[row]
        for group in range(group_count):
            escape[row, group], sigma_zero[row, group] = as_pointer(mixture.escape, np.float64)[group], np.nan
    iterate_sigma_zeros(curves, escape, sigma_zero, totals)
    for index in range(size):
        as_pointer(mixture.sigma_zero, np.float32)[index] = as_pointer(buffer + 8 * size, np.float64)[index]
    libc.free(buffer)
    return True


@kernel
def _state_sigma_zero(
    message: int, mixture: NativeMixture, recipe: Recipe, item: int, entry_index: int
) -> int:
    """Replace the sigma-zero of listed entry `item`, if the options or the previous mixture state it."""
    group_count, part = mixture.group_count, find_part(mixture, entry_index)
    row = as_pointer(mixture.sigma_zero_rows, np.int64)[part] if part >= 0 else -1
    target = mixture.sigma_zero + 4 * row * group_count
    if recipe.sigma_zeros:
        values = as_pointer(recipe.sigma_zeros + 8 * item * group_count, np.float64)
        entry, computed_count = get_entry(mixture.base, entry_index), 0
        for group in range(group_count):
            computed_count += values[group] == _COMPUTED
        if computed_count == group_count:
            return 0
        name = mixture.base + entry.name
        if entry.column_count < 2:
            return write_error(
                message, "sigma_zeros is given for %s, which has no self-shielding table", (name,)
            )
        for group in range(group_count):
            if not values[group] >= 0:
                return write_error(
                    message,
                    "the sigma_zeros of %s must be 0 or more, or all -1, not %g in group %ld",
                    (name, values[group], group),
                )
            if row >= 0:
                as_pointer(target, np.float32)[group] = min(values[group], MAX_SIGMA_ZERO)
    elif recipe.previous and row >= 0:
        previous = load_record(recipe.previous, 0, NativeMixture)
        previous_part = find_part(previous, entry_index)
        if previous_part < 0 or not load_record(previous.parts, previous_part, Part).is_stated:
            return 0
        previous_row = as_pointer(previous.sigma_zero_rows, np.int64)[previous_part]
        libc.memmove(target, previous.sigma_zero + 4 * previous_row * group_count, 4 * group_count)
    else:
        return 0
    if row >= 0:
        state = load_record(mixture.parts, part, Part).state
        store_record(mixture.parts, part, Part(entry_index, state, to_int64(1)))
    return 0


@kernel
def _shield_mixture(message: int, mixture: NativeMixture, recipe: Recipe, indices: Any) -> int:
    """Set the escape cross section, the sigma-zeros and the total."""
    total, escape = as_pointer(mixture.total, np.float64), as_pointer(mixture.escape, np.float64)
    rows, weights = as_pointer(mixture.sigma_zero_rows, np.int64), as_pointer(mixture.weights, np.float64)
    for group in range(mixture.group_count if recipe.escape else 0):
        escape[group] = as_pointer(recipe.escape, np.float64)[group * recipe.escape_stride]
        if not escape[group] >= 0:
            return write_error(message, "escape_xs must be 0 or more, not %g", (escape[group],))
    for is_tabulated in (False, True):
        if is_tabulated:
            if not _compute_sigma_zeros(mixture):
                return report_no_memory(message)
            for item in range(recipe.entry_count if recipe.sigma_zeros or recipe.previous else 0):
                if _state_sigma_zero(message, mixture, recipe, item, indices[item]):
                    return INPUT_ERROR
        for part in range(mixture.part_count):
            if (rows[part] >= 0) == is_tabulated and not add_vector(
                mixture, part, to_int64(0), weights[part], total
            ):
                return report_no_memory(message)
    return 0


@kernel
def build_mixture(message: int, archive: int, recipe: Recipe) -> int:
    """Return the address of a new NativeMixture. Otherwise write a message, and return 0."""
    stored_count = get_image(archive)[1].entry_count
    if recipe.entry_count < 0:
        write_error(message, "entry_count must be 0 or more, not %ld", (recipe.entry_count,))
        return 0
    if recipe.entry_count and not (recipe.entry_names and recipe.densities):
        write_error(message, "entry_names or densities is NULL", ())
        return 0
    if not 0 <= recipe.temperature < np.inf:
        write_error(message, "temperature must be finite and 0 or more, not %g", (recipe.temperature,))
        return 0
    # A list that is longer than the image's fails at its first repeated name.
    max_count = min(recipe.entry_count, stored_count)
    buffer, address = libc.calloc(8 * max_count + stored_count + 1, 1), 0
    if buffer == 0:
        report_no_memory(message)
        return 0
    indices = as_pointer(buffer, np.int64)
    order = _check_recipe(message, archive, recipe, indices, as_pointer(buffer + 8 * max_count, np.uint8))
    if order >= 0:
        address = _allocate_mixture(archive, recipe, indices, order)
        if address == 0:
            report_no_memory(message)
        else:
            mixture = load_record(address, 0, NativeMixture)
            if select_networks(message, mixture, recipe.temperature) or _shield_mixture(
                message, mixture, recipe, indices
            ):
                libc.free(address)
                address = 0
    libc.free(buffer)
    return address
