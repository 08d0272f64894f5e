"""Sweeps the blocks for one group, eight directions at a time, with the matrices of response.py.

A sweep has three phases. The source of each block is converted to outflows, T carries the flux from block to
block, and the inflows are converted to flux moments. The quadrants that a symmetry of a shape relates have
the same R up to signs. So R is applied once to each parity class, and a Hadamard transform relates the
classes to the quadrants. With isotropic scattering, that is a quarter of the work.

A *column* is a line of blocks along the inner axis. Columns are swept in both directions of the inner
axis, and follow each other along the outer axis, forwards and back. Between two reflective sides, the flux
that returns is x_next = A x + b. On the inner axis, (1 - A)^-1 is stored for each column and direction. On
the outer axis it is stored if it is small, and otherwise x is lagged.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import LANES, load8, load_scalar, splat8, store, sum_lanes

_REGULARISATION = 1e-12  # added to 1 - A, which is singular where a group is void everywhere


class _Mode(Enum):
    """What the sweep of a column updates."""

    TRIAL = 0  # only the flux along the column
    CARRY = 1  # also the flux between columns
    FINAL = 2  # also `SweepState.streams`, with the inflow of each block


class Terms(NamedTuple):
    """The unknowns of a region that are in use, by the asymmetry of a shape and by parity class."""

    counts: np.ndarray  # [asymmetry, class]
    # [asymmetry, class, term, 5]: the unknown, its harmonic, its function, whether it is the first term with
    # that function, and the function's sign under the reflection that reverses a direction
    fields: np.ndarray


class SweepPlan(NamedTuple):
    """Sides are indexed by 2 * axis + end. A *sense* along an axis is 0 if increasing, else 1."""

    inner_axis: int
    is_reflective: np.ndarray  # [side]
    first_senses: np.ndarray  # [axis]: a sweep starts from a vacuum side if there is one
    column_roots: np.ndarray  # [column]: the square root of its width
    row_roots: np.ndarray  # [row]: likewise, for the blocks of a column
    # [column, row, 7]: for each quadrant, the first value of its table in a row of `tables`; then the first
    # region, the number of rings, and the asymmetry of the shape
    blocks: np.ndarray
    function_count: int  # of a region
    source_terms: Terms
    flux_terms: Terms
    emission: np.ndarray  # [quadrant, bundle, harmonic, lane]: from a source moment to q / s
    collection: np.ndarray  # [quadrant, bundle, harmonic, lane]: from the angular flux to a moment
    # [bundle, axis, lane], for a face of unit length that is normal to the axis:
    isotropic: np.ndarray  # the first face coefficient of a unit angular flux
    currents: np.ndarray  # from the first face coefficient to the partial current
    half_currents: np.ndarray  # [axis]: of a unit isotropic flux
    tables: np.ndarray  # as `Responses.tables`
    inner_closures: np.ndarray  # [group, bundle, column, outer sense, j, i, lane]: (1 - A)^-1; or empty
    outer_closures: np.ndarray  # [group, bundle, j, i, lane]; likewise
    boundary: np.ndarray  # [group, bundle, inner sense, row, order, lane]: the lagged x; or empty


class SweepState(NamedTuple):
    """The arrays of one thread. All threads share `source` and `inflow`."""

    source: np.ndarray  # [region, unknown]
    inflow: np.ndarray  # [side]: the incoming partial current per cm
    flux: np.ndarray  # [region, unknown]: the moments of R u
    leakage: np.ndarray  # [side]: the net outflow
    mirror_residual: np.ndarray  # [row, order]: the moments of the net outflow through the lagged side
    faces: np.ndarray  # [inner sense, row, order, lane]: the flux between two columns
    edge: np.ndarray  # [order, lane]: the flux between two blocks of a column
    # [column, quadrant, row, face and order, lane]: the outflow due to the source, and later the inflow
    streams: np.ndarray
    scratch: np.ndarray  # [:, lane]
    row_offsets: np.ndarray  # scratch [:]

    @property
    def sums(self) -> tuple[np.ndarray, ...]:
        return self.flux, self.leakage, self.mirror_residual


@kernel
def sweep_bundles(
    plan: SweepPlan, state: SweepState, group: int, table_row: int, first: int, end: int
) -> None:
    """Add the bundles from `first` to `end` to `state.sums`."""
    faces, outer_axis = state.faces, 1 - plan.inner_axis
    _, row_count, order_count, _ = faces.shape
    size, bundle_count = 2 * row_count * order_count, len(plan.currents)
    for bundle in range(first, end):
        start = (group * bundle_count + bundle) * size
        for index in range(size):
            value = load8(plan.boundary, (start + index) * LANES) if plan.boundary.size else splat8(0.0)
            store(faces, index * LANES, value)
        is_direct = plan.outer_closures.size > 0
        if is_direct:
            _sweep_bundle(plan, state, group, table_row, bundle, np.bool_(True), np.bool_(False))
            _apply_closure(plan.outer_closures, start * size, size, faces, state.scratch)
        _sweep_bundle(plan, state, group, table_row, bundle, not is_direct, np.bool_(True))
        currents = load8(plan.currents, (2 * bundle + outer_axis) * LANES)
        for index in range(size if plan.boundary.size else 0):
            line, order = divmod(index, order_count)
            sense, row = divmod(line, row_count)
            value = load8(faces, index * LANES)
            change = sum_lanes(currents * (value - load8(plan.boundary, (start + index) * LANES)))
            state.mirror_residual[row, order] += change * plan.row_roots[row] * (1 - 2 * (sense & order))
            store(plan.boundary, (start + index) * LANES, value)


@kernel
def compute_closures(plan: SweepPlan, state: SweepState, group: int, table_row: int) -> None:
    """Fill the closures of `group`. `state.streams` must be 0. A column of A returns from one unit value."""
    inner_axis, bundle_count, column_count = plan.inner_axis, len(plan.currents), len(plan.column_roots)
    order_count, outer_size = len(state.edge), plan.outer_closures.shape[2]
    matrix = np.empty(max(order_count, outer_size) ** 2 * LANES)

    def set_unit(values: np.ndarray, unit: int) -> None:
        for index in range(values.size // LANES):
            store(values, index * LANES, splat8(index == unit))

    def store_column(values: np.ndarray, unit: int) -> None:
        for index in range(0, values.size, LANES):
            store(matrix, unit * values.size + index, load8(values, index))

    for bundle in range(bundle_count):
        set_unit(state.faces, -1)
        for line in range(2 * column_count):
            for unit in range(order_count):
                set_unit(state.edge, unit)
                for sense in range(2):
                    quadrant = sense << inner_axis | (line & 1) << (1 - inner_axis)
                    _sweep_column(plan, state, table_row, bundle, quadrant, line >> 1, _Mode.TRIAL)
                store_column(state.edge, unit)
            closure = (group * bundle_count + bundle) * 2 * column_count + line
            _invert_round_trip(matrix, order_count, plan.inner_closures, closure)
        for unit in range(outer_size):
            set_unit(state.faces, unit)
            _sweep_bundle(plan, state, group, table_row, bundle, np.bool_(False), np.bool_(False))
            store_column(state.faces, unit)
        _invert_round_trip(matrix, outer_size, plan.outer_closures, group * bundle_count + bundle)


@kernel
def _invert_round_trip(matrix: np.ndarray, size: int, closures: np.ndarray, index: int) -> None:
    """Store (1 - A)^-1 as matrix `index` of `closures`, for A in `matrix`, which is overwritten.

    As the norm of A is at most 1, Gauss-Jordan elimination needs no pivoting.
    """
    stride = size * LANES
    for entry in range(size * size):
        diagonal = (1.0 + _REGULARISATION) * (entry % (size + 1) == 0)
        store(matrix, entry * LANES, diagonal - load8(matrix, entry * LANES))
    for pivot in range(size):
        start = pivot * stride
        inverse = 1.0 / load8(matrix, start + pivot * LANES)
        store(matrix, start + pivot * LANES, splat8(1.0))
        for entry in range(start, start + stride, LANES):
            store(matrix, entry, load8(matrix, entry) * inverse)
        for line in range(0, size * stride, stride):
            if line != start:
                factor = load8(matrix, line + pivot * LANES)
                store(matrix, line + pivot * LANES, splat8(0.0))
                for entry in range(0, stride, LANES):
                    value = load8(matrix, line + entry) - factor * load8(matrix, start + entry)
                    store(matrix, line + entry, value)
    for entry in range(0, size * stride, LANES):
        store(closures, index * size * stride + entry, load8(matrix, entry))


@kernel
def _apply_closure(
    closures: np.ndarray, start: int, size: int, values: np.ndarray, scratch: np.ndarray
) -> None:
    """Multiply `values` by the matrix of order `size`, which is even, at the vector `start` of `closures`."""
    for index in range(size):
        store(scratch, index * LANES, load8(values, index * LANES))
    for i in range(0, size, 2):
        even = odd = splat8(0.0)
        for j in range(size):
            entry, value = (start + j * size + i) * LANES, load8(scratch, j * LANES)
            even, odd = even + load8(closures, entry) * value, odd + load8(closures, entry + LANES) * value
        store(values, i * LANES, even)
        store(values, i * LANES + LANES, odd)


@kernel
def _sweep_bundle(
    plan: SweepPlan,
    state: SweepState,
    group: int,
    table_row: int,
    bundle: int,
    is_first: bool,
    is_final: bool,
) -> None:
    """Sweep the four quadrants of a bundle from `state.faces`.

    The first sweep of a source fills `state.streams`, and the final one adds to `state.flux`. Both do so
    column by column, while the streams of that column are in the cache.
    """
    inner_axis, outer_axis = plan.inner_axis, 1 - plan.inner_axis
    faces, edge, is_reflective = state.faces, state.edge, plan.is_reflective
    column_count, (_, row_count, order_count, _) = len(plan.column_roots), faces.shape
    is_closed = plan.inner_closures.size > 0

    def cross_side(values: np.ndarray, start: int, root: float, side: int, is_entering: bool) -> None:
        """Apply a vacuum side to the face coefficients from vector `start` of `values`."""
        if not is_reflective[side]:
            index = (2 * bundle + side // 2) * LANES
            if is_entering:
                inflow = load8(plan.isotropic, index) * (
                    root * state.inflow[side] / plan.half_currents[side // 2]
                )
                for order in range(order_count):
                    store(values, (start + order) * LANES, inflow * (order == 0))
            current = root * sum_lanes(load8(plan.currents, index) * load8(values, start * LANES))
            state.leakage[side] += -current if is_entering else current

    for outer_turn in range(2):
        outer_sense = plan.first_senses[outer_axis] ^ outer_turn
        for line in range(2 * row_count):
            root = plan.row_roots[line % row_count]
            cross_side(faces, line * order_count, root, 2 * outer_axis + outer_sense, True)
        for step in range(column_count):
            column = column_count - 1 - step if outer_sense else step
            root = plan.column_roots[column]
            if is_first and not outer_turn:
                _emit_sources(plan, state, table_row, bundle, column)
            for order in range(order_count):
                store(edge, order * LANES, splat8(0.0))
            for turn in range(-2 if is_closed else 0, 2):  # two trial turns find b
                sense = plan.first_senses[inner_axis] ^ (turn & 1)
                if turn == 0 and is_closed:
                    line = ((group * len(plan.currents) + bundle) * column_count + column) * 2 + outer_sense
                    _apply_closure(
                        plan.inner_closures, line * order_count**2, order_count, edge, state.scratch
                    )
                quadrant = sense << inner_axis | outer_sense << outer_axis
                cross_side(edge, 0, root, 2 * inner_axis + sense, True)
                mode = _Mode.TRIAL if turn < 0 else _Mode.FINAL if is_final else _Mode.CARRY
                _sweep_column(plan, state, table_row, bundle, quadrant, column, mode)
                cross_side(edge, 0, root, 2 * inner_axis + 1 - sense, False)
            if is_final and outer_turn:
                _collect_flux(plan, state, table_row, bundle, column)
        for line in range(2 * row_count):
            root = plan.row_roots[line % row_count]
            cross_side(faces, line * order_count, root, 2 * outer_axis + 1 - outer_sense, False)


@kernel
def _sweep_column(
    plan: SweepPlan, state: SweepState, table_row: int, bundle: int, quadrant: int, column: int, mode: _Mode
) -> None:
    """Carry `state.edge` through a column."""
    tables, blocks = plan.tables, plan.blocks
    faces, edge, streams, scratch = state.faces, state.edge, state.streams, state.scratch
    _, row_count, order_count, _ = faces.shape
    sense, face_size = quadrant >> plan.inner_axis & 1, 2 * order_count
    row_stride, half_stride = face_size * LANES, order_count * LANES
    # Offsets of the two faces within a row of the tables, of `streams`, and of the inflow in `scratch`.
    inner, outer = plan.inner_axis * half_stride, (1 - plan.inner_axis) * half_stride
    for step in range(row_count):
        row = row_count - 1 - step if sense else step
        block, face = column * row_count + row, (sense * row_count + row) * half_stride
        table_size = (face_size + load_scalar(blocks, 7 * block + 5) * plan.function_count) * row_stride
        table = table_row * tables.shape[1] + load_scalar(blocks, 7 * block + quadrant) + bundle * table_size
        stream = ((4 * column + quadrant) * row_count + row) * row_stride
        for index in range(0, half_stride, LANES):
            store(scratch, inner + index, load8(edge, index))
            store(scratch, outer + index, load8(faces, face + index))
        for order in range(0, half_stride if mode == _Mode.TRIAL else row_stride, 2 * LANES):
            position = inner + order if order < half_stride else outer + order - half_stride
            even, odd = load8(streams, stream + position), load8(streams, stream + position + LANES)
            later_even = later_odd = splat8(0.0)  # separate sums hide the latency of the additions
            entry = table + position * face_size
            for index in range(0, row_stride, 2 * LANES):
                value, later = load8(scratch, index), load8(scratch, index + LANES)
                even += load8(tables, entry + index) * value
                odd += load8(tables, entry + row_stride + index) * value
                later_even += load8(tables, entry + index + LANES) * later
                later_odd += load8(tables, entry + row_stride + index + LANES) * later
            if order < half_stride:
                store(edge, order, even + later_even)
                store(edge, order + LANES, odd + later_odd)
            else:
                store(faces, face + order - half_stride, even + later_even)
                store(faces, face + order - half_stride + LANES, odd + later_odd)
        for index in range(0, row_stride if mode == _Mode.FINAL else 0, LANES):
            store(streams, stream + index, load8(scratch, index))


@kernel
def _transform_quadrants(streams: np.ndarray, column: int, row: int, asymmetry: int) -> None:
    """Apply the Hadamard transform over the symmetric axes to the four streams of one block."""
    row_stride = streams.shape[3] * LANES
    stride = streams.shape[2] * row_stride
    start = 4 * column * stride + row * row_stride
    for index in range(start, start + row_stride, LANES):
        a, b = load8(streams, index), load8(streams, index + stride)
        c, d = load8(streams, index + 2 * stride), load8(streams, index + 3 * stride)
        if not asymmetry & 1:
            a, b, c, d = a + b, a - b, c + d, c - d
        if not asymmetry & 2:
            a, b, c, d = a + c, b + d, a - c, b - d
        store(streams, index, a)
        store(streams, index + stride, b)
        store(streams, index + 2 * stride, c)
        store(streams, index + 3 * stride, d)


@kernel
def _emit_sources(plan: SweepPlan, state: SweepState, table_row: int, bundle: int, column: int) -> None:
    """Set the streams of `column` to the outflow R_reverse^T q / s."""
    tables, blocks, emission, (counts, fields) = plan.tables, plan.blocks, plan.emission, plan.source_terms
    source, streams, scratch, row_offsets = state.source, state.streams, state.scratch, state.row_offsets
    (_, _, row_count, face_size, _), function_count = streams.shape, plan.function_count
    row_stride = face_size * LANES
    for row in range(row_count):
        block = column * row_count + row
        first_region, ring_count = load_scalar(blocks, 7 * block + 4), load_scalar(blocks, 7 * block + 5)
        asymmetry, table_size = (
            load_scalar(blocks, 7 * block + 6),
            (face_size + ring_count * function_count) * row_stride,
        )
        for index in range(4):  # its asymmetric bits select a variant, and the others a parity class
            harmonics = ((index & asymmetry) * emission.shape[1] + bundle) * emission.shape[2]
            table = (
                table_row * tables.shape[1]
                + load_scalar(blocks, 7 * block + (index ^ 3))
                + bundle * table_size
            )
            term_list, count, value = 4 * asymmetry + (index & ~asymmetry), 0, splat8(0.0)
            for ring in range(ring_count):
                for term in range(load_scalar(counts, term_list)):
                    field = 5 * (term_list * fields.shape[2] + term)
                    if load_scalar(fields, field + 3):
                        function = ring * function_count + load_scalar(fields, field + 2)
                        store(row_offsets, count, table + (face_size + function) * row_stride)
                        count, value = count + 1, splat8(0.0)
                    moment = load_scalar(
                        source, (first_region + ring) * source.shape[1] + load_scalar(fields, field)
                    )
                    factors = load8(emission, (harmonics + load_scalar(fields, field + 1)) * LANES)
                    value += factors * (moment * load_scalar(fields, field + 4))
                    store(scratch, (count - 1) * LANES, value)
            for order in range(0, row_stride, 4 * LANES):
                a = b = c = d = splat8(0.0)
                for term in range(count):
                    entry, value = load_scalar(row_offsets, term) + order, load8(scratch, term * LANES)
                    # The face coordinate of the opposite direction is reversed, hence the signs.
                    a, b = a + load8(tables, entry) * value, b - load8(tables, entry + LANES) * value
                    c += load8(tables, entry + 2 * LANES) * value
                    d -= load8(tables, entry + 3 * LANES) * value
                stream = ((4 * column + index) * row_count + row) * row_stride + order
                store(streams, stream, a)
                store(streams, stream + LANES, b)
                store(streams, stream + 2 * LANES, c)
                store(streams, stream + 3 * LANES, d)
        _transform_quadrants(streams, column, row, asymmetry)


@kernel
def _collect_flux(plan: SweepPlan, state: SweepState, table_row: int, bundle: int, column: int) -> None:
    """Add the moments of R u to `state.flux`, for the inflow u in the streams of `column`."""
    tables, blocks, collection, (counts, fields) = plan.tables, plan.blocks, plan.collection, plan.flux_terms
    flux, streams = state.flux, state.streams
    (_, _, row_count, face_size, _), function_count = streams.shape, plan.function_count
    row_stride = face_size * LANES
    for row in range(row_count):
        block = column * row_count + row
        first_region, ring_count = load_scalar(blocks, 7 * block + 4), load_scalar(blocks, 7 * block + 5)
        asymmetry, table_size = (
            load_scalar(blocks, 7 * block + 6),
            (face_size + ring_count * function_count) * row_stride,
        )
        _transform_quadrants(streams, column, row, asymmetry)
        for index in range(4):  # as in `_emit_sources`
            harmonics = ((index & asymmetry) * collection.shape[1] + bundle) * collection.shape[2]
            table = table_row * tables.shape[1] + load_scalar(blocks, 7 * block + index) + bundle * table_size
            term_list, stream = (
                4 * asymmetry + (index & ~asymmetry),
                ((4 * column + index) * row_count + row) * row_stride,
            )
            value = splat8(0.0)
            for ring in range(ring_count):
                for term in range(load_scalar(counts, term_list)):
                    field = 5 * (term_list * fields.shape[2] + term)
                    if load_scalar(fields, field + 3):
                        function = ring * function_count + load_scalar(fields, field + 2)
                        entry = table + (face_size + function) * row_stride
                        value = odd = splat8(0.0)
                        for order in range(0, row_stride, 2 * LANES):
                            value += load8(tables, entry + order) * load8(streams, stream + order)
                            odd += load8(tables, entry + order + LANES) * load8(
                                streams, stream + order + LANES
                            )
                        value += odd
                    unknown = (first_region + ring) * flux.shape[1] + load_scalar(fields, field)
                    factors = load8(collection, (harmonics + load_scalar(fields, field + 1)) * LANES)
                    store(flux, unknown, load_scalar(flux, unknown) + sum_lanes(value * factors))
