"""Mapping over futures with ordered results and a bounded queue."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import methodcaller
from typing import Any

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
_TASKS_PER_WORKER = 3  # pending tasks per worker: prevents idle workers and bounds memory


def map_in_order(
    submit: Callable[[Any], Any],
    items: Iterable[Any],
    get_worker_count: Callable[[], int],
    get_result: Callable[[Any], Any] = methodcaller("result"),
) -> Iterator[Any]:
    """Yield the results of the futures `submit(item)` in the order of `items`.

    Parameters
    ----------
    submit : callable
        Returns the future of one item.
    items : iterable
        Consumed lazily, at most `_TASKS_PER_WORKER` per worker ahead of the results.
    get_worker_count : callable
        Returns the current number of workers.
    get_result : callable
        Waits for one future, and returns its result.
    """
    remaining = iter(items)
    futures: deque[Any] = deque()
    while True:
        futures.extend(
            map(submit, islice(remaining, max(0, _TASKS_PER_WORKER * get_worker_count() - len(futures))))
        )
        if not futures:
            return
        yield get_result(futures.popleft())
