"""The host's free memory, from files as Linux writes them."""

import pytest

from stillhouse.core.utils import host_memory
from stillhouse.parallel.groups import Group

GIB = 2**30
MACHINE = {"proc/meminfo": f"MemTotal: {200 * 2**20} kB\nMemFree: 1024 kB\nMemAvailable: {100 * 2**20} kB\n"}
SLURM_V2 = {
    "proc/self/cgroup": "0::/slurm/job_7/task_0\n",
    "sys/fs/cgroup/slurm/job_7/task_0/memory.max": "max\n",
    "sys/fs/cgroup/slurm/job_7/task_0/memory.current": f"{GIB}\n",
    "sys/fs/cgroup/slurm/job_7/memory.max": f"{64 * GIB}\n",
    "sys/fs/cgroup/slurm/job_7/memory.current": f"{30 * GIB}\n",
    "sys/fs/cgroup/slurm/job_7/memory.stat": f"anon {10 * GIB}\nactive_file {5 * GIB}\ninactive_file {15 * GIB}\n",
}
# The path is the host's, and the container has only its own cgroup, mounted as the root.
DOCKER_V1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{16 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{6 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {2 * GIB}\n",
}
NO_LIMIT_V1 = DOCKER_V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n"}


@pytest.mark.parametrize(("files", "gib"), [({}, 100), (SLURM_V2, 54), (DOCKER_V1, 12), (NO_LIMIT_V1, 100)])
def test_the_tightest_limit_counts_and_page_cache_is_free(tmp_path, monkeypatch, files, gib):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "SYSTEM_ROOT", tmp_path)
    assert host_memory.free_host_memory() == gib * GIB


def test_only_the_processes_of_one_host_share_its_memory(monkeypatch):
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: 60)
    monkeypatch.setattr(host_memory, "gather_objects", lambda own, ranks: [own, own, "another", "another"])
    assert host_memory.host_memory_share(Group(), other_processes=1) == 20
