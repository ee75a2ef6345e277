"""The learner's side of asynchronous rollouts: it publishes versions, and takes its steps from the store."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.checkpoint.index import saved_steps
from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.config.schema import RolloutConfig
from stillhouse.core.data.sample import Rollout, SampleList
from stillhouse.core.model.batch import MicroBatch, to_mesh_device
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.rollout.actors.folder import POLL_SECONDS, RolloutDir, read_verified, version_of
from stillhouse.core.rollout.actors.heartbeat import (
    WAITING,
    Heartbeat,
    HeartbeatStatus,
    HeartbeatWatcher,
    stuck_seconds,
)
from stillhouse.core.rollout.actors.local_actors import LocalActors
from stillhouse.core.rollout.actors.prompts import PromptStream, PromptTracker, Spans
from stillhouse.core.rollout.actors.records import BadRecord, decode_record
from stillhouse.core.rollout.actors.versions import Handshake, ModelVersion
from stillhouse.core.rollout.on_policy import RolloutSteps
from stillhouse.core.teacher.interface import BaseTeacher, TeacherScores
from stillhouse.core.training.batch_source import BatchSource, Step
from stillhouse.core.training.engine import BaseEngine
from stillhouse.core.training.state import weight_views
from stillhouse.core.utils.errors import StalledError, UserError, on_main_rank
from stillhouse.core.utils.files import writing
from stillhouse.core.utils.logging import log
from stillhouse.kernels.head.topk import TopK
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

MAX_DAMAGED_IN_A_ROW = 100


class ActorMonitor:
    """Tracks which actors are alive, which prompts they hold, and when to stop waiting, as of the last `poll`."""

    def __init__(self, rollout_dir: RolloutDir, settings: RolloutConfig, local_actors: LocalActors) -> None:
        self._rollout_dir = rollout_dir
        self._expected_actors = max(settings.expected_actors, settings.actors)
        self._timeout_seconds = settings.timeout_seconds
        self._local_actors = local_actors
        self.watcher = HeartbeatWatcher(rollout_dir.actors)
        self._alive: dict[str, HeartbeatStatus] = {}
        self._warned_about: set[str] = set()  # by the actor's name
        self.is_done = False  # no more records will come

    def poll(self) -> None:
        local_actors = self._local_actors
        local_actors.restart_killed()
        self._alive = self.watcher.poll()
        if any(actor.is_running() for actor in local_actors.processes):
            self.watcher.note_life()
        if any(actor.is_starting() for actor in local_actors.processes):
            self.watcher.note_progress()
        done_actors = self._rollout_dir.count_done()
        self.is_done = done_actors >= self._expected_actors and not self._alive and not local_actors.any_present()

    def versions_in_use(self) -> list[int]:
        return [actor.facts.get("version", -1) for actor in self._alive.values()]

    def prompts_in_work(self) -> list[int]:
        """Returns the positions that actors hold. A stalled actor loses its own if another has nothing to do."""
        has_idle_actor = any(actor.activity == WAITING for actor in self._alive.values())
        positions = []
        for name, actor in self._alive.items():
            held = actor.facts.get("prompts", [])
            is_stalled = actor.stalled_seconds > self._timeout_seconds
            if not (held and has_idle_actor and is_stalled):
                positions += held
            elif name not in self._warned_about:
                self._warned_about.add(name)
                activity = f"has been {actor.activity} for more than rollout.timeout_seconds={self._timeout_seconds:g}"
                log.warning("The actor %s %s. Others get its prompts too", name, activity)
        return positions

    def raise_if_stalled(self, saved_step: int) -> None:
        timeout = f"rollout.timeout_seconds={self._timeout_seconds:g}"
        saved = f"The run is saved at step {saved_step}"
        if self.watcher.is_silent_for(self._timeout_seconds):
            fix = "Start `stillhouse actor`, and this command again"
            if self._local_actors.any_present():
                fix = "Its own actors had been suspended, as by SIGSTOP. The same command starts new ones"
            raise StalledError(f"No actor has given a sign of life for {timeout}. {saved}. {fix}")
        limit = stuck_seconds(self._timeout_seconds)
        if self.watcher.stalled_seconds > limit:
            activities = "".join(f"; {name} is {actor.activity}" for name, actor in self._alive.items())
            raise StalledError(
                f"The actors are alive, but none has made progress for {limit:g} seconds{activities}. {saved}. "
                f"Fix what hangs, or raise {timeout} if it is only slow, and start both sides again"
            )


@dataclass(frozen=True)
class Claim:
    """Holds the records of one step."""

    records: dict[Path, int | None]  # with their positions. It is empty if all actors are done and no record is left
    trained: Spans  # the positions that will have been trained on after it
    metrics: Metrics = field(default_factory=dict)


class _CheckedRecord(NamedTuple):
    version: int
    position: int | None  # None for another engine's record, which stands in for any prompt


@dataclass
class RolloutBuffer:
    """Checks the records that arrive, drops the stale ones, and claims each step's.

    It runs only on the learner's first rank, so one process moves all records.
    """

    rollout_dir: RolloutDir
    handshake: Handshake
    stream: PromptStream
    tracker: PromptTracker
    monitor: ActorMonitor
    checkpoints: Path
    _valid: dict[Path, _CheckedRecord] = field(default_factory=dict)  # the unclaimed records, oldest first
    _oldest_allowed: int = 0  # under a strict policy, no step goes back behind the version of the one before
    _dropped: int = 0  # since the last claim
    _dropped_in_all: int = 0
    _damaged_in_a_row: int = 0

    def poll(self, step: int, latest: ModelVersion) -> Claim | None:
        """Claims the records of `step`, or returns None while they do not fill it yet."""
        monitor = self.monitor
        tracker = self.tracker
        oldest = max(self.handshake.policy.oldest_usable(latest.model_version, latest.since), self._oldest_allowed)
        with writing(self.rollout_dir.root):
            # These three are read in the order in which a prompt passes through them, so none slips between two.
            taken = tracker.queue.taken()
            monitor.poll()
            self._scan_store(latest.model_version, oldest)

            self.rollout_dir.registry.prune(monitor.versions_in_use())
            chosen = self._choose(step)
            if not chosen and tracker.queue.is_in_use() and tracker.has_all_records(self._stored_positions()):
                # The last records are of several versions, and a strict step needs one: the older are sampled again.
                self._scan_store(latest.model_version, oldest=latest.model_version)
            tracker.reconcile(taken, monitor.prompts_in_work(), self._stored_positions())
            if chosen:
                return self._claim(chosen, step, latest.model_version, oldest)
            if monitor.is_done:
                self._warn_of_short_end(step)
                return Claim({}, tracker.pending.trained)
        monitor.raise_if_stalled(saved_step=step - 1)
        return None

    def _choose(self, step: int) -> list[Path]:
        step_size = self.stream.step_size(step)  # the last of an epoch may be short
        policy = replace(self.handshake.policy, step_size=step_size)
        paths = list(self._valid)
        versions = [record.version for record in self._valid.values()]
        return [paths[index] for index in policy.choose(versions, draining=self.monitor.is_done)]

    def _stored_positions(self) -> set[int]:
        return {record.position for record in self._valid.values() if record.position is not None}

    def _scan_store(self, latest: int, oldest: int) -> None:
        ready = dict.fromkeys(self.rollout_dir.store.ready())
        self._valid = {path: record for path, record in self._valid.items() if path in ready}
        for path in ready:
            version = version_of(path.name)
            if version is not None and version < oldest:
                self._drop(path)
        stored = self._stored_positions()
        for path in ready:
            if path not in self._valid and path.exists():
                self._admit(path, latest, stored)

    def _drop(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        if self._valid.pop(path, None) is None:  # it has just arrived, so some actor is alive
            self.monitor.watcher.note_life()  # but an actor whose records are all dropped makes no progress
        self._dropped += 1
        self._dropped_in_all += 1

    def _admit(self, path: Path, latest: int, stored: set[int]) -> None:
        """Checks a new record, and adds its position to `stored`."""
        try:
            record = self._read(path, latest)
        except BadRecord as error:
            log.warning("Setting the record %s aside: %s", path.name, error)
            self.rollout_dir.store.set_aside(path)
            self._damaged_in_a_row += 1
            if self._damaged_in_a_row >= MAX_DAMAGED_IN_A_ROW:
                raise UserError(f"{self._damaged_in_a_row} records in a row were unusable. The last: {error}") from None
            return
        self._damaged_in_a_row = 0
        if record.position is not None:
            if record.position in self.tracker.pending and record.position not in stored:
                stored.add(record.position)
            elif self.tracker.queue.is_in_use():  # the prompt was given up for lost, and has now come twice
                self._drop(path)
                return
            else:  # another engine's, whose ids only look like positions
                record = record._replace(position=None)
        self._valid[path] = record
        self.monitor.watcher.note_progress()  # another engine's actor may have no heartbeat

    def _read(self, path: Path, latest: int) -> _CheckedRecord:
        group = decode_record(read_verified(path), self.handshake.record_spec)
        if group.version != version_of(path.name) or group.version > latest:
            raise BadRecord(f"its model_version {group.version} is not the one in its name, or was never published")
        return _CheckedRecord(group.version, self.stream.position_of(group.identity, group.prompt))

    def _claim(self, paths: list[Path], step: int, latest: int, oldest: int) -> Claim:
        store = self.rollout_dir.store
        store.acknowledge(max(saved_steps(self.checkpoints), default=0), oldest)
        records = [self._valid.pop(path) for path in paths]
        if self.handshake.policy.strict:
            self._oldest_allowed = records[0].version
        self.tracker.note_trained(record.position for record in records if record.position is not None)
        metrics = {
            "staleness": latest - sum(record.version for record in records) / len(records),
            "model_version": latest,
            "backlog": len(self._valid),
            "dropped_records": self._dropped,
            "damaged_records": store.count_damaged(),
        }
        self._dropped = 0
        claimed = {store.claim(path, step): record.position for path, record in zip(paths, records, strict=True)}
        return Claim(claimed, self.tracker.pending.trained, metrics)

    def _warn_of_short_end(self, step: int) -> None:
        log.warning(
            "Every actor is done and the store is drained, so the run ends at step %d, short of its %d. "
            "%d records were dropped as stale since this start, and %d are damaged. "
            "To continue, lengthen the run, and have the actors write records until %s appears",
            step - 1,
            self.stream.steps[-1],
            self._dropped_in_all,
            self.rollout_dir.store.count_damaged(),
            self.rollout_dir.finished,
        )


@dataclass
class Learner(BatchSource):
    """Gives each step the records that actors have stored, and publishes the new weights after it."""

    rollout_dir: RolloutDir
    handshake: Handshake
    settings: RolloutConfig
    engine: BaseEngine
    saver: Saver
    checkpoints: Path
    stream: PromptStream
    steps: RolloutSteps
    heartbeat: Heartbeat  # the run's
    _local_actors: LocalActors | None = None  # only the first rank has them

    def start(self, start_actors: Callable[[], LocalActors]) -> None:
        """Publishes the present weights, and starts the local actors."""
        host = self.engine.mesh.host
        steps_done = self.engine.step
        self._version = on_main_rank(host, lambda: self._recover(steps_done))
        self._publish(steps_done)
        self.saver.wait()
        on_main_rank(host, lambda: self._start_buffer(start_actors))

    def _recover(self, steps_done: int) -> ModelVersion:
        """Puts the folder back to where the checkpoint is. Returns the version that the next one is derived from."""
        rollout_dir = self.rollout_dir
        pending = self.stream.pending_after(steps_done, self.engine.parts.state.source_state)
        first_prompt = next(iter(pending))
        with writing(rollout_dir.root):
            rollout_dir.create()
            rollout_dir.reopen()
            rollout_dir.forget_heartbeats()
            rollout_dir.store.recover(steps_done)
            last = rollout_dir.registry.latest()
            number = last.model_version if last else -1
            version = ModelVersion(
                model_version=number,
                step=steps_done,
                since=number + 1,
                first_prompt=first_prompt,
                settings=self.handshake.settings,
                policy=asdict(self.handshake.policy),
                inputs=self.handshake.inputs,
            )
            if last is not None and self._can_use_records_of(last, steps_done):
                version = replace(version, since=last.since, first_prompt=last.first_prompt)
            # Actors that were done under other settings have work again. The first release left no receipts.
            is_same_request = last is None or (last.settings, last.inputs) == (version.settings, version.inputs)
            rollout_dir.forget_done(counted_only=is_same_request)
            self._tracker = PromptTracker(rollout_dir.queue(version), pending)
        return version

    def _can_use_records_of(self, last: ModelVersion, steps_done: int) -> bool:
        """Returns whether the records of an earlier start are still usable.

        A run that starts over may be another run, so it drops them, unless no actor could replace them.
        """
        starts_over = steps_done == 0 and last.step > 0
        if starts_over and self.rollout_dir.queue(last).is_in_use():
            return False
        return self.handshake.difference(last) is None

    def _start_buffer(self, start_actors: Callable[[], LocalActors]) -> None:
        rollout_dir = self.rollout_dir
        self._local_actors = start_actors()
        self.heartbeat.beat(takes_records=True)
        monitor = ActorMonitor(rollout_dir, self.settings, self._local_actors)
        self._buffer = RolloutBuffer(rollout_dir, self.handshake, self.stream, self._tracker, monitor, self.checkpoints)
        if not self.settings.actors:
            log.info("Waiting for records in %s. `stillhouse actor` with this config makes them", rollout_dir.root)

    def _publish(self, step: int) -> None:
        """Writes the weights as the next version, in the background, straight into a Hugging Face folder."""
        self._version = replace(self._version, model_version=self._version.model_version + 1, step=step)
        folder = self.rollout_dir.registry.folder(self._version.model_version)
        model = self.engine.model
        views = weight_views(model, lambda weight: True)
        self.saver.export(folder, views, model.spec, model.dtype, self._version.notes())

    def after_step(self, step: int) -> None:
        self.steps.log_episodes(step)
        self.engine.parts.state.source_state.update(self.stream.state_after(step, self._trained))
        stage_steps = self.stream.steps
        steps_into_stage = step - stage_steps.start + 1
        if step < stage_steps[-1] and steps_into_stage % self.settings.publish_every == 0:
            self._publish(step)

    def _wait_for_claim(self, step: int, wants_stop: Callable[[], bool]) -> Claim | None:
        host = self.engine.mesh.host
        # The ranks meet on every poll, so that a long wait runs into no collective's timeout.
        while True:
            try:
                claim = on_main_rank(host, lambda: self._buffer.poll(step, self._version))
            except UserError as error:
                self.fault = error
                return None
            if claim is not None:
                return claim
            if any(gather_objects(wants_stop(), host)):
                return None
            time.sleep(POLL_SECONDS)

    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step | None:
        claim = self._wait_for_claim(step, wants_stop)
        if claim is None:
            return None
        self._trained = claim.trained
        if not claim.records:
            self.exhausted = True
            return None
        self.engine.parts.stopwatch.lap("idle")
        # Every rank reads all the step's records.
        groups = []
        for path, position in claim.records.items():
            group = decode_record(path.read_bytes(), self.handshake.record_spec)
            groups.append(self.stream.localize(group, position))
        return self.steps.build(groups, claim.metrics)

    def close(self) -> None:
        self.heartbeat.beat(takes_records=False)
        if self._local_actors is not None:
            self._local_actors.close()


@dataclass(frozen=True)
class RecordedTeacher(BaseTeacher):
    """Stands in for a teacher that the actors run, and returns the scores that their records hold."""

    mesh: Mesh

    def score(
        self, dataset: SampleList, samples: Sequence[int], batches: Sequence[MicroBatch], with_states: bool = False
    ) -> list[TeacherScores]:
        if not self.mesh.is_last_stage:
            return []
        return [self._batch_scores(dataset, batch) for batch in batches]

    def _batch_scores(self, dataset: SampleList, batch: MicroBatch) -> TeacherScores:
        recorded = [sample.teacher_scores for sample in dataset.samples if isinstance(sample, Rollout)]

        def column(name: str, dtype: torch.dtype = torch.float32) -> Tensor:
            no_rows = recorded[0][name][:0]  # a micro-batch may have no samples
            return to_mesh_device(
                np.concatenate([no_rows, *(recorded[index][name] for index in batch.samples)]), self.mesh, dtype
            )

        top = TopK(column("ids", torch.long), column("logprobs"), column("tail_logprob"))
        return TeacherScores(top, column("label_logprobs"))
