"""The kernels of the C functions that open and describe an archive. xsarchive.h documents them."""

import mmap as mapping
import os

import numpy as np

from xsarchive_formats.image import HEADER_BYTES, MAGIC, VERSION, ImageHeader
from xsarchive_runtime.backend import libc
from xsarchive_runtime.backend.atomics import atomic_store
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.libc import INPUT_ERROR, load_record, write_error
from xsarchive_runtime.backend.pointers import allocate_on_stack, as_pointer, get_address
from xsarchive_runtime.capi import handles
from xsarchive_runtime.capi.handles import check_archive, get_entry, get_image
from xsarchive_runtime.capi.image_check import check_image
from xsarchive_runtime.operators.premix_cache import DEFAULT_BUDGET_BYTES

_MAGIC_WORD = int.from_bytes(MAGIC, "little", signed=True)
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # a named pipe must not block
_PROTECTION, _MAP_FLAGS, _SEEK_END = mapping.PROT_READ, mapping.MAP_SHARED, os.SEEK_END
_MAX_BUDGET_BYTES = 2**62


@kernel
def _map_file(message: int, path: int, descriptor: int) -> tuple[int, int]:
    """Check the header of a file, and map it. Return the address, which is -1 on failure, and the size."""
    buffer = get_address(allocate_on_stack(HEADER_BYTES, np.uint8))
    read_count = libc.pread(descriptor, buffer, HEADER_BYTES, 0)
    if read_count < 0:
        write_error(message, "cannot read %s: %m", (path,))
        return -1, 0
    byte_count, base = libc.lseek(descriptor, 0, _SEEK_END), -1
    header = load_record(buffer, 0, ImageHeader)
    if read_count < HEADER_BYTES or header.magic != _MAGIC_WORD:
        write_error(
            message, "%s is not a .dji image, which `xsarchive export --format native` writes", (path,)
        )
    elif header.version != VERSION:
        write_error(
            message,
            "%s has image version %ld, and this library reads version %ld: export both together",
            (path, header.version, VERSION),
        )
    elif header.byte_count != byte_count:
        write_error(
            message, "%s is damaged: it has %ld bytes instead of %ld", (path, byte_count, header.byte_count)
        )
    else:
        base = libc.mmap(0, byte_count, _PROTECTION, _MAP_FLAGS, descriptor, 0)
        if base == -1:
            write_error(message, "cannot map %s: %m", (path,))
    return base, byte_count


@kernel
def open_archive(message: int, image_path: int, archive: int) -> int:
    if archive:
        as_pointer(archive, np.int64)[0] = 0
    if image_path == 0 or archive == 0:
        return write_error(message, "image_path or archive is NULL", ())
    descriptor = libc.open_file(image_path, _OPEN_FLAGS)
    if descriptor < 0:
        return write_error(message, "cannot read %s: %m", (image_path,))
    base, byte_count = _map_file(message, image_path, descriptor)
    libc.close_file(descriptor)
    if base == -1:
        return INPUT_ERROR
    status = check_image(message, image_path, base, byte_count)
    handle = 0 if status else libc.calloc(handles.ARCHIVE_FIELD_COUNT, 8)
    if handle == 0:
        libc.munmap(base, byte_count)
        return status if status else handles.report_no_memory(message)
    fields = as_pointer(handle, np.int64)
    fields[handles.TAG], fields[handles.BASE] = handles.ARCHIVE_TAG, base
    fields[handles.REFERENCE_COUNT], fields[handles.BUDGET_BYTES] = 1, DEFAULT_BUDGET_BYTES
    as_pointer(archive, np.int64)[0] = handle
    return 0


@kernel
def close_archive(message: int, archive: int) -> int:
    if archive and not check_archive(message, archive):
        as_pointer(archive, np.int64)[handles.TAG] = 0
        handles.release_archive(archive)
    return 0


@kernel
def _check_query(message: int, archive: int, output: int) -> int:
    if output == 0:
        return write_error(message, "the pointer that receives the result is NULL", ())
    return check_archive(message, archive)


@kernel
def get_group_count(message: int, archive: int, group_count: int) -> int:
    if _check_query(message, archive, group_count):
        return INPUT_ERROR
    as_pointer(group_count, np.int32)[0] = get_image(archive)[1].group_count
    return 0


@kernel
def get_group_edges(message: int, archive: int, edges: int) -> int:
    if _check_query(message, archive, edges):
        return INPUT_ERROR
    base, root = get_image(archive)
    if root.edges == 0:
        return write_error(message, "the source library has no group edges", ())
    libc.memmove(edges, base + root.edges, 8 * (root.group_count + 1))
    return 0


@kernel
def get_entry_count(message: int, archive: int, entry_count: int) -> int:
    if _check_query(message, archive, entry_count):
        return INPUT_ERROR
    as_pointer(entry_count, np.int32)[0] = get_image(archive)[1].entry_count
    return 0


@kernel
def get_entry_name(message: int, archive: int, entry_index: int, entry_name: int) -> int:
    if _check_query(message, archive, entry_name):
        return INPUT_ERROR
    base, root = get_image(archive)
    if not 0 <= entry_index < root.entry_count:
        return write_error(
            message, "entry_index must be 0 to %ld, not %ld", (root.entry_count - 1, entry_index)
        )
    as_pointer(entry_name, np.int64)[0] = base + get_entry(base, entry_index).name
    return 0


@kernel
def set_cache_budget(message: int, archive: int, byte_count: int) -> int:
    if check_archive(message, archive):
        return INPUT_ERROR
    budget = byte_count if 0 <= byte_count < _MAX_BUDGET_BYTES else _MAX_BUDGET_BYTES  # size_t is unsigned
    atomic_store(as_pointer(archive, np.int64), handles.BUDGET_BYTES, budget)
    return 0
