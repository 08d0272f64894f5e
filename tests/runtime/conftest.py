import pytest

from xsarchive_runtime.backend import threads


@pytest.fixture
def force_thread_count(monkeypatch):
    """Return a function that sets the thread count and makes even the smallest computation use it."""

    def set_thread_count(thread_count):
        monkeypatch.setattr(threads, "_MIN_THREAD_OPERATIONS", 1)
        monkeypatch.setattr(threads.numba.config, "NUMBA_NUM_THREADS", thread_count)
        monkeypatch.setattr(threads, "get_cpu_quota", lambda: thread_count)
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
        threads._get_thread_pool.cache_clear()

    yield set_thread_count
    threads._get_thread_pool.cache_clear()
