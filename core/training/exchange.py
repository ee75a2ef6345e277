"""What a learner and its actors agree on: their folder, the terms of a record, and the version policy."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stillhouse.core.config.schema import Config
from stillhouse.core.rollout.records import Terms
from stillhouse.core.rollout.registry import Registry
from stillhouse.core.rollout.store import TrajectoryStore
from stillhouse.core.rollout.versions import VersionPolicy
from stillhouse.core.training.stages import Stage

POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Exchange:
    root: Path

    @staticmethod
    def of(config: Config) -> "Exchange":
        return Exchange(Path(config.run.dir).expanduser() / "rollouts")

    @property
    def store(self) -> TrajectoryStore:
        return TrajectoryStore(self.root)

    @property
    def registry(self) -> Registry:
        return Registry(self.root)

    @property
    def actors(self) -> Path:
        return self.root / "actors"

    @property
    def finished(self) -> Path:
        return self.root / "finished"

    def create(self) -> None:
        self.store.create()
        self.actors.mkdir(exist_ok=True)


def terms_of(stage: Stage) -> Terms:
    inputs, config = stage.inputs, stage.inputs.config
    return Terms(
        samples_per_prompt=config.rollout.samples_per_prompt,
        temperature=config.rollout.temperature,
        max_seq_len=config.model.max_seq_len,
        vocab_rows=inputs.scored_rows,
        rewards=[reward.name for reward in inputs.scoring.rewards],
        teacher_top_k=min(config.teacher.top_k or 0, inputs.scored_rows),
        teacher_temperature=config.loss.temperature,
    )


def policy_of(stage: Stage) -> VersionPolicy:
    rollout, size = stage.inputs.config.rollout, stage.order.batch_size
    backlog = max(size, rollout.max_backlog or 2 * size)
    return VersionPolicy(size, rollout.max_staleness, rollout.strict_versions, rollout.drain_threshold, backlog)


def settings_of(stage: Stage) -> dict[str, Any]:
    """Published with each version. An actor that would work them out differently is refused."""
    config = stage.inputs.config
    # A run in steps goes round its prompts for as long as it takes.
    prompts = None if config.train.steps else stage.order.total_samples
    run = {"stage": stage.name, "model": config.model.path, "teacher": config.teacher.path, "seed": config.run.seed}
    run |= {"data": stage.fingerprint, "prompts": prompts, "gold": bool(config.loss.gold_ce_weight)}
    return run | asdict(terms_of(stage))
