"""The trajectory store. A record is a file, and every change of its state is one rename or removal.

A claim is filed under the step that trains on it. So a checkpoint's step says exactly which records its
weights have consumed: those claims are acknowledged, and after a restart all later ones are requeued.
"""

import hashlib
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stillhouse.core.files import flush_to_disk, writing
from stillhouse.core.rollout.records import BadRecord

NAME = re.compile(r"v(\d+)-([0-9a-f]{32})\.safetensors")


def version_of(name: str) -> int | None:
    return int(found[1]) if (found := NAME.search(name)) else None


def read_verified(path: Path) -> bytes:
    if not (found := NAME.search(path.name)):
        raise BadRecord("its name is not vVERSION-CHECKSUM.safetensors")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadRecord(f"it cannot be read ({error.strerror})") from None
    if hashlib.sha256(content).hexdigest()[:32] != found[2]:
        raise BadRecord("it does not match its checksum")
    return content


@dataclass(frozen=True)
class TrajectoryStore:
    """Any number of processes may put records. Only the learner moves or removes them."""

    root: Path

    def create(self) -> None:
        with writing(self.root):
            for name in ("ready", "claimed", "damaged"):
                (self.root / name).mkdir(parents=True, exist_ok=True)

    def put(self, version: int, content: bytes) -> None:
        partial = self.root / "ready" / f".{uuid.uuid4().hex}.partial"
        with writing(self.root):
            partial.write_bytes(content)
            flush_to_disk(partial)
            partial.rename(partial.with_name(f"v{version}-{hashlib.sha256(content).hexdigest()[:32]}.safetensors"))

    def ready(self) -> list[Path]:
        """Oldest first."""
        found = []
        for path in (self.root / "ready").glob("[!.]*"):
            with suppress(FileNotFoundError):  # claimed meanwhile
                found.append((path.stat().st_mtime_ns, path))
        return [path for _, path in sorted(found)]

    def claim(self, path: Path, step: int) -> Path:
        return path.rename(self.root / "claimed" / f"{step}-{path.name}")

    def _claims(self) -> list[tuple[int, str, Path]]:
        named = ((path.name.partition("-"), path) for path in (self.root / "claimed").glob("[0-9]*"))
        return [(int(step), name, path) for (step, _, name), path in named]

    def acknowledge(self, saved_step: int, oldest_usable: int = 0) -> None:
        """Also removes claims that would be too stale to use again, so that rare saves do not fill the disk."""
        for step, name, path in self._claims():
            if step <= saved_step or (version_of(name) or 0) < oldest_usable:
                path.unlink()

    def recover(self, saved_step: int) -> None:
        self.acknowledge(saved_step)
        for _, name, path in self._claims():
            path.rename(self.root / "ready" / name)

    def set_aside(self, path: Path) -> None:
        path.rename(self.root / "damaged" / path.name)

    def count_damaged(self) -> int:
        return len(list((self.root / "damaged").iterdir()))
