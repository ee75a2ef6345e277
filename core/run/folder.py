"""A run's folder: what is where, and whose files it may hold."""

from dataclasses import dataclass
from pathlib import Path

from stillhouse.core.checkpoint.index import saved_steps
from stillhouse.core.run.saved_settings import Settings, read_settings
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_text

HEADER = "# The resolved configuration of this Stillhouse run.\n"
OUTPUTS = ("config.yaml", "metrics.jsonl", "episodes.jsonl", "checkpoints", "final", "stages")


@dataclass(frozen=True)
class RunFolder:
    """The folder that `run.dir` names."""

    path: Path

    @staticmethod
    def of_checkpoint(checkpoint: Path) -> "RunFolder":
        return RunFolder(checkpoint.resolve().parent.parent)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        return self.path / "final"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def earlier_final(self, step: int) -> Path:
        return self.path / f"final-step-{step}"

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    @property
    def resume_hint(self) -> str:
        return f"`stillhouse train {self.config}` resumes with the settings that the run had"

    def refusal(self, reason: str, fix: str = "choose another run.dir") -> UserError:
        return UserError(f"run.dir {self.path} {reason}. Nothing was changed; {fix}")

    def saved_settings(self) -> list[Settings] | None:
        """Returns the settings of the run that has results here, or None. Refuses a folder with others' files."""
        present = [name for name in OUTPUTS if (self.path / name).exists()]
        if present and not (self.config.exists() and read_text(self.config).startswith(HEADER)):
            raise self.refusal(f"holds a {present[0]} that no Stillhouse run wrote")
        if not self.final.exists() and not saved_steps(self.checkpoints):
            return None
        return read_settings(self.config)
