"""What the one model needs to know about an architecture."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce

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
FUSED_GATES = {"silu": "silu", "swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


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
    moe: str = "mlp"
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    renames: tuple[tuple[str, str], ...] = ()  # a pattern in a stored name, and what transformers' modules have there

    def module_name(self, stored: str) -> str:
        return reduce(lambda name, rename: re.sub(rename[0], rename[1], name), self.renames, stored)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one per pair of features
    magnitude: float = 1.0
    axes: tuple[int, ...] = ()  # for positions with several coordinates: the one that each pair goes by


@dataclass(frozen=True)
class Experts:
    layers: frozenset[int]  # the others are dense
    count: int
    per_token: int
    intermediate: int
    normalized: bool  # the chosen experts' weights sum to one
    shared_intermediate: int = 0  # of one more expert, which sees every token


@dataclass(frozen=True)
class Recurrence:
    """Gated DeltaNet."""

    layers: frozenset[int]  # the others attend
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int


@dataclass(frozen=True)
class Vision:
    tower: "ModelSpec"  # its layers are those of a decoder without the causal mask
    patch_shape: tuple[int, int, int, int]  # channels, frames, height, width
    merge: int  # patches to a token, along each side
    window: int  # in tokens, along each side
    global_layers: frozenset[int]  # which attend over the whole image
    image_token: int

    @property
    def aligner(self) -> str:
        return f"{self.tower.names.body}.merger"


@dataclass(frozen=True)
class Dropout:
    embedding: float = 0.0
    attention: float = 0.0
    residual: float = 0.0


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
    gated_attention: bool = False
    experts: Experts | None = None
    recurrence: Recurrence | None = None
    vision: Vision | None = None
    carries_others: bool = False  # its checkpoints hold modules that pass unchanged into an export
    initial_scale: float = 0.02
    dropout: Dropout = Dropout()
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # by module
    replaced: Mapping[str, str] = field(default_factory=dict)  # an adapter's names for the tensors it holds whole
    replaced_frozen: frozenset[str] = frozenset()  # those of them that it does not train

    def in_adapter(self, name: str) -> bool:
        return ".lora_" in name or name in self.replaced.values()

    def adapter_on(self, module: str) -> Adapter | None:
        return self.adapters.get(self.names.module_name(module))

    @property
    def switches_to_base(self) -> bool:
        """Whether switching its adapters off gives the base."""
        return bool(self.adapters) and not self.replaced

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrence is not None and layer in self.recurrence.layers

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
