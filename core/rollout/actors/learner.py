"""The learner's side of asynchronous rollouts: it publishes versions, and takes its steps from the store."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.config.schema import RolloutConfig
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.rollout.actors.agreement import Agreement
from stillhouse.core.rollout.actors.crew import Crew
from stillhouse.core.rollout.actors.exchange import LEARNER_HEARTBEAT, POLL_SECONDS, Exchange
from stillhouse.core.rollout.actors.keeper import Claim, Keeper
from stillhouse.core.rollout.actors.ledger import Ledger, PromptStream
from stillhouse.core.rollout.actors.local_actors import LocalActors
from stillhouse.core.rollout.actors.presence import Heartbeat
from stillhouse.core.rollout.actors.records import decode_record
from stillhouse.core.rollout.actors.registry import Version
from stillhouse.core.rollout.on_policy import RolloutSteps
from stillhouse.core.training.batch_source import BatchSource, Step
from stillhouse.core.training.state import weight_views
from stillhouse.core.utils.device import Stopwatch
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.files import writing
from stillhouse.core.utils.logging import log
from stillhouse.parallel.collectives import gather_objects


@dataclass
class Learner(BatchSource):
    exchange: Exchange
    agreement: Agreement
    settings: RolloutConfig
    model: Transformer
    saver: Saver
    checkpoints: Path
    stream: PromptStream
    source_state: dict[str, Any]  # checkpoints save it
    steps: RolloutSteps
    stopwatch: Stopwatch

    def start(self, steps_done: int, start_actors: Callable[[], LocalActors]) -> None:
        """Publishes the present weights."""
        host = self.model.mesh.host
        self._cleanup = ExitStack()
        self._claims: dict[int, Claim] = {}  # the latest step's
        self._version = on_main_rank(host, lambda: self._open_exchange(steps_done))
        self._publish(steps_done)
        self.saver.wait()
        on_main_rank(host, lambda: self._start_keeper(start_actors))

    def _open_exchange(self, steps_done: int) -> Version:
        """Puts the folder back to where the checkpoint is. Returns a stand-in for the last version."""
        exchange = self.exchange
        wanted = self.stream.wanted_after(steps_done, self.source_state)
        first_prompt = next(iter(wanted))
        with writing(exchange.root):
            exchange.create()
            exchange.reopen()
            exchange.forget_heartbeats()
            exchange.store.recover(steps_done)
            last = exchange.registry.latest()
            number = last.model_version if last else -1
            version = Version(
                model_version=number,
                step=steps_done,
                since=number + 1,
                first_prompt=first_prompt,
                settings=self.agreement.settings,
                policy=asdict(self.agreement.policy),
                inputs=self.agreement.inputs,
            )
            if last is not None and self._can_use_records_of(last, steps_done):
                version = replace(version, since=last.since, first_prompt=last.first_prompt)
            # Actors that were done under other settings have work again. The first release left no receipts.
            is_same_request = last is None or (last.settings, last.inputs) == (version.settings, version.inputs)
            exchange.forget_done(counted_only=is_same_request)
            self._ledger = Ledger(exchange.board(version), wanted)
            self._ledger.open()
        return version

    def _can_use_records_of(self, last: Version, steps_done: int) -> bool:
        """A run that starts over may be another run. Its predecessor's records go, where actors can replace them."""
        starts_over = steps_done == 0 and last.step > 0
        if starts_over and self.exchange.board(last).is_in_use():
            return False
        return self.agreement.difference(last) is None

    def _start_keeper(self, start_actors: Callable[[], LocalActors]) -> None:
        exchange = self.exchange
        with ExitStack() as cleanup:
            heartbeat = Heartbeat(exchange.root / f"{LEARNER_HEARTBEAT}.alive", self.settings.timeout_seconds)
            cleanup.enter_context(heartbeat)
            local_actors = start_actors()
            cleanup.callback(local_actors.close)
            self._cleanup = cleanup.pop_all()
        crew = Crew(exchange, self.settings, local_actors)
        self._keeper = Keeper(exchange, self.agreement, self.stream, self._ledger, crew, self.checkpoints)
        if not self.settings.actors:
            log.info("Waiting for records in %s. `stillhouse actor` with this config makes them", exchange.root)

    def _publish(self, step: int) -> None:
        """In the background, straight into a Hugging Face folder."""
        self._version = replace(self._version, model_version=self._version.model_version + 1, step=step)
        folder = self.exchange.registry.folder(self._version.model_version)
        views = weight_views(self.model, lambda weight: True)
        self.saver.export(folder, views, self.model.spec, self.model.dtype, self._version.notes())

    def after_step(self, step: int) -> None:
        self.source_state.update(self.stream.state_after(step, self._claims[step].trained))
        stage_steps = self.stream.steps
        steps_into_stage = step - stage_steps.start + 1
        if step < stage_steps[-1] and steps_into_stage % self.settings.publish_every == 0:
            self._publish(step)

    def _wait_for_claim(self, step: int, wants_stop: Callable[[], bool]) -> Claim | None:
        host = self.model.mesh.host
        # Ranks meet on every poll, so that a long wait runs into no collective's timeout.
        while True:
            try:
                claim = on_main_rank(host, lambda: self._keeper.poll(step, self._version))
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
        self._claims = {step: claim}
        if not claim.records:
            self.exhausted = True
            return None
        self.stopwatch.lap("idle")
        # Every rank reads all the step's records.
        groups = []
        for path, position in claim.records.items():
            group = decode_record(path.read_bytes(), self.agreement.record_terms)
            groups.append(self.stream.with_row(self.stream.with_local_images(group, position), position))
        return self.steps.build(groups, claim.metrics)

    def close(self) -> None:
        self._cleanup.close()
