"""The bytes that the student and its optimizers take on one rank."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from stillhouse.core.config.teacher_rules import is_exact
from stillhouse.core.model.freezing import is_visual
from stillhouse.core.model.transformer import quantizable_weights, weight_shapes
from stillhouse.core.optim.matrices import expert_parts
from stillhouse.core.optim.optimizer import ELEMENTWISE
from stillhouse.core.optim.param_groups import assign_groups
from stillhouse.core.planning.layout import Layout, ParallelDims
from stillhouse.core.planning.weights import FP32_BYTES
from stillhouse.core.planning.workload import Workload
from stillhouse.parallel.pipeline import build_schedule
from stillhouse.parallel.zero.owners import ROUND_ELEMENTS

MOMENTS = {"adamw": 2, "muon": 1, "sgd": 0, "none": 0}  # fp32 values for each trained element
SCALE_BYTES = 2  # of each element of a weight that is rounded to four bits
USERS_MOMENTS = 2  # a user's optimizer is taken to keep as many as AdamW
NEWTON_SCHULZ_COPIES = 3  # Muon's temporaries, as a multiple of one fp32 matrix


class _OptimizerBytes(NamedTuple):
    state: float
    update: float  # on top of that. Mapped optimizers take turns, and the others need nothing


class _OptimizerMemory:
    """Counts the optimizers' bytes, by the share of a pipeline stage's trained elements that each has."""

    def __init__(self, job: Workload) -> None:
        spec = job.student
        optim = job.config.optim
        if not job.trainable or not any(group.name for group in optim.groups):
            optim = replace(optim, groups=[])
        shapes = weight_shapes(spec)
        parts = expert_parts(spec)
        self._weights = job.weights
        self._elements: dict[int | None, Counter[str]] = defaultdict(Counter)  # by layer, and then by optimizer
        self._largest: Counter[str] = Counter()  # by optimizer: the elements of the largest tensor that it gets
        for name, group in assign_groups(spec, job.trainable & shapes.keys(), optim).items():
            elements = math.prod(shapes[name])
            self._elements[spec.names.layer_of(name)][group.optimizer] += elements
            one_part = elements // len(parts[name]) if name in parts else elements
            self._largest[group.optimizer] = max(self._largest[group.optimizer], one_part)
        self._rounded: Counter[int | None] = Counter()  # by layer: the trained elements that lie on the four-bit grid
        for name, weight in quantizable_weights(spec).items() if job.config.model.quantize_aware else ():
            if weight.is_rounded and name in job.trainable:
                self._rounded[spec.names.layer_of(name)] += math.prod(shapes[name])
        self._has_masters = job.dtype.itemsize < FP32_BYTES and set(self._largest) != {"none"}

    def on_stage(self, dims: ParallelDims, stage: int) -> _OptimizerBytes:
        counts = sum((self._elements[layer] for layer in self._weights.layers_on(dims, stage)), Counter[str]())
        if stage in (0, dims.pp - 1):
            counts += self._elements[None]  # the weights outside the layers
        elements = self._weights.on_stage(dims, stage).zero_slice(dims).trained  # that a rank updates
        has_peers = dims.gpus > dims.pp
        state = elements if self._has_masters else 0.0
        if rounded := sum(self._rounded[layer] for layer in self._weights.layers_on(dims, stage)):
            # Each of those has a scale, and a master in any precision.
            state += elements * rounded / counts.total() * (SCALE_BYTES / FP32_BYTES + (not self._has_masters))
        update = 0.0
        for name, count in counts.items():
            owned = elements * (count / counts.total())
            if name not in ELEMENTWISE:
                owned = max(owned, self._largest[name])  # some rank must own the largest tensor whole
                state += owned if has_peers else 0  # the owner's copy of the weights
                update = max(update, self._mapped_update(name, owned, has_peers))
            state += owned * MOMENTS.get(name, USERS_MOMENTS)
        return _OptimizerBytes(FP32_BYTES * state, FP32_BYTES * update)

    def _mapped_update(self, name: str, owned: float, has_peers: bool) -> float:
        """Returns the fp32 values that a mapped optimizer needs to update `owned` elements."""
        one_round = min(owned, max(ROUND_ELEMENTS, self._largest[name]))
        gradients = one_round if name == "muon" else owned
        # On a GPU, torch.optim's `foreach` updates make a temporary for all their tensors at once.
        temporaries = NEWTON_SCHULZ_COPIES * self._largest[name] if name == "muon" else owned
        buffers = 2 * one_round if has_peers else 0  # of the all-to-all
        return gradients + max(temporaries, buffers)


class StudentPeak(NamedTuple):
    """Bytes beyond the resident ones, at one moment of a step."""

    activations: float = 0.0
    head: float = 0.0
    weights: float = 0.0  # that ZeRO-3 has gathered
    gradients: float = 0.0  # that it has not yet reduced
    optimizer: float = 0.0  # that a mapped optimizer needs for its update


class _LayerBytes(NamedTuple):
    """The bytes that a layer needs for each token."""

    kept: float  # from forward until backward
    backward: float  # what backward needs on top for a moment, with all that it recomputes


class StudentMemory:
    """Counts the bytes of `job`'s student on one rank of any layout."""

    def __init__(self, job: Workload) -> None:
        self.job = job
        self._trains_vision = any(is_visual(job.student, name) for name in job.trainable)
        # A search asks for the same few of these thousands of times.
        self._optimizer_bytes = cache(_OptimizerMemory(job).on_stage)
        self._layer_bytes = cache(self._count_layer_bytes)
        self._schedule = cache(build_schedule)

    def resident_bytes(self, layout: Layout, stage: int) -> dict[str, float]:
        resident = self.job.weights.resident(layout.student, stage)
        # Under LoRA the reference is the same weights with the starting adapter. Otherwise it is a second copy.
        copies = 2 if self.job.has_reference and not self.job.student.adapters else 1
        return {
            "weights": resident.weight_bytes * copies,
            "gradients": resident.gradient_bytes,
            "optimizer": self._optimizer_bytes(layout.student, stage).state,
        }

    def _count_layer_bytes(self, tp: int, cp: int, recompute: tuple[str, ...]) -> list[_LayerBytes]:
        job = self.job
        sizes = job.activations(job.student, job.config.model.attention, tp=tp, cp=cp)
        layers = []
        for index, layer in enumerate(job.student.layer_specs):
            kept = sizes.kept(layer, recompute)
            recomputed = sizes.kept(layer) - kept
            if index in job.compared_layers:
                kept += sizes.compared(job.teacher_hidden)
            layers.append(_LayerBytes(kept=kept, backward=recomputed + sizes.working(layer, backward=True)))
        return layers

    def _layers(self, layout: Layout) -> list[_LayerBytes]:
        return self._layer_bytes(layout.student.tp, layout.student.cp, layout.recompute)

    def _kept_by_chunk(self, layout: Layout) -> list[float]:
        """Returns, per token, what a forward pass of each chunk of decoder layers keeps for backward."""
        layers = self._layers(layout)
        lowest = self.job.weights.lowest_backward_layer(layout.student)
        chunks = self.job.weights.chunk_layers(layout.student)
        return [sum(layers[layer].kept for layer in chunk if layer >= lowest) for chunk in chunks]

    def _at_fullest(self, by_chunk: list[float], layout: Layout, stage: int) -> float:
        """Returns the most that the stage's schedule holds at once, if each forward pass keeps its chunk's size."""
        dims = layout.student
        # With this many micro-batches a schedule has reached its steady state, so more would not raise the peak.
        scheduled = min(self.job.student_micro_batches(layout).number, 4 * dims.pp)
        held = 0.0
        fullest = 0.0
        for action in self._schedule(dims.pp, dims.virtual_stages, scheduled, 0)[stage]:
            if action.kind == "run":
                size = by_chunk[action.work.chunk]
                held += -size if action.work.backward else size
                fullest = max(fullest, held)
        return fullest

    def _kept_bytes(self, layout: Layout, stage: int) -> float:
        """Returns, per token, what the forward passes keep on the device, at the schedule's fullest moment."""
        job = self.job
        by_chunk = [0.0 if layout.offload else size for size in self._kept_by_chunk(layout)]
        by_chunk[0] += job.vision_bytes(job.student, trains=self._trains_vision, recompute=layout.recompute)
        fullest = self._at_fullest(by_chunk, layout, stage)
        if layout.offload:  # the layer that runs, and the one that is on its way
            fullest += 2 * max(layer.kept for layer in self._layers(layout))
        return fullest

    def pinned_bytes(self, layout: Layout, stage: int) -> float:
        """Returns what offloading keeps in host memory, at the fullest moment of the stage's schedule."""
        job = self.job
        offloads_vision = self._trains_vision and job.config.model.visual_activation_offloading
        if not (job.trainable and (layout.offload or offloads_vision)):
            return 0.0
        by_chunk = [size if layout.offload else 0.0 for size in self._kept_by_chunk(layout)]
        if offloads_vision:
            by_chunk[0] += job.vision_kept_bytes(job.student, layout.recompute)
        tokens = job.student_micro_batches(layout).tokens / layout.student.cp
        return tokens * self._at_fullest(by_chunk, layout, stage)

    def _bytes_beside_logits(self, tokens: float, targets: float, tp: int) -> float:
        """Returns what else the head needs: the last hidden states twice, and the targets' with their fp32 gradient."""
        job = self.job
        element_bytes = job.dtype.itemsize
        total = job.student.hidden * (2 * tokens * element_bytes + targets * (element_bytes + FP32_BYTES))
        if job.student.head_width > job.student.hidden:  # a copy of the head, with an adapter's columns
            total += job.student.vocab / tp * job.student.head_width * element_bytes
        if not job.on_gpu and element_bytes < FP32_BYTES:  # the CPU's matmuls first copy both operands to fp32
            head_elements = job.student.vocab / tp * job.student.hidden
            total += FP32_BYTES * (job.logit_bytes(targets, tp) / element_bytes + head_elements)
        return total

    def peak(self, layout: Layout, stage: int) -> StudentPeak:
        """Returns the fullest of four moments: in a layer, in the embedding, in the head, and in the update."""
        job = self.job
        dims = layout.student
        tokens = job.student_micro_batches(layout).tokens / dims.cp
        if job.trainable:
            kept = tokens * self._kept_bytes(layout, stage)
            working = tokens * max(layer.backward for layer in self._layers(layout))
        else:
            kept = 0.0
            working = tokens * job.forward_bytes(job.student, job.config.model.attention, dims.tp, dims.cp, stage == 0)

        logits = 0.0
        beside_logits = 0.0
        if stage == dims.pp - 1:
            targets = job.most_targets(dims.dp, job.student_micro_batches(layout).tokens) / dims.cp
            logits = job.logit_bytes(targets, dims.tp)
            beside_logits = self._bytes_beside_logits(tokens, targets, dims.tp) + job.whole_row_bytes(targets, dims.cp)
            if is_exact(job.config) or job.takes("teacher_logits"):
                logits *= 2  # the teacher's, beside the student's
        if not job.on_gpu:  # where the head's buffer is kept between calls
            working += logits

        # Beside the unit that runs, ZeRO-3 has gathered the next.
        units = job.weights.gathered_units(dims, stage)
        # Beside a layer's gradient, that of the unit above is being reduced.
        above = max(units.layer.gradient_bytes, units.head.gradient_bytes)
        if job.student.tied and dims.pp == 1:  # the head's waits for the embedding's part
            above = units.layer.gradient_bytes + units.head.gradient_bytes
        in_a_layer = StudentPeak(
            activations=kept + working,
            weights=2 * units.layer.weight_bytes,
            gradients=units.layer.gradient_bytes + above,
        )
        in_the_embedding = StudentPeak(
            activations=kept if dims.pp > 1 else 0.0,  # a pipeline has other micro-batches under way
            weights=units.embedding.weight_bytes,
            gradients=units.embedding.gradient_bytes + units.layer.gradient_bytes,
        )
        in_the_head = StudentPeak(
            activations=kept,
            head=logits + beside_logits,
            weights=units.head.weight_bytes + units.layer.weight_bytes,
            gradients=units.head.gradient_bytes,
        )
        in_the_update = StudentPeak(optimizer=self._optimizer_bytes(dims, stage).update)
        return max(in_a_layer, in_the_embedding, in_the_head, in_the_update, key=sum)
