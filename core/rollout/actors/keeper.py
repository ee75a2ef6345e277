"""Checks the records that arrive, drops the stale ones, and claims each step's.

It runs on the learner's first rank alone, which is the only process that moves records.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from stillhouse.core.checkpoint.index import saved_steps
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.rollout.actors.agreement import Agreement
from stillhouse.core.rollout.actors.crew import Crew
from stillhouse.core.rollout.actors.exchange import Exchange
from stillhouse.core.rollout.actors.ledger import Ledger, PromptStream
from stillhouse.core.rollout.actors.prompt_board import Spans
from stillhouse.core.rollout.actors.records import BadRecord, decode_record, record_identity
from stillhouse.core.rollout.actors.registry import Version
from stillhouse.core.rollout.actors.store import read_verified, version_of
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import writing
from stillhouse.core.utils.logging import log

MAX_DAMAGED_IN_A_ROW = 100


@dataclass(frozen=True)
class Claim:
    """The records of one step."""

    records: dict[Path, int | None]  # each with its position. Empty: every actor is done, and the store is drained
    trained: Spans  # the positions that will have been trained on after it
    metrics: Metrics = field(default_factory=dict)


class _Record(NamedTuple):
    version: int
    position: int | None  # None: another engine's, which stands in for any prompt


class Keeper:
    def __init__(
        self,
        exchange: Exchange,
        agreement: Agreement,
        stream: PromptStream,
        ledger: Ledger,
        crew: Crew,
        checkpoints: Path,
    ) -> None:
        self._exchange = exchange
        self._record_terms = agreement.record_terms
        self._policy = agreement.policy
        self._stream = stream
        self._ledger = ledger
        self._crew = crew
        self._checkpoints = checkpoints
        self._valid: dict[Path, _Record] = {}  # unclaimed records that have been checked, oldest first
        self._oldest_allowed = 0  # under a strict policy, no step goes back behind the version of the one before
        self._dropped = 0  # since the last claim
        self._dropped_in_all = 0
        self._damaged_in_a_row = 0

    def poll(self, step: int, latest: Version) -> Claim | None:
        """None while the records do not fill a step yet."""
        crew = self._crew
        ledger = self._ledger
        oldest = max(self._policy.oldest_usable(latest.model_version, latest.since), self._oldest_allowed)
        with writing(self._exchange.root):
            # These three are read in the order in which a prompt passes through them, so none slips between two.
            taken = ledger.board.taken()
            crew.look()
            self._sort_arrivals(latest.model_version, oldest)

            self._exchange.registry.prune(crew.versions_in_use())
            chosen = self._choose(step)
            if not chosen and ledger.board.is_in_use() and ledger.is_all_in(self._stored_positions()):
                # The last records are of several versions, and a strict step needs one: the older are sampled again.
                self._sort_arrivals(latest.model_version, oldest=latest.model_version)
            ledger.reconcile(taken, crew.prompts_in_work(), self._stored_positions())
            if chosen:
                return self._claim(chosen, step, latest.model_version, oldest)
            if crew.is_done:
                self._warn_of_short_end(step)
                return Claim({}, ledger.wanted.trained)
        crew.raise_if_stalled(saved_step=step - 1)
        return None

    def _choose(self, step: int) -> list[Path]:
        policy = replace(self._policy, step_size=self._stream.step_size(step))  # the last of an epoch may be short
        paths = list(self._valid)
        versions = [record.version for record in self._valid.values()]
        return [paths[index] for index in policy.choose(versions, draining=self._crew.is_done)]

    def _stored_positions(self) -> set[int]:
        return {record.position for record in self._valid.values() if record.position is not None}

    def _sort_arrivals(self, latest: int, oldest: int) -> None:
        ready = dict.fromkeys(self._exchange.store.ready())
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
            self._crew.note_record(is_usable=False)
        self._dropped += 1
        self._dropped_in_all += 1

    def _admit(self, path: Path, latest: int, stored: set[int]) -> None:
        """Adds its position to `stored`."""
        try:
            record = self._read(path, latest)
        except BadRecord as error:
            self._set_aside(path, error)
            return
        self._damaged_in_a_row = 0
        if record.position is not None:
            if record.position in self._ledger.wanted and record.position not in stored:
                stored.add(record.position)
            elif self._ledger.board.is_in_use():  # the prompt was given up for lost, and has now come twice
                self._drop(path)
                return
            else:  # another engine's, whose ids only look like positions
                record = record._replace(position=None)
        self._valid[path] = record
        self._crew.note_record(is_usable=True)

    def _read(self, path: Path, latest: int) -> _Record:
        content = read_verified(path)
        group = decode_record(content, self._record_terms)
        if group.version != version_of(path.name) or group.version > latest:
            raise BadRecord(f"its model_version {group.version} is not the one in its name, or was never published")
        return _Record(group.version, self._stream.position_of(record_identity(content), group.prompt))

    def _set_aside(self, path: Path, error: BadRecord) -> None:
        log.warning("Setting the record %s aside: %s", path.name, error)
        self._exchange.store.set_aside(path)
        self._damaged_in_a_row += 1
        if self._damaged_in_a_row >= MAX_DAMAGED_IN_A_ROW:
            raise UserError(f"{self._damaged_in_a_row} records in a row were unusable. The last: {error}")

    def _claim(self, paths: list[Path], step: int, latest: int, oldest: int) -> Claim:
        store = self._exchange.store
        store.acknowledge(max(saved_steps(self._checkpoints), default=0), oldest)
        records = [self._valid.pop(path) for path in paths]
        if self._policy.strict:
            self._oldest_allowed = records[0].version
        self._ledger.note_trained(record.position for record in records if record.position is not None)
        metrics = {
            "staleness": latest - sum(record.version for record in records) / len(records),
            "model_version": latest,
            "backlog": len(self._valid),
            "dropped_records": self._dropped,
            "damaged_records": store.count_damaged(),
        }
        self._dropped = 0
        claimed = {store.claim(path, step): record.position for path, record in zip(paths, records, strict=True)}
        return Claim(claimed, self._ledger.wanted.trained, metrics)

    def _warn_of_short_end(self, step: int) -> None:
        log.warning(
            "Every actor is done and the store is drained, so the run ends at step %d, short of its %d. "
            "%d records were dropped as stale since this start, and %d are damaged. "
            "To go on, lengthen the run, and have the actors write records until %s appears",
            step - 1,
            self._stream.steps[-1],
            self._dropped_in_all,
            self._exchange.store.count_damaged(),
            self._exchange.finished,
        )
