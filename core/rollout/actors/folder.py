"""The folder that a learner and its actors share, and the store of rollout records in it.

A record is a file, and every change of its state is one rename or removal:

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

from stillhouse.core.rollout.actors.prompts import PromptQueue
from stillhouse.core.rollout.actors.records import BadRecord
from stillhouse.core.rollout.actors.versions import ModelVersion, VersionRegistry
from stillhouse.core.utils.files import flush_to_disk, writing

RECORD_NAME = re.compile(r"v(?P<version>\d+)-(?P<checksum>[0-9a-f]{32})\.safetensors")

POLL_SECONDS = 0.02
OWN_ACTOR_PREFIX = "stillhouse-"  # how the names of `stillhouse actor`s begin
LEARNER_HEARTBEAT = "run"


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def version_of(name: str) -> int | None:
    """Returns the model version in a record's file name, or None if the name is not a record's."""
    match = RECORD_NAME.search(name)
    return int(match["version"]) if match else None


def read_verified(path: Path) -> bytes:
    """Returns a record's bytes, which must match the checksum in its name."""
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


@dataclass(frozen=True)
class TrajectoryStore:
    """Holds the records. Any number of processes may put records, and only the learner moves or removes them."""

    root: Path

    def put(self, version: int, content: bytes) -> None:
        """Adds a record. It has a hidden name until all of it is on disk."""
        folder = self.root / "ready"
        partial = folder / f".{uuid.uuid4().hex}.partial"
        with writing(self.root):
            partial.write_bytes(content)
            flush_to_disk(partial)
            partial.rename(folder / f"v{version}-{_checksum(content)}.safetensors")

    def ready(self) -> list[Path]:
        """Returns the unclaimed records, oldest first."""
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
        for path in list((self.root / "claimed").glob("[0-9]*")):
            step, _, name = path.name.partition("-")
            if int(step) <= saved_step or (version_of(name) or 0) < oldest_usable:
                path.unlink()

    def recover(self, saved_step: int) -> None:
        """Makes the records that were claimed after `saved_step` ready again, for a learner that resumes there."""
        self.acknowledge(saved_step)
        for path in list((self.root / "claimed").glob("[0-9]*")):
            _, _, name = path.name.partition("-")
            path.rename(self.root / "ready" / name)

    def set_aside(self, path: Path) -> None:
        path.rename(self.root / "damaged" / path.name)

    def count_damaged(self) -> int:
        return len(list((self.root / "damaged").iterdir()))


def new_actor_name() -> str:
    return OWN_ACTOR_PREFIX + uuid.uuid4().hex[:12]


class RolloutDir:
    """Names the parts of `run.dir/rollouts`, and keeps the marks by which each side says that it is done."""

    def __init__(self, run_dir: str | Path) -> None:
        self.root = Path(run_dir).expanduser() / "rollouts"
        self.store = TrajectoryStore(self.root)
        self.registry = VersionRegistry(self.root)
        self.actors = self.root / "actors"  # their heartbeats, and the marks that they leave when they are done
        self.finished = self.root / "finished"  # the mark that the learner leaves when it is done

    def queue(self, version: ModelVersion) -> PromptQueue:
        return PromptQueue(self.root / "prompts" / f"since-v{version.since}")

    def finished_at(self) -> int | None:
        """Returns the modification time of the `finished` mark, which serves only to tell one mark from the next."""
        try:
            return self.finished.stat().st_mtime_ns
        except OSError:
            return None

    def create(self) -> None:
        with writing(self.root):
            for name in ("ready", "claimed", "damaged", "actors"):
                (self.root / name).mkdir(parents=True, exist_ok=True)

    def count_done(self) -> int:
        """Returns how many of another engine's actors are done.

        A mark holds only for the learner that first counts it, since the next may resume from before those records.
        """
        # Stillhouse's own actors stay while a prompt may be lost, so the marks that earlier releases left do not count.
        marks = [mark for mark in self.actors.glob("*.done") if not mark.name.startswith(OWN_ACTOR_PREFIX)]
        for mark in marks:
            with suppress(FileExistsError):
                mark.with_suffix(".counted").touch(exist_ok=False)
        return len(marks)

    def forget_done(self, counted_only: bool = False) -> None:
        for mark in self.actors.glob("*.done"):
            if not counted_only or mark.with_suffix(".counted").exists():
                mark.unlink(missing_ok=True)
        for receipt in self.actors.glob("*.counted"):
            receipt.unlink()

    def forget_heartbeats(self) -> None:
        """Removes the actors' heartbeats, so that killed actors hold no prompts. Living ones beat again at once."""
        for heartbeat in self.actors.glob("*.alive"):
            heartbeat.unlink(missing_ok=True)

    def reopen(self) -> None:
        """Removes the `finished` mark of a run that resumes, and the `done` marks that answered it."""
        if self.finished.exists():
            with writing(self.root):
                self.forget_done()
                self.finished.unlink()

    def finish(self, saved_step: int) -> None:
        """Tells the actors to stop. A run that never had any has no folder, and gets none."""
        if self.root.exists():
            with writing(self.root):
                self.store.acknowledge(saved_step)
                self.finished.touch()
