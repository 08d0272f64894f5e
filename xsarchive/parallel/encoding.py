"""Encoding the entries of a library on local cores or on a Dask cluster.

Entries are read in the calling process, so workers need neither the library's files nor a shared file system.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import zstandard
from threadpoolctl import threadpool_limits

from xsarchive.parallel import open_workers
from xsarchive.parallel.local import count_cores
from xsarchive_formats.container.sections import PackedSection
from xsarchive_formats.data.library import Entry

EntryPacker = Callable[[Entry], PackedSection]
EntryMapper = Callable[[EntryPacker, Iterable[Entry]], Iterator[PackedSection]]

# Work is counted in dense matrix elements. Less than the minimum takes about as long as starting the workers.
_MIN_PARALLEL_WORK = 4_000_000
_WORK_PER_ENTRY = 20_000
_MEMORY_BUDGET = 8 << 30  # bytes, for all workers when their number is not given
_PEAK_BYTES_PER_ELEMENT = 48


@contextmanager
def open_entry_mapper(group_count: int, jobs: int | None, scheduler: str | None) -> Iterator[EntryMapper]:
    """Yield the `mapper` of `write_archive`. Its results do not depend on the number of workers.

    Parameters
    ----------
    group_count : int
    jobs : int, optional
        Number of local processes. By default there is one for each core, fewer for very large entries, and
        none for a small library.
    scheduler : str, optional
        Address of a Dask scheduler whose workers replace the local processes.
    """

    def map_entries(pack: EntryPacker, entries: Iterable[Entry]) -> Iterator[PackedSection]:
        entries = list(entries)
        job_count = jobs if jobs is not None or scheduler else _choose_job_count(entries, group_count)
        if job_count == 1 and scheduler is None:
            yield from map(pack, entries)
            return
        mapper = cleanup.enter_context(open_workers(job_count, scheduler))
        yield from mapper(partial(_pack_serialised_entry, pack), map(_serialise_entry, entries))

    # The rounding of BLAS results, and thus the encoder's choices, can depend on the thread count.
    with threadpool_limits(1), ExitStack() as cleanup:
        yield map_entries


def _choose_job_count(entries: list[Entry], group_count: int) -> int:
    sizes = [info.state_count * (info.order + 1 + info.fissile) * group_count**2 for info, _ in entries]
    if sum(sizes) + _WORK_PER_ENTRY * len(sizes) < _MIN_PARALLEL_WORK:
        return 1
    return max(1, min(count_cores(), len(sizes), _MEMORY_BUDGET // (_PEAK_BYTES_PER_ELEMENT * max(sizes))))


def _serialise_entry(entry: Entry) -> bytes:
    """Read all states of `entry`. Dense matrices are mostly zeros, so compression keeps the queue small."""
    states = [entry.read(state) for state in range(entry.info.state_count)]
    return zstandard.compress(pickle.dumps((entry.info, states), pickle.HIGHEST_PROTOCOL), 1)


def _pack_serialised_entry(pack: EntryPacker, payload: bytes) -> PackedSection:
    info, states = pickle.loads(zstandard.decompress(payload))
    with threadpool_limits(1):
        return pack(Entry(info, states.__getitem__))
