"""Running a function in a child process, so that its effects on process-wide state stay there.

The child reads the call from its standard input, and writes pickled messages to its standard output. Unlike
`multiprocessing`, this neither runs the caller's script again nor fails in a daemonic process.
"""

import _thread
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from logging.handlers import QueueHandler
from types import SimpleNamespace
from typing import Any

from xsarchive_formats.errors import LimitError, XsArchiveError
from xsarchive_formats.support.atomic_write import adopt_locks, list_held_locks
from xsarchive_formats.support.formatting import Progress

_logger = logging.getLogger("xsarchive")
_is_isolation_enabled = ContextVar("is_isolation_enabled", default=True)
_CHILD_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve_call; _serve_call()"


@contextmanager
def disable_isolation() -> Iterator[None]:
    """Make `call_isolated` use this process. For the command line, which has no host program to protect."""
    token = _is_isolation_enabled.set(False)
    try:
        yield
    finally:
        _is_isolation_enabled.reset(token)


def call_isolated(function: Callable[..., Any], progress: Progress | None) -> Any:
    """Return `function(progress=progress)`, computed in a child process.

    The child's exception, progress and `xsarchive` log records are passed to this process. If this process
    is interrupted or killed, the child is interrupted. It may write the outputs that this thread has locked.

    Parameters
    ----------
    function : callable
        Picklable, as is its return value.
    progress : callable, optional
        Called in this process as `progress(stage, done, total)`.
    """
    if not _is_isolation_enabled.get():
        return function(progress=progress)
    request = pickle.dumps((function, _logger.getEffectiveLevel(), list_held_locks()))
    command = [sys.executable, "-c", _CHILD_PROGRAM, *map(str, sys.path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(request)
            child.stdin.flush()
            while True:
                try:
                    kind, value = pickle.load(child.stdout)
                except (EOFError, pickle.UnpicklingError):
                    raise LimitError(
                        f"the child process died with status {child.wait()}, perhaps for lack of memory"
                    ) from None
                if kind == "result":
                    return value
                if kind == "error":
                    raise value
                if kind == "log":
                    _logger.handle(value)
                else:
                    (progress or (lambda stage, done, total: None))(*value)
                    child.stdin.write(b"\0")
                    child.stdin.flush()
        finally:
            child.communicate()  # closes its standard input, and waits until it has released its outputs


def _serve_call() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    message_descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # printed text must not enter the messages
    messages, acknowledgements = os.fdopen(message_descriptor, "wb"), threading.Semaphore(0)

    def send_message(kind: str, value: Any) -> None:
        messages.write(pickle.dumps((kind, value)))
        messages.flush()

    def send_progress(*arguments: Any) -> None:
        send_message("progress", arguments)
        acknowledgements.acquire()  # a callback that raises stops the function at this point

    def read_acknowledgements() -> None:
        while os.read(sys.stdin.fileno(), 1):
            acknowledgements.release()
        _thread.interrupt_main(signal.SIGTERM)
        acknowledgements.release()

    with suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            function, log_level, locked_outputs = pickle.load(sys.stdin.buffer)
            adopt_locks(locked_outputs)
            threading.Thread(target=read_acknowledgements, daemon=True).start()
            queue: Any = SimpleNamespace(put_nowait=lambda record: send_message("log", record))
            _logger.addHandler(QueueHandler(queue))
            _logger.setLevel(log_level)
            _logger.propagate = False
            send_message("result", function(progress=send_progress))
        except Exception as error:
            if not isinstance(error, XsArchiveError):
                error.add_note(f"In the child process:\n{traceback.format_exc()}")
            send_message("error", error)
        os._exit(0)  # the function has cleaned up, and TensorFlow's shutdown is slow
