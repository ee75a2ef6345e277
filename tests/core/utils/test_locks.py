"""Locks, on file systems with `flock` and without."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stillhouse.core.utils import locks
from stillhouse.core.utils.files import claim_file
from stillhouse.core.utils.locks import locked
from stillhouse.parallel.mesh import Group
from tests.support.runs import refusal


def refuse_flock(monkeypatch, number=errno.ENOLCK):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "POLL_SECONDS", 0.001)


@pytest.mark.parametrize("number", [None, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_one_holds_the_lock_at_a_time(tmp_path, monkeypatch, number):
    if number is not None:
        refuse_flock(monkeypatch, number)
    counter = tmp_path / "counter"
    counter.write_text("0")

    def count(_):
        with locked(tmp_path / "lock"):
            value = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(value + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(20)))
    assert counter.read_text() == "20"
    with claim_file(tmp_path / "lock", Group(), tmp_path, "run.dir"):
        assert "Another run" in refusal(claim_file(tmp_path / "lock", Group(), tmp_path, "run.dir").__enter__)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["counter", "lock"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_holder_on_this_machine_is_not_waited_for(tmp_path, monkeypatch):
    refuse_flock(monkeypatch)
    monkeypatch.setattr(locks, "STALE_SECONDS", float("inf"))
    program = f"""
import os, pathlib, runpy
with runpy.run_path({locks.__file__!r})["_marked"](pathlib.Path("lock.held"), True):
    os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path)
    assert (tmp_path / "lock.held").exists()
    with locked(tmp_path / "lock", wait=False):
        assert json.loads((tmp_path / "lock.held").read_text())[1] == os.getpid()


def test_a_holder_on_another_machine_is_known_by_its_heartbeat(tmp_path, monkeypatch):
    refuse_flock(monkeypatch)
    monkeypatch.setattr(locks, "_process_table", lambda: None)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.01)
    with locked(tmp_path / "lock"):
        marker = (tmp_path / "lock.held").read_text()
        with pytest.raises(BlockingIOError), locked(tmp_path / "lock", wait=False):
            pass
    (tmp_path / "lock.held").write_text(marker)
    monkeypatch.setattr(locks, "STALE_SECONDS", 0.05)
    with locked(tmp_path / "lock", wait=False):
        assert (tmp_path / "lock.held").read_text() != marker


def test_a_run_needs_no_flock(bench, monkeypatch):
    refuse_flock(monkeypatch)
    assert (bench.train({"data.store_dir": bench.folder / "store"}) / "final").is_dir()
