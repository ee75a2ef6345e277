"""An actor's side of asynchronous rollouts: it loads each version, samples with it, and stores the scored records."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from stillhouse.core.checkpoint.hf.adapters import stored_weights
from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.rollout_engine import RolloutEngine
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.rewards.functions import logged_metrics
from stillhouse.core.rollout.actors.folder import LEARNER_HEARTBEAT, RolloutDir, version_of
from stillhouse.core.rollout.actors.heartbeat import WAITING, Heartbeat, HeartbeatWatcher, stuck_seconds
from stillhouse.core.rollout.actors.recorded_teacher import with_teacher_scores
from stillhouse.core.rollout.actors.records import RecordSpec, encode_record
from stillhouse.core.rollout.actors.versions import Handshake, ModelVersion, VersionPolicy
from stillhouse.core.rollout.on_policy import PromptGroup, RolloutCollector
from stillhouse.core.teacher.live import StepScorer
from stillhouse.core.utils.errors import StalledError, UserError, on_main_rank
from stillhouse.core.utils.logging import log
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh


class NoWork(Enum):
    WAIT = auto()
    FINISHED = auto()


class ActorScheduler:
    """Decides whether an actor works, waits or ends. It runs on the actor's first rank, for all of them.

    What the folder holds when an actor starts may be from an earlier, shorter run, so none of that ends the actor.
    """

    def __init__(
        self,
        rollout_dir: RolloutDir,
        handshakes: dict[str | None, Handshake],
        heartbeat: Heartbeat,
        timeout_seconds: float,
        earlier_finish: int | None,
    ) -> None:
        self._rollout_dir = rollout_dir
        self._handshakes = handshakes  # by stage name
        self._heartbeat = heartbeat
        self._timeout_seconds = timeout_seconds
        self._earlier_finish = earlier_finish  # the `finished_at` of a mark that no longer holds
        self._watcher = HeartbeatWatcher(rollout_dir.root)

    def poll(self) -> ModelVersion | NoWork:
        """Returns the version to sample with, if the learner wants more records."""
        finish = self._rollout_dir.finished_at()
        if finish is not None and finish != self._earlier_finish:
            return NoWork.FINISHED
        learner = self._watcher.poll().get(LEARNER_HEARTBEAT)
        # A living learner says when the newest version is its own, and not one that an earlier start has left.
        is_current = learner is not None and learner.has_changed and learner.facts.get("takes_records")
        is_silent = self._watcher.is_silent_for(self._timeout_seconds)
        version = self._rollout_dir.registry.latest() if finish is None else None
        if version is None:
            return self._wait()

        difference = self._difference(version)
        if difference is not None:
            if is_current or is_silent:
                raise UserError(f"{difference}. Give both the same release and config, and copies of the same files")
            return self._wait()  # a learner may be about to publish under this actor's settings
        if not self._rollout_dir.queue(version).has_free():
            is_in_epochs = version.settings["prompts"] is not None
            if is_in_epochs and is_silent:
                log.info("Every prompt that the learner has asked for has been taken")
                return NoWork.FINISHED
            return self._wait()
        if self._store_is_full(version):
            return self._wait()
        self._heartbeat.beat(version=version.model_version)  # so that the learner keeps it while it is read
        return version

    def _wait(self) -> NoWork:
        self._heartbeat.report(WAITING)
        timeout = f"rollout.timeout_seconds={self._timeout_seconds:g}"
        if self._watcher.is_silent_for(self._timeout_seconds):
            raise StalledError(
                f"No learner has given a sign of life in {self._rollout_dir.root} for {timeout}. "
                "Start `stillhouse train` with this config, and this command again"
            )
        limit = stuck_seconds(self._timeout_seconds)
        if self._watcher.stalled_seconds > limit:
            raise StalledError(
                f"The learner in {self._rollout_dir.root} is alive, but has done no work for {limit:g} seconds. "
                f"Fix what hangs, or raise {timeout} if it is only slow, and start both sides again"
            )
        return NoWork.WAIT

    def _difference(self, version: ModelVersion) -> str | None:
        if version.inputs is None:  # its learner posts no prompts for actors to take
            return "An earlier release published the newest version"
        handshake = self._handshakes.get(version.settings["stage"]) or next(iter(self._handshakes.values()))
        return handshake.difference(version)

    def _store_is_full(self, version: ModelVersion) -> bool:
        policy = VersionPolicy(**version.policy)
        oldest = policy.oldest_usable(version.model_version, version.since)
        numbers = (version_of(path.name) for path in self._rollout_dir.store.ready())
        return policy.is_full([number for number in numbers if number is not None and number >= oldest])


class ReportingDecoder(Decoder):
    """Reports each burst of decode steps as progress, so that a round of sampling may take any time."""

    def __init__(self, model: Transformer, limits: DecoderLimits, heartbeat: Heartbeat) -> None:
        super().__init__(model, limits)
        self._heartbeat = heartbeat

    def decode(self, *arguments: Any, **options: Any) -> Any:
        self._heartbeat.report("sampling")
        return super().decode(*arguments, **options)


@dataclass
class Actor:
    rollout_dir: RolloutDir
    record_spec: RecordSpec
    engine: RolloutEngine
    collector: RolloutCollector  # which samples through `engine`
    scorers: Mapping[str, StepScorer]  # by the teacher's name; none if the learner runs them
    base_weights: Callable[[], Tensors] | None  # under LoRA, where a version holds only the adapter
    mesh: Mesh
    actors: int  # how many share each step's prompts
    heartbeat: Heartbeat
    loaded_version: int | None = None

    def load(self, number: int) -> bool:
        """False if the learner removed that version before every rank had read it."""
        if number == self.loaded_version:
            return True
        folder = self.rollout_dir.registry.folder(number)
        is_whole = True
        try:
            weights = stored_weights(find_folder(str(folder), None, "the published version"))
            if self.base_weights is not None and self.loaded_version is None:
                weights = self.base_weights() | weights
            self.engine.update_weights(weights)
        except (UserError, OSError):
            if folder.exists():
                raise
            is_whole = False
        is_whole = all(gather_objects(is_whole, self.mesh.host))
        self.loaded_version = number if is_whole else None
        return is_whole

    def work(self, version: ModelVersion) -> None:
        """Makes a round of records, unless other actors have taken the last prompts meanwhile."""
        positions = on_main_rank(self.mesh.host, lambda: self._take_prompts(version))
        if positions:
            groups = self.collector.collect(positions, steps_done=version.step, report=self.heartbeat.report)
            if self.scorers:
                self.heartbeat.report("running the teacher")
                spec = self.record_spec
                groups = with_teacher_scores(groups, self.scorers, spec.teacher_top_k, spec.temperature)
            self.heartbeat.report("writing records")
            on_main_rank(self.mesh.host, lambda: self._put_records(version.model_version, positions, groups))
            log.info("version %d: prompts %d to %d", version.model_version, min(positions), max(positions))
            if logged := logged_metrics(self.collector.rewards):
                log.info("%s", ", ".join(f"{name} {mean:.4g}" for name, mean in logged.items()))
        self.heartbeat.beat(prompts=[])

    def _take_prompts(self, version: ModelVersion) -> Sequence[int]:
        count = max(self.mesh.dp_cp.size, math.ceil(version.policy["step_size"] / self.actors))
        return self.rollout_dir.queue(version).take(count, lambda positions: self.heartbeat.beat(prompts=positions))

    def _put_records(self, model_version: int, positions: Sequence[int], groups: list[PromptGroup]) -> None:
        for position, group in zip(positions, groups, strict=True):
            content = encode_record(replace(group, version=model_version), self.record_spec, str(position))
            self.rollout_dir.store.put(model_version, content)
