"""Lists the layouts of a job, each with its memory, pipeline bubble and traffic, best first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, product

import numpy as np

from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import DEFAULT_TOP_K, resolve
from stillhouse.core.device import DTYPES
from stillhouse.core.model.flops import Flops
from stillhouse.core.model.freezing import trainable_names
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
    """Assumes the worst of the data: every sample has `model.max_seq_len` tokens, and all of them are targets."""

    def __init__(
        self, config: Config, student: ModelSpec, teacher: ModelSpec | None, gpus: int, per_node: int = 8
    ) -> None:
        config = self.config = resolve(config)
        self.student, self.teacher, self.gpus, self.per_node = student, teacher, gpus, per_node
        self.on_gpu, precision = config.run.device != "cpu", config.run.precision
        self.dtype = DTYPES[("bf16" if self.on_gpu else "fp32") if precision == "auto" else precision]
        self.length, self.trainable = config.model.max_seq_len, set(trainable_names(student, config.model.freeze))
        self.costs = [Flops.of(student, self.trainable), *([Flops.of(teacher)] if teacher else [])]
        self._held = cache(self._count_held)

    def _count_held(self, is_teacher: bool, tp: int, ep: int) -> list[Held]:
        if is_teacher and self.teacher:
            return held_by_part(self.teacher, tp, ep, self.dtype, (), bool(self.config.teacher.quantize))
        return held_by_part(self.student, tp, ep, self.dtype, self.trainable, bool(self.config.model.quantize))

    def _split(self, tp: int, pp: int, budget: int | None = None) -> tuple[int, int]:
        """A rank's micro-batches, and the tokens of each."""
        samples = math.ceil(self.config.train.batch_size / (self.gpus // (tp * pp)))
        budget = (budget or self.config.train.micro_batch_tokens or 0) * self.config.data.packing
        together = min(samples, max(1, budget // self.length))
        return math.ceil(samples / together), together * self.length

    def _activations(self, spec: ModelSpec, tp: int) -> Activations:
        split = self.config.parallel.sequence_parallel and tp > 1
        return Activations(spec, tp, split, self.dtype.itemsize, self.on_gpu, self.length)

    def _logit_bytes(self, tokens: int, tp: int) -> float:
        return min(tokens, CHUNK_ROWS["cuda" if self.on_gpu else "cpu"]) * self.student.vocab / tp * self.dtype.itemsize

    def _teacher_bytes(self, layout: Layout, stage: int) -> tuple[float, float]:
        """What stays through the step, and what its own pass needs on top."""
        teacher, spec, last = self.config.teacher, self.teacher, stage == layout.pp - 1
        count, tokens = self._split(layout.tp, layout.pp)
        k = DEFAULT_TOP_K if teacher.top_k is None else teacher.top_k
        row = 12 * k + 4 if k else spec.hidden * self.dtype.itemsize if spec else 0
        scores = count * tokens * row * last * bool(teacher.path or teacher.cache)
        if spec is None:
            return scores, 0.0
        parts, tp = self._held(True, layout.teacher_tp, layout.teacher_ep), layout.teacher_tp
        weights = _of_stage(parts, split_layers(spec, layout.pp), stage, layout.pp, spec.tied).weight_bytes
        weights += spec.vocab / layout.tp * spec.hidden * self.dtype.itemsize * (last and tp != layout.tp)
        sizes = self._activations(spec, tp)
        own_tokens = self._split(tp, layout.pp, teacher.parallel.micro_batch_tokens)[1]
        working = own_tokens * max(sizes.working(layer, False) for layer in {0, spec.layers - 1})
        return weights + scores, scores + max(working, self._logit_bytes(own_tokens, tp) * last)

    def stage_memory(self, layout: Layout, stage: int) -> dict[str, float]:
        spec, config, size, last = self.student, self.config, self.dtype.itemsize, stage == layout.pp - 1
        chunks, dp = split_layers(spec, layout.pp * layout.virtual_stages), self.gpus // (layout.tp * layout.pp)
        held = _of_stage(self._held(False, layout.tp, layout.ep), chunks, stage, layout.pp, spec.tied)
        state = {"adamw": 8, "sgd": 0, "none": 0}[config.optim.name] + 4 * (size < 4 and config.optim.name != "none")
        copies = 1 + bool(config.loss.policy_weight and config.loss.grpo.kl_weight and not spec.switches_to_base)
        memory = {"weights": held.weight_bytes * copies, "gradients": 4 * held.trained}
        memory["optimizer"] = state * (held.trained + held.trained_experts * (layout.ep - 1)) / dp

        (count, tokens), sizes = self._split(layout.tp, layout.pp), self._activations(spec, layout.tp)
        trained = [part.trained > 0 for part in self._held(False, layout.tp, layout.ep)]
        layers = range(max(0, trained.index(True) - 1), spec.layers)  # backward stops below the lowest that trains
        kinds = {(spec.is_sparse(n), spec.is_recurrent(n)): n for n in range(spec.layers)}  # a layer of each
        each = {kind: tokens * sizes.kept(n, layout.recompute) for kind, n in kinds.items()}
        by_chunk = [sum(each[spec.is_sparse(n), spec.is_recurrent(n)] for n in own if n in layers) for own in chunks]
        schedule = build_schedule(layout.pp, layout.virtual_stages, min(count, 4 * layout.pp), 0)[stage]
        changes = (by_chunk[a.work.chunk] * (-1 if a.work.backward else 1) for a in schedule if a.kind == "run")
        kept = 2 * tokens * sizes.stream if layout.offload else max(accumulate(changes))
        redone = (sizes.kept(n) - sizes.kept(n, layout.recompute) + sizes.working(n, True) for n in kinds.values())
        working, exact = tokens * max(redone), bool(self.teacher) and config.teacher.top_k == 0
        head = last * (self._logit_bytes(tokens, layout.tp) * (1 + exact) + tokens * spec.hidden * (4 + 3 * size))
        if not self.on_gpu:  # where the head's buffer is kept between calls
            working += last * self._logit_bytes(tokens, layout.tp) * (1 + exact)
        staying, passing = self._teacher_bytes(layout, stage)
        sampling = config.rollout.cache_gib * 2**30 * (config.rollout.mode == "colocated")
        # The student's layers, its head, the teacher's pass and the sampler each need their room at another time.
        phases = [(kept + working, 0.0, 0.0), (kept, head, 0.0), (0.0, 0.0, passing), (sampling, 0.0, 0.0)]
        activations, head, passing = max(phases, key=sum)
        return memory | {"activations": activations, "head": head, "teacher": staying + passing}

    def _traffic(
        self, spec: ModelSpec, tp: int, pp: int, ep: int, passes: int, chunks: int = 1
    ) -> list[tuple[float, bool]]:
        """Bytes that the passes send, and whether they leave the node."""
        count, tokens = self._split(tp, pp)
        stream = count * tokens * spec.hidden * self.dtype.itemsize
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
        count, tokens = self._split(tp, pp)
        bubble = (pp - 1) / (chunks * count + pp - 1)
        each = [c.count(np.array([self.length]), self.length) / self.length for c in self.costs]
        extra = next(more for parts, offload, more in SAVINGS if (parts, offload) == (layout.recompute, layout.offload))
        cost = each[0] * count * tokens / (tp * pp) * (1 + extra) / (1 - bubble)
        if self.teacher:
            traffic += self._traffic(self.teacher, layout.teacher_tp, pp, layout.teacher_ep, 1)
            count, tokens = self._split(layout.teacher_tp, pp, self.config.teacher.parallel.micro_batch_tokens)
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
