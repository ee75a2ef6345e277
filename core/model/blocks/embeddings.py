"""The optional parts of the embedding and the head: Gemma's per-layer embeddings, and LoRA.

With per-layer embeddings, each token has a narrow input for every layer, which a third block of that layer mixes in.
Their projections are small, so each tensor-parallel rank holds them whole and applies them to its part of the stream.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.batch import ForwardContext
from stillhouse.core.model.blocks.mlp import gated_activation
from stillhouse.core.model.blocks.norm import Norm
from stillhouse.core.model.blocks.token_rows import TokenRows
from stillhouse.core.model.skip_connections import input_of
from stillhouse.core.model.spec import InputBlockSpec, LayerEmbeddingSpec, ModelSpec
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.builder import Adapter, WeightBuilder, WeightSlice
from stillhouse.parallel.collectives import leave_tensor_parallel_region
from stillhouse.parallel.dropout import ForwardMode, stream_site
from stillhouse.parallel.layers import ColumnParallelLinear, vocab_parallel_embedding
from stillhouse.parallel.lora import EMBEDDING_DOWN, EMBEDDING_UP, LORA_DOWN, LORA_UP


def _linear_on_local_tokens(build: WeightBuilder, module: str, inputs: int, outputs: int) -> ColumnParallelLinear:
    whole = build.unsplit()
    # Without sequence parallelism all ranks have the same tokens, and so each computes the whole gradient.
    whole = replace(whole, overrides={**whole.overrides, "partial_grad": build.mesh.sequence_parallel})
    return ColumnParallelLinear(whole, [WeightSlice(module, outputs, range(outputs))], inputs, False)


class LayerEmbedding:
    """Makes all layers' inputs, each from a row of a second embedding table and a projection of the token's embedding.

    Tensor-parallel ranks hold different rows of the table.
    """

    def __init__(self, build: WeightBuilder, spec: LayerEmbeddingSpec, model: ModelSpec, dtype: torch.dtype) -> None:
        names = model.names.layer_inputs
        self.mesh = build.mesh
        self.width = spec.width
        self.padding_id = model.padding_id
        self.table_scale = float(torch.tensor(spec.width**0.5, dtype=dtype))  # rounded, like the embedding's scale
        all_layers = model.layers * spec.width
        rows = build.mesh.tp.share(spec.vocab)
        box = Box(f"{names.table}.weight", (spec.vocab, all_layers), (rows.start, 0), (len(rows), all_layers), (0, 0))
        self.table = build.add(box.size, [box])
        self.token_rows = None
        if names.table in model.token_rows:
            self.token_rows = TokenRows(build, model, names.table, all_layers, build.mesh.tp)
        self.unit = build.start_unit()  # the table stays in the embedding's unit, which backward does not read
        self.projection = _linear_on_local_tokens(build, names.projection, model.hidden, all_layers)
        self.norm = Norm(build, spec.norm, names.projection_norm, spec.width)

    def __call__(self, ids: Tensor, embedded: Tensor, context: ForwardContext) -> dict[str, Tensor]:
        """Returns each layer's input, `[local tokens, width]`, by name. `embedded` is `[local tokens, hidden]`."""
        local_tokens, hidden = embedded.shape
        rows = vocab_parallel_embedding(self.table, ids, self.padding_id)
        if self.token_rows:
            rows = self.token_rows.embed(rows, ids, context.pack.mode)
        rows = leave_tensor_parallel_region(rows, self.mesh)
        self.unit.enter(embedded, rows)
        projected = self.projection(embedded, context.pack.mode) * hidden**-0.5  # [local tokens, layers * width]
        normalized = self.norm(projected.view(-1, self.width), context.kernels).view(projected.shape)
        inputs = (normalized + rows * self.table_scale) * 0.5**0.5
        by_layer = inputs.view(local_tokens, -1, self.width).unbind(1)
        # Copies, so that each can be offloaded with its own layer.
        return {input_of(layer): part.contiguous() for layer, part in enumerate(by_layer)}


class InputBlock:
    """Computes `norm(out(activation(gate(x)) * layer_input))`."""

    def __init__(self, build: WeightBuilder, spec: InputBlockSpec, model: ModelSpec, layer: int) -> None:
        names = model.names.layer_inputs
        self.activation = spec.activation
        self.gate = _linear_on_local_tokens(build, model.names.in_layer(layer, names.gate), model.hidden, spec.width)
        self.out = _linear_on_local_tokens(build, model.names.in_layer(layer, names.out), spec.width, model.hidden)
        self.norm = Norm(build, spec.norm, model.names.in_layer(layer, names.out_norm), model.hidden)

    def __call__(self, x: Tensor, layer_input: Tensor, context: ForwardContext) -> Tensor:
        mode = context.pack.mode
        gate_and_input = torch.cat([self.gate(x, mode), layer_input], 1)
        features = gated_activation(gate_and_input, self.activation, context.kernels)  # [local tokens, width]
        return self.norm(self.out(features, mode), context.kernels)


class EmbeddingAdapter:
    """Adds LoRA to the embedding. It is small enough for every tensor-parallel rank to hold whole."""

    def __init__(self, build: WeightBuilder, spec: ModelSpec, settings: Adapter) -> None:
        module = build.peft_name(spec.names.embedding)
        self.padding_id = spec.padding_id
        self.down = build.replicated(module + EMBEDDING_DOWN, (settings.rank, spec.vocab), inside_shards=True)
        self.up = build.replicated(module + EMBEDDING_UP, (spec.hidden, settings.rank), inside_shards=True)
        self.scale = settings.scale / build.mesh.tp.size  # every rank adds it, and the ranks' lookups are summed

    def __call__(self, ids: Tensor) -> Tensor:
        low_rank = F.embedding(ids, self.down.tracked().T, self.padding_id)  # [tokens, rank]
        return F.linear(low_rank, self.up.tracked()) * self.scale


class HeadAdapter:
    """Adds LoRA to the head. Every tensor-parallel rank holds A whole, and its own vocabulary rows of B.

    `h W.T + s (h A.T) B.T` is `[h, s h A.T] [W, B].T`, so the fused head serves the adapter as a few more features.
    """

    def __init__(self, build: WeightBuilder, spec: ModelSpec, settings: Adapter, local_rows: range) -> None:
        module = build.peft_name(spec.names.head)
        self.settings = settings
        self.dropout_site = stream_site(module, build.mesh)
        self.down = build.replicated(module + LORA_DOWN, (settings.rank, spec.hidden))
        (self.up,) = build.fused([WeightSlice(module, spec.vocab, local_rows)], LORA_UP, 0, (settings.rank,))

    def head_features(self, hidden: Tensor, mode: ForwardMode) -> Tensor:
        """Returns `s h A.T`, `[tokens, rank]`. With the adapters off, it is zero."""
        dropped = mode.drop(hidden, self.settings.dropout, self.dropout_site)
        low_rank = F.linear(dropped, self.down.tracked())
        scale = self.settings.scale if mode.adapters else 0.0
        return low_rank * scale
