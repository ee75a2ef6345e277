"""A layer, built from its `LayerSpec`: a token mixer and a feed-forward, each added to the residual stream.

The residual stream travels as a pair, `x` and `pending_residual`, and its value is their sum. `pending_residual` is the
output of the block before. It is not added at once, because the next norm's kernel can add it as it reads.
Anything else that one layer hands to another is in `skips`: see `skip_connections.py`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from stillhouse.core.model.attention.latent import LatentAttention
from stillhouse.core.model.attention.mixer import Attention
from stillhouse.core.model.batch import ForwardContext
from stillhouse.core.model.blocks.deltanet import DeltaNet
from stillhouse.core.model.blocks.embeddings import InputBlock
from stillhouse.core.model.blocks.mlp import MLP
from stillhouse.core.model.blocks.norm import Norm
from stillhouse.core.model.blocks.short_conv import ShortConv
from stillhouse.core.model.moe.experts import MixtureOfExperts
from stillhouse.core.model.skip_connections import deep_stack_features, input_of, keys_and_values_of, skip_tensors
from stillhouse.core.model.spec import (
    AttentionSpec,
    DeltaNetSpec,
    MLPSpec,
    ModelSpec,
    NormSpec,
    ShortConvSpec,
    SideMLPSpec,
)
from stillhouse.parallel.builder import WeightBuilder
from stillhouse.parallel.dropout import stream_site
from stillhouse.parallel.groups import Group
from stillhouse.parallel.layers import RowParallelLinear


class Mixer(Protocol):
    """Lets tokens see each other, as `out(mix(*project(x)))`. Each of those parts can be recomputed."""

    layer: int  # the index of its layer, under which the sampler keeps its state
    out: RowParallelLinear

    def project(self, context: ForwardContext, x: Tensor) -> tuple[Tensor, ...]:
        """Projects the residual stream to the inputs of `mix`, for this rank's heads."""

    def mix(self, context: ForwardContext, *projected: Tensor) -> Tensor:
        """Returns `[tokens, local features]`. While sampling, it also writes and reads `context.pack.cache`."""

    def empty_state(self, like: Tensor, slots: int, pages: int) -> tuple[Tensor, ...]:
        """Returns this layer's cache for the sampler, which has a page for each token or a slot for each sequence."""


def _build_mixer(build: WeightBuilder, model: ModelSpec, index: int, kv_replicas: Mapping[int, Group]) -> Mixer:
    spec = model.layer_specs[index].mixer
    if isinstance(spec, DeltaNetSpec):
        return DeltaNet(build, spec, model, index)
    if isinstance(spec, ShortConvSpec):
        return ShortConv(build, spec, model, index)
    if spec.latent is not None:
        return LatentAttention(build, spec, model, index)
    return Attention(build, spec, model, index, kv_replicas.get(spec.kv_heads, Group()))


def _build_mlp(build: WeightBuilder, spec: MLPSpec, model: ModelSpec, index: int) -> MLP:
    names = model.names
    gate, up, down = (names.in_layer(index, module) for module in (names.mlp_gate, names.mlp_up, names.mlp_down))
    return MLP(build, spec, model.hidden, gate=gate, up=up, down=down)


class SideMLP:
    """Runs the MLP beside a layer's experts, with the norms that keep the two in proportion."""

    def __init__(self, build: WeightBuilder, spec: SideMLPSpec, model: ModelSpec, index: int) -> None:
        names = model.names

        def build_norm(module: str) -> Norm:
            return Norm(build, spec.norm, names.in_layer(index, module), model.hidden)

        self.mlp = _build_mlp(build, spec.mlp, model, index)
        self.after_mlp = build_norm(names.side_mlp_post_norm)
        self.before_experts = build_norm(names.experts_pre_norm)
        self.after_experts = build_norm(names.experts_post_norm)

    def beside(self, experts: MixtureOfExperts, context: ForwardContext, block_input: Tensor, stream: Tensor) -> Tensor:
        dense = self.after_mlp.recomputable(self.mlp(block_input, context), context)
        routed = experts(self.before_experts.recomputable(stream, context), stream, context=context)
        return dense + self.after_experts.recomputable(routed, context)


def _add_pending(x: Tensor, pending_residual: Tensor | None) -> Tensor:
    return x if pending_residual is None else x + pending_residual


def _enter_block(
    pre_norm: Norm | None, x: Tensor, pending_residual: Tensor | None, context: ForwardContext
) -> tuple[Tensor, Tensor]:
    """Returns the residual stream with the pending term added, and the block's input."""
    if pre_norm is not None:
        return pre_norm.add_and_normalize(x, pending_residual, context)
    x = _add_pending(x, pending_residual)
    return x, x


class Layer:
    """Runs one transformer layer.

    Args:
        build: Makes this rank's shares of the layer's weights.
        model: The spec of the whole model.
        index: The layer's number in `model`.
        kv_replicas: The result of `layout.kv_replica_groups`.
        dispatch: How tokens reach their experts: `alltoall` or `allgather`.
    """

    def __init__(
        self, build: WeightBuilder, model: ModelSpec, index: int, kv_replicas: Mapping[int, Group], dispatch: str
    ) -> None:
        spec = model.layer_specs[index]
        names = model.names
        self.index = index
        self.block_scale = spec.block_scale
        self.deep_stack_level = spec.deep_stack_level
        self.kv_source = spec.mixer.kv_source if isinstance(spec.mixer, AttentionSpec) else None
        skips = skip_tensors(model, build.mesh.tp)
        self.reads = [value.name for value in skips if index in value.read_in]
        self.makes = [value.name for value in skips if value.made_in == index]
        self.dropout = model.dropout.residual
        self.dropout_site = stream_site(names.layer(index), build.mesh)

        def build_norm(norm: NormSpec | None, module: str) -> Norm | None:
            return None if norm is None else Norm(build, norm, names.in_layer(index, module), model.hidden)

        # In order of use, which the builder records.
        self.unit = build.start_unit()
        self.mixer_pre_norm = build_norm(spec.mixer_pre_norm, names.mixer_pre_norm)
        self.mixer = _build_mixer(build, model, index, kv_replicas)
        self.mixer_post_norm = build_norm(spec.mixer_post_norm, names.mixer_post_norm)
        self.feed_forward_pre_norm = build_norm(spec.feed_forward_pre_norm, names.feed_forward_pre_norm)
        self.side_mlp = SideMLP(build, spec.side_mlp, model, index) if spec.side_mlp else None
        self.feed_forward: MLP | MixtureOfExperts
        if isinstance(spec.feed_forward, MLPSpec):
            self.feed_forward = _build_mlp(build, spec.feed_forward, model, index)
        else:
            self.feed_forward = MixtureOfExperts(build, spec.feed_forward, model, index, dispatch)
        self.feed_forward_post_norm = build_norm(spec.feed_forward_post_norm, names.feed_forward_post_norm)
        self.input_block = InputBlock(build, spec.input_block, model, index) if spec.input_block else None
        self.output_scale = build.buffer(names.in_layer(index, names.output_scale), (1,)) if spec.output_scale else None
        self.stream_projection = None
        if index in model.stream_projections:
            shape = (model.stream_projections[index], model.hidden)
            self.stream_projection = build.replicated(model.stream_projection_name(index), shape)

    def __call__(
        self, x: Tensor, pending_residual: Tensor | None, skips: dict[str, Tensor], context: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        """Takes the residual stream as `x + pending_residual`, and returns it in the same form.

        It finds in `skips` what it `reads`, and leaves there what it `makes`.
        """
        x, pending_residual = self._mixer_block(x, pending_residual, skips, context)
        x, pending_residual = self._feed_forward_block(x, pending_residual, context)
        if self.input_block is not None:
            x = x + pending_residual
            block = partial(self.input_block, context=context)
            pending_residual = context.saved_tensors.run(
                "mlp", block, x, context.output_rows_of(skips[input_of(self.index)])
            )
        if self.deep_stack_level is not None:
            image_features = context.output_rows_of(skips[deep_stack_features(self.deep_stack_level)])
            pending_residual = pending_residual + image_features
        if self.output_scale is not None:
            return (x + pending_residual) * self.output_scale.read()[0], None
        return x, pending_residual

    def _share_keys_and_values(self, projected: tuple[Tensor, ...], skips: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Returns the mixer's inputs, with an earlier layer's k and v if it reads those. Keeps its own for others."""
        if self.kv_source is not None:
            (q,) = projected
            kv = skips[keys_and_values_of(self.kv_source)].unflatten(1, (2, -1, q.shape[2]))
            return q, *kv.unbind(1)
        if keys_and_values_of(self.index) in self.makes:
            _, k, v, *_ = projected
            skips[keys_and_values_of(self.index)] = torch.cat([k, v], 1).flatten(1)
        return projected

    def _mixer_block(
        self, x: Tensor, pending_residual: Tensor | None, skips: dict[str, Tensor], context: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        saved_tensors = context.saved_tensors
        x, block_input = _enter_block(self.mixer_pre_norm, x, pending_residual, context)
        context.pack.observer.block_input(block_input)
        projected = saved_tensors.run("attn_up_proj", partial(self.mixer.project, context), block_input)
        projected = self._share_keys_and_values(projected, skips)
        mixed = saved_tensors.run("attn", partial(self._mix, context), *projected)
        context.pack.observer.mixer_features(self.index, mixed)
        x = context.output_rows_of(x)
        if not saved_tensors.recomputes("attn_down_proj"):
            return x, self._mixer_output(mixed, context)

        # What the next block keeps for backward is the sum. To spare that, the recomputed part must include the add.
        def project_and_add(mixed: Tensor, stream: Tensor) -> Tensor:
            return stream + self._mixer_output(mixed, context)

        return saved_tensors.run("attn_down_proj", project_and_add, mixed, x), None

    def _mix(self, context: ForwardContext, *projected: Tensor) -> Tensor:
        mixed = self.mixer.mix(context, *projected)  # [tokens, local features]
        return mixed if context.outputs is None else mixed.index_select(0, context.outputs.rows)

    def _mixer_output(self, mixed: Tensor, context: ForwardContext) -> Tensor:
        out = self.mixer.out(mixed, context.pack.mode)
        return self._leave_block(self.mixer_post_norm, out, "mixer", context)

    def _feed_forward_block(
        self, x: Tensor, pending_residual: Tensor | None, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        x, block_input = _enter_block(self.feed_forward_pre_norm, x, pending_residual, context)
        context.pack.observer.block_input(block_input)
        if self.side_mlp is None:
            out = context.saved_tensors.run("mlp", partial(self.feed_forward, context=context), block_input)
        else:
            assert isinstance(self.feed_forward, MixtureOfExperts)
            block = partial(self.side_mlp.beside, self.feed_forward, context)
            out = context.saved_tensors.run("mlp", block, block_input, x)
        return x, self._leave_block(self.feed_forward_post_norm, out, "mlp", context)

    def _leave_block(self, post_norm: Norm | None, out: Tensor, block: str, context: ForwardContext) -> Tensor:
        """Returns what the block adds to the residual stream."""
        if post_norm is not None:
            out = post_norm.recomputable(out, context)
        if self.block_scale != 1:
            out = out * self.block_scale
        return context.pack.mode.drop(out, self.dropout, f"{self.dropout_site} {block}")


def _whole_layer(layer: Layer, context: ForwardContext, x: Tensor, *read: Tensor) -> tuple[Tensor, ...]:
    """Runs the layer as a function of tensors alone, with its skip tensors among the arguments and the results."""
    skips = dict(zip(layer.reads, read, strict=True))
    x, pending_residual = layer(x, None, skips, context)
    return _add_pending(x, pending_residual), *(skips[name] for name in layer.makes)


def _run_layer(
    layer: Layer, x: Tensor, pending_residual: Tensor | None, skips: dict[str, Tensor], context: ForwardContext
) -> tuple[Tensor, Tensor | None]:
    saved_tensors = context.saved_tensors
    layer.unit.enter(x, pending_residual)
    with saved_tensors.layer():
        if not saved_tensors.recomputes("layer"):
            return layer(x, pending_residual, skips, context)
        # Nothing stays pending, so that a layer keeps one input and not two.
        read = [skips[name] for name in layer.reads]
        x, *made = saved_tensors.run("layer", partial(_whole_layer, layer, context), x, *read)
        skips.update(zip(layer.makes, made, strict=True))
        return x, None


def run_layers(
    layers: Sequence[Layer], contexts: Sequence[ForwardContext], x: Tensor, skips: dict[str, Tensor] | None = None
) -> Tensor:
    """Takes the residual stream, `[tokens, hidden]`, through each layer under that layer's context.

    `skips` holds what was made before these layers, and gains what they make.
    """
    skips = {} if skips is None else skips
    pending_residual = None
    for layer, context in zip(layers, contexts, strict=True):
        observer = context.pack.observer
        if layer.index not in observer.layers:
            x, pending_residual = _run_layer(layer, x, pending_residual, skips, context)
            continue
        x = _add_pending(x, pending_residual)
        x = observer.layer_output(layer.index, x, _add_pending(*_run_layer(layer, x, None, skips, context)))
        pending_residual = None
    return _add_pending(x, pending_residual)
