"""Locks between processes: `flock` where the file system has it, and a marker file where it has not."""

import errno
import fcntl
import json
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

ENOTSUPP = 524  # the kernel's own number, which some network file systems pass on
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, ENOTSUPP)
HEARTBEAT_SECONDS = 2.0
STALE_SECONDS = 60.0  # a holder on another machine that is silent for this long has died
POLL_SECONDS = 0.05


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds the lock on the file `path` within the block. A holder that is killed does not keep it.

    If another holds it, this waits, or without `wait` raises `BlockingIOError`.
    """
    with path.open("a") as file:
        if _flock(file.fileno(), wait):
            yield
            return
    with _marked(path.with_name(f"{path.name}.held"), wait):
        yield


def _flock(descriptor: int, wait: bool) -> bool:
    """False if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        return False
    return True


class _Marker(NamedTuple):
    holder: str  # JSON, or empty until its holder has written it
    heartbeat: int  # the time of its last change, which is only ever compared with itself: clocks differ


@contextmanager
def _marked(path: Path, wait: bool) -> Iterator[None]:
    """Whoever creates the file `path` holds the lock, and keeps touching the file to show that it is alive."""
    holder = json.dumps([_process_table(), os.getpid(), _start_time(os.getpid()), uuid.uuid4().hex])
    while not _create(path, holder):
        _outwait_holder(path, wait)
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        _remove(path, holder)


def _create(path: Path, holder: str) -> bool:
    try:
        with path.open("x") as file:
            file.write(holder)
    except FileExistsError:
        return False
    return True


def _read(path: Path) -> _Marker | None:
    try:
        with path.open() as file:  # opening makes NFS ask the server, and not its cache
            return _Marker(file.read(), os.fstat(file.fileno()).st_mtime_ns)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return None


def _remove(path: Path, holder: str) -> None:
    marker = _read(path)
    if marker is not None and marker.holder == holder:
        path.unlink(missing_ok=True)


def _outwait_holder(path: Path, wait: bool) -> None:
    """Returns once the marker's holder has let go or is found dead."""
    last_seen = _read(path)
    last_change = time.monotonic()
    while (marker := _read(path)) is not None:
        is_alive = _is_alive(marker.holder)
        if marker != last_seen:
            is_alive = True
            last_seen = marker
            last_change = time.monotonic()
        if is_alive and not wait:
            raise BlockingIOError(errno.EWOULDBLOCK, "Another process holds the lock", str(path))
        if is_alive is False or (is_alive is None and time.monotonic() - last_change > STALE_SECONDS):
            # One at a time, or the slower of two would remove the marker that the faster has just made.
            with _marked(path.with_name(f"{path.name}.stale"), wait=True):
                _remove(path, marker.holder)
            return
        time.sleep(POLL_SECONDS)


def _is_alive(holder: str) -> bool | None:
    """None if this machine cannot tell."""
    try:
        table, pid, start_time, _ = json.loads(holder)
    except ValueError:
        return None
    if table is None or table != _process_table():
        return None
    return _start_time(pid) == start_time


def _process_table() -> str | None:
    """Equal for processes that see each other under the same ids: same boot, same container, same user."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with its id. None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()  # from field 3 of proc_pid_stat(5)
    except OSError:
        return None
    is_zombie = fields[0] == "Z"
    return None if is_zombie else fields[19]
