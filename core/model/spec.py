"""An architecture as data: all that the one model needs to know to build itself.

A `ModelSpec` has a `LayerSpec` for each layer, which says what that layer computes, and `WeightNames`, which say what
checkpoints call its weights. A family in `families/` makes one from a Hugging Face config.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from stillhouse.core.model.weight_names import WeightNames
from stillhouse.parallel.builder import Adapter
from stillhouse.parallel.lora import TOKEN_ROWS


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Multi-head latent attention: all heads' keys and values are projected up from one narrow vector per token.

    Rope turns only the last features of a query or a key. For keys those come straight from the token, and all heads
    share them.
    """

    query_rank: int | None  # queries have a latent of their own, of this width. None: they are projected directly
    kv_rank: int  # the width of the latent
    rope_dim: int  # the features of a head that rope turns
    value_dim: int
    interleaved: bool  # rope pairs neighbouring features, and not the two halves
    norm_eps: float  # of the RMSNorm of each latent


# How checkpoints hold a layer's experts:
# - separate: a module for each expert and projection.
# - stacked: `gate_up_proj` is [experts, 2 * width, hidden], gates first, and `down_proj` is [experts, hidden, width].
# - interleaved: as stacked, but each matrix is [in, out], and gate and up features alternate.
ExpertStorage = Literal["separate", "stacked", "interleaved"]
SELECTION_BIAS_ENDINGS = (".e_score_correction_bias", ".expert_bias")  # of the tensor's name


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """A router, which turns a token's logits over the experts into a choice of experts and their weights."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    logit_bias: bool = False
    selection_bias: bool = False  # is added to the scores for choosing, but not for weighing. It has no gradient
    groups: int = 1  # of consecutive experts. A group's score is the sum of its two best
    groups_per_token: int = 1  # a token chooses within this many of its best groups
    sum_eps: float = 1e-20  # is added to a sum of sigmoid scores before they are divided by it
    scale: float = 1.0  # multiplies the weights
    expert_scales: bool = False  # each expert has a learned factor on its weight
    input_norm_eps: float | None = None  # if set, the input passes an RMSNorm, and is divided by sqrt(hidden)


@dataclass(frozen=True)
class ClampedGate:
    """A SwiGLU that is `g * sigmoid(gain * g) * (u + 1)`, with the gate g at most `limit` and u within ±`limit`."""

    gain: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts, each a gated MLP. A router sends each token to a few of them."""

    count: int
    per_token: int
    width: int  # of one expert
    activation: str | ClampedGate  # a string is a key of `mlp.ACTIVATIONS`
    normalized: bool  # the weights of a token's chosen experts are rescaled to sum to one
    router: RouterSpec = RouterSpec()
    storage: ExpertStorage = "separate"
    published_input_major: bool = False  # the makers' stacks are [experts, in, out], and so an export's are
    bias: bool = False  # in each expert's projections
    shared_width: int = 0  # of one more expert, which sees every token. 0: there is none
    shared_gated: bool = True  # a sigmoid gate scales the shared expert's output

    def __post_init__(self) -> None:
        if not 0 < self.per_token <= self.count:
            raise ValueError(f"num_experts_per_tok must be 1 to {self.count}, not {self.per_token}")
        is_interleaved = self.storage == "interleaved"
        if isinstance(self.activation, ClampedGate) != is_interleaved or (self.bias and not is_interleaved):
            raise ValueError("interleaved experts need the clamped gate, and only they can have it, or biases")

    @property
    def active_width(self) -> int:
        """The number of features that one token goes through."""
        return self.per_token * self.width + self.shared_width


def has_selection_bias(mixtures: Iterable[ExpertsSpec]) -> bool:
    return any(mixture.router.selection_bias for mixture in mixtures)


def is_selection_bias(name: str) -> bool:
    """Whether a tensor is a router's selection bias. It stays in fp32, since rounding would change the routing."""
    return name.endswith(SELECTION_BIAS_ENDINGS)


STREAM_PROJECTIONS = "hidden_loss/"  # how their names begin
ROW_ALIGNMENT = 8  # features. A matmul is fastest on rows whose width is a multiple of it

NormKind = Literal["rms", "rms_plus_one", "layer"]


@dataclass(frozen=True)
class NormSpec:
    """RMSNorm (`rms`), RMSNorm that scales by 1 + its stored weight (`rms_plus_one`), or LayerNorm (`layer`)."""

    kind: NormKind
    eps: float


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding. It turns the first `2 * len(frequencies)` features of each head."""

    frequencies: tuple[float, ...]  # radians per position, one for each pair of features
    magnitude: float = 1.0  # multiplies the cosines and sines, as YaRN does
    axes: tuple[int, ...] = ()  # where a position has several coordinates: the one that each pair goes by
    # LongRoPE (Ding et al., 2024, arXiv:2402.13753): a document of more tokens than this turns by other frequencies.
    short_length: int | None = None
    long_frequencies: tuple[float, ...] = ()


@dataclass(frozen=True)
class QueryScaling:
    """Queries are multiplied by `1 + rate * log(1 + position // period)`, which keeps far-off attention sharp."""

    rate: float
    period: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Softmax attention. With fewer KV heads than query heads, it is grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q · k
    rope: Rope | None
    window: int | None = None  # how many tokens each token sees, itself included
    softcap: float | None = None  # scores become softcap * tanh(scores / softcap)
    sinks: bool = False  # each head has a learned logit in its softmax, with no value
    query_scaling: QueryScaling | None = None
    qk_norm: NormSpec | None = None  # over each head of q and of k, before rope
    qk_norm_is_wide: bool = False  # it is over all heads at once, and has a weight for each of their features
    value_norm_eps: float | None = None  # if set, each head of v passes an RMSNorm without a weight
    values_are_keys: bool = False  # there is no value projection: v is k, before its norm and rope
    kv_source: int | None = None  # an earlier layer whose keys and values this one reads, in place of making its own
    latent: LatentSpec | None = None  # keys and values come from a latent, and every head has its own
    gated: bool = False  # the query projection also gives a gate, whose sigmoid multiplies the output
    qkv_bias: bool = False
    out_bias: bool = False

    def __post_init__(self) -> None:
        if self.qk_norm is not None and self.qk_norm.kind == "layer":
            raise ValueError("a QK norm must be an RMSNorm, which is what the rope kernel computes")
        if self.qk_norm_is_wide and (self.qk_norm is None or self.qk_norm.kind != "rms"):
            raise ValueError("a wide QK norm must be a plain RMSNorm")
        if self.kv_source is not None and (self.gated or self.qk_norm_is_wide or self.rope is None):
            raise ValueError("a layer that reads another's keys needs rope, and can have no gate and no wide QK norm")

    @property
    def value_dim(self) -> int:
        return self.head_dim if self.latent is None else self.latent.value_dim

    @property
    def kv_projections(self) -> int:
        """The number of k and v projections that the layer has: 0, 1 or 2."""
        if self.kv_source is not None:
            return 0
        return 1 if self.values_are_keys else 2


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """The gated delta rule: a recurrent mixer, whose state is a `[key_dim, value_dim]` matrix for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int  # of the causal convolution over q, k and v
    out_norm: NormSpec  # over each head of the output

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec:
    """A gated short convolution: `out(c * convolve(b * x))`, where b, c and x are projections of the token."""

    width: int  # of each of the three
    taps: int  # how many tokens each token sees, itself included
    bias: bool = False  # in both projections and in the convolution


MixerSpec = AttentionSpec | DeltaNetSpec | ShortConvSpec


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    """A dense feed-forward: `down(activation(gate(x)) * up(x))` if it is gated, or else `down(activation(up(x)))`."""

    width: int
    activation: str  # a key of `mlp.ACTIVATIONS`
    gated: bool = True
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class SideMLPSpec:
    """A dense MLP beside a layer's experts. The block is `norm(mlp(pre_norm(x))) + norm(experts(norm(x)))`.

    Each of those norms has a weight of its own, and the router reads `x` itself.
    """

    mlp: MLPSpec
    norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class InputBlockSpec:
    """A third residual block, which gates the layer's own embedding of each token by the stream."""

    width: int  # of that embedding
    activation: str
    norm: NormSpec  # of the block's output


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingSpec:
    """A second embedding of each token, with `width` features for every layer's input block."""

    vocab: int
    width: int
    norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Two residual blocks: a token mixer, then a feed-forward. Each is `x + post_norm(block(pre_norm(x)))`.

    A norm that is None is left out.
    """

    mixer: MixerSpec
    feed_forward: MLPSpec | ExpertsSpec
    mixer_pre_norm: NormSpec | None = None
    mixer_post_norm: NormSpec | None = None
    feed_forward_pre_norm: NormSpec | None = None
    feed_forward_post_norm: NormSpec | None = None
    block_scale: float = 1.0  # multiplies what each of the two blocks adds
    side_mlp: SideMLPSpec | None = None
    input_block: InputBlockSpec | None = None
    output_scale: bool = False  # at its end, the layer multiplies the whole stream by a stored number
    deep_stack_level: int | None = None  # at its end, the layer adds this level of features to the images' tokens

    @property
    def mlps(self) -> list[MLPSpec]:
        """The layer's dense MLP, as its feed-forward or beside its experts. The list is empty if it has none."""
        if self.side_mlp is not None:
            return [self.side_mlp.mlp]
        return [self.feed_forward] if isinstance(self.feed_forward, MLPSpec) else []


@dataclass(frozen=True, kw_only=True)
class AlignerSpec:
    """A norm and an MLP, which turn each square of a vision encoder's patches into one token's features."""

    after_layer: int  # the layer of the encoder whose output it reads
    norm_is_wide: bool = False  # the norm is over all of a token's patches at once, and not over each
    # Module names.
    module: str  # holds the other three
    norm: str
    up: str
    down: str


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A vision encoder with its aligners.

    If the tower names learned `positions`, they are a square grid of `max_positions`, stretched over each image.
    """

    tower: "ModelSpec"  # the encoder's layers and kind of final norm, as those of a decoder without the causal mask
    patch_shape: tuple[int, int, int, int]  # channels, frames, height, width
    patch_bias: bool = False
    merge: int  # patches to a token, along each side
    window: int | None = None  # tokens that attend to each other, along each side. None: the whole image
    global_layers: frozenset[int] = frozenset()  # these attend over the whole image, whatever the window
    image_token: int  # the id that stands for an image's tokens
    image_processor: str  # transformers' class that cuts an image into patches, as "module:Class"
    aligner: AlignerSpec  # makes the image tokens' embeddings
    # DeepStack (Meng et al., 2024, arXiv:2406.04334): each makes a level of features that a `LayerSpec` adds.
    deep_stack: tuple[AlignerSpec, ...] = ()

    @property
    def aligners(self) -> tuple[AlignerSpec, ...]:
        return self.aligner, *self.deep_stack


@dataclass(frozen=True)
class Dropout:
    """Dropout rates. They come from the run's config, never from the model's."""

    embedding: float = 0.0
    attention: float = 0.0
    residual: float = 0.0


@dataclass(frozen=True)
class ExpertLayers:
    """Lists the layers that have experts."""

    layers: tuple[int, ...]
    count: int  # in each of them


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A causal language model: an embedding, layers, a final norm and an output head."""

    family: str  # the config's model_type
    user_family: str | None = None  # the `file.py:function` that read the config, if none of ours did
    names: WeightNames
    vocab: int
    hidden: int
    max_positions: int
    layer_specs: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied: bool  # the head is the embedding
    embedding_scale: float = 1.0
    layer_embedding: LayerEmbeddingSpec | None = None
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    padding_id: int | None = None  # its row of the embedding gets no gradient from lookups
    vision: VisionSpec | None = None
    # An encoder that only a run with images builds: see `with_vision`. In any other, it is among the carried modules.
    optional_vision: VisionSpec | None = None
    carries_others: bool = False  # its checkpoints hold further modules, which pass unchanged into an export

    # For starting from random weights.
    initial_std: float = 0.02
    depth_scaled_init: bool = False  # projections into the residual stream start 1 / sqrt(2 * layers) as large

    # What a run adds to the family's spec.
    dropout: Dropout = Dropout()
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # LoRA, by transformers' name for a module or a stack
    replaced: Mapping[str, str] = field(default_factory=dict)  # tensors that an adapter holds whole -> its own names
    replaced_frozen: frozenset[str] = frozenset()  # those of its own names that the adapter does not train
    # By one of `vocabulary_modules`: the tokens for which an adapter trains rows of its own, in place of that module's.
    token_rows: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # By layer: the width that its output is projected to, for the hidden-state loss.
    stream_projections: Mapping[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len({experts.count for experts in self.expert_specs.values()}) > 1:
            raise ValueError("all layers with experts must have equally many, since their loads are summed in a table")
        widths = {layer.input_block and layer.input_block.width for layer in self.layer_specs}
        if widths - {self.layer_embedding and self.layer_embedding.width}:
            raise ValueError("a layer embedding goes with an input block of its width in every layer")

    @property
    def leaves_out_vision(self) -> bool:
        return self.vision is None and self.optional_vision is not None

    def with_vision(self) -> "ModelSpec":
        """Returns this model with its optional vision encoder, if it has one."""
        return replace(self, vision=self.vision or self.optional_vision)

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layer_specs if isinstance(layer.mixer, AttentionSpec)]

    @property
    def expert_specs(self) -> dict[int, ExpertsSpec]:
        """The mixtures of experts, by layer."""
        return {
            index: layer.feed_forward
            for index, layer in enumerate(self.layer_specs)
            if isinstance(layer.feed_forward, ExpertsSpec)
        }

    @property
    def short_length(self) -> int | None:
        """The most tokens that a document can have before its rope changes, if it ever does."""
        ropes = [attention.rope for attention in self.attention_specs if attention.rope is not None]
        return min((rope.short_length for rope in ropes if rope.short_length is not None), default=None)

    def attention_of(self, layer: int) -> AttentionSpec:
        mixer = self.layer_specs[layer].mixer
        assert isinstance(mixer, AttentionSpec)
        return mixer

    def is_recurrent(self, layer: int) -> bool:
        """Whether the layer's mixer keeps a state of a fixed size, in place of keys and values."""
        return not isinstance(self.layer_specs[layer].mixer, AttentionSpec)

    @property
    def experts(self) -> ExpertLayers | None:
        """The layers that have experts, with their count. It is None for a dense model."""
        by_layer = self.expert_specs
        if not by_layer:
            return None
        return ExpertLayers(layers=tuple(by_layer), count=next(iter(by_layer.values())).count)

    @property
    def has_delta_net(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNetSpec) for layer in self.layer_specs)

    @property
    def embedding_name(self) -> str:
        return f"{self.names.embedding}.weight"

    @property
    def head_name(self) -> str:
        return self.embedding_name if self.tied else f"{self.names.head}.weight"

    @property
    def vocabulary_modules(self) -> list[str]:
        """The modules that have a row for each token."""
        names = self.names
        if self.layer_embedding is None:
            return [names.embedding, names.head]
        return [names.embedding, names.layer_inputs.table, names.head]

    def stream_projection_name(self, layer: int) -> str:
        """Returns a name that holds the width, so that a stage with another teacher starts its own projection."""
        return f"{STREAM_PROJECTIONS}{layer}.to_{self.stream_projections[layer]}.weight"

    @property
    def aliases(self) -> dict[str, str]:
        """Maps the second name of each tied weight to the name that it is stored under."""
        return {f"{self.names.head}.weight": self.embedding_name} if self.tied else {}

    def in_adapter(self, name: str) -> bool:
        """Whether a tensor belongs to the adapter, and not to the base model."""
        is_added = ".lora_" in name or name.endswith(TOKEN_ROWS) or name.startswith(STREAM_PROJECTIONS)
        return is_added or name in self.replaced.values()

    @property
    def head_rows_module(self) -> str | None:
        """The key of `token_rows` whose rows the head uses. As in PEFT, a tied head follows the embedding."""
        modules = (self.names.head, self.names.embedding) if self.tied else (self.names.head,)
        return next((module for module in modules if module in self.token_rows), None)

    @property
    def head_width(self) -> int:
        """The features that the head reads: the hidden ones, then one for each trained row, then those of LoRA."""
        tokens = len(self.token_rows[self.head_rows_module]) if self.head_rows_module else 0
        adapter = self.adapter_on(self.names.head)
        return self.hidden + tokens + -tokens % ROW_ALIGNMENT + (adapter.rank if adapter else 0)

    def adapter_on(self, module: str) -> Adapter | None:
        return self.adapters.get(self.names.module_name(module))

    @property
    def switches_to_base(self) -> bool:
        """Whether switching the adapters off gives the base model."""
        return bool(self.adapters) and not self.replaced
