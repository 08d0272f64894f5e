"""Mapping a function over local worker processes."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any

import loky

from xsarchive.parallel.ordered_map import map_in_order
from xsarchive_formats.errors import LimitError
from xsarchive_runtime.backend.resources import get_cpu_quota, get_openmp_thread_limit

_THREAD_LIMIT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)
_function: Callable[[Any], Any]  # in a local worker, the function being mapped


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return int(min(loky.cpu_count(), get_cpu_quota()))


def map_locally(
    function: Callable[[Any], Any], items: Iterator[Any], jobs: int | None, cleanup: ExitStack
) -> Iterator[Any]:
    """Yield `function(item)` for each of `items`, in order, computed in local processes.

    Parameters
    ----------
    function : callable
        A picklable function of one item.
    items : iterator
        The arguments. A single item is computed in this process, as are all items in a daemonic
        process, such as a worker of `multiprocessing.Pool`, which cannot have children.
    jobs : int, optional
        Number of local worker processes. The default is one per core.
    cleanup : ExitStack
        Receives the callback that kills the workers.
    """
    core_count = count_cores()
    initial_items = list(islice(items, jobs or core_count))
    if len(initial_items) <= 1 or multiprocessing.current_process().daemon:
        yield from map(function, chain(initial_items, items))
        return
    # Only this process has the write end, so the workers read end-of-file when it exits, even by SIGKILL.
    parent_reader, _ = map(cleanup.enter_context, multiprocessing.Pipe(duplex=False))
    # Unlike multiprocessing, loky does not run the caller's script again in each worker.
    pool = loky.ProcessPoolExecutor(
        len(initial_items),
        initializer=_initialise_worker,
        initargs=(pickle.dumps(function), parent_reader),
        env=_build_thread_limits(max(1, core_count // len(initial_items))),
    )
    cleanup.callback(pool.shutdown, kill_workers=True)
    try:
        yield from map_in_order(
            lambda item: pool.submit(_run_task, item), chain(initial_items, items), lambda: len(initial_items)
        )
    except BrokenExecutor as error:
        raise LimitError("a worker process died, perhaps for lack of memory; try fewer jobs") from error
    pool.shutdown()


def _build_thread_limits(thread_count: int) -> dict[str, str]:
    """Return the thread-limit variables that the user has not set, at no more than OMP_NUM_THREADS."""
    limit = str(min(thread_count, get_openmp_thread_limit() or thread_count))
    return {name: limit for name in _THREAD_LIMIT_VARIABLES if not os.environ.get(name)}


def _initialise_worker(payload: bytes, parent_reader: Any) -> None:
    global _function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C for all workers
    threading.Thread(target=_exit_when_parent_exits, args=(parent_reader,), daemon=True).start()
    _function = pickle.loads(payload)


def _exit_when_parent_exits(parent_reader: Any) -> None:
    with suppress(EOFError, OSError):
        parent_reader.recv_bytes()
    os._exit(1)


def _run_task(item: Any) -> Any:
    return _function(item)
