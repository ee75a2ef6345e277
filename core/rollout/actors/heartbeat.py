"""Heartbeats between processes that share only a folder.

A process is alive while its file keeps changing, and at work while the `progress` in that file does. The watcher times
the changes on its own clock, so the clocks of the machines need not agree.
"""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from stillhouse.core.utils.files import partial_path

BEAT_SECONDS = 1.0
BEATS_PER_TIMEOUT = 4  # at least
SILENT_SECONDS = 10.0  # a process whose file has not changed for this long is no longer waited for
BUSY_SHARE = 0.01  # of one core. A process that downloads or reads files uses more, and a blocked one uses less
# One call of a user's function may be slow, and from outside that looks like one that hangs. So it gets far more time.
STUCK_TIMEOUTS = 10
MIN_STUCK_SECONDS = 30.0
LONGEST_GAP_SECONDS = 2.0  # the most that a watcher counts between two polls

WAITING = "waiting"  # what a process is doing when it has no work


def stuck_seconds(timeout_seconds: float) -> float:
    """Returns how long a process that is alive may go without progress."""
    return max(STUCK_TIMEOUTS * timeout_seconds, MIN_STUCK_SECONDS)


def _cpu_seconds_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


class Heartbeat:
    """Shows that this process is alive, in a small JSON file that exists inside the `with` block.

    A thread rewrites the file, so that long work does not look like death. Nothing is written outside the block, so
    ranks that never enter it can make the same calls. The file appears once its folder exists.
    """

    def __init__(self, path: Path, timeout_seconds: float) -> None:
        self.path = path
        self._beat_seconds = min(BEAT_SECONDS, timeout_seconds / BEATS_PER_TIMEOUT)
        self._status: dict[str, Any] = {}
        self._activity = WAITING
        self._progress = 0
        self._cpu_use_is_progress = False
        self._beat_numbers = count()  # makes every write differ from the last
        self._is_open = False
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> "Heartbeat":
        self._is_open = True
        self.beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(SILENT_SECONDS)
        self._is_open = False
        with suppress(OSError):
            self.path.unlink()

    def report(self, activity: str, cpu_use_is_progress: bool = False) -> None:
        """Records progress, which the next beat carries. `cpu_use_is_progress` is for work that cannot report any."""
        if activity != WAITING:
            self._progress += 1
        self._activity = activity
        self._cpu_use_is_progress = cpu_use_is_progress

    def beat(self, **facts: Any) -> None:
        """Writes the file now. This beat and all later ones carry `facts`."""
        if not self._is_open:
            return
        with self._lock, suppress(OSError):  # a full disk is reported by the writes that matter
            self._status |= facts
            self._status |= {"doing": self._activity, "progress": self._progress, "beat": next(self._beat_numbers)}
            partial = partial_path(self.path)
            partial.write_text(json.dumps(self._status))
            partial.replace(self.path)

    def _keep_beating(self) -> None:
        cpu_before = _cpu_seconds_of_other_threads()
        while not self._stop.wait(self._beat_seconds):
            cpu_now = _cpu_seconds_of_other_threads()
            if self._cpu_use_is_progress and cpu_now - cpu_before > BUSY_SHARE * self._beat_seconds:
                self._progress += 1
            cpu_before = cpu_now
            self.beat()


@dataclass
class HeartbeatStatus:
    """Holds what a watcher knows of one process."""

    facts: dict[str, Any]  # the content of its file
    has_changed: bool = False  # until it has, the file may be what a killed process left
    silent_seconds: float = 0.0
    stalled_seconds: float = 0.0  # since its last progress

    @property
    def activity(self) -> str:
        return str(self.facts.get("doing", "working"))


class HeartbeatWatcher:
    """Follows the heartbeats, `NAME.alive`, in a folder.

    It counts only the time that it spends polling. So a watcher that was busy, or was suspended with the rest of its
    job, does not take the others for dead.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._silent_seconds = 0.0  # since any process gave a sign of life
        self.stalled_seconds = 0.0  # since any made progress
        self._processes: dict[str, HeartbeatStatus] = {}
        self._polled_at = time.monotonic()

    def poll(self) -> dict[str, HeartbeatStatus]:
        """Reads the heartbeats, and returns the processes that have not fallen silent, by name."""
        self._advance_clock()
        present = {path.stem: path for path in self.folder.glob("*.alive")}
        self._processes = {name: process for name, process in self._processes.items() if name in present}
        for name, path in present.items():
            try:
                status = dict(json.loads(path.read_text()))
            except (OSError, ValueError, TypeError):  # replaced or removed meanwhile, or not a heartbeat
                continue
            self._update(name, status)
        return self._alive()

    def is_silent_for(self, timeout_seconds: float) -> bool:
        """Returns whether no process has shown life for so long.

        An existing heartbeat gets at least `SILENT_SECONDS`, since no thread beats while a call holds the GIL.
        """
        return self._silent_seconds > timeout_seconds and not self._alive()

    def note_life(self) -> None:
        """Records a sign of life other than a heartbeat."""
        self._silent_seconds = 0.0

    def note_progress(self) -> None:
        self._silent_seconds = 0.0
        self.stalled_seconds = 0.0

    def _alive(self) -> dict[str, HeartbeatStatus]:
        return {name: seen for name, seen in self._processes.items() if seen.silent_seconds < SILENT_SECONDS}

    def _advance_clock(self) -> None:
        now = time.monotonic()
        elapsed = min(now - self._polled_at, LONGEST_GAP_SECONDS)
        self._polled_at = now
        self._silent_seconds += elapsed
        self.stalled_seconds += elapsed
        for process in self._processes.values():
            process.silent_seconds += elapsed
            process.stalled_seconds += elapsed

    def _update(self, name: str, status: dict[str, Any]) -> None:
        process = self._processes.get(name)
        if process is None:
            self._processes[name] = HeartbeatStatus(status)
            self.note_progress()
            return
        if status == process.facts:
            return
        # A process that reports no progress is taken at its word: each of its beats counts.
        if "progress" not in status or status["progress"] != process.facts.get("progress"):
            process.stalled_seconds = 0.0
            self.note_progress()
        process.facts = status
        process.has_changed = True
        process.silent_seconds = 0.0
        self.note_life()
