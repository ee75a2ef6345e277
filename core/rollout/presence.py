"""Signs of life between processes that share only a folder. Each side goes by its own clock."""

import json
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

BEAT_SECONDS = 1.0
SILENT_SECONDS = 10.0  # after which a process is no longer waited for


class Heartbeat:
    """Rewrites a small file from a thread, so that long work does not look like death."""

    def __init__(self, path: Path) -> None:
        self.path, self._said = path, dict[str, Any]()
        self._stop, self._lock, self._beats = threading.Event(), threading.Lock(), count()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Heartbeat":
        self.say()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self.path.unlink(missing_ok=True)

    def say(self, **facts: Any) -> None:
        with self._lock, suppress(OSError):  # a full disk is reported by the writes that matter
            self._said = self._said | facts
            partial = self.path.with_name(f".{self.path.name}.partial")
            partial.write_text(json.dumps(self._said | {"beat": next(self._beats)}))
            partial.replace(self.path)

    def _run(self) -> None:
        while not self._stop.wait(BEAT_SECONDS):
            self.say()


class Watch:
    def __init__(self, folder: Path) -> None:
        self.folder, self.last_sign = folder, time.monotonic()
        self._seen: dict[Path, tuple[dict[str, Any], float]] = {}

    def alive(self) -> list[dict[str, Any]]:
        """What each process says that has not fallen silent."""
        now, seen = time.monotonic(), {}
        for path in self.folder.glob("*.alive"):
            with suppress(OSError, ValueError, TypeError):
                said = dict(json.loads(path.read_text()))
                seen[path] = self._seen[path] if path in self._seen and self._seen[path][0] == said else (said, now)
                self.last_sign = max(self.last_sign, seen[path][1])
        self._seen = seen
        return [said for said, when in seen.values() if now - when < SILENT_SECONDS]

    def silence(self) -> float:
        return time.monotonic() - self.last_sign
