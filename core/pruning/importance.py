"""Ranks a model's parts by their activations, in forward passes alone (Muralidharan et al., 2024, arXiv:2407.14679).

An activation x scores s(x) = sqrt(sum over samples of (mean over the sample's tokens of |x|)^2).

    part             its score
    MLP neuron       s of the down projection's input. In an expert, tokens that went elsewhere count as 0
    head             the L2 norm of s over its part of the output projection's input
    hidden channel   s of what each block reads, summed over the blocks
    layer            1 - cos(its input, its output), as a mean over tokens
    expert           the mean norm of its output, over the tokens that it got

Each rank adds what it sees into tables of the whole model's size, and the tables are summed at the end.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.batch import MicroBatch, to_mesh_device
from stillhouse.core.model.observer import Observer
from stillhouse.core.model.passes import forward_only
from stillhouse.core.model.spec import ModelSpec, ShortConvSpec
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.collectives import all_reduce, gather_objects, gather_sequence
from stillhouse.parallel.groups import Group

TableKey = tuple[str, int | str]  # what is summed, and in which layer or module


@dataclass(frozen=True)
class Importance:
    """The scores of a model's parts, where higher is more useful. Every rank has the same, on the host."""

    layers: Tensor  # [layers]
    hidden: Tensor  # [hidden]
    heads: dict[int, Tensor]  # by layer: [heads]
    neurons: dict[str, Tensor]  # by the name of an MLP's down projection, or of a convolution's output one: [width]
    experts: dict[int, Tensor]  # by layer: [experts]
    expert_neurons: dict[int, Tensor]  # by layer: [experts, width]

    @property
    def least_useful_layers(self) -> list[int]:
        return self.layers.argsort(stable=True).tolist()


class _Tables:
    """Holds this rank's sums of activations, in tables of the whole model's size."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.sums: dict[TableKey, Tensor] = {}
        self._boxes = {box.name: box for weight in model.weights for box in weight.boxes}

    def table(self, key: TableKey, *shape: int) -> Tensor:
        if key not in self.sums:
            self.sums[key] = torch.zeros(shape, dtype=torch.float64, device=self.model.mesh.device)
        return self.sums[key]

    def add_to_inputs_of(self, module: str, key: TableKey, local_sums: Tensor) -> None:
        """Adds sums at those input features of a row-parallel projection that this rank has."""
        box = self._boxes[f"{module}.weight"]
        axis = 0 if self.model.spec.names.input_major else 1
        self.table(key, box.global_shape[axis]).narrow(0, box.offset[axis], box.size[axis]).add_(local_sums)

    def over_ranks(self, ranks: Group) -> dict[TableKey, Tensor]:
        """Returns the tables summed over the ranks. Pipeline stages have different ones, so all are listed first."""
        local_shapes = {key: table.shape for key, table in self.sums.items()}
        shapes = {key: shape for of_rank in gather_objects(local_shapes, ranks) for key, shape in of_rank.items()}
        return {key: all_reduce(self.table(key, *shape).cpu(), ranks) for key, shape in shapes.items()}


def _squared_means(shares: Tensor, x: Tensor) -> Tensor:
    """Returns the sum over the samples of their squared mean of |x|, from `[rows, samples]` and `[rows, features]`."""
    return (shares.T @ x.float().abs()).double().square().sum(0)


class _ActivationRecorder(Observer):
    """Adds one micro-batch's activations to the tables."""

    needs_whole_experts = True  # a sample's mean is squared

    def __init__(self, tables: _Tables, batch: MicroBatch) -> None:
        self.tables = tables
        self.spec = tables.model.spec
        self.mesh = tables.model.mesh
        self.layers = range(self.spec.layers)
        self._blocks: list[Tensor] = []  # the squares of the present layer's block inputs

        # An expert sees the tokens of all expert-parallel ranks, so each of their samples has a column.
        ep = self.mesh.ep if self.spec.experts else Group()
        counts = gather_objects(len(batch.samples), ep)
        first = sum(counts[: ep.index])
        shares = np.zeros((batch.tokens, max(sum(counts), 1)), np.float32)
        for column, rows in enumerate(batch.token_rows, first):
            shares[rows, column] = 1 / len(rows)
        self._shares = to_mesh_device(shares, self.mesh, torch.float32)  # [tokens, samples]: of each sample's mean
        self._own_shares = self._shares[:, first : first + len(batch.samples)]
        self._sample_counts = (self._shares > 0).sum(1)  # [tokens]: the samples that have each. Filler has none

    def _squares(self, x: Tensor) -> Tensor:
        """Returns this micro-batch's part of s², `[features]`, from `[tokens, features]`."""
        return _squared_means(self._own_shares, x)

    def block_input(self, x: Tensor) -> None:
        self._blocks.append(self._squares(gather_sequence(x, self.mesh)))

    def layer_output(self, layer: int, before: Tensor, after: Tensor) -> Tensor:
        cosines = gather_sequence(F.cosine_similarity(before.float(), after.float()), self.mesh)
        if self.mesh.tp.index == 0:  # tensor-parallel ranks see the same residual stream, so one speaks for them
            self.tables.table(("block inputs", layer), len(self._blocks), self.spec.hidden).add_(
                torch.stack(self._blocks)
            )
            self.tables.table(("turn", layer)).add_(((1 - cosines.double()) * self._sample_counts).sum())
            self.tables.table(("tokens", layer)).add_(self._sample_counts.sum())
        self._blocks = []
        return after

    def mixer_features(self, layer: int, features: Tensor) -> None:
        names = self.spec.names
        if not self.spec.is_recurrent(layer):
            module = names.in_layer(layer, names.attention_out)
            self.tables.add_to_inputs_of(module, ("heads", layer), self._squares(features))
        elif isinstance(self.spec.layer_specs[layer].mixer, ShortConvSpec):  # its width follows the hidden size
            self.mlp_features(names.in_layer(layer, names.short_conv.out), features)

    def mlp_features(self, down: str, features: Tensor) -> None:
        self.tables.add_to_inputs_of(down, ("neurons", down), self._squares(features))

    def expert_rows(
        self, layer: int, features: Tensor, outputs: Tensor, ends: Tensor, send: Callable[[Tensor], Tensor]
    ) -> None:
        mesh = self.mesh
        mixture = self.spec.expert_specs[layer]
        # Rows may have come from other ranks, so what is known of their tokens takes the same way.
        shares = send(self._shares)  # [rows, samples]
        sample_counts = (shares > 0).sum(1).double()
        norms = all_reduce(outputs.to(torch.float32, copy=True), mesh.tp).norm(dim=1)
        local_features = mesh.tp.share(mixture.width)
        neurons = self.tables.table(("expert neurons", layer), mixture.count, mixture.width)
        for expert, (start, stop) in zip(mesh.ep.share(mixture.count), pairwise([0, *ends.tolist()]), strict=True):
            rows = slice(start, stop)
            neurons[expert, local_features.start : local_features.stop] += _squared_means(shares[rows], features[rows])
            if mesh.tp.index == 0:
                counts = sample_counts[rows]
                self.tables.table(("expert norms", layer), mixture.count)[expert] += (norms[rows] * counts).sum()
                self.tables.table(("expert tokens", layer), mixture.count)[expert] += counts.sum()


def _from_sums(spec: ModelSpec, sums: dict[TableKey, Tensor]) -> Importance:
    layers = range(spec.layers)
    heads = {}
    for layer in layers:
        if not spec.is_recurrent(layer):
            heads[layer] = sums["heads", layer].view(spec.attention_of(layer).heads, -1).sum(1).sqrt()
    return Importance(
        layers=torch.stack([sums["turn", layer] / sums["tokens", layer] for layer in layers]),
        hidden=torch.cat([sums["block inputs", layer] for layer in layers]).sqrt().sum(0),
        heads=heads,
        neurons={str(down): squares.sqrt() for (kind, down), squares in sums.items() if kind == "neurons"},
        # An expert that got no token scores 0.
        experts={
            layer: sums["expert norms", layer] / sums["expert tokens", layer].clamp(min=1)
            for layer in spec.expert_specs
        },
        expert_neurons={layer: sums["expert neurons", layer].sqrt() for layer in spec.expert_specs},
    )


def measure_importance(model: Transformer, rounds: Iterable[Sequence[MicroBatch]]) -> Importance:
    """Runs the model on each round's micro-batches, and returns the scores. All ranks must call it together.

    The micro-batches must have all of their samples' tokens, in every layer.
    """
    tables = _Tables(model)
    for batches in rounds:
        observed = [
            replace(batch, pack=replace(batch.pack, observer=_ActivationRecorder(tables, batch))) for batch in batches
        ]
        forward_only(model, observed, lambda index, hidden: None)
    sums = tables.over_ranks(model.mesh.host)
    if not all(table.isfinite().all() for table in sums.values()):
        raise UserError("The model's activations are not finite, so nothing can be ranked. Try run.precision=fp32")
    return _from_sums(model.spec, sums)
