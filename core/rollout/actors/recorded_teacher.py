"""Teachers that run on the actors: their scores go into the records, and the learner reads them there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.sample import Rollout, SampleList
from stillhouse.core.model.batch import MicroBatch, place
from stillhouse.core.rollout.on_policy import PromptGroup
from stillhouse.core.teacher.interface import TeacherScores, route
from stillhouse.core.teacher.live import StepScorer
from stillhouse.core.utils.logging import log
from stillhouse.kernels.head.topk import TopK
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

RECORDED_COLUMNS = (*TopK._fields, "label_logprobs")
EMPTY_SLOT = {"ids": -1, "logprobs": -np.inf}

HostScores = dict[str, np.ndarray]


def _gathered_scores(scorer: StepScorer, rollouts: SampleList, samples: list[int], top_k: int) -> list[HostScores]:
    """Every rank gets those of all `samples`. A record has one k, so a teacher with a smaller one is padded."""
    mesh = scorer.mesh
    local_scores = scorer.run(rollouts, samples).local
    on_host = {}
    if mesh.speaks_for_replica:
        for index, columns in local_scores.items():
            on_host[index] = {name: rows.cpu().numpy() for name, rows in columns.items()}
    by_index = {index: found for share in gather_objects(on_host, mesh.host) for index, found in share.items()}
    scores = [by_index[index] for index in range(len(samples))]
    for found in scores:
        for name, filler in EMPTY_SLOT.items():
            found[name] = np.pad(found[name], ((0, 0), (0, top_k - scorer.columns.top_k)), constant_values=filler)
    return scores


def with_teacher_scores(
    groups: list[PromptGroup], scorers: Mapping[str, StepScorer], top_k: int, temperature: float
) -> list[PromptGroup]:
    """On an actor. `scorers` are by the teacher's name."""
    rollouts = SampleList([rollout for group in groups for rollout in group.rollouts(temperature)])
    routes = route(rollouts, range(len(rollouts.samples)), scorers)
    for teacher, samples in routes.items():  # so that servers work at the same time
        scorers[teacher].prefetch(rollouts, samples)
    scores: dict[int, HostScores] = {}
    for teacher, samples in routes.items():
        found = _gathered_scores(scorers[teacher], rollouts, samples, top_k)
        scores |= dict(zip(samples, found, strict=True))
        for metric in scorers[teacher].columns.metrics:  # a record does not keep them
            mean = np.concatenate([columns[metric] for columns in found]).mean()
            log.info("%s %.4f", f"{metric}/{teacher}" if teacher else metric, mean)

    group_size = len(groups[0].completions)
    scored_groups = []
    for number, group in enumerate(groups):
        members = range(number * group_size, (number + 1) * group_size)
        columns = {name: np.concatenate([scores[index][name] for index in members]) for name in RECORDED_COLUMNS}
        scored_groups.append(replace(group, teacher=columns))
    return scored_groups


@dataclass(frozen=True)
class RecordedTeacher:
    mesh: Mesh
    gives_states: bool = False

    def prefetch(self, dataset: SampleList, samples: Sequence[int]) -> None:
        pass

    def score(
        self, dataset: SampleList, samples: Sequence[int], batches: Sequence[MicroBatch], with_states: bool = False
    ) -> list[TeacherScores]:
        if not self.mesh.is_last_stage:
            return []
        return [self._batch_scores(dataset, batch) for batch in batches]

    def close(self) -> None:
        pass

    def _batch_scores(self, dataset: SampleList, batch: MicroBatch) -> TeacherScores:
        recorded = [sample.teacher_scores for sample in dataset.samples if isinstance(sample, Rollout)]

        def column(name: str, dtype: torch.dtype = torch.float32) -> Tensor:
            no_rows = recorded[0][name][:0]  # a micro-batch may have no samples
            return place(
                np.concatenate([no_rows, *(recorded[index][name] for index in batch.samples)]), self.mesh, dtype
            )

        top = TopK(column("ids", torch.long), column("logprobs"), column("tail_logprob"))
        return TeacherScores(top, column("label_logprobs"))
