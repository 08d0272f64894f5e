"""The kernels of the C functions that create and describe a material. xsarchive.h documents them."""

import numpy as np

from xsarchive_formats.image import ImageVector
from xsarchive_runtime.backend import libc
from xsarchive_runtime.backend.atomics import atomic_add
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.libc import INPUT_ERROR, load_record, write_error
from xsarchive_runtime.backend.pointers import as_pointer
from xsarchive_runtime.capi import handles
from xsarchive_runtime.capi.handles import (
    NativeMixture,
    Part,
    check_material,
    get_entry,
    get_mixture,
    get_state,
)
from xsarchive_runtime.capi.mixing import Recipe, add_vector, build_mixture, find_part
from xsarchive_runtime.capi.states import StateArguments

# The byte offsets of the fields of `xsa_options`.
_HAS_ORDER, _ORDER, _ALLOW_UNTRUSTED, _ESCAPE, _GROUP_ESCAPE, _SIGMA_ZEROS = 0, 4, 8, 16, 24, 32
WHOLE_MATERIAL = -1  # in place of the address of an entry name


@kernel
def set_material(
    message: int,
    is_update: int,
    archive: int,
    entry_count: int,
    entry_names: int,
    densities: int,
    temperature: float,
    axis_count: int,
    axis_names: int,
    coordinates: int,
    options: int,
    material: int,
) -> int:
    """Update the handle `material`, or create a handle and store it at that address."""
    stated_order, allow_untrusted, escape, escape_stride, sigma_zeros, previous = -1, 0, 0, 1, 0, 0
    if is_update:
        if check_material(message, material):
            return INPUT_ERROR
        mixture = get_mixture(material)
        archive = mixture.archive
        if options == 0:
            stated_order, allow_untrusted, escape = (
                mixture.stated_order,
                mixture.allow_untrusted,
                mixture.escape,
            )
            previous = as_pointer(material, np.int64)[handles.MIXTURE]
    elif material == 0:
        return write_error(message, "the pointer that receives the material is NULL", ())
    else:
        as_pointer(material, np.int64)[0] = 0
        if handles.check_archive(message, archive):
            return INPUT_ERROR
    if options:
        order = as_pointer(options + _ORDER, np.int32)[0]
        if as_pointer(options + _HAS_ORDER, np.int32)[0]:
            stated_order = order
            if order < 0:
                return write_error(message, "legendre_order must be 0 or more, not %ld", (order,))
        elif order:
            return write_error(message, "legendre_order is %ld, but has_legendre_order is 0", (order,))
        allow_untrusted = as_pointer(options + _ALLOW_UNTRUSTED, np.int32)[0]
        escape, sigma_zeros = (
            as_pointer(options + _GROUP_ESCAPE, np.int64)[0],
            as_pointer(options + _SIGMA_ZEROS, np.int64)[0],
        )
        if escape == 0:
            escape, escape_stride = options + _ESCAPE, 0
    recipe = Recipe(
        entry_count,
        entry_names,
        densities,
        temperature,
        StateArguments(axis_count, axis_names, coordinates),
        stated_order,
        allow_untrusted,
        escape,
        escape_stride,
        sigma_zeros,
        previous,
    )
    address = build_mixture(message, archive, recipe)
    if address == 0:
        return INPUT_ERROR
    handle = material if is_update else libc.malloc(8 * handles.MATERIAL_FIELD_COUNT)
    if handle == 0:
        libc.free(address)
        return handles.report_no_memory(message)
    fields = as_pointer(handle, np.int64)
    if is_update:
        handles.free_mixture(fields[handles.MIXTURE])
    else:
        atomic_add(as_pointer(archive, np.int64), handles.REFERENCE_COUNT, 1)
        as_pointer(material, np.int64)[0] = handle
    fields[handles.TAG], fields[handles.MIXTURE] = handles.MATERIAL_TAG, address
    return 0


@kernel
def free_material(message: int, material: int) -> int:
    if material and not check_material(message, material):
        archive, fields = get_mixture(material).archive, as_pointer(material, np.int64)
        handles.free_mixture(fields[handles.MIXTURE])
        fields[handles.TAG] = 0
        libc.free(material)
        handles.release_archive(archive)
    return 0


@kernel
def check_query(message: int, material: int, output: int) -> int:
    """Check a material handle, and that the address `output` is not null."""
    if output == 0:
        return write_error(message, "the pointer that receives the result is NULL", ())
    return check_material(message, material)


@kernel
def get_legendre_order(message: int, material: int, legendre_order: int) -> int:
    if check_query(message, material, legendre_order):
        return INPUT_ERROR
    as_pointer(legendre_order, np.int32)[0] = get_mixture(material).order
    return 0


@kernel
def get_total_xs(message: int, material: int, total_xs: int) -> int:
    if check_query(message, material, total_xs):
        return INPUT_ERROR
    mixture = get_mixture(material)
    libc.memmove(total_xs, mixture.total, 8 * mixture.group_count)
    return 0


@kernel
def _find_named_part(message: int, mixture: NativeMixture, entry_name: int) -> int:
    """Return the first part of an entry. Otherwise write a message, and return -1."""
    index = handles.find_entry(message, mixture.archive, entry_name)
    part = find_part(mixture, index)
    if index >= 0 and part < 0:
        write_error(message, "%s has no positive density in the material", (entry_name,))
    return part


@kernel
def compute_xs(message: int, material: int, entry_name: int, reaction: int, xs: int) -> int:
    if check_query(message, material, xs):
        return INPUT_ERROR
    if reaction == 0:
        return write_error(message, "reaction is NULL", ())
    mixture, reaction_index = get_mixture(material), -1
    (base, root), weights = handles.get_image(mixture.archive), as_pointer(mixture.weights, np.float64)
    for index in range(root.reaction_count):
        if libc.strcmp(reaction, base + as_pointer(base + root.reaction_names, np.int64)[index]) == 0:
            reaction_index = index
    if reaction_index < 0:
        return write_error(message, "unknown reaction '%.200s'", (reaction,))
    first, end, density = 0, mixture.part_count, 1.0
    if entry_name != WHOLE_MATERIAL:
        first = _find_named_part(message, mixture, entry_name)
        if first < 0:
            return INPUT_ERROR
        end, density, entry = first, 0.0, load_record(mixture.parts, first, Part).entry
        while end < mixture.part_count and load_record(mixture.parts, end, Part).entry == entry:
            end, density = end + 1, density + weights[end]
    for part in range(first, end):
        if load_record(base + get_state(mixture, part).vectors, reaction_index, ImageVector).row_count == 0:
            name = base + get_entry(base, load_record(mixture.parts, part, Part).entry).name
            return write_error(message, "%s has no %s cross section", (name, reaction))
    out = as_pointer(xs, np.float64)
    for group in range(mixture.group_count):
        out[group] = 0.0
    for part in range(first, end):
        if not add_vector(mixture, part, reaction_index, weights[part] / density, out):
            return handles.report_no_memory(message)
    return 0


@kernel
def get_sigma_zero(message: int, material: int, entry_name: int, sigma_zero: int) -> int:
    if check_query(message, material, sigma_zero):
        return INPUT_ERROR
    mixture = get_mixture(material)
    part = _find_named_part(message, mixture, entry_name)
    if part < 0:
        return INPUT_ERROR
    first = as_pointer(mixture.sigma_zero_rows, np.int64)[part] * mixture.group_count
    if first < 0:
        return write_error(message, "%s has no self-shielding table", (entry_name,))
    for group in range(mixture.group_count):
        as_pointer(sigma_zero, np.float64)[group] = as_pointer(mixture.sigma_zero, np.float32)[first + group]
    return 0
