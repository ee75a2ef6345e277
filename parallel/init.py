"""How the ranks find each other, wait for each other's work, and part. A process may do so any number of times.

A collective's timeout cannot tell a slow rank from a lost one: to those who wait, a rank that downloads for an hour
looks like one that has frozen. So while the ranks do work of unequal length, a thread on each sends heartbeats, and the
timeout applies to those.
"""

import atexit
import ipaddress
import logging
import os
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from functools import cache
from typing import ClassVar

import torch
import torch.distributed as dist

from stillhouse.parallel.groups import BACKENDS, Group, ProcessGroups

HEARTBEAT_SECONDS = 2.0
POLL_SECONDS = 0.02
EXIT_PAUSE_SECONDS = 0.25


class _Status(IntEnum):
    DONE = 0
    WORKING = 1
    FAILED = 2


class HeartbeatBarrier:
    """A barrier that waits for as long as the late ranks are alive. Its heartbeats start when it is made.

    Args:
        group: A gloo group. Each of its ranks makes one barrier and calls `wait`.
    """

    _depths: ClassVar[Counter[Group]] = Counter()  # barriers may nest, and each depth has its own message tag

    def __init__(self, group: Group) -> None:
        self._group = group
        self._depths[group] += 1
        self._tag = self._depths[group]
        self._status = _Status.WORKING
        self._arrived = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._beat_until_done, name="heartbeat", daemon=True)
        self._thread.start()

    @property
    def has_arrived(self) -> bool:
        """Whether this rank has called `wait`."""
        return self._arrived.is_set()

    @property
    def is_beating(self) -> bool:
        """Whether all ranks are alive, and some still work."""
        return self._thread.is_alive()

    def wait(self, failed: bool = False) -> None:
        """Waits for the other ranks' work, however long it takes. Once any rank has `failed`, none waits any more."""
        if self.has_arrived:
            return
        self._status = _Status.FAILED if failed else _Status.DONE
        self._arrived.set()
        self._depths[self._group] -= 1
        if not self._depths[self._group]:
            del self._depths[self._group]  # the key would keep the group's sockets open
        self._thread.join()
        if self._error is not None and not failed:
            raise self._error

    def _exchange(self, status: _Status) -> list[int]:
        """Returns every rank's status, by way of the first. Tagged messages leave the collectives to the work."""
        group = self._group
        statuses = torch.zeros(group.size, dtype=torch.uint8)
        statuses[group.index] = status
        if group.index == 0:
            for index in range(1, group.size):
                dist.recv(statuses[index : index + 1], group.ranks[index], group.handle, self._tag)
            for rank in group.ranks[1:]:
                dist.send(statuses, rank, group.handle, self._tag)
        else:
            dist.send(statuses[group.index : group.index + 1], group.ranks[0], group.handle, self._tag)
            dist.recv(statuses, group.ranks[0], group.handle, self._tag)
        return statuses.tolist()

    def _beat_until_done(self) -> None:
        timeout = self._group.timeout.total_seconds()
        waiting_since = None
        warnings = 0
        while True:
            self._arrived.wait(min(timeout / 4, HEARTBEAT_SECONDS))
            try:
                statuses = self._exchange(self._status)
            except Exception as error:  # a rank has died or frozen
                self._error = error
                return
            working = [self._group.ranks[index] for index, status in enumerate(statuses) if status == _Status.WORKING]
            if not working or _Status.FAILED in statuses:
                return
            if _Status.DONE in statuses:
                waiting_since = waiting_since or time.monotonic()
                seconds = time.monotonic() - waiting_since
                if seconds > timeout * (warnings + 1):  # work that hangs still has a heartbeat, so someone must be told
                    warnings += 1
                    message = "The others have waited %.0f s for the ranks %s, which are alive and still at work"
                    logging.getLogger("stillhouse").warning(message, seconds, working)


@contextmanager
def without_timeout(group: Group) -> Iterator[None]:
    """Lets some ranks of a gloo group take far longer over the block than others. All leave the block together."""
    if group.handle is None:
        yield
        return
    barrier = HeartbeatBarrier(group)
    try:
        yield
    except BaseException:
        barrier.wait(failed=True)
        raise
    barrier.wait()


class Rendezvous:
    """The ranks of one mesh, from before it opens. Until `end_preparations`, each may take as long as it needs.

    Args:
        timeout: How long a rank may be silent before the others give up on it.
    """

    def __init__(self, timeout: timedelta) -> None:
        self.groups = ProcessGroups()
        self.host = self.groups.on_host("host", timeout)
        self.preparations = HeartbeatBarrier(self.host)

    def end_preparations(self) -> None:
        self.preparations.wait()
        dist.barrier(self.host.handle)  # if a rank has failed and gone, this says so at once

    def share_jobs(self, jobs: Mapping[str, Callable[[], str]]) -> dict[str, str]:
        """Returns the result of each job. Jobs of the same key are done once, by the rank that comes to them first.

        This is no collective: any ranks may call it, at any time, with any jobs.
        """
        assert self.host.handle is not None
        store = self.host.handle.get_group_store()
        results = {}
        for key, job in jobs.items():
            if store.add(f"taken/{key}", 1) == 1:
                try:
                    results[key] = job()
                finally:
                    store.set(f"result/{key}", results.get(key, ""))
        for key, job in jobs.items():
            if key not in results:
                # If the job failed or its rank was lost, this rank meets the error for itself.
                results[key] = self._await_result(store, f"result/{key}") or job()
        return results

    def _await_result(self, store: dist.Store, key: str) -> str | None:
        deadline = time.monotonic() + self.host.timeout.total_seconds()
        while not store.check([key]):
            if time.monotonic() > deadline and not self.preparations.is_beating:
                return None
            time.sleep(POLL_SECONDS)
        return store.get(key).decode()


class HostnameError(dist.DistNetworkError):
    """The other nodes could not reach this one's gloo."""


def _addresses(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        return [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def check_hostname() -> None:
    """Refuses a node that the others could not reach.

    Unless it is given an interface, gloo listens where the hostname points, and else on the loopback interface.
    """
    world_size = os.environ.get("WORLD_SIZE")
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE", world_size) == world_size
    if is_one_node or os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    master = _addresses(os.environ.get("MASTER_ADDR", "localhost"))
    if master and all(address.is_loopback for address in master):  # several launchers on one machine
        return
    hostname = socket.gethostname()
    if all(address.is_loopback for address in _addresses(hostname)):
        interfaces = ", ".join(name for _, name in socket.if_nameindex())
        raise HostnameError(
            f"This node's hostname, {hostname}, resolves to no address that the other nodes can reach. "
            f"Set GLOO_SOCKET_IFNAME to the network interface that joins them. This node has: {interfaces}"
        )


class _DefaultGroup:
    """torch's default process group, for as long as a mesh needs one that the caller has not made."""

    def __init__(self) -> None:
        self._handle: dist.ProcessGroup | None = None
        self._store: dist.Store | None = None  # it stays, since without torchrun the first rank is its server

    def create(self, device: torch.device, timeout: timedelta) -> None:
        if self._store is None:
            self._store, self._rank, self._world_size = next(dist.rendezvous("env://", timeout=timeout))
        self._store.set_timeout(timeout)
        # The store outlives a default group, and torch numbers the next one's groups from 0 again. Under the same keys,
        # a rank would read the addresses of sockets that its peers have closed.
        generation = self._store.add(f"stillhouse/generations/{self._rank}", 1)
        store = dist.PrefixStore(f"stillhouse/{generation}", self._store)
        self._excepthook = sys.excepthook  # torch wraps it each time, to put the rank before a traceback's lines
        backend = BACKENDS[device.type]
        dist.init_process_group(backend, store=store, rank=self._rank, world_size=self._world_size, timeout=timeout)
        self._handle = dist.group.WORLD

    def destroy(self) -> None:
        """Destroys the default group, unless it is the caller's."""
        if self._handle is not None and self._handle is dist.group.WORLD:
            dist.destroy_process_group()
            sys.excepthook = self._excepthook
        self._handle = None


_default_group = _DefaultGroup()
_open: list[Rendezvous] = []  # the oldest first
_abandoned: list[ProcessGroups] = []  # those of blocks that ended in an error


def _destroy_abandoned() -> None:
    """Destroys the groups that errors left behind. That is safe just after all ranks have met."""
    while _abandoned:
        _abandoned.pop().destroy()


@cache  # once for a process, however many meshes it opens
def _register_exit_pause() -> None:
    """Lets gloo's threads free the tensors of their last collectives before the interpreter shuts down.

    They need the GIL for that, and one that asks for it during the shutdown aborts the process. torch joins them only
    when the last reference to their group goes, and a script may still hold its mesh.
    """
    atexit.register(time.sleep, EXIT_PAUSE_SECONDS)


def current_rendezvous() -> Rendezvous | None:
    return _open[-1] if _open else None


@contextmanager
def rendezvous(device: torch.device, timeout: timedelta) -> Iterator[Rendezvous]:
    """Joins the ranks that `torchrun` started, or those of the caller's process group. All ranks must call it.

    Inside a block whose ranks are still preparing, it yields that block's rendezvous. Any other block has process
    groups of its own, so blocks may follow each other, nest or overlap.
    """
    if _open and not _open[-1].preparations.has_arrived:
        yield _open[-1]
        return
    check_hostname()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        _default_group.create(device, timeout)
    _register_exit_pause()
    ranks = Rendezvous(timeout)
    _destroy_abandoned()
    _open.append(ranks)
    try:
        yield ranks
    except BaseException:
        # Tearing down now would wait for peers, which may be gone or inside another collective.
        _abandoned.append(ranks.groups)
        ranks.preparations.wait(failed=True)
        raise
    finally:
        _open.remove(ranks)
    ranks.end_preparations()
    _destroy_abandoned()
    ranks.groups.destroy()
    if not _open:
        _default_group.destroy()
