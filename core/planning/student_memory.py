"""The bytes that the student and its optimizers take on one rank."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from stillhouse.core.config.teacher_rules import is_exact
from stillhouse.core.model.freezing import is_visual
from stillhouse.core.model.layout import split_layers
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.optim.matrices import expert_parts
from stillhouse.core.optim.optimizer import ELEMENTWISE
from stillhouse.core.optim.param_groups import assign_groups
from stillhouse.core.planning.layout import Layout
from stillhouse.core.planning.weights import FP32_BYTES, GatheredUnits, HeldWeights, ModelWeights, Sharding
from stillhouse.core.planning.workload import Workload
from stillhouse.parallel.pipeline import build_schedule
from stillhouse.parallel.zero.owners import ROUND_ELEMENTS

MOMENTS = {"adamw": 2, "muon": 1, "sgd": 0, "none": 0}  # fp32 values for each trained element
USERS_MOMENTS = 2  # a user's optimizer is taken to keep as many as AdamW
NEWTON_SCHULZ_COPIES = 3  # Muon's temporaries, as a multiple of one fp32 matrix


class OptimizerMemory:
    """Counts the optimizers' bytes, by the share of a pipeline stage's trained elements that each has.

    In each method, `layers` are the stage's, with None for the weights outside the layers. `elements` is how many a
    rank of the stage updates, and `ranks` how many ranks the stage has.
    """

    def __init__(self, job: Workload) -> None:
        spec = job.student
        optim = job.config.optim
        if not job.trainable or not any(group.name for group in optim.groups):
            optim = replace(optim, groups=[])
        shapes = weight_shapes(spec)
        parts = expert_parts(spec)
        self._elements: dict[int | None, Counter[str]] = defaultdict(Counter)  # by layer, and then by optimizer
        self._largest: Counter[str] = Counter()  # by optimizer: the elements of the largest tensor that it gets
        for name, group in assign_groups(spec, job.trainable & shapes.keys(), optim).items():
            elements = math.prod(shapes[name])
            self._elements[spec.names.layer_of(name)][group.optimizer] += elements
            one_part = elements // len(parts[name]) if name in parts else elements
            self._largest[group.optimizer] = max(self._largest[group.optimizer], one_part)
        self._has_masters = job.dtype.itemsize < FP32_BYTES and set(self._largest) != {"none"}

    def _updated(self, layers: Collection[int | None], elements: float) -> dict[str, float]:
        """Returns the elements that each optimizer updates on a rank. Some rank must own its largest tensor whole."""
        on_stage = sum((self._elements[layer] for layer in layers), Counter[str]())
        updated = {name: elements * (count / on_stage.total()) for name, count in on_stage.items()}
        return {name: even if name in ELEMENTWISE else max(even, self._largest[name]) for name, even in updated.items()}

    def resident_bytes(self, layers: Collection[int | None], elements: float, ranks: int) -> float:
        values = elements if self._has_masters else 0.0
        for name, updated in self._updated(layers, elements).items():
            values += updated * MOMENTS.get(name, USERS_MOMENTS)
            if name not in ELEMENTWISE and ranks > 1:
                values += updated  # the owner's copy of the weights
        return FP32_BYTES * values

    def update_bytes(self, layers: Collection[int | None], elements: float, ranks: int) -> float:
        """Returns what an update needs on top. Mapped optimizers take turns, and the others need nothing."""
        most = 0.0
        for name, owned in self._updated(layers, elements).items():
            if name in ELEMENTWISE:
                continue
            one_round = min(owned, max(ROUND_ELEMENTS, self._largest[name]))
            gradients = one_round if name == "muon" else owned
            # On a GPU, torch.optim's `foreach` updates make a temporary for all their tensors at once.
            temporaries = NEWTON_SCHULZ_COPIES * self._largest[name] if name == "muon" else owned
            buffers = 2 * one_round if ranks > 1 else 0  # of the all-to-all
            most = max(most, gradients + max(temporaries, buffers))
        return FP32_BYTES * most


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
    """Counts the student's bytes on one rank of any layout."""

    def __init__(self, job: Workload) -> None:
        self.job = job
        self._trains_vision = any(is_visual(job.student, name) for name in job.trainable)
        self._optimizers = OptimizerMemory(job)
        # A search asks for the same few of these thousands of times.
        self.weights = cache(self._count_weights)
        self._layer_bytes = cache(self._count_layer_bytes)
        self._schedule = cache(build_schedule)
        self._cached_optimizer_bytes = cache(self._count_optimizer_bytes)

    def _count_weights(self, tp: int, ep: int) -> ModelWeights:
        job = self.job
        quantized = bool(job.config.model.quantize)
        return ModelWeights.of(job.student, tp=tp, ep=ep, dtype=job.dtype, trainable=job.trainable, quantized=quantized)

    def _chunk_layers(self, layout: Layout) -> list[range]:
        chunks = layout.pp * layout.virtual_stages
        return split_layers(self.job.student, chunks, layout.first_stage_layers, layout.last_stage_layers)

    def sharding(self, layout: Layout) -> Sharding:
        return Sharding(layout.zero, ranks=layout.dp(self.job.gpus) * layout.cp, ep=layout.ep)

    def on_stage(self, layout: Layout, stage: int) -> HeldWeights:
        """Returns the weights of a rank of the stage, before ZeRO cuts them."""
        return self.weights(layout.tp, layout.ep).on_stage(self._chunk_layers(layout), stage, layout.pp)

    def compared_on_stage(self, layout: Layout, stage: int) -> int:
        """Returns how many of the stage's layers `loss.hidden_weight` compares."""
        if not self.job.compared_layers:
            return 0
        chunks = self._chunk_layers(layout)[stage :: layout.pp]
        return sum(layer in chunk for chunk in chunks for layer in self.job.compared_layers)

    def _count_optimizer_bytes(self, layers: tuple[int | None, ...], elements: float, pp: int) -> tuple[float, float]:
        ranks = self.job.gpus // pp
        memory = self._optimizers
        return memory.resident_bytes(layers, elements, ranks), memory.update_bytes(layers, elements, ranks)

    def _optimizer_bytes(self, layout: Layout, stage: int) -> tuple[float, float]:
        """Returns the bytes of the optimizers' state, and those that an update needs on top."""
        layers: list[int | None] = [
            layer for chunk in self._chunk_layers(layout)[stage :: layout.pp] for layer in chunk
        ]
        if stage in (0, layout.pp - 1):
            layers.append(None)
        elements = self.sharding(layout).slice_of(self.on_stage(layout, stage)).trained
        return self._cached_optimizer_bytes(tuple(layers), elements, layout.pp)

    def resident_bytes(self, layout: Layout, stage: int) -> dict[str, float]:
        sharding = self.sharding(layout)
        held = self.on_stage(layout, stage)
        resident = sharding.resident(held)
        # Under LoRA the reference is the same weights with the adapters switched off. Otherwise it is a second copy.
        copies = 2 if self.job.has_reference and not self.job.student.switches_to_base else 1
        return {
            "weights": resident.weight_bytes * copies,
            "gradients": resident.gradient_bytes,
            "optimizer": self._optimizer_bytes(layout, stage)[0],
        }

    def _count_layer_bytes(self, tp: int, cp: int, recompute: tuple[str, ...]) -> list[_LayerBytes]:
        job = self.job
        sizes = job.activations(job.student, job.config.model.attention, tp=tp, cp=cp)
        layers = []
        for index, layer in enumerate(job.student.layer_specs):
            kept = sizes.kept(layer, recompute)
            recomputed = sizes.kept(layer) - kept
            if index in job.compared_layers:
                kept += sizes.compared((job.teacher or job.student).hidden)
            layers.append(_LayerBytes(kept=kept, backward=recomputed + sizes.working(layer, backward=True)))
        return layers

    def _kept_by_chunk(self, layout: Layout) -> list[float]:
        """Returns, per token, what a forward pass of each chunk of decoder layers keeps for backward."""
        layers = self._layer_bytes(layout.tp, layout.cp, layout.recompute)
        lowest = self.weights(layout.tp, layout.ep).lowest_backward_layer
        return [sum(layers[layer].kept for layer in chunk if layer >= lowest) for chunk in self._chunk_layers(layout)]

    def _at_fullest(self, by_chunk: list[float], layout: Layout, stage: int) -> float:
        """Returns the most that the stage's schedule holds at once, if each forward pass keeps its chunk's size."""
        # With this many micro-batches a schedule has reached its steady state, so more would not raise the peak.
        scheduled = min(self.job.student_micro_batches(layout).number, 4 * layout.pp)
        held = 0.0
        fullest = 0.0
        for action in self._schedule(layout.pp, layout.virtual_stages, scheduled, 0)[stage]:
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
            fullest += 2 * max(layer.kept for layer in self._layer_bytes(layout.tp, layout.cp, layout.recompute))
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
        tokens = job.student_micro_batches(layout).tokens / layout.cp
        return tokens * self._at_fullest(by_chunk, layout, stage)

    def _whole_gradients_in_a_layer(self, layout: Layout, units: GatheredUnits) -> float:
        """Returns the bytes of a layer's gradient, and of that of the unit above, which is being reduced."""
        layer = units.layer.gradient_bytes
        head = units.head.gradient_bytes
        if self.job.student.tied and layout.pp == 1:  # the head's waits for the embedding's part
            return 2 * layer + head
        return layer + max(layer, head)

    def _bytes_beside_logits(self, tokens: float, tp: int) -> float:
        """Returns what else the head needs: three copies of the last hidden states, and their fp32 gradient."""
        job = self.job
        element_bytes = job.dtype.itemsize
        total = tokens * job.student.hidden * (3 * element_bytes + FP32_BYTES)
        if not job.on_gpu and element_bytes < FP32_BYTES:  # the CPU's matmuls first copy both operands to fp32
            head_elements = job.student.vocab / tp * job.student.hidden
            total += FP32_BYTES * (job.logit_bytes(tokens, tp) / element_bytes + head_elements)
        return total

    def peak(self, layout: Layout, stage: int) -> StudentPeak:
        """Returns the fullest of four moments: in a layer, in the embedding, in the head, and in the update."""
        job = self.job
        tokens = job.student_micro_batches(layout).tokens / layout.cp
        if job.trainable:
            kept = tokens * self._kept_bytes(layout, stage)
            layers = self._layer_bytes(layout.tp, layout.cp, layout.recompute)
            working = tokens * max(layer.backward for layer in layers)
        else:
            kept = 0.0
            attention_path = job.config.model.attention
            working = tokens * job.forward_bytes(job.student, attention_path, layout.tp, layout.cp, stage == 0)

        logits = 0.0
        beside_logits = 0.0
        if stage == layout.pp - 1:
            logits = job.logit_bytes(tokens, layout.tp)
            beside_logits = self._bytes_beside_logits(tokens, layout.tp) + job.whole_row_bytes(tokens, layout.cp)
            if is_exact(job.config) or job.takes("teacher_logits"):
                logits *= 2  # the teacher's, beside the student's
        if not job.on_gpu:  # where the head's buffer is kept between calls
            working += logits

        # Beside the unit that runs, ZeRO-3 has gathered the next.
        units = self.weights(layout.tp, layout.ep).gathered_units(self.sharding(layout), stage, layout.pp)
        in_a_layer = StudentPeak(
            activations=kept + working,
            weights=2 * units.layer.weight_bytes,
            gradients=self._whole_gradients_in_a_layer(layout, units),
        )
        in_the_embedding = StudentPeak(
            activations=kept if layout.pp > 1 else 0.0,  # a pipeline has other micro-batches under way
            weights=units.embedding.weight_bytes,
            gradients=units.embedding.gradient_bytes + units.layer.gradient_bytes,
        )
        in_the_head = StudentPeak(
            activations=kept,
            head=logits + beside_logits,
            weights=units.head.weight_bytes + units.layer.weight_bytes,
            gradients=units.head.gradient_bytes,
        )
        in_the_update = StudentPeak(optimizer=self._optimizer_bytes(layout, stage)[1])
        return max(in_a_layer, in_the_embedding, in_the_head, in_the_update, key=sum)
