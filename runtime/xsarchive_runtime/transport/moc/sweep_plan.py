"""Lays out the arrays that sweep.py reads, and chooses how each pair of reflective sides is solved."""

from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.memory import allocate_aligned
from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.backend.threads import choose_thread_count
from xsarchive_runtime.mesh.source_regions import BlockMesh
from xsarchive_runtime.transport.moc.basis import get_parities
from xsarchive_runtime.transport.moc.directions import compute_signs, pack_bundles
from xsarchive_runtime.transport.moc.response import Expansion, Responses
from xsarchive_runtime.transport.moc.sweep import SweepPlan, SweepState, Terms, compute_closures

_MAX_CLOSURE_SIZE = 48  # face coefficients for each direction, up to which (1 - A)^-1 is stored
_MAX_CLOSURE_BYTES = 200 << 20


class Closure(NamedTuple):
    """How the reflective sides are solved."""

    inner_axis: int
    is_inner_closed: bool
    direct_size: int  # the order of (1 - A)^-1 on the outer axis, or 0
    lagged_rows: int  # the rows whose flux is lagged on the outer axis, or 0


def choose_closure(
    blocks: BlockMesh, expansion: Expansion, group_count: int, is_reflective: np.ndarray
) -> Closure:
    """The inner axis is the one between two reflective sides; of two such, the one with fewer blocks."""
    is_closed = is_reflective[::2] & is_reflective[1::2]
    inner_axis = min(
        range(2), key=lambda axis: (not is_closed[axis], len(blocks.widths[axis]), blocks.edges[axis][-1])
    )
    row_count = len(blocks.widths[inner_axis]) * int(is_closed.all())
    size = 2 * row_count * expansion.face_count
    closure_bytes = 8 * group_count * expansion.directions.bundle_count * LANES * size**2
    is_direct = size <= _MAX_CLOSURE_SIZE and closure_bytes <= _MAX_CLOSURE_BYTES
    return Closure(inner_axis, bool(is_closed.any()), size * is_direct, row_count * (not is_direct))


def build_sweep_plan(
    blocks: BlockMesh, expansion: Expansion, responses: Responses, is_reflective: np.ndarray
) -> tuple[SweepPlan, list[SweepState]]:
    """Return the read-only arrays of a sweep, and each thread's own. `is_reflective` is by side."""
    directions, (functions, _), order_count = expansion.directions, expansion.unknowns, expansion.face_count
    group_count, bundle_count, dtype = responses.group_count, directions.bundle_count, responses.tables.dtype
    inner_axis, is_inner_closed, size, lagged_rows = choose_closure(
        blocks, expansion, group_count, is_reflective
    )
    (azimuths, azimuth_weights), (sines, polar_weights) = directions.azimuths, directions.polar_sines
    weights = pack_bundles(azimuth_weights[:, None], polar_weights[:, None])
    harmonics = pack_bundles(directions.azimuthal_factors, directions.polar_factors)
    harmonics = harmonics * compute_signs(directions.parities)[:, None, :, None]
    inverse_sines = pack_bundles(np.ones((len(azimuths), 1)), 1 / sines[:, None])
    cosine_roots = np.sqrt(np.column_stack([np.cos(azimuths), np.sin(azimuths)]))
    isotropic = pack_bundles(cosine_roots, np.ones((len(sines), 1)))
    currents = weights * pack_bundles(cosine_roots, sines[:, None])
    row_count, column_count = len(blocks.widths[inner_axis]), len(blocks.widths[1 - inner_axis])
    source_terms = list_terms(expansion, np.count_nonzero(directions.degrees <= expansion.source_order))
    plan = SweepPlan(
        inner_axis,
        is_reflective,
        (is_reflective[::2] & ~is_reflective[1::2]).astype(np.int64),
        np.sqrt(blocks.widths[1 - inner_axis]),
        np.sqrt(blocks.widths[inner_axis]),
        _tabulate_blocks(blocks, responses.offsets, inner_axis),
        len(expansion.function_degrees),
        source_terms,
        source_terms,
        harmonics * inverse_sines * (2 * directions.degrees[:, None] + 1),
        harmonics * weights,
        isotropic,
        currents,
        2 * (isotropic * currents).sum(axis=(0, 2)),
        responses.tables,
        np.zeros(
            (group_count * is_inner_closed, bundle_count, column_count, 2, order_count, order_count, LANES),
            dtype,
        ),
        np.zeros((group_count, bundle_count, size, size, LANES), dtype),
        np.zeros((group_count, bundle_count, 2, lagged_rows, order_count, LANES)),
    )
    max_function_count = np.diff(blocks.ring_starts).max() * plan.function_count
    source, inflow = np.zeros((len(blocks.region_ring), len(functions))), np.zeros(4)
    entry_count = np.array([expansion.count_entries(shape) for shape in blocks.shapes])[
        blocks.block_shape
    ].sum()
    states = [
        SweepState(
            source,
            inflow,
            np.zeros_like(source),
            np.zeros(4),
            np.zeros((row_count, order_count)),
            allocate_aligned(2, row_count, order_count, LANES),
            allocate_aligned(order_count, LANES),
            allocate_aligned(column_count, 4, row_count, 2 * order_count, LANES),
            allocate_aligned(max(size, 2 * order_count, max_function_count), LANES),
            np.zeros(max_function_count, np.int64),
        )
        for _ in range(min(bundle_count, choose_thread_count(2 * LANES * bundle_count * entry_count)))
    ]
    for group in range(len(plan.inner_closures)):
        compute_closures(plan, states[0], group, responses.load_group(group))
    return plan, states


def list_terms(expansion: Expansion, harmonic_count: int | np.integer) -> Terms:
    """Return the `Terms` of the first `harmonic_count` harmonics."""
    functions, harmonics = expansion.unknowns
    signs = compute_signs(get_parities(expansion.degree)).astype(np.int64)
    terms = Terms(np.zeros((4, 4), np.int64), np.zeros((4, 4, len(functions), 5), np.int64))
    for asymmetry, parity in np.ndindex(4, 4):
        unknowns = np.flatnonzero((harmonics < harmonic_count) & (expansion.parities & ~asymmetry == parity))
        used = functions[unknowns]
        terms.counts[asymmetry, parity] = len(unknowns)
        terms.fields[asymmetry, parity, : len(unknowns)] = np.column_stack(
            [unknowns, harmonics[unknowns], used, np.diff(used, prepend=-1) > 0, signs[3 ^ asymmetry, used]]
        )
    return terms


def _tabulate_blocks(blocks: BlockMesh, offsets: np.ndarray, inner_axis: int) -> np.ndarray:
    """Return `SweepPlan.blocks`."""
    asymmetry = np.array([shape.asymmetry for shape in blocks.shapes])[blocks.block_shape]
    variants = (np.arange(4)[:, None] ^ blocks.block_reflection) & asymmetry
    table = np.column_stack(
        [
            *offsets[blocks.block_type, variants],
            blocks.region_starts[:-1],
            np.diff(blocks.region_starts),
            asymmetry,
        ]
    )
    grid = table.reshape(len(blocks.widths[1]), len(blocks.widths[0]), -1)
    return np.ascontiguousarray(grid.swapaxes(0, 1) if inner_axis else grid)
