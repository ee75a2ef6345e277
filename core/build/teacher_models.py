"""Builds a command's teachers on its mesh, whatever runs them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.models import build_batcher, build_model, shared_options
from stillhouse.core.build.sizing import Sizes
from stillhouse.core.build.teacher import TeacherInputs, address_of, cache_folder, teacher_degrees
from stillhouse.core.build.teacher_checks import check_context
from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.checkpoint.index import is_checkpoint, open_checkpoint
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.teacher_rules import about_teacher, section_of
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.model.transformer import Transformer, shard_weights
from stillhouse.core.monitoring.console import show_model
from stillhouse.core.objectives.objective import takes
from stillhouse.core.teacher.average import EMATeacher, MovingAverage, stored_average
from stillhouse.core.teacher.cache.reading import CachedTeacher, open_shards
from stillhouse.core.teacher.data_parallel import DataParallelScorer, ScoreOptions, SequenceScorer
from stillhouse.core.teacher.hf_model import HFModel, HFScorer
from stillhouse.core.teacher.interface import BaseTeacher
from stillhouse.core.teacher.live import LiveTeacher, ScoreColumns
from stillhouse.core.teacher.native import NativeTeacher
from stillhouse.core.teacher.served import connect
from stillhouse.core.teacher.view import ViewReader
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.core.utils.logging import log
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh


class Loaded(NamedTuple):
    scorer: LiveTeacher
    batcher: MicroBatcher | None = None  # that of a teacher in Stillhouse's layers


@dataclass(frozen=True)
class _Loader:
    """Every rank makes each call."""

    inputs: Inputs
    teacher: TeacherInputs
    mesh: Mesh  # the student's
    sizes: Sizes
    student_batcher: MicroBatcher | None

    @property
    def micro_batch_tokens(self) -> int:
        given = self.teacher.settings.parallel.micro_batch_tokens
        if given != AUTO:
            return given
        return self.sizes.teacher_micro_batch_tokens if self.teacher.has_own_layers else self.sizes.micro_batch_tokens

    @property
    def gives_logits(self) -> bool:
        return takes(self.inputs.losses.training, "teacher_logits")

    @property
    def needs_head(self) -> bool:
        """Only the exact loss, `teacher_logits` and evaluation do, and none can use that of another vocabulary."""
        inputs = self.inputs
        evaluates = inputs.kind.command in ("train", "eval") and any(split != "train" for split in inputs.datasets)
        return not self.teacher.is_aligned and (evaluates or self.gives_logits or not self.teacher.settings.top_k)

    def _columns(self, hidden: int) -> ScoreColumns:
        """As the student gets them."""
        inputs = self.inputs
        top_k = self.teacher.top_k(inputs.scored_rows)
        metrics = self.teacher.view.metric_names if self.teacher.view else ()
        # A rollout record holds the labels' scores, and the sampled reverse KL of a script's rollouts reads them.
        is_read = inputs.kind.command == "engine" and any(
            "teacher_logprobs" in t.inputs for t in inputs.losses.rollouts
        )
        return ScoreColumns(top_k, inputs.kind.has_rollouts or is_read, hidden, inputs.dtype, self.mesh.device, metrics)

    def _reader(self, max_length: int | None) -> ViewReader:
        return ViewReader(self.teacher.view, f"The {self.teacher.role}", max_length)

    def _in_own_layers(self, weights: Tensors) -> Transformer:
        inputs = self.inputs
        teacher = self.teacher
        settings = teacher.settings
        assert teacher.native is not None
        mesh = self.mesh
        degrees = teacher_degrees(teacher.config, teacher.native.spec)
        if degrees != (mesh.tp.size, mesh.ep.size):
            mesh = mesh.regrouped(degrees.tp, degrees.ep, inputs.config.parallel.sequence_parallel)
        options: dict[str, Any] = shared_options(inputs) | {"scored_rows": teacher.rows(inputs.scored_rows)}
        model = Transformer(
            teacher.native.spec,
            mesh,
            inputs.dtype,
            quantized=bool(settings.quantize),
            attention=settings.attention,
            **options,
        )
        shard_weights(model, settings.parallel.zero)
        show_model(self.teacher.role, teacher.native.name, model)
        load_weights(model, weights)
        return model

    def _scoring_with(
        self,
        model: Transformer,
        head: Callable[[], VocabShard] | None,
        adapters: bool = True,
        average: MovingAverage | None = None,
    ) -> Loaded:
        spec = model.spec
        head_adapter = spec.adapter_on(spec.names.head)
        columns = self._columns(spec.hidden + (head_adapter.rank if head_adapter else 0))
        batcher = build_batcher(self.inputs, model, self.micro_batch_tokens)
        reader = self._reader(spec.max_positions if spec.names.positions else None)
        native: dict[str, Any] = {
            "model": model,
            "batcher": batcher,
            "reader": reader,
            "temperature": self.inputs.config.loss.temperature,
            "adapters": adapters,
            "columns": columns,
            "head": head,
            "student_batcher": self.student_batcher,
        }
        return Loaded(EMATeacher(average, **native) if average else NativeTeacher(**native), batcher)

    def native(self, weights: Tensors) -> Loaded:
        model = self._in_own_layers(weights)
        if not self.needs_head:
            return self._scoring_with(model, head=None)
        # A sharded teacher's head is whole only in its own passes, and the loss needs it in the student's.
        if not self.mesh.is_last_stage or (model.mesh.tp.size == self.mesh.tp.size and model.sharded is None):
            return self._scoring_with(model, model.vocab)
        rows = self.mesh.tp.share(model.scored_rows)
        weight = torch.empty(len(rows), model.spec.hidden, dtype=model.dtype, device=self.mesh.device)
        weights[model.spec.head_name].read_into(weight, (rows.start, 0))
        head = VocabShard(weight, rows.start, model.scored_rows, self.mesh.tp.handle, model.spec.logit_softcap)
        return self._scoring_with(model, lambda: head)

    def students_base(self, student: Transformer) -> Loaded:
        log.info("%s: the student without its adapters", self.teacher.role)
        return self._scoring_with(student, student.vocab, adapters=False)

    def students_average(self, student: Transformer) -> Loaded:
        def copied_head() -> VocabShard:
            """The loss reads it after the student has its own weights again."""
            head = student.vocab()
            return replace(head, weight=head.weight.clone())

        log.info("%s: a moving average of the student, with decay %g", self.teacher.role, self.teacher.settings.ema)
        average = MovingAverage(self.teacher.settings.ema or 0.0, self.teacher.name)
        return self._scoring_with(student, copied_head, average=average)

    def stored_average(self, weights: Tensors) -> Loaded:
        """For a job that only evaluates, and so has no buffers in which an average could take the weights' place."""
        model = build_model(self.inputs, self.mesh, role=self.teacher.role)
        load_weights(model, weights)
        return self._scoring_with(model, model.vocab)

    def _sequence_scorer(self) -> SequenceScorer:
        inputs = self.inputs
        teacher = self.teacher
        settings = teacher.settings
        rows = teacher.rows(inputs.scored_rows)
        options = ScoreOptions(teacher.top_k(inputs.scored_rows), inputs.config.loss.temperature, rows)
        if isinstance(teacher.model, HFModel):
            tokens = self.micro_batch_tokens if inputs.config.data.packing else 0
            return HFScorer(teacher.model, options, self.mesh.device, inputs.dtype, tokens)
        assert settings.path is not None
        return connect(address_of(settings, teacher.name), settings.path, options, teacher.tokenizer)

    def spread(self) -> Loaded:
        """Only the last pipeline stage holds a transformers model, or talks to a server."""
        mesh = self.mesh
        teacher = self.teacher
        is_served = teacher.engine == "server"

        def load() -> SequenceScorer:
            scorer = self._sequence_scorer()
            cure = "Raise the server's --max-model-len, or lower" if is_served else "Lower"
            check_context(str(teacher.settings.path), teacher.longest, scorer.max_length, f"{cure} model.max_seq_len")
            if not teacher.settings.top_k and scorer.head is None:
                raise UserError(
                    f"The exact loss needs a plain head, and that of {teacher.settings.path} is not. Set teacher.top_k"
                )
            if self.gives_logits and scorer.head is None:
                raise UserError(
                    f"loss.terms: teacher_logits needs a plain head, and that of {teacher.settings.path} is not. "
                    "Take teacher_topk and teacher_ids instead"
                )
            return scorer

        scorer = on_every_rank(mesh.host, lambda: load() if mesh.is_last_stage else None)
        plain_head = scorer.head if scorer and self.needs_head else None
        hidden = gather_objects(plain_head.weight.shape[1] if plain_head else 0, mesh.host)[-1]  # from the last stage

        def head() -> VocabShard:
            assert plain_head is not None
            total = self.inputs.scored_rows
            rows = mesh.tp.share(total)
            weight = plain_head.weight[rows.start : rows.stop]
            return VocabShard(weight, rows.start, total, mesh.tp.handle, plain_head.softcap)

        if is_served:
            log.info("%s: %s, on the server at %s", teacher.role, teacher.settings.path, teacher.settings.url)
        reader = self._reader(scorer.max_length if scorer else None)
        return Loaded(
            DataParallelScorer(
                scorer, reader, mesh, self._columns(hidden), head if hidden else None, self.student_batcher
            )
        )


def load_scorer(
    inputs: Inputs,
    teacher: TeacherInputs,
    mesh: Mesh,
    sizes: Sizes,
    weights: Tensors,
    student: Transformer | None = None,
    trains: bool = False,
    student_batcher: MicroBatcher | None = None,
) -> Loaded:
    """`student` is for a teacher that shares its layers, and `weights` for one that has its own."""
    loader = _Loader(inputs, teacher, mesh, sizes, student_batcher)
    with about_teacher(teacher.name):
        if teacher.native is None:
            return loader.spread()
        if not teacher.shares_student:
            return loader.native(weights)
        assert student is not None
        if teacher.settings.ema is None:
            return loader.students_base(student)
        return loader.students_average(student) if trains else loader.stored_average(weights)


def _open_cached(inputs: Inputs, teacher: TeacherInputs, batcher: MicroBatcher) -> CachedTeacher:
    manifest = teacher.manifest
    assert manifest is not None
    folder = cache_folder(teacher.config)
    shards = open_shards(
        folder, manifest, inputs.datasets, partial(inputs.teachers_data.samples, teacher), batcher.mesh
    )
    log.info("%s: the top %d of %s, from %s", teacher.role, manifest.top_k, manifest.teacher_names[0], folder)
    return CachedTeacher(shards, manifest, batcher)


@dataclass(frozen=True)
class Teachers:
    """Those that run here, are asked from here, or are read from a cache."""

    by_name: dict[str, BaseTeacher] = field(default_factory=dict)
    averages: list[MovingAverage] = field(default_factory=list)
    resizable: dict[str, MicroBatcher] = field(default_factory=dict)  # by config key, where that is `auto`


def load_teachers(
    inputs: Inputs,
    student: Transformer,
    batcher: MicroBatcher,
    sizes: Sizes,
    weights: Mapping[str, Tensors],
    trains: bool,
) -> Teachers:
    """`batcher` is the student's, and `weights` are by the teacher's name."""
    teachers = Teachers()
    for teacher in inputs.teachers:
        name = teacher.name
        settings = teacher.settings
        if teacher.kind == "cache":
            teachers.by_name[name] = _open_cached(inputs, teacher, batcher)
        if teacher.kind != "live":
            continue
        loaded = load_scorer(inputs, teacher, student.mesh, sizes, weights[name], student, trains, batcher)
        teachers.by_name[name] = loaded.scorer
        if loaded.batcher is not None and settings.parallel.micro_batch_tokens == AUTO:
            teachers.resizable[f"{section_of(name)}.parallel.micro_batch_tokens"] = loaded.batcher
        if isinstance(loaded.scorer, EMATeacher):
            teachers.averages.append(loaded.scorer.average)
    return teachers


def evaluated_teacher_weights(inputs: Inputs, student: Tensors, checkpoint: Path) -> dict[str, Tensors]:
    """`Inputs.teacher_weights`, to evaluate the trained weights `student`, whose checkpoint may still be there."""
    weights = inputs.teacher_weights()
    for teacher in inputs.teachers:
        if teacher.settings.ema is None:
            continue
        average = stored_average(open_checkpoint(checkpoint).tensors, teacher.name) if is_checkpoint(checkpoint) else {}
        if not average:
            log.warning("%s held the moving average and is gone, so the teacher is the model itself", checkpoint)
        weights[teacher.name] = student | average
    return weights
