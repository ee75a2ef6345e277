"""What the learner knows of its actors: which of them live, which prompts they hold, and when to stop waiting."""

from stillhouse.core.config.schema import RolloutConfig
from stillhouse.core.rollout.actors.exchange import Exchange
from stillhouse.core.rollout.actors.local_actors import LocalActors
from stillhouse.core.rollout.actors.presence import WAITING, HeartbeatWatcher, Sighting, stuck_seconds
from stillhouse.core.utils.errors import StalledError
from stillhouse.core.utils.logging import log


class Crew:
    """Every answer is as of the last `look`."""

    def __init__(self, exchange: Exchange, settings: RolloutConfig, local_actors: LocalActors) -> None:
        self._exchange = exchange
        self._expected_actors = max(settings.expected_actors, settings.actors)
        self._timeout_seconds = settings.timeout_seconds
        self._local_actors = local_actors
        self._watch = HeartbeatWatcher(exchange.actors)
        self._alive: dict[str, Sighting] = {}
        self._passed_over: set[str] = set()  # the actors that a warning has named
        self.is_done = False  # no more records will come

    def look(self) -> None:
        local_actors = self._local_actors
        local_actors.restart_killed()
        self._alive = self._watch.look()
        if local_actors.any_running():
            self._watch.note_life()
        if local_actors.any_starting():
            self._watch.note_progress()
        done_actors = self._exchange.count_done()
        self.is_done = done_actors >= self._expected_actors and not self._alive and not local_actors.any_present()

    def note_record(self, is_usable: bool) -> None:
        """Another engine's actor may have no heartbeat. One whose records are all dropped is as good as stuck."""
        if is_usable:
            self._watch.note_progress()
        else:
            self._watch.note_life()

    def versions_in_use(self) -> list[int]:
        return [actor.status.get("version", -1) for actor in self._alive.values()]

    def prompts_in_work(self) -> list[int]:
        """An actor that has made no progress within the timeout loses its prompts, if another has nothing to do."""
        has_idle_actor = any(actor.activity == WAITING for actor in self._alive.values())
        positions = []
        for name, actor in self._alive.items():
            held = actor.status.get("prompts", [])
            if held and has_idle_actor and actor.stalled_seconds > self._timeout_seconds:
                self._warn_once(name, actor)
            else:
                positions += held
        return positions

    def raise_if_stalled(self, saved_step: int) -> None:
        timeout = f"rollout.timeout_seconds={self._timeout_seconds:g}"
        saved = f"The run is saved at step {saved_step}"
        if self._watch.is_silent_for(self._timeout_seconds):
            cure = "Start `stillhouse actor`, and this command again"
            if self._local_actors.any_present():
                cure = "Its own actors had been suspended, as by SIGSTOP. The same command starts new ones"
            raise StalledError(f"No actor has given a sign of life for {timeout}. {saved}. {cure}")
        limit = stuck_seconds(self._timeout_seconds)
        if self._watch.stalled_seconds > limit:
            activities = "".join(f"; {name} is {actor.activity}" for name, actor in self._alive.items())
            raise StalledError(
                f"The actors are alive, but none has made progress for {limit:g} seconds{activities}. {saved}. "
                f"Mend what hangs, or raise {timeout} if it is only slow, and start both sides again"
            )

    def _warn_once(self, name: str, actor: Sighting) -> None:
        if name not in self._passed_over:
            self._passed_over.add(name)
            log.warning(
                "The actor %s has been %s for more than rollout.timeout_seconds=%g. Others get its prompts too",
                name,
                actor.activity,
                self._timeout_seconds,
            )
