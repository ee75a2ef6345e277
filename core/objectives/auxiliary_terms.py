"""The terms that do not go through the head: the routers' losses, the hidden-state loss, and some metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.config.schema import Config, FreezeConfig
from stillhouse.core.config.teacher_rules import hidden_layers_of
from stillhouse.core.model.batch import Routing, to_mesh_device
from stillhouse.core.model.freezing import frozen_names
from stillhouse.core.model.observer import Observer
from stillhouse.core.model.spec import ExpertLayers, ModelSpec, has_selection_bias, is_selection_bias
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.objectives.interface import AuxiliaryTerm, Counts, LossBatch, LossSums
from stillhouse.core.teacher.layer_states import LayerStates
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.kernels.autograd import also_minimize
from stillhouse.kernels.head.chunks import read_head
from stillhouse.kernels.head.dense import DenseHead
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.topk import find_topk
from stillhouse.kernels.head.vocabulary import select_passes
from stillhouse.parallel.collectives import all_reduce
from stillhouse.parallel.mesh import Mesh

LOSS_COLUMNS = 2  # a router's sums are its balance loss, its z-loss, and then each expert's tokens
DEFAULT_PAIRS = 4  # of layers, in the hidden-state loss


def _zero_sums(count: int, mesh: Mesh) -> Tensor:
    return torch.zeros(count, dtype=torch.float64, device=mesh.device)


@dataclass(frozen=True)
class RouterLosses(AuxiliaryTerm):
    """Sums the load-balancing loss, the z-loss and the experts' load, which each router computes for itself."""

    name = "routers"
    experts: ExpertLayers
    mesh: Mesh
    balance_weight: float
    z_weight: float
    moves_biases: bool = False  # whether `SelectionBiasUpdate` reads the experts' load

    @property
    def needs_every_sample(self) -> bool:
        return bool(self.balance_weight or self.z_weight or self.moves_biases)

    def begin(self, batches: Sequence[LossBatch], counts: Counts, scale: float) -> Tensor:
        """Asks the routers for their losses. A sample weighs as much as its share of the call's targets."""
        layers = len(self.experts.layers)
        step_targets = max(counts.total("targets") + counts.total("gold_tokens"), 1)
        for batch in (each.batch for each in batches):
            shares = np.array(batch.target_counts) / step_targets
            scales = (self.balance_weight * (scale / layers), self.z_weight * (scale / layers))
            batch.pack.routing = Routing.of(batch.token_rows, shares, batch.pack.local_rows, self.mesh, *scales)
        return _zero_sums(layers * (LOSS_COLUMNS + self.experts.count), self.mesh)

    def finish(self, batches: Sequence[LossBatch], sums: Tensor) -> Tensor:
        """Collects what the routers have left in the packs. The layers of other pipeline stages stay at zero."""
        layers = sorted(self.experts.layers)
        by_layer = sums.view(len(layers), -1)
        for routing in (each.batch.pack.routing for each in batches):
            assert routing is not None
            for layer, layer_sums in routing.metrics.items():
                by_layer[layers.index(layer)] += layer_sums
        return sums

    def metrics(self, totals: np.ndarray, counts: Counts) -> dict[str, float]:
        by_layer = totals.reshape(len(self.experts.layers), -1)
        balance_loss, z_loss = by_layer[:, :LOSS_COLUMNS].mean(0).tolist()
        tokens = by_layer[:, LOSS_COLUMNS:]
        if not tokens.any():  # no sample was computed
            return {}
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
    """Balances the experts without a loss (Wang et al., 2024, arXiv:2408.15664).

    After a step, it raises the selection bias of each expert that got fewer tokens than the mean, and lowers the
    others'. The tokens are counted over the whole step and all ranks, so every rank that holds a bias moves it alike.
    """

    model: Transformer
    rate: float
    names: frozenset[str]  # of the biases that move, on all pipeline stages

    def __call__(self, calls: Sequence[LossSums]) -> None:
        spec = self.model.spec
        assert spec.experts is not None
        totals = np.sum([call.others[RouterLosses.name] for call in calls], 0)
        tokens = totals.reshape(len(spec.experts.layers), -1)[:, LOSS_COLUMNS:]  # [layers with experts, experts]
        # The comparison is in whole numbers, so that an expert with exactly the mean stays where it is.
        directions = np.sign(tokens.sum(1, keepdims=True) - tokens * spec.experts.count)
        steps = to_mesh_device(self.rate * directions, self.model.mesh, torch.float32)
        steps_by_layer = dict(zip(spec.experts.layers, steps, strict=True))
        for weight in self.model.weights:
            name = weight.boxes[0].name
            if name in self.names and (layer := spec.names.layer_of(name)) is not None:
                weight.data.add_(steps_by_layer[layer])


def selection_bias_updates(model: Transformer, rate: float, freeze: FreezeConfig) -> list[SelectionBiasUpdate]:
    """Returns the update in a list, which is empty if no bias is to move."""
    if not rate or not has_selection_bias(model.spec.expert_specs.values()):
        return []
    biases = frozenset(filter(is_selection_bias, weight_shapes(model.spec))) - frozen_names(model.spec, freeze)
    if not biases:
        log.warning("loss.router_bias_rate has no effect: model.freeze covers every selection bias")
        return []
    return [SelectionBiasUpdate(model, rate, biases)]


def layer_index(layer: int, spec: ModelSpec, role: str) -> int:
    """Returns the index from 0 of an entry of `loss.hidden_layers`, which may count from the end."""
    if not -spec.layers <= layer < spec.layers:
        raise UserError(f"loss.hidden_layers: the {role} has no layer {layer}. Its layers are 0 to {spec.layers - 1}")
    return layer % spec.layers


def compared_layers(config: Config, student: ModelSpec) -> list[int]:
    """Returns the student's layers in the hidden-state loss. By default they are the last of each quarter."""
    given = {layer_index(entry.student, student, "student") for entry in hidden_layers_of(config)}
    ends = {math.ceil(part * student.layers / DEFAULT_PAIRS) - 1 for part in range(1, DEFAULT_PAIRS + 1)}
    return sorted(given or ends)


class _HiddenStateObserver(Observer):
    """Takes the hidden-state loss of one micro-batch, as its forward pass goes by."""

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
class HiddenStateLoss(AuxiliaryTerm):
    """Compares the student's and the teacher's residual streams, after chosen layers.

    For a pair of layers and a target token it is 1 - cos(P student, teacher), as in DistilBERT (Sanh et al., 2019,
    arXiv:1910.01108). P is a learned projection where the widths differ (Romero et al., 2014, arXiv:1412.6550). The
    loss is the mean over pairs and targets. It is taken on whichever pipeline stage has the student's layer.
    """

    name = "hidden"
    needs_teacher_layers = True
    model: Transformer
    pairs: int
    weight: float

    def begin(self, batches: Sequence[LossBatch], counts: Counts, scale: float) -> Tensor:
        total = _zero_sums(1, self.model.mesh)
        scale = self.weight * scale / (self.pairs * counts.divisor("targets"))
        for batch in batches:
            if batch.layer_states is not None:  # gold samples have no teacher
                batch.batch.pack.observer = _HiddenStateObserver(self.model, batch.layer_states, scale, total)
        return total

    def finish(self, batches: Sequence[LossBatch], sums: Tensor) -> Tensor:
        mesh = self.model.mesh
        # Under sequence parallelism, each tensor-parallel rank has seen only its own tokens.
        return all_reduce(sums, mesh.tp) if mesh.sequence_parallel else sums

    def metrics(self, totals: np.ndarray, counts: Counts) -> dict[str, float]:
        mean = float(totals[0]) / (self.pairs * counts.divisor("targets"))
        return {"loss": self.weight * mean, "hidden_loss": mean}


def compare_exactly(model: Transformer, batch: LossBatch, hidden: Tensor) -> dict[str, Tensor]:
    """Returns `kl`, `top1_agreement` and `acceptance`, each `[targets]`, over the whole vocabulary at temperature 1."""
    teacher = batch.teacher.states
    assert teacher is not None
    head = DenseHead(model.vocab(), select_passes("auto", hidden), teacher.hidden, teacher.vocab, DistillationOptions())
    outputs = read_head(hidden, head)
    return {
        "kl": outputs["exact_divergence"],
        "top1_agreement": outputs["exact_top1_agreement"],
        "acceptance": outputs["exact_acceptance"],
    }


@dataclass(frozen=True)
class ExactComparison(AuxiliaryTerm):
    """Reports `kl`, the forward KL, and `acceptance`, the sum of min(p, q), whatever the run's own loss is."""

    name = "exact"
    needs_teacher_states = True
    reported = ("kl", "acceptance")
    model: Transformer

    def begin(self, batches: Sequence[LossBatch], counts: Counts, scale: float) -> Tensor:
        return _zero_sums(len(self.reported), self.model.mesh)

    def at_head(self, batch: LossBatch, hidden: Tensor, sums: Tensor) -> None:
        by_target = compare_exactly(self.model, batch, hidden)
        sums += torch.stack([by_target[name].double().sum() for name in self.reported])

    def metrics(self, totals: np.ndarray, counts: Counts) -> dict[str, float]:
        return dict(zip(self.reported, (totals / counts.divisor("targets")).tolist(), strict=True))


@dataclass(frozen=True)
class TopKOverlap(AuxiliaryTerm):
    """Reports `topk_overlap`: the share of ids that are in both models' top k. It takes matmuls of its own."""

    name = "overlap"
    model: Transformer
    k: int
    stride: int = 16  # it looks at one target in so many, so that in training its matmuls cost little

    def begin(self, batches: Sequence[LossBatch], counts: Counts, scale: float) -> Tensor:
        return _zero_sums(2, self.model.mesh)  # of the shares, and the number of targets

    def at_head(self, batch: LossBatch, hidden: Tensor, sums: Tensor) -> None:
        teacher = batch.teacher
        share = batch.batch.target_share
        passes = select_passes("auto", hidden)
        rows = slice(-(share.rows.start or 0) % self.stride, None, self.stride)  # the same targets, whatever cp is
        if teacher.top is not None:
            teacher_ids = teacher.top.ids[share.rows][rows, : self.k]
        else:
            assert teacher.states is not None
            teacher_ids = find_topk(teacher.states.hidden[rows], teacher.states.vocab, self.k, 1.0, passes).ids
        student_ids = find_topk(hidden[rows], self.model.vocab(), self.k, 1.0, passes).ids
        ids = torch.cat([student_ids, teacher_ids], 1).sort(1).values
        is_in_both = (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)
        sums[0] += is_in_both.sum().double() / self.k
        sums[1] += len(ids)

    def metrics(self, totals: np.ndarray, counts: Counts) -> dict[str, float]:
        overlap, targets = totals.tolist()
        return {"topk_overlap": overlap / max(targets, 1)}
