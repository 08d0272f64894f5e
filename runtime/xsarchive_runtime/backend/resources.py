"""The limits that Linux control groups, version 1 or 2, and the environment impose on this process."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")


@cache
def get_memory_limit(process_directory: Path = _PROCESS_DIRECTORY) -> float:
    """Return the lowest memory limit of a process's cgroup and its ancestors.

    Parameters
    ----------
    process_directory : Path
        The process's directory in /proc.

    Returns
    -------
    float
        Bytes; infinite if there is no limit.
    """
    return _find_lowest_limit(process_directory, "memory", _read_memory_limit)


@cache
def get_cpu_quota(process_directory: Path = _PROCESS_DIRECTORY) -> float:
    """Return the lowest CPU quota of a process's cgroup and its ancestors.

    Parameters
    ----------
    process_directory : Path
        The process's directory in /proc.

    Returns
    -------
    float
        Cores, rounded up; infinite if there is no quota.
    """
    return _find_lowest_limit(process_directory, "cpu", _read_cpu_quota)


def get_openmp_thread_limit() -> int | None:
    """Return the outermost thread count in OMP_NUM_THREADS, or None unless it is a positive integer."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(text) or None) if text.isdecimal() else None


def _read_memory_limit(directory: Path, version: int) -> int:
    return int((directory / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text())


def _read_cpu_quota(directory: Path, version: int) -> int:
    names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    quota, period = (int(word) for name in names for word in (directory / name).read_text().split())
    return math.ceil(quota / period)


def _find_lowest_limit(process_directory: Path, controller: str, read: Callable[[Path, int], int]) -> float:
    limits = [math.inf]
    with suppress(OSError, ValueError):  # not Linux
        for directory, version in _iterate_cgroups(process_directory, controller):
            with suppress(OSError, ValueError):  # the file is absent or contains "max"
                limits.append(read(directory, version))
    return min(limit for limit in limits if limit > 0)


def _iterate_cgroups(process_directory: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """Yield the directory and the cgroup version of the process's cgroup and of each visible ancestor."""
    path_by_version = {}
    for line in (process_directory / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path_by_version[1 if controllers else 2] = PurePosixPath(path)
    for line in (process_directory / "mountinfo").read_text(errors="replace").splitlines():
        mount_fields, _, file_system_fields = (part.split(" ") for part in line.partition(" - "))
        root, mount_point = mount_fields[3:5]
        version = {"cgroup": 1, "cgroup2": 2}.get(file_system_fields[0], 0)
        if version in path_by_version and (version == 2 or controller in file_system_fields[-1].split(",")):
            # In a container, the mount's root is the container's cgroup instead of the top of the hierarchy.
            cgroup = path_by_version[version]
            relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
            yield from ((Path(mount_point, part), version) for part in (relative, *relative.parents))
