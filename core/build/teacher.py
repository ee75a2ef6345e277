"""What a job knows about each of its teachers before any weight is read, and the checks on that.

`TeacherInputs` is all that the rest of `build/` sees of a teacher. `teacher_kinds.py` has a subclass for each kind.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from stillhouse.core.build.kind import RunKind, TeacherKind
from stillhouse.core.build.teacher_views import ModelVocabulary, check_view, open_view, template_difference
from stillhouse.core.checkpoint.fingerprint import digest_of
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config, TeacherConfig
from stillhouse.core.config.teacher_rules import (
    SELF,
    has_own_view,
    largest_top_k,
    map_teachers,
    needs_whole_tail,
    section_of,
    teachers_of,
    usual_top_k,
)
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.data.tokens.text_format import ChatStyle, TextFormat, vocabulary_digest
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.teacher.cache.manifest import Manifest, read_manifest
from stillhouse.core.teacher.data_parallel import ModelFiles
from stillhouse.core.teacher.interface import BaseTeacher
from stillhouse.core.teacher.new_tokens import NewTokens
from stillhouse.core.teacher.view import View
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh


class TeacherDegrees(NamedTuple):
    """The parallel degrees in which a teacher may differ from the student."""

    tp: int
    ep: int


@dataclass(frozen=True)
class TeacherContext:
    """What a job gives a teacher that it loads."""

    mesh: Mesh  # the student's
    dtype: torch.dtype
    scored_rows: int  # the rows of the student's vocabulary that the loss covers
    weights: Tensors  # the teacher's, still lazy; empty if it has none here
    micro_batch_tokens: int  # the teacher's
    scores_labels: bool  # whether the job reads each label's own log-probability beside a top-k
    needs_head: bool  # whether the job rebuilds the teacher's logits from its hidden states
    term_takes_logits: bool  # whether a loss term names `teacher_logits`, which needs the head too
    trains: bool
    data: "TeachersData"
    student: Transformer | None  # None in `stillhouse cache`
    student_batcher: MicroBatcher | None  # None there too
    model_options: Mapping[str, Any]  # those of `Transformer` that all models of the job share
    build_batcher: Callable[[Transformer, int], MicroBatcher]  # takes a model, and the tokens of a micro-batch
    build_student: Callable[[], Transformer]  # makes another model like the student, without weights


@dataclass(frozen=True)
class TeacherInputs(ABC):
    """One teacher of a job, as its small files describe it. A subclass says how its kind is checked and loaded."""

    name: str  # under `teachers`; empty for the one under `teacher`
    config: Config  # the run's, as if it had this teacher alone, under `teacher`
    kind: TeacherKind  # whether this process runs it, reads its cache, or leaves it to another
    vocab: int  # the rows of its head
    model: Pretrained | ModelFiles | None = None  # None when training from its cache
    manifest: Manifest | None = None  # when training from its cache
    tokenizer: Any = None
    is_aligned: bool = False  # it has another vocabulary, which is mapped onto the student's
    new_tokens: NewTokens = field(default_factory=dict)  # those that only the student has
    reads_new_tokens: bool = False  # the run uses some of those
    # These two say how it writes in the student's vocabulary. The student's own model adds nothing to that.
    chat_style: ChatStyle | None = None
    stop_ids: list[int] = field(default_factory=list)
    view: View | None = None  # None: it reads the student's tokens
    longest: int = 0  # the most tokens that it will read, as far as that is known before the run

    shares_student: ClassVar[bool] = False  # it runs in the student's layers
    has_local_weights: ClassVar[bool] = False  # they can be read here, and they run in `run.precision`

    @property
    def settings(self) -> TeacherConfig:
        return self.config.teacher

    @property
    def role(self) -> str:
        """Its name in the log."""
        return f"teacher {self.name}".strip()

    @property
    def native(self) -> Pretrained | None:
        """Its model, if Stillhouse's layers run that."""
        return self.model if isinstance(self.model, Pretrained) else None

    @property
    def running_spec(self) -> ModelSpec | None:
        """The spec of its model, if this process runs that in Stillhouse's layers."""
        return self.native.spec if self.native and self.kind == "live" else None

    @property
    def has_own_layers(self) -> bool:
        """Whether this process runs it in layers that are not the student's."""
        return self.running_spec is not None and not self.shares_student

    @property
    def is_mapped(self) -> bool:
        """Whether its top-k is mapped onto the student's whole vocabulary. Otherwise the two share their first rows."""
        return self.is_aligned or self.reads_new_tokens

    @property
    def may_give_states(self) -> bool:
        """Whether it gives hidden states, as far as is known. A transformers model also needs a plain head."""
        return self.has_local_weights and not self.is_mapped

    @property
    def reader_digest(self) -> str | None:
        """The digest of an aligned teacher's own tokenizer and chat template. Any other reads in the student's."""
        if not self.is_aligned or self.tokenizer is None:
            return None
        return digest_of([vocabulary_digest(self.tokenizer), self.tokenizer.chat_template])

    def rows(self, scored_rows: int) -> int:
        """Returns the rows of its head that it scores, where the student scores `scored_rows`."""
        if self.reads_new_tokens:  # its spare rows are no opinion on those
            return min([self.vocab, *self.new_tokens])
        return self.vocab if self.is_aligned else scored_rows

    def top_k(self, scored_rows: int) -> int:
        return min(self.settings.top_k or 0, self.rows(scored_rows))

    def weights(self) -> Tensors:
        """Downloads and returns its weights, which are still lazy. There are none unless this process runs it."""
        return self.model.weights() if self.model is not None and self.kind == "live" else {}

    def unplanned_elements(self) -> int:
        """Returns how many weights it holds on each last-stage rank that the planner does not know of."""
        return 0

    def memory_fixes(self, mesh: Mesh) -> list[str]:
        """Returns the settings of its own that would save memory in this process, and are not in use yet."""
        if self.kind != "live" or not self.has_local_weights:
            return []
        settings = self.settings
        is_base = settings.path == SELF and bool(self.config.model.lora.rank or self.config.model.lora.path)
        can_be_split = self.has_own_layers and not is_base
        section = section_of(self.name)
        fixes = {
            f"{section}.top_k=64": settings.top_k == 0,
            f"{section}.parallel.zero=3": can_be_split and mesh.stage.size > 1 and settings.parallel.zero < 3,
            f"a higher {section}.parallel.tp": can_be_split and mesh.world.size > 1,
            f"{section}.cache": settings.ema is None and not self.config.rollout.is_on_policy,
            f"{section}.quantize=nf4": can_be_split and not settings.quantize,
        }
        return [fix for fix, applies in fixes.items() if applies]

    def check_data(self, student: Pretrained, longest: int, has_images: bool) -> None:  # noqa: B027
        """Refuses data that it cannot score. `longest` is the most tokens that it will read."""

    @abstractmethod
    def load(self, context: TeacherContext) -> BaseTeacher:
        """Loads its weights, or connects to it. All ranks must call it together."""


def with_view(teacher: TeacherInputs, student: ModelVocabulary) -> TeacherInputs:
    if teacher.model is None:  # a cache holds what the view gave
        return teacher
    side = ModelVocabulary(teacher.tokenizer, teacher.model.stop_ids, teacher.vocab)
    return replace(teacher, view=open_view(teacher.settings, student, side, teacher.is_aligned))


@dataclass(frozen=True)
class TeachersData:
    """What a run's teachers will be asked to score."""

    datasets: Mapping[str, Dataset]
    teacher_count: int
    has_rollouts: bool

    def samples(self, teacher: TeacherInputs, dataset: Dataset) -> np.ndarray:
        """Returns the indices of all the dataset's samples that go to `teacher`."""
        if self.teacher_count == 1:
            return np.arange(len(dataset))
        return np.flatnonzero(dataset.teacher_names == teacher.name)

    def longest(self, teacher: TeacherInputs) -> int:
        """Returns the most tokens that the teacher will read. A rollout's answer counts in the student's tokens."""
        config = teacher.config
        longest = 0
        for split, dataset in self.datasets.items():
            samples = self.samples(teacher, dataset)
            is_rollout = self.has_rollouts and split == "train"
            if not is_rollout:
                samples = samples[dataset.target_counts[samples] > 0]
            if not len(samples):
                continue
            length = int((dataset.prompt_lengths if is_rollout else dataset.lengths)[samples].max())
            new_tokens = config.model.max_seq_len - length if is_rollout else 0
            if not config.rollout.has_episodes:
                new_tokens = min(new_tokens, config.rollout.max_new_tokens)
            if teacher.view is not None:
                length = check_view(teacher.view, dataset, samples.tolist(), is_rollout)
            longest = max(longest, length + new_tokens)
        return longest


def check_teacher_fits_data(teacher: TeacherInputs, student: Pretrained, data: TeachersData) -> int:
    """Refuses data that the teacher cannot score, and returns the most tokens that it will read."""
    train = data.datasets.get("train")
    if teacher.name and train is not None and not len(data.samples(teacher, train)):
        log.warning("teachers.%s has no effect on training: no sample of data.train names it", teacher.name)
    with_images = (dataset for dataset in data.datasets.values() if dataset.has_images)
    has_images = any(dataset.images(sample) for dataset in with_images for sample in data.samples(teacher, dataset))
    if has_images and teacher.is_aligned:
        raise UserError("The data has images, and teacher.align takes only text")
    warn_about_templates(teacher, data.datasets.values())
    longest = data.longest(teacher)
    teacher.check_data(student, longest, has_images)
    return longest


def warn_about_templates(teacher: TeacherInputs, datasets: Iterable[Dataset]) -> None:
    """Warns if the teacher reads chats in a template that is not its own."""
    parts = [part for dataset in datasets for part in dataset.parts if part.store.stats.counts["chat"]]
    if any(template_difference(teacher.chat_style, part.text_format) for part in parts):
        log.warning(
            "The chat templates differ, so the %s scores chats in a form that it was not trained on. "
            "Set %s.align=bytes to show it its own, or set data.chat_template to a file with the teacher's",
            *(teacher.role, section_of(teacher.name)),
        )


def teacher_degrees(config: Config, teacher: ModelSpec) -> TeacherDegrees:
    """Returns the teacher's tp and ep, which are the student's unless `teacher.parallel` gives others."""
    given = config.teacher.parallel
    usual_ep = config.parallel.ep if teacher.experts else 1
    return TeacherDegrees(tp=given.tp or config.parallel.tp, ep=given.ep or usual_ep)


def cache_folder(config: Config) -> Path:
    assert config.teacher.cache is not None
    return Path(config.teacher.cache).expanduser()


def _as_cached(config: Config) -> TeacherConfig:
    settings = config.teacher
    if settings.cache is None:
        return settings
    manifest = read_manifest(cache_folder(config))
    # Without a tail, a rare entry would have nothing to be folded into.
    keeps_every_entry = config.loss.tail == "renormalize" and (manifest is None or not manifest.min_prob)
    if keeps_every_entry and settings.min_prob == TeacherConfig().min_prob:
        settings = replace(settings, min_prob=0.0)
    if manifest is None:
        return replace(settings, top_k=settings.top_k or usual_top_k(settings))
    if settings.path is None and not has_own_view(settings):
        view: dict[str, Any] = manifest.view or {}
        settings = replace(settings, **view)
    return replace(settings, top_k=settings.top_k or manifest.top_k)


def with_cached_top_k(config: Config) -> Config:
    """Fills in an unset `teacher.top_k` from an existing cache and, if there is no `teacher.path`, its view too."""
    return map_teachers(config, _as_cached)


def warn_about_sparsity(config: Config, kind: RunKind) -> None:
    loss = config.loss
    top_k = largest_top_k(config)
    rollout = config.rollout
    # Rollouts correct sparse reverse KL for its tail.
    if top_k and loss.divergence == "reverse_kl" and kind.has_rollouts:
        reaches_every_token = rollout.temperature and not rollout.top_k and rollout.top_p == 1
        if loss.tail != "bucket" or not reaches_every_token:
            log.warning("Sparse reverse KL is biased unless loss.tail is bucket and the sampler can reach every token")
    elif top_k and needs_whole_tail(loss):
        names = {"reverse_kl": "reverse KL on fixed data", "jsd": "JSD", "total_variation": "total variation"}
        log.warning(
            "Sparse %s is biased: all that lies outside the teacher's top %d is scored as one lump. "
            "A live teacher with teacher.top_k=0 gives the exact loss",
            names.get(loss.divergence, f"forward KL at temperature {loss.temperature:g}"),
            top_k,
        )
    drops_entries = any(teacher.cache is not None and teacher.min_prob for teacher in teachers_of(config).values())
    if loss.tail == "renormalize" and drops_entries:
        log.warning("loss.tail=renormalize sees only the cached entries above teacher.min_prob, often far fewer than k")


def warn_about_stop_tokens(student: Pretrained, teacher: TeacherInputs, text_format: TextFormat) -> None:
    if not teacher.stop_ids or not student.stop_ids or set(student.stop_ids) & set(teacher.stop_ids):
        return
    if text_format.end_of_turn_id not in teacher.stop_ids:  # or else it is taught, and the export stops on both
        log.warning(
            "The student stops on token id %s and the teacher on %s, so it may not learn to stop",
            " or ".join(map(str, student.stop_ids)),
            " or ".join(map(str, teacher.stop_ids)),
        )
