"""The disk cache of compiled kernels.

Numba's own cache is keyed on the file of the calling kernel alone, and raises if a cache file is damaged or
cannot be written. Here each specialisation is one file, which starts with a checksum of its machine code and
of all that it was compiled from. A stale, damaged or missing file is therefore a cache miss.
"""

import hashlib
import inspect
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize

from xsarchive_formats.support.atomic_write import open_atomic_path

_logger = logging.getLogger("xsarchive")

_VERSIONS = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
# Compiler options and operator overloads affect kernels that do not refer to them by name.
_BACKEND_SOURCES = [Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "simd.py")]
_CHECKSUM_BYTES = 32


class KernelCache(caching.NullCache):
    """The cache of one kernel, in the directory that Numba selects. Its methods never raise.

    Parameters
    ----------
    function : Callable[..., Any]
        The kernel's Python function.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _serialiser(self) -> Any:
        return caching.CompileResultCacheImpl(self._function)  # raises if no cache directory is writable

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the compiled specialisation for the argument types `signature`, or None."""
        target_context.refresh()
        try:
            content = self._build_path(signature, target_context.codegen()).read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == self._compute_checksum(payload):
                return self._serialiser.rebuild(target_context, pickle.loads(payload))
        except Exception as error:
            _logger.debug("kernel %s is not cached: %s", self._function.__name__, error)
        _log_compilation_once()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store the specialisation `compiled` for the argument types `signature`, if possible."""
        try:
            if self._serialiser.check_cachable(compiled):
                payload = serialize.dumps(self._serialiser.reduce(compiled))
                with open_atomic_path(self._build_path(signature, compiled.codegen)) as temporary_path:
                    temporary_path.write_bytes(self._compute_checksum(payload) + payload)
        except Exception as error:
            _logger.info("cannot cache kernel %s: %s", self._function.__name__, error)

    def _build_path(self, signature: Any, code_generator: Any) -> Path:
        closure = _describe_value(_get_closure_values(self._function), set())
        variant = (_VERSIONS, code_generator.magic_tuple(), _describe_type(signature), list(closure))
        digest = hashlib.sha256(repr(variant).encode()).hexdigest()[:24]
        module_name = self._function.__module__.rpartition(".")[2]
        directory = self._serialiser.locator.get_cache_path()
        return Path(directory, f"{module_name}.{self._function.__name__}-{digest}.nbc")

    def _compute_checksum(self, payload: bytes) -> bytes:
        sources = repr(list(_describe_value(self._function, set()))).encode()
        return hashlib.sha256(b"".join([*_BACKEND_SOURCES, sources, payload])).digest()


@cache
def _log_compilation_once() -> None:
    _logger.warning("compiling kernels for this machine; later runs reuse them")


def _describe_type(numba_type: Any) -> list[Any]:
    """Describe a type or a tuple of types, with the field names that a named tuple's `str` omits."""
    members = numba_type if isinstance(numba_type, tuple) else getattr(numba_type, "types", ())
    return [str(numba_type), getattr(numba_type, "fields", None), *map(_describe_type, members)]


def _describe_value(value: Any, visited: set[Any], names: tuple[str, ...] = ()) -> Iterator[object]:
    """Yield the code and the constants that are reachable from `value`, as they were imported.

    Parameters
    ----------
    value : Any
        A function, or an object that a function refers to.
    visited : set
        The functions and modules that are already described.
    names : tuple of str
        The names that the referring function uses, which select the attributes of a module.
    """
    function = getattr(value, "py_func", None) or getattr(value, "_defn", value)  # a kernel or an intrinsic
    children: list[Any] = []
    if isinstance(function, FunctionType) and function.__module__.startswith("xsarchive"):
        yield function.__module__, function.__qualname__
        if function not in visited:
            is_stub = function is value and bool(visited)
            visited.add(function)
            if is_stub:  # its implementation may be a Numba overload, elsewhere in its module
                yield _hash_source_file(inspect.getfile(function))
            names = tuple(_iterate_names(function.__code__))
            children = [function.__code__, function.__defaults__, _get_closure_values(function)]
            children += [function.__globals__[name] for name in names if name in function.__globals__]
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames, value.co_freevars
        children = list(value.co_consts)
    elif isinstance(value, ModuleType) and value.__name__.startswith("xsarchive"):
        if (value, names) not in visited:
            visited.add((value, names))
            children = [vars(value)[name] for name in names if name in vars(value)]
    elif isinstance(value, tuple):
        yield len(value), getattr(value, "_fields", None)
        children = list(value)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif hasattr(value, "__name__"):
        yield getattr(value, "__module__", None), value.__name__, getattr(value, "_fields", None)
        yield getattr(value, "__members__", None) if isinstance(value, type) else None  # of an enumeration
    else:
        yield value
    for child in children:
        yield from _describe_value(child, visited, names)


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _get_closure_values(function: Any) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


@cache
def _hash_source_file(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()
