"""One scattering or fission operator over all cells of a problem.

In each cell, source_g = sum over jobs of weight * shape_g * ((factor * flux) @ M)_g, with the job's matrix M.
shape_g is 1 for an exact job. For a neural job it is the network output at the last `update`.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_runtime.backend.memory import allocate_aligned
from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.backend.threads import STREAM_OPERATIONS, run_in_chunks
from xsarchive_runtime.operators.kernels import JOB_FIELD_COUNT, Plan, add_stages
from xsarchive_runtime.operators.program_builder import STAGE_COUNT, StagedProgram
from xsarchive_runtime.operators.terms import ShapeNetwork

_CHUNKS_PER_THREAD = 3  # several, because the cost per tile varies between materials


class Job(NamedTuple):
    """A program applied to consecutive tiles, with a weight for each cell."""

    program: StagedProgram
    moment: int
    first_tile: int
    weights: np.ndarray  # [tile, lane]
    network: ShapeNetwork | None = None  # distributes the band rates of the program over the groups
    labels: np.ndarray | None = None  # [tile, lane, :], or what broadcasts to it
    factor: np.ndarray | None = None  # float32 [from]; None stands for ones

    @property
    def end_tile(self) -> int:
        return self.first_tile + len(self.weights)


class _NetworkRange(NamedTuple):
    first_tile: int
    end_tile: int
    offset: int  # in `Plan.shapes`
    labels: np.ndarray


class CellOperator:
    """An operator that is linear between calls of `update`.

    Parameters
    ----------
    jobs : Sequence[Job]
        The programs and the tiles to which they apply.
    group_count : int
        Number of energy groups.
    """

    def __init__(self, jobs: Sequence[Job], group_count: int) -> None:
        self.run_count = -(-group_count // GROUP_BLOCK_SIZE)
        self._network_ranges = _find_network_ranges(jobs)
        self._references = [(job.program, job.factor) for job in jobs]  # what the plan points to
        # A Gauss-Seidel pass keeps each job's partial sums between stages. Otherwise the jobs share theirs.
        is_staged = any(len(job.program.diagonal) for job in jobs)
        shared_rows = max((job.program.program.partial_row_count for job in jobs), default=0)
        table = np.empty((len(jobs), JOB_FIELD_COUNT), np.int64)
        weights = partials = 0
        for row, job in zip(table, jobs, strict=True):
            tile_range = None if job.network is None else self._network_ranges[job.network]
            staged = job.program
            rows = staged.program.partial_row_count if is_staged else shared_rows
            first_partial = partials if is_staged else job.first_tile * rows
            row[:] = (
                staged.program.address,
                *(array.ctypes.data for array in (staged.stage_starts, staged.near_starts, staged.near)),
                0 if job.factor is None else job.factor.ctypes.data,
                job.moment,
                job.first_tile,
                job.end_tile,
                weights,
                first_partial,
                rows,
                -1 if tile_range is None else tile_range.offset + job.first_tile - tile_range.first_tile,
            )
            weights += len(job.weights)
            partials = max(partials, first_partial + len(job.weights) * rows)
        self.operation_count = sum(
            job.program.program.operation_count * int(np.count_nonzero(job.weights)) for job in jobs
        )
        self.plan = Plan(
            table,
            np.concatenate([np.empty((0, LANES))] + [job.weights for job in jobs]),
            allocate_aligned(partials * LANES),
            allocate_aligned(
                sum(part.end_tile - part.first_tile for part in self._network_ranges.values()),
                group_count,
                LANES,
            ),
        )

    @property
    def is_linear(self) -> bool:
        """Whether the operator is independent of the flux, so that `update` has no effect."""
        return not self._network_ranges

    def update(self, flux: np.ndarray) -> None:
        """Evaluate the flux-dependent part of the operator, which then stays fixed until the next call.

        Parameters
        ----------
        flux : numpy.ndarray
            Flux moments, shape [moment, tile, group, lane].
        """
        for network, tile_range in self._network_ranges.items():
            tile_count = tile_range.end_tile - tile_range.first_tile
            operation_count = tile_count * LANES * network.operation_count
            run_in_chunks(partial(self._update_network_outputs, network, flux), tile_count, operation_count)

    def _update_network_outputs(self, network: ShapeNetwork, flux: np.ndarray, tiles: slice) -> None:
        first, _, offset, labels = self._network_ranges[network]
        cells = slice(tiles.start * LANES, tiles.stop * LANES)
        network.compute_shapes(flux[0, first:][tiles], labels[cells], self.plan.shapes[offset:][tiles])

    def compute_source(self, flux: np.ndarray, out: np.ndarray) -> None:
        """Apply the operator to a flux.

        Parameters
        ----------
        flux : numpy.ndarray
            Flux moments, shape [moment, tile, group, lane].
        out : numpy.ndarray
            Overwritten with the source, shape [moment, tile, group, lane].
        """

        def apply_to_tiles(tiles: slice) -> None:
            out[:, tiles] = 0
            add_stages(self.plan, 0, STAGE_COUNT * self.run_count, tiles.start, tiles.stop, flux, out)

        run_in_chunks(
            apply_to_tiles,
            flux.shape[1],
            self.operation_count + out.size * STREAM_OPERATIONS,
            _CHUNKS_PER_THREAD,
        )


def _find_network_ranges(jobs: Sequence[Job]) -> dict[ShapeNetwork, _NetworkRange]:
    """Return each network's range of tiles and the label of each cell in it."""
    jobs_by_network: dict[ShapeNetwork, list[tuple[Job, np.ndarray]]] = {}
    for job in jobs:
        if job.network is not None and job.labels is not None:
            jobs_by_network.setdefault(job.network, []).append((job, job.labels))
    ranges, offset = {}, 0
    for network, parts in jobs_by_network.items():
        first, end = min(job.first_tile for job, _ in parts), max(job.end_tile for job, _ in parts)
        labels = np.zeros((end - first, LANES, parts[0][1].shape[-1]))
        for job, label in parts:
            labels[job.first_tile - first : job.end_tile - first] = label
        ranges[network] = _NetworkRange(first, end, offset, labels.reshape((end - first) * LANES, -1))
        offset += end - first
    return ranges
