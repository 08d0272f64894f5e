"""Checks a mapped image before use: its checksum, then every offset, count and index that kernels trust."""

from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats.image import (
    CURVATURE_COUNT,
    HEADER_BYTES,
    ROOT_OFFSET,
    ImageAxis,
    ImageEntry,
    ImageHeader,
    ImageNetwork,
    ImageRoot,
    ImageState,
    ImageVector,
)
from xsarchive_formats.limits import (
    MAX_AXES,
    MAX_ENTRIES,
    MAX_GROUPS,
    MAX_LEGENDRE_ORDER,
    MAX_SIGMA_ZEROS,
    MAX_STATES,
    MAX_TEMPERATURES,
)
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.libc import load_record, write_error
from xsarchive_runtime.backend.pointers import allocate_on_stack, as_pointer, offset_pointer, to_int64
from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.materials import mixture_terms as directories
from xsarchive_runtime.materials.shielding import SCALE_ROW_COUNT
from xsarchive_runtime.operators import program as programs
from xsarchive_runtime.operators.network_kernels import ROWS, STEP_FIELD_COUNT
from xsarchive_runtime.operators.program import END, END_TO, FIRST, FIRST_TO, MIDDLE, PANEL, PARTIAL_ROW

_MAX_PARTIAL_PANEL_COUNT = 2**16 // PANEL
_ROOT_BYTES, _ENTRY_BYTES = 8 * len(ImageRoot._fields), 8 * len(ImageEntry._fields)
_STATE_BYTES, _VECTOR_BYTES = 8 * len(ImageState._fields), 8 * len(ImageVector._fields)
_NETWORK_BYTES, _AXIS_BYTES = 8 * len(ImageNetwork._fields), 8 * len(ImageAxis._fields)
_MAX_SCRATCH_COUNT = 2**28


class MappedImage(NamedTuple):
    """An image that is being checked."""

    base: int
    byte_count: int
    group_count: int


def _tabulate_crc() -> np.ndarray:
    """Return the CRC-32 remainder of each byte value that is followed by 0 to 7 zero bytes."""
    remainders, tables = np.arange(256, dtype=np.uint32), []
    for _ in range(8):
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * np.uint32(0xEDB88320)
        tables.append(remainders)
    return np.array(tables)


_CRC_TABLES = _tabulate_crc()


@kernel
def _compute_crc(address: int, word_count: int) -> int:
    words, crc = as_pointer(address, np.int64), 0xFFFFFFFF
    for index in range(word_count):
        word, crc = words[index] ^ crc, 0
        for byte in range(8):
            crc ^= _CRC_TABLES[7 - byte, word >> 8 * byte & 0xFF]
    return crc ^ 0xFFFFFFFF


@kernel
def has_array(image: MappedImage, offset: int, count: int, item_bytes: int) -> bool:
    """Return whether `count` items of `item_bytes` from `offset` are aligned and within the image."""
    return (
        ROOT_OFFSET <= offset <= image.byte_count
        and offset % 8 == 0
        and 0 <= count <= (image.byte_count - offset) // item_bytes
    )


@kernel
def has_words(image: MappedImage, offset: int, count: int) -> bool:
    """Return whether `count` int64 or float64 values from `offset` are aligned and within the image."""
    return has_array(image, offset, count, to_int64(8))


@kernel
def _has_string(image: MappedImage, offset: int) -> bool:
    return ROOT_OFFSET <= offset < image.byte_count  # the last byte of the image is 0


@kernel
def _is_valid_panel(program: programs.ProgramView, index: int, group_count: int, writers: Any) -> bool:
    """Check a panel. `writers` holds the latest panel that wrote each PANEL partial rows, or -1."""
    panel = offset_pointer(program.panels, index * programs.PANEL_FIELD_COUNT)
    first, middle, end, row = panel[FIRST], panel[MIDDLE], panel[END], panel[PARTIAL_ROW]
    if not (
        0 <= first <= middle <= end <= program.column_count
        and 0 <= panel[FIRST_TO] < panel[END_TO] <= group_count
    ):
        return False
    for column in range(first, middle):
        source = program.columns[column]
        if source >= group_count or (row >= 0 and source != program.columns[first] + column - first):
            return False
    if row >= 0:
        if row % PANEL or row >= program.partial_row_count or not first < middle == end:
            return False
        writers[row // PANEL] = index
        return True
    for column in range(middle, end):
        if (
            program.columns[column] >= program.partial_row_count
            or writers[program.columns[column] // PANEL] < 0
        ):
            return False
        # Any range of groups that selects this panel must select the writer too.
        writer_index = writers[program.columns[column] // PANEL]
        writer = offset_pointer(program.panels, writer_index * programs.PANEL_FIELD_COUNT)
        if not writer[FIRST_TO] & -PANEL <= panel[FIRST_TO] < writer[END_TO]:
            return False
    return panel[FIRST_TO] % PANEL == 0 and panel[END_TO] - panel[FIRST_TO] <= PANEL


@kernel
def _is_valid_program(image: MappedImage, offset: int) -> bool:
    if not has_words(image, offset, to_int64(programs.HEADER_FIELD_COUNT)):
        return False
    header, program = as_pointer(image.base + offset, np.int64), programs.view_program(image.base + offset)
    if not (
        0 <= program.panel_count < 2**31
        and 0 <= program.column_count < 2**31
        and 0 <= program.partial_row_count <= PANEL * _MAX_PARTIAL_PANEL_COUNT
        and program.partial_row_count % PANEL == 0
        and (program.coefficient_bytes == 4 or program.coefficient_bytes == 8)
    ):
        return False
    column_offset, coefficient_offset, byte_count = programs.locate_program_parts(
        program.panel_count, program.column_count, program.coefficient_bytes
    )
    is_valid = (
        header[programs.COLUMN_OFFSET] == column_offset
        and header[programs.COEFFICIENT_OFFSET] == coefficient_offset
        and byte_count <= image.byte_count - offset
    )
    writers = allocate_on_stack(_MAX_PARTIAL_PANEL_COUNT, np.int32)
    for index in range(program.partial_row_count // PANEL):
        writers[index] = -1
    for index in range(program.panel_count):
        is_valid = is_valid and _is_valid_panel(program, index, image.group_count, writers)
    return is_valid


@kernel
def _is_valid_directory(image: MappedImage, offset: int, column_count: int) -> bool:
    header_count, field_count = directories.DIRECTORY_HEADER_COUNT, directories.DIRECTORY_TERM_FIELD_COUNT
    if not has_words(image, offset, to_int64(header_count)):
        return False
    directory, group_count = as_pointer(image.base + offset, np.int64), image.group_count
    term_count = directory[directories.TERM_COUNT]
    if directory[directories.COLUMN_COUNT] != column_count or not has_array(
        image, offset + 8 * header_count, term_count, 8 * field_count
    ):
        return False
    is_valid = column_count == 0 or (
        has_words(image, directory[directories.SIGMA_ZEROS], column_count)
        and has_words(image, directory[directories.CURVE], (column_count + SCALE_ROW_COUNT) * group_count)
    )
    for term in range(term_count):
        fields = offset_pointer(directory, header_count + term * field_count)
        factors = fields[directories.COLUMN_FACTORS]
        is_valid = (
            is_valid
            and -1 <= fields[directories.COLUMN] < column_count
            and (factors == 0 or has_words(image, factors, column_count * group_count))
            and _is_valid_program(image, fields[directories.PROGRAM])
        )
    return is_valid


@kernel
def _is_valid_state(image: MappedImage, root: ImageRoot, state: ImageState, column_count: int) -> bool:
    if not (
        has_words(image, state.directories, root.order + 2)
        and has_array(image, state.vectors, root.reaction_count, to_int64(_VECTOR_BYTES))
        and has_words(image, state.band_rates, to_int64(2))
        and has_words(image, state.check_tables, to_int64(2))
        and (state.transfer_errors == 0 or has_words(image, state.transfer_errors, 2 * root.group_count))
        and (
            column_count == 0 or 0 <= state.curve_row <= root.curve_row_count - column_count - SCALE_ROW_COUNT
        )
    ):
        return False
    for operator in range(root.order + 2):
        offset = as_pointer(image.base + state.directories, np.int64)[operator]
        if not _is_valid_directory(image, offset, column_count):
            return False
    for matrix in range(2):
        offset = as_pointer(image.base + state.band_rates, np.int64)[matrix]
        if offset and not _is_valid_program(image, offset):
            return False
    for index in range(root.network_count):
        network = load_record(image.base + root.networks, index, ImageNetwork)
        offset = as_pointer(image.base + state.check_tables, np.int64)[network.matrix]
        if not has_array(image, offset, network.window_count + 1, 4 * root.group_count):
            return False
    for reaction in range(root.reaction_count):
        row_count, values = load_record(image.base + state.vectors, reaction, ImageVector)
        if row_count == 0 and reaction > 0:
            continue
        if row_count != 1 and not 1 < row_count == column_count:
            return False
        if not has_words(image, values, row_count * root.group_count):
            return False
    return True


@kernel
def _is_valid_entry(image: MappedImage, root: ImageRoot, entry: ImageEntry) -> bool:
    state_count = max(1, entry.temperature_count)
    if not (
        _has_string(image, entry.name)
        and 0 <= entry.order <= root.order
        and 0 <= entry.column_count <= MAX_SIGMA_ZEROS
        and 0 <= entry.temperature_count <= MAX_TEMPERATURES
        and has_words(image, entry.temperatures, entry.temperature_count)
        and has_words(image, entry.curvatures, (state_count - 1) * CURVATURE_COUNT)
        and 0 <= entry.axis_count <= MAX_AXES
        and has_array(image, entry.axes, entry.axis_count, to_int64(_AXIS_BYTES))
        and has_words(image, entry.refusals, 2 * (root.order + 1))
    ):
        return False
    for index in range(entry.axis_count):
        name, value_count, values = load_record(image.base + entry.axes, index, ImageAxis)
        if not (
            _has_string(image, name)
            and 1 <= value_count <= MAX_STATES // state_count
            and has_words(image, values, value_count)
        ):
            return False
        state_count *= value_count
    if not has_array(image, entry.states, state_count, to_int64(_STATE_BYTES)):
        return False
    for index in range(2 * (root.order + 1)):
        refusal = as_pointer(image.base + entry.refusals, np.int64)[index]
        if refusal and not _has_string(image, refusal):
            return False
    for index in range(state_count):
        state = load_record(image.base + entry.states, index, ImageState)
        if not _is_valid_state(image, root, state, entry.column_count):
            return False
    return True


@kernel
def _has_edges(image: MappedImage, offset: int, interval_count: int) -> bool:
    """Return whether `offset` holds group indices that ascend from 0 to the group count."""
    if not (0 < interval_count <= image.group_count and has_words(image, offset, interval_count + 1)):
        return False
    edges = as_pointer(image.base + offset, np.int64)
    is_valid = edges[0] == 0 and edges[interval_count] == image.group_count
    for index in range(interval_count):
        is_valid &= edges[index] < edges[index + 1]
    return is_valid


@kernel
def _is_valid_network(image: MappedImage, network: ImageNetwork) -> bool:
    scratch_count, tile_size = network.scratch_count, image.group_count * LANES
    if not (
        0 <= network.matrix <= 1
        and has_words(image, network.entries, network.entry_count)
        and 0 <= network.label_count <= network.entry_count + 1
        and network.step_count > 0
        and has_array(image, network.steps, network.step_count, to_int64(8 * STEP_FIELD_COUNT))
        and has_words(image, network.weights, network.weight_count)
        and 0 < scratch_count <= _MAX_SCRATCH_COUNT
        and 0 <= network.input_start <= scratch_count - tile_size
        and 0 <= network.label_start <= scratch_count - network.label_count * LANES
        and has_words(image, network.scales, 3 * image.group_count)
        and has_words(image, network.output_range, to_int64(2))
        and _has_edges(image, network.bands, network.band_count)
        and _has_edges(image, network.windows, network.window_count)
    ):
        return False
    for index in range(network.step_count):
        step = offset_pointer(as_pointer(image.base + network.steps, np.int64), index * STEP_FIELD_COUNT)
        input_count, output_count = step[2] - step[1], step[4] - step[3]
        if not (
            0 <= step[1] <= step[2] <= scratch_count
            and 0 <= step[3] <= step[4] <= scratch_count
            and input_count % LANES == output_count % (ROWS * LANES) == 0
            and 0 <= step[0] <= network.weight_count - (input_count // LANES + 1) * (output_count // LANES)
            and (index + 1 < network.step_count or output_count >= tile_size)
        ):
            return False
    return True


@kernel
def _is_valid_root(image: MappedImage, root: ImageRoot) -> bool:
    if not (
        1 <= root.group_count <= MAX_GROUPS
        and 0 <= root.order <= MAX_LEGENDRE_ORDER
        and 0 <= root.entry_count <= MAX_ENTRIES
        and root.reaction_count > 0
        and (root.edges == 0 or has_words(image, root.edges, root.group_count + 1))
        and has_array(image, root.entries, root.entry_count, to_int64(_ENTRY_BYTES))
        and has_array(image, root.networks, root.network_count, to_int64(_NETWORK_BYTES))
        and has_words(image, root.sorted_entries, root.entry_count)
        and has_words(image, root.reaction_names, root.reaction_count)
        and has_words(image, root.curve_sigma_zeros, root.curve_row_count)
        and has_array(image, root.curves, root.curve_row_count, 8 * root.group_count)
    ):
        return False
    is_valid = True
    for index in range(root.entry_count):
        is_valid &= 0 <= as_pointer(image.base + root.sorted_entries, np.int64)[index] < root.entry_count
    for index in range(root.reaction_count):
        is_valid &= _has_string(image, as_pointer(image.base + root.reaction_names, np.int64)[index])
    return is_valid


@kernel
def check_image(message: int, path: int, base: int, byte_count: int) -> int:
    """Return the status of the image of `byte_count` bytes at `base`, whose header has been checked."""
    if byte_count % 8 or byte_count <= ROOT_OFFSET + _ROOT_BYTES:
        return write_error(message, "%s is damaged: its size of %ld bytes is invalid", (path, byte_count))
    checksum = _compute_crc(base + HEADER_BYTES, (byte_count - HEADER_BYTES) // 8)
    if checksum != load_record(base, 0, ImageHeader).checksum:
        return write_error(message, "%s is damaged: its checksum is wrong", (path,))
    root = load_record(base + ROOT_OFFSET, 0, ImageRoot)
    image = MappedImage(base, byte_count, root.group_count)
    if as_pointer(base, np.uint8)[byte_count - 1] or not _is_valid_root(image, root):
        return write_error(message, "%s is damaged: its root record is invalid", (path,))
    for index in range(root.network_count):
        if not _is_valid_network(image, load_record(base + root.networks, index, ImageNetwork)):
            return write_error(message, "%s is damaged: network %ld is invalid", (path, index))
    for index in range(root.entry_count):
        if not _is_valid_entry(image, root, load_record(base + root.entries, index, ImageEntry)):
            return write_error(message, "%s is damaged: the tables of entry %ld are invalid", (path, index))
    return 0
