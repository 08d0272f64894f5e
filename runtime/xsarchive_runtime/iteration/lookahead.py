"""Computes the source of the next run of groups on worker threads while the current run is solved.

The work is a queue of tasks: the stages of the programs in order, each divided into the same chunks of
tiles. Any thread may start the next task once the preceding stage is complete. No thread therefore waits
for one that has not started, and the order of each sum is independent of the thread that computes it.
"""

from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_runtime.backend.atomics import atomic_add, atomic_load, compare_and_increment
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.memory import allocate_aligned
from xsarchive_runtime.backend.simd import LANES, load8, splat8, store
from xsarchive_runtime.backend.threads import cancel_or_wait, choose_thread_count, run_in_background
from xsarchive_runtime.operators.cell_operator import CellOperator
from xsarchive_runtime.operators.kernels import Plan, add_stages
from xsarchive_runtime.operators.program_builder import STAGE_COUNT

_STARTED, _DONE, _RELEASED = 0, 8, 16  # indices of the task counters, on separate cache lines
_CHUNKS_PER_THREAD = 8
_MAX_SPIN_COUNT = 60_000  # polls of the queue before a thread sleeps: under a millisecond
_ACTIVE_THREAD_FACTOR = 4  # a running thread is worthwhile for this factor less work than a sleeping one


class Lookahead:
    """The double-buffered scattering source of the runs of groups.

    Parameters
    ----------
    scatter : CellOperator
        The scattering operator, in Gauss-Seidel order.
    flux : numpy.ndarray
        Flux moments, shape [moment, tile, group, lane].
    """

    def __init__(self, scatter: CellOperator, flux: np.ndarray) -> None:
        moment_count, tile_count, _, _ = flux.shape
        self.sources = allocate_aligned(
            2, moment_count, tile_count, GROUP_BLOCK_SIZE, LANES
        )  # axis 0 alternates between even and odd runs
        self._scatter, self._flux = scatter, flux
        self._thread_count = choose_thread_count(
            scatter.operation_count * min(1, _ACTIVE_THREAD_FACTOR / scatter.run_count)
        )
        self._chunk_count = (
            1 if self._thread_count == 1 else min(tile_count, _CHUNKS_PER_THREAD * self._thread_count)
        )

    def iterate_runs(self, first: int, isotropic_source: np.ndarray, end: int | None = None) -> Iterator[int]:
        """Yield each run once its source is complete; the caller then solves its groups.

        The source includes every transfer except those within the run.

        Parameters
        ----------
        first : int
            Index of the first run.
        isotropic_source : numpy.ndarray
            Source of the trailing tiles in neutrons/(cm^3 s), shape [tile, group, lane].
        end : int or None
            Index one past the last run; by default the number of runs.

        Returns
        -------
        Iterator[int]
            Run indices, ascending.
        """
        tasks_per_run = STAGE_COUNT * self._chunk_count
        queue = np.full(_RELEASED + 1, first * tasks_per_run)
        queue[_RELEASED] += self._chunk_count
        arguments = (self._scatter.plan, self._flux, isotropic_source, self.sources, queue, self._chunk_count)
        end = self._scatter.run_count if end is None else end
        task_count = end * tasks_per_run
        workers: list[Future] = []
        try:
            for run in range(first, end):
                release_count = tasks_per_run
                while not _run_tasks(*arguments, release_count, (run + 1) * tasks_per_run):
                    # A worker's task is long, or the worker was preempted: block until it completes.
                    cancel_or_wait(workers)
                    release_count = 0
                workers = [worker for worker in workers if not worker.done()]
                while len(workers) < self._thread_count - 1:
                    workers.append(run_in_background(_run_tasks, *arguments, 0, task_count))
                yield run
        finally:
            cancel_or_wait(workers)


@kernel
def _run_tasks(
    plan: Plan,
    flux: np.ndarray,
    isotropic_source: np.ndarray,
    sources: np.ndarray,
    queue: np.ndarray,
    chunk_count: int,
    release_count: int,
    required_count: int,
) -> bool:
    """Add `release_count` tasks to `queue`, and run tasks until `required_count` are complete.

    Return False after `_MAX_SPIN_COUNT` consecutive polls without a task.
    """
    atomic_add(queue, _RELEASED, release_count)
    tile_count, spin_count = flux.shape[1], 0
    while spin_count < _MAX_SPIN_COUNT:
        done_count, task = atomic_load(queue, _DONE), atomic_load(queue, _STARTED)
        if done_count >= required_count:
            return True
        spin_count += 1
        stage, chunk = divmod(task, chunk_count)
        if (
            stage * chunk_count <= done_count
            and task < atomic_load(queue, _RELEASED)
            and compare_and_increment(queue, _STARTED, task)
        ):
            run, first_tile, end_tile = (
                stage // STAGE_COUNT,
                tile_count * chunk // chunk_count,
                tile_count * (chunk + 1) // chunk_count,
            )
            out = sources[run % 2]
            if stage % STAGE_COUNT == 0:
                _start_run(run, first_tile, end_tile, isotropic_source, out)
            add_stages(plan, stage, stage + 1, first_tile, end_tile, flux, out)
            atomic_add(queue, _DONE, 1)
            spin_count = 0
    return False


@kernel
def _start_run(
    run: int, first_tile: int, end_tile: int, isotropic_source: np.ndarray, out: np.ndarray
) -> None:
    moment_count, tile_count, _, _ = out.shape
    group_count = isotropic_source.shape[1]
    for moment in range(moment_count):
        for tile in range(first_tile, end_tile):
            line, source_tile = (
                (moment * tile_count + tile) * GROUP_BLOCK_SIZE,
                tile - (tile_count - len(isotropic_source)),
            )
            source_row_count = (
                min(GROUP_BLOCK_SIZE, group_count - run * GROUP_BLOCK_SIZE)
                if source_tile >= 0 and moment == 0
                else 0
            )
            for row in range(source_row_count):
                store(
                    out,
                    (line + row) * LANES,
                    load8(
                        isotropic_source, (source_tile * group_count + run * GROUP_BLOCK_SIZE + row) * LANES
                    ),
                )
            for row in range(source_row_count, GROUP_BLOCK_SIZE):
                store(out, (line + row) * LANES, splat8(0.0))
