"""The kernel cache is never stale and never fatal."""

import errno
import importlib
import pkgutil
import sys
from pathlib import Path

import numba
import pytest

import xsarchive_runtime
from xsarchive_runtime.backend import kernel_cache

pytestmark = pytest.mark.slow

SOURCES = {
    "xsarchive_probe_constants": "OFFSET = 100.0\n",
    "xsarchive_probe_callee": """
from typing import NamedTuple
from xsarchive_runtime.backend.jit import kernel
FACTOR = 2.0
class Pair(NamedTuple):
    first: float
    second: float
@kernel
def scale_value(value):
    return FACTOR * value + 1.0
""",
    "xsarchive_probe_caller": """
import xsarchive_probe_constants as constants
from xsarchive_probe_callee import scale_value
from xsarchive_runtime.backend.jit import kernel
@kernel
def compute_value(pair):
    return scale_value(pair.first) + constants.OFFSET
""",
}


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Return a function that imports the modules anew, and returns the kernel's value and cache hit count."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def import_and_run(old="", new=""):
        for name, source in SOURCES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
        importlib.invalidate_caches()
        _, callee, caller = map(importlib.import_module, SOURCES)
        value = caller.compute_value(callee.Pair(3.0, 5.0))
        for name in SOURCES:
            del sys.modules[name]
        return value, caller.compute_value.stats.cache_hits.total()

    return import_and_run


def test_a_change_to_anything_that_a_kernel_uses_recompiles_it(run_kernel):
    assert run_kernel() == (107, 0)
    assert run_kernel("FACTOR = 2.0", "# a comment\nFACTOR = 2.0") == (107, 1)
    for old, new, expected in [
        ("+ 1.0", "- 1.0", 105),
        ("FACTOR = 2.0", "FACTOR = 4.0", 113),
        ("100.0", "200.0", 207),
        ("first: float\n    second", "second: float\n    first", 111),
    ]:
        assert run_kernel(old, new) == (expected, 0)
        assert run_kernel()[0] == 107


def test_a_change_to_the_vector_overloads_recompiles_every_kernel(run_kernel, monkeypatch):
    run_kernel()
    monkeypatch.setattr(kernel_cache, "_BACKEND_SOURCES", [b"edited"])
    assert run_kernel() == (107, 0)


@pytest.mark.parametrize("byte_count", [0, 1000])
def test_a_truncated_cache_file_is_replaced(run_kernel, tmp_path, byte_count):
    run_kernel()
    for path in (tmp_path / "__pycache__").iterdir():
        path.write_bytes(path.read_bytes()[:byte_count])
    assert [run_kernel(), run_kernel()] == [(107, 0), (107, 1)]


def test_a_full_disk_only_disables_the_cache(run_kernel, tmp_path, monkeypatch):
    def fail_to_write(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail_to_write)
    assert run_kernel() == (107, 0) and not list((tmp_path / "__pycache__").iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME applies to Linux")
@pytest.mark.parametrize(("user_directory", "hit_count"), [("cache", 1), ("__pycache__", 0)])
def test_a_read_only_installation_uses_the_user_cache_or_none(
    run_kernel, tmp_path, monkeypatch, user_directory, hit_count
):
    (tmp_path / "__pycache__").touch()  # unlike permissions, a file also stops the superuser
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / user_directory))
    assert [run_kernel(), run_kernel()] == [(107, 0), (107, hit_count)]


def test_no_kernel_has_a_key_that_depends_on_a_memory_address():
    modules = pkgutil.walk_packages(xsarchive_runtime.__path__, "xsarchive_runtime.")
    values = [value for module in modules for value in vars(importlib.import_module(module.name)).values()]
    kernels = {value for value in values if isinstance(value, numba.core.dispatcher.Dispatcher)}
    assert len(kernels) > 20
    for kernel in kernels:
        assert isinstance(kernel._cache, kernel_cache.KernelCache), kernel
        assert " at 0x" not in repr(list(kernel_cache._describe_value(kernel.py_func, set()))), kernel


def test_the_host_can_compile_a_function_that_has_no_module():
    namespace = {}
    exec("def add_one(value): return value + 1", namespace)
    importlib.import_module("xsarchive_runtime.materials.material")
    assert namespace["add_one"].__module__ is None and numba.njit(namespace["add_one"])(1) == 2
