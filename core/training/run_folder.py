"""A run's folder: who may write to it, and whether what is there is this run or another."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import yaml

from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.checkpoint.saver import newest_whole_checkpoint, saved_steps
from stillhouse.core.config.effects import ASYNC_KEYS
from stillhouse.core.config.loading import save_config
from stillhouse.core.config.schema import Config, DataConfig, EvalConfig, escaped, flatten
from stillhouse.core.errors import UserError, on_every_rank
from stillhouse.core.files import claim_file, read_text, writing
from stillhouse.core.logs import log
from stillhouse.parallel.mesh import Mesh

HEADER = "# The resolved configuration of this Stillhouse run.\n"
OUTPUTS = ("config.yaml", "metrics.jsonl", "checkpoints", "final", "stages")
LENGTH_KEYS = ("train.steps", "train.epochs")
# These change only how a run is carried out or watched. The training data is compared by content instead.
FREE_KEYS = (
    "run.dir", "run.device", "run.log_to", "run.tracker", "model.recompute", "model.activation_offloading",
    "model.trust_remote_code", "parallel", "teacher.parallel", "train.micro_batch_tokens", "train.eval_every",
    "train.eval_first", "train.save_every", "train.keep_last", "run.peak_tflops", "run.profile_steps", "train.compile",
    "model.visual_activation_offloading", "rollout.max_batch", "rollout.cache_gib", "model.attention",
    "teacher.attention",
    "rollout.drain_threshold", *(f"rollout.{name}" for name in ASYNC_KEYS),
    *(f"eval.{item.name}" for item in fields(EvalConfig) if not item.name.startswith("best_")),
    *(f"data.{item.name}" for item in fields(DataConfig) if item.name != "shuffle"),
)  # fmt: skip


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        return self.path / "final"

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    def _refuse(self, reason: str) -> UserError:
        return UserError(f"run.dir {self.path} {reason}. Nothing was changed; choose another run.dir")

    def _changes(self, config: Config) -> dict[str, str]:
        """How `config` differs from the run that has results here, if there is one."""
        saved = self.path / "config.yaml"
        present = [name for name in OUTPUTS if (self.path / name).exists()]
        text = read_text(saved) if saved.exists() else ""
        if present and not text.startswith(HEADER):
            raise self._refuse(f"holds a {present[0]} that no Stillhouse run wrote")
        if not self.final.exists() and not saved_steps(self.checkpoints):
            return {}
        try:
            # Keys that a later release added were at their defaults then.
            old = flatten(asdict(Config())) | flatten(yaml.safe_load(text))
        except (yaml.YAMLError, AttributeError):
            raise self._refuse("has a damaged config.yaml") from None
        new = flatten(escaped(asdict(config)))
        changed = [key for key in sorted(old.keys() | new.keys()) if old.get(key, {}) != new.get(key, {})]
        return {key: f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed}

    def resume_point(
        self, config: Config, steps: int, data_fingerprint: str, mesh: Mesh
    ) -> tuple[Checkpoint | None, bool]:
        """The checkpoint to go on from, and whether the run is finished already. Refuses a different run."""
        changes = on_every_rank(mesh.host, lambda: self._changes(config))
        free = tuple(f"{key}." for key in FREE_KEYS + LENGTH_KEYS)
        if conflicts := [change for key, change in changes.items() if not f"{key}.".startswith(free)]:
            raise self._refuse(f"holds a different run: {'; '.join(conflicts)}")
        checkpoint = newest_whole_checkpoint(self.checkpoints, mesh)
        finished = self.final.exists()
        if checkpoint is None:
            if finished and any(key.startswith(("data.", *LENGTH_KEYS)) for key in changes):
                raise self._refuse("holds a finished run, and no checkpoint to go on from")
            return None, finished
        if checkpoint.state["data_fingerprint"] != data_fingerprint:
            raise self._refuse("holds a different run: data.train, or the way it is tokenized, has changed")
        if checkpoint.step > steps:
            raise self._refuse(f"holds a run that is at step {checkpoint.step}, past this one's {steps} steps")
        lengthened = bool(changes.keys() & set(LENGTH_KEYS)) and checkpoint.step < steps
        return checkpoint, finished and not lengthened

    def begin(self, config: Config, step: int) -> None:
        """On the main rank, once nothing else can refuse the run."""
        if self.final.exists():
            kept = self.path / f"final-step-{step}"
            log.info("Going on past the end of a finished run. Its export stays as %s", kept)
            with writing(kept):
                self.final.rename(kept)
        save_config(config, self.path / "config.yaml", HEADER)


def claim_folder(path: Path, mesh: Mesh, key: str) -> AbstractContextManager[None]:
    return claim_file(path / ".lock", mesh.host, path, key)
