"""The folder that a learner and its actors share, and the marks by which they tell each other that they are done."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stillhouse.core.rollout.actors.prompt_board import PromptBoard
from stillhouse.core.rollout.actors.registry import Registry, Version
from stillhouse.core.rollout.actors.store import TrajectoryStore
from stillhouse.core.utils.files import writing

POLL_SECONDS = 0.02
OWN_ACTORS = "stillhouse-"  # how the names of `stillhouse actor`s begin
# The learner's two heartbeats. The second beats only while the newest version is that of a stage that takes records.
RUN_HEARTBEAT = "run"
LEARNER_HEARTBEAT = "learner"


def new_actor_name() -> str:
    return OWN_ACTORS + uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Exchange:
    root: Path

    @staticmethod
    def in_run(run_dir: str | Path) -> "Exchange":
        return Exchange(Path(run_dir).expanduser() / "rollouts")

    @property
    def store(self) -> TrajectoryStore:
        return TrajectoryStore(self.root)

    @property
    def registry(self) -> Registry:
        return Registry(self.root)

    def board(self, version: Version) -> PromptBoard:
        return PromptBoard(self.root / "prompts" / f"since-v{version.since}")

    @property
    def actors(self) -> Path:
        """The folder of their heartbeats, and of the marks that they leave when they are done."""
        return self.root / "actors"

    @property
    def finished(self) -> Path:
        """The mark that the learner leaves when it is done."""
        return self.root / "finished"

    def create(self) -> None:
        self.store.create()
        self.actors.mkdir(exist_ok=True)

    def count_done(self) -> int:
        """How many of another engine's actors are done. Stillhouse's own stay for as long as a prompt may be lost.

        A mark speaks only to the learner that first counts it: the next may resume from before the actor's records.
        """
        marks = [mark for mark in self.actors.glob("*.done") if not mark.name.startswith(OWN_ACTORS)]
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
        """Those of killed actors would hold their prompts for a while. A living actor's is back with its next beat."""
        for heartbeat in self.actors.glob("*.alive"):
            heartbeat.unlink(missing_ok=True)

    def reopen(self) -> None:
        """Takes back the end of a run that goes on after all, and what its actors answered to it."""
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
