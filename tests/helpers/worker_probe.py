"""Functions to run in workers and child processes, in a module that they can import."""

import logging
import os
import uuid

from xsarchive.parallel import open_workers
from xsarchive_formats.errors import AccuracyError
from xsarchive_formats.support.atomic_write import open_atomic_path


class WorkerProbe:
    """Reports its process ID, its thread count and an ID that is unique to each unpickled instance."""

    def __reduce__(self):
        return WorkerProbe, ()

    def __init__(self):
        self.instance_id = uuid.uuid4()

    def __call__(self, item):
        return item, os.getpid(), self.instance_id, int(os.environ["OMP_NUM_THREADS"])


def map_with_two_jobs(items):
    with open_workers(2) as mapper:
        return list(mapper(abs, items))


def run_child_task(output, action, progress):
    logging.getLogger("xsarchive").info("started")
    print("text on standard output", flush=True)
    with open_atomic_path(output) as temporary_path:
        temporary_path.write_text("text")
        progress("writing", 0, 1)
    if action == "raise":
        raise AccuracyError("the error is too large")
    return os._exit(1) if action == "exit" else os.getpid()
