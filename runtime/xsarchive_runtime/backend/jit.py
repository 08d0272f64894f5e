"""Kernel compilation: cached on disk, without the GIL, and logged on first use."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import event

from xsarchive_runtime.backend.kernel_cache import KernelCache

# Excludes "nnan" and "ninf", so that a diverging iteration is detected.
FASTMATH = ("contract", "reassoc", "arcp", "nsz")


def kernel(function: Callable[..., Any]) -> Any:
    """Decorate a function so that Numba compiles it on first use.

    Parameters
    ----------
    function : Callable[..., Any]
        Takes plain arrays and scalars. Indices are not checked.

    Returns
    -------
    Any
        The Numba dispatcher.
    """
    compiled = numba.njit(nogil=True, fastmath=set(FASTMATH), error_model="numpy")(function)
    compiled._cache = KernelCache(function)
    return compiled


class _CompileTimer(event.TimingListener):
    @property
    def seconds(self) -> float:
        return self.duration if self.done else 0.0


def measure_compile_time() -> Any:
    """Return a context manager whose `seconds` is the time spent compiling or loading kernels."""
    return event.install_listener("numba:compiler_lock", _CompileTimer())
