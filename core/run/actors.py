"""Builds a stage's rollout collector, and the two sides of asynchronous rollouts: the actor and the learner."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.fingerprints import model_digests, teacher_digests, view_digest
from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.build.rollout_engine import build_rollout_engine
from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import actors_score
from stillhouse.core.rollout.actors.actor import Actor
from stillhouse.core.rollout.actors.folder import LEARNER_HEARTBEAT, RolloutDir
from stillhouse.core.rollout.actors.heartbeat import Heartbeat
from stillhouse.core.rollout.actors.learner import Learner
from stillhouse.core.rollout.actors.local_actors import LocalActors, actor_devices
from stillhouse.core.rollout.actors.prompts import PromptStream
from stillhouse.core.rollout.actors.records import RecordSpec
from stillhouse.core.rollout.actors.versions import DIGESTS, Handshake, VersionPolicy
from stillhouse.core.rollout.on_policy import RolloutCollector, RolloutSteps
from stillhouse.core.run.folder import RunFolder
from stillhouse.core.run.stages import Stage
from stillhouse.parallel.mesh import launched_rank


def build_collector(engine: Engine, stage: Stage) -> RolloutCollector:
    inputs = stage.inputs
    config = inputs.config
    return RolloutCollector(
        engine=build_rollout_engine(engine),
        generator=inputs.generator,
        rewards=inputs.scoring.rewards,
        dataset=inputs.datasets["train"],
        order=stage.order,
        mesh=engine.mesh,
        seed=config.run.seed,
        samples_per_prompt=config.rollout.samples_per_prompt,
        keeps_gold=bool(config.loss.gold_ce_weight),
    )


def _record_spec(inputs: Inputs) -> RecordSpec:
    config = inputs.config
    top_ks = [teacher.top_k(inputs.scored_rows) for teacher in inputs.teachers if actors_score(config)]
    return RecordSpec(
        samples_per_prompt=config.rollout.samples_per_prompt,
        temperature=config.rollout.temperature,
        max_seq_len=config.model.max_seq_len,
        vocab_rows=inputs.scored_rows,
        rewards=[reward.name for reward in inputs.scoring.rewards],
        teacher_top_k=max(top_ks, default=0),
        teacher_temperature=config.loss.temperature,
    )


def _student_digests(inputs: Inputs) -> dict[str, str | None]:
    """Returns the digests that this side can compute. Without LoRA an actor downloads no weights of the student."""
    student = inputs.student
    folder = student.folder
    has_weights = folder is None or any(folder.path.glob("*.safetensors")) or any(folder.path.glob("*model*.bin"))
    if has_weights or student.spec.adapters:
        return model_digests(inputs)
    weightless = replace(inputs, student=replace(student, weights=lambda: {}))
    return {"model_config": model_digests(weightless)["model_config"]}


def _agreed_inputs(inputs: Inputs) -> dict[str, Any]:
    config = inputs.config
    teacher = teacher_digests(inputs)
    folders = [each.model.folder for each in inputs.teachers if each.model is not None]
    if commits := sorted(folder.path.name for folder in folders if folder is not None and not folder.is_local):
        teacher["teacher_commit"] = " ".join(commits)  # one side does not download those weights
    return {
        **_student_digests(inputs),
        **{name: digest for name, digest in teacher.items() if name in DIGESTS},
        "teacher_view": view_digest(inputs),
        "model.lora.rank": config.model.lora.rank,
        "model.lora.alpha": config.model.lora.alpha,
        "model.lora.targets": config.model.lora.targets,
        "data.shuffle": config.data.shuffle,
    }


def handshake_of(stage: Stage) -> Handshake:
    inputs = stage.inputs
    config = inputs.config
    rollout = config.rollout
    record_spec = _record_spec(inputs)
    step_size = stage.order.batch_size
    policy = VersionPolicy(
        step_size=step_size,
        max_staleness=rollout.max_staleness,
        strict=rollout.strict_versions,
        drain_threshold=rollout.drain_threshold,
        max_backlog=max(step_size, rollout.max_backlog or 2 * step_size),
    )
    settings = {
        "stage": stage.name,
        "model": config.model.path,
        "teacher": config.teacher.path,
        "seed": config.run.seed,
        "data": stage.fingerprint,
        # For another engine's actors: in a run of steps, they go round their prompts for as long as it takes.
        "prompts": None if config.train.steps else stage.order.total_rows,
        "gold": bool(config.loss.gold_ce_weight),
        **asdict(record_spec),
    }
    return Handshake(record_spec, policy, settings, _agreed_inputs(inputs))


def actor_weights(inputs: Inputs) -> StartingWeights:
    """Returns what an actor loads before its first version, which under LoRA holds only the adapter."""
    base = inputs.student.weights() if inputs.student.spec.adapters else {}
    return StartingWeights(base, inputs.teacher_weights())


def build_actor(engine: Engine, stage: Stage, rollout_dir: RolloutDir, heartbeat: Heartbeat) -> Actor:
    rollout = stage.inputs.config.rollout
    return Actor(
        rollout_dir=rollout_dir,
        record_spec=_record_spec(stage.inputs),
        collector=build_collector(engine, stage),
        batches=engine.parts.batches,
        actors=max(rollout.expected_actors, rollout.actors),
        heartbeat=heartbeat,
    )


def async_timeouts(config: Config) -> list[float]:
    """Returns the `rollout.timeout_seconds` of each stage that has actors."""
    return [stage.rollout.timeout_seconds for stage in stage_configs(config) if stage.rollout.has_actors]


@contextmanager
def learner_heartbeat(config: Config) -> Iterator[Heartbeat]:
    """Shows actors that the run is alive, from its start to its last export. Without actors it writes nothing."""
    timeouts = async_timeouts(config)
    path = RolloutDir(config.run.dir).root / f"{LEARNER_HEARTBEAT}.alive"
    heartbeat = Heartbeat(path, min(timeouts, default=config.rollout.timeout_seconds))
    heartbeat.report("training", cpu_use_is_progress=True)
    with heartbeat if timeouts and launched_rank() == 0 else nullcontext():
        yield heartbeat


def start_learner(engine: Engine, stage: Stage, steps: RolloutSteps, saver: Saver, heartbeat: Heartbeat) -> Learner:
    """Starts the learner, which keeps the state's `source_state` up to date for the next checkpoint."""
    config = stage.inputs.config
    rollout_dir = RolloutDir(config.run.dir)
    learner = Learner(
        rollout_dir=rollout_dir,
        handshake=handshake_of(stage),
        settings=config.rollout,
        engine=engine,
        saver=saver,
        checkpoints=RunFolder(rollout_dir.root.parent).checkpoints,
        stream=PromptStream(stage.dataset, stage.order, stage.fingerprint, stage.steps),
        steps=steps,
        heartbeat=heartbeat,
    )
    learner.start(lambda: LocalActors(stage.run_config, actor_devices(config, engine.mesh.device), rollout_dir))
    return learner
