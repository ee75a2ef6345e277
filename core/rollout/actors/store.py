"""The trajectory store. A record is a file, and every change of its state is one rename or removal:

    put ──> ready/NAME ── claim ──> claimed/STEP-NAME ── acknowledge ──> removed
             │      ^                       │
             │      └─────── recover ───────┘
             └── set_aside ──> damaged/NAME

A claim is filed under the step that trains on it. So a checkpoint's step says exactly which records its
weights have consumed: those claims are acknowledged, and after a restart all later ones are requeued.
"""

import hashlib
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stillhouse.core.rollout.actors.records import BadRecord
from stillhouse.core.utils.files import flush_to_disk, writing

RECORD_NAME = re.compile(r"v(?P<version>\d+)-(?P<checksum>[0-9a-f]{32})\.safetensors")


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def version_of(name: str) -> int | None:
    """The model version in a record's file name, or None if the name is not a record's."""
    match = RECORD_NAME.search(name)
    return int(match["version"]) if match else None


def read_verified(path: Path) -> bytes:
    """A record's bytes, which must match the checksum in its name."""
    match = RECORD_NAME.search(path.name)
    if not match:
        raise BadRecord("its name is not vVERSION-CHECKSUM.safetensors")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadRecord(f"it cannot be read ({error.strerror})") from None
    if _checksum(content) != match["checksum"]:
        raise BadRecord("it does not match its checksum")
    return content


class _ClaimedRecord(NamedTuple):
    path: Path
    step: int
    name: str  # as it was in `ready`


@dataclass(frozen=True)
class TrajectoryStore:
    """The folders of records. Any number of processes may put records. Only the learner moves or removes them."""

    root: Path

    def create(self) -> None:
        with writing(self.root):
            for name in ("ready", "claimed", "damaged"):
                (self.root / name).mkdir(parents=True, exist_ok=True)

    def put(self, version: int, content: bytes) -> None:
        """Adds a record. It has a hidden name until all of it is on disk."""
        folder = self.root / "ready"
        partial = folder / f".{uuid.uuid4().hex}.partial"
        with writing(self.root):
            partial.write_bytes(content)
            flush_to_disk(partial)
            partial.rename(folder / f"v{version}-{_checksum(content)}.safetensors")

    def ready(self) -> list[Path]:
        """The unclaimed records, oldest first."""
        written_at = {}
        for path in (self.root / "ready").glob("[!.]*"):
            with suppress(FileNotFoundError):  # claimed meanwhile
                written_at[path] = path.stat().st_mtime_ns
        return sorted(written_at, key=lambda path: (written_at[path], path))

    def claim(self, path: Path, step: int) -> Path:
        """Files a ready record under the step that will train on it, and returns its new path."""
        return path.rename(self.root / "claimed" / f"{step}-{path.name}")

    def acknowledge(self, saved_step: int, oldest_usable: int = 0) -> None:
        """Removes the claims that the checkpoint of `saved_step` has consumed.

        Claims of versions before `oldest_usable` go too. They would be too stale to use again, and with rare saves
        they would fill the disk.
        """
        for claim in self._claims():
            version = version_of(claim.name) or 0
            if claim.step <= saved_step or version < oldest_usable:
                claim.path.unlink()

    def recover(self, saved_step: int) -> None:
        """Makes the records that were claimed after `saved_step` ready again, for a learner that resumes there."""
        self.acknowledge(saved_step)
        for claim in self._claims():
            claim.path.rename(self.root / "ready" / claim.name)

    def set_aside(self, path: Path) -> None:
        path.rename(self.root / "damaged" / path.name)

    def count_damaged(self) -> int:
        return len(list((self.root / "damaged").iterdir()))

    def _claims(self) -> list[_ClaimedRecord]:
        claims = []
        for path in (self.root / "claimed").glob("[0-9]*"):
            step, _, name = path.name.partition("-")
            claims.append(_ClaimedRecord(path, int(step), name))
        return claims
