"""LoRA (Hu et al., 2021, arXiv:2106.09685) on the embedding and on the head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.layer import stream_site
from stillhouse.core.model.spec import ModelSpec
from stillhouse.parallel.builder import Adapter, Builder, WeightSlice
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.lora import EMBEDDING_DOWN, EMBEDDING_UP, LORA_DOWN, LORA_UP


class EmbeddingAdapter:
    """LoRA on the embedding. It is small enough for every tensor-parallel rank to hold whole."""

    def __init__(self, build: Builder, spec: ModelSpec, settings: Adapter) -> None:
        module = build.peft_name(spec.names.embedding)
        self.padding_id = spec.padding_id
        self.down = build.replicated(module + EMBEDDING_DOWN, (settings.rank, spec.vocab), inside_shards=True)
        self.up = build.replicated(module + EMBEDDING_UP, (spec.hidden, settings.rank), inside_shards=True)
        self.scale = settings.scale / build.mesh.tp.size  # every rank adds it, and the ranks' lookups are summed

    def __call__(self, ids: Tensor) -> Tensor:
        low_rank = F.embedding(ids, self.down.tracked().T, self.padding_id)  # [tokens, rank]
        return F.linear(low_rank, self.up.tracked()) * self.scale


class HeadAdapter:
    """LoRA on the head. Every tensor-parallel rank holds A whole, and its own vocabulary rows of B.

    `h W.T + s (h A.T) B.T` is `[h, s h A.T] [W, B].T`, so the fused head serves the adapter as a few more features.
    """

    def __init__(self, build: Builder, spec: ModelSpec, settings: Adapter, local_rows: range) -> None:
        module = build.peft_name(spec.names.head)
        self.settings = settings
        self.dropout_site = stream_site(module, build.mesh)
        self.down = build.replicated(module + LORA_DOWN, (settings.rank, spec.hidden))
        (self.up,) = build.fused([WeightSlice(module, spec.vocab, local_rows)], LORA_UP, 0, (settings.rank,))

    def widen(self, hidden: Tensor, mode: ForwardMode) -> Tensor:
        """`[h, s h A.T]`: `[tokens, hidden + rank]`. With the adapters switched off, the added features are zero."""
        dropped = mode.drop(hidden, self.settings.dropout, self.dropout_site)
        low_rank = F.linear(dropped, self.down.tracked())
        scale = self.settings.scale if mode.adapters else 0.0
        return torch.cat([hidden, low_rank * scale], 1)
