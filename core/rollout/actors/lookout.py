"""Decides whether an actor works, waits or ends. It runs on the actor's first rank, which decides for all of them."""

from enum import Enum, auto

from stillhouse.core.rollout.actors.agreement import Agreement
from stillhouse.core.rollout.actors.exchange import LEARNER_HEARTBEAT, Exchange
from stillhouse.core.rollout.actors.presence import WAITING, Heartbeat, HeartbeatWatcher, stuck_seconds
from stillhouse.core.rollout.actors.registry import Version
from stillhouse.core.rollout.actors.store import version_of
from stillhouse.core.rollout.actors.versions import VersionPolicy
from stillhouse.core.utils.errors import StalledError, UserError
from stillhouse.core.utils.logging import log


class NoWork(Enum):
    WAIT = auto()
    FINISHED = auto()


def finished_at(exchange: Exchange) -> int | None:
    """When the `finished` mark was made, by the file system's clock. It serves only to tell one mark from the next."""
    try:
        return exchange.finished.stat().st_mtime_ns
    except OSError:
        return None


class Lookout:
    """What is in the folder when an actor starts may be of an earlier, shorter run. So none of it ends the actor."""

    def __init__(
        self,
        exchange: Exchange,
        agreements: dict[str | None, Agreement],
        heartbeat: Heartbeat,
        timeout_seconds: float,
        earlier_finish: int | None,
    ) -> None:
        """`agreements` are by stage name. `earlier_finish` is the `finished_at` of a mark that no longer holds."""
        self._exchange = exchange
        self._agreements = agreements
        self._heartbeat = heartbeat
        self._timeout_seconds = timeout_seconds
        self._earlier_finish = earlier_finish
        self._watch = HeartbeatWatcher(exchange.root)

    def look(self) -> Version | NoWork:
        """The version to sample with, if the learner wants more records."""
        finish = finished_at(self._exchange)
        if finish is not None and finish != self._earlier_finish:
            return NoWork.FINISHED
        learner = self._watch.look().get(LEARNER_HEARTBEAT)
        is_current = learner is not None and learner.has_changed  # whether the newest version is a living learner's
        is_silent = self._watch.is_silent_for(self._timeout_seconds)
        version = self._exchange.registry.latest() if finish is None else None
        if version is None:
            return self._wait()

        difference = self._difference(version)
        if difference is not None:
            if is_current or is_silent:
                raise UserError(f"{difference}. Give both the same release and config, and copies of the same files")
            return self._wait()  # a learner may be about to publish under this actor's settings
        if not self._exchange.board(version).has_free():
            is_in_epochs = version.settings["prompts"] is not None
            if is_in_epochs and is_silent:
                log.info("Every prompt that the learner has asked for has been taken")
                return NoWork.FINISHED
            return self._wait()
        if self._store_is_full(version):
            return self._wait()
        self._heartbeat.say(version=version.model_version)  # so that the learner keeps it while it is read
        return version

    def _wait(self) -> NoWork:
        self._heartbeat.doing(WAITING)
        timeout = f"rollout.timeout_seconds={self._timeout_seconds:g}"
        if self._watch.is_silent_for(self._timeout_seconds):
            raise StalledError(
                f"No learner has given a sign of life in {self._exchange.root} for {timeout}. "
                "Start `stillhouse train` with this config, and this command again"
            )
        limit = stuck_seconds(self._timeout_seconds)
        if self._watch.stalled_seconds > limit:
            raise StalledError(
                f"The learner in {self._exchange.root} is alive, but has done no work for {limit:g} seconds. "
                f"Mend what hangs, or raise {timeout} if it is only slow, and start both sides again"
            )
        return NoWork.WAIT

    def _difference(self, version: Version) -> str | None:
        if version.inputs is None:  # its learner posts no prompts for actors to take
            return "An earlier release published the newest version"
        agreement = self._agreements.get(version.settings["stage"]) or next(iter(self._agreements.values()))
        return agreement.difference(version)

    def _store_is_full(self, version: Version) -> bool:
        policy = VersionPolicy(**version.policy)
        oldest = policy.oldest_usable(version.model_version, version.since)
        numbers = (version_of(path.name) for path in self._exchange.store.ready())
        return policy.is_full([number for number in numbers if number is not None and number >= oldest])
