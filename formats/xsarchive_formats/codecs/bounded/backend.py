"""The sequential steps of decoding, which a caller that has a compiler may replace.

Every backend gives the same integers. The default uses NumPy alone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.bounded.prediction import Stencil
from xsarchive_formats.codecs.bounded.stream import StreamReader
from xsarchive_formats.codecs.bounded.table_prediction import ChannelState, reconstruct_channel


class DecoderBackend(NamedTuple):
    """Implementations of entropy decoding, and of the prediction of matrix levels and table levels."""

    reader_type: type[StreamReader]
    stencil_type: type[Stencil]
    reconstruct_channel: Callable[[np.ndarray, np.ndarray, ChannelState, np.ndarray], ChannelState]


NUMPY_BACKEND = DecoderBackend(StreamReader, Stencil, reconstruct_channel)
_backend = ContextVar("decoder_backend", default=NUMPY_BACKEND)


def get_backend() -> DecoderBackend:
    """Return the backend of the current context."""
    return _backend.get()


@contextmanager
def use_backend(backend: DecoderBackend) -> Iterator[None]:
    """Decode with `backend` in the current thread, for the duration of the `with` block."""
    token = _backend.set(backend)
    try:
        yield
    finally:
        _backend.reset(token)
