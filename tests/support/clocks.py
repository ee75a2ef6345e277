"""Time as tests control it. No outcome may depend on how fast the machine is."""

import itertools
import time
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import torch.distributed as dist

HUNG_SECONDS = 240  # a wait that lasts this long has hung. No passing test comes near it


def wait_for(condition):
    deadline = time.monotonic() + HUNG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def stepping_time(seconds):
    """Stands in for a module's `time`. Each reading is so much later than the last."""
    return SimpleNamespace(monotonic=itertools.count(seconds, seconds).__next__)


def expect_a_frozen_rank(mesh, frozen_rank):
    """Every rank calls this just before one freezes. From here on the others' timeouts run out at once.

    Until then each group has the mesh's timeout, which the test sets so long that no ordinary call reaches it.
    """
    store = dist.group.WORLD.get_group_store()
    if mesh.rank == frozen_rank:
        wait_for(lambda: store.add("impatient ranks", 0) == mesh.world.size - 1)
        return
    at_once = timedelta(seconds=0.1)
    for group in mesh.process_groups._local_groups.values():
        if group.handle is not None:
            assert group.handle._get_backend(mesh.device).options._timeout == timedelta(seconds=HUNG_SECONDS)
            group.handle.set_timeout(at_once)
    wait = dist.Work.wait
    dist.Work.wait = lambda work: wait(work, at_once)  # a send or a receive keeps the timeout that it connected with
    store.add("impatient ranks", 1)


class WatcherClock:
    """The clock by which one process judges another's heartbeat. It stands still until some process moves it.

    Two files grow a byte at a time: one with each tick, and one with each look that the watcher takes.
    """

    TICK_SECONDS = 2.0  # the most that a watcher counts between two looks
    process_time = staticmethod(time.process_time)  # the same module's heartbeats read these two
    thread_time = staticmethod(time.thread_time)

    def __init__(self, folder):
        self._ticks, self._looks = folder / "ticks", folder / "looks"
        self._ticks.touch()
        self._looks.touch()

    def monotonic(self):
        """The watcher gets this object as the `time` of `heartbeat`."""
        now = self._ticks.stat().st_size * self.TICK_SECONDS
        _grow(self._looks)
        return now

    def await_a_look(self):
        """One look may have read the clock already, and the next has been acted on only when a third begins."""
        looks = self._looks.stat().st_size
        wait_for(lambda: self._looks.stat().st_size >= looks + 3)

    def tick(self):
        _grow(self._ticks)

    def let_pass(self, seconds, heartbeats):
        """Each tick follows a new beat of some file in the folder `heartbeats`, and is seen by the watcher."""
        for _ in range(round(seconds / self.TICK_SECONDS)):
            before = _beats(heartbeats)
            wait_for(lambda before=before: _beats(heartbeats) - before)
            self.tick()
            self.await_a_look()


def _beats(folder):
    beats = set()
    for path in folder.glob("*.alive"):
        with suppress(FileNotFoundError):  # a learner that starts removes them
            beats.add(path.read_text())
    return beats


def _grow(path):
    with path.open("ab") as file:
        file.write(b".")
