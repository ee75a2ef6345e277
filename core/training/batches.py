"""Turns the samples of one call into micro-batches that carry all that the loss needs beside the student's pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from stillhouse.core.checkpoint.starting_adapter import StartingAdapter
from stillhouse.core.data.packing import MicroBatcher, StepWork
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.sample import Sample, SampleList, Selection
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.builtin_terms import TEACHER_SHARE
from stillhouse.core.objectives.dpo import pair_counts, with_pair_log_ratios, with_pair_tensors
from stillhouse.core.objectives.interface import Counts, LossBatch
from stillhouse.core.objectives.objective import label_logprobs, needs_reference
from stillhouse.core.objectives.step_loss import Loss
from stillhouse.core.objectives.user_terms import check_tensor_names
from stillhouse.core.teacher.interface import BaseTeacher, route
from stillhouse.core.teacher.layer_states import TeacherLayers
from stillhouse.core.utils.device import Stopwatch, to_device
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.dropout import ForwardMode

# Gives the dropout seed of a micro-batch, by its index on this rank, and says whether adapters apply.
ForwardModes = Callable[[int], ForwardMode]


class Reference(NamedTuple):
    """The reference model. Under LoRA it is the student's own layers, with the adapter that they started with."""

    model: Transformer
    adapter: StartingAdapter = StartingAdapter()


class _Part(NamedTuple):
    """Samples that are spread and packed apart from the others, so that a micro-batch has only one teacher."""

    places: list[int]  # among the call's samples
    teacher: str | None  # None for a run without a teacher, and for gold samples
    is_gold: bool = False


class PartWork(NamedTuple):
    """Says what the models compute for one part of a call."""

    student: StepWork
    teacher_name: str | None
    teacher: StepWork | None


class BuiltCall(NamedTuple):
    """Holds what the student's passes over one call's samples need."""

    batches: list[LossBatch]  # this rank's. Only the last pipeline stage gets their scores and tensors
    counts: Counts
    work: list[PartWork]


def _lacks_advantage(selection: Selection) -> np.ndarray:
    """Returns `[samples]`: whether each is a rollout in which no target that counts has an advantage."""
    lacks = np.zeros(len(selection.indices), bool)
    for place, sample in enumerate(selection.in_memory):
        if not sample.is_gold:
            advantages = sample.tensors["advantages"] * sample.tensors["policy_mask"]
            lacks[place] = not advantages[sample.labels != NO_TARGET].any()
    return lacks


def _check_pairs(samples: Sequence[Sample]) -> None:
    if len(samples) % 2:
        raise UserError(
            f"DPO takes samples in twos, each chosen answer before its rejected one, and there are {len(samples)}"
        )
    for index, target_count in enumerate(SampleList(samples).target_counts):
        if not target_count:
            raise UserError(f"samples[{index}] has no targets, and DPO needs some on both sides of a pair")
        if samples[index].teacher != samples[index - index % 2].teacher:
            raise UserError(f"samples[{index}] names another teacher than the chosen answer of its pair")


def _with_mode(batch: MicroBatch, mode: ForwardMode) -> MicroBatch:
    return replace(batch, pack=replace(batch.pack, mode=mode))


@dataclass(frozen=True)
class BatchBuilder:
    """Packs the samples, and runs the teachers and the reference model on them. All ranks must call it together."""

    student: Transformer
    batcher: MicroBatcher
    stopwatch: Stopwatch
    teachers: Mapping[str, BaseTeacher]  # by name. The one under `teacher` has the empty name
    teacher_layers: TeacherLayers | None  # for the hidden-state loss
    reference: Reference | None

    @property
    def has_pairs(self) -> bool:
        """Whether samples come in twos: a chosen answer, and then the rejected one."""
        return self.batcher.samples_per_row == 2

    def fit_loss(self, loss: Loss, samples: Sequence[Sample]) -> Loss:
        """Returns the loss as it applies to a script's samples, and refuses those that lack what it needs."""
        check_tensor_names(samples)
        if self.has_pairs:
            _check_pairs(samples)
        terms = loss.objective.terms
        for index, sample in enumerate(samples):
            if sample.is_gold and not any(term.is_gold for term in terms):
                raise UserError(f"samples[{index}] is gold, and only loss.gold_ce_weight trains on those. Set it")
        scored = {index: sample for index, sample in enumerate(samples) if not sample.is_gold}
        terms = [term.for_samples(scored) if term.for_samples and scored else term for term in terms]
        for term in terms:
            term.check_samples(scored)
        return replace(loss, objective=replace(loss.objective, terms=terms))

    def prefetch(self, selection: Selection) -> None:
        """Starts, on other threads, the work on these samples that needs no device."""
        for part in self._parts(selection):
            samples = [selection.indices[place] for place in part.places]
            self.batcher.prefetch(selection.dataset, samples)
            if part.teacher is not None:
                self.teachers[part.teacher].prefetch(selection.dataset, samples)

    def build(
        self, selection: Selection, loss: Loss, modes: ForwardModes, only_for_gradient: bool = False
    ) -> BuiltCall:
        """Returns this rank's micro-batches. With `only_for_gradient`, samples that can have none are left out."""
        if len(self.teachers) > 1:
            self.prefetch(selection)  # so that servers work at the same time, and beside the local teachers
        is_skipped = np.zeros(len(selection.indices), bool)
        if only_for_gradient and loss.needs_only_advantages:
            is_skipped = _lacks_advantage(selection)

        batches: list[LossBatch] = []
        work = []
        for part in self._parts(selection, is_skipped):
            for batch in self._build_part(selection, part, loss):
                batches.append(replace(batch, batch=_with_mode(batch.batch, modes(len(batches)))))
            of_student = self.batcher.work(selection.dataset, [selection.indices[place] for place in part.places])
            of_teacher = None if part.teacher is None else self.teachers[part.teacher].last_work
            work.append(PartWork(of_student, part.teacher, of_teacher))

        if self.has_pairs:
            batches = with_pair_tensors(batches, selection.target_counts, self.student.mesh)
            if any(part.student.plan.splits_a_row for part in work):
                batches = with_pair_log_ratios(batches, len(selection.indices) // 2, self.student)
            else:
                batches = [replace(batch, has_whole_pairs=True) for batch in batches]
        return BuiltCall(batches, self._count(selection, is_skipped), work)

    def _count(self, selection: Selection, is_skipped: np.ndarray) -> Counts:
        """Returns what the terms are divided by."""
        targets = np.where(selection.is_gold, 0, selection.target_counts)
        by_sample = {"targets": targets * ~is_skipped, "skipped_targets": targets * is_skipped}
        by_sample["gold_tokens"] = selection.target_counts - targets
        by_sample["policy_tokens"] = targets.copy()
        for place, sample in enumerate(selection.in_memory):
            if "policy_mask" in sample.tensors and not sample.is_gold:
                assert isinstance(selection.dataset, SampleList)
                mask = selection.dataset.target_values(selection.indices[place], "policy_mask")
                by_sample["policy_tokens"][place] = np.count_nonzero(mask)
        return Counts(by_sample | (pair_counts(targets) if self.has_pairs else {}))

    def close(self) -> None:
        """Ends the work that `prefetch` has started."""
        for teacher in self.teachers.values():
            teacher.close()

    def _parts(self, selection: Selection, is_skipped: np.ndarray | bool = False) -> Iterator[_Part]:
        is_gold = selection.is_gold
        scored = np.flatnonzero(~(is_gold | is_skipped)).tolist()
        if scored and not self.teachers:
            yield _Part(scored, teacher=None)
        elif scored:
            samples = [selection.indices[place] for place in scored]
            for teacher, members in route(selection.dataset, samples, self.teachers).items():
                yield _Part([scored[member] for member in members], teacher)
        if is_gold.any():
            yield _Part(np.flatnonzero(is_gold).tolist(), teacher=None, is_gold=True)

    def _build_part(self, selection: Selection, part: _Part, loss: Loss) -> list[LossBatch]:
        dataset = selection.dataset
        samples = [selection.indices[place] for place in part.places]
        micro_batches = self.batcher.micro_batches(dataset, samples)
        batches = [LossBatch(batch, is_gold=part.is_gold) for batch in micro_batches]
        if isinstance(dataset, SampleList) and not part.is_gold:
            batches = [self._with_sample_tensors(batch, dataset, loss.objective.sample_tensors) for batch in batches]
        self.stopwatch.lap("data")
        if part.teacher is not None:
            batches = self._with_teacher(batches, Selection(dataset, samples), part.teacher, loss)
            self.stopwatch.lap("teacher")
        if needs_reference(loss.objective.terms) and not part.is_gold:
            batches = self._with_reference(batches, loss.objective.sampler_temperature)
            self.stopwatch.lap("reference")
        return [self._numbered_in_call(batch, part.places) for batch in batches]

    def _with_sample_tensors(self, loss_batch: LossBatch, dataset: SampleList, names: Sequence[str]) -> LossBatch:
        mesh = self.student.mesh
        if not mesh.is_last_stage:
            return loss_batch
        tensors = {}
        for name in names:
            # A micro-batch may have no samples, and still needs the tensor's shape and dtype.
            no_rows = next(sample.tensors[name][:0] for sample in dataset.samples if not sample.is_gold)
            rows = [dataset.target_values(sample, name) for sample in loss_batch.batch.samples]
            tensors[name] = to_device(torch.from_numpy(np.concatenate([no_rows, *rows])), mesh.device)
        return replace(loss_batch, sample_tensors=tensors)

    def _with_teacher(self, batches: list[LossBatch], part: Selection, name: str, loss: Loss) -> list[LossBatch]:
        """Adds the teacher's scores. Every stage takes part in the teacher's pass, and the last one gets them."""
        micro_batches = [batch.batch for batch in batches]
        layers = self.teacher_layers if loss.needs_teacher_layers else None
        with layers.recording() if layers else nullcontext() as recorded:
            all_scores = self.teachers[name].score(*part, micro_batches, with_states=loss.needs_teacher_states)
        batches = list(batches)
        for index, scores in enumerate(all_scores):
            batches[index] = replace(batches[index], teacher=scores).with_tensors(**scores.metrics)
            if name:
                labels = micro_batches[index].labels
                assert labels is not None
                ones = torch.ones_like(labels, dtype=torch.float32)
                batches[index] = batches[index].with_tensors(**{f"{TEACHER_SHARE}/{name}": ones})
        if layers and recorded is not None:
            states = layers.deliver(recorded, *part, micro_batches)
            batches = [replace(batch, layer_states=own) for batch, own in zip(batches, states, strict=True)]
        return batches

    def _with_reference(self, batches: list[LossBatch], temperature: float) -> list[LossBatch]:
        assert self.reference is not None
        model, adapter = self.reference
        frozen = [_with_mode(batch.batch, ForwardMode(adapters=adapter.applies)) for batch in batches]
        batches = list(batches)
        with adapter.in_place_of_weights():
            for index, logprobs in enumerate(label_logprobs(model, frozen, temperature)):
                batches[index] = batches[index].with_tensors(reference_logprobs=logprobs)
        return batches

    @staticmethod
    def _numbered_in_call(loss_batch: LossBatch, places: list[int]) -> LossBatch:
        """Numbers the samples by their places in the call, where the batcher has numbered them within their part."""
        step_indices = [places[index] for index in loss_batch.batch.step_indices]
        return replace(loss_batch, batch=replace(loss_batch.batch, step_indices=step_indices))
