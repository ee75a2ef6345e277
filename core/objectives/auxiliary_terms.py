"""The terms that do not go through the head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.config.hidden_rules import hidden_layers_of
from stillhouse.core.config.schema import Config, FreezeConfig
from stillhouse.core.model.batch import MicroBatch, Routing, place
from stillhouse.core.model.freezing import frozen_names
from stillhouse.core.model.observer import Observer
from stillhouse.core.model.spec import ExpertLayers, ModelSpec, has_selection_bias, is_selection_bias
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.objectives.interface import LossBatch, LossSums
from stillhouse.core.teacher.layer_states import LayerStates
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.kernels.autograd import also_minimize
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.mesh import Mesh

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


LOSS_COLUMNS = 2  # a layer's sums are its balance loss, its z-loss, and then each expert's tokens


def tokens_per_expert(totals: Sequence[float], experts: ExpertLayers) -> np.ndarray:
    """`[layers, experts]`, from the sum of all ranks' `RouterLosses.local_sums`."""
    return np.reshape(totals, (len(experts.layers), -1))[:, LOSS_COLUMNS:]


@dataclass(frozen=True)
class RouterLosses:
    experts: ExpertLayers
    mesh: Mesh
    balance_weight: float
    z_weight: float

    def attach(self, batches: Sequence[MicroBatch], targets: int, loss_scale: float) -> None:
        """Asks the routers for their losses. A sample weighs as much as its share of the step's `targets`."""
        layer_scale = loss_scale / len(self.experts.layers)
        for batch in batches:
            lengths = batch.pack.lengths
            samples = len(batch.samples)  # filler follows them
            shares = np.pad(batch.target_counts, (0, len(lengths) - samples)) / max(targets, 1)
            batch.pack.routing = Routing(
                place(shares, self.mesh, torch.float32),
                real_tokens=sum(lengths[:samples]),
                balance_scale=self.balance_weight * layer_scale,
                z_scale=self.z_weight * layer_scale,
            )

    def local_sums(self, batches: Sequence[MicroBatch]) -> Tensor:
        """Once the forward passes have run. The layers of other pipeline stages stay at zero."""
        layers = sorted(self.experts.layers)
        sums = torch.zeros(len(layers), LOSS_COLUMNS + self.experts.count, dtype=torch.float64, device=self.mesh.device)
        for batch in batches:
            assert batch.pack.routing is not None
            for layer, layer_sums in batch.pack.routing.metrics.items():
                sums[layers.index(layer)] += layer_sums
        return sums.flatten()

    def metrics(self, totals: Sequence[float]) -> dict[str, float]:
        """With `loss`, the weighted sum of both."""
        by_layer = np.reshape(totals, (len(self.experts.layers), -1))
        balance_loss, z_loss = by_layer[:, :LOSS_COLUMNS].mean(0).tolist()
        tokens = tokens_per_expert(totals, self.experts)
        load = tokens / tokens.mean(1, keepdims=True)
        return {
            "loss": self.balance_weight * balance_loss + self.z_weight * z_loss,
            "router_balance_loss": balance_loss,
            "router_z_loss": z_loss,
            "unused_experts": int((load == 0).sum()),
            "expert_load_max": float(load.max()),
            "expert_load_min": float(load.min()),
        }


@dataclass(frozen=True)
class SelectionBiasUpdate:
    """After a step, raises the bias of each expert that got fewer tokens than the mean, and lowers the others'.

    The tokens are counted over the whole step and all ranks, so every rank that holds a bias moves it alike.
    """

    model: Transformer
    rate: float
    names: frozenset[str]  # of the biases that move, on all pipeline stages

    def __call__(self, calls: Sequence[LossSums]) -> None:
        spec = self.model.spec
        assert spec.experts is not None
        totals = np.sum([call.others["routers"] for call in calls], 0).tolist()
        tokens = tokens_per_expert(totals, spec.experts)  # [layers with experts, experts]
        # In whole numbers, so that an expert with exactly the mean stays where it is.
        directions = np.sign(tokens.sum(1, keepdims=True) - tokens * spec.experts.count)
        steps = place(self.rate * directions, self.model.mesh, torch.float32)
        steps_by_layer = dict(zip(spec.experts.layers, steps, strict=True))
        for weight in self.model.weights:
            name = weight.boxes[0].name
            if name in self.names and (layer := spec.names.layer_of(name)) is not None:
                weight.data.add_(steps_by_layer[layer])


def selection_bias_updates(model: Transformer, rate: float, freeze: FreezeConfig) -> list[SelectionBiasUpdate]:
    """The update, or none if no bias is to move."""
    if not rate or not has_selection_bias(model.spec.expert_specs.values()):
        return []
    biases = frozenset(filter(is_selection_bias, weight_shapes(model.spec))) - frozen_names(model.spec, freeze)
    if not biases:
        log.warning("loss.router_bias_rate has no effect: model.freeze covers every selection bias")
        return []
    return [SelectionBiasUpdate(model, rate, biases)]
