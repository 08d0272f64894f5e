"""Mapping a function over the workers of a Dask cluster. Importing this module requires the cluster extra."""

import logging
import pickle
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from distributed import Client, KilledWorker, SchedulerPlugin, WorkerPlugin, get_worker
from distributed.comm import CommClosedError

from xsarchive.parallel.ordered_map import Mapper, map_in_order
from xsarchive_formats.errors import InputError, LimitError

_POLL_SECONDS = 1.0


class _FunctionPlugin(WorkerPlugin):
    """Holds the mapped function. Dask sends a plugin once to each worker, including late joiners."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._payload = pickle.dumps(function)
        self._function_by_thread: dict[int, Callable[[Any], Any]] = {}

    def call_function(self, item: Any) -> Any:
        thread_id = threading.get_ident()
        # A function may keep state, so threads do not share one.
        if thread_id not in self._function_by_thread:
            self._function_by_thread[thread_id] = pickle.loads(self._payload)
        return self._function_by_thread[thread_id](item)


class _CleanupPlugin(SchedulerPlugin):
    """Removes the worker plugin `name` when the client disconnects, as it also does if it is killed."""

    def __init__(self, name: str, client_id: str) -> None:
        self.name, self._client_id = name, client_id

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client_id:
            scheduler.loop.add_callback(self._remove_plugins, scheduler)

    async def _remove_plugins(self, scheduler: Any) -> None:
        scheduler.remove_plugin(self.name)
        with suppress(ValueError):  # the client disconnected before it registered the worker plugin
            await scheduler.unregister_worker_plugin(None, self.name)


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Mapper]:
    """Yield a `Mapper` that runs on the workers of the scheduler at `address`."""
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        yield partial(_map_on_cluster, client)


def _map_on_cluster(client: Client, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    name = f"xsarchive-{uuid.uuid4().hex}"

    def submit_item(item: Any) -> Any:
        # Pickled, or Dask would look inside the item for tasks of its own.
        return client.submit(_run_task, name, pickle.dumps(item), pure=False)

    try:
        _wait_for_worker(client)
        client.register_plugin(_CleanupPlugin(name, client.id))
        client.register_plugin(_FunctionPlugin(function), name=name)
        yield from map_in_order(
            submit_item, items, lambda: max(1, sum(client.nthreads().values())), partial(_get_result, client)
        )
    except ModuleNotFoundError as error:
        raise InputError(
            f"the cluster's workers cannot import {error.name}: install xsarchive on each"
        ) from error
    except KilledWorker as error:
        raise LimitError(
            "one task killed several workers in succession, perhaps for lack of memory"
        ) from error
    except (CancelledError, CommClosedError) as error:
        raise InputError("the connection to the Dask scheduler was lost") from error


def _wait_for_worker(client: Client) -> None:
    if not client.nthreads():
        logging.getLogger("xsarchive").warning("The scheduler has no workers; waiting for one.")
        client.wait_for_workers(1)


def _get_result(client: Client, future: Any) -> Any:
    while True:
        try:
            return future.result(_POLL_SECONDS)
        except TimeoutError:
            if future.status == "error":  # the task itself raised it
                raise
            _wait_for_worker(client)


def _run_task(name: str, item: bytes) -> Any:
    return get_worker().plugins[name].call_function(pickle.loads(item))
