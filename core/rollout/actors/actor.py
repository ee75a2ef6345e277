"""An actor's side of asynchronous rollouts: it loads each version, samples with it, and stores the scored records."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.hf.peft_format import stored_weights
from stillhouse.core.data.sample import SampleList, Selection
from stillhouse.core.rewards.functions import logged_metrics
from stillhouse.core.rollout.actors.folder import LEARNER_HEARTBEAT, POLL_SECONDS, RolloutDir, version_of
from stillhouse.core.rollout.actors.heartbeat import WAITING, Heartbeat, HeartbeatWatcher, stuck_seconds
from stillhouse.core.rollout.actors.records import NO_TEACHER_ID, RecordSpec, encode_record
from stillhouse.core.rollout.actors.versions import Handshake, ModelVersion, VersionPolicy
from stillhouse.core.rollout.groups import PromptGroup
from stillhouse.core.rollout.on_policy import RolloutCollector
from stillhouse.core.teacher.interface import route
from stillhouse.core.training.batches import BatchBuilder
from stillhouse.core.utils.errors import StalledError, UserError, on_main_rank
from stillhouse.core.utils.logging import log
from stillhouse.kernels.head.topk import TopK
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group

RECORDED_COLUMNS = (*TopK._fields, "label_logprobs")

Columns = dict[str, np.ndarray]


class NoWork(Enum):
    WAIT = auto()
    FINISHED = auto()


@dataclass
class ActorScheduler:
    """Decides whether an actor works, waits or ends. The actor's first rank decides for all.

    What the folder holds when an actor starts may be from an earlier, shorter run, so none of that ends the actor.
    """

    rollout_dir: RolloutDir
    handshakes: dict[str | None, Handshake]  # by stage name
    heartbeat: Heartbeat
    timeout_seconds: float
    earlier_finish: int | None  # the `finished_at` of a mark that no longer holds

    def __post_init__(self) -> None:
        self._watcher = HeartbeatWatcher(self.rollout_dir.root)

    def versions(self, ranks: Group) -> Iterator[ModelVersion]:
        """Yields the version for each round of sampling, on every rank, until the learner has finished."""
        while (version := on_main_rank(ranks, self._poll)) is not NoWork.FINISHED:
            if isinstance(version, ModelVersion):
                yield version
            else:
                time.sleep(POLL_SECONDS)

    def _poll(self) -> ModelVersion | NoWork:
        """Returns the version to sample with, if the learner wants more records."""
        finish = self.rollout_dir.finished_at()
        if finish is not None and finish != self.earlier_finish:
            return NoWork.FINISHED
        learner = self._watcher.poll().get(LEARNER_HEARTBEAT)
        # A living learner says when the newest version is its own, and not one that an earlier start has left.
        is_current = learner is not None and learner.has_changed and learner.facts.get("takes_records")
        is_silent = self._watcher.is_silent_for(self.timeout_seconds)
        version = self.rollout_dir.registry.latest() if finish is None else None
        if version is None:
            return self._wait()

        difference = self._difference(version)
        if difference is not None:
            if is_current or is_silent:
                raise UserError(f"{difference}. Give both the same release and config, and copies of the same files")
            return self._wait()  # a learner may be about to publish under this actor's settings
        if not self.rollout_dir.queue(version).has_free():
            is_in_epochs = version.settings["prompts"] is not None
            if is_in_epochs and is_silent:
                log.info("Every prompt that the learner has asked for has been taken")
                return NoWork.FINISHED
            return self._wait()
        if self._store_is_full(version):
            return self._wait()
        self.heartbeat.beat(version=version.model_version)  # so that the learner keeps it while it is read
        return version

    def _wait(self) -> NoWork:
        self.heartbeat.report(WAITING)
        timeout = f"rollout.timeout_seconds={self.timeout_seconds:g}"
        if self._watcher.is_silent_for(self.timeout_seconds):
            raise StalledError(
                f"No learner has given a sign of life in {self.rollout_dir.root} for {timeout}. "
                "Start `stillhouse train` with this config, and this command again"
            )
        limit = stuck_seconds(self.timeout_seconds)
        if self._watcher.stalled_seconds > limit:
            raise StalledError(
                f"The learner in {self.rollout_dir.root} is alive, but has done no work for {limit:g} seconds. "
                f"Fix what hangs, or raise {timeout} if it is only slow, and start both sides again"
            )
        return NoWork.WAIT

    def _difference(self, version: ModelVersion) -> str | None:
        if version.inputs is None:  # its learner posts no prompts for actors to take
            return "An earlier release published the newest version"
        handshake = self.handshakes.get(version.settings["stage"]) or next(iter(self.handshakes.values()))
        return handshake.difference(version)

    def _store_is_full(self, version: ModelVersion) -> bool:
        policy = VersionPolicy(**version.policy)
        oldest = policy.oldest_usable(version.model_version, version.since)
        numbers = (version_of(path.name) for path in self.rollout_dir.store.ready())
        return policy.is_full([number for number in numbers if number is not None and number >= oldest])


def _teacher_columns(name: str, rollouts: SampleList, samples: list[int], builder: BatchBuilder) -> dict[int, Columns]:
    """Returns one teacher's scores and metrics, by sample, on every rank. Each column has a row for each target."""
    mesh = builder.student.mesh
    batches = builder.batcher.micro_batches(rollouts, samples)
    all_scores = builder.teachers[name].score(rollouts, samples, batches)
    local: dict[int, Columns] = {}
    if mesh.is_last_stage and mesh.speaks_for_replica:
        for batch, scores in zip(batches, all_scores, strict=True):
            assert scores.top is not None and scores.label_logprobs is not None
            columns = {**scores.top._asdict(), "label_logprobs": scores.label_logprobs, **scores.metrics}
            counts = rollouts.target_counts[batch.samples].tolist()
            for column, values in columns.items():
                for sample, rows in zip(batch.samples, values.cpu().split(counts) if counts else (), strict=True):
                    local.setdefault(sample, {})[column] = rows.numpy()
    return {sample: columns for share in gather_objects(local, mesh.host) for sample, columns in share.items()}


def _add_teacher_scores(groups: list[PromptGroup], builder: BatchBuilder, spec: RecordSpec) -> None:
    by_group = [group.rollouts(spec.temperature) for group in groups]
    rollouts = SampleList([rollout for of_group in by_group for rollout in of_group])
    builder.prefetch(Selection(rollouts, range(len(rollouts.samples))))  # so that servers work at the same time
    scores: dict[int, Columns] = {}
    for teacher, samples in route(rollouts, range(len(rollouts.samples)), builder.teachers).items():
        scores |= _teacher_columns(teacher, rollouts, samples, builder)
        for metric in sorted(scores[samples[0]].keys() - set(RECORDED_COLUMNS)):  # a record does not keep these
            mean = np.concatenate([scores[sample][metric] for sample in samples]).mean()
            log.info("%s %.4f", f"{metric}/{teacher}" if teacher else metric, mean)
    for columns in scores.values():  # a record has one k, so a teacher with a smaller one is padded
        padding = ((0, 0), (0, spec.teacher_top_k - columns["ids"].shape[1]))
        columns["ids"] = np.pad(columns["ids"], padding, constant_values=NO_TEACHER_ID)
        columns["logprobs"] = np.pad(columns["logprobs"], padding, constant_values=-np.inf)

    members = range(0)
    for group, of_group in zip(groups, by_group, strict=True):
        members = range(members.stop, members.stop + len(of_group))
        group.teacher = {name: np.concatenate([scores[index][name] for index in members]) for name in RECORDED_COLUMNS}


@dataclass
class Actor:
    """Does an actor's work within one stage. All of the actor's ranks must make each call together."""

    rollout_dir: RolloutDir
    record_spec: RecordSpec
    collector: RolloutCollector
    batches: BatchBuilder  # its engine's, which holds the teachers unless the learner runs them
    actors: int  # how many share each step's prompts
    heartbeat: Heartbeat
    loaded_version: int | None = None

    def follow(self, versions: Iterable[ModelVersion]) -> None:
        """Makes a round of records with each version."""
        for version in versions:
            self.heartbeat.report("loading weights", cpu_use_is_progress=True)
            is_loaded = self._load(version.model_version)
            self.heartbeat.beat(version=None)  # the learner may remove it now
            if is_loaded:
                self._work(version)
        self.collector.engine.release()

    def _load(self, number: int) -> bool:
        """Loads a version. Returns False if the learner removed it before every rank had read it."""
        if number == self.loaded_version:
            return True
        folder = self.rollout_dir.registry.folder(number)
        is_whole = True
        try:
            weights = stored_weights(find_folder(str(folder), None, "the published version"))
            self.collector.engine.update_weights(weights)
        except (UserError, OSError):
            if folder.exists():
                raise
            is_whole = False
        is_whole = all(gather_objects(is_whole, self.collector.mesh.host))
        self.loaded_version = number if is_whole else None
        return is_whole

    def _work(self, version: ModelVersion) -> None:
        """Makes a round of records, unless other actors have taken the last prompts meanwhile."""
        mesh = self.collector.mesh
        queue = self.rollout_dir.queue(version)
        count = max(mesh.dp_cp.size, math.ceil(version.policy["step_size"] / self.actors))
        positions = on_main_rank(mesh.host, lambda: queue.take(count, lambda held: self.heartbeat.beat(prompts=held)))
        if positions:
            groups = self.collector.collect(positions, steps_done=version.step, report=self.heartbeat.report)
            if self.batches.teachers:
                self.heartbeat.report("running the teacher")
                _add_teacher_scores(groups, self.batches, self.record_spec)
            self.heartbeat.report("writing records")
            on_main_rank(mesh.host, lambda: self._put_records(version.model_version, positions, groups))
            log.info("version %d: prompts %d to %d", version.model_version, min(positions), max(positions))
            if logged := logged_metrics(self.collector.rewards):
                log.info("%s", ", ".join(f"{name} {mean:.4g}" for name, mean in logged.items()))
        self.heartbeat.beat(prompts=[])

    def _put_records(self, model_version: int, positions: list[int], groups: list[PromptGroup]) -> None:
        for position, group in zip(positions, groups, strict=True):
            group = replace(group, version=model_version, identity=str(position))
            self.rollout_dir.store.put(model_version, encode_record(group, self.record_spec))
