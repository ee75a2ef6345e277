"""A job as the planner sees it: its models, and how a layout divides a step's samples."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from stillhouse.core.config.schema import Config, TeacherConfig
from stillhouse.core.config.validation import terms_of
from stillhouse.core.data.step_plan import TARGETS_PER_TOKEN
from stillhouse.core.model.freezing import trainable_names
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.objectives.auxiliary_terms import compared_layers
from stillhouse.core.objectives.interface import LOGITS
from stillhouse.core.planning.activations import Activations
from stillhouse.core.planning.layout import CPU_MICRO_BATCH_TOKENS, Layout, ParallelDims
from stillhouse.core.planning.weights import FP32_BYTES, ModelWeights, count_parameters
from stillhouse.core.utils.device import DTYPES
from stillhouse.core.utils.user_code import arguments_of, import_function
from stillhouse.kernels.head.logits import CHUNK_DIVISOR
from stillhouse.kernels.head.vocabulary import CHUNK_ROWS

# The fp32 tensors of whole rows that are alive at once, for a term that takes a model's logits: the head's own, the
# term's copy and, as counted for an entropy, what the term makes of it in its forward and backward pass.
WHOLE_ROW_COPIES = {"student_logits": 7, "teacher_logits": 5}


class MicroBatches(NamedTuple):
    """One data-parallel replica's micro-batches in a step."""

    number: int
    tokens: int  # of each, before cp splits them


class PlannedTeacher(NamedTuple):
    """One of a job's teachers."""

    name: str
    settings: TeacherConfig
    spec: ModelSpec | None  # None if Stillhouse's layers do not run it here, as for a cache or a server
    shares_student: bool = False  # it runs in the student's layers: as the base under LoRA, or as a moving average


def _largest_with_own_layers(teachers: Sequence[PlannedTeacher]) -> PlannedTeacher | None:
    own = [(teacher, teacher.spec) for teacher in teachers if teacher.spec and not teacher.shares_student]
    if len(own) > 1:  # counting a large model's weights takes a while
        own.sort(key=lambda pair: -count_parameters(pair[1]))
    return own[0][0] if own else None


def _term_inputs(config: Config) -> list[Collection[str]]:
    """Returns the tensors that the user's terms take, and the reference model's if DPO or GRPO's KL needs them."""
    loss = config.loss
    inputs: list[Collection[str]] = []
    if loss.dpo_weight or (loss.policy_weight and loss.grpo.kl_weight):
        inputs.append(["reference_logprobs"])
    return inputs + [arguments_of(import_function(term.name, "loss.terms")).named for term in terms_of(config)]


class Workload:
    """One job. It assumes the worst of the data: every sample has `length` tokens, and all of them are targets.

    Args:
        config: The job's, resolved.
        student: The model that it trains or runs.
        teachers: All its teachers. The largest with layers of its own is `teacher`, which a layout may place.
        length: By default it is `model.max_seq_len`.
        row_targets: The most targets in a row. A chat that is a sample for each turn may have more than `length`.
        trainable: The names of the trained weights. By default they are all that the config does not freeze.
        has_images: Whether a model that can see gets images.
        term_inputs: The tensors that each loss term takes. By default they follow from the config.
    """

    def __init__(
        self,
        config: Config,
        student: ModelSpec,
        teachers: Sequence[PlannedTeacher] = (),
        *,
        length: int | None = None,
        row_targets: int = 0,
        trainable: Collection[str] | None = None,
        has_images: bool = True,
        term_inputs: Sequence[Collection[str]] | None = None,
    ) -> None:
        self.config = config
        self.teachers = teachers
        self.teacher = _largest_with_own_layers(teachers)
        self.compared_layers = compared_layers(config, student) if config.loss.hidden_weight else []
        self.teacher_hidden = self.teacher.spec.hidden if self.teacher and self.teacher.spec else student.hidden
        if self.compared_layers and self.teacher_hidden != student.hidden:
            student = replace(student, stream_projections=dict.fromkeys(self.compared_layers, self.teacher_hidden))
        self.student = student
        self.on_gpu = config.run.device != "cpu"
        precision = config.run.precision
        if precision == "auto":
            precision = "bf16" if self.on_gpu else "fp32"
        self.dtype = DTYPES[precision]
        self.length = length or config.model.max_seq_len
        # A pair's two samples stay on one replica.
        self._samples_per_row = max(2 if config.loss.dpo_weight else 1, math.ceil(row_targets / self.length))
        self.shares_prefixes = config.data.packing and config.data.share_prefixes
        self.trainable = set(trainable_names(student, config.model.freeze) if trainable is None else trainable)
        self.weights = ModelWeights(student, self.dtype, self.trainable, bool(config.model.quantize))
        self.has_images = has_images
        self.term_inputs = _term_inputs(config) if term_inputs is None else term_inputs
        self.has_reference = self.takes("reference_logprobs")

    def takes(self, name: str) -> bool:
        """Returns whether a loss term takes the tensor of this name."""
        return any(name in inputs for inputs in self.term_inputs)

    def local_samples(self, dp: int) -> int:
        """Returns the samples of a step that one of `dp` replicas works on."""
        return math.ceil(self.config.train.batch_size / dp) * self._samples_per_row

    def most_targets(self, dp: int, tokens: int) -> int:
        """Returns the most targets in a micro-batch of `tokens`. A shared token may predict one in each sample."""
        if not self.shares_prefixes:
            return tokens
        return min(TARGETS_PER_TOKEN * tokens, self.local_samples(dp) * self.length)

    def micro_batches(self, dp: int, budget: int | str) -> MicroBatches:
        if isinstance(budget, str):  # auto
            budget = self.length if self.on_gpu else CPU_MICRO_BATCH_TOKENS
        total_tokens = self.local_samples(dp) * self.length
        tokens = self.length
        if self.config.data.packing:
            # Shorter samples can fill the whole budget, and a longer one goes alone.
            tokens = max(self.length, min(budget, total_tokens))
        return MicroBatches(number=math.ceil(total_tokens / tokens), tokens=tokens)

    def student_micro_batches(self, layout: Layout) -> MicroBatches:
        budget = layout.micro_batch_tokens or self.config.train.micro_batch_tokens
        return self.micro_batches(layout.student.dp, budget)

    def teacher_dims(self, teacher: PlannedTeacher, layout: Layout) -> ParallelDims:
        student = layout.student
        if teacher.spec is None or teacher.shares_student:
            return student
        if teacher is self.teacher and layout.teacher is not None:
            return layout.teacher
        given = teacher.settings.parallel
        ep = given.ep or (student.ep if teacher.spec.experts else 1)
        return ParallelDims(student.gpus, given.tp or student.tp, pp=student.pp, ep=ep, zero=given.zero).beside(student)

    def activations(self, spec: ModelSpec, attention_path: str, *, tp: int = 1, cp: int = 1) -> Activations:
        has_softcap = any(attention.softcap is not None for attention in spec.attention_specs)
        has_dropout = spec.dropout.attention > 0
        prefers_sdpa = not has_softcap and (has_dropout or (self.on_gpu and self.dtype == torch.float32))
        return Activations(
            hidden=spec.hidden,
            tp=tp,
            cp=cp,
            sequence_parallel=self.config.parallel.sequence_parallel and tp > 1,
            element_bytes=self.dtype.itemsize,
            on_gpu=self.on_gpu,
            longest_document=self.length,
            keeps_scores=attention_path == "maths" or (has_softcap and has_dropout),
            uses_sdpa=attention_path == "sdpa" or (attention_path == "auto" and prefers_sdpa),
        )

    def vision_kept_bytes(self, spec: ModelSpec, recompute: Collection[str]) -> float:
        """Returns what a vision encoder that is trained keeps for backward, per token."""
        if spec.vision is None or not self.has_images:
            return 0.0
        tower = spec.vision.tower
        sizes = self.activations(tower, self.config.model.attention)
        tower_recompute = ["layer"] if "visual" in recompute else []
        return sum(sizes.kept(layer, tower_recompute) for layer in tower.layer_specs) * spec.vision.merge**2

    def vision_bytes(self, spec: ModelSpec, *, trains: bool, recompute: Collection[str] = ()) -> float:
        """Returns the vision encoder's bytes per token, if all are an image's and tp does not share them out."""
        if spec.vision is None or not self.has_images:
            return 0.0
        tower = spec.vision.tower
        sizes = self.activations(tower, self.config.model.attention)
        per_patch = max(sizes.kept(layer) + sizes.working(layer, backward=trains) for layer in tower.layer_specs)
        total = per_patch * spec.vision.merge**2
        if trains and not self.config.model.visual_activation_offloading:
            total += self.vision_kept_bytes(spec, recompute)
        return total

    def forward_bytes(self, spec: ModelSpec, attention_path: str, tp: int, cp: int, is_first_stage: bool) -> float:
        """Returns the bytes per token of a pass that keeps nothing for backward."""
        sizes = self.activations(spec, attention_path, tp=tp, cp=cp)
        largest_layer = max(sizes.working(layer, backward=False) + sizes.scores(layer) for layer in spec.layer_specs)
        if is_first_stage:
            return max(largest_layer, self.vision_bytes(spec, trains=False))
        return largest_layer

    def logit_bytes(self, tokens: float, tp: int) -> float:
        """Returns the bytes of the logits, which the head makes a chunk of rows at a time."""
        rows = min(tokens, CHUNK_ROWS["cuda" if self.on_gpu else "cpu"])
        return rows * self.student.vocab / tp * self.dtype.itemsize

    def whole_row_bytes(self, tokens: float, cp: int) -> float:
        """Returns what the terms that take whole rows of logits need, on a rank that has `tokens` tokens."""
        rows = min(tokens, CHUNK_ROWS["cuda" if self.on_gpu else "cpu"] / CHUNK_DIVISOR)
        if any(LOGITS.intersection(inputs) and "sample_indices" in inputs for inputs in self.term_inputs):
            rows = tokens * cp if cp > 1 else max(rows, self.length)  # such a term gets whole samples
        copies = sum(WHOLE_ROW_COPIES[name] for inputs in self.term_inputs for name in LOGITS.intersection(inputs))
        return copies * rows * self.student.vocab * FP32_BYTES
