"""What the one model needs to know about an architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from stillhouse.parallel.builder import Adapter

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class WeightNames:
    """A family's module names in Hugging Face checkpoints. The defaults are Llama's."""

    body: str = "model"
    embedding: str = "model.embed_tokens"
    positions: str | None = None  # a learned position embedding
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    # The rest are relative to a layer.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one name for all three
    qk_norms: tuple[str, str] | None = None
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # one name: no gate
    mlp_out: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    input_major: bool = False  # projections are stored [in, out]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one per pair of features
    magnitude: float = 1.0


@dataclass(frozen=True)
class ModelSpec:
    family: str
    names: WeightNames
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    max_positions: int
    activation: str
    norm_eps: float
    tied: bool
    rope: Rope | None
    windows: tuple[int | None, ...]  # per layer: how many tokens attention sees, the current one included
    attention_scales: tuple[float, ...]  # per layer
    norm: str = "rms"  # rms | rms_plus_one | layer
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    embedding_scale: float = 1.0
    padding_id: int | None = None
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # by module

    @property
    def embedding_name(self) -> str:
        return f"{self.names.embedding}.weight"

    @property
    def head_name(self) -> str:
        return self.embedding_name if self.tied else f"{self.names.head}.weight"

    @property
    def aliases(self) -> dict[str, str]:
        """Second names of tied weights."""
        return {f"{self.names.head}.weight": self.embedding_name} if self.tied else {}
