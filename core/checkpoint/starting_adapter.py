"""A LoRA student as it was at its start, which is its reference model and `teacher.path: self`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stillhouse.core.checkpoint.tensors import Tensors, load_boxes
from stillhouse.core.model.spec import STREAM_PROJECTIONS
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.lora import EMBEDDING_DOWN, LORA_UP, TOKEN_ROWS
from stillhouse.parallel.weight import Weight


@dataclass(frozen=True)
class StartingAdapter:
    """A frozen copy of the adapter's weights, which takes their place for a pass. The base is not copied."""

    applies: bool = False  # if not, the student started as its base, and the pass switches the adapters off
    values: dict[Weight, Tensor] = field(default_factory=dict)  # this rank's, and whole under ZeRO-3 too

    @staticmethod
    def load(model: Transformer, tensors: Tensors) -> "StartingAdapter":
        """Reads the adapter among a student's `tensors`. A new one, whose product is zero, needs no copy."""
        spec = model.spec
        factors = [tensor for name, tensor in tensors.items() if name.endswith((LORA_UP, EMBEDDING_DOWN))]
        has_rows = any(name.endswith(TOKEN_ROWS) for name in tensors)
        has_other_weights = spec.replaced or has_rows or any(adapter.dora for adapter in spec.adapters.values())
        if not has_other_weights and not any(factor.read_rows().any() for factor in factors):
            return StartingAdapter()
        values = {}
        for weight in model.weights:
            if spec.in_adapter(name := weight.boxes[0].name) and not name.startswith(STREAM_PROJECTIONS):
                values[weight] = torch.zeros(weight.shape, dtype=model.dtype, device=model.mesh.device)
                load_boxes(tensors, weight.views(values[weight]))
        return StartingAdapter(applies=True, values=values)

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        for weight, values in self.values.items():
            weight.stand_in = values
        try:
            yield
        finally:
            for weight in self.values:
                weight.stand_in = None
