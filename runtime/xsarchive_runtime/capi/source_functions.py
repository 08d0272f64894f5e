"""The kernels of the C functions that apply or expand a material's matrices. xsarchive.h documents them."""

import numpy as np

from xsarchive_formats.image import ImageNetwork
from xsarchive_runtime.backend import libc
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.libc import INPUT_ERROR, load_record, write_error
from xsarchive_runtime.backend.pointers import as_pointer, to_int64
from xsarchive_runtime.capi.handles import NativeMixture, Table, check_material, get_mixture, report_no_memory
from xsarchive_runtime.capi.material_functions import check_query
from xsarchive_runtime.capi.networks import apply_network, check_stored_errors, get_network
from xsarchive_runtime.capi.tables import acquire_table, tabulate_operator
from xsarchive_runtime.operators.expansion_kernels import count_expansion_bytes, fill_bands, fill_diagonal
from xsarchive_runtime.operators.row_kernels import Product, apply_terms, count_scratch_bytes

SCATTER, FISSION = range(2)  # as in xsarchive.h
ALL_GROUPS = 2**40  # an `end_group` that no C int can hold
_MAX_VALUE_COUNT = 2**44  # more than fit in an address space


@kernel
def _find_operator(message: int, mixture: NativeMixture, matrix: int, moment: int) -> int:
    """Return an index of `mixture.tables`. Otherwise write a message, and return -1."""
    if matrix == FISSION and moment == 0:
        return mixture.order + 1
    if matrix == SCATTER and 0 <= moment <= mixture.order:
        return moment
    if matrix == SCATTER:
        write_error(
            message, "moment=%ld was requested, but the material holds P0 to P%ld", (moment, mixture.order)
        )
    elif matrix == FISSION:
        write_error(message, "moment must be 0 for XSA_FISSION, not %ld", (moment,))
    else:
        write_error(message, "matrix must be XSA_SCATTER or XSA_FISSION, not %ld", (matrix,))
    return -1


@kernel
def _report_nonlinear(message: int) -> int:
    return write_error(
        message,
        "a neural operator is not linear in the flux, so it has no transpose or bands: use a bounded archive",
        (),
    )


@kernel
def _check_arrays(
    message: int, flux: int, flux_bytes: int, source: int, source_bytes: int, value_bytes: int
) -> int:
    if flux == 0 or source == 0:
        return write_error(message, "flux or source is NULL", ())
    if (flux | source) & value_bytes - 1:
        return write_error(message, "flux and source must be aligned to %ld bytes", (value_bytes,))
    if flux != source and flux < source + source_bytes and source < flux + flux_bytes:
        return write_error(message, "source overlaps flux without being equal to it", ())
    return 0


@kernel
def compute_source(
    message: int,
    material: int,
    matrix: int,
    moment: int,
    is_transposed: int,
    first_group: int,
    end_group: int,
    cell_count: int,
    flux: int,
    source: int,
    value_bytes: int,
) -> int:
    if check_material(message, material):
        return INPUT_ERROR
    mixture = get_mixture(material)
    operator, group_count = _find_operator(message, mixture, matrix, moment), mixture.group_count
    if operator < 0:
        return INPUT_ERROR
    end_group = group_count if end_group == ALL_GROUPS else end_group
    if not 0 <= first_group < end_group <= group_count:
        return write_error(
            message,
            "first_group=%ld and end_group=%ld are not a non-empty range within %ld groups",
            (first_group, end_group, group_count),
        )
    if not 0 <= cell_count <= _MAX_VALUE_COUNT // group_count:
        return write_error(message, "cell_count=%lu is too large", (cell_count,))
    network, result_count, cell_bytes = (
        get_network(mixture, operator),
        end_group - first_group,
        cell_count * value_bytes,
    )
    if network and is_transposed:
        return _report_nonlinear(message)
    if cell_count == 0:
        return 0
    if _check_arrays(message, flux, cell_bytes * group_count, source, cell_bytes * result_count, value_bytes):
        return INPUT_ERROR
    address, is_temporary = acquire_table(mixture, operator, cell_count)
    if address == 0:
        return report_no_memory(message)
    table, status = load_record(address, 0, Table), 0
    product = Product(
        as_pointer(table.terms, np.int64),
        table.term_count,
        group_count,
        first_group,
        end_group,
        is_transposed != 0,
        table.rate_count,
        to_int64(0),
    )
    scratch = 0 if network else libc.malloc(count_scratch_bytes(product, cell_count))
    if network:
        record = load_record(network, 0, ImageNetwork)
        status = apply_network(message, mixture, record, product, cell_count, flux, source, value_bytes)
    elif scratch == 0:
        status = report_no_memory(message)
    elif value_bytes == 4:
        apply_terms(
            product,
            cell_count,
            as_pointer(flux, np.float32),
            as_pointer(source, np.float32),
            result_count,
            scratch,
        )
    else:
        apply_terms(
            product,
            cell_count,
            as_pointer(flux, np.float64),
            as_pointer(source, np.float64),
            result_count,
            scratch,
        )
    libc.free(scratch)
    if is_temporary:
        libc.free(address)
    return status if status else check_stored_errors(message, mixture)


@kernel
def _prepare_expansion(mixture: NativeMixture, operator: int) -> tuple[int, int]:
    """Return the addresses of a table of exact terms and of its scratch memory; both or neither are 0."""
    address = tabulate_operator(mixture, operator)
    if address:
        table = load_record(address, 0, Table)
        byte_count = count_expansion_bytes(
            as_pointer(table.terms, np.int64), table.term_count, mixture.group_count
        )
        scratch = libc.malloc(byte_count)
        if scratch:
            return address, scratch
        libc.free(address)
    return 0, 0


@kernel
def compute_self_scatter_xs(message: int, material: int, moment: int, diagonal: int) -> int:
    if check_query(message, material, diagonal):
        return INPUT_ERROR
    mixture = get_mixture(material)
    if _find_operator(message, mixture, to_int64(SCATTER), moment) < 0:
        return INPUT_ERROR
    address, scratch = _prepare_expansion(mixture, moment)
    if address == 0:
        return report_no_memory(message)
    table = load_record(address, 0, Table)
    terms, out = as_pointer(table.terms, np.int64), as_pointer(diagonal, np.float64)
    fill_diagonal(terms, table.term_count, mixture.group_count, out, scratch)
    libc.free(scratch)
    libc.free(address)
    return 0


@kernel
def compute_bands(
    message: int,
    material: int,
    matrix: int,
    moment: int,
    first_from: int,
    starts: int,
    value_count: int,
    values: int,
) -> int:
    if check_query(message, material, first_from) or check_query(message, material, starts):
        return INPUT_ERROR
    mixture = get_mixture(material)
    operator, group_count = _find_operator(message, mixture, matrix, moment), mixture.group_count
    if operator < 0:
        return INPUT_ERROR
    if get_network(mixture, operator):
        return _report_nonlinear(message)
    address, scratch = _prepare_expansion(mixture, operator)
    if address == 0:
        return report_no_memory(message)
    table, offsets, status = load_record(address, 0, Table), as_pointer(starts, np.int64), 0
    for index in range(2 if values else 1):  # the first pass only counts
        if index and offsets[group_count] > value_count:
            status = write_error(
                message,
                "value_count is %ld, and the bands have %ld values",
                (value_count, offsets[group_count]),
            )
            break
        fill_bands(
            as_pointer(table.terms, np.int64),
            table.term_count,
            group_count,
            as_pointer(first_from, np.int64),
            offsets,
            as_pointer(index * values, np.float64),
            scratch,
        )
    libc.free(scratch)
    libc.free(address)
    return status
