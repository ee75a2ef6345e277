"""LoRA on the embedding and on the head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.layer import stream_site
from stillhouse.core.model.spec import ModelSpec
from stillhouse.parallel.builder import Adapter, Builder, Part
from stillhouse.parallel.dropout import Mode
from stillhouse.parallel.lora import EMBEDDING_DOWN, EMBEDDING_UP, LORA_DOWN, LORA_UP


class EmbeddingAdapter:
    """Small enough for every tensor-parallel rank to hold whole."""

    def __init__(self, build: Builder, spec: ModelSpec, settings: Adapter) -> None:
        module, self.padding_id = build.peft_name(spec.names.embedding), spec.padding_id
        self.down = build.replicated(module + EMBEDDING_DOWN, (settings.rank, spec.vocab), inside_shards=True)
        self.up = build.replicated(module + EMBEDDING_UP, (spec.hidden, settings.rank), inside_shards=True)
        self.scale = settings.scale / build.mesh.tp.size  # the ranks' lookups are summed

    def __call__(self, ids: Tensor) -> Tensor:
        return F.linear(F.embedding(ids, self.down.tracked().T, self.padding_id), self.up.tracked()) * self.scale


class HeadAdapter:
    """`h W.T + s (h A.T) B.T` is `[h, s h A.T] [W, B].T`, so the fused head serves it as a few more features."""

    def __init__(self, build: Builder, spec: ModelSpec, settings: Adapter, rows: range) -> None:
        module = build.peft_name(spec.names.head)
        self.settings, self.site = settings, stream_site(module, build.mesh)
        self.down = build.replicated(module + LORA_DOWN, (settings.rank, spec.hidden))
        (self.up,) = build.fused([Part(module, spec.vocab, rows)], LORA_UP, 0, (settings.rank,))

    def widen(self, hidden: Tensor, mode: Mode) -> Tensor:
        low = F.linear(mode.drop(hidden, self.settings.dropout, self.site), self.down.tracked())
        return torch.cat([hidden, low * (self.settings.scale * mode.adapters)], 1)
