"""Lists the layouts of a job, each with its memory, pipeline bubble and traffic, best first."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, product

import numpy as np

from stillhouse.core.config.schema import AUTO, Config
from stillhouse.core.config.validation import DEFAULT_TOP_K, resolve
from stillhouse.core.device import DTYPES
from stillhouse.core.model.flops import Flops
from stillhouse.core.model.freezing import is_visual, trainable_names
from stillhouse.core.model.layout import misfit, split_layers
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.planning.memory import Activations, Held, held_by_part
from stillhouse.kernels.head.vocabulary import CHUNK_ROWS
from stillhouse.parallel.schedule import build_schedule

# Recompute settings, with the share that each adds to a step's arithmetic. The last also offloads.
SAVINGS: list[tuple[tuple[str, ...], bool, float]] = [
    ((), False, 0.0),
    (("norm", "mlp_act"), False, 0.03),
    (("norm", "mlp"), False, 0.17),
    (("layer",), False, 0.33),
    (("layer",), True, 0.40),
]
# Only to weigh traffic against arithmetic when ranking: FLOPs in the time of one byte, within a node and between nodes.
FLOPS_PER_BYTE = 2_000, 10_000
USABLE = 0.9  # of a GPU's memory; the rest is left to the CUDA context, NCCL and the allocator's gaps
CPU_MICRO_BATCH_TOKENS = 1024  # what `auto` means there; docs/benchmarks.md has the measurement


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    ep: int = 1
    virtual_stages: int = 1
    recompute: tuple[str, ...] = ()
    offload: bool = False
    teacher_tp: int = 1
    teacher_ep: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    # None: the config's. Where that says auto, on a GPU, the least that a run could choose: one sample.
    micro_batch_tokens: int | None = None
    teacher_micro_batch_tokens: int | None = None


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    memory: dict[str, float]  # of the fullest rank, at its peak
    bubble: float
    bytes_sent: float  # by a rank in a step
    cost: float

    @property
    def total(self) -> float:
        return sum(self.memory.values())


def _of_stage(parts: list[Held], chunks: list[range], stage: int, pp: int, tied: bool) -> Held:
    own = [parts[1 + layer] for layers in chunks[stage::pp] for layer in layers]
    own += [parts[0]] * (stage == 0) + [parts[-1]] * (stage == pp - 1 and not (tied and pp == 1))
    return Held(*(sum(getattr(part, name) for part in own) for name in ("weight_bytes", "trained", "trained_experts")))


class Estimator:
    """Assumes the worst of the data: every sample has `length` tokens, and all of them are targets.

    By default that is `model.max_seq_len`, all that the config does not freeze is trained, and a model that
    can see gets images.
    """

    def __init__(
        self,
        config: Config,
        student: ModelSpec,
        teacher: ModelSpec | None,
        gpus: int,
        per_node: int = 8,
        *,
        length: int | None = None,
        trainable: Collection[str] | None = None,
        has_images: bool = True,
    ) -> None:
        config = self.config = resolve(config)
        self.student, self.teacher, self.gpus, self.per_node = student, teacher, gpus, per_node
        self.on_gpu, precision = config.run.device != "cpu", config.run.precision
        self.dtype = DTYPES[("bf16" if self.on_gpu else "fp32") if precision == "auto" else precision]
        self.length = length or config.model.max_seq_len
        self.trainable = set(trainable_names(student, config.model.freeze) if trainable is None else trainable)
        self.has_images = has_images
        self.costs = [Flops.of(student, self.trainable), *([Flops.of(teacher)] if teacher else [])]
        self._held = cache(self._count_held)

    def _count_held(self, is_teacher: bool, tp: int, ep: int) -> list[Held]:
        if is_teacher and self.teacher:
            return held_by_part(self.teacher, tp, ep, self.dtype, (), bool(self.config.teacher.quantize))
        return held_by_part(self.student, tp, ep, self.dtype, self.trainable, bool(self.config.model.quantize))

    def _samples(self, tp: int, pp: int) -> int:
        """Of a step, on one rank."""
        return math.ceil(self.config.train.batch_size / (self.gpus // (tp * pp)))

    def _split(self, layout: Layout, for_teacher: bool = False) -> tuple[int, int]:
        """A rank's micro-batches, and the tokens of each."""
        config = self.config
        if for_teacher:
            samples = self._samples(layout.teacher_tp, layout.pp)
            budget = layout.teacher_micro_batch_tokens or config.teacher.parallel.micro_batch_tokens
        else:
            samples = self._samples(layout.tp, layout.pp)
            budget = layout.micro_batch_tokens or config.train.micro_batch_tokens
        if budget == AUTO:
            budget = self.length if self.on_gpu else CPU_MICRO_BATCH_TOKENS
        # Shorter samples can fill the whole budget, and a longer one goes alone.
        tokens = max(self.length, min(budget if config.data.packing else 0, samples * self.length))
        return math.ceil(samples * self.length / tokens), tokens

    def _activations(self, spec: ModelSpec, tp: int, attention: str) -> Activations:
        split = self.config.parallel.sequence_parallel and tp > 1
        lacks_kernel = spec.attention_softcap is not None and (not self.on_gpu or spec.dropout.attention > 0)
        keeps_scores = attention == "maths" or lacks_kernel
        return Activations(spec, tp, split, self.dtype.itemsize, self.on_gpu, self.length, keeps_scores)

    def _vision_bytes(self, spec: ModelSpec, layout: Layout, trains: bool) -> float:
        """For each token of a micro-batch, if all are an image's. Tensor-parallel ranks may not share them evenly."""
        if spec.vision is None or not self.has_images:
            return 0.0
        tower = self._activations(spec.vision.tower, 1, self.config.model.attention)
        per_patch = tower.kept(0) + tower.working(0, trains)
        if trains and not self.config.model.visual_activation_offloading:
            per_patch += spec.vision.tower.layers * tower.kept(0, ["layer"] if "visual" in layout.recompute else [])
        return per_patch * spec.vision.merge**2

    def _logit_bytes(self, tokens: int, tp: int) -> float:
        return min(tokens, CHUNK_ROWS["cuda" if self.on_gpu else "cpu"]) * self.student.vocab / tp * self.dtype.itemsize

    def _score_bytes(self, layout: Layout, stage: int) -> float:
        """The teacher's scores of a whole step, which wait on the last stage."""
        teacher = self.config.teacher
        if stage < layout.pp - 1 or not (teacher.path or teacher.cache):
            return 0.0
        k = DEFAULT_TOP_K if teacher.top_k is None else teacher.top_k
        row = 12 * k + 4 if k else self.teacher.hidden * self.dtype.itemsize if self.teacher else 0
        return self._samples(layout.tp, layout.pp) * self.length * row

    def _chunks(self, layout: Layout) -> list[range]:
        count = layout.pp * layout.virtual_stages
        return split_layers(self.student, count, layout.first_stage_layers, layout.last_stage_layers)

    def resident_bytes(self, layout: Layout, stage: int) -> dict[str, float]:
        """What stays through the whole step."""
        spec = self.student
        config = self.config
        size = self.dtype.itemsize
        dp = self.gpus // (layout.tp * layout.pp)
        held = _of_stage(self._held(False, layout.tp, layout.ep), self._chunks(layout), stage, layout.pp, spec.tied)
        state = {"adamw": 8, "sgd": 0, "none": 0}[config.optim.name] + 4 * (size < 4 and config.optim.name != "none")
        copies = 1 + bool(config.loss.policy_weight and config.loss.grpo.kl_weight and not spec.switches_to_base)
        memory = {"weights": held.weight_bytes * copies, "gradients": 4 * held.trained}
        memory["optimizer"] = state * (held.trained + held.trained_experts * (layout.ep - 1)) / dp
        memory["teacher"] = self._score_bytes(layout, stage)
        if teacher := self.teacher:
            parts = self._held(True, layout.teacher_tp, layout.teacher_ep)
            layers = split_layers(teacher, layout.pp)
            memory["teacher"] += _of_stage(parts, layers, stage, layout.pp, teacher.tied).weight_bytes
            if stage == layout.pp - 1 and layout.teacher_tp != layout.tp:  # its head again, cut as the student's is
                memory["teacher"] += teacher.vocab / layout.tp * teacher.hidden * size
        return memory

    def _forward_bytes(self, spec: ModelSpec, sizes: Activations, layout: Layout, stage: int) -> float:
        """For each token of a pass that keeps nothing."""
        layers = max(sizes.working(layer, False) + sizes.scores for layer in {0, spec.layers - 1})
        return max(layers, self._vision_bytes(spec, layout, False) if stage == 0 else 0)

    def teacher_peak(self, layout: Layout, stage: int) -> float:
        """What the teacher's own pass needs beyond the resident bytes."""
        if self.teacher is None:
            return 0.0
        _, tokens = self._split(layout, for_teacher=True)
        sizes = self._activations(self.teacher, layout.teacher_tp, self.config.teacher.attention)
        working = tokens * self._forward_bytes(self.teacher, sizes, layout, stage)
        logits = self._logit_bytes(tokens, layout.teacher_tp) if stage == layout.pp - 1 else 0
        return self._score_bytes(layout, stage) + max(working, logits)

    def _training_bytes(self, layout: Layout, stage: int, sizes: Activations) -> tuple[float, float]:
        """What forward passes keep for backward, at the schedule's fullest, and what one layer needs on top."""
        spec = self.student
        count, tokens = self._split(layout)
        trained = [part.trained > 0 for part in self._held(False, layout.tp, layout.ep)]
        layers = range(max(0, trained.index(True) - 1), spec.layers)  # backward stops below the lowest that trains
        kinds = {(spec.is_sparse(n), spec.is_recurrent(n)): n for n in range(spec.layers)}  # a layer of each
        each = {kind: tokens * sizes.kept(n, layout.recompute) for kind, n in kinds.items()}
        by_chunk = [
            0 if layout.offload else sum(each[spec.is_sparse(n), spec.is_recurrent(n)] for n in own if n in layers)
            for own in self._chunks(layout)
        ]
        by_chunk[0] += tokens * self._vision_bytes(spec, layout, any(is_visual(spec, name) for name in self.trainable))
        schedule = build_schedule(layout.pp, layout.virtual_stages, min(count, 4 * layout.pp), 0)[stage]
        changes = (by_chunk[a.work.chunk] * (-1 if a.work.backward else 1) for a in schedule if a.kind == "run")
        kept = max(accumulate(changes))
        if layout.offload:  # the layer that runs, and the one that is on its way
            kept += 2 * max(each.values())
        redone = (sizes.kept(n) - sizes.kept(n, layout.recompute) + sizes.working(n, True) for n in kinds.values())
        return kept, tokens * max(redone)

    def student_peak(self, layout: Layout, stage: int) -> tuple[float, float]:
        """The activations' bytes and the head's, at the moment when their sum is largest."""
        spec = self.student
        size = self.dtype.itemsize
        _, tokens = self._split(layout)
        sizes = self._activations(spec, layout.tp, self.config.model.attention)
        if self.trainable:
            kept, working = self._training_bytes(layout, stage, sizes)
        else:
            kept = 0.0
            working = tokens * self._forward_bytes(spec, sizes, layout, stage)
        if stage < layout.pp - 1:
            return kept + working, 0.0
        is_exact = bool(self.teacher) and self.config.teacher.top_k == 0
        logits = self._logit_bytes(tokens, layout.tp) * (1 + is_exact)
        if not self.on_gpu:  # where the head's buffer is kept between calls
            working += logits
        return max((kept + working, 0.0), (kept, logits + tokens * spec.hidden * (4 + 3 * size)), key=sum)

    def stage_memory(self, layout: Layout, stage: int) -> dict[str, float]:
        rollout = self.config.rollout
        # An automatic cache takes only what is spare.
        cache_bytes = rollout.cache_gib * 2**30 if rollout.mode == "colocated" and rollout.cache_gib != AUTO else 0.0
        # The student, the teacher's pass and the sampler each need their room at another time.
        phases = [(*self.student_peak(layout, stage), 0.0), (0.0, 0.0, self.teacher_peak(layout, stage))]
        activations, head, teacher_pass = max([*phases, (cache_bytes, 0.0, 0.0)], key=sum)
        memory = self.resident_bytes(layout, stage)
        teacher = memory.pop("teacher") + teacher_pass
        return memory | {"activations": activations, "head": head, "teacher": teacher}

    def _traffic(
        self, spec: ModelSpec, tp: int, pp: int, ep: int, passes: int, chunks: int = 1
    ) -> list[tuple[float, bool]]:
        """Bytes that the passes send, and whether they leave the node."""
        stream = self._samples(tp, pp) * self.length * spec.hidden * self.dtype.itemsize
        sparse = len(spec.experts.layers) if spec.experts else 0
        copies = spec.experts.per_token if spec.experts else 0
        return [
            (stream * (5 * passes - (passes == 1)) * spec.layers / pp * (tp - 1) / tp, tp > self.per_node),
            (stream * 2 * passes * copies * sparse / pp * (ep - 1) / ep, tp * ep > self.per_node),
            (stream * passes * chunks / tp * (pp > 1), self.gpus > self.per_node),
        ]

    def estimate(self, layout: Layout) -> Estimate:
        tp, pp, dp, chunks = layout.tp, layout.pp, self.gpus // (layout.tp * layout.pp), layout.virtual_stages
        memory = max((self.stage_memory(layout, stage) for stage in range(pp)), key=lambda parts: sum(parts.values()))
        traffic = self._traffic(self.student, tp, pp, layout.ep, 2, chunks)
        traffic.append((memory["gradients"] / 4 * (4 + self.dtype.itemsize) * (dp - 1) / dp, tp * dp > self.per_node))
        count, tokens = self._split(layout)
        bubble = (pp - 1) / (chunks * count + pp - 1)
        each = [c.count(np.array([self.length]), self.length) / self.length for c in self.costs]
        extra = next(more for parts, offload, more in SAVINGS if (parts, offload) == (layout.recompute, layout.offload))
        cost = each[0] * count * tokens / (tp * pp) * (1 + extra) / (1 - bubble)
        if self.teacher:
            traffic += self._traffic(self.teacher, layout.teacher_tp, pp, layout.teacher_ep, 1)
            count, tokens = self._split(layout, for_teacher=True)
            cost += each[1] * tokens / (layout.teacher_tp * pp) * (count + pp - 1)
        cost += sum(sent * FLOPS_PER_BYTE[far] for sent, far in traffic)
        return Estimate(layout, memory, bubble, sum(sent for sent, _ in traffic), cost)

    def _degrees(self, spec: ModelSpec, role: str, pp: int, chunks: int, quantized: bool) -> list[tuple[int, int]]:
        divisors = [degree for degree in range(1, self.gpus + 1) if self.gpus % degree == 0]
        tps = [1] if quantized else [degree for degree in divisors if degree <= self.per_node]
        return [
            (tp, ep) for tp, ep in product(tps, divisors) if not misfit(self.gpus, tp, pp, ep, chunks, {role: spec})
        ]

    def candidates(self, room: float) -> Iterator[Estimate]:
        """For each of the student's layouts, its cheapest settings that fit in `room`, or else its smallest."""
        for pp, chunks in product((n for n in range(1, 17) if self.gpus % n == 0), (1, 2)):
            teachers = [(1, 1)]
            if self.teacher:
                teachers = self._degrees(self.teacher, "teacher", pp, 1, bool(self.config.teacher.quantize))
            students = self._degrees(self.student, "model", pp, chunks, bool(self.config.model.quantize))
            for tp, ep in students if chunks == 1 or pp > 1 else ():
                found = []
                for teacher_tp, teacher_ep in teachers:
                    for parts, offload, _ in SAVINGS[: None if self.on_gpu else -1]:
                        layout = Layout(tp, pp, ep, chunks, parts, offload)
                        found.append(self.estimate(replace(layout, teacher_tp=teacher_tp, teacher_ep=teacher_ep)))
                        if found[-1].total <= room:
                            break
                yield min(found, key=lambda e: (0, e.cost) if e.total <= room else (1, e.total))
