"""The learner's side of asynchronous rollouts: it publishes versions, and takes its steps from the store."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from stillhouse.core.checkpoint.saver import Saver, saved_steps
from stillhouse.core.errors import StalledError, UserError, on_main_rank
from stillhouse.core.files import writing
from stillhouse.core.logs import log
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.rollout import registry
from stillhouse.core.rollout.local_actors import LocalActors, actor_devices
from stillhouse.core.rollout.presence import Heartbeat, Watch
from stillhouse.core.rollout.records import BadRecord, decode_record
from stillhouse.core.rollout.store import read_verified, version_of
from stillhouse.core.training.exchange import POLL_SECONDS, Exchange, policy_of, settings_of, terms_of
from stillhouse.core.training.job import Job
from stillhouse.core.training.metrics import Row
from stillhouse.core.training.on_policy import OnPolicySource
from stillhouse.core.training.sources import Step
from stillhouse.core.training.stages import Stage
from stillhouse.core.training.state import weight_views
from stillhouse.parallel.collectives import gather_objects

MAX_DAMAGED_IN_A_ROW = 100


@dataclass(frozen=True)
class _Claim:
    paths: list[Path]  # none: every actor is done, and the store is drained
    metrics: Row = field(default_factory=dict)


class _Keeper:
    """Runs on the main rank alone, which is the only process that moves records."""

    def __init__(self, exchange: Exchange, stage: Stage, checkpoints: Path, actors: LocalActors) -> None:
        self.exchange, self.checkpoints, self.actors = exchange, checkpoints, actors
        self.rollout = stage.inputs.config.rollout
        self.terms, self.policy, self.watch = terms_of(stage), policy_of(stage), Watch(exchange.actors)
        self.valid: dict[Path, int] = {}  # unclaimed records that have been checked, oldest first, with their versions
        self.floor = self.dropped = self.damaged_in_a_row = 0

    def _check(self, path: Path, latest: int) -> None:
        try:
            version = decode_record(read_verified(path), self.terms).version
            if version != version_of(path.name) or version > latest:
                raise BadRecord(f"its model_version {version} is not the one in its name, or was never published")
            self.valid[path], self.damaged_in_a_row, self.watch.last_sign = version, 0, time.monotonic()
        except BadRecord as error:
            log.warning("Setting the record %s aside: %s", path.name, error)
            self.exchange.store.set_aside(path)
            self.damaged_in_a_row += 1
            if self.damaged_in_a_row >= MAX_DAMAGED_IN_A_ROW:
                raise UserError(f"{self.damaged_in_a_row} records in a row were unusable. The last: {error}") from None

    def _sort_arrivals(self, latest: int, oldest: int) -> None:
        for path in self.exchange.store.ready():
            if (version := version_of(path.name)) is not None and version < oldest:
                path.unlink()
                self.valid.pop(path, None)
                self.dropped += 1
            elif path not in self.valid:
                self._check(path, latest)

    def poll(self, step: int, latest: int, since: int) -> _Claim | None:
        store, alive, running = self.exchange.store, self.watch.alive(), self.actors.any_running()
        # Looked at before the store: what an actor put before it said that it was done is then certain to be seen.
        done = len(list(self.exchange.actors.glob("*.done")))
        draining = done >= max(self.rollout.expected_actors, self.rollout.actors) and not alive
        oldest = max(self.policy.oldest_usable(latest, since), self.floor)
        with writing(store.root):
            self._sort_arrivals(latest, oldest)
            self.exchange.registry.prune([said.get("version", -1) for said in alive])
            waiting = list(self.valid)
            chosen = [waiting[index] for index in self.policy.choose(list(self.valid.values()), draining)]
            if chosen:
                store.acknowledge(max(saved_steps(self.checkpoints), default=0), oldest)
                versions = [self.valid.pop(path) for path in chosen]
                self.floor = versions[0] if self.policy.strict else 0
                metrics: Row = {"staleness": latest - sum(versions) / len(versions), "model_version": latest}
                metrics |= {"backlog": len(self.valid), "dropped_records": self.dropped}
                metrics["damaged_records"], self.dropped = store.count_damaged(), 0
                return _Claim([store.claim(path, step) for path in chosen], metrics)
        if draining:
            return _Claim([])
        if not running and self.watch.silence() > self.rollout.timeout_seconds:
            raise StalledError(
                f"No actor has given a sign of life for rollout.timeout_seconds={self.rollout.timeout_seconds:g}. "
                f"The run is saved at step {step - 1}. Start `stillhouse actor`, and this command again"
            )
        return None


class Learner(OnPolicySource):
    def __init__(self, job: Job, stage: Stage, reference: Transformer | None, saver: Saver, step: int) -> None:
        super().__init__(job, stage, reference)
        self._exchange, self._saver, self._stack = Exchange.of(self.config), saver, ExitStack()
        self._claims: dict[int, _Claim] = {}  # the latest step's
        self._checkpoints = self._exchange.root.parent / "checkpoints"
        self._version = on_main_rank(job.model.mesh.host, lambda: self._open(step))
        self._publish(step)
        saver.wait()
        on_main_rank(job.model.mesh.host, self._start_keeper)

    def _open(self, step: int) -> registry.Version:
        """Takes back the claims of a learner that died. Returns a stand-in for the last version."""
        exchange, settings, policy = self._exchange, settings_of(self.stage), asdict(policy_of(self.stage))
        with writing(exchange.root):
            exchange.create()
            exchange.finished.unlink(missing_ok=True)
            exchange.store.recover(step)
            last = exchange.registry.latest()
            if last is not None and last.settings == settings:
                return replace(last, policy=policy)
            for marker in exchange.actors.glob("*.done") if last else ():
                marker.unlink()
        number = last.model_version if last else -1
        return registry.Version(number, step, number + 1, self.stage.order.positions(step + 1).start, settings, policy)

    def _start_keeper(self) -> None:
        self._stack.enter_context(Heartbeat(self._exchange.root / "learner.alive"))
        devices = actor_devices(self.config, self.job.model.mesh.device)
        actors = LocalActors(self.stage.run, devices, self._exchange.root)
        self._stack.callback(actors.close)
        self._keeper = _Keeper(self._exchange, self.stage, self._checkpoints, actors)
        if not devices:
            log.info("Waiting for records in %s. `stillhouse actor` with this config makes them", self._exchange.root)

    def _publish(self, step: int) -> None:
        """In the background, straight into a Hugging Face folder."""
        model = self.job.model
        old = self._version
        self._version = replace(old, model_version=old.model_version + 1, step=step)
        target = self._exchange.registry.folder(self._version.model_version)
        note = {"format": registry.FORMAT, "version": registry.VERSION, **asdict(self._version)}
        self._saver.export(target, weight_views(model, lambda weight: True), model.dtype, {registry.NOTE_NAME: note})

    def after_step(self, step: int) -> None:
        if step < self.stage.steps[-1] and (step - self.stage.steps.start + 1) % self.config.rollout.publish_every == 0:
            self._publish(step)

    def _wait_for_claim(self, step: int, wants_stop: Callable[[], bool]) -> _Claim | None:
        host, version = self.job.model.mesh.host, self._version
        try:
            # Ranks meet on every poll, so that a long wait runs into no collective's timeout.
            while not (
                claim := on_main_rank(host, lambda: self._keeper.poll(step, version.model_version, version.since))
            ):
                if any(gather_objects(wants_stop(), host)):
                    return None
                time.sleep(POLL_SECONDS)
        except UserError as error:
            self.fault = error
            return None
        return claim

    def take(self, step: int, wants_stop: Callable[[], bool]) -> Step | None:
        # A step that is tried again, for lack of memory, takes the same records.
        claim = self._claims.get(step) or self._wait_for_claim(step, wants_stop)
        if claim is None:
            return None
        self._claims = {step: claim}
        if not claim.paths:
            log.info("Every actor is done and the store is drained, so the run ends at step %d", step - 1)
            self.exhausted = True
            return None
        self.job.stopwatch.lap("idle")
        terms = terms_of(self.stage)
        return self.step_of([decode_record(path.read_bytes(), terms) for path in claim.paths], claim.metrics)

    def close(self) -> None:
        self._stack.close()
