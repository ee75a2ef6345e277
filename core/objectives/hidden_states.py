"""A loss between the student's and the teacher's residual streams, after chosen layers.

For a pair of layers and a target token it is 1 - cos(P student, teacher), as in DistilBERT (Sanh et al., 2019,
arXiv:1910.01108). P is a learned projection where the widths differ (Romero et al., 2014, arXiv:1412.6550). The step's
loss is the mean over pairs and targets. It is taken on whichever pipeline stage has the student's layer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.config.hidden_rules import hidden_layers_of
from stillhouse.core.config.schema import Config
from stillhouse.core.model.observer import Observer
from stillhouse.core.model.side_loss import also_minimize
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.interface import LossBatch
from stillhouse.core.teacher.layer_states import LayerStates
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.collectives import all_reduce

DEFAULT_PAIRS = 4


def layer_index(layer: int, spec: ModelSpec, role: str) -> int:
    if not -spec.layers <= layer < spec.layers:
        raise UserError(f"loss.hidden_layers: the {role} has no layer {layer}. Its layers are 0 to {spec.layers - 1}")
    return layer % spec.layers


def compared_layers(config: Config, student: ModelSpec) -> list[int]:
    """The student's. By default, the last of each of some equal parts."""
    given = {layer_index(entry.student, student, "student") for entry in hidden_layers_of(config)}
    ends = {math.ceil(part * student.layers / DEFAULT_PAIRS) - 1 for part in range(1, DEFAULT_PAIRS + 1)}
    return sorted(given or ends)


class _Comparison(Observer):
    """Takes the loss of one micro-batch, as its forward pass goes by."""

    def __init__(self, model: Transformer, teacher: LayerStates, scale: float, total: Tensor) -> None:
        self.layers = teacher.by_layer.keys()
        self._teacher = teacher
        self._scale = scale
        self._total = total
        self._projections = {
            layer.index: layer.stream_projection for chunk in model.chunks.values() for layer in chunk.layers
        }

    def layer_output(self, layer: int, before: Tensor, after: Tensor) -> Tensor:
        student = after[self._teacher.rows]  # [local targets, hidden]
        if (projection := self._projections[layer]) is not None:
            student = F.linear(student, projection.tracked())  # [local targets, teacher hidden]
        loss = (1 - F.cosine_similarity(student.float(), self._teacher.by_layer[layer].float())).sum()
        self._total += loss.detach()
        return also_minimize(after, loss * self._scale)


@dataclass(frozen=True)
class HiddenStateLoss:
    model: Transformer
    pairs: int
    weight: float

    def attach(self, batches: Sequence[LossBatch], targets: int, loss_scale: float) -> Tensor:
        """Has the batches' forward passes take the loss. They add its sum over tokens and pairs to the result."""
        total = torch.zeros(1, dtype=torch.float64, device=self.model.mesh.device)
        scale = self.weight * loss_scale / (self.pairs * max(targets, 1))
        for batch in batches:
            if batch.layer_states is not None:  # the rows' own answers beside rollouts have no teacher
                batch.batch.pack.observer = _Comparison(self.model, batch.layer_states, scale, total)
        return total

    def local_sums(self, total: Tensor) -> Tensor:
        """The same on all tensor-parallel ranks, which under sequence parallelism have each seen their own tokens."""
        mesh = self.model.mesh
        return all_reduce(total, mesh.tp) if mesh.sequence_parallel else total

    def metrics(self, totals: Sequence[float], targets: int) -> dict[str, float]:
        """With `loss`, the weighted one."""
        mean = totals[0] / (self.pairs * max(targets, 1))
        return {"loss": self.weight * mean, "hidden_loss": mean}
