"""Counts the work and the memory of one level of the method of characteristics, without building it."""

import numpy as np

from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.mesh.source_regions import BlockMesh
from xsarchive_runtime.transport.moc.response import Expansion, list_variants, plan_tables
from xsarchive_runtime.transport.moc.sweep_plan import choose_closure
from xsarchive_runtime.transport.scheme import SWEPT_FLUX_COPIES, Cost

# Work units for one multiply-add: of a sweep, of the integration along tracks, and of a matrix product.
_SWEEP_WORK, _INTEGRATION_WORK, _PRODUCT_WORK = 0.17, 0.2, 0.04
_GEOMETRY_CASES = 6  # the cases whose responses cost as much as the tracks and bases of a shape
_TYPICAL_ITERATIONS = 8  # over which the setup is spread in `Cost.group_work`
_TYPICAL_THREADS = 4  # each has its own `SweepState.streams`
_FACTOR_VALUES_PER_BLOCK = 200  # of the diffusion correction, for one group


def estimate_level_cost(
    blocks: BlockMesh,
    expansion: Expansion,
    totals: np.ndarray,
    is_reflective: np.ndarray,
    max_table_bytes: float,
) -> Cost:
    """Return the cost for `totals[group, material]`, in single precision. `is_reflective` is by side."""
    group_count, block_count, function_count = (
        len(totals),
        len(blocks.block_type),
        len(expansion.function_degrees),
    )
    lane_count, face_size = expansion.directions.bundle_count * LANES, 2 * expansion.face_count
    closure = choose_closure(blocks, expansion, group_count, is_reflective)
    plan = plan_tables(blocks, expansion, totals, max_table_bytes / 4)
    # By shape:
    skeleton_sizes = np.array([len(skeleton.totals) for skeleton in plan.skeletons])
    ranks = skeleton_sizes * [skeleton.weights is not None for skeleton in plan.skeletons]
    class_sizes = np.array(
        [
            [(len(members), count) for members, count in expansion.list_classes(shape)]
            for shape in blocks.shapes
        ]
    )
    term_counts = class_sizes.prod(axis=2).sum(axis=1)
    solve_counts = (class_sizes[..., 0] * class_sizes[..., 1] ** 2).sum(axis=1)
    row_counts = np.diff(blocks.ring_starts) * function_count
    row_counts *= [
        min(4, len(list_variants(shape)) * (1 + 2 * expansion.source_order)) for shape in blocks.shapes
    ]

    crossing_work = 4 * lane_count * face_size**2 * block_count * (1 + closure.is_inner_closed / 2)
    sweep_work = crossing_work * (1 + bool(closure.direct_size))
    sweep_work += (2 * lane_count * face_size * row_counts + 2 * term_counts)[blocks.block_shape].sum()
    closure_work = crossing_work * (closure.direct_size + closure.is_inner_closed * face_size / 6)
    interpolation_work = (ranks * plan.sizes)[blocks.type_shape].sum()
    is_stored = plan.stored_group_count == group_count
    pass_work = _SWEEP_WORK * sweep_work + _PRODUCT_WORK * interpolation_work * (not is_stored)
    integration_work = (skeleton_sizes + _GEOMETRY_CASES) @ [
        expansion.estimate_work(shape) for shape in blocks.shapes
    ]
    setup_work = (
        _INTEGRATION_WORK * (integration_work / group_count + 2 * solve_counts[blocks.type_shape].sum())
        + _SWEEP_WORK * closure_work
        + _PRODUCT_WORK * interpolation_work
    )

    skeleton_values = skeleton_sizes * plan.sizes
    table_values = plan.stored_group_count * plan.sizes[blocks.type_shape].sum()
    table_values += skeleton_values.max() if is_stored else skeleton_values.sum()
    column_count = len(blocks.widths[1 - closure.inner_axis])
    closure_values = closure.direct_size**2 + closure.is_inner_closed * column_count * face_size**2 / 2
    group_bytes = 4 * (term_counts[blocks.type_shape].sum() + lane_count * closure_values)
    group_bytes += 8 * term_counts.max()  # the temporary arrays of `build_scattering`
    group_bytes += 8 * SWEPT_FLUX_COPIES * lane_count * face_size * closure.lagged_rows
    group_bytes += 8 * _FACTOR_VALUES_PER_BLOCK * block_count
    stream_values = _TYPICAL_THREADS * 4 * block_count * face_size * LANES
    return Cost(
        len(blocks.region_ring) * function_count,
        float(pass_work + setup_work / _TYPICAL_ITERATIONS),
        float(
            group_count * group_bytes + 4 * table_values + 8 * (skeleton_sizes @ term_counts + stream_values)
        ),
    )
