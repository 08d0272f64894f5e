"""Memory limits and CPU quotas, read from model /proc and cgroup directories."""

import math

import pytest

from xsarchive_formats.errors import LimitError
from xsarchive_runtime.backend import memory, resources, threads

VERSION_2_MOUNT = "30 20 0:26 {root} {mount} rw shared:4 - cgroup2 cgroup2 rw\n"
VERSION_1_MOUNTS = (
    "31 20 0:27 {root} {mount}/memory rw - cgroup cgroup rw,memory\n"
    "32 20 0:28 {root} {mount}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 20 0:29 {root} {mount}/unified rw - cgroup2 cgroup2 rw\n"
)
HIERARCHIES = {
    "version 2 under Slurm": (
        "0::/slurm/job/step\n",
        VERSION_2_MOUNT,
        "/",
        {
            "slurm/memory.max": "9000",
            "slurm/job/memory.max": "4000",
            "slurm/job/cpu.max": "250000 100000",
            "slurm/job/step/memory.max": "max",
            "slurm/job/step/cpu.max": "max 100000",
            "slurm/other/memory.max": "10",
        },
    ),
    "version 1 in a container": (
        "4:memory:/docker/id/job\n2:cpu,cpuacct:/docker/id\n1:cpuset:/other\n0::/\n",
        VERSION_1_MOUNTS,
        "/docker/id",
        {
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/job/memory.limit_in_bytes": "4000",
            "cpu/cpu.cfs_quota_us": "300000",
            "cpu/cpu.cfs_period_us": "100000",
        },
    ),
}


@pytest.mark.parametrize("name", HIERARCHIES)
def test_the_lowest_limit_of_the_cgroup_and_its_ancestors_applies(tmp_path, name):
    membership, mounts, root, files = HIERARCHIES[name]
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, mount=tmp_path / "mount"))
    for relative_path, text in files.items():
        path = tmp_path / "mount" / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert (resources.get_memory_limit(tmp_path), resources.get_cpu_quota(tmp_path)) == (4000, 3)


def test_there_is_no_limit_without_cgroups(tmp_path):
    assert resources.get_memory_limit(tmp_path) == resources.get_cpu_quota(tmp_path) == math.inf


def test_the_limits_apply_to_allocations_and_threads(monkeypatch, force_thread_count):
    force_thread_count(8)
    monkeypatch.setattr(threads, "get_cpu_quota", lambda: 3)
    assert threads.choose_thread_count(1e12) == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "2,1")
    assert threads.choose_thread_count(1e12) == 2
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 4000)
    with pytest.raises(LimitError, match="memory"):
        memory.check_memory("the flux", 4001)
