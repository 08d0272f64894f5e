"""Mapping a function over cases, on local cores or on a Dask cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from xsarchive.parallel.local import map_locally
from xsarchive.parallel.ordered_map import Mapper
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.dependencies import import_optional


@contextmanager
def open_workers(jobs: int | None = None, scheduler: str | None = None) -> Iterator[Mapper]:
    """Start or connect to workers, and yield a function that maps over them.

    Parameters
    ----------
    jobs : int, optional
        Number of local worker processes. The default is one per core.
    scheduler : str, optional
        Address of a Dask scheduler whose workers replace the local processes.

    Returns
    -------
    context manager of Mapper
        `mapper(function, items)` yields results lazily and in order, as `map` does. `function` is pickled and
        sent to each worker once: bind large data into it, and keep `items` small.
    """
    check_worker_options(jobs, scheduler)
    with ExitStack() as cleanup:
        if scheduler is None:
            yield lambda function, items: map_locally(function, iter(items), jobs, cleanup)
        else:
            import_optional("distributed", "cluster")
            from xsarchive.parallel.dask import connect_to_scheduler

            yield cleanup.enter_context(connect_to_scheduler(scheduler))


def check_worker_options(jobs: int | None, scheduler: str | None) -> None:
    """Raise InputError unless `jobs` and `scheduler` are valid arguments of `open_workers`."""
    if jobs is not None and scheduler is not None:
        raise InputError("give jobs or a scheduler, not both: a cluster has its own number of workers")
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be 1 or more, not {jobs}")
