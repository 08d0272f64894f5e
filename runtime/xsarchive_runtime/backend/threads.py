"""Thread-parallel execution of kernels.

Kernels release the GIL, so Python threads suffice. Unlike OpenMP threads they do not spin when idle, so
they neither compete with NumPy's threads nor prevent a program from forking.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

import numba

from xsarchive_runtime.backend.resources import get_cpu_quota, get_openmp_thread_limit

STREAM_OPERATIONS = 16  # cost of loading and storing one value in memory, in multiply-adds
_MIN_THREAD_OPERATIONS = 1 << 21  # multiply-adds per thread that outweigh its wake-up latency


def choose_thread_count(operation_count: float) -> int:
    """Choose the number of threads for a computation.

    Parameters
    ----------
    operation_count : float
        Total cost, in multiply-adds.

    Returns
    -------
    int
        At least 1, and at most NUMBA_NUM_THREADS, OMP_NUM_THREADS and the CPU quota.
    """
    core_count = int(min(numba.config.NUMBA_NUM_THREADS, get_cpu_quota()))
    useful_count = int(operation_count // _MIN_THREAD_OPERATIONS)
    return max(1, min(core_count, get_openmp_thread_limit() or core_count, useful_count))


def run_in_parallel(function: Callable[[int], object], thread_count: int) -> None:
    """Call a function concurrently with each thread index, and wait for all calls.

    Parameters
    ----------
    function : Callable[[int], object]
        Takes an index from 0 to `thread_count` - 1. Index 0 runs on the calling thread.
    thread_count : int
        Number of calls.
    """
    futures = [run_in_background(function, thread_index) for thread_index in range(1, thread_count)]
    try:
        function(0)
        for thread_index, future in enumerate(futures, 1):
            # A call that has not started yet is cancelled and run on this thread.
            function(thread_index) if future.cancel() else future.result()
    except BaseException:
        cancel_or_wait(futures)
        raise


def run_in_chunks(
    function: Callable[[slice], object], item_count: int, operation_count: float, chunks_per_thread: int = 1
) -> None:
    """Call a function concurrently on slices that partition ``range(item_count)``.

    Parameters
    ----------
    function : Callable[[slice], object]
        Takes one slice.
    item_count : int
        Number of items.
    operation_count : float
        Total cost, in multiply-adds.
    chunks_per_thread : int
        Slices per thread. Several balance the load if the cost per item varies.
    """
    thread_count = choose_thread_count(operation_count)
    chunk_count = 1 if thread_count == 1 else thread_count * chunks_per_thread

    def run_thread_chunks(thread_index: int) -> None:
        for chunk in range(thread_index, chunk_count, thread_count):
            function(slice(item_count * chunk // chunk_count, item_count * (chunk + 1) // chunk_count))

    run_in_parallel(run_thread_chunks, thread_count)


def run_in_background(function: Callable[..., object], *arguments: object) -> Future:
    """Submit a call to the thread pool.

    Parameters
    ----------
    function : Callable[..., object]
        The function to call.
    *arguments : object
        Its positional arguments.

    Returns
    -------
    Future
        The pending call.
    """
    return _get_thread_pool(os.getpid()).submit(function, *arguments)


def cancel_or_wait(futures: Iterable[Future]) -> None:
    """Cancel the calls that have not started, and wait for the others.

    Parameters
    ----------
    futures : Iterable[Future]
        Calls from `run_in_background`.
    """
    wait([future for future in futures if not future.cancel()])


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of this process; threads do not survive a fork."""
    return ThreadPoolExecutor(max(1, numba.config.NUMBA_NUM_THREADS - 1), "xsarchive")
