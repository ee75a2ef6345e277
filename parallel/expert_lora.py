"""LoRA on a layer's routed experts: two more grouped matmuls on the rows that are sorted by expert.

Each expert has an A and a B of its own. They are stored as PEFT stacks them, for E experts and rank r:

    A  [E * r, in]   expert e has the rows e * r + j
    B  [out, r * E]  expert e has the columns j * E + e

A rank holds those of its own experts, in the same order. Tensor parallelism shards them as `lora.py` describes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.builder import Adapter, WeightBuilder
from stillhouse.parallel.groups import Group
from stillhouse.parallel.lora import LORA_DOWN, LORA_UP
from stillhouse.parallel.weight import Weight


def tensor_prefix(stack: str, adapters: Mapping[str, Adapter]) -> str:
    """Returns what PEFT puts before the names of A and B, for the stack that transformers calls `stack`.

    PEFT wraps the experts' module once for each adapted stack, so the first of two lies inside the second.
    """
    module, _, name = stack.rpartition(".")
    is_inner = name == "gate_up_proj" and f"{module}.down_proj" in adapters
    return f"{module}.base_layer" if is_inner else module


@dataclass(frozen=True)
class ExpertAdapter:
    """Runs the adapters of this rank's experts for one stack. `kernels` is a twin of the grouped matmuls."""

    down: Weight  # [local experts * rank, local in]
    up: Weight  # [local out, rank * local experts]
    scale: float

    @property
    def weights(self) -> tuple[Weight, Weight]:
        return self.down, self.up

    def _downs(self, values: Tensor, experts: int) -> Tensor:
        """Returns a view of A or of its gradient, `[experts, rank, in]`."""
        return values.view(experts, -1, values.shape[1])

    def _ups(self, values: Tensor, experts: int) -> Tensor:
        """Returns a view of B or of its gradient, `[experts, rank, out]`. A matmul needs a contiguous copy."""
        return values.view(len(values), -1, experts).permute(2, 1, 0)

    def forward(self, kernels: ModuleType, rows: Tensor, ends: Tensor, out: Tensor) -> Tensor:
        """Adds to `out` `[rows, out]` in place. Returns the scaled low-rank activations, for backward."""
        experts = len(ends)
        downs = self._downs(self.down.read(), experts)
        ups = self._ups(self.up.read(), experts).contiguous()
        low_rank = kernels.multiply(rows, downs.mT, ends).mul_(self.scale)  # [rows, rank]
        kernels.add_product(out, low_rank, ups, ends)
        return low_rank

    def backward(
        self, kernels: ModuleType, rows: Tensor, low_rank: Tensor, ends: Tensor, grad: Tensor, grad_rows: Tensor | None
    ) -> None:
        """Adds to the gradients of A and B, and to that of the rows if it is wanted."""
        experts = len(ends)
        ups = self._ups(self.up.read(), experts).contiguous()
        grad_low_rank = kernels.multiply(grad, ups.mT, ends).mul_(self.scale)  # [rows, rank]
        if grad_rows is not None:
            kernels.add_product(grad_rows, grad_low_rank, self._downs(self.down.read(), experts), ends)
        if self.down.trainable:
            kernels.add_grads(rows, grad_low_rank, ends, self._downs(self.down.grad, experts).mT, None)
        if self.up.trainable:
            grad_ups = torch.zeros_like(ups, dtype=self.up.grad.dtype)
            kernels.add_grads(low_rank, grad, ends, grad_ups, None)
            self._ups(self.up.grad, experts).add_(grad_ups)


def _up_boxes(name: str, outputs: int, spans: Sequence[range], rank: int, experts: int, local: range) -> list[Box]:
    """Returns where this rank's B lies in the whole one: in the rows of `spans`, and the `local` experts' columns.

    PEFT's columns go by j first, so those of some experts lie in one run for each j.
    """
    # A run is a first column in the whole, a first column in the local tensor, and a width.
    runs = [(j * experts + local.start, j * len(local), len(local)) for j in range(rank)]
    if len(local) == experts:  # the runs then adjoin
        runs = [(0, 0, rank * experts)]
    boxes = []
    local_row = 0
    for span in spans:
        for column, local_column, width in runs:
            size = (len(span), width)
            boxes.append(Box(name, (outputs, rank * experts), (span.start, column), size, (local_row, local_column)))
        local_row += len(span)
    return boxes


def expert_adapter(
    build: WeightBuilder, stack: str, shape: Shape, local_outputs: Sequence[range], local_inputs: range
) -> ExpertAdapter | None:
    """Returns the adapter of the stored `stack`, if it has one. `shape` is `(experts, out, in)`."""
    target = build.peft_name(stack)
    adapter = build.adapters.get(target)
    if adapter is None:
        return None
    prefix = tensor_prefix(target, build.adapters)
    experts, outputs, inputs = shape
    rank = adapter.rank
    local = build.mesh.ep.share(experts)

    def add(size: Shape, boxes: list[Box], is_whole: bool) -> Weight:
        # Tensor parallelism splits one factor. Each rank holds the other whole, but gets only a term of its gradient.
        replicas = build.mesh.tp if is_whole else Group()
        return build.add(size, boxes, is_expert=True, replicas=replicas, partial_grad=True)

    down_size = (len(local) * rank, len(local_inputs))
    down_offset = (local.start * rank, local_inputs.start)
    down_box = Box(prefix + LORA_DOWN, (experts * rank, inputs), down_offset, down_size, (0, 0))
    down = add(down_size, [down_box], is_whole=len(local_inputs) == inputs)

    up_rows = sum(map(len, local_outputs))
    up_boxes = _up_boxes(prefix + LORA_UP, outputs, local_outputs, rank, experts, local)
    up = add((up_rows, rank * len(local)), up_boxes, is_whole=up_rows == outputs)
    return ExpertAdapter(down, up, adapter.scale)
