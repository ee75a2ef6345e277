"""An actor's work within one stage: it loads a version, samples with it, scores the samples and stores them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.hf.peft_format import stored_weights
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.groups import PromptGroup
from stillhouse.core.inference.rollout_engine import RolloutEngine
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.rewards.functions import logged_metrics
from stillhouse.core.rollout.actors.exchange import Exchange
from stillhouse.core.rollout.actors.presence import Heartbeat
from stillhouse.core.rollout.actors.recorded_teacher import with_teacher_scores
from stillhouse.core.rollout.actors.records import RecordTerms, encode_record
from stillhouse.core.rollout.actors.registry import Version
from stillhouse.core.rollout.collector import RolloutCollector
from stillhouse.core.teacher.step_scorer import StepScorer
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.logging import log
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh


class ReportingDecoder(Decoder):
    """Reports each burst of decode steps as progress, so that a round of sampling may take any time."""

    def __init__(self, model: Transformer, limits: DecoderLimits, heartbeat: Heartbeat) -> None:
        super().__init__(model, limits)
        self._heartbeat = heartbeat

    def decode(self, *arguments: Any, **options: Any) -> Any:
        self._heartbeat.doing("sampling")
        return super().decode(*arguments, **options)


@dataclass
class Worker:
    exchange: Exchange
    record_terms: RecordTerms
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
        folder = self.exchange.registry.folder(number)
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

    def work(self, version: Version) -> None:
        """Makes a round of records, unless other actors have taken the last prompts meanwhile."""
        positions = on_main_rank(self.mesh.host, lambda: self._take_prompts(version))
        if positions:
            groups = self.collector.collect(positions, steps_done=version.step, report=self.heartbeat.doing)
            if self.scorers:
                self.heartbeat.doing("running the teacher")
                terms = self.record_terms
                groups = with_teacher_scores(groups, self.scorers, terms.teacher_top_k, terms.temperature)
            self.heartbeat.doing("writing records")
            on_main_rank(self.mesh.host, lambda: self._put_records(version.model_version, positions, groups))
            log.info("version %d: prompts %d to %d", version.model_version, min(positions), max(positions))
            if logged := logged_metrics(self.collector.rewards):
                log.info("%s", ", ".join(f"{name} {mean:.4g}" for name, mean in logged.items()))
        self.heartbeat.say(prompts=[])

    def _take_prompts(self, version: Version) -> Sequence[int]:
        count = max(self.mesh.dp_cp.size, math.ceil(version.policy["step_size"] / self.actors))
        return self.exchange.board(version).take(count, lambda positions: self.heartbeat.say(prompts=positions))

    def _put_records(self, model_version: int, positions: Sequence[int], groups: list[PromptGroup]) -> None:
        for position, group in zip(positions, groups, strict=True):
            content = encode_record(replace(group, version=model_version), self.record_terms, str(position))
            self.exchange.store.put(model_version, content)
