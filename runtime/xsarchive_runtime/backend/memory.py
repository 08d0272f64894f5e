"""Memory limit checks and aligned allocation."""

import os
import sys

import numpy as np

from xsarchive_formats.errors import LimitError
from xsarchive_runtime.backend.resources import get_memory_limit


def check_memory(description: str, required_bytes: float) -> None:
    """Check an allocation against the physical, address-space and cgroup memory limits.

    Parameters
    ----------
    description : str
        Names the allocation in the error message.
    required_bytes : float
        Estimated size, in bytes.

    Raises
    ------
    LimitError
        If `required_bytes` exceeds the smallest limit.
    """
    available = _get_available_bytes()
    if required_bytes > available:
        raise LimitError(
            f"{description} needs about {required_bytes / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is available: use fewer cells, angles or Legendre moments"
        )


def _get_available_bytes() -> float:
    if sys.platform == "win32":
        return float("inf")
    import resource

    limits = [
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        resource.getrlimit(resource.RLIMIT_AS)[0],
        get_memory_limit(),
    ]
    return min(limit for limit in limits if limit > 0)


_CACHE_LINE_BYTES = 64


def allocate_aligned(*shape: int) -> np.ndarray:
    """Allocate float64 zeros aligned to a 64-byte cache line.

    Parameters
    ----------
    *shape : int
        Length of each axis.

    Returns
    -------
    numpy.ndarray
        A C-contiguous array.
    """
    return allocate_bytes(8 * int(np.prod(shape))).view(np.float64).reshape(shape)


def allocate_bytes(byte_count: int) -> np.ndarray:
    """Allocate `byte_count` uint8 zeros aligned to a 64-byte cache line."""
    padded = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -padded.ctypes.data % _CACHE_LINE_BYTES
    return padded[offset : offset + byte_count]
