"""Per-layer embeddings: each token has a narrow input for every layer, which a third block of that layer mixes in.

The projections are small, so each tensor-parallel rank holds them whole and applies them to its part of the stream.
"""

from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.core.model.blocks.mlp import gated_activation
from stillhouse.core.model.blocks.norm import Norm
from stillhouse.core.model.carried import input_of
from stillhouse.core.model.context import Context
from stillhouse.core.model.spec import InputBlockSpec, LayerEmbeddingSpec, ModelSpec
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.builder import Builder, WeightSlice
from stillhouse.parallel.collectives import leave_tensor_parallel_region
from stillhouse.parallel.layers import ColumnParallelLinear, look_up


def _linear_on_local_tokens(build: Builder, module: str, inputs: int, outputs: int) -> ColumnParallelLinear:
    whole = build.unsplit()
    # Without sequence parallelism all ranks have the same tokens, and so each computes the whole gradient.
    whole = replace(whole, overrides={**whole.overrides, "partial_grad": build.mesh.sequence_parallel})
    return ColumnParallelLinear(whole, [WeightSlice(module, outputs, range(outputs))], inputs, False)


class LayerEmbedding:
    """Makes all layers' inputs, each from a row of a second embedding table and a projection of the token's embedding.

    Tensor-parallel ranks hold different rows of the table.
    """

    def __init__(self, build: Builder, spec: LayerEmbeddingSpec, model: ModelSpec, dtype: torch.dtype) -> None:
        names = model.names.layer_inputs
        assert names is not None
        self.mesh = build.mesh
        self.width = spec.width
        self.padding_id = model.padding_id
        self.table_scale = float(torch.tensor(spec.width**0.5, dtype=dtype))  # rounded, like the embedding's scale
        all_layers = model.layers * spec.width
        rows = build.mesh.tp.share(spec.vocab)
        box = Box(f"{names.table}.weight", (spec.vocab, all_layers), (rows.start, 0), (len(rows), all_layers), (0, 0))
        self.table = build.add(box.size, [box])
        self.unit = build.start_unit()  # the table stays in the embedding's unit, which backward does not read
        self.projection = _linear_on_local_tokens(build, names.projection, model.hidden, all_layers)
        self.norm = Norm(build, spec.norm, names.projection_norm, spec.width)

    def __call__(self, ids: Tensor, embedded: Tensor, context: Context) -> dict[str, Tensor]:
        """`embedded` is `[local tokens, hidden]`, and each layer's input `[local tokens, width]`."""
        local_tokens, hidden = embedded.shape
        rows = leave_tensor_parallel_region(look_up(self.table, ids, self.padding_id), self.mesh)
        self.unit.enter(embedded, rows)
        projected = self.projection(embedded, context.pack.mode) * hidden**-0.5  # [local tokens, layers * width]
        normalized = self.norm(projected.view(-1, self.width), context.kernels).view(projected.shape)
        inputs = (normalized + rows * self.table_scale) * 0.5**0.5
        by_layer = inputs.view(local_tokens, -1, self.width).unbind(1)
        # Copies, so that each can be offloaded with its own layer.
        return {input_of(layer): part.contiguous() for layer, part in enumerate(by_layer)}


class InputBlock:
    """`norm(out(activation(gate(x)) * the layer's input))`."""

    def __init__(self, build: Builder, spec: InputBlockSpec, model: ModelSpec, layer: int) -> None:
        names = model.names.layer_inputs
        assert names is not None
        self.activation = spec.activation
        self.gate = _linear_on_local_tokens(build, model.names.in_layer(layer, names.gate), model.hidden, spec.width)
        self.out = _linear_on_local_tokens(build, model.names.in_layer(layer, names.out), spec.width, model.hidden)
        self.norm = Norm(build, spec.norm, model.names.in_layer(layer, names.out_norm), model.hidden)

    def __call__(self, x: Tensor, layer_input: Tensor, context: Context) -> Tensor:
        mode = context.pack.mode
        gate_and_input = torch.cat([self.gate(x, mode), layer_input], 1)
        features = gated_activation(gate_and_input, self.activation, context.kernels)  # [local tokens, width]
        return self.norm(self.out(features, mode), context.kernels)
