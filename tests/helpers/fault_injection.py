"""Running a command in a child process with an injected fault."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

from xsarchive.cli import main

SIGNALS = {"kill": signal.SIGKILL, "ctrl-c": signal.SIGINT, "terminate": signal.SIGTERM}

# Each process is forked from a server that has already imported the slow modules.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "h5py",
        "sklearn.ensemble",
        "xsarchive.plots",
        "xsarchive.studies.sweep",
        "xsarchive_training.neural.keras_backend",
        "zarr",
    ]
)


def run_with_fault(fault, arguments, output, log_path):
    """Run a command with a fault, and return its exit status and standard error.

    `fault` is "full disk" or a key of `SIGNALS`. A signal is sent just before a path is renamed to `output`.
    """
    process = _CONTEXT.Process(
        target=_run_in_child, args=(fault, arguments, Path(output).resolve(), Path.cwd(), log_path)
    )
    process.start()
    process.join()
    return process.exitcode, Path(log_path).read_text()


def _run_in_child(fault, arguments, output, working_directory, log_path):
    signals = [SIGNALS.get(fault)]

    def signal_on_rename(event, event_arguments):
        if event == "os.rename" and signals and Path(event_arguments[1]).resolve() == output:
            os.kill(os.getpid(), signals.pop())

    os.chdir(working_directory)
    sys.argv, sys.stderr = ["xsarchive", *arguments], Path(log_path).open("w", buffering=1)  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    if fault == "full disk":  # a file size limit makes writes fail partway, as on a full disk
        sys.dont_write_bytecode = True  # Python would cache truncated bytecode for the whole installation
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
    else:
        sys.addaudithook(signal_on_rename)
    main()
