"""Tells how much of the host's memory a process has taken, and may still take.

Taking too much raises no error: the kernel kills the process, or another one. So it has to be known beforehand.
"""

import os
import re
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group

SYSTEM_ROOT = Path("/")


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    page_cache: tuple[str, ...]  # keys of `memory.stat`. It counts as usage, but the kernel drops it before it kills


CGROUP_V2 = _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))
CGROUP_V1 = _CgroupFiles(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def _proc_bytes(file: str, key: str) -> int | None:
    """Returns a size from one of Linux's tables in /proc, or None on another system."""
    with suppress(OSError):
        if kib := re.search(rf"{key}:\s*(\d+)", (SYSTEM_ROOT / "proc" / file).read_text()):
            return int(kib[1]) * 1024
    return None


def peak_host_memory() -> int:
    """Returns the most bytes that this process has had resident."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    # Linux's own count comes first, since getrusage would include the peak of the process that started this one.
    return _proc_bytes("self/status", "VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yields the folders of this process's memory cgroup and of all above it, since any of them may have a limit."""
    with suppress(OSError):
        for line in (SYSTEM_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            files = CGROUP_V1 if controllers else CGROUP_V2
            own = PurePosixPath(path.lstrip("/"))
            for cgroup in (own, *own.parents):
                yield SYSTEM_ROOT / files.mount / cgroup, files


def free_host_memory() -> int:
    """Returns the bytes that are free on the machine, and under the limit of each enclosing container or Slurm job."""
    free = _proc_bytes("meminfo", "MemAvailable")
    if free is None:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # macOS tells only the total
    for folder, files in _cgroups():
        try:
            limit = int((folder / files.limit).read_text())
            usage = int((folder / files.usage).read_text())
        except (OSError, ValueError):  # a cgroup outside the container is hidden, and "max" is no limit
            continue
        with suppress(OSError, ValueError):  # a sandbox may keep no statistics
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            usage -= sum(int(statistics.get(key, 0)) for key in files.page_cache)
        free = min(free, max(0, limit - usage))
    return free


def host_memory_share(ranks: Group, other_processes: int = 0) -> float:
    """Returns this rank's equal part of the free memory, among the `ranks` on its host. All must call this together."""
    hostname = socket.gethostname()
    sharers = gather_objects(hostname, ranks).count(hostname) + other_processes
    return free_host_memory() / sharers
