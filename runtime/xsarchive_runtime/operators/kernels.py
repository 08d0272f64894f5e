"""Kernels that apply the programs of a solve to fluxes stored as [moment, tile, group, lane].

A tile is LANES cells, so one group of one tile is one cache line and one SIMD vector.
"""

from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.pointers import allocate_on_stack, as_pointer, offset_pointer, to_int64
from xsarchive_runtime.backend.simd import LANES, load8, splat8, store, sum_lanes, vector_abs
from xsarchive_runtime.operators.panel_kernels import Tiles, add_panels
from xsarchive_runtime.operators.program import view_program
from xsarchive_runtime.operators.program_builder import STAGE_COUNT
from xsarchive_runtime.operators.row_kernels import transpose_matrix

# The columns of `Plan.jobs`. A job applies one program to one moment of a range of tiles. First come the
# addresses of the fields of its `StagedProgram`, and of its float32 factor [from] or 0.
PROGRAM, STAGE_STARTS, NEAR_STARTS, NEAR, FACTOR = range(5)
MOMENT, FIRST_TILE, END_TILE, WEIGHTS, PARTIALS, PARTIAL_ROWS, SHAPES = range(5, 12)
JOB_FIELD_COUNT = 12
_CHUNK_TILE_COUNT = 4  # tiles per block, sized so that all their groups stay in the level 2 cache


class Plan(NamedTuple):
    """The jobs of an operator, which point to read-only programs, and their memory."""

    jobs: np.ndarray
    weights: np.ndarray  # [tile, lane], concatenated over jobs
    partials: np.ndarray
    shapes: np.ndarray  # [tile, group, lane], concatenated over networks


class Workspace(NamedTuple):
    """The arrays with which a within-group solver processes a run of groups."""

    plan: Plan
    flux: np.ndarray  # [moment, tile, group, lane]
    # [run % 2, moment, tile, GROUP_BLOCK_SIZE, lane]: the source without the transfers within the run
    run_sources: np.ndarray
    source: np.ndarray  # [moment, slot]: the source of one group, without its self-scattering
    solution: np.ndarray  # [moment, slot]: the new flux of that group
    change: np.ndarray  # [group, 2]: the 1-norms of each group's change, and of its scalar flux


@kernel
def add_stages(
    plan: Plan,
    first_stage: int,
    end_stage: int,
    first_tile: int,
    end_tile: int,
    flux: np.ndarray,
    out: np.ndarray,
) -> None:
    """Accumulate the panels of a range of stages over a range of tiles.

    Parameters
    ----------
    plan : Plan
        The programs and their jobs.
    first_stage : int
        Index of the first stage.
    end_stage : int
        Index one past the last stage.
    first_tile : int
        Index of the first tile.
    end_tile : int
        Index one past the last tile.
    flux : numpy.ndarray
        Flux moments, shape [moment, tile, group, lane].
    out : numpy.ndarray
        Source, shape [moment, tile, group, lane]; its group 0 is the first group of the run of
        `first_stage`.
    """
    _, tile_count, group_count, _ = flux.shape
    first_group, jobs = first_stage // STAGE_COUNT * GROUP_BLOCK_SIZE, plan.jobs
    for job in range(len(jobs)):
        origin, end_of_job = jobs[job, FIRST_TILE], min(end_tile, jobs[job, END_TILE])
        stage_starts, tile = as_pointer(jobs[job, STAGE_STARTS], np.int32), max(first_tile, origin)
        panel_range = (to_int64(stage_starts[first_stage]), to_int64(stage_starts[end_stage]))
        while tile < end_of_job and panel_range[0] < panel_range[1]:
            weights, count = offset_pointer(plan.weights, (jobs[job, WEIGHTS] + tile - origin) * LANES), 0
            while count < min(_CHUNK_TILE_COUNT, end_of_job - tile) and sum_lanes(
                vector_abs(load8(weights, count * LANES))
            ):
                count += 1
            if count:
                line, partial_stride = jobs[job, MOMENT] * tile_count + tile, jobs[job, PARTIAL_ROWS] * LANES
                partials = offset_pointer(
                    plan.partials, jobs[job, PARTIALS] * LANES + (tile - origin) * partial_stride
                )
                shapes = offset_pointer(
                    plan.shapes, (jobs[job, SHAPES] + tile - origin) * group_count * LANES
                )
                add_panels(
                    view_program(jobs[job, PROGRAM]),
                    panel_range,
                    (to_int64(0), group_count),
                    as_pointer(jobs[job, FACTOR], np.float32),
                    count,
                    Tiles(offset_pointer(flux, line * group_count * LANES), group_count * LANES),
                    Tiles(partials, partial_stride),
                    Tiles(
                        offset_pointer(out, (line * out.shape[2] - first_group) * LANES), out.shape[2] * LANES
                    ),
                    Tiles(weights, to_int64(LANES)),
                    Tiles(shapes if jobs[job, SHAPES] >= 0 else as_pointer(0, shapes), group_count * LANES),
                )
            tile += max(1, count)


@kernel
def _read_near_band(job: Any, group: int, band: Any) -> int:
    """Copy to `band` the job's transfers into `group` from the groups just before it; return their number."""
    starts, factor = as_pointer(job[NEAR_STARTS], np.int32), as_pointer(job[FACTOR], np.float32)
    first, count = starts[group], to_int64(starts[group + 1] - starts[group])
    is_single = count > 0 and view_program(job[PROGRAM]).coefficient_bytes == 4
    for index in range(count):
        if is_single:
            band[index] = as_pointer(job[NEAR], np.float32)[first + index]
        else:
            band[index] = as_pointer(job[NEAR], np.float64)[first + index]
        if job[FACTOR]:
            band[index] *= factor[group - count + index]
    return count


@kernel
def gather_source(workspace: Workspace, group: int) -> None:
    """Fill `workspace.source` for one group, adding the transfers from the solved groups of its run.

    Parameters
    ----------
    workspace : Workspace
        The flux, the scattering plan and the source and solution buffers of one group.
    group : int
        Group index, fastest group first.
    """
    plan, flux, run_sources, source = workspace.plan, workspace.flux, workspace.run_sources, workspace.source
    jobs, weights, band = plan.jobs, plan.weights, allocate_on_stack(GROUP_BLOCK_SIZE, np.float64)
    moment_count, tile_count, group_count, _ = flux.shape
    row, first_run_line = group % GROUP_BLOCK_SIZE, group // GROUP_BLOCK_SIZE % 2 * moment_count * tile_count
    for line in range(moment_count * tile_count):
        store(
            source,
            line * LANES,
            load8(run_sources, ((first_run_line + line) * GROUP_BLOCK_SIZE + row) * LANES),
        )
    for job in range(len(jobs)):
        count = _read_near_band(offset_pointer(jobs, job * JOB_FIELD_COUNT), group, band)
        if count == 0:
            continue
        first_line = jobs[job, MOMENT] * tile_count + jobs[job, FIRST_TILE]
        for tile in range(jobs[job, END_TILE] - jobs[job, FIRST_TILE]):
            origin = (first_line + tile) * group_count + group - count
            value = splat8(0.0)
            for index in range(count):
                value += load8(flux, (origin + index) * LANES) * band[index]
            value *= load8(weights, (jobs[job, WEIGHTS] + tile) * LANES)
            store(source, (first_line + tile) * LANES, load8(source, (first_line + tile) * LANES) + value)


@kernel
def commit_solution(workspace: Workspace, group: int) -> None:
    """Copy `workspace.solution` into the flux of one group, and record the norm of the change.

    Parameters
    ----------
    workspace : Workspace
        The flux, the scattering plan and the source and solution buffers of one group.
    group : int
        Group index, fastest group first.
    """
    flux, solution = workspace.flux, workspace.solution
    moment_count, tile_count, group_count, _ = flux.shape
    change = size = splat8(0.0)
    for line in range(moment_count * tile_count):
        value = load8(solution, line * LANES)
        if line < tile_count:
            change += vector_abs(value - load8(flux, (line * group_count + group) * LANES))
            size += vector_abs(value)
        store(flux, (line * group_count + group) * LANES, value)
    workspace.change[group, 0], workspace.change[group, 1] = sum_lanes(change), sum_lanes(size)


@kernel
def copy_to_tiles(rows: np.ndarray, tiles: np.ndarray) -> None:
    """Transpose rows into tiles.

    Parameters
    ----------
    rows : numpy.ndarray
        float64, shape [slot, group].
    tiles : numpy.ndarray
        Shape [tile, group, lane]; its leading slots are overwritten.
    """
    slot_count, group_count = rows.shape
    for first in range(0, slot_count, LANES):
        source, target = offset_pointer(rows, first * group_count), offset_pointer(tiles, first * group_count)
        transpose_matrix(
            source, group_count, target, to_int64(LANES), min(LANES, slot_count - first), group_count
        )


@kernel
def copy_from_tiles(tiles: np.ndarray, rows: np.ndarray) -> None:
    """Transpose tiles into rows.

    Parameters
    ----------
    tiles : numpy.ndarray
        Shape [tile, group, lane].
    rows : numpy.ndarray
        Shape [slot, group]; overwritten with the leading slots.
    """
    slot_count, group_count = rows.shape
    for first in range(0, slot_count, LANES):
        source, target = offset_pointer(tiles, first * group_count), offset_pointer(rows, first * group_count)
        transpose_matrix(
            source, to_int64(LANES), target, group_count, group_count, min(LANES, slot_count - first)
        )
