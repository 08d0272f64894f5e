"""The networks of native materials: their selection, their evaluation and their checks."""

from typing import Any

import numpy as np

from xsarchive_formats.codecs.neural.network import LABEL_TEMPERATURE
from xsarchive_formats.image import ImageNetwork
from xsarchive_runtime.backend import libc
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.libc import RESULT_ERROR, load_record, write_error
from xsarchive_runtime.backend.pointers import as_pointer, offset_pointer, to_int64, view_array
from xsarchive_runtime.backend.simd import LANES, LINE_BYTES
from xsarchive_runtime.capi.handles import (
    NativeMixture,
    Part,
    get_entry,
    get_image,
    get_state,
    report_no_memory,
)
from xsarchive_runtime.operators.kernels import copy_to_tiles
from xsarchive_runtime.operators.network_check import (
    SOURCE_ERROR_LIMIT,
    count_check_scratch,
    measure_source_errors,
)
from xsarchive_runtime.operators.network_kernels import STEP_FIELD_COUNT, run_forward_pass
from xsarchive_runtime.operators.row_kernels import Product, apply_terms, count_scratch_bytes

_NETWORK_BYTES = 8 * len(ImageNetwork._fields)
_BATCH_CELL_COUNT = 4 * LANES
_COARSE_GROUP = 2  # the field of `NativeMixture.networks` after the two addresses


@kernel
def get_network(mixture: NativeMixture, operator: int) -> int:
    """Return the address of the ImageNetwork of `operator`, an index of `mixture.tables`, or 0."""
    networks = as_pointer(mixture.networks, np.int64)
    return networks[1] if operator > mixture.order else networks[0] if operator == 0 else 0


@kernel
def _find_uncovered_entry(mixture: NativeMixture, matrix: int, entries: Any, entry_count: int) -> int:
    """Return an entry of the mixture that has band rates for `matrix` and is not in `entries`, or -1."""
    for part in range(mixture.part_count):
        entry = load_record(mixture.parts, part, Part).entry
        is_covered = as_pointer(mixture.base + get_state(mixture, part).band_rates, np.int64)[matrix] == 0
        for index in range(entry_count):
            is_covered |= entries[index] == entry
        if not is_covered:
            return entry
    return -1


@kernel
def _find_coarse_group(mixture: NativeMixture) -> int:
    """Return the first group whose stored transfers are too coarse for the mixture, or -1."""
    group_count, weights = mixture.group_count, as_pointer(mixture.weights, np.float64)
    for group in range(group_count):
        rate = error = total_rate = variance = 0.0
        for part in range(mixture.part_count):
            offset, entry = (
                get_state(mixture, part).transfer_errors,
                load_record(mixture.parts, part, Part).entry,
            )
            if offset:
                values = as_pointer(mixture.base + offset, np.float64)
                rate, error = (
                    rate + weights[part] * values[group],
                    error + weights[part] * values[group_count + group],
                )
            if part + 1 == mixture.part_count or load_record(mixture.parts, part + 1, Part).entry != entry:
                total_rate, variance, rate, error = total_rate + abs(rate), variance + error * error, 0.0, 0.0
        if np.sqrt(variance) > total_rate:
            return group
    return -1


@kernel
def select_networks(message: int, mixture: NativeMixture, temperature: float) -> int:
    """Set the networks of a new mixture, which are the first that cover its entries, and its temperature."""
    (base, root), networks = get_image(mixture.archive), as_pointer(mixture.networks, np.int64)
    for matrix in range(2):
        learned_entry = _find_uncovered_entry(mixture, matrix, networks, to_int64(0))
        for index in range(root.network_count if learned_entry >= 0 else 0):
            network = load_record(base + root.networks, index, ImageNetwork)
            entries = as_pointer(base + network.entries, np.int64)
            if (
                network.matrix == matrix
                and _find_uncovered_entry(mixture, matrix, entries, network.entry_count) < 0
            ):
                networks[matrix] = base + root.networks + index * _NETWORK_BYTES
                break
        if learned_entry >= 0 and networks[matrix] == 0:
            return write_error(
                message,
                "no network of this archive spans this mixture with %s: train on problems that hold this "
                "material, or use a bounded archive",
                (base + get_entry(base, learned_entry).name,),
            )
    networks[_COARSE_GROUP] = _find_coarse_group(mixture) if networks[0] else -1
    for part in range(mixture.part_count):
        entry = get_entry(base, load_record(mixture.parts, part, Part).entry)
        if temperature == 0 and entry.temperature_count:  # none is stated, so the entries have only one
            temperature = as_pointer(base + entry.temperatures, np.float64)[0]
    as_pointer(mixture.temperature, np.float64)[0] = temperature
    return 0


@kernel
def check_stored_errors(message: int, mixture: NativeMixture) -> int:
    """Return RESULT_ERROR if a neural archive stores an entry too coarsely for the mixture."""
    group = as_pointer(mixture.networks, np.int64)[_COARSE_GROUP]
    if group < 0 or mixture.allow_untrusted:
        return 0
    write_error(
        message,
        "the stored transfers from group %ld are too coarse for this material, in which an entry has a "
        "larger share than in training. Use a bounded archive, or train on problems that hold this material",
        (group,),
    )
    return RESULT_ERROR


@kernel
def _fill_labels(mixture: NativeMixture, network: ImageNetwork, labels: np.ndarray) -> None:
    """Overwrite each row of `labels` [slot, label] with the result of `compute_label`."""
    entries, total = as_pointer(mixture.base + network.entries, np.int64), 0.0
    for index in range(network.entry_count):
        density = 0.0
        for part in range(mixture.part_count):
            if load_record(mixture.parts, part, Part).entry == entries[index]:
                density += as_pointer(mixture.weights, np.float64)[part]
        total += density
        if index < network.label_count:
            labels[0, index] = density
    temperature_label = np.sqrt(as_pointer(mixture.temperature, np.float64)[0] / LABEL_TEMPERATURE)
    for index in range(network.label_count):
        label = (labels[0, index] / total) ** (1 / 3) if index < network.entry_count else temperature_label
        for slot in range(len(labels)):
            labels[slot, index] = label


@kernel
def _mix_check_table(mixture: NativeMixture, matrix: int, table: Any, value_count: int) -> None:
    for index in range(value_count):
        table[index] = 0.0
    for part in range(mixture.part_count):
        offset = as_pointer(mixture.base + get_state(mixture, part).check_tables, np.int64)[matrix]
        values, weight = (
            as_pointer(mixture.base + offset, np.float32),
            as_pointer(mixture.weights, np.float64)[part],
        )
        for index in range(value_count):
            table[index] += weight * values[index]


@kernel
def _copy_values(source: int, source_bytes: int, target: int, target_bytes: int, count: int) -> None:
    """Copy `count` floats between two addresses, whose values have 4 or 8 bytes."""
    for index in range(count):
        value = (
            as_pointer(source, np.float32)[index]
            if source_bytes == 4
            else as_pointer(source, np.float64)[index]
        )
        if target_bytes == 4:
            as_pointer(target, np.float32)[index] = value
        else:
            as_pointer(target, np.float64)[index] = value


@kernel
def apply_network(
    message: int,
    mixture: NativeMixture,
    network: ImageNetwork,
    product: Product,
    cell_count: int,
    flux: int,
    source: int,
    value_bytes: int,
) -> int:
    """Compute a neural source in float64, a batch at a time. It is written even if it fails its check."""
    base, group_count, window_count = mixture.base, mixture.group_count, network.window_count
    batch_count = min(_BATCH_CELL_COUNT, cell_count + LANES - 1 & -LANES)
    result_count, batch_bytes = product.end_group - product.first_group, 8 * batch_count * group_count
    check_count, table_count = (
        count_check_scratch(group_count, window_count),
        (window_count + 1) * group_count,
    )
    # The buffer holds the rows, the tiles and the shapes of a batch, and then these arrays.
    network_offset = 3 * batch_bytes
    check_offset = network_offset + 8 * network.scratch_count
    error_offset = check_offset + 8 * check_count
    label_offset = error_offset + 8 * batch_count
    table_offset = label_offset + 8 * batch_count * network.label_count
    scratch_offset = table_offset + 4 * table_count
    allocation = libc.calloc(LINE_BYTES + scratch_offset + count_scratch_bytes(product, batch_count), 1)
    if allocation == 0:
        return report_no_memory(message)
    buffer, status = allocation + LINE_BYTES - 1 & -LINE_BYTES, 0
    rows, shape_address = as_pointer(buffer, np.float64), buffer + 2 * batch_bytes
    labels = view_array(as_pointer(buffer + label_offset, np.float64), (batch_count, network.label_count))
    errors = view_array(as_pointer(buffer + error_offset, np.float64), (batch_count,))
    bands = view_array(as_pointer(base + network.bands, np.int64), (network.band_count + 1,))
    scales, output_range = (
        as_pointer(base + network.scales, np.float64),
        as_pointer(base + network.output_range, np.float64),
    )
    _fill_labels(mixture, network, labels)
    if not mixture.allow_untrusted:
        _mix_check_table(mixture, network.matrix, as_pointer(buffer + table_offset, np.float32), table_count)
    for first in range(0, cell_count, batch_count):
        count = min(batch_count, cell_count - first)
        shape = ((count + LANES - 1) // LANES, group_count, to_int64(LANES))
        tiles = view_array(as_pointer(buffer + batch_bytes, np.float64), shape)
        shapes = view_array(as_pointer(shape_address, np.float64), shape)
        _copy_values(
            flux + first * group_count * value_bytes, value_bytes, buffer, to_int64(8), count * group_count
        )
        # Unused lanes keep the cells of the previous batch, whose errors are ignored.
        copy_to_tiles(view_array(rows, (count, group_count)), tiles)
        run_forward_pass(
            tiles,
            labels,
            shapes,
            view_array(
                as_pointer(base + network.steps, np.int64), (network.step_count, to_int64(STEP_FIELD_COUNT))
            ),
            view_array(as_pointer(base + network.weights, np.float64), (network.weight_count,)),
            network.input_start,
            network.label_start,
            view_array(offset_pointer(scales, group_count), (group_count,)),
            view_array(offset_pointer(scales, 2 * group_count), (group_count,)),
            network.transform,
            (output_range[0], output_range[1]),
            bands,
            view_array(as_pointer(buffer + network_offset, np.float64), (network.scratch_count,)),
        )
        if not (mixture.allow_untrusted or status):
            measure_source_errors(
                tiles,
                shapes,
                view_array(as_pointer(buffer + table_offset, np.float32), (window_count + 1, group_count)),
                view_array(as_pointer(base + network.windows, np.int64), (window_count + 1,)),
                bands,
                view_array(scales, (group_count,)),
                view_array(as_pointer(buffer + check_offset, np.float64), (check_count,)),
                errors,
            )
            for cell in range(count):
                if not (status or errors[cell] <= SOURCE_ERROR_LIMIT):
                    status = RESULT_ERROR
                    write_error(
                        message,
                        "the neural source of cell %ld has an estimated error of %.1f%%, above the limit of "
                        "%g%%: its material or spectrum is unlike those in training. Use a bounded archive",
                        (first + cell, 100 * errors[cell], 100 * SOURCE_ERROR_LIMIT),
                    )
        shaped = Product(
            product.terms,
            product.term_count,
            group_count,
            product.first_group,
            product.end_group,
            product.is_transposed,
            product.shaped_term_count,
            shape_address,
        )
        apply_terms(shaped, count, rows, rows, result_count, buffer + scratch_offset)
        _copy_values(
            buffer,
            to_int64(8),
            source + first * result_count * value_bytes,
            value_bytes,
            count * result_count,
        )
    libc.free(allocation)
    return status
