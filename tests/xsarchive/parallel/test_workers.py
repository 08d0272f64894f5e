"""Local processes, and a real Dask scheduler with two worker processes on loopback."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from distributed import LocalCluster

import xsarchive
from helpers.commands import read_directory_contents, run_expecting_error
from helpers.worker_probe import WorkerProbe, map_with_two_jobs
from xsarchive.parallel import open_workers

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path_factory.mktemp("dask"),
    ) as local_cluster:
        processes = [psutil.Process(), *psutil.Process().children()]
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        yield local_cluster


def run_study(output, **options):
    vary = {"fuel.width": "1:3:8", "fuel.water": "0:1:8"}
    results = xsarchive.sweep("library.npz", "slab.toml", output, vary, **options)
    return [results[name] for name in ("k", "region_flux", "iterations", "status")]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", "cluster"])
def test_results_come_in_order_and_each_worker_gets_the_function_once(backend, cluster, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with open_workers(*((2, None) if backend == "local" else (None, cluster.scheduler_address))) as mapper:
        items, processes, function_copies, threads = zip(*mapper(WorkerProbe(), range(40)), strict=True)
    assert items == tuple(range(40)) and os.getpid() not in processes
    assert len(set(function_copies)) == len(set(processes))
    assert 2 * max(threads) <= max(2, os.cpu_count())


@pytest.mark.slow
def test_a_cluster_collects_the_same_dataset(cluster, working_directory):
    xsarchive.collect("library.npz", "slab.toml", "local.zarr", variations=4, jobs=1)
    xsarchive.collect(
        "library.npz", "slab.toml", "cluster.zarr", variations=4, scheduler=cluster.scheduler_address
    )
    assert read_directory_contents(working_directory / "local.zarr") == read_directory_contents(
        working_directory / "cluster.zarr"
    )


@pytest.mark.slow
def test_sweeps_agree_to_the_bit_wherever_they_run_even_if_a_worker_is_killed(cluster):
    worker_pids = [nanny.pid for nanny in cluster.workers.values()]

    def kill_one_worker(stage, done, total):
        if done >= total / 4 and len(worker_pids) == 2:
            os.kill(worker_pids.pop(), signal.SIGKILL)

    expected = run_study("serial.zarr", jobs=1)
    assert (expected[-1] == "ok").all()
    np.testing.assert_equal(run_study("local.zarr", jobs=2), expected)
    np.testing.assert_equal(run_study("cluster.zarr", scheduler=cluster.scheduler_address), expected)
    np.testing.assert_equal(
        run_study("killed.zarr", scheduler=cluster.scheduler_address, progress=kill_one_worker), expected
    )
    assert len(worker_pids) == 1


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def start_client(arguments):
    """Start a process that prints the process ID of one of its workers, and then waits."""
    program = (
        "import operator, os, sys; from xsarchive.parallel import open_workers\n"
        f"with open_workers({arguments}) as mapper:\n"
        "    results = mapper(operator.call, [os.getpid] * 2)\n"
        "    print(next(results), flush=True); sys.stdin.read()"
    )
    return subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@pytest.mark.slow
def test_a_killed_client_leaves_nothing_on_the_cluster(cluster):
    def list_plugins():
        names = [*cluster.scheduler.plugins, *cluster.scheduler.worker_plugins]
        return [name for name in names if name.startswith("xsarchive")]

    with start_client(f"scheduler={cluster.scheduler_address!r}") as client:
        client.stdout.readline()
        assert list_plugins()
        client.kill()
    wait_until(lambda: not list_plugins())


@pytest.mark.slow
def test_the_loss_of_the_last_worker_is_reported_and_a_new_one_continues(cluster, caplog, monkeypatch):
    def start_worker(record):
        cluster.scale(1)
        return True

    monkeypatch.setattr(logging.getLogger("xsarchive"), "filters", [start_worker])
    cluster.wait_for_workers(2)
    with open_workers(scheduler=cluster.scheduler_address) as mapper:
        results = mapper(abs, range(20))
        assert next(results) == 0
        cluster.scale(0)
        wait_until(lambda: not cluster.workers)
        assert list(results) == list(range(1, 20))
    assert "The scheduler has no workers; waiting for one." in caplog.messages
    cluster.scale(2)
    cluster.wait_for_workers(2)


@pytest.mark.slow
def test_local_workers_exit_when_their_parent_is_killed():
    with start_client("jobs=2") as client:
        worker = psutil.Process(int(client.stdout.readline()))
        client.kill()

    def has_exited():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_exited)


@pytest.mark.slow
def test_workers_keep_the_thread_variables_that_the_user_set(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setattr("loky.cpu_count", lambda: 16)
    with open_workers(2) as mapper:
        names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"]
        assert list(mapper(os.getenv, names)) == ["1", "7", "1"]


@pytest.mark.slow
def test_a_worker_of_a_multiprocessing_pool_computes_the_items_itself():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(map_with_two_jobs, [[-1, -2, -3]]) == [1, 2, 3]


def test_a_local_worker_that_dies_is_reported():
    with pytest.raises(xsarchive.LimitError, match="worker process died"), open_workers(2) as mapper:
        list(mapper(os._exit, [1, 1]))


@pytest.mark.slow
def test_a_malformed_address_is_rejected_before_anything_is_written(working_directory):
    initial_contents = read_directory_contents(working_directory)
    arguments = (
        "sweep",
        "library.npz",
        "slab.toml",
        "--vary",
        "fuel.width=1,2",
        "-o",
        "out.zarr",
        "--scheduler",
    )
    assert "cannot reach a Dask scheduler" in run_expecting_error(*arguments, "nonsense://")
    assert "not both" in run_expecting_error(*arguments, "nonsense://", "--jobs", 2)
    assert read_directory_contents(working_directory) == initial_contents
